"""`order`: which core takes which tile or task, without simulating anything."""

from l2sim.cases.work import Tasks, task_case
from l2sim.errors import InputError
from l2sim.hardware import DEFAULT_SOC, SocLike, load_soc
from l2sim.program.listing import TaskOrder, TileOrder
from l2sim.schedules.families import DEFAULT_SCHEDULE, ScheduleLike, as_schedule
from l2sim.schedules.plan import make_plan
from l2sim.vendor.operators import operator_for
from l2sim.workload import DEFAULT_KERNEL, Gemm, KernelLike, load_kernel


def order(
    gemm: Gemm | Tasks,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike = DEFAULT_SCHEDULE,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
) -> TileOrder:
    """Which core computes which tiles, in what order. The tile need not fit the chip."""
    soc = load_soc(soc)
    if isinstance(gemm, Tasks):
        case = task_case(gemm, soc, schedule, kernel)
        return TaskOrder(case.plan, soc, str(gemm), case.axes, tuple(case.notes()[:1]))
    if not isinstance(gemm, Gemm):
        raise InputError(f"gemm is {gemm!r}; it must be a Gemm, an Attention or a TiledKernel")
    kernel, schedule = load_kernel(kernel), as_schedule(schedule)
    if kernel.chosen_by:
        return TileOrder(operator_for(gemm, soc, schedule, kernel).plan, soc)
    return TileOrder(make_plan(gemm, kernel, soc, schedule), soc)
