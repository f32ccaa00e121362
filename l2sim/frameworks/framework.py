"""The questions that every framework answers, and the answers for a kernel of the user's own."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from l2sim.base.notes import Note
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import l1_bytes
from l2sim.schedules.bands import NGroup, RowMajor
from l2sim.schedules.schedule import Grid, Schedule, width_of

ORDER, CHIP = "schedule", "soc"  # These are the keys in Faults for the order and for the chip.
PRESET_BITS = 16  # The presets state their depths for inputs of this width.

Faults = dict[str, str]
"""The reasons why a kernel would not build, such as {"bias": "it has no bias"}.

Each key names the rule that is broken, or the setting that could mend it. A reason is a clause that can
follow "would not build:", and is a Note if it has numbers in it.
"""


class Code(NamedTuple):
    """A kernel's order and tile, written in its framework's own syntax.

    Attributes:
        order: The code that selects the order, such as "swizzleCountN = 4".
        tile: The code that selects the tile.
        lines: Everything that is fixed when the kernel is compiled. Choices with equal lines are one
            instantiation, and so need to be compiled only once.
        label: The order, shortened to fit a table's cell.
    """

    order: str
    tile: str = ""
    lines: tuple[str, ...] = ()
    label: str = ""


class Framework:
    """A kernel that users start from. This base class stands for a user's own, in which anything builds.

    Attributes:
        title: The kernel's name in sentences.
        a_layouts: The layouts that it takes for A. The first is the default.
        b_layouts: The layouts that it takes for B. The first is the default.
        compiles_order: Whether the order is compiled in, so that another order is another instantiation.
        steps_in_a_panel: The number of cube steps in an L1 panel, if the kernel fixes it.
        caveat: A warning that comes with any dispatch table for this kernel.
    """

    title = "your kernel"
    a_layouts: tuple[str, ...] = ("mk", "km")
    b_layouts: tuple[str, ...] = ("nk", "kn", "nz")
    compiles_order = False
    steps_in_a_panel: int | None = None
    caveat = ""

    def serving(self, schedule: Schedule | None) -> "Framework":
        """Return the framework's kernel for this schedule. One that cuts K may have a kernel of its own."""
        return self

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        """Return the settings in which the framework's kernel for this problem differs from the preset."""
        return scaled_depths(gemm, kernel) if l1_bytes(gemm, kernel, soc) > soc.l1_size_bytes else {}

    def with_steps(self, kernel: Kernel) -> Kernel:
        """Return the kernel with the cube step that the framework ties to its tile, if it ties one."""
        if self.steps_in_a_panel is None:
            return kernel
        return kernel.replace(l0_depth=max(1, kernel.tile_k // self.steps_in_a_panel))

    def default(self, grid: Grid) -> Schedule:
        """Return the order that the kernel has if the user names none."""
        return NGroup()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        """Yield the orders that a search tries, unless it is given others."""
        return self.default(grid).variants(grid)

    @property
    def limits(self) -> Mapping[str, tuple[object, ...]]:
        """The only values that these kernel settings can have without writing another kernel."""
        return {}

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        """Return the same order as the framework states it, or None if the framework has no such order."""
        return as_bands(grid, schedule)

    def faults(self, grid: Grid, schedule: Schedule) -> Faults:
        """Return every reason why this problem, kernel and order would not build."""
        return {}

    def size_faults(self, grid: Grid) -> Faults:
        """Return those of the faults that another tile might mend."""
        return {}

    def why_not(self, faults: Faults) -> str:
        """Return one sentence that lists the faults, or "" if there are none."""
        if not faults:
            return ""
        template = "{kernel} would not build: {faults}."
        return Note("would-not-build", template, kernel=self.title, faults=list(faults.values()))

    def code(self, grid: Grid, schedule: Schedule) -> Code:
        """Write the grid's kernel and this resolved schedule in the framework's syntax.

        An order that the framework lacks is described in words. Subclasses override `write_code`.
        """
        order = self.native(grid, schedule)
        code = self.write_code(grid, order or self.default(grid).resolve(grid))
        if order is None:
            tile = "" if code.tile == code.order else code.tile
            code = Code(schedule.in_words(), tile, (tile,) if tile else ())
        return code._replace(label=code.label or code.order)

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        """Write the grid's kernel and a schedule that `native` has returned."""
        is_swizzle = isinstance(schedule, NGroup) and schedule.zigzag
        return Code(f"swizzleCountN = {width_of(schedule)}" if is_swizzle else schedule.in_words())

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        """Say how to launch the kernel. `cores` counts the cores that get a tile."""
        return f"Launch it on {cores} cores (blockDim)."

    def other_kernels(self, grid: Grid) -> str:
        """Name any other kernel of the framework that may suit this problem, and say how to ask for it."""
        return ""


def as_bands(grid: Grid, schedule: Schedule) -> Schedule:
    """Return row-major order as one band of all the columns, and any other schedule unchanged."""
    return NGroup(grid.tiles_n) if isinstance(schedule, RowMajor) else schedule


def scaled_depths(gemm: Gemm, kernel: Kernel) -> dict[str, object]:
    """Return the depths at which this type's panels take as many bytes as the preset's."""
    return {
        "tile_k": kernel.tile_k * PRESET_BITS // gemm.input_bits,
        "l0_depth": kernel.l0_depth * PRESET_BITS // gemm.input_bits,
        "b_depth_ratio": gemm.input_bits // gemm.b_bits,
    }
