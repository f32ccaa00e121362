"""The static order (SPMD), in which each core owns one rectangle of C and computes its tiles in turn."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import setting
from l2sim.base.settings.values import choice, optional
from l2sim.problems import EXTENT, Ints, ceil_div
from l2sim.schedules.schedule import (
    PTO_ISA_SOURCE,
    Bounds,
    Grid,
    Order,
    Schedule,
    positions_in_runs,
    row_major,
)


@dataclass(frozen=True)
class Spmd(Schedule):
    """Each core owns one rectangle of C, and computes that rectangle's tiles in turn.

    This is the static order of pto-isa's baseline kernel. The cores are numbered down M first. Rectangles at
    the far edges may be smaller.
    """

    family = "spmd"
    sources = (PTO_ISA_SOURCE,)
    core_m: int | None = setting(
        optional(EXTENT),
        "The rows of a core's rectangle, in elements. With none, C is split as evenly as possible.",
        None,
    )
    core_n: int | None = setting(
        optional(EXTENT),
        "The columns of a core's rectangle, in elements. With none, C is split as evenly as possible.",
        None,
    )
    inner: str = setting(choice("n", "m"), "The axis that changes fastest within a rectangle.", "n")
    rounds: int = setting(
        EXTENT,
        "The number of parts into which C is cut along M. The cores share out one part after another.",
        1,
    )

    def resolve(self, grid: Grid) -> Schedule:
        tile_m, tile_n = grid.kernel.tile_m, grid.kernel.tile_n
        counts = range(1, grid.cores + 1)
        heights = [self.core_m or ceil_div(grid.tiles_m, parts * self.rounds) * tile_m for parts in counts]
        splits = []
        for core_m in heights:
            columns = max(1, grid.cores // self._cores_down(grid, core_m))
            core_n = self.core_n or ceil_div(grid.tiles_n, columns) * tile_n
            needed = self._cores_down(grid, core_m) * ceil_div(grid.gemm.n, core_n)
            # Of the splits that have enough cores, prefer the fewest tiles on a core. Then prefer the
            # squarest rectangle, which loads the fewest strips.
            tiles = ceil_div(core_m, tile_m) * ceil_div(core_n, tile_n)
            splits.append((max(needed, grid.cores), tiles, core_m + core_n, core_n, core_m))
        needed, _, _, core_n, core_m = min(splits)
        if needed > grid.cores:
            raise InputError(
                f"spmd with core_m={core_m} and core_n={core_n} needs {needed} cores, but there are "
                f"{grid.cores}; use larger rectangles or more rounds"
            )
        return self.replace(core_m=core_m, core_n=core_n)

    def _cores_down(self, grid: Grid, core_m: int) -> int:
        return ceil_div(ceil_div(grid.rows, core_m), self.rounds)

    def order(self, grid: Grid) -> Order:
        assert self.core_m
        assert self.core_n
        row_part, row_begin, row_end = _cut(grid.rows, self.core_m, grid.kernel.tile_m)
        col_part, col_begin, col_end = _cut(grid.gemm.n, self.core_n, grid.kernel.tile_n)
        # Within any one core, a sweep of the whole grid is already in that core's order.
        if self.inner == "n":
            m, n = row_major(len(row_part), len(col_part))
        else:
            n, m = row_major(len(col_part), len(row_part))
        cores_down = self._cores_down(grid, self.core_m)
        by_round = np.argsort(row_part[m] // cores_down, kind="stable")
        m, n = m[by_round], n[by_round]
        core = row_part[m] % cores_down + cores_down * col_part[n]
        if self.core_m % grid.kernel.tile_m == self.core_n % grid.kernel.tile_n == 0:
            return Order(m, n, core)
        return Order(m, n, core, Bounds(row_begin[m], row_end[m], col_begin[n], col_end[n]))

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(inner=inner, rounds=rounds) for rounds in (1, 2, 4) for inner in ("n", "m"))

    def in_words(self) -> str:
        sweep = "row by row" if self.inner == "n" else "column by column"
        rounds = f", in {self.rounds} rounds down M" if self.rounds > 1 else ""
        return f"{self.core_m} x {self.core_n} elements per core, {sweep}{rounds}"


def _cut(extent: int, part_size: int, tile: int) -> tuple[Ints, Ints, Ints]:
    """Cut an axis into parts, and each part into tiles. Return every tile's part, beginning and end."""
    starts = np.arange(0, extent, part_size)
    ends = np.minimum(starts + part_size, extent)
    counts = ceil_div(ends - starts, tile)
    part = np.repeat(np.arange(len(starts)), counts)
    begin = starts[part] + positions_in_runs(counts) * tile
    return part, begin, np.minimum(begin + tile, ends[part])
