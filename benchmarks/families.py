"""What is fitted for each family of chips, to which rows, and what is believed beforehand."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import l2sim
from l2sim.readers.published import TORCH_MATMUL, bundled_measurements, is_timed_by_host
from l2sim.validation.fitting import (
    CLOCK_SPREAD,
    HOST_US,
    Fitter,
    Quantity,
    board_quantities,
    hold_undetermined,
)

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "validation" / "cross_validation"
FAMILIES = {"a2": "Ascend910", "a5": "Ascend950", "gb10": "GB10"}
FILES = {"a2": "families/a2", "a5": "families/a5", "gb10": "GB10"}

# key: prior, spread, step, least, most. The priors are Huawei's figures or round numbers, and wide.
SHARED = {
    "launch_us": (2, 3, 0.5, 0, 30),
    "core_launch_us": (0.05, 0.1, 0.02, 0, 1),
    "vector_launch_us": (0.05, 0.1, 0.02, 0, 1),
    "partial_write_cost": (2, 8, 1.5, 0, 60),
    "cube_overhead_cycles": (5, 10, 6, 0, 100),
    "l2_latency_cycles": (241, 100, 20, 20, 1000),
    "requests_in_flight": (64, 32, 3, 8, 512),
    "memory_latency": (150, 100, 15, 0, 1000),
}
CONSTANTS = {
    "a2": SHARED
    | {
        "mte1_overhead_cycles": (56, 40, 12, 0, 300),
        "load_bytes_per_cycle": (128, 20, 5, 40, 256),
        "l2_contention": (0.25, 0.3, 0.08, 0, 1),
        "slice_bytes_per_cycle": (64, 32, 3, 8, 256),
        "plain_copy_gain": (1, 1, 0.2, 0.5, 4),
        "memory_channels": (16, 12, 2, 1, 128),
        "store_bytes_per_cycle": (100, 30, 10, 20, 256),
        "store_latency_cycles": (241, 200, 60, 0, 2000),
    },
    "a5": SHARED
    | {
        "load_bytes_per_cycle": (100, 20, 5, 40, 256),
    },
    "gb10": {"store_bytes_per_cycle": (32, 20, 2, 2, 200), "miss_cycles": (0, 5, 0.5, 0, 50)},
}
SYNC_KERNELS = ("huawei-csl", "huawei-csl-auto")
SYNC = (0, 200, 15, 0, 600)
HOST = (0, 10, 1, 0, 100)
# The presets describe this origin's board, which has the most shapes and all but one of the microbenchmarks.
ANCHOR = "op_opt"
ROWS_OF_FULL_WEIGHT = 4  # of a source's that differ only in M and setup, or of its microbenchmarks
SETTLED = 0.004  # a descent ends when a step promises less than this share of the cost
SLOW_FLOPS = 5.5e11


def rows_of(family):
    timed = [row for row in bundled_measurements() if row.shape and row.time_us and not row.reason]
    rows = [row for row in timed if not row.left_out and row.soc.startswith(FAMILIES[family])]
    if family != "gb10":
        return rows
    # The sweep over widths is held out, with every shape that it has.
    swept = {row.shape for row in rows if row.source.endswith("widths")}
    return [row for row in rows if row.shape not in swept and row.gemm.flops < SLOW_FLOPS]


def is_ragged(row):
    return bool(row.gemm and (row.gemm.n % 256 or row.gemm.k % 256 or row.kernel.tile_n % 256))


def is_too_slow(row):
    """A large GEMM whose panels share lines takes as long as a hundred others. It is only predicted."""
    return is_ragged(row) and row.gemm.flops > SLOW_FLOPS


def reaches(key, row):
    """A constant is varied only in the rows that it can reach, which saves many runs."""
    if key == "plain_copy_gain":
        return row.gemm.b_layout == "nz" if row.gemm else row.copy_test.route == "plain"
    if key == "partial_write_cost":
        return bool(row.gemm and (row.gemm.n % 32))
    if key.startswith("vector"):
        return bool(row.gemm and (row.kernel.chosen_by or row.source == "catlass_pairs"))
    return bool(row.gemm) or not key.startswith(("cube", "mte1"))


def weights_of(rows):
    kinds = [(row.source, row.gemm and (row.gemm.n, row.gemm.k, row.gemm.dtype)) for row in rows]
    sizes = Counter(kinds)
    return [min(1, ROWS_OF_FULL_WEIGHT / sizes[kind]) ** 0.5 for kind in kinds]


def fitter_of(family, runner):
    """A Fitter of the family's constants, its kernels' and its boards'; and their stored values."""
    measurements = rows_of(family)
    socs = [l2sim.load_soc(row.soc) for row in measurements]

    def rows_where(test):
        return frozenset(position for position, row in enumerate(measurements) if test(row))

    quantities, stored = [], []
    for key, belief in CONSTANTS[family].items():
        quantities.append(Quantity(key, rows_where(lambda row, key=key: reaches(key, row)), *belief))
        stored.append(socs[0].to_dict()[key])
    for name in SYNC_KERNELS:
        if rows := rows_where(lambda row, name=name: row.gemm and row.kernel.name == name):
            quantities.append(Quantity("kernel.sync_cycles", rows, *SYNC, name))
            stored.append(l2sim.load_kernel(name).sync_cycles)
    for board in dict.fromkeys(row.board for row in measurements if row.origin != ANCHOR):
        rows = rows_where(lambda row, board=board: row.board == board)
        if len({measurements[row].shape for row in rows}) > 1:
            own = board_quantities(socs[min(rows)], rows, 0.3 if family == "gb10" else 0.05, board)
            # A board may throttle, but a clock above the rated one would hide errors from the family's fit.
            own = [replace(one, high=one.prior) if one.key == "clock" else one for one in own]
            own = [one for one in own if one.key != "launch_us"]
            chip = f"boards/{board}" if (ROOT / f"models/boards/{board}.toml").exists() else socs[min(rows)]
            quantities += own
            stored += [min(l2sim.load_soc(chip).to_dict()[one.key], one.high) for one in own]
        if is_timed_by_host(measurements[min(rows)]):
            quantities.append(Quantity(HOST_US, rows, *HOST, board))
            stored.append(HOST[0])
    fitter = Fitter(measurements, socs, quantities, runner, weights_of(measurements), uses_ratios=True)
    return fitter, np.array(stored, float)


def descend(fitter, values, rows, slopes, steps):
    """Take up to so many steps along fixed slopes, and return the values and their cost.

    Each step is simulated. One that does not lower the cost is halved, and the descent ends if that fails too.
    """
    cost = fitter.cost(values, rows)
    for _ in range(steps):
        target, hoped = fitter.step(values, rows, slopes)
        if hoped > (1 - SETTLED) * cost:
            break
        tried = ((fitter.cost(point, rows), point) for point in (target, (values + target) / 2))
        better = next((found for found in tried if found[0] < cost), None)
        if better is None:
            break
        cost, values = better
    return values, cost


def is_of_board(quantity):
    return bool(quantity.owner) and not quantity.key.startswith("kernel.")


def on_presets(fitter, values):
    return np.where([is_of_board(quantity) for quantity in fitter.quantities], fitter.priors, values)


def calibrate_boards(fitter, values, rows, tries):
    """For each board, a Fitter of all its rows and its Fit to those in `rows`, as in `calibrate`."""
    boards = {
        quantity.owner: sorted(quantity.rows) for quantity in fitter.quantities if is_of_board(quantity)
    }
    for board, own in boards.items():
        measurements, socs = zip(
            *(fitter.with_values(on_presets(fitter, values), row) for row in own), strict=True
        )
        spread = 0.3 if "GB10" in board else CLOCK_SPREAD
        alone = Fitter(measurements, socs, board_quantities(socs[0], range(len(own)), spread), fitter.runner)
        seen = [place for place, row in enumerate(own) if row in rows]
        yield board, own, alone, hold_undetermined(alone, seen, alone.fit(seen, None, tries))
