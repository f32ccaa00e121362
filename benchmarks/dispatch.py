"""Make the dispatch tables of Qwen3-32B over 4 devices on a 910B2, and check the loss that they report.

The loss is to tuning each M alone. The check is independent of the tables' own: it has other values of M, the
whole of `tune_tiles`, and the line cache.
"""

import random
import time
from statistics import fmean

from harness import parser_for, report

import l2sim

SIZES_OF_A_SHAPE = 8
HEADERS = ("Time lost to tuning each M alone", "Values of M", "Mean loss", "Worst loss")


def check(tables, shapes, kernel: str, most_rows: int, sizes: int) -> list[float]:
    """Return the tables' loss at random values of M, which are spread evenly over the octaves."""
    draw, losses, over_baseline = random.Random(1), [], []
    for shape in shapes:
        for part in range(sizes):
            m = int(most_rows ** ((part + draw.random()) / sizes))
            chosen = next(
                found for found in tables.ranges if found.shape.name == shape.name and m <= found.m_max
            )
            time_us = l2sim.simulate(shape.at(m), schedule=chosen.schedule, kernel=chosen.kernel).time_us
            alone = l2sim.tune_tiles(shape.at(m), kernel=kernel)
            losses.append(max(0, time_us / alone.recommended.time_us - 1))
            over_baseline.append(time_us / alone.baseline.time_us - 1)
    print(f"At worst the table is {max(over_baseline):.1%} slower than the baseline.")
    return losses


def main(argv=None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("kernel", nargs="?", default="pto")
    options = parser.parse_args(argv)
    kernel, most_rows = options.kernel, 32 if options.small else 16384
    # Every shape, the head included, has the whole range of M.
    model = {"tokens": f"1:{most_rows}", "sampled_rows": most_rows, "tensor_parallel": 4}
    shapes = l2sim.load_shapes("qwen3-32b", **model)[: 1 if options.small else None]
    source, settings = (shapes, {}) if options.small else ("qwen3-32b", model)
    l2sim.tune(l2sim.Gemm(m=512, n=512, k=512) if options.small else l2sim.Gemm(m=4096, n=8192, k=8192))
    began = time.perf_counter()  # That search has compiled the engines.
    tables = l2sim.tune_shapes(source, max_kernels=4, kernel=kernel, start="cold", **settings)
    rows = [(kernel, len(tables.ranges), f"{time.perf_counter() - began:.0f}")]
    command = f"dispatch.py {kernel}"
    report(
        options, f"dispatch_{kernel}_speed", command, ("Kernel", "Ranges of M", "Seconds"), rows, timed=True
    )

    losses = check(tables, shapes, kernel, most_rows, 1 if options.small else SIZES_OF_A_SHAPE)
    checks = len(tables.checks)
    rows = [
        (
            "with the table, as `tune` reports it",
            checks,
            f"{tables.mean_loss:.1%}",
            f"{tables.worst_loss:.1%}",
        ),
        ("with the table, checked at other M", len(losses), f"{fmean(losses):.1%}", f"{max(losses):.1%}"),
        ("without a table", checks, f"{tables.baseline_loss:.1%}", ""),
    ]
    report(options, f"dispatch_{kernel}", command, HEADERS, rows)


if __name__ == "__main__":
    main()
