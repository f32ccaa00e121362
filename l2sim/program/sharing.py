"""Finds what a Program's transfers have in common: panels that cores read together, and cache lines.

Which lines are shared decides how L2 can be simulated. The engines have three caches, from the quickest to
the most general. The *block cache* keeps each transfer's rectangle as one entry, the *line cache* keeps each
line, and the *general cache* also has sectors, copies in partitions and more policies. Each `why_...`
function returns the reason that a quicker cache will not do, as a clause for a message, or "" if it will.

If the block cache is asked for, the line cache runs in its place in these cases, and a note says so:

- The replacement policy is not LRU, partitions keep copies, or transfers take only some sectors of a line.
- Transfers that share lines make up over 0.5% of the bytes. The lines on the edges between whole tiles do not
  count if the index is hashed, because the block cache follows those.
- Unaligned rows are so short that over 2% of the bytes would be counted twice.
- The work is neither a single GEMM, nor attention, nor copies that are known to share no lines. The same
  holds for a GEMM whose kernel has `separate`, `row_copies`, `offsets` or `epilogue_passes`. Each kind of
  work decides this in `why_not_block_cache`.
- A modulo index may decide what hits. That is assumed for any work but a GEMM. For a GEMM,
  `Model.sets_decide` in running/model.py asks the analytic engine, which overlooks some conflicts in a small
  L2.
"""

from collections.abc import Sequence

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Ints, ceil_div
from l2sim.program.program import CROWDED_OPERANDS, Phase, Program
from l2sim.schedules.k_splits import StreamK
from l2sim.schedules.plan import Plan

_MAX_PAIRS = 2**21  # With more pairs of a base and an offset than this, an operand is taken to share lines.
# The block cache is still used if transfers that share lines have at most this share of all bytes,
_NEGLIGIBLE_SHARE = 0.005
# and if the lines that it would count twice have at most this share.
_MAX_DOUBLED_SHARE = 0.02


def count_sharers(plan: Plan, first_rounds: Ints | int) -> Ints:
    """Return, by [item, A or B], how many items load the same panels at the same time, itself included.

    They are the items of its wave that read the same strip, and that start at the same round of K.
    """
    items = plan.items
    start_in_k = items.k_slice * plan.cores + first_rounds
    together = _pair_numbers(_pair_numbers(_steps_together(plan), start_in_k), items.group)
    sharers = np.empty((len(plan), CROWDED_OPERANDS), np.int64)
    for operand, begin in enumerate((items.row_begin, items.col_begin)):
        strip = _pair_numbers(together, begin)
        sharers[:, operand] = np.bincount(strip)[strip]
    return sharers


def count_crowds(plan: Plan) -> Ints:
    """Return, for each item, how many items move through K together with it, itself included."""
    together = _steps_together(plan)
    crowds: Ints = np.bincount(together)[together]
    return crowds


def _steps_together(plan: Plan) -> Ints:
    """Return a number for each item, which is equal for items that begin one place in K side by side."""
    items, waves = plan.items, plan.waves()
    if not plan.cuts_k:
        return waves
    if isinstance(plan.schedule, StreamK):
        # A core whose run of panels crosses into a second tile has one item more, but is no later for it.
        is_whole = items.k_end - items.k_begin == plan.gemm.k
        waves = np.where(is_whole, (np.cumsum(is_whole) - 1) // plan.cores, len(plan) + waves)
    return _pair_numbers(waves, items.k_begin)


def _pair_numbers(major: Ints, minor: Ints) -> Ints:
    """Give each distinct pair of a `major` and a `minor` a small number, and return every pair's number."""
    return np.unique(major * (minor.max() + 1) + minor, return_inverse=True)[1]


def mark_exclusive(phases: Sequence[Phase], operand: int, line_size_bytes: int) -> None:
    """Mark the operand's transfers as exclusive if any two that share a line are the same rectangle.

    The line cache then need not search for a rectangle that it has not seen, and the block cache may treat
    each rectangle as one entry.
    """
    exclusive = _is_exclusive(phases, operand, line_size_bytes)
    for phase in phases:
        phase.transfers["exclusive"][phase.transfers["operand"] == operand] = exclusive


def why_line_cache_is_needed(program: Program, soc: Soc, tiled: bool) -> str:
    """Return why the block cache cannot stand in for the line cache, or "" if it can.

    `tiled` says that transfers which share lines lie side by side, as those of a GEMM's whole tiles do. With
    a hashed index, the block cache can follow the lines on the edges between such transfers.
    """
    if soc.l2_replacement != "lru":
        return "the block cache models only LRU replacement"
    if reason := why_general_cache_is_needed(program.phases, soc):
        return reason
    follows_edges = tiled and soc.l2_index == "hashed" and soc.l2_sets > 1
    total_bytes = sharing_bytes = doubled_bytes = 0.0
    for phase in program.phases:
        transfers, line_bytes = phase.transfers, soc.line_size_bytes
        rows, shared = transfers["rows"] * ~transfers["bypass"], ~transfers["exclusive"]
        row_bytes, pitch = transfers["row_bytes"], transfers["pitch_bytes"]
        shares_only_edges = shared & (pitch % line_bytes > 0) & (row_bytes < pitch) & follows_edges
        total_bytes += phase.total(rows * row_bytes)
        sharing_bytes += phase.total(rows * row_bytes * (shared & ~shares_only_edges))
        # A line that straddles both edges of a short row counts twice.
        doubled_bytes += phase.total(rows * np.maximum(line_bytes - row_bytes, 0) * shares_only_edges)
    if sharing_bytes > _NEGLIGIBLE_SHARE * total_bytes or doubled_bytes > _MAX_DOUBLED_SHARE * total_bytes:
        return "different transfers may share cache lines"
    return ""


def why_general_cache_is_needed(phases: Sequence[Phase], soc: Soc) -> str:
    """Return why these phases need the general cache on this chip, or "" if the line cache will do."""
    if soc.sectors_per_line > 1 and not all(_has_whole_lines(phase, soc.line_size_bytes) for phase in phases):
        return why_line_cache_falls_short(soc) or "some transfers take only some sectors of a line"
    return why_line_cache_falls_short(soc)


def why_line_cache_falls_short(soc: Soc) -> str:
    """Return why any work on this chip needs the general cache, which pays for every line; or else ""."""
    if soc.l2_replacement not in ("lru", "fifo", "random"):
        return f"the faster caches do not model {soc.l2_replacement} replacement"
    return "this chip's partitions keep copies of a line" if soc.l2_copies > 1 else ""


def _has_whole_lines(phase: Phase, line_bytes: int) -> bool:
    """Return whether every row of every transfer certainly begins and ends on the edge of a line."""
    transfers = phase.transfers
    rows, row_bytes, pitch = transfers["rows"], transfers["row_bytes"], transfers["pitch_bytes"]
    lengths = np.where((rows == 1) | (row_bytes == pitch), rows * row_bytes, np.gcd(row_bytes, pitch))
    bases = phase.bases[:, np.unique(transfers["operand"])]
    return not any((sizes % line_bytes).any() for sizes in (lengths, transfers["offset"], bases))


def _is_exclusive(phases: Sequence[Phase], operand: int, line_bytes: int) -> bool:
    """Return True only if it is certain that the operand's rectangles are equal or share no line.

    A tensor has one pitch, so each rectangle is a span of rows times a span of columns. It is enough that any
    two spans of rows are equal or apart, and that any two spans of columns are too.
    """
    row_spans, column_spans = [], []
    origin = min(int(phase.bases[:, operand].min()) for phase in phases) // line_bytes * line_bytes
    for phase in phases:
        for index in range(len(phase.shapes)):
            transfers = phase.transfers_of(index)
            transfers = transfers[transfers["operand"] == operand]
            if not len(transfers):
                continue
            bases = phase.bases[phase.items["shape_index"] == index, operand] - origin
            rows, row_bytes = transfers["rows"], transfers["row_bytes"]
            pitch = int(transfers["pitch_bytes"][0])
            if pitch and pitch % line_bytes == 0:
                row, column = np.divmod(transfers["offset"], pitch)
                base_row, base_column = np.divmod(bases, pitch)
                row_spans.append(_spans(base_row, row, rows, 1))
                column_spans.append(_spans(base_column, column, row_bytes, line_bytes))
            elif ((rows == 1) | (row_bytes == pitch)).all():
                # Each transfer is one run of bytes. Runs that share a line are not the same rectangle.
                runs = _spans(bases, transfers["offset"], rows * row_bytes, 1)
                if runs is None or (runs[0] % line_bytes).any():
                    return False
                column_spans.append(runs)
            else:
                return False
    return _equal_or_apart(row_spans) and _equal_or_apart(column_spans)


def _spans(bases: Ints, offsets: Ints, lengths: Ints, unit: int) -> Ints | None:
    """Return the begin and the end of the span from every base plus every offset, rounded out to whole units.

    Return None if there are too many spans to list.
    """
    bases = np.unique(bases)
    if (offsets == offsets[0]).all() and (lengths == lengths[0]).all():
        offsets, lengths = offsets[:1], lengths[:1]
    if len(bases) * len(offsets) > _MAX_PAIRS:
        return None
    begin = bases[:, None] + offsets
    return np.stack([begin.ravel() // unit, ceil_div(begin + lengths, unit).ravel()])


def _equal_or_apart(spans: list[Ints | None]) -> bool:
    """Return whether any two spans are equal or do not overlap. Spans that were not listed may overlap."""
    listed = [span for span in spans if span is not None]
    if len(listed) < len(spans):
        return False
    if not listed:
        return True
    begin, end = np.hstack(listed)
    order = np.argsort(begin)
    begin, end = begin[order], end[order]
    is_apart = begin[1:] >= end[:-1]
    is_equal = (begin[1:] == begin[:-1]) & (end[1:] == end[:-1])
    return bool((is_apart | is_equal).all())
