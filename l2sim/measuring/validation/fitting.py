"""Fitting named physical quantities to measurements, with SciPy's least squares over the event engine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import hypot
from typing import NamedTuple

import numpy as np

from l2sim.devices import with_figures
from l2sim.engines.costs import Floats
from l2sim.frameworks.cann.operators import count_launches
from l2sim.hardware.soc import Soc
from l2sim.measuring.validation.scoring import Prediction
from l2sim.readers.measurements import Measurement
from l2sim.running import Model, Runner
from l2sim.running.results import PIPES, Result

NOISE = 0.025  # of a time. Identical streams in the published data differ by about this much.
_CANN_NOISE, _CANN_NOISE_US = 0.1, 2  # about the model's error on CANN's long and short matmuls
CLOCK_SPREAD = 0.08
FOLDS = 5
HOST_US = "host_us"
MOST_TRIES = 20  # sets of values that one fit may try
_RATIO_NOISE = 0.06
_SETTLED = 0.01  # a step that lowers the cost by a smaller share ends the fit
_SMALL_MOVE = 0.02  # so does one shorter than about this share of the spreads
_DETERMINED = 0.5  # the data must at least halve the doubt
_UNMOVED = 0.05
_DIGITS = 4

Rows = Sequence[int]


@dataclass(frozen=True)
class Quantity:
    """A setting of the chip, in some of the rows. A key may also name a kernel's setting, or be `host_us`.

    It is believed to be `prior`, give or take `spread`. Slopes are taken over `step`, which must be
    long: a small change reorders the cores' requests, and that moves the time more than the change does.
    """

    key: str
    rows: frozenset[int]
    prior: float
    spread: float
    step: float
    low: float
    high: float
    owner: str = ""


def board_quantities(soc: Soc, rows: Collection[int], clock_spread: float, owner: str = "") -> list[Quantity]:
    """The settings that `calibrate` frees, each believed to be near the preset's."""
    clock, bandwidth, launch = soc.clock_hz, soc.memory_bandwidth_bytes_per_s, soc.launch_us
    # key: prior, spread, step, least, most
    beliefs = {
        "clock": (clock, clock * clock_spread, clock * 0.02, clock / 4, clock * 2),
        "memory_bandwidth": (bandwidth, bandwidth * 0.25, bandwidth * 0.04, bandwidth / 10, bandwidth * 4),
        "launch_us": (launch, 10, 1, 0, max(1000, 2 * launch)),
    }
    return [Quantity(key, frozenset(rows), *belief, owner) for key, belief in beliefs.items()]


class Fit(NamedTuple):
    values: Floats
    deviations: Floats  # one standard deviation, the prior included
    cost: float


@dataclass(frozen=True)
class Fitted:
    """`uncertainty` is one standard deviation. A value that is not `determined` rests mostly on `preset`."""

    value: float
    uncertainty: float
    preset: float
    determined: bool

    @classmethod
    def of(cls, quantity: Quantity, value: float, deviation: float) -> "Fitted":
        determined = bool(deviation < _DETERMINED * quantity.spread)
        stays = not determined and abs(value - quantity.prior) < _UNMOVED * quantity.spread
        kept = quantity.prior if stays else float(f"{value:.{_DIGITS}g}")
        return cls(kept, float(deviation), quantity.prior, determined)


@dataclass
class Fitter:
    """`socs` and `weights` go with the measurements, each of which has a shape and a time."""

    measurements: Sequence[Measurement]
    socs: Sequence[Soc]
    quantities: Sequence[Quantity]
    runner: Runner
    weights: Sequence[float] | None = None
    uses_ratios: bool = False

    def __post_init__(self) -> None:
        self.rows = range(len(self.measurements))
        self._weights = np.sqrt(self.weights) if self.weights else np.ones(len(self.rows))
        beliefs = [(own.prior, own.spread, own.step, own.low, own.high) for own in self.quantities]
        self.priors, self._spreads, self._steps, self._lows, self._highs = np.array(beliefs).T

    def on(self, soc: Soc) -> "Fitter":
        return replace(self, socs=[soc] * len(self.rows))

    def with_values(self, values: Floats, row: int) -> tuple[Measurement, Soc]:
        """The row and its chip, with each quantity that applies to them set to its value."""
        measurement, soc = self.measurements[row], self.socs[row]
        changes: dict[str, object] = {}
        for quantity, value in zip(self.quantities, values.tolist(), strict=True):
            if row not in quantity.rows:
                continue
            if quantity.key.startswith("kernel."):
                change = {quantity.key.removeprefix("kernel."): value}
                if measurement.attention:
                    measurement = replace(measurement, attention=measurement.attention.replace(**change))
                else:
                    measurement = replace(measurement, kernel=measurement.kernel.replace(**change))
            elif quantity.key == HOST_US:
                measurement = replace(measurement, host_us=value)
            else:
                changes[quantity.key] = value
        return measurement, soc.replace(**changes)

    def predict(self, values: Floats, rows: Rows) -> list[Prediction]:
        runs, added_us = [], []
        varied = [self.with_values(values, row) for row in rows]
        for measurement, soc in varied:
            # A launch only adds its cost on, so one run serves every value of that cost.
            each_us = 0 if measurement.kernel.separate or measurement.excludes_launch else soc.launch_us
            case = measurement.case_on(soc.replace(launch_us=soc.launch_us - each_us))
            launches = count_launches(measurement.gemm, measurement.kernel) if measurement.gemm else 1
            added_us.append(each_us * launches)
            runs.append((case, Model(cache="block", start=measurement.start)))
        results = self.runner.require(runs)
        return [
            Prediction.of(measurement, soc, _lengthened(result, us))
            for (measurement, soc), result, us in zip(varied, results, added_us, strict=True)
        ]

    def fit(
        self,
        rows: Rows,
        start: Floats | None = None,
        most_tries: int = MOST_TRIES,
        held: Floats | None = None,
    ) -> Fit:
        """The loss is linear in large misfits, so that one wrong row cannot drag the rest.

        With the `slopes` of these rows `held`, no others are taken. That suits a search which stays near.
        """
        from scipy.optimize import least_squares

        origin = self.priors if start is None else start
        sloped_at, slopes = origin, self.slopes(origin, rows) if held is None else held

        def values_at(point: Floats) -> Floats:
            """SciPy's unknowns count spreads and start at 1, so its relative tolerance suits them all."""
            values: Floats = np.clip(origin + (point - 1) * self._spreads, self._lows, self._highs)
            return values

        def jacobian(point: Floats) -> Floats:
            """Slopes are dear, and still hold within the steps over which they were taken."""
            nonlocal sloped_at, slopes
            if held is None and np.any(np.abs(values_at(point) - sloped_at) > self._steps):
                sloped_at = values_at(point)
                slopes = self.slopes(sloped_at, rows)
            return self._jacobian(slopes)

        low, high, inside = self._room(origin)
        found = least_squares(
            lambda point: self._residuals(values_at(point), rows),
            1 + inside,
            jacobian,
            bounds=(1 + low, 1 + high),
            loss=_soft_l1,
            ftol=_SETTLED,
            xtol=_SMALL_MOVE,
            max_nfev=most_tries,
        )
        values = values_at(found.x)
        return Fit(values, np.sqrt(np.diag(self.covariance(values, rows, slopes))), found.cost)

    def cost(self, values: Floats, rows: Rows) -> float:
        """Return what a fit minimises: these rows' misfit, and the values' distance from their priors."""
        return float(_soft_l1(self._residuals(values, rows) ** 2)[0].sum() / 2)

    def step(self, values: Floats, rows: Rows, slopes: Floats) -> tuple[Floats, float]:
        """Return the best values and their cost, if the rows' slopes held all the way from `values`.

        It takes one run of each row.
        """
        from scipy.optimize import least_squares

        here, moves = self._residuals(values, rows), self._jacobian(slopes)
        low, high, inside = self._room(values)
        found = least_squares(
            lambda move: here + moves @ move, inside, lambda _: moves, (low, high), loss="soft_l1"
        )
        return np.clip(values + found.x * self._spreads, self._lows, self._highs), float(found.cost)

    def _room(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """Return how far the values may move down and up, in spreads, and a move from which to start.

        SciPy's solver makes no headway from a bound, so a value that lies on one starts a little inside.
        """
        low, high = ((bound - values) / self._spreads for bound in (self._lows, self._highs))
        margin = np.minimum(_SMALL_MOVE, (high - low) / 2)
        return low, high, np.clip(0, low + margin, high - margin)

    def fitted(self, fit: Fit) -> dict[str, Fitted]:
        """By key, so only for quantities that have one owner."""
        found = zip(self.quantities, fit.values, fit.deviations, strict=True)
        return {quantity.key: Fitted.of(quantity, value, deviation) for quantity, value, deviation in found}

    def _residuals(self, values: Floats, rows: Rows) -> Floats:
        """The misfits, and then each value's distance from its prior, in spreads."""
        return np.append(self._misfits(values, rows), (values - self.priors) / self._spreads)

    def _jacobian(self, slopes: Floats) -> Floats:
        """Of the residuals, for a move of one spread in each value."""
        count = len(self.quantities)
        return np.vstack([slopes.reshape(-1, count) * self._spreads, np.eye(count)])

    def _misfits(self, values: Floats, rows: Rows) -> Floats:
        """[row, figure], in units of the noise. A figure that was not measured has none."""
        pipes = PIPES if self.uses_ratios else ()
        table = np.zeros((len(rows), 1 + len(pipes)))
        for misfit, row in zip(table, self.predict(values, rows), strict=True):
            assert row.error is not None
            misfit[0] = np.log1p(row.error) / _noise_of(row)
            for column, pipe in enumerate(pipes, 1):
                if pipe in row.pipe_ratios:
                    misfit[column] = (row.predicted_ratios[pipe] - row.pipe_ratios[pipe]) / _RATIO_NOISE
        return table * self._weights[list(rows), None]

    def slopes(self, values: Floats, rows: Rows) -> Floats:
        """[row, figure, quantity]. Each quantity is moved only in the rows that it touches."""
        misfits = self._misfits(values, rows)
        slopes = np.zeros((*misfits.shape, len(values)))
        steps = np.where(values + self._steps <= self._highs, self._steps, -self._steps)
        for column, (quantity, move) in enumerate(zip(self.quantities, np.diag(steps), strict=True)):
            touched = [place for place, row in enumerate(rows) if row in quantity.rows]
            moved = self._misfits(values + move, [rows[place] for place in touched])
            slopes[touched, :, column] = (moved - misfits[touched]) / steps[column]
        return slopes

    def covariance(self, values: Floats, rows: Rows, slopes: Floats) -> Floats:
        """Of the values, the priors included."""
        # Rows that scatter more than the noise widen the error bars; less scatter never narrows them.
        squares = np.sum(self._misfits(values, rows) ** 2)
        scatter = max(1.0, float(squares / np.sum(self._weights[list(rows)] ** 2)))
        scaled = slopes.reshape(-1, len(values)) * self._spreads
        information = scaled.T @ scaled / scatter + np.eye(len(values))
        covariance: Floats = np.linalg.inv(information) * np.outer(self._spreads, self._spreads)
        return covariance


def _lengthened(result: Result, added_us: float) -> Result:
    """Return the result with this time added, and its range stretched in proportion."""
    time_us = result.time_us + added_us
    low_us, high_us = (end and end * time_us / result.time_us for end in (result.low_us, result.high_us))
    return replace(result, time_us=time_us, low_us=low_us, high_us=high_us)


def _noise_of(row: Measurement) -> float:
    """How far the model's time may lie from this one on the right board, as a share of it."""
    if not (row.kernel.chosen_by and row.time_us):
        return NOISE
    return hypot(_CANN_NOISE, _CANN_NOISE_US / row.time_us)


def _soft_l1(squares: Floats) -> Floats:
    """SciPy's loss of this name, and its slope. With its curvature too, steps from afar overshoot."""
    root = np.sqrt(1 + squares)
    return np.stack([2 * (root - 1), 1 / root, np.zeros_like(root)])


def folds_of(measurements: Sequence[Measurement]) -> list[list[int]]:
    """Up to five folds of whole shapes. Each source's shapes are dealt out in turn, in order of time."""
    in_order = sorted(measurements, key=lambda row: (row.source, row.time_us))
    fold_of = {shape: turn % FOLDS for turn, shape in enumerate(dict.fromkeys(row.shape for row in in_order))}
    folds = [fold_of[row.shape] for row in measurements]
    return [np.flatnonzero(np.equal(folds, fold)).tolist() for fold in sorted(set(folds))]


def hold_undetermined(fitter: Fitter, rows: Rows, fit: Fit) -> Fit:
    """`fit` made again on `rows`, with each value that it left undetermined held at its prior.

    The deviations stay those of `fit`, since holding a value does not remove the doubt about it. So a result
    that is passed back in, with other rows, has the same values held. If all are held, the cost stays too.
    """
    found = zip(fitter.quantities, fit.values, fit.deviations, strict=True)
    free = np.array([Fitted.of(*figures).determined for figures in found])
    values = np.where(free, fit.values, fitter.priors)
    if not free.any():
        return fit._replace(values=values)
    measurements, socs = zip(*(fitter.with_values(values, row) for row in fitter.rows), strict=True)
    quantities = list(compress(fitter.quantities, free))
    refit = replace(fitter, measurements=measurements, socs=socs, quantities=quantities).fit(
        rows, values[free]
    )
    values[free] = refit.values
    return Fit(values, fit.deviations, refit.cost)


def calibrated(soc: Soc, values: Mapping[str, Fitted], source: str) -> Soc:
    """The chip with the values that the data determine, each marked as fitted."""
    for key, fitted in values.items():
        if fitted.determined and key in Soc.settings():
            doubt = show_value(key, float(f"{fitted.uncertainty:.2g}"))
            soc = with_figures(soc, "fitted", f"{source}: give or take {doubt}", **{key: fitted.value})
    return soc


def show_value(key: str, value: float) -> str:
    return Soc.lookup(key).kind.show(value) if key in Soc.settings() else f"{value:.4g}"
