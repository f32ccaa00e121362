"""The Ascend 950's adaptive sliding window (ASWT), which CANN and CATLASS both use."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isqrt

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import setting
from l2sim.base.settings.values import described, optional
from l2sim.problems import EXTENT, ceil_div
from l2sim.schedules.bands import band_walk
from l2sim.schedules.schedule import CATLASS_SOURCE, OPS_NN_SOURCE, Bounds, Grid, Order, Schedule

_SHORTEST_ROW_BITS = 128 * 8  # CANN stops cutting a side that is contiguous in memory at this length.
_TAIL_RULE = described(
    {
        "cann": "CANN's rule adds one piece along M and one along N in turn, while idle cores remain.",
        "catlass": (
            "CATLASS's rule makes as many pieces as the cores allow, as evenly along M and N as it can."
        ),
    }
)


@dataclass(frozen=True)
class Aswt(Schedule):
    """This is the adaptive sliding window that CANN and CATLASS use on the Ascend 950.

    It walks zigzag bands of rows, and any rows that are left over join the last band. The cores take the
    tiles in rounds, one each. If the last round has too few tiles for all the cores, those tiles, which are
    called the tail, are cut into pieces so that more cores have work.
    """

    family = "aswt"
    sources = (OPS_NN_SOURCE, CATLASS_SOURCE)
    window: int | None = setting(
        optional(EXTENT),
        "The rows of tiles in a band. With none, it is the shorter side of the squarest rectangle that "
        "the cores make.",
        None,
    )
    split_m: int | None = setting(
        optional(EXTENT), "The pieces along M into which each tile of the tail is cut.", None
    )
    split_n: int | None = setting(
        optional(EXTENT), "The pieces along N into which each tile of the tail is cut.", None
    )
    tail: str = setting(
        _TAIL_RULE, "The rule that cuts the tail if neither `split_m` nor `split_n` is given.", "cann"
    )

    def resolve(self, grid: Grid) -> Schedule:
        cores, tail = grid.cores, _tail_tiles(grid)
        # By default, the window is the shorter side of the squarest rectangle that the cores make.
        window = self.window or max(d for d in range(1, isqrt(cores) + 1) if cores % d == 0)
        given = self.split_m or self.split_n
        if self.tail == "catlass" and not given:
            return self.replace(window=window)  # Its kernel applies the rule anew to each problem.
        split_m, split_n = (self.split_m or 1, self.split_n or 1) if given else _cann_split(grid)
        if split_m * split_n * tail > cores:
            raise InputError(
                f"split_m={split_m} and split_n={split_n} cut the last {tail} tiles into "
                f"{split_m * split_n * tail} pieces; there must be at most one for each of the {cores} cores"
            )
        return self.replace(window=window, split_m=split_m, split_n=split_n)

    def order(self, grid: Grid) -> Order:
        assert self.window
        split_m, split_n = (
            (self.split_m, self.split_n) if self.split_m and self.split_n else _catlass_split(grid)
        )
        m, n = band_walk(grid.tiles_m, grid.tiles_n, self.window, serpentine=True, widen_last=True)
        tail = _tail_tiles(grid)
        if tail == 0 or split_m * split_n == 1:
            return Order(m, n)
        # Upstream makes no more pieces than the bottom-right tile can fill.
        last_rows, last_columns = _last_tile_sides(grid)
        down = ceil_div(last_rows, ceil_div(last_rows, split_m))
        across = ceil_div(last_columns, ceil_div(last_columns, split_n))

        # List each tile of the tail once for each of its pieces, and then narrow each copy to its piece.
        whole = grid.tiles - tail
        tile, piece = np.divmod(np.arange(tail * down * across), down * across)
        item = np.append(np.arange(whole), whole + tile)
        m, n = m[item], n[item]
        bounds = grid.bounds(m, n)
        for begin, end, index, parts in (
            (bounds.row_begin[whole:], bounds.row_end[whole:], piece % down, down),
            (bounds.col_begin[whole:], bounds.col_end[whole:], piece // down, across),
        ):
            size = ceil_div(end - begin, parts)
            begin += index * size
            np.minimum(end, begin + size, out=end)
        kept = np.flatnonzero((bounds.row_begin < bounds.row_end) & (bounds.col_begin < bounds.col_end))
        return Order(m[kept], n[kept], kept % grid.cores, Bounds(*(edge[kept] for edge in bounds)))

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        yield cls()
        yield from (cls(window) for window in range(2, min(grid.tiles_m, 12) + 1))

    def in_words(self) -> str:
        pieces = f"{self.split_m} x {self.split_n}" if self.split_m else "by CATLASS's rule"
        return f"a sliding window of {self.window} tile rows, with each tile of the last round cut {pieces}"


def _tail_tiles(grid: Grid) -> int:
    """Count the tiles of a part-filled last round. With batches or groups, no tile is cut, so it is 0."""
    return grid.tiles % grid.cores if grid.gemm.is_plain else 0


def _last_tile_sides(grid: Grid) -> tuple[int, int]:
    """Return the rows and columns of the bottom-right tile, which may be smaller than the others."""
    return (grid.rows - 1) % grid.kernel.tile_m + 1, (grid.gemm.n - 1) % grid.kernel.tile_n + 1


def _catlass_split(grid: Grid) -> tuple[int, int]:
    """Return CATLASS's pieces down and across: as many and as even as the cores and the last tile allow."""
    pieces = grid.cores // (_tail_tiles(grid) or grid.cores)
    down, across = (min(pieces, side) for side in _last_tile_sides(grid))
    while down * across > pieces:
        down, across = (down - 1, across) if down >= across else (down, across - 1)
    return down, across


def _cann_split(grid: Grid) -> tuple[int, int]:
    """Return CANN's pieces down and across. It adds one on each axis in turn, while idle cores remain."""
    gemm, kernel, tail = grid.gemm, grid.kernel, _tail_tiles(grid)

    def is_short(side: int, parts: int) -> bool:
        return ceil_div(side, parts) * gemm.input_bits <= _SHORTEST_ROW_BITS

    down = across = 1
    while tail and grid.tiles > grid.cores and (down + 1) * across * tail <= grid.cores:
        if gemm.a_layout == "km" and is_short(kernel.tile_m, down):
            break
        down += 1
        has_room = down * (across + 1) * tail <= grid.cores
        if has_room and (gemm.b_layout == "nk" or not is_short(kernel.tile_n, across)):
            across += 1
    return down, across
