"""Say what is fitted for each family of chips, to which rows, and what is believed beforehand.

A family of chips shares its timing constants. They are fitted to times and to the pipes' busy ratios, in the
way that `calibrate` fits, with the block cache wherever that is close enough to the line cache. A source of
measurements has its own clock and memory bandwidth, and one that was timed from the host also has its own
`host_us`. Nothing else varies by source. A row's `origin` is the team that measured it.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import ROOT

import l2sim
from l2sim.measuring.validation.fitting import (
    CLOCK_SPREAD,
    HOST_US,
    Fitter,
    Quantity,
    board_quantities,
    hold_undetermined,
)
from l2sim.measuring.validation.scoring import read_any_file, with_cann_matmuls_scored
from l2sim.readers.measurements import Measurement
from l2sim.readers.published import bundled_measurements, is_timed_by_host
from l2sim.readers.published_gemms import TORCH_MATMUL

RECORDS = ROOT / "validation" / "cross_validation"
FAMILIES = {"a2": "Ascend910", "a5": "Ascend950", "gb10": "GB10"}
FILES = {"a2": "families/a2", "a5": "families/a5", "gb10": "GB10"}

# Each belief is a prior, its spread, the step for slopes, and the least and the greatest value. The priors
# are Huawei's figures or round numbers, and their spreads are wide.
SHARED = {
    # An empty kernel on a 910B3 takes 1.28 us on 4 cores and 2.9 us on 20.
    "launch_us": (0.9, 0.5, 0.5, 0, 30),
    "core_launch_us": (0.1, 0.03, 0.02, 0, 1),
    "vector_launch_us": (0.05, 0.1, 0.02, 0, 1),
    "group_list_us": (2, 2, 0.5, 0, 10),
    "requests_in_flight": (64, 32, 3, 8, 512),
    "memory_latency": (150, 100, 15, 0, 1000),
    "partial_write_cost": (5, 8, 1.5, 0, 60),
}
CONSTANTS = {
    "a2": SHARED
    | {
        "l2_latency_cycles": (241, 100, 20, 20, 1000),
        "tiling_read_us": (0.05, 0.1, 0.02, 0, 1),
        "mte1_overhead_cycles": (56, 40, 12, 0, 300),
        "load_bytes_per_cycle": (128, 20, 5, 40, 256),
        "l2_contention": (0.25, 0.3, 0.08, 0, 1),
        "slice_bytes_per_cycle": (64, 32, 3, 8, 256),
        "plain_copy_gain": (1, 1, 0.2, 0.5, 4),
        "memory_channels": (16, 12, 2, 1, 128),
        "store_bytes_per_cycle": (100, 30, 10, 20, 256),
        "store_latency_cycles": (241, 200, 60, 0, 2000),
        "vector_bytes_per_cycle": (32, 32, 2, 4, 60),
        "vector_row_cycles": (250, 500, 50, 0, 5000),
    },
    "a5": SHARED
    | {"load_bytes_per_cycle": (100, 20, 5, 40, 256), "cube_overhead_cycles": (5, 10, 6, 0, 100)},
    "gb10": {"store_bytes_per_cycle": (32, 20, 2, 2, 200), "miss_cycles": (0, 5, 0.5, 0, 50)},
}
SYNC = (0, 200, 15, 0, 600)
SETUP = (0, 2, 0.5, 0, 10)
# The keys are a kernel and its setting. These are fitted with A2, which has most of their rows.
OF_KERNELS = {
    ("huawei-csl", "sync_cycles"): SYNC,
    ("huawei-csl-auto", "sync_cycles"): SYNC,
    ("cann", "sync_cycles"): SYNC,
    ("ascendc", "sync_cycles"): SYNC,
    ("ascendc", "setup_us"): SETUP,
}
# The keys are a chip and its setting. The 910B3's misses take longer than any other chip's in its family.
OF_CHIPS = {("Ascend910B3", "memory_latency"): SHARED["memory_latency"]}
HOST = (0, 10, 1, 0, 100)
# The presets describe this origin's board, which has the most shapes and all but one of the microbenchmarks.
ANCHOR = "op_opt"
DATABASE = "aiconfigurator"
DATABASE_STRIDE = 9  # One row in so many is used, since neighbouring rows say much the same.
# The chip of each profile that validation/README.md credits, by the clock and the cores that it shows.
PROFILES = {
    "01_graph_2023": "910B1",
    "02_torch_level1_2025": "910B2",
    "04_torch_cann83": "910B4-1",
    "06_vllm_moe_2026": "910B2",
    "10_graph_moe_a3": "910_9382",
}
# Rows count for less if their source has more than so many alike. GEMMs are alike if they differ only in M
# and setup, and all the microbenchmarks of a source are alike.
ROWS_OF_FULL_WEIGHT = 4
LEAST_GAIN = 0.004  # A descent ends when a step promises less than this share of the cost.
BOARD_CLOCK_SPREAD = 0.025  # This is narrow, so that the constants describe a typical board, not the fastest.
MOST_BANDWIDTH = 1.3  # So many times the preset's bandwidth is about the ceiling in Huawei's profiler.
SLOW_FLOPS = 5.5e11
HUGE_FLOPS = 3e12


def add_outside_flags(parser):
    parser.add_argument(
        "--database", metavar="PATH", help="aiconfigurator's times, which validation/README.md credits"
    )
    parser.add_argument(
        "--profiles", metavar="FOLDER", type=Path, help="the profiles that the same page credits"
    )


def outside_rows(arguments):
    """Read the measurements that are not ours to ship, as far as the command line gives them."""

    def read(path, chip, start, source, origin):
        soc, cann = l2sim.load_soc(chip), Measurement(kernel=l2sim.load_kernel("cann"))
        rows = with_cann_matmuls_scored(read_any_file(path, soc, cann, start)[0])
        return [replace(row, soc=soc.name, source=source, origin=origin) for row in rows]

    rows = []
    if arguments.database:
        # Its two types were timed apart, and a row of int8 is two launches.
        for row in read(arguments.database, "910B2", "weights:6", DATABASE, DATABASE)[::DATABASE_STRIDE]:
            rows.append(replace(row, board=f"{DATABASE}-{row.gemm.dtype}"))
    for name, chip in PROFILES.items() if arguments.profiles else ():
        rows += read(
            arguments.profiles / name / "kernel_details.csv", chip, None, f"profile_{name}", "profiles"
        )
    return rows


def rows_of(family, outside=()):
    rows = [
        row for row in (*bundled_measurements(), *outside) if row.shape and row.time_us and not row.reason
    ]
    rows = [
        row for row in rows if row.left_out in (None, TORCH_MATMUL) and row.soc.startswith(FAMILIES[family])
    ]
    if family != "gb10":
        return rows
    # The sweep over widths is held out, with every shape that it has.
    swept = {row.shape for row in rows if row.source.endswith("widths")}
    return [row for row in rows if row.shape not in swept and row.gemm.flops < SLOW_FLOPS]


def shortest_rows(rows):
    """Return the rows of a --small run: the shortest two shapes of each of the first two origins."""
    by_origin = {}
    for row in sorted(rows, key=lambda row: row.time_us):
        by_origin.setdefault(row.origin, {}).setdefault(row.shape, row)
    return [row for shapes in list(by_origin.values())[:2] for row in list(shapes.values())[:2]]


def includes_the_host(row):
    return row.source == DATABASE or is_timed_by_host(row)


def is_fitted(row):
    """Return whether a fit uses the row. The others are only predicted.

    The largest GEMMs, and large ones whose panels share lines, each take as long as dozens of other rows. The
    chip of a profile is inferred, and torch.matmul is a side remark in the sources that time it.
    """
    if not row.gemm:
        return True
    shares_lines = row.gemm.n % 256 or row.gemm.k % 256 or row.kernel.tile_n % 256 or row.kernel.tile_k < 128
    is_slow = row.gemm.flops > (SLOW_FLOPS * 0.9 if shares_lines else HUGE_FLOPS)
    return not (is_slow or row.left_out or row.origin == "profiles")


def reaches(key, row):
    """Return whether a constant can change this row's time. Varying it only there saves many runs."""
    if key == "plain_copy_gain":
        return row.gemm.b_layout == "nz" if row.gemm else row.copy_test.route == "plain"
    if not row.gemm:
        return not key.startswith(("cube", "mte1", "vector", "group", "partial", "tiling"))
    if key == "partial_write_cost":
        return bool(row.gemm.n % 32)
    if key == "tiling_read_us":
        return bool(row.kernel.chosen_by)
    if key == "group_list_us":
        return bool(row.gemm.group_rows)
    return not key.startswith("vector") or bool(row.kernel.chosen_by) or row.source == "catlass_pairs"


def weights_of(rows):
    kinds = [(row.source, row.gemm and (row.gemm.n, row.gemm.k, row.gemm.dtype)) for row in rows]
    sizes = Counter(kinds)
    return [min(1, ROWS_OF_FULL_WEIGHT / sizes[kind]) ** 0.5 for kind in kinds]


def fitter_of(family, runner, outside=(), small=False):
    """Return a Fitter of the family's constants, its kernels' and its boards'; and their stored values."""
    measurements = shortest_rows(rows_of(family)) if small else rows_of(family, outside)
    socs = [l2sim.load_soc(row.soc) for row in measurements]

    def rows_where(test):
        return frozenset(position for position, row in enumerate(measurements) if test(row))

    quantities, stored = [], []
    for key, belief in CONSTANTS[family].items():
        if rows := rows_where(lambda row, key=key: reaches(key, row) and (row.soc, key) not in OF_CHIPS):
            quantities.append(Quantity(key, rows, *belief))
            stored.append(socs[min(rows)].to_dict()[key])
    for (name, key), belief in OF_CHIPS.items():
        if rows := rows_where(lambda row, name=name: row.soc == name):
            quantities.append(Quantity(key, rows, *belief, name))
            stored.append(l2sim.load_soc(name).to_dict()[key])
    for (name, key), belief in OF_KERNELS.items() if family == "a2" else ():
        rows = rows_where(lambda row, name=name: row.gemm and row.kernel.name == name)
        quantities.append(Quantity(f"kernel.{key}", rows, *belief, name))
        stored.append(l2sim.load_kernel(name).to_dict()[key])
    for board in dict.fromkeys(row.board for row in measurements if row.origin != ANCHOR and is_fitted(row)):
        rows = rows_where(lambda row, board=board: row.board == board)
        preset = socs[min(rows)]
        if len({measurements[row].shape for row in rows}) > 1:
            clock, bandwidth, _ = board_quantities(
                preset, rows, 0.3 if family == "gb10" else BOARD_CLOCK_SPREAD, board
            )
            chip = l2sim.load_soc(f"boards/{board}" if board_file(board).exists() else preset)
            # A board may throttle, but a clock above the rated one would hide errors from the family's fit.
            quantities += [
                replace(clock, high=clock.prior),
                replace(bandwidth, high=MOST_BANDWIDTH * bandwidth.prior),
            ]
            stored += [min(chip.to_dict()[quantity.key], quantity.high) for quantity in quantities[-2:]]
        # Without this, the chip's cost of a launch would absorb the gaps between a benchmark's launches.
        if includes_the_host(measurements[min(rows)]):
            quantities.append(Quantity(HOST_US, rows, *HOST, board))
            stored.append(HOST[0])
    fitter = Fitter(measurements, socs, quantities, runner, weights_of(measurements), uses_ratios=True)
    return fitter, np.array(stored, float)


def board_file(board):
    return ROOT / "models" / "boards" / f"{board}.toml"


def fitted_rows(fitter):
    return [row for row in fitter.rows if is_fitted(fitter.measurements[row])]


def descend(fitter, values, rows, slopes, steps):
    """Take up to so many steps along fixed slopes, and return the values and their cost.

    Each step is simulated, and halved if it does not lower the cost. If that fails too, the descent ends.
    """
    cost = fitter.cost(values, rows)
    for _ in range(steps):
        target, hoped = fitter.step(values, rows, slopes)
        if hoped > (1 - LEAST_GAIN) * cost:
            break
        tried = ((fitter.cost(point, rows), point) for point in (target, (values + target) / 2))
        better = next((found for found in tried if found[0] < cost), None)
        if better is None:
            break
        cost, values = better
    return values, cost


def refit_without(fitter, values, rows, slopes, unseen, steps=0):
    """Return the values of a fit to the rows that are not `unseen`, given the fit to all of them.

    The first step is always taken, so that the unseen rows lose their influence. Up to `steps` more follow.
    """
    kept = ~np.isin(rows, list(unseen))
    seen = np.compress(kept, rows).tolist()
    values, _ = fitter.step(values, seen, slopes[kept])
    return descend(fitter, values, seen, slopes[kept], steps)[0] if steps else values


def is_of_board(quantity):
    is_of_preset = (quantity.owner, quantity.key) in OF_CHIPS or quantity.key.startswith("kernel.")
    return bool(quantity.owner) and not is_of_preset


def on_presets(fitter, values):
    return np.where([is_of_board(quantity) for quantity in fitter.quantities], fitter.priors, values)


def board_fitters(fitter, values):
    """For each bundled board, yield its name, its rows and a Fitter of them alone, as in `calibrate`."""
    boards = {
        quantity.owner: sorted(quantity.rows) for quantity in fitter.quantities if quantity.key == "clock"
    }
    for board, rows in boards.items():
        if not board.startswith(DATABASE):
            on_chips = (fitter.with_values(on_presets(fitter, values), row) for row in rows)
            measurements, socs = zip(*on_chips, strict=True)
            quantities = board_quantities(socs[0], range(len(rows)), 0.3 if "GB10" in board else CLOCK_SPREAD)
            yield board, rows, Fitter(measurements, socs, quantities, fitter.runner)


def calibrate_board(fitter, rows, tries):
    return hold_undetermined(fitter, rows, fitter.fit(rows, None, tries))
