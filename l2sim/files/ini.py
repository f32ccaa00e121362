"""Ini files, as installed or as edited by hand. Sections and keys may be in any letter case."""

import configparser
import re
from collections.abc import Collection

from l2sim.errors import InputError
from l2sim.files import numerals
from l2sim.files.text import MAX_SETTINGS_BYTES, PathLike, line_of, located, read_text, refuse_misspelt


class Ini:
    def __init__(self, path: PathLike) -> None:
        self.path = path
        # An indented line would continue the value above it, and a title would have no section.
        lines = [line.strip() for line in read_text(path, MAX_SETTINGS_BYTES).split("\n")]
        first = next((index for index, line in enumerate(lines) if line.startswith("[")), 0)
        lines[:first] = [line if re.match(r"\w+\s*=", line) else "" for line in lines[:first]]
        self._text = "\n".join(
            re.sub(r"^\[\s*(\w+)\s*]", lambda m: f"[{m[1].lower()}]", line) for line in lines
        )
        self._parser = configparser.ConfigParser(
            interpolation=None, inline_comment_prefixes=("#", ";", "//"), allow_no_value=True
        )
        try:
            self._parser.read_string(self._text, source=str(path))
        except configparser.Error as error:
            raise InputError(f"{path} is not a usable ini file: {' '.join(str(error).split())}") from None

    def where(self, section: str, key: str) -> str:
        return f"{self.path}, line {line_of(self._text, key, self._text.find(f'[{section.lower()}]'))}"

    def text(self, section: str, key: str) -> str:
        """Empty if the key is absent."""
        value = self._parser.get(section.lower(), key, fallback="") or ""
        return re.split("[#;]", value)[0].strip().rstrip(",").strip("\"'")

    def number(self, section: str, key: str) -> float:
        """0 if the key is absent or empty."""
        text = self.text(section, key) or "0"
        found = numerals.readings(text)
        plain = found.get(".") if "." in text else None
        if plain is None and len(set(found.values())) == 1:
            plain = next(iter(found.values()))
        if plain is None or not 0 <= float(plain) < 1e30:
            raise InputError(
                f"{self.where(section, key)}: [{section}] {key} is {text[:60]!r}; "
                "it must be a plain number, such as 1650 or 32.5, without a unit"
            )
        return float(plain)

    def check_spelling(self, section: str, wanted: Collection[str], others: Collection[str] = ()) -> None:
        """Refuse a key that looks like a wanted one which is absent. `others` are its lawful lookalikes."""
        present = self._parser.options(section.lower()) if self._parser.has_section(section.lower()) else []
        absent = [key for key in wanted if key.lower() not in present]
        known = {key.lower() for key in (*wanted, *others)}
        for key in present:
            if absent and key not in known:
                with located(self.where(section, key)):
                    refuse_misspelt(f"key of [{section}]", key, absent, cutoff=0.85)
