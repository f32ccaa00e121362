"""What `tune` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from l2sim.cases.gemm import GemmCase
from l2sim.hardware.assumptions import DEFAULT
from l2sim.results import Result
from l2sim.tabular import Frame, Tabular, flattened_frame_of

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
    def of(
        cls: type[_C],
        case: GemmCase,
        times_us: Mapping[str, float],
        result: Result,
        finalist: bool,
        **more: Any,
    ) -> _C:
        """`result` is under the default assumption. `more` are a subclass's fields."""
        schedule, grid = case.schedule, case.grid
        width, paste = getattr(schedule, "width", None), schedule.resolve(grid).paste(grid)
        return cls(
            str(schedule), width, paste, result.cache or result.engine, times_us, result, finalist, **more
        )

    @property
    def name(self) -> str:
        """A name that no other candidate of the search has."""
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


def gains_over(baseline_us: Mapping[str, float], times_us: Mapping[str, float]) -> dict[str, float]:
    """The share of the baseline's time that is saved, under each assumption."""
    return {name: 1 - time / baseline_us[name] for name, time in times_us.items()}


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
        return [candidate for candidate in self.candidates if candidate.finalist]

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
        others = (candidate for candidate in self.candidates if candidate.name != self.recommended.name)
        return [
            candidate for candidate in others if abs(candidate.time_us / self.recommended.time_us - 1) <= TIE
        ]

    @property
    def worth_trying(self) -> list[Candidate]:
        """For a board: the recommendation, then whichever might beat it by the most."""

        def best_ratio(candidate: Candidate) -> float:
            return min(time / self.recommended.times_us[name] for name, time in candidate.times_us.items())

        others = [candidate for candidate in self.finalists if candidate.name != self.recommended.name]
        return [self.recommended, *sorted(others, key=best_ratio)][:_WORTH_TRYING]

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
            "ties": [candidate.name for candidate in self.ties],
            "cliffs": dict(self.cliffs),
            "worth_trying": [candidate.name for candidate in self.worth_trying],
            "notes": self.notes,
            "candidates": [candidate.to_dict() for candidate in self.candidates],
        }

    def to_frame(self) -> Frame:
        """One row for each candidate, with a `times_us.NAME` column for each assumption."""
        frame = flattened_frame_of(candidate.to_dict() for candidate in self.candidates)
        return frame.assign(
            recommended=[candidate.name == self.recommended.name for candidate in self.candidates]
        )
