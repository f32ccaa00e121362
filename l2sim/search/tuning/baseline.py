"""What the user has, which a recommendation must beat, and the orders among which to look for one."""

from l2sim.frameworks.cann.operators import CANNS_ORDERS, base_kernel
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, KernelLike
from l2sim.schedules.families import ScheduleLike, as_schedule
from l2sim.workloads.gemm import GemmCase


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
