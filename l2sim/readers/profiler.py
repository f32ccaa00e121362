"""Read the output of Ascend's profilers, and of the tools that keep tables of kernels' times.

msprof's op_summary_*.csv and torch_npu's kernel_details.csv have a row for each launch. `msprof op` writes
a folder for one launch, with a file for each group of metrics and a row for each core. msmodeling's
database has a file for each operator, and a row for each shape. mstuner has a row for each tiling.

A kernel is read if its operator has "matmul" or "gemm" in it, or if it was launched directly on the cube with
no shapes recorded. cann_operators.py tells CANN's matmuls from a user's kernels, and operands.py finds the
GEMM in the recorded shapes. The other figures are found as follows:

- The time is the task's duration, which includes the dispatch.
- A pipe's ratio is its busy time over the core's time.
- The read hit rate is hits over hits and misses, summed over both read ports and all the cube cores. On a
  950, victims count as misses. The profiler's total hit rate adds reads to writes of another size, so it is
  not used.
- The bytes from memory come from the read misses, on A2 and A3. Reads that bypass L2 have no counter, so for
  such a kernel the bytes are too low. Memory.csv is not used, because its "main memory" includes hits in L2.
- The clock is Current Freq, or else the cycles over the core's time and the number of blocks.

A row is skipped, with its line and the cause, if its counters are corrupt, its shapes disagree, A and B
differ in type, it ran on the vector cores alone, or it is fused with communication or an activation.

Public profiles up to CANN 9.0 have been read. These forms follow Huawei's documents and source alone, with no
real file to test them: GemmV2, GemmV3, GroupedMatmulAdd, a scaled or split TransposeBatchMatMul, block-scaled
types, L2 counters in op_summary, the counters of the 950 and the 310P, and `msprof op` folders with several
launches. The same holds for the columns of msmodeling's replay.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.files.tables import Row, has_header, read_table
from l2sim.base.files.text import PathLike, as_path, located
from l2sim.base.settings.values import Kind, number
from l2sim.problems import Gemm, ceil_div
from l2sim.problems.named_shapes import Skipped
from l2sim.readers.cann_operators import gemm_of_tensors, is_fused, is_vendor, operator_in
from l2sim.readers.measurements import Measurement
from l2sim.readers.msmodeling import database_table, is_database, timing_of
from l2sim.readers.mstuner import MSTUNER_MARK, mstuner_measurement, mstuner_table
from l2sim.running.results import PIPES

MAX_FOLDERS = 20_000
PROFILE, MSTUNER = "profile", "mstuner"

_BASIC_INFO = "opbasicinfo"
_FILE_KINDS = (_BASIC_INFO, "kernel_details", "op_summary")  # These are in order of preference.
_EXPECTED_FILES = "op_summary*.csv, kernel_details.csv, OpBasicInfo*.csv or a database's MatMulV2.csv"
_SUMMARY_HEADER = ("name", "type", "duration_us")
_SUMMARY_ALIASES = {
    "op_name": "name",
    "op_type": "type",
    "task_type": "accelerator_core",
    "task_duration_us": "duration_us",
    "block_num": "block_dim",
}
_CORE_HEADER = ("block_id", "sub_block_id")


class _ReadCounters(NamedTuple):
    """The columns in which one kind of chip counts the cube's hits and misses in L2.

    `event_bytes` is the size of one counted read. It is None where no real profile has shown it.
    """

    hits: tuple[str, ...]
    misses: tuple[str, ...]
    event_bytes: int | None


_READ_COUNTERS = (
    _ReadCounters(
        ("aic_r0_read_cache_hit", "aic_r1_read_cache_hit"),
        ("aic_r0_read_cache_miss_allocate", "aic_r1_read_cache_miss_allocate"),
        128,  # This is for A2 and A3. A counted write is 512 B, so reads and writes must not be added.
    ),
    _ReadCounters(("aic_read_local_l2_hit",), ("aic_read_local_l2_miss", "aic_read_local_l2_victim"), None),
    _ReadCounters(
        ("aic_read_close_hit", "aic_read_far_hit"),
        ("aic_read_close_miss", "aic_read_close_victim", "aic_read_far_miss", "aic_read_far_victim"),
        None,
    ),
)
_READ_COLUMNS = tuple(column for group in _READ_COUNTERS for column in group.hits + group.misses)
_PIPE_RATIOS = {pipe: f"aic_{pipe}_ratio" for pipe in PIPES} | {"cube": "aic_mac_ratio"}
_ARITHMETIC_RATIOS = ("aic_mac_fp16_ratio", "aic_mac_int8_ratio")
_PIPE_TIMES = {pipe: f"aic_{pipe}_time_us" for pipe in _PIPE_RATIOS}
_HIT_PERCENT = "aic_l2_cache_hit_rate"  # A 310P gives only this percentage, and no counts.
_TENSOR_COLUMNS = [
    f"{side}_{part}" for side in ("input", "output") for part in ("shapes", "data_types", "formats")
]
_SUMMARY_DECIMALS = ("duration_us", "aicore_time_us", *_PIPE_RATIOS.values(), *_ARITHMETIC_RATIOS)
_OP_DECIMALS = ("task_duration_us", "aic_time_us", _HIT_PERCENT, *_PIPE_TIMES.values())
_INTEGERS = ("block_dim", "current_freq", "aic_total_cycles", "aiv_total_cycles", *_READ_COLUMNS)

_DURATION_US = number(1e-3, 1e10)
_AMOUNT = number(0, 1e19)
_RATIO = number(0, 1.05)
_MISSING = ("", "n/a", "na", "nan", "null", "-")
# A core's time may exceed its task's by this factor, since their clocks differ a little. A corrupt counter is
# out by hundreds of times.
_CORE_TIME_SLACK = 1.5
_VECTOR_ONLY = "it ran on the vector cores alone, and l2sim models the cube"


class Reads(NamedTuple):
    l2_read_hit_rate: float | None = None
    memory_read_bytes: float | None = None


@dataclass(frozen=True, kw_only=True)
class ProfiledKernel(Measurement):
    """One launch of a kernel on the cube, or the medians of several alike.

    Attributes:
        name: The kernel's name in the profile.
        launches: How many launches the figures stand for.
        vendor: Whether it is one of CANN's own matmuls.
        block_dim: The number of blocks that were launched.
        clock_hz: The chip's clock, as the profile states it or as its cycles imply.
        cold: Whether it was timed by `msprof op`, which by default clears L2 first.
        notes: What had to be assumed to get its GEMM.
        form: How it was timed: PROFILE, MSTUNER, or one of the forms in `msmodeling.py`.
    """

    name: str
    time_us: float = field()
    launches: int = 1
    vendor: bool = False
    block_dim: int | None = None
    clock_hz: float | None = None
    cold: bool = False
    notes: tuple[str, ...] = ()
    form: str = PROFILE
    clock_is_stated: bool = field(default=False, repr=False)

    def clock_on(self, cores: int) -> float | None:
        """Return the clock that the counters imply, if the chip has this many cores.

        With more blocks than cores, the blocks take turns, and msprof multiplies a block's time by the number
        of turns.
        """
        if self.clock_is_stated or not (self.clock_hz and self.block_dim):
            return self.clock_hz
        return self.clock_hz * ceil_div(self.block_dim, cores)


_Entry = ProfiledKernel | Skipped | None  # None stands for a launch of a kernel that was not asked for.


@dataclass(frozen=True)
class Profile:
    """The matmuls that a profiler recorded. `other_kernels` counts the launches that are no matmuls.

    `steps` counts the steps of training or inference, on all devices together. It is None if not recorded.
    """

    launches: tuple[ProfiledKernel, ...]
    skipped: tuple[Skipped, ...]
    other_kernels: int
    steps: int | None = None


def is_profile(path: PathLike) -> bool:
    """Return whether this is a profiler's CSV, or a folder that holds one."""
    found = as_path(path)
    if os.path.isdir(found):
        return bool(_files_under(found))
    return os.path.isfile(found) and (
        has_header(found, _SUMMARY_HEADER, _CORE_HEADER, aliases=_SUMMARY_ALIASES)
        or has_header(found, MSTUNER_MARK)
        or is_database(found)
    )


def read_profile(path: PathLike, name: str | None = None) -> Profile:
    """Return the matmuls in a profiler's file or folder, or with `name` the kernels whose names contain it.

    A row that cannot be used is listed in `skipped`. Raises InputError if no row can be used.
    """
    entries: list[_Entry] = []
    steps: set[tuple[Path, str, str]] = set()
    for file in _files(as_path(path)):
        if _is_csv_of(file, _BASIC_INFO):
            entries.append(_read_op_folder(file, name or ""))
        elif is_database(file):
            entries += _read_database(file, name or "")
        elif has_header(file, MSTUNER_MARK):
            entries += _read_mstuner(file, name or "")
        else:
            entries += _read_summary(file, name or "", steps)
    launches = tuple(entry for entry in entries if isinstance(entry, ProfiledKernel))
    skipped = tuple(_fold_alike([entry for entry in entries if isinstance(entry, Skipped)]))
    if launches:
        return Profile(launches, skipped, entries.count(None), len(steps) or None)
    if skipped:
        raise InputError(f"no launch can be used. {skipped[0]}")
    if not entries:
        raise InputError(f"{path} has a header but no rows")
    if name:
        raise InputError(f"{path} has no kernel with {name!r} in its name")
    raise InputError(f"{path} has no matmul among its {len(entries):,} launches; pick a kernel with --name")


def _fold_alike(skipped: list[Skipped]) -> Iterator[Skipped]:
    """Merge the skipped launches of a kernel into one entry if their reasons differ only in numbers."""
    alike = defaultdict(list)
    for entry in skipped:
        alike[entry.name, re.sub(r"[\d.]+", "", entry.reason)].append(entry)
    for first, *rest in alike.values():
        yield Skipped(first.name, f"{first.reason} (and {len(rest):,} more like it)") if rest else first


# These functions find the files.


def _is_csv_of(path: Path, *prefixes: str) -> bool:
    return path.name.lower().startswith(prefixes) and path.suffix.lower() == ".csv"


def _files(path: Path) -> list[Path]:
    if os.path.isdir(path):
        if found := _files_under(path):
            return found
        raise InputError(f"{path} holds no {_EXPECTED_FILES}")
    if os.path.isfile(path) and not _is_csv_of(path, *_FILE_KINDS):
        if has_header(path, _CORE_HEADER):
            # One of `msprof op`'s files of metrics stands for its launch.
            if beside := _siblings(path, _BASIC_INFO):
                return beside
            raise InputError(f"{path} has no duration; it needs the OpBasicInfo.csv that came with it")
        if has_header(path, ("hit_rate", "victim_rate")):
            raise InputError(f"{path} has no times or shapes; give the {_EXPECTED_FILES} that came with it")
    return [path]


def _files_under(folder: Path) -> list[Path]:
    """Return the profiler's files under a folder, but only those of one kind.

    torch_npu keeps msprof's op_summary beside its own kernel_details, and reading both would count each
    launch twice.
    """
    walked = list(islice(os.walk(folder), MAX_FOLDERS + 1))
    if len(walked) > MAX_FOLDERS:
        raise InputError(
            f"{folder} has over {MAX_FOLDERS:,} folders; give the folder that the profiler wrote"
        )
    files = sorted(
        Path(root, name) for root, _, names in walked for name in names if name.lower().endswith(".csv")
    )
    for kind in _FILE_KINDS:
        if found := [file for file in files if _is_csv_of(file, kind)]:
            return found
    return [file for file in files if is_vendor(file.stem.lower()) and is_database(file)]


def _siblings(path: Path, prefix: str) -> list[Path]:
    return sorted(file for file in path.parent.iterdir() if _is_csv_of(file, prefix))


# These functions read cells and counters.


def text_in(row: Row, column: str) -> str:
    """Return the cell without the extra quotes that the profiler adds, or "" if it marks a missing value."""
    text = row.raw(column).strip('"').strip()
    return "" if text.lower() in _MISSING else text


def _number_in(row: Row, column: str, kind: Kind = _AMOUNT) -> float | None:
    return float(kind.parse(column, row[column])) if text_in(row, column) else None


def _total(rows: Sequence[Row], columns: Sequence[str]) -> float:
    return sum(_number_in(row, column) or 0 for row in rows for column in columns)


def reads_in(rows: Sequence[Row]) -> Reads:
    """Return the cube's read hit rate in L2 and its bytes from memory, as far as the rows count them.

    The counts are summed over the rows before they are divided, because single cores differ widely.
    """
    for counters in _READ_COUNTERS:
        if not rows or counters.hits[0] not in rows[0].table.positions:
            continue
        hits, misses = _total(rows, counters.hits), _total(rows, counters.misses)
        if hits + misses:
            return Reads(hits / (hits + misses), counters.event_bytes and misses * counters.event_bytes)
    return Reads()


def _launch(row: Row, name: str, duration_column: str, reads: Reads) -> ProfiledKernel:
    """Return a launch with the figures that every kind of profile records."""
    return ProfiledKernel(
        name=name,
        time_us=_DURATION_US.parse("the duration", row[duration_column]),
        block_dim=int(_number_in(row, "block_dim") or 0) or None,
        **reads._asdict(),
    )


def _or_skipped(row: Row, name: str, read: Callable[[Row], ProfiledKernel]) -> ProfiledKernel | Skipped:
    """Return what `read` makes of the row, or why it could not, so that a bad row does not spoil the file."""
    try:
        with row.located():
            return read(row)
    except InputError as error:
        return Skipped(name, str(error))


# These functions read op_summary and kernel_details, which have a row for each launch.


def _read_summary(path: Path, wanted: str, steps: set[tuple[Path, str, str]]) -> Iterator[_Entry]:
    """Yield a record for each matmul, and None for each other kernel.

    If `wanted` is not empty, the kernels whose names contain it are read instead of the matmuls. Each step
    that is seen is added to `steps`.
    """
    for row in read_table(
        path, _SUMMARY_HEADER, aliases=_SUMMARY_ALIASES, decimals=_SUMMARY_DECIMALS, integers=_INTEGERS
    ):
        if step := text_in(row, "step_id"):
            steps.add((path, row.raw("device_id"), step))
        name = row.raw("name")
        operator = text_in(row, "type").lower() or operator_in(name)
        chosen = wanted.lower() in name.lower() if wanted else _may_be_matmul(row, operator)
        yield _or_skipped(row, name, partial(_summary_launch, operator=operator)) if chosen else None


def _may_be_matmul(row: Row, operator: str) -> bool:
    """Return whether the operator is called a matmul, or the kernel was launched directly on the cube."""
    if "matmul" in operator or "gemm" in operator:
        return True
    on_cube = text_in(row, "accelerator_core").upper() in ("AI_CORE", "MIX_AIC") or _has_cycles(row, "aic")
    is_direct = not row.raw("name").startswith("aclnn") and operator == row.raw("name").lower()
    return on_cube and is_direct and not text_in(row, "input_shapes")


def _is_vector_only(row: Row) -> bool:
    return text_in(row, "accelerator_core").upper() == "AI_VECTOR_CORE"


def _has_cycles(row: Row, core: str) -> bool:
    return bool(text_in(row, f"{core}_total_cycles").strip("0.,"))


def _summary_launch(row: Row, operator: str) -> ProfiledKernel:
    if _is_vector_only(row) or (_has_cycles(row, "aiv") and not _has_cycles(row, "aic")):
        raise InputError(_VECTOR_ONLY)
    if is_fused(operator):
        raise InputError("it fuses a matmul with other work, which l2sim does not model")
    launch = _launch(row, row.raw("name"), "duration_us", reads_in([row]))
    core_us = _number_in(row, "aicore_time_us")
    if core_us and core_us > _CORE_TIME_SLACK * launch.time_us:
        raise InputError(
            f"its counters are corrupt: aicore_time is {core_us:g} us in a task of {launch.time_us:g} us"
        )
    vendor = is_vendor(operator)
    gemm, notes = _gemm_in(row, operator, vendor)
    cycles, blocks = _number_in(row, "aic_total_cycles"), launch.block_dim
    clock_hz = cycles / (core_us * blocks) * 1e6 if cycles and core_us and blocks else None
    ratios = _pipe_ratios(row)
    return replace(launch, vendor=vendor, work=gemm, notes=notes, clock_hz=clock_hz, pipe_ratios=ratios)


def _pipe_ratios(row: Row, prefix: str = "") -> dict[str, float]:
    found = {pipe: _number_in(row, prefix + column, _RATIO) for pipe, column in _PIPE_RATIOS.items()}
    if found["cube"] is None:
        found["cube"] = sum(_number_in(row, prefix + column, _RATIO) or 0 for column in _ARITHMETIC_RATIOS)
    return {pipe: ratio for pipe, ratio in found.items() if ratio is not None} if any(found.values()) else {}


def _gemm_in(row: Row, operator: str, vendor: bool) -> tuple[Gemm | None, tuple[str, ...]]:
    if not text_in(row, "input_shapes"):
        return None, ()
    cells = tuple(text_in(row, column) for column in _TENSOR_COLUMNS)
    try:
        return gemm_of_tensors(cells, operator, text_in(row, "hf32_eligible").upper() == "YES")
    except InputError:
        if vendor:
            raise
        return None, ()  # A custom kernel may take its tensors in any order, and list meaningless types.


# These functions read msmodeling's database and mstuner's results, which have a row for each shape or tiling.


def _read_database(path: Path, wanted: str) -> Iterator[_Entry]:
    """Yield an entry for each row of one of msmodeling's files.

    The operator is the start of the file's name, so "MatMulV2 (1).csv" holds MatMulV2.
    """
    name = re.split("[^A-Za-z0-9]", path.stem)[0]
    if not is_vendor(name.lower()):
        raise InputError(
            f"{path} has the columns of msmodeling's database, where the file's name is the operator; "
            f"{name!r} is none of CANN's matmuls, such as MatMulV2 or QuantBatchMatmulV3"
        )
    for row in database_table(path, _SUMMARY_DECIMALS):
        # `located` also reports a cell that is under no column, so even an unwanted row goes through it.
        try:
            with row.located():
                yield _database_launch(row, name) if wanted.lower() in name.lower() else None
        except InputError as error:
            yield Skipped(name, str(error))


def _database_launch(row: Row, name: str) -> ProfiledKernel:
    if _is_vector_only(row):
        raise InputError(_VECTOR_ONLY)
    gemm, notes = _gemm_in(row, name.lower(), vendor=True)
    timing = timing_of(row, _MISSING)
    launch = _launch(row, name, timing.column, Reads())
    # One launch with corrupt counters spoils their means, but not the mean of the times.
    core_us = _number_in(row, f"{timing.prefix}aicore_time_us") or 0
    is_corrupt = core_us > _CORE_TIME_SLACK * launch.time_us
    return replace(
        launch,
        vendor=True,
        source=Path(row.table.path).name,
        form=timing.form,
        pipe_ratios={} if is_corrupt else _pipe_ratios(row, timing.prefix),
        work=gemm,
        notes=notes,
        line=row.line,
    )


def _read_mstuner(path: Path, wanted: str) -> Iterator[_Entry]:
    for row in mstuner_table(path):
        chosen = wanted.lower() in row.raw("description").lower()
        yield _or_skipped(row, "mstuner", _mstuner_launch) if chosen else None


def _mstuner_launch(row: Row) -> ProfiledKernel:
    measured = mstuner_measurement(row)
    stated = {"tile": measured.kernel.tile, "l0_depth": measured.kernel.l0_depth}
    return ProfiledKernel(
        **measured.as_arguments(stated_settings=stated), name=row.raw("description"), form=MSTUNER
    )


# These functions read the folder that `msprof op` writes for one launch.


def _read_op_folder(basic_info: Path, wanted: str) -> _Entry:
    """Return the launch that an OpBasicInfo file and its siblings describe, or None if it is not wanted."""
    header = ("op_name", "task_duration_us")
    rows = list(read_table(basic_info, header, decimals=_OP_DECIMALS, integers=_INTEGERS))
    if len(rows) != 1:
        raise InputError(f"{basic_info} has {len(rows)} rows; `msprof op` writes one")
    (row,) = rows
    if wanted.lower() not in row.raw("op_name").lower():
        return None
    try:
        return _op_launch(row, basic_info)
    except InputError as error:
        return Skipped(row.raw("op_name"), str(error))


def _op_launch(row: Row, basic_info: Path) -> ProfiledKernel:
    pipes, cache = _cube_rows(basic_info, "pipeutilization"), _cube_rows(basic_info, "l2cache")
    with located(str(basic_info.parent)):
        # The file's own ratios are over the whole task. These are over core time, as in op_summary.
        core_us = _total(pipes, ["aic_time_us"])
        timed = {pipe: column for pipe, column in _PIPE_TIMES.items() if core_us and pipes[0].raw(column)}
        ratios = {pipe: _total(pipes, [column]) / core_us for pipe, column in timed.items()}
        if row.raw("op_type").lower() == "vector" or ratios.get("cube") == 0:
            raise InputError(_VECTOR_ONLY)
        percents = [percent for core in cache if (percent := _number_in(core, _HIT_PERCENT)) is not None]
        reads = Reads(fmean(percents) / 100) if percents else reads_in(cache)
    with row.located():
        launch = _launch(row, row.raw("op_name"), "task_duration_us", reads)
        clock_mhz = _number_in(row, "current_freq")
    # The names of CANN's kernels begin with their operator. But many users' names begin with "matmul" too.
    operator = launch.name.lower().partition("_")[0]
    vendor = is_vendor(operator) and operator != "matmul"
    clock_hz = clock_mhz * 1e6 if clock_mhz else None
    return replace(
        launch, vendor=vendor, clock_hz=clock_hz, clock_is_stated=True, pipe_ratios=ratios, cold=True
    )


def _cube_rows(basic_info: Path, group: str) -> list[Row]:
    """Return the cube cores' rows from the file of one group of metrics, such as "l2cache".

    The files of one launch either share a suffix, or have a folder to themselves.
    """
    found = _siblings(basic_info, group)
    suffix = basic_info.name.lower().removeprefix(_BASIC_INFO)
    same = [path for path in found if path.name.lower() == group + suffix]
    if not same and len(found) > 1:
        raise InputError(f"{basic_info.parent} has {found[0].name} and {found[1].name}; keep one")
    rows = []
    for path in same or found:
        for row in read_table(path, ["block_id"], decimals=_OP_DECIMALS, integers=_INTEGERS):
            with row.located():
                if not row.raw("sub_block_id").lower().startswith("vector"):
                    # The cells are parsed here only to check them, so that an error names the right line.
                    _total([row], _OP_DECIMALS + _READ_COLUMNS)
                    rows.append(row)
    return rows
