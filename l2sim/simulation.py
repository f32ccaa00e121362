"""Gemm, Soc, Kernel and schedule in; Result out."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from math import ceil, floor, log2

import numpy as np

from l2sim.analytic.curve import MissCurve
from l2sim.cases.gemm import Case, analytic_limits, chip_for, notes_on, usable_ways
from l2sim.engines.choice import why_line_is_needed
from l2sim.engines.tally import Tally
from l2sim.errors import InputError
from l2sim.hardware.assumptions import DEFAULT
from l2sim.hardware.presets import DEFAULT_SOC, SocLike
from l2sim.hardware.soc import Soc
from l2sim.program.lowering import lower
from l2sim.program.program import Program
from l2sim.program.streams import Read, Write, stream_program
from l2sim.program.tensors import WORKSPACE, A, C, tensors_of
from l2sim.results import Estimate, Inputs, Result, Totals, result_from, totals_from, totals_of
from l2sim.schedules.families import DEFAULT_SCHEDULE, ScheduleLike
from l2sim.settings.units import MIB
from l2sim.settings.values import as_list, choice, several, size
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, KernelLike

Progress = Callable[[int, int], None]
"""Hears how much work is done, and how much there is. An exception from it stops the work."""

EVENT_ENGINE = choice("event", "simpy")
ENGINE = choice("analytic", "event", "simpy")
CACHE = choice("line", "block")
START = choice("cold", "warm", "rotating")
MAX_CURVE_SIZES = 4096
MAX_SETS_SWAY = 0.02  # of the hit rate, beyond which the block cache hands over
_CURVE_SIZES_PER_OCTAVE = 16


def simulate(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike = DEFAULT_SCHEDULE,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
    engine: str = "event",
    cache: str = "line",
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    progress: Progress | None = None,
) -> Result:
    """Predict one launch.

    `start` is "cold" (an empty L2), "warm" (the same launch has just run) or "rotating" (it has just
    run on other inputs, into the same output). `l2_capacity` is "full", "safe" or a fraction.
    """
    case = Case.of(gemm, chip_for(soc, l2_capacity, assume), schedule, kernel)
    return run_case(case, engine, cache, start, progress)


def run_case(
    case: Case,
    engine: str = "event",
    cache: str = "line",
    start: str = "cold",
    progress: Progress | None = None,
) -> Result:
    engine, start = ENGINE.parse("engine", engine), START.parse("start", start)
    plan = case.plan
    inputs = Inputs(plan.gemm, case.soc, plan.schedule, plan.kernel, start)
    if engine != "analytic":
        return _run_chain([case], engine, cache, start, progress, inputs)[0]
    from l2sim.analytic import model, report

    CACHE.parse("cache", cache)
    launch = model.launch(case, start)
    tally = report.tally_of(launch)
    explanation = report.explain(launch, tally)
    notes = analytic_limits(case.soc)
    return case.result(tally, notes, engine=engine, cache=None, explanation=explanation, _inputs=inputs)


def run_for_totals(case: Case, engine: str, cache: str, start: str, progress: Progress | None) -> Totals:
    """As `run_case`. The whole Result would nearly double the cost of an analytic run."""
    if engine != "analytic":
        return totals_of(run_case(case, engine, cache, start, progress))
    from l2sim.analytic import model, report

    tally = report.tally_of(model.launch(case, START.parse("start", start)))
    return totals_from(tally, case.soc, str(case.plan.schedule))


def estimate(cases: Iterable[Case], start: str = "cold") -> list[Estimate]:
    """The analytic engine's figures for many cases. It is quickest if those of one GEMM and kernel adjoin."""
    from l2sim.analytic import model, report

    start = START.parse("start", start)
    return [report.estimate_of(model.launch(case, start)) for case in cases]


def miss_curve(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike = DEFAULT_SCHEDULE,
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
    from l2sim.analytic import model, report

    case = Case.of(gemm, chip_for(soc, None, assume), schedule, kernel)
    sizes_bytes = _curve_sizes(case) if sizes is None else list(several(size(1, 2**50)).parse("sizes", sizes))
    if not 0 < len(sizes_bytes) <= MAX_CURVE_SIZES:
        raise InputError(f"sizes lists {len(sizes_bytes):,} sizes; it must list 1 to {MAX_CURVE_SIZES:,}")
    capacities = np.array(sizes_bytes) / case.soc.line_size_bytes
    return report.curve_of(model.launch(case, START.parse("start", start), capacities), sizes_bytes)


def _curve_sizes(case: Case) -> list[int]:
    own = case.soc.l2_size_bytes
    tensors = sum(one.size_bytes for one in tensors_of(case.plan.gemm, case.plan.slices).values())
    low, high = floor(log2(min(MIB, own, tensors))), ceil(log2(2 * max(own, tensors)))
    spaced = np.logspace(low, high, (high - low) * _CURVE_SIZES_PER_OCTAVE + 1, base=2)
    return sorted({own, *map(round, spaced.tolist())})


def simulate_chain(
    gemms: Sequence[Gemm],
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike | Sequence[ScheduleLike] = DEFAULT_SCHEDULE,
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
    cases = [Case.of(gemm, chip, *how) for gemm, *how in zip(gemms, schedules, kernels, strict=True)]
    for position, (first, second) in enumerate(pairwise(gemms), 1):
        _check_link(position, first, second)
    return _run_chain(cases, engine, "line", start, progress)


def replay(
    streams: Iterable[Iterable[Read | Write]],
    soc: SocLike = DEFAULT_SOC,
    *,
    engine: str = "event",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    progress: Progress | None = None,
) -> Result:
    """Run one list of reads and writes on each core, through the line cache, from a cold start."""
    chip = chip_for(soc, l2_capacity, assume)
    engine = EVENT_ENGINE.parse("engine", engine)
    program = stream_program(streams, chip)
    (tally,) = launch_all([program], chip, engine, "line", usable_ways(chip), progress)
    notes = (*filter(None, [chip.caution]), *notes_on(chip))
    return result_from(tally, chip, dict.fromkeys(program.operands), engine=engine, cache="line", notes=notes)


def launch_all(
    programs: Sequence[Program],
    soc: Soc,
    engine: str,
    cache: str,
    ways: int,
    progress: Progress | None = None,
    log_size: int = 0,
) -> list[Tally]:
    from l2sim.engines.machine import Machine

    total, done = sum(program.transfer_count for program in programs), 0

    def on_progress(served: int) -> None:
        nonlocal done
        done += served
        if progress:
            progress(done, total)

    machine = Machine(soc, programs, engine, cache, ways, on_progress, log_size)
    return [machine.launch(program) for program in programs]


def _run_chain(
    cases: list[Case],
    engine: str,
    cache: str,
    start: str,
    progress: Progress | None,
    inputs: Inputs | None = None,
) -> list[Result]:
    engine, cache = EVENT_ENGINE.parse("engine", engine), CACHE.parse("cache", cache)
    programs = launches_of(cases, START.parse("start", start))
    soc = cases[0].soc
    notes: tuple[str, ...] = ()
    if cache == "block" and (reason := _why_block_fails(cases[0], programs[-1], start)):
        cache, notes = "line", (f"The line cache was used in place of the block cache, because {reason}.",)
    tallies = launch_all(programs, soc, engine, cache, min(case.ways for case in cases), progress)
    measured = zip(cases, tallies[-len(cases) :], strict=True)
    return [case.result(tally, notes, engine=engine, cache=cache, _inputs=inputs) for case, tally in measured]


def sets_decide(case: Case, start: str) -> bool:
    """Whether the hit rate turns on which sets the lines fall in, so that only the line cache is reliable."""
    from l2sim.analytic.report import sets_sway

    return sets_sway(case, start) > MAX_SETS_SWAY


def _why_block_fails(case: Case, program: Program, start: str) -> str:
    if reason := why_line_is_needed(program, case.soc):
        return reason
    return "conflicts in the sets decide what hits" if sets_decide(case, start) else ""


def launches_of(cases: list[Case], start: str) -> list[Program]:
    """The launches to measure, after those that set up the starting state.

    One earlier launch is enough: under LRU, nothing older than it can be hit, or is dirty.
    """
    first = _lower_chain(cases, 0, None)
    if start == "rotating":
        return first + _lower_chain(cases, first[-1].end_address, first)
    return first * (2 if start == "warm" else 1)


def _lower_chain(cases: list[Case], address: int, outputs_of: list[Program] | None) -> list[Program]:
    programs: list[Program] = []
    for position, case in enumerate(cases):
        placed = outputs_of[position].addresses if outputs_of else {}
        shared = {operand: placed[operand] for operand in (C, WORKSPACE) if operand in placed}
        if programs:
            shared[A] = programs[-1].addresses[C]
        programs.append(lower(case.plan, case.soc, address, shared))
        address = programs[-1].end_address
    if len(programs) > 1:
        # One GEMM's tiles of C and the next one's panels of A overlap.
        for transfers in (phase.transfers for program in programs for phase in program.phases):
            transfers["exclusive"] &= (transfers["operand"] != A) & (transfers["operand"] != C)
    return programs


def _check_link(position: int, first: Gemm, second: Gemm) -> None:
    """A is read at C's addresses, so the two must be the same bytes."""
    links = {
        "rows": (first.m, second.m),
        "groups": (first.group_rows, second.group_rows),
        "matrices": (len(first.group_depths) or first.batch, second.batch),
        "columns": (first.n, second.k),
        "element bits": (first.output_bits, second.input_bits),
        "layout": ("mk", second.a_layout),
        "row pitch": (first.pitch_elements("c"), second.pitch_elements("a")),
    }
    for what, (output, wanted) in links.items():
        if output != wanted:
            raise InputError(
                f"the output of GEMM {position} is not the input of GEMM {position + 1}: "
                f"they differ in {what}, {output} and {wanted}"
            )
