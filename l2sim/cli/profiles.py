"""Print the result of `l2sim profile`: the ranked matmuls, their counters, and a verdict on each."""

from collections import defaultdict
from dataclasses import replace

from l2sim.base.settings.units import counted
from l2sim.cli.flags import ModelFlags, TargetFlags
from l2sim.cli.next_commands import command_line, gemm_flags
from l2sim.cli.output import (
    WithFlags,
    cell,
    print_table,
    say,
    say_conclusion,
    say_labelled,
    say_notes,
    say_paragraph,
)
from l2sim.cli.wording import sentences
from l2sim.hardware.presets import preset_names
from l2sim.measuring.validation.profiles import ProfileComparison, ProfileRow
from l2sim.readers.cann_operators import short_name
from l2sim.readers.profiler import MSTUNER
from l2sim.running.results import PIPES

_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_ROWS_SHOWN = 6
_Numbered = list[tuple[int, ProfileRow]]


def print_comparison(
    comparison: ProfileComparison, target: TargetFlags, model: ModelFlags, schedule: str | None, verbose: bool
) -> None:
    """Print the screen. The user's flags are repeated in the command that it suggests."""
    every_row = list(enumerate(comparison.rows, 1))
    rows = every_row if verbose else every_row[:_ROWS_SHOWN]
    launches = sum(row.launches for row in comparison.rows)
    steps = f", in {counted(comparison.steps, 'step')}" if comparison.steps else ""
    matmuls = "1 launch of a matmul" if launches == 1 else f"{launches:,} launches of matmuls"
    say(f"The profile has {matmuls} and {comparison.other_kernels:,} of other kernels{steps}.")
    say_labelled("Chip:", comparison.chip_note or comparison.soc)
    say()
    say(_answer(comparison), style="bold")
    say()
    _print_times(rows, bool(comparison.steps), verbose)
    hidden = [
        f"{counted(len(every_row) - len(rows), 'more row')}" if len(rows) < len(every_row) else "",
        f"{counted(len(comparison.skipped), 'row')} that could not be read" if comparison.skipped else "",
    ]
    if any(hidden) and not verbose:
        say(f"Add --verbose to see {', and '.join(filter(None, hidden))}.")
    say()
    if verbose:
        _print_counters(rows)
        _print_verdicts(rows)
        say_notes(map(str, comparison.skipped), "Skipped:")
    notes = [*_notes_on_rows(rows), *comparison.notes]
    next_step = _next_step(comparison, target, model, schedule)
    say_conclusion(_cause(comparison.rows[0]), _how_sure(comparison), next_step, notes)


def _answer(comparison: ProfileComparison) -> str:
    ranked = [row for row in comparison.rows if row.saving_us is not None]
    if not ranked:
        return "No matmul could be simulated, so the time to be saved is unknown."
    total_us = sum(row.measured.time_us * row.launches for row in ranked) / (comparison.steps or 1)
    which = "The matmuls" if len(ranked) == len(comparison.rows) else "The simulated matmuls"
    return (
        f"{which} take {total_us:,.1f} us {'in a step' if comparison.steps else 'in all'}, of which at most "
        f"{sum(row.saving_us or 0 for row in ranked):,.1f} us could be saved."
    )


def _print_times(rows: _Numbered, has_steps: bool, verbose: bool) -> None:
    headers = ["#", "kernel", "shape", "runs", "measured\n(us each)"]
    headers += ["predicted\n(us each)", "error"] if verbose else []
    headers += ["could save\n(us a step)" if has_steps else "could save\n(us in all)"]
    headers += [] if verbose else ["limited by\nL2 misses"]
    print_table(headers, [(number, *_time_cells(row, verbose)) for number, row in rows], left=(1, 2))


def _cause(first: ProfileRow) -> str:
    """Return what is known of why the first row, which has the most to save, is slow."""
    if first.impossible:
        return ""
    verdict = {
        True: "L2 misses limit row 1",
        False: "L2 misses do not limit row 1",
        None: "It is unknown whether L2 misses limit row 1",
    }
    ideal = ""
    if first.roofline_us and first.saving_us:
        ideal = f"At the chip's peak rates, that matmul would take {first.roofline_us:,.1f} us."
    return sentences(f"{verdict[first.miss_bound]} ({first.evidence}).", ideal)


def _how_sure(comparison: ProfileComparison) -> str:
    errors = [abs(row.error) for row in comparison.rows if row.error is not None]
    bound = "Each saving is an upper limit: the measured time, less the time at the chip's peak rates."
    return sentences(
        bound if any(row.saving_us is not None for row in comparison.rows) else "",
        f"The simulated times are off by {sum(errors) / len(errors):.0%} on average." if errors else "",
    )


def _next_step(
    comparison: ProfileComparison, target: TargetFlags, model: ModelFlags, schedule: str | None
) -> str | WithFlags:
    """Suggest how to speed up the plain GEMM that has the most to save, if there is one."""
    if any(row.measured.form == MSTUNER for row in comparison.rows):
        return "To test the predicted ranking of these tilings, give the file to `l2sim confirm --times`."
    if target.soc_name is None and comparison.soc in preset_names():
        target = replace(target, soc_name=comparison.soc)
    for number, row in enumerate(comparison.rows, 1):
        if not (row.gemm and row.gemm.is_plain and row.saving_us):
            continue
        if not row.approximate:
            advise = command_line("advise", gemm_flags(row.gemm), target, model, {"schedule": schedule})
            return WithFlags(f"To check the kernel of row {number} for the usual faults, run:", advise)
        chip = TargetFlags(target.soc_name, target.settings, "catlass")
        tune = command_line("tune --tiles", gemm_flags(row.gemm), chip, {"start": row.measured.start})
        return WithFlags(f"To see whether a kernel of your own could beat CANN's in row {number}, run:", tune)
    return ""


def _notes_on_rows(rows: _Numbered) -> list[str]:
    """Return the notes on the rows that are shown. Rows that share a reason share a note."""
    notes = [_describe_estimate(number, row) for number, row in rows if row.estimated]
    numbers_by_reason = defaultdict(list)
    for number, row in rows:
        if row.reason:
            numbers_by_reason[row.reason].append(str(number))
    for reason, numbers in numbers_by_reason.items():
        which = f"Rows {', '.join(numbers)} are" if numbers[1:] else f"Row {numbers[0]} is"
        notes.append(f"{which} not simulated: {reason}.")
    if any(row.predicted and row.miss_bound is None for _, row in rows):
        notes.append("To measure whether L2 misses limit a row, profile again with --aic-metrics=L2Cache.")
    return notes


def _time_cells(row: ProfileRow, verbose: bool) -> list[str]:
    name = short_name(row.name) if row.approximate and row.gemm else row.name
    measured = [name, _describe_shape(row), f"{row.launches:,}", f"{row.measured.time_us:,.1f}"]
    saving = cell(row.saving_us, ",.1f")
    if not verbose:
        return [*measured, saving, _ANSWERS[row.miss_bound]]
    approximate = "approx. " if row.approximate else ""
    predicted = f"{approximate}{row.predicted.time_us:,.1f}" if row.predicted else "-"
    return [*measured, predicted, "impossible" if row.impossible else cell(row.error, "+.0%"), saving]


def _describe_shape(row: ProfileRow) -> str:
    if not (gemm := row.gemm):
        return "not recorded"
    return f"{gemm} {gemm.a_layout} {gemm.b_layout}{' +bias' * gemm.bias}{' +C' * gemm.accumulate}"


def _describe_estimate(number: int, row: ProfileRow) -> str:
    assert row.gemm
    listed = row.gemm.group_rows or ()
    if row.active_rows:
        return (
            f"Judging by its time, row {number} used about {row.active_rows:,} of its {sum(listed):,} rows."
        )
    return f"Judging by its time, row {number} used about {row.active_experts} of its {len(listed)} experts."


def _print_counters(rows: _Numbered) -> None:
    known = [(number, row) for number, row in rows if _has_counters(row)]
    if known:
        say_paragraph(
            "The share of reads that hit L2, and the share of the time that each pipe is busy, as measured / "
            "as predicted:"
        )
        cells = [(number, *_counter_cells(row)) for number, row in known]
        print_table(("#", "L2 read hits", *PIPES), cells, left=())
        say()


def _has_counters(row: ProfileRow) -> bool:
    return bool(row.predicted or row.measured.pipe_ratios) or row.measured.l2_read_hit_rate is not None


def _counter_cells(row: ProfileRow) -> list[str]:
    measured, result = row.measured, row.predicted
    hit_rates = (measured.l2_read_hit_rate, result.l2_read_hit_rate if result else None)
    ratios = (measured.pipe_ratios, result.pipe_ratios if result else {})
    return [
        " / ".join(cell(rate, ".1%") for rate in hit_rates),
        *(" / ".join(cell(side.get(pipe), ".2f") for side in ratios) for pipe in PIPES),
    ]


def _print_verdicts(rows: _Numbered) -> None:
    say("Is each row limited by L2 misses?")
    for number, row in rows:
        answer = f"{_ANSWERS[row.miss_bound].capitalize()} ({row.evidence})."
        say_labelled(
            f"{number:>2}", "There is no verdict, since its time is impossible." if row.impossible else answer
        )
    say()
