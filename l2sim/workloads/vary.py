"""Reads the `vary` argument of `tune_tiles`, which lists the values that a search may give to a setting."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from l2sim.base.errors import InputError, unknown
from l2sim.base.settings.values import TEXT, Kind, as_list, several

MAX_AXIS_VALUES = 256

Vary = Mapping[str, object]
"""The values of each setting, as in {"tile_m": [64, 128]} or {"tile_m": "64,128"}."""


def parse_vary(vary: Vary, axes: Sequence[str], kind_of: Callable[[str], Kind]) -> dict[str, list[Any]]:
    """Return the values that the caller gave for any of the `axes`, without repeats.

    `kind_of` returns the Kind that parses the values of an axis.
    """
    if not isinstance(vary, Mapping):
        raise InputError(f"vary is {vary!r}; it must be a mapping such as {{'tile_m': [64, 128]}}")
    values = {}
    for key, given in vary.items():
        axis = key if key in axes else str(key).strip().lower().replace("-", "_").removeprefix("kernel.")
        if axis not in axes:
            raise unknown("axis", str(key), axes)
        if isinstance(given, str):
            listed = [part.replace("+", ",") for part in several(TEXT).parse(axis, given) or [given]]
        else:
            listed = list(given[: MAX_AXIS_VALUES + 1]) if isinstance(given, range) else as_list(given)
        if not 0 < len(listed) <= MAX_AXIS_VALUES:
            raise InputError(f"{axis} is given {len(listed):,} values; it takes 1 to {MAX_AXIS_VALUES}")
        values[axis] = list(dict.fromkeys(kind_of(axis).parse(axis, value) for value in listed))
    return values
