"""Writing files. Every output of l2sim goes through this module, which keeps two promises.

A file is written whole or not at all, because it is written under another name and then renamed. And nothing
that cannot be made again is replaced: a user's own file, an input of the command, or measured times.
`stamps.py` tells l2sim's outputs from users' files.
"""

import csv
import io
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from l2sim.base.errors import InputError
from l2sim.base.files.scratch import scratch_for
from l2sim.base.files.stamps import Stamp, move_and_stamp, stamp_of
from l2sim.base.files.tables import needs_guard
from l2sim.base.files.text import PathLike, as_path, is_input


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn an OSError from the block into an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: PathLike, measured: bool = False) -> Iterator[Path]:
    """Yield a scratch path to write to, which takes the place of `path` only if the block succeeds.

    Raises InputError unless `path` is absent, empty, or an unchanged output of l2sim's. Set `measured` if the
    new file has times from a device; `check_writable` then refuses it to later commands.
    A link stays a link, and a file keeps its mode. A device or a pipe is written to as it is.
    """
    with writing(path):
        if _is_stream(path):
            yield as_path(path)
            return
        target = _target_of(path)
        _check_replaceable(path)
        with scratch_for(target) as scratch:
            yield scratch
            _check_replaceable(path)  # The user may have saved the file in the meantime.
            if target.is_file():
                scratch.chmod(target.stat().st_mode & 0o7777)
            move_and_stamp(scratch, target, Stamp(measured))


def write_text(path: PathLike, text: str, measured: bool = False) -> None:
    """Write text in UTF-8, under the rules that `replacing` describes."""
    with replacing(path, measured) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_working_file(path: PathLike, data: bytes) -> None:
    """Write a cache's entry or the start of a checkpoint, whole or not at all.

    Unlike `write_text`, this replaces whatever is at `path`, and leaves no stamp.
    """
    target = _target_of(path)
    with writing(path), scratch_for(target) as scratch:
        scratch.write_bytes(data)
        scratch.replace(target)


def check_writable(path: PathLike | None) -> None:
    """Raise InputError if the file cannot or must not be written. Call this before the work begins."""
    if path is None or _is_stream(path):
        return
    target = _target_of(path)
    if os.path.isdir(target):
        raise InputError(f"cannot write {path}: it is a folder")
    _refuse_input(path)
    with writing(path):
        tempfile.TemporaryFile(dir=target.parent).close()
        if target.exists():
            target.open("r+b").close()
        stamp = _check_replaceable(path)
    if stamp and stamp.measured:
        raise InputError(f"{path} holds measured times, which would be lost; write to another file")


def _target_of(path: PathLike) -> Path:
    """Return the path with every link followed, so that a link is never replaced by a file."""
    return Path(os.path.realpath(as_path(path)))


def _is_stream(path: PathLike) -> bool:
    """Return whether the path is a device or a pipe, such as /dev/stdout."""
    target = as_path(path)
    return os.path.exists(target) and not (target.is_file() or target.is_dir())


def _refuse_input(path: PathLike) -> None:
    if is_input(path):
        raise InputError(f"{path} is an input of this command, and would be lost; write to another file")


def _check_replaceable(path: PathLike) -> Stamp | None:
    """Raise InputError if the file at `path` is an input or a user's own.

    Otherwise return the file's stamp, or None if the file is absent or empty.
    """
    target = _target_of(path)
    if not (target.is_file() and target.stat().st_size):
        return None
    _refuse_input(path)
    if stamp := stamp_of(target):
        return stamp
    raise InputError(
        f"{path} would be lost, and l2sim replaces only files that it wrote and that are unchanged; write "
        "to another file, or remove this one first"
    )


def _cell(value: object) -> object:
    """Return a value as it is written in a CSV cell."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return f"'{value}" if isinstance(value, str) and needs_guard(value) else value


def csv_line(values: Iterable[object]) -> str:
    """Return one line of CSV in which a spreadsheet will find no formula."""
    cells, text = list(map(_cell, values)), io.StringIO()
    # A spreadsheet may also split a line at a semicolon, a tab or a carriage return, and so start a formula
    # in the middle of a name. Quoting prevents that.
    could_split = any(isinstance(cell, str) and re.search("\r|[;\t]\\s*[-=+@]", cell) for cell in cells)
    writer = csv.writer(
        text, lineterminator="\n", quoting=csv.QUOTE_ALL if could_split else csv.QUOTE_MINIMAL
    )
    writer.writerow(cells)
    return text.getvalue()


def write_table(
    path: PathLike, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = (), measured: bool = False
) -> None:
    """Write a CSV file, under the rules that `replacing` describes.

    `columns` defaults to every key of the rows, in order of appearance. None is written as an empty cell.
    Text that a spreadsheet would take for a formula, such as "-0.5", gets an apostrophe in front, so pass
    numbers as numbers. `Row` drops the apostrophe when it reads the file.
    """
    rows = list(rows)
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    content = csv_line(columns) + "".join(csv_line(map(row.get, columns)) for row in rows)
    # Excel reads UTF-8 only after a byte-order mark.
    write_text(path, content if content.isascii() else f"\ufeff{content}", measured)
