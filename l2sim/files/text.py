"""The one place where files become text, and text becomes files."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli

from l2sim.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "gb18030", "cp1252"]

PathLike = str | os.PathLike[str]


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where`, such as a file and line, before the message of any InputError from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def read_text(path: PathLike) -> str:
    """The file's text, whatever its encoding, with every line ending as a newline."""
    import charset_normalizer

    try:
        with Path(path).expanduser().open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if too_large or len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    text = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if text is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16, GBK or Windows-1252")
    return str(text).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, origin: str, version: int) -> dict[str, Any]:
    """The table in `text`, less its `format` key, which may be at most `version` (absent: 1)."""
    try:
        table = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{origin} is not valid TOML: {error}") from None
    found = table.pop("format", 1)
    if found not in range(1, version + 1):
        raise InputError(f"{origin} has format = {found!r}; this l2sim reads formats up to {version}")
    return table


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch path to write to, which takes the place of `path` only if the block succeeds."""
    target = Path(path).expanduser()
    scratch = target.parent / f".{uuid.uuid4().hex}{target.suffix}"
    try:
        with writing(path):
            yield scratch
            scratch.replace(target)
    finally:
        if os.path.exists(scratch):
            scratch.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Write the file whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_writable(path: PathLike) -> None:
    """Find out before long work that its result could not be saved."""
    target = Path(path).expanduser()
    if os.path.isdir(target):
        raise InputError(f"cannot write {path}: it is a folder")
    with writing(path):
        tempfile.TemporaryFile(dir=target.parent).close()
