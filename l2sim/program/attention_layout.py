"""Where the tokens and heads of attention's tensors lie in memory."""

from typing import Any, NamedTuple

import numpy as np

from l2sim.program.flow import runs, table_of
from l2sim.program.program import TRANSFER, Table
from l2sim.workload import Ints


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
