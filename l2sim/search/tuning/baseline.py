"""The baseline of a GEMM's search: what the user has, which a recommendation must beat.

CANN's own matmul takes no choices. If the user has that, the search starts from a copy of its plain kernel,
and the answer is then compared with the real one.
"""

from l2sim.frameworks.cann.operators import CANNS_ORDERS, base_kernel, count_launches
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, KernelLike
from l2sim.schedules.families import ScheduleLike, as_schedule
from l2sim.search.tuning.goals import C, beats
from l2sim.search.tuning.search import Search
from l2sim.workloads.gemm import GemmCase


def baseline_of(gemm: Gemm, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike) -> GemmCase:
    """Return the case that `simulate` would run, with every parameter of its order spelt out."""
    return GemmCase.of(gemm, soc, schedule, kernel).spelt_out()


def is_cann_itself(kernel: Kernel, schedule: ScheduleLike | None) -> bool:
    """Return whether the user runs CANN's own matmul.

    Whoever gives CANN's kernel an order that CANN does not choose must have a copy of their own.
    """
    return bool(kernel.chosen_by) and (schedule is None or as_schedule(schedule) in CANNS_ORDERS)


def editable_kernel(gemm: Gemm, soc: Soc, kernel: Kernel) -> Kernel:
    """Return the kernel, or a copy of CANN's plain kernel if the kernel is CANN's to choose."""
    return base_kernel(gemm.completed(), soc, kernel) if kernel.chosen_by else kernel


def notes_on_copy(given: Kernel) -> list[str]:
    """Return a note on what a copy of CANN's kernel leaves out, if the search needs such a copy."""
    if not given.chosen_by:
        return []
    return [
        "CANN chooses its own tile and order, so any change suggested here is for a copy of its basic "
        "matmul kernel, which you would write yourself. The copy has no split-K, does not convert, "
        "quantise or split its inputs, and is spared CANN's start-up time on each core."
    ]


def answer_for(current: C, search: Search[C], best: C) -> C:
    """Return the answer for a user who runs `current`, and make the search report its gains over that case.

    A search starts from another case if `current` is CANN's own matmul, or if its tile would not build.
    """
    if current == search.baseline:
        return best
    search.measure_against(current, best)
    gemm_case = current.lone_gemm
    if not (gemm_case and gemm_case.operator):
        return best
    # A copy of CANN's kernel would not quantise A, so it does less work and cannot be compared.
    is_comparable = count_launches(gemm_case.gemm, gemm_case.kernel) == 1
    return best if is_comparable and beats(search.on_boards[best], search.on_boards[current]) else current
