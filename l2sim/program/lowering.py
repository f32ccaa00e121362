"""Lowers a GEMM's Plan to a Program. The package's docstring has a worked example.

`lower` allocates the tensors and finds the distinct sizes among the Plan's items. A ShapeBuilder makes the
loads, computes and store of each size, and each item gets its shape and its base addresses. The analytic
engine uses the same parts without making a whole Program, which is why many of them are public.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Ints, Kernel, align, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.problems.kernel import VECTOR
from l2sim.program.flow import joined, on_vector_cores, phase_without_items, table_of
from l2sim.program.program import (
    A_SLOT,
    B_SLOT,
    BOTH_SLOTS,
    COMPUTE,
    ITEM,
    NO_ITEM,
    READ,
    SHAPE,
    TRANSFER,
    UPDATE,
    WRITE,
    Phase,
    Pipeline,
    Program,
    Table,
)
from l2sim.program.sharing import count_sharers, mark_exclusive
from l2sim.program.tensors import COLUMN_VECTORS, OPERANDS, SIDES, WORKSPACE, C, Tensor, allocate, tensors_of
from l2sim.schedules.plan import Items, Plan

MAX_STEPS = 2**22
REDUCING = Pipeline(a_slots=2, b_slots=2, accumulators=2)  # Split-K's reduction is double-buffered.
_SLOTS = {None: 0, "a": A_SLOT, "b": B_SLOT}


class Steps(NamedTuple):
    """What an item of one size does, before it is joined with other sizes into a Phase's tables.

    Attributes:
        lead_loads: The loads that come first even when ShuffleK rotates the rest: the bias, C's scales and
            any resident strip.
        loads: The panels of A and B, in order along K.
        computes: One COMPUTE record for each `tile_k` of the depth.
        store: The one transfer that stores the result.
        loads_per_round: How many of `loads` make a *round*, which is the least depth that is whole panels of
            both A and B. ShuffleK rotates by whole rounds.
    """

    lead_loads: Table
    loads: Table
    computes: Table
    store: Table
    loads_per_round: int = 0


@dataclass(frozen=True)
class ShapeBuilder:
    """Builds the Steps of an item from its size, with offsets from the item's own base addresses."""

    gemm: Gemm
    kernel: Kernel
    tensors: dict[int, Tensor]
    slices: int
    cube_edge: int
    times_vectors: bool = False  # This is true if the chip says how fast its vector cores work.

    @classmethod
    def on(
        cls, soc: Soc, gemm: Gemm, kernel: Kernel, tensors: dict[int, Tensor], slices: int
    ) -> "ShapeBuilder":
        return cls(gemm, kernel, tensors, slices, soc.cube_edge, soc.times_vectors)

    def multiply(self, rows: int, columns: int, depth: int, holds_resident: bool = False) -> Steps:
        """Return the Steps that multiply one tile, or one K slice of it.

        With `holds_resident`, the item before has left the resident operand's strip in L1, so this one does
        not load it.
        """
        kernel = self.kernel
        lead = self._column_vectors(columns) if self.slices == 1 else []
        body = []
        loads_per_round = 0
        for name, length, panel_depth in (("a", rows, kernel.a_depth), ("b", columns, kernel.b_depth)):
            if name != kernel.resident:
                panels = self._panels(name, length, depth, panel_depth)
                body += panels
                loads_per_round += len(panels) * kernel.round_depth // panel_depth
            elif not holds_resident:
                lead += self._panels(name, length, depth, depth)
        loads = joined(body)
        # At each place along K, the kernel loads A, then B, and then their scales.
        loads = loads[np.lexsort((loads["operand"], loads["k_offset"]))]
        store = self._store(WORKSPACE if self.slices > 1 else C, rows, columns)
        return Steps(joined(lead), loads, self._computes(rows, columns, depth), store, loads_per_round)

    def reduce(self, rows: int, columns: int) -> Steps:
        """Return the Steps that add up one tile's partial results from the workspace, and store them as C.

        Every addition but the last is hidden behind the next load, so there is only one compute.
        """
        workspace = self.tensors[WORKSPACE]
        loads = self._transfers(WORKSPACE, rows, np.zeros(self.slices, np.int64), columns)
        loads["offset"] = np.arange(self.slices) * (workspace.size_bytes // self.slices)
        loads["opens"][0] = loads["closes"][-1] = BOTH_SLOTS
        compute = table_of(COMPUTE, 1, frees=BOTH_SLOTS)
        if self.times_vectors:
            compute["vector_bytes"] = rows * columns * ACCUMULATOR_BYTES
        return Steps(joined(self._column_vectors(columns)), loads, compute, self._store(C, rows, columns))

    def _transfers(self, operand: int, length: int, depth_begin: Ints, depth: Any) -> Table:
        """Return a load of `length` by `depth` elements of the operand from each place in `depth_begin`."""
        tensor = self.tensors[operand]
        table = np.zeros(len(depth_begin), TRANSFER)
        for column, value in tensor.rectangle(0, length, depth_begin, depth)._asdict().items():
            table[column] = value
        table["k_offset"], table["k_depth"] = depth_begin, depth
        table["operand"], table["kind"] = operand, READ
        table["bypass"] = OPERANDS[operand].lower() in self.kernel.bypass
        table["fractal"] = tensor.layout in ("fractal", "packed")
        return table

    def _panels(self, name: str, length: int, depth: int, panel_depth: int) -> list[Table]:
        """Return the loads that fill the L1 buffer "a" or "b", panel after panel.

        There is a table for each fused weight and for each tensor of scales, and each table has a row for
        each panel. The first table's load takes the panel's slot, and the last one's fills it.
        """
        begin = np.arange(0, depth, panel_depth)
        tables = []
        for operand in (operand for operand in SIDES[name] if operand in self.tensors):
            for weight in range(self.gemm.weights if name == "b" else 1):
                tables.append(self._transfers(operand, length, begin, np.minimum(panel_depth, depth - begin)))
                tables[-1]["offset"] += weight * self.tensors[operand].plane_bytes
        tables[0]["opens"] = tables[-1]["closes"] = _SLOTS[name]
        return tables

    def _column_vectors(self, columns: int) -> list[Table]:
        present = (operand for operand in COLUMN_VECTORS if operand in self.tensors)
        return [self._transfers(operand, 1, np.zeros(1, np.int64), columns) for operand in present]

    def _store(self, operand: int, rows: int, columns: int) -> Table:
        store = self._transfers(operand, rows, np.zeros(1, np.int64), columns)
        store["kind"] = UPDATE if operand == C and self.gemm.accumulate else WRITE
        return store

    def _computes(self, rows: int, columns: int, depth: int) -> Table:
        """Return a compute for each `tile_k` of the depth. The cube pads every side to its own edge."""
        kernel, bits = self.kernel, self.gemm.input_bits
        rows, columns = align(rows, self.cube_edge), align(columns, self.cube_edge) * self.gemm.weights
        begin = np.arange(0, depth, kernel.tile_k)
        end = np.minimum(begin + kernel.tile_k, depth)
        padded = padded_depth(end - begin, bits, self.cube_edge)
        table = np.zeros(len(begin), COMPUTE)
        table["steps"] = ceil_div(end - begin, kernel.step_depth)
        table["a_bytes"], table["b_bytes"] = rows * padded * bits // 8, columns * padded * bits // 8
        table["macs"] = rows * columns * padded
        # A compute frees an L1 slot if it ends that slot's panel. A resident strip is its item's to free.
        ended = (end % kernel.a_depth == 0) * A_SLOT | (end % kernel.b_depth == 0) * B_SLOT
        table["frees"] = np.where(end == depth, BOTH_SLOTS, ended) & ~_SLOTS[kernel.resident]
        return table


def padded_depth(depth: Any, bits: int, cube_edge: int) -> Any:
    """Round `depth` up to what the cube multiplies at once: as many bytes as `cube_edge` 16-bit elements."""
    return align(depth, max(1, cube_edge * 16 // bits))


def lower(plan: Plan, soc: Soc, start: int = 0, shared: dict[int, int] | None = None) -> Program:
    """Return the Plan's Program.

    `shared` has the addresses of any operands that an earlier launch has placed. The other tensors are
    allocated from the address `start`.
    """
    check_pipeline(plan)
    tensors = tensors_of(plan.gemm, plan.slices, plan.b_slots)
    unplaced = {operand: tensor for operand, tensor in tensors.items() if operand not in (shared or {})}
    addresses, end = allocate(unplaced, start, soc.line_size_bytes)
    addresses = {**addresses, **(shared or {})}
    builder = ShapeBuilder.on(soc, plan.gemm, plan.kernel, tensors, plan.slices)
    phases = [_multiplication(plan, builder, addresses, soc)]
    if plan.slices > 1:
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
    return Pipeline(
        a_slots=1 if kernel.resident == "a" else kernel.buffers,
        b_slots=1 if kernel.resident == "b" else kernel.buffers,
        l0_slots=min(kernel.l0_buffers, kernel.buffers),
        accumulators=kernel.accumulators,
        unit_flag=kernel.unit_flag,
        preload=kernel.preload,
        queued=plan.queued,
    )


def multiplying(phase: Phase, plan: Plan, soc: Soc) -> Phase:
    """Return the phase with the kernel's pipeline and stores, and with the rate of the chip's cube."""
    unrounded = plan.kernel.unrounded_stores and plan.slices == 1
    sums_bits = 8 * ACCUMULATOR_BYTES * plan.gemm.weights
    return replace(
        phase,
        pipeline=pipeline_of(plan),
        macs_per_cycle=soc.macs_per_cycle(plan.gemm.cube_dtype),
        sync_cycles=plan.kernel.sync_cycles,
        store_widening=sums_bits / plan.gemm.output_bits if unrounded else 1,
        stores_to_vectors=plan.kernel.finished_by == VECTOR and plan.slices == 1,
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


def _multiplication(plan: Plan, builder: ShapeBuilder, addresses: dict[int, int], soc: Soc) -> Phase:
    """Return the phase that multiplies the tiles, which is the only one unless K is split."""
    kernel, successors = plan.kernel, plan.successors()
    held, kept = holds_resident(plan, successors)
    bases = _bases(plan, builder.tensors, addresses)
    phase, steps = _phase(plan, builder.multiply, [*item_sizes(plan), held], bases, successors)
    phase.items["frees"] = np.where(kept, 0, _SLOTS[kernel.resident])
    first_round = first_rounds(plan)
    phase.items["load_rotation"] = first_round * steps[0].loads_per_round
    phase.items["compute_rotation"] = first_round * (kernel.round_depth // kernel.tile_k)
    if soc.memory_channels:
        phase.items["sharers"] = count_sharers(plan, first_round)
    if soc.memory_channels and not kernel.shuffle_k:
        waves = plan.waves()
        phase.items["crowd"] = np.bincount(waves)[waves]
    return multiplying(phase, plan, soc)


def reduction_phase(plan: Plan, builder: ShapeBuilder, addresses: dict[int, int], epilogue: int = 0) -> Phase:
    """Return the phase after split-K: the tiles are dealt out again, and each core adds up its tiles' slices.

    If the chip times its vector cores, they do this work, and then make `epilogue` more passes over each
    tile.
    """
    items = Items(*(column[plan.items.k_slice == 0] for column in plan.items))
    plan = replace(plan, items=items._replace(core=np.arange(len(items.core)) % plan.cores))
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


def phase_of_shapes(steps: list[Steps]) -> Phase:
    """Return a Phase with a shape for each of these Steps. The caller assigns its items."""
    shapes = np.zeros(len(steps), SHAPE)
    shapes["lead_loads"] = [len(shape.lead_loads) for shape in steps]
    shapes["loads"] = [len(shape.lead_loads) + len(shape.loads) for shape in steps]
    shapes["computes"] = [len(shape.computes) for shape in steps]
    shapes["store"] = np.cumsum(shapes["loads"] + 1) - 1
    shapes["first_load"] = shapes["store"] - shapes["loads"]
    shapes["first_compute"] = np.cumsum(shapes["computes"]) - shapes["computes"]
    transfers = joined([table for shape in steps for table in (shape.lead_loads, shape.loads, shape.store)])
    computes = joined([shape.computes for shape in steps], COMPUTE)
    return phase_without_items(transfers, computes, shapes)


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
