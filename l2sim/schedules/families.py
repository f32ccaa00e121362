"""The schedules by name, and the text that selects one."""

import re

from l2sim.errors import InputError, unknown
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import Cutlass, MGroup, NGroup, RowMajor, Triton
from l2sim.schedules.custom import Custom, OrderFunction
from l2sim.schedules.l2_blocks import Diagonal, L2Split, MatMulV3
from l2sim.schedules.schedule import Schedule
from l2sim.schedules.spmd import Spmd
from l2sim.schedules.tilelang import TileLang
from l2sim.settings.fields import parse_assignments

DEFAULT_SCHEDULE = NGroup.family
# Where two families give the same order, a search names the earlier one.
_KNOWN = (NGroup, MGroup, RowMajor, Spmd, TileLang, Triton, Diagonal, MatMulV3, L2Split, Aswt, Cutlass)
FAMILIES: dict[str, type[Schedule]] = {family.family: family for family in _KNOWN}

ScheduleLike = str | Schedule | OrderFunction


def family_named(name: str) -> type[Schedule]:
    family = FAMILIES.get(name.strip().lower().replace("_", "-"))
    if family is None:
        raise unknown("schedule", name, FAMILIES)
    return family


def parse_schedule(text: str) -> Schedule:
    """A built-in schedule from "NAME[:key=value,...]". This never runs code, so files may use it."""
    name, _, parameters = text.partition(":")
    return family_named(name).from_keys(parse_assignments(filter(str.strip, parameters.split(","))))


def as_schedule(schedule: ScheduleLike) -> Schedule:
    """A schedule from a caller's argument, which may also be a function or "FILE.py:function"."""
    if isinstance(schedule, Schedule):
        return schedule
    if callable(schedule):
        return Custom(schedule, getattr(schedule, "__name__", "custom"))
    if not isinstance(schedule, str):
        raise InputError(
            f"schedule is {schedule!r}; it must be text such as 'n-group:width=5', or a function"
        )
    if in_file := re.fullmatch(r"(.+\.py)(?::(.*))?", schedule):
        return Custom.from_file(in_file[1], in_file[2] or "")
    return parse_schedule(schedule)
