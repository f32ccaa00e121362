"""`Settings`, the base class of input records such as Soc, Kernel and Gemm.

A record declares each field with `setting`, as in

    l2_size_bytes: int = setting(size(1, 2**34), "The size of the shared L2.", key="l2_size")

That one line lets the field be given as a number or as text such as "96MiB", checks its range, and describes
it to users. The field has two names: its *attribute* in Python, and its *key* in files and after `--set`.
docs/reference/settings.md is generated from these declarations.
"""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

from l2sim.base.errors import InputError, unknown
from l2sim.base.settings.values import Kind

_S = TypeVar("_S", bound="Settings")


class Setting(NamedTuple):
    """The declaration of one field of a Settings record.

    Attributes:
        key: The name in files and after `--set`, where the value carries the unit, such as `l2_size`.
        attribute: The name in Python, which carries the unit, such as `l2_size_bytes`.
        kind: The values that the field accepts.
        meaning: One or two plain sentences that describe the setting to users.
        required: Whether the field has no default.
        group: The heading under which the manual lists the setting, if its record has many.
    """

    key: str
    attribute: str
    kind: Kind
    meaning: str
    required: bool
    group: str = ""


def setting(kind: Kind, meaning: str, default: Any = MISSING, key: str = "", group: str = "") -> Any:
    """Declare a field of a Settings record. `key` is needed only where it differs from the field's name."""
    return field(default=default, metadata={"kind": kind, "meaning": meaning, "key": key, "group": group})


def spelling_of(key: str) -> str:
    """Return a key that a user typed as the records spell it: `L2-Size` is `l2_size`."""
    return key.strip().lower().replace("-", "_")


@cache
def _settings_of(record: Any) -> dict[str, Setting]:
    """Return the declarations of a record's fields, by key."""
    specs = {}
    for declared in fields(record):
        if about := declared.metadata:
            key = about["key"] or declared.name
            is_required = declared.default is MISSING
            specs[key] = Setting(
                key, declared.name, about["kind"], about["meaning"], is_required, about["group"]
            )
    return specs


@dataclass(frozen=True)
class Settings:
    """A frozen record whose fields, declared with `setting`, are converted and checked as it is built."""

    def __post_init__(self) -> None:
        for spec in self.settings().values():
            self._derive(spec.attribute, spec.kind.parse(spec.key, getattr(self, spec.attribute)))

    def _derive(self, attribute: str, value: object) -> None:
        """Set a field of this frozen record. Call this only on a record that is still being built."""
        object.__setattr__(self, attribute, value)

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        """Return the declaration of each field, by key."""
        return _settings_of(cast(Any, cls))

    @classmethod
    def lookup(cls, key: str) -> Setting:
        """Return the declaration of the field with this key or attribute name, or raise InputError."""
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
        """Build a record from values by key or attribute name. A value may be text with a unit."""
        given = {cls.lookup(key).attribute: value for key, value in values.items()}
        required = [spec for spec in cls.settings().values() if spec.required]
        if missing := [spec.key for spec in required if spec.attribute not in given]:
            raise InputError(f"no value for {', '.join(missing)}")
        return cls(**given)

    def replace(self: _S, **changes: object) -> _S:
        """Return a copy with these settings changed. A value may be text with a unit."""
        return replace(self, **{self.lookup(key).attribute: value for key, value in changes.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return the value of each setting, by key."""
        return {key: getattr(self, spec.attribute) for key, spec in self.settings().items()}


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Turn ["cores=20"] into {"cores": "20"}. If a key is repeated, its last value counts."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{assignment!r} must have the form KEY=VALUE")
        values[key.strip()] = value.strip()
    return values


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the settings of `--set` into the chip's and the kernel's, and remove their prefixes.

    For example, {"cores": 8, "kernel.buffers": 1} gives {"cores": 8} and {"buffers": 1}.
    """
    of_chip = {key.removeprefix("soc."): settings[key] for key in settings if not key.startswith("kernel.")}
    of_kernel = {key.removeprefix("kernel."): settings[key] for key in settings if key.startswith("kernel.")}
    return of_chip, of_kernel
