"""The one place where files are written: whole or not at all, and never over what cannot be made again."""

import csv
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path

from l2sim.errors import InputError
from l2sim.files.tables import Table, needs_guard, read_table
from l2sim.files.text import PathLike, as_path, is_input, keeping

_PROFILE_TIMES = ("task_duration_us", "duration_us", "average_duration_us")
_TIMES = ("time_us", "time_ms", "measured_us", *_PROFILE_TIMES)
# In an export and in a sweep's results, which have one of these columns, time_us is simulated.
_SIMULATED = {"baseline_schedule", "bottleneck"}
_SIZES = ("n", "k"), ("n", "group_depths")


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn an OSError from the block into an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch path to write to, which takes the place of `path` only if the block succeeds.

    A link stays a link, and a file keeps its mode. A device or a pipe is written to as it is.
    """
    target = Path(os.path.realpath(as_path(path)))
    with writing(path):
        if _is_stream(path):
            yield as_path(path)
            return
        if target.is_file() and target.stat().st_size:
            _refuse_input(path)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            scratch = Path(folder, f"partial{as_path(path).suffix}")
            yield scratch
            if target.is_file():
                shutil.copymode(target, scratch)
            scratch.replace(target)


def write_text(path: PathLike, text: str) -> None:
    """Write the file whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_writable(path: PathLike | None) -> None:
    """Raise InputError if the file could not be written, or should not, so that no work starts in vain."""
    if path is None or _is_stream(path):
        return
    target = Path(os.path.realpath(as_path(path)))
    if os.path.isdir(target):
        raise InputError(f"cannot write {path}: it is a folder")
    _refuse_input(path)
    with writing(path):
        tempfile.TemporaryFile(dir=target.parent).close()
        if target.exists():
            target.open("r+b").close()
    if precious := _what_would_be_lost(target):
        raise InputError(f"{path} holds {precious}, which would be lost; write to another file")


def _is_stream(path: PathLike) -> bool:
    target = as_path(path)
    return os.path.exists(target) and not (target.is_file() or target.is_dir())


def _refuse_input(path: PathLike) -> None:
    if is_input(path):
        raise InputError(f"{path} is an input of this command, and would be lost; write to another file")


def _what_would_be_lost(path: Path) -> str:
    # This look at the file does not make it an input.
    with keeping(), suppress(InputError):
        table = read_table(path, *_SIZES, *([time] for time in _TIMES), limit_bytes=inf)
        is_simulated = bool(_SIMULATED & table.positions.keys())
        if _has_any(table, [time for time in _TIMES if time != "time_us" or not is_simulated]):
            return "measured times"
        if not is_simulated and not {"format", "time_us"} <= table.positions.keys():
            return "a table of your own"
    return ""


def _has_any(table: Table, columns: Sequence[str]) -> bool:
    """Whether a cell of these columns is filled. One in a row that cannot be read may be."""
    present = [column for column in columns if column in table.positions]
    try:
        return bool(present) and any(row.raw(column) for row in table for column in present)
    except InputError:
        return True


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return f"'{value}" if isinstance(value, str) and needs_guard(value) else value


def csv_line(values: Iterable[object]) -> str:
    cells, text = list(map(_cell, values)), io.StringIO()
    # A spreadsheet may split at these too, and so start a cell in the middle of a name.
    risky = any(isinstance(cell, str) and re.search("\r|[;\t]\\s*[-=+@]", cell) for cell in cells)
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL).writerow(
        cells
    )
    return text.getvalue()


def write_table(path: PathLike, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """Write a CSV, whole or not at all. `columns` defaults to every key, in order of appearance.

    Text that a spreadsheet would take for a formula gets an apostrophe, which `Row` drops, so pass numbers
    as numbers. None is an empty cell.
    """
    rows = list(rows)
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    content = "".join(map(csv_line, [columns, *([row.get(column) for column in columns] for row in rows)]))
    # Excel reads UTF-8 only after a byte-order mark.
    write_text(path, content if content.isascii() else f"\ufeff{content}")
