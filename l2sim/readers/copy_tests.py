"""Microbenchmarks that only move data: the patterns of their copies, as streams."""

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
_PAGE_BYTES = 2**21  # a matrix starts on such a boundary
# Where all cores read the same bytes, one in this many stands for them, since further readers only add hits.
# It is odd, so that they lie in both halves of a chip, whether its cores alternate or come in two runs.
_SHARER_STRIDE = 17


@dataclass(frozen=True, kw_only=True)
class CopyTest(ABC):
    """Copies that each core makes in order. Making a test is cheap; its streams come when asked for.

    Tests of one `shape` do the same work, in ways that `setup` tells apart. `route` is the instruction that
    copies, and times of different routes are not compared.
    """

    cores: int
    pitch_bytes: int
    route: str = ""
    overlapped: ClassVar[bool] = False  # whether the kernel starts a copy before the last one has ended

    def __post_init__(self) -> None:
        if not 0 < self.copies <= MAX_COPIES:
            raise InputError(f"the test makes {self.copies:,} copies; it must make from 1 to {MAX_COPIES:,}")

    @property
    @abstractmethod
    def copies(self) -> int:
        """How many there are to list."""

    @property
    @abstractmethod
    def distinct_bytes(self) -> int: ...

    @property
    @abstractmethod
    def shape(self) -> str: ...

    @property
    @abstractmethod
    def setup(self) -> str: ...

    @abstractmethod
    def _list(self, core: int) -> Table: ...

    @cached_property
    def streams(self) -> Streams:
        """Kept, because a fit runs each test many times."""
        tables = [self._list(core) for core in range(self.cores)]
        for table in tables:
            # No test has copies that overlap without being the same.
            table["fractal"], table["exclusive"] = self.route == "plain", True
        return Streams.of_tables(tables, self.overlapped)

    @property
    def _by(self) -> str:
        cores = "1 core" if self.cores == 1 else f"{self.cores} cores"
        return f"{cores}, {self.route}" if self.route else cores


def _copies(
    addresses: ArrayLike, rows: ArrayLike, row_bytes: ArrayLike, pitch_bytes: int, kind: ArrayLike = READ
) -> Table:
    """Transfers, in an array of the addresses' shape."""
    table = np.zeros(np.shape(addresses), TRANSFER)
    table["offset"], table["rows"], table["row_bytes"] = addresses, rows, row_bytes
    table["pitch_bytes"], table["kind"] = pitch_bytes, kind
    return table


@dataclass(frozen=True, kw_only=True)
class Bands(CopyTest):
    """Each core reads its own band of a matrix, tile by tile, one slice of columns at a time."""

    rows: int
    tile_rows: int
    tile_row_bytes: int
    slices: int
    passes: int
    overlapped = True  # the kernel in Huawei's data_copy example has no barrier between its copies

    @property
    def copies(self) -> int:
        across = self.slices * ceil_div(self.pitch_bytes // self.slices, self.tile_row_bytes)
        return self.passes * self.cores * ceil_div(self.rows // self.cores, self.tile_rows) * across

    @property
    def distinct_bytes(self) -> int:
        return self.rows * self.pitch_bytes

    @property
    def shape(self) -> str:
        return f"{self.passes} x {self.rows} rows of {self.pitch_bytes} B"

    @property
    def setup(self) -> str:
        return f"copies of {self.tile_rows} x {self.tile_row_bytes} B, in {self.slices} column slices"

    def _list(self, core: int) -> Table:
        band, width = self.rows // self.cores, self.pitch_bytes // self.slices
        left, _, row, column = np.meshgrid(
            np.arange(self.slices) * width,
            np.arange(self.passes),
            np.arange(0, band, self.tile_rows),
            np.arange(0, width, self.tile_row_bytes),
            indexing="ij",
        )
        return _copies(
            (core * band + row) * self.pitch_bytes + left + column,
            np.minimum(self.tile_rows, band - row),
            np.minimum(self.tile_row_bytes, width - column),
            self.pitch_bytes,
        ).ravel()


@dataclass(frozen=True, kw_only=True)
class Strips(CopyTest):
    """Core c makes `steps` equal copies, `step_bytes` apart, in strip c mod `strips`.

    The strips start `strip_bytes` apart.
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

    @property
    def shape(self) -> str:
        verb = "written" if self.writes else "read"
        return f"{self._bytes_of_a_core} B each of {self.distinct_bytes} B, {verb} by {self._by}"

    @property
    def setup(self) -> str:
        return f"{self.steps} copies of {self.rows} x {self.row_bytes} B, pitch {self.pitch_bytes} B"

    def _list(self, core: int) -> Table:
        addresses = core % self.strips * self.strip_bytes + np.arange(self.steps) * self.step_bytes
        return _copies(addresses, self.rows, self.row_bytes, self.pitch_bytes, WRITE if self.writes else READ)


@dataclass(frozen=True, kw_only=True)
class GemmLoads(CopyTest):
    """A GEMM's loads of `operands`, without arithmetic or stores. `pitch_bytes` is A's, and B is K x N.

    The cores take the tiles in turn, row by row. Each panel of A is followed by those of B that go with it,
    in copies of `b_depth` x `b_width`. Sizes are in elements, and each must divide the next larger.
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
        of_b = self.a_depth // self.b_depth * (self.tile_n // self.b_width)
        return self._tiles * (self.k // self.a_depth) * (1 + of_b)

    @property
    def distinct_bytes(self) -> int:
        sides = {"a": self.m, "b": self.n}
        return sum(sides[operand] for operand in self.operands) * self.k * self.element_bytes

    @property
    def shape(self) -> str:
        loaded = " and ".join(self.operands.upper())
        return f"{loaded} of M={self.m} N={self.n} K={self.k}, read by {self._by}"

    @property
    def setup(self) -> str:
        return f"tile {self.tile_m}x{self.tile_n}x{self.b_depth}, pitch {self.pitch_bytes} B"

    def _list(self, core: int) -> Table:
        size, b_pitch = self.element_bytes, self.n * self.element_bytes
        tiles = np.arange(core, self._tiles, self.cores)
        row, column = np.divmod(tiles[:, None, None], self.n // self.tile_n)
        k = np.arange(0, self.k, self.a_depth)[:, None]
        down, across = np.mgrid[: self.a_depth : self.b_depth, : self.tile_n : self.b_width].reshape(2, -1)
        in_a = row * self.tile_m * self.pitch_bytes + k * size
        in_b = (k + down) * b_pitch + (column * self.tile_n + across) * size
        b_address = align(self.m * self.pitch_bytes, _PAGE_BYTES)
        loads = {  # [tile, panel of A, copy]
            "a": _copies(in_a, self.tile_m, self.a_depth * size, self.pitch_bytes),
            "b": _copies(b_address + in_b, self.b_depth, self.b_width * size, b_pitch),
        }
        return np.concatenate([loads[operand] for operand in self.operands], axis=2).ravel()


@dataclass(frozen=True, kw_only=True)
class Scan(CopyTest):
    """Passes over `chunks` chunks of `pitch_bytes`. Core c takes every chunk j with j mod `cores` = c.

    With `shift`, each pass hands a core's chunks to the core that much further on. With `shared`, each core
    takes all the chunks. With `turns`, odd passes run backwards. With `writes_first`, the first pass writes.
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

    @property
    def shape(self) -> str:
        return f"{self.passes} passes over {self.distinct_bytes} B, by {self._by}"

    @property
    def setup(self) -> str:
        words = {
            "shared chunks" if self.shared else "own chunks": True,
            "handed on": self.shift,
            "back and forth": self.turns,
            "written first": self.writes_first,
        }
        return ", ".join(word for word, applies in words.items() if applies)

    def _list(self, core: int) -> Table:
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
            tables.append(_copies(chunks * self.pitch_bytes, 1, self.pitch_bytes, self.pitch_bytes, kind))
        return np.concatenate(tables)
