"""The checks that all published kernels share. A framework's module declares what its kernel has."""

from collections.abc import Iterator, Mapping

from l2sim.frameworks.framework import CHIP, ORDER, Faults, Framework, as_bands, scaled_depths
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import overflows_l0
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.schedules.schedule import Grid, Schedule

A2, A5 = "a2", "a5"
FLOATS = ("fp16", "bf16", "fp32")
_CHIP_NAMES = {A2: "A2 and A3", A5: "the 950"}
# For each setting of the pipeline: the value that a plain kernel has, and the words for any other.
_PIPELINE: dict[str, tuple[object, str]] = {
    "buffers": (2, "it cannot have {} L1 buffers"),
    "l0_buffers": (2, "it cannot have {} L0 buffers"),
    "accumulators": (1, "it cannot have {} accumulators"),
    "a_depth_ratio": (1, "it cannot have a_depth_ratio = {}"),
    "b_depth_ratio": (1, "it cannot have b_depth_ratio = {}"),
    "acc_wall": ("hard", "it does not cut tiles up"),
    "resident": (None, "it keeps no operand resident in L1"),
    "bypass": ((), "it cannot bypass L2"),
    "split_k": (1, "it has no split-K"),
    "shuffle_k": (False, "it cannot have shuffle_k = {}"),
    "preload": (False, "it cannot have preload = {}"),
    "unit_flag": (False, "it cannot have unit_flag = {}"),
}
_FEATURES = {
    "batch": "batches",
    "group_rows": "groups of rows",
    "group_depths": "groups along K",
    "weights": "second weight",
    "bias": "bias",
    "accumulate": "way to add to C",
}


class Upstream(Framework):
    """A published kernel. What it builds is what needs no change but to its constants and types."""

    chips: tuple[str, ...] = (A2,)
    types: Mapping[str, tuple[str, ...]] = {"fp16": ("fp16",)}  # the outputs for each type of input
    a_layouts: tuple[str, ...] = ("mk",)
    b_layouts: tuple[str, ...] = ("nk",)
    features: tuple[str, ...] = ()  # the keys of _FEATURES that it has
    takes_pitches = False
    pipeline: Mapping[str, tuple[object, ...]] = {}  # the settings in which it is not a plain kernel

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        return scaled_depths(gemm, kernel)

    @property
    def limits(self) -> Mapping[str, tuple[object, ...]]:
        return {key: (plain,) for key, (plain, _) in _PIPELINE.items()} | dict(self.pipeline)

    def faults(self, grid: Grid, schedule: Schedule) -> Faults:
        faults = self._problem_faults(grid.gemm, grid.soc) | self._pipeline_faults(grid)
        faults |= self.size_faults(grid)
        # Narrow weights get deeper panels, which only repeats that the kernel lacks the type.
        if "dtype" in faults and grid.gemm.b_bits != grid.gemm.input_bits:
            faults = {key: faults[key] for key in faults if key not in ("b_depth_ratio", "l0_depth")}
        if self.native(grid, schedule) is None:
            faults[ORDER] = self._lacks(schedule)
        return faults

    def _lacks(self, schedule: Schedule) -> str:
        return f"it has no order {schedule}"

    def _problem_faults(self, gemm: Gemm, soc: Soc) -> Faults:
        faults = {}
        if soc.family not in self.chips:
            faults[CHIP] = f"it is written for {' and for '.join(map(_CHIP_NAMES.__getitem__, self.chips))}"
        if gemm.dtype not in self.types:
            faults["dtype"] = f"it takes only {_either(tuple(self.types))}"
        elif gemm.output_dtype not in (outputs := self.types[gemm.dtype]):
            faults["dtype"] = f"from {gemm.dtype} it gives only {_either(outputs)}"
        for operand, layouts in (("a", self.a_layouts), ("b", self.b_layouts)):
            if getattr(gemm, f"{operand}_layout") not in layouts:
                faults[f"{operand}_layout"] = f"it takes {operand.upper()} only as {_either(layouts)}"
        for key, words in _FEATURES.items():
            if getattr(gemm, key) != getattr(Gemm, key) and key not in self.features:
                faults[key] = f"it has no {words}"
        if gemm.has_padded_rows and not self.takes_pitches:
            faults["pitch"] = "it takes no row pitch"
        return faults

    def _pipeline_faults(self, grid: Grid) -> Faults:
        limits, values = self.limits, {key: getattr(grid.kernel, key) for key in _PIPELINE}
        return {
            key: _PIPELINE[key][1].format(str(value).lower())
            for key, value in values.items()
            if value not in limits[key]
        }

    def size_faults(self, grid: Grid) -> Faults:
        """Check the tile. Every kernel needs whole blocks of the cube, and steps that fit L0A and L0B."""
        kernel, multiple = grid.kernel, self._side_multiple(grid)
        faults = {
            alignment_of(key): f"{key} = {side} must be a multiple of {multiple}"
            for key in ("tile_m", "tile_n", "tile_k")
            if (side := getattr(kernel, key)) % multiple
        }
        if kernel.step_depth % multiple:
            faults["step"] = f"the cube's step, {kernel.step_depth}, must be a multiple of {multiple}"
        elif overflows_l0(grid.gemm, kernel, grid.soc):
            faults["step"] = f"two steps that are {kernel.step_depth} deep do not fit L0A or L0B"
        return faults

    def _side_multiple(self, grid: Grid) -> int:
        return grid.soc.cube_edge


class Swizzled(Upstream):
    """A kernel whose order is zigzag bands of rows (direction 0) or of columns (direction 1)."""

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        yield from NGroup.variants(grid)
        yield from MGroup.variants(grid)

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        bands = as_bands(grid, schedule)
        return bands if isinstance(bands, NGroup | MGroup) and bands.zigzag else None


def direction_of(schedule: Schedule) -> int:
    return int(isinstance(schedule, NGroup))


def alignment_of(axis: str) -> str:
    """Return the key of the fault that this side is misaligned. The axis's own key is for not dividing."""
    return f"{axis}_alignment"


def ragged_edges(grid: Grid, **multiples: int) -> Faults:
    """For a kernel without masks. `multiples` has what each of `m`, `n` and `k` must be divisible by."""
    return {
        f"tile_{axis}": f"{axis.upper()} = {size} must be divisible by {multiple}"
        for axis, multiple in multiples.items()
        if (size := getattr(grid.gemm, axis)) % multiple
    }


def _either(names: tuple[str, ...]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
