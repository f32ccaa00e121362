"""Orders that cut C into blocks for L2: MatMulV3, the Ascend C L2-split sample, and triton-ascend."""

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
from l2sim.schedules.schedule import Grid, Order, Schedule, positions_in_runs, row_major

_TRUSTED_BYTES = 100 * MIB
_REFERENCE_L2_BYTES = 192 * MIB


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


@dataclass(frozen=True)
class Diagonal(Schedule):
    """Square blocks, each walked along its diagonals. A grid smaller than one block is row-major."""

    family = "diagonal"
    threshold: int = setting(EXTENT, "side of a block, in tiles", 8)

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
    block_m: int | None = setting(optional(EXTENT), "tile rows in a block", None)
    block_n: int | None = setting(optional(EXTENT), "tile columns in a block", None)

    @staticmethod
    @abstractmethod
    def choose_block(grid: Grid) -> BlockSize:
        """The block that upstream would choose for this grid."""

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
    """The base kernel on A2 and A3. The operator has other kernels too, which are not modelled."""

    family = "matmulv3"
    sharing: int = setting(integer(0, 2), "0: diagonals; 1: row runs; 2: column runs", 0, key="order")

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
        gemm, kernel, cores = grid.gemm, grid.kernel, grid.cores
        limit_bytes = grid.soc.l2_size_bytes / _REFERENCE_L2_BYTES * _TRUSTED_BYTES

        def fits(x: int, y: int) -> bool:
            return _footprint_bytes(x, y, gemm.k, gemm.input_bits, gemm.output_bits) <= limit_bytes

        if fits(grid.rows, gemm.n):
            return BlockSize(grid.tiles_m, grid.tiles_n)
        along_m, along_n = (grid.rows, kernel.tile_m), (gemm.n, kernel.tile_n)
        n_is_outer = kernel.tile_n >= kernel.tile_m
        outer, inner = (along_n, along_m) if n_is_outer else (along_m, along_n)
        awkward = gemm.a_layout == "km" if n_is_outer else gemm.b_layout != "nk"
        many, few = (5, 4) if cores == 20 else (min(cores, 6), min(cores, 3))
        xs, ys = _cuts(*outer, cores, many), _cuts(*inner, cores, few if awkward else many)
        best = _least_shared(((sx, sy), (x, y)) for (sx, x), (sy, y) in product(xs, ys) if fits(x, y))
        if best is None:
            return BlockSize(min(4, grid.tiles_m), max(1, min(cores // 4, grid.tiles_n)), fits=False)
        rows, columns = best[::-1] if n_is_outer else best
        return BlockSize(rows // kernel.tile_m, columns // kernel.tile_n)

    def in_words(self) -> str:
        return f"L2 blocks of {self.block_m} x {self.block_n} tiles, calOrder = {self.sharing}"


@dataclass(frozen=True)
class L2Split(_Blocked):
    family = "l2-split"

    def in_words(self) -> str:
        return f"L2 blocks of {self.block_m} x {self.block_n} tiles, each walked diagonally"

    def order(self, grid: Grid) -> Order:
        return Order(*self._blocks(grid, serpentine=False).diagonal())

    @staticmethod
    def choose_block(grid: Grid) -> BlockSize:
        """Upstream's two slips are kept: every type counts as 16 bits, and tall tiles swap the sides."""
        tile_m, tile_n, cores = grid.kernel.tile_m, grid.kernel.tile_n, grid.cores

        def fits(x: int, y: int) -> bool:
            return _footprint_bytes(x, y, grid.gemm.k, 16, 16) <= _TRUSTED_BYTES

        def sides(tiles: int, least: int) -> range:
            return range(min(cores, tiles), least - 1, -1)

        def sharers(tiles: int, side: int) -> int:
            return ceil_div(cores, (tiles - 1) % side + 1)

        whole = BlockSize(grid.tiles_m, grid.tiles_n)
        if fits(grid.rows, grid.gemm.n):
            return whole
        if tile_n > tile_m:
            tried = [(j, i, j, i) for i in sides(grid.tiles_n, 4) for j in sides(grid.tiles_m, 4)]
        else:
            tried = [(i, j, j, i) for i in sides(grid.tiles_m, 4) for j in sides(grid.tiles_n, 8)]
        best = _least_shared(
            ((sharers(grid.tiles_m, a), sharers(grid.tiles_n, b)), (a, b))
            for a, b, tested_m, tested_n in tried
            if fits(tested_m * tile_m, tested_n * tile_n)
        )
        return BlockSize(*best) if best else whole


def _footprint_bytes(rows: int, columns: int, depth: int, input_bits: int, output_bits: int) -> int:
    return ((rows + columns) * depth * input_bits + rows * columns * output_bits) // 8


def _cuts(extent: int, tile: int, cores: int, most_sharers: int) -> list[tuple[int, int]]:
    """MatMulV3's block extents on one axis, each after the number of cores that would share a strip."""
    cuts = []
    for least_tiles in range(cores, max(cores // most_sharers, 1) - 1, -1):
        size = align(ceil_div(extent, max(extent // (tile * least_tiles), 1)), tile)
        last_tiles = ceil_div((extent - 1) % size + 1, tile)
        if last_tiles * most_sharers >= cores:
            cuts.append((ceil_div(cores, last_tiles), size))
    return cuts


def _least_shared(scored: Iterable[tuple[tuple[int, int], tuple[int, int]]]) -> tuple[int, int] | None:
    """The first block, replaced by any later one that scores no higher on both axes."""
    kept_score, kept = (0, 0), None
    for score, block in scored:
        if kept is None or (score[0] <= kept_score[0] and score[1] <= kept_score[1]):
            kept_score, kept = score, block
    return kept


def _cores_of_runs(cut: Blocks, cores: int) -> Ints:
    """Cut each block's list into one run per core. The longer runs move on from block to block."""
    done = np.arange(len(cut.position)) - cut.position
    # Dealing gives each core the right number of tiles; sorting them within the block makes the runs.
    keys: Ints = np.sort(done * cores + (done + cut.position) % cores)
    return keys % cores
