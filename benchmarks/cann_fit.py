"""Fit the vector cores' constants to a database of CANN's matmuls, and cross-validate by (N, K).

    python benchmarks/cann_fit.py [--store] DATABASE

DATABASE is a folder in msmodeling's format, or a measurements file of the same rows. docs/cann.md names it.
The constants are fitted on the preset, and --store writes them into it. On top of them, each type's rows then
calibrate a board of their own, as one of the database's files would.
"""

import argparse
from statistics import fmean, median

import numpy as np
from families import ROOT
from family_fit import rewrite

import l2sim
from l2sim.readers.measurements import Measurement
from l2sim.running.runner import open_runner
from l2sim.validation.fitting import CLOCK_SPREAD, FOLDS, Fitter, Quantity, board_quantities
from l2sim.validation.scoring import read_any_file

# key: prior, spread, step, least, most. The priors are round numbers, and wide.
CONSTANTS = {
    "vector_bytes_per_cycle": (32, 32, 1, 4, 60),
    "vector_row_cycles": (250, 500, 50, 0, 5000),
    "vector_launch_us": (0.1, 0.2, 0.02, 0, 2),
}
LONG_US = 30
TRIES = 6


def folds_of(rows):
    """Each (N, K) is in one fold, with all its M and both its types."""
    weights = sorted({(row.gemm.n, row.gemm.k) for row in rows})
    np.random.default_rng(0).shuffle(weights)
    fold_of = {shape: turn % FOLDS for turn, shape in enumerate(weights)}
    return [
        [place for place, row in enumerate(rows) if fold_of[row.gemm.n, row.gemm.k] == fold]
        for fold in range(FOLDS)
    ]


def with_constants(soc, values):
    return soc.replace(**dict(zip(CONSTANTS, values, strict=True)))


def report(title, predictions):
    print(title)
    for dtype in sorted({row.gemm.dtype for row in predictions}):
        for is_long, label in ((True, f"{LONG_US} us or more"), (False, f"under {LONG_US} us")):
            rows = [
                row for row in predictions if (row.gemm.dtype, row.time_us >= LONG_US) == (dtype, is_long)
            ]
            sizes = [abs(row.error) for row in rows]
            print(
                f"  {dtype}, {label:14} {len(rows):4} rows: mean {fmean(sizes):.1%}, "
                f"median {median(sizes):.1%}, worst {max(sizes):.0%}, "
                f"bias {fmean(row.error for row in rows):+.1%}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database")
    parser.add_argument("--store", action="store_true")
    arguments, soc = parser.parse_args(), l2sim.load_soc("910B2")
    rows, _ = read_any_file(
        arguments.database, soc, Measurement(kernel=l2sim.load_kernel("cann")), "weights:6"
    )
    rows = [row for row in rows if row.gemm and not row.reason]
    constants = [Quantity(key, frozenset(range(len(rows))), *belief) for key, belief in CONSTANTS.items()]
    on_preset, on_board = [], []
    with open_runner(processes=True) as runner:
        fitter = Fitter(rows, [soc] * len(rows), constants, runner)
        reached = [row for row in fitter.rows if rows[row].case_on(soc).operator.passes]
        whole = fitter.fit(reached, np.array([soc.to_dict()[key] for key in CONSTANTS]), TRIES)
        for key, value, deviation in zip(CONSTANTS, *whole[:2], strict=True):
            print(f"{key:24} {value:10.4g} +- {deviation:.2g}", flush=True)
            if arguments.store:
                rewrite(ROOT / "models/socs/families/a2.toml", key, value)
        slopes = fitter.slopes(whole.values, reached)
        board = board_quantities(soc, fitter.rows, CLOCK_SPREAD)
        board_fitter = Fitter(rows, [with_constants(soc, whole.values)] * len(rows), board, runner)
        board_slopes = board_fitter.slopes(board_fitter.priors, fitter.rows)
        for fold in folds_of(rows):
            kept = ~np.isin(reached, fold)
            values = fitter.fit(
                np.array(reached)[kept].tolist(), whole.values, TRIES, held=slopes[kept]
            ).values
            on_preset += fitter.predict(values, fold)
            on_chip = board_fitter.on(with_constants(soc, values))
            for dtype in sorted({row.gemm.dtype for row in rows}):
                own = {row for row in fitter.rows if rows[row].gemm.dtype == dtype}
                seen = sorted(own - set(fold))
                fit = on_chip.fit(seen, None, TRIES, held=board_slopes[seen])
                on_board += on_chip.predict(fit.values, sorted(own & set(fold)))
    report("Held out, on the preset", on_preset)
    report("Held out, on a calibrated board", on_board)


if __name__ == "__main__":
    main()
