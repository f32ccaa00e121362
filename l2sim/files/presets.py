"""TOML files that extend one another, with a status and a source for each figure."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from l2sim.errors import InputError, unknown
from l2sim.files.settings import Settings
from l2sim.files.text import parse_toml, read_text
from l2sim.files.values import TEXT, choice

FORMAT_VERSION = 1
_STATUS = choice("documented", "measured", "fitted", "assumed")
_MAX_CHAIN = 16


class Origin(NamedTuple):
    """How far a figure can be trusted, and who says so."""

    status: str
    source: str


class Figure(NamedTuple):
    value: Any
    origin: Origin


Figures = dict[str, Figure]


@cache
def bundled(folder: str) -> dict[str, str]:
    """The text of each TOML file in one folder of the bundled models, by name."""
    root = files("l2sim_models")
    for part in Path(folder).parts:
        root = root / part
    found = sorted((entry for entry in root.iterdir() if entry.name.endswith(".toml")), key=lambda e: e.name)
    return {entry.name.removesuffix(".toml"): entry.read_text(encoding="utf-8") for entry in found}


@cache
def _citations() -> dict[str, str]:
    return parse_toml(bundled(".")["sources"], "sources", FORMAT_VERSION)


@dataclass(frozen=True)
class PresetReader:
    """Reads the files of one kind of record. `inherit` gives the figures of anything but a TOML file."""

    record: type[Settings]
    inherit: Callable[[str], Figures]
    merge: Callable[[Figures, Figures], Figures] = operator.or_

    def read_file(self, path: Path, depth: int = 0) -> Figures:
        if depth > _MAX_CHAIN:
            raise InputError(f"{path} extends itself, directly or through other files")
        return self.read(read_text(path), str(path), path.parent, depth)

    def read(self, text: str, label: str, folder: Path = Path(), depth: int = 0) -> Figures:
        table = parse_toml(text, label, FORMAT_VERSION)
        try:
            parent = TEXT.parse("extends", table.pop("extends", ""))
            own = self._own_figures(table, label)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
        if parent.lower().endswith(".toml"):
            inherited = self.read_file(folder / Path(parent).expanduser(), depth + 1)
        elif parent:
            inherited = self.inherit(str(folder / parent) if (folder / parent).is_file() else parent)
        else:
            inherited = {}
        return self.merge(inherited, own)

    def _own_figures(self, table: dict[str, Any], label: str) -> Figures:
        usual = {"status": table.pop("status", "assumed"), "source": table.pop("source", label)}
        citations = _citations()
        figures = {"name": Figure(Path(label).stem, Origin("assumed", label))}
        for key, entry in table.items():
            one = self.record.lookup(key)
            parts = usual | (entry if isinstance(entry, dict) else {"value": entry})
            for part in parts.keys() - {"value", "status", "source"}:
                raise unknown(f"part of {key}", part, ["value", "status", "source"])
            source = TEXT.parse(f"source of {key}", parts["source"])
            cited, colon, remark = source.partition(":")
            source = citations[cited] + colon + remark if cited in citations else source
            origin = Origin(_STATUS.parse(f"status of {key}", parts["status"]), source)
            figures[one.key] = Figure(one.kind.parse(key, parts.get("value")), origin)
        return figures
