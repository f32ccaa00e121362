"""Print the result of `l2sim calibrate`: the fitted values, and whether to use the board."""

from functools import partial

from l2sim.base.settings.presets import bundled
from l2sim.base.settings.units import counted
from l2sim.cli.next_commands import command_line
from l2sim.cli.output import WithFlags, print_table, say, say_conclusion
from l2sim.cli.validate_screen import print_scores
from l2sim.cli.wording import sentences
from l2sim.hardware.presets import preset_names
from l2sim.measuring.validation.calibration import Calibration
from l2sim.measuring.validation.fitting import Fitted, show_value
from l2sim.problems import DEFAULT_KERNEL

_ASSUMPTIONS = {
    "safe-capacity": "a kernel gets only the share of L2 that pto-isa's rule fills",
    "hashed-index": "a hash chooses each line's set in L2",
    "run-ahead": "a core goes on loading while it waits for data that another core is fetching",
    "no-wait": "a core does not wait for data that another core is fetching",
    "other-memory": "the board's memory is from another vendor than the preset assumes",
}
_ROUGH_FIT = 0.06  # The boards of published measurements are fitted to within about this error.
_ROUGH = "This fit is worse than usual, so check your times, --soc, --kernel and --start before you use it."
_CHECK_INPUTS = "Check that --soc, --kernel and --start say how the times were taken, and run this again."


def print_calibration(
    path: str, board: str | None, kernel: str | None, verbose: bool, found: Calibration
) -> None:
    """Print the screen for the times in `path`.

    `board` is the file that was written, if there is one, and `kernel` is the user's --kernel.
    """
    preset = found.before.rows[0].soc
    say(f"{preset}, fitted to {counted(found.after.total.rows, 'measured time')} from {path}")
    say()
    why_not = _why_not_to_use(found)
    say(why_not or _answer(found), style="bold")
    if board:
        say(f"Wrote {board}, which is only a copy of the preset." if found.objection else f"Wrote {board}.")
    say()
    notes = [note for note in found.notes if note != found.objection]
    if found.objection:
        needs_other_runs = all(row.kernel.chosen_by for row in found.before.rows)
        say_conclusion(found.objection, "", _more_runs(preset) if needs_other_runs else _CHECK_INPUTS, notes)
        return
    cells = (_value_cells(key, fitted) for key, fitted in found.values.items())
    print_table(("setting", "preset", "fitted", "give or take", ""), cells, left=(0, 4))
    say()
    if verbose:
        _print_details(found)
    if why_not:
        step: str | WithFlags = _more_runs(preset)
    elif board and all(row.is_compiled for row in found.before.rows):
        step = f"Give {board} as the soc of your pruner, or of any other call on these kernels."
    elif board:
        step = WithFlags(
            f"Use it with --soc {board} in any command. For example:", _tune(found, board, kernel)
        )
    else:
        step = "Nothing was saved. To keep this board, add --output board.toml."
    say_conclusion("" if why_not else _cause(found), _how_sure(found), step, notes)


def _errors(found: Calibration) -> tuple[float, float]:
    """Return the mean errors of the preset and of the fit. The fit's is cross-validated if it can be."""
    return found.before.total.mean_error or 0, (found.cross_validated or found.after).total.mean_error or 0


def _why_not_to_use(found: Calibration) -> str:
    """Return the answer for a fit that should not be used, or "" if it should."""
    if found.objection:
        return "The fit cannot be trusted, so keep the preset."
    determined = any(fitted.determined for fitted in found.values.values())
    if not determined and set(found.assumptions.values()) <= {"undecided"}:
        return "These rows determine nothing about the board: keep the preset."
    before, after = _errors(found)
    if after > before:
        return f"The fit is off by {after:.1%} on average and the preset by {before:.1%}: keep the preset."
    return ""


def _answer(found: Calibration) -> str:
    before, after = _errors(found)
    return f"The fitted board is off by {after:.1%} on average. The preset is off by {before:.1%}."


def _value_cells(key: str, fitted: Fitted) -> tuple[str, ...]:
    show = partial(show_value, key)
    figures = map(show, (fitted.preset, fitted.value, float(f"{fitted.uncertainty:.2g}")))
    return key, *figures, "" if fitted.determined else "too uncertain, so the preset's value is kept"


def _print_details(found: Calibration) -> None:
    scored = {"the preset": found.before, "the fit": found.after, "cross-validation": found.cross_validated}
    print_scores({name: rows.total for name, rows in scored.items() if rows}, "predicted by")
    if found.assumptions:
        rows = ((name, verdict, _ASSUMPTIONS[name]) for name, verdict in found.assumptions.items())
        print_table(("assumption", "by these times", "meaning"), rows, left=(0, 1, 2))
        if "undecided" in found.assumptions.values():
            say(
                "tune still allows for the undecided ones. Runs from `l2sim confirm --runs 32` may decide "
                "them."
            )
        say()


def _cause(found: Calibration) -> str:
    """Say in what the board differs from the preset by more than the fit's own uncertainty."""
    moved = [
        f"a {'higher' if fitted.value > fitted.preset else 'lower'} {key}"
        for key, fitted in found.values.items()
        if fitted.determined and abs(fitted.value - fitted.preset) > fitted.uncertainty
    ]
    supported = [_ASSUMPTIONS[name] for name, verdict in found.assumptions.items() if verdict == "supported"]
    listed = " and ".join(filter(None, [", ".join(moved[:-1]), *moved[-1:]]))
    return sentences(
        f"The times point to {listed} than the preset has." if moved else "",
        f"The times show that {', and that '.join(supported)}. The fitted board includes that."
        if supported
        else "",
    )


def _how_sure(found: Calibration) -> str:
    before, after = found.plausible
    tested = (
        "The fit's error is cross-validated: each shape was predicted by a fit that had not seen it."
        if found.cross_validated
        else "The fit's error is for the times that it was fitted to, so other shapes may be further off."
    )
    boards = f"The times rule out {before - after or 'none'} of the chip's {before} plausible boards."
    is_rough = _errors(found)[1] > _ROUGH_FIT
    return sentences(
        _ROUGH if is_rough else "",
        tested,
        "'Give or take' is one standard deviation.",
        boards if before > 1 else "",
    )


def _more_runs(preset: str | None) -> WithFlags:
    chip = preset if preset in preset_names() else "YOUR_CHIP.toml"
    return WithFlags(
        "Time runs that say more about the board, and calibrate on those. This command chooses them:",
        command_line("confirm", {"soc": chip, "runs": 32, "write_candidates": "more_runs.csv"}),
    )


def _tune(found: Calibration, board: str, kernel: str | None) -> str:
    """Return a command that tunes the largest plain GEMM among the rows on the fitted board."""
    rows = [(row.gemm, row.kernel) for row in found.after.rows if row.gemm and row.gemm.is_plain]
    if not rows:
        return command_line("tune", {"m": 4096, "n": 4096, "k": 4096, "soc": board})
    gemm, used = max(rows, key=lambda row: row[0].flops)
    if kernel is None and used.name != DEFAULT_KERNEL and used.name in bundled("kernels"):
        kernel = "catlass" if used.chosen_by else used.name
    sizes = {"m": gemm.m, "n": gemm.n, "k": gemm.k, "dtype": None if gemm.dtype == "fp16" else gemm.dtype}
    return command_line("tune", sizes, {"kernel": kernel, "soc": board})
