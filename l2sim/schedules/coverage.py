"""The check that an order computes every element of C exactly once."""

import numpy as np

from l2sim.schedules.schedule import Bounds, Grid, Order
from l2sim.workload.arithmetic import Ints

_NAMED = 16


def name_tiles(m: Ints, n: Ints) -> str:
    listed = " ".join(f"({row},{column})" for row, column in zip(m[:_NAMED], n[:_NAMED], strict=True))
    more = f" and {len(m) - _NAMED:,} more" if len(m) > _NAMED else ""
    return f"{len(m):,} tile{'s' * (len(m) != 1)} (m,n): {listed}{more}"


def find_fault(order: Order, grid: Grid) -> str:
    """Which tiles the order misses, repeats or puts outside the grid; empty if there are none."""
    faults = []
    if order.pieces is None:
        inside = (order.m >= 0) & (order.m < grid.tiles_m) & (order.n >= 0) & (order.n < grid.tiles_n)
        visits = np.bincount((order.m * grid.tiles_n + order.n)[inside], minlength=grid.tiles)
        if len(order.m) == grid.tiles and visits.all():
            return ""
        visits = visits.reshape(grid.tiles_m, grid.tiles_n)
        cell_m, cell_n = np.arange(grid.tiles_m), np.arange(grid.tiles_n)
    else:
        inside = (order.pieces.row_end <= grid.rows) & (order.pieces.col_end <= grid.gemm.n)
        visits, cell_m, cell_n = _visits_of_cells(Bounds(*(edge[inside] for edge in order.pieces)), grid)
    for verb, wrong in (("misses", visits == 0), ("repeats", visits > 1)):
        if wrong.any():
            row, column = np.nonzero(wrong)
            tiles = np.unique(cell_m[row] * grid.tiles_n + cell_n[column])
            faults.append(f"{verb} {name_tiles(*np.divmod(tiles, grid.tiles_n))}")
    if not inside.all():
        outside = name_tiles(order.m[~inside], order.n[~inside])
        faults.append(f"goes outside the {grid.tiles_m} x {grid.tiles_n} grid at {outside}")
    return "it " + "; it ".join(faults) if faults else ""


def _visits_of_cells(pieces: Bounds, grid: Grid) -> tuple[Ints, Ints, Ints]:
    """Cut C along every edge of every piece: the visits to each cell, and the cells' tile coordinates."""
    row_cuts = np.unique(np.concatenate([[0, grid.rows], pieces.row_begin, pieces.row_end]))
    col_cuts = np.unique(np.concatenate([[0, grid.gemm.n], pieces.col_begin, pieces.col_end]))
    corners = np.zeros((len(row_cuts), len(col_cuts)), np.int64)
    for rows, row_sign in ((pieces.row_begin, 1), (pieces.row_end, -1)):
        for columns, col_sign in ((pieces.col_begin, 1), (pieces.col_end, -1)):
            at = np.searchsorted(row_cuts, rows), np.searchsorted(col_cuts, columns)
            np.add.at(corners, at, row_sign * col_sign)
    visits = corners.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
    return visits, row_cuts[:-1] // grid.kernel.tile_m, col_cuts[:-1] // grid.kernel.tile_n
