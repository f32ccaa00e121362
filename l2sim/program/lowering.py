"""Lowers a GEMM's Plan to a Program. The package's docstring has a worked example.

`lower` allocates the tensors and finds the distinct sizes among the Plan's items. shapes.py makes the
loads, computes and store of each size, and each item gets its shape and its base addresses. The analytic
engine uses the same parts without making a whole Program, which is why many of them are public.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.hardware import Soc
from l2sim.problems import Ints, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.problems.kernel import VECTOR
from l2sim.program.flow import on_vector_cores, table_of
from l2sim.program.k_splits import (
    PartBuilder,
    is_streamed,
    panels_kept,
    shared_items,
    tensors_of_plan,
    with_additions,
    workspace_slots,
)
from l2sim.program.program import (
    BOTH_SLOTS,
    ITEM,
    NO_ITEM,
    Phase,
    Pipeline,
    Program,
)
from l2sim.program.shapes import SLOTS, ShapeBuilder, Steps, phase_of_shapes
from l2sim.program.sharing import count_crowds, count_sharers, mark_exclusive
from l2sim.program.tensors import OPERANDS, SIDES, WORKSPACE, C, Tensor, allocate
from l2sim.schedules.plan import Items, Plan

MAX_STEPS = 2**22
REDUCING = Pipeline(a_slots=2, b_slots=2, accumulators=2)  # Split-K's reduction is double-buffered.


def lower(plan: Plan, soc: Soc, start: int = 0, shared: dict[int, int] | None = None) -> Program:
    """Return the Plan's Program.

    `shared` has the addresses of any operands that an earlier launch has placed. The other tensors are
    allocated from the address `start`.
    """
    check_pipeline(plan)
    tensors = tensors_of_plan(plan)
    unplaced = {operand: tensor for operand, tensor in tensors.items() if operand not in (shared or {})}
    addresses, end = allocate(unplaced, start, soc.line_size_bytes)
    addresses = {**addresses, **(shared or {})}
    builder = PartBuilder.on(soc, plan.gemm, plan.kernel, tensors, plan.slices)
    phases = [_multiplication(plan, builder, addresses, soc)]
    if is_streamed(plan):
        phases = [with_additions(phases[0], plan, builder, addresses[WORKSPACE], soc)]
    elif WORKSPACE in tensors:
        phases.append(reduction_phase(plan, builder, addresses, plan.kernel.epilogue_passes))
    for operand in tensors:
        mark_exclusive(phases, operand, soc.line_size_bytes)
    return Program(OPERANDS, tuple(phases), addresses, end)


def check_pipeline(plan: Plan) -> None:
    """Raise InputError for a Plan with no work, or with features that cannot go together."""
    if not len(plan):
        raise InputError("every group is empty, so there is nothing to compute")
    if plan.kernel.resident and plan.schedule.queued:
        raise InputError(
            f"resident is {plan.kernel.resident}, but under {plan.schedule} a core does not know its next "
            "tile; use a persistent schedule"
        )
    if plan.slices > 1 and plan.gemm.weights > 1:
        raise InputError(f"split_k is {plan.slices}, but fused weights need their whole sums; it must be 1")


def holds_resident(plan: Plan, successors: Ints) -> tuple[Ints, Ints]:
    """Return, for each item, whether it finds its resident strip in L1 and whether it leaves it there.

    A strip stays if the core's next item reads the same one. Both arrays are zero if no operand is resident.
    """
    items = plan.items
    held, kept = np.zeros((2, len(plan)), np.int64)
    if plan.kernel.resident:
        rows, columns = (items.row_begin, items.row_end), (items.col_begin, items.col_end)
        span = rows if plan.kernel.resident == "a" else columns
        strip = np.stack([items.group, items.k_begin, *span])
        kept[:] = (successors != NO_ITEM) & (strip == strip[:, successors]).all(axis=0)
        held[successors[kept == 1]] = 1
    return held, kept


def pipeline_of(plan: Plan) -> Pipeline:
    kernel = plan.kernel
    a_stages, b_stages = kernel.l1_stages
    return Pipeline(
        a_slots=1 if kernel.resident == "a" else a_stages,
        b_slots=1 if kernel.resident == "b" else b_stages,
        l0_slots=min(kernel.l0_stages),
        accumulators=kernel.accumulators,
        unit_flag=kernel.unit_flag,
        preload=kernel.preload,
        queued=plan.queued,
    )


def multiplying(phase: Phase, plan: Plan, soc: Soc) -> Phase:
    """Return the phase with the kernel's pipeline and stores, and with the rate of the chip's cube."""
    stores_c = plan.slices == 1 and (not plan.cuts_k or (is_streamed(plan) and plan.tiles > plan.cores))
    unrounded = plan.kernel.unrounded_stores and stores_c
    sums_bits = 8 * ACCUMULATOR_BYTES * plan.gemm.weights
    return replace(
        phase,
        pipeline=pipeline_of(plan),
        macs_per_cycle=soc.macs_per_cycle(plan.gemm.cube_dtype),
        sync_cycles=plan.kernel.sync_cycles,
        store_widening=sums_bits / plan.gemm.output_bits if unrounded else 1,
        stores_to_vectors=plan.kernel.finished_by == VECTOR and stores_c,
    )


def item_sizes(plan: Plan) -> list[Ints]:
    """Return three arrays, with the rows, the columns and the depth of each item."""
    items, tile_k = plan.items, plan.kernel.tile_k
    depth = items.k_end - items.k_begin
    if ceil_div(np.unique(depth), tile_k).sum() > MAX_STEPS:
        raise InputError(f"K in panels of {tile_k} makes more than {MAX_STEPS:,} steps, the limit")
    return [items.row_end - items.row_begin, items.col_end - items.col_begin, depth]


def first_rounds(plan: Plan) -> Ints | int:
    """Return the round of K at which each item starts. That is 0, except under ShuffleK."""
    items, kernel = plan.items, plan.kernel
    return items.core % ceil_div(items.k_end - items.k_begin, kernel.round_depth) if kernel.shuffle_k else 0


def item_shapes(
    plan: Plan, builder: PartBuilder, soc: Soc, successors: Ints
) -> tuple[Callable[..., Steps], list[Ints], Ints]:
    """Return the function that builds an item's Steps, and a column for each of its arguments.

    The third result has the L1 buffers that each item frees only at its end.
    """
    sizes, is_first = item_sizes(plan), 1 * (plan.items.k_begin == 0)
    if is_streamed(plan):
        is_shared = np.zeros_like(is_first)
        is_shared[shared_items(plan)] = 1
        return builder.streamed, [*sizes, is_first, is_shared], 0 * is_first
    if plan.cuts_k:
        held, kept = panels_kept(plan, successors)
        return partial(builder.on_one_core, soc), [*sizes, is_first, held], BOTH_SLOTS & ~kept
    held, kept = holds_resident(plan, successors)
    return builder.multiply, [*sizes, held], np.where(kept, 0, SLOTS[plan.kernel.resident])


def _multiplication(plan: Plan, builder: PartBuilder, addresses: dict[int, int], soc: Soc) -> Phase:
    """Return the phase that multiplies the tiles, which is the only one unless K is split."""
    kernel, successors, tensors = plan.kernel, plan.successors(), builder.tensors
    build, sizes, frees = item_shapes(plan, builder, soc, successors)
    bases = _bases(plan, tensors, addresses)
    if is_streamed(plan):
        bases[:, WORKSPACE] = addresses[WORKSPACE]
        bases[shared_items(plan), WORKSPACE] += workspace_slots(plan) * tensors[WORKSPACE].plane_bytes
    phase, steps = _phase(plan, build, sizes, bases, successors)
    phase.items["frees"] = frees
    first_round = first_rounds(plan)
    phase.items["load_rotation"] = first_round * steps[0].loads_per_round
    phase.items["compute_rotation"] = first_round * (kernel.round_depth // kernel.tile_k)
    if soc.memory_channels:
        phase.items["sharers"] = count_sharers(plan, first_round)
    if soc.memory_channels and not kernel.shuffle_k:
        phase.items["crowd"] = count_crowds(plan)
    return multiplying(phase, plan, soc)


def dealt_again(plan: Plan) -> Plan:
    """Return the Plan with one item for each tile, however K was cut, and with those dealt out in turn."""
    is_first = plan.items.k_begin == 0 if plan.cuts_k else plan.items.k_slice == 0
    items = Items(*(column[is_first] for column in plan.items))
    return replace(plan, items=items._replace(core=np.arange(len(items.core)) % plan.cores))


def reduction_phase(plan: Plan, builder: ShapeBuilder, addresses: dict[int, int], epilogue: int = 0) -> Phase:
    """Return the phase after split-K: the tiles are dealt out again, and each core adds up its tiles' slices.

    If the chip times its vector cores, they do this work, and then make `epilogue` more passes over each
    tile.
    """
    plan = dealt_again(plan)
    bases = _bases(plan, builder.tensors, addresses)
    phase, _ = _phase(plan, builder.reduce, item_sizes(plan)[:2], bases, plan.successors())
    if builder.times_vectors:
        return on_vector_cores(phase, epilogue)
    return replace(phase, pipeline=REDUCING)


def distinct_rows(columns: list[Ints]) -> tuple[Ints, Ints]:
    """Number the distinct rows of a table, which is given as a list of columns.

    Return the first place of each distinct row, and the number of every row. For example, the one column
    [128, 128, 64] gives [2, 0] and [1, 1, 0], since distinct rows are numbered in rising order.
    """
    label = np.zeros(len(columns[0]), np.int64)
    first = label[:1]
    for column in columns:
        if (low := column.min()) != (high := column.max()):
            combined = label * (high - low + 1) + column - low
            _, first, label = np.unique(combined, return_index=True, return_inverse=True)
    return first, label


def _phase(
    plan: Plan, build: Callable[..., Steps], sizes: list[Ints], bases: Ints, successors: Ints
) -> tuple[Phase, list[Steps]]:
    """Return a Phase of the Plan's items, and the Steps of each of its shapes.

    `sizes` has a column for each argument of `build`, which is called once for each distinct row.
    """
    examples, shape_of_item = distinct_rows(sizes)
    steps = [build(*(int(column[example]) for column in sizes)) for example in examples]
    return with_items(phase_of_shapes(steps), plan, shape_of_item, bases, successors), steps


def with_items(phase: Phase, plan: Plan, shape_of_item: Ints, bases: Ints, successors: Ints) -> Phase:
    """Return the phase with one item for each of the Plan's, each with its shape, bases and successor."""
    items = table_of(ITEM, len(plan), shape_index=shape_of_item, successor=successors)
    first_items = np.full(plan.cores, len(plan))
    np.minimum.at(first_items, plan.items.core, np.arange(len(plan)))
    first_items[first_items == len(plan)] = NO_ITEM
    return replace(phase, items=items, bases=bases, first_items=first_items)


def corner_of(plan: Plan, tensors: dict[int, Tensor], operand: int) -> tuple[Ints, tuple[Any, ...]]:
    """Return where each item lies in an operand: its plane, and the arguments of `Tensor.rectangle`."""
    items = plan.items
    rows = items.row_begin, items.row_end - items.row_begin
    columns = items.col_begin, items.col_end - items.col_begin
    depth = items.k_begin, items.k_end - items.k_begin
    # A tensor that all groups share has one plane, or one for each weight or slice.
    planes = tensors[C if operand == WORKSPACE else operand].planes
    if operand in SIDES["a"]:
        return items.group % planes, (*rows, *depth)
    if operand in SIDES["b"]:
        return items.group * plan.gemm.weights % planes, (*columns, *depth)
    if operand == C:
        return items.group % planes, (*rows, *columns)
    if operand == WORKSPACE:
        return items.group % planes + items.k_slice * planes, (*rows, *columns)
    return items.group % planes, (0, 1, *columns)


def _bases(plan: Plan, tensors: dict[int, Tensor], addresses: dict[int, int]) -> Ints:
    """Return the base address of each [item, operand]."""
    bases = np.zeros((len(plan), max(tensors) + 1), np.int64)
    for operand, tensor in tensors.items():
        plane, corner = corner_of(plan, tensors, operand)
        bases[:, operand] = addresses[operand] + plane * tensor.plane_bytes + tensor.rectangle(*corner).offset
    return bases
