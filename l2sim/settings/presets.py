"""TOML files that extend one another, with a status and a source for each figure."""

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from l2sim.errors import InputError, unknown
from l2sim.files.text import MAX_SETTINGS_BYTES, as_path, line_of, parse_toml, read_text, refuse_misspelt
from l2sim.settings.fields import Settings
from l2sim.settings.values import TEXT, Kind, choice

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
        return self.read(read_text(path, MAX_SETTINGS_BYTES), str(path), path.parent, depth)

    def read(self, text: str, label: str, folder: Path = Path(), depth: int = 0) -> Figures:
        table = parse_toml(text, label, FORMAT_VERSION)
        general = {"extends": "", "status": "assumed", "source": label}
        for key in [key for key in table if key.lower() in general]:
            with _at(text, label, key):
                general[key.lower()] = (_STATUS if key.lower() == "status" else TEXT).parse(
                    key, table.pop(key)
                )
        parent = general.pop("extends").strip()
        own: Figures = {}
        for key, entry in table.items():
            with _at(text, label, key):
                refuse_misspelt("key", key.lower(), ["extends", "status", "source", "format"], cutoff=0.8)
                one = self.record.lookup(key)
                if one.key in own:
                    raise InputError(f"{one.key} is given twice; keep one")
                own[one.key] = _figure(key, one.kind, general | _parts(key, entry))
        if parent.lower().endswith(".toml"):
            inherited = self.read_file(folder / as_path(parent), depth + 1)
        elif parent:
            with _at(text, label, "extends"):
                inherited = self.inherit(str(folder / parent) if os.path.isfile(folder / parent) else parent)
        else:
            inherited = {}
        return self.merge(inherited, {"name": Figure(Path(label).stem, Origin("assumed", label))} | own)


@contextmanager
def _at(text: str, label: str, key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}, line {line_of(text, key)}: {error}") from None


def _parts(key: str, entry: object) -> dict[str, Any]:
    parts = (
        {part.lower(): value for part, value in entry.items()}
        if isinstance(entry, dict)
        else {"value": entry}
    )
    for part in parts.keys() - {"value", "status", "source"}:
        raise unknown(f"part of {key}", part, ["value", "status", "source"])
    return parts


def _figure(key: str, kind: Kind, parts: dict[str, Any]) -> Figure:
    source, citations = TEXT.parse(f"source of {key}", parts["source"]), _citations()
    cited, colon, remark = source.partition(":")
    source = citations[cited] + colon + remark if cited in citations else source
    origin = Origin(_STATUS.parse(f"status of {key}", parts["status"]), source)
    return Figure(kind.parse(key, parts.get("value")), origin)
