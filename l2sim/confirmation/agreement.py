"""Whether a predicted ranking agrees with a measured one. docs/confirm.md states the rules."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from math import hypot, log
from statistics import median
from typing import TYPE_CHECKING, Any

from l2sim.confirmation.timings import MIN_ROUNDS, Timing
from l2sim.hardware.soc import Soc
from l2sim.tabular import Tabular
from l2sim.tuning.ranking import TIE
from l2sim.workload.gemm import Gemm

if TYPE_CHECKING:
    import pandas as pd

CONFIRMED, REFUTED, TOO_NOISY, NOT_MEASURED = "confirmed", "refuted", "too noisy to tell", "not measured"
MARGIN = 0.05  # a loss, or a gap that only one side sees, matters beyond this
_WRONG_SHARE = 0.1
_LEAST_CORE_SHARE = 0.8


@dataclass(frozen=True)
class Trial:
    """One candidate. `name` is its schedule, and whatever sets its kernel apart from its rivals'.

    `rounds` is None for a time that a user took.
    """

    name: str
    schedule: str
    tile: str
    predicted_us: float
    predicted_l2_read_hit_rate: float
    timing: Timing | None = None
    rounds: int | None = None
    measured_l2_read_hit_rate: float | None = None
    is_recipe: bool = False
    baseline: Timing | None = None

    @property
    def measured_us(self) -> float | None:
        return self.timing.time_us if self.timing else None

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


def _compare(predicted_gap: float, measured_gap: float, band: float) -> str:
    """Whether the model has one pair "right" or "wrong", or the pair is "tied"."""
    if abs(predicted_gap) > TIE and abs(measured_gap) > max(TIE, band):
        return "right" if predicted_gap * measured_gap > 0 else "wrong"
    return "wrong" if abs(predicted_gap - measured_gap) > MARGIN + band else "tied"


@dataclass(frozen=True)
class Agreement:
    """The trials of one shape, the predicted best first. Those without a time are not judged."""

    gemm: Gemm
    start: str
    candidates: tuple[Trial, ...] = field(repr=False)
    matmul_us: float | None = None
    core_share: float | None = None

    @property
    def disturbed(self) -> bool:
        """Whether other work had the cores so often that the run was not the one that was modelled."""
        return self.core_share is not None and self.core_share < _LEAST_CORE_SHARE

    @cached_property
    def _timed(self) -> list[tuple[Trial, Timing]]:
        timed = [(one, one.timing) for one in self.candidates if one.timing]
        return timed if len(timed) > 1 else []

    @property
    def _fastest(self) -> Timing:
        return min((timing for _, timing in self._timed), key=lambda timing: timing.time_us)

    @property
    def measured_best(self) -> list[str]:
        """The fastest candidate, and those that tie with it."""
        gaps = [(*_gap(timing, self._fastest), one.name) for one, timing in self._timed]
        return [name for gap, band, name in sorted(gaps) if gap <= max(TIE, band)]

    @property
    def spearman(self) -> float | None:
        """None if either side has the same time throughout."""
        from scipy.stats import spearmanr

        predicted = [one.predicted_us for one, _ in self._timed]
        measured = [timing.time_us for _, timing in self._timed]
        if min(len(set(predicted)), len(set(measured))) < 2:
            return None
        return float(spearmanr(predicted, measured).statistic)

    @cached_property
    def pairs(self) -> dict[str, int]:
        counts = Counter(
            _compare(log(one.predicted_us / other.predicted_us), *_gap(first, second))
            for (one, first), (other, second) in combinations(self._timed, 2)
        )
        return {outcome: counts[outcome] for outcome in ("right", "wrong", "tied")}

    @property
    def regret(self) -> float | None:
        """How much longer the predicted best took than the measured best."""
        return self._timed[0][1].time_us / self._fastest.time_us - 1 if self._timed else None

    @property
    def recipe_regret(self) -> float | None:
        losses = (timing.time_us / self._fastest.time_us - 1 for one, timing in self._timed if one.is_recipe)
        return next(losses, None)

    @property
    def matmul_ratio(self) -> float | None:
        """The fastest candidate's time over torch.matmul's."""
        return self._fastest.time_us / self.matmul_us if self.matmul_us and self._timed else None

    @property
    def verdict(self) -> str:
        if not self._timed:
            return NOT_MEASURED
        if any((one.rounds or MIN_ROUNDS) < MIN_ROUNDS for one, _ in self._timed):
            return TOO_NOISY
        right, wrong, tied = self.pairs.values()
        loss, band = _gap(self._timed[0][1], self._fastest)
        refuted = TOO_NOISY if self.disturbed else REFUTED
        if loss - band > log(1 + MARGIN):
            return refuted
        if tied > right + wrong and median(timing.noise or 0 for _, timing in self._timed) > MARGIN / 2:
            return TOO_NOISY
        if wrong > min(right, max(1, _WRONG_SHARE * (right + wrong))):
            return refuted
        return TOO_NOISY if loss > log(1 + MARGIN) else CONFIRMED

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
        return [self._name() | {key: getattr(one, key) for key in keys} for one in self.candidates]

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
        return next((one for one in (REFUTED, TOO_NOISY, CONFIRMED) if one in verdicts), NOT_MEASURED)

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
    def candidates(self) -> list[Trial]:
        return [one for shape in self.shapes for one in shape.candidates]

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

    def to_frame(self) -> "pd.DataFrame":
        """One row for each schedule of each shape."""
        import pandas as pd

        return pd.DataFrame(row for shape in self.shapes for row in shape.rows())

    def _shown_frame(self) -> "pd.DataFrame":
        return self.to_frame().drop(columns=["m", "n", "k", "name"]).dropna(axis="columns", how="all")
