"""triton-ascend's tutorial 05, and the rules that it shares with tutorial 13 in triton_diagonal.py.

Tutorial 05 starts one program for each tile, and its vector cores round and store C. Both tutorials were read
from third_party/ascend/tutorials in triton-lang/triton-ascend at a84b1eb5. The compiler behind them,
BiShengIR, was not read, so the depth of a cube step is assumed. The limits on a tile are those that its
release 1.2.0 reports for A2 when it plans memory. The 950 is assumed to need only that a tile fits L1 and
L0C.
"""

from collections.abc import Iterator, Mapping

from l2sim.base.notes import Note
from l2sim.frameworks.framework import Code, Faults, Framework, scaled_depths
from l2sim.frameworks.upstream import A2, A5, FLOATS, Upstream
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import VECTOR
from l2sim.schedules.bands import MGroup, RowMajor, Triton
from l2sim.schedules.l2_blocks import Diagonal
from l2sim.schedules.schedule import Grid, Schedule, width_of

MAX_PROGRAMS = 65535  # One launch can start this many programs.
# These options of triton-ascend change the prediction, and so are accepted under stock Triton too.
MODELLED_OPTIONS = ("multibuffer", "set_workspace_multibuffer")
_MAX_OFFSET = 2**31  # Both tutorials compute offsets in int32.
_TYPE_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "int32": "int32"}


def framework_for(gemm: Gemm, kernel: Kernel, soc: Soc) -> Framework:
    return _TUTORIAL_05


class Tutorial(Upstream):
    """What both of triton-ascend's matmul tutorials take, and how their constants are written."""

    chips = (A2, A5)
    types: Mapping[str, tuple[str, ...]] = dict.fromkeys(FLOATS, FLOATS) | {"int8": ("int32",)}
    pipeline: Mapping[str, tuple[object, ...]] = {"buffers": (1, 2), "unit_flag": (False, True)}
    compiles_order = True

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        return scaled_depths(gemm, kernel) | {"buffers": usual_buffers(soc)}

    def size_faults(self, grid: Grid) -> Faults:
        gemm, faults = grid.gemm, super().size_faults(grid)
        rows = {"a": gemm.m if gemm.a_layout == "mk" else gemm.k, "c": gemm.m}
        rows["b"] = gemm.k if gemm.b_layout == "kn" else gemm.n
        if any(count * gemm.pitch_elements(name) > _MAX_OFFSET for name, count in rows.items()):
            faults["offsets"] = "its 32-bit offsets overflow, so they must be cast to tl.int64"
        return faults

    @staticmethod
    def _config(grid: Grid, prefix: str, **more: object) -> str:
        """Write a `triton.Config`. It holds the compiler's options as well as the kernel's constants."""
        kernel = grid.kernel
        values = {f"{prefix}_{axis.upper()}": getattr(kernel, f"tile_{axis}") for axis in "mnk"} | more
        if kernel.buffers != usual_buffers(grid.soc):
            values["multibuffer"] = kernel.buffers > 1
        if kernel.unit_flag:
            values["unit_flag"] = True
        entries = ", ".join(f'"{key}": {value}' for key, value in values.items())
        return "triton.Config({" + entries + "})"

    @staticmethod
    def _type_lines(gemm: Gemm, stored: str, allocated: str) -> Iterator[str]:
        """Yield comments that say which types to change in the tutorial's source.

        As published, its kernel stores C as `stored`, and its wrapper allocates C as `allocated`.
        """
        if (name := _TYPE_NAMES.get(gemm.output_dtype)) is None:
            return
        if gemm.output_dtype != stored:
            sums = "sum in tl.int32, and " if gemm.cube_dtype == "int8" else ""
            yield f"# In the kernel, {sums}store C as tl.{name}."
        if gemm.output_dtype != allocated:
            yield f"# In the wrapper, allocate C as torch.{name}."


def usual_buffers(soc: Soc) -> int:
    """Return the default number of L1 buffers. The compiler's option `multibuffer` is off on the 950."""
    return 1 if soc.family == A5 else 2


class _Tutorial05(Tutorial):
    title = "triton-ascend's tutorial 05"
    a_layouts = ("mk", "km")
    b_layouts = ("kn", "nk")
    takes_pitches = True

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        """Take the larger of the two tiles between which the tutorial's autotuner chooses."""
        tile = {"tile_m": 128, "tile_n": 128, "tile_k": 128, "b_depth_ratio": 1}
        return super().usual_settings(gemm, kernel, soc) | tile | {"finished_by": VECTOR}

    def default(self, grid: Grid) -> Schedule:
        return self._launched(Triton(1), grid)

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        return (self._launched(schedule, grid) for schedule in Triton.variants(grid))

    @staticmethod
    def _launched(schedule: Schedule, grid: Grid) -> Schedule:
        """Make the order persistent if an operand stays in L1, which needs one program for each core."""
        return schedule.replace(persistent=bool(grid.kernel.resident))

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        if isinstance(schedule, RowMajor):
            return Triton(1)
        if isinstance(schedule, MGroup) and not schedule.zigzag:
            return Triton(schedule.width)
        return schedule if isinstance(schedule, Triton) and not schedule.persistent else None

    def _order_fault(self, schedule: Schedule) -> str:
        if isinstance(schedule, Diagonal):
            return "the diagonal order needs the kernel of tutorial 13 (--kernel triton-diagonal)"
        if isinstance(schedule, Triton):
            return "a persistent order needs a loop over tiles in the kernel, and one program for each core"
        return super()._order_fault(schedule)

    def size_faults(self, grid: Grid) -> Faults:
        faults = super().size_faults(grid)
        if grid.tiles > MAX_PROGRAMS:
            template = "a launch can have at most {most:,} programs, but this needs {programs:,}"
            faults["programs"] = Note("many-programs", template, most=MAX_PROGRAMS, programs=grid.tiles)
        gemm, kernel = grid.gemm, grid.kernel
        for operand, is_transposed, side in (
            ("A as km", gemm.a_layout == "km", kernel.tile_m),
            ("B as nk", gemm.b_layout == "nk", kernel.tile_n),
        ):
            panel_bytes = side * kernel.tile_k * gemm.input_bits // 8
            if is_transposed and grid.soc.family == A2 and panel_bytes > grid.soc.ub_size_bytes:
                faults["transpose"] = f"the compiler transposes {operand} in UB, which is too small for it"
        return faults

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        gemm, config, width = grid.gemm, self._config(grid, "BLOCK_SIZE"), width_of(schedule)
        lines = [config, f"GROUP_SIZE_M: tl.constexpr = {width}", *self._type_lines(gemm, "fp16", "fp16")]
        if gemm.a_layout != "mk" or gemm.pitch_elements("a") != gemm.k:
            lines.append("# In the wrapper, remove the assertion that A is contiguous.")
        return Code(f"GROUP_SIZE_M = {width}", config, tuple(lines))

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        if self.native(grid, schedule) is None:
            return f"Launch {cores} programs, one for each core."
        return f"Launch one program for each tile, as the tutorial does: a grid of {grid.tiles:,}."


_TUTORIAL_05 = _Tutorial05()
