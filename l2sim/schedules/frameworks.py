"""What each kernel framework can build, the order that it starts from, and how a choice is written in it.

All of this comes from reading the frameworks' sources. No line has been compiled in them.
"""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import MGroup, NGroup, RowMajor, Triton
from l2sim.schedules.l2_blocks import Diagonal, MatMulV3
from l2sim.schedules.recipe import STEP_K, build_violations, type_violations
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.schedules.tilelang import TileLang
from l2sim.workload import Kernel

ORDER = "schedule"
_CATLASS_WIDTH = 3  # in nearly all of its examples
_LACKS = {
    "buffers": "it cannot have {} L1 buffers",
    "split_k": "it has no split-K",
    "bypass": "it cannot bypass L2",
}


class Framework:
    """This one stands for a kernel of the user's own, in which anything can be built."""

    title = "the kernel"
    default_is = "that pto-isa's rule gives"
    limits: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # the only values of these kernel settings

    def default(self, grid: Grid) -> Schedule:
        return NGroup()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        """Those that a search tries, unless it is given others."""
        return NGroup.variants(grid)

    def has(self, schedule: Schedule) -> bool:
        return True

    def with_steps(self, kernel: Kernel) -> Kernel:
        """With the cube step that the framework ties to this tile, if it does."""
        return kernel

    def faults(self, grid: Grid, schedule: Schedule) -> dict[str, str]:
        """Why this would not build. Each reason is under the setting that could mend it."""
        values = {key: getattr(grid.kernel, key) for key in self.limits}
        found = {
            key: _LACKS[key].format(value) for key, value in values.items() if value not in self.limits[key]
        }
        return found if self.has(schedule) else found | {ORDER: f"it has no order {schedule}"}

    def why_not(self, faults: Mapping[str, str]) -> str:
        """A sentence; or nothing, if there are no faults."""
        return f"{self.title} would not build: {'; '.join(faults.values())}." if faults else ""

    def paste(self, grid: Grid, schedule: Schedule) -> str:
        """The line that selects this resolved schedule. One that it lacks is given in its own framework."""
        return schedule.paste(grid)

    def paste_tile(self, kernel: Kernel) -> str:
        """The line that selects this tile, or nothing if the names are not known."""
        return ""


class _PtoIsa(Framework):
    title = "pto-isa's kernel"
    limits: ClassVar = {"buffers": (2,), "split_k": (1,), "bypass": ((),)}

    def has(self, schedule: Schedule) -> bool:
        return isinstance(schedule, RowMajor) or (isinstance(schedule, NGroup) and schedule.zigzag)

    def with_steps(self, kernel: Kernel) -> Kernel:
        return kernel.replace(l0_depth=max(1, kernel.tile_k // STEP_K))

    def faults(self, grid: Grid, schedule: Schedule) -> dict[str, str]:
        width = (isinstance(schedule, NGroup) and schedule.width) or 1
        own = type_violations(grid.gemm) | build_violations(grid.gemm, grid.kernel, grid.soc, width)
        return own | super().faults(grid, schedule)

    def paste_tile(self, kernel: Kernel) -> str:
        return f"base_m = {kernel.tile_m}; base_n = {kernel.tile_n}; base_k = {kernel.step_depth}"


class _Masking(Framework):
    """A framework that masks ragged edges, and so takes any problem in tiles of whole cube blocks."""

    default_is = "that its examples use"

    def faults(self, grid: Grid, schedule: Schedule) -> dict[str, str]:
        edge = grid.soc.cube_edge
        sides = {key: getattr(grid.kernel, key) for key in ("tile_m", "tile_n", "tile_k")}
        odd = {
            key: f"{key} = {side} must be a multiple of {edge}" for key, side in sides.items() if side % edge
        }
        return odd | super().faults(grid, schedule)

    def paste(self, grid: Grid, schedule: Schedule) -> str:
        return schedule.paste(grid) if self.has(schedule) else Schedule.paste(schedule, grid)


class _Catlass(_Masking):
    title = "CATLASS's kernel"
    limits: ClassVar = {"buffers": (2,), "bypass": ((),)}

    def default(self, grid: Grid) -> Schedule:
        return (MGroup if grid.rows > grid.gemm.n else NGroup)(_CATLASS_WIDTH)

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        yield from NGroup.variants(grid)
        yield from MGroup.variants(grid)

    def has(self, schedule: Schedule) -> bool:
        return isinstance(schedule, RowMajor) or (isinstance(schedule, NGroup | MGroup) and schedule.zigzag)

    def paste(self, grid: Grid, schedule: Schedule) -> str:
        if isinstance(schedule, RowMajor):
            schedule = NGroup(grid.tiles_n)
        if isinstance(schedule, NGroup) and schedule.zigzag:
            return f"GemmIdentityBlockSwizzle<{schedule.width}, 1>"
        return super().paste(grid, schedule)

    def paste_tile(self, kernel: Kernel) -> str:
        return " ".join(
            f"using {level}TileShape = GemmShape<{kernel.tile_m}, {kernel.tile_n}, {depth}>;"
            for level, depth in (("L1", kernel.tile_k), ("L0", kernel.step_depth))
        )


class _TritonAscend(_Masking):
    title = "triton-ascend's kernel"
    limits: ClassVar = {"buffers": (1, 2), "split_k": (1,), "bypass": ((),)}

    def default(self, grid: Grid) -> Schedule:
        return self._launched(Triton(), grid)

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        yield from (self._launched(schedule, grid) for schedule in Triton.variants(grid))
        yield from Diagonal.variants(grid)

    @staticmethod
    def _launched(schedule: Schedule, grid: Grid) -> Schedule:
        """The tutorial starts a program for each tile, but a resident operand needs one for each core."""
        return schedule.replace(persistent=bool(grid.kernel.resident))

    def has(self, schedule: Schedule) -> bool:
        straight = isinstance(schedule, MGroup) and not schedule.zigzag
        return straight or isinstance(schedule, Triton | Diagonal | RowMajor)

    def faults(self, grid: Grid, schedule: Schedule) -> dict[str, str]:
        fractal = {"b_layout": "it cannot load B as nz"} if grid.gemm.b_layout == "nz" else {}
        return fractal | super().faults(grid, schedule)

    def paste(self, grid: Grid, schedule: Schedule) -> str:
        return super().paste(grid, Triton(1) if isinstance(schedule, RowMajor) else schedule)

    def paste_tile(self, kernel: Kernel) -> str:
        return (
            f"BLOCK_SIZE_M = {kernel.tile_m}; BLOCK_SIZE_N = {kernel.tile_n}; BLOCK_SIZE_K = {kernel.tile_k}"
        )


class _TileLang(_Masking):
    title = "TileLang's kernel"
    default_is = "that its scheduler defaults to"
    limits: ClassVar = {"split_k": (1,), "bypass": ((),)}

    def default(self, grid: Grid) -> Schedule:
        return TileLang()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        return TileLang.variants(grid)

    def has(self, schedule: Schedule) -> bool:
        return isinstance(schedule, TileLang)

    def paste(self, grid: Grid, schedule: Schedule) -> str:
        return schedule.whole_call(grid) if isinstance(schedule, TileLang) else super().paste(grid, schedule)

    def paste_tile(self, kernel: Kernel) -> str:
        sides = f"block_m = {kernel.tile_m}; block_n = {kernel.tile_n}; block_k = {kernel.tile_k}"
        return f"{sides}; num_stages = {kernel.buffers}"


class _Cann(Framework):
    """CANN's base kernel, as the start of a kernel of the user's own."""

    title = "CANN's base kernel"
    default_is = "that CANN's MatMulV3 chooses"

    def default(self, grid: Grid) -> Schedule:
        return Aswt() if grid.soc.family == "a5" else MatMulV3()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        return self.default(grid).variants(grid)


_FRAMEWORKS = {
    None: Framework(),
    "pto-isa": _PtoIsa(),
    "catlass": _Catlass(),
    "triton": _TritonAscend(),
    "tilelang": _TileLang(),
    "cann": _Cann(),
}


def framework_of(kernel: Kernel) -> Framework:
    return _FRAMEWORKS[kernel.framework]
