"""Print the result of `l2sim confirm`: the candidates that it wrote, or its verdict on their times."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

from l2sim.base.settings.units import counted, format_bandwidth, format_bytes
from l2sim.cli.next_commands import command_line
from l2sim.cli.output import WithFlags, cell, print_known, say, say_conclusion, say_notes, say_paragraph
from l2sim.cli.wording import sentences
from l2sim.measuring.confirmation.agreement import (
    CONFIRMED,
    NOT_MEASURED,
    REFUTED,
    TOO_NOISY,
    Agreement,
    Confirmation,
    TimedCandidate,
)
from l2sim.measuring.confirmation.pto_isa import PtoIsaRunner

_CANDIDATES_SHOWN = 10
_SHAPES_SHOWN = 13
_BOARD = {"output": "board.toml"}
_VERDICTS = {
    CONFIRMED: "The measured times agree with the predicted ranking.",
    REFUTED: "The measured times contradict the predicted ranking.",
    TOO_NOISY: "The measured times neither confirm nor refute the predicted ranking.",
    NOT_MEASURED: "No shape has two candidates to compare.",
}


class Written(NamedTuple):
    """What `--write-candidates` was asked to write.

    Attributes:
        path: The file of candidates.
        script: The script that times them, if one was asked for.
        is_for_calibrate: Whether `--runs` chose the candidates.
        functions: The orders that the user gave as Python functions, which `calibrate` cannot run.
        chip: The flags that name the chip, which mstuner's results do not record.
    """

    path: str
    script: str | None
    is_for_calibrate: bool
    functions: list[str]
    chip: Mapping[str, object]


def print_candidates(written: Written, verbose: bool, result: Confirmation) -> None:
    """Say what was written, and how to time it."""
    shapes = result.shapes
    work = _describe_shape(shapes[0]) if len(shapes) == 1 else counted(len(shapes), "shape")
    say(f"Candidates for {work}, on {result.soc.name}")
    say()
    also = "" if written.script is None else f", and the script {written.script}"
    say(f"Wrote {counted(len(result.candidates), 'candidate')} to {written.path}{also}.", style="bold")
    say()
    if verbose:
        _print_each_shape(result)
    cause = (
        "These runs were chosen because their times depend the most on what is not known about your board."
        if written.is_for_calibrate
        else _predicted_gap(result)
    )
    say_conclusion(cause, "Nothing has been measured yet.", _how_to_time(written, result), result.notes)


def _predicted_gap(result: Confirmation) -> str:
    gap = max(shape.candidates[-1].predicted_us / shape.candidates[0].predicted_us for shape in result.shapes)
    if len(result.candidates) == len(result.shapes):
        return ""
    amount = f"{'up to ' if len(result.shapes) > 1 else ''}{gap - 1:.1%}"
    return f"The slowest candidate for a shape is predicted to take {amount} longer than the fastest."


def _how_to_time(written: Written, result: Confirmation) -> WithFlags:
    path, script, is_for_calibrate, functions, _ = written
    times, chip, lines = path, {}, []
    if script is None:
        how = f"Time each row of {path} with your kernel, and fill in its time_us column."
    elif any(PtoIsaRunner.column in row.labels for row in result.candidates):
        how = (
            "Copy both files to the board, run the script there to fill in the times, and bring the CSV back."
        )
        lines = [shlex.join(["python", script, "PATH_TO_PTO_ISA"])]
    else:
        how = f"Follow the first lines of {script} to run mstuner on the board, and bring its results back."
        times, chip = "RESULTS.csv", dict(written.chip)
    check = command_line("confirm", {"times": times, "schedule": functions}, chip)
    calibrate = command_line("calibrate", times, chip, _BOARD)
    if functions:
        return WithFlags(f"{how} Then check the ranking:", check, lines)
    if is_for_calibrate:
        return WithFlags(f"{how} Then fit the model to your board:", calibrate, lines)
    return WithFlags(
        f"{how} Then check the ranking, and fit the model to your board:", calibrate, [*lines, check]
    )


def print_verdict(
    times: str | None, save: str | None, calibrate: str, verbose: bool, result: Confirmation
) -> None:
    """Print the verdict on the times in the file `times`, or on those that a device just took.

    `calibrate` is the command that fits a board to the times, or "" if there is none.
    """
    say(f"Measured on {result.device_name}" if result.device_name else f"Times from {times}")
    say(f"Predicted for {_describe_model(result)}")
    say()
    say(f"Verdict: {result.verdict}. {_VERDICTS[result.verdict]}", style="bold")
    say()
    if verbose:
        _print_each_shape(result)
    elif len(result.shapes) == 1:
        _print_shape(result.shapes[0], verbose=False)
    else:
        _print_summary(result.shapes)
    if changes := Counter(row.change for row in result.candidates if row.change):
        counts = f"{changes['faster']} ran faster, {changes['slower']} slower and {changes['same']} the same"
        say(f"Compared with the baseline, {counts}.")
    if save is not None:
        say(f"Wrote the times to {save}.")
    if changes or save is not None:
        say()
    scores = _describe_scores(result)
    details = (
        {"Scores": f"At worst over the shapes, {scores}."}
        if verbose and scores and result.shapes[1:]
        else None
    )
    next_step = _next_step(result, calibrate, is_in_file=bool(times or save), is_from_device=times is None)
    say_conclusion(_cause(result), _how_sure(result), next_step, result.notes, details)


def _describe_model(result: Confirmation) -> str:
    soc = result.soc
    name = "this device" if soc.name == result.device_name else soc.name
    sizes = f"{counted(soc.cores, 'core')}, {format_bytes(soc.l2_size_bytes)} of cache"
    return f"{name}, with {sizes} and {format_bandwidth(soc.memory_bandwidth_bytes_per_s)} from memory"


def _describe_shape(shape: Agreement) -> str:
    tiles = {candidate.tile for candidate in shape.candidates}
    shared_tile = f", tile {tiles.pop()}" if len(tiles) == 1 else ""
    return f"{shape.gemm}{shared_tile}, {shape.start} start"


def _describe_scores(scored: Confirmation | Agreement) -> str:
    """Return a clause with the scores that are known."""
    parts = {
        "Spearman's rank correlation is {:.2f}": scored.spearman,
        "the predicted best takes {:.1%} longer than the fastest": scored.regret,
        "the recipe takes {:.1%} longer": scored.recipe_regret,
    }
    return ", and ".join(form.format(value) for form, value in parts.items() if value is not None)


def _describe_pairs(shapes: Sequence[Agreement]) -> str:
    right, wrong, tied = map(sum, zip(*(shape.pairs.values() for shape in shapes), strict=True))
    return (
        f"Of {counted(right + wrong + tied, 'pair')} of candidates, the prediction ranks {right:,} rightly "
        f"and {wrong:,} wrongly, with {tied:,} too close to call."
    )


def _print_each_shape(result: Confirmation) -> None:
    for shape in result.shapes:
        _print_shape(shape, verbose=True)


def _print_shape(shape: Agreement, verbose: bool) -> None:
    say(_describe_shape(shape))
    best = shape.measured_best
    rows = [
        row
        for rank, row in enumerate(shape.candidates)
        if verbose or rank < _CANDIDATES_SHOWN or row.is_recipe or best[:1] == [row.name]
    ]
    print_known([_cells(row, best, verbose) for row in rows], absent="")
    if hidden := len(shape.candidates) - len(rows):
        say(f"Add --verbose to see {counted(hidden, 'more candidate')}.")
    if verbose and shape.verdict != NOT_MEASURED:
        scores = f"{_describe_pairs([shape])} Here {_describe_scores(shape)}."
        say_notes([scores], f"{shape.verdict.capitalize()}:")
    if shape.matmul_ratio is not None:
        say_paragraph(
            f"torch.matmul takes {shape.matmul_us:,.1f} us, and the fastest candidate takes "
            f"{shape.matmul_ratio:.2f} times as long."
        )
    say()


def _cells(row: TimedCandidate, best: list[str], verbose: bool) -> dict[str, str]:
    """Return the candidate's cells, by heading. `best` names the fastest, and then those that tie with it."""
    mark = "fastest" if best[:1] == [row.name] else "as fast"
    # A user who asked for the counters sees them without --verbose.
    has_hits = verbose or row.measured_l2_read_hit_rate is not None
    return {
        "candidate": f"{row.name} (recipe)" if row.is_recipe else row.name,
        "predicted (us)": f"{row.predicted_us:,.1f}",
        "measured (us)": cell(row.measured_us, ",.1f", ""),
        "noise": cell(row.noise, ".1%", ""),
        "": mark if row.name in best else "",
        "predicted\nL2 hits": f"{row.predicted_l2_read_hit_rate:.1%}" if has_hits else "",
        "measured\nL2 hits": cell(row.measured_l2_read_hit_rate, ".1%", ""),
        "baseline (us)": cell(row.baseline_us, ",.1f", ""),
        "change": row.change or "",
    }


def _print_summary(shapes: Sequence[Agreement]) -> None:
    """Print a row for each shape, with the worst verdicts first."""
    worst_first = sorted(
        shapes, key=lambda shape: (REFUTED, TOO_NOISY, CONFIRMED, NOT_MEASURED).index(shape.verdict)
    )
    rows = [
        {
            "shape": str(shape.gemm),
            "verdict": shape.verdict,
            "fastest candidate": next(iter(shape.measured_best), "-"),
            "time lost by\nl2sim's choice": cell(shape.regret, ".1%"),
            "fastest time over\ntorch.matmul's": cell(shape.matmul_ratio, ".2f"),
        }
        for shape in worst_first[:_SHAPES_SHOWN]
    ]
    print_known(rows)
    say(f"Add --verbose to see the candidates of all {len(shapes):,} shapes.")
    say()


def _cause(result: Confirmation) -> str:
    if result.regret is None:
        return ""
    if round(result.regret, 3):
        amount = f"{'up to ' if result.shapes[1:] else ''}{result.regret:.1%}"
        regret = f"The candidate that was predicted to be best took {amount} longer than the fastest."
    else:
        regret = "The candidate that was predicted to be best was the fastest."
    return sentences(regret, _describe_pairs(result.shapes))


def _how_sure(result: Confirmation) -> str:
    timed = [row for row in result.candidates if row.measured_us]
    noises = [row.noise for row in timed if row.noise is not None]
    errors = [abs(row.predicted_us / row.measured_us - 1) for row in timed if row.measured_us]
    if result.verdict == NOT_MEASURED:
        return ""
    return sentences(
        f"A typical measured time is good to {median(noises):.1%}, which is its noise." if noises else "",
        f"The verdict is only about the ranking. The predicted times are off by {fmean(errors):.1%} on "
        "average.",
    )


def _next_step(
    result: Confirmation, calibrate: str, is_in_file: bool, is_from_device: bool
) -> str | WithFlags:
    if result.verdict == NOT_MEASURED:
        return (
            "Add --schedule with another order, so that there is a ranking to test." if is_from_device else ""
        )
    if result.verdict == TOO_NOISY:
        if not is_from_device:
            return "Time each candidate more often, and add the times to the file."
        rounds = max(row.rounds or 0 for row in result.candidates)
        return f"Run again when the machine is quiet, with more --rounds than the {rounds} of this run."
    if result.device not in (None, "npu"):
        return "To test the ranking for an Ascend board, use --device npu or --write-candidates."
    use = "Use the fastest candidate."
    if calibrate:
        return WithFlags(f"{use} To fit the model to your board for other shapes, run:", calibrate)
    return use if is_in_file else f"{use} To keep the times for `l2sim calibrate`, add --save runs.csv."
