"""The questions that every framework answers, and the answers for a kernel of the user's own."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import l1_bytes
from l2sim.schedules.bands import NGroup, RowMajor
from l2sim.schedules.schedule import Grid, Schedule, width_of

ORDER, CHIP = "schedule", "soc"
PRESET_BITS = 16  # The presets state their depths for inputs of this width.

Faults = dict[str, str]
"""Why a kernel would not build. Each reason is under the setting that could mend it."""


class Code(NamedTuple):
    """One choice in a framework's own syntax.

    `order` and `tile` each select a part of it, and `label` is the order cut down for a table's cell.
    `lines` are everything that is fixed when it is compiled, so equal lines make one instantiation.
    """

    order: str
    tile: str = ""
    lines: tuple[str, ...] = ()
    label: str = ""


class Framework:
    """A kernel that users start from. This base class is the user's own, in which anything can be built."""

    title = "your kernel"
    a_layouts: tuple[str, ...] = ("mk", "km")  # The first layout of each input is the default.
    b_layouts: tuple[str, ...] = ("nk", "kn", "nz")
    compiles_order = False  # whether another order makes another instantiation
    steps_in_a_panel: int | None = None  # if the kernel ties its cube step to the panel's depth
    caveat = ""  # what a dispatch table must say of its kernels

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        """Return the settings in which its kernel for this problem differs from the preset `kernel`."""
        return scaled_depths(gemm, kernel) if l1_bytes(gemm, kernel, soc) > soc.l1_size_bytes else {}

    def with_steps(self, kernel: Kernel) -> Kernel:
        """Return the kernel with the cube step that the framework ties to its tile, if it ties one."""
        if self.steps_in_a_panel is None:
            return kernel
        return kernel.replace(l0_depth=max(1, kernel.tile_k // self.steps_in_a_panel))

    def default(self, grid: Grid) -> Schedule:
        return NGroup()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        """Yield the orders that a search tries, unless it is given others."""
        return NGroup.variants(grid)

    @property
    def limits(self) -> Mapping[str, tuple[object, ...]]:
        """The only values that these kernel settings can have without writing another kernel."""
        return {}

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        """Return the same order as the framework states it, or None if it has no such order."""
        return as_bands(grid, schedule)

    def faults(self, grid: Grid, schedule: Schedule) -> Faults:
        return {}

    def size_faults(self, grid: Grid) -> Faults:
        """Return those of the faults that another tile might mend."""
        return {}

    def why_not(self, faults: Faults) -> str:
        """Return a sentence, or nothing if there are no faults."""
        return f"{self.title} would not build: {'; '.join(faults.values())}." if faults else ""

    def code(self, grid: Grid, schedule: Schedule) -> Code:
        """Write this resolved schedule and the grid's kernel. An order that it lacks is given in words."""
        order = self.native(grid, schedule)
        code = self._code(grid, order or self.default(grid).resolve(grid))
        if order is None:
            tile = "" if code.tile == code.order else code.tile
            code = Code(schedule.in_words(), tile, (tile,) if tile else ())
        return code._replace(label=code.label or code.order)

    def _code(self, grid: Grid, schedule: Schedule) -> Code:
        is_swizzle = isinstance(schedule, NGroup) and schedule.zigzag
        return Code(f"swizzleCountN = {width_of(schedule)}" if is_swizzle else schedule.in_words())

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        """Say how to launch it. `cores` counts those that get a tile."""
        return f"Launch it on {cores} cores (blockDim)."

    def other_kernels(self, grid: Grid) -> str:
        """Name any other kernel of the framework that may suit this problem, and say how to ask for it."""
        return ""


def as_bands(grid: Grid, schedule: Schedule) -> Schedule:
    """Row-major order is one band of all the columns."""
    return NGroup(grid.tiles_n) if isinstance(schedule, RowMajor) else schedule


def scaled_depths(gemm: Gemm, kernel: Kernel) -> dict[str, object]:
    """Return the depths at which this type's panels take as many bytes as the preset's."""
    return {
        "tile_k": kernel.tile_k * PRESET_BITS // gemm.input_bits,
        "l0_depth": kernel.l0_depth * PRESET_BITS // gemm.input_bits,
        "b_depth_ratio": gemm.input_bits // gemm.b_bits,
    }
