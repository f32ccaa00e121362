"""The engines against pycachesim and against one another: python benchmarks/speed.py"""

import time
from functools import partial

from baseline import LARGE_GEMM, best_seconds, pycachesim_seconds, side_by_side

import l2sim
from l2sim.running.model import Model
from l2sim.schedules.bands import NGroup
from l2sim.workloads.gemm import GemmCase

LINE, BLOCK, ANALYTIC = Model(), Model(cache="block"), Model("analytic")

CUBE = l2sim.Gemm(m=8192, n=8192, k=8192)
# B nearly stays in the first L2, and not in the second. In the third, many panels are partly resident.
CHIPS = (l2sim.load_soc("910B2"), l2sim.load_soc("910B4", l2_size="64MiB"), l2sim.load_soc("910B4"))
LAUNCHES = (*((chip, "row-major") for chip in CHIPS), (CHIPS[2], "n-group"))
ROUNDS = 3


def seconds_of(case: GemmCase) -> dict[str, float]:
    """Each engine starts from the same Plan."""
    unaligned = GemmCase.of(CUBE.replace(lda=8200, ldb=8200), case.soc, case.schedule, case.kernel)
    works = {
        "pycachesim": lambda: pycachesim_seconds(case),
        "line": lambda: best_seconds(lambda: LINE.run(case), 2),
        "line, unaligned": lambda: best_seconds(lambda: LINE.run(unaligned), 2),
        "block": lambda: best_seconds(lambda: BLOCK.run(case)),
        "analytic": lambda: best_seconds(lambda: list(map(ANALYTIC.estimate_us, [case] * 50))) / 50,
    }
    return side_by_side(works, ROUNDS)


def print_engines(index: str) -> None:
    cases = [GemmCase.of(CUBE, chip.replace(l2_index=index), order, "pto") for chip, order in LAUNCHES]
    assert index == "modulo" or all(BLOCK.run(case).cache == "block" for case in cases)
    hit_rates = [f"{LINE.run(case).l2_read_hit_rate:.0%} hits" for case in cases]
    columns = list(map(seconds_of, cases))
    print(f"| One launch, {index} | {' | '.join(hit_rates)}, swizzled |\n|---|---|---|---|---|")
    for path in columns[0]:
        print(f"| {path} | {' | '.join(f'{column[path] * 1e3:,.2f} ms' for column in columns)} |")
    for label, slow, fast in (
        ("line, times as fast as pycachesim", "pycachesim", "line"),
        ("block, times as fast as pycachesim", "pycachesim", "block"),
        ("unaligned, times as slow as aligned", "line, unaligned", "line"),
    ):
        print(f"| {label} | {' | '.join(f'{column[slow] / column[fast]:,.1f}' for column in columns)} |")
    print(flush=True)


def print_slower_paths() -> None:
    """What each costs beside the line cache on a preset, for a swizzled order."""
    a2, a5, kernel = CHIPS[2], l2sim.load_soc("950PR_9599"), l2sim.load_kernel()
    runs = {
        "910B4": (a2, kernel, LINE),
        "950PR": (a5, kernel, LINE),
        "950PR, rows of half a line, which take sectors": (a5, kernel.replace(tile_k=128, l0_depth=64), LINE),
        "910B4, `l2_replacement=fifo`": (a2.replace(l2_replacement="fifo"), kernel, LINE),
        "910B4, `l2_replacement=plru`": (a2.replace(l2_replacement="plru"), kernel, LINE),
        "950PR, `l2_placement=copy`": (a5.replace(l2_placement="copy"), kernel, LINE),
        "910B4, `--engine simpy --cache block`": (a2, kernel, Model("simpy", "block")),
    }
    print("| One launch, swizzled | ms |\n|---|---|")
    for name, (chip, own, model) in runs.items():
        run = partial(model.run, GemmCase.of(CUBE, chip, "n-group", own))
        print(f"| {name} | {best_seconds(run, 1 if model.engine == 'simpy' else 3) * 1e3:,.0f} |", flush=True)


def print_searches() -> None:
    soc, kernel, widths = l2sim.load_soc(), l2sim.load_kernel(), [NGroup(width) for width in range(1, 17)]

    def each_ms(run: object) -> float:
        return (
            best_seconds(lambda: [run(GemmCase.of(LARGE_GEMM, soc, width, kernel)) for width in widths], 3)
            / 16e-3
        )

    def tune_seconds(workers: int) -> float:
        return best_seconds(lambda: l2sim.tune(LARGE_GEMM, workers=workers), 2, time.perf_counter)

    def sweep() -> None:
        chips = (soc.replace(l2_size=mib * 2**20) for mib in range(16, 216))
        for chip in chips:
            ANALYTIC.estimate_us(GemmCase.of(LARGE_GEMM, chip, widths[4], kernel))

    block, analytic = (
        each_ms(BLOCK.run),
        each_ms(ANALYTIC.estimate_us),
    )
    explained = each_ms(ANALYTIC.run)
    serial, parallel = tune_seconds(1), tune_seconds(2)
    print("\n| Searching 4096 x 16384 x 16384 | Time | Ratio |\n|---|---|---|")
    print(f"| a candidate by block, its Plan included | {block:.1f} ms | |")
    print(f"| by analytic, main figures only | {analytic:.2f} ms | {block / analytic:.0f}x |")
    print(f"| by analytic, as an explained Result | {explained:.2f} ms | {block / explained:.0f}x |")
    print(f"| by analytic, each on a new chip | {best_seconds(sweep, 3) / 200e-3:.2f} ms | |")
    print(f"| `tune` on one thread | {serial:.1f} s | |")
    print(f"| `tune` on two threads | {parallel:.1f} s | {serial / parallel:.2f}x |")


if __name__ == "__main__":
    print_engines("hashed")
    print_engines("modulo")
    print_slower_paths()
    print_searches()
