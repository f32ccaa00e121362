"""Print the result of `l2sim profile`: the ranked matmuls, their counters, and a verdict on each."""

from collections import defaultdict

from l2sim.base.settings.units import counted
from l2sim.cli.output import cell, print_table, say, say_labelled, say_notes
from l2sim.measuring.validation.profiles import ProfileComparison, ProfileRow
from l2sim.readers.cann_operators import short_name
from l2sim.running.results import PIPES

_ANSWERS = {True: "Yes", False: "No", None: "Unknown"}
_Numbered = list[tuple[int, ProfileRow]]


def print_comparison(comparison: ProfileComparison) -> None:
    rows = list(enumerate(comparison.rows, 1))
    launches = sum(row.launches for row in comparison.rows)
    steps = f", in {counted(comparison.steps, 'step')}" if comparison.steps else ""
    matmuls = "1 launch of a matmul" if launches == 1 else f"{launches:,} launches of matmuls"
    say(f"The profile has {matmuls} and {comparison.other_kernels:,} of other kernels{steps}.")
    say_labelled("Chip:", comparison.chip_note or comparison.soc)
    say()
    headers = ("#", "kernel", "shape", "runs", "measured\nus", "predicted\nus", "error", "could\nsave us")
    print_table(headers, [(number, *_time_cells(row)) for number, row in rows], left=(1, 2))
    _print_savings(comparison)
    say_notes((_describe_estimate(number, row) for number, row in rows if row.estimated), "Experts:")
    say()
    _print_counters(rows)
    _print_verdicts(rows)
    say_notes(map(str, comparison.skipped), "Skipped:")
    say_notes(comparison.notes)


def _time_cells(row: ProfileRow) -> list[str]:
    name = short_name(row.name) if row.approximate and row.gemm else row.name
    approximate = "approx. " if row.approximate else ""
    return [
        name,
        _describe_shape(row),
        f"{row.launches:,}",
        f"{row.measured.time_us:,.1f}",
        f"{approximate}{row.predicted.time_us:,.1f}" if row.predicted else "-",
        "impossible" if row.impossible else cell(row.error, "+.0%"),
        cell(row.saving_us, ",.1f"),
    ]


def _describe_shape(row: ProfileRow) -> str:
    if not (gemm := row.gemm):
        return "not recorded"
    return f"{gemm} {gemm.a_layout} {gemm.b_layout}{' +bias' * gemm.bias}{' +C' * gemm.accumulate}"


def _print_savings(comparison: ProfileComparison) -> None:
    ranked = [row for row in comparison.rows if row.saving_us is not None]
    if not ranked:
        return
    total_us = sum(row.measured.time_us * row.launches for row in ranked) / (comparison.steps or 1)
    say()
    say_labelled(
        "Saving:",
        f"The ranked matmuls take {total_us:,.1f} us {'in a step' if comparison.steps else 'in all'}, of "
        f"which at most {sum(row.saving_us or 0 for row in ranked):,.1f} us could be saved. The last column "
        "is each one's part of that: what its runs would save at the peak rate of the cube or of memory.",
    )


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
        say("The share of reads that hit L2, and of the time that each pipe is busy (measured / predicted):")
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
    """Print each row's verdict. A reason why rows were not simulated is given once, after them all."""
    say("Is it bound by L2 misses?")
    unsimulated = defaultdict(list)
    for number, row in rows:
        answer = f"{_ANSWERS[row.miss_bound]} ({row.evidence})."
        say_labelled(f"{number:>2}", f"No verdict: {row.reason}." if row.impossible else answer)
        if row.reason and not row.impossible:
            unsimulated[row.reason].append(str(number))
    say()
    for reason, numbers in unsimulated.items():
        which = f"Rows {', '.join(numbers)} are" if numbers[1:] else f"Row {numbers[0]} is"
        say_notes([f"{which} not simulated: {reason}."])
    if any(row.predicted and row.miss_bound is None for _, row in rows):
        say_notes(["For a measured answer where it is unknown, profile again with --aic-metrics=L2Cache."])
