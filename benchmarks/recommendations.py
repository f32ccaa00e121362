"""Check `tune`'s rule on LLM shapes.

python benchmarks/recommendations.py changes|regret|neighbours [WORKERS]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import combinations, product
from statistics import fmean, median
from typing import NamedTuple

from corpus import llm_gemms

import l2sim
from l2sim.hardware import DEFAULT, Soc
from l2sim.hardware.plausible import plausible_boards
from l2sim.running import Model, Runner
from l2sim.search.tuning.baseline import baseline_of
from l2sim.search.tuning.chips import Chips
from l2sim.search.tuning.ranking import TIE
from l2sim.search.tuning.setups import search_orders
from l2sim.workloads.gemm import GemmCase

CHIPS = ("910B2", "910B3", "910B4", "950PR_9599")
SHAPES = 50
NEIGHBOURS = (3968, 4096, 4224)
_TRUE_FINALISTS = 6
_TRUTH = Model(cache="block")


class Outcome(NamedTuple):
    chip: str
    gemm: l2sim.Gemm
    gain: float
    regrets: list[float]  # one for each board taken as the truth
    recipe_regrets: list[float]


def _without(chips: Chips, boards: list[Soc], truth: int) -> Chips:
    """Without the best-fitting board, the next stands in for it."""
    if truth == 0:
        rest = {**chips.by_name, DEFAULT: boards[1]}
        return chips._replace(by_name=rest, boards=[DEFAULT, *chips.boards[2:]])
    return chips._replace(boards=[name for place, name in enumerate(chips.boards) if place != truth])


def regret(chip: str, gemm: l2sim.Gemm) -> Outcome:
    soc, runner = l2sim.load_soc(chip), Runner()
    ranking = l2sim.tune(gemm, soc, executor=runner)
    recipe = baseline_of(gemm, soc, None, "pto")
    cases, chips, boards = recipe.candidates(None), Chips.plausible(soc), plausible_boards(soc)
    names = {candidate.schedule for candidate in ranking.finalists[:_TRUE_FINALISTS]}
    finalists, regrets, recipe_regrets = [case for case in cases if str(case.schedule) in names], [], []
    for place, truth in enumerate(boards):
        known = _without(chips, boards, place)
        _, answer = search_orders(runner, Model(), recipe, cases, chips=known)
        leaders = sorted(cases, key=lambda case: Model("analytic").estimate_us(case.on(truth)))
        tried: list[GemmCase] = [answer, recipe, *leaders[:_TRUE_FINALISTS], *finalists]
        times_us = [run.time_us for run in runner.require((case.on(truth), _TRUTH) for case in tried)]
        regrets.append(times_us[0] / min(times_us) - 1)
        recipe_regrets.append(times_us[1] / min(times_us) - 1)
    return Outcome(chip, gemm, ranking.gain, regrets, recipe_regrets)


def report_regret(outcomes: list[Outcome]) -> None:
    print("| Shapes | Changed | Gain where changed: median, most | Regret: mean, worst | The recipe's |")
    print("|---|---|---|---|---|")
    groups = {chip: [found for found in outcomes if found.chip == chip] for chip in CHIPS}
    groups["over 128 rows"] = [found for found in outcomes if found.gemm.is_plain and found.gemm.m > 128]
    for name, group in {"all": outcomes, **groups}.items():
        gains = [found.gain for found in group if found.gain] or [0]
        regrets = [value for found in group for value in found.regrets]
        recipes = [value for found in group for value in found.recipe_regrets]
        changed = f"{sum(found.gain != 0 for found in group)} of {len(group)}"
        figures = (f"{fmean(values):.2%}, {max(values):.1%}" for values in (regrets, recipes))
        print(f"| {name} | {changed} | {median(gains):.1%}, {max(gains):.1%} | {' | '.join(figures)} |")
    print(f"Gains of 10% or more: {sum(found.gain >= 0.1 for found in outcomes)}")
    print(f"Changes that the table shows as slower: {sum(found.gain < 0 for found in outcomes)}")


def gains_of(chip: str, gemm: l2sim.Gemm) -> tuple[float, float]:
    """Return the answer's gain on the best-fitting board, and its least gain on any plausible board."""
    ranking = l2sim.tune(gemm, chip, workers=1)
    return ranking.gain, min(ranking.board_gains)


def report_changes(found: list[tuple[float, float]]) -> None:
    gains, least = zip(*(pair for pair in found if pair[0]), strict=True)
    print(f"Changed: {len(gains)} of {len(found)}. Median gain {median(gains):.1%}, most {max(gains):.1%}.")
    print(f"On the worst board: median {median(least):.1%}; 5% or more in {sum(g >= 0.05 for g in least)}.")


def neighbours(chip: str, gemm: l2sim.Gemm) -> list[float]:
    """For each pair of sizes with two answers, the most that either size loses by taking the other's."""
    gemms = [gemm.replace(m=m) for m in NEIGHBOURS]
    answers = {one: l2sim.tune(one, chip, workers=1).recommended for one in gemms}

    def loss(gemm: l2sim.Gemm, other: l2sim.Gemm) -> float:
        borrowed = l2sim.simulate(gemm, chip, answers[other].schedule, kernel=answers[other].kernel)
        return borrowed.time_us / answers[gemm].time_us - 1

    pairs = [(a, b) for a, b in combinations(gemms, 2) if answers[a].schedule != answers[b].schedule]
    return [max(loss(a, b), loss(b, a)) for a, b in pairs]


def main() -> None:
    with ProcessPoolExecutor(int(sys.argv[2]) if sys.argv[2:] else None) as pool:
        chips, gemms = zip(*product(CHIPS, llm_gemms(seed=15, count=SHAPES)), strict=True)
        if sys.argv[1] == "changes":
            report_changes(list(pool.map(gains_of, chips, gemms)))
            return
        if sys.argv[1] == "regret":
            report_regret(list(pool.map(regret, chips, gemms)))
            return
        drawn = [gemm for seed in (15, 17) for gemm in llm_gemms(seed, SHAPES)]
        dense = (gemm.replace(m=NEIGHBOURS[-1]) for gemm in drawn if gemm.is_plain)
        gemms = [gemm for gemm in dict.fromkeys(dense) if gemm.flops <= 2e12]
        found = list(pool.map(neighbours, [CHIPS[place % len(CHIPS)] for place in range(len(gemms))], gemms))
        gains = [gain for some in found for gain in some]
        print(f"{len(gemms)} shapes, {3 * len(gemms)} pairs; {len(gains)} have two answers")
        print("Of those, with a gain of 1% or less:", [f"{gain:.2%}" for gain in gains if gain <= TIE])


if __name__ == "__main__":
    main()
