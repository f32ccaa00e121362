"""What a sweep varies: which setting a key names, and the values that a list or range stands for."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import cache
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

from l2sim.cases.starts import START
from l2sim.errors import InputError, unknown
from l2sim.hardware.soc import DEFAULT, MAX_L2_LINES, UNSETTLED, Soc
from l2sim.running.model import CACHE, ENGINE
from l2sim.schedules.families import FAMILIES
from l2sim.settings import units
from l2sim.settings.fields import Settings
from l2sim.settings.values import TEXT, Kind, choice, either, integer
from l2sim.workload import Gemm, Kernel, load_kernel

MAX_VALUES = 100_000
WHOLE = ("soc", "kernel", "schedule")
MODEL = {"engine": ENGINE, "cache": CACHE, "start": START, "assume": choice(DEFAULT, *UNSETTLED)}
_UNITS = units.BYTES | units.BYTES_PER_S | units.HERTZ
_RANGE_FORMS = "a range is LOW:HIGH, LOW:HIGH:STEP or LOW:HIGH:xFACTOR, rising"


def _tile(value: object) -> str:
    sides = value if isinstance(value, tuple | list) else re.split("[x*\u00d7]", str(value).lower())
    return "x".join(load_kernel(tile=sides).tile.split("x")[: len(sides)])


_DERIVED = {
    ("soc", "l2_sets"): integer(1, MAX_L2_LINES),
    ("kernel", "tile"): Kind("MxNxK or MxN, such as 128x256x256", _tile),
}
_RECORDS: list[tuple[str, type[Settings]]] = [
    ("gemm", Gemm),
    ("soc", Soc),
    ("kernel", Kernel),
    *(("schedule", family) for family in FAMILIES.values()),
]


class Target(NamedTuple):
    """`owner` is gemm, soc, kernel or schedule; "model"; or "whole", to exchange one of those three."""

    owner: str
    setting: str
    kind: Kind


@cache
def _targets() -> dict[str, Target]:
    """By every spelling: with its owner before it or not, and by key or attribute."""
    targets = {name: Target("whole", name, TEXT) for name in WHOLE}
    targets |= {name: Target("model", name, kind) for name, kind in MODEL.items()}
    spelt = [(key, Target(owner, key, kind)) for (owner, key), kind in _DERIVED.items()]
    for owner, record in _RECORDS:
        for spec in record.settings().values():
            if spec.kind is not TEXT:
                spelt += [(name, Target(owner, spec.key, spec.kind)) for name in (spec.key, spec.attribute)]
    for name, target in spelt:
        for spelling in (name, f"{target.owner}.{name}"):
            known = targets.setdefault(spelling, target)
            # Two families may give one name different limits.
            if known.owner == target.owner and target.kind.allowed not in known.kind.allowed:
                targets[spelling] = known._replace(kind=either(known.kind, target.kind))
    return targets


@cache
def target_of(key: str) -> Target:
    spelling = re.sub(r"^problem\.", "gemm.", key.strip().lower().replace("-", "_"))
    if spelling not in _targets():
        others = "Give a setting of the problem, chip, kernel or schedule, or one of " + ", ".join(
            [*WHOLE, *MODEL]
        )
        raise unknown(
            "key to vary", key, (name for name in _targets() if ("." in name) == ("." in key)), others
        )
    return _targets()[spelling]


def values_of(key: str, given: object) -> list[Any]:
    """The checked values, in order and each once. A whole chip, kernel or schedule is left as it is."""
    target = target_of(key)
    if isinstance(given, str):
        entries: Iterable[Any] = _pieces(given)
    else:
        entries = given if isinstance(given, Iterable) and not isinstance(given, dict) else [given]
    whole = target.owner == "whole"
    checked = (
        entries if whole else (value for entry in entries for value in _checked(key, target.kind, entry))
    )
    values = list(islice(checked, MAX_VALUES + 1))
    if not 0 < len(values) <= MAX_VALUES:
        raise InputError(
            f"{key} has {'too many' if values else 'no'} values; it must have 1 to {MAX_VALUES:,}"
        )
    return values if whole else list(dict.fromkeys(values))


def _pieces(text: str) -> list[str]:
    """Values stand between commas; or between semicolons, if they are lists themselves."""
    if ";" in text:
        return [piece.strip() for piece in text.split(";") if piece.strip()]
    # A comma before KEY=VALUE goes on with a schedule's parameters.
    return [piece.strip() for piece in re.split(r",(?![^,:]*=)", text) if piece.strip()]


def _checked(key: str, kind: Kind, entry: object) -> Iterator[Any]:
    parts = re.split(r":|\.\.", entry) if isinstance(entry, str) and kind is not START else []
    for value in _range(key, kind, str(entry), parts) if len(parts) > 1 else [entry]:
        yield kind.parse(key, value)


def _range(key: str, kind: Kind, text: str, parts: list[str]) -> Iterator[int | float]:
    """In decimal arithmetic, so that 0.1:0.3:0.1 ends on 0.3."""
    ends = [kind.parse(key, part) for part in parts[:2]]
    stride = parts[2].strip().lower() if len(parts) == 3 else "1"
    multiplies = stride.startswith(("x", "*"))
    step = units.parse_quantity(stride[multiplies:], _UNITS)
    numeric = all(isinstance(end, Real) and not isinstance(end, bool) for end in ends)
    if not numeric or len(parts) > 3 or step is None or step <= multiplies or not multiplies <= bool(ends[0]):
        raise InputError(f"{key} is {text!r}; {_RANGE_FORMS}")
    low, high = (Decimal(str(end)) for end in ends)
    if high < low:
        raise InputError(f"{key} is {text!r}; {_RANGE_FORMS}")
    count = (high / low).ln() / step.ln() if multiplies else (high - low) / step
    if count >= MAX_VALUES:
        raise InputError(f"{key} is {text!r}, which has more than {MAX_VALUES:,} values; give a larger step")
    while low <= high:
        yield int(low) if low == int(low) else float(low)
        low = low * step if multiplies else low + step


def show(key: str, value: Any) -> str:
    """As a person would type it."""
    kind = target_of(key).kind
    return kind.show(tuple(value) if isinstance(value, list) else value)
