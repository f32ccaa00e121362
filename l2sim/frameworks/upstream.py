"""The checks that all published kernels share. A framework's module declares what its kernel has."""

from collections.abc import Iterator, Mapping

from l2sim.base.notes import Note
from l2sim.frameworks.framework import CHIP, ORDER, Faults, Framework, as_bands, scaled_depths
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import OWN_STAGES, overflows_l0
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.schedules.schedule import Grid, Schedule

A2, A5 = "a2", "a5"  # These are values of `Soc.family`. A3 counts as A2, and A5 is the 950.
FLOATS = ("fp16", "bf16", "fp32")
_CHIP_NAMES = {A2: "A2 and A3", A5: "the 950"}
# Each setting of the pipeline has the value that a plain kernel has, and the fault that any other value is.
_PIPELINE: dict[str, tuple[object, str]] = {
    "buffers": (2, "it needs 2 buffers in L1, not {value}"),
    "a_buffers": (None, "it cannot give A its own number of buffers in L1"),
    "b_buffers": (None, "it cannot give B its own number of buffers in L1"),
    "l0a_buffers": (None, "it cannot give L0A its own number of buffers"),
    "l0b_buffers": (None, "it cannot give L0B its own number of buffers"),
    "l0_buffers": (2, "it needs 2 buffers in L0, not {value}"),
    "accumulators": (1, "it cannot have {value} accumulators"),
    "a_depth_ratio": (1, "it cannot have a_depth_ratio = {value}"),
    "b_depth_ratio": (1, "it cannot have b_depth_ratio = {value}"),
    "acc_wall": ("hard", "it cannot split a tile that overflows L0C"),
    "resident": (None, "it cannot keep an operand in L1 between tiles"),
    "bypass": ((), "it cannot bypass L2"),
    "split_k": (1, "it has no split-K"),
    "shuffle_k": (False, "it cannot have shuffle_k = {value}"),
    "preload": (False, "it cannot have preload = {value}"),
    "unit_flag": (False, "it cannot have unit_flag = {value}"),
}
# These are the fields of a Gemm that a kernel may not support, each with the words that follow "it has no".
_FEATURES = {
    "batch": "batches",
    "group_rows": "groups of rows",
    "group_depths": "groups along K",
    "weights": "fused second weight matrix",
    "bias": "bias",
    "accumulate": "way to add to an existing C",
}


class Upstream(Framework):
    """A published kernel. A choice builds if it needs no change except to the kernel's constants and types.

    Attributes:
        chips: The families of chips that it is written for.
        types: For each type of input that it takes, the types of output that it can give.
        features: The keys of `_FEATURES` that it supports, such as "batch" or "bias".
        takes_pitches: Whether its tensors' rows may be padded.
        pipeline: The values that it allows for each setting in which it is not the plain kernel of
            `_PIPELINE`.
    """

    chips: tuple[str, ...] = (A2,)
    types: Mapping[str, tuple[str, ...]] = {"fp16": ("fp16",)}
    a_layouts: tuple[str, ...] = ("mk",)
    b_layouts: tuple[str, ...] = ("nk",)
    features: tuple[str, ...] = ()
    takes_pitches = False
    pipeline: Mapping[str, tuple[object, ...]] = {}

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        return scaled_depths(gemm, kernel)

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        """Accept only the family of the default order. A kernel that has more families says so."""
        bands = as_bands(grid, schedule)
        return next((order for order in (schedule, bands) if order.family == self.default(grid).family), None)

    @property
    def limits(self) -> Mapping[str, tuple[object, ...]]:
        return {key: (plain,) for key, (plain, _) in _PIPELINE.items()} | dict(self.pipeline)

    def faults(self, grid: Grid, schedule: Schedule) -> Faults:
        faults = self.problem_faults(grid.gemm, grid.soc) | self._pipeline_faults(grid)
        faults |= self.size_faults(grid)
        # Narrow weights get deeper panels, which only repeats that the kernel lacks the type.
        if "dtype" in faults and grid.gemm.b_bits != grid.gemm.input_bits:
            faults = {key: faults[key] for key in faults if key not in ("b_depth_ratio", "l0_depth")}
        if self.native(grid, schedule) is None:
            faults[ORDER] = self._order_fault(schedule)
        waived = grid.kernel.written.waived if grid.kernel.written else ()
        return {key: fault for key, fault in faults.items() if key not in waived}

    def _order_fault(self, schedule: Schedule) -> str:
        """Return the fault for an order that the framework does not have."""
        return Note("no-such-order", "it has no order {schedule}", schedule=schedule.as_note())

    def problem_faults(self, gemm: Gemm, soc: Soc) -> Faults:
        """Return the faults that no tile, setting or order could mend."""
        faults = {}
        if soc.family not in self.chips:
            faults[CHIP] = "it is written for " + " and for ".join(_CHIP_NAMES[chip] for chip in self.chips)
        if gemm.dtype not in self.types:
            faults["dtype"] = f"it takes only {_either(tuple(self.types))}"
        elif gemm.output_dtype not in (outputs := self.types[gemm.dtype]):
            faults["dtype"] = f"with {gemm.dtype} inputs, it writes only {_either(outputs)}"
        for operand, layouts in (("a", self.a_layouts), ("b", self.b_layouts)):
            if getattr(gemm, f"{operand}_layout") not in layouts:
                faults[f"{operand}_layout"] = f"it takes {operand.upper()} only as {_either(layouts)}"
        for key, words in _FEATURES.items():
            if getattr(gemm, key) != getattr(Gemm, key) and key not in self.features:
                faults[key] = f"it has no {words}"
        if gemm.has_padded_rows and not self.takes_pitches:
            faults["pitch"] = "it takes no row pitch (lda, ldb or ldc)"
        return faults

    def _pipeline_faults(self, grid: Grid) -> Faults:
        limits, values = self.limits, {key: getattr(grid.kernel, key) for key in _PIPELINE}
        values |= {key: None for key, shared in OWN_STAGES.items() if values[key] == values[shared]}
        return {key: _setting_fault(key, value) for key, value in values.items() if value not in limits[key]}

    def size_faults(self, grid: Grid) -> Faults:
        """Check the tile. Every kernel needs whole blocks of the cube, and steps that fit L0A and L0B."""
        kernel, multiple = grid.kernel, self._side_multiple(grid)
        template = "{key} = {side} must be a multiple of {multiple}"
        faults: Faults = {
            alignment_of(key): Note("misaligned-side", template, key=key, side=side, multiple=multiple)
            for key in ("tile_m", "tile_n", "tile_k")
            if (side := getattr(kernel, key)) % multiple
        }
        if kernel.step_depth % multiple:
            template = "the cube's step, {step}, must be a multiple of {multiple}"
            faults["step"] = Note("misaligned-step", template, step=kernel.step_depth, multiple=multiple)
        elif overflows_l0(grid.gemm, kernel, grid.soc):
            held = "two cube steps" if max(kernel.l0_stages) <= 2 else "all their stages"
            template = f"L0A and L0B must each hold {held}, and a step of {{step}} along K is too deep"
            faults["step"] = Note("deep-step", template, step=kernel.step_depth)
        return faults

    def _side_multiple(self, grid: Grid) -> int:
        """Return the number of which every side of a tile must be a multiple."""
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
    """Return the swizzle's direction: 1 for bands of columns, and 0 for bands of rows."""
    return int(isinstance(schedule, NGroup))


def alignment_of(axis: str) -> str:
    """Return the key in Faults which says that a side of the tile, such as "tile_m", is misaligned.

    The key "tile_m" itself says that the side does not divide M.
    """
    return f"{axis}_alignment"


def ragged_edges(grid: Grid, **multiples: int) -> Faults:
    """Return the faults of a kernel that cannot mask the edges of C or K.

    For example, `ragged_edges(grid, m=128)` finds a fault unless M is divisible by 128.
    """
    template = "{axis} = {size} must be divisible by {multiple}"
    return {
        f"tile_{axis}": Note("ragged-edge", template, axis=axis.upper(), size=size, multiple=multiple)
        for axis, multiple in multiples.items()
        if (size := getattr(grid.gemm, axis)) % multiple
    }


def _setting_fault(key: str, value: object) -> str:
    _, template = _PIPELINE[key]
    if "{value}" not in template:
        return template
    return Note(f"fixed-{key}", template, value=str(value).lower() if isinstance(value, bool) else value)


def _either(names: tuple[str, ...]) -> str:
    """Join the names as in "fp16, bf16 or fp32"."""
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
