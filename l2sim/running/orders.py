"""`order`: which core takes which tile or task, without simulating anything."""

from l2sim.hardware import DEFAULT_SOC, SocLike, load_soc
from l2sim.problems import DEFAULT_KERNEL, KernelLike
from l2sim.program.listing import TileOrder
from l2sim.schedules.families import ScheduleLike
from l2sim.workloads.kinds import case_for
from l2sim.workloads.workload import Problem


def order(
    gemm: Problem,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike | None = None,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
) -> TileOrder:
    """List which core computes which tiles, in what order. The tile need not fit the chip's buffers.

    Args:
        gemm: A Gemm, or other work that is one grid of tasks, such as an Attention or a TiledKernel.
        soc: As in `simulate`.
        schedule: As in `simulate`.
        kernel: As in `simulate`.

    Returns:
        The tiles of each core, in turn. For a GEMM, its `accesses()` also lists every load and store.

    Raises:
        InputError: If an argument is wrong, or if the work has no one order.
    """
    return case_for(gemm, load_soc(soc), schedule, kernel).listing()
