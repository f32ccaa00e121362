"""Predicted against measured times."""

from typing import TYPE_CHECKING

from l2sim.errors import InputError
from l2sim.plots.style import GREY, dress, legend, literal, series
from l2sim.validation.boards import Calibration
from l2sim.validation.scores import APART, Row, Validation

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_times(validation: Validation, ax: "Axes") -> None:
    for index, (source, rows) in enumerate(_scored(validation).items()):
        times = [row.measured_us for row in rows], [row.predicted_us for row in rows]
        ax.loglog(*times, linestyle="", markersize=4, alpha=0.8, label=literal(source), **series(index))
    ends = ax.get_xlim()
    ax.plot(ends, ends, color=GREY, linewidth=0.8, zorder=0)
    dress(ax, _title(validation), "measured time (us)", "predicted time (us)")
    legend(ax)


def draw_errors(validation: Validation, ax: "Axes") -> None:
    for index, (source, rows) in enumerate(_scored(validation).items()):
        points = [row.measured_us for row in rows], [100 * (row.error or 0) for row in rows]
        ax.semilogx(*points, linestyle="", markersize=4, alpha=0.8, label=literal(source), **series(index))
    ax.axhspan(-100 * APART, 100 * APART, color=GREY, alpha=0.12, linewidth=0, zorder=0)
    dress(ax, _title(validation), "measured time (us)", "error of the prediction (%)")
    legend(ax)


def draw_calibration(calibration: Calibration, ax: "Axes") -> None:
    draw_errors(calibration.cross_validated or calibration.after, ax)


def _scored(validation: Validation) -> dict[str, list[Row]]:
    by_source: dict[str, list[Row]] = {}
    for row in validation.rows:
        if row.error is not None and not row.left_out:
            by_source.setdefault(row.source, []).append(row)
    if not by_source:
        raise InputError("there is nothing to plot: no row has both a measured and a predicted time")
    return by_source


def _title(validation: Validation) -> str:
    total = validation.total
    return f"{total.rows} rows: mean error {total.mean_error:.1%}, worst {total.worst_error:.1%}"


PICTURES = {
    Validation: {"times": draw_times, "errors": draw_errors},
    Calibration: {"errors": draw_calibration},
}
