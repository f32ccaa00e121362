"""Read the rows of published microbenchmarks, and give each the CopyTest that its source ran.

Each `read_...` function serves one set of columns, and `published.py` picks it by the file's header. It takes
what was measured, the row's cells and the number of cores, and returns the Measurement with its work. It
raises InputError if the row cannot be simulated. validation/README.md lists what each assumes.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import isqrt
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.settings.values import choice, integer, number
from l2sim.problems import EXTENT
from l2sim.readers.copy_tests import Bands, CopyTest, GemmLoads, Scan, Strips
from l2sim.readers.measurements import TIME, Measurement

Cells = Mapping[str, str]

_BYTES = integer(1, 2**40)
_ELEMENT_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4}
_OPERANDS = {"a": "a", "b": "b", "a+b": "ab"}
_SLOW_ROW_BYTES = 32
_SLOW_ROWS = "contiguous rows of 32 B are 50 times slower than others, for no known reason"
_USUAL_B_STRIP_ROWS = 4096  # A core walks down so many rows if the number of copies is not stated.
# Each primitive has a route, and the bytes in a row of its copies. None means that a copy is a single row.
_PRIMITIVES = {
    "gm_to_l1_flat": ("plain", None),
    "gm_to_l1_nd2nz_256b_rows": ("nd->nz", 256),
    "fixpipe_fp16_256b_rows": ("fixpipe", 256),
}
_SCANS: dict[str, dict[str, Any]] = {
    "own": {},
    "own_back": {"turns": True},
    "handed_on": {"shift": 37},
    "shared": {"shared": True},
    "shared_back": {"shared": True, "turns": True},
    "written": {"writes_first": True},
}


def words_in(text: str) -> dict[str, str]:
    """Split "Count=5;preload" into {"count": "5", "preload": ""}."""
    pairs = (word.lower().partition("=") for word in text.split(";") if word.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}


def extents(cells: Cells, *keys: str) -> list[int]:
    """Return the cells of these columns as sizes, or raise InputError if one is missing or invalid."""
    return [EXTENT.parse(key, cells.get(key)) for key in keys]


def _element_bytes(cells: Cells) -> int:
    return _ELEMENT_BYTES[choice(*_ELEMENT_BYTES).parse("dtype", cells.get("dtype"))]


def read_experiment(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """Read a row that names a `path` and an `experiment`, as in devkit_datacopy.csv and streams.csv."""
    if cells.get("path", "").upper() != "GM->L1":
        raise InputError("only the cube cores' copies into L1 are modelled")
    name, words = cells.get("experiment", "").lower(), words_in(cells.get("params", ""))
    size_bytes = _BYTES.parse("working_set_bytes", cells.get("working_set_bytes"))
    if name in ("stream_once", "reread_4x"):
        return replace(measured, work=_bands(cells, words, cores, size_bytes))
    test: CopyTest
    if name == "capacity_sweep":
        copy_bytes = _BYTES.parse("transfer_bytes", cells.get("transfer_bytes"))
        test = _private_ranges(cores, size_bytes // cores // copy_bytes, copy_bytes, "nd->nz", 1024)
    elif name in ("row_pitch", "row_pitch_a_and_b"):
        test = _pitched_loads(words, cores, size_bytes)
    else:
        raise InputError("the shape of the matrix is not stated")
    return replace(measured, work=test, start="warm")


def _bands(cells: Cells, words: Cells, cores: int, size_bytes: int) -> Bands:
    """Build the test of Huawei's data_copy example. The matrix is fp16, and square if it has no pitch."""
    element_bytes = _ELEMENT_BYTES["fp16"]
    slices = EXTENT.parse("column_slices", words.get("column_slices", 1))
    square_pitch = isqrt(size_bytes * slices // element_bytes) * element_bytes
    pitch_bytes = _BYTES.parse("row_pitch_bytes", words.get("row_pitch_bytes", square_pitch))
    height, _, width = words.get("tile", "").partition("x")
    rows, columns = (EXTENT.parse("a side of the tile", side) for side in (height, width))
    return Bands(
        cores=cores,
        pitch_bytes=pitch_bytes,
        rows=size_bytes * slices // pitch_bytes,
        tile_rows=rows,
        tile_row_bytes=columns * element_bytes,
        slices=slices,
        passes=_BYTES.parse("bytes_moved", cells.get("bytes_moved")) // (size_bytes * slices),
    )


def _private_ranges(cores: int, steps: int, copy_bytes: int, route: str, row_bytes: int | None) -> Strips:
    """Build a test in which each core goes once through a contiguous range that no other core touches."""
    row_bytes = row_bytes or copy_bytes
    if copy_bytes % row_bytes:
        raise InputError(f"a copy is {copy_bytes} B; it must be whole rows of {row_bytes} B")
    return Strips(
        cores=cores,
        pitch_bytes=row_bytes,
        route=route,
        rows=copy_bytes // row_bytes,
        row_bytes=row_bytes,
        steps=steps,
        step_bytes=copy_bytes,
        strips=cores,
        strip_bytes=steps * copy_bytes,
        writes=route == "fixpipe",
    )


def _pitched_loads(words: Cells, cores: int, size_bytes: int) -> GemmLoads:
    """Build a test that loads strips of an fp32 A in copies of 128 x 256.

    If the row gives an N, all of B is loaded with each strip. Otherwise A has 2560 rows, and `size_bytes`
    gives K.
    """
    has_b, element_bytes = "n" in words, _ELEMENT_BYTES["fp32"]
    m, n, k = extents(words, "m", "n", "k") if has_b else (2560, 256, size_bytes // 2560 // element_bytes)
    return GemmLoads(
        cores=cores,
        pitch_bytes=1024 * EXTENT.parse("pitch_kib", words.get("pitch_kib")),
        route=words.get("route", ""),
        m=m,
        n=n,
        k=k,
        element_bytes=element_bytes,
        tile_m=128,
        tile_n=n,
        a_depth=256,
        b_depth=128,
        b_width=256,
        operands="ab" if has_b else "a",
    )


def read_slope(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """Read a row that gives the time of one more copy, as in loads_910b3.csv.

    Successive copies of A go along its rows, and those of B go down its columns. The time is that of one copy
    multiplied by the number of copies, so it has no launch in it.
    """
    rows, row_bytes, pitch_bytes = extents(cells, "rows", "row_bytes", "pitch_bytes")
    if pitch_bytes < row_bytes:
        raise InputError(f"pitch_bytes is {pitch_bytes}; it must be at least row_bytes, {row_bytes}")
    if choice("a", "b").parse("operand", cells.get("operand")) == "a":
        step_bytes, strip_bytes, steps = row_bytes, rows * pitch_bytes, pitch_bytes // row_bytes
        steps = min(steps, EXTENT.parse("copies_hi", cells.get("copies_hi", steps)))
    else:
        step_bytes, strip_bytes = rows * pitch_bytes, row_bytes
        steps = EXTENT.parse("copies_hi", cells.get("copies_hi", _USUAL_B_STRIP_ROWS // rows))
    test = Strips(
        cores=cores,
        pitch_bytes=pitch_bytes,
        rows=rows,
        row_bytes=row_bytes,
        steps=steps,
        step_bytes=step_bytes,
        strips=_count_strips(cells.get("sharing", "").lower(), cores),
        strip_bytes=strip_bytes,
    )
    return replace(
        measured,
        work=test,
        start="warm",
        time_us=steps * TIME.parse("us_per_copy", cells.get("us_per_copy")),
        excludes_launch=True,
        run=cells.get("source_id", ""),
        left_out=_SLOW_ROWS if row_bytes == pitch_bytes == _SLOW_ROW_BYTES else None,
    )


def _count_strips(sharing: str, cores: int) -> int:
    """Return how many distinct strips the cores read, from the source's prose on what they share."""
    if "same addresses" in sharing:
        return 1
    if "per core" in sharing:
        return cores
    if count := re.search(r"\d+", sharing):
        panels: int = EXTENT.parse("the number of panels", count[0])
        return panels
    raise InputError("which cores share their addresses is not stated")


def read_replayed_loads(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """Read a row that times a GEMM's loads and an empty launch, as in load_replay_910b3.csv."""
    m, n, k, tile_m, tile_n, a_depth, b_depth = extents(
        cells, "m", "n", "k", "tile_m", "tile_n", "k_l1_a", "k_l1_b"
    )
    # The source's other order, four rows at a time, is row-major too if one wave covers those rows.
    if cells.get("order") != "row_major" and cores != 4 * (n // tile_n):
        raise InputError("only tiles taken row by row are replayed")
    test = GemmLoads(
        cores=cores,
        pitch_bytes=k * _element_bytes(cells),
        m=m,
        n=n,
        k=k,
        element_bytes=_element_bytes(cells),
        tile_m=tile_m,
        tile_n=tile_n,
        a_depth=a_depth,
        b_depth=b_depth,
        b_width=tile_n,
        operands=_OPERANDS[choice(*_OPERANDS).parse("operands", cells.get("operands"))],
    )
    return _minus_empty_launch(replace(measured, work=test, start="warm"), cells)


def _minus_empty_launch(measured: Measurement, cells: Cells) -> Measurement:
    net_us = (measured.time_us or 0) - TIME.parse("empty_launch_us", cells.get("empty_launch_us"))
    return replace(measured, time_us=TIME.parse("time_us less empty_launch_us", net_us), excludes_launch=True)


def read_primitive(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """Read a row that times a whole launch of a few small operations, as in primitives_910b3.csv."""
    kind = cells.get("kind", "").lower()
    if kind not in _PRIMITIVES:
        raise InputError("only primitives that move data are simulated")
    steps, copy_bytes = extents(cells, "operations_per_core", "bytes_per_operation")
    test = _private_ranges(cores, steps, copy_bytes, *_PRIMITIVES[kind])
    measured = replace(measured, work=test, start="warm")
    return _minus_empty_launch(measured, cells) if "empty_launch_us" in cells else measured


def read_scan(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """Read a row of passes over a buffer from a cold L2, as in nvidia_h100_scans.csv.

    The row counts what came from memory, as a multiple of the buffer's size.
    """
    footprint_mib, passes, chunk_bytes = extents(cells, "footprint_mib", "passes", "chunk_bytes")
    test = Scan(
        cores=cores,
        pitch_bytes=chunk_bytes,
        chunks=footprint_mib * 2**20 // chunk_bytes,
        passes=passes,
        **_SCANS[choice(*_SCANS).parse("pattern", cells.get("pattern"))],
    )
    footprints = number(0, 1e6).parse("footprints_read", cells.get("footprints_read"))
    return replace(measured, work=test, memory_read_bytes=footprints * test.distinct_bytes)
