"""This module decides whether a predicted ranking agrees with measured times, allowing for their noise.

The repeated times of one candidate become a `Timing`, which a `TimedCandidate` sets beside the prediction. An
`Agreement` gives the verdict on the candidates of one shape, and a `Confirmation` the verdict on all the
shapes.

Two times tie if they are within TIE, or within their noise. A pair of candidates that both the prediction and
the measurement put in an order is right or wrong. Any other pair is tied, unless its two gaps differ by over
APART beyond the noise, which is wrong. The *regret* is how much longer the predicted best took than the
measured best. The first of these rules that applies gives a shape's verdict:

1. If a candidate has fewer than MIN_ROUNDS rounds, it is too noisy to tell.
2. If the regret is over APART, beyond the noise, the prediction is refuted.
3. If most pairs tie, and the usual noise is over half of APART, it is too noisy to tell.
4. If more pairs are wrong than right, the prediction is refuted. So it is if several pairs are wrong, and
   they are over _MAX_SHARE_OF_WRONG_PAIRS of those that do not tie.
5. If the regret is over APART, but within the noise, it is too noisy to tell.
6. Otherwise the prediction is confirmed.

A run that lost its cores to other work is never refuted, only too noisy, because that work evicts its lines
and puts its threads out of step.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from math import hypot, log
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.engines.costs import Floats
from l2sim.hardware import Soc
from l2sim.measuring.validation.scoring import APART, RIGHT, TIED, WRONG, judge_pair
from l2sim.problems import Gemm
from l2sim.readers.measurements import Measurement
from l2sim.search.tuning.ranking import TIE

CONFIRMED, REFUTED, TOO_NOISY, NOT_MEASURED = "confirmed", "refuted", "too noisy to tell", "not measured"
MIN_ROUNDS = 5  # A verdict needs this many times of each candidate.
_CONFIDENCE = 0.95
# For normal noise, the standard deviation is this many times the median absolute deviation (MAD).
_SIGMAS_PER_MAD = 1.4826
# For normal noise, the standard error of a median is this many times the standard error of a mean.
_MEDIAN_INEFFICIENCY = 1.2533
_MIN_CANDIDATES_TO_REMOVE_DRIFT = 5
_MAX_SHARE_OF_WRONG_PAIRS = 0.1
_MIN_CORE_SHARE = 0.8  # A run that had its cores for less of the time than this is disturbed.


class Timing(NamedTuple):
    """A summary of the repeated times of one candidate.

    Attributes:
        time_us: The median time.
        noise: Half the 95% confidence interval of the median, as a share of it. None means not known.
        drift: How much whole rounds differed from one another: two standard deviations, as a share.
    """

    time_us: float
    noise: float | None
    drift: float = 0.0


def timings_of_rounds(rounds_us: Sequence[Sequence[float]]) -> list[Timing]:
    """Return a Timing for each candidate of one shape, given the times as `rounds_us[round][candidate]`.

    If a lower clock makes every candidate 10% slower in one round, that 10% is drift, not noise. It is
    divided out before the medians are taken, provided that there are enough candidates to tell the two apart.
    """
    log_times = np.log(rounds_us)
    slowdown_of_round = np.median(log_times - np.median(log_times, axis=0), axis=1)
    drift = float(2 * _SIGMAS_PER_MAD * np.median(np.abs(slowdown_of_round)))
    if log_times.shape[1] >= _MIN_CANDIDATES_TO_REMOVE_DRIFT:
        log_times = log_times - slowdown_of_round[:, None]
    return [timing._replace(drift=drift) for timing in timings_of_repeats(np.exp(log_times).T.tolist())]


def timings_of_repeats(repeats_us: Sequence[Sequence[float]]) -> list[Timing]:
    """Return a Timing for each candidate of one shape, given the times as `repeats_us[candidate][repeat]`.

    Candidates may have different numbers of times. One that has a single time has no known noise.
    """
    from scipy.special import stdtrit

    all_deviations = np.concatenate([_deviations(times_us) for times_us in repeats_us])
    timings = []
    for times_us in repeats_us:
        count, noise = len(times_us), None
        if count > 1:
            # A few repeats can agree by luck, so no candidate counts as steadier than the shape as a whole.
            sigma = _SIGMAS_PER_MAD * max(np.median(_deviations(times_us)), np.median(all_deviations))
            standard_error = _MEDIAN_INEFFICIENCY * sigma / np.sqrt(count)
            students_t = stdtrit(count - 1, (1 + _CONFIDENCE) / 2)
            noise = float(students_t * standard_error)
        timings.append(Timing(float(np.median(times_us)), noise))
    return timings


def _deviations(times_us: Sequence[float]) -> Floats:
    """Return how far each time is from the median, as the absolute logarithm of their ratio."""
    deviations = np.sort(np.abs(np.log(np.array(times_us) / np.median(times_us))))
    # Of an odd number of times, one is the median itself. Its deviation of 0 says nothing about the noise.
    return deviations[1:] if len(times_us) % 2 else deviations


@dataclass(frozen=True, kw_only=True)
class TimedCandidate(Measurement):
    """A kernel and schedule on one shape, with its predicted time and a summary of its measured times.

    Attributes:
        name: The candidate's order, with any settings in which its kernel differs from those of the other
            candidates.
        predicted_us: The simulated time.
        predicted_l2_read_hit_rate: The simulated share of reads that hit L2.
        timing: The measured time, or None if the candidate has not been timed.
        rounds: How many times the candidate was timed, or None for a time that a user took.
        is_recipe: Whether this is the order that the kernel's framework uses by default.
        baseline: The candidate's timing in an earlier run, if one was given.
    """

    name: str
    predicted_us: float
    predicted_l2_read_hit_rate: float
    timing: Timing | None = None
    rounds: int | None = None
    is_recipe: bool = False
    baseline: Timing | None = None

    @property
    def tile(self) -> str:
        """The tile, such as "128x256x256"."""
        return self.kernel.tile

    @property
    def measured_l2_read_hit_rate(self) -> float | None:
        """The share of reads that hit L2 by the device's counters, if they were read."""
        return self.l2_read_hit_rate

    @property
    def noise(self) -> float | None:
        """Half the 95% confidence interval of the measured time, as a share of that time, if it is known."""
        return self.timing.noise if self.timing else None

    @property
    def baseline_us(self) -> float | None:
        """The candidate's measured time in the earlier run that was given as a baseline."""
        return self.baseline.time_us if self.baseline else None

    @property
    def change(self) -> str | None:
        """Whether it is "faster", "slower" or the "same" as in the baseline run. It is None if either time is
        missing.
        """
        if not (self.timing and self.baseline):
            return None
        gap, noise = _gap(self.timing, self.baseline)
        # The two runs drifted independently, so their drift adds to the noise.
        if abs(gap) <= max(TIE, hypot(noise, self.timing.drift, self.baseline.drift)):
            return "same"
        return "slower" if gap > 0 else "faster"


def _gap(first: Timing, second: Timing) -> tuple[float, float]:
    """Return the logarithm of the first time over the second, and the noise in that logarithm."""
    return log(first.time_us / second.time_us), hypot(first.noise or 0, second.noise or 0)


@dataclass(frozen=True)
class Agreement:
    """How well the predicted ranking of one shape's candidates agrees with their measured times.

    Attributes:
        gemm: The shape.
        start: What L2 held at each launch.
        candidates: The candidates, the predicted best first. Those without a time are not judged.
        matmul_us: The measured time of torch.matmul in the same rounds, if it ran.
        core_share: The share of the elapsed time for which the kernel had its cores, if that is known.
    """

    gemm: Gemm
    start: str
    candidates: tuple[TimedCandidate, ...] = field(repr=False)
    matmul_us: float | None = None
    core_share: float | None = None

    @property
    def disturbed(self) -> bool:
        """Return whether other work had the cores so often that the run was not the one that was modelled."""
        return self.core_share is not None and self.core_share < _MIN_CORE_SHARE

    @cached_property
    def _timed(self) -> list[tuple[TimedCandidate, Timing]]:
        """Return the candidates that have a time, the predicted best first. One alone is not a ranking."""
        timed = [(row, row.timing) for row in self.candidates if row.timing]
        return timed if len(timed) > 1 else []

    @property
    def _fastest(self) -> Timing:
        return min((timing for _, timing in self._timed), key=lambda timing: timing.time_us)

    @property
    def measured_best(self) -> list[str]:
        """Return the name of the fastest candidate, and then the names of those that tie with it."""
        gaps = [(*_gap(timing, self._fastest), row.name) for row, timing in self._timed]
        return [name for gap, noise, name in sorted(gaps) if gap <= max(TIE, noise)]

    @property
    def spearman(self) -> float | None:
        """Return the rank correlation of predicted and measured times, or None if either never varies."""
        from scipy.stats import spearmanr

        predicted = [row.predicted_us for row, _ in self._timed]
        measured = [timing.time_us for _, timing in self._timed]
        if min(len(set(predicted)), len(set(measured))) < 2:
            return None
        return float(spearmanr(predicted, measured).statistic)

    @cached_property
    def pairs(self) -> dict[str, int]:
        """The number of pairs of candidates whose predicted order is "right", "wrong" or "tied"."""
        counts = Counter(
            judge_pair(log(row.predicted_us / other.predicted_us), *_gap(timing, other_timing), TIE)
            for (row, timing), (other, other_timing) in combinations(self._timed, 2)
        )
        return {outcome: counts[outcome] for outcome in (RIGHT, WRONG, TIED)}

    @property
    def regret(self) -> float | None:
        """Return how much longer the predicted best took than the measured best: 0.05 means 5% longer."""
        return self._timed[0][1].time_us / self._fastest.time_us - 1 if self._timed else None

    @property
    def recipe_regret(self) -> float | None:
        """Return how much longer the recipe's order took than the measured best, if it was timed."""
        regrets = (timing.time_us / self._fastest.time_us - 1 for row, timing in self._timed if row.is_recipe)
        return next(regrets, None)

    @property
    def matmul_ratio(self) -> float | None:
        """Return the fastest candidate's time divided by torch.matmul's, if both are known."""
        return self._fastest.time_us / self.matmul_us if self.matmul_us and self._timed else None

    @property
    def verdict(self) -> str:
        """The verdict on this shape: "confirmed", "refuted", "too noisy to tell" or "not measured"."""
        if not self._timed:
            return NOT_MEASURED
        if any(row.rounds is not None and row.rounds < MIN_ROUNDS for row, _ in self._timed):
            return TOO_NOISY
        right, wrong, tied = self.pairs.values()
        _, predicted_best = self._timed[0]
        log_regret, regret_noise = _gap(predicted_best, self._fastest)
        usual_noise = median(timing.noise or 0 for _, timing in self._timed)
        # A disturbed run is not the run that was modelled, so it cannot refute the model.
        disagreement = TOO_NOISY if self.disturbed else REFUTED
        if log_regret - regret_noise > log(1 + APART):
            return disagreement
        if tied > right + wrong and usual_noise > APART / 2:
            return TOO_NOISY
        if wrong > right or wrong > max(1, _MAX_SHARE_OF_WRONG_PAIRS * (right + wrong)):
            return disagreement
        return TOO_NOISY if log_regret > log(1 + APART) else CONFIRMED

    def summary(self) -> dict[str, Any]:
        """Return this shape's entry in the JSON's `shapes`."""
        keys = (
            *("start", "verdict", "spearman", "pairs", "regret", "recipe_regret", "measured_best"),
            *("matmul_us", "matmul_ratio", "core_share"),
        )
        return self._shape_columns() | {key: getattr(self, key) for key in keys}

    def rows(self) -> list[dict[str, Any]]:
        """Return this shape's entries in the JSON's `candidates`."""
        keys = (
            *("name", "schedule", "tile", "is_recipe", "predicted_us", "measured_us", "noise", "rounds"),
            *("predicted_l2_read_hit_rate", "measured_l2_read_hit_rate", "baseline_us", "change"),
        )
        return [self._shape_columns() | {key: getattr(row, key) for key in keys} for row in self.candidates]

    def _shape_columns(self) -> dict[str, Any]:
        return {"shape": str(self.gemm), "m": self.gemm.m, "n": self.gemm.n, "k": self.gemm.k}


@dataclass(frozen=True)
class Confirmation(Tabular):
    """The result of `confirm`: predicted times against measured ones, shape by shape.

    The candidates of different shapes are never pooled.

    Attributes:
        device: The device that was asked for, such as "npu". It is None for times that you took yourself.
        device_name: What the device calls itself.
        versions: The version of each package that took part in the timing.
        soc: The chip that made the predictions.
        shapes: The agreement on each shape.
        notes: What a reader should know, such as which candidates could not run.
    """

    device: str | None
    device_name: str | None
    versions: Mapping[str, str]
    soc: Soc = field(repr=False)
    shapes: tuple[Agreement, ...]
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        """The worst verdict on any shape: "refuted", "too noisy to tell" or "confirmed".

        It is "not measured" if no shape has two times. The command's exit status is 0 for every verdict.
        """
        verdicts = {shape.verdict for shape in self.shapes}
        return next((worst for worst in (REFUTED, TOO_NOISY, CONFIRMED) if worst in verdicts), NOT_MEASURED)

    @property
    def spearman(self) -> float | None:
        """The lowest rank correlation of predicted and measured times on any shape."""
        return min(self._known("spearman"), default=None)

    @property
    def regret(self) -> float | None:
        """How much longer the predicted best took than the measured best, on the worst shape."""
        return max(self._known("regret"), default=None)

    @property
    def recipe_regret(self) -> float | None:
        """How much longer the recipe's order took than the measured best, on the worst shape."""
        return max(self._known("recipe_regret"), default=None)

    @property
    def candidates(self) -> list[TimedCandidate]:
        """The candidates of all the shapes."""
        return [row for shape in self.shapes for row in shape.candidates]

    def _known(self, attribute: str) -> list[float]:
        """Return this attribute of each shape for which it is not None."""
        return [value for shape in self.shapes if (value := getattr(shape, attribute)) is not None]

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        keys = ("device", "device_name", "verdict", "spearman", "regret", "recipe_regret", "notes")
        return {key: getattr(self, key) for key in keys} | {
            "versions": dict(self.versions),
            "soc": self.soc.name,
            "shapes": [shape.summary() for shape in self.shapes],
            "candidates": [row for shape in self.shapes for row in shape.rows()],
        }

    def to_frame(self) -> Frame:
        """Return a table with one row for each candidate of each shape."""
        return frame_of(row for shape in self.shapes for row in shape.rows())

    def _shown_frame(self) -> Frame:
        return self.to_frame().drop(columns=["m", "n", "k", "name"]).dropna(axis="columns", how="all")
