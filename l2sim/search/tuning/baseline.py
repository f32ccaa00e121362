"""What the user has, which a recommendation must beat, and the orders among which to look for one."""

from collections.abc import Sequence

from l2sim.base.errors import InputError
from l2sim.base.settings.values import TEXT, as_list, several
from l2sim.frameworks.cann.operators import CANNS_ORDERS, base_kernel
from l2sim.frameworks.defaults import framework_of
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, KernelLike
from l2sim.schedules.families import FAMILIES, ScheduleLike, as_schedule, by_name
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.workloads.gemm import GemmCase

MAX_CANDIDATES = 10_000

Schedules = ScheduleLike | Sequence[ScheduleLike] | None


def baseline_of(gemm: Gemm, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike) -> GemmCase:
    """Return the case that `simulate` would run, with every parameter of its order spelt out."""
    case = GemmCase.of(gemm, soc, schedule, kernel)
    return case if case.operator else case.with_schedule(case.plan.schedule)


def is_cann_itself(kernel: Kernel, schedule: ScheduleLike | None) -> bool:
    """Whoever gives CANN's kernel an order that it does not choose must have a copy of their own."""
    return bool(kernel.chosen_by) and (schedule is None or as_schedule(schedule) in CANNS_ORDERS)


def tunable(gemm: Gemm, soc: Soc, kernel: Kernel) -> Kernel:
    """CANN's own matmul takes no choices, so a search starts from a copy of its plain kernel."""
    return base_kernel(gemm.completed(), soc, kernel) if kernel.chosen_by else kernel


def notes_on_copy(given: Kernel) -> list[str]:
    """Say what `tunable` makes of CANN's kernel."""
    if not given.chosen_by:
        return []
    return [
        "CANN takes no choices, so any advice here is for a copy of its plain kernel, which you would write "
        "yourself. A copy has no split-K, and does not convert, quantise or split its inputs first. It is "
        "also spared the time that CANN's own matmuls take to start on each core."
    ]


def list_schedules(wanted: Schedules, grid: Grid) -> dict[str, Schedule]:
    """By their text, with upstream's own choices spelt out. None asks for those of the kernel's framework."""
    found = list(framework_of(grid.gemm, grid.kernel, grid.soc).orders(grid)) if wanted is None else []
    for entry in entries_of(wanted):
        if len(found) > MAX_CANDIDATES:
            break
        if entry == "all":
            every = (variant for family in FAMILIES.values() for variant in family.variants(grid))
            found += (variant for variant in every if can_run(variant, grid))
        elif isinstance(entry, str) and ":" not in entry:
            found += type(as_schedule(entry)).variants(grid)
        else:
            found.append(as_schedule(entry))
    if len(found) > MAX_CANDIDATES:
        raise InputError(f"there are {len(found):,} schedules to try; the limit is {MAX_CANDIDATES:,}")
    if not found:
        raise InputError(f"schedules is empty; it must be all, or some of {', '.join(FAMILIES)}")
    # Groups of different heights each get their own choice, so theirs must stay open.
    keep_open = len(set(grid.gemm.group_rows) - {0}) > 1
    return by_name(schedule if keep_open else schedule.resolve(grid) for schedule in found)


def entries_of(wanted: Schedules) -> list[ScheduleLike]:
    entries: list[ScheduleLike] = []
    for entry in [] if wanted is None else as_list(wanted):
        is_names = isinstance(entry, str) and ":" not in entry
        entries += several(TEXT).parse("schedules", entry) if is_names else [entry]
    return entries


def can_run(schedule: Schedule, grid: Grid) -> bool:
    try:
        schedule.resolve(grid)
    except InputError:
        return False
    return not (schedule.queued and grid.kernel.resident)
