"""Cuts the tensors into strips, which are the units that the analytic engine keeps in L2 or loses.

A strip is the part of an operand that one tile reads over its whole depth, or the tile of C that it writes.
Where neighbouring tiles share lines, the shared lines are a separate strip. So strips never overlap, and each
tile uses a run of them, which is called a *span*. None of this depends on the order of the tiles.
"""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from math import gcd
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from cachetools import FIFOCache, cached

from l2sim.hardware import Soc
from l2sim.problems import Ints, align
from l2sim.program.lowering import corner_of, distinct_rows, item_sizes
from l2sim.program.program import Phase, Table
from l2sim.program.shapes import ShapeBuilder, Steps, phase_of_shapes
from l2sim.program.tensors import COLUMN_VECTORS, OPERANDS, SIDES, WORKSPACE, C, Tensor, allocate, tensors_of
from l2sim.schedules.plan import Items, Plan

_LARGE_TILES = 2**16

# `column` is the number of a strip's first line, and `width` is how many lines it has in one row of the
# tensor.
STRIP = np.dtype([("lines", "f8"), ("operand", "i8"), ("column", "i8"), ("width", "i8")])
# Equal spans have the same `number`. `corner` is the tile's first row or column, which tells
# apart tiles that are narrower than a line and so have one span.
SPAN = np.dtype([("first", "u4"), ("end", "u4"), ("number", "u4"), ("corner", "i4")])
Spans = dict[int, tuple[Ints, Ints]]
"""For each operand, every item's first strip and the strip after its last."""


class Stage(NamedTuple):
    """The tiles of one phase. A stream is one operand that they use, and the last is the one that they store.

    Attributes:
        phase: A Phase with the shapes of the tiles, and no items.
        operands: The operand of each stream.
        shapes: The shape of each tile. With a resident operand, the next shape is the same without that load.
        spans: The strips that are used, indexed by [tile, stream].
        adds: Whether it adds up partial sums, instead of multiplying.
        items: The Plan's items on whose cores its tiles run, if the Plan has several such Stages.
        has_barrier: Whether it waits for all the cores to end the Stage before.
        overlaps: Whether it runs beside the Stage before, and so waits only for the one before that.
    """

    phase: Phase
    operands: Ints
    shapes: Ints
    spans: Table
    distinct_spans: int
    adds: bool = False
    items: Ints | None = None
    has_barrier: bool = True
    overlaps: bool = False

    def with_corners(self, rows: Ints, columns: Ints) -> "Stage":
        """Write each tile's first row or column into its spans, and return the Stage."""
        for stream, operand in enumerate(self.operands.tolist()):
            self.spans["corner"][:, stream] = rows if operand in SIDES["a"] else columns
        return self


@dataclass(frozen=True, eq=False)
class Strips:
    """All the strips of a GEMM, and the tiles that use them.

    Attributes:
        pitches: Each operand's pitch in lines, if its strips are some columns of whole lines. Otherwise 1.
        paces: The paces of these tiles on the chips that were used last.
    """

    table: Table
    stages: tuple[Stage, ...]
    pitches: list[int]
    paces: MutableMapping[Any, Any] = field(default_factory=lambda: FIFOCache(16))


def strips_of(plan: Plan, soc: Soc) -> tuple[Strips, Ints]:
    """Return the strips, and the tile of each of the Plan's items. A search over orders cuts them once."""
    if not plan.whole_tiles:
        return _cut(plan, soc), np.arange(len(plan))
    return _cut_in_row_major_order(plan, soc), plan.tile_numbers()


@cached(
    # The cache has room for one large problem beside some small ones.
    FIFOCache(15, getsizeof=lambda strips: 8 if len(strips.stages[0].shapes) > _LARGE_TILES else 1),
    key=lambda plan, soc: (
        plan.gemm,
        plan.kernel,
        plan.slices,
        plan.b_slots,
        soc.line_size_bytes,
        soc.sector_bytes,
        soc.cube_edge,
        soc.times_vectors,
    ),
    lock=Lock(),
)
def _cut_in_row_major_order(plan: Plan, soc: Soc) -> Strips:
    order = np.argsort(plan.tile_numbers())
    items = Items(*(column[order] for column in plan.items))
    return _cut(replace(plan, items=items), soc)


def _cut(plan: Plan, soc: Soc) -> Strips:
    tensors, line_bytes = tensors_of(plan.gemm, plan.slices, plan.b_slots), soc.line_size_bytes
    addresses, _ = allocate(tensors, 0, line_bytes)
    tables, spans, count, pitches = [], {}, 0, [1] * len(OPERANDS)
    for operand in tensors:
        cut = _cut_workspace if operand == WORKSPACE else _cut_operand
        table, first, end, pitches[operand] = cut(plan, tensors, operand, soc)
        table["operand"] = operand
        table["column"] += addresses[operand] // line_bytes
        tables.append(table)
        spans[operand] = first + count, end + count
        count += len(table)

    builder = ShapeBuilder.on(soc, plan.gemm, plan.kernel, tensors, plan.slices)
    sizes = item_sizes(plan)
    holds_resident = [(False,), (True,)] if plan.kernel.resident else [(False,)]
    multiplying = stage_of(builder.multiply, sizes, spans, holds_resident)
    stages = [multiplying.with_corners(plan.items.row_begin, plan.items.col_begin)]
    if plan.slices > 1:
        # The first slice's items stand for the tiles, each of which now reads all of its slices.
        first, _ = spans[WORKSPACE]
        spans[WORKSPACE] = first, first + plan.slices
        tiles = slice(len(plan) // plan.slices)
        spans = {operand: (first[tiles], end[tiles]) for operand, (first, end) in spans.items()}
        adding = stage_of(builder.reduce, [side[tiles] for side in sizes[:2]], spans, [()])
        stages.append(adding._replace(adds=True))
    return Strips(np.concatenate(tables), tuple(stages), pitches)


def stage_of(
    build: Callable[..., Steps],
    sizes: list[Ints],
    spans: Spans,
    variants: Sequence[tuple[bool, ...]],
) -> Stage:
    """Return the Stage of tiles with these sizes. `build` makes the steps of each variant of each size."""
    examples, shapes = distinct_rows(sizes)
    sides = np.stack([side[examples] for side in sizes], axis=1).tolist()
    phase = phase_of_shapes([build(*size, *variant) for size in sides for variant in variants])
    operands, stores = phase.transfers["operand"], phase.shapes["store"]
    operands = np.append(np.unique(np.delete(operands, stores)), operands[stores[0]]).astype(np.int64)
    table = np.zeros((len(shapes), len(operands)), SPAN)
    for stream, operand in enumerate(operands.tolist()):
        table["first"][:, stream], table["end"][:, stream] = spans[operand]
    distinct, numbers = np.unique(table["first"].astype(np.int64) << 32 | table["end"], return_inverse=True)
    table["number"] = numbers.reshape(table.shape)
    return Stage(phase, operands, shapes * len(variants), table, len(distinct))


class _Cut(NamedTuple):
    """The strips of one operand. Item i uses those from `first[i]` up to `end[i]`."""

    table: Table
    first: Ints
    end: Ints
    pitch_lines: int = 1


def _cut_operand(plan: Plan, tensors: dict[int, Tensor], operand: int, soc: Soc) -> _Cut:
    tensor, line_bytes = tensors[operand], soc.line_size_bytes
    plane, (begin, length, depth_begin, depth) = corner_of(plan, tensors, operand)
    area = tensor.rectangle(begin, length, depth_begin, depth)
    if tensor.layout == "packed":
        # A strip of scales is contiguous, so it may as well be a row for each position.
        row, rows, pitch = begin, length, 0
        lane, left, right = depth_begin, 0 * begin, area.row_bytes // length
    else:
        (row, lane), rows, pitch = np.divmod(area.offset, area.pitch_bytes), area.rows, area.pitch_bytes
        left, right = _widened_to_sectors(lane, lane + area.row_bytes, pitch, soc.sector_bytes)
    rows = np.broadcast_to(rows, len(plan))
    # Tiles lie side by side in a lane, which runs either across the rows in memory or along them.
    if tensor.layout == "depth" or operand in (C, *COLUMN_VECTORS):
        edges, owner, first, end = between_edges(distinct_rows([plane, row])[1], left, right)
        (left, right), rows = edges, rows[owner]
    else:
        edges, owner, first, end = between_edges(distinct_rows([plane, lane])[1], row, row + rows)
        left, right, rows = left[owner], right[owner], edges[1] - edges[0]
    lines = rows * (right - left) * (plan.gemm.weights if operand in SIDES["b"] else 1) / line_bytes
    # Lines that two lanes or two rows share have been counted twice, and a tensor's last line in part.
    if (total := lines.sum()) * line_bytes >= tensor.size_bytes:
        lines *= align(tensor.size_bytes, soc.sector_bytes) / line_bytes / total
    table = np.zeros(len(lines), STRIP)
    table["lines"], table["column"] = lines, left // line_bytes
    table["width"] = np.maximum((right - left) // line_bytes, 1)
    crowds = pitch % line_bytes == 0 and (right - left).max() < pitch and tensor.length > 1
    return _Cut(table, first, end, pitch // line_bytes if crowds else 1)


def _cut_workspace(plan: Plan, tensors: dict[int, Tensor], operand: int, soc: Soc) -> _Cut:
    """Cut split-K's workspace into one strip for each item, with the slices of a tile next to each other."""
    area = tensors[operand].rectangle(*corner_of(plan, tensors, operand)[1])
    first = np.arange(len(plan)).reshape(-1, plan.slices).T.ravel()
    table = np.zeros(len(plan), STRIP)
    table["lines"][first], table["width"] = area.rows * area.row_bytes / soc.line_size_bytes, 1
    return _Cut(table, first, first + 1)


def _widened_to_sectors(left: Ints, right: Ints, pitch: int, sector_bytes: int) -> tuple[Ints, Ints]:
    """Return the ends of the bytes that are fetched with those from `left` up to `right` of a row.

    Under an unaligned pitch, the ends are means over the rows.
    """
    alignment = gcd(pitch, sector_bytes)
    slack = (sector_bytes - alignment) // 2
    left, right = left // alignment * alignment - slack, align(right, alignment) + slack
    # What overhangs one end of a row belongs to the other end of the next, unless the row is short.
    spare = np.maximum(right - left - pitch, 0)
    return left + slack + spare // 2, right + slack - (spare - spare // 2)


def between_edges(lane: Ints, begin: Ints, end: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Cut the lanes into stretches, at both ends of every item's range.

    Return four arrays: the two ends of each stretch, which are equal in a gap that no item uses; an item that
    uses each stretch; each item's first stretch; and the stretch after each item's last.
    """
    lane_length = int(end.max()) + 1
    ends = (lane * lane_length + np.stack([begin, end])).ravel()
    edges, places = np.unique(ends, return_inverse=True)
    first, after = np.split(places, 2)
    starter, begun, reach = np.zeros((3, len(edges)), np.int64)
    starter[first], begun[first] = np.arange(len(first)), first
    np.maximum.at(reach, first, after)
    used = np.maximum.accumulate(reach)[:-1] > np.arange(len(edges) - 1)
    stretches = np.stack([edges[:-1], np.where(used, edges[1:], edges[:-1])]) % lane_length
    return stretches, starter[np.maximum.accumulate(begun)[:-1]], first, after
