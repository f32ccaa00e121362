"""`l2sim calibrate`"""

from typing import Annotated

from typer import Argument

from l2sim.cli.flags import Json, PlotFile, ProblemFlags, RunFlags, Text, flag
from l2sim.cli.output import print_json, print_table, say, say_notes
from l2sim.cli.validate import RowFlags, print_scores
from l2sim.errors import InputError
from l2sim.files.text import check_writable
from l2sim.hardware.soc import Soc
from l2sim.plots.drawing import check_plot_file, save_plot
from l2sim.validation import calibration
from l2sim.validation.calibration import Calibration
from l2sim.validation.fitting import Fitted


def calibrate(
    path: Annotated[str, Argument(help="Measurements or a profile, from one board.")],
    problem: ProblemFlags,
    rows: RowFlags,
    run: RunFlags,
    output: Annotated[Text, flag("Output", "FILE.toml", "Write the board file.", "--output", "-o")] = None,
    fit_sync: Annotated[bool, flag("Model", None, "Fit the kernel's sync cost too.", "--fit-sync")] = False,
    plot: PlotFile = None,
    json: Json = False,
) -> None:
    """Fit a board's clock, memory bandwidth and launch cost to its measurements.

    Example: l2sim calibrate times.csv --soc 910B4 --output board.toml
    """
    check_plot_file(plot)
    if output is not None:
        if not output.lower().endswith(".toml"):
            raise InputError(f"output is {output!r}; its name must end in .toml, for --soc to take it")
        check_writable(output)
    with run.watched("Fitting") as running:
        found = calibration.calibrate(path, fit_sync=fit_sync, **rows.arguments(problem), **running)
    if output:
        found.save(output)
    if plot:
        save_plot(found, plot)
    if json:
        print_json(found.to_dict())
        return
    _print_calibration(found)
    say(_what_next(found, output), style="bold")


def _what_next(found: Calibration, output: str | None) -> str:
    written = f"Wrote {output}. " if output else ""
    before = found.before.total.mean_error or 0
    after = (found.cross_validated or found.after).total.mean_error or 0
    if after > before:
        return f"{written}The fit's error is {after:.1%} against the preset's {before:.1%}: keep the preset."
    return f"{written}Use it with --soc {output}" if output else "To keep it, add --output board.toml"


def _print_calibration(found: Calibration) -> None:
    say(f"{found.soc.name}, from {found.after.total.rows} rows")
    say()
    cells = (_value_cells(key, fitted) for key, fitted in found.values.items())
    print_table(("", "preset", "fitted", "give or take", ""), cells, left=(0, 4))
    say()
    scored = {"preset": found.before, "fitted": found.after, "cross-validated": found.cross_validated}
    print_scores({name: rows.total for name, rows in scored.items() if rows})
    say()
    if found.assumptions:
        print_table(("assumption", "the data"), found.assumptions.items(), left=(0, 1))
        say()
    if "undecided" in found.assumptions.values():
        say("tune still tries the undecided ones. `l2sim confirm` times the widths that tell them apart.")
    say_notes(found.notes)


def _value_cells(key: str, fitted: Fitted) -> tuple[str, ...]:
    show = Soc.lookup(key).kind.show if key in Soc.settings() else "{:.4g}".format
    figures = map(show, (fitted.preset, fitted.value, float(f"{fitted.uncertainty:.2g}")))
    return key, *figures, "" if fitted.determined else "not determined by these rows"
