"""From attention's tasks, in a Plan's order, to a Program.

For each block of K and V, the cube multiplies Q by K and stores S. The vector cores load S, take its softmax
and store P. The cube loads P and V, and after a step's last block stores a partial O, which the vector cores
add to the output. S, P and the partial O go through rings that belong to the core.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2sim.errors import InputError
from l2sim.hardware import Soc
from l2sim.program.flow import ON_CUBE, ON_VECTOR, FlowBuilder, table_of
from l2sim.program.lowering import distinct_rows, padded_depth, with_items
from l2sim.program.program import READ, TRANSFER, WRITE, Phase, Pipeline, Program, Table
from l2sim.program.sharing import mark_exclusive
from l2sim.program.tensors import allocate_bytes
from l2sim.schedules.plan import Items, Plan
from l2sim.schedules.schedule import positions_in_runs
from l2sim.schedules.tasks import Sawtooth, TaskGrid, check_tasks
from l2sim.workload import Ints, align, ceil_div
from l2sim.workload.attention import Attention
from l2sim.workload.dtypes import ACCUMULATOR_BYTES

OPERANDS = ("Q", "K", "V", "O", "S", "P", "partial_O", "mask", "split_O")
Q, K, V, OUT, S, P, PARTIAL, MASK, SPLIT = range(len(OPERANDS))
MAX_BLOCKS = 2**20 + 2**12  # of the tasks that differ: enough for 131,072 causal tokens, both ways
_MASK_PITCH_BYTES = 1024
# In simple passes over 32-bit data, from TileSim's table for the 910B1. The softmax scales (1), finds each
# row's maximum (1), subtracts it (2), exponentiates (2), sums (1) and rounds (1).
_SOFTMAX_PASSES = 8
_MASK_PASSES = 4  # widen, scale, and add (2)
_UPDATE_PASSES = 4  # multiply and add
_FINAL_PASSES = 5  # divide (4) and round


class Rows(NamedTuple):
    """The rows of the grid: each sequence's query tiles in turn, or its parts of K and V if it is split."""

    sequence: Ints
    first_query: Ints
    queries: Ints
    packed: Ints  # heads in a task
    split: Ints
    first_token: Ints
    tokens: Ints  # of K and V, in whole blocks up to the sequence's end
    clear_blocks: Ints  # those before the first that the mask touches


class _Tasks(NamedTuple):
    """What tells one shape of task from another."""

    queries: Ints
    heads: Ints
    tokens: Ints
    clear_blocks: Ints
    backwards: Ints


class _Blocks(NamedTuple):
    """Every block of every shape, in the order walked."""

    shape: Ints
    rows: Ints  # of Q
    first_token: Ints
    tokens: Ints
    masked: Table
    step: Ints
    place: Ints  # in its step
    ends_step: Table


@dataclass(frozen=True)
class AttentionTasks:
    work: Attention
    soc: Soc

    @cached_property
    def rows(self) -> Rows:
        work, kernel = self.work, self.work.kernel
        lengths, block = work.lengths, kernel.kv_block
        packed = np.clip(kernel.tile_m // lengths // 2 * 2, 1, work.group if kernel.packs_heads else 1)
        if self._packs_keys:
            packed = np.full_like(lengths, self._family)
        splits = self._splits(
            int(np.sum(ceil_div(self._family, packed))) * ceil_div(work.heads, self._family)
        )
        counts = ceil_div(lengths, kernel.tile_m) * splits
        check_tasks(int(counts.sum()), work.heads)
        sequence = np.repeat(np.arange(len(lengths)), counts)
        length, kv_length, splits = lengths[sequence], work.kv_lengths[sequence], splits[sequence]
        tile, split = np.divmod(positions_in_runs(counts), splits)
        first_query = tile * kernel.tile_m
        queries = np.minimum(kernel.tile_m, length - first_query)
        seen_by_first = kv_length - (length - first_query - 1) * work.causal
        blocks = ceil_div(seen_by_first + (queries - 1) * work.causal, block)
        first, end = blocks * split // splits, blocks * (split + 1) // splits
        tokens = np.minimum(end * block, kv_length) - first * block
        clear = np.where(seen_by_first < kv_length, np.clip(seen_by_first // block, first, end), end) - first
        return Rows(sequence, first_query, queries, packed[sequence], split, first * block, tokens, clear)

    @cached_property
    def _packs_keys(self) -> bool:
        """Whether a task has several heads of K and V."""
        work = self.work
        return work.group == 1 and work.lengths.max() == 1 and self._layout(K).by_token

    @property
    def _family(self) -> int:
        """How many neighbouring heads may share a task."""
        return (
            min(self.work.kernel.decode_heads, self.work.kernel.tile_m)
            if self._packs_keys
            else self.work.group
        )

    def _splits(self, tasks: int) -> Ints:
        """By sequence. `auto` gives idle cores a part each."""
        work, kernel = self.work, self.work.kernel
        if work.lengths.max() > kernel.tile_m:
            return np.ones_like(work.lengths)
        if isinstance(kernel.kv_splits, int):
            return np.minimum(kernel.kv_splits, ceil_div(work.kv_lengths, kernel.kv_block))
        return np.clip(work.kv_lengths // kernel.kv_step, 1, max(1, self.soc.cores // tasks))

    @property
    def is_split(self) -> bool:
        return bool(self.rows.split.any())

    @cached_property
    def grid(self) -> TaskGrid:
        """A task of several heads stands in the column of its first."""
        work, rows = self.work, self.rows
        begins = np.arange(work.heads) % self._family % rows.packed[:, None] == 0
        # A task's start and end take about as long as one step.
        costs = begins * (rows.tokens + work.kernel.kv_step)[:, None]
        return TaskGrid.of(
            self.soc, costs, rows.sequence, work.group, int(work.kv_lengths.max()) * work.token_bytes
        )

    @property
    def distinct_blocks(self) -> int:
        """In tasks that differ, if all walk one way."""
        rows = self.rows
        examples, _ = distinct_rows([rows.queries, rows.packed, rows.tokens, rows.clear_blocks])
        return int(ceil_div(rows.tokens[examples], self.work.kernel.kv_block).sum())

    def padded_flops(self, plan: Plan) -> int:
        work, tasks, edge = self.work, self._tasks(plan), self.soc.cube_edge
        area = align(tasks.queries * tasks.heads, edge).astype(float) * align(tasks.tokens, edge)
        return 2 * int(area.sum()) * (align(work.head_dim, edge) + align(work.output_dim, edge))

    def _tasks(self, plan: Plan) -> _Tasks:
        rows, m, n = self.rows, plan.items.m, plan.items.n
        heads = np.minimum(rows.packed[m], np.minimum(self._family - n % self._family, self.work.heads - n))
        backwards = plan.waves() % 2 * isinstance(plan.schedule, Sawtooth)
        return _Tasks(rows.queries[m], heads, rows.tokens[m], rows.clear_blocks[m], backwards)

    def program(self, plan: Plan) -> Program:
        tasks = self._tasks(plan)
        examples, shape_of_item = distinct_rows(list(tasks))
        addresses, end = allocate_bytes(self._sizes(plan.cores), 0, self.soc.line_size_bytes)
        bases = self._offsets(plan) + np.array(list(addresses.values()))
        phase = self._walking(_Tasks(*(column[examples] for column in tasks)))
        phase = replace(
            with_items(phase, plan, shape_of_item, bases, plan.successors()),
            pipeline=Pipeline(queued=plan.queued),
            macs_per_cycle=self.soc.macs_per_cycle(self.work.dtype),
        )
        phases = [phase, self._merging(plan, tasks, bases)] if self.is_split else [phase]
        for operand in addresses:
            mark_exclusive(phases, operand, self.soc.line_size_bytes)
        return Program(OPERANDS, tuple(phases), addresses, end)

    def _blocks(self, shapes: _Tasks) -> _Blocks:
        kernel = self.work.kernel
        counts, per_step = ceil_div(shapes.tokens, kernel.kv_block), kernel.kv_step // kernel.kv_block
        if counts.sum() > MAX_BLOCKS:
            raise InputError(
                f"the tasks that differ have {counts.sum():,} blocks; the limit is {MAX_BLOCKS:,}. "
                "Give fewer tokens, fewer different lengths, or a larger kernel.kv_block"
            )
        shape, walked = np.repeat(np.arange(len(counts)), counts), positions_in_runs(counts)
        own, count = _Tasks(*(column[shape] for column in shapes)), counts[shape]
        block = np.where(own.backwards, count - 1 - walked, walked)
        cut = np.where(own.backwards, count - own.clear_blocks, own.clear_blocks) * kernel.diagonal_step
        step, place = np.divmod(walked + (walked >= cut) * (align(cut, per_step) - cut), per_step)
        tokens = np.minimum(kernel.kv_block, own.tokens - block * kernel.kv_block)
        ends_step = np.append(place[1:] == 0, True)
        masked = block >= own.clear_blocks
        return _Blocks(
            shape, own.queries * own.heads, block * kernel.kv_block, tokens, masked, step, place, ends_step
        )

    def _walking(self, shapes: _Tasks) -> Phase:
        work, kernel, blocks = self.work, self.work.kernel, self._blocks(shapes)
        builder, shape, ends = FlowBuilder(kernel.l1_blocks), blocks.shape, blocks.ends_step
        firsts = np.flatnonzero(np.diff(shape, prepend=-1))
        is_last, scores = np.append(np.diff(shape) > 0, True), blocks.rows * blocks.tokens
        # Each unit's later stage follows its earlier one by `lead` bursts. Ties keep the blocks' order.
        early, late = 2 * (blocks.step // kernel.burst), 2 * (blocks.step // kernel.burst + kernel.lead) + 1
        step_end = np.flatnonzero(ends)[np.cumsum(ends) - ends]

        def ring(operand: int, kind: int, chosen: Any = slice(None)) -> Table:
            piece_bytes, pieces = self._ring_pieces[operand]
            piece = blocks.step % kernel.slots * pieces + blocks.place % pieces
            size_bytes = {S: scores * kernel.sum_bytes, P: scores * work.element_bytes}.get(
                operand, blocks.rows * work.output_dim * kernel.sum_bytes
            )
            return _runs(operand, kind, (piece * piece_bytes)[chosen], size_bytes[chosen])

        idle = np.isin(np.arange(len(shape)), firsts) * kernel.task_cycles
        qk = builder.steps(
            ON_CUBE,
            shape,
            early,
            idle_cycles=idle,
            **self._product(blocks.rows, blocks.tokens, work.head_dim),
        )
        builder.copies(qk[firsts], self._query_tiles(Q, shapes.queries, shapes.heads))
        self._load_blocks(builder, K, qk, blocks)
        builder.copies(qk, ring(S, WRITE))

        passes = _SOFTMAX_PASSES + _MASK_PASSES * blocks.masked
        softmax = builder.steps(ON_VECTOR, shape, early, vector_bytes=scores * kernel.sum_bytes * passes)
        builder.copies(softmax, ring(S, READ), after=qk[step_end])
        if kernel.mask_table:
            masked = blocks.masked
            mask = {"rows": shapes.queries[shape[masked]], "row_bytes": blocks.tokens[masked]}
            pitch_bytes = max(_MASK_PITCH_BYTES, kernel.kv_block)
            builder.copies(
                softmax[masked],
                table_of(TRANSFER, masked.sum(), operand=MASK, pitch_bytes=pitch_bytes, **mask),
            )
        builder.copies(softmax, ring(P, WRITE))

        pv = builder.steps(ON_CUBE, shape, late, **self._product(blocks.rows, work.output_dim, blocks.tokens))
        if not work.latent:
            self._load_blocks(builder, V, pv, blocks)
        builder.copies(pv, ring(P, READ), after=softmax[step_end])
        builder.copies(pv[ends], ring(PARTIAL, WRITE, ends))

        passes = _UPDATE_PASSES + _FINAL_PASSES * is_last
        passed_bytes = blocks.rows * work.output_dim * ACCUMULATOR_BYTES * passes
        update = builder.steps(ON_VECTOR, shape[ends], late[ends], vector_bytes=passed_bytes[ends])
        builder.copies(update, ring(PARTIAL, READ, ends), after=pv[ends])
        if self.is_split:
            output = _runs(
                SPLIT, WRITE, 0, shapes.queries * shapes.heads * work.output_dim * ACCUMULATOR_BYTES
            )
        else:
            output = self._query_tiles(OUT, shapes.queries, shapes.heads)
        builder.copies(update[is_last[ends]], output)
        return builder.phase()

    def _merging(self, plan: Plan, tasks: _Tasks, bases: Ints) -> Phase:
        """After a barrier, the vector cores weigh the parts of each output together."""
        rows, chosen = self.rows, self.rows.split[plan.items.m] == 0
        items = Items(*(column[chosen] for column in plan.items))
        plan = replace(plan, items=items._replace(core=np.arange(chosen.sum()) % plan.cores))
        sizes = [
            tasks.queries[chosen],
            tasks.heads[chosen],
            np.bincount(rows.sequence)[rows.sequence[items.m]],
        ]
        examples, shape_of_item = distinct_rows(sizes)
        queries, heads, splits = (column[examples] for column in sizes)
        shape, split = np.repeat(np.arange(len(splits)), splits), positions_in_runs(splits)
        size_bytes = (queries * heads)[shape] * self.work.output_dim * ACCUMULATOR_BYTES
        builder = FlowBuilder(cube_slots=1)
        steps = builder.steps(ON_VECTOR, shape, split, vector_bytes=size_bytes * _UPDATE_PASSES)
        builder.copies(steps, _runs(SPLIT, READ, split * self.work.heads * self._split_bytes, size_bytes))
        builder.copies(steps[np.cumsum(splits) - 1], self._query_tiles(OUT, queries, heads))
        return with_items(builder.phase(), plan, shape_of_item, bases[chosen], plan.successors())

    def _product(self, rows: Any, columns: Any, depth: Any) -> dict[str, Any]:
        edge, size = self.soc.cube_edge, self.work.element_bytes
        rows, columns, depth = align(rows, edge), align(columns, edge), padded_depth(depth, 8 * size, edge)
        return {
            "a_bytes": rows * depth * size,
            "b_bytes": columns * depth * size,
            "macs": rows * columns * depth,
        }

    def _layout(self, operand: int) -> "_Layout":
        work = self.work
        dim = work.head_dim if operand in (Q, K) else work.output_dim
        size = work.output_bytes if operand == OUT else work.element_bytes
        by_token = work.kernel.layout == "tnd"
        if operand in (Q, OUT):
            return _Layout(work.heads, dim, size, work.lengths, by_token)
        paged_lengths = align(work.kv_lengths, work.page_size or 1)
        return _Layout(work.key_heads, dim, size, paged_lengths, by_token or bool(work.page_size))

    def _query_tiles(self, operand: int, queries: Ints, heads: Ints) -> Table:
        return self._layout(operand).rectangles(operand, WRITE if operand == OUT else READ, 0, queries, heads)

    def _load_blocks(self, builder: FlowBuilder, operand: int, steps: Ints, blocks: _Blocks) -> None:
        """Each head has copies of its own, and none crosses a page."""
        most = min(self.work.page_size or self.work.kernel.kv_block, self.work.kernel.kv_block)
        counts = ceil_div(blocks.tokens, most)
        if counts.sum() > 2 * MAX_BLOCKS:
            raise InputError(f"page_size is {most}, which makes over {2 * MAX_BLOCKS:,} different copies")
        skipped = positions_in_runs(counts) * most
        first, tokens = blocks.first_token.repeat(counts) + skipped, blocks.tokens.repeat(counts) - skipped
        copies = self._layout(operand).rectangles(operand, READ, first, np.minimum(tokens, most), 1)
        heads = blocks.rows.repeat(counts) if self._packs_keys else np.ones_like(first)
        copies = copies.repeat(heads)
        copies["offset"] += positions_in_runs(heads) * copies["row_bytes"]
        builder.copies(steps.repeat(counts).repeat(heads), copies)

    @cached_property
    def _ring_pieces(self) -> dict[int, tuple[int, int]]:
        """The bytes of each piece of a slot, and how many pieces it has."""
        work, kernel = self.work, self.work.kernel
        scores, blocks = kernel.tile_m * kernel.kv_block, kernel.kv_step // kernel.kv_block
        pieces = {
            S: (scores * kernel.sum_bytes, blocks),
            P: (scores * work.element_bytes, blocks),
            PARTIAL: (kernel.tile_m * work.output_dim * kernel.sum_bytes, 1),
        }
        return {
            operand: (align(size, self.soc.line_size_bytes), count)
            for operand, (size, count) in pieces.items()
        }

    def _ring_bytes(self, operand: int) -> int:
        size_bytes, pieces = self._ring_pieces[operand]
        return self.work.kernel.slots * pieces * size_bytes

    @property
    def _split_bytes(self) -> int:
        """Of one head's share of one part's output."""
        return int(self.rows.queries.max()) * self.work.output_dim * ACCUMULATOR_BYTES

    def _sizes(self, cores: int) -> dict[int, int]:
        work, kernel = self.work, self.work.kernel
        sizes = {operand: self._layout(operand).size_bytes for operand in (Q, K, V, OUT)}
        sizes |= {V: 0} if work.latent else {}
        sizes |= {operand: cores * self._ring_bytes(operand) for operand in (S, P, PARTIAL)}
        split_bytes = len(self.rows.split) * work.heads * self._split_bytes * self.is_split
        return sizes | {MASK: kernel.tile_m * max(_MASK_PITCH_BYTES, kernel.kv_block), SPLIT: split_bytes}

    def _offsets(self, plan: Plan) -> Ints:
        """[item, operand], from the start of each tensor."""
        items, own = plan.items, Rows(*(column[plan.items.m] for column in self.rows))
        offsets = np.zeros((len(plan), len(OPERANDS)), np.int64)
        for operand in (Q, OUT):
            offsets[:, operand] = self._layout(operand).offsets(own.sequence, own.first_query, items.n)
        for operand in (K, V):
            offsets[:, operand] = self._layout(operand).offsets(
                own.sequence, own.first_token, items.n // self.work.group
            )
        for operand in (S, P, PARTIAL):
            offsets[:, operand] = items.core * self._ring_bytes(operand)
        offsets[:, SPLIT] = (items.m * self.work.heads + items.n) * self._split_bytes * self.is_split
        return offsets


class _Layout(NamedTuple):
    """A tensor of sequences, each of tokens x heads if it is `by_token`, and otherwise of heads x tokens."""

    heads: int
    dim: int
    element_bytes: int
    lengths: Ints
    by_token: bool

    @property
    def size_bytes(self) -> int:
        return int(self.lengths.sum()) * self.heads * self.dim * self.element_bytes

    def offsets(self, sequence: Ints, token: Ints, head: Ints) -> Ints:
        start = (np.cumsum(self.lengths) - self.lengths)[sequence] * self.heads
        within = token * self.heads + head if self.by_token else head * self.lengths[sequence] + token
        return (start + within) * self.dim * self.element_bytes  # type: ignore[no-any-return]

    def rectangles(self, operand: int, kind: int, first: Any, tokens: Ints, heads: Any) -> Table:
        """From an item's own first token and head. Several heads go together only with all their tokens."""
        head_bytes = self.dim * self.element_bytes
        if not self.by_token or self.heads == 1:
            return _runs(operand, kind, first * head_bytes, tokens * heads * head_bytes)
        pitch = {"pitch_bytes": self.heads * head_bytes, "pitch_elements": self.heads * self.dim}
        rectangles = {
            "offset": first * self.heads * head_bytes,
            "rows": tokens,
            "row_bytes": heads * head_bytes,
        }
        return table_of(TRANSFER, len(tokens), operand=operand, kind=kind, **pitch, **rectangles)


def _runs(operand: int, kind: int, offsets: Any, size_bytes: Ints) -> Table:
    return table_of(
        TRANSFER, len(size_bytes), operand=operand, kind=kind, offset=offsets, rows=1, row_bytes=size_bytes
    )
