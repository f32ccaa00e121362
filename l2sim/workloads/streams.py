"""Work that is not a GEMM: each core makes a list of strided reads and writes, one at a time."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, get_args

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import Settings, setting
from l2sim.base.settings.values import SWITCH, TEXT, integer, optional, size
from l2sim.frameworks.cann.vector import VectorWork
from l2sim.hardware.soc import MAX_CORES, Soc
from l2sim.program import program
from l2sim.program.lists import dirtying, program_of_lists
from l2sim.program.program import MAX_LINES, TRANSFER, Program, Table
from l2sim.workloads.workload import Description, Launches, notes_on, usable_ways

MAX_ACCESSES = 2**22
_MAX_OPERANDS = 64
_BYTES_PER_ACCESS = 200  # its transfer, and that transfer's costs
_COLUMNS = ("rows", "row_bytes", "pitch_bytes", "kind", "bypass")


@dataclass(frozen=True)
class _Access(Settings):
    kind: ClassVar[int]
    address: int = setting(size(0, 2**48), "of the first byte")
    row_bytes: int = setting(size(1, 2**34), "contiguous bytes")
    rows: int = setting(integer(1, 2**24), "number of such runs", 1)
    pitch_bytes: int | None = setting(optional(size(1, 2**40)), "from one run's start to the next", None)
    operand: str = setting(TEXT, "the name under which its traffic is counted", "data")
    bypass: bool = setting(SWITCH, "skip L2", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pitch_bytes is None:
            self._derive("pitch_bytes", self.row_bytes)
        elif self.pitch_bytes < self.row_bytes:
            raise InputError(
                f"pitch_bytes is {self.pitch_bytes}; it must be at least row_bytes, {self.row_bytes}"
            )


@dataclass(frozen=True)
class Read(_Access):
    """A copy of `rows` runs of `row_bytes` from memory into a core."""

    kind = program.READ


@dataclass(frozen=True)
class Write(_Access):
    """A copy of `rows` runs of `row_bytes` from a core to memory."""

    kind = program.WRITE


StreamsLike = Iterable[Iterable[Read | Write]]


@dataclass(frozen=True)
class Streams:
    """Every core's accesses, checked and packed into one table of transfers. They fit any chip."""

    digest: str
    operands: tuple[str, ...]
    lengths: tuple[int, ...]
    overlapped: bool  # whether a core starts a load without waiting for the one before it to end
    transfers: ClassVar[Table]  # each one's own, but no field, so that `asdict` of a Result stays JSON data

    @classmethod
    def of(cls, streams: StreamsLike) -> "Streams":
        accesses, lengths = listed(streams, Read | Write)
        operands = tuple(dict.fromkeys(access.operand for access in accesses))
        if len(operands) > _MAX_OPERANDS:
            raise InputError(f"the streams name {len(operands)} operands; the limit is {_MAX_OPERANDS}")
        transfers = np.zeros(len(accesses), TRANSFER)
        transfers["offset"] = [access.address for access in accesses]
        transfers["operand"] = [operands.index(access.operand) for access in accesses]
        for column in _COLUMNS:
            transfers[column] = [getattr(access, column) for access in accesses]
        return cls._packed(transfers, operands, lengths)

    @classmethod
    def of_tables(cls, tables: Sequence[Table], overlapped: bool) -> "Streams":
        """From each core's transfers, all of one operand. Quicker than `of`, as it checks nothing."""
        return cls._packed(
            np.concatenate(tables, dtype=TRANSFER), ("data",), list(map(len, tables)), overlapped
        )

    @classmethod
    def _packed(
        cls, transfers: Table, operands: tuple[str, ...], lengths: list[int], overlapped: bool = False
    ) -> "Streams":
        digest = hashlib.sha256(repr((operands, lengths, overlapped)).encode())
        for column in ("offset", "operand", *_COLUMNS):
            digest.update(transfers[column].astype("<i8").data)
        digest.update(np.flatnonzero(transfers["fractal"]).astype("<i8").data)
        packed = cls(digest.hexdigest(), operands, tuple(lengths), overlapped)
        object.__setattr__(packed, "transfers", transfers)
        return packed

    def accesses(self) -> list[list[Read | Write]]:
        """The lists that these were made from."""
        rows = self.transfers[["offset", "operand", *_COLUMNS]].tolist()
        every = (
            (Read if kind == Read.kind else Write)(
                address, size, count, pitch, self.operands[operand], bypass
            )
            for address, operand, count, size, pitch, kind, bypass in rows
        )
        return [list(islice(every, length)) for length in self.lengths]


def listed(streams: Iterable[Iterable[Any]], kinds: Any) -> tuple[list[Any], list[int]]:
    """All the accesses, and how many of them each stream has. An endless generator meets the limits."""
    accesses: list[Any] = []
    lengths = []
    for stream in streams:
        if not isinstance(stream, Iterable):
            raise InputError(f"a stream is {stream!r}; give one list of Read and Write for each core")
        before = len(accesses)
        accesses += islice(stream, MAX_ACCESSES + 1 - before)
        lengths.append(len(accesses) - before)
        if len(lengths) > MAX_CORES or len(accesses) > MAX_ACCESSES:
            raise InputError(f"the limits are one stream for each core, and {MAX_ACCESSES:,} accesses")
    if not accesses or not all(isinstance(access, kinds) for access in accesses):
        names = " and ".join(kind.__name__ for kind in get_args(kinds))
        raise InputError(f"the streams must hold at least one access, and nothing but {names}")
    return accesses, lengths


@dataclass(frozen=True)
class StreamCase:
    """Streams on one chip. A warm start runs them twice, and measures the second time."""

    streams: Streams
    soc: Soc
    plan = None

    @property
    def ways(self) -> int:
        return usable_ways(self.soc)

    @property
    def program_bytes(self) -> int:
        return len(self.streams.transfers) * _BYTES_PER_ACCESS

    def on(self, soc: Soc) -> "StreamCase":
        return StreamCase(self.streams, soc)

    def identity(self) -> Any:
        return self.streams.digest

    def launches(self, start: str) -> Launches:
        if start not in ("cold", "warm", "dirty"):
            raise InputError(f"start is {start}, but streams have no other inputs; give cold, warm or dirty")
        programs = [self._program()]
        if start == "dirty":
            return Launches([dirtying(programs[-1], self.soc)], programs, [None])
        return Launches(programs if start == "warm" else [], programs, [None])

    def vector_work(self, start: str) -> VectorWork:
        return VectorWork()

    def notes(self) -> list[str]:
        return [*filter(None, [self.soc.caution]), *notes_on(self.soc)]

    def describe(self) -> Description:
        return Description(dict.fromkeys(self.streams.operands), kind="copies")

    def _program(self) -> Program:
        soc, transfers, lengths = self.soc, self.streams.transfers, self.streams.lengths
        if len(lengths) > soc.cores:
            raise InputError(
                f"the limits are {soc.cores} streams on {soc.name}, and {MAX_ACCESSES:,} accesses"
            )
        end = end_of(transfers, soc)
        if transfers["exclusive"].any():
            # That was said of their bytes, and holds of their lines only if those are whole.
            sizes = np.gcd.reduce([transfers[name] for name in ("offset", "row_bytes", "pitch_bytes")], None)
            transfers = transfers.copy()
            transfers["exclusive"] &= sizes % soc.line_size_bytes == 0
        return program_of_lists(self.streams.operands, transfers, lengths, end, self.streams.overlapped)


def end_of(transfers: Table, soc: Soc) -> int:
    """The address past all of these, whose offsets are their addresses."""
    # In floats, since the largest sizes would overflow 64 bits.
    ends = transfers["offset"] + (transfers["rows"] - 1.0) * transfers["pitch_bytes"] + transfers["row_bytes"]
    end, limit = int(ends.max()), MAX_LINES * soc.line_size_bytes
    if end > limit:
        raise InputError(f"an access ends at address {end:,}; the limit is {limit:,}")
    return end
