"""Opening a user's file, reading it as text or as TOML, and naming the place of an error in it.

Every reader opens its file here. So this module also records which files a command has read, which lets
`outputs.py` refuse to write over them.
"""

import io
import os
import re
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from pathlib import Path
from typing import Any, BinaryIO

import tomli

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.encoding import encoding_of

MAX_FILE_BYTES = 256 * 2**20
MAX_SETTINGS_BYTES = 4 * 2**20  # This limits ini, TOML and JSON files.
# These bytes begin a zip archive or an .xlsx workbook, a database, and an .xls workbook.
_NOT_TEXT = (b"PK\3\4", b"SQLite format", b"\xd0\xcf\x11\xe0")
_SIGNATURE_BYTES = 16
# This holds the real paths that `keeping` protects. It is None outside such a block.
_INPUTS: ContextVar[set[str] | None] = ContextVar("inputs", default=None)

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Return the path with ~ expanded. Unlike Path.expanduser, accept a name such as `~draft.csv`."""
    return Path(os.path.expanduser(path))


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where`, such as a file and line, before the message of any InputError from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def line_of(text: str, key: str, start: int = 0) -> int:
    """Return the number of the first line that sets `key`, from offset `start` on, or 0 if none does."""
    pattern = re.compile(rf"^[ \t\"'\[]*{re.escape(key)}(?![\w-])", re.MULTILINE | re.IGNORECASE)
    match = pattern.search(text, start)
    return text.count("\n", 0, match.start()) + 1 if match else 0


def refuse_misspelt(what: str, name: str, known: Collection[str], cutoff: float) -> None:
    """Raise InputError if `name` is not known but resembles a name that is.

    `cutoff` is the least similarity that counts, from 0 to 1, as in `difflib.get_close_matches`.
    """
    if name not in known and get_close_matches(name, [other.lower() for other in known], cutoff=cutoff):
        raise unknown(what, name, known, "If the name is not a misspelling, choose a less similar one")


def check_format(found: object, version: int) -> None:
    """Raise InputError unless `found`, the format that a file states, is from 1 to `version`."""
    if str(found) not in map(str, range(1, version + 1)):
        raise InputError(f"format is {found!r}; this l2sim reads formats up to {version}")


def suffix_of(field: str, path: PathLike, allowed: Collection[str]) -> str:
    """Return the file's suffix in lower case, or raise InputError, naming `field`, if it is not allowed."""
    suffix = Path(path).suffix.lower()
    if suffix not in allowed:
        raise InputError(f"{field} is {str(path)!r}; it must end in {', '.join(allowed)}")
    return suffix


@contextmanager
def keeping(*inputs: object) -> Iterator[None]:
    """Protect input files until the block ends, so that no output can replace one.

    The protected files are each of `inputs` that is a path, and every file that is read in the block.
    """
    token = _INPUTS.set(set(_INPUTS.get() or ()))
    try:
        for path in inputs:
            if isinstance(path, str | os.PathLike):
                keep(path)
        yield
    finally:
        _INPUTS.reset(token)


def keep(path: PathLike) -> None:
    """Protect this file until the enclosing `keeping` block ends. Outside such a block, do nothing."""
    if (inputs := _INPUTS.get()) is not None and "\0" not in os.fspath(path):
        inputs.add(os.path.realpath(as_path(path)))


def is_input(path: PathLike) -> bool:
    """Return whether the enclosing `keeping` block protects this file."""
    return os.path.realpath(as_path(path)) in (_INPUTS.get() or ())


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    """Yield the file, open for reading bytes. An OSError becomes an InputError that names the file."""
    if "\0" in os.fspath(path):
        raise InputError(f"cannot read {path}: its name has a null character")
    try:
        with as_path(path).open("rb") as file:
            keep(path)
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def read_lines(
    path: PathLike, limit_bytes: float = MAX_FILE_BYTES, line_limit_bytes: int = MAX_SETTINGS_BYTES
) -> Generator[str, None, None]:
    """Yield the file's lines one at a time, with each kind of line ending turned into a newline."""
    with reading(path) as file:
        if os.fstat(file.fileno()).st_size > limit_bytes:
            raise InputError(f"{path} is larger than the limit of {limit_bytes / 2**20:.0f} MiB")
        if file.read(_SIGNATURE_BYTES).startswith(_NOT_TEXT):
            raise InputError(f"{path} is a workbook, an archive or a database; save or export it as CSV")
        not_text = InputError(f"{path} is not text in UTF-8, UTF-16, GBK or Windows-1252")
        if (encoding := encoding_of(file)) is None:
            raise not_text
        with io.TextIOWrapper(file, encoding) as text:
            try:
                line = text.readline(line_limit_bytes + 1).removeprefix("\ufeff")
                while line:
                    if len(line) >= line_limit_bytes and not line.endswith("\n"):
                        raise InputError(f"{path} has a line over the limit of {line_limit_bytes >> 20} MiB")
                    yield line
                    line = text.readline(line_limit_bytes + 1)
            except UnicodeError:
                raise not_text from None


def read_text(path: PathLike, limit_bytes: int = MAX_SETTINGS_BYTES) -> str:
    """Return all the text of a small file."""
    return "".join(read_lines(path, limit_bytes, limit_bytes))


def parse_toml(text: str, origin: str, version: int) -> dict[str, Any]:
    """Return the TOML table in `text`, without its `format` key, which may be at most `version`.

    Error messages name the file `origin`.
    """
    return parse_toml_and_format(text, origin, version)[0]


def parse_toml_and_format(text: str, origin: str, version: int) -> tuple[dict[str, Any], int]:
    """Return the table as `parse_toml` does, and the format that it states, which by default is 1."""
    try:
        table = tomli.loads(text.replace("\u00a0", " "))
    except (ValueError, RecursionError) as error:
        hint = "; put quotes round text and values with units, and write numbers with a decimal point"
        cause = f"{error}{hint}" if "line" in str(error) else error
        raise InputError(f"{origin} is not valid TOML: {cause}") from None
    stated_format = 1
    with located(origin):
        for key in [key for key in table if key.lower() == "format"]:
            check_format(table[key], version)
            stated_format = int(table.pop(key))
    return table, stated_format
