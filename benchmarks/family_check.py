"""Refit each family without some rows, without a mechanism, and with a rival structure.

It starts from what family_fit.py stored. --store writes validation/cross_validation/ and models/plausible/.
A refit without some rows takes one step from the full fit, along its slopes, and the rows left out are then
simulated in full. Without the anchor the fit moves far, so it takes several steps and simulates each.
The five folds are of whole shapes.

Some mechanisms gain no more than the noise when the fit has them, and are kept on other evidence:

- Overlapping loads and the launch's cost for each core gain clearly on the 950, but not on A2. Huawei
  documents the first, and an empty kernel on a 910B3 shows the second.
- Bursts rest on a published copy test whose rate would be impossible with whole lines.
- Without the time in which CANN reads its tiling, short launches on the bare preset are a fifth too fast in
  cannbot_bmm_910b4 and in aiconfigurator.

No row is bound by `l2_bandwidth`, which is Huawei's figure. Rows too long for one copy instruction are
charged the documented latency of L2 each. Only one published GEMM has them, and its source
contradicts itself.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from itertools import compress, cycle, islice
from math import sqrt
from statistics import fmean, stdev

import numpy as np
from families import (
    ANCHOR,
    FAMILIES,
    HUGE_FLOPS,
    RECORDS,
    ROOT,
    add_outside_flags,
    board_fitters,
    descend,
    fitted_rows,
    fitter_of,
    includes_the_host,
    is_of_board,
    on_presets,
    outside_rows,
    refit_without,
)
from harness import parser_for, report_records

from l2sim import load_soc
from l2sim.measuring.validation.fitting import folds_of
from l2sim.readers.published import bundled_measurements
from l2sim.running import Model
from l2sim.running.runner import open_runner

STEPS = 3
BOARDS = 16
RIVALS = ("run-ahead", "no-wait", "refetch")  # values of l2_merging, in place of "wait"
REJECTED_BEYOND = 2  # standard errors
# Assumptions beside the rivals, in their shares of the boards. The 910B3's rows refute the others for A2.
STILL_OPEN = {"a2": ("default", "default", "other-memory"), "a5": ("default", "default", "safe-capacity")}
SWITCHED_OFF = {
    "nothing": {},
    "another-seed": {"seed": 1},
    "overlapping-loads": {"loads_in_flight": 1},
    "core-launch": {"core_launch_us": 0},
    "bursts": {"burst_size": None},
    "tiling-read": {"tiling_read_us": 0},
    "group-list": {"group_list_us": 0},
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
    """A fit to all of a family's rows, and the fits near it."""

    def __init__(self, fitter, values):
        self.fitter, self.measurements, self.rows = fitter, fitter.measurements, fitted_rows(fitter)
        self.slopes = fitter.slopes(values, self.rows)
        self.values, self.cost = descend(fitter, values, self.rows, self.slopes, STEPS)

    def with_merging(self, merging):
        socs = [soc.replace(l2_merging=merging) for soc in self.fitter.socs]
        return Refits(replace(self.fitter, socs=socs), self.values)

    def without(self, unseen, far=False):
        """Return the values of a fit that did not see these rows."""
        return refit_without(self.fitter, self.values, self.rows, self.slopes, unseen, STEPS if far else 0)

    def left_out(self, rows):
        """Predict each of these rows on the bare preset, by a fit that saw nothing of its origin."""
        predicted = {}
        for origin in dict.fromkeys(self.measurements[row].origin for row in rows):
            unseen = {row for row in self.fitter.rows if self.measurements[row].origin == origin}
            values = on_presets(self.fitter, self.without(unseen, origin == ANCHOR))
            wanted = [row for row in rows if row in unseen]
            predicted |= dict(zip(wanted, self.fitter.predict(values, wanted), strict=True))
        return [predicted[row] for row in rows]

    @cached_property
    def predictions(self):
        """By column, each row's prediction: without its origin, and without its shape on two chips."""
        on_preset, on_board = {}, {}
        for fold in folds_of(self.measurements):
            values = self.without(set(fold))
            on_preset |= dict(
                zip(fold, self.fitter.predict(on_presets(self.fitter, values), fold), strict=True)
            )
            for _, rows, alone in board_fitters(self.fitter, values):
                seen = [place for place in fitted_rows(alone) if rows[place] not in fold]
                unseen = [place for place, row in enumerate(rows) if row in fold]
                if seen and unseen:
                    board, _ = alone.step(alone.priors, seen, alone.slopes(alone.priors, seen))
                    on_board |= {rows[place]: alone.predict(board, [place])[0] for place in unseen}
        return {
            "preset_us": [on_preset[row] for row in self.fitter.rows],
            "board_us": [on_board.get(row, on_preset[row]) for row in self.fitter.rows],
            "left_out_us": self.left_out(self.fitter.rows),
        }

    def records(self):
        """Return the predicted times of the bundled rows."""
        bundled = {row.source for row in bundled_measurements()}
        return [
            {"source": row.source, "line": row.line}
            | {column: round(found[place].predicted_us, 3) for column, found in self.predictions.items()}
            for place, row in enumerate(self.measurements)
            if row.source in bundled
        ]

    def ratios(self):
        """Return every row's predicted time over its measured one, from which ranges.py makes the ranges."""
        found = zip(
            self.fitter.socs, self.predictions["left_out_us"], self.predictions["preset_us"], strict=True
        )
        return [
            {"source": row.source, "line": row.line, "origin": row.origin, "soc": row.soc}
            | {"kind": (work := row.case_on(soc).describe()).measured_as, "dtype": work.dtype}
            | {"includes_host": bool(includes_the_host(row) or row.host_us)}
            | {"predicted_us": float(f"{row.predicted_us:.2g}")}
            | {"left_out_ratio": round(1 + row.error, 3), "preset_ratio": round(1 + on_preset.error, 3)}
            for soc, row, on_preset in found
        ]

    def ablation(self, changes):
        """Return the misfit with these settings held, and every other one refitted."""
        kept = [quantity.key not in changes for quantity in self.fitter.quantities]
        fitter = replace(
            self.fitter,
            socs=[soc.replace(**changes) for soc in self.fitter.socs],
            quantities=list(compress(self.fitter.quantities, kept)),
        )
        return round(descend(fitter, self.values[kept], self.rows, self.slopes[..., kept], STEPS - 1)[1], 1)

    def ablations(self):
        chip = self.fitter.socs[0]
        acting = {name: off for name, off in SWITCHED_OFF.items() if not off or chip.replace(**off) != chip}
        return [{"without": name, "cost": self.ablation(changes)} for name, changes in acting.items()]

    @cached_property
    def errors_by_origin(self):
        """The mean size of the error of each origin's fitted rows, when that origin is left out."""
        errors = defaultdict(list)
        for row in self.left_out(self.rows):
            errors[row.origin].append(abs(np.log1p(row.error)))
        return {origin: fmean(sizes) for origin, sizes in errors.items()}

    def draw(self, random):
        """Draw values from the fit's uncertainty."""
        covariance = self.fitter.covariance(self.values, self.rows, self.slopes)
        bounds = np.array([(quantity.low, quantity.high) for quantity in self.fitter.quantities]).T
        return np.clip(random.multivariate_normal(self.values, covariance, method="cholesky"), *bounds)


def hit_rate_errors(family, merging, runner):
    """Return the size of the error of each published hit rate, on the presets. No fit uses these figures."""
    rows = [
        row
        for row in bundled_measurements()
        if row.l2_read_hit_rate is not None and row.shape and row.soc.startswith(FAMILIES[family])
        if not row.reason and not (row.gemm and row.gemm.flops > HUGE_FLOPS)
    ]
    runs = [
        (row.case_on(load_soc(row.soc, l2_merging=merging)), Model(cache="block", start=row.start))
        for row in rows
    ]
    found = zip(runner.require(runs), rows, strict=True)
    return [abs(result.l2_read_hit_rate - row.l2_read_hit_rate) for result, row in found]


def standard_error(losses):
    return stdev(losses) / sqrt(len(losses))


def judge(family, merging, rival, preset):
    """Compare a rival structure with the preset's, on left-out times and on the counters of L2.

    An origin's times share a board, so they count once. A counter is exact, so each counts for itself.
    """
    losses = [rival.errors_by_origin[origin] - error for origin, error in preset.errors_by_origin.items()]
    hit_errors, preset_hit_errors = (
        hit_rate_errors(family, name, preset.fitter.runner) for name in (merging, "wait")
    )
    tests = {"times": losses, "counters": np.subtract(hit_errors, preset_hit_errors).tolist()}
    failed = [name for name, lost in tests.items() if fmean(lost) > REJECTED_BEYOND * standard_error(lost)]
    return {
        "l2_merging": merging,
        "cost": round(rival.cost, 1),
        "left_out_error": round(fmean(rival.errors_by_origin.values()), 4),
        "origins": len(losses),
        "origins_worse": sum(loss > 0 for loss in losses),
        "loss": round(fmean(losses), 4),
        "standard_error": round(standard_error(losses), 4),
        "hit_rates": len(hit_errors),
        "hit_rate_error": round(fmean(hit_errors), 4),
        "rejected_by": " and ".join(failed),
    }


def plausible(preset, stored, fits):
    """Draw boards from each assumption's fit in turn. Their memories vary as the published boards' do.

    Each rival structure also comes once with the preset's own constants, as `--assume` gives it.
    """
    random, quantities = np.random.default_rng(0), preset.fitter.quantities
    of_memory = [is_of_board(quantity) and quantity.key == "memory_bandwidth" for quantity in quantities]
    spread = np.sqrt(np.mean(np.log(preset.values[of_memory] / preset.fitter.priors[of_memory]) ** 2))
    boards, as_assumed = [], [{"assume": name} for name, _ in fits if name in RIVALS]
    for name, fit in islice(cycle(fits), BOARDS - len(as_assumed)):
        drawn = zip(quantities, fit.draw(random), stored, strict=True)
        boards.append(
            {"assume": name, "memory_bandwidth": round(np.exp(random.normal(0, spread)), 3)}
            | {
                quantity.key: round(value / was, 3)
                for quantity, value, was in drawn
                if was > 0.1 * quantity.step and not quantity.owner
            }
        )
    return boards + as_assumed


def check(family, arguments, runner):
    fitter, stored = fitter_of(family, runner, outside_rows(arguments), arguments.small)
    preset = Refits(fitter, stored)
    report_records(arguments, RECORDS / f"{family}.csv", preset.records())
    report_records(arguments, RECORDS / f"{family}_ratios.csv", preset.ratios())
    rivals = RIVALS[:1] if arguments.small else RIVALS
    structures = {"wait": preset} | {merging: preset.with_merging(merging) for merging in rivals}
    verdicts = [judge(family, merging, fit, preset) for merging, fit in structures.items()]
    report_records(arguments, RECORDS / f"{family}_structures.csv", verdicts)
    fits = [(name, preset) for name in STILL_OPEN[family]]
    fits += [
        (row["l2_merging"], structures[row["l2_merging"]]) for row in verdicts[1:] if not row["rejected_by"]
    ]
    report_records(
        arguments, ROOT / "models" / "plausible" / f"{family}.csv", plausible(preset, stored, fits)
    )
    report_records(arguments, RECORDS / f"{family}_without.csv", preset.ablations())


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="a2, a5")
    add_outside_flags(parser)
    parser.add_argument("--checkpoint", metavar="FILE")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args(argv)
    with open_runner(
        1 if arguments.small else arguments.workers, arguments.checkpoint, processes=True
    ) as runner:
        for family in ["a5"] if arguments.small else arguments.families or STILL_OPEN:
            check(family, arguments, runner)


if __name__ == "__main__":
    main()
