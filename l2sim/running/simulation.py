"""The public calls that make one run: a problem and a chip go in, and a Result comes out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil, floor, log2

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.units import MIB
from l2sim.base.settings.values import as_list, several, size
from l2sim.hardware import DEFAULT, DEFAULT_SOC, Soc, SocLike, chip_for
from l2sim.problems import DEFAULT_KERNEL, Gemm, KernelLike
from l2sim.program.tensors import tensors_of
from l2sim.running import Progress
from l2sim.running.model import EVENT_ENGINE, Model
from l2sim.running.results import MissCurve, Result
from l2sim.schedules.families import ScheduleLike
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.kinds import as_problem, case_for, kind_of, members_of
from l2sim.workloads.sequence import Chain
from l2sim.workloads.sequence_case import LinkCase, SequenceCase
from l2sim.workloads.serving import DEFAULT_START, Setup, check_types, setup_for
from l2sim.workloads.streams import Read, Write
from l2sim.workloads.tiled import Compute, replaying
from l2sim.workloads.workload import Problem

MAX_CURVE_SIZES = 4096
_CURVE_SIZES_PER_OCTAVE = 16


def simulate(
    gemm: Problem,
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
    """Predict the time and the traffic of some work on a chip.

    Args:
        gemm: The work: a Gemm, an Attention, a StateUpdate, a TiledKernel, or a Sequence of any of them.
        soc: The chip: a preset's name, the path of a TOML or ini file, or a Soc.
        schedule: The order of the tiles, as text such as "n-group:width=8" or as a function. The default is
            the kernel's own order, as in `tune`.
        kernel: How a core computes a tile: a name, a TOML file or a Kernel. "cann" is CANN's own matmul,
            which chooses its tile and order. That is the default for a step of a model, unless a schedule or
            a tile is given.
        engine: "event"; "analytic", which is far quicker and takes only a GEMM; or "simpy", the slow
            reference.
        cache: The event engine's model of L2: "line", which is exact, or "block", which is quicker.
        start: What L2 holds at the start. It is empty for "cold". The same work has just run for "warm"; it
            has run on other inputs for "rotating", and on other weights for "cold-weights". "weights:N" is a
            loop over N copies of the weights, and "dirty" is an L2 full of another kernel's writes.
        l2_capacity: How much of L2 the work may use: "full", "safe" or a fraction. The default is the chip's.
        assume: The name of one of the chip's open assumptions, under which to run.
        progress: A function that is called with the transfers done and the transfers in all.

    Returns:
        The time, its likely range on a board, and the counters of L2 and memory.

    Raises:
        InputError: If an argument is wrong, if the chip cannot run the work, or if the engine cannot model
            it.
    """
    chip, problem = chip_for(soc, l2_capacity, assume), as_problem(gemm) or gemm
    kernel, start, served = setup_of(problem, chip, schedule, kernel, start)
    result = Model(engine, cache, start).run(case_for(problem, chip, schedule, kernel), progress)
    return replace(result, served=served) if served else result


def setup_of(
    problem: Problem, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike, start: str
) -> Setup:
    """Return the kernel and the start that `simulate` uses. Refuse a model whose types the chip lacks."""
    served = kind_of(problem).served_model(problem)
    check_types(served, members_of(problem, GemmCase.key), [soc])
    return setup_for(served, [soc], kernel, start, chooses=schedule is not None)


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
    """Find each operand's misses in every size of L2, from one pass of the analytic engine.

    Args:
        gemm: The GEMM.
        soc: As in `simulate`.
        schedule: As in `simulate`. It stays the order that suits the chip's own L2.
        kernel: As in `simulate`.
        sizes: The sizes of L2 that the kernel gets to use, such as ["64MiB", "96MiB"]. By default the curve
            runs from 1 MiB to where everything fits.
        start: As in `simulate`.
        assume: As in `simulate`.

    Returns:
        The share of reads that miss, and the bytes read from memory, at each size.

    Raises:
        InputError: If an argument is wrong, or if the chip cannot run the GEMM.
    """
    from l2sim.running import analytic_report as report

    case = GemmCase.of(gemm, chip_for(soc, None, assume), schedule, kernel)
    sizes_bytes = _curve_sizes(case) if sizes is None else list(several(size(1, 2**50)).parse("sizes", sizes))
    if not 0 < len(sizes_bytes) <= MAX_CURVE_SIZES:
        raise InputError(f"sizes lists {len(sizes_bytes):,} sizes; it must list 1 to {MAX_CURVE_SIZES:,}")
    capacities = np.array(sizes_bytes) / case.soc.line_size_bytes
    return report.curve_of(Model("analytic", start=start).walk(case, capacities), sizes_bytes)


def _curve_sizes(case: GemmCase) -> list[int]:
    chip_bytes = case.soc.l2_size_bytes
    tensors = sum(tensor.size_bytes for tensor in tensors_of(case.gemm, case.plan.slices).values())
    low, high = floor(log2(min(MIB, chip_bytes, tensors))), ceil(log2(2 * max(chip_bytes, tensors)))
    spaced = np.logspace(low, high, (high - low) * _CURVE_SIZES_PER_OCTAVE + 1, base=2)
    return sorted({chip_bytes, *map(round, spaced.tolist())})


def simulate_chain(
    gemms: Iterable[Gemm],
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
    """Predict GEMMs in which each one's C is the next one's A, and may still be in L2.

    Args:
        gemms: The GEMMs, in order.
        soc: As in `simulate`.
        schedule: One order for all the GEMMs, or a list with one for each.
        kernel: One kernel for all the GEMMs, or a list with one for each.
        engine: "event" or "simpy".
        start: What L2 holds before the first GEMM, as in `simulate`.
        l2_capacity: As in `simulate`.
        assume: As in `simulate`.
        progress: As in `simulate`.

    Returns:
        A Result for each GEMM. For their total, give `simulate` a Chain.

    Raises:
        InputError: As in `simulate`, or if a C and the next A differ in size, type or layout.
    """
    gemms = list(gemms)
    chip = chip_for(soc, l2_capacity, assume)
    schedules = as_list(schedule, len(gemms))
    kernels = as_list(kernel, len(gemms))
    if not 0 < len(gemms) == len(schedules) == len(kernels):
        raise InputError(
            "a chain needs at least one GEMM, and any list of schedules or kernels must match it"
        )
    cases = (GemmCase.of(gemm, chip, *how) for gemm, *how in zip(gemms, schedules, kernels, strict=True))
    chain = SequenceCase(Chain(gemms), tuple(cases))
    links = [LinkCase(chain, place) for place in range(len(gemms))]
    return Model(EVENT_ENGINE.parse("engine", engine), "line", start).run_links(links, progress)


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

    Args:
        streams: A list of Read and Write for each core. Lists that also have a Compute run as the items of a
            TiledKernel do, one on each core.
        soc: As in `simulate`.
        engine: "event" or "simpy".
        cache: As in `simulate`.
        start: As in `simulate`.
        l2_capacity: As in `simulate`.
        assume: As in `simulate`.
        progress: As in `simulate`.

    Returns:
        The time, and the counters of L2 and memory for each operand that the streams name.

    Raises:
        InputError: If an argument is wrong, or if there are more streams than cores.
    """
    model = Model(EVENT_ENGINE.parse("engine", engine), cache, start)
    chip = chip_for(soc, l2_capacity, assume)
    return model.run(replaying(streams, chip), progress)
