"""What tuning saves on each shape of a list."""

from typing import TYPE_CHECKING

from l2sim.plots import style
from l2sim.tuning.shape_choices import ShapeTuning

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BARS = 24


def draw_gains(tuning: ShapeTuning, ax: "Axes") -> None:
    """The shapes that take the most time in all, with the longest on top."""
    rows = sorted(tuning.rows, key=lambda row: row.shape.count * row.baseline_time_us)[-_MAX_BARS:]
    socs, places = list(tuning.totals), range(len(rows))
    low, high = zip(*((100 * gain for gain in row.gain_range) for row in rows), strict=True)
    ax.plot([100 * row.gain for row in rows], places, "o", color=style.BLUE, label="default assumption")
    ax.hlines(places, low, high, lw=7, alpha=0.3, color=style.BLUE, label="other assumptions")
    ax.axvline(0, color=style.BLACK, lw=0.8)
    names = (f"{row.shape.name} on {row.soc}" if len(socs) > 1 else row.shape.name for row in rows)
    ax.set_yticks(places, [style.literal(name[:60]) for name in names], fontsize="small")
    which = (
        f"the {len(rows)} longest of {len(tuning.rows):,} shapes" if len(rows) < len(tuning.rows) else "shape"
    )
    style.dress(ax, style.caption(*socs), "time saved against the recipe (%)", which)
    style.legend(ax)


PICTURES = {ShapeTuning: {"gains": draw_gains}}
