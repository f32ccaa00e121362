"""Define the commands `validate`, `calibrate` and `profile`, and print the results of the first two."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from typer import Argument

from l2sim.base.errors import InputError
from l2sim.base.files.outputs import check_writable
from l2sim.cli import flags
from l2sim.cli.flags import Json, Text, flag
from l2sim.cli.output import cell, print_json, print_known, print_table, say, say_notes
from l2sim.cli.profiles import print_comparison
from l2sim.measuring.validation import calibration, scoring
from l2sim.measuring.validation.calibration import Calibration
from l2sim.measuring.validation.fitting import Fitted, show_value
from l2sim.measuring.validation.predictions import Prediction
from l2sim.measuring.validation.profiles import compare_profile
from l2sim.measuring.validation.scoring import Score, Validation

_WORST_SHOWN = 5
# The key under a table of scores explains these columns.
_MEANINGS = {
    "in range": "measured times that lie within the range of their prediction",
    "roofline": "a plain roofline's mean error",
    "orders": "pairs of runs that differ only in the order of tiles, ranked right",
    "others": "other pairs of runs on one shape, ranked right",
    "ratio": "mean error of a pair's ratio",
    "L2 hits": "worst error",
    "reads": "mean error of the bytes read from memory",
    "pipes": "mean error of the pipe ratios",
}


FileStart = Annotated[
    Text,
    flag(
        "Model",
        flags.STARTS,
        "For rows that name none. Default: cold, unless a note says otherwise.",
    ),
]


@dataclass(frozen=True)
class ProfileModelFlags(flags.ModelFlags):
    start: FileStart = None

    def arguments(self) -> dict[str, Any]:
        """Return the library's arguments. A start that is left out stays None, so rows keep theirs."""
        return dict(vars(self))


@dataclass(frozen=True)
class FileFlags(flags.TargetFlags):
    """The flags for the chip and the kernel, where a file's rows may name theirs already."""

    soc_name: Annotated[
        Text,
        flag("Chip", "NAME|FILE", "A name, a TOML or an ini file. Default: what the file shows.", "--soc"),
    ] = None  # type: ignore[assignment]

    def arguments(self, problem: flags.ProblemFlags) -> dict[str, Any]:
        """Return the library's arguments. The library applies the settings to each row's chip and kernel."""
        shorthands = {"tile": self.tile, "split_k": self.split_k, "bypass": self.bypass}
        of_kernel = self._settings(of_kernel=True)
        of_kernel |= {key: value for key, value in shorthands.items() if value is not None}
        settings = self._settings(of_kernel=False)
        settings |= {f"kernel.{key}": value for key, value in of_kernel.items()}
        gemm = problem.gemm(self.kernel) if problem.given() else None
        return {"soc": self.soc_name, "gemm": gemm, "kernel": self.kernel_name, "settings": settings}


@dataclass(frozen=True)
class RowFlags(FileFlags):
    """The FileFlags, and flags for the order and the start to assume where a file is silent."""

    schedule: Annotated[
        Text, flag("Order", "NAME[:KEY=VALUE,...]", "For rows that name none. Default: the kernel's own.")
    ] = None
    start: FileStart = None

    def arguments(self, problem: flags.ProblemFlags) -> dict[str, Any]:
        return super().arguments(problem) | {"schedule": self.schedule, "start": self.start}


def validate(
    problem: flags.ProblemFlags,
    rows: RowFlags,
    run: flags.RunFlags,
    output: flags.OutputFlags,
    path: Annotated[
        Text, Argument(help="Measurements or a profile. Default: all the published ones.")
    ] = None,
    calibrated: Annotated[
        bool, flag("Model", None, "Give each published source its own board, or only the chip's preset.")
    ] = True,
) -> None:
    """Score the model against measured times. Nothing is fitted.

    Example: l2sim validate times.csv --soc 910B4
    """
    with run.watched("Predicting") as running:
        validation = scoring.validate(path, calibrated=calibrated, **rows.arguments(problem), **running)
    output.report(validation, partial(_print_validation, bool(path)))


def _print_validation(every_row: bool, validation: Validation) -> None:
    if every_row:
        _print_rows(validation.rows)
    else:
        counted = [row for row in validation.rows if not row.left_out and row.error is not None]
        say("The worst rows")
        _print_rows(sorted(counted, key=lambda row: -abs(row.error or 0))[:_WORST_SHOWN], by_source=True)
    say()
    scores = validation.scores
    _print_scores(scores | ({"all": validation.total} if len(scores) > 1 else {}))
    _print_omissions(validation)
    say_notes(validation.notes)


def _print_scores(scores: dict[str, Score]) -> None:
    """Print the columns that have a figure for some source, and a key that explains them."""
    shown = print_known([_score_cells(name, score) for name, score in scores.items()])
    if legend := [f"{header}: {_MEANINGS[header]}" for header in shown if header in _MEANINGS]:
        say_notes(["; ".join(legend)], "Key:")


def _score_cells(name: str, score: Score) -> dict[str, object]:
    return {
        "": name,
        "rows": score.rows,
        "mean error": cell(score.mean_error, ".1%"),
        "worst": cell(score.worst_error, ".1%"),
        "in range": cell(score.share_in_range, ".0%"),
        "roofline": cell(score.roofline_mean_error, ".1%"),
        "orders": f"{score.order_pairs_right}/{score.order_pairs}" if score.order_pairs else "-",
        "others": f"{score.other_pairs_right}/{score.other_pairs}" if score.other_pairs else "-",
        "ratio": cell(score.pair_mean_error, ".1%"),
        "L2 hits": cell(score.hit_rate_worst_error, ".1%"),
        "reads": cell(score.memory_read_mean_error, ".1%"),
        "pipes": cell(score.pipe_ratio_mean_error, ".3f"),
    }


def _print_rows(rows: Sequence[Prediction], by_source: bool = False) -> None:
    cells = (
        (
            f"{row.source} {row.line}" if by_source else row.line or "",
            row.shape or "",
            row.reason or row.setup,
            *(cell(time_us, ",.1f") for time_us in (row.measured_us, row.predicted_us)),
            cell(row.error, "+.1%"),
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


def calibrate(
    path: Annotated[str, Argument(help="Measurements or a profile, from one board.")],
    problem: flags.ProblemFlags,
    rows: RowFlags,
    run: flags.RunFlags,
    output: flags.OutputFlags,
    board: Annotated[Text, flag("Output", "FILE.toml", "Write the board file.", "--output", "-o")] = None,
    fit_sync: Annotated[bool, flag("Model", None, "Fit the kernel's sync cost too.", "--fit-sync")] = False,
) -> None:
    """Fit a board's clock, memory bandwidth and launch cost to its measurements.

    Example: l2sim calibrate times.csv --soc 910B4 --output board.toml
    """
    if board is not None and not board.lower().endswith(".toml"):
        raise InputError(f"output is {board!r}; its name must end in .toml, for --soc to take it")
    check_writable(board)
    with run.watched("Fitting") as running:
        found = calibration.calibrate(path, fit_sync=fit_sync, **rows.arguments(problem), **running)
    if board:
        found.save(board)
    output.report(found, partial(_print_calibration, board))


def _what_next(found: Calibration, output: str | None) -> str:
    """Return the last line of `calibrate`, which tells the user whether to use the board."""
    if found.objection:
        written = f", whose values are in {output}" if output else ""
        return f"{found.objection} No board is offered, so for now keep the preset{written}."
    written = f"Wrote {output}. " if output else ""
    determined = any(fitted.determined for fitted in found.values.values())
    if not determined and set(found.assumptions.values()) <= {"undecided"}:
        return f"{written}These rows determine nothing about the board: keep the preset."
    before = found.before.total.mean_error or 0
    after = (found.cross_validated or found.after).total.mean_error or 0
    if after > before:
        return f"{written}The fit's error is {after:.1%} against the preset's {before:.1%}: keep the preset."
    return f"{written}Use it with --soc {output}" if output else "To keep it, add --output board.toml"


def _print_calibration(board: str | None, found: Calibration) -> None:
    if found.objection:
        say_notes(note for note in found.notes if note != found.objection)
        say(_what_next(found, board), style="bold")
        return
    say(f"{found.soc.name}, from {found.after.total.rows} rows")
    say()
    cells = (_value_cells(key, fitted) for key, fitted in found.values.items())
    print_table(("", "preset", "fitted", "give or take", ""), cells, left=(0, 4))
    say()
    scored = {"preset": found.before, "fitted": found.after, "cross-validated": found.cross_validated}
    _print_scores({name: rows.total for name, rows in scored.items() if rows})
    say()
    if found.assumptions:
        print_table(("assumption", "the data"), found.assumptions.items(), left=(0, 1))
        say()
    if (before := found.plausible[0]) > 1:
        say(f"Plausible boards, over which tune chooses: {found.plausible[1]} are left of {before}.")
    if "undecided" in found.assumptions.values():
        say("tune still tries the undecided ones. `l2sim confirm --runs 32` picks runs to settle them.")
    say_notes(found.notes)
    say(_what_next(found, board), style="bold")


def _value_cells(key: str, fitted: Fitted) -> tuple[str, ...]:
    show = partial(show_value, key)
    figures = map(show, (fitted.preset, fitted.value, float(f"{fitted.uncertainty:.2g}")))
    return key, *figures, "" if fitted.determined else "not determined: the preset's stays"


def profile(
    path: Annotated[str, Argument(help="An op_summary or kernel_details CSV, or a profiler's folder.")],
    problem: flags.ProblemFlags,
    target: FileFlags,
    model: ProfileModelFlags,
    run: flags.RunFlags,
    name: Annotated[Text, flag("Problem", "TEXT", "Only the kernels whose names contain this.")] = None,
    schedule: flags.ScheduleFlag = None,
    json: Json = False,
) -> None:
    """Rank a profile's matmuls by the time to be saved, and say whether L2 misses bound each.

    Example: l2sim profile OPPROF_20260301 -m 4096 -n 16384 -k 16384 --schedule n-group:width=5
    """
    with run.watched("Simulating", model.quicker) as running:
        comparison = compare_profile(
            path, schedule=schedule, name=name, **target.arguments(problem), **model.arguments(), **running
        )
    (print_json if json else print_comparison)(comparison)
