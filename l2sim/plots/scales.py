"""The unit in which each setting is drawn."""

from collections.abc import Sequence
from typing import Any

from l2sim.plots import style
from l2sim.settings.units import BYTES, HERTZ
from l2sim.settings.values import BANDWIDTH, CLOCK
from l2sim.studies.axes import show, target_of

_UNITS_BY_ENDING = {
    ("_per_cycle",): "B/cycle",
    ("_cycles",): "cycles",
    ("_us",): "µs",
    (".m", ".n", ".k", ".lda", ".ldb", ".ldc", "tile", "tile_m", "tile_n", "tile_k", "_depth"): "elements",
    ("group_rows", "group_depths", "alignment", "_elements", "cube_edge"): "elements",
    ("width", "group_m", "block_m", "block_n", "window", "threshold", "max_swizzle"): "tiles",
    ("_factor", "_ratio", "jitter", "overlap", "capacity"): "ratio",
}


def scaled(key: str, values: Sequence[Any]) -> tuple[str, list[Any]]:
    """The label of an axis for this setting, and its values in the label's unit: numbers, or else text."""
    owner, setting, kind = target_of(key)
    unit = next((unit for ends, unit in _UNITS_BY_ENDING.items() if f"{owner}.{setting}".endswith(ends)), "")
    if not all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        return f"{key} ({unit})" if unit else key, [style.literal(show(key, value)) for value in values]
    scale = 1
    if setting.endswith(("_size", "_pitch")):
        unit = next((unit for unit in ("MiB", "KiB") if max(values) >= BYTES[unit]), "B")
        scale = BYTES[unit]
    elif kind.allowed in (BANDWIDTH.allowed, CLOCK.allowed):
        unit, scale = ("MHz", HERTZ["MHz"]) if kind is CLOCK else ("GB/s", BYTES["GB"])
    elif setting.startswith("macs_"):
        unit = "MACs/cycle"
    return f"{key} ({unit or 'count'})", [value / scale for value in values]
