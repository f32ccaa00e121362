"""What one of CATLASS's examples starts from, and which problems, tiles and orders it can be given.

The tile and the swizzle are template arguments. The constraints on a tile are the static assertions of each
example's BlockMmad, in include/catlass/gemm/block, and of TileShapeAlignChecker in gemm/helper.hpp.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from l2sim.base.notes import Note
from l2sim.frameworks.catlass.syntax import Source, write_aliases
from l2sim.frameworks.framework import Code, Faults
from l2sim.frameworks.upstream import A2, A5, FLOATS, Swizzled, direction_of
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES, MX_BLOCK
from l2sim.problems.kernel import l1_bytes
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.schedules.k_splits import KSplit, SingleCoreSplitK, StreamK
from l2sim.schedules.plan import automatic_slices
from l2sim.schedules.schedule import Grid, Schedule, width_of

PLAIN_TYPES = dict.fromkeys(FLOATS, FLOATS) | {"int8": ("int32",)}
MX_SCALE_PANELS = 16  # L1 holds the scales of this many panels in each buffer.
_SWIZZLE_OFFSET = 3
_WINDOW_ROWS = 4  # BlockSchedulerAswt fixes its window at this many rows of tiles.
_ALIGNMENT_BITS = 256
_MX_DEPTH = 64  # The depths of an MX type are multiples of this.
_BIAS_TABLE_BYTES = {A2: 1024, A5: 4096}
_ARCHITECTURES = {A2: "AtlasA2", A5: "Ascend950"}
_EVENT_IDS = 8  # The stages of A and of B share so many, in L1 and again in L0. A bias takes one more.
# A dispatch policy that has one of these fields takes the stages of these settings as template arguments.
_L1_STAGES, _L0_STAGES = ("buffers", "a_buffers", "b_buffers"), ("l0_buffers", "l0a_buffers", "l0b_buffers")
_STAGES_OF_FIELD = {"{l1a}": _L1_STAGES, "{l0a}": _L0_STAGES, "{stages}": _L1_STAGES + _L0_STAGES}


@dataclass(frozen=True, eq=False)
class Example(Swizzled):
    """One of CATLASS's examples. `Upstream` describes the attributes that are not listed here.

    Attributes:
        folder: Its folder among CATLASS's examples.
        source: How it spells its kernel.
        sides: The rows and columns of its tile.
        column_major_sides: Its tile when A is km and B is nk, if that differs.
        panel_bytes: The depth of its L1 tile. It is in bytes, so that it follows the type.
        step_bytes: The depth of its L0 tile, in bytes.
        direction: Its swizzle's direction, or None if it cuts the longer side of C into bands.
        settings: Any other settings of its kernel.
        split_k_folder: The example that has the same kernel with split-K, if there is one.
        k_splits: The examples that take its place under the schedules that cut K.
        always_has_bias: Whether its BlockMmad keeps room for a bias even if none is passed.
        l1_column_bytes: What L1 holds for each column of the tile, beside the panels and a bias.
        vector_faults: A function that checks the rules of its epilogue or its prologue.
    """

    folder: str
    source: Source
    pipeline: Mapping[str, tuple[object, ...]] = field(default_factory=lambda: {"unit_flag": (False, True)})
    chips: tuple[str, ...] = (A2,)
    types: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: PLAIN_TYPES)
    a_layouts: tuple[str, ...] = ("mk", "km")
    b_layouts: tuple[str, ...] = ("kn", "nk")
    features: tuple[str, ...] = ()
    sides: tuple[int, int] = (128, 256)
    column_major_sides: tuple[int, int] | None = None
    panel_bytes: int = 512
    step_bytes: int = 128
    direction: int | None = 0
    settings: Mapping[str, object] = field(default_factory=dict)
    split_k_folder: str = ""
    k_splits: tuple["KSplitExample", ...] = ()
    always_has_bias: bool = False
    l1_column_bytes: int = 0
    vector_faults: Callable[[Gemm, Kernel], Faults] | None = None
    compiles_order = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "title", f"CATLASS's example {self.folder}")

    @property
    def _is_950(self) -> bool:
        return self.chips == (A5,)

    def serving(self, schedule: Schedule | None) -> "Example":
        return next((other for other in self.k_splits if isinstance(schedule, other.family)), self)

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        preloads = "preload" in self.pipeline
        is_column_major = (gemm.a_layout, gemm.b_layout) == ("km", "nk")
        rows, columns = (is_column_major and self.column_major_sides) or self.sides
        usual = {
            "tile_m": rows,
            "tile_n": columns,
            "tile_k": self.panel_bytes * 8 // gemm.input_bits,
            "l0_depth": self.step_bytes * 8 // gemm.input_bits,
            "preload": preloads,
            "shuffle_k": preloads,
            "unit_flag": True in self.pipeline["unit_flag"],
            **self.settings,
        }
        # The 950's usual tile fills L1, so the panels are halved to make room for a bias.
        if gemm.bias and self._l1_bytes(gemm, kernel.completed(usual), soc) > soc.l1_size_bytes:
            usual["tile_k"] = self.panel_bytes * 4 // gemm.input_bits
        return usual

    def default(self, grid: Grid) -> Schedule:
        gemm = grid.gemm
        if self.direction is not None:
            bands_rows = self.direction == 0
        elif gemm.group_rows:
            bands_rows = sum(gemm.group_rows) // len(gemm.group_rows) >= gemm.n
        else:
            bands_rows = grid.rows > gemm.n
        return (MGroup if bands_rows else NGroup)(_SWIZZLE_OFFSET)

    def _side_multiple(self, grid: Grid) -> int:
        """On A2, every BlockMmad except int4's asserts that each side is a multiple of 32 B."""
        edge, is_asserted = grid.soc.cube_edge, not self._is_950 and grid.gemm.dtype != "int4"
        return max(edge, _ALIGNMENT_BITS // grid.gemm.input_bits) if is_asserted else edge

    def size_faults(self, grid: Grid) -> Faults:
        gemm, kernel, soc, faults = grid.gemm, grid.kernel, grid.soc, super().size_faults(grid)
        multiple = _MX_DEPTH if gemm.has_scales else _ALIGNMENT_BITS // gemm.input_bits
        if not faults and (kernel.tile_k % multiple or kernel.step_depth % multiple):
            template = "the depths of its L1 and L0 tiles must be multiples of {multiple}"
            faults["depth"] = Note("misaligned-depths", template, multiple=multiple)
        if self._l1_bytes(gemm, kernel, soc) > soc.l1_size_bytes:
            faults["l1"] = "L1 cannot also hold the scales, bias or widened weights that this tile needs"
        if self._holds_bias(gemm) and kernel.tile_n * ACCUMULATOR_BYTES > _BIAS_TABLE_BYTES[self.chips[0]]:
            template = "the bias table cannot hold {columns} columns"
            faults["bias_table"] = Note("bias-table", template, columns=kernel.tile_n)
        # The kernels step from one expert's B to the next by K x N elements, with no room for padding.
        if gemm.b_layout == "nz" and gemm.group_rows:
            faults |= fractal_faults(gemm, soc.cube_edge, _ALIGNMENT_BITS // gemm.b_bits)
        return faults | (self.vector_faults(gemm, kernel) if self.vector_faults else {})

    def _holds_bias(self, gemm: Gemm) -> bool:
        return gemm.bias or self.always_has_bias

    def _l1_bytes(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> int:
        """Return the L1 taken by the panels, any scales and any bias. Narrow weights arrive there widened."""
        widened = gemm.replace(dtype=gemm.cube_dtype) if gemm.b_bits != gemm.input_bits else gemm
        a_stages, b_stages = kernel.l1_stages
        sides = kernel.tile_m * a_stages + kernel.tile_n * b_stages
        scale_bytes = sides * kernel.tile_k // MX_BLOCK * MX_SCALE_PANELS
        column_bytes = self.l1_column_bytes + ACCUMULATOR_BYTES * self._holds_bias(gemm)
        return l1_bytes(widened, kernel, soc) + scale_bytes * gemm.has_scales + kernel.tile_n * column_bytes

    def _pipeline_faults(self, grid: Grid) -> Faults:
        free = [key for name, keys in _STAGES_OF_FIELD.items() if name in self.source.policy for key in keys]
        faults = {key: fault for key, fault in super()._pipeline_faults(grid).items() if key not in free}
        most = _EVENT_IDS - self._holds_bias(grid.gemm)
        if free and max(sum(grid.kernel.l1_stages), sum(grid.kernel.l0_stages)) > most:
            template = "A and B can have only {most} stages between them, in L1 and in L0"
            faults["stages"] = Note("too-many-stages", template, most=most)
        if "split_k" in faults and self.split_k_folder:
            del faults["split_k"]
            slices = self._library_slices(grid)
            is_automatic = grid.kernel.split_k == "auto"
            asked = _automatic_slices(grid) if is_automatic else grid.kernel.split_k
            if slices == 1 or asked != slices:
                choice = "would not split K here"
                if slices > 1:
                    choice = Note(
                        "other-slices", "would take {slices} here, not {asked}", slices=slices, asked=asked
                    )
                # A user who names a number of slices may have it, but `auto` must be the library's.
                key = "slices" if is_automatic else "split_k"
                template = "its split-K kernel computes the number of slices itself, and {choice}"
                faults[key] = Note("library-slices", template, choice=choice)
        return faults

    def _library_slices(self, grid: Grid) -> int:
        """Return the number of slices of K that CATLASS's split-K kernel computes for itself."""
        if not self._is_950:
            return _automatic_slices(grid)
        return min(grid.cores // grid.tiles or 2, ceil_div(grid.gemm.k, grid.kernel.tile_k))

    def _splits(self, grid: Grid) -> bool:
        """Return whether the kernel asks for split-K, and this example has a split-K form."""
        return grid.kernel.split_k != 1 and bool(self.split_k_folder)

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        scheduler = self._scheduler(grid, schedule)
        return write_aliases(self.source, grid, _ARCHITECTURES[self.chips[0]], scheduler, self._splits(grid))

    def _scheduler(self, grid: Grid, schedule: Schedule) -> str:
        name = f"{'Splitk' if self._splits(grid) else ''}GemmIdentityBlockSwizzle"
        return f"{name}<{width_of(schedule)}, {direction_of(schedule)}>"

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        launch = super().launch(grid, schedule, cores)
        if not self._splits(grid):
            return launch
        return (
            f"Split-K needs another kernel, so start from example {self.split_k_folder}, which allocates "
            f"the workspace for the 32-bit sums. The library computes the number of slices. {launch}"
        )

    def other_kernels(self, grid: Grid) -> str:
        if self._splits(grid) or not self.split_k_folder or (slices := self._library_slices(grid)) == 1:
            return ""
        # The flags are one text, so that folding never puts a span of numbers into a command line.
        flags = f"--tiles --vary split_k=1,{slices if self._is_950 else 'auto'}"
        template = "CATLASS has a separate kernel for split-K (example {example}). To try it, add {flags}."
        return Note("split-k-kernel", template, example=self.split_k_folder, flags=flags)


class SlidingExample(Example):
    """An example with BlockSchedulerAswt, which has one order and no swizzle to choose."""

    def default(self, grid: Grid) -> Schedule:
        return Aswt(_WINDOW_ROWS, tail="catlass")

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        yield self.default(grid)

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        return schedule if schedule == self.default(grid) else None

    def _scheduler(self, grid: Grid, schedule: Schedule) -> str:
        return f"BlockSchedulerAswt<L1TileShape, L0TileShape, {str(bool(grid.gemm.group_rows)).lower()}>"


class KSplitExample(Example):
    """An example whose scheduler cuts K, as in stream-K. It has that one family of orders."""

    family: type[KSplit] = StreamK
    scheduler = "StreamkGemmIdentityBlockSwizzle"

    def default(self, grid: Grid) -> Schedule:
        return self.family()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        return self.family.variants(grid)

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        return schedule if isinstance(schedule, self.family) else None

    def _scheduler(self, grid: Grid, schedule: Schedule) -> str:
        assert isinstance(schedule, KSplit)
        return f"{self.scheduler}<{schedule.width}, {schedule.direction}>"

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        code = super().write_code(grid, schedule)
        return code._replace(label=code.label.replace("GemmIdentityBlockSwizzle", ""))

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        # The scheduler shares out the work by the number of cores launched, even if some get none.
        return super().launch(grid, schedule, grid.cores)


class SingleCoreExample(KSplitExample):
    """The example of split-K on one core. It keeps a tall panel of A in L1, or one of B if M exceeds N."""

    family = SingleCoreSplitK
    scheduler = "SingleCoreSplitkGemmIdentityBlockSwizzle"

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        short, long = self.sides
        held = {"b_buffers": 1} if gemm.m > gemm.n else {"a_buffers": 1, "tile_m": long, "tile_n": short}
        return super().usual_settings(gemm, kernel, soc) | held

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        return (
            f"The time leaves out the example's padding of A and B. {super().launch(grid, schedule, cores)}"
        )

    def _pipeline_faults(self, grid: Grid) -> Faults:
        faults = super()._pipeline_faults(grid)
        if grid.kernel.unit_flag and grid.kernel.accumulators > 1:
            faults["unit_flag"] = "it cannot have the unit flag with two accumulators"
        return faults


def fractal_faults(gemm: Gemm, depth: int, columns: int) -> Faults:
    """Check that a B in the NZ layout is whole fractals of `depth` by `columns` elements."""
    if gemm.k % depth == gemm.n % columns == 0:
        return {}
    template = "B as nz needs K to be a multiple of {depth}, and N of {columns}"
    return {"fractals": Note("partial-fractals", template, depth=depth, columns=columns)}


def _automatic_slices(grid: Grid) -> int:
    return automatic_slices(grid.tiles, grid.cores, grid.gemm.k, grid.kernel.round_depth)
