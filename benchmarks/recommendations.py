"""Check the rule by which `tune` recommends a width, on seeded LLM shapes and four chips.

changes     How often `tune` changes the recipe's width, and what that gains.
regret      Each plausible board in turn is taken as the truth, on the block cache, and the shape is tuned
            without it. The loss is to the fastest of the answer, the recipe, the six leading candidates, and
            that board's own six best by the analytic engine.
neighbours  Whether M = 3968, 4096 and 4224 get one answer, as they should unless differing gains over 1%.
            A width can pass the rule at one M and just fail it at the next.
"""

from itertools import combinations, product
from statistics import fmean, median
from typing import NamedTuple

from corpus import llm_gemms
from harness import parser_for, pool_for, report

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


def report_regret(options, outcomes: list[Outcome]) -> None:
    groups = {chip: [found for found in outcomes if found.chip == chip] for chip in CHIPS}
    groups["over 128 rows"] = [found for found in outcomes if found.gemm.is_plain and found.gemm.m > 128]
    rows = []
    for name, group in {"all": outcomes, **groups}.items():
        if not group:
            continue
        rows.append([name, f"{sum(found.gain != 0 for found in group)} of {len(group)}"])
        for field in ("regrets", "recipe_regrets"):
            losses = [loss for found in group for loss in getattr(found, field)]
            rows[-1] += [f"{fmean(losses):.2%}", f"{max(losses):.1%}"]
    headers = (
        *("Cases", "Width changed", "Mean loss of `tune`", "Worst loss of `tune`"),
        *("Mean loss of the recipe", "Worst loss of the recipe"),
    )
    report(options, "recommendations_regret", "recommendations.py regret", headers, rows)
    print(f"Gains of 10% or more: {sum(found.gain >= 0.1 for found in outcomes)}")
    print(f"Changes that the table shows as slower: {sum(found.gain < 0 for found in outcomes)}")


def gains_of(chip: str, gemm: l2sim.Gemm) -> tuple[float, float]:
    """Return the answer's gain on the best-fitting board, and its least gain on any plausible board."""
    ranking = l2sim.tune(gemm, chip, workers=1)
    return ranking.gain, min(ranking.board_gains)


def report_changes(options, found: list[tuple[float, float]]) -> None:
    changed = [pair for pair in found if pair[0]]
    gains, least = zip(*(changed or [(0, 0)]), strict=True)
    rows = {
        "Cases in which `tune` changes the width": f"{len(changed)} of {len(found)}",
        "Median gain of a change, on the best-fitting board": f"{median(gains):.1%}",
        "Largest gain, on the best-fitting board": f"{max(gains):.1%}",
        "Median gain of a change, on the least favourable board": f"{median(least):.1%}",
        "Changes that gain 5% or more on every plausible board": sum(gain >= 0.05 for gain in least),
    }
    report(
        options, "recommendations_changes", "recommendations.py changes", ("Result", "Value"), rows.items()
    )


def neighbours(chip: str, gemm: l2sim.Gemm) -> list[float]:
    """For each pair of sizes with two answers, the most that either size loses by taking the other's."""
    gemms = [gemm.replace(m=m) for m in NEIGHBOURS]
    answers = {one: l2sim.tune(one, chip, workers=1).recommended for one in gemms}

    def loss(gemm: l2sim.Gemm, other: l2sim.Gemm) -> float:
        borrowed = l2sim.simulate(gemm, chip, answers[other].schedule, kernel=answers[other].kernel)
        return borrowed.time_us / answers[gemm].time_us - 1

    pairs = [(a, b) for a, b in combinations(gemms, 2) if answers[a].schedule != answers[b].schedule]
    return [max(loss(a, b), loss(b, a)) for a, b in pairs]


def report_neighbours(options, found: list[list[float]]) -> None:
    gains = [gain for some in found for gain in some]
    headers = ("Shapes", "Pairs of nearby M", "Pairs with two answers", "Of those, gaining 1% or less")
    row = (len(found), 3 * len(found), len(gains), sum(gain <= TIE for gain in gains))
    report(options, "recommendations_neighbours", "recommendations.py neighbours", headers, [row])


def cases_for(check: str, small: bool) -> list[tuple[str, l2sim.Gemm]]:
    if small:
        return [(CHIPS[0], l2sim.Gemm(m=256, n=512, k=512))]
    if check != "neighbours":
        return list(product(CHIPS, llm_gemms(seed=15, count=SHAPES)))
    drawn = [gemm for seed in (15, 17) for gemm in llm_gemms(seed, SHAPES)]
    dense = (gemm.replace(m=NEIGHBOURS[-1]) for gemm in drawn if gemm.is_plain)
    gemms = [gemm for gemm in dict.fromkeys(dense) if gemm.flops <= 2e12]
    return [(CHIPS[place % len(CHIPS)], gemm) for place, gemm in enumerate(gemms)]


CHECKS = {
    "changes": (gains_of, report_changes),
    "regret": (regret, report_regret),
    "neighbours": (neighbours, report_neighbours),
}


def main(argv=None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("check", nargs="?", choices=CHECKS, help="all three by default")
    parser.add_argument("workers", nargs="?", type=int)
    options = parser.parse_args(argv)
    with pool_for(options, options.workers) as pool:
        for check in [options.check] if options.check else CHECKS:
            run, report_check = CHECKS[check]
            report_check(options, list(pool.map(run, *zip(*cases_for(check, options.small), strict=True))))


if __name__ == "__main__":
    main()
