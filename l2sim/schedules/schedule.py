"""What every schedule is given, and what it must return."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from l2sim.hardware.soc import Soc
from l2sim.settings.fields import Settings
from l2sim.workload.arithmetic import Ints, ceil_div
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel

MAX_TILES = 2**22


class Bounds(NamedTuple):
    """Half-open rectangles of C, in elements."""

    row_begin: Ints
    row_end: Ints
    col_begin: Ints
    col_end: Ints


class Order(NamedTuple):
    """One group's tiles, in the order of execution."""

    m: Ints
    n: Ints
    core: Ints | None = None  # None: dealt to the cores in turn
    pieces: Bounds | None = None  # None: every item is the whole of its tile


@dataclass(frozen=True)
class Grid:
    """The output of one batch entry or group, cut into tiles."""

    gemm: Gemm
    kernel: Kernel
    soc: Soc
    rows: int

    @classmethod
    def largest(cls, gemm: Gemm, kernel: Kernel, soc: Soc) -> "Grid":
        return cls(gemm, kernel, soc, max(gemm.group_rows or (gemm.m,)))

    @property
    def cores(self) -> int:
        return min(self.soc.cores, self.kernel.block_dim or self.soc.cores)

    @property
    def tiles_m(self) -> int:
        return ceil_div(self.rows, self.kernel.tile_m)

    @property
    def tiles_n(self) -> int:
        return ceil_div(self.gemm.n, self.kernel.tile_n)

    @property
    def tiles(self) -> int:
        return self.tiles_m * self.tiles_n

    def bounds(self, m: Ints, n: Ints) -> Bounds:
        rows, columns = m * self.kernel.tile_m, n * self.kernel.tile_n
        row_end = np.minimum(rows + self.kernel.tile_m, self.rows)
        return Bounds(rows, row_end, columns, np.minimum(columns + self.kernel.tile_n, self.gemm.n))


@dataclass(frozen=True)
class Schedule(Settings, ABC):
    """A family of tile orders, with its parameters as settings. None means upstream's own choice."""

    family: ClassVar[str]

    @abstractmethod
    def order(self, grid: Grid) -> Order:
        """Called on a resolved schedule only."""

    def resolve(self, grid: Grid) -> "Schedule":
        """This schedule with every open parameter chosen. Raises InputError if it cannot serve the grid."""
        return self

    @classmethod
    def variants(cls, grid: Grid) -> Iterator["Schedule"]:
        """The members of the family that a search should try."""
        yield cls()

    @property
    def queued(self) -> bool:
        """Whether each item goes to the first free core, rather than to a fixed one."""
        return False

    def paste(self, grid: Grid) -> str:
        """The line that selects this resolved schedule in its own framework."""
        return f"--schedule {self}"

    def __str__(self) -> str:
        """Text that `--schedule` takes. A switch that has its usual value is left out."""
        parts = [
            f"{key}={one.kind.show(value)}"
            for key, one in self.settings().items()
            if (value := getattr(self, one.attribute)) is not None
            and not (isinstance(value, bool | str) and value == getattr(type(self), one.attribute))
        ]
        return f"{self.family}:{','.join(parts)}" if parts else self.family
