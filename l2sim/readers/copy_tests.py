"""Describe microbenchmarks that only move data, and turn each into streams of copies to simulate.

Each class is one pattern of addresses. `microbenchmarks.py` builds them from the rows of published files.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from l2sim.base.errors import InputError
from l2sim.problems import align, ceil_div
from l2sim.program.program import READ, TRANSFER, WRITE, Table
from l2sim.workloads.streams import Streams

MAX_COPIES = 2**18
_PAGE_BYTES = 2**21  # Each matrix starts on a boundary of this size.
# Where all cores read the same bytes, only one core in this many is simulated, since further readers only add
# hits. The stride is odd, so that the simulated cores lie in both halves of a chip, whether the halves have
# alternate cores or two runs of them.
_SHARER_STRIDE = 17


@dataclass(frozen=True, kw_only=True)
class CopyTest(ABC):
    """A pattern of copies that each core makes in order.

    Making a test is cheap, because its copies are listed only when `streams` is read. `str(test)` describes
    the work. Tests with equal descriptions do the same work, in ways that `setup` tells apart.

    Attributes:
        cores: How many cores take part.
        pitch_bytes: The distance in memory from one row of a copy to the next.
        route: The instruction that copies, such as "nd->nz". Times of different routes are not compared.
        overlapped: Whether the kernel starts a copy before the previous one has ended.
    """

    cores: int
    pitch_bytes: int
    route: str = ""
    overlapped: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not 0 < self.copies <= MAX_COPIES:
            raise InputError(f"the test makes {self.copies:,} copies; it must make from 1 to {MAX_COPIES:,}")

    @property
    @abstractmethod
    def copies(self) -> int:
        """Count the copies of all the cores, without listing them."""

    @property
    @abstractmethod
    def distinct_bytes(self) -> int:
        """Return the footprint of the test, in which a byte that is copied twice counts once."""

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    @abstractmethod
    def setup(self) -> str:
        """Describe in words how the work is divided into copies."""

    @abstractmethod
    def _copies_of(self, core: int) -> Table:
        """Return one core's copies, in order."""

    @cached_property
    def streams(self) -> Streams:
        """Return every core's copies. The result is kept, because a fit runs each test many times."""
        tables = [self._copies_of(core) for core in range(self.cores)]
        for table in tables:
            table["fractal"] = self.route == "plain"
            table["exclusive"] = True  # In every test, two copies are either the same or disjoint.
        return Streams.of_tables(tables, self.overlapped)

    @property
    def _cores_and_route(self) -> str:
        cores = "1 core" if self.cores == 1 else f"{self.cores} cores"
        return f"{cores}, {self.route}" if self.route else cores


def _transfers(
    addresses: ArrayLike, rows: ArrayLike, row_bytes: ArrayLike, pitch_bytes: int, kind: ArrayLike = READ
) -> Table:
    """Return a table with a transfer for each address. It has the same dimensions as `addresses`."""
    table = np.zeros(np.shape(addresses), TRANSFER)
    table["offset"], table["rows"], table["row_bytes"] = addresses, rows, row_bytes
    table["pitch_bytes"], table["kind"] = pitch_bytes, kind
    return table


@dataclass(frozen=True, kw_only=True)
class Bands(CopyTest):
    """A test in which each core reads its own band of a matrix's rows, tile by tile.

    The columns are cut into `slices`. A core reads its part of one slice `passes` times before it goes on to
    the next.
    """

    rows: int
    tile_rows: int
    tile_row_bytes: int
    slices: int
    passes: int
    overlapped = True  # The kernel in Huawei's data_copy example has no barrier between its copies.

    @property
    def copies(self) -> int:
        tiles_across = self.slices * ceil_div(self.pitch_bytes // self.slices, self.tile_row_bytes)
        tiles_down = ceil_div(self.rows // self.cores, self.tile_rows)
        return self.passes * self.cores * tiles_down * tiles_across

    @property
    def distinct_bytes(self) -> int:
        return self.rows * self.pitch_bytes

    def __str__(self) -> str:
        return f"{self.passes} x {self.rows} rows of {self.pitch_bytes} B"

    @property
    def setup(self) -> str:
        return f"copies of {self.tile_rows} x {self.tile_row_bytes} B, in {self.slices} column slices"

    def _copies_of(self, core: int) -> Table:
        band_rows, slice_bytes = self.rows // self.cores, self.pitch_bytes // self.slices
        slice_start, _, row, column = np.meshgrid(
            np.arange(self.slices) * slice_bytes,
            np.arange(self.passes),
            np.arange(0, band_rows, self.tile_rows),
            np.arange(0, slice_bytes, self.tile_row_bytes),
            indexing="ij",
        )
        return _transfers(
            (core * band_rows + row) * self.pitch_bytes + slice_start + column,
            np.minimum(self.tile_rows, band_rows - row),
            np.minimum(self.tile_row_bytes, slice_bytes - column),
            self.pitch_bytes,
        ).ravel()


@dataclass(frozen=True, kw_only=True)
class Strips(CopyTest):
    """A test in which each core makes `steps` equal copies, `step_bytes` apart, along one strip of memory.

    The strips start `strip_bytes` apart, and core c takes strip c mod `strips`. So with one strip all the
    cores copy the same addresses, and with as many strips as cores none are shared.
    """

    rows: int
    row_bytes: int
    steps: int
    step_bytes: int
    strips: int
    strip_bytes: int
    writes: bool = False

    @property
    def copies(self) -> int:
        return self.cores * self.steps

    @property
    def distinct_bytes(self) -> int:
        return min(self.strips, self.cores) * self._bytes_of_a_core

    @property
    def _bytes_of_a_core(self) -> int:
        return self.steps * self.rows * self.row_bytes

    def __str__(self) -> str:
        verb = "written" if self.writes else "read"
        return f"{self._bytes_of_a_core} B each of {self.distinct_bytes} B, {verb} by {self._cores_and_route}"

    @property
    def setup(self) -> str:
        return f"{self.steps} copies of {self.rows} x {self.row_bytes} B, pitch {self.pitch_bytes} B"

    def _copies_of(self, core: int) -> Table:
        addresses = core % self.strips * self.strip_bytes + np.arange(self.steps) * self.step_bytes
        return _transfers(
            addresses, self.rows, self.row_bytes, self.pitch_bytes, WRITE if self.writes else READ
        )


@dataclass(frozen=True, kw_only=True)
class GemmLoads(CopyTest):
    """A test that makes a GEMM's loads, without its arithmetic or stores.

    The cores take the tiles in turn, row by row. Each panel of A is followed by the panels of B that go with
    it, in copies of `b_depth` x `b_width`. `operands` is "a", "b" or "ab", and says which of those loads are
    made. `pitch_bytes` is the pitch of A, and B is stored K x N without padding. Other sizes are in elements,
    and each must divide the next larger one.
    """

    m: int
    n: int
    k: int
    element_bytes: int
    tile_m: int
    tile_n: int
    a_depth: int
    b_depth: int
    b_width: int
    operands: str

    def __post_init__(self) -> None:
        wholes = (self.m, self.n, self.k, self.a_depth, self.tile_n)
        parts = (self.tile_m, self.tile_n, self.a_depth, self.b_depth, self.b_width)
        for whole, part in zip(wholes, parts, strict=True):
            if whole % part:
                raise InputError(f"loads of {part} do not divide {whole}; only whole loads are replayed")
        if self.pitch_bytes < self.k * self.element_bytes:
            raise InputError(f"the pitch is {self.pitch_bytes} B, which is less than a row of A")
        super().__post_init__()

    @property
    def _tiles(self) -> int:
        return self.m // self.tile_m * (self.n // self.tile_n)

    @property
    def copies(self) -> int:
        b_copies_per_a_panel = self.a_depth // self.b_depth * (self.tile_n // self.b_width)
        return self._tiles * (self.k // self.a_depth) * (1 + b_copies_per_a_panel)

    @property
    def distinct_bytes(self) -> int:
        sides = {"a": self.m, "b": self.n}
        return sum(sides[operand] for operand in self.operands) * self.k * self.element_bytes

    def __str__(self) -> str:
        loaded = " and ".join(self.operands.upper())
        return f"{loaded} of M={self.m} N={self.n} K={self.k}, read by {self._cores_and_route}"

    @property
    def setup(self) -> str:
        return f"tile {self.tile_m}x{self.tile_n}x{self.b_depth}, pitch {self.pitch_bytes} B"

    def _copies_of(self, core: int) -> Table:
        element_bytes, b_pitch_bytes = self.element_bytes, self.n * self.element_bytes
        tiles = np.arange(core, self._tiles, self.cores)
        row, column = np.divmod(tiles[:, None, None], self.n // self.tile_n)
        k = np.arange(0, self.k, self.a_depth)[:, None]
        down, across = np.mgrid[: self.a_depth : self.b_depth, : self.tile_n : self.b_width].reshape(2, -1)
        a_offsets = row * self.tile_m * self.pitch_bytes + k * element_bytes
        b_offsets = (k + down) * b_pitch_bytes + (column * self.tile_n + across) * element_bytes
        b_address = align(self.m * self.pitch_bytes, _PAGE_BYTES)
        # Each table is indexed by tile, by panel of A, and by copy.
        loads = {
            "a": _transfers(a_offsets, self.tile_m, self.a_depth * element_bytes, self.pitch_bytes),
            "b": _transfers(b_address + b_offsets, self.b_depth, self.b_width * element_bytes, b_pitch_bytes),
        }
        return np.concatenate([loads[operand] for operand in self.operands], axis=2).ravel()


@dataclass(frozen=True, kw_only=True)
class Scan(CopyTest):
    """A test that makes several passes over a buffer of `chunks` chunks, each `pitch_bytes` long.

    Core c takes every chunk j for which j mod `cores` is c.

    Attributes:
        shift: Each pass hands a core's chunks to the core this much further on.
        shared: Whether each core takes all the chunks instead.
        turns: Whether every second pass runs backwards.
        writes_first: Whether the first pass writes instead of reading.
    """

    chunks: int
    passes: int
    shift: int = 0
    shared: bool = False
    turns: bool = False
    writes_first: bool = False

    @property
    def copies(self) -> int:
        return self.passes * self.chunks * (ceil_div(self.cores, _SHARER_STRIDE) if self.shared else 1)

    @property
    def distinct_bytes(self) -> int:
        return self.chunks * self.pitch_bytes

    def __str__(self) -> str:
        return f"{self.passes} passes over {self.distinct_bytes} B, by {self._cores_and_route}"

    @property
    def setup(self) -> str:
        words = {
            "shared chunks" if self.shared else "own chunks": True,
            "handed on": self.shift,
            "back and forth": self.turns,
            "written first": self.writes_first,
        }
        return ", ".join(word for word, applies in words.items() if applies)

    def _copies_of(self, core: int) -> Table:
        if self.shared and core % _SHARER_STRIDE:
            return np.zeros(0, TRANSFER)
        tables = []
        for index in range(self.passes):
            chunks = np.arange(self.chunks)
            if not self.shared:
                chunks = chunks[(core - self.shift * index) % self.cores :: self.cores]
            if self.turns and index % 2:
                chunks = chunks[::-1]
            kind = WRITE if self.writes_first and index == 0 else READ
            tables.append(_transfers(chunks * self.pitch_bytes, 1, self.pitch_bytes, self.pitch_bytes, kind))
        return np.concatenate(tables)
