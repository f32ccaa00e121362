"""Lowers the parts of tiles that stream-K and split-K on one core make, and adds up their sums.

Under stream-K, each core has two tiles' room in a workspace, because its run of panels may cross from one
tile into the next. The cores that worked on a tile then share its rows. Their vector cores load those rows of
every part, add them and store C. That starts once all the parts are stored, and goes on beside the cubes.
CATLASS deals out the rows in several turns if they overflow UB, and here a core takes its rows at once.

Under split-K on one core, an item is one panel of one tile. The first stores its sums, and the others add
theirs atomically. Any pieces of the tile pass through L0C in turn, and are timed as one store. CATLASS
converts the finished sums row by row, and here that pass goes tile by tile.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Ints, Kernel, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.problems.kernel import sub_tile
from l2sim.program.flow import flow_of, joined, operations_of, table_of
from l2sim.program.program import (
    A_SLOT,
    B_SLOT,
    BOTH_SLOTS,
    COMPUTE,
    ITEM,
    NO_ITEM,
    OPERATION,
    PIPE_COUNT,
    SHAPE,
    UPDATE,
    VECTOR,
    VECTOR_LOAD,
    VECTOR_STORE,
    Flow,
    Phase,
    Table,
)
from l2sim.program.shapes import ShapeBuilder, Steps, phase_of_shapes
from l2sim.program.tensors import SIDES, WORKSPACE, C, Tensor, tensors_of
from l2sim.schedules.k_splits import StreamK
from l2sim.schedules.plan import Plan

_SLOTS_PER_CORE = 2
_UNLIMITED = 2**30  # With so many staging slots, no store waits for the vector cores.


def tensors_of_plan(plan: Plan) -> dict[int, Tensor]:
    """Return the Plan's tensors, with the workspace that its way of cutting K needs."""
    gemm, kernel, bits = plan.gemm, plan.kernel, 8 * ACCUMULATOR_BYTES
    tensors = tensors_of(gemm, plan.slices, plan.b_slots)
    if is_streamed(plan):
        slots = _SLOTS_PER_CORE * plan.cores
        tensors[WORKSPACE] = Tensor("length", kernel.tile_m, kernel.tile_n, bits, slots, kernel.tile_n)
    elif plan.cuts_k and gemm.output_dtype != ("int32" if gemm.cube_dtype.startswith("int") else "fp32"):
        tensors[WORKSPACE] = Tensor("length", gemm.m, gemm.n, bits, 1, gemm.n)
    return tensors


def is_streamed(plan: Plan) -> bool:
    """Return whether the Plan shares some tiles among cores by stream-K."""
    return plan.cuts_k and isinstance(plan.schedule, StreamK)


def shared_items(plan: Plan) -> slice:
    """Return where stream-K's shared parts stand among the items: just before the last round of tiles."""
    whole = plan.tiles - plan.tiles % plan.cores
    first = max(0, whole - plan.cores)
    return slice(first, first + len(plan) - whole)


def workspace_slots(plan: Plan) -> Ints:
    """Return the tile of the workspace in which each of stream-K's shared parts is stored."""
    cores = plan.items.core[shared_items(plan)]
    slots: Ints = cores * _SLOTS_PER_CORE + (np.diff(cores, prepend=-1) == 0)
    return slots


def panels_kept(plan: Plan, successors: Ints) -> tuple[Ints, Ints]:
    """Return, for each item on one core, the L1 buffers whose panel it finds there, and those it leaves."""
    items, has_next = plan.items, successors != NO_ITEM
    stays = has_next & (items.k_begin == items.k_begin[successors])
    kept = stays * (A_SLOT * (items.m == items.m[successors]) | B_SLOT * (items.n == items.n[successors]))
    held = np.zeros_like(kept)
    held[successors[has_next]] = kept[has_next]
    return held, kept


@dataclass(frozen=True)
class PartBuilder(ShapeBuilder):
    """Builds the Steps of a part of a tile. Only a tile's first part loads the bias and C's scales."""

    def streamed(self, rows: int, columns: int, depth: int, is_first: bool, is_shared: bool) -> Steps:
        """Return the Steps of a whole tile of stream-K, or of a part that goes to the workspace."""
        steps = self._part(rows, columns, depth, is_first)
        return steps._replace(store=self._store(WORKSPACE, rows, columns)) if is_shared else steps

    def on_one_core(self, soc: Soc, rows: int, columns: int, depth: int, is_first: bool, held: int) -> Steps:
        """Return the Steps of one panel of a tile. `held` names the L1 buffers that it need not load."""
        is_converted = WORKSPACE in self.tensors  # The pass that converts the sums loads any bias.
        steps = self._part(rows, columns, depth, is_first and not is_converted)
        loads = steps.loads
        buffers = np.where(np.isin(loads["operand"], SIDES["a"]), A_SLOT, B_SLOT)
        order = np.flatnonzero(buffers & ~held)
        if single_buffer(self.kernel) == "a":  # It cannot be refilled until the multiply before has ended.
            order = order[np.argsort(buffers[order] == A_SLOT, kind="stable")]
        computes, (piece_rows, piece_columns) = steps.computes, sub_tile(self.gemm, self.kernel, soc)
        down, across = ceil_div(rows, piece_rows), ceil_div(columns, piece_columns)
        for column, times in (("a_bytes", across), ("b_bytes", down), ("steps", down * across), ("frees", 0)):
            computes[column] *= times
        store = self._store(WORKSPACE if is_converted else C, rows, columns)
        if not is_first:
            store["kind"] = UPDATE
        return Steps(steps.lead_loads, loads[order], computes, store)

    def adding(self, rows: int, columns: int, slots: Ints) -> Steps:
        """Return the Steps that add up these rows of the workspace's `slots`, and store them as C."""
        loads = self._transfers(WORKSPACE, rows, 0 * slots, columns)
        loads["offset"] = slots * self.tensors[WORKSPACE].plane_bytes
        loads["opens"][0] = loads["closes"][-1] = BOTH_SLOTS
        # Each part but the first takes one instruction to add, and one more converts the sums.
        passed_bytes = len(slots) * rows * columns * ACCUMULATOR_BYTES * self.times_vectors
        compute = table_of(COMPUTE, 1, frees=BOTH_SLOTS, vector_bytes=passed_bytes)
        return Steps(loads[:0], loads, compute, self._store(C, rows, columns))

    def _part(self, rows: int, columns: int, depth: int, is_first: bool) -> Steps:
        steps = self.multiply(rows, columns, depth)
        return steps if is_first else steps._replace(lead_loads=steps.lead_loads[:0])


def single_buffer(kernel: Kernel) -> str | None:
    """Return "a" or "b" if that input has one buffer in L1 and the other input has more."""
    a_stages, b_stages = kernel.l1_stages
    return "a" if a_stages == 1 < b_stages else "b" if b_stages == 1 < a_stages else None


class Share(NamedTuple):
    """The rows of a tile that one core adds up under stream-K.

    Attributes:
        item: The core's last part of the tile, as an index into the Plan's items.
        first_row: Where the rows begin within the tile.
        parts: All the parts of the tile, as indices into the shared parts.
    """

    item: int
    first_row: int
    rows: int
    columns: int
    parts: Ints


def shares_of(plan: Plan, soc: Soc) -> list[Share]:
    """Return each core's share of stream-K's additions. A core helps with the last tile that it worked on."""
    shared, items, vectors = shared_items(plan), plan.items, max(1, soc.vectors_per_core)
    is_last_on_core = np.diff(items.core[shared], append=-1) != 0
    shares = []
    for parts in np.split(np.arange(len(is_last_on_core)), np.flatnonzero(items.k_begin[shared] == 0)[1:]):
        helpers = (shared.start + parts[is_last_on_core[parts]]).tolist()
        rows = int(items.row_end[helpers[0]] - items.row_begin[helpers[0]])
        columns = int(items.col_end[helpers[0]] - items.col_begin[helpers[0]])
        each = vectors * ceil_div(rows, vectors * len(helpers))
        shares += [
            Share(item, first_row, min(each, rows - first_row), columns, parts)
            for item, first_row in zip(helpers, range(0, rows, each), strict=False)
        ]
    return shares


def adding_phase(plan: Plan, builder: PartBuilder, shares: list[Share]) -> Phase:
    """Return a Phase with a shape for each of these shares, and no items."""
    slots = workspace_slots(plan)
    return phase_of_shapes(
        [builder.adding(share.rows, share.columns, slots[share.parts]) for share in shares]
    )


def with_additions(phase: Phase, plan: Plan, builder: PartBuilder, workspace_address: int, soc: Soc) -> Phase:
    """Return stream-K's multiplying phase, with further items in which the vector cores add up the parts."""
    shares = shares_of(plan, soc)
    adding, numbers = adding_phase(plan, builder, shares), np.arange(len(shares))
    owners, first_rows = (np.array(column) for column in list(zip(*shares, strict=True))[:2])
    shapes = adding.shapes.copy()
    for column in ("first_load", "store"):
        shapes[column] += len(phase.transfers)
    flow = _adding_flow(shapes, len(phase.shapes), len(phase.computes))
    shapes["loads"] = shapes["computes"] = 0  # The pipeline takes no part in them.

    bases = phase.bases[owners]
    bases[:, WORKSPACE] = workspace_address
    for operand in (WORKSPACE, C):
        bases[:, operand] += builder.tensors[operand].rectangle(first_rows, 1, 0, 1).offset
    added = table_of(ITEM, len(shares), shape_index=len(phase.shapes) + numbers, successor=NO_ITEM)
    added["sharers"] = 1
    items = joined([phase.items, added], ITEM)
    items["is_awaited"][shared_items(plan)] = True
    flow_items = np.full(plan.cores, NO_ITEM)
    flow_items[plan.items.core[owners]] = len(plan) + numbers
    return replace(
        phase,
        pipeline=phase.pipeline._replace(staging_slots=_UNLIMITED),
        transfers=joined([phase.transfers, adding.transfers]),
        computes=joined([phase.computes, adding.computes], COMPUTE),
        shapes=joined([phase.shapes, shapes], SHAPE),
        items=items,
        bases=np.concatenate([phase.bases, bases]),
        flow=flow,
        flow_items=flow_items,
        tasks=np.append(np.arange(len(plan)), owners)[:, None],
    )


def _adding_flow(shapes: Table, first_shape: int, first_compute: int) -> Flow:
    """Return the Flow in which each of these shapes loads, adds and stores. Earlier shapes have no part."""
    numbers = np.arange(len(shapes))
    transfers = np.arange(shapes["first_load"][0], shapes["store"][-1])
    by_pipe = {
        VECTOR_LOAD: operations_of(np.setdiff1d(transfers, shapes["store"]), (VECTOR, 0)),
        VECTOR: operations_of(first_compute + numbers, (VECTOR_LOAD, shapes["loads"])),
        VECTOR_STORE: operations_of(shapes["store"], (VECTOR, 1)),
    }
    queues = [
        numbers.repeat(shapes["loads"] if pipe == VECTOR_LOAD else 1) * PIPE_COUNT + pipe for pipe in by_pipe
    ]
    flow = flow_of(joined(list(by_pipe.values()), OPERATION), np.concatenate(queues))
    return Flow(flow.operations, *(np.pad(table, ((first_shape, 0), (0, 0))) for table in flow[1:]))
