"""Predicted rows, and the figures that sum up their errors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import combinations
from statistics import fmean
from typing import TYPE_CHECKING, Any

from l2sim.tabular import Tabular

if TYPE_CHECKING:
    import pandas as pd

APART = 0.05  # measured times closer than this are a tie
SPEED_UP = 0.10


@dataclass(frozen=True, kw_only=True)
class Row:
    """Without `predicted_us` there is a `reason`. A row that is `left_out` is in none of the scores."""

    source: str
    line: int | None
    run: str = ""
    soc: str | None = None
    shape: str | None = None
    setup: str | None = None
    measured_us: float | None = None
    predicted_us: float | None = None
    roofline_us: float | None = None
    reason: str | None = None
    left_out: str | None = None
    measured_hit_rate: float | None = None
    predicted_hit_rate: float | None = None
    measured_ratios: Mapping[str, float] = field(default_factory=dict)
    predicted_ratios: Mapping[str, float] = field(default_factory=dict)

    @property
    def error(self) -> float | None:
        """Predicted time over measured, less one."""
        return self.predicted_us / self.measured_us - 1 if self.predicted_us and self.measured_us else None


@dataclass(frozen=True)
class Score:
    """Errors are absolute, and those of times are fractions of the measured time. None means no data.

    A pair is two setups on one shape, in one run. `pairs` were measured over 5% apart, `speed_ups` over 10%.
    """

    rows: int
    mean_error: float | None
    worst_error: float | None
    roofline_mean_error: float | None
    pairs: int
    pairs_right: int
    speed_ups: int
    speed_up_mean_error: float | None
    hit_rate_worst_error: float | None
    pipe_ratio_mean_error: float | None


def score(rows: Sequence[Row]) -> Score:
    rows = [row for row in rows if not row.left_out]
    errors = [abs(row.error) for row in rows if row.error is not None]
    rooflines = [abs(r.roofline_us / r.measured_us - 1) for r in rows if r.roofline_us and r.measured_us]
    ratios = list(_speed_ups(rows))
    apart = [predicted > 1 for measured, predicted in ratios if measured > 1 + APART]
    sizes = [abs(predicted / measured - 1) for measured, predicted in ratios if measured > 1 + SPEED_UP]
    hit_rates = [
        abs(row.predicted_hit_rate - row.measured_hit_rate)
        for row in rows
        if row.predicted_hit_rate is not None and row.measured_hit_rate is not None
    ]
    pipes = [
        abs(row.predicted_ratios[pipe] - ratio)
        for row in rows
        for pipe, ratio in row.measured_ratios.items()
        if row.predicted_ratios
    ]
    return Score(
        rows=len(errors),
        mean_error=_mean(errors),
        worst_error=max(errors, default=None),
        roofline_mean_error=_mean(rooflines),
        pairs=len(apart),
        pairs_right=sum(apart),
        speed_ups=len(sizes),
        speed_up_mean_error=_mean(sizes),
        hit_rate_worst_error=max(hit_rates, default=None),
        pipe_ratio_mean_error=_mean(pipes),
    )


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _speed_ups(rows: Sequence[Row]) -> Iterator[tuple[float, float]]:
    """For each pair: the slower one's time over the faster one's, measured and then predicted."""
    times = defaultdict(lambda: defaultdict(list))  # type: ignore[var-annotated]
    for row in rows:
        if row.measured_us and row.predicted_us:
            times[row.source, row.run, row.soc, row.shape][row.setup, row.predicted_us].append(
                row.measured_us
            )
    for setups in times.values():
        in_order = sorted((fmean(measured), predicted) for (_, predicted), measured in setups.items())
        for fast, slow in combinations(in_order, 2):
            yield slow[0] / fast[0], slow[1] / fast[1]


@dataclass(frozen=True)
class Validation(Tabular):
    """`rows` are in the file's order."""

    rows: tuple[Row, ...] = field(repr=False)
    notes: tuple[str, ...] = ()

    @property
    def scores(self) -> dict[str, Score]:
        """By source."""
        by_source = defaultdict(list)
        for row in self.rows:
            by_source[row.source].append(row)
        return {source: score(rows) for source, rows in by_source.items()}

    @property
    def total(self) -> Score:
        return score(self.rows)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "total": asdict(self.total),
            "scores": {source: asdict(one) for source, one in self.scores.items()},
            "notes": self.notes,
            "rows": self._row_dicts(),
        }

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.json_normalize(self._row_dicts())

    def _row_dicts(self) -> list[dict[str, Any]]:
        return [asdict(row) | {"error": row.error} for row in self.rows]
