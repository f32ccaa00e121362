"""Cuts attention into tasks as its kernel does, and lays them out in the grid that a schedule orders.

A *task* is to attention what a tile is to a GEMM: some queries of one or more heads, which one core takes
through all the keys and values that they see. That pass over K and V is the task's *walk*. For example, a
kernel with 128 rows cuts 8 heads of 512 tokens into 32 tasks. Under a causal mask, each head's first task
walks 128 tokens and its last walks 512.

Decoding may have too few tasks to keep every core busy. A kernel can then split each walk into *parts*, whose
outputs are merged afterwards.

A causal task stops at the block that holds its diagonal, or at the end of that step if the kernel has
`whole_steps`. With a window or a chunk, it likewise starts at the block or the step in which that begins. A
single query reads only the tokens that it sees, although CANN may start at the beginning of the step.

Under `top_k`, the data decide which tokens each query selects. l2sim gives each query one unbroken run of
tokens. That moves the right number of bytes, but a board makes many small copies instead, and may be slower.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.units import format_bytes
from l2sim.hardware import Soc
from l2sim.problems import Ints, align, ceil_div
from l2sim.problems.attention import Attention
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.schedules.plan import Plan
from l2sim.schedules.schedule import positions_in_runs
from l2sim.schedules.tasks import TaskGrid, check_task_count

_CUBE_ROWS = 128  # A task's cost is estimated as one multiply for each so many rows.
PANEL_DEPTH = 128  # A panel of Q or K has so many elements of a head, as in CATLASS's example 23.


class Tasks(NamedTuple):
    """A table of tasks, with one array for each column. A task that is split has an entry for each part.

    A task may see both distant entries, such as sinks, and recent tokens (see `problems/visibility.py`). It
    then walks the distant ones first, leaves the rest of their last block empty, and skips to the recent
    ones.

    Attributes:
        sequence: The sequence of the batch that the task belongs to.
        tile: Its tile of queries. The tiles of all sequences are numbered in turn.
        first_query: Its first query, within the sequence.
        queries: Its number of queries.
        first_head: Its first head of Q.
        heads: Its number of heads of Q.
        first_token: The place in K and V at which its walk begins.
        tokens: The length of the whole walk.
        distant_tokens: How many tokens it walks before it skips, or 0 if it does not skip.
        skipped_tokens: How many tokens of K and V it skips.
        lower_mask_end: Recent blocks that begin before this place in the walk need a mask, because they lie
            partly before some query's window or chunk.
        causal_mask_begin: Blocks from this place in the walk on need the causal mask.
        part: Which part of its task the entry is, from 0.
        parts: How many parts the task has.
    """

    sequence: Ints
    tile: Ints
    first_query: Ints
    queries: Ints
    first_head: Ints
    heads: Ints
    first_token: Ints
    tokens: Ints
    distant_tokens: Ints
    skipped_tokens: Ints
    lower_mask_end: Ints
    causal_mask_begin: Ints
    part: Ints
    parts: Ints

    def take(self, chosen: Any) -> "Tasks":
        return Tasks(*(column[chosen] for column in self))

    @property
    def rows(self) -> Ints:
        """The rows of Q that each task multiplies."""
        return self.queries * self.heads


_Walks = tuple[Ints, Ints, Ints, Ints, Ints, Ints]


@dataclass(frozen=True)
class AttentionTasks:
    """The tasks of one launch, listed by sequence, then head, then query tile, then part."""

    work: Attention
    soc: Soc

    @property
    def block_size(self) -> tuple[int, int, int]:
        """A task's rows, those that the cube takes at once, and a block's tokens, as the cube pads them."""
        kernel, edge = self.work.kernel, self.soc.cube_edge
        rows = align(kernel.tile_m, edge)
        return rows, min(rows, align(kernel.cube_rows or rows, edge)), align(kernel.kv_block, edge)

    def check_fit(self) -> None:
        """Raise InputError if one block of Q K^T does not fit the chip's L0C or L1.

        Kernels cut wide heads into panels, so the size of a head alone never rules a tile out.
        """
        work, kernel, soc = self.work, self.work.kernel, self.soc
        rows, cube_rows, tokens = self.block_size
        scores_bytes = cube_rows * tokens * ACCUMULATOR_BYTES
        panels_bytes = (rows + tokens) * min(work.head_dim, PANEL_DEPTH) * work.element_bytes
        needs = (
            ("L0C", scores_bytes, soc.l0c_size_bytes, f"the scores of {cube_rows} rows by {tokens} tokens"),
            ("L1", panels_bytes, soc.l1_size_bytes, f"{rows} rows of Q and {tokens} tokens of K"),
        )
        for buffer, needed_bytes, room_bytes, use in needs:
            if needed_bytes > room_bytes:
                raise InputError(
                    f"tile {kernel.tile} needs {format_bytes(needed_bytes)} of {buffer} for {use}, but "
                    f"{soc.name} has {format_bytes(room_bytes)}; use fewer rows or a smaller kernel.kv_block"
                )

    @cached_property
    def listed(self) -> Tasks:
        """All the tasks, with an entry for each part of those that are split."""
        whole = self._whole_tasks()
        cut_task, cut_token = self._cuts(whole)
        task = np.concatenate([np.arange(len(whole.tokens)), cut_task])
        first = np.concatenate([np.zeros_like(whole.tokens), cut_token])
        order = np.lexsort((first, task))
        task, first, parts = task[order], first[order], np.bincount(task)
        tasks, part = whole.take(task), positions_in_runs(parts)
        tokens = np.where(part == parts[task] - 1, tasks.tokens, np.roll(first, -1)) - first
        # Places in the whole task's walk become places in the part's walk.
        distant, lower_mask_end, causal_mask_begin = (
            np.clip(place - first, 0, tokens)
            for place in (tasks.distant_tokens, tasks.lower_mask_end, tasks.causal_mask_begin)
        )
        return tasks._replace(
            first_token=tasks.first_token + first + tasks.skipped_tokens * (distant == 0),
            tokens=tokens,
            distant_tokens=distant,
            skipped_tokens=tasks.skipped_tokens * (distant > 0),
            lower_mask_end=lower_mask_end,
            causal_mask_begin=causal_mask_begin,
            part=part,
            parts=parts[task],
        )

    @cached_property
    def packs_keys(self) -> bool:
        """Whether a task may have several heads of K and V, each with one query."""
        work = self.work
        return (
            work.kernel.decode_heads > 1 and work.group == 1 and work.lengths.max() == 1 and work.kv_by_token
        )

    def _task_size(self) -> tuple[int, Ints, int]:
        """Return the most that one task takes, as three limits.

        A task takes its heads from one *pool* of neighbouring heads, usually those that share K and V. The
        limits are the size of a pool, a task's heads in each sequence, and a task's queries.
        """
        work, kernel, lengths = self.work, self.work.kernel, self.work.lengths
        pool = min(kernel.decode_heads, kernel.tile_m) if self.packs_keys else work.group
        most_heads = min(pool, kernel.tile_m)
        if self.packs_keys:
            return pool, np.full_like(lengths, most_heads), kernel.tile_m
        if kernel.one_token or work.top_k:  # Under top_k, each token has its own selection of K and V.
            return pool, np.full_like(lengths, most_heads if kernel.by_token else 1), 1
        if kernel.merges_group and (kernel.by_token or lengths.max() * pool <= kernel.tile_m):
            return pool, np.full_like(lengths, most_heads), ceil_div(kernel.tile_m, most_heads)
        even_heads_that_fit = kernel.tile_m // lengths // 2 * 2
        return pool, np.clip(even_heads_that_fit, 1, pool if kernel.packs_heads else 1), kernel.tile_m

    def _whole_tasks(self) -> Tasks:
        """Return the tasks before any is split into parts."""
        work, lengths = self.work, self.work.lengths
        pool, most_heads, most_queries = self._task_size()
        tile_counts = ceil_div(lengths, most_queries)
        check_task_count(int(tile_counts.sum()), work.heads)
        # Find the heads at which a task begins in each sequence, and repeat them for each tile of queries.
        sequence, head = np.nonzero(np.arange(work.heads) % pool % most_heads[:, None] == 0)
        repeats = tile_counts[sequence]
        sequence, head, place = sequence.repeat(repeats), head.repeat(repeats), positions_in_runs(repeats)
        heads = np.minimum(most_heads[sequence], np.minimum(pool - head % pool, work.heads - head))

        first_query = place * most_queries
        queries = np.minimum(most_queries, lengths[sequence] - first_query)
        tile = (np.cumsum(tile_counts) - tile_counts)[sequence] + place
        walks = self._walks(sequence, first_query, queries)
        part, parts = np.zeros_like(place), np.ones_like(place)
        return Tasks(sequence, tile, first_query, queries, head, heads, *walks, part, parts)

    def _walks(self, sequence: Ints, first_query: Ints, queries: Ints) -> _Walks:
        """Return the columns of Tasks from `first_token` to `causal_mask_begin`, for tasks that are whole."""
        work, kernel, visible = self.work, self.work.kernel, self.work.visibility
        kv_length = work.kv_lengths[sequence]
        # A query's position counts the tokens up to and with its own. Without a causal mask, it sees all.
        first_position = kv_length - (work.lengths[sequence] - first_query - 1) * work.causal
        last_position = first_position + (queries - 1) * work.causal
        # Several queries need a mask, which covers whole blocks or steps, so their walk is rounded out to
        # those. A single query with a window or the like needs no mask, and walks exactly what it sees.
        unit = kernel.kv_step if kernel.whole_steps else kernel.kv_block
        units = np.where(visible.is_limited & (queries == 1), 1, unit)
        begin = visible.first_recent(first_position) // units * units
        end = np.minimum(align(last_position, units), kv_length)
        causal_begin = np.where(first_position < kv_length, first_position // units * units, end)
        if kernel.masks_all_steps and work.causal and work.lengths.max() > 1:
            causal_begin = begin
        lower_end = visible.first_recent(last_position)

        distant = np.minimum(visible.sinks, begin) if visible.sinks else visible.distant(last_position)
        # Which entries top_k selects depends on the data. The model lets successive queries take successive
        # runs of the entries that they could select.
        runs = np.maximum(1, visible.candidates(last_position) // np.maximum(1, distant))
        first_distant = first_query % runs * distant * bool(visible.top_k)
        if not visible.sees_recent:
            tokens, nothing = np.maximum(1, distant), np.zeros_like(distant)
            return first_distant, tokens, nothing, nothing, nothing, tokens
        first_recent = align(work.compressed_lengths[sequence], kernel.kv_block) + begin
        first_token = np.where(distant > 0, first_distant, first_recent)
        walked = align(distant, kernel.kv_block)
        skipped = first_recent - first_token - walked
        return (
            first_token,
            walked + end - begin,
            distant,
            skipped,
            walked + lower_end - begin,
            walked + causal_begin - begin,
        )

    def _cuts(self, whole: Tasks) -> tuple[Ints, Ints]:
        """Return where walks are cut into parts, as each cut's task and its place in that task's walk."""
        kernel = self.work.kernel
        if kernel.kv_splits == "balanced":
            return self._balancing_cuts(whole)
        blocks = ceil_div(whole.tokens, kernel.kv_block)
        if self.work.lengths.max() > kernel.tile_m:
            parts = np.ones_like(blocks)
        elif isinstance(kernel.kv_splits, int):
            parts = np.minimum(kernel.kv_splits, blocks)
        else:
            parts = np.clip(whole.tokens // kernel.kv_step, 1, max(1, self.soc.cores // len(blocks)))
        task = np.arange(len(parts)).repeat(parts - 1)
        return task, blocks[task] * (positions_in_runs(parts - 1) + 1) // parts[task] * kernel.kv_block

    def _balancing_cuts(self, whole: Tasks) -> tuple[Ints, Ints]:
        """Return cuts that give each core an equal run of the listed work, to the nearest end of a step."""
        step, costs = self.work.kernel.kv_step, self._costs(whole)
        cores = min(self.soc.cores, int(ceil_div(whole.tokens, step).sum()))
        ends = np.cumsum(costs)
        borders = np.arange(1, cores) * (ends[-1] / cores)
        task = np.searchsorted(ends, borders)
        wanted = (1 - (ends[task] - borders) / costs[task]) * whole.tokens[task]
        token = np.rint(wanted / step).astype(np.int64) * step
        # No cut is needed where the start or the end of the task is the nearest place.
        inside = (token > 0) & (abs(token - wanted) < whole.tokens[task] - wanted)
        task, token = np.unique(np.stack([task, token])[:, inside], axis=1)
        return task, token

    def _costs(self, tasks: Tasks) -> Ints:
        """Estimate each task's time. Filling and draining the pipeline takes about as long as one step."""
        kernel = self.work.kernel
        tokens = tasks.tokens + kernel.kv_step * (not kernel.overlaps_tasks)
        return tokens * ceil_div(tasks.rows, _CUBE_ROWS)

    @property
    def is_split(self) -> bool:
        return bool(self.listed.part.any())

    @cached_property
    def _cells(self) -> Ints:
        """The number of the task at each [row, head] of the grid, or -1. Each part of a tile has a row."""
        tasks = self.listed
        rows_of_tile = np.zeros(int(tasks.tile.max()) + 1, np.int64)
        np.maximum.at(rows_of_tile, tasks.tile, tasks.parts)
        check_task_count(int(rows_of_tile.sum()), self.work.heads)
        cells = np.full((rows_of_tile.sum(), self.work.heads), -1)
        row = (np.cumsum(rows_of_tile) - rows_of_tile)[tasks.tile] + tasks.part
        cells[row, tasks.first_head] = np.arange(len(row))
        return cells

    @cached_property
    def grid(self) -> TaskGrid:
        """The grid that a schedule orders. A task of several heads stands in the column of its first."""
        work, cells = self.work, self._cells
        costs = np.where(cells < 0, 0, self._costs(self.listed)[cells])
        sequences = self.listed.sequence[cells.max(axis=1)]
        return TaskGrid.of(
            self.soc, costs, sequences, work.group, int(work.entries_read.max()) * work.token_bytes
        )

    def numbers_in(self, plan: Plan) -> Ints:
        """Return the place in `listed` of each of the plan's items."""
        numbers: Ints = self._cells[plan.items.m, plan.items.n]
        return numbers

    @property
    def padded_flops(self) -> int:
        """The operations that the cube executes, with padding and with what the masks hide."""
        work, tasks, edge = self.work, self.listed, self.soc.cube_edge
        area = align(tasks.rows, edge).astype(float) * align(tasks.tokens, edge)
        depth = align(work.head_dim, edge) + align(work.output_dim, edge) * (not work.indexer)
        return 2 * int(area.sum()) * depth
