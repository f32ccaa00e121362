"""Fit physical quantities, such as a clock or a bandwidth, to measured times.

Each Quantity has a prior: a value that is believed beforehand, and a spread about it. A fit minimises the
rows' misfits together with each value's distance from its prior, so a value on which the rows say nothing
stays where it was. The method is SciPy's least squares, and every evaluation runs the event engine.
`calibrate` uses this for one board, and the benchmarks use it for whole families of chips.

A misfit is the logarithm of the predicted over the measured time, in units of the row's noise. The loss grows
only linearly beyond that noise, so one bad row cannot drag the rest. A value's uncertainty is one standard
deviation, which comes from the slopes at the fit.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import hypot
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from l2sim.devices import with_figures
from l2sim.engines.costs import Floats
from l2sim.frameworks.cann.operators import count_launches
from l2sim.hardware.soc import Soc
from l2sim.measuring.validation.predictions import Prediction
from l2sim.readers.measurements import Measurement
from l2sim.running import Model, Runner
from l2sim.running.results import PIPES, Result

NOISE = 0.025  # This is a share of the time. Identical streams in the published data differ by about as much.
# These are about the model's errors on CANN's matmuls: a share of a long time, and a constant in a short one.
_CANN_NOISE, _CANN_NOISE_US = 0.1, 2
_RATIO_NOISE = 0.06  # This is the noise of a pipe ratio.
CLOCK_SPREAD = 0.08  # A board's clock is believed to be within about this share of its preset's.
FOLDS = 5
HOST_US = "host_us"
MOST_TRIES = 20  # One fit may try so many sets of values.
_COST_TOLERANCE = 0.01  # A step that lowers the cost by a smaller share ends the fit.
_SMALL_MOVE = 0.02  # A step that is shorter than about this share of the spreads ends the fit too.
_DETERMINED = 0.5  # A value is determined if the data cut its uncertainty to this share of its spread.
_UNMOVED = 0.05  # An undetermined value that moves less than this share of its spread is left at its prior.
_DIGITS = 4  # Fitted values are rounded to so many significant digits.

Rows = Sequence[int]  # These are positions in a Fitter's `measurements`.


@dataclass(frozen=True)
class Quantity:
    """One unknown of a fit, and what is believed of it beforehand.

    Attributes:
        key: A setting of the chip such as "clock", one of the kernel such as "kernel.sync_cycles", or
            "host_us".
        rows: The positions of the measurements to which the value applies.
        prior: The value that is believed beforehand.
        spread: One standard deviation of that belief.
        step: The change over which slopes are taken. It must be long, because a small change reorders the
            cores' requests, and that moves the time more than the change itself does.
        low: The least value allowed.
        high: The greatest value allowed.
        owner: The board, chip or kernel that the value belongs to, where several quantities share a key.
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
    """Return the three settings that `calibrate` fits, each believed to be near the value in `soc`."""
    clock, bandwidth, launch = soc.clock_hz, soc.memory_bandwidth_bytes_per_s, soc.launch_us
    # Each belief is a prior, a spread, a step, and the least and the greatest value.
    beliefs = {
        "clock": (clock, clock * clock_spread, clock * 0.02, clock / 4, clock * 2),
        "memory_bandwidth": (bandwidth, bandwidth * 0.25, bandwidth * 0.04, bandwidth / 10, bandwidth * 4),
        "launch_us": (launch, 10, 1, 0, max(1000, 2 * launch)),
    }
    return [Quantity(key, frozenset(rows), *belief, owner) for key, belief in beliefs.items()]


class Fit(NamedTuple):
    """The outcome of a fit, with an entry of `values` and of `deviations` for each quantity.

    A deviation is one standard deviation, and counts what the prior says as well as what the rows say.
    """

    values: Floats
    deviations: Floats
    cost: float


@dataclass(frozen=True)
class Fitted:
    """One value that `calibrate` fitted.

    Attributes:
        value: The fitted value.
        uncertainty: One standard deviation of the value.
        preset: The value before the fit.
        determined: Whether the rows at least halve the doubt about the value. If they do not, the board keeps
            the preset's value.
    """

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
    """The measurements and the unknowns of a fit.

    Its methods take `values`, an array with an entry for each quantity, and `rows`, the positions of the
    measurements to use.

    Attributes:
        measurements: The rows to fit, each of which has work and a time.
        socs: The chip of each measurement, before any value is set on it.
        quantities: The unknowns.
        runner: The Runner that makes the simulations.
        weights: How much each measurement counts. By default all count alike.
        uses_ratios: Whether the measured pipe ratios are fitted as well as the times.
    """

    measurements: Sequence[Measurement]
    socs: Sequence[Soc]
    quantities: Sequence[Quantity]
    runner: Runner
    weights: Sequence[float] | None = None
    uses_ratios: bool = False

    def __post_init__(self) -> None:
        self.rows = range(len(self.measurements))
        self._weights = np.sqrt(self.weights) if self.weights else np.ones(len(self.rows))
        beliefs = list(map(attrgetter("prior", "spread", "step", "low", "high"), self.quantities))
        self.priors, self._spreads, self._steps, self._lows, self._highs = np.array(beliefs).T

    def on(self, soc: Soc) -> "Fitter":
        """Return a copy in which every measurement is on this chip."""
        return replace(self, socs=[soc] * len(self.rows))

    def with_values(self, values: Floats, row: int) -> tuple[Measurement, Soc]:
        """Return one measurement and its chip, with each quantity that applies to them set to its value."""
        measurement, soc = self.measurements[row], self.socs[row]
        changes: dict[str, object] = {}
        for quantity, value in zip(self.quantities, values.tolist(), strict=True):
            if row not in quantity.rows:
                continue
            if quantity.key.startswith("kernel."):
                change = {quantity.key.removeprefix("kernel."): value}
                if measurement.attention:
                    measurement = replace(measurement, work=measurement.attention.replace(**change))
                else:
                    measurement = replace(measurement, kernel=measurement.kernel.replace(**change))
            elif quantity.key == HOST_US:
                measurement = replace(measurement, host_us=value)
            else:
                changes[quantity.key] = value
        return measurement, soc.replace(**changes)

    def predict(self, values: Floats, rows: Rows) -> list[Prediction]:
        """Return the predictions of these rows, with the quantities set to `values`."""
        runs, added_us = [], []
        varied = [self.with_values(values, row) for row in rows]
        for measurement, soc in varied:
            # The cost of a launch simply adds to the time. It is therefore left out of the simulation and
            # added afterwards, so that one run serves every value of that cost.
            launch_us = 0 if measurement.kernel.separate or measurement.excludes_launch else soc.launch_us
            case = measurement.case_on(soc.replace(launch_us=soc.launch_us - launch_us))
            launches = count_launches(measurement.gemm, measurement.kernel) if measurement.gemm else 1
            added_us.append(launch_us * launches)
            runs.append((case, Model(cache="block", start=measurement.start)))
        results = self.runner.require(runs)
        return [
            Prediction.of(measurement, soc, _with_added_time(result, us))
            for (measurement, soc), result, us in zip(varied, results, added_us, strict=True)
        ]

    def fit(
        self,
        rows: Rows,
        start: Floats | None = None,
        most_tries: int = MOST_TRIES,
        held: Floats | None = None,
    ) -> Fit:
        """Fit the quantities to these rows, beginning at `start` or else at the priors.

        The loss is linear in large misfits, so that one wrong row cannot drag the rest. `held` may give the
        result of `slopes` for these rows. No other slopes are then taken, which saves many runs if the search
        stays near its start.
        """
        from scipy.optimize import least_squares

        origin = self.priors if start is None else start
        sloped_at, slopes = origin, self.slopes(origin, rows) if held is None else held

        def values_at(point: Floats) -> Floats:
            """Convert a point of SciPy's search into values.

            SciPy's unknowns start at 1 and are in units of the spreads, so that one relative tolerance suits
            them all.
            """
            values: Floats = np.clip(origin + (point - 1) * self._spreads, self._lows, self._highs)
            return values

        def jacobian(point: Floats) -> Floats:
            """Return the Jacobian. Slopes are costly, so they are kept until a value moves over its step."""
            nonlocal sloped_at, slopes
            if held is None and np.any(np.abs(values_at(point) - sloped_at) > self._steps):
                sloped_at = values_at(point)
                slopes = self.slopes(sloped_at, rows)
            return self._jacobian(slopes)

        low, high, inside = self._bounds_of_move(origin)
        found = least_squares(
            lambda point: self._residuals(values_at(point), rows),
            1 + inside,
            jacobian,
            bounds=(1 + low, 1 + high),
            loss=_soft_l1,
            ftol=_COST_TOLERANCE,
            xtol=_SMALL_MOVE,
            max_nfev=most_tries,
        )
        values = values_at(found.x)
        return Fit(values, np.sqrt(np.diag(self.covariance(values, rows, slopes))), found.cost)

    def cost(self, values: Floats, rows: Rows) -> float:
        """Return what a fit minimises: these rows' misfit, and the values' distance from their priors."""
        return float(_soft_l1(self._residuals(values, rows) ** 2)[0].sum() / 2)

    def step(self, values: Floats, rows: Rows, slopes: Floats) -> tuple[Floats, float]:
        """Return the best values and their cost, supposing that the slopes hold all the way from `values`.

        This takes only one run of each row.
        """
        from scipy.optimize import least_squares

        residuals, jacobian = self._residuals(values, rows), self._jacobian(slopes)
        low, high, inside = self._bounds_of_move(values)
        found = least_squares(
            lambda move: residuals + jacobian @ move, inside, lambda _: jacobian, (low, high), loss="soft_l1"
        )
        return np.clip(values + found.x * self._spreads, self._lows, self._highs), float(found.cost)

    def _bounds_of_move(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """Return how far the values may move down and up, in spreads, and a move from which to start.

        SciPy's solver makes no headway from a bound, so a value that lies on one starts a little inside.
        """
        low, high = ((bound - values) / self._spreads for bound in (self._lows, self._highs))
        margin = np.minimum(_SMALL_MOVE, (high - low) / 2)
        return low, high, np.clip(0, low + margin, high - margin)

    def fitted(self, fit: Fit) -> dict[str, Fitted]:
        """Return the fitted values by key. No two quantities may then share a key."""
        found = zip(self.quantities, fit.values, fit.deviations, strict=True)
        return {quantity.key: Fitted.of(quantity, value, deviation) for quantity, value, deviation in found}

    def _residuals(self, values: Floats, rows: Rows) -> Floats:
        """Return the misfits, followed by each value's distance from its prior in spreads."""
        return np.append(self._misfits(values, rows), (values - self.priors) / self._spreads)

    def _jacobian(self, slopes: Floats) -> Floats:
        """Return how much each residual changes when each value moves by one spread."""
        count = len(self.quantities)
        return np.vstack([slopes.reshape(-1, count) * self._spreads, np.eye(count)])

    def _misfits(self, values: Floats, rows: Rows) -> Floats:
        """Return how far the predictions are from the measurements, in units of the noise.

        The array is indexed by row and by figure. The first figure is the time, and any others are the pipe
        ratios. A figure that was not measured has a misfit of 0.
        """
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
        """Return how the misfits change with the values, indexed by row, by figure and by quantity.

        To save runs, each quantity is moved only in the rows that it applies to.
        """
        misfits = self._misfits(values, rows)
        slopes = np.zeros((*misfits.shape, len(values)))
        steps = np.where(values + self._steps <= self._highs, self._steps, -self._steps)
        for column, (quantity, move) in enumerate(zip(self.quantities, np.diag(steps), strict=True)):
            touched = [place for place, row in enumerate(rows) if row in quantity.rows]
            moved = self._misfits(values + move, [rows[place] for place in touched])
            slopes[touched, :, column] = (moved - misfits[touched]) / steps[column]
        return slopes

    def covariance(self, values: Floats, rows: Rows, slopes: Floats) -> Floats:
        """Return the covariance of the values, given both the rows and the priors."""
        # Rows that scatter more than the noise widen the error bars; less scatter never narrows them.
        squares = np.sum(self._misfits(values, rows) ** 2)
        scatter = max(1.0, float(squares / np.sum(self._weights[list(rows)] ** 2)))
        scaled = slopes.reshape(-1, len(values)) * self._spreads
        information = scaled.T @ scaled / scatter + np.eye(len(values))
        covariance: Floats = np.linalg.inv(information) * np.outer(self._spreads, self._spreads)
        return covariance


def _with_added_time(result: Result, added_us: float) -> Result:
    """Return the result with this time added, and its range stretched in proportion."""
    time_us = result.time_us + added_us
    low_us, high_us = (end and end * time_us / result.time_us for end in (result.low_us, result.high_us))
    return replace(result, time_us=time_us, low_us=low_us, high_us=high_us)


def _noise_of(row: Measurement) -> float:
    """Return how far the model's time may lie from the row's on the right board, as a share of the time."""
    if not (row.kernel.chosen_by and row.time_us):
        return NOISE
    return hypot(_CANN_NOISE, _CANN_NOISE_US / row.time_us)


def _soft_l1(squares: Floats) -> Floats:
    """Return SciPy's soft_l1 loss, its slope, and a curvature of zero.

    The true curvature is left out because, with it, steps from far away overshoot.
    """
    root = np.sqrt(1 + squares)
    return np.stack([2 * (root - 1), 1 / root, np.zeros_like(root)])


def folds_of(measurements: Sequence[Measurement]) -> list[list[int]]:
    """Split the rows' positions into up to five folds, keeping all the rows of a shape in one fold.

    Each source's shapes are dealt out in turn, in order of time, so that every fold has short and long ones.
    """
    in_order = sorted(measurements, key=lambda row: (row.source, row.time_us))
    fold_of = {shape: turn % FOLDS for turn, shape in enumerate(dict.fromkeys(row.shape for row in in_order))}
    folds = [fold_of[row.shape] for row in measurements]
    return [np.flatnonzero(np.equal(folds, fold)).tolist() for fold in sorted(set(folds))]


def hold_undetermined(fitter: Fitter, rows: Rows, fit: Fit) -> Fit:
    """Repeat `fit` on `rows`, with each value that it left undetermined held at its prior.

    The deviations stay those of `fit`, since holding a value does not remove the doubt about it. So if the
    result is passed back in with other rows, the same values are held. If all the values are held, the cost
    stays that of `fit` too.
    """
    found = zip(fitter.quantities, fit.values, fit.deviations, strict=True)
    free = np.array([Fitted.of(*figures).determined for figures in found])
    values = np.where(free, fit.values, fitter.priors)
    if not free.any():
        return fit._replace(values=values)
    measurements, socs = zip(*(fitter.with_values(values, row) for row in fitter.rows), strict=True)
    quantities = list(compress(fitter.quantities, free))
    of_free_values = replace(fitter, measurements=measurements, socs=socs, quantities=quantities)
    refit = of_free_values.fit(rows, values[free])
    values[free] = refit.values
    return Fit(values, fit.deviations, refit.cost)


def calibrated(soc: Soc, values: Mapping[str, Fitted], source: str) -> Soc:
    """Return the chip with the values that the data determine, each marked as fitted from `source`."""
    for key, fitted in values.items():
        if fitted.determined and key in Soc.settings():
            doubt = show_value(key, float(f"{fitted.uncertainty:.2g}"))
            soc = with_figures(soc, "fitted", f"{source}: give or take {doubt}", **{key: fitted.value})
    return soc


def show_value(key: str, value: float) -> str:
    return Soc.lookup(key).kind.show(value) if key in Soc.settings() else f"{value:.4g}"
