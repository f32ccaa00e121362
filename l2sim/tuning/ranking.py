"""What a search returns, and the rules by which it recommends one candidate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from l2sim.hardware.assumptions import DEFAULT
from l2sim.results import Result
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.tabular import Tabular

if TYPE_CHECKING:
    import pandas as pd

TIE = 0.01  # times closer than this are not told apart
_WORTH_TRYING = 3
_C = TypeVar("_C", bound="Candidate")


@dataclass(frozen=True)
class Candidate:
    """One schedule. `model` ("analytic", "block" or "line") gave `result` and each of `times_us`."""

    schedule: str
    width: int | None
    paste: str
    model: str
    times_us: Mapping[str, float]
    result: Result = field(repr=False)
    finalist: bool = False

    @classmethod
    def of(cls: type[_C], schedule: Schedule, grid: Grid, results: Mapping[str, Result], **more: Any) -> _C:
        """`results` are by assumption, and the first is kept whole. `more` are a subclass's fields."""
        result = next(iter(results.values()))
        return cls(
            schedule=str(schedule),
            width=getattr(schedule, "width", None),
            paste=schedule.resolve(grid).paste(grid),
            model=result.cache or result.engine,
            times_us={name: one.time_us for name, one in results.items()},
            result=result,
            **more,
        )

    @property
    def name(self) -> str:
        """What tells it from the other candidates."""
        return self.schedule

    @property
    def time_us(self) -> float:
        """Under the default assumption."""
        return self.times_us[DEFAULT]

    @property
    def tile(self) -> str | None:
        return self.result.tile

    def to_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("schedule", "width", "model", "finalist", "paste")}
        if self.width is None:
            del own["width"]
        figures = {
            key: value for key, value in self.result.summary().items() if key not in ("engine", "cache")
        }
        return figures | own | {"times_us": dict(self.times_us)}


def worst_losses(candidates: Sequence[Candidate]) -> dict[str, float]:
    """For each name, the most that it loses to the best of them under any one assumption."""
    best = {name: min(one.times_us[name] for one in candidates) for name in candidates[0].times_us}
    return {one.name: max(one.times_us[name] / best[name] for name in best) - 1 for one in candidates}


def is_safe(candidate: Candidate, recipe: Candidate) -> bool:
    """Whether it at least ties with the recipe under every assumption."""
    return all(time <= recipe.times_us[name] * (1 + TIE) for name, time in candidate.times_us.items())


def gains_over(baseline_us: Mapping[str, float], times_us: Mapping[str, float]) -> dict[str, float]:
    """The share of the baseline's time that is saved, under each assumption."""
    return {name: 1 - time / baseline_us[name] for name, time in times_us.items()}


def best_first(candidates: Sequence[_C], recipe: Candidate) -> list[_C]:
    """By worst loss over the assumptions, with those that anywhere lose to the recipe last."""
    losses = worst_losses(candidates)
    return sorted(candidates, key=lambda one: (not is_safe(one, recipe), losses[one.name], one.time_us))


def recommend(finalists: Sequence[Candidate], recipe: Candidate) -> Candidate:
    losses = worst_losses(finalists)
    best = min((one for one in finalists if is_safe(one, recipe)), key=lambda one: losses[one.name])
    return recipe if losses[recipe.name] <= losses[best.name] + TIE else best


def shortlist(candidates: Sequence[Candidate], recipe: Candidate, count: int) -> list[Candidate]:
    """The recipe, the fastest under each assumption, and then the safest of the rest."""
    winners = [min(candidates, key=lambda one: one.times_us[name]) for name in recipe.times_us]
    return _distinct([recipe, *winners, *best_first(candidates, recipe)])[:count]


def _distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    return list({one.name: one for one in candidates}.values())


@dataclass(frozen=True)
class Ranking(Tabular):
    """Every candidate, fastest first, and the one to use.

    `cliffs` has, for each screened assumption, the first width whose strips of B no longer stay in L2.
    """

    recommended: Candidate
    recipe: Candidate
    candidates: tuple[Candidate, ...] = field(repr=False)
    baselines: Mapping[str, Result] = field(repr=False)
    cliffs: Mapping[str, int | None]
    notes: tuple[str, ...]

    @property
    def finalists(self) -> list[Candidate]:
        return [one for one in self.candidates if one.finalist]

    @property
    def gains(self) -> dict[str, float]:
        """The share of the recipe's time that the recommendation saves, under each assumption."""
        return gains_over(self.recipe.times_us, self.recommended.times_us)

    @property
    def gain_range(self) -> tuple[float, float]:
        return min(self.gains.values()), max(self.gains.values())

    @property
    def ties(self) -> list[Candidate]:
        """The others within 1% of the recommendation, under the default assumption."""
        others = (one for one in self.candidates if one.name != self.recommended.name)
        return [one for one in others if abs(one.time_us / self.recommended.time_us - 1) <= TIE]

    @property
    def worth_trying(self) -> list[Candidate]:
        """For a board: the recommendation, then whichever might beat it by the most."""

        def best_ratio(one: Candidate) -> float:
            return min(time / self.recommended.times_us[name] for name, time in one.times_us.items())

        return _distinct([self.recommended, *sorted(self.finalists, key=best_ratio)])[:_WORTH_TRYING]

    def _headline(self) -> dict[str, Any]:
        low, high = self.gain_range
        best = {"recommended": self.recommended.name, "time_us": self.recommended.time_us}
        recipe = {"recipe": self.recipe.name, "recipe_time_us": self.recipe.time_us}
        return best | recipe | {"gain_low": low, "gain_high": high}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "recommended": self.recommended.to_dict(),
            "recipe": self.recipe.to_dict(),
            "baselines": {name: result.summary() for name, result in self.baselines.items()},
            "gains": self.gains,
            "gain_range": self.gain_range,
            "ties": [one.name for one in self.ties],
            "cliffs": dict(self.cliffs),
            "worth_trying": [one.name for one in self.worth_trying],
            "notes": self.notes,
            "candidates": [one.to_dict() for one in self.candidates],
        }

    def to_frame(self) -> "pd.DataFrame":
        """One row for each candidate, with a `times_us.NAME` column for each assumption."""
        import pandas as pd

        frame = pd.json_normalize([one.to_dict() for one in self.candidates])
        return frame.assign(recommended=[one.name == self.recommended.name for one in self.candidates])
