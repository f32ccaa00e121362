"""Gives every picture the same colours, labels and legend, without touching Matplotlib's global settings."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import offset_copy

Pictures = Mapping[type, Mapping[str, Callable[..., None]]]
"""Maps each class of result to its pictures by name, with the default first. Each is `draw(result, ax)`."""

# This is the palette of Okabe and Ito, whose colours stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PURPLE, SKY, BLACK = "#CC79A7", "#56B4E9", "#000000"
GREY = "#666666"
COLOURS = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, BLACK)
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
COLOUR_MAP = "cividis"
_TITLE_COLUMNS = 88


def series(index: int) -> dict[str, Any]:
    """Return the colour and marker of one of several lines. The marker tells them apart in grey too."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def literal(text: object) -> str:
    """Escape a user's text, so that Matplotlib shows it as it is.

    Otherwise a dollar sign would begin mathematics, and a legend would hide a label that begins with "_".
    """
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text)).replace("$", r"\$")
    return f" {printable}" if printable.startswith("_") else printable


def caption(*parts: object) -> str:
    """Join the parts that are not empty into a title, which says that its figures are simulated."""
    return f"{', '.join(str(part) for part in parts if part)} (simulated)"


def plain_log_ticks(axis: Axis) -> None:
    """Label a logarithmic axis 200, 500, 1,000, and not in powers of ten."""
    low, high = sorted(axis.get_view_interval())
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 3000 * low else (1,)))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(NullFormatter())


def dress(
    ax: Axes, title: str, x_label: str, y_label: str, *other_axes: Axes, grid: bool = True, columns: int = 3
) -> None:
    """Give a picture its title, axis labels, grid and legend. Each label should end in its unit.

    `other_axes` share the picture, as a second y axis does. Whatever has a label, on any of the axes, goes
    into one legend of `columns` columns. That lies under the x label, where it hides no data.
    """
    lines = textwrap.wrap(literal(title), _TITLE_COLUMNS, max_lines=3)
    ax.set_title("\n".join(lines), loc="left", fontsize="medium", wrap=True)
    ax.set(xlabel=literal(x_label), ylabel=literal(y_label))
    if grid:
        ax.grid(alpha=0.25, linewidth=0.6)
        ax.set_axisbelow(True)
    if handles := [handle for axes in (ax, *other_axes) for handle in axes.get_legend_handles_labels()[0]]:
        below = offset_copy(ax.transAxes, ax.figure, y=-34, units="points")  # type: ignore[arg-type]
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
        ax.legend(handles=handles, ncols=columns, fontsize="small", frameon=False, **place)
