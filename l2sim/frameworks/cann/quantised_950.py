"""QuantBatchMatmulV3's tile and order on the 950: a sliding window over tiles of up to 256 x 256.

CANN's stream-K for these types is left out, and so is its rebalancing of the tiles of MX types.
"""

from l2sim.frameworks.cann.choices import Choice
from l2sim.frameworks.cann.tiles import (
    EDGE,
    L0_SLOT_BYTES,
    SECTOR_BYTES,
    WINDOW,
    Problem,
    Tile,
    Tiling,
    floor_to,
    with_resident_a,
    with_steps,
)
from l2sim.problems import align, ceil_div
from l2sim.schedules.aswt import Aswt


def plain_choice(problem: Problem) -> Choice:
    """Return the kernel. One row of tiles reads its weights past L2, if their rows are whole sectors."""
    m, n, k = problem.sizes
    tile = _usual_tile(problem)
    spread = _spread_tile(problem, tile) if problem.count_tiles(tile) < problem.cores else None
    tile = spread or _levelled(problem, tile)
    tiling = _with_half_of_l1(problem, tile)
    down, tiles = ceil_div(m, tile.m), problem.count_tiles(tile)
    is_small_a = problem.bytes_of(tile.m * k) <= problem.soc.l1_size_bytes // 2 and problem.gemm.is_plain
    if is_small_a and down < WINDOW and problem.cores % down == 0 and tiles > problem.cores:
        tiling = with_resident_a(problem, tiling)
    pieces = (1, 1) if spread else _tail_pieces(problem, tiling)
    b_rows = {"nk": (k,), "kn": (n, tile.n), "nz": (n,)}[problem.gemm.b_layout]
    bypasses_b = down == 1 and all(problem.bytes_of(length) % SECTOR_BYTES == 0 for length in b_rows)
    kernel = problem.bypassing(problem.kernel_for(tiling), b=bypasses_b)
    return Choice("QuantBatchMatmulV3's sliding-window kernel", kernel, Aswt(WINDOW, *pieces))


def _with_half_of_l1(problem: Problem, tile: Tile) -> Tiling:
    """Give each operand two panels in half of the L1 that the scales leave, or four if K is that short."""
    room_bytes, step_bytes = problem.soc.l1_size_bytes - 16 * tile.n, problem.bytes_of(tile.step)
    most = min(ceil_div(problem.sizes[2], tile.step), 4 if problem.gemm.has_scales else problem.sizes[2])
    a_steps, b_steps = (max(1, min(most, room_bytes // 4 // (side * step_bytes))) for side in tile[:2])
    fewer, accumulators = min(a_steps, b_steps), problem.accumulators_for(tile)
    if not problem.scales_on_vectors and 4 * fewer * step_bytes * (tile.m + tile.n) <= room_bytes:
        return Tiling(tile, fewer * tile.step, fewer * tile.step, buffers=4, accumulators=accumulators)
    return with_steps(tile, a_steps, b_steps)._replace(accumulators=accumulators)


def square_share(problem: Problem, cores: int, row_unit: int, column_unit: int) -> tuple[int, int]:
    """Return the sides of a roughly square tile that gives each of `cores` at most one.

    The shorter axis first keeps its tiles of up to 256, and the other is shared out. Then the longer side
    is halved while it is twice the shorter or more.
    """
    extents, units = problem.sizes[:2], (row_unit, column_unit)

    def side(axis: int, parts: int) -> int:
        return align(ceil_div(extents[axis], max(1, parts)), units[axis])

    most = [ceil_div(extent, unit) for extent, unit in zip(extents, units, strict=True)]
    kept = 0 if most[0] < most[1] or (most[0] == most[1] and column_unit == EDGE) else 1
    sides, counts = [0, 0], [0, 0]
    sides[kept] = side(kept, ceil_div(extents[kept], 256))
    counts[kept] = ceil_div(extents[kept], sides[kept])
    counts[1 - kept] = cores // counts[kept]
    sides[1 - kept] = side(1 - kept, counts[1 - kept])
    for axis in (1, 0):
        while sides[axis] >= 2 * sides[1 - axis] and counts[axis] < cores // 2 and sides[axis] != units[axis]:
            parts = 2 * counts[axis]
            sides[axis], sides[1 - axis] = side(axis, parts), side(1 - axis, cores // parts)
            counts = [ceil_div(extent, each) for extent, each in zip(extents, sides, strict=True)]
    return sides[0], sides[1]


def _units(problem: Problem, contiguous_bytes: int) -> tuple[int, int]:
    """Return the numbers of which a tile's rows and its columns must be multiples.

    An axis whose elements are adjacent in memory goes in units of `contiguous_bytes`, and any other in 16s.
    """
    contiguous = problem.elements_in(contiguous_bytes)
    return contiguous if problem.a_is_km else EDGE, EDGE if problem.b_is_nk else contiguous


def _usual_tile(problem: Problem) -> Tile:
    (m, n, k), (row_unit, column_unit) = problem.sizes, _units(problem, 32)
    step = align(min(k, problem.elements_in(128)), 64 if problem.gemm.has_scales else problem.elements_in(32))
    return Tile(align(min(m, 256), row_unit), align(min(n, 256), column_unit), step)


def _levelled(problem: Problem, tile: Tile) -> Tile:
    """Make the rows of tiles equally high, if they form one window and the last would be much lower."""
    m, n, k = problem.sizes
    down = ceil_div(m, tile.m)
    may_level = (problem.bytes_of(k) % SECTOR_BYTES == 0 or m >= 1792) and not problem.a_is_km
    is_one_window = 1 < down < 2 * WINDOW and n > tile.n
    unused_rows = down * tile.m - m
    if may_level and is_one_window and unused_rows >= down * EDGE:
        return tile._replace(m=align(ceil_div(m, down), EDGE))
    return tile


def _spread_tile(problem: Problem, usual: Tile) -> Tile | None:
    """Return a smaller tile for a problem that would leave cores idle, or None to keep the usual one."""
    (m, n, k), cores = problem.sizes, problem.cores // problem.gemm.batch
    row_unit, column_unit = _units(problem, SECTOR_BYTES)
    is_along_k = problem.b_is_nk and not problem.a_is_km
    if ceil_div(m, row_unit) * ceil_div(n, column_unit) < cores and not is_along_k:
        return None
    rows, columns = square_share(problem, cores, row_unit, column_unit)
    unit = problem.elements_in(32 if problem.a_is_km and not problem.b_is_nk else SECTOR_BYTES)
    step = floor_to(problem.elements_in(L0_SLOT_BYTES) // max(rows, columns), unit)
    return Tile(rows, columns, min(step, align(k, unit))) if step and max(rows, columns) <= 256 else None


def _tail_pieces(problem: Problem, tiling: Tiling) -> tuple[int, int]:
    """Return how many pieces, down and across, each tile of a part-filled last wave is cut into."""
    (m, n, _), tile = problem.sizes, tiling.tile
    tail = problem.count_tiles(tile) % problem.cores
    if not tail or not problem.gemm.is_plain:
        return 1, 1
    room = problem.cores // tail
    if tiling.resident:
        return 1, min(room, tile.n // EDGE)
    row_unit, column_unit = _units(problem, 32)
    most = ceil_div(min(m, tile.m), row_unit), ceil_div(min(n, tile.n), column_unit)
    # Add a piece on each axis in turn, starting with the longer side of the bottom-right tile.
    axes = (0, 1) if (m - 1) % tile.m >= (n - 1) % tile.n else (1, 0)
    pieces = [1, 1]
    for axis in axes * room:
        if pieces[axis] < most[axis] and (pieces[axis] + 1) * pieces[1 - axis] <= room:
            pieces[axis] += 1
    if tail == problem.count_tiles(tile):
        # In a single wave, a contiguous axis is cut into pieces of whole units if it can be.
        for axis, (side, unit) in enumerate(((min(m, tile.m), row_unit), (min(n, tile.n), column_unit))):
            is_contiguous = problem.a_is_km if axis == 0 else not problem.b_is_nk
            if is_contiguous:
                whole = [count for count in range(2, pieces[axis] + 1) if ceil_div(side, count) % unit == 0]
                pieces[axis] = max(whole, default=pieces[axis])
    return pieces[0], pieces[1]
