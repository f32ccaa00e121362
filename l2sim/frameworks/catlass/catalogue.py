"""CATLASS's matmul examples, and the choice of the one that suits a problem.

The model differs from the examples in these ways. Example 06 pads unaligned inputs first, example 34 converts
both inputs to NZ, and example 47 cuts up the last tiles of its last group; l2sim times none of these.
Examples 02 and 05 have four stages in one of L0A and L0B. That changes no time here, so l2sim starts from
two, which leave room for more tiles.
"""

from dataclasses import replace

from l2sim.base.notes import Note
from l2sim.frameworks.catlass.example import (
    MX_SCALE_PANELS,
    PLAIN_TYPES,
    Example,
    KSplitExample,
    SingleCoreExample,
    SlidingExample,
    fractal_faults,
)
from l2sim.frameworks.catlass.syntax import Source
from l2sim.frameworks.framework import Faults
from l2sim.frameworks.upstream import A5, FLOATS
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import FIXPIPE
from l2sim.schedules.k_splits import KSplit
from l2sim.schedules.schedule import Grid, Schedule

_ON_OR_OFF = (False, True)
# These are the pipelines of the examples that preload. Those whose epilogue is a callback have no unit flag.
_PRELOAD_PIPELINE: dict[str, tuple[object, ...]] = {
    "unit_flag": _ON_OR_OFF,
    "preload": (True,),
    "shuffle_k": _ON_OR_OFF,
}
_CALLBACK_PIPELINE = _PRELOAD_PIPELINE | {"unit_flag": (False,)}
_NK_FIRST = ("nk", "kn")
_DEQUANTISED = {"int8": ("fp16", "bf16")}
_GROUPS = ("group_rows",)
_TALL_TILE = (256, 128)

# These are the examples' dispatch policies. The five numbers count the stages of preloading, and then the
# stages in L1, L0A, L0B and L0C.
_STAGES = "<1, 2, {l0a}, {l0b}, 1, {unit_flag}, {shuffle_k}>"
_PINGPONG = "MmadAtlasA2Pingpong<{unit_flag}>"
_PRELOAD = "MmadAtlasA2Preload<{unit_flag}, {shuffle_k}>"
_ASYNC = f"MmadAtlasA2PreloadAsync{_STAGES}"
_CALLBACK = f"MmadAtlasA2PreloadAsyncWithCallback{_STAGES}"
_TLA = "MmadPingpong<ArchTag, {unit_flag}, {hf32}{stages}>"
_MX = f"MmadMx<ArchTag, {{unit_flag}}, {MX_SCALE_PANELS}>"

_LAYOUT_A, _LAYOUT_B = ("LayoutA", "{a_layout}"), ("LayoutB", "{b_layout}")
# The epilogue of A2 asserts that both scales have the type of its output.
_DEQUANTISER = (
    ("ScaleType", "Gemm::GemmType<{output}, layout::VectorLayout>"),
    ("PerTokenScaleType", "Gemm::GemmType<{output}, layout::VectorLayout>"),
    ("DType", "Gemm::GemmType<{output}, layout::RowMajor>"),
)
_DEQUANTISER_950 = (("ElementD", "{output}"),)
_WITH_PROLOGUE = Source(
    "MmadAtlasA2PingPongWithPrologue<{unit_flag}>",
    more=(_LAYOUT_A, _LAYOUT_B, ("LayoutPrologueB", "{b_layout}")),
)

_WIDENED_ROW = 768  # TileCastInt4ToInt8 takes 32 rows at once, into a buffer of at most 24 Ki elements.
_INT4_COLUMNS = 256
_INT4_FRACTAL = (16, 64)  # A fractal of B has this many elements along K, and along N.


def _w4a8_faults(gemm: Gemm, kernel: Kernel) -> Faults:
    """Check that a row of B's panel fits the prologue's buffer.

    CATLASS does not assert this, and a longer row overruns the buffer at run time.
    """
    key = "tile_n" if gemm.b_layout == "kn" else "tile_k"
    if getattr(kernel, key) <= _WIDENED_ROW:
        return {}
    template = "its prologue's buffer limits {key} to {most}"
    return {"prologue": Note("prologue-buffer", template, key=key, most=_WIDENED_ROW)}


def _int4_faults(gemm: Gemm, kernel: Kernel) -> Faults:
    faults: Faults = {}
    if kernel.tile_n != _INT4_COLUMNS:
        template = "tile_n must be {columns}, which is the width of its EpilogueTileShape"
        faults["epilogue"] = Note("epilogue-width", template, columns=_INT4_COLUMNS)
    return faults | fractal_faults(gemm, *_INT4_FRACTAL)


_FLOAT_TYPES = dict.fromkeys(FLOATS, FLOATS)
_STREAM_K_ADD = (
    "Gemm::Kernel::StreamkReduceAdd<ArchTag, BlockScheduler, float, {output}, ArchTag::UB_SIZE / 4>"
)
_STREAM_K = KSplitExample(
    "37_streamk_matmul",
    Source(
        "MmadAtlasA2Streamk<{unit_flag}, {shuffle_k}>",
        "StreamkMatmul<{}, ReduceAdd>",
        (("ReduceAdd", _STREAM_K_ADD),),
    ),
    _PRELOAD_PIPELINE,
    types=_FLOAT_TYPES,
)
SINGLE_CORE = SingleCoreExample(
    "34_single_core_splitk_matmul",
    Source(
        "MmadAtlasA2SingleCoreSplitk<{l1a}, {l1b}, {l0c}, {unit_flag}>",
        "SingleCoreSplitkMatmul<void, void, {}, RemovePaddingNDAndCastC>",
        (("RemovePaddingNDAndCastC", "{cast}"),),
        stores_sums=True,
    ),
    {"unit_flag": _ON_OR_OFF, "accumulators": (1, 2), "acc_wall": ("hard", "soft")},
    types=_FLOAT_TYPES,
    panel_bytes=1024,
    step_bytes=256,
    settings={"unit_flag": False, "accumulators": 2, "acc_wall": "soft"},
)
_K_SPLITS = (_STREAM_K, SINGLE_CORE)
_BASIC = Example(
    "00_basic_matmul",
    Source(_PINGPONG, "BasicMatmul<{}>"),
    b_layouts=("kn", "nk", "nz"),
    split_k_folder="09_splitk_matmul",
    k_splits=_K_SPLITS,
)
# Of the plain kernels for A2, only this one lets the stages of each buffer be chosen. It takes direction 1
# unless M exceeds N. Here it keeps example 00's order, so that setting the stages changes nothing else.
_STAGED = Example("13_basic_matmul_tla", Source(_TLA, "BasicMatmulTla<{}>"), k_splits=_K_SPLITS)
_BATCHED = Example(
    "01_batched_matmul", Source(_PINGPONG, "BatchedMatmul<{}>"), features=("batch",), direction=None
)
# The grouped kernels of A2 find each group right after the last, so the grouped axis must be outermost.
_GROUPED = Example(
    "02_grouped_matmul_slice_m",
    Source(_ASYNC, "GroupedMatmulSliceM<{}, int64_t>"),
    _PRELOAD_PIPELINE,
    a_layouts=("mk",),
    b_layouts=_NK_FIRST,
    features=_GROUPS,
    direction=1,
)
_GROUPED_DEEP = replace(_GROUPED, sides=_TALL_TILE, direction=0)  # This is the example's branch for K > N.
_GROUPED_ALONG_K = Example(
    "05_grouped_matmul_slice_k",
    Source(_ASYNC, "GroupedMatmulSliceK<{}, int64_t>"),
    _PRELOAD_PIPELINE,
    a_layouts=("km",),
    b_layouts=("kn",),
    features=("group_depths",),
    direction=1,
)
_OPTIMISED = Example(
    "06_optimized_matmul",
    Source(_PRELOAD, "OptimizedMatmul<void, void, {}>"),
    _PRELOAD_PIPELINE,
    b_layouts=_NK_FIRST,
    column_major_sides=_TALL_TILE,
    direction=None,
    k_splits=_K_SPLITS,
)
_OPTIMISED_FRACTAL = Example(
    "21_basic_matmul_preload_zN",
    Source(_PRELOAD, "BasicMatmulPreload<{}>"),
    _PRELOAD_PIPELINE,
    b_layouts=("nz",),
)
_GROUPED_QUANT = Example(
    "10_grouped_matmul_slice_m_per_token_dequant",
    Source(_CALLBACK, more=(_LAYOUT_B, *_DEQUANTISER)),
    _CALLBACK_PIPELINE,
    types=_DEQUANTISED,
    a_layouts=("mk",),
    b_layouts=("kn", "nk", "nz"),
    features=_GROUPS,
)
_QUANT = Example(
    "12_quant_matmul",
    Source(_CALLBACK, more=(_LAYOUT_A, _LAYOUT_B, *_DEQUANTISER)),
    _CALLBACK_PIPELINE,
    types=_DEQUANTISED,
    b_layouts=(*_NK_FIRST, "nz"),
    direction=None,
)
_WITH_BIAS = Example(
    "20_matmul_bias", Source("MmadAtlasA2PingpongBias<{unit_flag}>", "MatmulBias<{}>"), features=("bias",)
)
_W8A16 = Example(
    "30_w8a16_matmul",
    _WITH_PROLOGUE,
    types={"w8a16": ("fp16",)},
    column_major_sides=_TALL_TILE,
    direction=None,
)
_W4A8 = replace(
    _W8A16,
    folder="32_w4a8_matmul",
    types={"w4a8": ("fp16",)},
    settings={"unit_flag": False, "finished_by": FIXPIPE},
    vector_faults=_w4a8_faults,
)
_INT4 = Example(
    "38_w4a4_matmul_per_token_per_channel_dequant",
    Source(f"MmadAtlasA2W4A4MatmulPerTokenPerChannelDequant{_STAGES}"),
    _CALLBACK_PIPELINE,
    types={"int4": ("bf16",)},
    a_layouts=("mk",),
    b_layouts=("nz",),
    l1_column_bytes=16,  # Each of the two buffers has a scale of 8 B.
    vector_faults=_int4_faults,
)

_STREAM_K_950 = KSplitExample(
    "66_ascend950_streamk_matmul",
    Source(_TLA, "StreamkMatmulTla<{}>"),
    chips=(A5,),
    types=_FLOAT_TYPES,
    features=("bias",),
    sides=(256, 256),
    panel_bytes=256,
    step_bytes=64,
)
_BASIC_950 = Example(
    "43_ascend950_basic_matmul",
    Source(_TLA, "BasicMatmulTla<{}>"),
    chips=(A5,),
    types=PLAIN_TYPES | dict.fromkeys(("hf32", "fp8"), FLOATS),
    b_layouts=("kn", "nk", "nz"),
    features=("bias",),
    sides=(256, 256),
    direction=None,
    split_k_folder="68_ascend950_multi_core_splitk_matmul",
    k_splits=(_STREAM_K_950,),
)
_UNSPLIT_950 = replace(_BASIC_950, split_k_folder="", k_splits=(), b_layouts=("kn", "nk"))
_BATCHED_950 = replace(
    _UNSPLIT_950,
    folder="67_ascend950_batched_matmul",
    source=Source(_TLA, "BatchedMatmulTla<{}>"),
    features=("batch",),
)
_GROUPED_950 = replace(
    _UNSPLIT_950,
    folder="60_ascend950_grouped_matmul_slice_m",
    source=Source(_TLA, "GroupedMatmulSliceMTla<{}, int64_t>"),
    features=_GROUPS,
)
_MXFP8 = Example(
    "53_ascend950_fp8_mx_matmul",
    Source(_MX, more=(("ElementBias", "{bias}"),)),
    chips=(A5,),
    types={"mxfp8": FLOATS},
    b_layouts=_NK_FIRST,
    features=("bias",),
    sides=(256, 256),
    panel_bytes=256,
)
_MXFP4 = replace(_MXFP8, folder="54_ascend950_fp4_mx_matmul", types={"mxfp4": FLOATS})
_BATCHED_MXFP8 = replace(
    _MXFP8, folder="58_ascend950_fp8_mx_batch_matmul", source=Source(_MX), features=("batch",), direction=None
)
# This kernel builds row-major tensors, whatever the layout tags say.
_QUANT_950 = SlidingExample(
    "57_ascend950_matmul_full_dequant",
    Source(_TLA, more=_DEQUANTISER_950),
    chips=(A5,),
    types=_DEQUANTISED,
    a_layouts=("mk",),
    b_layouts=("kn",),
    features=("bias",),
    panel_bytes=256,
    always_has_bias=True,
)
# This kernel stacks the experts along K in one matrix, so each is a block of memory only as kn.
_GROUPED_QUANT_950 = SlidingExample(
    "47_ascend950_grouped_matmul_slice_m_per_token_dequant",
    Source(_TLA, more=_DEQUANTISER_950, policy_alias="DispatchPolicyMmadTla"),
    chips=(A5,),
    types=_DEQUANTISED,
    b_layouts=("kn",),
    features=_GROUPS,
    sides=(256, 256),
)


def _has_own_stages(kernel: Kernel) -> bool:
    """Return whether the kernel's stages differ between A and B, or go beyond double buffering in L0."""
    a_stages, b_stages = kernel.l1_stages
    return not a_stages == b_stages == kernel.buffers or max(kernel.l0_stages) > 2


def framework_for(gemm: Gemm, kernel: Kernel, soc: Soc) -> Example:
    """Return the example that a user would start from. If none has the problem, return the nearest."""
    is_dequantised = gemm.dtype == "int8" and gemm.output_dtype != "int32"
    if soc.family == A5:
        choices: list[tuple[object, Example]] = [
            (gemm.dtype == "mxfp8" and gemm.batch > 1, _BATCHED_MXFP8),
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
            (_has_own_stages(kernel), _STAGED),
            (True, _BASIC),
        ]
    return next(example for applies, example in choices if applies)


def example_to_start_from(grid: Grid, schedule: Schedule) -> str:
    """Return the folder of the example that has this problem and algorithm, or "" if none has both.

    The kernel may be written in any framework, so its tile and its other settings need not suit the example.
    """
    kernel = grid.kernel
    if kernel.framework != "catlass" and _has_own_stages(kernel):
        kernel = kernel.replace(preload=False)
    example = framework_for(grid.gemm, kernel, grid.soc).serving(schedule)
    lacks_order = isinstance(schedule, KSplit) and not example.native(grid, schedule)
    if lacks_order or kernel.chosen_by or example.problem_faults(grid.gemm, grid.soc):
        return ""
    return example.folder if kernel.split_k == 1 else example.split_k_folder
