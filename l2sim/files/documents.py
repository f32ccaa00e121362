"""JSON and JSON Lines."""

import json
from collections.abc import Iterator
from typing import Any

from l2sim.errors import InputError
from l2sim.files.text import PathLike, read_text


def read_json(path: PathLike) -> dict[str, Any]:
    """The object in a JSON file."""
    return parse_json(read_text(path), str(path))


def json_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, for `parse_json`. One bad line need not lose the rest."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield number, line.strip().removesuffix(",")


def parse_json(text: str, origin: str, line: int | None = None) -> dict[str, Any]:
    """The object in `text`, which is all of the file `origin`, or one line of it."""
    where = f"{origin}, line {line}" if line else origin
    try:
        found = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"{origin}, line {line or error.lineno}"
        raise InputError(f"{where}: not valid JSON at column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{where}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{where}: the JSON must be an object, between {{ and }}")
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"the key {key!r} has two values; keep one")
    return found
