"""Read the results of mstuner_catlass, which times one shape with many tiles and swizzles.

mstuner clears L2 before each of five launches and reports only the last, so each row is one cold launch.
"""

import os
import re

from l2sim.base.errors import InputError
from l2sim.base.files.tables import Row, Table, has_header, read_table
from l2sim.base.files.text import PathLike, as_path
from l2sim.problems import Gemm, Kernel, load_kernel
from l2sim.readers.columns import gemm_settings
from l2sim.readers.measurements import TIME, Measurement
from l2sim.schedules.bands import MGroup, NGroup

MSTUNER_MARK = ("task_duration_us", "description")  # No other kind of file has both of these columns.
_HEADER = (*MSTUNER_MARK, "m", "n", "k", "a", "b", "c")
_TILES = re.compile(r"_(\d+)x(\d+)x(\d+)_(\d+)x(\d+)x(\d+)_swizzle(\d+)x([01])$", re.ASCII | re.IGNORECASE)
_PRESETS = {"basic_matmul": "catlass", "optimized_matmul_without_padding": "catlass-preload"}


def is_mstuner_file(path: PathLike) -> bool:
    return os.path.isfile(as_path(path)) and has_header(path, MSTUNER_MARK)


def mstuner_table(path: PathLike) -> Table:
    return read_table(path, _HEADER, decimals=["task_duration_us"], integers=["m", "n", "k"])


def mstuner_measurement(row: Row) -> Measurement:
    time_us = TIME.parse("task_duration(us)", row["task_duration_us"])
    kernel, schedule = _setup(row["description"])
    gemm = Gemm.from_keys(gemm_settings(row))
    return Measurement(work=gemm, kernel=kernel, schedule=schedule, time_us=time_us, line=row.line)


def _setup(description: str) -> tuple[Kernel, str]:
    """Return the kernel and the schedule that a row's description names.

    A description that ends with _128x256x256_128x256x64_swizzle3x0 has that L1 tile, that L0 tile, a swizzle
    3 wide and direction 0.
    """
    preset = next((name for words, name in _PRESETS.items() if words in description.lower()), None)
    if preset is None:
        raise InputError(
            f"its kernel is not {' or '.join(_PRESETS)}, which are the only ones that l2sim models"
        )
    if not (found := _TILES.search(description)):
        raise InputError(
            "description does not end with two tiles and a swizzle, as in _128x256x64_swizzle3x0"
        )
    l1_tile, l0_tile, (width, direction) = found.group(1, 2, 3), found.group(4, 5, 6), found.group(7, 8)
    if l1_tile[:2] != l0_tile[:2]:
        raise InputError("its L0 tile is smaller than its L1 tile in M or N, which l2sim does not model")
    schedule = (MGroup if direction == "0" else NGroup).from_keys({"width": width})
    return load_kernel(preset, tile=l1_tile, l0_depth=l0_tile[2]).completed(), str(schedule)
