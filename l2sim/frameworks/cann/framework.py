"""CANN's matmul as a framework. Its tiling rules, from hicann/ops-nn at e5c3fa93, are in vendor/."""

from collections.abc import Iterator

from l2sim.frameworks.framework import Code, Framework
from l2sim.frameworks.upstream import A5
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.schedules.schedule import Grid, Schedule


class _Library(Framework):
    """What torch.matmul runs. It takes no choices."""

    title = "CANN's own matmul"

    def default(self, grid: Grid) -> Schedule:
        return MatMulV3()

    def _code(self, grid: Grid, schedule: Schedule) -> Code:
        return Code("torch.matmul")

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        return "CANN chooses the tile, the order and the number of cores."


class _Copy(Framework):
    """CANN's plain kernel, as the start of a kernel of the user's own."""

    title = "a copy of CANN's plain kernel"

    def default(self, grid: Grid) -> Schedule:
        return Aswt() if grid.soc.family == A5 else MatMulV3()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        return self.default(grid).variants(grid)


LIBRARY, COPY = _Library(), _Copy()
