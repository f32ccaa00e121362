"""Triton's grouped order, and triton-ascend's diagonal one."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from l2sim.schedules.schedule import Grid, Order, Schedule
from l2sim.schedules.walks import band_walk, blocks, row_major
from l2sim.settings.fields import setting
from l2sim.settings.values import SWITCH
from l2sim.workload.gemm import EXTENT


@dataclass(frozen=True)
class Triton(Schedule):
    """Bands of rows, each swept along N in the same direction."""

    family = "triton"
    group_m: int = setting(EXTENT, "tile rows in a band: GROUP_SIZE_M", 8)
    persistent: bool = setting(SWITCH, "one program per core, rather than one per tile", False)

    def order(self, grid: Grid) -> Order:
        m, n = band_walk(grid.tiles_m, grid.tiles_n, self.group_m, serpentine=False)
        if self.persistent:
            # That tutorial takes the row from the global item number, which rotates a short last band.
            top = m // self.group_m * self.group_m
            m = top + np.arange(grid.tiles) % np.minimum(self.group_m, grid.tiles_m - top)
        return Order(m, n)

    @property
    def queued(self) -> bool:
        return not self.persistent

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(group_m, persistent=True) for group_m in range(1, min(grid.tiles_m, 32) + 1))

    def paste(self, grid: Grid) -> str:
        return f"GROUP_SIZE_M = {self.group_m}"


@dataclass(frozen=True)
class Diagonal(Schedule):
    """Square blocks, each walked along its diagonals. A grid smaller than one block is row-major."""

    family = "diagonal"
    threshold: int = setting(EXTENT, "side of a block, in tiles", 8)

    def order(self, grid: Grid) -> Order:
        side = self.threshold
        if min(grid.tiles_m, grid.tiles_n) < side:
            return Order(*row_major(grid.tiles_m, grid.tiles_n))
        return Order(*blocks(grid.tiles_m, grid.tiles_n, side, side, serpentine=False).diagonal())

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(threshold) for threshold in range(4, 9))

    def paste(self, grid: Grid) -> str:
        return f"threshold = {self.threshold}  # triton-ascend's diagonal order"
