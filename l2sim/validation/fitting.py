"""Least squares over named physical quantities, with the event engine as the model."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from l2sim.engines.costs import Floats
from l2sim.hardware.soc import Soc
from l2sim.results import PIPES, Result
from l2sim.running.runner import open_runner
from l2sim.validation.experiments import Experiment, Launch
from l2sim.validation.observations import Observation

NOISE = 0.025  # of a time. Identical streams in the published data differ by about this much.
FOLDS = 5
_RATIO_NOISE = 0.06
_ROUNDS = 6
_SHARES = (1, 0.5, 0.2)  # of a move, tried in turn
_REWEIGHTINGS = 30
_SETTLED = 0.01

Rows = Sequence[int]


@dataclass(frozen=True)
class Quantity:
    """A setting of the chip, or of the kernel if its key begins "kernel.", in some of the rows.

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
    position: int | None = None  # in a setting that is a list


class Fit(NamedTuple):
    values: Floats
    deviations: Floats  # one standard deviation, the prior included
    cost: float


class Fitter:
    """`socs` and `weights` go with the observations, each of which has an experiment and a time."""

    def __init__(
        self,
        observations: Sequence[Observation],
        socs: Sequence[Soc],
        quantities: Sequence[Quantity],
        weights: Sequence[float],
        uses_ratios: bool = False,
        workers: int | None = None,
        on_run: Callable[[], None] = lambda: None,
    ) -> None:
        self.observations, self.socs, self.quantities = observations, socs, quantities
        self._weights, self._uses_ratios = np.sqrt(weights), uses_ratios
        self._workers, self._on_run = workers, on_run
        self._runs: dict[tuple[Experiment, Soc], Result] = {}
        self.priors, self._spreads = np.array([(one.prior, one.spread) for one in quantities]).T

    def setup(self, values: Floats, row: int) -> tuple[Experiment, Soc]:
        experiment, soc = self.observations[row].experiment, self.socs[row]
        assert experiment
        changes: dict[str, object] = {}
        for one, value in zip(self.quantities, values.tolist(), strict=True):
            if row not in one.rows:
                continue
            if one.key.startswith("kernel."):
                assert isinstance(experiment, Launch)
                kernel = experiment.kernel.replace(**{one.key.removeprefix("kernel."): value})
                experiment = replace(experiment, kernel=kernel)
            elif one.position is None:
                changes[one.key] = value
            else:
                items = changes.setdefault(one.key, list(getattr(soc, one.key)))
                items[one.position] = value  # type: ignore[index]
        return experiment, soc.replace(**changes)

    def predict(self, values: Floats, rows: Rows) -> list[Result]:
        setups = [self.setup(values, row) for row in rows]
        # The launch cost is only added on, so one run serves all of its values.
        keys = [(experiment, soc.replace(launch_us=0)) for experiment, soc in setups]
        new = [key for key in dict.fromkeys(keys) if key not in self._runs]
        with open_runner(self._workers) as runner:
            results = runner.require(experiment.on(soc, "block") for experiment, soc in new)
        for key, result in zip(new, results, strict=True):
            self._runs[key] = replace(result, cores=())
            self._on_run()
        runs = zip(map(self._runs.__getitem__, keys), setups, strict=True)
        return [replace(run, time_us=run.time_us + soc.launch_us) for run, (_, soc) in runs]

    def misfits(self, values: Floats, rows: Rows) -> Floats:
        """[row, figure], in units of the noise. A figure that was not measured has none."""
        table = np.zeros((len(rows), 1 + len(PIPES) * self._uses_ratios))
        for misfit, row, result in zip(table, rows, self.predict(values, rows), strict=True):
            measured = self.observations[row]
            assert measured.time_us
            misfit[0] = np.log(result.time_us / measured.time_us) / NOISE
            for column, pipe in enumerate(PIPES[: len(misfit) - 1], 1):
                if pipe in measured.pipe_ratios:
                    misfit[column] = (result.pipe_ratios[pipe] - measured.pipe_ratios[pipe]) / _RATIO_NOISE
        return table * self._weights[list(rows), None]

    def slopes(self, values: Floats, rows: Rows) -> Floats:
        """[row, figure, quantity]"""
        here = self.misfits(values, rows)
        slopes = np.zeros((*here.shape, len(values)))
        for index, one in enumerate(self.quantities):
            touched = [position for position, row in enumerate(rows) if row in one.rows]
            step = one.step if values[index] + one.step <= one.high else -one.step
            moved = values + step * (np.arange(len(values)) == index)
            there = self.misfits(moved, [rows[position] for position in touched])
            slopes[touched, :, index] = (there - here[touched]) / step
        return slopes

    def fit(self, rows: Rows, start: Floats | None = None, rounds: int = _ROUNDS) -> Fit:
        """Gauss-Newton. Slopes are dear, so each round solves the linear model to the end before it moves."""
        values = self.priors if start is None else start
        cost = self._cost(values, rows)
        for _ in range(rounds):
            slopes = self.slopes(values, rows).reshape(-1, len(values))
            move = self._best_move(values, self.misfits(values, rows).ravel(), slopes)
            tried = (
                (self._cost(moved, rows), moved) for share in _SHARES if len(moved := values + share * move)
            )
            before = cost
            cost, values = next((one for one in tried if one[0] < before), (cost, values))
            if cost > before * (1 - _SETTLED):
                break
        return Fit(values, self._deviations(self.misfits(values, rows).ravel(), slopes, rows), cost)

    def _cost(self, values: Floats, rows: Rows) -> float:
        """Linear in large misfits, so that one wrong row cannot drag the rest. SciPy calls it soft_l1."""
        residuals = np.append(self.misfits(values, rows), (values - self.priors) / self._spreads)
        return float(np.sum(np.hypot(1, residuals) - 1))

    def _best_move(self, values: Floats, misfits: Floats, slopes: Floats) -> Floats:
        """The least of `_cost` if the slopes held everywhere, by reweighted least squares."""
        from scipy.optimize import lsq_linear

        matrix = np.vstack([slopes * self._spreads, np.eye(len(values))])
        offsets = np.append(misfits, (values - self.priors) / self._spreads)
        low, high = np.array([(one.low, one.high) for one in self.quantities]).T
        bounds = (low - values) / self._spreads, (high - values) / self._spreads
        move = np.zeros(len(values))
        for _ in range(_REWEIGHTINGS):
            weights = np.hypot(1, offsets + matrix @ move) ** -0.5
            move = lsq_linear(matrix * weights[:, None], -offsets * weights, bounds, "bvls").x
        within: Floats = np.clip(values + move * self._spreads, low, high) - values
        return within

    def _deviations(self, misfits: Floats, slopes: Floats, rows: Rows) -> Floats:
        # Rows that scatter more than the noise widen the error bars; less scatter never narrows them.
        scatter = max(1.0, float(np.sum(misfits**2) / np.sum(self._weights[list(rows)] ** 2)))
        scaled = slopes * self._spreads
        information = scaled.T @ scaled / scatter + np.eye(len(self._spreads))
        deviations: Floats = np.sqrt(np.diag(np.linalg.inv(information))) * self._spreads
        return deviations


def folds_of(observations: Sequence[Observation], rows: Collection[int]) -> list[list[int]]:
    """Up to five folds of whole shapes. Each source's shapes are dealt out in turn, in order of time."""
    shapes = {row: getattr(observations[row].experiment, "shape", "") for row in rows}
    in_order = sorted(rows, key=lambda row: (observations[row].source, observations[row].time_us))
    fold_of = {shape: turn % FOLDS for turn, shape in enumerate(dict.fromkeys(map(shapes.get, in_order)))}
    folds = [[row for row in sorted(rows) if fold_of[shapes[row]] == fold] for fold in range(FOLDS)]
    return [fold for fold in folds if fold]
