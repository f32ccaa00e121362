"""CANN's matmul as a framework. The other modules of this folder have its tiling rules.

The rules were read from hicann/ops-nn at e5c3fa93.
"""

from l2sim.frameworks.framework import Code, Framework
from l2sim.frameworks.upstream import A5
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.schedules.schedule import Grid, Schedule


def framework_for(gemm: Gemm, kernel: Kernel, soc: Soc) -> Framework:
    return _LIBRARY if kernel.chosen_by else _COPY


class _Library(Framework):
    """The operator that torch.matmul runs. The user cannot choose its tile or its order."""

    title = "CANN's own matmul"

    def default(self, grid: Grid) -> Schedule:
        return MatMulV3()

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        return Code("torch.matmul")

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        return "CANN chooses the tile, the order and the number of cores."


class _Copy(Framework):
    """A copy of CANN's plain kernel, which a user could write and then change."""

    title = "a copy of CANN's plain kernel"

    def default(self, grid: Grid) -> Schedule:
        return Aswt() if grid.soc.family == A5 else MatMulV3()


_LIBRARY, _COPY = _Library(), _Copy()
