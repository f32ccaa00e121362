"""Write docs/accuracy.md and its picture, from `validate` and the records of the other benchmarks."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from families import CONSTANTS, RECORDS, ROOT
from ranges import FAMILIES, LENGTHS, TAIL, read_errors

import l2sim
from l2sim.base.files.outputs import write_text
from l2sim.base.files.tables import read_table
from l2sim.cli.output import cell
from l2sim.measuring.validation.scoring import APART, Validation, pairs_of, score
from l2sim.plots.drawing import save_plot
from l2sim.running.uncertainty import KINDS, UNTESTED_FACTOR, stored_ranges

WORST_ROWS = 10
MATMULV3 = "matmulv3_910b3"
MECHANISMS = {
    "nothing": "nothing",
    "another-seed": "nothing, with another seed",
    "overlapping-loads": "loads that overlap",
    "core-launch": "a launch's cost for each core",
    "bursts": "bursts smaller than a line",
    "tiling-read": "the time in which CANN's matmuls read their tiling",
    "group-list": "the cost of reading a list of groups",
    "requests-in-flight": "the limit on requests in flight",
    "memory-latency": "memory's latency",
    "plain-copies": "more misses under way for plain copies",
    "cut-requests": "cutting unaligned rows into smaller requests",
    "l2-contention": "contention for L2's bandwidth",
    "slices": "slices of L2",
    "channels": "channels of memory",
    "store-latency": "a store's latency",
    "partial-writes": "the cost of partly written blocks",
}


def percent(share, sign=""):
    return cell(share, f"{sign}.1%")


def table(headers, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headers, ["---"] * len(headers), *rows))


def records(name):
    table = read_table(
        RECORDS / f"{name}.csv", ["source"], ["without"], ["choice"], ["l2_merging"], ["inside"]
    )
    return [row.filled() for row in table]


def with_times(rows, column, names=("a2", "a5")):
    """The rows with the times in this column of the records, and with none where those have none."""
    times = {(r["source"], int(r["line"])): float(r[column]) for name in names for r in records(name)}
    return [replace(row, predicted_us=times.get((row.source, row.line))) for row in rows]


def of_source(rows, source):
    return score([row for row in rows if row.source == source])


def gemms(rows):
    return [row for row in rows if not row.copy_test]


def copies(rows):
    return [row for row in rows if row.copy_test]


def errors(rows):
    found = score(rows)
    return found.rows, percent(found.mean_error), percent(found.worst_error)


def errors_by_source():
    """Return each source's left-out errors. Where one also times torch.matmul, those rows are set apart."""
    errors, by_source = read_errors(), {}
    # ptokernels_pr239_950 stays whole, since its times of torch.matmul are fitted like its other rows.
    tiled = {error.source for error in errors if error.kind == "gemm"} - {"ptokernels_pr239_950"}
    for error in errors:
        if error.source in tiled and error.kind.startswith("cann"):
            name = "torch.matmul beside those"
        else:
            name = "profiles" if error.origin == "profiles" else error.source
        by_source.setdefault(name, []).append(error)
    return by_source


def sizes(errors, ratio="left_out_ratio"):
    return [abs(getattr(error, ratio) - 1) for error in errors]


def mean_and_worst(shares):
    return percent(fmean(shares)), percent(max(shares))


def headline(preset, board):
    by_source = [fmean(sizes(errors)) for errors in errors_by_source().values()]
    cells = [("each source, its origin left out", f"{len(by_source)} sources", *mean_and_worst(by_source))]
    for kind, words in KINDS.items():
        of_kind = [error for error in read_errors() if error.kind == kind]
        cells.append((f"{words}, their origin left out", len(of_kind), *mean_and_worst(sizes(of_kind))))
    tiled, on_board = ([row for row in gemms(rows) if not row.kernel.chosen_by] for rows in (preset, board))
    cells += [
        ("GEMMs with a known tiling, their shape left out", *errors(tiled)),
        ("of those, MatMulV3 on a 910B3", *errors([row for row in preset if row.source == MATMULV3])),
        ("the same GEMMs, on a calibrated board", *errors(on_board)),
        (
            "the same GEMMs, by a plain roofline",
            score(tiled).rows,
            percent(score(tiled).roofline_mean_error),
            "",
        ),
    ]
    return table(("Time of", "Rows", "Mean error", "Worst"), cells)


def ranges():
    cells = [
        (
            words,
            FAMILIES[family],
            *(f"{found[length]['low']:.2f} to {found[length]['high']:.2f}" for length in LENGTHS),
        )
        for kind, words in KINDS.items()
        for family, stored in stored_ranges().items()
        if (found := stored["kinds"].get(kind))
    ]
    return table(("Work", "Chips", *(f"Launches {words}" for words in LENGTHS.values())), cells)


def coverage():
    cells = [
        (
            KINDS.get(row["kind"], "all"),
            row["rows"],
            f"{float(row['inside']):.0%}",
            f"{float(row['median_width']):.2f}",
        )
        for row in records("coverage")
    ]
    return table(("Work", "Left-out times", "Inside their range", "Median of high / low"), cells)


def structures():
    cells = [
        (
            words,
            f"`{row['l2_merging']}`",
            row["cost"],
            percent(float(row["left_out_error"])),
            f"{row['origins_worse']} of {row['origins']}",
            f"{100 * float(row['loss']):+.1f} +- {100 * float(row['standard_error']):.1f}",
            f"{100 * float(row['hit_rate_error']):.1f} points on {row['hit_rates']}",
            f"rejected by the {row['rejected_by']}" if "rejected_by" in row else "kept",
        )
        for family, words in FAMILIES.items()
        for row in records(f"{family}_structures")
    ]
    headers = (
        "Chips",
        "Structure",
        "Misfit",
        "Error, origin left out",
        "Origins worse",
        "Points lost",
        "Error of the hit rates",
        "Verdict",
    )
    return table(headers, cells)


def pairs(unseen, preset):
    def cells(name, rows, kind):
        found = score(rows)
        right, count = (getattr(found, f"{kind}pairs{end}") for end in ("_right", ""))
        return name, f"{right} of {count}", percent(getattr(found, f"{kind}pair_mean_error"))

    kinds = (
        ("GEMMs, only the order differs", gemms, "order_"),
        ("GEMMs, the tile or kernel differs", gemms, "other_"),
        ("microbenchmarks", copies, ""),
    )
    lines = [
        (*cells(name, pick(preset), kind), *cells(name, pick(unseen), kind)[1:]) for name, pick, kind in kinds
    ]
    return table(
        (
            "Pairs",
            "Shape left out: in order",
            "error of the ratio",
            "Origin left out: in order",
            "error of the ratio",
        ),
        lines,
    )


def by_source(board, fitted):
    cells = []
    for source, errors in errors_by_source().items():
        origins = ", ".join(dict.fromkeys(error.origin for error in errors))
        scores = [of_source(rows, source) for rows in (board, fitted)]
        shares = (*(found.mean_error for found in scores), scores[1].roofline_mean_error)
        on_preset = mean_and_worst(sizes(errors, "preset_ratio"))
        cells.append(
            (source, origins, len(errors), *mean_and_worst(sizes(errors)), *on_preset, *map(percent, shares))
        )
    headers = (
        "Source",
        "Origin",
        "Rows",
        "Left out",
        "worst",
        "Preset",
        "worst",
        "Board",
        "Fitted",
        "Roofline",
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
    apart = (
        pair
        for pair in pairs_of([row for row in rows if not row.left_out])
        if pair.measured_ratio > 1 + APART
    )
    wrong = [
        f"{p.slow.source}, lines {p.slow.line} and {p.fast.line} "
        f"(measured {p.measured_ratio:.2f}, predicted {p.predicted_ratio:.2f})"
        for p in apart
        if not p.is_right
    ]
    return (
        f"With the shape left out, these pairs of GEMMs are wrong or tied: {'; '.join(wrong)}."
        if wrong
        else ""
    )


def beside_tilesim(unseen, preset):
    theirs = with_times(preset, "tilesim_us", ["tilesim"])
    picks = {
        "all": lambda row: True,
        "fp16": lambda row: row.gemm.dtype == "fp16",
        "fp16, 30 us or more": lambda row: row.gemm.dtype == "fp16" and row.time_us >= 30,
    }
    cells = []
    for name, pick in picks.items():
        found = [
            errors([r for r in rows if r.source == MATMULV3 and pick(r)]) for rows in (theirs, unseen, preset)
        ]
        cells.append((name, found[0][0], *(f"{mean} ({most})" for _, mean, most in found)))
    return table(
        ("MatMulV3 on a 910B3", "Rows", "TileSim", "l2sim, origin left out", "l2sim, shape left out"), cells
    )


def choices(group, **headers):
    cells = [
        (f"`{row['choice']}`", row["rows"], *(percent(float(row[key])) for key in headers))
        for row in records(f"choices_{group}")
    ]
    return table(("Choice", "Timed rows", *headers.values()), cells)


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
    costs = {
        (row["without"], family): row["cost"] for family in FAMILIES for row in records(f"{family}_without")
    }
    cells = [
        (words, *(costs.get((name, family), "-") for family in FAMILIES))
        for name, words in MECHANISMS.items()
        if any(name == key for key, _ in costs)
    ]
    return table(("Without", "A2: misfit", "950: misfit"), cells)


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
    fitted = [row for row in rows if not row.source.startswith("nvidia")]
    unseen, preset, board = (with_times(fitted, f"{name}_us") for name in ("left_out", "preset", "board"))
    (long_rows,) = (row for row in fitted if row.shape and "K=80000" in row.shape)
    time, traffic = (
        {"mean_error": "Time", "worst_error": "worst"},
        {"memory_read_mean_error": "Memory traffic"},
    )
    parts = {
        "headline": headline(preset, board),
        "ranges": ranges(),
        "coverage": coverage(),
        "tail": TAIL,
        "untested": UNTESTED_FACTOR,
        "structures": structures(),
        "pairs": pairs(unseen, preset),
        "wrong_pairs": wrong_pairs(gemms(preset)),
        "by_source": by_source(board, fitted),
        "worst": worst(gemms(preset)),
        "tilesim": beside_tilesim(unseen, preset),
        "hit_rates": hit_rates(fitted),
        "structure": choices("910B3", **time, hit_rate_worst_error="Hit rate, worst"),
        "gb10": gb10([row for row in rows if row.source.startswith("nvidia_gb10")]),
        "gb10_capacity": choices("GB10", **time),
        "h100_widths": choices("H100_widths", **time, **traffic),
        "h100_scans": choices("H100_scans", **traffic),
        "without": ablations(),
        "long_rows": long_rows,
        "left_out": left_out(fitted),
        "a2_constants": len(CONSTANTS["a2"]),
        "a5_constants": len(CONSTANTS["a5"]),
    }
    page = Path(__file__).with_suffix(".md").read_text().format(**parts)
    write_text(ROOT / "docs" / "accuracy.md", page)
    save_plot(Validation(tuple(gemms(unseen))), ROOT / "docs" / "images" / "accuracy.png")


if __name__ == "__main__":
    main()
