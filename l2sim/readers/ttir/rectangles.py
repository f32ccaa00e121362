"""Turns one program's block of pointers, and its mask, into the rectangles of bytes that it copies.

A tile of a matrix is one rectangle, and a mask on its rows or columns makes that rectangle smaller. Gathered
rows are a rectangle each, unless they happen to be evenly spaced. An element that several pointers share, as
in a broadcast, is copied once.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from l2sim.problems import Ints
from l2sim.readers.ttir.blocks import Array
from l2sim.readers.ttir.parsing import Type


class Footprint(NamedTuple):
    """What one access copies.

    Attributes:
        rectangles: One row for each rectangle, with its offset from the lowest byte, its rows, the bytes of
            each row and its pitch.
        lowest: The offset of that lowest byte, as the pointers' terms give it.
        span_bytes: The distance from the lowest byte to the end of the highest.
        extents: How many indices the mask keeps along each axis.
    """

    rectangles: Ints
    lowest: int
    span_bytes: int
    extents: tuple[int, ...]


NOTHING = Footprint(np.zeros((0, 4), np.int64), 0, 0, ())


def footprint_of(offsets: Sequence[Array], masks: Sequence[Array], block: Type) -> Footprint:
    """Return the footprint of the sum of `offsets`, where all of `masks` hold.

    Both are one program's terms.
    """
    extents, factors = list(block.shape), [np.zeros(1, np.int64)]
    for axes in _coupled_axes([*offsets, *masks]):
        offset = sum((term for term in offsets if _axes_of(term) & axes), np.zeros((), np.int64))
        kept = reduce(np.logical_and, (term for term in masks if _axes_of(term) & axes), np.ones((), bool))
        offset, kept = np.broadcast_arrays(offset, kept)
        if not kept.any():
            return NOTHING
        for axis in axes:
            extents[axis] = int(kept.any(tuple(set(range(kept.ndim)) - {axis})).sum())
        factors.append(np.unique(offset[kept]))

    # The factor with the closest elements runs along the rows, and the others say where the rows begin.
    factors.sort(key=lambda factor: np.diff(factor).min(initial=2**62))
    along, begins = factors[0], np.unique(reduce(np.add.outer, factors[1:], np.zeros(1, np.int64)))
    if len(begins) > 1 and np.diff(begins).min() <= along[-1] - along[0]:  # The rows overlap or interleave.
        along, begins = np.unique(np.add.outer(begins, along)), np.zeros(1, np.int64)
    firsts = np.flatnonzero(np.diff(along, prepend=along[0] - 1 - block.element_bytes) != block.element_bytes)
    starts, lengths = along[firsts] - along[0], np.diff(firsts, append=len(along)) * block.element_bytes
    if len(begins) == 1:
        rectangles = _evenly_spaced(starts, lengths)
    else:
        rows = _evenly_spaced(begins - begins[0], np.zeros_like(begins))
        rectangles = np.tile(rows, (len(starts), 1))
        rectangles[:, 0] += starts.repeat(len(rows))
        rectangles[:, 2] = lengths.repeat(len(rows))
    span_bytes = int(begins[-1] - begins[0] + along[-1] - along[0]) + block.element_bytes
    return Footprint(rectangles, int(begins[0] + along[0]), span_bytes, tuple(extents))


def _axes_of(term: Array) -> set[int]:
    return {axis for axis, size in enumerate(term.shape) if size > 1}


def _coupled_axes(terms: Sequence[Array]) -> list[set[int]]:
    """Split the axes into the smallest groups such that each term varies within only one group."""
    groups: list[set[int]] = []
    for axes in map(_axes_of, terms):
        touching = [group for group in groups if group & axes]
        groups = [group for group in groups if group not in touching] + [axes.union(*touching)]
    return groups


def _evenly_spaced(starts: Ints, lengths: Ints) -> Ints:
    """Join rising runs into rectangles, wherever they are equally long and have the smallest gap."""
    gaps = np.diff(starts)
    pitch = gaps.min(initial=2**62)
    firsts = np.flatnonzero(np.append(True, (gaps != pitch) | (np.diff(lengths) != 0)))
    rows = np.diff(firsts, append=len(starts))
    return np.stack([starts[firsts], rows, lengths[firsts], np.where(rows > 1, pitch, 0)], axis=1)
