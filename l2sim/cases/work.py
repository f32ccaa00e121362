"""The Case for whatever a caller passes in the place of a GEMM."""

from l2sim.cases.attention import AttentionCase
from l2sim.cases.gemm import GemmCase
from l2sim.cases.layers import LayersCase
from l2sim.cases.tasks import TaskCase
from l2sim.cases.tiled import TiledCase, TiledKernel
from l2sim.errors import InputError
from l2sim.hardware import Soc
from l2sim.schedules.families import ScheduleLike, as_schedule
from l2sim.workload import Gemm, KernelLike, load_kernel
from l2sim.workload.attention import Attention
from l2sim.workload.kernel import is_given
from l2sim.workload.layers import Layers

Tasks = Attention | TiledKernel
Work = Gemm | Tasks | Layers


def case_for(
    work: Work, soc: Soc, schedule: ScheduleLike, kernel: KernelLike
) -> GemmCase | TaskCase | LayersCase:
    if isinstance(work, Layers):
        return LayersCase.of(work, soc, as_schedule(schedule), load_kernel(kernel))
    if isinstance(work, Tasks):
        return task_case(work, soc, schedule, kernel)
    return GemmCase.of(work, soc, schedule, kernel)


def task_case(work: Tasks, soc: Soc, schedule: ScheduleLike, kernel: KernelLike) -> TaskCase:
    if isinstance(work, Attention):
        return AttentionCase(with_kernel(work, kernel), soc, as_schedule(schedule))
    if is_given(kernel):
        raise InputError("kernel is given, but a TiledKernel is its own; leave it out")
    return TiledCase(work, soc, as_schedule(schedule))


def with_kernel(work: Attention, kernel: KernelLike) -> Attention:
    """The default kernel is for GEMMs, so attention keeps its own unless the caller names one."""
    return work.replace(kernel=kernel) if is_given(kernel) else work
