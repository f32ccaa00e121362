"""Counts reuse distances, which are the stack distances of Mattson et al. (IBM Systems Journal, 1970).

In the trace a, b, c, b, a, the second b has a distance of 2 and the second a has a distance of 3. Each would
hit in a fully associative LRU cache of that many lines. A Fenwick tree over time counts the lines whose last
access came after a given one.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.engines.compiling import compiled, inlined, unsigned
from l2sim.engines.served import CHUNK
from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.program import Table

_BINS_PER_OCTAVE = 4
_FIRST_TOUCH = 2**62


@dataclass(frozen=True)
class ReuseDistances(Tabular):
    """Each operand's accesses, reads and writes alike, counted by the size of L2 that they need to hit.

    Attributes:
        work: What was run.
        soc: The name of the chip.
        schedule: The order of the tiles, if the work has one.
        l2_size_bytes: The size of the chip's L2, which is among `sizes_bytes`.
        sizes_bytes: Sizes of a fully associative LRU cache, in rising order.
        counts: For each operand and size, the accesses that would hit at that size and miss at the one
            before.
        first_touches: For each operand, the accesses that would miss at any size.
    """

    work: str
    soc: str
    schedule: str | None
    l2_size_bytes: int
    sizes_bytes: tuple[int, ...] = field(repr=False)
    counts: Mapping[str, tuple[int, ...]] = field(repr=False)
    first_touches: Mapping[str, int]

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_frame(self) -> Frame:
        """Return a row for each size, with `counts.NAME` for each operand. First touches are at infinity."""
        columns = {
            f"counts.{name}": (*counts, self.first_touches[name]) for name, counts in self.counts.items()
        }
        return frame_of({"size_bytes": (*self.sizes_bytes, np.inf), **columns})


def count_distances(
    chunks: Iterable[tuple[Ints, Ints, Table]], lines: int, operands: Sequence[str], soc: Soc
) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]], dict[str, int]]:
    """Return the `sizes_bytes`, `counts` and `first_touches` of a ReuseDistances.

    Each chunk of the trace is three arrays, which give each access's line (a number below `lines`), its
    operand, and whether it is counted. An access that is not counted still moves its line to the top of the
    stack.
    """
    octaves = np.arange(lines.bit_length() * _BINS_PER_OCTAVE + 1) / _BINS_PER_OCTAVE
    sizes = np.union1d(np.ceil(2**octaves).astype(np.int64), [soc.l2_size_bytes // soc.line_size_bytes])
    counts = np.zeros((len(operands), len(sizes) + 1), np.int64)
    last_uses, tree, clock = np.zeros(lines, np.int32), np.zeros(2 * (lines + CHUNK), np.int32), 0
    for numbers, operand, is_counted in chunks:
        if clock + len(numbers) >= len(tree):
            clock = _renumber(last_uses, tree)
        _to_depths(numbers, last_uses, tree, clock)
        clock += len(numbers)
        bins = operand * counts.shape[1] + np.searchsorted(sizes, numbers)
        counts += np.bincount(bins[is_counted], minlength=counts.size).reshape(counts.shape)
    used = {name: row.tolist() for name, row in zip(operands, counts, strict=True) if row.any()}
    reuses = {name: tuple(row[:-1]) for name, row in used.items()}
    first_touches = {name: row[-1] for name, row in used.items()}
    return tuple((sizes * soc.line_size_bytes).tolist()), reuses, first_touches


def _renumber(last_uses: Table, tree: Table) -> int:
    """Renumber the times of last use from 1 without gaps, and return the latest.

    This lets the size of the tree follow the number of lines, and not the length of the trace.
    """
    seen = np.flatnonzero(last_uses)
    last_uses[seen[np.argsort(last_uses[seen])]] = np.arange(1, len(seen) + 1)
    nodes = np.arange(len(tree))
    tree[:] = np.minimum(nodes, len(seen)) - np.minimum(nodes & (nodes - 1), len(seen))
    return len(seen)


@compiled
def _to_depths(numbers: Ints, last_uses: Table, tree: Table, clock: int) -> None:
    """Replace each line's number by its depth in the LRU stack, which is 1 at the top."""
    seen = _up_to(tree, clock)
    for place in range(len(numbers)):
        number, now = numbers[place], clock + place + 1
        if last_uses[number]:
            numbers[place] = seen - _up_to(tree, last_uses[number]) + 1
            _add(tree, last_uses[number], -1)
        else:
            numbers[place] = _FIRST_TOUCH
            seen += 1
        _add(tree, now, 1)
        last_uses[number] = now


@inlined
def _up_to(tree: Table, time: int) -> int:
    """Count the lines that were last used at this time or before."""
    count = 0
    while time > 0:
        count += tree[unsigned(time)]
        time &= time - 1
    return count


@inlined
def _add(tree: Table, time: int, change: int) -> None:
    while time < len(tree):
        tree[unsigned(time)] += change
        time += time & -time
