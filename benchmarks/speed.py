"""Time the engines against pycachesim and against one another. It needs the `test` extra.

The GEMM is 8192 cubed, which is 25 million line accesses. The four launches are row-major order on a 910B2,
on a 910B4 with 64 MiB of L2 and on a 910B4, and then the recipe's width on a 910B4. Each figure is the least
CPU time of a few runs on one thread, from the same Plan, and l2sim's figures include the timing model.
Unaligned rows have a pitch of 8,200 elements. That doubles the accesses, and in the third launch it also
spares most of the misses. With a modulo index, the block cache's prediction for that launch is far off.

pycachesim gets the same lines and geometry through `load(list)`, a wave at a time, and only the time inside
that call counts. Its hits must equal the line cache's.

The figures follow from how each part works:

- Only loads and stores are events. MTE1 and the cube follow by recurrence.
- In the line cache, a rectangle that is still wholly resident hits in constant time, so the cost follows the
  misses. Each miss scans its set for a victim, which is slower on a host without AVX-512. With unaligned
  rows, two rectangles visit each line that is fetched, so a miss costs twice as much.
- In the block cache, a transfer costs the same however many lines it has.
- The analytic engine takes one step for each tile, so its time does not grow with K.
- Pseudo-LRU, copies in each partition, the SimPy engine and a user's own policy take no shortcuts.
- Much of a run by the block cache or the analytic engine is Python, which holds the GIL. Threads help less
  there, so large studies use processes.
"""

import time
from functools import partial

from baseline import LARGE_GEMM, best_seconds, pycachesim_seconds, side_by_side
from harness import parser_for, report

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
SMALL_GEMM = l2sim.Gemm(m=256, n=512, k=512)


def seconds_of(case: GemmCase, rounds: int) -> dict[str, float]:
    """Each engine starts from the same Plan."""
    pitch = case.gemm.k + 8
    unaligned = GemmCase.of(case.gemm.replace(lda=pitch, ldb=pitch), case.soc, case.schedule, case.kernel)
    works = {
        "pycachesim": lambda: pycachesim_seconds(case),
        "line cache": lambda: best_seconds(lambda: LINE.run(case), 2),
        "line cache with unaligned rows": lambda: best_seconds(lambda: LINE.run(unaligned), 2),
        "block cache": lambda: best_seconds(lambda: BLOCK.run(case)),
        "analytic engine": lambda: best_seconds(lambda: list(map(ANALYTIC.estimate_us, [case] * 50))) / 50,
    }
    return side_by_side(works, rounds)


def report_engines(options, index: str) -> None:
    gemm, rounds = (SMALL_GEMM, 1) if options.small else (CUBE, ROUNDS)
    launches = LAUNCHES[-1:] if options.small else LAUNCHES
    cases = [GemmCase.of(gemm, chip.replace(l2_index=index), order, "pto") for chip, order in launches]
    assert index == "modulo" or all(BLOCK.run(case).cache == "block" for case in cases)
    hit_rates = [f"At {LINE.run(case).l2_read_hit_rate:.0%} hits" for case in cases]
    columns = [seconds_of(case, rounds) for case in cases]
    rows = [(path, *(f"{column[path] * 1e3:,.2f} ms" for column in columns)) for path in columns[0]]
    for path in ("line cache", "block cache"):
        ratios = (f"{column['pycachesim'] / column[path]:,.1f}" for column in columns)
        rows.append((f"{path}, times as fast as pycachesim", *ratios))
    report(options, f"speed_{index}", "speed.py", ("Simulated by", *hit_rates), rows, timed=True)


def slower_paths(gemm: l2sim.Gemm):
    """Yield what each kind of memory system costs to simulate, at the recipe's width."""
    a2, a5, kernel = CHIPS[2], l2sim.load_soc("950PR_9599"), l2sim.load_kernel()
    runs = {
        "910B4": (a2, kernel, LINE),
        "950PR": (a5, kernel, LINE),
        "950PR with rows of half a line": (a5, kernel.replace(tile_k=128, l0_depth=64), LINE),
        "910B4 with `l2_replacement=fifo`": (a2.replace(l2_replacement="fifo"), kernel, LINE),
        "910B4 with `l2_replacement=plru`": (a2.replace(l2_replacement="plru"), kernel, LINE),
        "950PR with `l2_placement=copy`": (a5.replace(l2_placement="copy"), kernel, LINE),
        "910B4 with `--engine simpy --cache block`": (a2, kernel, Model("simpy", "block")),
    }
    for name, (chip, own, model) in runs.items():
        run = partial(model.run, GemmCase.of(gemm, chip, "n-group", own))
        yield name, f"{best_seconds(run, 1 if model.engine == 'simpy' else 3) * 1e3:,.0f}"


def searches(gemm: l2sim.Gemm):
    soc, kernel, widths = l2sim.load_soc(), l2sim.load_kernel(), [NGroup(width) for width in range(1, 17)]

    def each_ms(run: object) -> float:
        return (
            best_seconds(lambda: [run(GemmCase.of(gemm, soc, width, kernel)) for width in widths], 3) / 16e-3
        )

    def tune_seconds(workers: int) -> float:
        return best_seconds(lambda: l2sim.tune(gemm, workers=workers), 2, time.perf_counter)

    def sweep() -> None:
        chips = (soc.replace(l2_size=mib * 2**20) for mib in range(16, 216))
        for chip in chips:
            ANALYTIC.estimate_us(GemmCase.of(gemm, chip, widths[4], kernel))

    yield "one width by the block cache", f"{each_ms(BLOCK.run):.1f} ms"
    yield "one width by the analytic engine", f"{each_ms(ANALYTIC.estimate_us):.2f} ms"
    yield "the same with every counter", f"{each_ms(ANALYTIC.run):.2f} ms"
    yield "one new chip by the analytic engine", f"{best_seconds(sweep, 3) / 200e-3:.2f} ms"
    yield "`tune` on one thread", f"{tune_seconds(1):.1f} s"
    yield "`tune` on two threads", f"{tune_seconds(2):.1f} s"


def main(argv=None) -> None:
    options = parser_for(__doc__).parse_args(argv)
    cube, large = (SMALL_GEMM, SMALL_GEMM) if options.small else (CUBE, LARGE_GEMM)
    for index in ("hashed", "modulo"):
        report_engines(options, index)
    headers = ("Chip and settings", "CPU ms at the recipe's width")
    report(options, "speed_memory_systems", "speed.py", headers, slower_paths(cube), timed=True)
    headers = (f"Searching {large.m} x {large.n} x {large.k}", "Time")
    report(options, "speed_searches", "speed.py", headers, searches(large), timed=True)


if __name__ == "__main__":
    main()
