"""Fit the families' timing constants, and each source's boards, to the published measurements.

    python benchmarks/family_fit.py [--store] [--cross-validate] [--without MECHANISM] [FAMILY ...]

--store writes the fitted figures into models/. --cross-validate refits everything five times, each time
without a fifth of the shapes, and records the predictions of those shapes for accuracy_page.py.
--without switches one mechanism off first, and records the cross-validated error of what is left; to save
time, its folds take only a few steps of the fit each. --checkpoint saves each simulation, and resumes.
"""

import argparse
import re
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import l2sim
from l2sim.files.tables import read_table, write_table
from l2sim.hardware.presets import write_soc
from l2sim.readers.published import bundled_measurements
from l2sim.running.runner import open_runner
from l2sim.validation.fitting import (
    MOST_TRIES,
    Fitted,
    Fitter,
    Quantity,
    board_quantities,
    calibrated,
    folds_of,
)

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "validation" / "cross_validation"
FAMILIES = {"a2": "Ascend910", "a5": "Ascend950", "gb10": "GB10"}
FILES = {"a2": "families/a2", "a5": "families/a5", "gb10": "GB10"}

# key: prior, spread, step, least, most. The priors are round numbers, and wide, so the rows decide.
SHARED = {
    "cube_overhead_cycles": (5, 10, 8, 0, 100),
    "store_bytes_per_cycle": (85, 25, 8, 20, 200),
    "request_cycles": (3, 2, 0.15, 0, 10),
    "miss_cycles": (4, 5, 0.6, 0, 20),
    "mte1_contention_factor": (1, 0.3, 0.05, 1, 2),
}
CONSTANTS = {
    "a2": SHARED
    | {
        "contention_factor": (1, 0.3, 0.04, 1, 2),
        "fractal_miss_cycles": (4, 5, 0.5, 0, 20),
        "shared_request_cycles": (0.25, 0.5, 0.03, 0, 2),
        "merge_lead": (0, 0.7, 0.12, 0, 1),
        "conflict_factor": (1, 0.5, 0.06, 1, 3),
        "conflict_miss_factor": (1, 1, 0.1, 1, 4),
        # CATLASS's table of ND to NZ rates, as cycles per request at 1800 MHz.
        "misalignment_cycles.1": (10.4, 6, 1, 0, 60),
        "misalignment_cycles.2": (16.4, 6, 1, 0, 60),
        "misalignment_cycles.3": (25.3, 6, 2, 0, 60),
    },
    "a5": SHARED | {"load_bytes_per_cycle": (100, 15, 4, 40, 200), "misalignment_cycles.3": (4, 6, 2, 0, 60)},
    "gb10": {"store_bytes_per_cycle": (32, 20, 2, 2, 200), "miss_cycles": (0, 5, 0.5, 0, 50)},
}
SYNC_KERNELS = ("huawei-csl", "huawei-csl-auto")
SYNC = (0, 200, 15, 0, 600)
# A constant is varied only in the rows that it can reach, which saves most of the runs.
REACHES = {
    "fractal_miss_cycles": lambda gemm, kernel: gemm.b_layout == "nz",
    "conflict_factor": lambda gemm, kernel: gemm.k % 16384 == 0,
    "conflict_miss_factor": lambda gemm, kernel: gemm.k % 16384 == 0,
    "misalignment_cycles": lambda gemm, kernel: gemm.k % 256 or gemm.n % 256 or kernel.tile_n % 256,
}
SWITCHED_OFF = {
    "nothing": {},
    "shared-requests": {"shared_request_cycles": 0},
    "least-load": {"least_load_cycles": 0},
    "merge-lead": {"merge_lead": 0},
    "conflict-misses": {"conflict_miss_factor": 1},
    "waiting": {"l2_merging": "no-wait", "merge_lead": 0},
}
ROWS_OF_FULL_WEIGHT = 12  # a source with more counts for less by the row, so that it cannot drown the others
GB10_FITTED_FLOPS = 5.5e11
ABLATION_TRIES = 4


def rows_to_fit(family):
    """Rows whose only flaw is an inferred block count are fitted too, though they are not scored."""
    timed = [row for row in bundled_measurements() if row.shape and row.time_us]
    usable = [row for row in timed if not row.left_out or "blocks" in row.left_out]
    rows = [row for row in usable if row.soc.startswith(FAMILIES[family])]
    if family != "gb10":
        return rows
    # The sweep over widths is held out, with every shape that it has. The largest of the rest are too slow.
    swept = {row.shape for row in rows if row.source.endswith("widths")}
    return [row for row in rows if row.shape not in swept and row.gemm.flops < GB10_FITTED_FLOPS]


def reaches(key, row):
    if row.gemm:
        return key not in REACHES or REACHES[key](row.gemm, row.kernel)
    if key == "misalignment_cycles":
        return row.copy_test.pitch_bytes % 512
    return key in ("request_cycles", "miss_cycles", "load_bytes_per_cycle")


def fitter_of(family, switched_off, runner):
    measurements = rows_to_fit(family)
    socs = [l2sim.load_soc(row.soc, **switched_off) for row in measurements]

    def rows_where(test):
        return frozenset(position for position, row in enumerate(measurements) if test(row))

    quantities, start = [], []
    for name, belief in CONSTANTS[family].items():
        key, _, position = name.partition(".")
        if key not in switched_off:
            rows = rows_where(partial(reaches, key))
            quantities.append(Quantity(key, rows, *belief, position=int(position) if position else None))
            start.append(getattr(socs[0], key)[int(position)] if position else getattr(socs[0], key))
    for name in SYNC_KERNELS:
        if rows := rows_where(lambda row, name=name: row.gemm and row.kernel.name == name):
            quantities.append(Quantity("kernel.sync_cycles", rows, *SYNC, name))
            start.append(l2sim.load_kernel(name).sync_cycles)
    for board in dict.fromkeys(row.board for row in measurements):
        rows = rows_where(lambda row, board=board: row.board == board)
        if len({measurements[row].shape for row in rows}) > 1:
            own = board_quantities(socs[min(rows)], rows, 0.3 if family == "gb10" else 0.02, board)
            stored = f"boards/{board}" if (ROOT / f"models/boards/{board}.toml").exists() else socs[min(rows)]
            quantities += own
            start += [l2sim.load_soc(stored).to_dict()[quantity.key] for quantity in own]
    sizes = Counter(row.source for row in measurements)
    weights = [min(1, ROWS_OF_FULL_WEIGHT / sizes[row.source]) ** 0.6 for row in measurements]
    return Fitter(measurements, socs, quantities, runner, weights, uses_ratios=True), np.array(start, float)


def is_of_board(quantity):
    return bool(quantity.owner) and not quantity.key.startswith("kernel.")


def store(family, fitter, fit):
    boards = {}
    for quantity, value, deviation in zip(fitter.quantities, fit.values, fit.deviations, strict=True):
        if is_of_board(quantity):
            preset = fitter.measurements[min(quantity.rows)].soc
            boards.setdefault((quantity.owner, preset), {})[quantity.key] = Fitted.of(
                quantity, value, deviation
            )
        elif quantity.owner:
            rewrite(ROOT / f"models/kernels/{quantity.owner}.toml", "sync_cycles", None, value)
        else:
            rewrite(ROOT / f"models/socs/{FILES[family]}.toml", quantity.key, quantity.position, value)
    for (board, preset), values in boards.items():
        soc = calibrated(l2sim.load_soc(preset), values, f"the rows of {board.removesuffix(f'-{preset}')}")
        write_soc(ROOT / f"models/boards/{board}.toml", soc, preset)


def rewrite(path, key, position, value):
    """Change one fitted figure in a preset, and leave its comments and layout alone."""

    def changed(found):
        items = found[2].split(", ")
        items[position or 0] = f"{value:.3g}" if value > 1e-3 else "0"
        return found[1] + ", ".join(items) + found[3]

    pattern = rf'^({key} = {{ value = \[?)([\d., ]*\d)(\]?, status = "fitted")'
    text, count = re.subn(pattern, changed, path.read_text(), flags=re.MULTILINE)
    if count != 1:
        raise SystemExit(f"{path} does not mark {key} as fitted")
    path.write_text(text)


def cross_validate(fitter, fit, tries):
    """Each row's time on its board and on the bare preset, from a fit that saw nothing of its shape."""
    rows, records = fitter.rows, {}
    of_board = np.array([is_of_board(quantity) for quantity in fitter.quantities])
    for number, fold in enumerate(folds_of(fitter.measurements)):
        values = fitter.fit([row for row in rows if row not in fold], fit.values, tries).values
        on_board = fitter.predict(values, fold)
        on_preset = fitter.predict(np.where(of_board, fitter.priors, values), fold)
        for row, board, preset in zip(fold, on_board, on_preset, strict=True):
            measured = fitter.measurements[row]
            times = {"board_us": round(board.predicted_us, 2), "preset_us": round(preset.predicted_us, 2)}
            records[row] = {"source": measured.source, "line": measured.line, "fold": number, **times}
    return [records[row] for row in rows]


def mean_error(fitter, times_us):
    pairs = zip(fitter.measurements, times_us, strict=True)
    return np.mean([abs(time_us / row.time_us - 1) for row, time_us in pairs if not row.left_out])


def record_ablation(family, mechanism, error):
    path = RECORDS / "without.csv"
    rows = [row.filled() for row in read_table(path, ["family"])] if path.exists() else []
    rows = [row for row in rows if (row["family"], row["without"]) != (family, mechanism)]
    write_table(path, [*rows, {"family": family, "without": mechanism, "mean_error": round(error, 4)}])


def fit_family(family, arguments, runner):
    fitter, start = fitter_of(family, SWITCHED_OFF.get(arguments.without, {}), runner)
    rows = fitter.rows
    fit = fitter.fit(rows, start, arguments.tries)
    for quantity, value, deviation in zip(fitter.quantities, fit.values, fit.deviations, strict=True):
        print(f"{quantity.owner:40} {quantity.key:24} {value:10.4g} +- {deviation:.2g}")
    error = mean_error(fitter, [row.predicted_us for row in fitter.predict(fit.values, rows)])
    print(f"{family}: cost {fit.cost:.1f}, mean error {error:.2%} on the fitted rows", flush=True)
    if arguments.store and not arguments.without:
        store(family, fitter, fit)
    if family != "gb10" and (arguments.cross_validate or arguments.without):
        records = cross_validate(fitter, fit, ABLATION_TRIES if arguments.without else arguments.tries)
        error = mean_error(fitter, [record["board_us"] for record in records])
        print(f"{family}: mean error {error:.2%} cross-validated", flush=True)
        if arguments.without:
            record_ablation(family, arguments.without, error)
        else:
            write_table(RECORDS / f"{family}.csv", records)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--store", action="store_true")
    parser.add_argument("--cross-validate", action="store_true")
    parser.add_argument("--without", choices=SWITCHED_OFF)
    parser.add_argument("--tries", type=int, default=MOST_TRIES, help="sets of values that a fit may try")
    parser.add_argument("--checkpoint", metavar="FILE")
    arguments = parser.parse_args()
    with open_runner(checkpoint=arguments.checkpoint) as runner:
        for family in arguments.families or FAMILIES:
            fit_family(family, arguments, runner)


if __name__ == "__main__":
    main()
