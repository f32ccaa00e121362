"""Lists and ranges of values, as people type them."""

import re
from collections.abc import Iterator
from decimal import Decimal
from numbers import Real
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.settings import units
from l2sim.base.settings.values import Kind

MAX_VALUES = 100_000
_UNITS = units.BYTES | units.BYTES_PER_S | units.HERTZ
_RANGE_FORMS = "a range is LOW:HIGH, LOW:HIGH:STEP or LOW:HIGH:xFACTOR, rising"


def pieces(text: str) -> list[str]:
    """Values stand between commas; or between semicolons, if they are lists themselves."""
    if ";" in text:
        return [piece.strip() for piece in text.split(";") if piece.strip()]
    # A comma before KEY=VALUE goes on with a schedule's parameters.
    return [piece.strip() for piece in re.split(r",(?![^,:]*=)", text) if piece.strip()]


def ends_of(text: str) -> list[str]:
    """LOW, HIGH and any step."""
    return re.split(r":|\.\.", text)


def expanded(key: str, kind: Kind, entry: object) -> Iterator[Any]:
    """The checked values that a range stands for, or the one value that `entry` is."""
    parts = ends_of(entry) if isinstance(entry, str) else []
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
