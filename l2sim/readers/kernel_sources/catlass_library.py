"""What the templates of CATLASS mean for time, and their default arguments.

All of it was read from include/catlass in hicann/catlass at 0dfcf9df: the policies from
gemm/dispatch_policy.hpp, the kernels from gemm/kernel, and the epilogues from epilogue/.
"""

from typing import NamedTuple


class Policy(NamedTuple):
    """A DispatchPolicy.

    Attributes:
        parameters: Its template parameters in order, each with any default, as in "arch unit_flag=0".
        preloads: Whether it loads the next tile's first panel before it stores the current tile.
        keeps_a: Whether all of a strip of A stays in L1.
    """

    parameters: str
    preloads: bool = False
    keeps_a: bool = False


_STAGES = "a_buffers=2 b_buffers=2 l0a_buffers=2 l0b_buffers=2"
_PINGPONG = f"arch unit_flag=0 hf32=0 accumulators=1 l1_resident=0 {_STAGES}"
_FULL_LOAD = f"hf32=0 accumulators=1 l1_resident=0 {_STAGES.replace('a_buffers=2', 'a_buffers=1', 1)}"
_ASYNC = "l0a_buffers l0b_buffers accumulators unit_flag shuffle_k"
_MX = f"unit_flag=0 scale_panels=16 accumulators=1 l1_resident=0 {_STAGES}"


def _each(names: str, value: object) -> dict:  # type: ignore[type-arg]
    return dict.fromkeys(names.split(), value)


POLICIES: dict[str, Policy] = {
    **_each(
        "MmadAtlasA2Pingpong MmadAtlasA2PingpongBias MmadAtlasA2PingPongWithPrologue", Policy("unit_flag=0")
    ),
    **_each("MmadAtlasA2Preload MmadAtlasA2Streamk", Policy("unit_flag=0 shuffle_k=0", preloads=True)),
    **_each(
        "MmadAtlasA2PreloadAsync MmadAtlasA2PreloadAsyncWithCallback "
        "MmadAtlasA2W4A4MatmulPerTokenPerChannelDequant",
        Policy(f"preloads buffers {_ASYNC}"),
    ),
    **_each("MmadPingpong MmadPingpongMutex MmadDequant", Policy(_PINGPONG)),
    **_each("MmadPingpongTlaV2 MmadPingpongPertile", Policy("arch unit_flag=0")),
    "MmadPreloadAsyncWithCallback": Policy(
        f"arch preloads a_buffers b_buffers {_ASYNC} hf32=0 l1_resident=0"
    ),
    "GemmAtlasA2": Policy("unit_flag=0 shuffle_k=0 abba=0", preloads=True),
    "MmadAtlasA2Small": Policy("stages unit_flag=0 shuffle_k=0"),
    "MmadAtlasA2SingleCoreSplitk": Policy("a_buffers b_buffers accumulators unit_flag=0"),
    "MmadAtlasA2FullLoadA": Policy("unit_flag=0", keeps_a=True),
    "MmadFullLoadA": Policy(f"arch unit_flag=0 shuffle_k=0 {_FULL_LOAD}", keeps_a=True),
    "MmadAscend950FullLoadA": Policy(f"arch unit_flag=0 {_FULL_LOAD}", keeps_a=True),
    "MmadMx": Policy(f"arch {_MX}"),
    "MmadMxPreload": Policy(f"arch preloads=1 {_MX}"),
    "MmadA8W4Mx": Policy(
        "arch unit_flag=0 l1_resident=0 scale_panels=1 accumulators=1 a_buffers=2 b_buffers=1 l0a_buffers=2 "
        "l0b_buffers=2"
    ),
}

# Each kernel has the setting of the Gemm that it is given at run time, if it has one.
KERNELS: dict[str, str] = {
    **_each(
        "BasicMatmul BasicMatmulPreload BasicMatmulTla BasicMatmulTlaVisitor BasicMatmulTlaUbVisitor "
        "OptimizedMatmul OptimizedMatmulTla PaddingMatmul SmallMatmul KernelGemm MatmulBias MatmulEpilogue "
        "MatmulActivation MatmulFullLoadA MatmulFullLoadATla KernelMatmulMixFixpipeOpti KernelMatmulDequant "
        "QuantMatmul QuantMatmulMultiStageWorkspace QuantOptimizedMatmulTla QuantMatmulFullLoadATla "
        "QuantMatmulPerGroupPerBlockTla W8A16Matmul W4A8Matmul W4A4MatmulPerTokenPerChannelDequant "
        "MxMatmulTla A8W4MxMatmul SplitkMatmul PaddingSplitkMatmul MultiCoreSplitkMatmulTla "
        "QuantMultiCoreSplitkMatmulTla SingleCoreSplitkMatmul StreamkMatmul StreamkMatmulTla",
        "",
    ),
    **_each("BatchedMatmul BatchedMatmulTla StridedBatchedMatmulTla MxBatchedMatmulTla", "batch"),
    **_each(
        "GroupedMatmul KernelGroupGemm GroupedMatmulSliceM GroupedMatmulSliceMTla GroupedMxMatmulSliceMTla "
        "GroupedMatmulSliceMPerTokenDequant GroupedMatmulSliceMPerTokenDequantMultiStageWorkspace "
        "GroupedMatmulSliceMPerTokenTla GroupedMatmulSliceMFixpipeDequantTla A8W4GroupedMxMatmul",
        "group_rows",
    ),
    **_each("GroupedMatmulSliceK GroupedMatmulSliceKPerTokenDequant", "group_depths"),
}
# These kernels copy an unaligned input into a padded workspace, without a template argument that says so.
PADDING_KERNELS = ("PaddingMatmul", "PaddingSplitkMatmul", "KernelGemm", "KernelGroupGemm")
# Each reason completes "the kernel ...", for any kernel whose name has the key in it.
UNSUPPORTED = {
    "Gemv": "multiplies a matrix by a vector with CATLASS's GEMV templates, which have no tile of C",
    "Conv": "is a convolution",
    "Sparse": "multiplies a 2:4 sparse matrix, which l2sim has no model of",
    "SvdQuant": "fuses three matmuls, and l2sim reads a kernel that has one",
    "FP8Matmul": "widens both A and B on the vector cores, and l2sim can widen only B",
    "Broadcast": "gives each core whole entries of a batch that share one B, which l2sim has no order for",
    "TailMultiCore": (
        "splits K only for the last round of tiles, which l2sim has no order for; the nearest is "
        "--kernel catlass --schedule stream-k"
    ),
    "Dynamic": "takes its tile and swizzle at run time; use --kernel catlass, --tile and --schedule",
}


class Epilogue(NamedTuple):
    """A BlockEpilogue.

    Attributes:
        output: The position of the output's type among its template arguments.
        words: What it does.
        ignored: What l2sim leaves out of it.
    """

    output: int
    words: str
    ignored: str = ""


_PER_TOKEN = "dequantising by column and by token"
EPILOGUES: dict[str, Epilogue] = {
    **_each("EpilogueAtlasA2PerTokenDequant EpilogueAtlasA2PerTokenDequantTla", Epilogue(4, _PER_TOKEN)),
    "EpilogueAtlasA2W4A4PerTokenPerChannelDequant": Epilogue(3, _PER_TOKEN),
    "EpilogueAscend950PerTokenDequantTla": Epilogue(5, _PER_TOKEN),
    "BlockEpilogueDequant": Epilogue(
        2,
        "dequantising",
        "Its scales are chosen at run time, so one by column and one by token are simulated.",
    ),
    "BlockEpiloguePertile": Epilogue(
        2, "dequantising", "It scales each block along K, but is simulated as scaling each tile once."
    ),
    "EpilogueAscend950Fixpipe": Epilogue(2, "storing through the vector cores"),
    "EpilogueAtlasA2ElemWiseNoSource": Epilogue(2, ""),
    "EpilogueAtlasA2ElemWiseOneSource": Epilogue(3, ""),
    "EpilogueAtlasA2Gemm": Epilogue(3, ""),
}
# These are the vector instructions in each element-wise operation that has more than one.
PASSES = {"Gelu": 7, "Silu": 4, "Sigmoid": 4, "Rsqrt": 2, "AddRelu": 2}
