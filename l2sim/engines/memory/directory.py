"""What the compiled caches share: the directory, and the arithmetic of a request's lines.

A GEMM asks for the same rectangles of memory again and again. The *directory* is a hash table with an entry
for each rectangle that has lines in L2, so that a cache can find them all at once. It also counts
write-backs, and passes on the time at which a fetch arrives.
"""

import mmap
from typing import Any, NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, inlined, signed, unsigned
from l2sim.engines.memory.edges import PARTS
from l2sim.engines.memory.interface import CLEAN, HASH_FACTORS, WRITERS, Lookup, Request
from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.program import Table

Fields = list[tuple[Any, ...]]  # This lists the fields of a record, as `np.dtype` takes them.

NO_ENTRY = 0  # Entry 0 is never handed out, so it can end chains and free lists.
_FIRST_FACTOR, _SECOND_FACTOR = map(np.uint64, HASH_FACTORS)
_HALF = np.uint64(32)

_ENTRY: Fields = [
    *((name, "i8") for name in ("address", "rows", "row_bytes", "pitch_bytes", "lines")),
    ("ready_tick", "i8"),  # The last of the rectangle's lines arrives at this tick.
    ("chain", "u4"),  # This is the next entry in the same bucket, or in the free list.
    ("bucket", "u4"),
    ("writer", "u1"),
]
_POOL = np.dtype(
    [
        *((name, "i8") for name in ("used", "free", "line_shift")),
        ("count_shift", "i8"),  # The cache counts lines or sectors of 2 ** count_shift bytes.
        # The other fields describe the last access.
        ("write_backs", "i8"),
        ("arrival_tick", "i8"),  # What it fetched arrives at this tick.
        ("arrivals", "i8"),
        ("arriving", "i8", (PARTS,)),  # The first `arrivals` of these entries await that tick.
    ]
)


class Directory(NamedTuple):
    """A hash table of rectangles.

    Attributes:
        pool: One row, with how many entries have ever been used, the first free one, and the last access.
        entries: A row for each rectangle.
        buckets: The first entry of each chain, by a hash of the rectangle's address.
        written_back: For each writer, the dirty lines or sectors that were evicted.
    """

    pool: Table
    entries: Table
    buckets: Table
    written_back: Ints

    def used_entries(self) -> Table:
        return self.entries[: self.pool["used"][0] + 1]


def sparse_table(rows: int, fields: Fields) -> Table:
    """Return a table of zeros whose pages cost nothing until used. `np.zeros` may clear them all at once."""
    dtype = np.dtype(fields, align=True)
    return np.frombuffer(mmap.mmap(-1, rows * dtype.itemsize, access=mmap.ACCESS_COPY), dtype)


def new_directory(
    soc: Soc, capacity_lines: int, typical_lines: int, extra_fields: Fields, sectored: bool
) -> Directory:
    """Return an empty directory. `typical_lines` is the size of a transfer, and sizes the hash table."""
    pool = np.zeros(1, _POOL)
    pool["line_shift"] = soc.line_size_bytes.bit_length() - 1
    pool["count_shift"] = (soc.sector_bytes if sectored else soc.line_size_bytes).bit_length() - 1
    # Every entry but the newest holds at least one line.
    entries = sparse_table(capacity_lines + 3, _ENTRY + extra_fields)
    buckets = np.zeros(4 * capacity_lines // typical_lines + 16, np.uint32)
    return Directory(pool, entries, buckets, np.zeros(WRITERS, np.int64))


@inlined
def hash_below(key: int, bound: int) -> int:
    """Return a well-mixed number from 0 up to `bound`, which may be at most 2^32."""
    mixed = np.uint64(key) * _FIRST_FACTOR
    mixed = (mixed ^ (mixed >> _HALF)) * _SECOND_FACTOR
    return np.int64((mixed >> _HALF) * np.uint64(bound) >> _HALF)  # type: ignore[return-value]


@inlined
def set_of(line: int, sets: int, hashed: bool) -> int:
    return hash_below(line, sets) if hashed else signed(np.uint32(line) % np.uint32(sets))


@inlined
def widen_rows(directory: Directory, address: int, row_bytes: int, pitch_bytes: int) -> tuple[int, int]:
    """Return the address and the row bytes of a rectangle that is widened to whole lines or sectors.

    Short rows that lie in the same lines thus become the same rectangle. An unaligned pitch prevents it.
    """
    mask = (1 << directory.pool[0].count_shift) - 1
    if pitch_bytes & mask:
        return address, row_bytes
    return address & ~mask, ((address & mask) + row_bytes + mask) & ~mask


@inlined
def lines_of_row(request: Request, row: int, line_shift: int, next_line: int) -> tuple[int, int]:
    """Return a row's first line and the one after its last. Earlier rows took those below `next_line`."""
    start = request.address + row * request.pitch_bytes
    return max(start >> line_shift, next_line), ((start + request.row_bytes - 1) >> line_shift) + 1


@inlined
def count_lines(request: Request, line_shift: int) -> int:
    """Count the distinct pieces of 2 ** line_shift bytes that the request touches."""
    first, end = lines_of_row(request, 0, line_shift, 0)
    rows_alike = request.pitch_bytes & ((1 << line_shift) - 1) == 0
    if rows_alike and (end - first) << line_shift <= request.pitch_bytes:
        return request.rows * (end - first)
    lines = end = 0
    for row in range(request.rows):
        first, end = lines_of_row(request, row, line_shift, end)
        lines += end - first
    return lines


@inlined
def sectors_between(directory: Directory, line: int, start: int, end: int) -> int:
    """Return a bit for each sector of the line that holds any of the bytes from `start` up to `end`."""
    line_shift, sector_shift = directory.pool[0].line_shift, directory.pool[0].count_shift
    first = max(start - (line << line_shift), 0) >> sector_shift
    last = (min(end - (line << line_shift), 1 << line_shift) - 1) >> sector_shift
    return signed((2 << last) - (1 << first))


@inlined
def count_bits(sectors: int) -> int:
    count = 0
    while sectors:
        sectors &= sectors - 1
        count += 1
    return count


@inlined
def find_entry(directory: Directory, request: Request, address: int, row_bytes: int) -> int:
    """Return the entry with this address and row bytes and the request's rows and pitch, or NO_ENTRY."""
    index: int = directory.buckets[unsigned(hash_below(address, len(directory.buckets)))]
    while index != NO_ENTRY:
        entry = directory.entries[index]
        if (
            entry.address == address
            and entry.rows == request.rows
            and entry.row_bytes == row_bytes
            and entry.pitch_bytes == request.pitch_bytes
        ):
            break
        index = entry.chain
    return index


@inlined
def next_free(pool: Record) -> int:
    """Return the head of the pool's free list, which the caller must then advance, or else a new row."""
    if pool.free == NO_ENTRY:
        pool.used += 1
        return signed(pool.used)
    return signed(pool.free)


@inlined
def add_entry(directory: Directory, request: Request, address: int, row_bytes: int) -> int:
    """Add an entry for a rectangle that has none, and return its index."""
    pool = directory.pool[0]
    index = next_free(pool)
    entry: Record = directory.entries[index]
    pool.free = entry.chain
    entry.address, entry.rows = address, request.rows
    entry.row_bytes, entry.pitch_bytes = row_bytes, request.pitch_bytes
    entry.ready_tick, entry.writer = 0, request.writer
    entry.bucket = hash_below(address, len(directory.buckets))
    entry.chain = directory.buckets[entry.bucket]
    directory.buckets[entry.bucket] = index
    return index


@inlined
def remove_entry(directory: Directory, index: int) -> None:
    entry = directory.entries[index]
    before = directory.buckets[entry.bucket]
    if before == index:
        directory.buckets[entry.bucket] = entry.chain
    else:
        while directory.entries[before].chain != index:
            before = directory.entries[before].chain
        directory.entries[before].chain = entry.chain
    entry.chain = directory.pool[0].free
    directory.pool[0].free = index


@inlined
def write_back(directory: Directory, writer: int, lines: int) -> None:
    if writer != CLEAN:
        directory.written_back[writer] += lines
        directory.pool[0].write_backs += lines


@inlined
def finish_access(directory: Directory, hits: int, misses: int, ready_tick: int) -> Lookup:
    """Return the outcome of an access, with the write-backs that were counted during it."""
    pool = directory.pool[0]
    write_backs, pool.write_backs = pool.write_backs, 0
    return Lookup(hits, misses, write_backs, ready_tick, 0)


@inlined
def await_arrival(directory: Directory, index: int) -> None:
    """Have the next call of `arrive` set the entry's `ready_tick`."""
    pool = directory.pool[0]
    pool.arriving[unsigned(pool.arrivals)] = index
    pool.arrivals += 1


@inlined
def arrive(directory: Directory, tick: int) -> None:
    """Record that what the last access fetched arrives at this tick."""
    pool = directory.pool[0]
    pool.arrival_tick = tick
    for place in range(pool.arrivals):
        entry = directory.entries[unsigned(pool.arriving[place])]
        entry.ready_tick = max(tick, entry.ready_tick)
