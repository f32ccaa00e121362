"""Reading JSON, JSON Lines and ini files, as programs write them or as people edit them.

An ini file may have any letter case, indentation, a title above its first section, comments after values,
`key: value`, a trailing comma and a decimal comma. It is refused for a repeated key or section, a value with
a unit, a number such as 1,000, or a key that looks like a needed one which is absent.

JSON may have // comments and trailing commas, and JSON Lines blank lines too. A key with two values is
refused.
"""

import configparser
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.files.tables import number_readings
from l2sim.base.files.text import (
    MAX_SETTINGS_BYTES,
    PathLike,
    line_of,
    located,
    read_lines,
    read_text,
    refuse_misspelt,
)

# Hand-edited JSON has // comments and trailing commas. A string is matched first, so that it is left alone.
_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*"?)|//.*')
_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*"?)|,(?=\s*(?:[]}]|\Z))')
_SECTION = re.compile(r"^\[\s*(\w+)\s*]")


def read_json(path: PathLike, limit_bytes: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    """Return the object in a JSON file."""
    return parse_json(read_text(path, limit_bytes), str(path))


def json_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is neither blank nor a comment."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip() and not line.lstrip().startswith(("//", "#")):
            yield number, line.removesuffix("\n")


def parse_json(text: str, origin: str, line: int | None = None) -> dict[str, Any]:
    """Return the JSON object in `text`, which may have `//` comments and trailing commas.

    Error messages name the file `origin`. If the text is only one line of that file, `line` is its number.
    """
    where = f"{origin}, line {line}" if line else origin
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or " ", text)
    try:
        found = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"{origin}, line {line or error.lineno}"
        hint = "; each line must hold one whole object" if line else ""
        raise InputError(f"{where}: not valid JSON at column {error.colno}: {error.msg}{hint}") from None
    except RecursionError:
        raise InputError(f"{where}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{where}: the JSON must be an object, between {{ and }}")
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dictionary, and raise ValueError if a key has two different values."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"the key {key!r} has two values; keep one")
    return found


class Ini:
    """An ini file, whose sections and keys may be in any letter case."""

    def __init__(self, path: PathLike) -> None:
        self._path = path
        # configparser would join an indented line to the value above it, and would refuse a title above the
        # first section. So the indentation is removed, and the title is blanked.
        lines = [line.strip() for line in read_text(path).split("\n")]
        first_section = next((index for index, line in enumerate(lines) if line.startswith("[")), 0)
        for index in range(first_section):
            if not re.match(r"\w+\s*=", lines[index]):
                lines[index] = ""
        self._text = "\n".join(_SECTION.sub(lambda match: f"[{match[1].lower()}]", line) for line in lines)
        self._parser = configparser.ConfigParser(
            interpolation=None, inline_comment_prefixes=("#", ";", "//"), allow_no_value=True
        )
        try:
            self._parser.read_string(self._text, source=str(path))
        except configparser.Error as error:
            raise InputError(f"{path} is not a usable ini file: {' '.join(str(error).split())}") from None

    def text(self, section: str, key: str) -> str:
        """Return a key's value without any comment, quotes or trailing comma, or "" if the key is absent."""
        value = self._parser.get(section.lower(), key, fallback="") or ""
        return re.split("[#;]", value)[0].strip().rstrip(",").strip("\"'")

    def number(self, section: str, key: str) -> float:
        """Return a key's value as a number that is not negative, or 0 if the key is absent or empty.

        A point is read as a decimal point if it can be. Otherwise the number must have only one reading, so
        `40,5` is accepted and `1,000` is refused.
        """
        text = self.text(section, key) or "0"
        readings = number_readings(text)
        plain = readings.get(".") if "." in text else None
        if plain is None and len(set(readings.values())) == 1:
            plain = next(iter(readings.values()))
        if plain is None or not 0 <= float(plain) < 1e30:
            raise InputError(
                f"{self._where(section, key)}: [{section}] {key} is {text[:60]!r}; "
                "it must be a plain number, such as 1650 or 32.5, without a unit"
            )
        return float(plain)

    def check_spelling(self, section: str, wanted: Collection[str], others: Collection[str] = ()) -> None:
        """Raise InputError if a wanted key is absent and the section has a key that resembles it.

        `others` are real keys that happen to resemble a wanted one, and so are no misspelling.
        """
        present = self._parser.options(section.lower()) if self._parser.has_section(section.lower()) else []
        absent = [key for key in wanted if key.lower() not in present]
        known = {key.lower() for key in (*wanted, *others)}
        for key in present:
            if absent and key not in known:
                with located(self._where(section, key)):
                    refuse_misspelt(f"key of [{section}]", key, absent, cutoff=0.85)

    def _where(self, section: str, key: str) -> str:
        section_start = self._text.find(f"[{section.lower()}]")
        return f"{self._path}, line {line_of(self._text, key, section_start)}"
