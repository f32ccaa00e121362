"""Row-major order, and the banded orders of pto-isa, CATLASS and huawei-csl."""

from collections.abc import Iterator
from dataclasses import dataclass

from l2sim.schedules.budget import budget_of
from l2sim.schedules.schedule import Grid, Order, Schedule
from l2sim.schedules.walks import band_walk, row_major
from l2sim.settings.fields import setting
from l2sim.settings.values import SWITCH, optional
from l2sim.workload.gemm import EXTENT


@dataclass(frozen=True)
class RowMajor(Schedule):
    family = "row-major"

    def order(self, grid: Grid) -> Order:
        return Order(*row_major(grid.tiles_m, grid.tiles_n))

    def paste(self, grid: Grid) -> str:
        return f"swizzleCountN = {grid.tiles_n}"


@dataclass(frozen=True)
class NGroup(Schedule):
    """Bands of columns, each swept along M. Width 1 walks down the columns: it is not row-major."""

    family = "n-group"
    width: int | None = setting(optional(EXTENT), "tile columns in a band: swizzleCountN", None)
    zigzag: bool = setting(SWITCH, "sweep every other band backwards", True)

    def resolve(self, grid: Grid) -> Schedule:
        return self if self.width else self.replace(width=budget_of(grid.gemm, grid.kernel, grid.soc).width)

    def order(self, grid: Grid) -> Order:
        assert self.width
        n, m = band_walk(grid.tiles_n, grid.tiles_m, self.width, self.zigzag)
        return Order(m, n)

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(width) for width in range(1, grid.tiles_n + 1))

    def paste(self, grid: Grid) -> str:
        if not self.zigzag:
            return super().paste(grid)
        catlass = grid.kernel.name.startswith("catlass")
        return f"GemmIdentityBlockSwizzle<{self.width}, 1>" if catlass else f"swizzleCountN = {self.width}"


@dataclass(frozen=True)
class MGroup(Schedule):
    """Bands of rows, each swept along N: CATLASS's Zn."""

    family = "m-group"
    width: int = setting(EXTENT, "tile rows in a band", 3)
    zigzag: bool = setting(SWITCH, "sweep every other band backwards", True)

    def order(self, grid: Grid) -> Order:
        return Order(*band_walk(grid.tiles_m, grid.tiles_n, self.width, self.zigzag))

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(width) for width in range(1, grid.tiles_m + 1))

    def paste(self, grid: Grid) -> str:
        return f"GemmIdentityBlockSwizzle<{self.width}, 0>" if self.zigzag else f"GROUP_SIZE_M = {self.width}"
