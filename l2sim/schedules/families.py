"""Choosing a schedule: a family by name, with its parameters; or a user's own order, as a plain function."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.code import IN_A_FILE, defined_in
from l2sim.base.settings.fields import parse_assignments
from l2sim.base.settings.values import Default
from l2sim.problems import Ints
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import Cutlass, MGroup, NGroup, RowMajor, Triton
from l2sim.schedules.l2_blocks import Diagonal, L2Split, MatMulV3
from l2sim.schedules.schedule import MAX_TILES, Grid, Order, Schedule
from l2sim.schedules.spmd import Spmd
from l2sim.schedules.tasks import Ranges, Sawtooth, Sections
from l2sim.schedules.tilelang import TileLang

OrderFunction = Callable[..., Iterable[Any]]
_FORMS = "it must return (m, n) pairs of whole numbers, or one list of such pairs for each core"
# A row of a file holds this while it names no order. Its kernel's own order then takes the place of it.
DEFAULT_SCHEDULE: str = Default(NGroup.family)
# Where two families give the same order, a search names the earlier one.
_KNOWN = (NGroup, MGroup, RowMajor, Spmd, TileLang, Triton, Diagonal, MatMulV3, L2Split, Aswt, Cutlass)
FAMILIES: dict[str, type[Schedule]] = {family.family: family for family in _KNOWN}
# These are only for attention and a user's own kernel.
TASK_FAMILIES: dict[str, type[Schedule]] = {family.family: family for family in (Ranges, Sections, Sawtooth)}

ScheduleLike = str | Schedule | OrderFunction


@dataclass(frozen=True)
class Custom(Schedule):
    """`function(tiles_m, tiles_n)`, which is also passed `cores` if it has a parameter of that name."""

    family = "custom"
    function: OrderFunction = field(hash=False)
    label: str = field()

    @classmethod
    def from_file(cls, path: str, name: str) -> "Custom":
        return cls(defined_in(path, name, "function"), f"{path}:{name}")

    def order(self, grid: Grid) -> Order:
        try:
            extra = {"cores": grid.cores} if "cores" in inspect.signature(self.function).parameters else {}
            entries = _listed(self.function(grid.tiles_m, grid.tiles_n, **extra))
            per_core = bool(len(entries)) and not _is_pair(entries[0])
            lists = [_listed(entry) for entry in entries] if per_core else [entries]
        except Exception as error:
            raise InputError(f"schedule {self} failed: {type(error).__name__}: {error}") from error
        if len(lists) > grid.cores:
            raise InputError(f"schedule {self} returned {len(lists)} lists for {grid.cores} cores; {_FORMS}")
        m, n = np.concatenate([self._pairs(tiles) for tiles in lists]).T
        return Order(m, n, np.repeat(np.arange(len(lists)), list(map(len, lists))) if per_core else None)

    def _pairs(self, tiles: Any) -> Ints:
        try:
            pairs = np.array(tiles) if len(tiles) else np.empty((0, 2), np.int64)
        except ValueError:
            pairs = np.empty(0)
        if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu":
            raise InputError(f"schedule {self} returned something other than tiles; {_FORMS}")
        return pairs.astype(np.int64)

    def __str__(self) -> str:
        return self.label


def _listed(entries: Iterable[Any]) -> Any:
    # An endless generator is cut off here, and then fails the check of coverage.
    return entries if isinstance(entries, np.ndarray) else list(islice(entries, MAX_TILES + 1))


def _is_pair(entry: Any) -> bool:
    return np.isscalar(entry) or (hasattr(entry, "__len__") and np.isscalar(next(iter(entry), None)))


def is_function(schedule: Schedule) -> bool:
    """Whether it is a user's own, which may be edited and keep its name."""
    return isinstance(schedule.tasks if isinstance(schedule, Sawtooth) else schedule, Custom)


def family_named(name: str) -> type[Schedule]:
    family = (FAMILIES | TASK_FAMILIES).get(name.strip().lower().replace("_", "-"))
    if family is None:
        raise unknown("schedule", name, FAMILIES | TASK_FAMILIES)
    return family


def parse_schedule(text: str) -> Schedule:
    """A built-in schedule from "NAME[:key=value,...]". This never runs code, so files may use it."""
    name, _, parameters = text.partition(":")
    if family_named(name) is Sawtooth:
        return _back_and_forth(parse_schedule(parameters.strip() or DEFAULT_SCHEDULE))
    return family_named(name).from_keys(parse_assignments(filter(str.strip, parameters.split(","))))


def spelt_out(text: str | None) -> str:
    """Check a schedule's text, and return it as l2sim spells it. One that was left out stays so."""
    return DEFAULT_SCHEDULE if text is None or isinstance(text, Default) else str(parse_schedule(text))


def _back_and_forth(tasks: Schedule) -> Schedule:
    return tasks if isinstance(tasks, Sawtooth) else Sawtooth(tasks)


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
    if schedule.startswith(prefix := f"{Sawtooth.family}:") and ".py" in schedule:
        return _back_and_forth(as_schedule(schedule.removeprefix(prefix)))
    if in_file := re.fullmatch(IN_A_FILE, schedule):
        return Custom.from_file(in_file[1], in_file[2] or "")
    return parse_schedule(schedule)


def by_name(schedules: Iterable[Schedule]) -> dict[str, Schedule]:
    """Each once. Two lambdas, or two functions from one factory, have one name, so the later is numbered."""
    named: dict[str, Schedule] = {}
    for schedule in schedules:
        if isinstance(schedule, Custom) and named.get(schedule.label, schedule) != schedule:
            schedule = Custom(schedule.function, f"{schedule.label} #{len(named) + 1}")
        named[str(schedule)] = schedule
    return named
