"""The command `l2sim simulate`, and its screen."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import l2sim
from l2sim.base.errors import InputError
from l2sim.base.files.outputs import check_writable
from l2sim.base.settings.units import counted, format_bytes
from l2sim.cli import flags
from l2sim.cli.flags import Text, flag, picture_flag
from l2sim.cli.output import (
    RESULT_COLUMNS,
    describe_range,
    print_results,
    print_table,
    progress_bar,
    result_cells,
    say,
    say_labelled,
    say_notes,
    say_origin,
    say_served,
)
from l2sim.cli.work import WorkFlags
from l2sim.hardware import Soc
from l2sim.plots.perfetto import DEFAULT_SLICES, SLICES
from l2sim.problems import load_kernel
from l2sim.running.results import PIPES, Result
from l2sim.running.simulation import setup_of
from l2sim.running.traces.rerun import case_of

_ONE_CORE = "One core makes the accesses, in the file's order. Read the counts, and not the time."
_OTHER_COUNTS = "A replay of the line trace gives the counts of --engine event --cache line, not these."
_TERMS = {
    "cube": "multiplying",
    "pipeline": "the cube idle although every load hits",
    "misses": "a core's own misses",
    "waiting": "waiting for lines that another core fetches",
    "memory": "the memory's bandwidth",
    "idle": "cores that have finished, or have no tile",
    "vector": "work on the vector cores, and starting them",
    "launch": "the fixed cost of a launch",
}


def simulate(
    problem: flags.ProblemFlags,
    work: WorkFlags,
    many: flags.ShapeFlags,
    target: flags.TargetFlags,
    model: flags.ModelFlags,
    output: flags.OutputFlags,
    schedule: flags.ScheduleFlag = None,
    per_core: Annotated[bool, flag("Output", None, "Show each core's counters too.", "--per-core")] = False,
    picture: Annotated[
        Text,
        picture_flag(
            "waves (the default), cores, operators, occupancy, miss-curve, roofline, reuse or optimum"
        ),
    ] = None,
    trace: Annotated[
        Text, flag("Output", "FILE", "Write a timeline for Perfetto: .json or .json.gz.")
    ] = None,
    max_slices: Annotated[str, flag("Output", "N", "The trace's pipes stop after this many slices.")] = str(
        DEFAULT_SLICES
    ),
    line_trace: Annotated[
        Text, flag("Output", "FILE", "Write every line access: .csv, or .bin for libCacheSim.")
    ] = None,
    replay: Annotated[Text, flag("Problem", "FILE", "In place of a GEMM: a trace of addresses.")] = None,
) -> None:
    """Predict the time, hit rate and traffic of one GEMM, of attention, or of a step of a model.

    Example: l2sim simulate -m 4096 -n 16384 -k 16384 --soc 910B2 --schedule n-group:width=5
    """
    slices = SLICES.parse("max_slices", max_slices)
    output.check_picture(Result, picture)
    check_writable(trace)
    if line_trace is not None:
        from l2sim.running.traces.line_trace import check_trace_file, check_trace_size  # it loads Numba

        check_trace_file(line_trace)
    origin, start = "", model.start_or_default
    if replay is None:
        whole = work.step(problem, many) if many.given else work.whole(problem, many, target)
        gemm = whole or problem.gemm(target.kernel)
        if line_trace is not None:
            setup = setup_of(gemm, target.soc, schedule, target.kernel_for(gemm), start)
            check_trace_size(line_trace, gemm, target.soc, schedule, setup.kernel, setup.start)
        # A step of a model runs only on the event engine's line cache, so nothing is quicker for it.
        quicker = model.quicker if whole is None else "" if many.given else model.quicker_for_attention
        with progress_bar("Simulating", quicker) as progress:
            result = l2sim.simulate(
                gemm,
                target.soc,
                schedule,
                kernel=target.kernel_for(gemm),
                progress=progress,
                **model.arguments(),
            )
        if case := case_of(result).lone_gemm:
            origin = case.origin
    elif (
        problem.given()
        or many.given
        or work != WorkFlags()
        or schedule is not None
        or target.kernel != load_kernel()
    ):
        raise InputError("--replay gives the whole work; leave out the problem, the kernel and the schedule")
    else:
        result = _replayed(replay, target.soc, model)
    if trace:
        l2sim.trace(result, trace, max_slices=slices)
    if line_trace is not None:
        with progress_bar("Writing the line trace", "") as progress:
            l2sim.line_trace(result).save(line_trace, progress)
        if result.cache != "line":
            result = replace(result, notes=(*result.notes, _OTHER_COUNTS))
    output.report(result, partial(_print_result, replay or gemm, origin, start, per_core), picture)


def _replayed(path: str, soc: Soc, model: flags.ModelFlags) -> Result:
    with progress_bar("Simulating") as progress:
        result = l2sim.replay(l2sim.load_trace(path, soc), soc, progress=progress, **model.arguments())
    return replace(result, notes=(*result.notes, _ONE_CORE))


def _print_result(problem: object, origin: str, start: str, per_core: bool, result: Result) -> None:
    tiles = f": {result.tiles:,} tiles of {result.tile}, blockDim {result.block_dim}" if result.tile else ""
    say(f"{problem} on {result.soc}{tiles}")
    if origin:
        say_origin(origin)
    say_served(result.served)
    cache = f", {result.cache} cache" if result.cache else ""
    started = "" if result.served else f", {start} start"
    say(f"Simulated, not measured ({result.engine} engine{cache}{started})")
    say()
    if result.operators:
        _print_operators(result)
    else:
        print_results({result.schedule or "as listed": result}, "schedule")
    say()
    say(describe_range(result))
    say()
    _print_operands(result)
    say()
    ratios = ", ".join(f"{pipe} {ratio:.2f}" for pipe, ratio in result.pipe_ratios.items())
    say(f"Pipe ratios: {ratios}. Memory is {result.memory_utilisation:.0%} busy.")
    if result.traffic_bound_bytes:
        say(f"No order can read less than {format_bytes(result.traffic_bound_bytes)} from memory.")
    if result.padded_flops > result.flops:
        say(f"Padding adds {result.padded_flops / result.flops - 1:.1%} to the useful FLOPs.")
    _print_explanation(result)
    if per_core:
        say()
        _print_cores(result)
    say_notes(result.notes)


def _print_operators(result: Result) -> None:
    rows = [(row.name, row.count, f"{row.share:.1%}", *result_cells(row)) for row in result.operators]
    print_table(
        ("operator", "count", "share", *RESULT_COLUMNS),
        [*rows, ("whole step", "", "", *result_cells(result))],
    )
    # A GEMM's name says what it is, but attention and recurrent states need a line each.
    mixers = {f"{name}:": str(case) for name, case, _ in case_of(result).links if not case.lone_gemm}
    for label, text in mixers.items():
        say_labelled(label, text, max(map(len, mixers)))


def _print_operands(result: Result) -> None:
    rows = (
        (
            name,
            f"{traffic.read_hit_rate:.1%}" if traffic.read_hits + traffic.read_misses else "-",
            *map(format_bytes, (traffic.read_bytes, traffic.written_bytes)),
            *map(format_bytes, (traffic.memory_read_bytes, traffic.memory_write_bytes)),
        )
        for name, traffic in result.operands.items()
    )
    print_table(("operand", "L2 hits", "loaded", "stored", "mem read", "mem write"), rows)


def _print_cores(result: Result) -> None:
    # Vector work that is timed in closed form has a ratio, but no time for each core.
    has_vector_times = any(core.vector_us for core in result.cores)
    times = ("time", *(result.pipe_ratios if has_vector_times else PIPES))
    rows = (
        (
            core.core,
            *(f"{getattr(core, f'{name}_us'):,.1f}" for name in times),
            core.read_hits,
            core.read_misses,
        )
        for core in result.cores
    )
    print_table(("core", *(f"{name} us" for name in times), "read hits", "read misses"), rows)


def _print_explanation(result: Result) -> None:
    """Print the analytic engine's account of the time. A result of another engine has none."""
    explanation = result.explanation
    if explanation is None:
        return
    say()
    say(
        f"{counted(explanation.waves, 'wave')} of tiles. The largest touches "
        f"{format_bytes(explanation.wave_bytes)}, and the kernel has "
        f"{format_bytes(explanation.usable_l2_bytes)} of L2."
    )
    say()
    traffic = (
        (name, *map(format_bytes, (reuse.compulsory_bytes, reuse.capacity_bytes, reuse.working_set_bytes)))
        for name, reuse in explanation.operands.items()
    )
    print_table(("operand", "compulsory reads", "capacity reads", "working set"), traffic)
    say()
    terms = (
        (name, f"{time_us:,.1f}", f"{time_us / result.time_us:.1%}", _TERMS[name])
        for name, time_us in explanation.terms_us.items()
    )
    print_table(("term", "time us", "share", "spent on"), terms, left=(0, 3))
    say()
    bounds = ", ".join(f"{name} {time_us:,.1f}" for name, time_us in explanation.bounds_us.items())
    say(f"Each resource alone would need, in us: {bounds}.")
