"""Refit each family without some rows, or without a mechanism, and draw its plausible boards.

    python benchmarks/family_check.py [FAMILY ...]

It starts from what family_fit.py stored, and writes validation/cross_validation/ and models/plausible/.
A refit keeps the slopes of the full fit, and simulates each step that it takes. Only the one without the
anchor, which moves far, takes slopes of its own.
"""

import argparse
from dataclasses import replace
from itertools import compress, cycle, islice

import numpy as np
from families import ANCHOR, RECORDS, ROOT, calibrate_boards, fitter_of, is_too_slow, on_presets

from l2sim.files.outputs import write_table
from l2sim.running.runner import open_runner
from l2sim.validation.fitting import Fitted, folds_of

TRIES = 3
ANCHOR_TRIES = 5
BOARDS = 16
# In their shares of the boards. The 910B3's rows refute the other assumptions for A2.
STILL_OPEN = {
    "a2": ("default", "default", "default", "other-memory"),
    "a5": ("default", "default", "safe-capacity", "no-wait"),
}
SWITCHED_OFF = {
    "nothing": {},
    "another-seed": {"seed": 1},
    "waiting": {"l2_merging": "no-wait"},
    "requests-in-flight": {"requests_in_flight": None},
    "memory-latency": {"memory_latency": 0},
    "plain-copies": {"plain_copy_gain": 1},
    "cut-requests": {"smallest_request": None},
    "l2-contention": {"l2_contention": 0},
    "slices": {"slice_bytes_per_cycle": None},
    "channels": {"memory_channels": None},
    "store-latency": {"store_latency_cycles": 0},
    "partial-writes": {"partial_write_cost": 0},
}


class Refits:
    def __init__(self, family, runner):
        self.fitter, self.values = fitter_of(family, runner)
        self.measurements = self.fitter.measurements
        self.rows = [row for row in self.fitter.rows if not is_too_slow(self.measurements[row])]
        self.slopes = self.fitter.slopes(self.values, self.rows)

    def without(self, unseen, far=False):
        """The presets of a fit that did not see these rows. What only they determined starts at its prior."""
        seen = [row not in unseen for row in self.rows]
        fitter, rows, slopes = self.fitter, list(compress(self.rows, seen)), self.slopes[seen]
        deviations = np.sqrt(np.diag(fitter.covariance(self.values, rows, slopes)))
        found = zip(fitter.quantities, self.values, deviations, strict=True)
        start = np.where([Fitted.of(*figures).determined for figures in found], self.values, fitter.priors)
        fit = fitter.fit(rows, start, ANCHOR_TRIES) if far else fitter.fit(rows, start, TRIES, slopes)
        return on_presets(fitter, fit.values)

    def records(self):
        """Each row's time by fits that saw nothing of its shape, and by one without its origin."""
        records = [{"source": row.source, "line": row.line} for row in self.measurements]

        def note(column, rows, predictions):
            for row, predicted in zip(rows, predictions, strict=True):
                records[row][column] = round(predicted.predicted_us, 3)

        for fold in folds_of(self.measurements):
            values = self.without(set(fold))
            for column in ("preset_us", "board_us"):
                note(column, fold, self.fitter.predict(values, fold))
            for _, own, alone, fit in calibrate_boards(
                self.fitter, values, set(self.rows) - set(fold), TRIES + 1
            ):
                unseen = [place for place, row in enumerate(own) if row in fold]
                note("board_us", [own[place] for place in unseen], alone.predict(fit.values, unseen))
        for origin in dict.fromkeys(row.origin for row in self.measurements):
            own = [row for row in self.fitter.rows if self.measurements[row].origin == origin]
            note("left_out_us", own, self.fitter.predict(self.without(set(own), origin == ANCHOR), own))
        return records

    def ablation(self, changes):
        """The errors with these settings held, and every other one refitted."""
        kept = [quantity.key not in changes for quantity in self.fitter.quantities]
        fitter = replace(
            self.fitter,
            socs=[soc.replace(**changes) for soc in self.fitter.socs],
            quantities=list(compress(self.fitter.quantities, kept)),
        )
        fit = fitter.fit(self.rows, self.values[kept], TRIES, self.slopes[..., kept])
        scored = [row for row in fitter.predict(fit.values, self.rows) if not row.left_out]
        gemms, copies = (
            [abs(r.error) for r in scored if r.is_microbenchmark == is_] for is_ in (False, True)
        )
        errors = {"gemm_error": np.mean(gemms), "worst_gemm_error": max(gemms), "copy_error": np.mean(copies)}
        return {"cost": round(fit.cost, 1)} | {name: round(error, 4) for name, error in errors.items()}

    def ablations(self):
        chip = self.fitter.socs[0]
        acting = {name: off for name, off in SWITCHED_OFF.items() if not off or chip.replace(**off) != chip}
        return [{"without": name} | self.ablation(changes) for name, changes in acting.items()]

    def plausible(self, assumptions):
        """Draws from the fit's uncertainty, with memories as unlike as the published boards' are."""
        random, quantities = np.random.default_rng(0), self.fitter.quantities
        covariance = self.fitter.covariance(self.values, self.rows, self.slopes)
        draws = random.multivariate_normal(self.values, covariance, BOARDS, method="cholesky")
        draws = np.clip(draws, *np.array([(quantity.low, quantity.high) for quantity in quantities]).T)
        of_memory = [quantity.key == "memory_bandwidth" for quantity in quantities]
        memories = np.log(self.values[of_memory] / self.fitter.priors[of_memory])
        spread = np.sqrt(np.mean(memories[memories != 0] ** 2))
        assumptions = islice(cycle(assumptions), BOARDS)
        return [
            {"assume": name, "memory_bandwidth": round(np.exp(random.normal(0, spread)), 3)}
            | {
                quantity.key: round(drawn / value, 3)
                for quantity, drawn, value in zip(quantities, draw, self.values, strict=True)
                if value and not quantity.owner
            }
            for name, draw in zip(assumptions, draws, strict=True)
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="a2, a5")
    parser.add_argument("--checkpoint", metavar="FILE")
    arguments = parser.parse_args()
    with open_runner(checkpoint=arguments.checkpoint, processes=True) as runner:
        for family in arguments.families or STILL_OPEN:
            refits = Refits(family, runner)
            write_table(ROOT / "models" / "plausible" / f"{family}.csv", refits.plausible(STILL_OPEN[family]))
            write_table(RECORDS / f"{family}.csv", refits.records())
            write_table(RECORDS / f"{family}_without.csv", refits.ablations())


if __name__ == "__main__":
    main()
