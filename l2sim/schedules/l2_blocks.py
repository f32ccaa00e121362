"""Orders that finish one block of tiles before the next, so that the block's inputs stay in L2.

They are those of CANN's MatMulV3, of the L2-split sample of Ascend C, and of triton-ascend.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from l2sim.base.settings.fields import setting
from l2sim.base.settings.units import MIB
from l2sim.base.settings.values import integer, optional
from l2sim.problems import EXTENT, Ints, align, ceil_div
from l2sim.schedules.bands import band_walk
from l2sim.schedules.schedule import (
    OPS_NN_SOURCE,
    TRITON_SOURCE,
    Grid,
    Order,
    Schedule,
    positions_in_runs,
    row_major,
)

# Upstream lets a block's tensors take 100 MiB. MatMulV3 scales that by the size of L2 over 192 MiB.
_BLOCK_LIMIT_BYTES = 100 * MIB
_REFERENCE_L2_BYTES = 192 * MIB


class Blocks(NamedTuple):
    """The items of a blocked order. Each has its block's corner and size, and its position in the block."""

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


@dataclass(frozen=True)
class Diagonal(Schedule):
    """The tiles are grouped into square blocks, and each block is walked along its diagonals.

    This is the order of triton-ascend's optimised matmul. Diagonals keep the cores from reading the same
    lines at the same time. A grid with fewer rows or columns than a block is taken row by row.
    """

    family = "diagonal"
    sources = (TRITON_SOURCE,)
    threshold: int = setting(EXTENT, "The side of a block, in tiles.", 8)

    @property
    def width(self) -> int:
        return self.threshold

    def order(self, grid: Grid) -> Order:
        side = self.threshold
        if min(grid.tiles_m, grid.tiles_n) < side:
            return Order(*row_major(grid.tiles_m, grid.tiles_n))
        return Order(*blocks(grid.tiles_m, grid.tiles_n, side, side, serpentine=False).diagonal())

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(threshold) for threshold in range(4, 9))

    def in_words(self) -> str:
        return f"blocks of {self.threshold} x {self.threshold} tiles, each walked diagonally"


class BlockSize(NamedTuple):
    """The size of an L2 block. `fits` is False where upstream found none that fits, and fell back."""

    tiles_m: int
    tiles_n: int
    fits: bool = True


@dataclass(frozen=True)
class _Blocked(Schedule):
    """An order whose block size is chosen by upstream's rule, unless the user gives it."""

    block_m: int | None = setting(
        optional(EXTENT),
        "The rows of tiles in a block. With none, it is chosen as the original code would choose it.",
        None,
    )
    block_n: int | None = setting(
        optional(EXTENT),
        "The columns of tiles in a block. With none, it is chosen as the original code would choose it.",
        None,
    )

    @staticmethod
    @abstractmethod
    def choose_block(grid: Grid) -> BlockSize:
        """Return the block that upstream would choose for this grid."""

    def resolve(self, grid: Grid) -> Schedule:
        if self.block_m and self.block_n:
            return self
        block = self.choose_block(grid)
        return self.replace(block_m=self.block_m or block.tiles_m, block_n=self.block_n or block.tiles_n)

    def _blocks(self, grid: Grid, serpentine: bool) -> Blocks:
        assert self.block_m
        assert self.block_n
        return blocks(grid.tiles_m, grid.tiles_n, self.block_m, self.block_n, serpentine)

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        yield cls()
        heights, widths = (
            sorted({min(side, tiles) for side in (4, 8, 12, 16, 24)})
            for tiles in (grid.tiles_m, grid.tiles_n)
        )
        yield from (cls(block_m, block_n) for block_m, block_n in product(heights, widths))


@dataclass(frozen=True)
class MatMulV3(_Blocked):
    """The tiles are grouped into blocks whose inputs fit L2, and the blocks are visited in a zigzag.

    This is the order of the base kernel of CANN's MatMulV3 on A2 and A3. That operator has other kernels too,
    among which `--kernel cann` chooses.
    """

    family = "matmulv3"
    sources = (OPS_NN_SOURCE,)
    sharing: int = setting(
        integer(0, 2),
        "How a block is shared among the cores (`calOrder`). With 0, they follow its diagonals. With 1 or "
        "2, each core takes a run of tiles along a row or down a column.",
        0,
        key="order",
    )

    def order(self, grid: Grid) -> Order:
        cut = self._blocks(grid, serpentine=True)
        if self.sharing == 0:
            return Order(*cut.diagonal())
        if self.sharing == 1:
            row, column = np.divmod(cut.position, cut.width)
        else:
            column, row = np.divmod(cut.position, cut.height)
        return Order(cut.top + row, cut.left + column, _cores_of_runs(cut, grid.cores))

    @staticmethod
    def choose_block(grid: Grid) -> BlockSize:
        """Return all of C if it fits, and otherwise the block in which the fewest cores share a strip."""
        gemm, kernel, cores = grid.gemm, grid.kernel, grid.cores
        limit_bytes = grid.soc.l2_size_bytes / _REFERENCE_L2_BYTES * _BLOCK_LIMIT_BYTES

        def fits(side: int, other_side: int) -> bool:
            return (
                _footprint_bytes(side, other_side, gemm.k, gemm.input_bits, gemm.output_bits) <= limit_bytes
            )

        if fits(grid.rows, gemm.n):
            return BlockSize(grid.tiles_m, grid.tiles_n)
        along_m, along_n = (grid.rows, kernel.tile_m), (gemm.n, kernel.tile_n)
        n_is_outer = kernel.tile_n >= kernel.tile_m
        outer, inner = (along_n, along_m) if n_is_outer else (along_m, along_n)
        # Fewer cores may share a strip of the inner axis's input if that input's rows do not run along K.
        inner_is_across_k = gemm.a_layout == "km" if n_is_outer else gemm.b_layout != "nk"
        many_sharers, few_sharers = (5, 4) if cores == 20 else (min(cores, 6), min(cores, 3))
        outer_cuts = _cuts(*outer, cores, many_sharers)
        inner_cuts = _cuts(*inner, cores, few_sharers if inner_is_across_k else many_sharers)
        best = _least_shared(
            ((outer_sharers, inner_sharers), (outer_side, inner_side))
            for (outer_sharers, outer_side), (inner_sharers, inner_side) in product(outer_cuts, inner_cuts)
            if fits(outer_side, inner_side)
        )
        if best is None:
            return BlockSize(min(4, grid.tiles_m), max(1, min(cores // 4, grid.tiles_n)), fits=False)
        rows, columns = best[::-1] if n_is_outer else best
        return BlockSize(rows // kernel.tile_m, columns // kernel.tile_n)

    def in_words(self) -> str:
        return f"L2 blocks of {self.block_m} x {self.block_n} tiles, calOrder = {self.sharing}"


@dataclass(frozen=True)
class L2Split(_Blocked):
    """The tiles are grouped into blocks whose inputs fit L2, and each block is walked along its diagonals.

    This is the L2 split in the examples of Ascend C. Unlike `matmulv3`, it visits every row of blocks from
    left to right.
    """

    family = "l2-split"
    sources = ("mirror-cann/asc-devkit at 82b89a15",)

    def in_words(self) -> str:
        return f"L2 blocks of {self.block_m} x {self.block_n} tiles, each walked diagonally"

    def order(self, grid: Grid) -> Order:
        return Order(*self._blocks(grid, serpentine=False).diagonal())

    @staticmethod
    def choose_block(grid: Grid) -> BlockSize:
        """Return the sample's block, with its two mistakes.

        It counts every type as 16 bits. And unless a tile is wider than it is tall, it swaps a block's two
        sides when it tests whether the block fits.
        """
        tile_m, tile_n, cores = grid.kernel.tile_m, grid.kernel.tile_n, grid.cores

        def fits(rows: int, columns: int) -> bool:
            return _footprint_bytes(rows, columns, grid.gemm.k, 16, 16) <= _BLOCK_LIMIT_BYTES

        def sides(tiles: int, least: int) -> range:
            return range(min(cores, tiles), least - 1, -1)

        def sharers(tiles: int, side: int) -> int:
            return ceil_div(cores, (tiles - 1) % side + 1)

        whole = BlockSize(grid.tiles_m, grid.tiles_n)
        if fits(grid.rows, grid.gemm.n):
            return whole
        if tile_n > tile_m:
            tried = product(sides(grid.tiles_n, 4), sides(grid.tiles_m, 4))
            fitting = [(down, across) for across, down in tried if fits(down * tile_m, across * tile_n)]
        else:
            tried = product(sides(grid.tiles_m, 4), sides(grid.tiles_n, 8))
            fitting = [(down, across) for down, across in tried if fits(across * tile_m, down * tile_n)]
        best = _least_shared(
            ((sharers(grid.tiles_m, down), sharers(grid.tiles_n, across)), (down, across))
            for down, across in fitting
        )
        return BlockSize(*best) if best else whole


def _footprint_bytes(rows: int, columns: int, depth: int, input_bits: int, output_bits: int) -> int:
    """Return the size of a block of C together with the strips of A and B that it needs."""
    return ((rows + columns) * depth * input_bits + rows * columns * output_bits) // 8


def _cuts(extent: int, tile: int, cores: int, most_sharers: int) -> list[tuple[int, int]]:
    """List the block sides that MatMulV3 tries on one axis.

    Each entry has the number of cores that would share a strip in the last block, and then the side in
    elements.
    """
    cuts = []
    for least_tiles in range(cores, max(cores // most_sharers, 1) - 1, -1):
        size = align(ceil_div(extent, max(extent // (tile * least_tiles), 1)), tile)
        last_tiles = ceil_div((extent - 1) % size + 1, tile)
        if last_tiles * most_sharers >= cores:
            cuts.append((ceil_div(cores, last_tiles), size))
    return cuts


def _least_shared(scored: Iterable[tuple[tuple[int, int], tuple[int, int]]]) -> tuple[int, int] | None:
    """Return the best of these (scores, block) pairs, as upstream finds it, or None if there are none.

    The first block is kept, until a later one scores no higher on both axes and replaces it.
    """
    kept_score, kept = (0, 0), None
    for score, block in scored:
        if kept is None or (score[0] <= kept_score[0] and score[1] <= kept_score[1]):
            kept_score, kept = score, block
    return kept


def _cores_of_runs(cut: Blocks, cores: int) -> Ints:
    """Return each item's core, when each core takes one run of neighbouring items in every block.

    With 7 items and 3 cores the runs are 0-2, 3-4 and 5-6. In the next block, the longer runs go to the cores
    that come after those that last had them.
    """
    block_start = np.arange(len(cut.position)) - cut.position
    # Dealing gives each core the right number of tiles; sorting them within the block makes the runs.
    keys: Ints = np.sort(block_start * cores + (block_start + cut.position) % cores)
    return keys % cores
