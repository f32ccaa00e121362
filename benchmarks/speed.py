"""The engines against pycachesim and against one another: python benchmarks/speed.py"""

import time

from baseline import README_GEMM, best_seconds, pycachesim_seconds

import l2sim
from l2sim.cases.gemm import GemmCase
from l2sim.running.model import Model
from l2sim.schedules.bands import NGroup

LINE, BLOCK, ANALYTIC = Model(), Model(cache="block"), Model("analytic")

CUBE = l2sim.Gemm(m=8192, n=8192, k=8192)
# B stays in the first L2, and not in the second. In the third, many panels are partly resident.
# pycachesim has no hashed index.
CHIPS = tuple(
    l2sim.load_soc(name, l2_size=size, l2_index="modulo")
    for name, size in (("910B2", "192MiB"), ("910B4", "64MiB"), ("910B4", "96MiB"))
)


def seconds_of(case: GemmCase) -> dict[str, float]:
    """Each engine starts from the same Plan."""
    assert BLOCK.run(case).cache == "block"
    return {
        "pycachesim": min(pycachesim_seconds(case) for _ in range(2)),
        "SimPy": best_seconds(lambda: Model("simpy", "block").run(case), 1),
        "line": best_seconds(lambda: LINE.run(case)),
        "block": best_seconds(lambda: BLOCK.run(case), 10),
        "analytic": best_seconds(lambda: list(map(ANALYTIC.estimate_us, [case] * 50))) / 50,
    }


def print_engines() -> None:
    cases = [GemmCase.of(CUBE, chip, "row-major", "pto") for chip in CHIPS]
    hit_rates = [f"{LINE.run(case).l2_read_hit_rate:.0%} hits" for case in cases]
    columns = [seconds_of(case) for case in cases]
    print(f"| One launch | {' | '.join(hit_rates)} |\n|---|---|---|---|")
    for path in columns[0]:
        print(f"| {path} | {' | '.join(f'{column[path] * 1e3:,.2f} ms' for column in columns)} |")
    for fast, slow in (
        ("line", "pycachesim"),
        ("block", "pycachesim"),
        ("block", "SimPy"),
        ("analytic", "block"),
    ):
        ratios = " | ".join(f"{column[slow] / column[fast]:,.1f}x" for column in columns)
        print(f"| {fast} against {slow} | {ratios} |")


def print_searches() -> None:
    soc, kernel, widths = l2sim.load_soc(), l2sim.load_kernel(), [NGroup(width) for width in range(1, 17)]

    def each_ms(run: object) -> float:
        return (
            best_seconds(lambda: [run(GemmCase.of(README_GEMM, soc, width, kernel)) for width in widths], 3)
            / 16e-3
        )

    def tune_seconds(workers: int) -> float:
        return best_seconds(lambda: l2sim.tune(README_GEMM, workers=workers), 2, time.perf_counter)

    def sweep() -> None:
        chips = (soc.replace(l2_size=mib * 2**20) for mib in range(16, 216))
        for chip in chips:
            ANALYTIC.estimate_us(GemmCase.of(README_GEMM, chip, widths[4], kernel))

    block, analytic = (
        each_ms(BLOCK.run),
        each_ms(ANALYTIC.estimate_us),
    )
    explained = each_ms(ANALYTIC.run)
    serial, parallel = tune_seconds(1), tune_seconds(2)
    print("\n| Searching the README's GEMM | Time | Ratio |\n|---|---|---|")
    print(f"| a candidate by block, its Plan included | {block:.1f} ms | |")
    print(f"| by analytic, main figures only | {analytic:.2f} ms | {block / analytic:.0f}x |")
    print(f"| by analytic, as an explained Result | {explained:.2f} ms | {block / explained:.0f}x |")
    print(f"| by analytic, each on a new chip | {best_seconds(sweep, 3) / 200e-3:.2f} ms | |")
    print(f"| `tune` on one thread | {serial:.1f} s | |")
    print(f"| `tune` on two threads | {parallel:.1f} s | {serial / parallel:.2f}x |")


if __name__ == "__main__":
    print_engines()
    print_searches()
