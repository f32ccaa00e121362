"""Turns what a caller gives as `schedule` into a Schedule.

That may be a family's name with its parameters, such as "n-group:width=4". It may also be the user's own
order, as a function or as "FILE.py:function".
"""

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
from l2sim.schedules.k_splits import KSplit, SingleCoreSplitK, StreamK
from l2sim.schedules.l2_blocks import Diagonal, L2Split, MatMulV3
from l2sim.schedules.schedule import MAX_TILES, Grid, Order, Schedule
from l2sim.schedules.spmd import Spmd
from l2sim.schedules.tasks import Ranges, Sawtooth, Sections
from l2sim.schedules.tilelang import TileLang

OrderFunction = Callable[..., Iterable[Any]]
_WHAT_TO_RETURN = "it must return (m, n) pairs of whole numbers, or one list of such pairs for each core"
# This stands for the order of a file's row that names none. It is later replaced by the kernel's own order.
DEFAULT_SCHEDULE: str = Default(NGroup.family)
# Register a new family here. Where two families give the same order, a search names the earlier one.
_REGISTERED = (
    *(NGroup, MGroup, RowMajor, Spmd, TileLang, Triton, Diagonal, MatMulV3, L2Split, Aswt, Cutlass),
    *(StreamK, SingleCoreSplitK),
)
FAMILIES: dict[str, type[Schedule]] = {family.family: family for family in _REGISTERED}
# These families cannot order a GEMM. They serve attention and other grids of tasks.
TASK_FAMILIES: dict[str, type[Schedule]] = {family.family: family for family in (Ranges, Sections, Sawtooth)}

ScheduleLike = str | Schedule | OrderFunction


@dataclass(frozen=True)
class Custom(Schedule):
    """An order that the user wrote as a function. `label` names it in results.

    It is called as `function(tiles_m, tiles_n)`, and is also passed `cores` if it has a parameter of that
    name. It returns (m, n) pairs, or one list of such pairs for each core.
    """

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
            raise InputError(
                f"schedule {self} returned {len(lists)} lists for {grid.cores} cores; {_WHAT_TO_RETURN}"
            )
        m, n = np.concatenate([self._pairs(tiles) for tiles in lists]).T
        return Order(m, n, np.repeat(np.arange(len(lists)), list(map(len, lists))) if per_core else None)

    def _pairs(self, tiles: Any) -> Ints:
        """Return the tiles as an array with two columns. Raises InputError if they are anything else."""
        try:
            pairs = np.array(tiles) if len(tiles) else np.empty((0, 2), np.int64)
        except ValueError:  # The entries have unequal lengths.
            pairs = np.empty(0)
        if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu":
            raise InputError(f"schedule {self} returned something other than tiles; {_WHAT_TO_RETURN}")
        return pairs.astype(np.int64)

    def __str__(self) -> str:
        return self.label


def _listed(entries: Iterable[Any]) -> Any:
    # An endless generator is cut off here, and then fails the check of coverage.
    return entries if isinstance(entries, np.ndarray) else list(islice(entries, MAX_TILES + 1))


def _is_pair(entry: Any) -> bool:
    """Return whether this entry is meant as one tile, rather than as a core's list of tiles."""
    return np.isscalar(entry) or (hasattr(entry, "__len__") and np.isscalar(next(iter(entry), None)))


def is_user_function(schedule: Schedule) -> bool:
    """Return whether the order is a user's function, which may be edited and still keep its name."""
    return isinstance(schedule.tasks if isinstance(schedule, Sawtooth) else schedule, Custom)


def cuts_k(text: str) -> bool:
    """Return whether this text names a schedule that cuts tiles along K, such as "stream-k:width=3"."""
    return issubclass(FAMILIES.get(text.partition(":")[0], Schedule), KSplit)


def family_named(name: str) -> type[Schedule]:
    """Return the family with this name. Raises InputError if there is none."""
    family = (FAMILIES | TASK_FAMILIES).get(name.strip().lower().replace("_", "-"))
    if family is None:
        raise unknown("schedule", name, FAMILIES | TASK_FAMILIES)
    return family


def parse_schedule(text: str) -> Schedule:
    """Return the built-in schedule "NAME[:key=value,...]". This never runs code, so files may use it."""
    name, _, parameters = text.partition(":")
    family = family_named(name)
    if family is Sawtooth:
        return _as_sawtooth(parse_schedule(parameters.strip() or DEFAULT_SCHEDULE))
    return family.from_keys(parse_assignments(filter(str.strip, parameters.split(","))))


def spelt_out(text: str | None) -> str:
    """Check a schedule's text, and return it as l2sim spells it. No text gives `DEFAULT_SCHEDULE`."""
    return DEFAULT_SCHEDULE if text is None or isinstance(text, Default) else str(parse_schedule(text))


def _as_sawtooth(tasks: Schedule) -> Schedule:
    return tasks if isinstance(tasks, Sawtooth) else Sawtooth(tasks)


def as_schedule(schedule: ScheduleLike) -> Schedule:
    """Return the Schedule for a caller's argument: a name, a function, "FILE.py:function" or a Schedule."""
    if isinstance(schedule, Schedule):
        return schedule
    if callable(schedule):
        return Custom(schedule, getattr(schedule, "__name__", "custom"))
    if not isinstance(schedule, str):
        raise InputError(
            f"schedule is {schedule!r}; it must be text such as 'n-group:width=5', or a function"
        )
    if schedule.startswith(prefix := f"{Sawtooth.family}:") and ".py" in schedule:
        return _as_sawtooth(as_schedule(schedule.removeprefix(prefix)))
    if in_file := re.fullmatch(IN_A_FILE, schedule):
        return Custom.from_file(in_file[1], in_file[2] or "")
    return parse_schedule(schedule)


def by_name(schedules: Iterable[Schedule]) -> dict[str, Schedule]:
    """Return the distinct schedules, by their text.

    Different functions can share a name, as two lambdas do. The later one then gets a number after its name.
    """
    named: dict[str, Schedule] = {}
    for schedule in schedules:
        if isinstance(schedule, Custom) and named.get(schedule.label, schedule) != schedule:
            schedule = Custom(schedule.function, f"{schedule.label} #{len(named) + 1}")
        named[str(schedule)] = schedule
    return named
