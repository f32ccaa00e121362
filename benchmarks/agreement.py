"""Compare the analytic engine and the block cache with the event engine's exact line cache.

The corpus `llm` has the GEMMs of six bundled models on six unmodified chips, for 1 to 16,384 tokens and 1 to
8 ways of tensor parallelism. Decode is up to 256 tokens. The corpus `stress` has every family of tile order,
every layout and every start, on the same chips with an L2 of 16 to 192 MiB. corpus.py draws both.
The block cache passes some cases to the line cache, and its errors count only the cases that it ran itself.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import corpus
import numpy as np
from harness import parser_for, report

import l2sim
from l2sim.running.executors import host_cores

SEED = 8  # the model was developed against other seeds
WORST_SHOWN = 3
HEADERS = (
    *("Problems", "Fast model", "Cases"),
    *("Mean error of time", "Worst error of time", "Mean error of hit rate, points", "Worst, points"),
)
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


def _cells(errors: np.ndarray) -> tuple[object, ...]:
    """Return the number of cases, and then the mean and worst errors of time and of hit rate."""
    mean, worst = abs(errors).mean(axis=0), abs(errors).max(axis=0)
    return len(errors), f"{mean[0]:.1%}", f"{worst[0]:.0%}", f"{mean[1] * 100:.2f}", f"{worst[1] * 100:.1f}"


def report_agreement(options, name: str) -> None:
    cases_of, every_form, count = CORPORA[name]
    drawn = cases_of(options.seed, 4, 1e10) if options.small else cases_of(options.seed, count)
    forms, cases = zip(*drawn, strict=True)
    with ThreadPoolExecutor(host_cores()) as pool:
        errors = np.array(list(pool.map(errors_of, cases)))
    groups = {form: errors[np.array(forms) == form] for form in every_form} | {"all": errors}
    by_model = {
        "analytic engine": {form: group[:, :2] for form, group in groups.items()},
        "block cache": {form: group[group[:, 4] == 1, 2:4] for form, group in groups.items()},
    }
    rows = [
        (form, model, *_cells(group))
        for model, by_form in by_model.items()
        for form, group in by_form.items()
        if len(group)
    ]
    report(options, f"agreement_{name}", f"agreement.py {name} --seed {options.seed}", HEADERS, rows)
    most = np.percentile(abs(errors[:, 0]), 90)
    print(f"Nine in ten analytic times are within {most:.1%}. The worst cases:\n")
    for model, column in (("analytic", 0), ("block", 2)):
        for worst in np.argsort(-abs(errors[:, column]))[:WORST_SHOWN]:
            print(f"- {model}, {errors[worst, column]:+.0%}: {corpus.describe(cases[worst])}")
    print()


def main(argv=None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("corpus", nargs="?", choices=CORPORA, help="both by default")
    parser.add_argument("--seed", type=int, default=SEED)
    options = parser.parse_args(argv)
    for name in [options.corpus] if options.corpus else CORPORA:
        report_agreement(options, name)


if __name__ == "__main__":
    main()
