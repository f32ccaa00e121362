"""From repeated times to medians and their noise, and whether a predicted ranking agrees with those.

A run on a device and a file that a user filled in are judged by the same code, from the same rows.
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

from l2sim.base.settings.values import integer, number, optional
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.hardware import Soc
from l2sim.measuring.confirmation.candidates import (
    OwnSchedules,
    Repeats,
    baseline_case,
    by_problem,
    case_of,
    distinct,
    is_recipe,
)
from l2sim.measuring.validation.scoring import APART, RIGHT, TIED, WRONG, judge_pair
from l2sim.problems import Gemm, Kernel
from l2sim.readers.measurements import TIME, Measurement
from l2sim.running import Model, Runner
from l2sim.running.results import Result
from l2sim.search.tuning.ranking import TIE

MIN_ROUNDS = 5
_CONFIDENCE = 0.95
_SIGMAS_PER_MAD = 1.4826
_MEDIAN_INEFFICIENCY = 1.2533  # the standard error of a median, over that of a mean
_ENOUGH_TO_SEE_DRIFT = 5
CONFIRMED, REFUTED, TOO_NOISY, NOT_MEASURED = "confirmed", "refuted", "too noisy to tell", "not measured"
_WRONG_SHARE = 0.1
_LEAST_CORE_SHARE = 0.8
_SHARE = optional(number(0, 1000))
_ROUNDS = optional(integer(1, 2**31))


class Timing(NamedTuple):
    """`noise` is half the 95% interval of the median, and `drift` the spread of whole rounds: both shares."""

    time_us: float
    noise: float | None
    drift: float = 0.0


def timings_of_rounds(rounds_us: Sequence[Sequence[float]]) -> list[Timing]:
    """For each candidate of one shape, given each round's time of each.

    Whatever slowed a whole round, such as a lower clock, is divided out before the medians are taken.
    """
    logs = np.log(rounds_us)
    drift = np.median(logs - np.median(logs, axis=0), axis=1)
    levelled = logs - drift[:, None] if logs.shape[1] >= _ENOUGH_TO_SEE_DRIFT else logs
    spread = float(2 * _SIGMAS_PER_MAD * np.median(np.abs(drift)))
    return [timing._replace(drift=spread) for timing in timings_of_repeats(np.exp(levelled).T.tolist())]


def timings_of_repeats(repeats_us: Sequence[Sequence[float]]) -> list[Timing]:
    """For each candidate of one shape, given its own times. One time alone has no known noise."""
    from scipy.special import stdtrit

    medians = [float(np.median(times)) for times in repeats_us]
    deviations = [
        # The median itself would count as a repeat with no deviation.
        np.sort(np.abs(np.log(np.array(times) / middle)))[len(times) % 2 :]
        for times, middle in zip(repeats_us, medians, strict=True)
    ]
    pooled = np.concatenate(deviations)
    timings = []
    for times, middle, own in zip(repeats_us, medians, deviations, strict=True):
        if len(times) == 1:
            timings.append(Timing(middle, None))
            continue
        # A few repeats can agree by luck, so none is taken to be steadier than the shape's usual.
        sigma = _SIGMAS_PER_MAD * max(np.median(own), np.median(pooled))
        error = _MEDIAN_INEFFICIENCY * sigma / np.sqrt(len(times))
        timings.append(Timing(middle, float(stdtrit(len(times) - 1, (1 + _CONFIDENCE) / 2) * error)))
    return timings


@dataclass(frozen=True, kw_only=True)
class TimedCandidate(Measurement):
    """A kernel and schedule on one shape, with its predicted time and the summary of its measured ones.

    `name` is the schedule, and whatever sets the kernel apart from the other candidates'. `rounds` is None
    for a time that a user took. `baseline` is the candidate's timing in an earlier run.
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
        return self.kernel.tile

    @property
    def measured_l2_read_hit_rate(self) -> float | None:
        return self.l2_read_hit_rate

    @property
    def noise(self) -> float | None:
        return self.timing.noise if self.timing else None

    @property
    def baseline_us(self) -> float | None:
        return self.baseline.time_us if self.baseline else None

    @property
    def change(self) -> str | None:
        """Since the baseline: "faster", "slower" or "same". Two runs do not share their drift."""
        if not (self.timing and self.baseline):
            return None
        gap, band = _gap(self.timing, self.baseline)
        if abs(gap) <= max(TIE, hypot(band, self.timing.drift, self.baseline.drift)):
            return "same"
        return "slower" if gap > 0 else "faster"


def _gap(first: Timing, second: Timing) -> tuple[float, float]:
    """How much slower the first is, as a logarithm, and the noise in that."""
    return log(first.time_us / second.time_us), hypot(first.noise or 0, second.noise or 0)


@dataclass(frozen=True)
class Agreement:
    """The candidates of one shape, the predicted best first. Those without a time are not judged."""

    gemm: Gemm
    start: str
    candidates: tuple[TimedCandidate, ...] = field(repr=False)
    matmul_us: float | None = None
    core_share: float | None = None

    @property
    def disturbed(self) -> bool:
        """Whether other work had the cores so often that the run was not the one that was modelled."""
        return self.core_share is not None and self.core_share < _LEAST_CORE_SHARE

    @cached_property
    def _timed(self) -> list[tuple[TimedCandidate, Timing]]:
        timed = [(row, row.timing) for row in self.candidates if row.timing]
        return timed if len(timed) > 1 else []

    @property
    def _fastest(self) -> Timing:
        return min((timing for _, timing in self._timed), key=lambda timing: timing.time_us)

    @property
    def measured_best(self) -> list[str]:
        """The fastest candidate, and those that tie with it."""
        gaps = [(*_gap(timing, self._fastest), row.name) for row, timing in self._timed]
        return [name for gap, band, name in sorted(gaps) if gap <= max(TIE, band)]

    @property
    def spearman(self) -> float | None:
        """None if either side has the same time throughout."""
        from scipy.stats import spearmanr

        predicted = [row.predicted_us for row, _ in self._timed]
        measured = [timing.time_us for _, timing in self._timed]
        if min(len(set(predicted)), len(set(measured))) < 2:
            return None
        return float(spearmanr(predicted, measured).statistic)

    @cached_property
    def pairs(self) -> dict[str, int]:
        counts = Counter(
            judge_pair(log(row.predicted_us / other.predicted_us), *_gap(timing, other_timing), TIE)
            for (row, timing), (other, other_timing) in combinations(self._timed, 2)
        )
        return {outcome: counts[outcome] for outcome in (RIGHT, WRONG, TIED)}

    @property
    def regret(self) -> float | None:
        """How much longer the predicted best took than the measured best."""
        return self._timed[0][1].time_us / self._fastest.time_us - 1 if self._timed else None

    @property
    def recipe_regret(self) -> float | None:
        losses = (timing.time_us / self._fastest.time_us - 1 for row, timing in self._timed if row.is_recipe)
        return next(losses, None)

    @property
    def matmul_ratio(self) -> float | None:
        """The fastest candidate's time over torch.matmul's."""
        return self._fastest.time_us / self.matmul_us if self.matmul_us and self._timed else None

    @property
    def verdict(self) -> str:
        if not self._timed:
            return NOT_MEASURED
        if any((row.rounds or MIN_ROUNDS) < MIN_ROUNDS for row, _ in self._timed):
            return TOO_NOISY
        right, wrong, tied = self.pairs.values()
        loss, band = _gap(self._timed[0][1], self._fastest)
        refuted = TOO_NOISY if self.disturbed else REFUTED
        if loss - band > log(1 + APART):
            return refuted
        if tied > right + wrong and median(timing.noise or 0 for _, timing in self._timed) > APART / 2:
            return TOO_NOISY
        if wrong > min(right, max(1, _WRONG_SHARE * (right + wrong))):
            return refuted
        return TOO_NOISY if loss > log(1 + APART) else CONFIRMED

    def summary(self) -> dict[str, Any]:
        keys = (
            *("start", "verdict", "spearman", "pairs", "regret", "recipe_regret", "measured_best"),
            *("matmul_us", "matmul_ratio", "core_share"),
        )
        return self._name() | {key: getattr(self, key) for key in keys}

    def rows(self) -> list[dict[str, Any]]:
        keys = (
            *("name", "schedule", "tile", "is_recipe", "predicted_us", "measured_us", "noise", "rounds"),
            *("predicted_l2_read_hit_rate", "measured_l2_read_hit_rate", "baseline_us", "change"),
        )
        return [self._name() | {key: getattr(row, key) for key in keys} for row in self.candidates]

    def _name(self) -> dict[str, Any]:
        return {"shape": str(self.gemm), "m": self.gemm.m, "n": self.gemm.n, "k": self.gemm.k}


@dataclass(frozen=True)
class Confirmation(Tabular):
    """Predicted against measured. The headline figures are each the worst over the shapes, never pooled.

    `device` is None for times that a user took. `soc` is the model that made the predictions.
    """

    device: str | None
    device_name: str | None
    versions: Mapping[str, str]
    soc: Soc = field(repr=False)
    shapes: tuple[Agreement, ...]
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        verdicts = {shape.verdict for shape in self.shapes}
        return next((worst for worst in (REFUTED, TOO_NOISY, CONFIRMED) if worst in verdicts), NOT_MEASURED)

    @property
    def spearman(self) -> float | None:
        return min(self._known("spearman"), default=None)

    @property
    def regret(self) -> float | None:
        return max(self._known("regret"), default=None)

    @property
    def recipe_regret(self) -> float | None:
        return max(self._known("recipe_regret"), default=None)

    @property
    def candidates(self) -> list[TimedCandidate]:
        return [row for shape in self.shapes for row in shape.candidates]

    def _known(self, figure: str) -> list[float]:
        return [value for shape in self.shapes if (value := getattr(shape, figure)) is not None]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        keys = ("device", "device_name", "verdict", "spearman", "regret", "recipe_regret", "notes")
        return {key: getattr(self, key) for key in keys} | {
            "versions": dict(self.versions),
            "soc": self.soc.name,
            "shapes": [shape.summary() for shape in self.shapes],
            "candidates": [row for shape in self.shapes for row in shape.rows()],
        }

    def to_frame(self) -> Frame:
        """One row for each schedule of each shape."""
        return frame_of(row for shape in self.shapes for row in shape.rows())

    def _shown_frame(self) -> Frame:
        return self.to_frame().drop(columns=["m", "n", "k", "name"]).dropna(axis="columns", how="all")


def rounds_of(row: Measurement) -> int | None:
    """Return how many times the row's candidate was timed, or None if its file does not say."""
    rounds: int | None = _ROUNDS.parse("rounds", row.labels.get("rounds"))
    return rounds


def timings_of(repeats: Repeats) -> dict[tuple[Kernel, str], Timing]:
    """For the candidates that have a time. A row's own `noise` stands if it is not repeated."""
    timed = {key: [row for row in rows if row.time_us] for key, rows in repeats.items()}
    timed = {key: rows for key, rows in timed.items() if rows}
    times_us = [[row.time_us or 0 for row in rows] for rows in timed.values()]
    timings = dict(zip(timed, timings_of_repeats(times_us) if timed else [], strict=True))
    for key, (row, *others) in timed.items():
        if not others:
            noise, drift = (_SHARE.parse(name, row.labels.get(name)) for name in ("noise", "drift"))
            timings[key] = timings[key]._replace(noise=noise, drift=drift or 0.0)
    return timings


def judge(
    rows: list[Measurement],
    soc: Soc,
    own: OwnSchedules,
    baseline: list[Measurement],
    notes: list[str],
    runner: Runner,
) -> Confirmation:
    """Predict each candidate among the rows, and set the predictions against the rows' times."""
    problems, before = by_problem(rows), by_problem(baseline)
    runs = [(case_of(row, soc, own), Model(start=row.start)) for row in distinct(rows)]
    results = runner.require(runs)
    in_turn = iter(results)
    shapes = [
        _agreement(gemm, soc, repeats, [next(in_turn) for _ in repeats], before.get((gemm, start), {}))
        for (gemm, start), repeats in problems.items()
    ]
    labels = {key: str(value) for key, value in rows[0].labels.items()}
    device, name = labels.get("device"), labels.get("device_name")
    notes = [*notes, *(note for result in results for note in result.notes)]
    if device not in (None, "npu"):
        notes.insert(0, "These times test the method. They say nothing about an Ascend chip.")
    notes += [
        f"All candidates for {shape.gemm} are predicted within {TIE:.0%}, so there is no ranking to test."
        for shape in shapes
        if shape.candidates[-1].predicted_us <= shape.candidates[0].predicted_us * (1 + TIE)
    ]
    if shares := [shape.core_share or 0 for shape in shapes if shape.disturbed]:
        notes.append(
            f"Other work ran on this machine: the kernel had its cores for only {min(shares):.0%} of the "
            "time. Such a run cannot refute the model. Repeat it when the machine is quiet."
        )
    if baseline and not any(row.baseline for shape in shapes for row in shape.candidates):
        notes.append("The baseline has a time for none of these cases.")
    if baseline and name and (earlier := baseline[0].labels.get("device_name", name)) != name:
        notes.append(f"The baseline was measured on another device: {earlier}.")
    versions = {key.removesuffix("_version"): labels[key] for key in labels if key.endswith("_version")}
    return Confirmation(device, name, versions, soc, tuple(shapes), tuple(dict.fromkeys(notes)))


def _agreement(
    gemm: Gemm, soc: Soc, repeats: Repeats, results: Sequence[Result], baseline: Repeats
) -> Agreement:
    """`results` has the prediction for each of `repeats`, and `baseline` this shape's earlier rows."""
    timings, before = timings_of(repeats), timings_of(baseline)
    kernels = list(dict.fromkeys(kernel for kernel, _ in repeats))
    if len(kernels) == len({kernel for kernel, _ in baseline}) == 1:
        # The kernel may be the very thing that has changed since.
        before = {(kernels[0], schedule): timing for (_, schedule), timing in before.items()}
    # A fit may since have moved the recipe, so a mark in the rows comes first.
    marked = any(is_recipe(row) for rows in repeats.values() for row in rows)
    recipe = (
        None
        if marked or kernels[0].chosen_by
        else (kernels[0], str(baseline_case(gemm, soc, kernels[0]).schedule))
    )
    candidates = [
        TimedCandidate(
            **rows[0].as_arguments(time_us=timings[key].time_us if key in timings else None),
            name=_candidate_name(rows[0], kernels),
            predicted_us=result.time_us,
            predicted_l2_read_hit_rate=result.l2_read_hit_rate,
            timing=timings.get(key),
            rounds=rounds_of(rows[0]),
            is_recipe=any(map(is_recipe, rows)) or (rows[0].kernel, result.schedule) == recipe,
            baseline=before.get(key),
        )
        for (key, rows), result in zip(repeats.items(), results, strict=True)
    ]
    first = candidates[0]
    return Agreement(
        gemm,
        first.start,
        tuple(sorted(candidates, key=lambda row: row.predicted_us)),
        optional(TIME).parse("matmul_us", first.labels.get("matmul_us")),
        _SHARE.parse("core_share", first.labels.get("core_share")),
    )


def _candidate_name(row: Measurement, kernels: Sequence[Kernel]) -> str:
    """The schedule; and if kernels compete, the tile and how else this one differs from the first."""
    if row.kernel.chosen_by:
        return row.kernel.name
    if len(kernels) == 1:
        return row.schedule
    usual = kernels[0].replace(tile=row.kernel.tile).to_dict()
    differences = [
        f"{key}={Kernel.lookup(key).kind.show(value)}"
        for key, value in row.kernel.to_dict().items()
        if value != usual[key]
    ]
    return " ".join([row.kernel.tile, *differences, row.schedule])
