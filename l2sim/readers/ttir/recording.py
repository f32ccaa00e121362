"""Records what each program does, and finds the programs that do the same at different addresses.

An *event* is one run of an action, such as a load or a dot. A load's event also has its tensor, its
footprint, and its offset from the program's *base*, which is where that program first touched the tensor.
The tiles inside a matmul then all have the same events, and only those on its edges differ.

Each program keeps just a running hash of its events, so memory grows with the programs and not with their
steps. The events themselves are logged only while they are few. If there are more, one program for each
distinct hash is evaluated a second time.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.problems import Ints
from l2sim.program.capture import MAX_ROWS
from l2sim.program.program import READ
from l2sim.readers.ttir.arguments import Storage
from l2sim.readers.ttir.blocks import Array, Block
from l2sim.readers.ttir.parsing import Operation, Type, refusal
from l2sim.readers.ttir.rectangles import NOTHING, Footprint, footprint_of

_STORAGE_BITS, _FIRST_STORAGE = 48, 2
_UNTOUCHED = np.iinfo(np.int64).min
_FEW_EVENTS = 2**19
_FEW_PROGRAMS = (
    128  # So few programs are usually persistent and all differ, so more of their events are logged.
)
_MAX_OFFSET = 2**47


def address_of(storage: int) -> int:
    """Return the made-up address at which a storage begins. Its high bits say which storage it is.

    It is above any real address of 48 bits, which a kernel may load from a table of pointers.
    """
    return (storage + _FIRST_STORAGE) << _STORAGE_BITS


def storage_of(addresses: Ints) -> Ints:
    """Return the number of the storage that is nearest to each address, even if there is no such storage."""
    return ((addresses + _MAX_OFFSET) >> _STORAGE_BITS) - _FIRST_STORAGE


def locate(addresses: Ints, storages: Sequence[Storage], operation: Operation) -> tuple[Ints, Ints]:
    """Return the storage of each address and the offset in it. An offset may be a little out of bounds."""
    numbers = storage_of(addresses)
    if numbers.min() < 0 or numbers.max() >= len(storages):
        raise refusal(
            operation,
            "its address is in none of the tensors that the kernel was given. In the place of a table of "
            "pointers, pass one tensor and a table of offsets into it",
        )
    return numbers, addresses - ((numbers + _FIRST_STORAGE) << _STORAGE_BITS)


@cache
def _weights(shape: tuple[int, ...], salt: int) -> Ints:
    """Return random odd numbers. The sum of a term's elements, weighted by them, is the term's hash."""
    weights: Ints = np.random.default_rng([salt, *shape]).integers(0, 2**63, np.prod(shape)) | 1
    return weights


class Events(NamedTuple):
    """The events of one program, as columns."""

    actions: list[int]
    storages: list[int]
    footprints: list[int]
    offsets: list[int]


class Footprints:
    """The distinct footprints of a launch, by number. Number 0 copies nothing."""

    def __init__(self) -> None:
        self.listed = [NOTHING]
        self._known: dict[tuple[Operation, int], tuple[int, int, int]] = {}
        self._numbers: dict[object, int] = {}
        self._hashes: dict[tuple[Operation, bool, tuple[int, ...]], tuple[Array, Ints]] = {}
        self._rectangles = 0

    def find(
        self, operation: Operation, offsets: list[Array], masks: list[Array], block: Type, lanes: Ints
    ) -> tuple[Ints, Ints, Ints]:
        """Return the number, the lowest offset and the span of the footprint in each of these programs.

        The terms are those that vary within the block. If all the programs agree, each array may have one
        entry.
        """
        signature, first = np.zeros(1, np.int64), np.zeros(1, np.int64)
        for term in offsets + masks:
            signature = signature + self._hash(operation, term)
        for term in offsets:
            first = first + term.reshape(len(term), -1)[:, 0]
        firsts = inverse = np.zeros(1, np.int64)
        if len(signature) > 1:
            signature, first = signature[lanes], first[lanes] if len(first) > 1 else first
            _, firsts, inverse = np.unique(signature, return_index=True, return_inverse=True)
        found = []
        for place in firsts:
            if (key := (operation, int(signature[place]))) not in self._known:
                own = [term[lanes[place] % len(term)] for term in offsets + masks]
                footprint = footprint_of(own[: len(offsets)], own[len(offsets) :], block)
                lowest = footprint.lowest - int(first[place % len(first)])
                self._known[key] = self._number_of(footprint), lowest, footprint.span_bytes
            found.append(self._known[key])
        numbers, lowest_offsets, spans = np.array(found).T[:, inverse]
        return numbers, lowest_offsets + first, spans

    def _hash(self, operation: Operation, term: Array) -> Ints:
        """Hash each program's part of a term. Offsets that differ only by a constant have the same hash."""
        is_mask = term.dtype == bool
        last, hashes = self._hashes.get(key := (operation, is_mask, term.shape), (None, term))
        if last is not term:
            flat, weights = term.reshape(len(term), -1), _weights(term.shape[1:], int(is_mask))
            hashes = (~flat if is_mask else flat - flat[:, :1]) @ weights
            self._hashes[key] = term, hashes
        return hashes

    def _number_of(self, footprint: Footprint) -> int:
        if footprint is NOTHING:
            return 0
        number = self._numbers.setdefault(
            (footprint.rectangles.tobytes(), footprint.extents), len(self.listed)
        )
        if number == len(self.listed):
            self.listed.append(footprint)
            self._rectangles += len(footprint.rectangles)
            check_rows(self._rectangles)
        return number


def check_rows(count: int) -> None:
    """Raise InputError if a capture would need this many rows in one of its tables."""
    if count > MAX_ROWS:
        raise InputError(
            f"the kernel's programs have over {MAX_ROWS:,} different steps or copies, which is the limit; "
            "capture a smaller problem"
        )


class Recorder:
    """Takes the events of some programs. A program goes by its *lane*, which is its place among these.

    Attributes:
        hashes: Each program's hash. It is 0 until the program has an event.
        bases: Each program's base in each storage, or 0 if the program has not touched that storage.
        overrun: A load that reads outside its tensor, with that tensor's name, if there is such a load.
        is_whole: Whether every event is in the log.
    """

    def __init__(
        self, programs: int, storages: list[Storage], footprints: Footprints, logs_all: bool
    ) -> None:
        self.hashes = np.zeros(programs, np.int64)
        self.overrun: tuple[Operation, str] | None = None
        self.is_whole = True
        self._bases = np.full((programs, len(storages)), _UNTOUCHED)
        self._storages, self._footprints, self._logs_all = storages, footprints, logs_all
        self._sizes = np.array([storage.size_bytes for storage in storages])
        self._log: list[Ints] = []
        self._logged = 0

    @property
    def bases(self) -> Ints:
        return np.where(self._bases == _UNTOUCHED, 0, self._bases)

    def record(self, action: int, lanes: Ints, storage: Any = 0, footprint: Any = 0, offset: Any = 0) -> None:
        """Add an event to each of these programs."""
        code = ((footprint << 22) + (storage << 16) + action + 1) * np.array([0x2545F4914F6CDD1D]) + offset
        mixed = (self.hashes[lanes] + code) * 0x5851F42D4C957F2D
        self.hashes[lanes] = (mixed ^ (mixed >> 29)) | 1
        self._logged += len(lanes)
        if self._logs_all:
            check_rows(self._logged // 2)
        elif self._logged > (MAX_ROWS if len(self.hashes) <= _FEW_PROGRAMS else _FEW_EVENTS):
            self.is_whole, self._log = False, []
            return
        self._log.append(rows := np.empty((5, len(lanes)), np.int64))
        rows[0], rows[1], rows[2], rows[3], rows[4] = lanes, action, storage, footprint, offset

    def record_access(
        self,
        action: int,
        operation: Operation,
        kind: int,
        block: Type,
        pointers: Block,
        mask: Block,
        lanes: Ints,
    ) -> list[int]:
        """Add the event of a load, a store or an atomic to these programs. Return the storages it writes."""
        start, runs, offsets, masks = np.zeros(1, np.int64), np.ones(1, bool), [], []
        for term in pointers.values():
            if term.size == len(term):
                start = start + term.ravel()
            else:
                offsets.append(term)
        for term in mask.values():
            if term.size == len(term):
                runs = runs & term.ravel()
            else:
                masks.append(term)
        # The operands of an inactive program may be anything.
        start, runs = (each[lanes] if len(each) > 1 else each for each in (start, runs))
        number, lowest, span_bytes = self._footprints.find(operation, offsets, masks, block, lanes)
        number, start = number * runs, start + lowest
        if not number.all():
            number, start, span_bytes = (
                np.broadcast_to(each, len(lanes)) for each in (number, start, span_bytes)
            )
            copies = number > 0
            self.record(action, lanes[~copies])
            lanes, number, start, span_bytes = (each[copies] for each in (lanes, number, start, span_bytes))
            if not len(lanes):
                return []
        storage, offset = locate(start, self._storages, operation)
        outside = (offset < 0) | (offset + span_bytes > self._sizes[storage])
        if outside.any():
            name = self._storages[np.broadcast_to(storage, len(outside))[outside.argmax()]].name
            if kind != READ or span_bytes.max() > _MAX_OFFSET:
                raise refusal(operation, f"it goes outside {name}; check the grid, the sizes and the strides")
            self.overrun = operation, name
        bases = self._bases[lanes, storage]
        if (untouched := bases == _UNTOUCHED).any():
            self._bases[lanes, storage] = bases = np.where(untouched, offset, bases)
        self.record(action, lanes, storage, number, offset - bases)
        return [] if kind == READ else np.flatnonzero(np.bincount(storage)).tolist()

    def events_of(self, lanes: Ints) -> list[Events]:
        """Return the events of each of these programs, whose lanes must rise."""
        log = np.hstack([np.empty((5, 0), np.int64), *self._log])
        log = log[:, np.isin(log[0], lanes)]
        log = log[:, np.argsort(log[0], kind="stable")]
        return [Events(*part[1:].tolist()) for part in np.hsplit(log, np.searchsorted(log[0], lanes[1:]))]
