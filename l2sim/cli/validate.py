"""`l2sim validate`"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument

from l2sim.cli.flags import Json, PlotFile, ProblemFlags, RunFlags, TargetFlags, Text, flag
from l2sim.cli.output import print_json, print_table, say, say_notes
from l2sim.plots.drawing import check_plot_file, save_plot
from l2sim.schedules.families import DEFAULT_SCHEDULE
from l2sim.validation import scoring
from l2sim.validation.scoring import Prediction, Score, Validation

_WORST_SHOWN = 5
_MEANINGS = {
    "roofline": "a plain roofline's mean error",
    "pairs right": "runs of one shape put in the right order",
    "speed-ups": "mean error of their ratio",
    "L2 hits": "worst error",
    "pipes": "mean error of the pipe ratios",
}


@dataclass(frozen=True)
class RowFlags(TargetFlags):
    """The chip, which overrides the file's, and what to assume where a plain file or a profile is silent."""

    soc_name: Annotated[
        Text, flag("Chip", "NAME|FILE", "A name, a TOML or an ini file. Default: each row's own.", "--soc")
    ] = None  # type: ignore[assignment]
    schedule: Annotated[str, flag("Order", "NAME[:KEY=VALUE,...]", "For rows that name none.")] = (
        DEFAULT_SCHEDULE
    )
    start: Annotated[str, flag("Model", "cold|warm|rotating", "For rows that name none.")] = "cold"

    def arguments(self, problem: ProblemFlags) -> dict[str, Any]:
        """For the library call."""
        soc: Any = self.soc_name
        if self._settings(of_kernel=False):
            soc = TargetFlags(self.soc_name or TargetFlags.soc_name, self.settings).soc
        gemm = problem.gemm(self.kernel) if problem.given() else None
        return {
            "soc": soc,
            "schedule": self.schedule,
            "gemm": gemm,
            "kernel": self.kernel,
            "start": self.start,
        }


def validate(
    problem: ProblemFlags,
    rows: RowFlags,
    run: RunFlags,
    path: Annotated[
        Text, Argument(help="Measurements or a profile. Default: all the published ones.")
    ] = None,
    calibrated: Annotated[
        bool, flag("Model", None, "Give each published source its own board, or only the chip's preset.")
    ] = True,
    plot: PlotFile = None,
    json: Json = False,
) -> None:
    """Score the model against measured times. Nothing is fitted.

    Example: l2sim validate times.csv --soc 910B4
    """
    check_plot_file(plot)
    with run.watched("Predicting") as running:
        validation = scoring.validate(path, calibrated=calibrated, **rows.arguments(problem), **running)
    if plot:
        save_plot(validation, plot)
    if json:
        print_json(validation.to_dict())
        return
    if path:
        _print_rows(validation.rows)
    else:
        counted = [row for row in validation.rows if not row.left_out and row.error is not None]
        say("The worst rows")
        _print_rows(sorted(counted, key=lambda row: -abs(row.error or 0))[:_WORST_SHOWN], by_source=True)
    say()
    scores = validation.scores
    print_scores(scores | ({"all": validation.total} if len(scores) > 1 else {}))
    _print_omissions(validation)
    say_notes(validation.notes)


def percent(share: float | None, sign: str = "") -> str:
    return "-" if share is None else f"{share:{sign}.1%}"


def print_scores(scores: dict[str, Score]) -> None:
    headers = ("", "rows", "mean error", "worst", "roofline", "pairs right", "speed-ups", "L2 hits", "pipes")
    cells = (
        (
            name,
            score.rows,
            *map(percent, (score.mean_error, score.worst_error, score.roofline_mean_error)),
            f"{score.pairs_right} of {score.pairs}" if score.pairs else "-",
            *map(percent, (score.speed_up_mean_error, score.hit_rate_worst_error)),
            "-" if score.pipe_ratio_mean_error is None else f"{score.pipe_ratio_mean_error:.3f}",
        )
        for name, score in scores.items()
    )
    # What the rows do not measure is left out, and what is left is explained.
    columns = [column for column in zip(headers, *cells, strict=True) if set(column[1:]) != {"-"}]
    shown, *rows = zip(*columns, strict=True)
    print_table(shown, rows)
    if legend := [f"{header}: {_MEANINGS[header]}" for header in shown if header in _MEANINGS]:
        say_notes(["; ".join(legend)], "Key:")


def _print_rows(rows: Sequence[Prediction], by_source: bool = False) -> None:
    cells = (
        (
            f"{row.source} {row.line}" if by_source else row.line or "",
            row.shape or "",
            row.reason or row.setup,
            *("-" if time is None else f"{time:,.1f}" for time in (row.measured_us, row.predicted_us)),
            percent(row.error, "+"),
        )
        for row in rows
    )
    print_table(("line", "shape", "setup", "measured us", "predicted us", "error"), cells, left=(0, 1, 2))


def _print_omissions(validation: Validation) -> None:
    omitted = Counter(
        f"not predicted: {row.reason}" if row.reason else f"not scored: {row.left_out}"
        for row in validation.rows
        if row.reason or row.left_out
    )
    if omitted:
        say()
        print_table(("rows", "left out"), ((rows, why) for why, rows in omitted.most_common()), left=(1,))
