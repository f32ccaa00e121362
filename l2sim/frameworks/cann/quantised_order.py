"""QuantBatchMatmulV3's order on A2 and A3: L2 blocks, within which each core takes one run of tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from l2sim.base.settings.fields import setting
from l2sim.base.settings.units import MIB
from l2sim.base.settings.values import SWITCH
from l2sim.frameworks.cann.tiles import Problem, Tile
from l2sim.problems import EXTENT, align, ceil_div
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.schedules.schedule import Grid, Order, Schedule

_MOST_BLOCK_TILES = 625
_MOST_SHARERS = 6  # At most this many cores may start on the same strip of an L2 block.
_UNSPLIT_BYTES = 15 * MIB  # An operand of this size or less is never cut into blocks.


@dataclass(frozen=True)
class Runs(Schedule):
    """Blocks whose tiles are numbered along the rows or down the columns. Each core takes a run of numbers.

    It is the order that MatMulV3 has with `order=1` or `order=2`.
    """

    family = "cann-runs"
    block_m: int = setting(EXTENT, "tile rows in a block", 1)
    block_n: int = setting(EXTENT, "tile columns in a block", 1)
    by_columns: bool = setting(SWITCH, "tiles are numbered down the columns", False)

    def order(self, grid: Grid) -> Order:
        return MatMulV3(self.block_m, self.block_n, sharing=2 if self.by_columns else 1).order(grid)


class FirstWave(NamedTuple):
    """How the cores' first tiles lie.

    `a_sharers` is the most cores that start on one strip of A, and `a_strips` is the number of strips of A on
    which any core starts. The fields for B mean the same.
    """

    a_sharers: int
    b_sharers: int
    a_strips: int
    b_strips: int

    @property
    def sharers(self) -> int:
        return max(self.a_sharers, self.b_sharers)


def first_wave(down: int, across: int, cores: int, by_columns: bool) -> FirstWave:
    """Describe the first wave over a grid of `down` by `across` tiles."""
    cores = min(cores, down * across)
    shortest, longer_runs = divmod(down * across, cores)
    lengths = shortest + (np.arange(cores) < longer_runs)
    starts = np.cumsum(lengths) - lengths
    rows, columns = (starts % down, starts // down) if by_columns else (starts // across, starts % across)
    on_a, on_b = np.bincount(rows), np.bincount(columns)
    return FirstWave(int(on_a.max()), int(on_b.max()), int((on_a > 0).sum()), int((on_b > 0).sum()))


def prefers_columns(rows: int, columns: int, tile: Tile, cores: int) -> bool:
    """Return whether the tiler expects to go down the columns of a part of C with this many elements.

    It uses this guess when it compares tiles or blocks.
    """
    down, across = ceil_div(rows, tile.m), ceil_div(columns, tile.n)
    half = min(cores, down * across) // 2
    if half and (down % half == 0 or across % half == 0):
        return down % half == 0
    return columns // 5 > rows


def choose_runs(problem: Problem, tile: Tile) -> Runs:
    """Return one block if the tensors take up to about half of L2, and otherwise search for blocks."""
    (m, n, k), gemm = problem.sizes, problem.gemm
    down, across = ceil_div(m, tile.m), ceil_div(n, tile.n)
    room_bytes = problem.soc.l2_size_bytes * (110 if problem.scales_on_vectors else 100) // 192
    if _footprint_bytes(problem, m, n) < room_bytes:
        return Runs(down, across, _goes_by_columns(problem, tile))
    rows, columns, by_columns = _search_blocks(problem, tile, room_bytes)
    block_m, block_n = ceil_div(rows, tile.m), ceil_div(columns, tile.n)
    if block_m >= m // tile.m or problem.bytes_of(m * k) <= _UNSPLIT_BYTES:
        block_m = down
    if block_n >= n // tile.n or n * k * gemm.b_bits // 8 <= _UNSPLIT_BYTES:
        block_n = across
    return Runs(block_m, block_n, by_columns)


def _footprint_bytes(problem: Problem, rows: int, columns: int) -> int:
    """Return the size of a block of C together with the strips of A and B that it needs."""
    inputs_bytes = problem.bytes_of((rows + columns) * problem.sizes[2])
    return inputs_bytes + rows * columns * problem.gemm.output_bits // 8


def _goes_by_columns(problem: Problem, tile: Tile) -> bool:
    """Choose the direction for a single block, mostly so that few cores start on the same strip."""
    m, n, _ = problem.sizes
    down, across = ceil_div(m, tile.m), ceil_div(n, tile.n)
    cores = min(problem.cores, down * across)
    half, waves = cores // 2, ceil_div(down * across, cores)
    lines_up_down, lines_up_across = (bool(half) and side % half == 0 for side in (down, across))
    if n > 5 * m:
        return lines_up_down or not lines_up_across
    by_rows, by_columns = (first_wave(down, across, cores, way).sharers for way in (False, True))
    if by_columns >= 9 and by_columns > by_rows:
        return False
    fills_rows, fills_columns = (max(side, waves) % min(side, waves) == 0 for side in (across, down))
    if fills_rows and fills_columns:
        return tile.m < tile.n
    return fills_rows or (not fills_columns and lines_up_down)


def _block_counts(m: int, n: int, tile: Tile) -> Iterator[tuple[int, int]]:
    """Yield the numbers of blocks down and across to try, from the highest blocks to the lowest."""
    down, across, previous = ceil_div(m, tile.m), ceil_div(n, tile.n), 0
    for height in range(min(down, _MOST_BLOCK_TILES), 0, -1):
        if height > 1 and ceil_div(down, height) == ceil_div(down, height - 1):
            continue
        for width in range(min(across, _MOST_BLOCK_TILES // height), 0, -1):
            if (count := ceil_div(across, width)) != previous:
                previous = count
                yield ceil_div(down, height), count


def _search_blocks(problem: Problem, tile: Tile, room_bytes: int) -> tuple[int, int, bool]:
    """Return a block's rows, columns and direction.

    The first block that fits is taken. A later one replaces it if it occupies as many cores, leaves no
    small remainder, and puts no more cores on one strip, in whole blocks and in those at the edges.
    """
    # For int4, CANN searches as if M and N were counts of bytes, and so twice as many elements.
    m, n = (problem.elements_in(side) for side in problem.sizes[:2])
    best, most_cores = (m, n, False), 0
    # These are the most sharers of A and of B allowed in a whole block, in those at the right edge and the
    # bottom edge, and in the one at the corner.
    limits = [(problem.cores, problem.cores)] * 4
    for down, across in _block_counts(m, n, tile):
        rows, columns = align(ceil_div(m, down), tile.m), align(ceil_div(n, across), tile.n)
        cores = min(problem.cores, rows // tile.m * (columns // tile.n))
        if cores < most_cores or _footprint_bytes(problem, rows, columns) >= room_bytes:
            continue
        if most_cores and (0 < m % rows < 0.8 * rows or 0 < n % columns < 0.8 * columns):
            continue
        by_columns = prefers_columns(rows, columns, tile, problem.cores)
        tightened, is_crowded = limits.copy(), False
        sizes = [(height, width) for height in (rows, m % rows) for width in (columns, n % columns)]
        for index, (height, width) in enumerate(sizes):
            if not height or not width:
                continue
            wave = first_wave(ceil_div(height, tile.m), ceil_div(width, tile.n), problem.cores, by_columns)
            a_limit, b_limit = limits[index]
            is_crowded = wave.sharers > _MOST_SHARERS or wave.a_sharers > a_limit or wave.b_sharers > b_limit
            if is_crowded:
                break
            tightened[index] = wave.a_sharers, wave.b_sharers
        if not (is_crowded and most_cores):
            best, most_cores, limits = (rows, columns, by_columns), cores, tightened
    return best
