"""triton-ascend's two matmuls. Read from triton-lang/triton-ascend at a84b1eb5.

Tutorial 05 starts one program for each tile, and its vector cores round and store C. Tutorial 13 is another
kernel: it starts one program for each core, walks diagonals, and computes its addresses for dense tensors.
Both are in third_party/ascend/tutorials. The compiler behind them, BiShengIR, was not read, so the depth of
a cube step is assumed. The limits on a tile are those that its release 1.2.0 reports for A2 when it plans
memory. The 950 is assumed to need only that a tile fits L1 and L0C.
"""

import json
from collections.abc import Iterator, Mapping

from l2sim.frameworks.framework import Code, Faults, scaled_depths
from l2sim.frameworks.upstream import A2, A5, FLOATS, Upstream
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import VECTOR
from l2sim.schedules.bands import MGroup, RowMajor, Triton
from l2sim.schedules.l2_blocks import Diagonal
from l2sim.schedules.schedule import Grid, Schedule, width_of

_MAX_PROGRAMS = 65535  # of one launch
_MAX_OFFSET = 2**31  # Both tutorials compute offsets in int32.
_TYPE_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "int32": "int32"}


class _Tutorial(Upstream):
    chips = (A2, A5)
    types: Mapping[str, tuple[str, ...]] = dict.fromkeys(FLOATS, FLOATS) | {"int8": ("int32",)}
    pipeline: Mapping[str, tuple[object, ...]] = {"buffers": (1, 2), "unit_flag": (False, True)}
    compiles_order = True

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        return scaled_depths(gemm, kernel) | {"buffers": _usual_buffers(soc)}

    def size_faults(self, grid: Grid) -> Faults:
        gemm, faults = grid.gemm, super().size_faults(grid)
        rows = {"a": gemm.m if gemm.a_layout == "mk" else gemm.k, "c": gemm.m}
        rows["b"] = gemm.k if gemm.b_layout == "kn" else gemm.n
        if any(count * gemm.pitch_elements(name) > _MAX_OFFSET for name, count in rows.items()):
            faults["offsets"] = "its 32-bit offsets overflow, so they must be cast to tl.int64"
        return faults

    @staticmethod
    def _config(grid: Grid, prefix: str, **more: object) -> str:
        """The compiler's options go in the same dictionary as the kernel's constants."""
        kernel = grid.kernel
        values = {f"{prefix}_{axis.upper()}": getattr(kernel, f"tile_{axis}") for axis in "mnk"} | more
        if kernel.buffers != _usual_buffers(grid.soc):
            values["multibuffer"] = kernel.buffers > 1
        if kernel.unit_flag:
            values["unit_flag"] = True
        return (
            f"triton.Config({{{', '.join(f'{json.dumps(key)}: {value}' for key, value in values.items())}}})"
        )

    @staticmethod
    def _type_lines(gemm: Gemm, stored: str, allocated: str) -> Iterator[str]:
        """The tutorials name the types of the sums and of C in their source."""
        if (name := _TYPE_NAMES.get(gemm.output_dtype)) is None:
            return
        if gemm.output_dtype != stored:
            sums = "sum in tl.int32, and " if gemm.cube_dtype == "int8" else ""
            yield f"# In the kernel, {sums}store C as tl.{name}."
        if gemm.output_dtype != allocated:
            yield f"# In the wrapper, allocate C as torch.{name}."


def _usual_buffers(soc: Soc) -> int:
    """The compiler's option `multibuffer` is off by default on the 950."""
    return 1 if soc.family == A5 else 2


class _Grouped(_Tutorial):
    title = "triton-ascend's tutorial 05"
    a_layouts = ("mk", "km")
    b_layouts = ("kn", "nk")
    takes_pitches = True

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        """The tile is the larger of the two between which the tutorial's autotuner chooses."""
        tile = {"tile_m": 128, "tile_n": 128, "tile_k": 128, "b_depth_ratio": 1}
        return super().usual_settings(gemm, kernel, soc) | tile | {"finished_by": VECTOR}

    def default(self, grid: Grid) -> Schedule:
        return self._launched(Triton(1), grid)

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        return (self._launched(schedule, grid) for schedule in Triton.variants(grid))

    @staticmethod
    def _launched(schedule: Schedule, grid: Grid) -> Schedule:
        """An operand can stay in L1 only if each core runs one program."""
        return schedule.replace(persistent=bool(grid.kernel.resident))

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        if isinstance(schedule, RowMajor):
            return Triton(1)
        if isinstance(schedule, MGroup) and not schedule.zigzag:
            return Triton(schedule.width)
        return schedule if isinstance(schedule, Triton) and not schedule.persistent else None

    def _lacks(self, schedule: Schedule) -> str:
        if isinstance(schedule, Diagonal):
            return "the diagonal order needs tutorial 13 in its place, which is --kernel triton-diagonal"
        if isinstance(schedule, Triton):
            return "a persistent order needs a loop over tiles in the kernel, and one program for each core"
        return super()._lacks(schedule)

    def size_faults(self, grid: Grid) -> Faults:
        faults = super().size_faults(grid)
        if grid.tiles > _MAX_PROGRAMS:
            faults["programs"] = f"a launch can have {_MAX_PROGRAMS:,} programs, and this has {grid.tiles:,}"
        gemm, kernel = grid.gemm, grid.kernel
        sides = {"A as km": kernel.tile_m * (gemm.a_layout == "km")}
        sides["B as nk"] = kernel.tile_n * (gemm.b_layout == "nk")
        for operand, side in sides.items():
            if grid.soc.family == A2 and side * kernel.tile_k * gemm.input_bits // 8 > grid.soc.ub_size_bytes:
                faults["transpose"] = f"the compiler transposes {operand} in UB, which cannot hold its panel"
        return faults

    def _code(self, grid: Grid, schedule: Schedule) -> Code:
        gemm, config, width = grid.gemm, self._config(grid, "BLOCK_SIZE"), width_of(schedule)
        lines = [config, f"GROUP_SIZE_M: tl.constexpr = {width}", *self._type_lines(gemm, "fp16", "fp16")]
        if gemm.a_layout != "mk" or gemm.pitch_elements("a") != gemm.k:
            lines.append("# In the wrapper, remove the assertion that A is contiguous.")
        return Code(f"GROUP_SIZE_M = {width}", config, tuple(lines))

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        if self.native(grid, schedule) is None:
            return f"Launch {cores} programs, one for each core."
        return f"Launch one program for each tile, as the tutorial does: a grid of {grid.tiles:,}."


class _Diagonal(_Tutorial):
    title = "triton-ascend's tutorial 13"
    b_layouts = ("kn",)
    caveat = "Tutorial 13 declares M, N and K as constexpr, so Triton compiles a kernel again for each shape."

    def default(self, grid: Grid) -> Schedule:
        return Diagonal()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        return Diagonal.variants(grid)

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        """A grid that is smaller than one block is walked row by row."""
        if isinstance(schedule, RowMajor):
            return Diagonal(min(grid.tiles_m, grid.tiles_n) + 1)
        return schedule if isinstance(schedule, Diagonal) else None

    def _code(self, grid: Grid, schedule: Schedule) -> Code:
        threshold = width_of(schedule)
        config = self._config(grid, "BLOCK", BLOCK_TRESHHOLD=threshold)  # The spelling is upstream's.
        lines = (config, *self._type_lines(grid.gemm, "bf16", grid.gemm.dtype))
        return Code(config, config, lines, f"BLOCK_TRESHHOLD {threshold}")

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        return f"Launch one program for each core, as the tutorial does: a grid of num_cores = {grid.cores}."


TUTORIAL_05, TUTORIAL_13 = _Grouped(), _Diagonal()
