"""`calibrate`: fit one board's own figures to its measurements, and see which assumptions they bear out."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field, replace
from math import hypot, sqrt
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.devices import with_figures
from l2sim.engines.costs import Floats
from l2sim.hardware import DEFAULT, Soc, open_assumptions
from l2sim.hardware.plausible import listed_boards, plausible_boards
from l2sim.hardware.presets import DEFAULT_SOC, SocLike, load_soc, preset_names, write_soc
from l2sim.measuring.validation.changes import Changes
from l2sim.measuring.validation.fitting import (
    CLOCK_SPREAD,
    Fit,
    Fitted,
    Fitter,
    Quantity,
    board_quantities,
    calibrated,
    folds_of,
    hold_undetermined,
    show_value,
)
from l2sim.measuring.validation.scoring import (
    Prediction,
    Validation,
    predict,
    read_any_file,
    schedule_given,
    score,
    scoring_canns,
)
from l2sim.measuring.validation.starts import COLD, LIKELY_STARTS, lacks_start, note_on_start, started
from l2sim.problems import Gemm, KernelLike, ceil_div
from l2sim.readers.measurements import Measurement
from l2sim.running import Progress, open_runner
from l2sim.workloads.starts import COLD_WEIGHTS

MAX_FITTED_ROWS = 2000
SYNC = "kernel.sync_cycles"
_SLOW_MEMORY = 0.6  # a second start: while memory is not the limit, nothing pulls its bandwidth down
_DECISIVE = 4  # in the fit's cost; about what one row that is 12% off adds
# Another start casts doubt on the chosen one if its fit costs under this much more. A loop that changes only
# its weights is the rarer kind, so that start must cost less by as much.
_AS_GOOD = 1
_OTHER_MEMORY = "other-memory"
_POOR_FIT, _POOR_CANN_FIT = 0.08, 0.2  # mean errors; the model is rougher on CANN's matmuls
_LEAST_TO_EXCUSE = 5  # With fewer rows than this, a wrong row cannot be told from a wrong fit.
_DISAGREE = 2  # standard deviations between the values of two fits
_FAR = 1.5  # spreads from the preset; the other vendor's memory is nearer than this
_LEAST_SHAPES = 8  # on five shapes of a real profile, a wrong bandwidth has gained clearly
_CLEAR_GAIN = 2  # standard errors
_NO_CLEAR_GAIN = (
    "These are all CANN's matmuls, whose tiling is partly inferred. A fit to them is kept only if it clearly "
    f"gains on {_LEAST_SHAPES} or more shapes that it did not see, and this one does not."
)


@dataclass(frozen=True)
class Calibration(Tabular):
    """`soc` is the board. `assumptions` says of each of tune's: "supported", "refuted" or "undecided".

    A value that the rows do not determine stays the preset's.
    `before` is the preset on the same rows, and `after` the board. In `cross_validated` each row is predicted
    by a fit that saw nothing of its shape; it is None if there is only one shape. `plausible` counts the
    plausible boards, before and after. `start` is the one found for rows that state none, if there are any.
    If the fit cannot be trusted, `objection` says why, and the board has the preset's values.
    """

    soc: Soc = field(repr=False)
    values: Mapping[str, Fitted]
    assumptions: Mapping[str, str]
    before: Validation = field(repr=False)
    after: Validation = field(repr=False)
    cross_validated: Validation | None = field(repr=False)
    notes: tuple[str, ...]
    _extends: str = field(default="", repr=False)
    plausible: tuple[int, int] = (1, 1)
    start: str | None = None
    objection: str | None = None

    def save(self, path: PathLike) -> None:
        """Write the board file, which `--soc` and `load_soc` take."""
        write_soc(path, self.soc, self._extends)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        scored = {"before": self.before, "after": self.after, "cross_validated": self.cross_validated}
        return {
            "soc": self.soc.name,
            "values": {key: asdict(fitted) for key, fitted in self.values.items()},
            "assumptions": dict(self.assumptions),
            "plausible": dict(zip(("before", "after"), self.plausible, strict=True)),
            **{name: asdict(rows.total) if rows else None for name, rows in scored.items()},
            "start": self.start,
            "objection": self.objection,
            "notes": self.notes,
            "rows": self.after.to_dict()["rows"],
        }

    def to_frame(self) -> Frame:
        """One row for each fitted value."""
        return frame_of({"key": key, **asdict(fitted)} for key, fitted in self.values.items())


class _Chosen(NamedTuple):
    fitter: Fitter
    fit: Fit
    verdicts: dict[str, str]
    is_evidence: bool  # good enough to tell boards apart


class _Start(NamedTuple):
    """The start for the rows that state none. With a `question`, the times do not show which it was."""

    name: str | None = None
    question: str | None = None


def calibrate(
    path: PathLike,
    soc: SocLike | None = None,
    schedule: str | None = None,
    *,
    gemm: Gemm | None = None,
    kernel: KernelLike | None = None,
    start: str | None = None,
    settings: Mapping[str, object] | None = None,
    fit_sync: bool = False,
    workers: int | None = None,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Calibration:
    """Fit the clock, memory bandwidth and launch cost of the board on which a file or profile was measured.

    `soc` is the chip to start from, if the rows do not name it. `fit_sync` fits the kernel's sync cost too,
    which the board file cannot hold. Rows that state no start are fitted under each likely start, and the
    one that fits clearly best is kept. The other arguments are those of `validate`.
    """
    changes = Changes.of(settings)
    rows, notes = read_any_file(
        path, soc, Measurement(gemm=gemm, schedule=schedule_given(schedule)), start, kernel, changes
    )
    if any(row.attention for row in rows):
        raise InputError(
            f"{path} has times of attention, which validate scores; calibrate takes GEMMs and copies"
        )
    preset = load_soc(_only_chip(rows, path, notes) if soc is None else soc, **changes.of_chip)
    notes += filter(None, [preset.caution])
    if len(rows) > MAX_FITTED_ROWS:
        raise InputError(f"{path} has {len(rows):,} rows; a fit takes at most {MAX_FITTED_ROWS:,}")
    if all(row.left_out for row in rows):
        rows = scoring_canns(rows)

    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        usable = _usable(predict(rows, runner, preset), path, notes)
        quantities = board_quantities(preset, range(len(usable)), CLOCK_SPREAD)
        if fit_sync:
            quantities.append(_sync_quantity(usable))
        on_preset = Fitter(usable, [preset] * len(usable), quantities, runner)
        found_start = _find_start(on_preset, notes)
        if found_start.name:
            usable = predict(started(usable, found_start.name), runner, preset)
            on_preset = replace(on_preset, measurements=usable)
        only_canns = all(row.kernel.chosen_by for row in usable)
        decides_nothing = only_canns or found_start.question
        fitter, fit, verdicts, is_evidence = (_rough_fit if decides_nothing else _best_fit)(on_preset)
        fit = hold_undetermined(fitter, fitter.rows, fit)
        values, crossed = fitter.fitted(fit), _cross_validate(fitter, fit)
        if only_canns and not _gains_clearly(usable, crossed):
            objection: str | None = _NO_CLEAR_GAIN
        else:
            objection = _why_poor(fitter.predict(fit.values, fitter.rows)) or found_start.question
        if objection:
            fitter, verdicts, is_evidence = on_preset, dict.fromkeys(verdicts, "undecided"), False
            values = {key: replace(own, value=own.preset, determined=False) for key, own in values.items()}
            crossed = crossed and Validation(tuple(usable))
        source = f"l2sim calibrate, {len(usable)} rows of {Path(path).name}"
        board = _board(fitter.socs[0], preset, values, verdicts, source)
        rounded = np.array([fitted.value for fitted in values.values()])
        if is_evidence:
            board = _narrowed(board, fitter, rounded, source)
        with_sync = [fitter.with_values(rounded, row)[0] for row in fitter.rows]
        after = Validation(tuple(predict(with_sync, runner, board)))

    notes += _far_from_the_preset(quantities, values)
    if objection:
        notes.append(objection)
    elif not any(fitted.determined for fitted in values.values()):
        notes.append(
            "The rows determine no value. Time a large GEMM, a small one, and a small M with a large B; "
            "`l2sim confirm --runs 32` picks such runs."
        )
    if crossed is None and not objection:
        notes.append("There is only one shape, so the error cannot be cross-validated.")
    if fit_sync and values[SYNC].determined:
        notes.append(
            f"The sync cost is the kernel's, not the board's: add --set {SYNC}={values[SYNC].value:g}"
        )
    extends = preset.name if preset.name in preset_names() else ""
    before = Validation(tuple(usable))
    plausible = len(plausible_boards(preset)), len(plausible_boards(board))
    found = Calibration(board, values, verdicts, before, after, crossed, tuple(notes), extends, plausible)
    return replace(found, start=found_start.name, objection=objection)


def _find_start(on_preset: Fitter, notes: list[str]) -> _Start:
    """Fit a board under each start. Comparing them on the preset would take a fast board for a warm L2."""
    rows = on_preset.measurements
    if not any(map(lacks_start, rows)):
        return _Start()
    fitters = {start: replace(on_preset, measurements=started(rows, start)) for start in LIKELY_STARTS}
    fits = {start: _plain_fit(fitter) for start, fitter in fitters.items()}
    least_cost = min(fit.cost for fit in fits.values())
    # The default start is only a convention, so it yields to half the evidence that settles an assumption.
    limit = least_cost + _margin(least_cost, len(rows)) / 2
    best = next(start for start, fit in fits.items() if fit.cost < limit)
    values = {start: on_preset.fitted(fit) for start, fit in fits.items()}
    for rival, fit in fits.items():
        is_as_good = fit.cost - fits[best].cost < (-_AS_GOOD if rival == COLD_WEIGHTS else _AS_GOOD)
        if is_as_good and (key := _first_disagreement(values[best], values[rival])):
            first, second = (show_value(key, values[start][key].value) for start in (best, rival))
            question = (
                f"These times do not show what L2 held at each launch, and {key} depends on that: it is "
                f"{first} if the start was {best}, and {second} if it was {rival}. Add --start warm for a "
                "loop on the same tensors, --start cold-weights for a loop that changes B, or --start cold "
                "if L2 was cleared."
            )
            return _Start(best, question)
    errors = {start: _mean_error(fitters[start], fit) for start, fit in fits.items()}
    notes.append(note_on_start(best, None if best == COLD else errors))
    return _Start(best)


def _first_disagreement(values: Mapping[str, Fitted], others: Mapping[str, Fitted]) -> str | None:
    """Return the key of a value on which two fits differ by more than their uncertainties explain."""
    for key, fitted in values.items():
        other = others[key]
        is_apart = abs(fitted.value - other.value) > _DISAGREE * hypot(fitted.uncertainty, other.uncertainty)
        if is_apart and (fitted.determined or other.determined):
            return key
    return None


def _mean_error(fitter: Fitter, fit: Fit) -> float:
    return score(fitter.predict(fit.values, fitter.rows)).mean_error or 0


def _why_poor(rows: Sequence[Prediction]) -> str | None:
    """Return why a board with these predictions should not be used, or None if it fits them.

    The worst tenth of the rows is excused, since the fit is not dragged by a few wrong times either.
    """
    errors = sorted(abs(row.error or 0) for row in rows)
    excused = ceil_div(len(errors), 10) if len(errors) >= _LEAST_TO_EXCUSE else 0
    limit = fmean(_POOR_CANN_FIT if row.kernel.chosen_by else _POOR_FIT for row in rows)
    if fmean(errors[: len(errors) - excused]) <= limit:
        return None
    return (
        f"The fit is poor: the best board is still off by {fmean(errors):.1%} on average. Check that the "
        "rows describe the chip, the kernel and the state of L2 (--start) that were timed."
    )


def _far_from_the_preset(quantities: Sequence[Quantity], values: Mapping[str, Fitted]) -> list[str]:
    return [
        f"The fitted {own.key}, {show_value(own.key, value)}, is far from the preset's "
        f"{show_value(own.key, own.prior)}. Check the rows' chip, kernel and state of L2."
        for own in quantities
        if abs((value := values[own.key].value) - own.prior) > _FAR * own.spread
    ]


def _rough_fit(on_preset: Fitter) -> _Chosen:
    """Fit rows whose tiling or start is too uncertain for them to decide an assumption."""
    assumptions = [name for name in open_assumptions(on_preset.socs[0]) if name != DEFAULT]
    verdicts = dict.fromkeys(assumptions, "undecided")
    return _Chosen(on_preset, on_preset.fit(on_preset.rows), verdicts, is_evidence=False)


def _gains_clearly(before: Sequence[Prediction], crossed: Validation | None) -> bool:
    """Whether the fit lowers the error of shapes that it did not see, by more than chance would."""
    if crossed is None or len({row.shape for row in before}) < _LEAST_SHAPES:
        return False
    gains = [abs(old.error or 0) - abs(new.error or 0) for old, new in zip(before, crossed.rows, strict=True)]
    return fmean(gains) > _CLEAR_GAIN * stdev(gains) / sqrt(len(gains))


def _plain_fit(fitter: Fitter) -> Fit:
    """Return the better of two fits: from the preset's values, and from a much slower memory."""
    slow = [_SLOW_MEMORY if quantity.key == "memory_bandwidth" else 1 for quantity in fitter.quantities]
    fits = fitter.fit(fitter.rows), fitter.fit(fitter.rows, fitter.priors * slow)
    return min(fits, key=lambda fit: fit.cost)


def _best_fit(on_preset: Fitter) -> _Chosen:
    """The fitter on the assumptions that the rows support, its fit, and a verdict on each assumption."""
    preset = on_preset.socs[0]
    fitter, fit, verdicts = _settle_assumptions(on_preset, _plain_fit(on_preset))
    if _OTHER_MEMORY in open_assumptions(preset):
        verdicts[_OTHER_MEMORY] = _vendor_verdict(preset, fitter.fitted(fit)["memory_bandwidth"])
    return _Chosen(fitter, fit, verdicts, is_evidence=True)


def _settle_assumptions(fitter: Fitter, best: Fit) -> tuple[Fitter, Fit, dict[str, str]]:
    """Adopt the assumption that fits decisively better, if any, and then try the others on top of it."""
    verdicts: dict[str, str] = {}
    while True:
        chips, rows = open_assumptions(fitter.socs[0]), fitter.rows
        verdicts = {name: "undecided" for name in chips if name not in (DEFAULT, _OTHER_MEMORY)} | verdicts
        names = [name for name, chip in chips.items() if name != _OTHER_MEMORY and chip != chips[DEFAULT]]
        tried = {name: fitter.on(chips[name]).fit(rows, best.values) for name in names}
        winner = min(tried, key=lambda name: tried[name].cost, default=None)
        margin = _margin(min(fit.cost for fit in (best, *tried.values())), len(rows))
        if winner and tried[winner].cost <= best.cost - margin:
            # The gain may only be that of fitting for longer.
            best = min(best, fitter.fit(rows, tried[winner].values), key=lambda fit: fit.cost)
        if winner is None or tried[winner].cost > best.cost - margin:
            for name, fit in tried.items():
                verdicts[name] = "refuted" if fit.cost > best.cost + margin else "undecided"
            return fitter, best, verdicts
        verdicts[winner], fitter, best = "supported", fitter.on(chips[winner]), tried[winner]


def _margin(least_cost: float, rows: int) -> float:
    """The worse the best fit, the less a difference says."""
    return _DECISIVE * max(1, 2 * least_cost / rows)


def _narrowed(board: Soc, fitter: Fitter, values: Floats, source: str) -> Soc:
    """Less the plausible boards that fit decisively worse than the best, though each may move the values."""
    if not (listed := listed_boards(board)):
        return board
    slopes = fitter.slopes(values, fitter.rows)
    costs = {own: fitter.on(own).step(values, fitter.rows, slopes)[1] for own in plausible_boards(board)}
    limit = min(costs.values()) + _margin(min(costs.values()), len(fitter.rows))
    worse = [name for name, own in listed.items() if costs[own] > limit]
    return with_figures(board, "fitted", source, ruled_out=(*board.ruled_out, *worse)) if worse else board


def _vendor_verdict(preset: Soc, bandwidth: Fitted) -> str:
    """The fitted bandwidth replaces both vendors' figures. This only says which of them it is nearer."""
    if not bandwidth.determined:
        return "undecided"
    to_other = abs(bandwidth.value - (preset.other_memory_bandwidth_bytes_per_s or 0))
    return "supported" if to_other < abs(bandwidth.value - bandwidth.preset) else "refuted"


def _board(
    assumed: Soc, preset: Soc, values: dict[str, Fitted], verdicts: dict[str, str], source: str
) -> Soc:
    was = preset.to_dict()
    settled = {key: value for key, value in assumed.to_dict().items() if value != was[key]}
    still_open = tuple(name for name in preset.unsettled if verdicts.get(name, "undecided") == "undecided")
    if still_open != preset.unsettled:
        settled["unsettled"] = still_open
    name = f"{preset.name.removesuffix(' (calibrated)')} (calibrated)"
    return calibrated(with_figures(preset, "fitted", source, name=name, **settled), values, source)


def _cross_validate(fitter: Fitter, best: Fit) -> Validation | None:
    """The assumptions are chosen on all the rows, and so are the values to hold. The rest are fitted anew."""
    if len(folds := folds_of(fitter.measurements)) < 2:
        return None
    predicted: dict[int, Prediction] = {}
    for fold in folds:
        fit = hold_undetermined(fitter, [row for row in fitter.rows if row not in fold], best)
        predicted |= dict(zip(fold, fitter.predict(fit.values, fold), strict=True))
    return Validation(tuple(predicted[row] for row in fitter.rows))


def _only_chip(rows: Sequence[Measurement], path: PathLike, notes: list[str]) -> str:
    chips = {load_soc(name): name for name in {row.soc for row in rows if row.soc}}
    if len(chips) > 1:
        names = ", ".join(sorted(chips.values()))
        raise InputError(f"{path} has rows of several chips ({names}); calibrate each from its own file")
    if not chips:
        notes.append(f"No chip is named, so {DEFAULT_SOC} is assumed.")
    return next(iter(chips.values()), DEFAULT_SOC)


def _usable(rows: Sequence[Prediction], path: PathLike, notes: list[str]) -> list[Prediction]:
    """The rows that can be fitted. Each other row gets a note."""
    kept, skipped = [], []
    for row in rows:
        if reason := row.reason or row.left_out or ("it has no time" if row.error is None else ""):
            place = f"line {row.line}" if row.line else row.shape
            skipped.append(reason if os.fspath(path) in reason else f"{place}: {reason}")
        else:
            kept.append(row)
    if not kept:
        raise InputError(f"{path} has no row that can be fitted; {skipped[0]}")
    notes += [f"Not fitted, {reason}." for reason in skipped]
    return kept


def _sync_quantity(rows: Sequence[Measurement]) -> Quantity:
    kernels = {(row.kernel.name, row.kernel.sync_cycles) for row in rows}
    if len(kernels) != 1 or not all(row.gemm for row in rows):
        raise InputError("fit_sync needs every row to be a GEMM, and of one kernel")
    return Quantity(SYNC, frozenset(range(len(rows))), rows[0].kernel.sync_cycles, 100, 15, 0, 1e6)
