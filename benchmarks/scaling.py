"""How time and memory grow with the problem: python benchmarks/scaling.py"""

import random
import tracemalloc
from functools import partial

from baseline import best_seconds

import l2sim
from l2sim.workloads.gemm import GemmCase

# The pitch sets what a load costs, so all sizes have the same pitch.
BASE = l2sim.Gemm(m=1024, n=16384, k=6144, lda=61440, ldb=61440)
LARGER = (BASE.replace(m=10 * BASE.m), BASE.replace(k=10 * BASE.k))
PATHS = {"line": {}, "block": {"cache": "block"}, "analytic": {"engine": "analytic"}}
# B overflows this L2 at every size, so the ratios show growth and not a change of hit rate.
CHIP = l2sim.load_soc("910B4", l2_size="32MiB")


def peak_mib(work: partial[l2sim.Result]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def print_growth() -> None:
    print("| Path | Time, 10x the tiles | Time, 10x K | Peak MiB: base | 10x the tiles | 10x K |")
    print("|---|---|---|---|---|---|")
    for name, options in PATHS.items():
        works = [partial(l2sim.simulate, gemm, CHIP, "row-major", **options) for gemm in (BASE, *LARGER)]
        results = [work() for work in works]
        assert all(name in (result.cache, result.engine) for result in results)
        assert all(abs(result.l2_read_hit_rate - results[0].l2_read_hit_rate) < 0.02 for result in results)
        base, *larger = (best_seconds(work, 3) for work in works)
        cells = [f"{seconds / base:.1f}x" for seconds in larger] + [f"{peak_mib(work):.1f}" for work in works]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_extremes() -> None:
    draw = random.Random(0)
    million, cube = l2sim.Gemm(m=2**17, n=2**18, k=1024), l2sim.Gemm(m=65536, n=65536, k=65536)
    experts = l2sim.Gemm(group_rows=[int(draw.expovariate(1 / 128)) for _ in range(1024)], n=4096, k=7168)
    works = {
        "a Plan of 1,048,576 tiles": lambda: GemmCase.of(million, l2sim.load_soc(), "n-group", "pto").plan,
        "65536 cubed: `simulate --engine analytic`": lambda: l2sim.simulate(cube, engine="analytic"),
        "65536 cubed: `simulate --cache block`": lambda: l2sim.simulate(cube, cache="block"),
        "65536 cubed: `tune`": lambda: l2sim.tune(cube),
        "1,024 experts: `simulate --engine analytic`": lambda: l2sim.simulate(experts, engine="analytic"),
        "1,024 experts: `simulate`": lambda: l2sim.simulate(experts),
        "1,024 experts: `tune`": lambda: l2sim.tune(experts),
    }
    print("\n| Large problems | CPU seconds |\n|---|---|")
    for name, work in works.items():
        print(f"| {name} | {best_seconds(work, 1):.2f} |", flush=True)


if __name__ == "__main__":
    print_growth()
    print_extremes()
