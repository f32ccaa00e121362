"""Counts the requests, sectors and slices of L2 that a transfer's rows touch.

A row of 512 bytes is one request if it starts on a multiple of 512, and three (128 + 256 + 128) if it starts
128 bytes later. Where a row starts depends on the item that makes the transfer. So each count is a mean over
all the starts that the pitch and the length of the neighbouring rows allow, and holds for every item.

A request is a power of two long, from `smallest_request` to `request_size` bytes, and starts on a multiple of
its length. So even a short row takes a whole request, and an unaligned row takes several.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from l2sim.hardware.soc import Soc
from l2sim.problems import Ints, align, ceil_div
from l2sim.program.program import Table

Floats = NDArray[np.float64]
BLOCK_BYTES = 32  # This is the unit of Ascend's copy instructions.


def is_strided(transfers: Table) -> NDArray[np.bool_]:
    """Return whether each transfer goes row by row. NZ data lie in long runs, and count as contiguous.

    Rows that are not whole blocks of 32 bytes go one at a time even if they are adjacent in memory, because
    each is padded to whole blocks inside the core.
    """
    apart: NDArray[np.bool_] = transfers["pitch_bytes"] != transfers["row_bytes"]
    apart |= transfers["row_bytes"] % BLOCK_BYTES != 0
    apart &= (transfers["rows"] > 1) & ~transfers["fractal"]
    return apart


def mean_lines(transfers: Table, soc: Soc) -> Floats:
    """Return what each transfer would move if it missed throughout, counted in lines.

    A cached transfer moves every sector that it touches. One that bypasses L2 moves only the bursts that it
    touches, and their total is rounded up to whole sectors.
    """
    sectors = _mean_units(transfers, soc.sector_bytes)
    if soc.burst_bytes < soc.sector_bytes and transfers["bypass"].any():
        bypassed = np.ceil(_mean_units(transfers, soc.burst_bytes) * soc.burst_bytes / soc.sector_bytes)
        sectors = np.where(transfers["bypass"], bypassed, sectors)
    return sectors / soc.sectors_per_line


def _mean_units(transfers: Table, unit_bytes: int) -> Floats:
    """Count the aligned pieces of `unit_bytes` that each transfer touches."""
    rows, row_bytes, pitch = (transfers[name] for name in ("rows", "row_bytes", "pitch_bytes"))
    alignment = np.gcd(np.where(pitch > 0, pitch, row_bytes), unit_bytes)
    apart = rows * (align(row_bytes, alignment) + unit_bytes - alignment)
    packed = np.minimum(apart, (rows - 1) * pitch + row_bytes + unit_bytes - 1) // unit_bytes
    units: Floats = np.where(rows * pitch > apart, apart / unit_bytes, packed)
    return units


def count_requests(transfers: Table, soc: Soc) -> Floats:
    """Count each transfer's requests.

    Contiguous bytes go in requests of the largest size. Each row of a strided transfer is cut up separately.
    """
    largest = soc.request_size_bytes or soc.line_size_bytes
    smallest = min(soc.smallest_request_bytes or largest, largest)
    rows, row_bytes, strided = transfers["rows"], transfers["row_bytes"], is_strided(transfers)
    requests: Floats = (
        np.where(strided, rows * (row_bytes // largest), ceil_div(rows * row_bytes, largest)) * 1.0
    )
    # Whole requests in the middle of a row leave its ends as they are, so few cases differ. Each case is an
    # alignment and a shortened row, packed into one integer.
    ends = np.where(row_bytes >= largest, largest, 0) + row_bytes % largest
    cases = (_row_alignments(transfers, largest) * 2 * largest + ends) * strided
    for case in np.unique(cases[strided]).tolist():
        alignment, length = divmod(case, 2 * largest)
        more = _requests_of_row(length, alignment, smallest, largest) - length // largest
        requests += (cases == case) * rows * more
    return requests


@lru_cache(maxsize=1024)
def _requests_of_row(row_bytes: int, alignment: int, smallest: int, largest: int) -> float:
    """Return the mean number of requests of a row that may start on any multiple of `alignment`.

    A request is a power of two long, from `smallest` to `largest` bytes, and starts on a multiple of its
    length. Each turn of the loop cuts the odd pieces off both ends of the row, and doubles the size.
    """
    starts = np.arange(0, largest, alignment)
    begin, end, requests = starts // smallest, ceil_div(starts + row_bytes, smallest), 0
    for _ in range((largest // smallest).bit_length() - 1):
        odd_begin = begin % 2 * (begin < end)
        odd_end = end % 2 * (begin + odd_begin < end)
        begin, end = (begin + odd_begin) // 2, (end - odd_end) // 2
        requests += (odd_begin + odd_end).sum()
    return float(requests + np.maximum(end - begin, 0).sum()) / len(starts)


def count_partial_blocks(transfers: Table) -> Floats:
    """Count the blocks of 32 B that each transfer touches but covers only in part."""
    alignment, row_bytes = _row_alignments(transfers, BLOCK_BYTES), transfers["row_bytes"]
    touched = (align(row_bytes, alignment) + BLOCK_BYTES - alignment) / BLOCK_BYTES
    whole = np.maximum(row_bytes // alignment * alignment - BLOCK_BYTES + alignment, 0) / BLOCK_BYTES
    partial: Floats = transfers["rows"] * (touched - whole) * is_strided(transfers)
    return partial


def count_columns(transfers: Table, soc: Soc) -> Floats:
    """Return how many slices of L2, or channels of memory, each transfer can reach at most.

    Addresses that are twice `conflict_pitch` apart lie in the same slice and the same channel. So rows at
    such a pitch lie in one column of requests, or in a few side by side. The count is infinite for a transfer
    that has too few rows for this to limit it.
    """
    period = 2 * soc.conflict_pitch_bytes
    places = period // np.gcd(transfers["pitch_bytes"], max(period, 1))
    columns = places * ceil_div(transfers["row_bytes"], soc.request_size_bytes or soc.line_size_bytes)
    return np.where((places > 0) & (places < transfers["rows"]), columns, np.inf)


def _row_alignments(transfers: Table, unit_bytes: int) -> Ints:
    """Return, for each transfer, the number of bytes (up to `unit_bytes`) that divides every row's address.

    An operand's panels lie end to end, so the length of its longest rows counts as well as the pitch.
    """
    longest = np.zeros(transfers["operand"].max(initial=0) + 1, np.int64)
    np.maximum.at(longest, transfers["operand"], transfers["row_bytes"])
    alignments: Ints = np.gcd(np.gcd(transfers["pitch_bytes"], unit_bytes), longest[transfers["operand"]])
    return alignments
