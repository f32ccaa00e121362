"""Programs that are not GEMMs: each core makes a list of strided reads and writes, one at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import numpy as np

from l2sim.errors import InputError
from l2sim.hardware.soc import Soc
from l2sim.program import program
from l2sim.program.program import ITEM, MAX_LINES, NO_ITEM, SHAPE, TRANSFER, Phase, Pipeline, Program
from l2sim.settings.fields import Settings, setting
from l2sim.settings.values import SWITCH, TEXT, integer, optional, size

MAX_ACCESSES = 2**22
_MAX_OPERANDS = 64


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


def stream_program(streams: Iterable[Iterable[Read | Write]], soc: Soc) -> Program:
    """One item for each core, whose shape is that core's whole list."""
    accesses: list[Read | Write] = []
    lengths = []
    for stream in streams:
        if not isinstance(stream, Iterable):
            raise InputError(f"a stream is {stream!r}; give one list of Read and Write for each core")
        lengths.append(-len(accesses))
        accesses += islice(stream, MAX_ACCESSES + 1 - len(accesses))
        lengths[-1] += len(accesses)
        if len(lengths) > soc.cores or len(accesses) > MAX_ACCESSES:
            raise InputError(
                f"the limits are {soc.cores} streams on {soc.name}, and {MAX_ACCESSES:,} accesses"
            )
    if not accesses or not all(isinstance(access, _Access) for access in accesses):
        raise InputError("the streams must hold at least one access, and nothing but Read and Write")
    operands = tuple(dict.fromkeys(access.operand for access in accesses))
    if len(operands) > _MAX_OPERANDS:
        raise InputError(f"the streams name {len(operands)} operands; the limit is {_MAX_OPERANDS}")
    end = max(one.address + (one.rows - 1) * (one.pitch_bytes or 0) + one.row_bytes for one in accesses)
    if end > MAX_LINES * soc.line_size_bytes:
        raise InputError(
            f"an access ends at address {end:,}; the limit is {MAX_LINES * soc.line_size_bytes:,}"
        )

    transfers = np.zeros(len(accesses), TRANSFER)
    transfers["offset"] = [access.address for access in accesses]
    transfers["operand"] = [operands.index(access.operand) for access in accesses]
    for column in ("rows", "row_bytes", "pitch_bytes", "kind", "bypass"):
        transfers[column] = [getattr(access, column) for access in accesses]
    shapes, items = np.zeros(len(lengths), SHAPE), np.zeros(len(lengths), ITEM)
    shapes["loads"], shapes["first_load"] = lengths, np.cumsum(lengths) - lengths
    items["shape_index"], items["successor"] = np.arange(len(lengths)), NO_ITEM
    first_items = np.where(shapes["loads"] > 0, items["shape_index"], NO_ITEM).astype(np.int64)
    bases = np.zeros((len(lengths), len(operands)), np.int64)
    phase = Phase(Pipeline(), transfers, np.zeros(0, program.COMPUTE), shapes, items, bases, first_items)
    return Program(operands, (phase,), {}, end)
