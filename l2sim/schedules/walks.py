"""The index maps that most schedules share."""

from typing import NamedTuple

import numpy as np

from l2sim.workload.arithmetic import Ints, ceil_div


def row_major(rows: int, columns: int) -> tuple[Ints, Ints]:
    row, column = np.divmod(np.arange(rows * columns), columns)
    return row, column


def band_walk(
    banded: int, swept: int, width: int, serpentine: bool, widen_last: bool = False
) -> tuple[Ints, Ints]:
    """Cut one axis into bands of `width`, and sweep each band along the other axis.

    Returns the coordinates on the banded axis and on the swept one. Leftover cells make a narrow
    last band or, with `widen_last`, join the last full one.
    """
    width = min(width, banded)
    bands = banded // width if widen_last else ceil_div(banded, width)
    last_width = banded - (bands - 1) * width
    along, across = np.empty((2, banded * swept), np.int64)
    full = (bands - 1) * width * swept
    for part, first, count, cells in (
        (slice(full), 0, bands - 1, width),
        (slice(full, None), bands - 1, 1, last_width),
    ):
        band = np.arange(first, first + count)[:, None, None]
        step = np.arange(swept)[:, None]
        across[part].reshape(count, swept, cells)[:] = band * width + np.arange(cells)
        backwards = serpentine & (band % 2 == 1)
        along[part].reshape(count, swept, cells)[:] = np.where(backwards, swept - 1 - step, step)
    return across, along


class Blocks(NamedTuple):
    """For each item of a blocked order: its block's corner and size, and its position in the block."""

    top: Ints
    left: Ints
    height: Ints
    width: Ints
    position: Ints

    def diagonal(self) -> tuple[Ints, Ints]:
        """Walk each block along its diagonals, so that items close in time share few strips."""
        shift = self.position // np.lcm(self.height, self.width)
        return self.top + self.position % self.height, self.left + (self.position + shift) % self.width


def blocks(rows: int, columns: int, block_rows: int, block_columns: int, serpentine: bool) -> Blocks:
    """Cut the grid into blocks, smaller at the far edges, and visit them one block row at a time."""
    row, column = band_walk(ceil_div(rows, block_rows), ceil_div(columns, block_columns), 1, serpentine)
    top, left = row * block_rows, column * block_columns
    height, width = np.minimum(block_rows, rows - top), np.minimum(block_columns, columns - left)
    sizes = height * width
    top, left, height, width = (np.repeat(each, sizes) for each in (top, left, height, width))
    return Blocks(top, left, height, width, positions_in_runs(sizes))


def positions_in_runs(lengths: Ints) -> Ints:
    """0, 1, ... within each of several runs that are laid end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
