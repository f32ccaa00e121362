"""Orders for work that is a grid of tasks but no GEMM, such as attention or a user's TiledKernel.

In attention, a row of the grid is a tile of queries, with one sequence after another, and a column is a head.
A task of several heads stands in the column of its first head. The GEMM's families can order such a grid too,
because it is presented to them as a GEMM whose tiles are single elements of C.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import setting
from l2sim.base.settings.values import SWITCH, described, optional
from l2sim.hardware import Soc
from l2sim.problems import EXTENT, Gemm, Ints, Kernel, ceil_div
from l2sim.schedules.bands import RowMajor
from l2sim.schedules.budget import SAFETY_RATIO
from l2sim.schedules.plan import Items, Plan
from l2sim.schedules.schedule import MAX_TILES, Grid, Order, Schedule, find_fault, row_major

_SECTION_SHARE = 32 / 50  # FlashAttention-3 lets a section fill this share of an H100's L2.
_INNER = described(
    {
        "m": "The list has all the query tiles of one head, and then those of the next head.",
        "n": "The list has all the heads of one query tile, and then those of the next tile.",
    }
)


@dataclass(frozen=True, eq=False)
class TaskGrid(Grid):
    """A grid of tasks that may differ in cost.

    Attributes:
        costs: `costs[m, n]` is in proportion to that task's time, and is 0 where there is no task.
        sequences: The sequence to which each row belongs.
        group: How many neighbouring columns share data within a sequence, as query heads share K and V.
        group_bytes: The most data that one such group shares.
    """

    costs: Ints = field(repr=False)
    sequences: Ints = field(repr=False)
    group: int
    group_bytes: int
    has_depth = False

    @classmethod
    def of(
        cls, soc: Soc, costs: Ints, sequences: Ints | None = None, group: int = 1, group_bytes: int = 0
    ) -> "TaskGrid":
        """Build the grid. By default it is one sequence, and only the tasks of one column may share data.

        The orders of a GEMM see it as a GEMM whose strip of B is as large as one column's shared data.
        """
        rows, columns = costs.shape
        sequences = np.zeros(rows, np.int64) if sequences is None else sequences
        gemm = Gemm(m=rows, n=columns, k=min(max(1, group_bytes // group // 2), 2**24))
        return cls(
            gemm, Kernel(tile_m=1, tile_n=1, tile_k=1), soc, rows, costs, sequences, group, group_bytes
        )

    @property
    def columns_that_fit(self) -> int:
        """The number of columns whose shared data fit L2, by the recipe's rule for strips of B."""
        groups = int(SAFETY_RATIO * self.soc.l2_size_bytes) // max(1, self.group_bytes)
        return min(self.tiles_n, max(1, groups) * self.group)


def check_task_count(rows: int, columns: int) -> None:
    """Raise InputError if a grid of this size has too many tasks to simulate."""
    if rows * columns > MAX_TILES:
        raise InputError(f"the grid has {rows:,} x {columns:,} tasks; the limit is {MAX_TILES:,}")


def doubling(most: int) -> list[int]:
    """Return the powers of two below `most`, and then `most`: 6 gives 1, 2, 4 and 6."""
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def _as_task_grid(grid: Grid, schedule: Schedule) -> TaskGrid:
    """Return the grid if it is one of tasks, and raise InputError if it is a GEMM's."""
    if not isinstance(grid, TaskGrid):
        raise InputError(f"schedule is {schedule}, which is for attention or a TiledKernel, and not a GEMM")
    return grid


@dataclass(frozen=True)
class Ranges(Schedule):
    """The tasks are put in one list, and each core takes one unbroken run of that list.

    This is the order of TileLang's attention, and of most of CANN's kernels for attention.
    """

    family = "ranges"
    sources = ("tile-ai/tilelang-ascend at 95acbd7f", "ChunnX/ops-transformer at 99fbe9b1")
    inner: str = setting(_INNER, "The axis that changes fastest in the list.", "m")
    balanced: bool = setting(
        SWITCH, "Whether the runs have equal work, instead of equal numbers of tasks.", True
    )

    def order(self, grid: Grid) -> Order:
        grid = _as_task_grid(grid, self)
        m, n = row_major(grid.tiles_m, grid.tiles_n)
        if self.inner == "m":
            listed = np.lexsort((m, n, grid.sequences[m]))
            m, n = m[listed], n[listed]
        work = (grid.costs[m, n] if self.balanced else grid.costs[m, n] > 0).astype(float)
        # Each core gets an equal range of the total work. A task goes to the core whose range has its middle.
        middles = np.cumsum(work) - work / 2
        cores = min(grid.cores, int(np.count_nonzero(work)))
        return Order(m, n, np.minimum(middles * cores // work.sum(), cores - 1).astype(np.int64))

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(inner) for inner in ("m", "n"))


@dataclass(frozen=True)
class Sections(Schedule):
    """The heads are taken a few at a time, so that their K and V stay in L2.

    Each such group of heads is a section, and within a section the longest tasks come first.
    """

    family = "sections"
    sources = ("the tile scheduler of FlashAttention-3",)
    kv_heads: int | None = setting(
        optional(EXTENT),
        "The KV heads in a section, counted over all requests. With none, it is the largest power of two "
        "whose K and V fit 64% of L2.",
        None,
    )
    dynamic: bool = setting(
        SWITCH, "Whether each task goes to the first free core, instead of to the cores in turn.", True
    )

    def resolve(self, grid: Grid) -> Schedule:
        grid = _as_task_grid(grid, self)
        fitting = max(1, int(_SECTION_SHARE * grid.soc.l2_size_bytes) // max(1, grid.group_bytes))
        power_of_two = 1 << (fitting.bit_length() - 1)
        return self.replace(kv_heads=self.kv_heads or min(power_of_two, _count_groups(grid)))

    def order(self, grid: Grid) -> Order:
        grid = _as_task_grid(grid, self)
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
        return (cls(count) for count in doubling(_count_groups(_as_task_grid(grid, cls()))))


def _count_groups(grid: TaskGrid) -> int:
    """Count the groups of columns in all sequences together. In attention, each is one KV head."""
    return (int(grid.sequences[-1]) + 1) * ceil_div(grid.tiles_n, grid.group)


@dataclass(frozen=True)
class Sawtooth(Schedule):
    """Every other task of a core walks K and V backwards, so that it starts on the tokens that were just
    used.

    The tasks themselves follow another order, which is written after the colon, as in
    `sawtooth:n-group:width=2`. Plain `sawtooth` takes the kernel's usual order. A `TiledKernel` cannot use
    it.
    """

    family = "sawtooth"
    sources = ("arXiv 2601.16032",)
    tasks: Schedule = field()

    def resolve(self, grid: Grid) -> Schedule:
        return Sawtooth(self.tasks.resolve(_as_task_grid(grid, self)))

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
    """Order the grid, check that the order covers it, and deal out the cells that have a task."""
    resolved = schedule.resolve(grid)
    order = resolved.order(grid)
    if fault := find_fault(order, grid):
        raise InputError(f"schedule {resolved} does not cover the grid exactly once: {fault}")
    live = grid.costs[order.m, order.n] > 0
    if pieces := order.pieces:  # A task cannot be cut, so all but one of its pieces are empty.
        live &= (pieces.row_end > pieces.row_begin) & (pieces.col_end > pieces.col_begin)
    m, n = order.m[live], order.n[live]
    return plan_of_tasks(grid, resolved, m, n, None if order.core is None else order.core[live])


def plan_of_tasks(grid: TaskGrid, schedule: Schedule, m: Ints, n: Ints, core: Ints | None = None) -> Plan:
    """Return the Plan that runs the tasks of these cells in turn. By default, the cores take turns too."""
    core = np.arange(len(m)) % grid.cores if core is None else core
    zero = np.zeros_like(m)
    items = Items(core, zero, m, n, m, m + 1, n, n + 1, zero, zero, zero + 1)
    return Plan(grid.gemm, grid.kernel, schedule, grid.cores, 1, items)
