"""Measure how the simulator's time and memory grow with the problem, and time some very large problems.

The base is M=1024, N=16384, K=6144, row-major on a 910B4 with 32 MiB of L2. All sizes have the same hit rate,
within 2 points. Memory is what Python and NumPy allocate. It leaves out the caches' mapped tables, which the
peaks in whole_process.py include. Both searches of large problems use only the analytic engine.
"""

import random
import tracemalloc
from functools import partial

from baseline import best_seconds
from harness import parser_for, report

import l2sim
from l2sim.workloads.gemm import GemmCase

# The pitch sets what a load costs, so all sizes have the same pitch.
BASE = l2sim.Gemm(m=1024, n=16384, k=6144, lda=61440, ldb=61440)
PATHS = {"line cache": {}, "block cache": {"cache": "block"}, "analytic engine": {"engine": "analytic"}}
# B overflows this L2 at every size, so the ratios show growth and not a change of hit rate.
CHIP = l2sim.load_soc("910B4", l2_size="32MiB")


def peak_mib(work: partial[l2sim.Result]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def growth(small: bool):
    first = BASE.replace(m=128, n=256, k=256) if small else BASE
    gemms = (first, first.replace(m=10 * first.m), first.replace(k=10 * first.k))
    for name, options in PATHS.items():
        works = [partial(l2sim.simulate, gemm, CHIP, "row-major", **options) for gemm in gemms]
        results = [work() for work in works]
        assert all(name.split()[0] in (result.cache, result.engine) for result in results)
        assert small or all(
            abs(result.l2_read_hit_rate - results[0].l2_read_hit_rate) < 0.02 for result in results
        )
        base, *larger = (best_seconds(work, 3) for work in works)
        yield name, *(f"{seconds / base:.1f}x" for seconds in larger), *(f"{peak_mib(w):.1f}" for w in works)


def extremes(small: bool):
    draw, shrink = random.Random(0), 128 if small else 1
    side, groups = 65536 // shrink, 1024 // shrink
    wide, cube = l2sim.Gemm(m=2 * side, n=4 * side, k=1024), l2sim.Gemm(m=side, n=side, k=side)
    group_rows = [int(draw.expovariate(1 / 128)) for _ in range(groups)]
    experts = l2sim.Gemm(group_rows=group_rows, n=4096 // shrink, k=7168)
    of_cube, of_experts = f"M = N = K = {side:,}", f"{groups:,} experts"
    works = {
        (f"{wide.m // 128 * wide.n // 256:,} tiles", "ordering the tiles"): lambda: (
            GemmCase.of(wide, l2sim.load_soc(), "n-group", "pto").plan
        ),
        (of_cube, "`simulate --engine analytic`"): lambda: l2sim.simulate(cube, engine="analytic"),
        (of_cube, "`simulate --cache block`"): lambda: l2sim.simulate(cube, cache="block"),
        (of_cube, "`tune`"): lambda: l2sim.tune(cube),
        (of_experts, "`simulate --engine analytic`"): lambda: l2sim.simulate(experts, engine="analytic"),
        (of_experts, "`simulate`"): lambda: l2sim.simulate(experts),
        (of_experts, "`tune`"): lambda: l2sim.tune(experts),
    }
    for names, work in works.items():
        yield *names, f"{best_seconds(work, 1):.2f}"


def main(argv=None) -> None:
    options = parser_for(__doc__).parse_args(argv)
    headers = (
        *("Simulated by", "Time with 10x the tiles", "Time with 10x K"),
        *("Peak MiB at first", "Peak MiB with 10x the tiles", "Peak MiB with 10x K"),
    )
    report(options, "scaling_growth", "scaling.py", headers, growth(options.small), timed=True)
    headers = ("Problem", "Job", "CPU seconds")
    report(options, "scaling_large", "scaling.py", headers, extremes(options.small), timed=True)


if __name__ == "__main__":
    main()
