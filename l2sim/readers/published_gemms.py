"""Read the rows of published GEMMs, and give each the kernel and the schedule that its source ran.

For example, a row with the `schedule` nz and the `schedule_params` "count=5;preload" ran the order
n-group:width=5, with a kernel that preloads. Each `read_...` function takes what was measured and adds the
work, or raises InputError if the row cannot be simulated. validation/README.md lists the words and what is
assumed.
"""

from dataclasses import replace

from l2sim.base.errors import InputError, unknown
from l2sim.base.settings.values import choice, integer
from l2sim.frameworks.cann.split_k import ACROSS_CORES, IN_CORE, SplitOrder
from l2sim.hardware import load_soc
from l2sim.problems import EXTENT, Gemm, Kernel, ceil_div, load_kernel
from l2sim.problems.kernel import CANN, VECTOR
from l2sim.readers.measurements import Measurement
from l2sim.readers.microbenchmarks import Cells, extents, words_in
from l2sim.readers.sources import Source
from l2sim.schedules.families import parse_schedule
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.schedules.plan import count_tiles
from l2sim.workloads.gemm import GemmCase

READ_COUNTERS = ("r0_read_hit", "r1_read_hit", "r0_read_miss", "r1_read_miss")

# These are the words that `schedule_params` may hold. Remarks are allowed, but set nothing by themselves.
_KERNEL_SWITCHES = ("unit_flag", "preload", "shuffle_k")
_KERNEL_NUMBERS = {"buffers": "buffers", "l1_buffers": "buffers", "k_stagger": "shuffle_k"}
_SPMD_WORDS = {"single_m": "core_m", "single_n": "core_n", "inner": "inner", "m_rounds": "rounds"}
# Each published order maps to one of l2sim's families, and each of its words to a setting of that family.
_ORDERS = {
    "row_major": ("row-major", {}),
    "nz": ("n-group", {"count": "width"}),
    "zn": ("m-group", {"count": "width"}),
    "swat": ("aswt", {"window": "window"}),
    "catlass_aswt": ("aswt", {}),
    "spmd_static": ("spmd", _SPMD_WORDS),
    "l2_blocks_diagonal": ("l2-split", {}),
    "cutlass_swizzle": ("cutlass", {"max_swizzle": "max_swizzle", "raster": "raster"}),
}
_CATLASS_EXAMPLES = ("catlass_swizzle", "catlass_full_load_a", "catlass_split_k")
_ORDER_WORDS = ("count", "window", "tail_split", "max_swizzle", "raster", "m_parts", "n_parts", *_SPMD_WORDS)
_REMARKS = ("torch.matmul", "kernel", "sync", "run", "case", "sweep", "const_tiling", "cores", "budget")
_WORDS = (
    *_KERNEL_SWITCHES,
    *_KERNEL_NUMBERS,
    "k_l1_a",
    "k_l1_b",
    "store",
    "resident_a",
    "split_k",
    *_ORDER_WORDS,
    "grid unknown",
    *_REMARKS,
)

_START = choice("cold", "warm", "rotating", "dirty", aliases={"unknown": "cold"})
TORCH_MATMUL = "it is torch.matmul, which docs/reference/accuracy.md scores separately"
_L0_SLOT_BYTES = 2**15


def read_gemm(measured: Measurement, cells: dict[str, str], source: Source, cores: int | None) -> Measurement:
    """Read a row that has a shape and a `schedule`. `cores` is None if the source does not give it."""
    measured = _with_gemm(measured, cells, source, cores)
    if "m" not in cells:
        return replace(measured, reason="M is not stated; the hit rate and pipe ratios are for M = N")
    return replace(measured, left_out=_why_left_out(cells, source))


def _why_left_out(cells: dict[str, str], source: Source) -> str | None:
    """Return the first reason, if there is one, why the row is predicted but not scored."""
    note = cells.get("note", "").lower()
    knows_blocks = "cores" in cells or source.cores_are_known or "m_parts" in cells.get("schedule_params", "")
    reasons = {
        "the source contradicts itself": "doubtful" in note,
        "probably bound by the host's launch rate": "host-launch bound" in note,
        TORCH_MATMUL: cells.get("schedule", "").lower() == "vendor",
        source.caveat: bool(source.caveat),
        "the number of blocks is not stated": not knows_blocks,
        "the depth of an L1 panel is not stated": "tile_k_l1" not in cells,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _with_gemm(
    measured: Measurement, cells: dict[str, str], source: Source, cores: int | None
) -> Measurement:
    order = cells.get("schedule", "").lower()
    words = words_in(cells.get("schedule_params", ""))
    for word in words.keys() - set(_WORDS):
        raise unknown("word in schedule_params", word, _WORDS)
    if "grid unknown" in words:
        raise InputError("the division of the output among the cores is not stated")
    columns = {"m": "m" if "m" in cells else "n", "n": "n", "k": "k", "dtype": "dtype_in"}
    columns |= {"out_dtype": "dtype_out", "b_layout": "b_layout"}
    gemm = Gemm.from_keys({key: cells[column] for key, column in columns.items() if column in cells})
    start = _START.parse("l2_state", cells.get("l2_state", "unknown"))
    if order == "vendor":
        return replace(measured, work=gemm, kernel=load_kernel(CANN), start=start, run=words.get("run", ""))
    # A source with several kernels tells them apart by a word such as "sync=auto". The last match counts.
    row_words = {order, *(f"{key}={value}" for key, value in words.items())}
    presets = [source.kernel, *(preset for word, preset in source.kernels.items() if word in row_words)]
    kernel = _kernel(load_kernel(presets[-1], block_dim=cores), cells, words)
    if order in _CATLASS_EXAMPLES:
        kernel, schedule = _catlass_example(order, gemm, kernel, cores or load_soc(str(measured.soc)).cores)
    else:
        schedule = _schedule_text(order, words, gemm)
    return replace(
        measured,
        work=gemm.completed(),
        kernel=kernel.completed(),
        schedule=str(parse_schedule(schedule)),
        start=start,
        run=words.get("run", ""),
    )


def _kernel(preset: Kernel, cells: dict[str, str], words: dict[str, str]) -> Kernel:
    """Return the preset with the tile, the depths and the switches that the row states."""
    if not {"tile_m", "tile_n"} <= cells.keys():
        raise InputError("the tile is not stated")
    depth = EXTENT.parse("tile_k_l1", cells.get("tile_k_l1") or words.get("k_l1_a") or preset.tile_k)
    a_depth_ratio, rest = divmod(EXTENT.parse("k_l1_a", words.get("k_l1_a", depth)), depth)
    if rest:
        raise InputError(f"k_l1_a is {words['k_l1_a']}; it must be a multiple of tile_k_l1, {depth}")
    if EXTENT.parse("k_l1_b", words.get("k_l1_b", depth)) != depth:
        raise InputError(f"k_l1_b is {words['k_l1_b']}; it must equal tile_k_l1, {depth}")
    changes: dict[str, object] = {word: True for word in _KERNEL_SWITCHES if word in words}
    changes |= {key: words[word] for word, key in _KERNEL_NUMBERS.items() if word in words}
    if words.get("store") == "through_ub":
        changes["finished_by"] = VECTOR
    return preset.replace(
        tile=(cells["tile_m"], cells["tile_n"], depth),
        l0_depth=cells.get("tile_k_l0", preset.l0_depth),
        a_depth_ratio=a_depth_ratio,
        **changes,
    )


def _catlass_example(order: str, gemm: Gemm, kernel: Kernel, cores: int) -> tuple[Kernel, str]:
    """Return the kernel and the schedule that CATLASS's example 12, 44 or 52 has in its source."""
    kernel = kernel.replace(block_dim=cores)
    if order == "catlass_split_k":
        slices = min(cores // count_tiles(gemm, kernel) or 2, ceil_div(gemm.k, kernel.tile_k))
        return kernel.replace(split_k=slices), "m-group:width=3"
    kernel = kernel.replace(unit_flag=False, shuffle_k=True)
    if order == "catlass_swizzle":
        return kernel.replace(preload=True), "m-group:width=3" if gemm.m > gemm.n else "n-group:width=3"
    # Each core takes a run of neighbouring tiles. Runs that stay within one row of tiles come closest.
    schedule = f"spmd:core_m={kernel.tile_m}" if gemm.m > kernel.tile_m else "m-group:width=3"
    return kernel.replace(resident="a"), schedule


def _schedule_text(order: str, words: dict[str, str], gemm: Gemm) -> str:
    """Translate the row's order into the words of `--schedule`."""
    for axis, extent in (("m", gemm.m), ("n", gemm.n)):
        if f"{axis}_parts" in words:
            parts = EXTENT.parse(f"{axis}_parts", words[f"{axis}_parts"])
            words = {f"single_{axis}": str(ceil_div(extent, parts)), **words}
    family, keys = _ORDERS[choice(*_ORDERS).parse("schedule", order)]
    settings = [f"{key}={words[word]}" for word, key in keys.items() if word in words]
    if order == "swat" and "tail_split" not in words:
        settings += ["split_m=1", "split_n=1"]
    return f"{family}:{','.join(settings)}"


def read_counters(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """Read a row of MatMulV3's L2 counters, as in matmulv3_910b3_counters.csv.

    The kernel walked the whole grid as one block. Each panel is taken to be as deep as its buffers allow.
    """
    gemm = Gemm.from_keys({key: cells[key] for key in ("m", "n", "k", "dtype") if key in cells})
    gemm = gemm.replace(b_layout="kn", out_dtype=gemm.dtype)
    tile_m, tile_n = extents({"tile_m": "128", "tile_n": "128", **cells}, "tile_m", "tile_n")
    soc = load_soc(str(measured.soc))

    def depth(room_bytes: int, side: int) -> int:
        """Return the largest depth, as a power of two, at which a panel with this side fits the room."""
        deepest = max(1, room_bytes * 8 // gemm.input_bits // side)
        return 1 << (deepest.bit_length() - 1)

    # L1 holds two panels of A and two of B.
    a_depth, b_depth = (depth(soc.l1_size_bytes // 4, side) for side in (tile_m, tile_n))
    tile_k = min(a_depth, b_depth)
    kernel = load_kernel(
        "ascendc",
        tile=(tile_m, tile_n, tile_k),
        a_depth_ratio=a_depth // tile_k,
        b_depth_ratio=b_depth // tile_k,
        l0_depth=depth(_L0_SLOT_BYTES, max(tile_m, tile_n)),
        unit_flag=True,
        block_dim=None if cores == soc.cores else cores,
    )
    counts = [integer(0, 2**60).parse(column, cells.get(column)) for column in READ_COUNTERS]
    hits, reads = sum(counts[:2]), sum(counts)
    return replace(
        measured,
        work=gemm,
        kernel=kernel.completed(),
        schedule=f"matmulv3:block_m={ceil_div(gemm.m, tile_m)},block_n={ceil_div(gemm.n, tile_n)}",
        start="warm",
        l2_read_hit_rate=hits / reads if reads else None,
    )


def read_split_k(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """Read a row of one of MatMulV3's split-K kernels, as in cann/split_k_910b3.csv.

    The row can be predicted only if its kernel, block and cores are those that CANN would choose.
    """
    gemm = Gemm.from_keys({key: cells[key] for key in ("m", "n", "k", "dtype") if key in cells})
    soc, gemm, kernel = load_soc(str(measured.soc)), gemm.replace(b_layout="kn"), load_kernel(CANN)
    chosen = GemmCase(gemm, soc, MatMulV3(), kernel).plan.schedule
    kind = ACROSS_CORES if cells.get("family") == "across_cores" else IN_CORE
    stated = SplitOrder(kind, *extents(cells, "core_m", "core_n")) if "core_m" in cells else None
    if (
        cores != soc.cores
        or not isinstance(chosen, SplitOrder)
        or chosen.kind != kind
        or stated not in (None, chosen)
    ):
        raise InputError("the kernel was forced to a tiling that CANN would not choose")
    return replace(measured, work=gemm, kernel=kernel, start="warm")
