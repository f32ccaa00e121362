"""Score `--kernel cann` on times that nothing was fitted to, and calibrate on halves of real profiles.

PROFILES is a folder with the profiles that validation/README.md credits, in the subfolders that families.py
names. Each profile is cut in two by shape, in four ways, and each half calibrates a board for the other.
`calibrate` tends to keep the preset, because 4 to 11 of CANN's shapes do not determine a board.
"""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from families import PROFILES, ROOT, shortest_rows
from harness import parser_for, report

import l2sim
from l2sim.base.files.tables import read_table
from l2sim.measuring.validation.predictions import predict
from l2sim.readers.published import bundled_measurements
from l2sim.readers.published_gemms import TORCH_MATMUL
from l2sim.running.runner import open_runner

HALVINGS = 4
HEADERS = ("Measurements", "Times", "Mean error", "Worst error", "Bias")
TITLES = {
    "alignment_910b2": "aligned and unaligned layers inside a model, on a 910B2",
    "split_k_910b3": "MatMulV3's split-K on a 910B3",
    "01_graph_2023": "profile of fp16 in graph mode, on a 910B1",
    "02_torch_level1_2025": "profile of fp32 training with 32 rows, on a 910B2",
    "04_torch_cann83": "profile of bf16 training, on a 910B4-1",
    "06_vllm_moe_2026": "profile of decode with experts, on a 910B2",
    "10_graph_moe_a3": "profile of decode in graph mode, on an A3",
}


def row_of(name, rows):
    errors = [row.error for row in rows if row.error is not None]
    sizes = [abs(error) for error in errors]
    return (
        TITLES.get(name, name),
        len(errors),
        f"{fmean(sizes):.1%}",
        f"{max(sizes):.0%}",
        f"{fmean(errors):+.1%}",
    )


def score_published(small):
    for path in sorted((ROOT / "validation" / "cann").glob("*.csv"))[: 1 if small else None]:
        yield row_of(path.stem, l2sim.validate(path).rows)
    by_source = defaultdict(list)
    for row in bundled_measurements():
        if row.left_out == TORCH_MATMUL:
            by_source[row.source].append(replace(row, board=None))
    with open_runner() as runner:
        for source, rows in by_source.items():
            predicted = predict(shortest_rows(rows) if small else rows, runner, cache="block")
            yield row_of(f"`torch.matmul` in {source}", predicted)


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
    worse = np.sum(board > preset + 1e-9)
    return TITLES[name], len(errors), worse, f"{preset.mean():.1%}", f"{board.mean():.1%}"


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("profiles", nargs="?", type=Path, metavar="PROFILES")
    options = parser.parse_args(argv)
    report(options, "cann_published", "cann_check.py", HEADERS, score_published(options.small))
    if not options.profiles:
        return
    names, command = list(PROFILES)[: 1 if options.small else None], "cann_check.py PROFILES"
    paths = {name: options.profiles / name / "kernel_details.csv" for name in names}
    scored = {name: l2sim.validate(path, PROFILES[name]).rows for name, path in paths.items()}
    scored["all the profiles"] = [row for rows in scored.values() for row in rows]
    report(options, "cann_profiles", command, HEADERS, (row_of(name, rows) for name, rows in scored.items()))
    headers = ("Calibrated on half of", "Boards", "Worse than the preset", "Preset's error", "Boards' error")
    rows = (calibrate_halves(name, path, PROFILES[name]) for name, path in paths.items())
    report(options, "cann_calibration", command, headers, rows)


if __name__ == "__main__":
    main()
