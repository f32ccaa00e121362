"""What each framework demands of the lines that l2sim prints, written from the frameworks' own sources.

This is a second opinion, so it imports nothing from l2sim and reads an answer only as text. The sources are
hicann/catlass 0dfcf9df, hw-native-sys/pto-isa 3186c381, huawei-csl/pto-kernels abe6ecb,
triton-lang/triton-ascend a84b1eb5, tile-ai/tilelang-ascend 95acbd7f and tilelang 0.1.15.

A rule is one of the framework's assertions, or an assumption without which its kernel would compute a wrong
result. Each function below yields pairs of whether a rule holds and what the rule says.
"""

import ast
import json
import re
from dataclasses import dataclass

KIB = 1024
L1_BYTES, L0_BYTES = 512 * KIB, 64 * KIB
BITS = {"fp32": 32, "hf32": 32, "int32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "int8": 8, "mxfp8": 8}
BITS |= {"int4": 4, "mxfp4": 4}


@dataclass(frozen=True)
class Problem:
    """A GEMM and its chip. `form` is plain, batch, rows (groups along M) or depths (groups along K)."""

    m: int
    n: int
    k: int
    dtype: str = "fp16"
    out_dtype: str = "fp16"
    a_layout: str = "mk"
    b_layout: str = "kn"
    form: str = "plain"
    bias: bool = False
    accumulate: bool = False
    is_950: bool = False
    cores: int = 24

    @property
    def l0c_bytes(self):
        return (256 if self.is_950 else 128) * KIB


def broken_rules(kernel, problem, lines, paste="", cores=None):
    """Return the rules that an answer for `--kernel kernel` breaks. `cores` is how many it launches."""
    if kernel.startswith("catlass"):
        rules = _catlass(problem, _aliases(lines))
    elif kernel == "tilelang":
        rules = (_tilelang_950 if problem.is_950 else _tilelang_ascend)(problem, lines)
    elif kernel.startswith("triton"):
        rules = _triton(problem, lines, diagonal=kernel == "triton-diagonal")
    elif kernel == "pto":
        rules = _pto_isa(problem, lines, paste, cores or 1)
    else:
        assert kernel == "huawei-csl", f"no rules are written for {kernel}"
        rules = _pto_kernels(problem, paste)
    broken = [rule for holds, rule in rules if not holds]
    if problem.accumulate:
        broken.append("none of these kernels adds to an existing C")
    if cores is not None and not 1 <= cores <= problem.cores:
        broken.append("the launch must fit the chip's cores")
    return broken


def _ceil(total, part):
    return -(-total // part)


def _fits_buffers(problem, m, n, l1_k, l0_k, bits, l1_stages=2, l0_stages=(2, 2), l1_extra_bytes=0):
    yield (m + n) * l1_k * bits // 8 * l1_stages + l1_extra_bytes <= L1_BYTES, "the panels must fit L1"
    yield m * l0_k * bits // 8 * l0_stages[0] <= L0_BYTES, "A's steps must fit L0A"
    yield n * l0_k * bits // 8 * l0_stages[1] <= L0_BYTES, "B's steps must fit L0B"
    yield m * n * 4 <= problem.l0c_bytes, "the sums must fit L0C"


def _plain_product(problem):
    yield problem.form == "plain", "the kernel has no batch and no groups"
    yield not problem.bias, "the kernel has no bias"


# ---- pto-isa and pto-kernels


def _fp16_a_times_b_transposed(problem):
    yield from _plain_product(problem)
    yield not problem.is_950, "the kernel is for A2 and A3"
    yield problem.dtype == problem.out_dtype == "fp16", "the kernel is all fp16"
    yield (problem.a_layout, problem.b_layout) == ("mk", "nk"), "the kernel takes A as mk and B as nk"


def _pto_isa(problem, lines, paste, cores):
    """The rules of validate_build_cfg in run.py, and of build in gemm_builder.py."""
    build = json.loads("{" + ", ".join(lines) + "}")
    yield from _fp16_a_times_b_transposed(problem)
    if set(build) != {"baseM", "baseK", "baseN", "stepKa", "stepKb"}:
        yield False, "the keys must be those of a preset"
        return
    m, n, k = build["baseM"], build["baseN"], build["baseK"]
    width = int(re.fullmatch(r"swizzleCountN = (\d+)", paste)[1])
    yield problem.m % m == problem.n % n == 0, "the tile must divide M and N"
    yield build["stepKa"] == build["stepKb"] == 4, "both steps must be 4"
    yield problem.k % (8 * k) == 0, "K must be an even number of panels"
    yield m % 16 == n % 16 == k % 16 == 0, "the tile must be whole fractals"
    yield 1 <= width <= problem.n // n, "the width must be within the columns of tiles"
    yield cores <= (problem.m // m) * (problem.n // n), "every core must have a tile"
    yield from _fits_buffers(problem, m, n, 4 * k, k, 16)


def _pto_kernels(problem, paste):
    """matmul_abt pads every size itself, and its tile is fixed."""
    _, arguments = _call(f"matmul_abt({paste})")
    yield from _fp16_a_times_b_transposed(problem)
    yield set(arguments) == {"swizzle_direction", "swizzle_count"}, "the arguments must be matmul_abt's"
    yield arguments.get("swizzle_direction") in (0, 1), "the direction must be 0 or 1"


# ---- Triton and TileLang


def _call(line):
    """Return the function that a line of Python calls, and its keywords. A variable stands as its name."""
    call = ast.parse(line).body[0].value
    values = {
        keyword.arg: getattr(keyword.value, "value", ast.unparse(keyword.value)) for keyword in call.keywords
    }
    return ast.unparse(call.func), values


def _triton(problem, lines, diagonal):
    """Tutorials 05 and 13. Their compiler chooses the steps in L0."""
    config = ast.literal_eval(re.fullmatch(r"triton\.Config\((.*)\)", lines[0])[1])
    # These are options of the compiler, and the other keys go to the kernel.
    stages = 2 if config.pop("multibuffer", not problem.is_950) else 1
    config.pop("unit_flag", None)
    sides = [f"BLOCK_{axis}" if diagonal else f"BLOCK_SIZE_{axis}" for axis in "MNK"]
    if set(config) != {*sides, *["BLOCK_TRESHHOLD"] * diagonal}:
        yield False, "the Config must name the kernel's parameters"
        return
    m, n, k = (config[side] for side in sides)
    text = "\n".join(lines)
    yield from _plain_product(problem)
    yield all(value >= 1 for value in config.values()), "the Config's values must be positive"
    yield max(m * n, m * k, n * k) <= 2**20, "a block has at most 2**20 elements"
    if diagonal:
        yield (problem.a_layout, problem.b_layout) == ("mk", "kn"), "tutorial 13 computes row-major offsets"
    else:
        yield bool(re.search(r"GROUP_SIZE_M: tl.constexpr = [1-9]", text)), "GROUP_SIZE_M must be set"
        yield m % 2 == 0, "two vector cores share the rows"
        yield (
            problem.a_layout == "mk" or "A is contiguous" in text,
            "tutorial 05 asserts that A is contiguous",
        )
        yield problem.b_layout != "nz", "strides cannot describe the fractal format"
    if problem.dtype not in ("fp16", "bf16", "fp32", "hf32", "int8", "fp8"):
        yield False, "tl.dot needs two operands of one of its types"
        return
    stored = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}.get(problem.out_dtype, "int32")
    is_tutorials = stored == ("bfloat16" if diagonal else "float16")
    yield is_tutorials or f"store C as tl.{stored}" in text, "the kernel must store C in its type"
    is_allocated = problem.out_dtype == (problem.dtype if diagonal else "fp16")
    yield is_allocated or f"allocate C as torch.{stored}" in text, "the wrapper must allocate C in its type"
    yield (problem.dtype == "int8") == (problem.out_dtype == "int32"), "the kernel applies no scales"
    yield BITS[problem.out_dtype] >= 16, "the kernel does not quantise"
    yield problem.dtype != "int8" or "sum in tl.int32" in text, "integers must be summed as integers"
    yield problem.dtype != "hf32" or "hf32" in text, "tl.dot must be asked for HF32"
    # BiShengIR 1.2.0 reports "ub overflow" for these.
    for side, layout in ((m, problem.a_layout), (n, problem.b_layout)):
        is_transposed = layout in ("km", "nk") and not problem.is_950
        yield not is_transposed or side * k * BITS[problem.dtype] <= 192 * KIB * 8, "a transpose must fit UB"
    yield from _fits_buffers(problem, m, n, k, 0, BITS[problem.dtype], stages)


def _tilelang_ascend(problem, lines):
    """The rules of T.use_swizzle, and what example_gemm_intrinsic.py takes for granted."""
    (_, sizes), (swizzle, order) = map(_call, lines)
    if set(sizes) - {"dtype", "accum_dtype"} != {"block_M", "block_N", "block_K", "K_L1", "S1", "S2"}:
        yield False, "the arguments must be those of the example's matmul"
        return
    m, n, l0_k, l1_k = (sizes[name] for name in ("block_M", "block_N", "block_K", "K_L1"))
    dtype = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"}.get(sizes["dtype"])
    yield from _plain_product(problem)
    yield swizzle == "T.use_swizzle" and set(order) <= {"off", "dir"}, "the order must be T.use_swizzle's"
    yield order.get("off", 1) >= 1 and order.get("dir", 0) in (0, 1), "off and dir must be in range"
    yield problem.m % m == problem.n % n == 0, "the tile must divide M and N"
    yield problem.k % l1_k == 0, "the example multiplies whole panels of K"
    yield _ceil(l1_k, l0_k) == 4 and l1_k % l0_k == 0, "the example frees a panel after its fourth step"
    yield sizes["S1"] == sizes["S2"] == 2, "the example sets flags for two stages"
    yield dtype == problem.dtype == problem.out_dtype, "A, B and C share one floating-point type"
    yield (problem.a_layout, problem.b_layout) == ("mk", "kn"), "the example takes A as mk and B as kn"
    bits = BITS.get(dtype, 16)
    yield m % 16 == n % 16 == l0_k * bits % 256 == 0, "the tile must be whole fractals"
    yield from _fits_buffers(problem, m, n, l1_k, l0_k, bits)


_SCHEDULERS_950 = {
    "plain": ("T.AscendTileScheduler", set()),
    "batch": ("T.AscendBatchedTileScheduler", {"num_groups"}),
    "rows": ("T.AscendMGroupedTileScheduler", {"num_groups", "grouped_layout"}),
    "depths": ("T.AscendKGroupedTileScheduler", {"num_groups", "grouped_layout", "shape_k"}),
}


def _tilelang_950(problem, lines):
    """The rules of tile_schedule.py and gemm_mad.py. The kernel around them is the user's own."""
    sizes = {name: int(value) for name, value in re.findall(r"(\w+) = (\d+)", lines[0])}
    name, given = _call(lines[1])
    scheduler, required = _SCHEDULERS_950[problem.form]
    required = required | {"block_m", "block_n", "num_cores", "shape_m", "shape_n"}
    optional = {"group_m", "xor_n", "snake"} | ({"alignment"} if "grouped_layout" in required else set())
    yield name == scheduler, "the scheduler must be the one for this kind of GEMM"
    yield required <= set(given) <= required | optional, "the arguments must be the scheduler's"
    yield given.get("group_m", 4) in (4, 8), "group_m must be 4 or 8"
    # Eight rows leave four columns in a panel, and a column XORed with a row of 4 to 7 falls outside them.
    yield given.get("group_m", 4) == 4 or not given.get("xor_n", True), "xor_n needs group_m = 4"
    m, n = sizes["block_m"], sizes["block_n"]
    yield (given.get("block_m"), given.get("block_n")) == (m, n), "the scheduler must get the kernel's tile"
    yield given.get("num_cores", 0) <= problem.cores, "the scheduler's cores must exist"
    alignment = given.get("alignment", 256)
    yield problem.form != "rows" or alignment % m == 0, "a group must start at the edge of a tile"
    yield problem.form != "depths" or alignment % 64 == 0, "a group must start at a pair of scales"
    yield (problem.a_layout, problem.b_layout) == ("mk", "nk"), "T.gemm takes A as mk and B as nk"
    bits, depth = BITS.get(problem.dtype, 4), sizes["block_k"]
    yield depth * bits % 256 == 0, "T.gemm steps along K in blocks of 32 bytes"
    yield depth % 64 == 0 or not problem.dtype.startswith("mx"), "MX depths must be multiples of 64"
    yield from _fits_buffers(problem, m, n, depth, 256 // bits, bits, sizes["num_stages"])


# ---- CATLASS

_ELEMENTS = {
    "half": "fp16",
    "bfloat16_t": "bf16",
    "float": "fp32",
    "int8_t": "int8",
    "int32_t": "int32",
    "AscendC::int4b_t": "int4",
    "float8_e4m3_t": "fp8",
    "float4_e2m1x2_t": "mxfp4",
}
_CUBE_TYPES = {"hf32": "fp32", "mxfp8": "fp8", "w8a16": "fp16", "w4a8": "int8"}
_LAYOUTS = {"mk": "RowMajor", "km": "ColumnMajor", "kn": "RowMajor", "nk": "ColumnMajor", "nz": "zN"}
# For each kernel: the kind of GEMM that it computes, and the policies whose BlockMmad it can call.
_KERNELS = {
    "BasicMatmul": ("plain", "MmadAtlasA2Pingpong"),
    "BatchedMatmul": ("batch", "MmadAtlasA2Pingpong"),
    "SplitkMatmul": ("plain", "MmadAtlasA2Pingpong"),
    "MatmulBias": ("plain", "MmadAtlasA2PingpongBias"),
    "OptimizedMatmul": ("plain", "MmadAtlasA2Preload"),
    "BasicMatmulPreload": ("plain", "MmadAtlasA2Preload"),
    "GroupedMatmulSliceM": ("rows", "MmadAtlasA2PreloadAsync"),
    "GroupedMatmulSliceK": ("depths", "MmadAtlasA2PreloadAsync"),
    "StreamkMatmul": ("plain", "MmadAtlasA2Streamk"),
    "SingleCoreSplitkMatmul": ("plain", "MmadAtlasA2SingleCoreSplitk"),
    "StreamkMatmulTla": ("plain", "MmadPingpong"),
    "BasicMatmulTla": ("plain", "MmadPingpong"),
    "BatchedMatmulTla": ("batch", "MmadPingpong"),
    "GroupedMatmulSliceMTla": ("rows", "MmadPingpong"),
    "MultiCoreSplitkMatmulTla": ("plain", "MmadPingpong"),
}
# An example with an epilogue, a prologue or scales keeps its own kernel. These kinds of GEMM have one.
_KEPT_KERNELS = {
    "MmadAtlasA2PreloadAsyncWithCallback": ("plain", "rows"),
    "MmadAtlasA2PingPongWithPrologue": ("plain",),
    "MmadAtlasA2W4A4MatmulPerTokenPerChannelDequant": ("plain",),
    "MmadPingpong": ("plain", "rows"),
    "MmadMx": ("plain", "batch", "rows"),
}


def catlass_slices(problem, lines):
    """Return the number of slices of K that the printed kernel computes for itself at run time."""
    aliases = _aliases(lines)
    m, n, k = _shape(aliases["L1TileShape"])
    tiles, panels = _ceil(problem.m, m) * _ceil(problem.n, n), _ceil(problem.k, k)
    kernel, _ = _template(aliases.get("MatmulKernel", ""))
    if kernel == "MultiCoreSplitkMatmulTla":
        return min(problem.cores // tiles or 2, panels)
    if kernel != "SplitkMatmul":
        return 1
    most = next((most for most in (2, 4, 8) if problem.k <= 512 * most), 16)
    slices = max(1, min(problem.cores // tiles, most))
    # With fewer tiles than cores there is one wave, and slices are added while each costs a whole wave.
    while tiles < problem.cores and slices < most and _ceil(tiles * slices, problem.cores) >= slices:
        slices += 1
    return max(min(slices, panels), 4 if problem.k > 32768 else 2 if problem.k > 8192 else 1)


def _banded(sizes, tile, width, direction, is_single_core=False):
    """List the tiles in the order of CATLASS's swizzle, or in that of its split-K on one core."""
    rows, columns = _ceil(sizes[0], tile[0]), _ceil(sizes[1], tile[1])
    banded, swept = (columns, rows) if direction else (rows, columns)
    bands = [list(range(first, min(first + width, banded))) for first in range(0, banded, width)]
    is_narrow = len(bands[-1]) < width // 2 if direction else len(bands[-1]) <= width // 2
    if is_single_core and len(bands) > 1 and is_narrow:
        bands[-2:] = [bands[-2] + bands[-1]]
    return [
        (step, place) if direction else (place, step)
        for number, band in enumerate(bands)
        for step in range(swept)[:: -1 if number % 2 else 1]
        for place in band[:: -1 if is_single_core and step % 2 else 1]
    ]


def _runs(things, cores):
    """Give each core a run of the things. The first cores take one more each, if any are left over."""
    rest = iter(things)
    return [[next(rest) for _ in things[core::cores]] for core in range(cores)]


def stream_k_work(sizes, tile, cores, width, direction):
    """Return what StreamkMatmul has each core compute, in turn, as (m, n, k_begin, k_end)."""
    tiles, k = _banded(sizes, tile, width, direction), sizes[2]
    whole = len(tiles) // cores * cores
    panels = [(each, begin) for each in tiles[whole:] for begin in range(0, k, tile[2])]
    work = []
    for core, run in enumerate(_runs(panels, cores)):
        begins = {each: [begin for other, begin in run if other == each] for each, _ in run}
        parts = [(*each, found[0], min(k, found[-1] + tile[2])) for each, found in begins.items()]
        own = [(*each, 0, k) for each in tiles[core:whole:cores]]
        work.append(own[:-1] + parts + own[-1:])
    return work


def single_core_work(sizes, tile, cores, width, direction):
    """Return what SingleCoreSplitkMatmul has each core compute, in turn, as (m, n, k_begin, k_end)."""
    k, depth = sizes[2], tile[2]
    return [
        [(*each, begin, min(k, begin + depth)) for begin in range(0, k, depth) for each in run]
        for run in _runs(_banded(sizes, tile, width, direction, is_single_core=True), cores)
    ]


def _aliases(lines):
    """Map each alias to its type. A line that is no alias and no comment is kept under the name ''."""
    found = [(re.fullmatch(r"using (\w+) = ([^;]+);", line), line) for line in lines if line[:2] != "//"]
    return dict(alias.groups() if alias else ("", line) for alias, line in found)


def _template(text):
    """Split `Gemm::Name<a, b>` into its name and its arguments."""
    name, _, arguments = text.partition("<")
    return name.split("::")[-1], arguments.removesuffix(">").split(", ")


def _shape(text):
    return [int(side) for side in re.findall(r"\d+", text)]


def _operand(aliases, letter):
    """Return the type and the layout of A, B or C, in either of CATLASS's two ways to write them."""
    if f"{letter}Type" in aliases:
        element, layout = _template(aliases[f"{letter}Type"])[1]
    else:
        element, layout = aliases[f"Element{letter}"], aliases[f"LayoutTag{letter}"]
    return _ELEMENTS[element], layout.removeprefix("layout::")


def _catlass(problem, aliases):
    yield "" not in aliases, "every line must be C++"
    yield aliases["ArchTag"] == f"Arch::{'Ascend950' if problem.is_950 else 'AtlasA2'}", "ArchTag is the chip"
    is_example_47 = problem.is_950 and problem.form == "rows" and "MatmulKernel" not in aliases
    alias = "DispatchPolicyMmadTla" if is_example_47 else "DispatchPolicy"
    yield alias in aliases, "the policy must have the name that the example gives it"
    policy, settings = _template(aliases.get(alias) or aliases["DispatchPolicy"])
    is_for_both = policy == "MmadPingpong" and "BasicMatmulTla" in aliases.get("MatmulKernel", "")
    yield (
        is_for_both or policy.startswith("MmadAtlasA2") != problem.is_950,
        "the policy must be for this chip",
    )
    yield from _catlass_operands(problem, aliases, policy, settings)
    yield from _catlass_tile(problem, aliases, policy, settings)
    yield from _catlass_kernel(problem, aliases, policy)
    if "MatmulKernel" not in aliases:
        yield from _catlass_vector_work(problem, aliases, policy)


def _catlass_operands(problem, aliases, policy, settings):
    (a, a_layout), (b, b_layout), (_, c_layout) = (_operand(aliases, letter) for letter in "ABC")
    yield a == b == _CUBE_TYPES.get(problem.dtype, problem.dtype), "A and B must have the problem's type"
    wanted = _LAYOUTS[problem.a_layout], _LAYOUTS[problem.b_layout], "RowMajor"
    yield (a_layout, b_layout, c_layout) == wanted, "the layouts must be the problem's"
    uses_hf32 = policy == "MmadPingpong" and settings[2:3] == ["true"]
    yield uses_hf32 == (problem.dtype == "hf32"), "HF32 is a switch of MmadPingpong"
    yield (policy == "MmadMx") == problem.dtype.startswith("mx"), "only MmadMx applies MX scales"
    yield ("Prologue" in policy) == problem.dtype.startswith("w"), "narrow weights need a prologue"
    yield ("W4A4" in policy) == (problem.dtype == "int4"), "only the W4A4 block counts half bytes"
    yield problem.is_950 or a not in ("fp8", "mxfp4"), "A2's cube has no such type"
    if problem.form == "rows" and not problem.is_950:
        yield a_layout == "RowMajor", "a group of A starts M x K elements after the last"
    if problem.form == "depths":
        yield (a_layout, b_layout) == ("ColumnMajor", "RowMajor"), "groups along K need K outermost"
    if problem.form != "plain" and b_layout == "zN":
        yield problem.k % 16 == problem.n * BITS[b] % 256 == 0, "each B starts K x N elements after the last"


def _catlass_tile(problem, aliases, policy, settings):
    """The static_asserts of the BlockMmad that the policy selects."""
    (m, n, l1_k), (l0_m, l0_n, l0_k) = _shape(aliases["L1TileShape"]), _shape(aliases["L0TileShape"])
    bits = BITS[_operand(aliases, "A")[0]]
    l1_stages, l0a_stages, l0b_stages, l0c_stages = 2, 2, 2, 1
    own_l1_stages, is_single_core = None, policy == "MmadAtlasA2SingleCoreSplitk"
    if "PreloadAsync" in policy or "W4A4" in policy:
        preloads, l1_stages, l0a_stages, l0b_stages, l0c_stages = map(int, settings[:5])
        yield preloads < l1_stages, "a preloaded panel needs a stage of its own"
    elif policy == "MmadPingpong" and len(settings) == 9:
        l0c_stages, *own_l1_stages, l0a_stages, l0b_stages = map(int, (settings[3], *settings[5:]))
        most = 8 - (aliases.get("ElementBias", "void") != "void")
        yield max(sum(own_l1_stages), l0a_stages + l0b_stages) <= most, "each stage needs an event"
    elif is_single_core:
        *own_l1_stages, l0c_stages = map(int, settings[:3])
        yield l0c_stages == 1 or settings[3] == "false", "the unit flag needs a single stage in L0C"
    extra_bytes = 0
    if "W4A4" in policy:
        extra_bytes = 8 * n * l1_stages
    elif policy == "MmadMx":
        extra_bytes = (m + n) * l1_k // 32 * int(settings[2]) * l1_stages
        yield l1_k % 64 == l0_k % 64 == 0, "MX depths must be multiples of 64"
    elif not problem.is_950:
        yield all(side * bits % 256 == 0 for side in (m, n, l1_k, l0_k)), "each side must be 32-byte aligned"
    # Example 57 always names a type for its bias, and is told at run time whether it has one.
    is_example_57 = policy == "MmadPingpong" and problem.form == "plain" and "MatmulKernel" not in aliases
    bias = aliases.get("ElementBias", "float" if is_example_57 else "void")
    if "BiasType" in aliases:
        bias = _template(aliases["BiasType"])[1][0]
    if bias != "void":
        yield problem.is_950 or policy.endswith("Bias"), "A2 adds a bias only under its own policy"
        extra_bytes += n * BITS[_ELEMENTS[bias]] // 8
        yield 4 * n <= (4 if problem.is_950 else 1) * KIB, "the bias must fit the bias table"
        yield problem.is_950 or bias != "bfloat16_t", "A2 has no bf16 bias"
    yield (bias != "void") == (problem.bias or is_example_57), "the kernel must have a type for its bias"
    if own_l1_stages:
        held_bytes = (m * own_l1_stages[0] + n * own_l1_stages[1]) * l1_k * bits // 8
        yield held_bytes + extra_bytes <= L1_BYTES, "the stages of A and of B must fit L1"
        l1_stages = 0
    if is_single_core:
        yield l0_m <= m and l0_n <= n, "the L0 tile must lie within the L1 tile"
        m, n = l0_m, l0_n
    yield (m, n) == (l0_m, l0_n) and l0_k <= l1_k, "the L0 tile must be a slice of the L1 tile along K"
    yield m % 16 == n % 16 == l0_k * bits % 256 == 0, "the tile must be whole fractals"
    yield m * n * 4 * l0c_stages <= problem.l0c_bytes, "every stage of sums must fit L0C"
    yield from _fits_buffers(
        problem, m, n, l1_k, l0_k, bits, l1_stages, (l0a_stages, l0b_stages), extra_bytes
    )


def _catlass_kernel(problem, aliases, policy):
    scheduler, order = _template(aliases["BlockScheduler"])
    kernel, _ = _template(aliases.get("MatmulKernel", ""))
    if scheduler == "BlockSchedulerAswt":
        yield problem.is_950 and not kernel, "only the 950's MX and dequantising kernels take ASWT"
        yield policy != "MmadMx" or problem.form == "plain", "the other MX kernels take a swizzle"
        yield (order[2:] == ["true"]) == (problem.form == "rows"), "ASWT must be told of groups"
    else:
        cut = next((name for name in ("SingleCoreSplitk", "Splitk", "Streamk") if name in kernel), "")
        yield (
            scheduler == f"{cut}GemmIdentityBlockSwizzle",
            "each stream-K or split-K swizzle has a kernel of its own",
        )
        yield int(order[0]) >= 1 and order[1] in ("0", "1"), "the offset and direction must be in range"
        yield bool(kernel) or policy != "MmadPingpong", "the 950's dequantising kernels take only ASWT"
    yield not problem.bias or problem.form == "plain", "no batched or grouped kernel passes a bias on"
    if not kernel:
        yield problem.form in _KEPT_KERNELS.get(policy, ()), "no example has this policy and kind of GEMM"
        return
    yield _KERNELS.get(kernel) == (problem.form, policy), "the kernel must suit the GEMM and the policy"
    a, c = _operand(aliases, "A")[0], _operand(aliases, "C")[0]
    sums = "int32" if a == "int8" else "fp32"
    yield c == sums or (sums == "fp32" and BITS[c] == 16), "FixPipe cannot make this C without scales"
    if kernel == "SplitkMatmul":
        _, (_, summed, stored, *_) = _template(aliases["ReduceAdd"])
        yield c == _ELEMENTS[summed] == sums, "split-K's workspace holds 32-bit sums"
        c = _ELEMENTS[stored]
    elif kernel == "SingleCoreSplitkMatmul":
        yield c == sums, "atomic additions need 32-bit sums"
        cast = aliases["RemovePaddingNDAndCastC"]
        c = c if cast == "void" else _ELEMENTS[_template(cast)[1][3]]
    yield c == problem.out_dtype, "C must have the problem's type"


def _catlass_vector_work(problem, aliases, policy):
    """The rules of the epilogue or the prologue that the example keeps."""
    m, n, l1_k = _shape(aliases["L1TileShape"])
    c = _operand(aliases, "C")[0]
    if policy == "MmadMx":
        yield c == problem.out_dtype and c in ("fp16", "bf16", "fp32"), "FixPipe cannot make this C"
    elif "Prologue" in policy:
        yield problem.b_layout != "nz", "the prologue reads rows or columns"
        source_layout = aliases.get("LayoutPrologueB", "layout::RowMajor")
        yield source_layout == f"layout::{_LAYOUTS[problem.b_layout]}", "the prologue must read B's layout"
        yield c == problem.out_dtype, "C must have the problem's type"
        if problem.dtype == "w4a8":
            yield c in ("fp16", "int8"), "FixPipe scales integer sums only to fp16 or int8"
            # TileCastInt4ToInt8 always takes 32 rows at once, into a buffer of at most 24 Ki elements.
            row = n if problem.b_layout == "kn" else l1_k
            yield 32 * _ceil(row, 64) * 64 <= 24 * KIB, "32 rows of B's panel must fit the prologue's buffer"
        else:
            yield c in ("fp16", "bf16", "fp32"), "FixPipe cannot make this C without scales"
    elif "W4A4" in policy:
        yield n == 256, "the tile must be as wide as the example's EpilogueTileShape"
        yield (problem.a_layout, problem.b_layout) == ("mk", "nz"), "the example takes A as mk and B as nz"
        yield problem.k % 16 == problem.n % 64 == 0, "CanImplement needs whole fractals of B"
        yield _ELEMENTS[aliases.get("ElementD", "bfloat16_t")] == problem.out_dtype, "D must have C's type"
    else:
        yield (problem.dtype, c) == ("int8", "int32"), "the epilogue dequantises sums of int8"
        yield problem.out_dtype in ("fp16", "bf16", *["fp32"] * problem.is_950), "the epilogue's types"
        if not problem.is_950:
            kept = "GemmType<bfloat16_t>" if problem.form == "rows" else "GemmType<half>"
            names = ("ScaleType", "PerTokenScaleType", "DType")
            types = {_ELEMENTS[_template(aliases.get(name, kept))[1][0]] for name in names}
            yield types == {problem.out_dtype}, "D and both scales must have C's type"
        else:
            yield _ELEMENTS[aliases.get("ElementD", "half")] == problem.out_dtype, "D must have C's type"
            # Example 57 builds row-major tensors whatever the tags say, and 47 stacks the experts along K.
            yield problem.b_layout == "kn", "the kernel reads B as kn"
            yield problem.a_layout == "mk" or problem.form == "rows", "the kernel reads A as mk"
            yield m // 2 * n * 4 + (m + n) * 4 <= 248 * KIB, "half of the tile's sums must fit UB"
