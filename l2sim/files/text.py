"""The one place where files become text, and text becomes files."""

import codecs
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tomli

from l2sim.errors import InputError, unknown

MAX_FILE_BYTES = 256 * 2**20
MAX_SETTINGS_BYTES = 4 * 2**20  # ini, TOML and JSON
_LEGACY_ENCODINGS = ("gb18030", "cp1252")  # Chinese first: nearly any bytes pass for Windows-1252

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


def read_text(path: PathLike, limit_bytes: int = MAX_FILE_BYTES) -> str:
    """The file's text, in the first encoding that fits, with every line ending as a newline."""
    from bs4 import UnicodeDammit

    try:
        with as_path(path).open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit_bytes
            data = b"" if too_large else file.read(limit_bytes + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if too_large or len(data) > limit_bytes:
        raise InputError(f"{path} is larger than the limit of {limit_bytes >> 20} MiB")
    if data.startswith((b"PK\3\4", b"SQLite format", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook, an archive or a database; save or export it as CSV")
    if not data.strip(codecs.BOM_UTF8 + codecs.BOM_UTF16):
        return ""
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), *_LEGACY_ENCODINGS])
    promised = str(decoded.original_encoding).startswith(("utf", *_LEGACY_ENCODINGS))
    if not promised or decoded.contains_replacement_characters:
        raise InputError(f"{path} is not text in UTF-8, UTF-16, GBK or Windows-1252")
    return str(decoded.unicode_markup).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, origin: str, version: int) -> dict[str, Any]:
    """The table in `text`, less its `format` key, which may be at most `version` (absent: 1)."""
    try:
        table = tomli.loads(text.replace("\u00a0", " "))
    except (ValueError, RecursionError) as error:
        hint = "; text and values with units need quotes, and numbers a decimal point"
        cause = f"{error}{hint}" if "line" in str(error) else error
        raise InputError(f"{origin} is not valid TOML: {cause}") from None
    with located(origin):
        for key in [key for key in table if key.lower() == "format"]:
            check_format(table.pop(key), version)
    return table


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn an OSError from the block into an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch path to write to, which takes the place of `path` only if the block succeeds."""
    target = as_path(path)
    with writing(path), tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        scratch = Path(folder, f"partial{target.suffix}")
        yield scratch
        scratch.replace(target)


def write_text(path: PathLike, text: str) -> None:
    """Write the file whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_writable(path: PathLike | None) -> None:
    """Raise InputError if the file could not be written, so that long work does not start in vain."""
    if path is None:
        return
    target = as_path(path)
    if os.path.isdir(target):
        raise InputError(f"cannot write {path}: it is a folder")
    with writing(path):
        tempfile.TemporaryFile(dir=target.parent).close()
