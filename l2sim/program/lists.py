"""Builds Programs with no arithmetic, in which each core makes a list of transfers in order.

They replay a user's streams of reads and writes, and they put L2 into a given state before a launch.
"""

from collections.abc import Sequence

import numpy as np

from l2sim.base.errors import InputError
from l2sim.hardware import Soc
from l2sim.problems import align, ceil_div
from l2sim.program.program import (
    COMPUTE,
    ITEM,
    MAX_LINES,
    NO_ITEM,
    READ,
    SHAPE,
    TRANSFER,
    UPDATE,
    Phase,
    Pipeline,
    Program,
    Table,
)

_LINES_PER_COPY = 64
# A hash fills the sets unevenly, so it takes this many times L2's size in lines to leave no way empty.
_HASHED_OVERFILL = 3


def program_of_lists(
    operands: tuple[str, ...],
    transfers: Table,
    lengths: Sequence[int],
    end_address: int,
    overlapped: bool = False,
) -> Program:
    """Return a Program that deals out `transfers`: core 0 makes the first `lengths[0]`, and so on.

    Each core's list is one item whose bases are 0, so a transfer's offset is its address. A core waits for
    each transfer to end before it starts the next, unless its loads are `overlapped`.
    """
    shapes, items = np.zeros(len(lengths), SHAPE), np.zeros(len(lengths), ITEM)
    shapes["loads"], shapes["first_load"] = lengths, np.cumsum(lengths) - lengths
    items["shape_index"], items["successor"] = np.arange(len(lengths)), NO_ITEM
    items["crowd"] = np.count_nonzero(lengths)
    first_items = np.where(shapes["loads"] > 0, items["shape_index"], NO_ITEM).astype(np.int64)
    bases = np.zeros((len(lengths), len(operands)), np.int64)
    phase = Phase(
        Pipeline(awaits_loads=not overlapped),
        transfers,
        np.zeros(0, COMPUTE),
        shapes,
        items,
        bases,
        first_items,
    )
    return Program(operands, (phase,), {}, end_address)


def dirtying(last: Program, soc: Soc) -> Program:
    """Return a Program that fills L2 with dirty lines, as another kernel would.

    The lines lie past the tensors of `last`. They go under the first operand's name, but add nothing to that
    operand's writes. A launch is charged its write-backs plus the growth in dirty lines, so evicting one of
    these adds as much as it takes away.
    """
    overfill = 1 if soc.l2_index == "modulo" else _HASHED_OVERFILL
    copy_bytes = _LINES_PER_COPY * soc.line_size_bytes
    copies = ceil_div(overfill * soc.l2_size_bytes, copy_bytes)
    begin = align(last.end_address, copy_bytes)
    end, limit = begin + copies * copy_bytes, MAX_LINES * soc.line_size_bytes
    if end > limit:
        raise InputError(
            f"start is dirty, and its lines would end at address {end:,}; the limit is {limit:,}"
        )
    # Unlike a write, an update takes a line under every write policy.
    return _covering(last.operands, 0, UPDATE, range(begin, end, copy_bytes), soc, exclusive=True)


def touching(operands: tuple[str, ...], operand: int, begin: int, end: int, soc: Soc) -> Program:
    """Return a Program that only brings these addresses into L2."""
    return _covering(operands, operand, READ, range(begin, end, _LINES_PER_COPY * soc.line_size_bytes), soc)


def _covering(
    operands: tuple[str, ...], operand: int, kind: int, offsets: range, soc: Soc, exclusive: bool = False
) -> Program:
    """Return a Program with a transfer from each offset to the next, shared out among all the cores."""
    transfers = np.zeros(len(offsets), TRANSFER)
    transfers["offset"], transfers["rows"] = offsets, 1
    transfers["row_bytes"] = transfers["pitch_bytes"] = offsets.step
    transfers["operand"], transfers["kind"], transfers["exclusive"] = operand, kind, exclusive
    lengths = [len(offsets[core :: soc.cores]) for core in range(soc.cores)]
    return program_of_lists(operands, transfers, lengths, offsets[-1] + offsets.step)
