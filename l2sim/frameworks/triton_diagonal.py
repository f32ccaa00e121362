"""triton-ascend's tutorial 13, which starts one program for each core and walks diagonals.

It computes its addresses for dense tensors, so it takes no row pitch. triton.py names its source, and has the
rules that it shares with tutorial 05.
"""

from collections.abc import Iterator

from l2sim.frameworks.framework import Code, Framework
from l2sim.frameworks.triton import Tutorial
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.schedules.bands import RowMajor
from l2sim.schedules.l2_blocks import Diagonal
from l2sim.schedules.schedule import Grid, Schedule, width_of


def framework_for(gemm: Gemm, kernel: Kernel, soc: Soc) -> Framework:
    return _TUTORIAL_13


class _Tutorial13(Tutorial):
    title = "triton-ascend's tutorial 13"
    b_layouts = ("kn",)
    caveat = "Tutorial 13 declares M, N and K as constexpr, so Triton compiles a kernel again for each shape."

    def default(self, grid: Grid) -> Schedule:
        return Diagonal()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        return Diagonal.variants(grid)

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        """State row-major order as a block larger than the grid, which the tutorial walks row by row."""
        if isinstance(schedule, RowMajor):
            return Diagonal(min(grid.tiles_m, grid.tiles_n) + 1)
        return schedule if isinstance(schedule, Diagonal) else None

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        threshold = width_of(schedule)
        config = self._config(grid, "BLOCK", BLOCK_TRESHHOLD=threshold)  # The spelling is upstream's.
        lines = (config, *self._type_lines(grid.gemm, "bf16", grid.gemm.dtype))
        return Code(config, config, lines, f"BLOCK_TRESHHOLD {threshold}")

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        return f"Launch one program for each core, as the tutorial does: a grid of num_cores = {grid.cores}."


_TUTORIAL_13 = _Tutorial13()
