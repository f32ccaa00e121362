"""What both caches share: requests, their outcomes, and a hash table of resident rectangles."""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, inlined, unsigned
from l2sim.engines.hashing import hash_below
from l2sim.program.program import Table

NOBODY = 0  # entry 0 is never handed out: it ends chains and owns empty ways
CLEAN = 0  # otherwise a line's `writer` is the operand that dirtied it, plus one


class Request(NamedTuple):
    """A strided rectangle of bytes. Its lines are touched in ascending order, each once."""

    address: int
    rows: int
    row_bytes: int
    pitch_bytes: int
    writer: int
    allocates: bool
    exclusive: bool


class Outcome(NamedTuple):
    hits: int
    misses: int
    ready_tick: int  # when the last of the lines that hit arrives, or arrived
    entry: int  # the rectangle's entry afterwards


ENTRY = np.dtype(
    [
        ("address", "i8"),
        ("rows", "i8"),
        ("row_bytes", "i8"),
        ("pitch_bytes", "i8"),
        ("lines", "i8"),
        ("resident", "i8"),
        ("fetched_tick", "i8"),  # when the lines that it fetched itself arrive
        ("ready_tick", "i8"),  # when all its lines do
        ("chain", "u4"),  # the next entry in its bucket, or in the free list
        ("bucket", "u4"),
        ("older", "u4"),  # block cache only
        ("newer", "u4"),
        ("writer", "u1"),
        ("mixed", "?"),  # line cache only: its lines may have histories of their own
    ],
    align=True,
)
_POOL = np.dtype([("used", "i8"), ("free", "i8"), ("line_shift", "i8"), ("pending_write_backs", "i8")])


class Directory(NamedTuple):
    pool: Table
    entries: Table
    buckets: Table
    written_back: Table  # lines, by writer


def new_directory(capacity_lines: int, line_size_bytes: int, typical_lines: int) -> Directory:
    pool = np.zeros(1, _POOL)
    pool["line_shift"] = line_size_bytes.bit_length() - 1
    # Every entry holds a line, but for the newest. Pages of entries that are never used are never mapped.
    entries = np.zeros(capacity_lines + 3, ENTRY)
    buckets = np.zeros(4 * capacity_lines // typical_lines + 16, np.uint32)
    return Directory(pool, entries, buckets, np.zeros(256, np.int64))


@inlined
def whole_lines(directory: Directory, request: Request) -> Request:
    """Widen the rows to line boundaries, so that short rows in the same lines are one rectangle."""
    mask = (1 << directory.pool[0].line_shift) - 1
    address, rows, row_bytes, pitch = request.address, request.rows, request.row_bytes, request.pitch_bytes
    if pitch & mask == 0:
        row_bytes = ((address & mask) + row_bytes + mask) & ~mask
        address &= ~mask
    return Request(address, rows, row_bytes, pitch, request.writer, request.allocates, request.exclusive)


@inlined
def lines_of_row(request: Request, row: int, line_shift: int, next_line: int) -> tuple[int, int]:
    """The half-open range of a row's lines, less those below `next_line`, which earlier rows touched."""
    start = request.address + row * request.pitch_bytes
    return max(start >> line_shift, next_line), ((start + request.row_bytes - 1) >> line_shift) + 1


@inlined
def count_lines(directory: Directory, request: Request) -> int:
    line_shift = directory.pool[0].line_shift
    first, end = lines_of_row(request, 0, line_shift, 0)
    if (
        request.pitch_bytes & ((1 << line_shift) - 1) == 0
        and (end - first) << line_shift <= request.pitch_bytes
    ):
        return request.rows * (end - first)
    lines = end = 0
    for row in range(request.rows):
        first, end = lines_of_row(request, row, line_shift, end)
        lines += end - first
    return lines


@inlined
def find(directory: Directory, request: Request) -> int:
    index: int = directory.buckets[unsigned(hash_below(request.address, len(directory.buckets)))]
    while index != NOBODY:
        entry = directory.entries[index]
        if (
            entry.address == request.address
            and entry.rows == request.rows
            and entry.row_bytes == request.row_bytes
            and entry.pitch_bytes == request.pitch_bytes
        ):
            break
        index = entry.chain
    return index


@inlined
def enter(directory: Directory, request: Request) -> int:
    """A new entry with no lines, which hides any older one for the same rectangle."""
    pool = directory.pool[0]
    index: int = pool.free
    if index == NOBODY:
        pool.used += 1
        index = pool.used
    entry: Record = directory.entries[index]
    pool.free = entry.chain
    entry.address, entry.rows = request.address, request.rows
    entry.row_bytes, entry.pitch_bytes = request.row_bytes, request.pitch_bytes
    entry.lines = entry.resident = entry.fetched_tick = entry.ready_tick = 0
    entry.writer = request.writer
    entry.bucket = hash_below(request.address, len(directory.buckets))
    entry.chain = directory.buckets[entry.bucket]
    directory.buckets[entry.bucket] = index
    return index


@inlined
def remove(directory: Directory, index: int) -> None:
    entry = directory.entries[index]
    before = directory.buckets[entry.bucket]
    if before == index:
        directory.buckets[entry.bucket] = entry.chain
    else:
        while directory.entries[before].chain != index:
            before = directory.entries[before].chain
        directory.entries[before].chain = entry.chain
    entry.resident = 0
    entry.chain = directory.pool[0].free
    directory.pool[0].free = index


@inlined
def write_back(directory: Directory, writer: int, lines: int) -> None:
    if writer != CLEAN:
        directory.written_back[writer] += lines
        directory.pool[0].pending_write_backs += lines
