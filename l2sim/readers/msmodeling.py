"""Know the columns of msmodeling's database, which has a file for each operator and a row for each shape.

These facts are from tools/perf_data_collection in Ascend/msmodeling at 84fec85:

- Its parser averages the launches inside a model into `Profiling Average Duration(us)`.
- Its replay later runs the operator alone, 30 times by default, each time on tensors just copied from the
  host. It stores the shortest time as `Average Duration(us)`, and its counters under `MicroBench`.
- A time that was never taken is empty, or zero in a row that its generator of shapes added.

Other projects keep files with `Average Duration(us)` alone, which they fill from a timing loop of their own.
"""

from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.files.tables import Row, Table, has_header, number_readings, read_table
from l2sim.base.files.text import PathLike

IN_MODEL, REPLAY, DATABASE = "in-model", "replay", "database"
_TENSORS = ("input_shapes", "input_data_types", "output_shapes", "output_data_types")
_AVERAGE = "average_duration_us"


class Timing(NamedTuple):
    """One way in which a row was timed. `prefix` comes before the names of the profiler's counters."""

    form: str
    column: str
    prefix: str


# These are in order of preference, since msmodeling itself prefers a replay's time to a model's. Its earlier
# files call the replay's column microbench_duration_us.
_TIMINGS = (
    Timing(REPLAY, _AVERAGE, "microbench_"),
    Timing(REPLAY, "microbench_duration_us", "microbench_"),
    Timing(IN_MODEL, "profiling_average_duration_us", "profiling_average_"),
)
_PREFIXES = tuple({timing.prefix for timing in _TIMINGS})


def is_database(path: PathLike) -> bool:
    return has_header(path, *((timing.column,) for timing in _TIMINGS))


def database_table(path: PathLike, counters: tuple[str, ...]) -> Table:
    """Open one operator's file. `counters` are the profiler's names for the decimals that will be read."""
    times = [timing.column for timing in _TIMINGS]
    decimals = [*times, *(prefix + counter for prefix in _PREFIXES for counter in counters)]
    return read_table(path, *((time, *_TENSORS) for time in times), decimals=decimals)


def timing_of(row: Row, missing: tuple[str, ...]) -> Timing:
    """Return the first timing that the row has. `missing` are the words that stand for an empty cell."""
    for timing in _TIMINGS:
        text = row.raw(timing.column)
        if text.lower() in missing or any(float(plain) == 0 for plain in number_readings(text).values()):
            continue
        is_from_msmodeling = any(column.startswith(_PREFIXES) for column in row.table.positions)
        return timing if is_from_msmodeling else timing._replace(form=DATABASE)
    raise InputError("it has not been timed: its duration is empty or zero")
