"""This module is the command `l2sim confirm`: its flags, and how it prints a Confirmation."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import typer

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import parse_assignments
from l2sim.base.settings.units import counted, format_bandwidth, format_bytes
from l2sim.cli.flags import OutputFlags, ProblemFlags, RunFlags, ShapeFlags, Text, flag
from l2sim.cli.output import cell, plain, print_known, say, say_labelled, say_notes
from l2sim.devices import DeviceError, device_class
from l2sim.hardware import DEFAULT
from l2sim.measuring.confirmation import confirmation
from l2sim.measuring.confirmation.agreement import NOT_MEASURED, Agreement, Confirmation, TimedCandidate
from l2sim.problems import DEFAULT_KERNEL, load_kernel
from l2sim.readers.shape_lists import ShapesLike, load_shapes

_EXIT_DEVICE_FAILED = 1
_SOURCE_PANEL, _DEVICE_PANEL = "Where the times come from", "On a device"


@dataclass(frozen=True)
class ConfirmFlags:
    """The flags that are passed to `l2sim.confirm` unchanged, under the same names."""

    device: Annotated[Text, flag(_SOURCE_PANEL, "cpu|cuda|npu", "Run l2sim's own kernel there.")] = None
    write_candidates: Annotated[
        Text, flag(_SOURCE_PANEL, "FILE", "Write a CSV to fill in with your own kernel's times.")
    ] = None
    script: Annotated[
        Text,
        flag(
            _SOURCE_PANEL, "FILE.py", "With --write-candidates: hand them to pto-isa's runner, or to mstuner."
        ),
    ] = None
    times: Annotated[Text, flag(_SOURCE_PANEL, "FILE", "Judge a filled-in CSV, or a saved run.")] = None
    baseline: Annotated[
        Text,
        flag(_SOURCE_PANEL, "FILE", "Compare with a saved run. With no shape given, run its cases again."),
    ] = None
    cases: Annotated[
        Text, flag("Order", "FILE", "Take the shapes and candidates from a CSV, such as tune's shortlist.")
    ] = None
    runs: Annotated[
        Text, flag("Order", "N", "So many candidates in all: those that tell calibrate most. Try 32.")
    ] = None
    rounds: Annotated[Text, flag(_DEVICE_PANEL, "N", "Times to run each candidate. Default: 5 to 21.")] = None
    threads: Annotated[
        Text, flag(_DEVICE_PANEL, "N", "For cpu: threads that share the cache. Default: 1.")
    ] = None
    counters: Annotated[
        bool, flag(_DEVICE_PANEL, None, "For npu: also read the L2 counters.", "--counters")
    ] = False
    seed: Annotated[str, flag(_DEVICE_PANEL, "N", "Of the inputs, and of the order in each round.")] = "0"
    save: Annotated[Text, flag(_DEVICE_PANEL, "FILE", "Keep the measurements in a CSV, as they come.")] = None
    soc: Annotated[
        Text, flag("Model", "NAME|FILE", "The chip that predicts. Default: the device's, or the file's.")
    ] = None
    kernel: Annotated[
        Text, flag("Model", "NAME|FILE", "Default: the device's or the file's; otherwise pto.")
    ] = None
    start: Annotated[
        Text, flag("Model", "cold|warm|rotating", "What L2 holds at each launch. Default: cold.")
    ] = None
    l2_capacity: Annotated[Text, flag("Model", "full|safe|FRACTION", "The share of L2 to model.")] = None
    assume: Annotated[str, flag("Model", "NAME", "Predict under another of tune's assumptions.")] = DEFAULT


def confirm(
    flags: ConfirmFlags,
    problem: ProblemFlags,
    many: ShapeFlags,
    run: RunFlags,
    output: OutputFlags,
    schedules: Annotated[
        list[str] | None,
        flag(
            "Order",
            "NAME[:KEY=VALUE,...]",
            "A candidate, or FILE.py:function. Repeatable. Default: about ten are chosen.",
            "--schedule",
        ),
    ] = None,
    tile: Annotated[Text, flag("Model", "MxNxK", "The output tile, and the depth of one panel.")] = None,
    settings: Annotated[
        list[str] | None,
        flag(
            "Model", "KEY=VALUE", "Change a figure: l2_ways=16, kernel.shuffle_k=true. Repeatable.", "--set"
        ),
    ] = None,
) -> None:
    """Time the candidates on a real device, and say whether the predicted ranking holds.

    With no shape, cpu picks three, and the others run pto-isa's nine (--shapes upstream).

    Example: l2sim confirm --device npu -m 4096 -n 16384 -k 16384 --save board.csv
    """
    if output.plot is not None and flags.write_candidates is not None:
        raise InputError("--plot needs measured times; give it with --times, once the file is filled in")
    changes = parse_assignments(settings or ()) | ({} if tile is None else {"kernel.tile": tile})
    shapes = _shapes(problem, many, flags, tile)
    try:
        with run.watched("Confirming") as running:
            result = confirmation.confirm(
                shapes, schedules=schedules or None, settings=changes, **vars(flags), **running
            )
    except DeviceError as error:
        print("l2sim:", "\n".join(map(plain, str(error).splitlines())), file=sys.stderr)
        raise typer.Exit(_EXIT_DEVICE_FAILED) from None
    output.report(result, partial(_print_confirmation, flags=flags))


def _shapes(problem: ProblemFlags, many: ShapeFlags, flags: ConfirmFlags, tile: Text) -> ShapesLike | None:
    """Return the shapes that the flags name, or None if they leave the choice to `l2sim.confirm`."""
    given = problem.given()
    if many == ShapeFlags(confirmation.UPSTREAM):
        return load_shapes(confirmation.UPSTREAM_SHAPES, **given)
    if many.given or not given:
        return many.load(problem)
    if flags.device is not None:
        # Without --dtype, the shape takes the type that the device prefers.
        problem = ProblemFlags(**{"dtype": device_class(flags.device).dtype, **given})
    return problem.gemm(load_kernel(flags.kernel or DEFAULT_KERNEL, tile=tile))


def _print_confirmation(result: Confirmation, flags: ConfirmFlags) -> None:
    if result.verdict == NOT_MEASURED and flags.write_candidates is not None:
        say(f"Predicted for {result.soc.name} (simulated)")
    else:
        say(f"Measured on {result.device_name}" if result.device_name else f"Times from {flags.times}")
        say(f"Predicted for {_describe_model(result)}")
    for shape in result.shapes:
        say()
        _print_shape(shape)
    say()
    if flags.script is not None:
        say(f"Wrote {flags.write_candidates} and {flags.script}.", style="bold")
        say(f"The first lines of {flags.script} say what to run on the board.")
    elif flags.write_candidates is not None:
        say(f"Wrote {flags.write_candidates}. Fill in its time_us column, then run:", style="bold")
        say(f"l2sim confirm --times {flags.write_candidates}")
    elif len(result.shapes) > 1 and result.verdict != NOT_MEASURED:
        say(f"Verdict: {result.verdict}. At worst over the shapes: {_describe_scores(result)}.", style="bold")
    else:
        say(f"Verdict: {result.verdict}.", style="bold")
    say_notes(result.notes)
    if flags.save is not None:
        say(f"Wrote {flags.save}")


def _describe_model(result: Confirmation) -> str:
    soc = result.soc
    name = "this device" if soc.name == result.device_name else soc.name
    sizes = f"{counted(soc.cores, 'core')}, {format_bytes(soc.l2_size_bytes)} of cache"
    return f"{name}: {sizes}, {format_bandwidth(soc.memory_bandwidth_bytes_per_s)} from memory"


def _describe_scores(judged: Confirmation | Agreement) -> str:
    """Return the scores that are known, as in "Spearman 0.95, regret 1.2%"."""
    parts = {
        "Spearman {:.2f}": judged.spearman,
        "regret {:.1%}": judged.regret,
        "the recipe's regret {:.1%}": judged.recipe_regret,
    }
    return ", ".join(form.format(value) for form, value in parts.items() if value is not None)


def _print_shape(shape: Agreement) -> None:
    tiles = {candidate.tile for candidate in shape.candidates}
    shared_tile = f", tile {tiles.pop()}" if len(tiles) == 1 else ""
    say(f"{shape.gemm}{shared_tile}, {shape.start} start")
    best = shape.measured_best
    print_known([_cells(row, best) for row in shape.candidates], absent="")
    if shape.verdict != NOT_MEASURED:
        pairs = ", ".join(f"{count} {outcome}" for outcome, count in shape.pairs.items())
        say_labelled(f"{shape.verdict.capitalize()}:", f"{_describe_scores(shape)}; pairs: {pairs}")
    if shape.matmul_ratio is not None:
        say(f"torch.matmul: {shape.matmul_us:,.1f} us. The best here takes {shape.matmul_ratio:.2f}x that.")


def _cells(row: TimedCandidate, best: list[str]) -> dict[str, str]:
    """Return the candidate's cells, by heading. `best` names the fastest, and then those that tie with it."""
    mark = "best" if best[:1] == [row.name] else "tie"
    return {
        "candidate": f"{row.name} (recipe)" if row.is_recipe else row.name,
        "predicted us": f"{row.predicted_us:,.1f}",
        "measured us": cell(row.measured_us, ",.1f", ""),
        "noise": cell(row.noise, ".1%", ""),
        "": mark if row.name in best else "",
        "predicted hits": f"{row.predicted_l2_read_hit_rate:.1%}",
        "counted hits": cell(row.measured_l2_read_hit_rate, ".1%", ""),
        "baseline us": cell(row.baseline_us, ",.1f", ""),
        "now": row.change or "",
    }
