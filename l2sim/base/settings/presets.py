"""Reading the TOML files that describe chips and kernels, whether they are bundled or a user's own.

A file may extend another, and may say where each of its values came from:

    format = 2
    extends = "910B2"
    cores = 32
    l2_size = { value = "128MiB", status = "documented", source = "the draft data sheet" }

`extends` names a preset or another file, whose path is relative to the file that names it. A chip may also
extend a family, such as `families/a2`, or a CANN ini file. A `status` or a `source` at the top of a file
applies to every setting in that file that gives none. Without them, a value counts as assumed, and its source
is the file. A source may begin with one of the short names in models/sources.toml.

Keys may be in any letter case. A key that is unknown or repeated is an error. A file with no `format` is read
as format 1, and is upgraded in memory.
"""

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
from l2sim.base.settings.values import TEXT, Kind, described

# This is the format of TOML files, studies' results and checkpoints. migrations.py upgrades older ones.
FORMAT_VERSION = 2
STATUS = described(
    {
        "documented": "The chip's maker has published the value.",
        "measured": "The source that is cited has measured the value.",
        "fitted": "The value was fitted to published times, or to yours by `l2sim calibrate`.",
        "assumed": "The value is an estimate, a default, or one that you set.",
    }
)
_ENTRY_KEYS = ("value", "status", "source")
MAX_EXTENDS_DEPTH = 16


class Origin(NamedTuple):
    """Where a setting's value came from.

    `status` is "documented", "measured", "fitted" or "assumed", and `source` cites the evidence.
    """

    status: str
    source: str


class SourcedValue(NamedTuple):
    """A setting's value together with its status and source. Some names in the code call this a *figure*."""

    value: Any
    origin: Origin


SourcedSettings = dict[str, SourcedValue]  # A record's settings are held by key.


def values_of(figures: SourcedSettings) -> dict[str, Any]:
    """Return each setting's value, without its origin."""
    return {key: figure.value for key, figure in figures.items()}


@cache
def bundled(folder: str) -> dict[str, str]:
    """Return the text of each TOML file in one folder of the bundled models, by the file's stem."""
    root = files("l2sim_models")
    for part in Path(folder).parts:
        root = root / part
    found = sorted((entry for entry in root.iterdir() if entry.name.endswith(".toml")), key=lambda e: e.name)
    return {entry.name.removesuffix(".toml"): entry.read_text(encoding="utf-8") for entry in found}


@cache
def _citations() -> dict[str, str]:
    """Return the full citation for each short name that a `source` may begin with."""
    return parse_toml(bundled(".")["sources"], "sources", FORMAT_VERSION)


@dataclass(frozen=True)
class PresetReader:
    """A reader of the files that describe one kind of record.

    Attributes:
        record: The class whose settings the files state, such as Soc.
        inherit: A function that returns the settings of what a file `extends`, if that is not a TOML file.
        merge: A function that combines the inherited settings with those that the file states.
        removed: The settings that only a file of an earlier format may state.
        upgrade: A function that takes a file's stated settings, its inherited settings and its format, and
            returns what the file would state in today's format.
    """

    record: type[Settings]
    inherit: Callable[[str], SourcedSettings]
    merge: Callable[[SourcedSettings, SourcedSettings], SourcedSettings] = operator.or_
    removed: Mapping[str, Kind] = field(default_factory=dict)
    upgrade: Callable[[SourcedSettings, SourcedSettings, int], SourcedSettings] = lambda stated, *_: stated

    def read_file(self, path: Path, heirs: tuple[str, ...] = ()) -> SourcedSettings:
        """Return the settings of a TOML file, with those that it inherits.

        `heirs` are the real paths of the files that led here, each of which extends the next.
        """
        text, real = read_text(path), os.path.realpath(path)
        if real in heirs:
            raise InputError(f"{path} extends itself, directly or through other files")
        if len(heirs) > MAX_EXTENDS_DEPTH:
            raise InputError(
                f"{heirs[0]} extends a chain of more than {MAX_EXTENDS_DEPTH} files; merge some of them"
            )
        return self.read(text, str(path), path.parent, (*heirs, real))

    def read(
        self, text: str, label: str, folder: Path = Path(), heirs: tuple[str, ...] = ()
    ) -> SourcedSettings:
        """Return the settings in TOML text, with those that it inherits.

        `label` names the text in messages. A relative path in `extends` is looked for in `folder`.
        """
        table, stored_format = parse_toml_and_format(text, label, FORMAT_VERSION)
        removed = self.removed if stored_format < FORMAT_VERSION else {}
        file_wide = {"extends": "", "status": "assumed", "source": label}
        for key in [key for key in table if key.lower() in file_wide]:
            kind = STATUS if key.lower() == "status" else TEXT
            with _located_at_key(text, label, key):
                file_wide[key.lower()] = kind.parse(key, table.pop(key))
        parent = file_wide.pop("extends").strip()
        stated: SourcedSettings = {}
        for key, entry in table.items():
            with _located_at_key(text, label, key):
                refuse_misspelt("key", key.lower(), ["extends", "status", "source", "format"], cutoff=0.8)
                name = spelling_of(key)
                if name not in removed:
                    name = self.record.lookup(key).key
                if name in stated:
                    raise InputError(f"{name} is given twice; keep one")
                kind = removed.get(name) or self.record.lookup(key).kind
                stated[name] = _parse_entry(key, kind, entry, file_wide)
        if parent.lower().endswith(".toml"):
            inherited = self.read_file(folder / as_path(parent), heirs)
        elif parent:
            with _located_at_key(text, label, "extends"):
                inherited = self.inherit(str(folder / parent) if os.path.isfile(folder / parent) else parent)
        else:
            inherited = {}
        stated = self.upgrade(stated, inherited, stored_format)
        default_name = SourcedValue(Path(label).stem, Origin("assumed", label))
        return self.merge(inherited, {"name": default_name} | stated)


@contextmanager
def _located_at_key(text: str, label: str, key: str) -> Iterator[None]:
    """Put the file and the line of `key` before any InputError from the block.

    Unlike `located`, this searches for the line only after an error.
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}, line {line_of(text, key)}: {error}") from None


def _parse_entry(key: str, kind: Kind, entry: object, file_wide: dict[str, str]) -> SourcedValue:
    """Return the value and the origin that a file's `entry` gives for `key`.

    The entry is a bare value, or a table that may have a status and a source in place of the `file_wide`
    ones.
    """
    stated = entry if isinstance(entry, dict) else {"value": entry}
    parts = file_wide | {part.lower(): value for part, value in stated.items()}
    for part in parts.keys() - _ENTRY_KEYS:
        raise unknown(f"part of {key}", part, _ENTRY_KEYS)
    source, citations = TEXT.parse(f"source of {key}", parts["source"]), _citations()
    cited, colon, remark = source.partition(":")
    source = citations[cited] + colon + remark if cited in citations else source
    origin = Origin(STATUS.parse(f"status of {key}", parts["status"]), source)
    return SourcedValue(kind.parse(key, parts.get("value")), origin)
