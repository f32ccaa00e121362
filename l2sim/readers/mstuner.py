"""The results of mstuner_catlass, which times one shape with many tiles and swizzles."""

import re

from l2sim.errors import InputError
from l2sim.files.tables import Row, Table, read_table
from l2sim.files.text import PathLike
from l2sim.readers.measurements import TIME, Measurement
from l2sim.readers.operands import plain_dtype
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.settings.values import choice
from l2sim.workload import Gemm, Kernel, dtypes, load_kernel

MSTUNER_MARK = ("task_duration_us", "description")  # columns that no other kind of file has together
_HEADER = (*MSTUNER_MARK, "m", "n", "k", "a", "b", "c")
_TILES = re.compile(r"_(\d+)x(\d+)x(\d+)_(\d+)x(\d+)x(\d+)_swizzle(\d+)x([01])$", re.ASCII | re.IGNORECASE)
_PRESETS = {"basic_matmul": "catlass", "optimized_matmul_without_padding": "catlass-preload"}
_LAYOUT = choice(
    "row", "column", "nz", aliases={"rowmajor": "row", "columnmajor": "column", "col": "column", "zn": "nz"}
)
_LAYOUTS = {
    "a": {"row": "mk", "column": "km"},
    "b": {"row": "kn", "column": "nk", "nz": "nz"},
    "c": {"row": ""},
}


def mstuner_table(path: PathLike) -> Table:
    return read_table(path, _HEADER, decimals=["task_duration_us"], integers=["m", "n", "k"])


def mstuner_measurement(row: Row) -> Measurement:
    time_us = TIME.parse("task_duration(us)", row["task_duration_us"])
    kernel, schedule = _setup(row["description"])
    return Measurement(gemm=_gemm(row), kernel=kernel, schedule=schedule, time_us=time_us, line=row.line)


def _setup(description: str) -> tuple[Kernel, str]:
    preset = next((name for words, name in _PRESETS.items() if words in description.lower()), None)
    if preset is None:
        raise InputError(f"its kernel is not {' or '.join(_PRESETS)}, which are those that l2sim has")
    if not (found := _TILES.search(description)):
        raise InputError(
            "description does not end with two tiles and a swizzle, as in _128x256x64_swizzle3x0"
        )
    if found.group(1, 2) != found.group(4, 5):
        raise InputError("its L0 tile is smaller than its L1 tile in M or N, which l2sim does not model")
    schedule = (MGroup, NGroup)[int(found[8])].from_keys({"width": found[7]})
    return load_kernel(preset, tile=found.group(1, 2, 3), l0_depth=found[6]), str(schedule)


def _gemm(row: Row) -> Gemm:
    (a_type, a_layout), (b_type, b_layout), (c_type, _) = (_operand(row, name) for name in "abc")
    dtype, other = (dtypes.INPUT_TYPE.parse("an input's type", name) for name in (a_type, b_type))
    if dtype != other:
        raise InputError(f"A is {dtype} and B is {other}; mixed input types are not read from this file")
    output = dtypes.OUTPUT_TYPE.parse("C's type", c_type)
    settings = {"dtype": dtype, "a_layout": a_layout, "b_layout": b_layout}
    if output != dtypes.DTYPES[dtype].usual_output:
        settings["out_dtype"] = output
    return Gemm.from_keys({key: row[key] for key in "mnk"} | settings)


def _operand(row: Row, name: str) -> tuple[str, str]:
    """The type and the layout in a cell such as fp16:row."""
    dtype, _, stored = row[name].partition(":")
    layout = _LAYOUT.parse(f"{name.upper()}'s layout", stored)
    if layout not in _LAYOUTS[name]:
        raise InputError(f"{name.upper()} is {row[name]}; l2sim has it only as {' or '.join(_LAYOUTS[name])}")
    return plain_dtype(dtype), _LAYOUTS[name][layout]
