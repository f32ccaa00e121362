"""The tile search's time, and its loss to exhaustive search:

python benchmarks/tile_search.py [speed|quality]
"""

import sys
import time
from itertools import product
from pathlib import Path

import l2sim
from l2sim import Gemm
from l2sim.running.executors import host_cores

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


def quality() -> None:
    print("| Case | Chip | Points | Judged | Loss of the fastest found | Loss of the answer |")
    print("|---|---|---|---|---|---|")
    for name, gemm, chip in CASES:
        soc = l2sim.load_soc(chip, l2_size=SMALL_L2)
        ranking, everything = l2sim.tune_tiles(gemm, soc, kernel=FREE, vary=WIDE), every_time(gemm, soc, WIDE)
        losses = (
            f"{shortfall(ranking, everything):.2%} | {ranking.recommended.time_us / min(everything) - 1:.2%}"
        )
        print(f"| {name} | {chip} | {len(everything):,} | {len(ranking.candidates)} | {losses} |", flush=True)


def speed() -> None:
    l2sim.tune(Gemm(m=512, n=512, k=512))  # compiles the engines
    print(
        f"| M x N x K on 910B2 | Framework | Seconds on {host_cores()} cores | CPU seconds | Judged | Gain |"
    )
    print("|---|---|---|---|---|---|")
    for gemm, kernel in product(TIMED, (l2sim.load_kernel(), FREE)):
        wall, cpu = time.perf_counter(), time.process_time()
        ranking = l2sim.tune_tiles(gemm, "910B2", kernel=kernel)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        size = f"{gemm.m} x {gemm.n} x {gemm.k} | {kernel.framework or 'none'}"
        print(f"| {size} | {wall:.1f} | {cpu:.1f} | {len(ranking.candidates)} | {ranking.gain:.1%} |")


if __name__ == "__main__":
    for part in (speed, quality):
        if sys.argv[1:] in ([], [part.__name__]):
            part()
            print()
