"""One timed launch, and the plain CSV that holds a list of them. docs/calibration.md has the format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from l2sim.errors import InputError
from l2sim.files.tables import Row, Table, read_table, write_table
from l2sim.files.text import PathLike, as_path, check_format
from l2sim.results import PIPES
from l2sim.running.model import START
from l2sim.schedules.bands import NGroup
from l2sim.settings.presets import bundled
from l2sim.settings.values import integer, number, optional
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, Kernel, KernelLike, load_kernel

FORMAT_VERSION = 1
MAX_MEASUREMENTS = 100_000
HEADERS = (("m", "n", "k"), ("group_rows", "n", "k"), ("m", "n", "group_depths"))
RATIO_COLUMNS = {f"{pipe}_ratio": pipe for pipe in PIPES}
TIME = number(1e-3, 1e12)
SHARE = number(0, 1)

_US_PER_UNIT = {"time_us": 1, "time_ms": 1e3}
_KERNEL_COLUMNS = {"tile": "tile"} | {f"kernel_{key}": key for key in Kernel.settings()}
_KNOWN = (
    *("format", "soc", *Gemm.settings(), "kernel", *_KERNEL_COLUMNS, "schedule", "width", "start"),
    *(*_US_PER_UNIT, "l2_read_hit_rate", *RATIO_COLUMNS),
)
_ALIASES = {
    "swizzle_count_n": "width",
    "swizzlecountn": "width",
    "measured_us": "time_us",
    **{key: f"kernel_{key}" for key in Kernel.settings() if key != "name"},
}


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """`soc` is a name or a path, and is empty if the file does not say. `time_us` is None until timed."""

    gemm: Gemm
    kernel: Kernel
    schedule: str
    start: str = "cold"
    soc: str = ""
    time_us: float | None = None
    l2_read_hit_rate: float | None = None
    pipe_ratios: Mapping[str, float] = field(default_factory=dict)
    labels: Mapping[str, object] = field(default_factory=dict)


def read_measurements(
    path: PathLike, kernel: KernelLike = DEFAULT_KERNEL, start: str = "cold"
) -> list[Measurement]:
    """Every row of a plain file. `kernel` and `start` serve the rows that name none."""
    measurements = []
    for row in rows_of(plain_table(path)):
        with row.located():
            measurements.append(measurement_of(row, kernel, start))
    return measurements


def plain_table(path: PathLike) -> Table:
    decimals = [*_US_PER_UNIT, "l2_read_hit_rate", *RATIO_COLUMNS, "kernel_sync_cycles"]
    integers = ["format", "m", "n", "k", "lda", "ldb", "ldc", "batch", "alignment", "width"]
    table = read_table(path, *HEADERS, aliases=_ALIASES, decimals=decimals, integers=integers)
    table.other_columns(_KNOWN)
    if len(_US_PER_UNIT.keys() & table.positions.keys()) != 1:
        raise InputError(
            f"{path}, line {table.line}: the header needs one column of times, time_us or time_ms"
        )
    return table


def rows_of(table: Table) -> list[Row]:
    rows = []
    for row in table:
        rows.append(row)
        if len(rows) > MAX_MEASUREMENTS:
            raise InputError(f"{table.path} has more than {MAX_MEASUREMENTS:,} rows, which is the limit")
    if not rows:
        raise InputError(f"{table.path} has a header but no rows")
    return rows


def measurement_of(row: Row, kernel: KernelLike, start: str, schedule: str = NGroup.family) -> Measurement:
    cells, folder = row.filled(), Path(row.table.path).parent
    check_format(integer(1, 2**31).parse("format", cells.get("format", 1)), FORMAT_VERSION)
    schedule = cells.get("schedule", NGroup.family if "width" in cells else schedule)
    if "width" in cells and "width=" not in schedule:
        schedule += f"{',' if ':' in schedule else ':'}width={cells['width']}"
    elif "width" in cells and f"width={cells['width']}," not in f"{schedule},":
        raise InputError(f"width is {cells['width']}, but schedule is {schedule}; they must agree")
    changes = {key: cells[column] for column, key in _KERNEL_COLUMNS.items() if column in cells}
    times = (TIME.parse(name, cells[name]) * scale for name, scale in _US_PER_UNIT.items() if name in cells)
    return Measurement(
        gemm=Gemm.from_keys({key: cells[key] for key in Gemm.settings() if key in cells}),
        kernel=load_kernel(_beside(folder, cells["kernel"]) if "kernel" in cells else kernel, **changes),
        schedule=schedule,
        start=START.parse("start", cells.get("start", start)),
        soc=_beside(folder, cells.get("soc", "")),
        time_us=next(times, None),
        l2_read_hit_rate=optional(SHARE).parse("l2_read_hit_rate", cells.get("l2_read_hit_rate")),
        pipe_ratios=pipe_ratios_of(cells),
        labels={column: text for column, text in cells.items() if column not in _KNOWN},
    )


def pipe_ratios_of(cells: Mapping[str, str]) -> dict[str, float]:
    return {pipe: SHARE.parse(name, cells[name]) for name, pipe in RATIO_COLUMNS.items() if name in cells}


def _beside(folder: Path, name: str) -> str:
    """A file that a row names is found beside the table, wherever the command is run."""
    return str(folder / as_path(name)) if name.lower().endswith((".toml", ".ini")) else name


def write_measurements(path: PathLike, measurements: Iterable[Measurement]) -> None:
    """Write the whole file, or nothing. A `soc` that is a file should be relative to the file's folder."""
    rows = [_cells_of(one) for one in measurements]
    used = dict.fromkeys(column for row in rows for column in row)
    known = {column.replace(".", "_"): column for column in used}
    columns = [known[column] for column in _KNOWN if column in known]
    write_table(path, rows, columns + [column for column in used if column not in columns])


def _cells_of(one: Measurement) -> dict[str, object]:
    gemm, usual = one.gemm.to_dict(), Gemm(m=1, n=1, k=1).to_dict()
    derived = {"m": one.gemm.group_rows, "k": one.gemm.group_depths}
    cells: dict[str, object] = {"format": FORMAT_VERSION, "soc": one.soc}
    cells |= {key: None if derived.get(key) else gemm[key] for key in ("m", "n", "k", "dtype")}
    cells |= {key: value for key, value in gemm.items() if key not in cells and value != usual[key]}
    preset = load_kernel(one.kernel.name if one.kernel.name in bundled("kernels") else DEFAULT_KERNEL)
    cells |= {"kernel": preset.name, "tile": one.kernel.tile}
    inherited = preset.replace(tile=one.kernel.tile).to_dict()
    cells |= {
        f"kernel.{key}": "none" if value in (None, ()) else value
        for key, value in one.kernel.to_dict().items()
        if value != inherited[key]
    }
    cells |= {"schedule": one.schedule, "start": one.start, "time_us": one.time_us}
    if one.l2_read_hit_rate is not None:
        cells["l2_read_hit_rate"] = one.l2_read_hit_rate
    return cells | {f"{pipe}_ratio": ratio for pipe, ratio in one.pipe_ratios.items()} | dict(one.labels)
