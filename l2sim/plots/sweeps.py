"""Pictures of a sweep."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from l2sim.errors import InputError, unknown
from l2sim.plots import style
from l2sim.plots.scales import scaled
from l2sim.settings.units import BYTES
from l2sim.studies.axes import show, target_of
from l2sim.studies.sweeps import Row, Sweep
from l2sim.workload.arithmetic import ceil_div
from l2sim.workload.gemm import Gemm

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LINES = 16
_MAX_TICKS = 12
_MAX_NUMBERED_CELLS = 120
_VALUES = {
    "time_us": ("time (µs)", 1),
    "tflops": ("throughput (TFLOPS)", 1),
    "l2_read_hit_rate": ("L2 read hits (%)", 0.01),
    "memory_read_bytes": ("read from memory (MiB)", BYTES["MiB"]),
    "memory_write_bytes": ("written to memory (MiB)", BYTES["MiB"]),
}


def _levels(sweep: Sweep) -> dict[str, list[Any]]:
    """Each key's values: rising if they are numbers, and otherwise as given."""
    levels = {key: list(dict.fromkeys(row[key] for row in sweep.rows)) for key in sweep.varied}
    return {
        key: sorted(values) if all(isinstance(value, int | float) for value in values) else values
        for key, values in levels.items()
    }


def _figures(rows: Sequence[Row], value: str, column: str = "") -> Any:
    if value not in _VALUES:
        raise unknown("value", value, _VALUES)
    return np.array([row[column or value] for row in rows], float) / _VALUES[value][1]


def _title(sweep: Sweep, *more: str) -> str:
    inputs, changed = sweep.inputs, {target_of(key).owner for key in sweep.varied}
    shapes, socs = inputs["shapes"], inputs["socs"]
    workload = f"{len(shapes)} shapes" if len(shapes) > 1 else str(Gemm.from_keys(shapes[0]["gemm"]))
    workload *= len(shapes) > 1 or "gemm" not in changed
    chip = socs[0]["settings"]["name"] * (len(socs) == 1)
    return style.caption(workload, chip, "retuned" * bool(inputs["retune"]), *more)


def draw_sweep(sweep: Sweep, ax: "Axes", value: str = "time_us") -> None:
    """Lines against one key; a heat map for more."""
    varying = sum(len(values) > 1 for values in _levels(sweep).values())
    (draw_heat_map if varying > 1 else draw_lines)(sweep, ax, value=value)


def _chosen(levels: dict[str, list[Any]], key: str | None, taken: str = "") -> str:
    others = sorted((one for one in levels if one != taken), key=lambda one: len(levels[one]) == 1)
    if not others:
        raise InputError(f"a heat map needs two varied keys, and this sweep has only {taken}")
    if key is not None and key not in others:
        raise unknown("varied key", key, others)
    return key or others[0]


def draw_lines(sweep: Sweep, ax: "Axes", x: str | None = None, value: str = "time_us") -> None:
    levels = _levels(sweep)
    x = _chosen(levels, x)
    x_label, places = scaled(x, levels[x])
    others = [key for key in levels if key != x and len(levels[key]) > 1]
    if (lines := len(sweep.rows) // len(places)) > MAX_LINES:
        raise InputError(f"this would draw {lines:,} lines; the limit is {MAX_LINES}, so draw a heat-map")
    rows_at = {tuple(row[key] for key in (x, *others)): row for row in sweep.rows}
    for index, fixed in enumerate(product(*(levels[key] for key in others))):
        rows, look = [rows_at[(level, *fixed)] for level in levels[x]], style.series(index)
        label = ", ".join(f"{key} = {show(key, level)}" for key, level in zip(others, fixed, strict=True))
        dashes = "" if isinstance(places[0], str) else "-"
        ax.plot(places, _figures(rows, value), ls=dashes, ms=4, label=style.literal(label), **look)  # type: ignore[arg-type]
        if value == "time_us" and sweep.inputs["spread"]:
            band = (_figures(rows, value, f"{end}_time_us") for end in ("min", "max"))
            shade: Any = ax.fill_between if dashes else ax.vlines
            label = "other assumptions" * (index == 0)
            shade(places, *band, lw=0 if dashes else 8, color=look["color"], alpha=0.2, label=label)
    ax.set_ylim(0, ax.get_ylim()[1] * 1.05)
    _slant_long_labels(ax, places)
    style.dress(ax, _title(sweep), x_label, _VALUES[value][0])
    if others or sweep.inputs["spread"]:
        # Words along the axis may slant into the legend's usual place.
        if isinstance(places[0], str):
            ax.legend(fontsize="small")
        else:
            style.legend(ax)


def _slant_long_labels(ax: "Axes", labels: Sequence[Any]) -> None:
    if sum(len(label) + 2 for label in labels if isinstance(label, str)) > 80:
        for label in ax.get_xticklabels():
            label.set(rotation=25, ha="right", rotation_mode="anchor")


def draw_heat_map(
    sweep: Sweep, ax: "Axes", x: str | None = None, y: str | None = None, value: str = "time_us"
) -> None:
    """With more than two keys, each cell shows the fastest of its points."""
    levels = _levels(sweep)
    x = _chosen(levels, x, y or "")
    y = _chosen(levels, y, x)
    slowest_first = sorted(sweep.rows, key=lambda row: -(row["time_us"] or np.inf))
    fastest = {(row[y], row[x]): row for row in slowest_first}
    cells = _figures([fastest[at] for at in product(levels[y], levels[x])], value).reshape(len(levels[y]), -1)
    image = ax.imshow(cells, cmap=style.COLOUR_MAP, origin="lower", aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=_VALUES[value][0])
    if cells.size <= _MAX_NUMBERED_CELLS and cells.shape[1] <= _MAX_TICKS:
        for (row, column), figure in np.ndenumerate(cells):
            text = "cannot run" if np.isnan(figure) else _short(figure)
            colour = "white" if figure < (np.nanmin(cells) + np.nanmax(cells)) / 2 else "black"
            ax.text(column, row, text, color=colour, ha="center", va="center", fontsize="x-small")
    labels = []
    for axis, key in ((ax.xaxis, x), (ax.yaxis, y)):
        label, places = scaled(key, levels[key])
        ticks = range(0, len(places), ceil_div(len(places), _MAX_TICKS))
        axis.set_ticks(ticks, [_short(places[tick]) for tick in ticks])
        labels.append(label)
    _slant_long_labels(ax, [tick.get_text() for tick in ax.get_xticklabels()])
    hidden = [key for key in levels if key not in (x, y) and len(levels[key]) > 1]
    title = _title(sweep, f"fastest over {', '.join(hidden)}" * bool(hidden))
    style.dress(ax, title, labels[0], labels[1], grid=False)


def _short(figure: Any) -> str:
    return figure if isinstance(figure, str) else f"{figure:,.0f}" if figure >= 1000 else f"{figure:.4g}"


PICTURES = {
    Sweep: {"auto": draw_sweep, "lines": draw_lines, "heat-map": draw_heat_map},
}
