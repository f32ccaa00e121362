"""The Case for whatever a caller passes in the place of a GEMM."""

from collections.abc import Iterable
from itertools import accumulate

from l2sim.base.errors import InputError
from l2sim.hardware import Soc
from l2sim.problems import Gemm, KernelLike, load_kernel
from l2sim.problems.attention import Attention
from l2sim.problems.kernel import is_given
from l2sim.problems.layers import Layers
from l2sim.problems.state import StateUpdate
from l2sim.schedules.families import DEFAULT_SCHEDULE, ScheduleLike, as_schedule
from l2sim.schedules.spmd import Spmd
from l2sim.workloads.attention import AttentionCase
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.layers import LayersCase
from l2sim.workloads.state import StateCase
from l2sim.workloads.streams import Read, StreamCase, Streams, Write, listed
from l2sim.workloads.tasks import TaskCase
from l2sim.workloads.tiled import Compute, TiledCase, TiledKernel

Tasks = Attention | StateUpdate | TiledKernel
Work = Gemm | Tasks | Layers


def case_for(
    work: Work, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike
) -> GemmCase | TaskCase | LayersCase:
    if isinstance(work, Layers):
        return LayersCase.of(work, soc, schedule, load_kernel(kernel))
    if isinstance(work, Tasks):
        return task_case(work, soc, schedule, kernel)
    return GemmCase.of(work, soc, schedule, kernel)


def task_case(work: Tasks, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike) -> TaskCase:
    work, order = with_kernel(work, kernel), as_schedule(DEFAULT_SCHEDULE if schedule is None else schedule)
    if isinstance(work, StateUpdate):
        return StateCase(work, soc, order)
    return AttentionCase(work, soc, order) if isinstance(work, Attention) else TiledCase(work, soc, order)


def with_kernel(work: Tasks, kernel: KernelLike) -> Tasks:
    """The default kernel is for GEMMs, so attention keeps its own unless the caller names one."""
    if not is_given(kernel):
        return work
    if not isinstance(work, Attention):
        raise InputError(f"kernel is given, but a {type(work).__name__} is its own; leave it out")
    return work.replace(kernel=kernel)


def replaying(streams: Iterable[Iterable[Read | Compute | Write]], soc: Soc) -> StreamCase | TiledCase:
    actions, lengths = listed(streams, Read | Compute | Write)
    lists = [actions[end - length : end] for end, length in zip(accumulate(lengths), lengths, strict=True)]
    if not any(isinstance(action, Compute) for action in actions):
        return StreamCase(Streams.of(lists), soc)
    if len(lists) > soc.cores:
        raise InputError(f"there are {len(lists):,} streams; {soc.name} has {soc.cores} cores")
    return TiledCase(TiledKernel(1, len(lists), lambda _, core: lists[core], name="streams"), soc, Spmd(1, 1))
