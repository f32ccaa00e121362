"""Files in the columns and words of the published measurements. validation/README.md defines them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import as_file, files
from math import isqrt
from typing import Any

from l2sim.errors import InputError, unknown
from l2sim.files.tables import Row, read_table
from l2sim.files.text import PathLike, parse_toml
from l2sim.hardware import load_soc
from l2sim.hardware.soc import MAX_CORES
from l2sim.readers.measurements import RATIO_COLUMNS, CopyTest, Measurement, measured_in, rows_of
from l2sim.schedules.families import parse_schedule
from l2sim.settings.presets import FORMAT_VERSION
from l2sim.settings.values import choice, integer, optional
from l2sim.workload import DEFAULT_KERNEL, EXTENT, Gemm, Kernel, ceil_div, load_kernel

HEADERS = (("source_id", "m", "n", "k", "schedule"), ("source_id", "experiment"))

_INTEGERS = (
    *("cores", "m", "n", "k", "tile_m", "tile_n", "tile_k_l1", "tile_k_l0"),
    *("working_set_bytes", "bytes_moved", "transfer_bytes"),
)
_DECIMALS = ("time_us", "tflops", "gb_per_s", "l2_hit_rate", *RATIO_COLUMNS)
_TEXTS = (
    *("source_id", "soc", "dtype_in", "dtype_out", "b_layout", "schedule", "schedule_params", "l2_state"),
    *("path", "experiment", "params", "read_from", "note"),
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
    "spmd_static": ("spmd", _SPMD_WORDS),
    "l2_blocks_diagonal": ("l2-split", {}),
    "cutlass_swizzle": ("cutlass", {"max_swizzle": "max_swizzle", "raster": "raster"}),
}
_ORDER_WORDS = ("count", "window", "tail_split", "max_swizzle", "raster", "m_parts", "n_parts", *_SPMD_WORDS)
_REMARKS = ("kernel", "sync", "run", "case", "sweep", "const_tiling", "cores", "budget")
_WORDS = (*_KERNEL_SWITCHES, *_KERNEL_NUMBERS, "k_l1_a", *_ORDER_WORDS, "grid unknown", *_REMARKS)
_START = choice("cold", "warm", "rotating", aliases={"unknown": "cold"})
_BYTES = integer(1, 2**40)
_COPIED_BYTES = 2  # the copy tests are all fp16
_MAX_COPIES = 2**18


@dataclass(frozen=True)
class Source:
    """An entry of validation/sources.toml."""

    kernel: str = DEFAULT_KERNEL
    kernels: Mapping[str, str] = field(default_factory=dict)
    board: str = ""
    cores: int | None = None
    cores_are_known: bool = False
    caveat: str = ""


@cache
def _stored() -> dict[str, Any]:
    text = (files("l2sim_validation") / "sources.toml").read_text(encoding="utf-8")
    return parse_toml(text, "sources", FORMAT_VERSION)


def bundled_measurements() -> list[Measurement]:
    measurements = []
    for entry in sorted((files("l2sim_validation") / "published").iterdir(), key=lambda entry: entry.name):
        with as_file(entry) as path:
            measurements += read_published(path)
    return measurements


def read_published(path: PathLike) -> list[Measurement]:
    table = read_table(path, *HEADERS, decimals=_DECIMALS, integers=_INTEGERS)
    table.other_columns([*_TEXTS, *_INTEGERS, *_DECIMALS])
    return [_measurement(row) for row in rows_of(table)]


def _measurement(row: Row) -> Measurement:
    with row.located():
        cells = row.filled()
        measured = replace(measured_in(row, "l2_hit_rate"), source=row["source_id"])
    try:
        return _described(measured, cells)
    except InputError as error:
        return replace(measured, reason=str(error))


def _described(measured: Measurement, cells: dict[str, str]) -> Measurement:
    source = Source(**_stored()["sources"].get(measured.source.lower(), {}))
    cores = optional(integer(1, MAX_CORES)).parse("cores", cells.get("cores", source.cores))
    chips = {wording.lower(): preset for wording, preset in _stored()["chips"].items()}
    named = cells.get("soc", "").lower()
    soc = chips.get(f"{named}/{cores}") or chips.get(named) or load_soc(cells["soc"]).name
    board = f"{source.board or measured.source.lower()}-{soc}"
    if "experiment" in cells:
        test = _copy_test(cells, cores or load_soc(soc).cores)
        return replace(measured, copy_test=test, soc=soc, board=board)
    measured = _with_gemm(replace(measured, soc=soc, board=board), cells, source, cores)
    if "m" not in cells:
        return replace(measured, reason="M is not stated; the hit rate and pipe ratios are for M = N")
    return replace(measured, left_out=_why_left_out(cells, source))


def _why_left_out(cells: dict[str, str], source: Source) -> str | None:
    note = cells.get("note", "").lower()
    reasons = {
        "the source contradicts itself": "doubtful" in note,
        "probably bound by the host's launch rate": "host-launch bound" in note,
        source.caveat: bool(source.caveat),
        "the number of blocks is not stated": not (
            "cores" in cells or source.cores_are_known or "m_parts" in cells.get("schedule_params", "")
        ),
        "the depth of an L1 panel is not stated": "tile_k_l1" not in cells,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _words(text: str) -> dict[str, str]:
    pairs = (word.lower().partition("=") for word in text.split(";") if word.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _with_gemm(
    measured: Measurement, cells: dict[str, str], source: Source, cores: int | None
) -> Measurement:
    order = cells.get("schedule", "").lower()
    if order == "vendor":
        raise InputError("the vendor library's tiling is unknown")
    words = _words(cells.get("schedule_params", ""))
    for word in words.keys() - set(_WORDS):
        raise unknown("word in schedule_params", word, _WORDS)
    if "grid unknown" in words:
        raise InputError("the division of the output among the cores is not stated")
    columns = {"m": "m" if "m" in cells else "n", "n": "n", "k": "k", "dtype": "dtype_in"}
    columns |= {"out_dtype": "dtype_out", "b_layout": "b_layout"}
    gemm = Gemm.from_keys({key: cells[column] for key, column in columns.items() if column in cells})
    said = {order, *(f"{key}={value}" for key, value in words.items())}
    presets = [source.kernel, *(preset for word, preset in source.kernels.items() if word in said)]
    return replace(
        measured,
        gemm=gemm,
        kernel=_kernel(load_kernel(presets[-1], block_dim=cores), cells, words),
        schedule=str(parse_schedule(_schedule_text(order, words, gemm))),
        start=_START.parse("l2_state", cells.get("l2_state", "unknown")),
        run=words.get("run", ""),
    )


def _kernel(preset: Kernel, cells: dict[str, str], words: dict[str, str]) -> Kernel:
    if not {"tile_m", "tile_n"} <= cells.keys():
        raise InputError("the tile is not stated")
    depth = EXTENT.parse("tile_k_l1", cells.get("tile_k_l1") or words.get("k_l1_a") or preset.tile_k)
    a_depth_ratio, rest = divmod(EXTENT.parse("k_l1_a", words.get("k_l1_a", depth)), depth)
    if rest:
        raise InputError(f"k_l1_a is {words['k_l1_a']}; it must be a multiple of tile_k_l1, {depth}")
    changes: dict[str, object] = {word: True for word in _KERNEL_SWITCHES if word in words}
    changes |= {key: words[word] for word, key in _KERNEL_NUMBERS.items() if word in words}
    return preset.replace(
        tile=(cells["tile_m"], cells["tile_n"], depth),
        l0_depth=cells.get("tile_k_l0", preset.l0_depth),
        a_depth_ratio=a_depth_ratio,
        **changes,
    )


def _schedule_text(order: str, words: dict[str, str], gemm: Gemm) -> str:
    """The row's order, in the words of `--schedule`."""
    for axis, extent in (("m", gemm.m), ("n", gemm.n)):
        if f"{axis}_parts" in words:
            parts = EXTENT.parse(f"{axis}_parts", words[f"{axis}_parts"])
            words = {f"single_{axis}": str(ceil_div(extent, parts)), **words}
    family, keys = _ORDERS[choice(*_ORDERS).parse("schedule", order)]
    settings = [f"{key}={words[word]}" for word, key in keys.items() if word in words]
    if family == "aswt" and "tail_split" not in words:
        settings += ["split_m=1", "split_n=1"]
    return f"{family}:{','.join(settings)}"


def _copy_test(cells: dict[str, str], cores: int) -> CopyTest:
    if cells.get("path", "").upper() != "GM->L1":
        raise InputError("only the cube cores' copies into L1 are modelled")
    if cells["experiment"].lower() not in ("stream_once", "reread_4x"):
        raise InputError("the shape of the matrix is not stated")
    words = _words(cells.get("params", ""))
    size_bytes = _BYTES.parse("working_set_bytes", cells.get("working_set_bytes"))
    slices = EXTENT.parse("column_slices", words.get("column_slices", 1))
    square_pitch = isqrt(size_bytes * slices // _COPIED_BYTES) * _COPIED_BYTES
    pitch = _BYTES.parse("row_pitch_bytes", words.get("row_pitch_bytes", square_pitch))
    sides = words.get("tile", "").partition("x")
    rows, columns = (EXTENT.parse("a side of the tile", side) for side in sides[::2])
    passes = _BYTES.parse("bytes_moved", cells.get("bytes_moved")) // (size_bytes * slices)
    test = CopyTest(cores, size_bytes * slices // pitch, pitch, rows, columns * _COPIED_BYTES, slices, passes)
    copies = passes * test.rows * slices * ceil_div(pitch // slices, test.tile_row_bytes) // rows
    if not (0 < copies <= _MAX_COPIES and cores <= test.rows):
        raise InputError(f"the test makes {copies:,} copies; it must make from 1 to {_MAX_COPIES:,}")
    return test
