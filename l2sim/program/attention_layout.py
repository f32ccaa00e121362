"""Says where attention's tensors and its workspace lie in memory.

The cube and the vector cores hand each other data through *rings* in the workspace. Each core has one ring
for each such operand. A ring has `kernel.slots` slots, which successive steps use in turn, and a slot has one
*piece* for each block of its step.

The pages of a paged KV cache lie in order here. A real cache scatters them, which matters only under a modulo
index.
"""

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

# S has the scores, P their softmax, and partial_O one step's P V. split_O has the output of each part of a
# task whose K and V are split, and gathered_KV the selected tokens of sparse attention.
OPERANDS = ("Q", "K", "V", "O", "S", "P", "partial_O", "mask", "split_O", "gathered_KV")
Q, K, V, OUT, S, P, PARTIAL, MASK, SPLIT, GATHERED = range(len(OPERANDS))
_MASK_PITCH_BYTES = 1024
_GATHERED_SLOTS = 4  # SparseFlashAttention's ring holds so many steps.
_LARGEST_GATHERED_BLOCK = 4  # If more tokens are selected together, that kernel's cube loads them itself.
LARGEST_DIRECT_OUTPUT = 128 * 128  # CANN sends a partial O of more elements through L2 on any chip.


class Layout(NamedTuple):
    """How Q, K, V or O is stored: as sequences of `lengths` tokens, with `heads` heads of `dim` elements.

    If it is `by_token`, each row in memory is one token with all its heads. Otherwise each row is one token
    of one head, and a sequence has all the tokens of its first head, then all those of the next.
    """

    heads: int
    dim: int
    element_bytes: int
    lengths: Ints
    by_token: bool

    @property
    def size_bytes(self) -> int:
        return int(self.lengths.sum()) * self.heads * self.dim * self.element_bytes

    def corner(self, sequence: Ints, token: Ints, head: Ints) -> Ints:
        """Return two offsets in bytes: from the tensor's start to a token's row, and along it to a head."""
        start = (np.cumsum(self.lengths) - self.lengths)[sequence] * self.heads
        row = token * self.heads if self.by_token else head * self.lengths[sequence] + token
        elements: Ints = np.stack([start + row, head * self.by_token]) * self.dim
        return elements * self.element_bytes

    def rectangles(self, operand: int, kind: int, first: Any, tokens: Ints, heads: Any) -> Table:
        """Return transfers of `tokens` tokens by `heads` heads, which begin `first` tokens into a task.

        Their offsets count from the task's own first token and head. Unless the tensor is `by_token`, a
        transfer can have several heads only if it has all their tokens.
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
        # Under compression, a sequence has its compressed entries first, and then any tokens of a window.
        tokens = work.kv_lengths * (work.visibility.sees_recent or not work.compression)
        entries = align(np.maximum(1, work.compressed_lengths), work.kernel.kv_block) * bool(work.compression)
        lengths = align(entries + tokens, work.page_size or 1)
        if work.latent:  # Its elements may be of two widths, so it is laid out in bytes.
            return Layout(1, work.key_bytes, 1, lengths, work.kv_by_token)
        return Layout(work.key_heads, dim, work.kv_element_bytes, lengths, work.kv_by_token)

    @cached_property
    def ring_pieces(self) -> dict[int, tuple[int, int]]:
        """For each operand that has a ring, the bytes of one piece and the number of pieces in a slot.

        An operand that is handed over on the core, without going through L2, has no entry.
        """
        work, kernel, rows = self.work, self.work.kernel, int(self.planned.rows.max())
        scores, blocks = rows * kernel.kv_block, kernel.kv_step // kernel.kv_block
        pieces: dict[int, tuple[int, int]] = {}
        if not self.soc.direct_vector_path:
            pieces |= {S: (scores * kernel.sum_bytes, blocks), P: (scores * work.element_bytes, blocks)}
        is_scattered = work.top_k and work.top_k_block <= _LARGEST_GATHERED_BLOCK
        if kernel.gathers_kv and is_scattered and work.latent and not self.soc.direct_vector_path:
            pieces[GATHERED] = (kernel.kv_block * work.token_bytes, blocks)
        # CANN's kernel for MLA makes room in UB for its larger output.
        fits_ub = work.latent or kernel.tile_m * work.output_dim <= LARGEST_DIRECT_OUTPUT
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
        """Return the size of one core's ring. Room for a spilt sum of O follows the partial O's slots."""
        size_bytes, pieces = self.ring_pieces.get(operand, (0, 0))
        ring_bytes = self.slots(operand) * pieces * size_bytes
        return ring_bytes + (self.part_bytes if operand == PARTIAL and self.spills else 0)

    @property
    def partial_overflows_ub(self) -> bool:
        """Whether the partial O goes through L2 although the chip has the direct path."""
        return self.soc.direct_vector_path and PARTIAL in self.ring_pieces

    @property
    def spills(self) -> bool:
        """Whether the running sum of O is stored after each step, and loaded again for the next."""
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
        if not self.work.has_values:
            sizes[V] = 0
        sizes |= {operand: self.plan.cores * self._ring_bytes(operand) for operand in (S, P, PARTIAL)}
        sizes[MASK] = int(tasks.queries.max()) * self.mask_pitch_bytes
        sizes[SPLIT] = int(np.count_nonzero(tasks.parts > 1)) * self.part_bytes
        return sizes | {GATHERED: self.plan.cores * self._ring_bytes(GATHERED)}

    @cached_property
    def corners(self) -> Ints:
        """Where each task begins in each operand, by [2, task, operand].

        The first axis has the two offsets of `Layout.corner`, which add up to the offset in the tensor.
        """
        tasks = self.planned
        corners = np.zeros((2, len(self.plan), len(OPERANDS)), np.int64)
        of_queries = tasks.sequence, tasks.first_query, tasks.first_head
        of_keys = tasks.sequence, tasks.first_token, tasks.first_head // self.work.group
        for operand, place in ((Q, of_queries), (OUT, of_queries), (K, of_keys), (V, of_keys)):
            corners[..., operand] = self.layout(operand).corner(*place)
        for operand in (S, P, PARTIAL, GATHERED):
            corners[0, :, operand] = self.plan.items.core * self._ring_bytes(operand)
        is_part = self.tasks.listed.parts > 1
        parts_before: Ints = np.cumsum(is_part) - is_part
        corners[0, :, SPLIT] = parts_before[self.tasks.numbers_in(self.plan)] * self.part_bytes
        return corners
