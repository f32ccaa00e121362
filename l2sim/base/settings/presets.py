"""TOML files that extend one another, with a status and a source for each figure."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.text import (
    as_path,
    line_of,
    parse_toml,
    parse_toml_and_format,
    read_text,
    refuse_misspelt,
)
from l2sim.base.settings.fields import Settings, spelling_of
from l2sim.base.settings.values import TEXT, Kind, choice

FORMAT_VERSION = 2  # of TOML files, studies' results and checkpoints; see migrations.py
_STATUS = choice("documented", "measured", "fitted", "assumed")
_PARTS = ("value", "status", "source")
_MAX_CHAIN = 16


class Origin(NamedTuple):
    """How far a figure can be trusted, and who says so."""

    status: str
    source: str


class Figure(NamedTuple):
    """The value of a setting, and where it came from."""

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
    """Reads the files of one kind of record. `inherit` gives the figures of anything but a TOML file.

    A file of an earlier format may also state the `removed` settings. `upgrade` takes the figures that a file
    states, those that it inherits and its format, and returns what it would state in today's format.
    """

    record: type[Settings]
    inherit: Callable[[str], Figures]
    merge: Callable[[Figures, Figures], Figures] = operator.or_
    removed: Mapping[str, Kind] = field(default_factory=dict)
    upgrade: Callable[[Figures, Figures, int], Figures] = lambda stated, *_: stated

    def read_file(self, path: Path, heirs: tuple[str, ...] = ()) -> Figures:
        """`heirs` are the real paths of the files that led here, each of which extends the next."""
        text, real = read_text(path), os.path.realpath(path)
        if real in heirs:
            raise InputError(f"{path} extends itself, directly or through other files")
        if len(heirs) > _MAX_CHAIN:
            raise InputError(f"{heirs[0]} extends a chain of more than {_MAX_CHAIN} files; merge some")
        return self.read(text, str(path), path.parent, (*heirs, real))

    def read(self, text: str, label: str, folder: Path = Path(), heirs: tuple[str, ...] = ()) -> Figures:
        table, stored_format = parse_toml_and_format(text, label, FORMAT_VERSION)
        removed = self.removed if stored_format < FORMAT_VERSION else {}
        general = {"extends": "", "status": "assumed", "source": label}
        for key in [key for key in table if key.lower() in general]:
            kind = _STATUS if key.lower() == "status" else TEXT
            with _at(text, label, key):
                general[key.lower()] = kind.parse(key, table.pop(key))
        parent = general.pop("extends").strip()
        own: Figures = {}
        for key, entry in table.items():
            with _at(text, label, key):
                refuse_misspelt("key", key.lower(), ["extends", "status", "source", "format"], cutoff=0.8)
                name = spelling_of(key)
                if name not in removed:
                    name = self.record.lookup(key).key
                if name in own:
                    raise InputError(f"{name} is given twice; keep one")
                own[name] = _figure(key, removed.get(name) or self.record.lookup(key).kind, entry, general)
        if parent.lower().endswith(".toml"):
            inherited = self.read_file(folder / as_path(parent), heirs)
        elif parent:
            with _at(text, label, "extends"):
                inherited = self.inherit(str(folder / parent) if os.path.isfile(folder / parent) else parent)
        else:
            inherited = {}
        own = self.upgrade(own, inherited, stored_format)
        return self.merge(inherited, {"name": Figure(Path(label).stem, Origin("assumed", label))} | own)


@contextmanager
def _at(text: str, label: str, key: str) -> Iterator[None]:
    """Like `located`, but the line of `key` is searched for only after an error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}, line {line_of(text, key)}: {error}") from None


def _figure(key: str, kind: Kind, entry: object, general: dict[str, str]) -> Figure:
    """`entry` is a value, or a table with its own status and source in place of the `general` ones."""
    stated = entry if isinstance(entry, dict) else {"value": entry}
    parts = general | {part.lower(): value for part, value in stated.items()}
    for part in parts.keys() - _PARTS:
        raise unknown(f"part of {key}", part, _PARTS)
    source, citations = TEXT.parse(f"source of {key}", parts["source"]), _citations()
    cited, colon, remark = source.partition(":")
    source = citations[cited] + colon + remark if cited in citations else source
    origin = Origin(_STATUS.parse(f"status of {key}", parts["status"]), source)
    return Figure(kind.parse(key, parts.get("value")), origin)
