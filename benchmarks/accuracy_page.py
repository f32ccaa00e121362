"""Write docs/accuracy.md and its picture, from `validate` and the records of family_fit.py."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import l2sim
from l2sim.cli.output import cell
from l2sim.files.tables import read_table
from l2sim.files.text import write_text
from l2sim.plots.drawing import save_plot
from l2sim.validation.scoring import Validation, score

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "validation" / "cross_validation"
WORST_ROWS = 10
MECHANISMS = {
    "nothing": "nothing",
    "waiting": "waiting for lines in flight",
    "merge-lead": "the lead of fetched lines over the fetcher's copy",
    "shared-requests": "same-line serialisation",
    "least-load": "the least time of a load",
    "conflict-misses": "slower misses at a 32 KiB pitch",
}


def percent(share, sign=""):
    return cell(share, f"{sign}.1%")


def table(headers, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headers, ["---"] * len(headers), *rows))


def records(name):
    return [row.filled() for row in read_table(RECORDS / name, ["source"], ["without"])]


def held_out(rows, column):
    """The rows with the times that cross-validation gave them."""
    times = {
        (r["source"], int(r["line"])): float(r[column])
        for name in ("a2.csv", "a5.csv")
        for r in records(name)
    }
    return [replace(row, predicted_us=times.get((row.source, row.line), row.predicted_us)) for row in rows]


def of_source(rows, source):
    return score([row for row in rows if row.source == source])


def headline(board, preset, widths):
    figures = [
        ("time, calibrated board: mean error", percent(board.mean_error)),
        ("time, calibrated board: worst error", percent(board.worst_error)),
        ("time, preset alone: mean error", percent(preset.mean_error)),
        ("time, a plain roofline: mean error", percent(board.roofline_mean_error)),
        ("pairs measured over 5% apart, in the right order", f"{board.pairs_right} of {board.pairs}"),
        (
            "L2 read hit rate: worst difference (not held out)",
            f"{100 * board.hit_rate_worst_error:.1f} points",
        ),
        ("pipe ratios: mean difference (not held out)", f"{board.pipe_ratio_mean_error:.3f}"),
        ("GB10 sweep, size of each speed-up over 10%: mean error", percent(widths.speed_up_mean_error)),
    ]
    return table((f"On {board.rows} Ascend rows", "Figure"), figures)


def by_source(fitted, board, preset):
    cells = []
    for source in dict.fromkeys(row.source for row in fitted):
        on_board, on_preset, in_sample = (of_source(rows, source) for rows in (board, preset, fitted))
        if on_board.rows:
            errors = (on_board.mean_error, on_board.worst_error, on_preset.mean_error, in_sample.mean_error)
            pairs = f"{on_board.pairs_right} of {on_board.pairs}" if on_board.pairs else ""
            pipes = f"{on_board.pipe_ratio_mean_error:.3f}" if on_board.pipe_ratio_mean_error else ""
            shares = map(percent, (*errors, on_board.roofline_mean_error))
            cells.append((source, on_board.rows, *shares, pairs, pipes))
    headers = (
        "Source",
        "Rows",
        "Board",
        "Board, worst",
        "Preset",
        "Fitted",
        "Roofline",
        "Pairs right",
        "Pipe ratios",
    )
    return table(headers, cells)


def worst(rows):
    counted = sorted(
        (row for row in rows if row.error is not None and not row.left_out), key=lambda r: -abs(r.error)
    )
    cells = [
        (f"{r.source}, line {r.line}", r.shape, r.setup, f"{r.measured_us:,.1f}", percent(r.error, "+"))
        for r in counted[:WORST_ROWS]
    ]
    return table(("Row", "Shape", "Setup", "Measured us", "Error"), cells)


def wrong_pairs(rows):
    groups = {}
    for row in rows:
        groups.setdefault((row.source, row.shape), []).append(row)
    scores = {key: score(group) for key, group in groups.items()}
    wrong = [
        f"{source} at {shape}" for (source, shape), found in scores.items() if found.pairs_right < found.pairs
    ]
    return (
        f"Pairs in the wrong order are in: {'; '.join(wrong)}." if wrong else "No pair is in the wrong order."
    )


def hit_rates(rows):
    cells = [
        (r.source, r.soc, r.shape, r.setup, percent(r.measured_hit_rate), percent(r.predicted_hit_rate))
        for r in rows
        if r.measured_hit_rate is not None and r.predicted_hit_rate is not None
    ]
    return table(("Source", "Chip", "Shape", "Setup", "Measured", "Predicted"), cells)


def gb10(rows):
    cells = []
    for source in dict.fromkeys(row.source for row in rows):
        found = of_source(rows, source)
        errors = map(percent, (found.mean_error, found.worst_error, found.roofline_mean_error))
        pairs = f"{found.pairs_right} of {found.pairs}"
        cells.append(
            (source, found.rows, *errors, pairs, found.speed_ups, percent(found.speed_up_mean_error))
        )
    headers = (
        "Source",
        "Rows",
        "Time",
        "Worst",
        "Roofline",
        "Pairs right",
        "Speed-ups over 10%",
        "Their error",
    )
    return table(headers, cells)


def ablations():
    errors = {(row["without"], row["family"]): float(row["mean_error"]) for row in records("without.csv")}
    cells = [
        (
            words,
            *(f"{errors[name, family]:.2%}" if (name, family) in errors else "-" for family in ("a2", "a5")),
        )
        for name, words in MECHANISMS.items()
    ]
    return table(("Without", "A2 and A3", "950"), cells)


def left_out(rows):
    groups = {}
    for row in rows:
        if row.reason or row.left_out:
            groups.setdefault(row.reason or row.left_out, []).append(row)
    cells = []
    for why, group in groups.items():
        sources = ", ".join(f"{source} ({n})" for source, n in Counter(row.source for row in group).items())
        errors = [abs(row.error) for row in group if row.error is not None]
        cells.append((why, sources, percent(sum(errors) / len(errors)) if errors else "no time predicted"))
    return table(("Why", "Rows", "Mean error"), cells)


def main():
    rows = l2sim.validate().rows
    gpu = [row for row in rows if row.source.startswith("nvidia")]
    fitted = [row for row in rows if not row.source.startswith("nvidia")]
    board, preset = held_out(fitted, "board_us"), held_out(fitted, "preset_us")
    (long_rows,) = (row for row in fitted if row.shape and "K=80000" in row.shape)
    page = (
        Path(__file__)
        .with_suffix(".md")
        .read_text()
        .format(
            headline=headline(score(board), score(preset), of_source(gpu, "nvidia_gb10_cutlass_widths")),
            by_source=by_source(fitted, board, preset),
            worst=worst(board),
            pairs=wrong_pairs(board),
            hit_rates=hit_rates(fitted),
            gb10=gb10(gpu),
            without=ablations(),
            long_rows=long_rows,
            left_out=left_out(board),
        )
    )
    write_text(ROOT / "docs" / "accuracy.md", page)
    save_plot(Validation(tuple(board)), ROOT / "docs" / "images" / "accuracy.png")


if __name__ == "__main__":
    main()
