"""CATLASS, which has an example for each kind of problem and family of chips. Read from hicann/catlass at 0dfcf9df.

The tile and the swizzle are template arguments. The constraints on a tile are the static assertions of each
example's BlockMmad, in include/catlass/gemm/block, and of TileShapeAlignChecker in gemm/helper.hpp.
"""

import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from l2sim.frameworks.framework import Code, Faults, width_of
from l2sim.frameworks.upstream import A2, A5, FLOATS, Swizzled, direction_of
from l2sim.hardware import Soc
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.schedules.plan import automatic_slices
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.workload import Gemm, Kernel, ceil_div
from l2sim.workload.dtypes import ACCUMULATOR_BYTES, MX_BLOCK
from l2sim.workload.kernel import FIXPIPE, l1_bytes

_SWIZZLE_OFFSET = 3
_WINDOW_ROWS = 4  # a constant of BlockSchedulerAswt
_ALIGNMENT_BITS = 256
_MX_DEPTH = 64
_MX_SCALE_PANELS = 16  # L1 holds the scales of this many panels in each buffer.
_BIAS_TABLE_BYTES = {A2: 1024, A5: 4096}
_HALVES = ("fp16", "bf16")
_PLAIN_TYPES = dict.fromkeys(FLOATS, FLOATS) | {"int8": ("int32",)}
_ELEMENTS = {
    "fp16": "half",
    "bf16": "bfloat16_t",
    "fp32": "float",
    "hf32": "float",
    "int32": "int32_t",
    "int8": "int8_t",
    "int4": "AscendC::int4b_t",
    "fp8": "float8_e4m3_t",
    "mxfp8": "float8_e4m3_t",
    "mxfp4": "float4_e2m1x2_t",
}
_LAYOUTS = {"mk": "RowMajor", "km": "ColumnMajor", "kn": "RowMajor", "nk": "ColumnMajor", "nz": "zN"}
_EITHER = (False, True)
_HEADERS = (
    *("catlass", "arch/arch", "layout/layout", "gemm/gemm_type", "gemm/dispatch_policy"),
    *("gemm/block/block_mmad", "gemm/block/block_swizzle"),
)
_HEADER_SECTION = string.Template("""
// Define L2SIM_CATLASS_KERNELS before you include this file, to get the kernels as CATLASS's types.
// A kernel that has no MatmulKernel takes its epilogue or prologue from the example that it names above.
#ifdef L2SIM_CATLASS_KERNELS
$includes

namespace l2sim {
namespace kernels {
using namespace Catlass;

$structs

// Calls run with the kernel whose number is a Choice's kernel_index. Returns false if there is none.
template <class Run>
bool WithKernel(std::int64_t kernel_index, Run&& run) {
    switch (kernel_index) {
$cases
    default: return false;
    }
}

}  // namespace kernels
}  // namespace l2sim
#endif
""")


class _Policy(NamedTuple):
    """A DispatchPolicy: its text, with a field for each setting that it takes, and the values that it allows."""

    text: str
    pipeline: Mapping[str, tuple[object, ...]]


_FLAG: dict[str, tuple[object, ...]] = {"unit_flag": _EITHER}
_PRELOADS = _FLAG | {"preload": (True,), "shuffle_k": _EITHER}
_STAGES = "<1, 2, 2, 2, 1, {unit_flag}, {shuffle_k}>"  # of preloading, and in L1, L0A, L0B and L0C
_PINGPONG = _Policy("MmadAtlasA2Pingpong<{unit_flag}>", _FLAG)
_BIAS = _Policy("MmadAtlasA2PingpongBias<{unit_flag}>", _FLAG)
_PROLOGUE = _Policy("MmadAtlasA2PingPongWithPrologue<{unit_flag}>", _FLAG)
_PRELOAD = _Policy("MmadAtlasA2Preload<{unit_flag}, {shuffle_k}>", _PRELOADS)
_ASYNC = _Policy(f"MmadAtlasA2PreloadAsync{_STAGES}", _PRELOADS)
_CALLBACK = _Policy(f"MmadAtlasA2PreloadAsyncWithCallback{_STAGES}", _PRELOADS | {"unit_flag": (False,)})
_W4A4 = _CALLBACK._replace(text=f"MmadAtlasA2W4A4MatmulPerTokenPerChannelDequant{_STAGES}")
_TLA = _Policy("MmadPingpong<ArchTag, {unit_flag}, {hf32}>", _FLAG)
_MX = _Policy(f"MmadMx<ArchTag, {{unit_flag}}, {_MX_SCALE_PANELS}>", _FLAG)


@dataclass(frozen=True, eq=False)
class Example(Swizzled):
    """One of CATLASS's examples.

    `kernel` is its class, with `{}` for the usual arguments. It is empty if the example also has an epilogue,
    a prologue or scales, which stay as the example has them. The depths are in bytes, so that they follow the
    type. `direction` is the swizzle's, or None where the example bands the longer side of C.
    """

    folder: str
    policy: _Policy
    kernel: str = ""
    chips: tuple[str, ...] = (A2,)
    types: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: _PLAIN_TYPES)
    a_layouts: tuple[str, ...] = ("mk", "km")
    b_layouts: tuple[str, ...] = ("kn", "nk")
    features: tuple[str, ...] = ()
    sides: tuple[int, int] = (128, 256)
    panel_bytes: int = 512
    step_bytes: int = 128
    direction: int | None = 0
    settings: Mapping[str, object] = field(default_factory=dict)
    split_k_folder: str = ""  # the example that has the same kernel with split-K
    compiles_order = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "title", f"CATLASS's example {self.folder}")
        object.__setattr__(self, "pipeline", self.policy.pipeline)

    @property
    def _is_950(self) -> bool:
        return self.chips == (A5,)

    def usual_settings(self, gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, object]:
        preloads = "preload" in self.pipeline
        usual = {
            **dict(zip(("tile_m", "tile_n"), self.sides, strict=True)),
            "tile_k": self.panel_bytes * 8 // gemm.input_bits,
            "l0_depth": self.step_bytes * 8 // gemm.input_bits,
            "preload": preloads,
            "shuffle_k": preloads,
            "unit_flag": True in self.pipeline["unit_flag"],
            **self.settings,
        }
        # The 950's usual tile fills L1, and leaves no room for a bias.
        if gemm.bias and self._l1_bytes(gemm, kernel.completed(usual), soc) > soc.l1_size_bytes:
            usual["tile_k"] = self.panel_bytes * 4 // gemm.input_bits
        return usual

    def default(self, grid: Grid) -> Schedule:
        rows = sum(grid.gemm.group_rows) // len(grid.gemm.group_rows) if grid.gemm.group_rows else grid.rows
        bands_columns = rows <= grid.gemm.n if self.direction is None else self.direction
        return (NGroup if bands_columns else MGroup)(_SWIZZLE_OFFSET)

    def _side_multiple(self, grid: Grid) -> int:
        """Only A2 asserts that every side is a multiple of 32 B."""
        edge = grid.soc.cube_edge
        return edge if self._is_950 else max(edge, _ALIGNMENT_BITS // grid.gemm.input_bits)

    def size_faults(self, grid: Grid) -> Faults:
        gemm, kernel, soc, faults = grid.gemm, grid.kernel, grid.soc, super().size_faults(grid)
        multiple = _MX_DEPTH if gemm.has_scales else _ALIGNMENT_BITS // gemm.input_bits
        if not faults and (kernel.tile_k % multiple or kernel.step_depth % multiple):
            faults["depth"] = f"the depths of its L1 and L0 tiles must be multiples of {multiple}"
        if self._l1_bytes(gemm, kernel, soc) > soc.l1_size_bytes:
            faults["l1"] = "L1 cannot also hold its scales, its bias or its widened weights"
        if gemm.bias and kernel.tile_n * ACCUMULATOR_BYTES > _BIAS_TABLE_BYTES[self.chips[0]]:
            faults["bias_table"] = f"the bias table cannot hold {kernel.tile_n} columns"
        return faults

    @staticmethod
    def _l1_bytes(gemm: Gemm, kernel: Kernel, soc: Soc) -> int:
        """Narrow weights are widened before they reach L1."""
        widened = gemm.replace(dtype=gemm.cube_dtype) if gemm.b_bits != gemm.input_bits else gemm
        scales = (
            (kernel.tile_m + kernel.tile_n) * kernel.tile_k // MX_BLOCK * _MX_SCALE_PANELS * kernel.buffers
        )
        bias = kernel.tile_n * ACCUMULATOR_BYTES
        return l1_bytes(widened, kernel, soc) + scales * gemm.has_scales + bias * gemm.bias

    def _pipeline_faults(self, grid: Grid) -> Faults:
        faults = super()._pipeline_faults(grid)
        if "split_k" in faults and self.split_k_folder:
            del faults["split_k"]
            slices = self._library_slices(grid)
            is_automatic = grid.kernel.split_k == "auto"
            asked = _automatic_slices(grid) if is_automatic else grid.kernel.split_k
            if slices == 1 or asked != slices:
                choice = "would not split K here" if slices == 1 else f"would take {slices} here, not {asked}"
                # Whoever asks for a number of slices may have it. Whoever asks for the library's gets only that.
                key = "slices" if is_automatic else "split_k"
                faults[key] = f"its split-K kernel computes the number of slices itself, and {choice}"
        return faults

    def _library_slices(self, grid: Grid) -> int:
        if not self._is_950:
            return _automatic_slices(grid)
        return min(grid.cores // grid.tiles or 2, ceil_div(grid.gemm.k, grid.kernel.tile_k))

    def _splits(self, grid: Grid) -> bool:
        return grid.kernel.split_k != 1 and bool(self.split_k_folder)

    def _code(self, grid: Grid, schedule: Schedule) -> Code:
        gemm, kernel, order = grid.gemm, grid.kernel, self._scheduler(grid, schedule)
        switches = {key: str(getattr(kernel, key)).lower() for key in ("unit_flag", "shuffle_k")}
        shape = (
            "tla::Shape<tla::Int<{}>, tla::Int<{}>, tla::Int<{}>>"
            if self._is_950
            else "GemmShape<{}, {}, {}>"
        )
        tiles = {
            f"{level}TileShape": shape.format(kernel.tile_m, kernel.tile_n, depth)
            for level, depth in (("L1", kernel.tile_k), ("L0", kernel.step_depth))
        }
        aliases = {
            "ArchTag": f"Arch::{'Ascend950' if self._is_950 else 'AtlasA2'}",
            "DispatchPolicy": f"Gemm::{self.policy.text.format(**switches, hf32=str(gemm.dtype == 'hf32').lower())}",
            **tiles,
            **(self._tla_operands(gemm) if self._is_950 else self._operands(grid)),
            "BlockScheduler": f"Gemm::Block::{order}",
            **self._kernel_aliases(grid),
        }
        return Code(order, " ".join(_using(tiles)), _using(aliases), order.partition("<L1")[0])

    def _scheduler(self, grid: Grid, schedule: Schedule) -> str:
        name = f"{'Splitk' if self._splits(grid) else ''}GemmIdentityBlockSwizzle"
        return f"{name}<{width_of(schedule)}, {direction_of(schedule)}>"

    def _operands(self, grid: Grid) -> dict[str, str]:
        """C is what the cube stores. That is the sums, if an epilogue or a reduction follows."""
        gemm = grid.gemm
        element = _ELEMENTS[gemm.cube_dtype]
        stored = _sums_of(gemm) if self._splits(grid) or gemm.dtype == "int8" else _output_of(gemm)
        aliases = {
            "AType": f"Gemm::GemmType<{element}, layout::{_LAYOUTS[gemm.a_layout]}>",
            "BType": f"Gemm::GemmType<{element}, layout::{_LAYOUTS[gemm.b_layout]}>",
            # Fixpipe scales the sums of int4 to fp16, whatever the epilogue makes of them.
            "CType": f"Gemm::GemmType<{'half' if gemm.dtype == 'int4' else stored}, layout::RowMajor>",
        }
        if gemm.bias:
            aliases["BiasType"] = f"Gemm::GemmType<{_sums_of(gemm)}, layout::VectorLayout>"
        if self.kernel:
            operands = ", ".join(aliases)
            aliases["BlockMmad"] = (
                f"Gemm::Block::BlockMmad<DispatchPolicy, L1TileShape, L0TileShape, {operands}>"
            )
        return aliases

    def _tla_operands(self, gemm: Gemm) -> dict[str, str]:
        element = _ELEMENTS[gemm.cube_dtype]
        aliases = {
            "ElementA": element,
            "LayoutTagA": f"layout::{_LAYOUTS[gemm.a_layout]}",
            "ElementB": element,
            "LayoutTagB": f"layout::{_LAYOUTS[gemm.b_layout]}",
            "ElementC": _sums_of(gemm) if gemm.dtype == "int8" else _output_of(gemm),
            "LayoutTagC": "layout::RowMajor",
            "ElementBias": _sums_of(gemm) if gemm.bias else "void",
        }
        if self.kernel:
            aliases["TileCopy"] = f"Gemm::Tile::PackedTileCopyTla<ArchTag, {', '.join(aliases)}>"
            aliases["BlockMmad"] = (
                "Gemm::Block::BlockMmadTla<DispatchPolicy, L1TileShape, L0TileShape, "
                "ElementA, ElementB, ElementC, ElementBias, TileCopy>"
            )
        return aliases

    def _kernel_aliases(self, grid: Grid) -> dict[str, str]:
        aliases, kernel = {}, self.kernel
        if self._splits(grid) and self._is_950:
            kernel = "MultiCoreSplitkMatmulTla<{}>"
        elif self._splits(grid):
            kernel, gemm = "SplitkMatmul<{}, ReduceAdd>", grid.gemm
            arguments = (
                f"ArchTag, {_sums_of(gemm)}, {_output_of(gemm)}, 1, ArchTag::UB_SIZE / {ACCUMULATOR_BYTES}"
            )
            aliases["ReduceAdd"] = f"Gemm::Kernel::SplitkReduceAdd<{arguments}>"
        if kernel:
            aliases["MatmulKernel"] = f"Gemm::Kernel::{kernel.format('BlockMmad, void, BlockScheduler')}"
        return aliases

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        launch = f"Launch it on {grid.cores} cores (blockDim)."
        if not self._splits(grid):
            return launch
        return (
            f"Split-K is another kernel, so start from example {self.split_k_folder}, which also allocates "
            f"the workspace for the 32-bit sums. The library computes the number of slices. {launch}"
        )

    def other_kernels(self, grid: Grid) -> str:
        if self._splits(grid) or not self.split_k_folder or (slices := self._library_slices(grid)) == 1:
            return ""
        ask = f"--vary split_k=1,{slices if self._is_950 else 'auto'}"
        return f"Split-K is another kernel (example {self.split_k_folder}). To try it, add --tiles {ask}."


class _SlidingExample(Example):
    """An example with BlockSchedulerAswt, which has one order and no swizzle to choose."""

    def default(self, grid: Grid) -> Schedule:
        return Aswt(_WINDOW_ROWS, tail="catlass")

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        yield self.default(grid)

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        return schedule if schedule == self.default(grid) else None

    def _scheduler(self, grid: Grid, schedule: Schedule) -> str:
        return f"BlockSchedulerAswt<L1TileShape, L0TileShape, {str(bool(grid.gemm.group_rows)).lower()}>"


def _automatic_slices(grid: Grid) -> int:
    return automatic_slices(grid.tiles, grid.cores, grid.gemm.k, grid.kernel.round_depth)


def _sums_of(gemm: Gemm) -> str:
    return "int32_t" if gemm.cube_dtype.startswith("int") else "float"


def _output_of(gemm: Gemm) -> str:
    return _ELEMENTS[gemm.output_dtype]


def _using(aliases: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"using {name} = {value};" for name, value in aliases.items())


def header_section(kernels: Mapping[int, tuple[str, ...]]) -> str:
    """Write numbered instantiations as C++ structs, with the headers that they need and a way to pick one."""
    source = "".join(line for lines in kernels.values() for line in lines)
    classes = dict.fromkeys(re.findall(r"MatmulKernel = Gemm::Kernel::(\w+)", source))
    headers = [
        *_HEADERS,
        *("gemm/kernel/" + re.sub("(?<=.)(?=[A-Z])", "_", name).lower() for name in classes),
    ]
    headers += ["gemm/block/block_scheduler_aswt"] * ("Aswt" in source)
    structs, cases = [], []
    for number, lines in kernels.items():
        guard = f"#if CATLASS_ARCH == {3510 if any('Ascend950' in line for line in lines) else 2201}"
        structs += [guard, f"struct Kernel{number} {{", *(f"    {line}" for line in lines), "};", "#endif"]
        cases += [guard, f"    case {number}: run(Kernel{number}{{}}); return true;", "#endif"]
    includes = "\n".join(f'#include "catlass/{header}.hpp"' for header in headers)
    return _HEADER_SECTION.substitute(includes=includes, structs="\n".join(structs), cases="\n".join(cases))


_NK_FIRST = ("nk", "kn")
_DEQUANTISED = {"int8": _HALVES}
_GROUPS = ("group_rows",)

_BASIC = Example(
    "00_basic_matmul",
    _PINGPONG,
    "BasicMatmul<{}>",
    b_layouts=("kn", "nk", "nz"),
    split_k_folder="09_splitk_matmul",
)
_BATCHED = Example("01_batched_matmul", _PINGPONG, "BatchedMatmul<{}>", features=("batch",), direction=None)
_GROUPED = Example(
    "02_grouped_matmul_slice_m",
    _ASYNC,
    "GroupedMatmulSliceM<{}, int64_t>",
    b_layouts=_NK_FIRST,
    features=_GROUPS,
    direction=1,
)
_GROUPED_DEEP = replace(_GROUPED, sides=(256, 128), direction=0)  # The example's branch for K > N.
_GROUPED_ALONG_K = Example(
    "05_grouped_matmul_slice_k",
    _ASYNC,
    "GroupedMatmulSliceK<{}, int64_t>",
    a_layouts=("km", "mk"),
    features=("group_depths",),
    direction=1,
)
_OPTIMISED = Example(
    "06_optimized_matmul", _PRELOAD, "OptimizedMatmul<void, void, {}>", b_layouts=_NK_FIRST, direction=None
)
_OPTIMISED_FRACTAL = Example(
    "21_basic_matmul_preload_zN", _PRELOAD, "BasicMatmulPreload<{}>", b_layouts=("nz",)
)
_GROUPED_QUANT = Example(
    "10_grouped_matmul_slice_m_per_token_dequant",
    _CALLBACK,
    types=_DEQUANTISED,
    a_layouts=("mk",),
    b_layouts=("kn", "nk", "nz"),
    features=_GROUPS,
)
_QUANT = Example(
    "12_quant_matmul", _CALLBACK, types=_DEQUANTISED, b_layouts=(*_NK_FIRST, "nz"), direction=None
)
_WITH_BIAS = Example("20_matmul_bias", _BIAS, "MatmulBias<{}>", features=("bias",))
_W8A16 = Example("30_w8a16_matmul", _PROLOGUE, types={"w8a16": ("fp16",)}, direction=None)
_W4A8 = Example(
    "32_w4a8_matmul",
    _PROLOGUE,
    types={"w4a8": ("fp16",)},
    direction=None,
    settings={"unit_flag": False, "finished_by": FIXPIPE},
)
_INT4 = Example(
    "38_w4a4_matmul_per_token_per_channel_dequant",
    _W4A4,
    types={"int4": ("bf16",)},
    a_layouts=("mk",),
    b_layouts=("nz",),
)

_BASIC_950 = Example(
    "43_ascend950_basic_matmul",
    _TLA,
    "BasicMatmulTla<{}>",
    chips=(A5,),
    types=_PLAIN_TYPES | dict.fromkeys(("hf32", "fp8"), FLOATS),
    b_layouts=("kn", "nk", "nz"),
    features=("bias",),
    sides=(256, 256),
    direction=None,
    split_k_folder="68_ascend950_multi_core_splitk_matmul",
)
_UNSPLIT_950 = replace(_BASIC_950, split_k_folder="", b_layouts=("kn", "nk"))
_BATCHED_950 = replace(
    _UNSPLIT_950, folder="67_ascend950_batched_matmul", kernel="BatchedMatmulTla<{}>", features=("batch",)
)
_GROUPED_950 = replace(
    _UNSPLIT_950,
    folder="60_ascend950_grouped_matmul_slice_m",
    kernel="GroupedMatmulSliceMTla<{}, int64_t>",
    features=_GROUPS,
)
_MXFP8 = Example(
    "53_ascend950_fp8_mx_matmul",
    _MX,
    chips=(A5,),
    types={"mxfp8": FLOATS},
    b_layouts=_NK_FIRST,
    features=("bias",),
    sides=(256, 256),
    panel_bytes=256,
)
_MXFP4 = replace(_MXFP8, folder="54_ascend950_fp4_mx_matmul", types={"mxfp4": FLOATS})
_QUANT_950 = _SlidingExample(
    "57_ascend950_matmul_full_dequant", _TLA, chips=(A5,), types=_DEQUANTISED, panel_bytes=256
)
_GROUPED_QUANT_950 = replace(
    _QUANT_950,
    folder="47_ascend950_grouped_matmul_slice_m_per_token_dequant",
    features=_GROUPS,
    sides=(256, 256),
    panel_bytes=512,
)


def example_for(gemm: Gemm, kernel: Kernel, soc: Soc) -> Example:
    """Return the example that a user would start from. If none has the problem, return the nearest."""
    is_dequantised = gemm.dtype == "int8" and gemm.output_dtype != "int32"
    if soc.family == A5:
        choices: list[tuple[object, Example]] = [
            (gemm.has_scales, _MXFP8 if gemm.dtype == "mxfp8" else _MXFP4),
            (is_dequantised, _GROUPED_QUANT_950 if gemm.group_rows else _QUANT_950),
            (gemm.group_rows, _GROUPED_950),
            (gemm.batch > 1, _BATCHED_950),
            (True, _BASIC_950),
        ]
    else:
        choices = [
            (is_dequantised, _GROUPED_QUANT if gemm.group_rows else _QUANT),
            *((gemm.dtype in example.types, example) for example in (_W8A16, _W4A8, _INT4)),
            (gemm.group_rows, _GROUPED_DEEP if gemm.k > gemm.n else _GROUPED),
            (gemm.group_depths, _GROUPED_ALONG_K),
            (gemm.batch > 1, _BATCHED),
            (gemm.bias, _WITH_BIAS),
            (kernel.preload and gemm.b_layout == "nz", _OPTIMISED_FRACTAL),
            (kernel.preload, _OPTIMISED),
            (True, _BASIC),
        ]
    return next(example for applies, example in choices if applies)
