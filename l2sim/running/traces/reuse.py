"""Reuse distances, which are the stack distances of Mattson et al. (IBM Systems Journal, 1970).

A tree of partial sums counts the lines whose last access came after a given one.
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
    """Each operand's accesses, reads and writes alike, by the size of L2 that they need.

    `counts[name][i]` of them would hit in a fully associative LRU cache of `sizes_bytes[i]`, and miss in
    one of the size before. `first_touches` miss in any. The chip's `l2_size_bytes` is among the sizes.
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
        """One row for each size, with `counts.NAME` for each operand. First touches are at infinity."""
        columns = {f"counts.{name}": (*own, self.first_touches[name]) for name, own in self.counts.items()}
        return frame_of({"size_bytes": (*self.sizes_bytes, np.inf), **columns})


def count_distances(
    chunks: Iterable[tuple[Ints, Ints, Table]], lines: int, operands: Sequence[str], soc: Soc
) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]], dict[str, int]]:
    """The last three fields. A chunk has each access's line (below `lines`), operand, and if it counts."""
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
    used = {name: own.tolist() for name, own in zip(operands, counts, strict=True) if own.any()}
    reuses = {name: tuple(own[:-1]) for name, own in used.items()}
    return (
        tuple((sizes * soc.line_size_bytes).tolist()),
        reuses,
        {name: own[-1] for name, own in used.items()},
    )


def _renumber(last_uses: Table, tree: Table) -> int:
    """Close the gaps between the last uses, so that memory follows the lines. Returns the latest."""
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
    """The lines last used at this time or before."""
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
