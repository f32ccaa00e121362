"""Matmuls whose weights are narrower than A: WeightQuantBatchMatmulV2, W4A8, and their grouped forms.

The cube needs two inputs of one type, and CANN has three ways to get them.

- With few rows, A2 splits each row of A into two or three rows of integers as narrow as the weights,
  multiplies those, and adds their sums up again. CANN calls this multi-scale dequantisation, or MSD.
- With more rows, A2's vector cores widen the weights into a workspace, from which the cube loads them.
- On the 950, the vector cores load the weights, widen them, and write them straight to L1.

MSD serves `w4a8`, and `w8a16` and `w4a16` with up to 64 rows. For `w4a16` with weights stored as kn or nz, it
serves only up to 16 rows and needs groups of scales, which are taken to have 128 rows.

Weights that were widened into a workspace are simulated as one whole matrix, where CANN reuses three slabs,
and they are tiled as any wide weights would be. Groups take turns in one workspace. GroupedMatmul's general
form gives each group its own place instead, and writing that copy back to memory is not counted.
"""

from dataclasses import replace

from l2sim.base.errors import InputError
from l2sim.frameworks.cann import grouped, matmul, quantised
from l2sim.frameworks.cann.choices import Choice, Operator
from l2sim.frameworks.cann.passes import busy_cores, dequantising, most_tiles, output_elements
from l2sim.frameworks.cann.tiles import (
    EDGE,
    SECTOR_BYTES,
    WINDOW,
    Problem,
    Tile,
    Tiling,
    deepest_step,
    floor_to,
    with_resident_a,
)
from l2sim.problems import align, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.problems.gemm import MAX_EXTENT
from l2sim.problems.vector_work import VectorPass
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import RowMajor
from l2sim.schedules.plan import Plan

_SCALE_GROUP = 128  # Where CANN needs groups of scales, so many rows of 4-bit weights are taken to share one.
# GroupedMatmul's fast form widens up to so many weights in a round, and reuses their place. Its general form
# gives each group a place of its own. In both, the cube reads what has just been written, and so hits L2.
_WORKSPACE_ELEMENTS = 2**24
_WIDENING_INSTRUCTIONS = 3  # They are a cast, an offset or a copy, and a scale.


def plain_choice(problem: Problem) -> Choice:
    """Return a kernel that loads the narrow weights itself. On A2 it is tiled as if they were wide."""
    if problem.is_950:
        return _choice_on_950(problem)
    wide = _with_wide_weights(problem)
    if problem.is_grouped:
        return grouped.plain_choice(wide)
    return matmul.plain_choice(wide) if problem.is_16_bit else quantised.plain_choice(wide)


def choose_operator(problem: Problem) -> Operator:
    """Return the operator for whichever of the three ways applies."""
    if problem.is_950:
        return _widening_into_l1(problem)
    if parts := _count_parts(problem):
        return _splitting_a(problem, parts)
    return _widening_through_workspace(problem)


def _title(problem: Problem) -> str:
    if problem.is_grouped:
        return "GroupedMatmul"
    return "WeightQuantBatchMatmulV2" if problem.is_16_bit else "QuantBatchMatmulV4"


def _with_wide_weights(problem: Problem) -> Problem:
    return problem.with_gemm(dtype=problem.gemm.cube_dtype, out_dtype=problem.gemm.output_dtype)


# Splitting A


def _count_parts(problem: Problem) -> int:
    """Return how many rows of integers each row of A becomes, or 0 if the weights are widened instead."""
    (m, n, k), gemm = problem.sizes, problem.gemm
    if problem.a_is_km or gemm.group_depths or not getattr(problem.soc, f"macs_int{gemm.b_bits}"):
        return 0
    mean_rows = problem.all_rows // grouped.count_groups(problem)
    if not problem.is_16_bit:
        return 0 if problem.is_grouped and mean_rows and n // mean_rows <= 4 else 2
    if gemm.group_rows:
        suits = n % 128 == 0 and k % 128 == 0 and k <= 12288 and n >= 1024
        return 2 if gemm.b_bits == 8 and suits and problem.all_rows <= 64 * len(gemm.group_rows) else 0
    if gemm.batch > 1 or m > 64 or k % 32 or n % 32:
        return 0
    if gemm.b_bits == 8:
        return 2
    if problem.b_is_nk:
        return 3 if n >= 2 * m else 0
    return 3 if m <= _SCALE_GROUP // 8 and k % _SCALE_GROUP == 0 and n % 64 == 0 else 0


def _splitting_a(problem: Problem, parts: int) -> Operator:
    """Return the MSD kernel, which makes `parts` rows of integers from each row of A."""
    gemm = problem.gemm
    if parts * gemm.m > MAX_EXTENT:
        raise InputError(
            f"A has {gemm.m:,} rows, and CANN's {gemm.dtype} kernel splits each into {parts}; "
            f"with that kernel the limit is {MAX_EXTENT // parts:,} rows"
        )
    taller = (
        {"group_rows": [parts * rows for rows in gemm.group_rows]}
        if gemm.group_rows
        else {"m": parts * gemm.m}
    )
    sums = "int32" if problem.is_16_bit else "fp16"
    narrow = problem.with_gemm(
        dtype=f"int{gemm.b_bits}", out_dtype=sums, bias=False, lda=None, ldc=None, **taller
    )
    narrow = replace(narrow, kernel=problem.kernel.replace(quantises_a=False, finished_by=None))
    choice = _choice_for_split_a(problem, narrow)
    title = (
        f"{_title(problem)}'s MSD kernel, which splits each row of A into {parts} rows of {narrow.gemm.dtype}"
    )
    kernel = choice.kernel.replace(unrounded_stores=False, unit_flag=True)
    operator = choice._replace(title=title, kernel=kernel).run_on(narrow.gemm, problem.soc)
    rows, plan = problem.all_rows, operator.plan
    splitting = VectorPass(
        "splitting A",
        "a",
        read_bytes=problem.bytes_of(rows * gemm.k),
        written_bytes=narrow.bytes_of(parts * rows * gemm.k),
        cores=min(rows, problem.vector_cores),
        reduced_rows=2 * rows if problem.is_16_bit else 0,  # It finds each row's largest value and its sum.
        quantises=True,
    )
    elements = output_elements(plan)
    # Each part is cast, scaled and added. The total is scaled by row and by column, and rounded.
    instructions = 3 * parts + 2
    has_scale_groups = problem.is_16_bit and gemm.b_bits == 4 and not problem.b_is_nk
    repeats = gemm.k // _SCALE_GROUP if has_scale_groups else 1
    combining = VectorPass(
        "combining the parts of C",
        "",
        read_bytes=repeats * elements * narrow.gemm.output_bits // 8,
        written_bytes=elements // parts * gemm.output_bits // 8,
        cores=busy_cores(plan) * problem.soc.vectors_per_core,
        turns=repeats * (most_tiles(plan) if _goes_by_slabs(problem) else 1),
        worked_bytes=repeats * instructions * elements // parts * ACCUMULATOR_BYTES,
    )
    return operator._replace(passes=(splitting, combining))


def _goes_by_slabs(problem: Problem) -> bool:
    """Return whether the vector cores combine one slab of columns while the cubes multiply the next.

    Only the simplest kernel, for 8-bit weights of moderate size, waits for the whole product.
    """
    _, n, k = problem.sizes
    return problem.is_grouped or problem.gemm.b_bits == 4 or k > 13696 or n > 32000


def _choice_for_split_a(problem: Problem, narrow: Problem) -> Choice:
    """Choose the kernel for `narrow`, which is the product of the split A and the narrow weights.

    In WeightQuantBatchMatmulV2 each core takes one range of columns, from each slab if there are several.
    """
    m, n, _ = narrow.sizes
    if problem.is_grouped:
        has_few_rows = problem.all_rows < 32 * grouped.count_groups(problem)
        is_wide = n >= 2048 and not problem.b_is_nk if problem.is_16_bit else has_few_rows
        return grouped.choice_with_width(narrow, 512 if is_wide else 256)
    if not problem.is_16_bit:
        return quantised.plain_choice(narrow)
    rows = align(m, EDGE)
    slab = min(n, 128 * problem.vector_cores) if _goes_by_slabs(problem) else n
    column_unit = {"kn": 256, "nk": 32, "nz": narrow.elements_in(32)}[problem.gemm.b_layout]
    share = align(ceil_div(slab, problem.cores), column_unit)
    columns = min(share, 256 if rows <= 128 else 128)
    tile = Tile(rows, columns, min(deepest_step(narrow, rows, columns), narrow.elements_in(128)))
    tiling = with_resident_a(narrow, Tiling(tile, 4 * tile.step, 4 * tile.step))
    return Choice(_title(problem), narrow.kernel_for(tiling), RowMajor(), share)


# Widening the weights


def _weight_elements(plan: Plan) -> int:
    """Count the weights that all the tiles load, however often that is."""
    items = plan.items
    return int(((items.col_end - items.col_begin) * (items.k_end - items.k_begin)).sum())


def _widening_through_workspace(problem: Problem) -> Operator:
    """Widen one slab of columns while the cubes multiply by the slab before it.

    GroupedMatmul mostly widens each tile's own weights, and then on one vector core for each cube core.
    """
    n, gemm = problem.gemm.n, problem.gemm
    choice, wide = plain_choice(problem), _with_wide_weights(problem)
    title = f"{_title(problem)}'s kernel that widens B in a workspace"
    choice = choice._replace(title=title, kernel=choice.kernel.replace(bypass=()))
    operator = choice.run_on(wide.gemm, problem.soc)
    plan = operator.plan
    if gemm.group_rows and (slots := max(1, _WORKSPACE_ELEMENTS // (n * gemm.k))) < len(gemm.group_rows):
        plan = replace(plan, b_slots=slots)
    elements = n * int(gemm.groups.depth[gemm.groups.rows > 0].sum())
    cores, slabs = problem.vector_cores, ceil_div(n, plan.kernel.tile_n * problem.cores) * gemm.batch
    if problem.is_grouped:
        slabs = most_tiles(plan)
        mean_rows = ceil_div(problem.all_rows, grouped.count_groups(problem))
        fills_cores = ceil_div(mean_rows, plan.kernel.tile_m) * ceil_div(n, 256) >= 0.4 * problem.cores
        if problem.is_16_bit and (problem.b_is_nk or not fills_cores):
            elements, cores = _weight_elements(plan), busy_cores(plan)
    else:
        slabs = max(slabs, min(most_tiles(plan), ceil_div(n, plan.kernel.tile_n)))
    widening = VectorPass(
        "widening B",
        "b",
        read_bytes=elements * gemm.b_bits // 8,
        written_bytes=problem.bytes_of(elements),
        cores=cores,
        turns=slabs,
        worked_bytes=_WIDENING_INSTRUCTIONS * 2 * elements,
    )
    after = [dequantising(problem, plan, 2)] if problem.scales_on_vectors else []
    return operator._replace(plan=plan, passes=(widening, *after))


def _choice_on_950(problem: Problem) -> Choice:
    """Use tiles 256 wide. Weights stored as nk, or as 4-bit NZ, are instead shared evenly among the cores."""
    (m, n, k), gemm, cores = problem.sizes, problem.gemm, problem.cores
    down = ceil_div(m, 256)
    rows, columns = align(ceil_div(m, down), EDGE), min(256, align(n, EDGE))
    is_shared = gemm.is_plain and (problem.b_is_nk or (problem.b_is_nz and gemm.b_bits == 4))
    if is_shared:
        across = max(1, cores // min(down, 4))
        columns = align(ceil_div(n, align(ceil_div(n, 256), across)), EDGE)
    if problem.b_is_nz:
        columns = align(columns, 256 // gemm.b_bits)
    tile = Tile(rows, columns, min(256, deepest_step(problem, rows, columns)))
    depth = floor_to(problem.elements_in(512), tile.step)
    # The vector cores have four slots for the narrow weights, and so load that far ahead.
    is_roomy = 4 * depth * (rows * gemm.input_bits + columns * gemm.b_bits) // 8 <= problem.soc.l1_size_bytes
    kernel = problem.kernel_for(Tiling(tile, depth, depth, buffers=4 if is_roomy else 2))
    bypasses_b = is_shared and down == 1 and k * gemm.b_bits % (8 * SECTOR_BYTES) == 0
    title = f"{_title(problem)}'s kernel that widens B on its way to L1"
    return Choice(title, problem.bypassing(kernel, b=bypasses_b), Aswt(WINDOW, 1, 1))


def _widening_into_l1(problem: Problem) -> Operator:
    """Simulate the vector cores' loads of B as the cube's own, and add their instructions beside them."""
    operator = _choice_on_950(problem).run_on(problem.gemm, problem.soc)
    plan = operator.plan
    widening = VectorPass(
        "widening B",
        "",
        read_bytes=0,
        written_bytes=0,
        cores=busy_cores(plan) * problem.soc.vectors_per_core,
        turns=most_tiles(plan) * ceil_div(problem.sizes[2], plan.kernel.tile_k),
        worked_bytes=_WIDENING_INSTRUCTIONS * problem.bytes_of(_weight_elements(plan)),
    )
    after = [dequantising(problem, plan, 2)] if problem.scales_on_vectors else []
    return operator._replace(passes=(widening, *after))
