"""Draw predicted against measured times, for the results of `validate`, `calibrate` and `confirm`."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

from matplotlib.axes import Axes

from l2sim.base.errors import InputError
from l2sim.measuring.confirmation.agreement import NOT_MEASURED, Agreement, Confirmation, TimedCandidate
from l2sim.measuring.validation.calibration import Calibration
from l2sim.measuring.validation.predictions import Prediction
from l2sim.measuring.validation.scoring import APART, Validation
from l2sim.plots import style

_NAMED_SHAPES = 12


def draw_times(validation: Validation, ax: Axes) -> None:
    _draw_rows(validation, ax, lambda row: row.predicted_us, "predicted time (µs)")
    ax.set_yscale("log")
    ends = ax.get_xlim()
    ax.plot(ends, ends, color=style.GREY, linewidth=0.8, zorder=0)


def draw_errors(validation: Validation, ax: Axes) -> None:
    _draw_rows(validation, ax, lambda row: 100 * (row.error or 0), "error of the prediction (%)")
    ax.axhspan(-100 * APART, 100 * APART, color=style.GREY, alpha=0.12, linewidth=0, zorder=0)


def draw_calibration(calibration: Calibration, ax: Axes) -> None:
    draw_errors(calibration.cross_validated or calibration.after, ax)


def _draw_rows(validation: Validation, ax: Axes, y_of: Callable[[Prediction], Any], y_label: str) -> None:
    """Draw a point for each scored row against its measured time, with a colour for each source."""
    scored = [row for row in validation.rows if row.error is not None and not row.left_out]
    if not scored:
        raise InputError("there is nothing to plot: no row has both a measured and a predicted time")
    for index, source in enumerate(dict.fromkeys(row.source for row in scored)):
        x, y = zip(*((row.measured_us, y_of(row)) for row in scored if row.source == source), strict=True)
        ax.semilogx(x, y, ls="", ms=4, alpha=0.8, label=style.literal(source), **style.series(index))
    total = validation.total
    title = f"{total.rows} rows: mean error {total.mean_error:.1%}, worst {total.worst_error:.1%}"
    style.dress(ax, title, "measured time (µs)", y_label)


def draw_confirmation(result: Confirmation, ax: Axes) -> None:
    """Draw the schedules by name if there is one shape, and a scatter plot if there are several."""
    (draw_schedules if len(_judged(result)) == 1 else draw_scatter)(result, ax)


def draw_scatter(result: Confirmation, ax: Axes) -> None:
    """Draw every candidate's measured time against its predicted time.

    Each time is divided by the mean of its shape's times. Otherwise large shapes would be slow on both axes,
    and that alone would look like agreement.
    """
    recipes = []
    for index, shape in enumerate(_judged(result)):
        timed, measured_us, noise_us = _timed(shape)
        predicted_us = [candidate.predicted_us for candidate in timed]
        x_unit, y_unit = geometric_mean(predicted_us), geometric_mean(measured_us)
        x, y = [time / x_unit for time in predicted_us], [time / y_unit for time in measured_us]
        rank = "" if shape.spearman is None else f": Spearman {shape.spearman:.2f}"
        label = style.literal(f"{shape.gemm}{rank}") if index < _NAMED_SHAPES else None
        look = style.series(index)
        ax.errorbar(x, y, [band / y_unit for band in noise_us], fmt="none", color=look["color"], alpha=0.4)
        ax.plot(x, y, ls="", ms=5, label=label, **look)
        recipes += [point for candidate, *point in zip(timed, x, y, strict=True) if candidate.is_recipe]
    if recipes:
        ax.plot(*zip(*recipes, strict=True), "s", ms=11, mfc="none", mec=style.BLACK, label="recipe")
    ax.axline((1, 1), slope=1, color=style.GREY, lw=0.8, ls="--", label="measured = predicted")
    unit = "time (multiple of the shape's mean)"
    title = (
        f"{result.device_name or result.soc.name}: {result.verdict}; the predicted best is at most "
        f"{result.regret:.1%} slower than the fastest"
    )
    style.dress(ax, title, f"predicted {unit}", f"measured {unit}", columns=2)


def draw_schedules(result: Confirmation, ax: Axes, shape: int = 0) -> None:
    """Draw the measured and the predicted time of each schedule on one shape.

    `shape` is the position, from 0, among the shapes that have times.
    """
    judged = _judged(result)
    if shape not in range(len(judged)):
        raise InputError(f"shape is {shape!r}; it must be from 0 to {len(judged) - 1}")
    timed, measured_us, noise_us = _timed(judged[shape])
    places, predicted_us = range(len(timed)), [candidate.predicted_us for candidate in timed]
    ax.errorbar(measured_us, places, xerr=noise_us, fmt="o", c=style.BLUE, label="measured, with its noise")
    ax.plot(predicted_us, places, "D", mfc="none", mec=style.VERMILION, label="predicted")
    if (matmul_us := judged[shape].matmul_us) is not None:
        ax.axvline(matmul_us, color=style.GREY, ls=":", label="torch.matmul")
    names = (f"{candidate.name} (recipe)" if candidate.is_recipe else candidate.name for candidate in timed)
    ax.set_yticks(places, [style.literal(name) for name in names], fontsize="small")
    ax.invert_yaxis()
    title = f"{judged[shape].gemm} on {result.device_name or result.soc.name}: {judged[shape].verdict}"
    style.dress(ax, title, "time (µs)", "schedule, the predicted best first")


def _judged(result: Confirmation) -> list[Agreement]:
    if result.verdict == NOT_MEASURED:
        raise InputError("there is nothing to plot: no shape has the measured times of two schedules")
    return [shape for shape in result.shapes if shape.verdict != NOT_MEASURED]


def _timed(shape: Agreement) -> tuple[list[TimedCandidate], list[float], list[float]]:
    """Return the candidates that have a time, those times, and their noise in microseconds."""
    timed = [candidate for candidate in shape.candidates if candidate.timing]
    times_us = [candidate.measured_us or 0 for candidate in timed]
    return (
        timed,
        times_us,
        [time * (candidate.noise or 0) for candidate, time in zip(timed, times_us, strict=True)],
    )


PICTURES: style.Pictures = {
    Confirmation: {"auto": draw_confirmation, "scatter": draw_scatter, "schedules": draw_schedules},
    Validation: {"times": draw_times, "errors": draw_errors},
    Calibration: {"errors": draw_calibration},
}
