"""`order`: which core takes which tile or task, without simulating anything."""

from l2sim.base.errors import InputError
from l2sim.hardware import DEFAULT_SOC, SocLike, load_soc
from l2sim.problems import DEFAULT_KERNEL, Gemm, KernelLike
from l2sim.program.listing import TaskOrder, TileOrder
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.plan import make_plan
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.work import Tasks, task_case


def order(
    gemm: Gemm | Tasks,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike | None = None,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
) -> TileOrder:
    """Which core computes which tiles, in what order. The tile need not fit the chip."""
    soc = load_soc(soc)
    if isinstance(gemm, Tasks):
        tasks = task_case(gemm, soc, schedule, kernel)
        return TaskOrder(tasks.plan, soc, str(gemm), tasks.axes, tuple(tasks.notes()[:1]))
    if not isinstance(gemm, Gemm):
        raise InputError(f"gemm is {gemm!r}; it must be a Gemm, an Attention or a TiledKernel")
    case = GemmCase.completed(gemm, soc, schedule, kernel)
    if case.operator:
        return TileOrder(case.operator.plan, soc)
    return TileOrder(make_plan(case.gemm, case.kernel, soc, case.schedule), soc)
