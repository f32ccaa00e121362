"""Cuts the tensors into strips for stream-K and for split-K on one core, whose items cover parts of K.

A tile's strip of A or B is cut wherever an item begins or ends along K. Lines that neighbouring tiles share
are not told apart, and neither are the sets of L2.

A Stage stores only one operand in one way, so a launch takes several. Stream-K has the early rounds of whole
tiles, the shared parts, the last round, and the additions. Split-K on one core has the first panels, which
store, the others, which add, and any pass that converts the sums. Only the last of these follows a barrier.
"""

from typing import Any

import numpy as np

from l2sim.engines.analytic.strips import STRIP, Spans, Stage, Strips, between_edges, stage_of
from l2sim.hardware import Soc
from l2sim.problems.dtypes import MX_BLOCK
from l2sim.program.k_splits import PartBuilder, is_streamed, shared_items, shares_of, tensors_of_plan
from l2sim.program.lowering import item_shapes
from l2sim.program.program import Table
from l2sim.program.shapes import Steps
from l2sim.program.tensors import COLUMN_VECTORS, OPERANDS, SIDES, WORKSPACE, Tensor
from l2sim.schedules.plan import Plan


def strips_of_parts(plan: Plan, soc: Soc) -> Strips:
    """Return the strips and the Stages of a Plan that cuts K."""
    tensors, items = tensors_of_plan(plan), plan.items
    table, spans = _cut(plan, tensors, soc.line_size_bytes)
    builder = PartBuilder.on(soc, plan.gemm, plan.kernel, tensors, 1)
    build, sizes, _ = item_shapes(plan, builder, soc, plan.successors())
    numbers = np.arange(len(plan))
    if is_streamed(plan):
        runs = np.split(numbers, [shared_items(plan).start, shared_items(plan).stop])
    else:
        runs = [numbers[items.k_begin == 0], numbers[items.k_begin > 0]]
    stages: list[Stage] = []
    for run in filter(len, runs):
        stage = stage_of(build, [size[run] for size in sizes], _of_items(spans, run), [()])
        stage = stage.with_corners(items.row_begin[run], items.col_begin[run])
        stages.append(stage._replace(items=run, has_barrier=not stages))
    if is_streamed(plan):
        stages.append(_additions(plan, builder, spans, soc))
    elif WORKSPACE in tensors:
        converting = stage_of(
            builder.reduce, [size[runs[0]] for size in sizes[:2]], _of_items(spans, runs[0]), [()]
        )
        stages.append(converting._replace(adds=True))
    return Strips(table, tuple(stages), [1] * len(OPERANDS))


def _of_items(spans: Spans, items: Any) -> Spans:
    return {operand: (first[items], end[items]) for operand, (first, end) in spans.items()}


def _additions(plan: Plan, builder: PartBuilder, spans: Spans, soc: Soc) -> Stage:
    """Return the Stage in which stream-K's cores add up their shares of the shared tiles."""
    shares, (first, end) = shares_of(plan, soc), spans[WORKSPACE]
    items, rows, columns, parts = np.array(
        [(one.item, one.rows, one.columns, len(one.parts)) for one in shares]
    ).T
    first_parts = shared_items(plan).start + np.array([share.parts[0] for share in shares])
    spans = _of_items(spans, items) | {WORKSPACE: (first[first_parts], end[first_parts + parts - 1])}

    def build(rows: int, columns: int, parts: int) -> Steps:
        return builder.adding(rows, columns, np.arange(parts))

    stage = stage_of(build, [rows, columns, parts], spans, [()])
    return stage._replace(items=items, adds=True, overlaps=plan.tiles > plan.cores)


def _cut(plan: Plan, tensors: dict[int, Tensor], line_bytes: int) -> tuple[Table, Spans]:
    """Return the strips of all the tensors, and the span of each that every item uses."""
    items, tables, spans, count = plan.items, [], {}, 0
    rows, columns = items.row_end - items.row_begin, items.col_end - items.col_begin
    tiles, zeros = items.m * (items.n.max() + 1) + items.n, np.zeros_like(rows)
    for operand, tensor in tensors.items():
        # Items in one lane use the same data wherever their ranges overlap.
        if operand in SIDES["a"]:
            lane, begin, end, length = items.m, items.k_begin, items.k_end, rows
        elif operand in SIDES["b"]:
            lane, begin, end, length = items.n, items.k_begin, items.k_end, columns
        elif operand in COLUMN_VECTORS:
            lane, begin, end, length = items.n, zeros, columns, zeros + 1
        else:
            has_own_room = operand == WORKSPACE and is_streamed(plan)
            lane, begin, end, length = np.arange(len(plan)) if has_own_room else tiles, zeros, columns, rows
        (left, right), owner, first, after = between_edges(lane, begin, end)
        element_bytes = tensor.bits / 8 / (MX_BLOCK if tensor.layout == "packed" else 1)
        table = np.zeros(len(owner), STRIP)
        table["lines"] = length[owner] * (right - left) * element_bytes / line_bytes
        table["operand"], table["width"] = operand, 1
        tables.append(table)
        spans[operand] = first + count, after + count
        count += len(table)
    return np.concatenate(tables), spans
