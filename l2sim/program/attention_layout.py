"""Where attention's tensors, and the rings of each core's workspace, lie in memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Ints, align
from l2sim.problems.attention import Attention
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.program.attention_tasks import AttentionTasks, Tasks
from l2sim.program.flow import runs, table_of
from l2sim.program.program import TRANSFER, Table
from l2sim.schedules.plan import Plan

OPERANDS = ("Q", "K", "V", "O", "S", "P", "partial_O", "mask", "split_O", "gathered_KV")
Q, K, V, OUT, S, P, PARTIAL, MASK, SPLIT, GATHERED = range(len(OPERANDS))
_MASK_PITCH_BYTES = 1024
_GATHERED_SLOTS = 4  # steps, as in SparseFlashAttention
_LARGEST_GATHERED_BLOCK = 4  # tokens. The cube of that kernel loads larger selected blocks itself.
_LARGEST_DIRECT_OUTPUT = 128 * 128  # elements. CANN sends a larger partial O through L2 on any chip.


class Layout(NamedTuple):
    """A tensor of sequences, each of tokens x heads if it is `by_token`, and otherwise of heads x tokens."""

    heads: int
    dim: int
    element_bytes: int
    lengths: Ints
    by_token: bool

    @property
    def size_bytes(self) -> int:
        return int(self.lengths.sum()) * self.heads * self.dim * self.element_bytes

    def corner(self, sequence: Ints, token: Ints, head: Ints) -> Ints:
        """Return the bytes from the tensor's start to this token's row, and along the row to this head."""
        start = (np.cumsum(self.lengths) - self.lengths)[sequence] * self.heads
        row = token * self.heads if self.by_token else head * self.lengths[sequence] + token
        elements: Ints = np.stack([start + row, head * self.by_token]) * self.dim
        return elements * self.element_bytes

    def rectangles(self, operand: int, kind: int, first: Any, tokens: Ints, heads: Any) -> Table:
        """Return copies that count from a task's own first token and head.

        Unless the tensor is `by_token`, several heads go together only with all their tokens.
        """
        head_bytes = self.dim * self.element_bytes
        if not self.by_token or self.heads == 1:
            return runs(operand, kind, first * head_bytes, tokens * heads * head_bytes)
        pitch = {"pitch_bytes": self.heads * head_bytes, "pitch_elements": self.heads * self.dim}
        rectangles = {
            "offset": first * self.heads * head_bytes,
            "rows": tokens,
            "row_bytes": heads * head_bytes,
        }
        return table_of(TRANSFER, len(tokens), operand=operand, kind=kind, **pitch, **rectangles)


@dataclass(frozen=True)
class AttentionMemory:
    """The size of each operand in one launch, and the place in it at which each task begins."""

    tasks: AttentionTasks
    plan: Plan

    @property
    def work(self) -> Attention:
        return self.tasks.work

    @property
    def soc(self) -> Soc:
        return self.tasks.soc

    @cached_property
    def planned(self) -> Tasks:
        """The tasks, in the Plan's order."""
        return self.tasks.listed.take(self.tasks.numbers_in(self.plan))

    def layout(self, operand: int) -> Layout:
        """Return the layout of Q, K, V or O."""
        work = self.work
        dim = work.head_dim if operand in (Q, K) else work.output_dim
        if operand in (Q, OUT):
            size = work.output_bytes if operand == OUT else work.element_bytes
            return Layout(work.heads, dim, size, work.lengths, work.kernel.by_token)
        tokens = work.kv_lengths * (work.visibility.sees_recent or not work.compression)
        entries = align(np.maximum(1, work.compressed_lengths), work.kernel.kv_block) * bool(work.compression)
        lengths = align(entries + tokens, work.page_size or 1)
        if work.latent:  # Its elements may be of two widths, so it is laid out in bytes.
            return Layout(1, work.key_bytes, 1, lengths, work.kv_by_token)
        return Layout(work.key_heads, dim, work.kv_element_bytes, lengths, work.kv_by_token)

    @cached_property
    def ring_pieces(self) -> dict[int, tuple[int, int]]:
        """For each operand that goes through L2: the bytes of each piece of a slot, and their number."""
        work, kernel, rows = self.work, self.work.kernel, int(self.planned.rows.max())
        scores, blocks = rows * kernel.kv_block, kernel.kv_step // kernel.kv_block
        pieces: dict[int, tuple[int, int]] = {}
        if not self.soc.direct_vector_path:
            pieces |= {S: (scores * kernel.sum_bytes, blocks), P: (scores * work.element_bytes, blocks)}
        is_scattered = work.top_k and work.top_k_block <= _LARGEST_GATHERED_BLOCK
        if kernel.gathers_kv and is_scattered and work.latent and not self.soc.direct_vector_path:
            pieces[GATHERED] = (kernel.kv_block * work.token_bytes, blocks)
        # CANN's kernel for MLA makes room in UB for its larger output.
        fits_ub = work.latent or kernel.tile_m * work.output_dim <= _LARGEST_DIRECT_OUTPUT
        if not (self.soc.direct_vector_path and fits_ub):
            rows = max(rows, kernel.tile_m * kernel.whole_tiles)
            pieces[PARTIAL] = (rows * work.output_dim * kernel.sum_bytes, 1)
        return {
            operand: (align(size, self.soc.line_size_bytes), count)
            for operand, (size, count) in pieces.items()
        }

    def slots(self, operand: int) -> int:
        return _GATHERED_SLOTS if operand == GATHERED else self.work.kernel.slots

    def _ring_bytes(self, operand: int) -> int:
        size_bytes, pieces = self.ring_pieces.get(operand, (0, 0))
        ring_bytes = self.slots(operand) * pieces * size_bytes
        return ring_bytes + (self.part_bytes if operand == PARTIAL and self.spills else 0)

    @property
    def partial_overflows_ub(self) -> bool:
        """Whether the partial O goes through L2 although the chip has the direct path."""
        return self.soc.direct_vector_path and PARTIAL in self.ring_pieces

    @property
    def spills(self) -> bool:
        return self.work.kernel.spills_output and PARTIAL in self.ring_pieces

    @property
    def part_bytes(self) -> int:
        """The room for the output of one part of a split task."""
        size_bytes = int(self.planned.rows.max()) * self.work.output_dim * ACCUMULATOR_BYTES
        return align(size_bytes, self.soc.line_size_bytes)

    @property
    def mask_pitch_bytes(self) -> int:
        return max(_MASK_PITCH_BYTES, self.work.kernel.kv_block)

    def sizes(self) -> dict[int, int]:
        """Return the bytes to allocate for each operand."""
        tasks = self.planned
        sizes = {operand: self.layout(operand).size_bytes for operand in (Q, K, V, OUT)}
        sizes |= {} if self.work.has_values else {V: 0}
        sizes |= {operand: self.plan.cores * self._ring_bytes(operand) for operand in (S, P, PARTIAL)}
        sizes[MASK] = int(tasks.queries.max()) * self.mask_pitch_bytes
        sizes[SPLIT] = int(np.count_nonzero(tasks.parts > 1)) * self.part_bytes
        return sizes | {GATHERED: self.plan.cores * self._ring_bytes(GATHERED)}

    @cached_property
    def corners(self) -> Ints:
        """[2, task, operand]: the bytes from a tensor's start to a task's first row, and along that row."""
        tasks = self.planned
        corners = np.zeros((2, len(self.plan), len(OPERANDS)), np.int64)
        for operand in (Q, OUT):
            corners[..., operand] = self.layout(operand).corner(
                tasks.sequence, tasks.first_query, tasks.first_head
            )
        for operand in (K, V):
            key_head = tasks.first_head // self.work.group
            corners[..., operand] = self.layout(operand).corner(tasks.sequence, tasks.first_token, key_head)
        for operand in (S, P, PARTIAL, GATHERED):
            corners[0, :, operand] = self.plan.items.core * self._ring_bytes(operand)
        is_part = self.tasks.listed.parts > 1
        corners[0, :, SPLIT] = (np.cumsum(is_part) - is_part)[
            self.tasks.numbers_in(self.plan)
        ] * self.part_bytes
        return corners
