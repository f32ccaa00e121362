"""Files in the columns and words of the published measurements. validation/README.md defines them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.tables import Row, has_header, read_table
from l2sim.base.files.text import PathLike, parse_toml
from l2sim.base.settings.presets import FORMAT_VERSION
from l2sim.base.settings.values import choice, integer, optional
from l2sim.frameworks.cann.split_k import ACROSS_CORES, IN_CORE, SplitOrder
from l2sim.hardware import load_soc
from l2sim.hardware.soc import MAX_CORES
from l2sim.problems import DEFAULT_KERNEL, EXTENT, Gemm, Kernel, ceil_div, load_kernel
from l2sim.problems.kernel import CANN, VECTOR
from l2sim.readers import microbenchmarks
from l2sim.readers.measurements import RATIO_COLUMNS, Measurement, measured_in, read_with_reasons, rows_of
from l2sim.readers.microbenchmarks import Cells, extents, words_in
from l2sim.schedules.families import parse_schedule
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.schedules.plan import count_tiles
from l2sim.workloads.gemm import GemmCase

_COUNTS = ("r0_read_hit", "r1_read_hit", "r0_read_miss", "r1_read_miss")
_INTEGERS = (
    *("cores", "m", "n", "k", "tile_m", "tile_n", "tile_k_l1", "tile_k_l0", "core_m", "core_n", "core_k"),
    *("working_set_bytes", "bytes_moved", "transfer_bytes", "memory_read_bytes"),
    *("rows", "row_bytes", "pitch_bytes", "copies_hi", "busy_cores", "k_l1_a", "k_l1_b"),
    *("operations_per_core", "bytes_per_operation", "footprint_mib", "passes", "chunk_bytes", *_COUNTS),
)
_DECIMALS = (
    "time_us",
    "tflops",
    "gb_per_s",
    "l2_hit_rate",
    *RATIO_COLUMNS,
    *("us_per_copy", "empty_launch_us", "footprints_read", "mac_us", "mte1_us", "mte2_us", "fixpipe_us"),
)
_TEXTS = (
    *("source_id", "soc", "dtype_in", "dtype_out", "b_layout", "schedule", "schedule_params", "l2_state"),
    *("path", "experiment", "params", "read_from", "note", "dtype", "family"),
)
_KERNEL_SWITCHES = ("unit_flag", "preload", "shuffle_k")
_KERNEL_NUMBERS = {"buffers": "buffers", "l1_buffers": "buffers", "k_stagger": "shuffle_k"}
_SPMD_WORDS = {"single_m": "core_m", "single_n": "core_n", "inner": "inner", "m_rounds": "rounds"}
# For each published order: its family, and the setting that each of its words gives.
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
_QUANT_EXAMPLES = ("catlass_swizzle", "catlass_full_load_a", "catlass_split_k")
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
TORCH_MATMUL = "it is torch.matmul, which docs/cann.md scores"
_L0_SLOT_BYTES = 2**15


@dataclass(frozen=True)
class Source:
    """An entry of validation/sources.toml."""

    origin: str = ""
    file: str = ""
    kernel: str = DEFAULT_KERNEL
    kernels: Mapping[str, str] = field(default_factory=dict)
    board: str = ""
    cores: int | None = None
    cores_are_known: bool = False
    caveat: str = ""
    refusal: str = ""
    empty_launch_us: float | None = None
    timed_by_host: bool = False
    slow: bool = False


@cache
def _stored() -> dict[str, Any]:
    text = (files("l2sim_validation") / "sources.toml").read_text(encoding="utf-8")
    return parse_toml(text, "sources", FORMAT_VERSION)


def _source(name: str) -> Source:
    return Source(**_stored()["sources"].get(name.lower(), {}))


def bundled_measurements() -> list[Measurement]:
    measurements = []
    for entry in sorted((files("l2sim_validation") / "published").iterdir(), key=lambda entry: entry.name):
        with as_file(entry) as path:
            if has_header(path, *HEADERS):
                measurements += read_published(path)
            else:
                name = Path(entry.name).stem
                rows = read_with_reasons(path, Measurement())
                measurements += (_on_board(_credited(row, name), name, row.soc or "") for row in rows)
    return measurements


def is_slow(row: Measurement) -> bool:
    """Whether its source takes minutes to simulate."""
    return _source(row.source).slow


def is_timed_by_host(row: Measurement) -> bool:
    """Return whether its source timed it with events or a clock on the host, and not with the profiler."""
    return _source(row.source).timed_by_host


def read_published(path: PathLike) -> list[Measurement]:
    table = read_table(path, *HEADERS, decimals=_DECIMALS, integers=_INTEGERS)
    header = next(header for header in HEADERS if set(header) <= table.positions.keys())
    names_sources = "source_id" in header
    if names_sources:
        table.other_columns([*_TEXTS, *_INTEGERS, *_DECIMALS])
    return [
        _measurement(row, row["source_id"] if names_sources else Path(path).stem, _READERS[header])
        for row in rows_of(table)
    ]


def _measurement(row: Row, name: str, reader: "Reader") -> Measurement:
    with row.located():
        cells = row.filled()
        if empty_launch_us := _source(name).empty_launch_us:
            cells.setdefault("empty_launch_us", str(empty_launch_us))
        measured = _credited(measured_in(row, "l2_hit_rate"), name)
    try:
        stated = cells.get("cores") or cells.get("busy_cores") or _source(name).cores
        cores = optional(integer(1, MAX_CORES)).parse("cores", stated)
        placed = _on_board(measured, name, cells.get("soc", ""), cores)
        if reader is None:
            return _gemm_row(placed, cells, _source(name), cores)
        return reader(placed, cells, cores or load_soc(str(placed.soc)).cores)
    except InputError as error:
        return replace(measured, reason=str(error))


def _credited(measured: Measurement, name: str) -> Measurement:
    source = _source(name)
    return replace(measured, source=source.file or name, origin=source.origin)


def _on_board(measured: Measurement, name: str, chip: str, cores: int | None = None) -> Measurement:
    chips = {wording.lower(): preset for wording, preset in _stored()["chips"].items()}
    soc = chips.get(f"{chip.lower()}/{cores}") or chips.get(chip.lower()) or _preset_name(chip)
    return replace(measured, soc=soc, board=f"{_source(name).board or measured.source.lower()}-{soc}")


@cache
def _preset_name(chip: str) -> str:
    return load_soc(chip).name


def _gemm_row(measured: Measurement, cells: dict[str, str], source: Source, cores: int | None) -> Measurement:
    measured = _with_gemm(measured, cells, source, cores)
    if "m" not in cells:
        return replace(measured, reason="M is not stated; the hit rate and pipe ratios are for M = N")
    return replace(measured, left_out=_why_left_out(cells, source))


def _why_left_out(cells: dict[str, str], source: Source) -> str | None:
    note = cells.get("note", "").lower()
    reasons = {
        "the source contradicts itself": "doubtful" in note,
        "probably bound by the host's launch rate": "host-launch bound" in note,
        TORCH_MATMUL: cells.get("schedule", "").lower() == "vendor",
        source.caveat: bool(source.caveat),
        "the number of blocks is not stated": not (
            "cores" in cells or source.cores_are_known or "m_parts" in cells.get("schedule_params", "")
        ),
        "the depth of an L1 panel is not stated": "tile_k_l1" not in cells,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _with_gemm(
    measured: Measurement, cells: dict[str, str], source: Source, cores: int | None
) -> Measurement:
    order = cells.get("schedule", "").lower()
    if source.refusal:
        raise InputError(source.refusal)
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
        return replace(measured, gemm=gemm, kernel=load_kernel(CANN), start=start, run=words.get("run", ""))
    said = {order, *(f"{key}={value}" for key, value in words.items())}
    presets = [source.kernel, *(preset for word, preset in source.kernels.items() if word in said)]
    kernel = _kernel(load_kernel(presets[-1], block_dim=cores), cells, words)
    if order in _QUANT_EXAMPLES:
        kernel, schedule = _quant_example(order, gemm, kernel, cores or load_soc(str(measured.soc)).cores)
    else:
        schedule = _schedule_text(order, words, gemm)
    return replace(
        measured,
        gemm=gemm.completed(),
        kernel=kernel.completed(),
        schedule=str(parse_schedule(schedule)),
        start=start,
        run=words.get("run", ""),
    )


def _kernel(preset: Kernel, cells: dict[str, str], words: dict[str, str]) -> Kernel:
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


def _quant_example(order: str, gemm: Gemm, kernel: Kernel, cores: int) -> tuple[Kernel, str]:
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
    """The row's order, in the words of `--schedule`."""
    for axis, extent in (("m", gemm.m), ("n", gemm.n)):
        if f"{axis}_parts" in words:
            parts = EXTENT.parse(f"{axis}_parts", words[f"{axis}_parts"])
            words = {f"single_{axis}": str(ceil_div(extent, parts)), **words}
    family, keys = _ORDERS[choice(*_ORDERS).parse("schedule", order)]
    settings = [f"{key}={words[word]}" for word, key in keys.items() if word in words]
    if order == "swat" and "tail_split" not in words:
        settings += ["split_m=1", "split_n=1"]
    return f"{family}:{','.join(settings)}"


def _counted(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """A profile of MatMulV3 with the whole grid as one block. Each panel is as deep as its buffers allow."""
    gemm = Gemm.from_keys({key: cells[key] for key in ("m", "n", "k", "dtype") if key in cells})
    gemm = gemm.replace(b_layout="kn", out_dtype=gemm.dtype)
    tile_m, tile_n = extents({"tile_m": "128", "tile_n": "128", **cells}, "tile_m", "tile_n")
    soc = load_soc(str(measured.soc))

    def depth(room_bytes: int, side: int) -> int:
        """The largest power of two that fits."""
        return 1 << max(1, room_bytes * 8 // gemm.input_bits // side).bit_length() - 1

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
    counts = [integer(0, 2**60).parse(column, cells.get(column)) for column in _COUNTS]
    return replace(
        measured,
        gemm=gemm,
        kernel=kernel.completed(),
        schedule=f"matmulv3:block_m={ceil_div(gemm.m, tile_m)},block_n={ceil_div(gemm.n, tile_n)}",
        start="warm",
        l2_read_hit_rate=sum(counts[:2]) / sum(counts) if any(counts) else None,
    )


def _split_k(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """One of MatMulV3's split-K kernels. It can be predicted only where it is CANN's own choice."""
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
    return replace(measured, gemm=gemm, kernel=kernel, start="warm")


# Given what was measured, the row's cells and its cores. None stands for the reader of GEMMs.
Reader = Callable[[Measurement, Cells, int], Measurement] | None
_READERS: dict[tuple[str, ...], Reader] = {
    ("source_id", "m", "n", "k", "schedule"): None,
    ("source_id", "family", "core_k"): _split_k,
    ("source_id", "experiment"): microbenchmarks.experiment,
    ("us_per_copy", "pitch_bytes"): microbenchmarks.slope,
    ("empty_launch_us", "operands"): microbenchmarks.replayed_loads,
    ("operations_per_core", "kind"): microbenchmarks.primitive,
    ("footprints_read", "pattern"): microbenchmarks.scan,
    _COUNTS: _counted,
}
HEADERS = tuple(_READERS)
