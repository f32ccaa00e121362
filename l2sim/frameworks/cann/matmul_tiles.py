"""The tile and the panel depths of MatMulV3's base kernel on A2 and A3."""

from l2sim.frameworks.cann.tiles import (
    EDGE,
    L0_SLOT_BYTES,
    USUAL_AREA,
    Problem,
    Tile,
    Tiling,
    floor_to,
    with_panels,
)
from l2sim.problems import align, ceil_div

_BALANCED_CORES = 24  # CANN has some rules for chips with this many cores alone.


def float_tiling(problem: Problem, converts: bool) -> Tiling:
    """Return MatMulV3's tiling. It also stands in for MatMulV2's, whose source is closed.

    `converts` says whether the vector cores first convert an input to NZ.
    """
    tile = _base_tile(problem)
    tiling = with_panels(problem, tile)
    if problem.cores != _BALANCED_CORES or tile.area != USUAL_AREA or tile.step != problem.elements_in(128):
        return tiling
    tile = _balanced(problem, tile)
    if tile.area == USUAL_AREA and problem.is_16_bit and not converts and _wants_shallow_panels(problem):
        a_depth, b_depth = (256 if depth == 512 else depth for depth in (tiling.a_depth, tiling.b_depth))
        return Tiling(tile, a_depth, b_depth)
    return tiling._replace(tile=tile)


def _base_tile(problem: Problem) -> Tile:
    """Return the usual tile if it gives every core work, and otherwise the small tile that loads least."""
    m, n, k = problem.sizes
    usual = _usual_tile(problem)
    tiles = problem.gemm.batch * (align(m, 128) // usual.m) * (align(n, 256) // usual.n)
    if min(m, n) >= 256 and tiles >= problem.cores:
        return usual
    tile = min(
        _small_tiles(problem),
        key=lambda tile: (tile.m + tile.n) * ceil_div(problem.count_tiles(tile), problem.cores),
    )
    step, k_is_aligned, n_is_aligned = problem.elements_in(128), problem.is_aligned(k), problem.is_aligned(n)
    if not k_is_aligned:
        if problem.b_is_kn and n_is_aligned:
            tile = Tile(problem.shared_side(m, ceil_div(n, 256), 128), 256, step)
        else:
            tile = _spread(problem, usual)
    elif problem.b_is_kn and not n_is_aligned:
        tile = _narrowed(problem, tile._replace(step=step), 128, 256)
    columns = min(tile.n, 128) if 128 < m < 256 else tile.n
    return Tile(min(tile.m, floor_to(USUAL_AREA // columns, EDGE)), columns, tile.step)


def _usual_tile(problem: Problem) -> Tile:
    """Return 128 x 256, or 256 x 128 where that loads less."""
    m, n, _ = problem.sizes
    long_m, long_n = (side >= 128 * problem.cores for side in (m, n))
    if long_m and long_n:
        is_taller = n * ceil_div(m, 256) + m * ceil_div(n, 128) < n * ceil_div(m, 128) + m * ceil_div(n, 256)
    else:
        is_taller = long_m or (not long_n and m > n)
    sides = (256, 128) if is_taller and not problem.b_is_kn else (128, 256)
    return Tile(*sides, problem.elements_in(128))


def _small_tiles(problem: Problem) -> list[Tile]:
    """List the tiles that CANN tries when the usual one would leave cores idle."""
    m, n, _ = problem.sizes
    if problem.b_is_kn:
        return [
            Tile(problem.shared_side(m, ceil_div(n, columns), rows), columns, problem.elements_in(step_bytes))
            for rows, columns, step_bytes in ((128, 256, 128), (128, 128, 256), (64, 512, 64))
        ]
    return [
        _narrowed(problem, Tile(rows, columns, problem.elements_in(step_bytes)), rows, columns)
        for rows, columns, step_bytes in ((64, 64, 512), (128, 128, 256), (128, 256, 128))
    ]


def _narrowed(problem: Problem, tile: Tile, rows: int, columns: int) -> Tile:
    """Shorten the tile, so that the cores share the axis that has more tiles of `rows` by `columns`."""
    m, n, _ = problem.sizes
    down, across = ceil_div(m, rows), ceil_div(n, columns)
    if down < across:
        tile = tile._replace(n=problem.shared_side(n, down, columns))
    else:
        tile = tile._replace(m=problem.shared_side(m, across, rows))
    return Tile(min(tile.m, align(m, EDGE)), min(tile.n, align(n, EDGE)), tile.step)


def _spread(problem: Problem, usual: Tile) -> Tile:
    """Return the tile for inputs whose rows are not aligned. It is wide, so that each load has few rows."""
    (m, n, _), cores = problem.sizes, problem.cores
    if m >= 128:
        across = max(1, cores // (ceil_div(m, 128) * problem.gemm.batch))
        return Tile(128, min(256, align(ceil_div(n, across), EDGE)), problem.elements_in(128))
    rows = align(m, EDGE)
    columns = max(align(n // cores, EDGE), 1024 if m < 64 else 128)
    columns = min(columns, floor_to(USUAL_AREA // rows, EDGE))
    if columns > 256 and ceil_div(n, columns) % cores < ceil_div(n, 256) % cores:
        columns = 256
    step = floor_to(problem.elements_in(L0_SLOT_BYTES) // max(rows, columns), EDGE)
    return Tile(rows, columns, step) if step else usual


def _balanced(problem: Problem, tile: Tile) -> Tile:
    """Make the tile lower, so that the last wave is full or the last row of tiles is not a sliver."""
    m, n, _ = problem.sizes
    down, across = ceil_div(m, tile.m), ceil_div(n, tile.n) * problem.gemm.batch
    if down * across < 4 * _BALANCED_CORES:
        down = align(down * across, _BALANCED_CORES) // across
    elif not 128 < m <= 672:
        return tile
    return tile._replace(m=align(ceil_div(m, down), EDGE))


def _wants_shallow_panels(problem: Problem) -> bool:
    """Return whether CANN halves panels of 512. It does so for large, round sizes if K is no power of two."""
    m, n, k = problem.sizes
    round_sides = all(side % 256 == 0 and side >= 768 and side % 16384 for side in (m, n))
    return round_sides and k % 256 == 0 and k.bit_count() > 1 and m * n > USUAL_AREA * problem.cores
