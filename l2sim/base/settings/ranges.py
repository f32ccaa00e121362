"""Lists and ranges of values as people type them, such as `1,2,4`, `8MiB:64MiB:8MiB` or `1:4096:x2`."""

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
_RANGE_FORMS = "a range is LOW:HIGH, LOW:HIGH:STEP or LOW:HIGH:xFACTOR, with values rising from LOW to HIGH"


def pieces(text: str) -> list[str]:
    """Split a list at its commas, or at its semicolons if it has any, so that items can be lists too."""
    if ";" in text:
        return [piece.strip() for piece in text.split(";") if piece.strip()]
    # A comma before KEY=VALUE is inside one item, as in `n-group:width=2,zigzag=false`.
    return [piece.strip() for piece in re.split(r",(?![^,:]*=)", text) if piece.strip()]


def ends_of(text: str) -> list[str]:
    """Split a range into LOW, HIGH and any step. Two dots may stand for a colon."""
    return re.split(r":|\.\.", text)


def expanded(key: str, kind: Kind, entry: object) -> Iterator[Any]:
    """Yield each value of a range, or the one value that `entry` is, after checking it against `kind`."""
    parts = ends_of(entry) if isinstance(entry, str) else []
    for value in _range(key, kind, str(entry), parts) if len(parts) > 1 else [entry]:
        yield kind.parse(key, value)


def _range(key: str, kind: Kind, text: str, parts: list[str]) -> Iterator[int | float]:
    """Yield the numbers of a range. The arithmetic is decimal, so that 0.1:0.3:0.1 ends on 0.3."""
    ends = [kind.parse(key, part) for part in parts[:2]]
    step_text = parts[2].strip().lower() if len(parts) == 3 else "1"
    multiplies = step_text.startswith(("x", "*"))
    step = units.parse_quantity(step_text[1:] if multiplies else step_text, _UNITS)
    malformed = InputError(f"{key} is {text!r}; {_RANGE_FORMS}")
    is_numeric = all(isinstance(end, Real) and not isinstance(end, bool) for end in ends)
    if not is_numeric or len(parts) > 3 or step is None:
        raise malformed
    low, high = (Decimal(str(end)) for end in ends)
    rises = (step > 1 and low != 0) if multiplies else step > 0
    if high < low or not rises:
        raise malformed
    count = (high / low).ln() / step.ln() if multiplies else (high - low) / step
    if count >= MAX_VALUES:
        raise InputError(f"{key} is {text!r}, which has more than {MAX_VALUES:,} values; give a larger step")
    while low <= high:
        yield int(low) if low == int(low) else float(low)
        low = low * step if multiplies else low + step
