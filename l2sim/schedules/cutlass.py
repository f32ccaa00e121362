"""CUTLASS's cluster launch control scheduler, on NVIDIA GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from l2sim.schedules.schedule import Grid, Order, Schedule
from l2sim.schedules.walks import row_major
from l2sim.settings.fields import setting
from l2sim.settings.values import choice
from l2sim.workload.gemm import EXTENT

_MAX_GRID_Y = 65535


@dataclass(frozen=True)
class Cutlass(Schedule):
    """Straight bands. Tiles that do not fill a whole square of the swizzle keep their raster order."""

    family = "cutlass"
    max_swizzle: int = setting(EXTENT, "width of a band", 1)
    raster: str = setting(choice("heuristic", "along_m", "along_n"), "the fast axis", "heuristic")

    def order(self, grid: Grid) -> Order:
        tiles_m, tiles_n, width = grid.tiles_m, grid.tiles_n, self.max_swizzle
        along_m = self.raster == "along_m"
        if self.raster == "heuristic":
            along_m = tiles_n > tiles_m or tiles_m > _MAX_GRID_Y
        fast_tiles, slow_tiles = (tiles_m, tiles_n) if along_m else (tiles_n, tiles_m)
        slow, fast = row_major(slow_tiles, fast_tiles)
        squares = fast_tiles // width
        swizzled = (fast < squares * width) & (slow < slow_tiles // width * width)
        fast, slow = (
            np.where(swizzled, fast // width + squares * (slow % width), fast),
            np.where(swizzled, slow // width * width + fast % width, slow),
        )
        return Order(fast, slow) if along_m else Order(slow, fast)

    @property
    def queued(self) -> bool:
        return True

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(width, raster) for width in (1, 2, 4, 8) for raster in ("along_m", "along_n"))

    def paste(self, grid: Grid) -> str:
        raster = self.raster.title().replace("_", "")
        return f"max_swizzle_size = {self.max_swizzle}, raster_order = {raster}"
