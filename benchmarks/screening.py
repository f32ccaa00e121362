"""Find whether the best 5% of tile orders by the analytic engine include the truly best one.

The problems are from corpus.py's stress corpus, and every family of orders is ranked.
"""

from itertools import islice
from math import ceil
from typing import Any

import corpus
import numpy as np
from harness import parser_for, report

from l2sim.running.model import Model
from l2sim.running.runner import Runner, open_runner
from l2sim.search.tuning.ranking import TIE
from l2sim.workloads.gemm import GemmCase

SEARCHES = 60
SEED = 5  # the model was developed against other seeds
KEPT_SHARE = 0.05
_MAX_FLOPS = 3e11  # so that the line cache can run every candidate


def losses_of(problem: dict[str, Any], runner: Runner) -> tuple[int, float, float, float]:
    """The number of distinct orders. Then the time lost to the best of them by the best of the analytic
    engine's 5%, by its first choice, and by the median order.
    """
    gemm, soc, kernel, start = (problem[key] for key in ("gemm", "soc", "kernel", "start"))
    every = (GemmCase.of(gemm, soc, schedule, kernel) for schedule in corpus.schedules_of(problem))
    cases = list({case.plan.digest(): case for case in every}.values())
    model = Model(start=start)
    exact = np.array([result.time_us for result in runner.require((case, model) for case in cases)])
    ranked = exact[np.argsort(list(map(model.estimate_us, cases)), kind="stable")] / exact.min() - 1
    return len(cases), ranked[: ceil(KEPT_SHARE * len(cases))].min(), ranked[0], float(np.median(ranked))


def main(argv=None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("seed", nargs="?", type=int, default=SEED)
    options = parser.parse_args(argv)
    searches, max_flops = (1, 2e9) if options.small else (SEARCHES, _MAX_FLOPS)
    problems = [problem for _, problem in islice(corpus.problems(options.seed, max_flops), searches)]
    with open_runner() as runner:
        orders, *losses = np.array([losses_of(problem, runner) for problem in problems]).T
    searched = f"Choice in {searches} searches of {orders.sum():,.0f} orders in all"
    names = (
        "the best of the analytic engine's top 5%",
        "the analytic engine's first choice",
        "the median order",
    )
    rows = [
        (name, f"{(loss <= TIE).mean():.0%}", f"{loss.mean():.2%}", f"{loss.max():.1%}")
        for name, loss in zip(names, losses, strict=True)
    ]
    headers = (searched, "Within 1% of the best", "Mean loss", "Worst loss")
    report(options, "screening", f"screening.py {options.seed}", headers, rows)
    print(f"The worst search: {corpus.describe(problems[losses[0].argmax()])}")


if __name__ == "__main__":
    main()
