"""Score `--kernel cann` on times that nothing was fitted to, and calibrate on halves of real profiles.

    python benchmarks/cann_check.py [PROFILES]

PROFILES is a folder with the profiles that docs/cann.md credits, in the subfolders that families.py names.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from families import PROFILES, ROOT

import l2sim
from l2sim.base.files.tables import read_table
from l2sim.measuring.validation.predictions import predict
from l2sim.readers.published import bundled_measurements
from l2sim.readers.published_gemms import TORCH_MATMUL
from l2sim.running.runner import open_runner

HALVINGS = 4


def report(title, rows):
    errors = [row.error for row in rows if row.error is not None]
    sizes = [abs(error) for error in errors]
    print(
        f"{title:44} {len(errors):3} of {len(rows):3} rows: mean {fmean(sizes):.1%}, "
        f"worst {max(sizes):.0%}, bias {fmean(errors):+.1%}",
        flush=True,
    )


def score_published():
    for path in sorted((ROOT / "validation" / "cann").glob("*.csv")):
        report(path.name, l2sim.validate(path).rows)
    by_source = defaultdict(list)
    for row in bundled_measurements():
        if row.left_out == TORCH_MATMUL:
            by_source[row.source].append(replace(row, board=None))
    with open_runner() as runner:
        for source, rows in by_source.items():
            report(f"torch.matmul in {source}", predict(rows, runner, cache="block"))


def halves_of(path, seed, folder):
    """Two files, each with the launches of half the matmuls' shapes."""
    header, *lines = path.read_text().splitlines()
    shapes = [
        row.raw("input_shapes") if "matmul" in row.raw("type").lower() else None
        for row in read_table(path, ["type", "input_shapes"])
    ]
    distinct = np.random.default_rng(seed).permutation(sorted(set(shapes) - {None})).tolist()
    for side in range(2):
        kept = [line for line, shape in zip(lines, shapes, strict=True) if shape in distinct[side::2]]
        (half := folder / f"kernel_details_{side}.csv").write_text("\n".join([header, *kept, ""]))
        yield half


def calibrate_halves(name, path, soc):
    errors = []
    for seed in range(HALVINGS):
        with tempfile.TemporaryDirectory() as folder:
            halves = list(halves_of(path, seed, Path(folder)))
            for seen, unseen in (halves, halves[::-1]):
                board = l2sim.calibrate(seen, soc).soc
                errors.append([l2sim.validate(unseen, chip).total.mean_error for chip in (soc, board)])
    preset, board = np.array(errors).T
    print(
        f"{name:24} other half: preset {preset.mean():.1%}, calibrated {board.mean():.1%}; worse in "
        f"{np.sum(board > preset + 1e-9)} of {len(errors)}, by at most {max(0, (board - preset).max()):.1%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("profiles", nargs="?", type=Path)
    profiles = parser.parse_args().profiles
    score_published()
    if profiles:
        paths = {name: profiles / name / "kernel_details.csv" for name in PROFILES}
        scored = {name: l2sim.validate(path, PROFILES[name]).rows for name, path in paths.items()}
        for name, rows in scored.items():
            report(name, rows)
        report("all profiles", [row for rows in scored.values() for row in rows])
        for name, path in paths.items():
            calibrate_halves(name, path, PROFILES[name])


if __name__ == "__main__":
    main()
