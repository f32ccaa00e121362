"""Fit the families' timing constants, and each source's boards, to the published measurements.

    python benchmarks/family_fit.py [--store] [FAMILY ...]

The microbenchmarks are fitted first, since each isolates a mechanism. From there all rows are fitted.
--store writes the figures into models/, with a calibration of each board.
--checkpoint saves each simulation, and resumes.
"""

import argparse
import re

import numpy as np
from families import FAMILIES, FILES, ROOT, calibrate_boards, fitter_of, is_too_slow

import l2sim
from l2sim.hardware.presets import write_soc
from l2sim.running.runner import open_runner
from l2sim.validation.fitting import MOST_TRIES, Fitted, calibrated


def store(family, fitter, values, rows):
    for quantity, value in zip(fitter.quantities, values, strict=True):
        if quantity.key.startswith("kernel."):
            rewrite(ROOT / f"models/kernels/{quantity.owner}.toml", "sync_cycles", value)
        elif not quantity.owner:
            rewrite(ROOT / f"models/socs/{FILES[family]}.toml", quantity.key, value)
    for board, _, alone, fit in calibrate_boards(fitter, values, rows, MOST_TRIES):
        preset, fitted, path = (
            alone.measurements[0].soc,
            alone.fitted(fit),
            ROOT / f"models/boards/{board}.toml",
        )
        source = f"the rows of {board.removesuffix(f'-{preset}')}"
        write_soc(path, calibrated(l2sim.load_soc(preset), fitted, source), preset)


def rewrite(path, key, value):
    """Change one fitted figure in a preset, and leave its comments and layout alone."""
    pattern = rf'^({key} = {{ value = )[\d.]+(, status = "fitted")'
    shown = f"{value:.3g}" if value > 1e-3 else "0"
    text, count = re.subn(pattern, rf"\g<1>{shown}\2", path.read_text(), flags=re.MULTILINE)
    if count != 1:
        raise SystemExit(f"{path} does not mark {key} as fitted")
    path.write_text(text)


def fit_family(family, arguments, runner):
    fitter, start = fitter_of(family, runner)
    rows = [row for row in fitter.rows if not is_too_slow(fitter.measurements[row])]
    small = [row for row in rows if fitter.measurements[row].is_microbenchmark]
    if small and not arguments.refine:
        first = fitter.fit(small, start, arguments.tries)
        found = zip(fitter.quantities, first.values, first.deviations, strict=True)
        start = np.where([Fitted.of(*figures).determined for figures in found], first.values, start)
    fit = fitter.fit(rows, start, arguments.tries)
    for quantity, begun, value, deviation in zip(fitter.quantities, start, *fit[:2], strict=True):
        print(f"{quantity.owner:40} {quantity.key:24} {begun:10.4g} -> {value:10.4g} +- {deviation:.2g}")
    errors = [abs(row.error) for row in fitter.predict(fit.values, rows) if not row.left_out]
    print(f"{family}: cost {fit.cost:.1f}, mean error {np.mean(errors):.2%} on the fitted rows", flush=True)
    if arguments.store:
        store(family, fitter, fit.values, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--store", action="store_true")
    parser.add_argument("--refine", action="store_true", help="fit all rows at once, from the stored values")
    parser.add_argument("--tries", type=int, default=MOST_TRIES, help="sets of values that a fit may try")
    parser.add_argument("--checkpoint", metavar="FILE")
    arguments = parser.parse_args()
    with open_runner(checkpoint=arguments.checkpoint, processes=True) as runner:
        for family in arguments.families or FAMILIES:
            fit_family(family, arguments, runner)


if __name__ == "__main__":
    main()
