"""Print the tables of docs/reference/accuracy.md, which calls these functions through cog.

Most tables come from the records in validation/cross_validation/. Some also need `l2sim validate`, which runs
once. As a script, this prints the headline table, and --store redraws docs/images/accuracy.png.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from functools import cache
from statistics import fmean

from families import CONSTANTS, DATABASE, RECORDS, ROOT
from harness import overwriting, parser_for
from ranges import FAMILIES, LENGTHS, read_errors

import l2sim
from l2sim.base.files.tables import read_table
from l2sim.measuring.validation.scoring import Validation, score
from l2sim.running.uncertainty import KINDS, stored_ranges

sys.path.append(str(ROOT / "docs" / "tools"))
from markdown_tables import print_table

WORST_ROWS = 10
MATMULV3 = "matmulv3_910b3"
ERRORS = ("Mean error", "Worst case")
README_HEADERS = {"en": ("Work", *ERRORS), "zh": ("计算类型", "平均误差", "最大误差")}
README_ROWS = {
    ("gemm",): {"en": "A GEMM whose tiling is known", "zh": "已知 tiling 的 GEMM"},
    ("cann-plain", "cann-other"): {
        "en": "`torch.matmul` and CANN's other matmuls",
        "zh": "`torch.matmul` 及 CANN 的其他矩阵乘算子",
    },
    ("prefill",): {"en": "Attention in prefill", "zh": "Prefill 阶段的 attention"},
    ("decode",): {"en": "Attention in decode", "zh": "Decode 阶段的 attention"},
}
# These are the names under which family_check.py records each mechanism.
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
CHOICE_COLUMNS = {
    "rows": "Times",
    "mean_error": "Mean error",
    "worst_error": "Worst case",
    "hit_rate_worst_error": "Worst error of a hit rate",
    "memory_read_mean_error": "Mean error of bytes read",
}


def percent(share, sign=""):
    return "-" if share is None else f"{float(share):{sign}.1%}"


def records(name):
    table = read_table(
        RECORDS / f"{name}.csv", ["source"], ["without"], ["choice"], ["l2_merging"], ["inside"]
    )
    return [row.filled() for row in table]


@cache
def validated():
    return l2sim.validate().rows


def ascend_rows():
    return [row for row in validated() if not row.source.startswith("nvidia")]


@cache
def predictions(column, names=("a2", "a5")):
    """Return the Ascend rows with the times in this column of the records, or with none if it has none."""
    times = {(r["source"], int(r["line"])): float(r[column]) for name in names for r in records(name)}
    return [replace(row, predicted_us=times.get((row.source, row.line))) for row in ascend_rows()]


def gemms(rows):
    return [row for row in rows if not row.copy_test]


def of_source(rows, source):
    return [row for row in rows if row.source == source]


def scored(rows):
    found = score(rows)
    return found.rows, percent(found.mean_error), percent(found.worst_error)


def sizes(errors, ratio="left_out_ratio"):
    return [abs(getattr(error, ratio) - 1) for error in errors]


def mean_and_worst(shares):
    return percent(fmean(shares)), f"{max(shares):.0%}"


def errors_of(*kinds):
    return [error for error in read_errors() if error.kind in kinds]


def grouped(errors, key):
    groups = defaultdict(list)
    for error in errors:
        groups[key(error)].append(error)
    return groups


def errors_by_source():
    """Return each source's errors. Where a source also times torch.matmul, those rows are set apart."""
    # ptokernels_pr239_950 stays whole, since its times of torch.matmul are fitted like its other rows.
    tiled = {error.source for error in errors_of("gemm")} - {"ptokernels_pr239_950"}

    def name_of(error):
        if error.source in tiled and error.kind.startswith("cann"):
            return "`torch.matmul` in other sources"
        return "profiles" if error.origin == "profiles" else error.source

    return grouped(read_errors(), name_of)


def readme(language):
    """Print the four headline figures, in "en" or "zh". This runs no simulation."""
    rows = [
        (words[language], *mean_and_worst(sizes(errors_of(*kinds)))) for kinds, words in README_ROWS.items()
    ]
    print_table(README_HEADERS[language], rows)


def headline():
    rows = [
        (words, len(errors), *mean_and_worst(sizes(errors)))
        for kind, words in KINDS.items()
        if (errors := errors_of(kind))
    ]
    print_table(("Work", "Published times", *ERRORS), rows)
    means = [fmean(sizes(errors)) for errors in errors_by_source().values()]
    mean, worst = mean_and_worst(means)
    print(
        f"Over the {len(means)} sources, the mean error averages {mean}, and the worst source's is {worst}.\n"
    )


def with_more_data():
    def tiled(column):
        return [row for row in gemms(predictions(column)) if not row.kernel.chosen_by]

    preset = score(tiled("preset_us"))
    rows = [
        ("l2sim, fitted without the team", *scored(tiled("left_out_us"))),
        ("l2sim, fitted without the shape", *scored(tiled("preset_us"))),
        ("l2sim, also calibrated to the team's board", *scored(tiled("board_us"))),
        ("a roofline", preset.rows, percent(preset.roofline_mean_error), "-"),
    ]
    print_table(("GEMMs with a known tiling, predicted by", "Times", *ERRORS), rows)


def pairs():
    def cells(column, are_copies, kind):
        found = score([row for row in predictions(column) if bool(row.copy_test) == are_copies])
        right, count = (getattr(found, f"{kind}pairs{end}") for end in ("_right", ""))
        return f"{right} of {count}", percent(getattr(found, f"{kind}pair_mean_error"))

    kinds = {
        "GEMMs that differ only in tile order": (False, "order_"),
        "GEMMs that differ in tile or kernel": (False, "other_"),
        "copies without arithmetic": (True, ""),
    }
    rows = [
        (name, words, *cells(column, *kind))
        for words, column in (("the team", "left_out_us"), ("the shape", "preset_us"))
        for name, kind in kinds.items()
    ]
    print_table(("Pairs", "Fitted without", "Faster one picked", "Mean error of the speed-up"), rows)


def ranges():
    rows = [
        (
            words,
            FAMILIES[family],
            *(f"{found[length]['low']:.2f} to {found[length]['high']:.2f}" for length in LENGTHS),
        )
        for kind, words in KINDS.items()
        for family, stored in stored_ranges().items()
        if (found := stored["kinds"].get(kind))
    ]
    print_table(("Work", "Chips", *(f"Launches {words}" for words in LENGTHS.values())), rows)


def coverage():
    rows = [
        (KINDS.get(row["kind"], "all"), row["rows"], f"{float(row['inside']):.0%}")
        for row in records("coverage")
    ]
    print_table(("Work", "Published times", "Inside their range"), rows)


def waiting():
    rows = [
        (
            words,
            f"`{row['l2_merging']}`",
            row["cost"],
            percent(row["left_out_error"]),
            f"{100 * float(row['loss']):+.1f} ± {100 * float(row['standard_error']):.1f}",
            f"{row['origins_worse']} of {row['origins']}",
            f"{100 * float(row['hit_rate_error']):.1f}",
            f"rejected by the {row['rejected_by']}" if "rejected_by" in row else "kept",
        )
        for family, words in FAMILIES.items()
        for row in records(f"{family}_structures")
    ]
    headers = (
        *("Chips", "Behaviour", "Misfit", "Mean error", "Points worse than `wait`"),
        *("Teams predicted worse", "Error of hit rates, points", "Verdict"),
    )
    print_table(headers, rows)


def by_source():
    rows = []
    for source, errors in errors_by_source().items():
        teams = {error.origin for error in errors}
        team = "several" if len(teams) > 1 or source == "profiles" else teams.pop()
        board, fitted = (score(of_source(some, source)) for some in (predictions("board_us"), ascend_rows()))
        shares = (
            fmean(sizes(errors, "preset_ratio")),
            *(board.mean_error, fitted.mean_error, fitted.roofline_mean_error),
        )
        rows.append((source, team, len(errors), *mean_and_worst(sizes(errors)), *map(percent, shares)))
    others = ("Fitted without the shape", "Also calibrated", "Fitted to all", "Roofline")
    print_table(("Source", "Team", "Times", *ERRORS, *others), rows)


def worst():
    counted = [row for row in gemms(predictions("left_out_us")) if row.error is not None and not row.left_out]
    rows = [
        (f"{row.source}, line {row.line}", row.shape, f"{row.measured_us:,.1f}", f"{row.error:+.0%}")
        for row in sorted(counted, key=lambda row: -abs(row.error))[:WORST_ROWS]
    ]
    print_table(("Source", "Shape", "Measured us", "Error"), rows)


def beside_tilesim():
    models = {
        "TileSim": predictions("tilesim_us", ("tilesim",)),
        "l2sim, fitted without the team": predictions("left_out_us"),
    }
    picks = {
        "all": lambda row: True,
        "fp16": lambda row: row.gemm.dtype == "fp16",
        "fp16, 30 us or more": lambda row: row.gemm.dtype == "fp16" and row.time_us >= 30,
    }
    rows = [
        (name, model, *scored(list(filter(pick, of_source(found, MATMULV3)))))
        for name, pick in picks.items()
        for model, found in models.items()
    ]
    print_table(("MatMulV3 on a 910B3", "Predicted by", "Times", *ERRORS), rows)


def linear_layers():
    of_database = [error for error in read_errors() if error.source == DATABASE]
    groups = grouped(of_database, lambda error: (error.dtype, error.length))
    rows = [
        (dtype, LENGTHS[length], len(errors), *mean_and_worst(sizes(errors)))
        for (dtype, length), errors in sorted(groups.items())
    ]
    print_table(("Type", "Launches", "Times", *ERRORS), rows)


def attention():
    groups = grouped(errors_of("prefill", "decode"), lambda error: (error.source, error.soc, error.kind))
    rows = [
        (*names, len(errors), *mean_and_worst(sizes(errors)), percent(fmean(sizes(errors, "preset_ratio"))))
        for names, errors in sorted(groups.items())
    ]
    print_table(("Source", "Chip", "Phase", "Times", *ERRORS, "Fitted without the shape"), rows)


def choices(group, *columns):
    """Print these columns of what choices.py recorded for the group."""
    rows = [
        (
            "none" if row["choice"] == "preset" else f"`{row['choice']}`",
            *(row[key] if key == "rows" else percent(row[key]) for key in columns),
        )
        for row in records(f"choices_{group}")
    ]
    title = f"Change to the preset ({group.replace('_', ' ')})"
    print_table((title, *(CHOICE_COLUMNS[key] for key in columns)), rows)


def structure_of_l2():
    choices("910B3", "rows", "mean_error", "worst_error", "hit_rate_worst_error")


def hit_rates():
    rows = [
        (r.source, r.soc, r.shape, r.setup, percent(r.measured_hit_rate), percent(r.predicted_hit_rate))
        for r in ascend_rows()
        if r.measured_hit_rate is not None and r.predicted_hit_rate is not None
    ]
    print_table(("Source", "Chip", "Shape", "Kernel", "Measured hit rate", "Predicted hit rate"), rows)


def gb10():
    rows = []
    for source in dict.fromkeys(row.source for row in validated() if row.source.startswith("nvidia_gb10")):
        found = score(of_source(validated(), source))
        errors = map(percent, (found.mean_error, found.worst_error))
        picked = f"{found.pairs_right} of {found.pairs}"
        rows.append((source, found.rows, *errors, picked, percent(found.speed_up_mean_error)))
    print_table(("Source", "Times", *ERRORS, "Faster one picked", "Mean error of speed-ups over 10%"), rows)
    choices("GB10", "rows", "mean_error", "worst_error")


def h100():
    choices("H100_widths", "rows", "mean_error", "worst_error", "memory_read_mean_error")
    choices("H100_scans", "memory_read_mean_error")


def constants():
    counts = (f"{len(CONSTANTS[family])} for {words}" for family, words in FAMILIES.items())
    print(f"The number of timing constants that are fitted to GEMMs and copies is {', and '.join(counts)}.")


def mechanisms():
    costs = {
        (row["without"], family): row["cost"] for family in FAMILIES for row in records(f"{family}_without")
    }
    rows = [
        (words, *(costs.get((name, family), "-") for family in FAMILIES))
        for name, words in MECHANISMS.items()
        if any(name == key for key, _ in costs)
    ]
    print_table(("Mechanism removed", *(f"Misfit on {words}" for words in FAMILIES.values())), rows)


def not_scored():
    groups = grouped(
        (row for row in ascend_rows() if row.reason or row.left_out), lambda row: row.reason or row.left_out
    )
    rows = []
    for why, group in groups.items():
        sources = ", ".join(dict.fromkeys(row.source for row in group))
        errors = [abs(row.error) for row in group if row.error is not None]
        rows.append((why, sources, len(group), percent(fmean(errors)) if errors else "no time is predicted"))
    print_table(("Reason", "Sources", "Rows", "Mean error"), rows)


def main(argv=None):
    options = parser_for(__doc__).parse_args(argv)
    headline()
    if options.store:
        from l2sim.plots.drawing import save_plot

        with overwriting(ROOT / "docs" / "images" / "accuracy.png") as scratch:
            save_plot(Validation(tuple(gemms(predictions("left_out_us")))), scratch)


if __name__ == "__main__":
    main()
