"""What the compiled caches share: a hash table of resident rectangles, and the lines of a request."""

import mmap
from typing import Any, NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, inlined, signed, unsigned
from l2sim.engines.memory.edges import PARTS
from l2sim.engines.memory.interface import CLEAN, HASH_FACTORS, WRITERS, Lookup, Request
from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.program import Table

Fields = list[tuple[Any, ...]]  # of a record

NOBODY = 0  # entry 0 is never handed out: it ends chains and free lists
_FIRST_FACTOR, _SECOND_FACTOR = map(np.uint64, HASH_FACTORS)
_HALF = np.uint64(32)

_ENTRY: Fields = [
    *((name, "i8") for name in ("address", "rows", "row_bytes", "pitch_bytes", "lines")),
    ("ready_tick", "i8"),  # when the last of its lines arrives
    ("chain", "u4"),  # the next entry in its bucket, or in the free list
    ("bucket", "u4"),
    ("writer", "u1"),
]
_POOL = np.dtype(
    [
        *((name, "i8") for name in ("used", "free", "line_shift")),
        ("count_shift", "i8"),  # of what the cache counts, lines or sectors. The rest are of the last access.
        ("write_backs", "i8"),
        ("arrival_tick", "i8"),  # of what it fetched
        ("arrivals", "i8"),
        ("arriving", "i8", (PARTS,)),  # the entries that await that
    ]
)


class Directory(NamedTuple):
    pool: Table
    entries: Table
    buckets: Table
    written_back: Ints  # lines, by writer

    def used_entries(self) -> Table:
        return self.entries[: self.pool["used"][0] + 1]


def sparse_table(rows: int, fields: Fields) -> Table:
    """Zeros, whose pages cost nothing until they are used. `np.zeros` may clear them all at once."""
    dtype = np.dtype(fields, align=True)
    return np.frombuffer(mmap.mmap(-1, rows * dtype.itemsize, access=mmap.ACCESS_COPY), dtype)


def new_directory(
    soc: Soc, capacity_lines: int, typical_lines: int, more: Fields, sectored: bool
) -> Directory:
    """`typical_lines`, of a transfer, sizes the hash table. Each entry gets `more` fields."""
    pool = np.zeros(1, _POOL)
    pool["line_shift"] = soc.line_size_bytes.bit_length() - 1
    pool["count_shift"] = (soc.sector_bytes if sectored else soc.line_size_bytes).bit_length() - 1
    # Every entry holds a line, but for the newest.
    entries = sparse_table(capacity_lines + 3, _ENTRY + more)
    buckets = np.zeros(4 * capacity_lines // typical_lines + 16, np.uint32)
    return Directory(pool, entries, buckets, np.zeros(WRITERS, np.int64))


@inlined
def hash_below(key: int, bound: int) -> int:
    """A well-mixed number in [0, bound), for a bound of at most 2^32."""
    mixed = np.uint64(key) * _FIRST_FACTOR
    mixed = (mixed ^ (mixed >> _HALF)) * _SECOND_FACTOR
    return np.int64((mixed >> _HALF) * np.uint64(bound) >> _HALF)  # type: ignore[return-value]


@inlined
def set_of(line: int, sets: int, hashed: bool) -> int:
    return hash_below(line, sets) if hashed else signed(np.uint32(line) % np.uint32(sets))


@inlined
def whole_lines(directory: Directory, address: int, row_bytes: int, pitch_bytes: int) -> tuple[int, int]:
    """Widen the rows to whole lines or sectors, so that short rows in the same ones are one rectangle."""
    mask = (1 << directory.pool[0].count_shift) - 1
    if pitch_bytes & mask:
        return address, row_bytes
    return address & ~mask, ((address & mask) + row_bytes + mask) & ~mask


@inlined
def lines_of_row(request: Request, row: int, line_shift: int, next_line: int) -> tuple[int, int]:
    """The half-open range of a row's lines, less those below `next_line`, which earlier rows touched."""
    start = request.address + row * request.pitch_bytes
    return max(start >> line_shift, next_line), ((start + request.row_bytes - 1) >> line_shift) + 1


@inlined
def count_lines(request: Request, line_shift: int) -> int:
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
    """The bits of the line's sectors that hold any of these bytes."""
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
def find(directory: Directory, request: Request, address: int, row_bytes: int) -> int:
    """The entry for this part of the request's rows, or NOBODY."""
    index: int = directory.buckets[unsigned(hash_below(address, len(directory.buckets)))]
    while index != NOBODY:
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
    """The head of the pool's free list, which the caller must then advance; or else a row never used."""
    if pool.free == NOBODY:
        pool.used += 1
        return signed(pool.used)
    return signed(pool.free)


@inlined
def enter(directory: Directory, request: Request, address: int, row_bytes: int) -> int:
    """A new entry, for a rectangle that has none."""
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
def remove(directory: Directory, index: int) -> None:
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
def missed(directory: Directory, hits: int, misses: int, ready_tick: int) -> Lookup:
    """End an access that may have evicted lines."""
    pool = directory.pool[0]
    write_backs, pool.write_backs = pool.write_backs, 0
    return Lookup(hits, misses, write_backs, ready_tick, 0)


@inlined
def await_arrival(directory: Directory, index: int) -> None:
    pool = directory.pool[0]
    pool.arriving[unsigned(pool.arrivals)] = index
    pool.arrivals += 1


@inlined
def arrive(directory: Directory, tick: int) -> None:
    pool = directory.pool[0]
    pool.arrival_tick = tick
    for place in range(pool.arrivals):
        entry = directory.entries[unsigned(pool.arriving[place])]
        entry.ready_tick = max(tick, entry.ready_tick)
