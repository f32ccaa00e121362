"""Gemm, Soc, Kernel and schedule in; Result out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil, floor, log2

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.units import MIB
from l2sim.base.settings.values import as_list, several, size
from l2sim.hardware import DEFAULT, DEFAULT_SOC, Soc, SocLike, chip_for
from l2sim.problems import DEFAULT_KERNEL, Gemm, KernelLike
from l2sim.problems.layers import Layers
from l2sim.program.tensors import tensors_of
from l2sim.running import Progress
from l2sim.running.model import EVENT_ENGINE, Model
from l2sim.running.results import MissCurve, Result
from l2sim.schedules.families import ScheduleLike
from l2sim.workloads.chain import ChainCase
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.serving import DEFAULT_START, Setup, check_types, setup_for
from l2sim.workloads.streams import Read, Write
from l2sim.workloads.tiled import Compute
from l2sim.workloads.work import Work, case_for, replaying

MAX_CURVE_SIZES = 4096
_CURVE_SIZES_PER_OCTAVE = 16


def simulate(
    gemm: Work,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike | None = None,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
    engine: str = "event",
    cache: str = "line",
    start: str = DEFAULT_START,
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    progress: Progress | None = None,
) -> Result:
    """Predict one launch of a Gemm, an Attention or a TiledKernel; or all those of Layers.

    A `schedule` or a layout that is left out is the kernel's own, as it is in `tune`.
    `start` is "cold" (an empty L2), "warm" (the same launch has just run), "rotating" (it has just
    run on other inputs, into the same output), "dirty" (L2 is full of another kernel's dirty lines),
    "cold-weights" (it has just run with another B) or "weights:N" (it runs in a loop over N copies of B).
    `kernel="cann"` is CANN's own matmul, which chooses its own tile and order. It is the default for a step
    of a model, unless a schedule or a tile is given.
    `l2_capacity` is "full", "safe" or a fraction.
    """
    chip = chip_for(soc, l2_capacity, assume)
    kernel, start, served = setup_of(gemm, chip, schedule, kernel, start)
    result = Model(engine, cache, start).run(case_for(gemm, chip, schedule, kernel), progress)
    if isinstance(gemm, Layers):
        return replace(result, notes=(*gemm.notes, *result.notes), served=served)
    return result


def setup_of(work: Work, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike, start: str) -> Setup:
    """Return the kernel and the start that `simulate` uses. Refuse a model whose types the chip lacks."""
    if not isinstance(work, Layers):
        return Setup(kernel, start)
    check_types(work.served, (each.work for each in work.operators if isinstance(each.work, Gemm)), [soc])
    return setup_for(work.served, [soc], kernel, start, chooses=schedule is not None)


def miss_curve(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike | None = None,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
    sizes: Sequence[int | str] | None = None,
    start: str = "cold",
    assume: str = DEFAULT,
) -> MissCurve:
    """Each operand's misses in every size of L2, from one pass of the analytic engine.

    `sizes`, such as ["64MiB", "96MiB"], are what the kernel gets to use. Without them, the curve runs
    from 1 MiB to where everything fits. The schedule stays the one chosen for the chip's own L2.
    """
    from l2sim.running import analytic_report as report

    case = GemmCase.of(gemm, chip_for(soc, None, assume), schedule, kernel)
    sizes_bytes = _curve_sizes(case) if sizes is None else list(several(size(1, 2**50)).parse("sizes", sizes))
    if not 0 < len(sizes_bytes) <= MAX_CURVE_SIZES:
        raise InputError(f"sizes lists {len(sizes_bytes):,} sizes; it must list 1 to {MAX_CURVE_SIZES:,}")
    capacities = np.array(sizes_bytes) / case.soc.line_size_bytes
    return report.curve_of(Model("analytic", start=start).walk(case, capacities), sizes_bytes)


def _curve_sizes(case: GemmCase) -> list[int]:
    own = case.soc.l2_size_bytes
    tensors = sum(tensor.size_bytes for tensor in tensors_of(case.gemm, case.plan.slices).values())
    low, high = floor(log2(min(MIB, own, tensors))), ceil(log2(2 * max(own, tensors)))
    spaced = np.logspace(low, high, (high - low) * _CURVE_SIZES_PER_OCTAVE + 1, base=2)
    return sorted({own, *map(round, spaced.tolist())})


def simulate_chain(
    gemms: Sequence[Gemm],
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike | Sequence[ScheduleLike | None] | None = None,
    *,
    kernel: KernelLike | Sequence[KernelLike] = DEFAULT_KERNEL,
    engine: str = "event",
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    progress: Progress | None = None,
) -> list[Result]:
    """Predict launches in which each one's C is the next one's A, and may still be in L2.

    `schedule` and `kernel` serve all the GEMMs, or are lists with one entry for each.
    """
    chip = chip_for(soc, l2_capacity, assume)
    schedules = as_list(schedule, len(gemms))
    kernels = as_list(kernel, len(gemms))
    if not 0 < len(gemms) == len(schedules) == len(kernels):
        raise InputError(
            "a chain needs at least one GEMM, and any list of schedules or kernels must match it"
        )
    links = (GemmCase.of(gemm, chip, *how) for gemm, *how in zip(gemms, schedules, kernels, strict=True))
    return Model(EVENT_ENGINE.parse("engine", engine), "line", start).run_links(
        ChainCase(tuple(links)), progress
    )


def replay(
    streams: Iterable[Iterable[Read | Compute | Write]],
    soc: SocLike = DEFAULT_SOC,
    *,
    engine: str = "event",
    cache: str = "line",
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    progress: Progress | None = None,
) -> Result:
    """Run one list of reads and writes on each core.

    Lists that have a Compute run as the items of a TiledKernel do, one on each core.
    """
    model = Model(EVENT_ENGINE.parse("engine", engine), cache, start)
    chip = chip_for(soc, l2_capacity, assume)
    return model.run(replaying(streams, chip), progress)
