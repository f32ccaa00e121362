"""Score each choice of L2's structure on the rows that can tell it, with every other setting as stored.

--store writes validation/cross_validation/choices_GROUP.csv. A group's first line is its preset.
"""

from dataclasses import asdict

from families import RECORDS, rows_of, shortest_rows
from harness import parser_for, report_records

import l2sim
from l2sim.measuring.validation.predictions import predict
from l2sim.measuring.validation.scoring import score
from l2sim.readers.published import bundled_measurements
from l2sim.running.runner import open_runner

MOST_FLOPS = 2.3e12  # since most choices need the line cache, or a slower one
COLUMNS = ("rows", "mean_error", "worst_error", "hit_rate_worst_error", "memory_read_mean_error")


def of_source(source):
    return [row for row in bundled_measurements() if row.source == source]


def near_capacity():
    """The 910B3's rows of 0.6 to 1.7 times its L2, its deep fp16 ones, and its counted hit rates."""

    def footprint(row):
        if row.copy_test:
            return row.copy_test.distinct_bytes
        return ((row.gemm.m + row.gemm.n) * row.gemm.k + row.gemm.m * row.gemm.n) * row.gemm.input_bits / 8

    def is_deep(gemm):
        return gemm and gemm.dtype == "fp16" and gemm.k >= 16384

    l2_bytes = l2sim.load_soc("910B3").l2_size_bytes
    rows = [row for row in rows_of("a2") if row.source in ("matmulv3_910b3", "streams")]
    rows = [row for row in rows if 0.6 < footprint(row) / l2_bytes < 1.7 or is_deep(row.gemm)]
    return [row for row in rows if not row.gemm or row.gemm.flops < MOST_FLOPS] + of_source(
        "matmulv3_910b3_counters"
    )


GROUPS = {
    "910B3": (
        near_capacity,
        {
            "l2_index": ["modulo"],
            "l2_capacity": ["safe", 0.875],
            "l2_replacement": ["plru", "srrip", "fifo", "random"],
        },
    ),
    "H100_scans": (
        lambda: of_source("nvidia_h100_scans"),
        {"l2_placement": ["home"], "l2_replacement": ["lru", "srrip"], "l2_ways": [16]},
    ),
    "H100_widths": (lambda: of_source("nvidia_h100_widths"), {"jitter": [0.05]}),
    "GB10": (lambda: rows_of("gb10"), {"l2_capacity": ["full", 0.875, 0.8125]}),
}


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    options = parser.parse_args(argv)
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}")
    with open_runner(1 if options.small else None, processes=True) as runner:
        for group in ["GB10"] if options.small else options.groups or GROUPS:
            find_rows, choices = GROUPS[group]
            rows, records = shortest_rows(find_rows()) if options.small else find_rows(), []
            for change in [{}, *({key: value} for key, values in choices.items() for value in values)]:
                soc = l2sim.load_soc(f"boards/{rows[0].board}" if group == "GB10" else rows[0].soc, **change)
                figures = asdict(score(predict(rows, runner, soc, cache="block")))
                name = "".join(f"{key}={value}" for key, value in change.items()) or "preset"
                records.append(
                    {"choice": name} | {key: figures[key] and round(figures[key], 4) for key in COLUMNS}
                )
            report_records(options, RECORDS / f"choices_{group}.csv", records)


if __name__ == "__main__":
    main()
