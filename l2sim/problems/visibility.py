"""Which cached tokens a query of causal attention sees.

For example, with `window=128` and `sinks=4`, the query of the 1,000th token sees the last 128 tokens and the
first 4. That query's *position* is 1,000. In general, what a query sees has two parts:

- Its *recent* tokens end with the query's token. They are all the tokens so far, or only those of its window
  or its chunk.
- Its *distant* entries are the sinks, the compressed entries, or the entries that an indexer has selected.
  With `compression`, a `top_k` selects among the compressed entries.

The "sink" of gpt-oss, MiMo and DeepSeek-V4 is something else: one learned number for each head, which joins
the softmax. It reads no K or V, so it needs no setting.

In a real model, the data decide which tokens are selected. l2sim gives each query one unbroken run of `top_k`
tokens, and gives successive queries successive runs. That moves the right number of bytes, but a board makes
many small copies in place of a few large ones, and so may be slower. No published measurement tests any of
these settings.
"""

from typing import NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.units import counted
from l2sim.problems.arithmetic import Ints

_NO_LIMIT = 2**40


class Visibility(NamedTuple):
    """The settings of an Attention that limit what a query sees. Each is 0 if the attention lacks it."""

    window: int = 0
    chunk: int = 0
    sinks: int = 0
    top_k: int = 0
    compression: int = 0

    def check(self) -> None:
        """Raise InputError for settings that do not go together."""
        if self.sinks and not self.window:
            raise InputError("sinks are the tokens that stay in sight beside a window; give window too")
        allowed = ({"chunk"}, {"top_k"}, {"window", "sinks"}, {"window", "compression", "top_k"})
        given = [key for key, value in self._asdict().items() if value]
        lacks_compression = self.window and self.top_k and not self.compression
        if lacks_compression or not any(together.issuperset(given) for together in allowed):
            raise InputError(
                f"{' and '.join(given)} do not go together. Give chunk alone, top_k alone, window with or "
                "without sinks, or compression with or without window and top_k"
            )

    @property
    def is_limited(self) -> bool:
        return any(self)

    @property
    def sees_recent(self) -> bool:
        """Whether a query sees any tokens beside its distant entries."""
        return bool(self.window) or not (self.top_k or self.compression)

    def first_recent(self, positions: Ints) -> Ints:
        """Return the index of each query's first recent token, counted from 0."""
        if self.chunk:
            return (positions - 1) // self.chunk * self.chunk
        if self.window:
            return np.maximum(0, positions - self.window)
        return np.zeros_like(positions) if self.sees_recent else positions

    def candidates(self, positions: Ints) -> Ints:
        """Return the number of entries from which each query's distant entries are taken."""
        if self.sinks:
            return np.minimum(self.sinks, self.first_recent(positions))
        return positions // (self.compression or 1) * bool(self.top_k or self.compression)

    def distant(self, positions: Ints) -> Ints:
        """Return how many distant entries a query sees."""
        return np.minimum(self.candidates(positions), self.top_k or _NO_LIMIT)

    def pairs(self, tokens: int) -> int:
        """Return how many entries the first `tokens` queries of a sequence see, all together."""
        if self.chunk:
            chunks, rest = divmod(tokens, self.chunk)
            return chunks * _capped_sum(self.chunk) + _capped_sum(rest)
        recent = _capped_sum(tokens, (self.window + self.sinks) or _NO_LIMIT) * self.sees_recent
        if not (self.top_k or self.compression):
            return recent
        # Each number of candidates holds for `compression` positions in a row.
        period, most = self.compression or 1, self.top_k or _NO_LIMIT
        last, rest = divmod(tokens, period)
        return recent + period * _capped_sum(max(0, last - 1), most) + (rest + 1) * min(last, most)

    def entries_read(self, lengths: Ints, kv_lengths: Ints) -> Ints:
        """Return, for each sequence, the fewest entries that its last `lengths` queries see between them."""
        first = kv_lengths - lengths + 1
        if self.sinks:
            return kv_lengths - self.first_recent(first) + self.distant(first)
        return (kv_lengths - self.first_recent(first)) * self.sees_recent + self.distant(kv_lengths)

    def __str__(self) -> str:
        """Return the words that complete "each token sees ..."."""
        distant = f"entries compressed {self.compression:,} to 1" if self.compression else "tokens"
        words = {
            f"a window of {self.window:,}": self.window,
            f"its chunk of {self.chunk:,}": self.chunk,
            f"the first {counted(self.sinks, 'token')}": self.sinks,
            f"the top {self.top_k:,} {distant}" if self.top_k else distant: self.top_k or self.compression,
        }
        return " and ".join(text for text, value in words.items() if value)


def _capped_sum(count: int, most: int = _NO_LIMIT) -> int:
    """Return the sum of the numbers from 1 to `count`, of which none counts for more than `most`."""
    rising = min(count, most)
    return rising * (rising + 1) // 2 + (count - rising) * most
