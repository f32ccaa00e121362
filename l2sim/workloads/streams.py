"""Work that is not a GEMM: each core makes a list of strided reads and writes, one at a time."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import islice
from typing import Any, ClassVar, TypeGuard, get_args

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import Settings, setting
from l2sim.base.settings.values import SWITCH, TEXT, integer, optional, size
from l2sim.hardware.soc import MAX_CORES, Soc
from l2sim.program import program
from l2sim.program.lists import program_of_lists
from l2sim.program.program import MAX_LINES, TRANSFER, Program, Table
from l2sim.program.sharing import why_line_cache_is_needed
from l2sim.workloads.placement import Launch
from l2sim.workloads.workload import Description, Workload

MAX_ACCESSES = 2**22
MAX_RECORDED_ACCESSES = 2**16  # A sweep saves longer streams by their digest alone.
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
    """A copy of `rows` runs of `row_bytes` from memory into a core.

    Args:
        address: The address of the first byte. Sizes may be text such as "64KiB".
        row_bytes: The length of each contiguous run.
        rows: The number of runs.
        pitch_bytes: The distance from one run's start to the next. By default the runs adjoin.
        operand: The name of the tensor, under which its traffic is counted.
        bypass: Whether the copy skips L2.

    Raises:
        InputError: If a value is out of range, or if the pitch is shorter than a run.
    """

    kind = program.READ


@dataclass(frozen=True)
class Write(_Access):
    """A copy of `rows` runs of `row_bytes` from a core to memory.

    Args:
        address: The address of the first byte. Sizes may be text such as "64KiB".
        row_bytes: The length of each contiguous run.
        rows: The number of runs.
        pitch_bytes: The distance from one run's start to the next. By default the runs adjoin.
        operand: The name of the tensor, under which its traffic is counted.
        bypass: Whether the copy skips L2.

    Raises:
        InputError: If a value is out of range, or if the pitch is shorter than a run.
    """

    kind = program.WRITE


StreamsLike = Iterable[Iterable[Read | Write]]


@dataclass(frozen=True)
class Streams:
    """Every core's accesses, checked and packed into one table of transfers. They fit any chip."""

    digest: str
    operands: tuple[str, ...]
    lengths: tuple[int, ...]
    overlapped: bool  # whether a core starts a load without waiting for the one before it to end
    # Each instance has its own table. It is no field, so that `asdict` of a Result stays JSON data.
    transfers: ClassVar[Table]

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
        """Pack each core's table of transfers, all of one operand. Unlike `of`, this checks nothing."""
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

    def __str__(self) -> str:
        return f"streams on {len(self.lengths)} cores"

    def accesses(self) -> list[list[Read | Write]]:
        """Return the lists that these streams were made from."""
        rows = self.transfers[["offset", "operand", *_COLUMNS]].tolist()
        every = (
            (Read if kind == Read.kind else Write)(
                address, size, count, pitch, self.operands[operand], bypass
            )
            for address, operand, count, size, pitch, kind, bypass in rows
        )
        return [list(islice(every, length)) for length in self.lengths]


def listed(streams: Iterable[Iterable[Any]], kinds: Any) -> tuple[list[Any], list[int]]:
    """Return all the accesses, and how many each stream has. An endless generator is refused at the limit."""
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


def are_streams(given: object) -> TypeGuard[StreamsLike]:
    """Return whether this is a list with one list, or one generator, of Reads and Writes for each core."""

    def is_stream(entry: object) -> bool:
        begins_right = isinstance(entry, list | tuple) and any(
            isinstance(first, _Access) for first in entry[:1]
        )
        return begins_right or isinstance(entry, Iterator)

    return isinstance(given, list | tuple) and any(map(is_stream, given))


@dataclass(frozen=True)
class StreamCase(Workload):
    """Streams, set up to run. They have no order to choose and no kernel."""

    key = "streams"
    problem_type = Streams

    streams: Streams
    soc: Soc

    @classmethod
    def saved(cls, problem: Streams) -> dict[str, Any]:
        if len(problem.transfers) > MAX_RECORDED_ACCESSES:
            return {"streams_sha256": problem.digest}
        return {
            cls.key: [[[type(copy).__name__, *astuple(copy)] for copy in core] for core in problem.accesses()]
        }

    @classmethod
    def restored(cls, record: Mapping[str, Any]) -> Streams | None:
        if "streams_sha256" in record:
            raise InputError(
                f"streams of over {MAX_RECORDED_ACCESSES:,} accesses are not recorded; call sweep again"
            )
        if cls.key not in record:
            return None
        classes: dict[str, type[Read | Write]] = {"Read": Read, "Write": Write}
        return Streams.of([classes[name](*values) for name, *values in core] for core in record[cls.key])

    @property
    def problem(self) -> Streams:
        return self.streams

    @property
    def program_bytes(self) -> int:
        return len(self.streams.transfers) * _BYTES_PER_ACCESS

    def identity(self) -> Any:
        return self.streams.digest

    def lower(self) -> list[Launch]:
        return [Launch.by_use(self._program(), None, self.soc)]

    def why_not_block_cache(self, program: Program) -> str:
        if self.soc.l2_index != "hashed":
            return super().why_not_block_cache(program)
        return why_line_cache_is_needed(program, self.soc, tiled=False)

    def describe(self) -> Description:
        return Description(dict.fromkeys(self.streams.operands), measured_as="copies")

    def __str__(self) -> str:
        return "streams"

    def _program(self) -> Program:
        soc, transfers, lengths = self.soc, self.streams.transfers, self.streams.lengths
        if len(lengths) > soc.cores:
            raise InputError(
                f"the limits are {soc.cores} streams on {soc.name}, and {MAX_ACCESSES:,} accesses"
            )
        end = end_of(transfers, soc)
        if transfers["exclusive"].any():
            # The transfers share no bytes. They share no lines either, if they are made of whole lines.
            sizes = np.gcd.reduce([transfers[name] for name in ("offset", "row_bytes", "pitch_bytes")], None)
            transfers = transfers.copy()
            transfers["exclusive"] &= sizes % soc.line_size_bytes == 0
        return program_of_lists(self.streams.operands, transfers, lengths, end, self.streams.overlapped)


def end_of(transfers: Table, soc: Soc) -> int:
    """Return the address past all these transfers, whose offsets are their addresses."""
    # This is done in floats, since the largest sizes would overflow 64 bits.
    ends = transfers["offset"] + (transfers["rows"] - 1.0) * transfers["pitch_bytes"] + transfers["row_bytes"]
    end, limit = int(ends.max()), MAX_LINES * soc.line_size_bytes
    if end > limit:
        raise InputError(f"an access ends at address {end:,}; the limit is {limit:,}")
    return end
