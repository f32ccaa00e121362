"""How a kernel cuts attention into tasks, and where those tasks stand in the grid that a schedule orders."""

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
from l2sim.schedules.tasks import TaskGrid, check_tasks

_CUBE_ROWS = 128  # A taller task costs one multiply for each so many rows.
_PANEL_DEPTH = 128  # elements of a head in one panel of Q or K, as in CATLASS's example 23


class Tasks(NamedTuple):
    """One array for each property of a task. A task that is split has an entry for each part.

    A task walks K and V from `first_token` on. If it sees both distant entries and recent tokens, it walks
    `distant_tokens` first, leaves the rest of that block empty, and then leaps to the recent ones.
    """

    sequence: Ints
    tile: Ints  # The query tiles of all sequences are numbered in turn.
    first_query: Ints
    queries: Ints
    first_head: Ints
    heads: Ints
    first_token: Ints  # This and the next five count tokens of K and V.
    tokens: Ints  # of the whole walk
    distant_tokens: Ints  # 0 if the walk has no leap
    leap_tokens: Ints
    faded_tokens: Ints  # The start of a window or a chunk masks the recent blocks before these end.
    clear_tokens: Ints  # The causal mask touches no block before these end.
    part: Ints
    parts: Ints

    def take(self, chosen: Any) -> "Tasks":
        return Tasks(*(column[chosen] for column in self))

    @property
    def rows(self) -> Ints:
        return self.queries * self.heads


_Walks = tuple[Ints, Ints, Ints, Ints, Ints, Ints]


@dataclass(frozen=True)
class AttentionTasks:
    """The tasks of one launch, listed by sequence, then head, then query tile, then part."""

    work: Attention
    soc: Soc

    def check_fit(self) -> None:
        """Raise InputError if one block of Q K^T does not fit the chip's L0C or L1.

        Kernels cut wide heads into panels, so the size of a head alone never rules a tile out.
        """
        work, kernel, soc = self.work, self.work.kernel, self.soc
        rows, tokens = align(kernel.tile_m, soc.cube_edge), align(kernel.kv_block, soc.cube_edge)
        cube_rows = min(rows, align(kernel.cube_rows or rows, soc.cube_edge))
        scores_bytes = cube_rows * tokens * ACCUMULATOR_BYTES
        panels_bytes = (rows + tokens) * min(work.head_dim, _PANEL_DEPTH) * work.element_bytes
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
        whole = self._whole_tasks()
        cut_task, cut_token = self._cuts(whole)
        task = np.concatenate([np.arange(len(whole.tokens)), cut_task])
        first = np.concatenate([np.zeros_like(whole.tokens), cut_token])
        order = np.lexsort((first, task))
        task, first, parts = task[order], first[order], np.bincount(task)
        tasks, part = whole.take(task), positions_in_runs(parts)
        tokens = np.where(part == parts[task] - 1, tasks.tokens, np.roll(first, -1)) - first
        distant, faded, clear = (
            np.clip(marked - first, 0, tokens)
            for marked in (tasks.distant_tokens, tasks.faded_tokens, tasks.clear_tokens)
        )
        return tasks._replace(
            first_token=tasks.first_token + first + tasks.leap_tokens * (distant == 0),
            tokens=tokens,
            distant_tokens=distant,
            leap_tokens=tasks.leap_tokens * (distant > 0),
            faded_tokens=faded,
            clear_tokens=clear,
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

    def _whole_tasks(self) -> Tasks:
        work, kernel, lengths = self.work, self.work.kernel, self.work.lengths
        family, most_queries = work.group, kernel.tile_m
        if self.packs_keys:
            family = min(kernel.decode_heads, kernel.tile_m)
            packed = np.full_like(lengths, family)
        elif kernel.one_token or work.top_k:  # Each token has a selection of its own.
            packed, most_queries = (
                np.full_like(lengths, min(family, kernel.tile_m) if kernel.by_token else 1),
                1,
            )
        elif kernel.merges_group and (kernel.by_token or lengths.max() * family <= kernel.tile_m):
            packed = np.full_like(lengths, min(family, kernel.tile_m))
            most_queries = ceil_div(kernel.tile_m, int(packed[0]))
        else:
            packed = np.clip(kernel.tile_m // lengths // 2 * 2, 1, family if kernel.packs_heads else 1)
        counts = ceil_div(lengths, most_queries)
        check_tasks(int(counts.sum()), work.heads)
        sequence, head = np.nonzero(np.arange(work.heads) % family % packed[:, None] == 0)
        place = positions_in_runs(counts[sequence])
        sequence, head = sequence.repeat(counts[sequence]), head.repeat(counts[sequence])
        heads = np.minimum(packed[sequence], np.minimum(family - head % family, work.heads - head))

        first_query = place * most_queries
        queries = np.minimum(most_queries, lengths[sequence] - first_query)
        tile, zero = (np.cumsum(counts) - counts)[sequence] + place, np.zeros_like(place)
        walks = self._walks(sequence, first_query, queries)
        return Tasks(sequence, tile, first_query, queries, head, heads, *walks, zero, zero + 1)

    def _walks(self, sequence: Ints, first_query: Ints, queries: Ints) -> _Walks:
        """Return the columns of Tasks from `first_token` to `clear_tokens`, for tasks that are not split."""
        work, kernel, visible = self.work, self.work.kernel, self.work.visibility
        kv_length = work.kv_lengths[sequence]
        first_position = kv_length - (work.lengths[sequence] - first_query - 1) * work.causal
        last_position = first_position + (queries - 1) * work.causal
        # Several queries need a mask, which covers whole units. A lone query of limited sight needs none.
        unit = kernel.kv_step if kernel.whole_steps else kernel.kv_block
        units = np.where(visible.is_limited & (queries == 1), 1, unit)
        begin = visible.first_recent(first_position) // units * units
        end = np.minimum(align(last_position, units), kv_length)
        clear = np.where(first_position < kv_length, first_position // units * units, end)
        if kernel.masks_all_steps and work.causal and work.lengths.max() > 1:
            clear = begin
        faded = visible.first_recent(last_position)

        distant = np.minimum(visible.sinks, begin) if visible.sinks else visible.distant(last_position)
        # The data decide what is selected. Here successive tokens take successive runs of their candidates.
        runs = np.maximum(1, visible.candidates(last_position) // np.maximum(1, distant))
        first_distant = first_query % runs * distant * bool(visible.top_k)
        if not visible.sees_recent:
            tokens, nothing = np.maximum(1, distant), np.zeros_like(distant)
            return first_distant, tokens, nothing, nothing, nothing, tokens
        first_recent = align(work.compressed_lengths[sequence], kernel.kv_block) + begin
        first_token = np.where(distant > 0, first_distant, first_recent)
        walked = align(distant, kernel.kv_block)
        leap = first_recent - first_token - walked
        return (
            first_token,
            walked + end - begin,
            distant,
            leap,
            walked + faded - begin,
            walked + clear - begin,
        )

    def _cuts(self, whole: Tasks) -> tuple[Ints, Ints]:
        """Return the task and the token at which each part but a task's first begins."""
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
        """Give each core an equal run of the listed work. Each run ends at the nearest end of a step."""
        step, costs = self.work.kernel.kv_step, self._costs(whole)
        cores = min(self.soc.cores, int(ceil_div(whole.tokens, step).sum()))
        ends = np.cumsum(costs)
        borders = np.arange(1, cores) * (ends[-1] / cores)
        task = np.searchsorted(ends, borders)
        wanted = (1 - (ends[task] - borders) / costs[task]) * whole.tokens[task]
        token = np.rint(wanted / step).astype(np.int64) * step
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
        """[row, head]: the number of the task that stands there, or -1. Each part of a tile has a row."""
        tasks = self.listed
        rows_of_tile = np.zeros(int(tasks.tile.max()) + 1, np.int64)
        np.maximum.at(rows_of_tile, tasks.tile, tasks.parts)
        check_tasks(int(rows_of_tile.sum()), self.work.heads)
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
        work, tasks, edge = self.work, self.listed, self.soc.cube_edge
        area = align(tasks.rows, edge).astype(float) * align(tasks.tokens, edge)
        depth = align(work.head_dim, edge) + align(work.output_dim, edge) * (not work.indexer)
        return 2 * int(area.sum()) * depth
