"""The few runs whose times best tell a chip's plausible boards apart."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from l2sim.engines.costs import Floats
from l2sim.hardware import Soc, open_assumptions
from l2sim.hardware.plausible import plausible_boards
from l2sim.measuring.validation.fitting import CLOCK_SPREAD, NOISE, board_quantities
from l2sim.problems import Gemm, ceil_div
from l2sim.problems.kernel import PLAIN
from l2sim.running import Model, Runner
from l2sim.workloads.gemm import GemmCase

# Layers of language models. Memory limits the first two, and the rest overflow L2 at some width.
LAYER_SHAPES = (
    Gemm(m=128, n=12288, k=8192),
    Gemm(m=512, n=16384, k=6144),
    Gemm(m=1536, n=10240, k=12288),
    Gemm(m=2560, n=6144, k=24576),
)
WIDTHS = (*range(1, 13), 14, 16, 19, 22, 26, 32, 40, 48, 64)
_MOST_ORDERS = 2 * len(WIDTHS)  # every width, in both directions
_RUNS_OF_A_SHAPE = 4


def orders_to_choose_from(case: GemmCase) -> list[str]:
    """Return the orders of the kernel's framework, thinned out among the larger widths."""
    orders = (order.resolve(case.grid) for order in case.framework.orders(case.grid))
    names = list(dict.fromkeys(str(order) for order in orders if getattr(order, "width", 1) in WIDTHS))
    return names[:: ceil_div(len(names), _MOST_ORDERS) or 1]


def rival_boards(soc: Soc) -> list[Soc]:
    """All that `calibrate` has to choose among: plausible boards, open assumptions, and what it fits."""
    fitted = (
        soc.replace(**{own.key: own.prior + own.spread}) for own in board_quantities(soc, (), CLOCK_SPREAD)
    )
    return list(dict.fromkeys([*plausible_boards(soc), *open_assumptions(soc).values(), *fitted]))


def times_on(soc: Soc, runs: Sequence[tuple[GemmCase, str]], runner: Runner) -> Floats:
    """[run, rival board], by the analytic engine. A run is a case and its start."""
    boards = rival_boards(soc)
    times_us = np.empty((len(runs), len(boards)))
    for place, (case, start) in enumerate(runner.counted(runs)):
        plain, model = case.with_kernel(**PLAIN), Model("analytic", start=start)
        times_us[place] = [model.estimate_us(plain.on(board)) for board in boards]
    return times_us


def most_telling(times_us: Floats, companions: Sequence[int], count: int) -> list[int]:
    """Up to `count` rows of [run, board]. Each brings its shape's companion, which is the recipe's row.

    Two boards are as far apart as the sum of the squared gaps in their times, in units of the noise. Each
    step adds most to the sum of the logarithms of those distances, so pairs that are still alike count most.
    """
    first, second = np.array(list(combinations(range(times_us.shape[1]), 2))).T
    gaps = (np.log(times_us[:, first] / times_us[:, second]) / NOISE) ** 2
    # The model errs alike on the runs of one shape, so many of them say less than their gaps suggest.
    most_of_a_shape = max(_RUNS_OF_A_SHAPE, ceil_div(count, len(set(companions))))
    chosen: list[int] = []
    while True:
        taken = Counter(companions[run] for run in chosen)
        steps = [
            step
            for run, companion in enumerate(companions)
            if taken[companion] < most_of_a_shape
            and 0 < len(step := sorted({run, companion} - {*chosen})) <= count - len(chosen)
        ]
        if not steps:
            return sorted(chosen)
        apart = 1 + gaps[chosen].sum(axis=0)
        chosen += max(steps, key=lambda step: np.log1p(gaps[step].sum(axis=0) / apart).sum() / len(step))
