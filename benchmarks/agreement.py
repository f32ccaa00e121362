"""The analytic engine and the block cache against the line cache.

python benchmarks/agreement.py [llm | stress] [--seed SEED]
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import corpus
import numpy as np

import l2sim
from l2sim.running.executors import host_cores

SEED = 8  # the model was developed against other seeds
WORST_SHOWN = 3
# Each with its forms and its number of cases.
CORPORA = {"llm": (corpus.llm_cases, corpus.LLM_FORMS, 300), "stress": (corpus.cases, corpus.FORMS, 550)}


class Errors(NamedTuple):
    """Of one case. Times are relative to the line cache's, and hit rates are differences."""

    analytic_time: float
    analytic_hit_rate: float
    block_time: float
    block_hit_rate: float
    kept_block: bool


def errors_of(case: dict[str, Any]) -> Errors:
    block = l2sim.simulate(**case, cache="block")
    line = block if block.cache == "line" else l2sim.simulate(**case)
    time, hit_rate = line.time_us, line.l2_read_hit_rate
    fast = (l2sim.simulate(**case, engine="analytic"), block)
    gaps = [gap for result in fast for gap in (result.time_us / time - 1, result.l2_read_hit_rate - hit_rate)]
    return Errors(*gaps, block.cache == "block")


def _cells(errors: np.ndarray) -> str:
    """Mean and worst, of time and of hit rate."""
    if not len(errors):
        return "- | -"
    mean, worst = abs(errors).mean(axis=0), abs(errors).max(axis=0)
    return f"{mean[0]:.1%} ({worst[0]:.0%}) | {mean[1] * 100:.2f} ({worst[1] * 100:.1f})"


def print_agreement(name: str, seed: int) -> None:
    cases_of, every_form, count = CORPORA[name]
    forms, cases = zip(*cases_of(seed, count), strict=True)
    with ThreadPoolExecutor(host_cores()) as pool:
        errors = np.array(list(pool.map(errors_of, cases)))
    print(f"| Problems: {name} | Cases | Analytic: time | hit rate | Block kept | Block: time | hit rate |")
    print("|---|---|---|---|---|---|---|")
    for form in (*dict.fromkeys(every_form), "all"):
        own = errors if form == "all" else errors[np.array(forms) == form]
        kept = own[own[:, 4] == 1, 2:4]
        print(f"| {form} | {len(own)} | {_cells(own[:, :2])} | {len(kept)} | {_cells(kept)} |")
    most = np.percentile(abs(errors[:, 0]), 90)
    print(f"\nNine in ten analytic times are within {most:.1%}. The worst cases:\n")
    for model, column in (("analytic", 0), ("block", 2)):
        for worst in np.argsort(-abs(errors[:, column]))[:WORST_SHOWN]:
            print(f"- {model}, {errors[worst, column]:+.0%}: {corpus.describe(cases[worst])}")
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", choices=CORPORA, help="both by default")
    parser.add_argument("--seed", type=int, default=SEED)
    arguments = parser.parse_args()
    for name in [arguments.corpus] if arguments.corpus else CORPORA:
        print_agreement(name, arguments.seed)
