"""Lowers attention's tasks, in a Plan's order, to a Program.

A task walks K and V in *steps*, and each step in *blocks*. For each block, the cube multiplies Q by K to make
the scores, S. The vector cores take their softmax, P. The cube multiplies P by V, and after a step's last
block it has a partial O, which the vector cores add to the output:

    Q K^T (cube) --S--> softmax (vector) --P--> P V (cube) --partial O--> update of O (vector)

S, P and the partial O go through L2, in rings that belong to the core. On a chip with `direct_vector_path`
they stay on the core instead, except for a partial O that is too large for UB.

An indexer stops after the scores. Before attention over selected tokens, the vector cores may gather each
block's tokens into another ring, from which the cube then loads them.

An item of the Program is one run of that pipeline, from empty to empty. It has one task, or several of a
core's tasks in a row if the kernel `overlaps_tasks`. Each stage above is a step of a FlowBuilder, which is a
smaller thing than a step of the walk.

For example, S, P and the partial O make up about three quarters of the bytes that a long prefill moves on A2.
On the 950, the direct copies and the reading of the mask are taken to hide behind the arithmetic. Wide heads
lose that advantage. Outside MLA, a partial O of over 128 x 128 elements goes through L2, and with heads wider
than 256 the running sum of O does too.

An indexer's sorting is taken to cost as much as the fixed part of one step of the softmax. Converting a
quantised KV cache is not timed, and there is no backward pass.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.hardware import Soc
from l2sim.problems import Ints, align, ceil_div
from l2sim.problems.attention import Attention
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.program.attention_layout import (
    GATHERED,
    MASK,
    OPERANDS,
    OUT,
    PARTIAL,
    SPLIT,
    AttentionMemory,
    K,
    P,
    Q,
    S,
    V,
)
from l2sim.program.attention_tasks import AttentionTasks, Tasks
from l2sim.program.flow import ON_CUBE, ON_VECTOR, FlowBuilder, runs, table_of
from l2sim.program.lowering import distinct_rows, with_items
from l2sim.program.program import READ, TRANSFER, WRITE, Phase, Pipeline, Program, Table
from l2sim.program.shapes import padded_depth
from l2sim.program.sharing import mark_exclusive
from l2sim.program.tensors import allocate_bytes
from l2sim.schedules.plan import Items, Plan
from l2sim.schedules.schedule import positions_in_runs
from l2sim.schedules.tasks import Sawtooth

# This limits the blocks of all distinct shapes. It is enough for 131,072 causal tokens, walked both ways.
MAX_BLOCKS = 2**20 + 2**12
# Overlapping tasks are joined until an item has about this many blocks. Filling and draining the pipeline
# then costs about 1%, and items still repeat, which keeps the Program small. A task's place must fit a byte.
_ITEM_BLOCKS = 256
_INDEXER_PASSES = 2  # The scores of each head are weighted, and added up.
_CHUNK_ELEMENTS = 8192  # One vector core holds so many elements at a time, in CANN's and CATLASS's kernels.


class _Passes(NamedTuple):
    """The vector cores' work in each stage, counted in simple passes over 32-bit data."""

    softmax: int
    mask: int
    update: int
    final: int


# These are from TileSim's table for the 910B1. The softmax scales (1), finds each row's maximum (1),
# subtracts it (2), exponentiates (2), sums (1) and rounds (1). A mask is widened, scaled and added (4).
# An update multiplies and adds (4), and the last one also divides and rounds (5).
_IN_BUFFER = _Passes(softmax=8, mask=4, update=4, final=5)
# Chips with the direct path work in registers, so each instruction is counted once, as in CATLASS's example
# 49. One instruction subtracts and exponentiates, and one selects by the mask.
_IN_REGISTERS = _Passes(softmax=5, mask=1, update=2, final=2)


class _Members(NamedTuple):
    """A table of the tasks that make up each shape, in the order that they run. Each is called a *member*.

    Attributes:
        shape: The shape that the member belongs to.
        place: Its place among that shape's members.
        tasks: Its sizes, which are those of its task in the first item that has this shape.
        backwards: Whether it walks K and V from the end, as every other wave does under `sawtooth`.
        offsets: The bytes from the item's bases to the task's first byte, by [member, operand].
    """

    shape: Ints
    place: Ints
    tasks: Tasks
    backwards: Ints
    offsets: Ints

    def placed(self, transfers: Table, member: Ints) -> Table:
        """Move transfers that count from a task's own first byte to where that task lies in its item."""
        transfers["offset"] += self.offsets[member, transfers["operand"]]
        transfers["task"] = self.place[member]
        return transfers


class _Blocks(NamedTuple):
    """A table of every block of every shape, in the order that they are walked.

    Attributes:
        member: The member that walks the block.
        rows: That member's rows of Q.
        first_token: Where the block begins in K and V, counted from the task's first token.
        tokens: The block's number of tokens.
        masked: Whether its scores need a mask.
        step: Its step of the walk, counted from the start of the item.
        place: Its place in that step.
        ends_step: Whether it is that step's last block.
    """

    member: Ints
    rows: Ints
    first_token: Ints
    tokens: Ints
    masked: Table
    step: Ints
    place: Ints
    ends_step: Table


class _Walk(NamedTuple):
    """A Flow that is being built, with the blocks and the members that it describes."""

    builder: FlowBuilder
    blocks: _Blocks
    members: _Members


@dataclass(frozen=True)
class AttentionLowering:
    """Makes the Program of these tasks. Each item of `plan` is one task, or one part of a split task."""

    tasks: AttentionTasks
    plan: Plan

    @property
    def work(self) -> Attention:
        return self.tasks.work

    @property
    def soc(self) -> Soc:
        return self.tasks.soc

    @property
    def distinct_blocks(self) -> int:
        """The number of blocks in all the Program's shapes, which sets its size."""
        return int(ceil_div(self._items[0].tasks.tokens, self.work.kernel.kv_block).sum())

    def program(self) -> Program:
        members, shape_of_item, bases, tasks_of_item = self._items
        addresses, end = allocate_bytes(self._memory.sizes(), 0, self.soc.line_size_bytes)
        starts, plan = np.array(list(addresses.values())), self._plan_of(tasks_of_item[:, 0])
        phase = replace(
            with_items(self._walking_phase(members), plan, shape_of_item, bases + starts, plan.successors()),
            pipeline=Pipeline(queued=plan.queued),
            macs_per_cycle=self.soc.macs_per_cycle(self.work.dtype),
            tasks=tasks_of_item,
        )
        phases = [phase, self._merging_phase(starts)] if self.tasks.is_split else [phase]
        for operand in addresses:
            mark_exclusive(phases, operand, self.soc.line_size_bytes)
        return Program(OPERANDS, tuple(phases), addresses, end)

    def _plan_of(self, chosen: Any) -> Plan:
        """Return the Plan with only the chosen tasks."""
        return replace(self.plan, items=Items(*(column[chosen] for column in self.plan.items)))

    @cached_property
    def _memory(self) -> AttentionMemory:
        return AttentionMemory(self.tasks, self.plan)

    @cached_property
    def _items(self) -> tuple[_Members, Ints, Ints, Ints]:
        """The members of all shapes; and for each item its shape, its bases and its tasks.

        An item's tasks are numbered as in the Plan, and padded with -1 as in `Phase.tasks`.
        """
        plan, tasks = self.plan, self._memory.planned
        item, place = self._items_of_tasks()
        tasks_of_item = np.full((item.max() + 1, place.max() + 1), -1)
        tasks_of_item[item, place] = np.arange(len(plan))
        is_padding = tasks_of_item < 0

        # An item's base is the least row of its tasks plus their least offset along a row. No offset from
        # that base then wraps round the end of a row.
        corners = self._memory.corners
        corners_by_item = np.where(is_padding[..., None], corners.max(), corners[:, tasks_of_item])
        bases = corners_by_item.min(axis=2).sum(axis=0)
        offsets = corners.sum(axis=0) - bases[item]
        offsets[tasks.parts == 1, SPLIT] = 0

        # Tasks are of one kind if they have the same sizes and offsets. Items have one shape if they have the
        # same kinds of task in the same order.
        backwards = plan.waves() % 2 * isinstance(plan.schedule, Sawtooth)
        sizes = [tasks.queries, tasks.heads, tasks.tokens, tasks.causal_mask_begin, tasks.parts, backwards]
        sizes += [tasks.distant_tokens, tasks.skipped_tokens, tasks.lower_mask_end]
        _, kinds = distinct_rows([*sizes, *offsets[:, [Q, K, V, OUT, SPLIT]].T])
        kinds_of_item = np.where(is_padding, 0, kinds[tasks_of_item] + 1)
        examples, shape_of_item = distinct_rows(list(kinds_of_item.T))

        shape, place = np.nonzero(~is_padding[examples])
        chosen = tasks_of_item[examples[shape], place]
        members = _Members(shape, place, tasks.take(chosen), backwards[chosen], offsets[chosen])
        return members, shape_of_item, bases, tasks_of_item

    def _items_of_tasks(self) -> tuple[Ints, Ints]:
        """Return the item that each task belongs to, and the task's place in that item.

        A core that takes its tasks from a queue does not know its next one, so it cannot overlap them.
        """
        plan, kernel = self.plan, self.work.kernel
        if plan.queued or not kernel.overlaps_tasks:
            return np.arange(len(plan)), np.zeros(len(plan), np.int64)
        by_core = np.argsort(plan.items.core, kind="stable")
        cores = plan.items.core[by_core]
        blocks = ceil_div(self._memory.planned.tokens[by_core], kernel.kv_block)
        # A new item begins with each core, and whenever the core has walked another _ITEM_BLOCKS blocks.
        blocks_before = np.cumsum(blocks) - blocks
        stretch = (blocks_before - blocks_before[np.searchsorted(cores, cores)]) // _ITEM_BLOCKS
        begins_item = (np.diff(cores, prepend=-1) != 0) | (np.diff(stretch, prepend=-1) != 0)
        # Items are numbered in the order that their first tasks have in the Plan.
        item_numbers = np.argsort(np.argsort(by_core[begins_item]))
        item, place = np.empty((2, len(plan)), np.int64)
        item[by_core] = item_numbers[np.cumsum(begins_item) - 1]
        place[by_core] = positions_in_runs(np.diff(np.flatnonzero(begins_item), append=len(plan)))
        return item, place

    def _blocks(self, members: _Members) -> _Blocks:
        """Cut each member's walk into blocks, and group the blocks into steps."""
        kernel, tasks = self.work.kernel, members.tasks
        counts, per_step = ceil_div(tasks.tokens, kernel.kv_block), kernel.kv_step // kernel.kv_block
        if counts.sum() > MAX_BLOCKS:
            raise InputError(
                f"the distinct tasks have {counts.sum():,} blocks of K and V; the limit is {MAX_BLOCKS:,}. "
                "Give fewer tokens, fewer different lengths, or a larger kernel.kv_block"
            )
        member, walked = np.repeat(np.arange(len(counts)), counts), positions_in_runs(counts)
        count, backwards, shape = counts[member], members.backwards[member], members.shape[member]
        block = np.where(backwards, count - 1 - walked, walked)
        first_causal = ceil_div(tasks.causal_mask_begin, kernel.kv_block)[member]

        # With `diagonal_step`, a new step begins where the walk enters or leaves the causal mask.
        cut = np.where(backwards, count - first_causal, first_causal) * kernel.diagonal_step
        unused_places = (walked >= cut) * (align(cut, per_step) - cut)
        place = (walked + unused_places) % per_step
        step = np.cumsum(place == 0)
        step -= step[np.searchsorted(shape, shape)]

        begin, distant = block * kernel.kv_block, tasks.distant_tokens[member]
        is_recent = begin >= distant
        tokens = np.minimum(kernel.kv_block, np.where(is_recent, tasks.tokens[member], distant) - begin)
        first_token = begin + tasks.skipped_tokens[member] * is_recent
        masked = (block >= first_causal) | (is_recent & (begin < tasks.lower_mask_end[member]))
        ends_step = np.append(place[1:] == 0, True)
        return _Blocks(member, tasks.rows[member], first_token, tokens, masked, step, place, ends_step)

    def _walking_phase(self, members: _Members) -> Phase:
        """Return the phase in which the tasks walk K and V. The caller assigns its items."""
        work, kernel, blocks, tasks = self.work, self.work.kernel, self._blocks(members), members.tasks
        walk = _Walk(FlowBuilder(kernel.l1_blocks), blocks, members)
        builder, shape = walk.builder, members.shape[blocks.member]
        is_first, is_last = np.diff(blocks.member, prepend=-1) > 0, np.diff(blocks.member, append=-1) != 0
        # Each unit has an early stage (Q K^T, or the softmax) and a late one (P V, or the update), which
        # follows `lead` bursts behind. Even orders are for the early stages and odd ones for the late. Blocks
        # with the same order run as they are listed.
        early = 2 * (blocks.step // kernel.burst)
        late = early + 2 * kernel.lead + 1

        # The cube multiplies Q by each block of K.
        idle = is_first * kernel.task_cycles
        product = self._cube_work(blocks.rows, blocks.tokens, work.head_dim)
        qk = builder.steps(ON_CUBE, shape, early, idle_cycles=idle, **product)
        builder.copies(qk[is_first], members.placed(self._query_tiles(Q, tasks), blocks.member[is_first]))
        if GATHERED in self._memory.ring_pieces:
            gathering = builder.steps(ON_VECTOR, shape, early - 2)
            self._load_blocks(walk, K, gathering)
            self._hand_over(walk, GATHERED, blocks.tokens * work.token_bytes, gathering, qk)
        else:
            self._load_blocks(walk, K, qk)

        # The vector cores take the softmax. An indexer of 8 bits has already added up its heads on the cube,
        # so it hands over only one row of scores for each query.
        sums_heads = work.indexer and work.element_bytes == 1
        scores = (tasks.queries[blocks.member] if sums_heads else blocks.rows) * blocks.tokens
        step_is_masked = np.logical_or.reduceat(blocks.masked, np.flatnonzero(blocks.place == 0))
        idle = np.zeros(len(shape))
        idle[blocks.ends_step] = kernel.softmax_cycles + kernel.mask_cycles * step_is_masked
        passes = _INDEXER_PASSES if work.indexer else self._passes.softmax + self._passes.mask * blocks.masked
        softmax = builder.steps(ON_VECTOR, shape, early, **self._vector_work(scores, passes, idle))
        self._hand_over(walk, S, scores * kernel.sum_bytes, qk, softmax)
        if work.indexer:
            last_steps = softmax[is_last]
        else:
            last_steps = self._weigh_values(walk, softmax, late, is_last, product)
        if kernel.mask_table and S in self._memory.ring_pieces:
            member, tokens = blocks.member[blocks.masked], blocks.tokens[blocks.masked]
            mask = {
                "rows": tasks.queries[member],
                "row_bytes": tokens,
                "pitch_bytes": self._memory.mask_pitch_bytes,
            }
            loads = table_of(TRANSFER, len(member), operand=MASK, **mask)
            builder.copies(softmax[blocks.masked], members.placed(loads, member))

        # Each task ends by storing its tile of O. A part of a split task stores 32-bit sums instead.
        parts = runs(SPLIT, WRITE, 0, tasks.rows * work.output_dim * ACCUMULATOR_BYTES)
        outputs = self._query_tiles(OUT, tasks)
        outputs[tasks.parts > 1] = parts[tasks.parts > 1]
        builder.copies(last_steps, members.placed(outputs, blocks.member[is_last]))
        return builder.phase()

    def _weigh_values(
        self, walk: _Walk, softmax: Ints, order: Ints, is_last: Table, scoring: dict[str, Any]
    ) -> Ints:
        """Add P V and the updates of the output to the Flow, and return each task's last update.

        `softmax` has each block's softmax step, and `order` the place of its late stages. `is_last` marks
        each task's last block, and `scoring` is the work of Q K^T.
        """
        work, kernel, (builder, blocks, members) = self.work, self.work.kernel, walk
        shape, ends, passes = members.shape[blocks.member], blocks.ends_step, self._passes
        made_rows = np.maximum(blocks.rows, kernel.tile_m * kernel.whole_tiles)
        idle = self._l0c_wait_cycles(made_rows, scoring) * (blocks.step > 0) * (blocks.place == 0)
        product = self._cube_work(made_rows, work.output_dim, blocks.tokens)
        pv = builder.steps(ON_CUBE, shape, order, idle_cycles=idle, **product)
        if work.has_values:
            self._load_blocks(walk, V, pv)

        sums = blocks.rows * work.output_dim
        # UB has room to load only one chunk of a partial O that overflows it. Each chunk's load then
        # waits for the work on the chunk before, and so shows its latency.
        idle = (self._chunks(sums[ends]) - 1) * self.soc.l2_latency_cycles * self._memory.partial_overflows_ub
        passing = self._vector_work(sums[ends], passes.update + passes.final * is_last[ends], idle)
        update = builder.steps(ON_VECTOR, shape[ends], order[ends], **passing)

        self._hand_over(walk, P, blocks.rows * blocks.tokens * work.element_bytes, softmax, pv)
        made_bytes = made_rows * work.output_dim * kernel.sum_bytes
        self._hand_over(walk, PARTIAL, sums * kernel.sum_bytes, pv, update, ends, made_bytes)
        if self._memory.spills:
            self._spill(walk, update)
        last_updates: Ints = update[is_last[ends]]
        return last_updates

    def _hand_over(
        self,
        walk: _Walk,
        operand: int,
        size_bytes: Ints,
        producers: Ints,
        consumers: Ints,
        chosen: Any = slice(None),
        stored_bytes: Ints | None = None,
    ) -> None:
        """Pass an operand from one unit to the other, through its ring if it has one, and otherwise directly.

        `producers` has the Flow step that makes each block's data, and `consumers` the one that uses it. A
        consumer waits for the last producer in its step of the walk. Only the `chosen` blocks hand anything
        over, and `consumers` has entries only for those. A producer that also stores padding gives the size
        of its stores as `stored_bytes`.
        """
        builder, blocks, members = walk
        ends = blocks.ends_step
        # For each block, find the block that ends its step.
        last_producers = producers[np.flatnonzero(ends)[np.cumsum(ends) - ends]][chosen]
        if operand not in self._memory.ring_pieces:
            builder.follow(consumers, after=last_producers)
            return
        piece_bytes, pieces = self._memory.ring_pieces[operand]
        offsets = (blocks.step % self._memory.slots(operand) * pieces + blocks.place % pieces) * piece_bytes
        stored_bytes = size_bytes if stored_bytes is None else stored_bytes
        offsets, member = offsets[chosen], blocks.member[chosen]
        store = members.placed(runs(operand, WRITE, offsets, stored_bytes[chosen]), member)
        load = members.placed(runs(operand, READ, offsets, size_bytes[chosen]), member)
        runs_ahead = not self._memory.partial_overflows_ub
        builder.copies(producers[chosen], store)
        builder.copies(consumers, load, after=last_producers, runs_ahead=runs_ahead)

    def _spill(self, walk: _Walk, updates: Ints) -> None:
        """Make every update except a task's last one store the running sum of O, for the next to load again.

        The sum lies just past the slots of the partial O's ring.
        """
        (builder, blocks, members), runs_ahead = walk, not self._memory.partial_overflows_ub
        member, rows = blocks.member[blocks.ends_step], blocks.rows[blocks.ends_step]
        earlier = np.flatnonzero(member[1:] == member[:-1])
        offset = self.work.kernel.slots * self._memory.ring_pieces[PARTIAL][0]
        size_bytes = rows[earlier] * self.work.output_dim * ACCUMULATOR_BYTES
        store, load = (
            members.placed(runs(PARTIAL, kind, offset, size_bytes), member[earlier]) for kind in (WRITE, READ)
        )
        builder.copies(updates[earlier], store)
        builder.copies(updates[earlier + 1], load, after=updates[earlier], runs_ahead=runs_ahead)

    def _l0c_wait_cycles(self, rows: Ints, scoring: dict[str, Any]) -> Any:
        """Return how long P V waits for the last partial O to leave L0C, on a chip with the direct path.

        A partial O that takes over a quarter of L0C leaves room for only two results. Q K^T and P V then keep
        one each, so only Q K^T overlaps the store. A partial O of over half of L0C is made in pieces, which
        do overlap. `scoring` is the work of Q K^T.
        """
        work, soc = self.work, self.soc
        share = work.kernel.tile_m * work.output_dim * ACCUMULATOR_BYTES / soc.l0c_size_bytes
        if not (self._memory.partial_overflows_ub and 1 / 4 < share <= 1 / 2):
            return 0
        store_cycles = rows * work.output_dim * work.kernel.sum_bytes / soc.store_bytes_per_cycle
        mte1_cycles = (
            scoring["a_bytes"] / soc.l0a_bytes_per_cycle + scoring["b_bytes"] / soc.l0b_bytes_per_cycle
        )
        cube_cycles = scoring["macs"] / soc.macs_per_cycle(work.dtype)
        return np.maximum(0, store_cycles - np.maximum(mte1_cycles, cube_cycles))

    def _merging_phase(self, starts: Ints) -> Phase:
        """Return the phase in which the vector cores merge the outputs of each split task's parts.

        `starts` has the address of each operand.
        """
        chosen = (self._memory.planned.part == 0) & (self._memory.planned.parts > 1)
        plan, tasks = self._plan_of(chosen), self._memory.planned.take(chosen)
        plan = replace(plan, items=plan.items._replace(core=np.arange(len(plan)) % plan.cores))
        examples, shape_of_item = distinct_rows([tasks.queries, tasks.heads, tasks.parts])
        tasks = tasks.take(examples)
        shape, part = np.repeat(np.arange(len(examples)), tasks.parts), positions_in_runs(tasks.parts)
        size_bytes = tasks.rows[shape] * self.work.output_dim * ACCUMULATOR_BYTES
        builder = FlowBuilder(cube_slots=1)
        steps = builder.steps(ON_VECTOR, shape, part, vector_bytes=size_bytes * self._passes.update)
        builder.copies(steps, runs(SPLIT, READ, part * self._memory.part_bytes, size_bytes))
        builder.copies(steps[np.cumsum(tasks.parts) - 1], self._query_tiles(OUT, tasks))
        bases = self._memory.corners[:, chosen].sum(0) + starts
        return with_items(builder.phase(), plan, shape_of_item, bases, plan.successors())

    @property
    def _passes(self) -> _Passes:
        return _IN_REGISTERS if self.soc.direct_vector_path else _IN_BUFFER

    def _vector_work(self, elements: Ints, passes: Any, idle_cycles: Any = 0) -> dict[str, Any]:
        """Return the columns of COMPUTE for passes over these elements.

        The vector cores work in 32 bits, however the sums are stored. Each chunk after the first costs a
        step's overhead again.
        """
        return {
            "vector_bytes": elements * ACCUMULATOR_BYTES * passes,
            "idle_cycles": idle_cycles + (self._chunks(elements) - 1) * self.soc.vector_step_cycles,
        }

    def _chunks(self, elements: Ints) -> Ints:
        return ceil_div(elements, _CHUNK_ELEMENTS * self.soc.vectors_per_core)

    def _cube_work(self, rows: Any, columns: Any, depth: Any) -> dict[str, Any]:
        """Return the columns of COMPUTE for a product of these sizes, padded as the cube pads it."""
        edge, size = self.soc.cube_edge, self.work.element_bytes
        rows, columns, depth = align(rows, edge), align(columns, edge), padded_depth(depth, 8 * size, edge)
        return {
            "a_bytes": rows * depth * size,
            "b_bytes": columns * depth * size,
            "macs": rows * columns * depth,
        }

    def _query_tiles(self, operand: int, tasks: Tasks) -> Table:
        """Return each task's load of Q, or its store of O."""
        kind = WRITE if operand == OUT else READ
        return self._memory.layout(operand).rectangles(operand, kind, 0, tasks.queries, tasks.heads)

    def _load_blocks(self, walk: _Walk, operand: int, steps: Ints) -> None:
        """Add each block's loads of K or V to its step. No load has two heads or spans two pages."""
        kernel, (builder, blocks, members) = self.work.kernel, walk
        most_tokens = min(self.work.page_size or kernel.kv_block, kernel.kv_block)
        counts = ceil_div(blocks.tokens, most_tokens)
        if counts.sum() > 2 * MAX_BLOCKS:
            raise InputError(
                f"page_size is {most_tokens}, which makes over {2 * MAX_BLOCKS:,} different copies"
            )
        block, skipped = np.arange(len(counts)).repeat(counts), positions_in_runs(counts) * most_tokens
        first = blocks.first_token[block] + skipped
        tokens = np.minimum(blocks.tokens[block] - skipped, most_tokens)
        copies = self._memory.layout(operand).rectangles(operand, READ, first, tokens, 1)
        copies["bypass"] = kernel.bypasses_kv and self.soc.l2_bypass
        if self.tasks.packs_keys:
            heads = blocks.rows[block]
            copies, block = copies.repeat(heads), block.repeat(heads)
            copies["offset"] += positions_in_runs(heads) * copies["row_bytes"]
        builder.copies(steps[block], members.placed(copies, blocks.member[block]))
