"""JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from l2sim.errors import InputError
from l2sim.files.text import MAX_SETTINGS_BYTES, PathLike, read_text

# Hand-edited JSON has // comments and trailing commas. A string is matched first, so that it is left alone.
_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*"?)|//.*')
_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*"?)|,(?=\s*(?:[]}]|\Z))')


def read_json(path: PathLike) -> dict[str, Any]:
    """The object in a JSON file."""
    return parse_json(read_text(path, MAX_SETTINGS_BYTES), str(path))


def json_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """Each line that is no blank or comment, with its number, for `parse_json`."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip() and not line.lstrip().startswith(("//", "#")):
            yield number, line


def parse_json(text: str, origin: str, line: int | None = None) -> dict[str, Any]:
    """The object in `text`, which is all of the file `origin`, or one line of it."""
    where = f"{origin}, line {line}" if line else origin
    if len(text) > MAX_SETTINGS_BYTES:
        raise InputError(f"{where}: the JSON is larger than the limit of {MAX_SETTINGS_BYTES >> 20} MiB")
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or " ", text)
    try:
        found = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"{origin}, line {line or error.lineno}"
        hint = "; each line must hold one whole object" * bool(line)
        raise InputError(f"{where}: not valid JSON at column {error.colno}: {error.msg}{hint}") from None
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
