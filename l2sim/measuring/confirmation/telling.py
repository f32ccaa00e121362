"""This module chooses the few runs whose times best tell a chip's plausible boards apart.

`confirm --runs 32` uses it to pick what a user should time for `calibrate`. A run that takes the same time on
every board teaches nothing. A run that overflows L2 on some boards and fits on others teaches much.
"""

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

# These are layers of language models. Memory limits the first two, and the rest overflow L2 at some width.
LAYER_SHAPES = (
    Gemm(m=128, n=12288, k=8192),
    Gemm(m=512, n=16384, k=6144),
    Gemm(m=1536, n=10240, k=12288),
    Gemm(m=2560, n=6144, k=24576),
)
_WIDTHS = (*range(1, 13), 14, 16, 19, 22, 26, 32, 40, 48, 64)
_MAX_ORDERS = 2 * len(_WIDTHS)  # This has room for every width in both directions.
_USUAL_RUNS_PER_SHAPE = 4


def orders_to_choose_from(case: GemmCase) -> list[str]:
    """Return the orders of the kernel's framework, thinned out among the larger widths."""
    orders = (order.resolve(case.grid) for order in case.framework.orders(case.grid))
    names = list(dict.fromkeys(str(order) for order in orders if getattr(order, "width", 1) in _WIDTHS))
    stride = ceil_div(len(names), _MAX_ORDERS) or 1
    return names[::stride]


def rival_boards(soc: Soc) -> list[Soc]:
    """Return the versions of the chip among which `calibrate` has to choose.

    They are the plausible boards, the chip under each open assumption, and the chip with each fitted setting
    raised by its uncertainty.
    """
    quantities = board_quantities(soc, (), CLOCK_SPREAD)
    shifted = (soc.replace(**{quantity.key: quantity.prior + quantity.spread}) for quantity in quantities)
    return list(dict.fromkeys([*plausible_boards(soc), *open_assumptions(soc).values(), *shifted]))


def times_on_rival_boards(soc: Soc, runs: Sequence[tuple[GemmCase, str]], runner: Runner) -> Floats:
    """Return the analytic engine's times in microseconds, as [run, board]. A run is a case and its start."""
    boards = rival_boards(soc)
    times_us = np.empty((len(runs), len(boards)))
    for index, (case, start) in enumerate(runner.counted(runs)):
        plain, model = case.with_kernel(**PLAIN), Model("analytic", start=start)
        times_us[index] = [model.estimate_us(plain.on(board)) for board in boards]
    return times_us


def most_telling(times_us: Floats, recipe_indices: Sequence[int], count: int) -> list[int]:
    """Return the indices of up to `count` runs that best tell the boards apart, given times as [run, board].

    `recipe_indices[run]` is the index of the recipe's run on the same shape. Choosing a run also chooses that
    one, so that every shape has its recipe to compare with.

    The distance between two boards is the sum, over the chosen runs, of the squared gap between their times,
    in units of the noise. Runs are added greedily. Each addition is the one that most raises the sum of the
    logarithms of all the distances, so the pairs of boards that are still alike count most.
    """
    first, second = np.array(list(combinations(range(times_us.shape[1]), 2))).T
    squared_gaps = (np.log(times_us[:, first] / times_us[:, second]) / NOISE) ** 2  # [run, pair of boards]
    # The model errs alike on the runs of one shape, so many such runs say less than their gaps suggest.
    max_runs_per_shape = max(_USUAL_RUNS_PER_SHAPE, ceil_div(count, len(set(recipe_indices))))
    chosen: list[int] = []
    while True:
        runs_of_shape = Counter(recipe_indices[run] for run in chosen)
        additions = [
            sorted({run, recipe} - set(chosen))
            for run, recipe in enumerate(recipe_indices)
            if runs_of_shape[recipe] < max_runs_per_shape
        ]
        affordable = [added for added in additions if 0 < len(added) <= count - len(chosen)]
        if not affordable:
            return sorted(chosen)
        distances = 1 + squared_gaps[chosen].sum(axis=0)
        gains_per_run = [
            np.log1p(squared_gaps[added].sum(axis=0) / distances).sum() / len(added) for added in affordable
        ]
        chosen += affordable[np.argmax(gains_per_run)]
