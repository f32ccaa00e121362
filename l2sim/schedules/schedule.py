"""What every schedule is given, what it must return, and the check that it covers C exactly once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from l2sim.base.settings.fields import Settings
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Ints, Kernel, ceil_div

MAX_TILES = 2**22
_MAX_NAMED_TILES = 16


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
        """The grid's tiles in the order of execution. The schedule must have been resolved."""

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

    def in_words(self) -> str:
        """Describe this resolved schedule to someone whose framework has no line for it."""
        return f"--schedule {self}"

    def __str__(self) -> str:
        """Text that `--schedule` takes. A switch that has its usual value is left out."""
        parts = []
        for key, spec in self.settings().items():
            value = getattr(self, spec.attribute)
            is_usual = isinstance(value, bool | str) and value == getattr(type(self), spec.attribute)
            if value is not None and not is_usual:
                parts.append(f"{key}={spec.kind.show(value)}")
        return f"{self.family}:{','.join(parts)}" if parts else self.family


def width_of(schedule: Schedule) -> int | None:
    """Return the order's own number, such as swizzleCountN, or None if it has none."""
    return getattr(schedule, "width", None)


def row_major(rows: int, columns: int) -> tuple[Ints, Ints]:
    row, column = np.divmod(np.arange(rows * columns), columns)
    return row, column


def positions_in_runs(lengths: Ints) -> Ints:
    """0, 1, ... within each of several runs that are laid end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def name_tiles(m: Ints, n: Ints) -> str:
    """For a message: how many tiles these are, and the first few."""
    listed = " ".join(
        f"({row},{column})" for row, column in zip(m[:_MAX_NAMED_TILES], n[:_MAX_NAMED_TILES], strict=True)
    )
    more = f" and {len(m) - _MAX_NAMED_TILES:,} more" if len(m) > _MAX_NAMED_TILES else ""
    return f"{len(m):,} {'tile' if len(m) == 1 else 'tiles'} (m,n): {listed}{more}"


def find_fault(order: Order, grid: Grid) -> str:
    """Which tiles the order misses, repeats or puts outside the grid; empty if there are none."""
    faults = []
    if order.pieces is None:
        inside = (order.m >= 0) & (order.m < grid.tiles_m) & (order.n >= 0) & (order.n < grid.tiles_n)
        visits = np.bincount((order.m * grid.tiles_n + order.n)[inside], minlength=grid.tiles)
        if len(order.m) == grid.tiles and visits.all():
            return ""
        visits = visits.reshape(grid.tiles_m, grid.tiles_n)
        cell_m, cell_n = np.arange(grid.tiles_m), np.arange(grid.tiles_n)
    else:
        inside = (order.pieces.row_end <= grid.rows) & (order.pieces.col_end <= grid.gemm.n)
        visits, cell_m, cell_n = _visits_of_cells(Bounds(*(edge[inside] for edge in order.pieces)), grid)
    for verb, wrong in (("misses", visits == 0), ("repeats", visits > 1)):
        if wrong.any():
            row, column = np.nonzero(wrong)
            tiles = np.unique(cell_m[row] * grid.tiles_n + cell_n[column])
            faults.append(f"{verb} {name_tiles(*np.divmod(tiles, grid.tiles_n))}")
    if not inside.all():
        outside = name_tiles(order.m[~inside], order.n[~inside])
        faults.append(f"goes outside the {grid.tiles_m} x {grid.tiles_n} grid at {outside}")
    return "it " + "; it ".join(faults) if faults else ""


def _visits_of_cells(pieces: Bounds, grid: Grid) -> tuple[Ints, Ints, Ints]:
    """Cut C along every edge of every piece: the visits to each cell, and the cells' tile coordinates."""
    row_cuts = np.unique(np.concatenate([[0, grid.rows], pieces.row_begin, pieces.row_end]))
    col_cuts = np.unique(np.concatenate([[0, grid.gemm.n], pieces.col_begin, pieces.col_end]))
    corners = np.zeros((len(row_cuts), len(col_cuts)), np.int64)
    for rows, row_sign in ((pieces.row_begin, 1), (pieces.row_end, -1)):
        for columns, col_sign in ((pieces.col_begin, 1), (pieces.col_end, -1)):
            at = np.searchsorted(row_cuts, rows), np.searchsorted(col_cuts, columns)
            np.add.at(corners, at, row_sign * col_sign)
    visits = corners.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
    return visits, row_cuts[:-1] // grid.kernel.tile_m, col_cuts[:-1] // grid.kernel.tile_n
