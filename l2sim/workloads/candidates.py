"""Turns a caller's `schedules` argument into the orders that a search tries."""

from collections.abc import Sequence

from l2sim.base.errors import InputError
from l2sim.base.settings.values import TEXT, as_list, several
from l2sim.frameworks.defaults import framework_of
from l2sim.schedules.families import FAMILIES, ScheduleLike, as_schedule, by_name, cuts_k
from l2sim.schedules.k_splits import KSplit
from l2sim.schedules.schedule import Grid, Schedule

MAX_CANDIDATES = 10_000

Schedules = ScheduleLike | Sequence[ScheduleLike] | None
"""What to search: "all", or any mix of whole schedules, functions and the names of families.

A family's name, such as "n-group", stands for a search over its parameters. "all" leaves out the families
that cut K, such as stream-k, because each needs another kernel.
"""


def list_schedules(wanted: Schedules, grid: Grid) -> dict[str, Schedule]:
    """Return a GEMM's orders by their text, with every parameter that upstream would choose spelt out.

    None asks for the orders that the kernel's framework can build.
    """
    found = list(framework_of(grid.gemm, grid.kernel, grid.soc).orders(grid)) if wanted is None else []
    for entry in entries_of(wanted):
        if len(found) > MAX_CANDIDATES:
            break
        if entry == "all":
            families = (family for name, family in FAMILIES.items() if not cuts_k(name))
            every = (variant for family in families for variant in family.variants(grid))
            found += (variant for variant in every if can_run(variant, grid))
        elif isinstance(entry, str) and ":" not in entry:
            found += type(as_schedule(entry)).variants(grid)
        else:
            found.append(as_schedule(entry))
    if len(found) > MAX_CANDIDATES:
        raise InputError(f"there are {len(found):,} schedules to try; the limit is {MAX_CANDIDATES:,}")
    if not found:
        raise InputError(f"schedules is empty; it must be all, or some of {', '.join(FAMILIES)}")
    # Groups of rows with different heights each get a width of their own, so no one width can be stated.
    keep_open = len(set(grid.gemm.group_rows) - {0}) > 1
    return by_name(schedule if keep_open else schedule.resolve(grid) for schedule in found)


def orders_beside(current: Schedule, wanted: Schedules) -> Schedules:
    """Return what to search. If the caller names nothing, a kernel that cuts K keeps to its own family."""
    return current.family if wanted is None and isinstance(current, KSplit) else wanted


def entries_of(wanted: Schedules) -> list[ScheduleLike]:
    """Return the argument as a list, in which text such as "n-group,triton" has been cut at its commas."""
    entries: list[ScheduleLike] = []
    for entry in [] if wanted is None else as_list(wanted):
        is_names = isinstance(entry, str) and ":" not in entry
        entries += several(TEXT).parse("schedules", entry) if is_names else [entry]
    return entries


def can_run(schedule: Schedule, grid: Grid) -> bool:
    """Return whether this grid and its kernel allow the order."""
    try:
        schedule.resolve(grid)
    except InputError:
        return False
    return not (schedule.queued and grid.kernel.resident)
