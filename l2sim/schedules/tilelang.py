"""TileLang's tile schedulers for the 950, and the reader of their `grouped_layout` argument.

TileLang has four schedulers: flat, batched, grouped along M and grouped along K. They walk each group's tiles
in the same way, so one Schedule stands for all of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import setting
from l2sim.base.settings.values import SWITCH, Kind, choice, integer
from l2sim.problems import DEFAULT_KERNEL, Ints, Kernel, KernelLike, align, ceil_div, load_kernel
from l2sim.problems.gemm import DEFAULT_ALIGNMENT, EXTENT, GROUP_SIZES, Gemm
from l2sim.schedules.schedule import MAX_TILES, Grid, Order, Schedule, find_fault, name_tiles, row_major

_PANEL_TILES = 32
_K_ALIGNMENT = 64
_GROUP_M = Kind("4 or 8", lambda value: int(choice("4", "8").convert(integer(4, 8).convert(value))))


@dataclass(frozen=True)
class TileLang(Schedule):
    """This is the order of TileLang's tile schedulers for the Ascend 950.

    It takes bands of `group_m` rows, and crosses each band in blocks of 32 tiles. Rows that are left over are
    taken one by one. The same order serves flat, batched and grouped problems. TileLang itself can skip tiles
    when `group_m` is 8 and `xor_n` is true, and l2sim then refuses the order and names those tiles.
    """

    family = "tilelang"
    sources = ("tile-ai/tilelang 0.1.15",)
    group_m: int = setting(_GROUP_M, "The rows of tiles in a band.", 4)
    xor_n: bool = setting(SWITCH, "Whether a tile's column within its block is XORed with its row.", True)
    snake: bool = setting(SWITCH, "Whether every other band takes its blocks backwards.", True)

    @property
    def width(self) -> int:
        return self.group_m

    def resolve(self, grid: Grid) -> Schedule:
        gemm = grid.gemm
        if gemm.group_depths and gemm.alignment % _K_ALIGNMENT:
            raise InputError(
                f"alignment is {gemm.alignment}; TileLang's K-grouped scheduler needs a multiple of "
                f"{_K_ALIGNMENT}"
            )
        if gemm.group_rows and gemm.alignment % grid.kernel.tile_m:
            _check_group_starts(grid)
        if self.group_m == 8 and self.xor_n and (fault := find_fault(self.order(grid), grid)):
            raise InputError(
                f"TileLang's group_m=8 with xor_n=true does not cover the output: {fault}. "
                "Use group_m=4 or xor_n=false"
            )
        return self

    def order(self, grid: Grid) -> Order:
        return Order(*self.walk(grid.tiles_m, grid.tiles_n))

    def walk(self, tiles_m: int, tiles_n: int) -> tuple[Ints, Ints]:
        """Return the coordinates of a grid's tiles in TileLang's order, even where that order misses some."""
        panel_width = _PANEL_TILES // self.group_m
        panels = tiles_n // panel_width
        m, n = row_major(tiles_m, tiles_n)  # The rows that are left after the last strip keep this order.
        item = np.arange(tiles_m // self.group_m * self.group_m * tiles_n)
        strip, position = np.divmod(item, self.group_m * tiles_n)
        slot, row = np.divmod(position, self.group_m)
        panel, column = np.divmod(slot, panel_width)
        if self.snake:
            panel = np.where(strip % 2 == 1, panels - 1 - panel, panel)
        if self.xor_n:
            column ^= row
        m[: len(item)] = strip * self.group_m + row
        n[: len(item)] = np.where(slot < panels * panel_width, panel * panel_width + column, slot)
        return m, n

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        settings = product(((4, True), (4, False), (8, False)), (True, False))
        return (cls(group_m, xor_n, snake) for (group_m, xor_n), snake in settings)

    def in_words(self) -> str:
        return f"group_m={self.group_m}, xor_n={self.xor_n}, snake={self.snake}"


def _check_group_starts(grid: Grid) -> None:
    """Raise InputError if a group does not start at a whole tile, and say what TileLang would then do.

    Upstream rounds each group's first row down to a whole tile, and does not check that it was one.
    """
    groups, tile_m = grid.gemm.groups, grid.kernel.tile_m
    shifted = np.flatnonzero((groups.row_start % tile_m != 0) & (groups.rows > 0))
    if not shifted.size:
        return
    start, rows = groups.row_start[shifted], groups.rows[shifted]
    reached = (start // tile_m + ceil_div(rows, tile_m)) * tile_m
    first = int(np.argmax(reached < start + rows))
    group, begin, end = shifted[first], reached[first], start[first] + rows[first]
    if begin < end:
        lost = name_tiles(np.full(grid.tiles_n, begin // tile_m), np.arange(grid.tiles_n))
        effect = f"never compute rows {begin} to {end - 1} of group {group}, in {lost}"
    else:
        effect = f"start group {group} in tile row {start[first] // tile_m}, over the rows before it"
    raise InputError(
        f"alignment is {grid.gemm.alignment}; it must be a multiple of tile_m, {tile_m}. "
        f"TileLang would {effect}"
    )


def gemm_from_grouped_layout(
    grouped_layout: Sequence[int] | str, *, kernel: KernelLike = DEFAULT_KERNEL, **fields: Any
) -> Gemm:
    """Return the grouped Gemm that TileLang's `grouped_layout` describes.

    For example, with an alignment of 128, the ends [100, 384] mean groups of 100 and 256 rows. The second
    group starts at row 128.

    Args:
        grouped_layout: Where each group ends, counting the padding that aligns the start of each group. It is
            a list, or numbers between commas.
        kernel: The kernel whose tiles an error names. It has no effect on the result.
        **fields: The other arguments of `Gemm`. Give either `m` or `k`; the groups lie along the other.

    Returns:
        A Gemm with `group_rows` if `m` was left out, or with `group_depths` if `k` was.

    Raises:
        InputError: If both or neither of `m` and `k` are given, if the layout is empty, if a group ends
            before its aligned start, or if `Gemm` refuses a field.
    """
    ends = np.array(GROUP_SIZES.parse("grouped_layout", grouped_layout), np.int64)
    if (fields.get("m") is None) == (fields.get("k") is None) or not ends.size:
        raise InputError("grouped_layout takes the place of m or of k: list the ends, and give the other one")
    alignment = EXTENT.parse("alignment", fields.get("alignment", DEFAULT_ALIGNMENT))
    starts = np.append(0, align(ends[:-1], alignment))
    along_m = fields.get("m") is None
    if (ends < starts).any():
        bad = int(np.argmax(ends < starts))
        lost = _lost_tiles(starts, ends, bad, fields.get("n"), load_kernel(kernel)) if along_m else ""
        raise InputError(
            f"grouped_layout ends group {bad} at {ends[bad]}, before its start at {starts[bad]}; "
            f"an empty group must end at its aligned start{lost}"
        )
    return Gemm(**fields | {"group_rows" if along_m else "group_depths": (ends - starts).tolist()})


def _lost_tiles(starts: Ints, ends: Ints, bad: int, n: object, kernel: Kernel) -> str:
    """Return a sentence that names the tiles that TileLang skips if group `bad` ends before its start.

    Upstream counts a negative length as a negative number of tiles, and so skips the first items of the
    groups that follow.
    """
    tile_rows = ceil_div(ends - starts, kernel.tile_m)
    tiles_n = ceil_div(int(EXTENT.parse("n", n)), kernel.tile_n)
    rows_to_skip, lost = 0, []
    for start, rows in zip(starts[bad:].tolist(), tile_rows[bad:].tolist(), strict=True):
        if rows_to_skip and 0 < rows * tiles_n <= MAX_TILES:
            walk = np.array(TileLang().walk(rows, tiles_n))[:, : rows_to_skip * tiles_n]
            lost.append(walk + np.array([[start // kernel.tile_m], [0]]))
        rows_to_skip = max(0, rows_to_skip - rows)
    return f". TileLang would skip {name_tiles(*np.hstack(lost))}" if lost else ""
