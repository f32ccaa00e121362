"""Frozen records whose fields are checked, described, and can be set by name from text."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

from l2sim.base.errors import InputError, unknown
from l2sim.base.settings.values import Kind

_S = TypeVar("_S", bound="Settings")


class Setting(NamedTuple):
    """The specification of one field of a Settings record."""

    key: str  # as typed after --set and in files, where the value carries the unit
    attribute: str  # in Python, where the name carries it
    kind: Kind
    meaning: str
    required: bool


def setting(kind: Kind, meaning: str, default: Any = MISSING, key: str = "") -> Any:
    """Declare a field of a Settings record. `key` is needed only where it differs from the field's name."""
    return field(default=default, metadata={"kind": kind, "meaning": meaning, "key": key})


def spelling_of(key: str) -> str:
    """Return a key that a user typed as the records spell it: `L2-Size` is `l2_size`."""
    return key.strip().lower().replace("-", "_")


@cache
def _settings_of(record: Any) -> dict[str, Setting]:
    described = (
        Setting(about["key"] or f.name, f.name, about["kind"], about["meaning"], f.default is MISSING)
        for f in fields(record)
        if (about := f.metadata)
    )
    return {spec.key: spec for spec in described}


@dataclass(frozen=True)
class Settings:
    """Base of the input records. Every field declared with `setting` is checked on construction."""

    def __post_init__(self) -> None:
        for spec in self.settings().values():
            self._derive(spec.attribute, spec.kind.parse(spec.key, getattr(self, spec.attribute)))

    def _derive(self, attribute: str, value: object) -> None:
        object.__setattr__(self, attribute, value)

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        return _settings_of(cast(Any, cls))

    @classmethod
    def lookup(cls, key: str) -> Setting:
        """The setting with this key or attribute name."""
        if spec := cls.settings().get(key):
            return spec
        wanted = spelling_of(key)
        for spec in cls.settings().values():
            if wanted in (spec.key, spec.attribute):
                return spec
        owner = getattr(cls, "family", "") or cls.__name__.lower()
        hint = "`l2sim socs NAME` lists them" if owner == "soc" else ""
        raise unknown(f"{owner} setting", key, cls.settings(), hint)

    @classmethod
    def from_keys(cls: type[_S], values: Mapping[str, object]) -> _S:
        """The record with these settings, by key or attribute name. Values may be text with units."""
        given = {cls.lookup(key).attribute: value for key, value in values.items()}
        required = [spec for spec in cls.settings().values() if spec.required]
        if missing := [spec.key for spec in required if spec.attribute not in given]:
            raise InputError(f"no value for {', '.join(missing)}")
        return cls(**given)

    def replace(self: _S, **changes: object) -> _S:
        """A copy with these settings changed. Values may be text with units."""
        return replace(self, **{self.lookup(key).attribute: value for key, value in changes.items()})

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, spec.attribute) for key, spec in self.settings().items()}


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """{"cores": "20"} from ["cores=20"]. The last value of a key counts."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{assignment!r} must have the form KEY=VALUE")
        values[key.strip()] = value.strip()
    return values


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The chip's changes and the kernel's, less their prefixes, from keys as `--set` takes them."""
    of_chip = {key.removeprefix("soc."): settings[key] for key in settings if not key.startswith("kernel.")}
    of_kernel = {key.removeprefix("kernel."): settings[key] for key in settings if key.startswith("kernel.")}
    return of_chip, of_kernel
