"""MatMulV3 on the 950: a search for the tile, a sliding window, and stream-K where there are few tiles.

A large problem gets tiles of 256 x 256 in the order `aswt`, and no input is converted. Where CANN would cut a
last wave along K, l2sim cuts it along M and N. CANN's kernels that keep an operand in L1 are left out.
"""

from math import isqrt

from l2sim.frameworks.cann.choices import Choice, Operator
from l2sim.frameworks.cann.tiles import EDGE, L0_SLOT_BYTES, SECTOR_BYTES, Problem, Tile, Tiling, floor_to
from l2sim.problems import align, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import RowMajor

_L2_BYTES_PER_CYCLE = 100  # CANN's platform files give this rate for each core.
_MOST_PANEL_STEPS = 4


def plain_choice(problem: Problem) -> Choice:
    """Return the sliding-window kernel. If the tensors overflow L2, an operand that is read once skips it."""
    (m, n, k), gemm = problem.sizes, problem.gemm
    tile = _balanced_tile(problem)
    kernel = problem.kernel_for(_with_equal_panels(problem, tile))
    all_bytes = gemm.batch * (problem.bytes_of((m + n) * k) + m * n * gemm.output_bits // 8)

    def are_whole_sectors(*lengths: int) -> bool:
        return all(problem.bytes_of(length) % SECTOR_BYTES == 0 for length in lengths)

    if all_bytes >= problem.soc.l2_size_bytes:
        whole_a = are_whole_sectors(m, tile.m) if problem.a_is_km else are_whole_sectors(k, kernel.tile_k)
        whole_b = are_whole_sectors(n, tile.n) if problem.b_is_kn else are_whole_sectors(k, kernel.tile_k)
        kernel = problem.bypassing(kernel, a=whole_a and n <= tile.n, b=whole_b and m <= tile.m)
    return Choice("MatMulV3's sliding-window kernel", kernel, Aswt())


def choose_operator(problem: Problem) -> Operator:
    """Return stream-K if it applies, and otherwise the sliding-window kernel."""
    operator = (_stream_k_choice(problem) or plain_choice(problem)).run_on(problem.gemm, problem.soc)
    if operator.plan.slices == 1:
        return operator
    # The Program has the vector cores' adding of the slices, but not the cost of starting them.
    return operator.with_more_setup(problem.vector_cores * problem.soc.vector_launch_us)


def _stream_k_choice(problem: Problem) -> Choice | None:
    """Share a deep K among the cores, if tiles of 256 x 256 would occupy at most half of them."""
    (m, n, k), cores = problem.sizes, problem.cores
    side = 32 if problem.gemm.dtype == "fp32" else 256
    is_deep = problem.bytes_of(align(k, 256)) >= max(8192, 256 * cores)
    if problem.gemm.batch > 1 or not is_deep or ceil_div(m, side) * ceil_div(n, side) > cores // 2:
        return None
    counts = [ceil_div(extent, 256) for extent in (m, n)]
    down, across = (cores // 2 if cores // 3 < count < cores // 2 else count for count in counts)
    rows, columns = align(ceil_div(m, down), EDGE), align(ceil_div(n, across), EDGE)
    slices = cores // (down * across)
    step = floor_to(problem.elements_in(L0_SLOT_BYTES) // max(rows, columns), problem.elements_in(128))
    tile = Tile(rows, columns, min(step, floor_to(k // slices, EDGE)))
    depth = min(_with_equal_panels(problem, tile).a_depth, floor_to(k // slices, tile.step))
    kernel = problem.kernel_for(Tiling(tile, depth, depth)).replace(split_k=slices)
    return Choice("MatMulV3's stream-K kernel", kernel, RowMajor())


def _with_equal_panels(problem: Problem, tile: Tile) -> Tiling:
    """Give A and B two panels each, equally deep, of as many cube steps as L1 holds and at most four."""
    room_bytes = problem.soc.l1_size_bytes - 1024 * problem.gemm.bias
    steps = room_bytes // (2 * problem.bytes_of((tile.m + tile.n) * tile.step))
    depth = max(1, min(steps, _MOST_PANEL_STEPS)) * tile.step
    return Tiling(tile, depth, depth, accumulators=problem.accumulators_for(tile))


def _balanced_tile(problem: Problem) -> Tile:
    """Search for the tile that loads least for the share of the cores' time that it fills.

    A tile's load is 1/rows + 1/columns, which is the elements that it loads for each multiplication. Its
    balance is the share of the cores' time that does useful work. Among tiles whose load is low enough for
    the cube to be the limit, the better balance wins.
    """
    (m, n, k), area = problem.sizes, problem.soc.l0c_size_bytes // ACCUMULATOR_BYTES
    load_limit, memory_share = _cube_bound_load(problem)
    rows = min(align(m, EDGE), 256)
    columns = max(EDGE, min(align(n, EDGE), floor_to(area // rows, EDGE)))
    is_load_bound = 1 / rows + 1 / columns > load_limit
    contiguous = problem.elements_in(128 if is_load_bound else 64)
    row_unit = contiguous if problem.a_is_km else EDGE
    column_unit = contiguous if problem.b_is_kn else EDGE
    if k < memory_share * m * n / (m + n):
        column_unit = problem.elements_in(256)  # K is so short that the stores are the limit.
    most_rows = _longest_side(problem, m, row_unit, is_load_bound)
    most_columns = _longest_side(problem, n, column_unit, is_load_bound)
    if problem.gemm.bias:
        most_columns = min(most_columns, 512)

    rows = min(most_rows, 256)
    best = rows, max(EDGE, min(most_columns, floor_to(area // rows, column_unit)))
    best_load, best_balance = 1 / best[0] + 1 / best[1], _balance(problem, *best)
    load_limit *= 0.85
    for rows in range(most_rows, 0, -row_unit):
        for columns in range(min(most_columns, floor_to(area // rows, column_unit)), 0, -column_unit):
            load = 1 / rows + 1 / columns
            if best_balance >= 0.9 and load > max(best_load, load_limit) and load_limit > 0:
                break
            is_sliver = min(rows, columns) < 64 and ceil_div(m, rows) * ceil_div(n, columns) > problem.cores
            if problem.gemm.dtype == "fp32" and load < load_limit and is_sliver:
                continue
            balance = _balance(problem, rows, columns)
            gain = best_load / best_balance - load / balance
            feeds_cube = load <= load_limit and balance > best_balance
            if feeds_cube or gain > 0 or (abs(gain) < 1e-9 and balance > best_balance):
                best, best_load, best_balance = (rows, columns), load, balance
                load_limit = load if feeds_cube else load_limit
    rows, columns = min(best[0], align(m, EDGE)), min(best[1], align(n, EDGE))
    return Tile(rows, columns, _step_for(problem, max(rows, columns)))


def _cube_bound_load(problem: Problem) -> tuple[float, float]:
    """Return the greatest load at which the cube stays busy, and memory's bandwidth as a share of L2's."""
    (m, n, k), soc = problem.sizes, problem.soc
    memory_share = soc.memory_bandwidth_bytes_per_s / soc.cores / soc.clock_hz / _L2_BYTES_PER_CYCLE
    flops_per_cycle = 512 if problem.gemm.dtype == "fp32" else 8192
    overflow = max(1, problem.gemm.batch * problem.bytes_of((m + n) * k) / soc.l2_size_bytes)
    first_reads = overflow * (1 / memory_share - 1) * (m + n) / (m * n)
    return _L2_BYTES_PER_CYCLE / flops_per_cycle - first_reads - (1 + 1 / memory_share) / k, memory_share


def _longest_side(problem: Problem, extent: int, unit: int, is_load_bound: bool) -> int:
    """Return the longest side that L0 and L1 allow at the shallowest step and panel that are worth having."""
    depth = align(problem.sizes[2], EDGE)
    step = EDGE if is_load_bound else problem.elements_in(128)
    panel = problem.elements_in(256 if is_load_bound and problem.gemm.batch == 1 else 512)
    panel = EDGE if problem.a_is_km and problem.b_is_kn else panel
    in_l0 = L0_SLOT_BYTES // problem.bytes_of(min(step, depth))
    in_l1 = problem.soc.l1_size_bytes // 4 // problem.bytes_of(min(panel, depth))
    wanted = align(extent, EDGE if extent < unit else unit)
    return max(EDGE, min(wanted, floor_to(min(in_l0, in_l1), unit)))


def _balance(problem: Problem, rows: int, columns: int) -> float:
    """Return the share of the cores' time that does useful work, allowing for a last wave that is cut up."""
    (m, n, _), batch, cores = problem.sizes, problem.gemm.batch, problem.cores
    tiles = batch * ceil_div(m, rows) * ceil_div(n, columns)
    full_waves = (tiles - 1) // cores
    pieces = cores // (tiles - cores * full_waves)
    area = (m if m <= EDGE else rows) * (n if n <= EDGE else columns)
    if not full_waves or area // pieces < 4096 or batch > 1:
        pieces = 1
    last_wave = 1 / floor_to(pieces, isqrt(pieces))
    return batch * m * n / cores / ((full_waves + last_wave) * area)


def _step_for(problem: Problem, side: int) -> int:
    """Return the depth of a cube step, for a tile whose longer side is `side`."""
    depth, deepest = align(problem.sizes[2], EDGE), problem.elements_in(L0_SLOT_BYTES) // side
    if depth <= deepest:
        return depth
    if problem.a_is_km and problem.b_is_kn:
        return max(EDGE, floor_to(deepest, EDGE))
    return floor_to(deepest, problem.elements_in(256)) or max(EDGE, 1 << (deepest.bit_length() - 1))
