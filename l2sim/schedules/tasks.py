"""Orders for a grid of tasks that is no GEMM's: attention's, or a user's own kernel's.

The GEMM's families serve too. To them, each task is one element of C.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import setting
from l2sim.base.settings.values import SWITCH, choice, optional
from l2sim.hardware import Soc
from l2sim.problems import EXTENT, Gemm, Ints, Kernel, ceil_div
from l2sim.schedules.bands import RowMajor
from l2sim.schedules.budget import SAFETY_RATIO
from l2sim.schedules.plan import Items, Plan
from l2sim.schedules.schedule import MAX_TILES, Grid, Order, Schedule, find_fault, row_major

_SECTION_SHARE = 32 / 50  # of L2: FlashAttention-3's budget, on an H100


@dataclass(frozen=True, eq=False)
class TaskGrid(Grid):
    """`costs[m, n]` is in proportion to each task's time, and 0 where there is no task.

    Each row belongs to one of `sequences`. Within a sequence, `group` neighbouring columns share data, of up
    to `group_bytes`.
    """

    costs: Ints = field(repr=False)
    sequences: Ints = field(repr=False)
    group: int
    group_bytes: int

    @classmethod
    def of(cls, soc: Soc, costs: Ints, sequences: Ints, group: int, group_bytes: int) -> "TaskGrid":
        rows, columns = costs.shape
        gemm = Gemm(m=rows, n=columns, k=min(max(1, group_bytes // group // 2), 2**24))
        return cls(
            gemm, Kernel(tile_m=1, tile_n=1, tile_k=1), soc, rows, costs, sequences, group, group_bytes
        )

    @property
    def columns_that_fit(self) -> int:
        """The recipe's rule, with a group's shared data in the place of a strip of B."""
        groups = int(SAFETY_RATIO * self.soc.l2_size_bytes) // max(1, self.group_bytes)
        return min(self.tiles_n, max(1, groups) * self.group)


def check_tasks(rows: int, columns: int) -> None:
    if rows * columns > MAX_TILES:
        raise InputError(f"the grid has {rows:,} x {columns:,} tasks; the limit is {MAX_TILES:,}")


def doubling(most: int) -> list[int]:
    """1, 2, 4 and so on, and then `most`."""
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def _of_tasks(grid: Grid, schedule: Schedule) -> TaskGrid:
    if not isinstance(grid, TaskGrid):
        raise InputError(f"schedule is {schedule}, which is for attention or a TiledKernel, and not a GEMM")
    return grid


@dataclass(frozen=True)
class Ranges(Schedule):
    """Each core takes one run of the list of tasks, as in TileLang's attention and CANN's for training."""

    family = "ranges"
    inner: str = setting(choice("m", "n"), "the axis that changes fastest in the list", "m")
    balanced: bool = setting(SWITCH, "runs of equal work, rather than of equally many tasks", True)

    def order(self, grid: Grid) -> Order:
        grid = _of_tasks(grid, self)
        m, n = row_major(grid.tiles_m, grid.tiles_n)
        if self.inner == "m":
            listed = np.lexsort((m, n, grid.sequences[m]))
            m, n = m[listed], n[listed]
        work = (grid.costs[m, n] if self.balanced else grid.costs[m, n] > 0).astype(float)
        middles = np.cumsum(work) - work / 2
        cores = min(grid.cores, int(np.count_nonzero(work)))
        return Order(m, n, np.minimum(middles * cores // work.sum(), cores - 1).astype(np.int64))

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(inner) for inner in ("m", "n"))


@dataclass(frozen=True)
class Sections(Schedule):
    """FlashAttention-3's order: a few heads at a time, and in each such section the longest tasks first."""

    family = "sections"
    kv_heads: int | None = setting(optional(EXTENT), "in a section, counted over the sequences", None)
    dynamic: bool = setting(SWITCH, "each task goes to the first free core", True)

    def resolve(self, grid: Grid) -> Schedule:
        grid = _of_tasks(grid, self)
        fitting = max(1, int(_SECTION_SHARE * grid.soc.l2_size_bytes) // max(1, grid.group_bytes))
        return self.replace(kv_heads=self.kv_heads or min(1 << fitting.bit_length() - 1, _groups(grid)))

    def order(self, grid: Grid) -> Order:
        grid = _of_tasks(grid, self)
        assert self.kv_heads
        m, n = row_major(grid.tiles_m, grid.tiles_n)
        sections = (grid.sequences[m] * (grid.tiles_n // grid.group) + n // grid.group) // self.kv_heads
        listed = np.lexsort((n, -m, -grid.costs[m, n], sections))
        return Order(m[listed], n[listed])

    @property
    def queued(self) -> bool:
        return self.dynamic

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(count) for count in doubling(_groups(_of_tasks(grid, cls()))))


def _groups(grid: TaskGrid) -> int:
    return (int(grid.sequences[-1]) + 1) * ceil_div(grid.tiles_n, grid.group)


@dataclass(frozen=True)
class Sawtooth(Schedule):
    """Another order, in which every other task of a core walks K and V backwards (arXiv 2601.16032)."""

    family = "sawtooth"
    tasks: Schedule = field()

    def resolve(self, grid: Grid) -> Schedule:
        return Sawtooth(self.tasks.resolve(_of_tasks(grid, self)))

    def order(self, grid: Grid) -> Order:
        return self.tasks.order(grid)

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        yield cls(RowMajor()).resolve(grid)

    def replace(self, **changes: Any) -> "Sawtooth":
        return Sawtooth(self.tasks.replace(**changes))

    @property
    def queued(self) -> bool:
        return self.tasks.queued

    def __str__(self) -> str:
        return f"{self.family}:{self.tasks}"


def task_plan(grid: TaskGrid, schedule: Schedule) -> Plan:
    """Order the grid, check that this covers it, and deal out the cells that have a task."""
    resolved = schedule.resolve(grid)
    order = resolved.order(grid)
    if fault := find_fault(order, grid):
        raise InputError(f"schedule {resolved} does not cover the grid exactly once: {fault}")
    live = grid.costs[order.m, order.n] > 0
    if order.pieces:  # a task cannot be cut, so all but one of its pieces are empty
        live &= (order.pieces.row_end > order.pieces.row_begin) & (
            order.pieces.col_end > order.pieces.col_begin
        )
    m, n = order.m[live], order.n[live]
    core = np.arange(len(m)) % grid.cores if order.core is None else order.core[live]
    zero = np.zeros_like(m)
    items = Items(core, zero, m, n, m, m + 1, n, n + 1, zero, zero, zero + 1)
    return Plan(grid.gemm, grid.kernel, resolved, grid.cores, 1, items)
