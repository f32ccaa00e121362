"""Read files that have the columns of the published measurements, and load the ones that l2sim bundles.

These files keep each source's figures in the source's terms, so there are several sets of columns. The header
picks a reader from `published_gemms.py` or `microbenchmarks.py`, and `sources.py` adds what the rows leave
unsaid. A user may give any such file to `validate` or `calibrate`. validation/README.md defines the columns.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib.resources import as_file, files
from pathlib import Path

from l2sim.base.errors import InputError
from l2sim.base.files.tables import Row, has_header, read_table
from l2sim.base.files.text import PathLike
from l2sim.base.settings.values import integer, optional
from l2sim.hardware import load_soc
from l2sim.hardware.soc import MAX_CORES
from l2sim.readers import microbenchmarks, published_gemms
from l2sim.readers.measurements import (
    RATIO_COLUMNS,
    Measurement,
    measured_figures,
    read_with_reasons,
    rows_of,
)
from l2sim.readers.microbenchmarks import Cells
from l2sim.readers.sources import credited, on_board, source_named

_INTEGERS = (
    *("cores", "m", "n", "k", "tile_m", "tile_n", "tile_k_l1", "tile_k_l0", "core_m", "core_n", "core_k"),
    *("working_set_bytes", "bytes_moved", "transfer_bytes", "memory_read_bytes"),
    *("rows", "row_bytes", "pitch_bytes", "copies_hi", "busy_cores", "k_l1_a", "k_l1_b"),
    *(
        "operations_per_core",
        "bytes_per_operation",
        "footprint_mib",
        "passes",
        "chunk_bytes",
        *published_gemms.READ_COUNTERS,
    ),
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


# A reader takes what was measured, the row's cells and its number of cores, and adds the work that was run.
_Reader = Callable[[Measurement, Cells, int], Measurement]
_GEMM_HEADER = ("source_id", "m", "n", "k", "schedule")
# Each reader is listed under the columns by which its files are recognised.
_READERS: dict[tuple[str, ...], _Reader] = {
    ("source_id", "family", "core_k"): published_gemms.read_split_k,
    ("source_id", "experiment"): microbenchmarks.read_experiment,
    ("us_per_copy", "pitch_bytes"): microbenchmarks.read_slope,
    ("empty_launch_us", "operands"): microbenchmarks.read_replayed_loads,
    ("operations_per_core", "kind"): microbenchmarks.read_primitive,
    ("footprints_read", "pattern"): microbenchmarks.read_scan,
    published_gemms.READ_COUNTERS: published_gemms.read_counters,
}
HEADERS = (_GEMM_HEADER, *_READERS)


def bundled_measurements() -> list[Measurement]:
    """Return the rows of every file in validation/published, each with its source, origin and board."""
    measurements = []
    for entry in sorted((files("l2sim_validation") / "published").iterdir(), key=lambda entry: entry.name):
        with as_file(entry) as path:
            if has_header(path, *HEADERS):
                measurements += read_published(path)
            else:
                name = Path(entry.name).stem
                rows = read_with_reasons(path, Measurement())
                measurements += (on_board(credited(row, name), name, row.soc or "") for row in rows)
    return measurements


def is_slow(row: Measurement) -> bool:
    """Return whether the row's source takes minutes to simulate."""
    return source_named(row.source).slow


def is_timed_by_host(row: Measurement) -> bool:
    """Return whether the row was timed by events or by the host's clock, and not by the profiler."""
    return source_named(row.source).timed_by_host


def read_published(path: PathLike) -> list[Measurement]:
    """Return every row of a file with one of the `HEADERS`. One that cannot be simulated has a `reason`."""
    table = read_table(path, *HEADERS, decimals=_DECIMALS, integers=_INTEGERS)
    header = next(header for header in HEADERS if set(header) <= table.positions.keys())
    names_sources = "source_id" in header
    if names_sources:
        table.other_columns([*_TEXTS, *_INTEGERS, *_DECIMALS])
    return [
        _measurement(row, row["source_id"] if names_sources else Path(path).stem, header)
        for row in rows_of(table)
    ]


def _measurement(row: Row, name: str, header: tuple[str, ...]) -> Measurement:
    """Read one row of the source called `name`. A bad figure is an error, but bad work is only a reason."""
    source = source_named(name)
    with row.located():
        cells = row.filled()
        if source.empty_launch_us:
            cells.setdefault("empty_launch_us", str(source.empty_launch_us))
        measured = credited(measured_figures(row, "l2_hit_rate"), name)
    try:
        stated_cores = cells.get("cores") or cells.get("busy_cores") or source.cores
        cores = optional(integer(1, MAX_CORES)).parse("cores", stated_cores)
        placed = on_board(measured, name, cells.get("soc", ""), cores)
        if header == _GEMM_HEADER:
            return published_gemms.read_gemm(placed, cells, source, cores)
        return _READERS[header](placed, cells, cores or load_soc(str(placed.soc)).cores)
    except InputError as error:
        return replace(measured, reason=str(error))
