"""The one place where files become text."""

import io
import json
import os
import re
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import Any, BinaryIO

import tomli

from l2sim.base.errors import InputError, unknown

MAX_FILE_BYTES = 256 * 2**20
MAX_SETTINGS_BYTES = 4 * 2**20  # ini, TOML and JSON
_LEGACY = ("gb18030", "cp1252")  # Chinese first: nearly any bytes pass for Windows-1252
_ANY_BYTES = "latin-1"  # This comes last, and so marks a file that is no text. Without it the library warns.
# A GBK character is a byte above 127 and one more byte, which may be a letter. So a Western accent and the
# letter after it would pass for one. A byte that has no other such byte beside it is therefore sampled alone.
_NON_ASCII = re.compile(rb"(?:[\x80-\xff][0-9@-\xff]?){2,}|[\x80-\xff]")
_NOT_TEXT = (b"PK\3\4", b"SQLite format", b"\xd0\xcf\x11\xe0")
_SIGNATURE_BYTES = 16
_BLOCK_BYTES = 2**20
_MAX_BLOCKS = MAX_FILE_BYTES // _BLOCK_BYTES
_INPUTS: ContextVar[set[str] | None] = ContextVar("inputs", default=None)

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """The path with ~ expanded. Unlike Path.expanduser, this accepts a name that merely begins with ~."""
    return Path(os.path.expanduser(path))


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where`, such as a file and line, before the message of any InputError from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def line_of(text: str, key: str, start: int = 0) -> int:
    """The number of the first line from `start` on that sets `key`; 0 if none does."""
    pattern = re.compile(rf"^[ \t\"'\[]*{re.escape(key)}(?![\w-])", re.MULTILINE | re.IGNORECASE)
    match = pattern.search(text, start)
    return text.count("\n", 0, match.start()) + 1 if match else 0


def refuse_misspelt(what: str, name: str, known: Collection[str], cutoff: float) -> None:
    """Raise InputError if `name` is not known but resembles a known name by `cutoff`, from 0 to 1."""
    if name not in known and get_close_matches(name, [other.lower() for other in known], cutoff=cutoff):
        raise unknown(what, name, known, "One of your own needs a less similar name")


def check_format(found: object, version: int) -> None:
    """Raise InputError unless a file's `format` is from 1 to `version`."""
    if str(found) not in map(str, range(1, version + 1)):
        raise InputError(f"format is {found!r}; this l2sim reads formats up to {version}")


def suffix_of(field: str, path: PathLike, allowed: Collection[str]) -> str:
    """The file's suffix in lower case. Raises InputError, naming `field`, if it is not allowed."""
    suffix = Path(path).suffix.lower()
    if suffix not in allowed:
        raise InputError(f"{field} is {str(path)!r}; it must end in {', '.join(allowed)}")
    return suffix


@contextmanager
def keeping(*inputs: object) -> Iterator[None]:
    """In the block, no output may replace a file that is read there, or one of `inputs` that is a path."""
    token = _INPUTS.set(set(_INPUTS.get() or ()))
    try:
        for path in inputs:
            if isinstance(path, str | os.PathLike):
                keep(path)
        yield
    finally:
        _INPUTS.reset(token)


def keep(path: PathLike) -> None:
    """Count this file among the inputs of the `keeping` block, if there is one."""
    if (inputs := _INPUTS.get()) is not None and "\0" not in os.fspath(path):
        inputs.add(os.path.realpath(as_path(path)))


def is_input(path: PathLike) -> bool:
    return os.path.realpath(as_path(path)) in (_INPUTS.get() or ())


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    """The open file. An OSError from the block becomes an InputError that names it."""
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
    """The file's lines, one at a time, with every line ending as a newline."""
    with reading(path) as file:
        if os.fstat(file.fileno()).st_size > limit_bytes:
            raise InputError(f"{path} is larger than the limit of {limit_bytes / 2**20:.0f} MiB")
        if file.read(_SIGNATURE_BYTES).startswith(_NOT_TEXT):
            raise InputError(f"{path} is a workbook, an archive or a database; save or export it as CSV")
        not_text = InputError(f"{path} is not text in UTF-8, UTF-16, GBK or Windows-1252")
        if (encoding := _encoding_of(file)) == _ANY_BYTES:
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


def _encoding_of(file: BinaryIO) -> str:
    """Return the first encoding in which the library can read a sample of the file, and rewind the file."""
    from bs4 import UnicodeDammit

    file.seek(0)
    blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
    first = next(blocks, b"")
    block = next(filterfalse(bytes.isascii, chain([first], islice(blocks, _MAX_BLOCKS))), first)
    file.seek(0)
    sample = block if b"\0" in first else b" ".join(_NON_ASCII.findall(block))
    # A block ends at a newline, which in UTF-16 may be half a character. The space is for an empty sample.
    sample += b"\0" * (len(sample) % 2) + b"  "
    candidates = [json.detect_encoding(first), *_LEGACY, _ANY_BYTES]
    return str(UnicodeDammit(sample, user_encodings=candidates).original_encoding)


def read_text(path: PathLike, limit_bytes: int = MAX_SETTINGS_BYTES) -> str:
    """All of a small file."""
    return "".join(read_lines(path, limit_bytes, limit_bytes))


def parse_toml(text: str, origin: str, version: int) -> dict[str, Any]:
    """The table in `text`, less its `format` key, which may be at most `version` (absent: 1)."""
    return parse_toml_and_format(text, origin, version)[0]


def parse_toml_and_format(text: str, origin: str, version: int) -> tuple[dict[str, Any], int]:
    """Return what `parse_toml` does, and the format that the text states."""
    try:
        table = tomli.loads(text.replace("\u00a0", " "))
    except (ValueError, RecursionError) as error:
        hint = "; text and values with units need quotes, and numbers a decimal point"
        cause = f"{error}{hint}" if "line" in str(error) else error
        raise InputError(f"{origin} is not valid TOML: {cause}") from None
    stated_format = 1
    with located(origin):
        for key in [key for key in table if key.lower() == "format"]:
            check_format(table[key], version)
            stated_format = int(table.pop(key))
    return table, stated_format
