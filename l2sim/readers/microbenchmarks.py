"""The published microbenchmarks' rows, as copy tests. validation/README.md says what is assumed of each."""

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
_STRIP_OF_B = 4096  # rows that a core walks down, where the number of copies is not stated
# For each primitive: its route, and the length of a row, unless a copy is all one row.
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
    """The words of "a=1;b", each with its value, in lower case."""
    pairs = (word.lower().partition("=") for word in text.split(";") if word.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}


def extents(cells: Cells, *keys: str) -> list[int]:
    return [EXTENT.parse(key, cells.get(key)) for key in keys]


def _element_bytes(cells: Cells) -> int:
    return _ELEMENT_BYTES[choice(*_ELEMENT_BYTES).parse("dtype", cells.get("dtype"))]


def experiment(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """A row that names a `path` and an `experiment`."""
    if cells.get("path", "").upper() != "GM->L1":
        raise InputError("only the cube cores' copies into L1 are modelled")
    name, words = cells.get("experiment", "").lower(), words_in(cells.get("params", ""))
    size_bytes = _BYTES.parse("working_set_bytes", cells.get("working_set_bytes"))
    if name in ("stream_once", "reread_4x"):
        return replace(measured, copy_test=_bands(cells, words, cores, size_bytes))
    test: CopyTest
    if name == "capacity_sweep":
        copy_bytes = _BYTES.parse("transfer_bytes", cells.get("transfer_bytes"))
        test = _own_ranges(cores, size_bytes // cores // copy_bytes, copy_bytes, "nd->nz", 1024)
    elif name in ("row_pitch", "row_pitch_a_and_b"):
        test = _pitched(words, cores, size_bytes)
    else:
        raise InputError("the shape of the matrix is not stated")
    return replace(measured, copy_test=test, start="warm")


def _bands(cells: Cells, words: Cells, cores: int, size_bytes: int) -> Bands:
    element_bytes = _ELEMENT_BYTES["fp16"]
    slices = EXTENT.parse("column_slices", words.get("column_slices", 1))
    square_pitch = isqrt(size_bytes * slices // element_bytes) * element_bytes
    pitch = _BYTES.parse("row_pitch_bytes", words.get("row_pitch_bytes", square_pitch))
    sides = words.get("tile", "").partition("x")
    rows, columns = (EXTENT.parse("a side of the tile", side) for side in sides[::2])
    return Bands(
        cores=cores,
        pitch_bytes=pitch,
        rows=size_bytes * slices // pitch,
        tile_rows=rows,
        tile_row_bytes=columns * element_bytes,
        slices=slices,
        passes=_BYTES.parse("bytes_moved", cells.get("bytes_moved")) // (size_bytes * slices),
    )


def _own_ranges(cores: int, steps: int, copy_bytes: int, route: str, row_bytes: int | None) -> Strips:
    """Each core goes once through a contiguous range of its own."""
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


def _pitched(words: Cells, cores: int, size_bytes: int) -> GemmLoads:
    """Strips of an fp32 A in copies of 128 x 256. Where there is a B, all of it goes with each strip."""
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


def slope(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """A row that gives the time of one more copy. Copies of A go along its rows, and those of B go down."""
    rows, row_bytes, pitch = extents(cells, "rows", "row_bytes", "pitch_bytes")
    if pitch < row_bytes:
        raise InputError(f"pitch_bytes is {pitch}; it must be at least row_bytes, {row_bytes}")
    if choice("a", "b").parse("operand", cells.get("operand")) == "a":
        step_bytes, strip_bytes, steps = row_bytes, rows * pitch, pitch // row_bytes
        steps = min(steps, EXTENT.parse("copies_hi", cells.get("copies_hi", steps)))
    else:
        step_bytes, strip_bytes = rows * pitch, row_bytes
        steps = EXTENT.parse("copies_hi", cells.get("copies_hi", _STRIP_OF_B // rows))
    test = Strips(
        cores=cores,
        pitch_bytes=pitch,
        rows=rows,
        row_bytes=row_bytes,
        steps=steps,
        step_bytes=step_bytes,
        strips=_strips(cells.get("sharing", "").lower(), cores),
        strip_bytes=strip_bytes,
    )
    return replace(
        measured,
        copy_test=test,
        start="warm",
        time_us=steps * TIME.parse("us_per_copy", cells.get("us_per_copy")),
        excludes_launch=True,
        run=cells.get("source_id", ""),
        left_out=_SLOW_ROWS if row_bytes == pitch == _SLOW_ROW_BYTES else None,
    )


def _strips(sharing: str, cores: int) -> int:
    if "same addresses" in sharing:
        return 1
    if "per core" in sharing:
        return cores
    if count := re.search(r"\d+", sharing):
        panels: int = EXTENT.parse("the number of panels", count[0])
        return panels
    raise InputError("which cores share their addresses is not stated")


def replayed_loads(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """A row that times a GEMM's loads, and an empty launch beside them."""
    m, n, k, tile_m, tile_n, a_depth, b_depth = extents(
        cells, "m", "n", "k", "tile_m", "tile_n", "k_l1_a", "k_l1_b"
    )
    # With as many cores as four rows have tiles, the two orders are one.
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
    return _less_launch(replace(measured, copy_test=test, start="warm"), cells)


def _less_launch(measured: Measurement, cells: Cells) -> Measurement:
    net_us = (measured.time_us or 0) - TIME.parse("empty_launch_us", cells.get("empty_launch_us"))
    return replace(measured, time_us=TIME.parse("time_us less empty_launch_us", net_us), excludes_launch=True)


def primitive(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """A row that times a whole launch of a few small operations."""
    kind = cells.get("kind", "").lower()
    if kind not in _PRIMITIVES:
        raise InputError("only primitives that move data are simulated")
    steps, copy_bytes = extents(cells, "operations_per_core", "bytes_per_operation")
    test = _own_ranges(cores, steps, copy_bytes, *_PRIMITIVES[kind])
    measured = replace(measured, copy_test=test, start="warm")
    return _less_launch(measured, cells) if "empty_launch_us" in cells else measured


def scan(measured: Measurement, cells: Cells, cores: int) -> Measurement:
    """A row that counts how often a buffer came from memory in several passes, from a cold L2."""
    footprint_mib, passes, chunk_bytes = extents(cells, "footprint_mib", "passes", "chunk_bytes")
    test = Scan(
        cores=cores,
        pitch_bytes=chunk_bytes,
        chunks=footprint_mib * 2**20 // chunk_bytes,
        passes=passes,
        **_SCANS[choice(*_SCANS).parse("pattern", cells.get("pattern"))],
    )
    footprints = number(0, 1e6).parse("footprints_read", cells.get("footprints_read"))
    return replace(measured, copy_test=test, memory_read_bytes=footprints * test.distinct_bytes)
