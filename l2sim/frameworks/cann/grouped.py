"""CANN's GroupedMatmul. Its host code cannot see the groups' sizes, so one tile serves them all.

The tile is 128 x 256 on A2 and A3, and usually 256 x 256 on the 950. There, groups of every type follow the
rules for floating point, or else those for narrow weights. CANN decides for each group whether its weights
bypass L2, but l2sim decides once for all the groups.
"""

from dataclasses import dataclass, replace

from l2sim.frameworks.cann.choices import Choice, Operator
from l2sim.frameworks.cann.passes import dequantising
from l2sim.frameworks.cann.quantised_950 import square_share
from l2sim.frameworks.cann.tiles import (
    EDGE,
    L0_SLOT_BYTES,
    SECTOR_BYTES,
    USUAL_AREA,
    WINDOW,
    Problem,
    Tile,
    Tiling,
    floor_to,
    with_steps,
)
from l2sim.problems import align, ceil_div
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.l2_blocks import blocks
from l2sim.schedules.schedule import Grid, Order, Schedule, row_major

_TITLE = "GroupedMatmul"


@dataclass(frozen=True)
class GroupedOrder(Schedule):
    """Row by row in a group of up to five rows of tiles, and otherwise diagonally in blocks of 8 x 8."""

    family = "cann-grouped"

    def order(self, grid: Grid) -> Order:
        if grid.tiles_m <= 5:
            return Order(*row_major(grid.tiles_m, grid.tiles_n))
        return Order(*blocks(grid.tiles_m, grid.tiles_n, 8, 8, serpentine=False).diagonal())


def plain_choice(problem: Problem) -> Choice:
    """Return the kernel and the order, without the vector cores' work."""
    if problem.is_950:
        return _choice_on_950(problem)
    return choice_with_width(problem, 256)._replace(task_columns=_task_columns(problem))


def choose_operator(problem: Problem) -> Operator:
    """Return the cube's work, with any dequantising of C on the vector cores."""
    operator = plain_choice(problem).run_on(problem.gemm, problem.soc)
    if not problem.scales_on_vectors:
        return operator
    return operator._replace(passes=(dequantising(problem, operator.plan, 2 if problem.is_950 else 1),))


def with_setup(problem: Problem, operator: Operator) -> Operator:
    """Add what a grouped launch costs beyond a plain one.

    It starts every core, whether or not the groups turn out to have work for it. Each core then reads the
    groups' sizes and the tensors' addresses from memory before its first load.
    """
    plan = replace(operator.plan, kernel=operator.plan.kernel.replace(block_dim=problem.cores))
    return operator._replace(plan=plan).with_more_setup(problem.soc.group_list_us)


def count_groups(problem: Problem) -> int:
    return len(problem.gemm.groups.rows)


def choice_with_width(problem: Problem, columns: int) -> Choice:
    """Return A2's kernel for tiles of this width. Weights bypass L2 if no group has a second row of tiles."""
    rows = min(USUAL_AREA // columns, align(problem.all_rows, EDGE))
    tile = Tile(rows, columns, problem.elements_in(L0_SLOT_BYTES) // columns)
    kernel = problem.kernel_for(_with_panels(problem, tile))
    bypasses_b = bool(problem.gemm.group_rows) and problem.sizes[0] <= rows
    return Choice(_TITLE, problem.bypassing(kernel, b=bypasses_b), GroupedOrder())


def _with_panels(problem: Problem, tile: Tile) -> Tiling:
    """Give half of L1 to the operand of the tile's longer side.

    The other operand gets what a bias and the scales leave of the rest. Each has two panels.
    """
    half_bytes, step_bytes = problem.soc.l1_size_bytes // 2, problem.bytes_of(tile.step)
    column_bytes = 4 * problem.gemm.bias + 8 * (problem.gemm.cube_dtype == "int8")
    rest_bytes = problem.free_l1_bytes - half_bytes - column_bytes * tile.n
    a_bytes, b_bytes = (half_bytes, rest_bytes) if tile.m > tile.n else (rest_bytes, half_bytes)
    a_steps = max(1, a_bytes // 2 // (tile.m * step_bytes))
    b_steps = max(1, b_bytes // 2 // (tile.n * step_bytes))
    return with_steps(tile, a_steps, b_steps)


def _task_columns(problem: Problem) -> int:
    """Return how many columns a core takes at once. Decoding with NZ int8 weights takes up to 1024."""
    n, groups, cores = problem.gemm.n, count_groups(problem), problem.cores
    is_decoding = problem.scales_on_vectors and problem.b_is_nz and problem.all_rows <= 32 * groups
    if not is_decoding or groups * ceil_div(n, 256) <= cores:
        return 256
    if n >= 2048:
        return 1024
    # Take the width whose last wave is the fullest. A remainder of 0 is a full wave.
    best, best_last_wave = 256, groups * ceil_div(n, 256) % cores
    for columns in (1024, 768, 512):
        last_wave = groups * ceil_div(n, columns) % cores
        if not last_wave:
            return columns
        if last_wave > best_last_wave or (last_wave == best_last_wave and n % columns == 0):
            best, best_last_wave = columns, last_wave
    return best


def _choice_on_950(problem: Problem) -> Choice:
    """Use 256 x 256, unless a single group, or groups along K, would then leave cores idle."""
    (m, n, k), gemm, groups = problem.sizes, problem.gemm, count_groups(problem)
    rows, columns = 256, 256
    cores_each = max(1, problem.cores // groups)
    sizes_are_known = groups == 1 or bool(gemm.group_depths)
    if sizes_are_known and gemm.input_bits > 8 and ceil_div(m, 256) * ceil_div(n, 256) < cores_each:
        rows, columns = square_share(problem, cores_each, EDGE, EDGE)
    step = floor_to(problem.elements_in(L0_SLOT_BYTES) // max(rows, columns), EDGE)
    kernel = problem.kernel_for(_with_panels(problem, Tile(rows, columns, step)))
    all_bytes = problem.bytes_of(problem.all_rows * (k + n) + groups * k * n)
    has_whole_sectors = problem.b_is_nz or problem.bytes_of(k if problem.b_is_nk else n) % SECTOR_BYTES == 0
    reads_b_once = bool(gemm.group_rows) and m <= rows
    bypasses_b = reads_b_once and has_whole_sectors and all_bytes >= problem.soc.l2_size_bytes
    return Choice(_TITLE, problem.bypassing(kernel, b=bypasses_b), Aswt(WINDOW, 1, 1))
