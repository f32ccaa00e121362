"""What a profiler recorded about one launch, and the counters that its two kinds of file share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from l2sim.files.tables import Row
from l2sim.settings.values import Kind, number
from l2sim.workload.gemm import Gemm
from l2sim.workload.named_shapes import Skipped

DURATION_US = number(1e-3, 1e10)
AMOUNT = number(0, 1e19)
VECTOR_ONLY = "it ran on the vector cores alone, and l2sim models the cube"

_READ_EVENT_BYTES = 128  # on A2 and A3; a write event is 512 B, so the two must not be added
_MISSING = ("", "n/a", "na", "nan", "null", "-")


class _ReadCounters(NamedTuple):
    hits: tuple[str, ...]
    misses: tuple[str, ...]
    event_bytes: int | None  # None where no sample has shown it


_READ_COUNTERS = (
    _ReadCounters(
        ("aic_r0_read_cache_hit", "aic_r1_read_cache_hit"),
        ("aic_r0_read_cache_miss_allocate", "aic_r1_read_cache_miss_allocate"),
        _READ_EVENT_BYTES,
    ),
    _ReadCounters(("aic_read_local_l2_hit",), ("aic_read_local_l2_miss", "aic_read_local_l2_victim"), None),
    _ReadCounters(
        ("aic_read_close_hit", "aic_read_far_hit"),
        ("aic_read_close_miss", "aic_read_close_victim", "aic_read_far_miss", "aic_read_far_victim"),
        None,
    ),
)
READ_COLUMNS = tuple(column for group in _READ_COUNTERS for column in group.hits + group.misses)


class Reads(NamedTuple):
    l2_read_hit_rate: float | None = None
    memory_read_bytes: float | None = None


@dataclass(frozen=True)
class Launch:
    """One run of a kernel on the cube. What the file does not record is None, or absent from `pipe_ratios`.

    `vendor` marks CANN's own matmuls. `cold` says that the profiler cleared L2 first.
    """

    name: str
    where: str
    time_us: float
    vendor: bool
    gemm: Gemm | None = None
    block_dim: int | None = None
    clock_hz: float | None = None
    pipe_ratios: Mapping[str, float] = field(default_factory=dict)
    reads: Reads = Reads()
    cold: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Profile:
    """`other_kernels` counts the launches that are no matmuls."""

    launches: tuple[Launch, ...]
    skipped: tuple[Skipped, ...]
    other_kernels: int


def text_in(row: Row, column: str) -> str:
    """The cell, less the second pair of quotes that the profiler adds; "" if it marks a missing value."""
    text = row.raw(column).strip('"').strip()
    return "" if text.lower() in _MISSING else text


def number_in(row: Row, column: str, kind: Kind = AMOUNT) -> float | None:
    return float(kind.parse(column, row[column])) if text_in(row, column) else None


def total(rows: Sequence[Row], columns: Sequence[str]) -> float:
    return sum(number_in(row, column) or 0 for row in rows for column in columns)


def reads_in(rows: Sequence[Row]) -> Reads:
    """The cube's reads of L2, summed over the rows before any division: single cores differ widely."""
    for counters in _READ_COUNTERS:
        if not rows or counters.hits[0] not in rows[0].table.positions:
            continue
        hits, misses = total(rows, counters.hits), total(rows, counters.misses)
        if hits + misses:
            return Reads(hits / (hits + misses), counters.event_bytes and misses * counters.event_bytes)
    return Reads()
