"""`calibrate`: fit one board's own figures to its measurements, and see which assumptions they bear out."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware.assumptions import DEFAULT, open_assumptions
from l2sim.hardware.presets import DEFAULT_SOC, SocLike, load_soc, preset_names
from l2sim.hardware.soc import Soc
from l2sim.results import Result
from l2sim.running.progress import Progress
from l2sim.schedules.families import DEFAULT_SCHEDULE
from l2sim.settings.presets import Figure, Origin
from l2sim.validation.boards import Calibration, Fitted, board_quantities, calibrated
from l2sim.validation.fitting import Fit, Fitter, Quantity, folds_of
from l2sim.validation.observations import Observation
from l2sim.validation.reading import APPROXIMATE, Unsaid, read_observations
from l2sim.validation.scores import Validation, score
from l2sim.validation.scoring import predict, row_of
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, KernelLike, load_kernel

MAX_FITTED_ROWS = 2000
SYNC = "kernel.sync_cycles"
_CLOCK_SPREAD = 0.08
_SLOW_MEMORY = 0.6  # a second start: while memory is not the limit, nothing pulls its bandwidth down
_DECISIVE = 4  # in the fit's cost; about what one row that is 12% off adds
_OTHER_MEMORY = "other-memory"
_POOR_FIT = 0.08
_RUNS_PER_ROW = 60  # a guess, for the progress bar


def calibrate(
    path: PathLike,
    soc: SocLike | None = None,
    schedule: str = DEFAULT_SCHEDULE,
    *,
    gemm: Gemm | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    start: str = "cold",
    fit_sync: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Calibration:
    """Fit the clock, memory bandwidth and launch cost of the board on which a file or profile was measured.

    `soc` is the chip to start from, if the rows do not name it. `fit_sync` fits the kernel's sync cost too,
    which the board file cannot hold. The other arguments are those of `validate`.
    """
    kernel = load_kernel(kernel)
    observations, notes = read_observations(path, soc, Unsaid(gemm, kernel, schedule, start))
    named = _only_chip(observations, path, notes) if soc is None else soc
    preset = load_soc(named)
    observations, before = _usable(observations, preset, path, notes, workers)
    rows = range(len(observations))
    quantities = board_quantities(preset, rows, _CLOCK_SPREAD)
    if fit_sync:
        quantities.append(_sync_quantity(observations))
    trial = partial(_Trial.of, observations, quantities, workers, _counting(progress, len(rows)))
    plain = trial(preset, None)
    best, verdicts = _settle_assumptions(plain, trial)

    if not (explained := best.mean_error <= _POOR_FIT):
        # Rows that nothing explains are no evidence for the assumption that is least far off.
        best, verdicts = plain, dict.fromkeys(verdicts, "undecided")
        notes.append("The fit is poor. Check that the rows describe the kernel and the chip that were run.")
    values = {one.key: Fitted.of(one, *found) for one, *found in zip(quantities, *best.fit[:2], strict=True)}
    if _OTHER_MEMORY in open_assumptions(preset):
        verdicts[_OTHER_MEMORY] = (
            _vendor_verdict(preset, values["memory_bandwidth"]) if explained else "undecided"
        )
    board = _board(
        best.soc, preset, values, verdicts, f"l2sim calibrate, {len(rows)} rows of {Path(path).name}"
    )
    tuned = [
        replace(one, experiment=best.fitter.setup(best.fit.values, row)[0])
        for row, one in enumerate(observations)
    ]
    after = Validation(tuple(predict(tuned, board, workers=workers)))
    crossed = _cross_validate(best)
    notes += _notes_on_fit(crossed, values)
    extends = preset.name if preset.name in preset_names() else ""
    return Calibration(board, values, verdicts, before, after, crossed, tuple(notes), extends)


@dataclass(frozen=True)
class _Trial:
    """The best fit under one set of assumptions."""

    soc: Soc
    fitter: Fitter
    fit: Fit

    @property
    def mean_error(self) -> float:
        observations = self.fitter.observations
        pairs = zip(observations, self.fitter.predict(self.fit.values, range(len(observations))), strict=True)
        return score([row_of(one, self.soc, result) for one, result in pairs]).mean_error or 0

    @classmethod
    def of(
        cls,
        observations: Sequence[Observation],
        quantities: Sequence[Quantity],
        workers: int | None,
        on_run: Callable[[], None],
        soc: Soc,
        near: Fit | None,
    ) -> "_Trial":
        rows = range(len(observations))
        fitter = Fitter(observations, [soc] * len(rows), quantities, [1] * len(rows), False, workers, on_run)
        slow = [_SLOW_MEMORY if one.key == "memory_bandwidth" else 1 for one in quantities]
        starts = [near.values] if near else [fitter.priors, fitter.priors * slow]
        return cls(soc, fitter, min((fitter.fit(rows, start) for start in starts), key=lambda fit: fit.cost))


def _settle_assumptions(best: _Trial, trial: Callable[[Soc, Fit], _Trial]) -> tuple[_Trial, dict[str, str]]:
    """Adopt the assumption that fits decisively better, if any, and then try the others on top of it."""
    verdicts: dict[str, str] = {}
    while True:
        chips = open_assumptions(best.soc).items()
        tried = {name: trial(chip, best.fit) for name, chip in chips if name not in (DEFAULT, _OTHER_MEMORY)}
        winner = min(tried, key=lambda name: tried[name].fit.cost, default=None)
        # The worse the best fit, the less a difference says.
        least = min(one.fit.cost for one in (best, *tried.values()))
        margin = _DECISIVE * max(1, 2 * least / len(best.fitter.observations))
        if winner is None or tried[winner].fit.cost > best.fit.cost - margin:
            refuted = {name for name, one in tried.items() if one.fit.cost > best.fit.cost + margin}
            return best, verdicts | {name: "refuted" if name in refuted else "undecided" for name in tried}
        verdicts[winner], best = "supported", tried[winner]


def _vendor_verdict(preset: Soc, bandwidth: Fitted) -> str:
    """The fitted bandwidth replaces both vendors' figures. This only says which of them it is nearer."""
    if not bandwidth.determined:
        return "undecided"
    to_other = abs(bandwidth.value - (preset.other_memory_bandwidth_bytes_per_s or 0))
    return "supported" if to_other < abs(bandwidth.value - bandwidth.preset) else "refuted"


def _board(
    assumed: Soc, preset: Soc, values: dict[str, Fitted], verdicts: dict[str, str], source: str
) -> Soc:
    origin, was = Origin("fitted", source), preset.to_dict()
    settled = {key: value for key, value in assumed.to_dict().items() if value != was[key]}
    still_open = tuple(name for name in preset.unsettled if verdicts.get(name, "undecided") == "undecided")
    if still_open != preset.unsettled:
        settled["unsettled"] = still_open
    figures = preset.figures() | {key: Figure(value, origin) for key, value in settled.items()}
    name = Figure(f"{preset.name.removesuffix(' (calibrated)')} (calibrated)", origin)
    return calibrated(Soc.from_figures(figures | {"name": name}), values, source)


def _cross_validate(best: _Trial) -> Validation | None:
    """The assumptions are those chosen on all the rows; every value is fitted anew."""
    fitter = best.fitter
    rows = range(len(fitter.observations))
    folds = folds_of(fitter.observations, rows)
    if len(folds) < 2:
        return None
    predicted: dict[int, Result] = {}
    for fold in folds:
        values = fitter.fit([row for row in rows if row not in fold], best.fit.values).values
        predicted |= dict(zip(fold, fitter.predict(values, fold), strict=True))
    return Validation(tuple(row_of(fitter.observations[row], best.soc, predicted[row]) for row in rows))


def _only_chip(observations: Sequence[Observation], path: PathLike, notes: list[str]) -> str:
    chips = {load_soc(name): name for name in {one.soc for one in observations if one.soc}}
    if len(chips) > 1:
        names = ", ".join(sorted(chips.values()))
        raise InputError(f"{path} has rows of several chips ({names}); calibrate each from its own file")
    if not chips:
        notes.append(f"No chip is named, so {DEFAULT_SOC} is assumed.")
    return next(iter(chips.values()), DEFAULT_SOC)


def _usable(
    observations: Sequence[Observation], preset: Soc, path: PathLike, notes: list[str], workers: int | None
) -> tuple[list[Observation], Validation]:
    """The rows to fit, and how the preset does on them. Each other row gets a note."""
    if len(observations) > MAX_FITTED_ROWS:
        raise InputError(f"{path} has {len(observations):,} rows; a fit takes at most {MAX_FITTED_ROWS:,}")
    if all(one.left_out == APPROXIMATE for one in observations):
        notes.append("All the rows are CANN's own matmuls, whose tiling is guessed, so the fit is rough.")
        observations = [replace(one, left_out="") for one in observations]
    kept, rows, skipped = [], [], []
    for one, row in zip(observations, predict(observations, preset, workers=workers), strict=True):
        if reason := row.reason or row.left_out or ("it has no time" if row.error is None else ""):
            place = f"line {one.line}" if one.line else row.shape
            skipped.append(reason if os.fspath(path) in reason else f"{place}: {reason}")
        else:
            kept.append(one)
            rows.append(row)
    if not kept:
        raise InputError(f"{path} has no row that can be fitted; {skipped[0]}")
    notes += [f"Not fitted, {reason}." for reason in skipped]
    return kept, Validation(tuple(rows))


def _sync_quantity(observations: Sequence[Observation]) -> Quantity:
    kernels = [getattr(one.experiment, "kernel", None) for one in observations]
    costs = {(kernel.name, kernel.sync_cycles) for kernel in kernels if kernel}
    if len(costs) != 1 or not all(kernels):
        raise InputError("fit_sync needs every row to be a GEMM, and of one kernel")
    return Quantity(SYNC, frozenset(range(len(kernels))), costs.pop()[1], 100, 15, 0, 1e6)


def _counting(progress: Progress | None, rows: int) -> Callable[[], None]:
    """How many runs a fit takes is not known beforehand, so the bar slows as it nears its end."""
    runs = count(1)
    return lambda: progress((done := next(runs)), done + rows * _RUNS_PER_ROW // 2) if progress else None


def _notes_on_fit(crossed: Validation | None, values: dict[str, Fitted]) -> list[str]:
    notes = []
    if crossed is None:
        notes.append("There is only one shape, so the error cannot be cross-validated.")
    if SYNC in values:
        notes.append(
            f"The sync cost is the kernel's, not the board's: add --set {SYNC}={values[SYNC].value:g}"
        )
    return notes
