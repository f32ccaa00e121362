"""The tile and the panel depths of QuantBatchMatmulV3's open tiler on A2 and A3, which CANN calls basic."""

from collections.abc import Iterator

from l2sim.frameworks.cann.quantised_order import first_wave, prefers_columns
from l2sim.frameworks.cann.tiles import EDGE, USUAL_AREA, Problem, Tile, Tiling, deepest_step, floor_to
from l2sim.problems import align, ceil_div

# The tiler tries these sides. It has fewer for an axis whose elements are adjacent in memory.
_ANY_SIDES = (64, 80, 96, 128, 192, 256, 320, 384, 512)
_CONTIGUOUS_SIDES = (128, 256, 512, 1024)
_NZ_SIDES = (64, 96, 128, 160, 192, 256, 320, 384, 512)
_BLOCK = 32  # A block of 32 bytes holds this many elements of int8.
_MARGIN = 0.9  # A tile must save a tenth to win outright.
_MANY_WAVES = 5


def uses_basic_tiler(problem: Problem) -> bool:
    """Return whether the open tiler takes the problem. Otherwise a closed one does."""
    (m, n, k), gemm = problem.sizes, problem.gemm
    if problem.soc.cores not in (20, 24):
        return True
    if gemm.batch > 1:
        return False
    if gemm.input_bits == 4:
        return True
    if min(m, n) <= 512 and max(m, n) <= 1024:
        return False
    if m <= 16 and 13000 <= k <= 18944 and n >= 1500 and gemm.output_dtype in ("fp16", "bf16"):
        return True
    if problem.scales_on_vectors and m <= 256:
        return False
    return _suits_decoding(problem) or not _could_hold_an_operand(problem)


def basic_tiling(problem: Problem) -> Tiling:
    """Return the tile, the panels and the number of accumulators that the open tiler chooses."""
    rows, columns = _decoding_sides(problem) if _is_decoding(problem) else _searched_sides(problem)
    if problem.a_is_km and problem.b_is_nz:
        columns = min(columns, problem.elements_in(32))
    tile = Tile(rows, columns, deepest_step(problem, rows, columns))
    is_narrow = columns <= 128 or (problem.scales_on_vectors and not problem.gemm.bias)
    accumulators = problem.accumulators_for(tile) if is_narrow else 1
    a_steps, b_steps = _panel_steps(problem, tile, accumulators)
    return Tiling(tile, a_steps * tile.step, b_steps * tile.step, accumulators=accumulators)


def widest_tile(problem: Problem) -> int:
    """Return the most columns that a tile may have. The bias table holds only 256."""
    return 256 if problem.gemm.bias else 512


def _is_decoding(problem: Problem) -> bool:
    m, _, k = problem.sizes
    return m <= 64 and k % 128 == 0 and problem.b_is_nz and not problem.a_is_km


def _suits_decoding(problem: Problem) -> bool:
    """Return whether a few rows by NZ weights give each core one tile, or else well-filled waves."""
    (m, n, k), cores, small_bytes = problem.sizes, problem.cores, 96 * 1024
    if not _is_decoding(problem):
        return False
    if 64 <= align(ceil_div(n, cores), _BLOCK) <= widest_tile(problem):
        return True
    tiles = ceil_div(n, 256)
    if m > 16 or tiles <= cores or m * k >= small_bytes:
        return False
    is_wide = n >= 8 * k and ceil_div(tiles, cores) * m * k <= small_bytes
    return is_wide or tiles % cores == 0 or tiles % cores >= cores // 2


def _could_hold_an_operand(problem: Problem) -> bool:
    """Return whether CANN expects more of the closed tiler, which can keep an operand in L1."""
    m, n, k = problem.sizes
    all_bytes = problem.bytes_of((m + n) * k) + m * n * problem.gemm.output_bits // 8
    short, long = sorted((m, n))
    if short <= 256 or (k < 1024 and all_bytes <= 0.8 * problem.soc.l2_size_bytes):
        return True
    held_bytes = (128 if short < 512 else align(short, EDGE)) * align(k, _BLOCK)
    if held_bytes > 448 * 1024:
        return False
    if m <= n:
        side = 64 if problem.b_is_nk else 128
        held_row = m if problem.a_is_km else k
    else:
        side = 128 if problem.a_is_km else 64
        held_row = k if problem.b_is_nk else n
    reloads = ceil_div(long, problem.cores * side) - 1
    return reloads * held_bytes > 160 * 1024 or held_row % 128 != 0


def _decoding_sides(problem: Problem) -> tuple[int, int]:
    """Share N evenly among the cores, unless that would make the tile too wide.

    With more than 16 rows, a width of 256 or 512 is preferred if it gives 80% to 100% of the cores one tile
    each, because fewer cores then load A. CANN calls that step ModifyNZBase.
    """
    (m, n, _), cores = problem.sizes, problem.cores
    columns = align(ceil_div(n, cores), _BLOCK)
    if columns > widest_tile(problem):
        columns = 256
    elif columns >= 64 and m > 16:
        columns = next((side for side in (256, 512) if 0.8 * cores <= ceil_div(n, side) <= cores), columns)
    return align(m, EDGE), align(max(64, min(columns, widest_tile(problem))), problem.elements_in(32))


def _clipped(problem: Problem, rows: int, columns: int) -> tuple[int, int]:
    """Shrink a tile to the problem, in whole blocks of 32 bytes along a contiguous axis."""
    m, n, _ = problem.sizes
    block = problem.elements_in(32)
    row_unit = block if problem.a_is_km else EDGE
    column_unit = EDGE if problem.b_is_nk else block
    return align(min(rows, m), row_unit), align(min(columns, n), column_unit)


def _candidates(problem: Problem) -> Iterator[tuple[int, int]]:
    """Yield the tiles to try, from the lowest and narrowest."""
    m, n, k = problem.sizes
    heights: tuple[int, ...] = _CONTIGUOUS_SIDES if problem.a_is_km else _ANY_SIDES
    widths = {"nk": _ANY_SIDES, "nz": _NZ_SIDES, "kn": _CONTIGUOUS_SIDES}[problem.gemm.b_layout]
    if problem.a_is_km and problem.b_is_kn:
        heights, widths = (heights, _NZ_SIDES) if m >= n else ((64, 128, 256, 512),) * 2
    for height in heights:
        for width in widths:
            if k <= 2048 and width in (160, 192, 320):
                continue
            rows, columns = _clipped(problem, height, width)
            is_too_wide = columns > widest_tile(problem) and (
                problem.gemm.bias or not problem.scales_on_vectors
            )
            if rows * columns > USUAL_AREA or is_too_wide:
                break
            yield rows, columns
        if height >= m:
            return


def _searched_sides(problem: Problem) -> tuple[int, int]:
    """Start from 128 x 256, and let each candidate in turn challenge the best so far."""
    k, cores = problem.sizes[2], problem.cores
    best = Tile(*_clipped(problem, 128, 256), 0)
    usual_tiles = min(problem.count_tiles(Tile(128, 256, 0)), problem.count_tiles(Tile(256, 128, 0)))
    is_small = usual_tiles <= cores // 2 and k >= 512 and not (problem.a_is_km or problem.b_is_kn)
    least_loaded = _loaded(problem, best)
    for tile in (Tile(*sides, 0) for sides in _candidates(problem)):
        if is_small:  # Take more tiles, and then wider ones, as long as each has a core to itself.
            if (problem.count_tiles(best), best.n) < (problem.count_tiles(tile), tile.n):
                best = tile if problem.count_tiles(tile) <= cores else best
        elif tile != best and _loaded(problem, tile) * _MARGIN <= least_loaded:
            if _loads_much_less(problem, tile, best, least_loaded):
                best = tile
            else:
                loads_least = _loaded(problem, tile) < least_loaded
                least_loaded = min(least_loaded, _loaded(problem, tile))
                best = tile if _wins_close_call(problem, tile, best, loads_least) else best
    return best.m, best.n


def _loaded(problem: Problem, tile: Tile) -> int:
    """Count the rows of A and the columns of B that all the tiles load."""
    m, n, _ = problem.sizes
    return m * ceil_div(n, tile.n) + n * ceil_div(m, tile.m)


def _waves(problem: Problem, tile: Tile) -> int:
    return ceil_div(problem.count_tiles(tile), problem.cores)


def _loads_much_less(problem: Problem, tile: Tile, best: Tile, least_loaded: int) -> bool:
    loaded = _loaded(problem, tile)
    is_large = _waves(problem, tile) >= _MANY_WAVES and min(tile.m, tile.n) >= 128
    return loaded < _MARGIN * least_loaded or (is_large and loaded < 0.95 * _loaded(problem, best))


def _wins_close_call(problem: Problem, tile: Tile, best: Tile, loads_least: bool) -> bool:
    """Compare two tiles that load about as much, by their rows in memory and then by the busiest core."""
    m, n, _ = problem.sizes
    if problem.a_is_km and not problem.b_is_nk:
        return True
    contiguous = tile.m if problem.a_is_km else tile.n if problem.b_is_kn else 0
    if contiguous == 256 or (contiguous == 512 and loads_least):
        return True
    work, best_work = (each.area * _waves(problem, each) for each in (tile, best))
    if not _MARGIN * best_work <= work <= best_work:
        return work < best_work
    if _waves(problem, tile) >= _MANY_WAVES and tile.area * (best.m + best.n) > best.area * (tile.m + tile.n):
        return True
    if tile.m + tile.n != best.m + best.n:
        return False
    return _starts_lighter(problem, tile, best) or (tile.m < tile.n and abs(m - n) < 0.1 * n)


def _starts_lighter(problem: Problem, tile: Tile, best: Tile) -> bool:
    """Return whether the tile's first wave fetches clearly less than `best`'s, with few more sharers.

    The sharers are the cores that start on one strip.
    """
    m, n, k = problem.sizes

    def start_of(each: Tile) -> tuple[int, int]:
        by_columns = prefers_columns(m, n, each, problem.cores)
        wave = first_wave(ceil_div(m, each.m), ceil_div(n, each.n), problem.cores, by_columns)
        return wave.sharers, wave.a_strips * each.m + wave.b_strips * each.n

    if n >= k and not problem.scales_on_vectors:
        return False
    (sharers, fetched), (best_sharers, best_fetched) = start_of(tile), start_of(best)
    most_sharers, weight = (8, 0.75) if problem.scales_on_vectors else (6, 0.85)
    if sharers > most_sharers or sharers // 2 > best_sharers:
        return False
    return fetched * max(1.3, weight * sharers / best_sharers) <= best_fetched


def _panel_steps(problem: Problem, tile: Tile, accumulators: int) -> tuple[int, int]:
    """Return the cube steps in a panel of A and of B. Each operand has two panels, in up to half of L1."""
    l1_bytes, step_bytes = problem.free_l1_bytes, problem.bytes_of(tile.step)
    # Each column of the tile may also need room for a bias, and for the scale that Fixpipe applies.
    column_bytes = 4 * problem.gemm.bias + (0 if problem.scales_on_vectors else 8)
    a_room, b_room = (problem.elements_in(l1_bytes // 2 // (side * tile.step)) for side in (tile.m, tile.n))
    if (a_room * tile.m + b_room * tile.n) * step_bytes >= l1_bytes - accumulators * tile.n * column_bytes:
        a_room, b_room = (a_room // 2, b_room) if a_room >= b_room else (a_room, b_room // 2)
    a_steps, b_steps = max(1, a_room // 2), max(1, b_room // 2)
    fewer, more = sorted((a_steps, b_steps))
    panel_bytes = min(fewer * step_bytes, 256) if problem.sizes[2] <= 512 else fewer * step_bytes
    aligned_steps = problem.elements_in(floor_to(panel_bytes, 256) // tile.step)
    if not aligned_steps:
        return floor_to(a_steps, fewer), floor_to(b_steps, fewer)
    short_side = min(tile.m, tile.n)
    ratio = min(more // aligned_steps, 1 if short_side < 64 else 2 if short_side < 128 else more)
    deep_steps = ratio * aligned_steps
    a_steps, b_steps = (deep_steps, aligned_steps) if a_steps >= b_steps else (aligned_steps, deep_steps)
    if aligned_steps % 2:
        return a_steps, b_steps
    # An operand whose rows run across K gains nothing from deep panels, and may leave its room to the other.
    if problem.a_is_km:
        if problem.b_is_nk and b_steps <= 4 and (a_steps - 2) * tile.m >= b_steps * tile.n:
            b_steps *= 2
        a_steps = 2
    if problem.b_is_kn:
        if not problem.a_is_km and a_steps <= 4 and (b_steps - 2) * tile.n >= a_steps * tile.m:
            a_steps *= 2
        b_steps = 2
    return a_steps, b_steps
