"""A folder from `msprof op`: one launch, with a file for each group of metrics and a row for each core."""

from pathlib import Path
from statistics import fmean

from l2sim.errors import InputError
from l2sim.files.tables import Row, read_table
from l2sim.files.text import located
from l2sim.readers.launches import (
    DURATION_US,
    READ_COLUMNS,
    VECTOR_ONLY,
    Launch,
    Reads,
    number_in,
    reads_in,
    total,
)
from l2sim.workload.named_shapes import Skipped

BASIC_INFO = "opbasicinfo"
CORE_HEADER = ("block_id", "sub_block_id")

_PIPE_TIMES = {pipe: f"aic_{pipe}_time_us" for pipe in ("cube", "mte1", "mte2", "fixpipe")}
_HIT_PERCENT = "aic_l2_cache_hit_rate"  # all that a 310P gives
_DECIMALS = ("task_duration_us", "aic_time_us", _HIT_PERCENT, *_PIPE_TIMES.values())
_INTEGERS = ("block_dim", "current_freq", *READ_COLUMNS)


def read_msprof_op(basic_info: Path, wanted: str) -> list[Launch | Skipped | None]:
    """The launch that an OpBasicInfo file and its siblings describe; None if it is not the one wanted."""
    rows = list(
        read_table(basic_info, ("op_name", "task_duration_us"), decimals=_DECIMALS, integers=_INTEGERS)
    )
    if len(rows) != 1:
        raise InputError(f"{basic_info} has {len(rows)} rows; `msprof op` writes one")
    (row,) = rows
    if wanted.lower() not in row.raw("op_name").lower():
        return [None]
    try:
        return [_launch(row, basic_info)]
    except InputError as error:
        return [Skipped(row.raw("op_name"), str(error))]


def _launch(row: Row, basic_info: Path) -> Launch:
    pipes, cache = (_cube_rows(basic_info, group) for group in ("pipeutilization", "l2cache"))
    name = row.raw("op_name")
    with located(str(basic_info.parent)):
        # The file's own ratios are over the whole task. These are over core time, as in op_summary.
        core_us = total(pipes, ["aic_time_us"])
        timed = {pipe: column for pipe, column in _PIPE_TIMES.items() if core_us and pipes[0].raw(column)}
        ratios = {pipe: total(pipes, [column]) / core_us for pipe, column in timed.items()}
        if row.raw("op_type").lower() == "vector" or ratios.get("cube") == 0:
            raise InputError(VECTOR_ONLY)
        percents = [percent for one in cache if (percent := number_in(one, _HIT_PERCENT)) is not None]
        reads = Reads(fmean(percents) / 100) if percents else reads_in(cache)
    with row.located():
        block_dim, megahertz = number_in(row, "block_dim"), number_in(row, "current_freq")
        return Launch(
            name=name,
            where=str(basic_info.parent),
            time_us=DURATION_US.parse("the duration", row["task_duration_us"]),
            vendor=name.lower().startswith(("matmulv", "batchmatmulv", "groupedmatmul", "quantbatchmatmul")),
            block_dim=int(block_dim) if block_dim else None,
            clock_hz=megahertz * 1e6 if megahertz else None,
            pipe_ratios=ratios,
            reads=reads,
            cold=True,
        )


def _cube_rows(basic_info: Path, group: str) -> list[Row]:
    """Files of one launch share a suffix, or have the folder to themselves."""
    found = sorted(path for path in basic_info.parent.iterdir() if _is_of(path, group))
    suffix = basic_info.name.lower().removeprefix(BASIC_INFO)
    same = [path for path in found if path.name.lower() == group + suffix]
    if not same and len(found) > 1:
        raise InputError(f"{basic_info.parent} has {found[0].name} and {found[1].name}; keep one")
    rows = []
    for path in same or found:
        for row in read_table(path, CORE_HEADER[:1], decimals=_DECIMALS, integers=_INTEGERS):
            with row.located():
                if not row.raw("sub_block_id").lower().startswith("vector"):
                    # Read here, so that a bad cell is named by its own line.
                    total([row], _DECIMALS + READ_COLUMNS)
                    rows.append(row)
    return rows


def _is_of(path: Path, group: str) -> bool:
    return path.name.lower().startswith(group) and path.suffix.lower() == ".csv"
