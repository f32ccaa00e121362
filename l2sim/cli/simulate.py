"""The command `l2sim simulate`. Its screen is in prediction.py."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import l2sim
from l2sim.base.errors import InputError
from l2sim.base.files.outputs import check_writable
from l2sim.cli import flags
from l2sim.cli.flags import Text, flag, picture_flag
from l2sim.cli.next_commands import Typed
from l2sim.cli.output import progress_bar
from l2sim.cli.prediction import ONE_CORE, print_result
from l2sim.cli.sources import SourceFlags
from l2sim.cli.work import WorkFlags
from l2sim.hardware import Soc
from l2sim.plots.perfetto import DEFAULT_SLICES, SLICES
from l2sim.problems import load_kernel
from l2sim.running.results import Result
from l2sim.running.simulation import setup_of

_OTHER_COUNTS = (
    "Replaying the line trace gives the counts of --engine event --cache line, which may differ from these."
)


def simulate(
    problem: flags.ProblemFlags,
    work: WorkFlags,
    many: flags.ShapeFlags,
    given: SourceFlags,
    model: flags.ModelFlags,
    output: flags.OutputFlags,
    order: flags.ScheduleFlag = None,
    per_core: Annotated[
        bool, flag("Output", None, "Also print the times and counters of each core.", "--per-core")
    ] = False,
    picture: Annotated[
        Text,
        picture_flag(
            "waves (the default), cores, operators, occupancy, miss-curve, roofline, reuse or optimum"
        ),
    ] = None,
    trace: Annotated[
        Text, flag("Output", "FILE", "Write a timeline that Perfetto opens, as a .json or .json.gz file.")
    ] = None,
    max_slices: Annotated[
        str, flag("Output", "N", "The timeline shows at most this many loads, steps and stores.")
    ] = str(DEFAULT_SLICES),
    line_trace: Annotated[
        Text,
        flag(
            "Output", "FILE", "Write every access to a cache line, as a .csv file or a .bin for libCacheSim."
        ),
    ] = None,
    replay: Annotated[
        Text,
        flag("Problem", "FILE", "Run a trace of addresses through L2 in place of a GEMM, to count its hits."),
    ] = None,
) -> None:
    """Predict the time, L2 hit rate and memory traffic of a GEMM, attention or a step of a model.

    The screen also says what limits the time. Add --verbose to see the traffic of each tensor, and how busy
    each part of a core is.

    Example: l2sim simulate -m 1024 -n 7168 -k 8192 --schedule n-group:width=4

    Example: l2sim simulate --shapes qwen3-8b --tokens 512 --tensor-parallel 8
    """
    slices = SLICES.parse("max_slices", max_slices)
    output.check_picture(Result, picture)
    check_writable(trace)
    if line_trace is not None:
        from l2sim.running.traces.line_trace import check_trace_file, check_trace_size  # it loads Numba

        check_trace_file(line_trace)
    typed = Typed.of(problem, work, many, given.as_typed, model, schedule=order, replay=replay)
    inputs = given.load(problem, order, many.given, None if many.given else work.attention)
    problem, target, schedule, start = inputs.problem, inputs.target, inputs.schedule, model.start_or_default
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
    screen = partial(print_result, replay or gemm, typed, start, verbose=output.verbose, per_core=per_core)
    inputs.report(output, result, screen, picture)


def _replayed(path: str, soc: Soc, model: flags.ModelFlags) -> Result:
    with progress_bar("Simulating") as progress:
        result = l2sim.replay(l2sim.load_trace(path, soc), soc, progress=progress, **model.arguments())
    return replace(result, notes=(*result.notes, ONE_CORE))
