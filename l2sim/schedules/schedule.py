"""What every schedule is given, what it must return, and the check that it covers C exactly once.

A schedule is given a `Grid`, which is the output C cut into tiles. It returns an `Order`, which lists the
tiles. Tile (m, n) is in row m and column n of the grid.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from l2sim.base.notes import Note
from l2sim.base.settings.fields import Settings
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Ints, Kernel, ceil_div

MAX_TILES = 2**22
_MAX_NAMED_TILES = 16
# Each of these projects is among the `sources` of several families.
PTO_ISA_SOURCE = "hw-native-sys/pto-isa at 3186c381"
CATLASS_SOURCE = "hicann/catlass at 0dfcf9df"
OPS_NN_SOURCE = "hicann/ops-nn at e5c3fa93"
TRITON_SOURCE = "triton-lang/triton-ascend at a84b1eb5"


class Bounds(NamedTuple):
    """Rectangles of C, in elements. Each includes its first row and column, and excludes its ends."""

    row_begin: Ints
    row_end: Ints
    col_begin: Ints
    col_end: Ints


class Order(NamedTuple):
    """The tiles of one group or batch entry, in the order in which they run.

    Attributes:
        m: Each item's row in the grid.
        n: Each item's column in the grid.
        core: Each item's core, or None to deal the items to the cores in turn.
        pieces: The part of C that each item computes, or None if every item is a whole tile.
    """

    m: Ints
    n: Ints
    core: Ints | None = None
    pieces: Bounds | None = None


@dataclass(frozen=True)
class Grid:
    """The output of one batch entry or group, cut into tiles. `rows` is its height in elements."""

    gemm: Gemm
    kernel: Kernel
    soc: Soc
    rows: int
    has_depth: ClassVar[bool] = True  # A grid of tasks has no K that a schedule could cut.

    @classmethod
    def largest(cls, gemm: Gemm, kernel: Kernel, soc: Soc) -> "Grid":
        """Return the grid of the tallest group, or of the whole output if there are no groups of rows."""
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
        """Return the rectangles of these tiles. Those in the last row and column may be smaller."""
        rows, columns = m * self.kernel.tile_m, n * self.kernel.tile_n
        row_end = np.minimum(rows + self.kernel.tile_m, self.rows)
        return Bounds(rows, row_end, columns, np.minimum(columns + self.kernel.tile_n, self.gemm.n))


@dataclass(frozen=True)
class Schedule(Settings, ABC):
    """A tile order. Each subclass is a family of orders, and its settings choose one member.

    `family` is the name that `--schedule` takes. A setting that is None is left to the rule of the project
    that published the order, which the code calls upstream, and `resolve` applies that rule. `sources` names
    the code that the family follows, with its revision. A repository's name is that on GitHub.
    """

    family: ClassVar[str]
    sources: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def order(self, grid: Grid) -> Order:
        """Return the grid's tiles in the order in which they run. The schedule must have been resolved."""

    def resolve(self, grid: Grid) -> "Schedule":
        """Return this schedule with upstream's choice in each setting that was left as None.

        Raises InputError if the schedule cannot serve this grid.
        """
        return self

    @classmethod
    def variants(cls, grid: Grid) -> Iterator["Schedule"]:
        """Yield the members of the family that a search should try."""
        yield cls()

    @property
    def queued(self) -> bool:
        """Whether each item goes to the first free core, rather than to a fixed one."""
        return False

    def in_words(self) -> str:
        """Describe this resolved schedule to someone whose framework has no line for it."""
        return f"--schedule {self}"

    def __str__(self) -> str:
        """Return the text that `--schedule` takes, such as "n-group:width=4"."""
        parts = [f"{key}={text}" for key, text in self._shown_settings().items()]
        return f"{self.family}:{','.join(parts)}" if parts else self.family

    def as_note(self) -> str:
        """Return the schedule's text for use in a Note, with its numbers as values that can be folded."""
        shown = self._shown_settings()
        if not shown:
            return str(self)
        template = "{family}:" + ",".join(f"{key}={{{key}}}" for key in shown)
        values = {key: int(text) if text.isdigit() else text for key, text in shown.items()}
        return Note("schedule", template, family=self.family, **values)

    def _shown_settings(self) -> dict[str, str]:
        """Return each setting's text. Those that are None are left out, as are default switches and names."""
        shown = {}
        for key, spec in self.settings().items():
            value = getattr(self, spec.attribute)
            is_default = isinstance(value, bool | str) and value == getattr(type(self), spec.attribute)
            if value is not None and not is_default:
                shown[key] = spec.kind.show(value)
        return shown


def width_of(schedule: Schedule) -> int | None:
    """Return the schedule's `width`, such as swizzleCountN or GROUP_SIZE_M, or None if it has no width."""
    return getattr(schedule, "width", None)


def row_major(rows: int, columns: int) -> tuple[Ints, Ints]:
    """Return the row and the column of every cell of a grid, one row after another."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    return row, column


def positions_in_runs(lengths: Ints) -> Ints:
    """Number the items within runs that are laid end to end: the lengths 2 and 3 give 0, 1, 0, 1, 2."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def name_tiles(m: Ints, n: Ints) -> str:
    """Count these tiles and list the first few, for a message: "2 tiles (m,n): (0,1) (3,0)"."""
    listed = " ".join(
        f"({row},{column})" for row, column in zip(m[:_MAX_NAMED_TILES], n[:_MAX_NAMED_TILES], strict=True)
    )
    more = f" and {len(m) - _MAX_NAMED_TILES:,} more" if len(m) > _MAX_NAMED_TILES else ""
    return f"{len(m):,} {'tile' if len(m) == 1 else 'tiles'} (m,n): {listed}{more}"


def find_fault(order: Order, grid: Grid) -> str:
    """Say which tiles the order misses, repeats or puts outside the grid. Return "" if there are none."""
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
    """Count how many pieces cover each part of C.

    C is cut into cells along every edge of every piece. The results are the count for each cell, the tile row
    of each row of cells, and the tile column of each column of cells.
    """
    row_cuts = np.unique(np.concatenate([[0, grid.rows], pieces.row_begin, pieces.row_end]))
    col_cuts = np.unique(np.concatenate([[0, grid.gemm.n], pieces.col_begin, pieces.col_end]))
    # Each piece puts +1 and -1 at its corners, so that running sums along both axes fill it with ones.
    corners = np.zeros((len(row_cuts), len(col_cuts)), np.int64)
    for rows, row_sign in ((pieces.row_begin, 1), (pieces.row_end, -1)):
        for columns, col_sign in ((pieces.col_begin, 1), (pieces.col_end, -1)):
            at = np.searchsorted(row_cuts, rows), np.searchsorted(col_cuts, columns)
            np.add.at(corners, at, row_sign * col_sign)
    visits = corners.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
    return visits, row_cuts[:-1] // grid.kernel.tile_m, col_cuts[:-1] // grid.kernel.tile_n
