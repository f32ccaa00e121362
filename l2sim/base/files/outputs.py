"""The one place where files are written: whole or not at all, and never over what cannot be made again."""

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
        _stamp_of_replaced(path)
        with scratch_for(target) as scratch:
            yield scratch
            _stamp_of_replaced(path)  # The user may have saved the file in the meantime.
            if target.is_file():
                scratch.chmod(target.stat().st_mode & 0o7777)
            move_and_stamp(scratch, target, Stamp(measured))


def write_text(path: PathLike, text: str, measured: bool = False) -> None:
    """Write the file whole or not at all, on the terms of `replacing`."""
    with replacing(path, measured) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_working_file(path: PathLike, data: bytes) -> None:
    """Write a cache's entry or start a checkpoint, whole or not at all. Whatever is there is replaced."""
    target = _target_of(path)
    with writing(path), scratch_for(target) as scratch:
        scratch.write_bytes(data)
        scratch.replace(target)


def check_writable(path: PathLike | None) -> None:
    """Raise InputError if the file could not be written, or should not, so that no work starts in vain."""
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
        stamp = _stamp_of_replaced(path)
    if stamp and stamp.measured:
        raise InputError(f"{path} holds measured times, which would be lost; write to another file")


def _target_of(path: PathLike) -> Path:
    return Path(os.path.realpath(as_path(path)))


def _is_stream(path: PathLike) -> bool:
    target = as_path(path)
    return os.path.exists(target) and not (target.is_file() or target.is_dir())


def _refuse_input(path: PathLike) -> None:
    if is_input(path):
        raise InputError(f"{path} is an input of this command, and would be lost; write to another file")


def _stamp_of_replaced(path: PathLike) -> Stamp | None:
    """Return the stamp of the file at `path`, or None if it has no contents. Refuse a file of the user's."""
    target = _target_of(path)
    if not (target.is_file() and target.stat().st_size):
        return None
    _refuse_input(path)
    if stamp := stamp_of(target):
        return stamp
    raise InputError(
        f"{path} would be lost, and l2sim either did not write it here or finds it changed since; "
        "write to another file, or remove this one first"
    )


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


def write_table(
    path: PathLike, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = (), measured: bool = False
) -> None:
    """Write a CSV, whole or not at all. `columns` defaults to every key, in order of appearance.

    Text that a spreadsheet would take for a formula gets an apostrophe, which `Row` drops, so pass numbers
    as numbers. None is an empty cell. `replacing` explains `measured`.
    """
    rows = list(rows)
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    content = "".join(map(csv_line, [columns, *([row.get(column) for column in columns] for row in rows)]))
    # Excel reads UTF-8 only after a byte-order mark.
    write_text(path, content if content.isascii() else f"\ufeff{content}", measured)
