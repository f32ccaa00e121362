"""Time the tile search, and measure what it loses to an exhaustive search.

speed    Times `tune_tiles` over its whole default space on a 910B2, once the engines are compiled.
quality  Runs every point of a small space, at every width, with the event engine. The kernel has no
         framework. The answer can lose more than the fastest kernel found, because the simpler of two
         kernels wins a tie.
"""

import sys
import time
from itertools import product
from pathlib import Path

from harness import parser_for, report

import l2sim
from l2sim import Gemm

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from exhaustive import FREE, every_time, shortfall

WIDE = {"tile_m": [64, 128, 256], "tile_n": [128, 256], "tile_k": [128, 256, 512]}
WIDE |= {"buffers": [2, 3], "split_k": [1, 2, 4], "bypass": ["none", "b"]}
# A small L2 gives small problems a capacity cliff.
SMALL_L2 = "6MiB"
CASES = (
    ("square", Gemm(m=1000, n=1000, k=2048), "910B2"),
    ("decoding", Gemm(m=64, n=1024, k=7168), "910B4"),
    ("shallow", Gemm(m=2048, n=768, k=512), "910B2"),
    ("B as K x N", Gemm(m=300, n=1280, k=4096, b_layout="kn"), "910B4"),
    ("experts", Gemm(group_rows=[300, 0, 17, 90, 600], n=1024, k=1024), "910B2"),
    ("int8", Gemm(m=1536, n=1024, k=2048, dtype="int8"), "910B4"),
    ("deep", Gemm(m=128, n=256, k=16384), "910B2"),
    ("NZ weights", Gemm(m=900, n=1536, k=1024, b_layout="nz"), "950PR_9589"),
)
TIMED = (Gemm(m=4096, n=16384, k=16384), Gemm(m=4096, n=4096, k=4096), Gemm(m=64, n=4096, k=7168))


SMALL_GEMM = Gemm(m=64, n=256, k=512)


def quality(options) -> None:
    cases, vary = (
        ([("small", SMALL_GEMM, "910B2")], {"tile_n": [128, 256]}) if options.small else (CASES, WIDE)
    )
    rows = []
    for name, gemm, chip in cases:
        soc = l2sim.load_soc(chip, l2_size=SMALL_L2)
        ranking, everything = l2sim.tune_tiles(gemm, soc, kernel=FREE, vary=vary), every_time(gemm, soc, vary)
        losses = (shortfall(ranking, everything), ranking.recommended.time_us / min(everything) - 1)
        counts = (f"{len(everything):,}", len(ranking.candidates))
        rows.append((name, chip, *counts, *(f"{loss:.2%}" for loss in losses)))
    headers = (
        "GEMM",
        "Chip",
        "Combinations",
        "Simulated in full",
        "Loss of the fastest found",
        "Loss of the answer",
    )
    report(options, "tile_search_quality", "tile_search.py quality", headers, rows)


def speed(options) -> None:
    l2sim.tune(Gemm(m=512, n=512, k=512))  # compiles the engines
    kernels, rows = (l2sim.load_kernel(), FREE), []
    for gemm, kernel in [(SMALL_GEMM, kernels[0])] if options.small else product(TIMED, kernels):
        wall, cpu = time.perf_counter(), time.process_time()
        ranking = l2sim.tune_tiles(gemm, "910B2", kernel=kernel)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        figures = (f"{wall:.1f}", f"{cpu:.1f}", len(ranking.candidates), f"{ranking.gain:.1%}")
        rows.append((f"{gemm.m} x {gemm.n} x {gemm.k}", kernel.framework or "none", *figures))
    headers = (
        *("`tune --tiles` for M x N x K", "Framework", "Seconds", "CPU seconds"),
        *("Kernels simulated in full", "Predicted gain"),
    )
    report(options, "tile_search_speed", "tile_search.py speed", headers, rows, timed=True)


def main(argv=None) -> None:
    parser, parts = parser_for(__doc__), {"speed": speed, "quality": quality}
    parser.add_argument("part", nargs="?", choices=parts, help="both by default")
    options = parser.parse_args(argv)
    for name in [options.part] if options.part else parts:
        parts[name](options)


if __name__ == "__main__":
    main()
