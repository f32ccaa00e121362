"""What a sweep returns."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from l2sim.cases.gemm import analytic_limits, notes_on
from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware.assumptions import DEFAULT
from l2sim.studies.axes import target_of
from l2sim.studies.inputs import FORMAT_VERSION
from l2sim.studies.saving import save_results
from l2sim.studies.study import Outcome, Point, Study
from l2sim.tabular import Tabular
from l2sim.workload.named_shapes import ShapeList

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
_POLICIES = ("l2_replacement", "l2_merging")
_FIGURES = ("time_us", "tflops", "l2_read_hit_rate", "memory_read_bytes", "memory_write_bytes", "bottleneck")


@dataclass(frozen=True)
class Sweep(Tabular):
    """`rows` has the whole workload at each point, and `shape_rows` one launch of each shape at each point.

    A point that cannot run has None for its figures, and a `reason`.
    """

    varied: tuple[str, ...]
    rows: tuple[Row, ...] = field(repr=False)
    shape_rows: tuple[Row, ...] = field(repr=False)
    inputs: Mapping[str, Any] = field(repr=False)
    notes: tuple[str, ...] = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        by_shape = {"shape_rows": self.shape_rows} if len(self.shape_rows) > len(self.rows) else {}
        head = {"format": FORMAT_VERSION, "varied": self.varied, "rows": self.rows}
        return head | by_shape | {"notes": self.notes, "inputs": self.inputs}

    def to_frame(self, by_shape: bool = False) -> "pd.DataFrame":
        """One row for each point, or for each shape at each point."""
        import pandas as pd

        return pd.DataFrame(list(self.shape_rows if by_shape else self.rows))

    def save(self, path: PathLike, by_shape: bool = False) -> None:
        """Write a .json, .parquet or .csv file. The inputs are inside it, or beside a CSV file."""
        save_results(path, self.shape_rows if by_shape else self.rows, self.to_dict())


def sweep_from(
    study: Study,
    inputs: Mapping[str, Any],
    points: Sequence[Point],
    outcomes: Sequence[Sequence[Outcome]],
    notes: Sequence[str],
) -> Sweep:
    rows, shape_rows = [], []
    for point, of_shapes in zip(points, outcomes, strict=True):
        rows.append(_row(point, total(study, of_shapes), study.spread))
        for shape, outcome in zip(study.shapes, of_shapes, strict=True):
            shape_rows.append(
                _row({**point, "shape": shape.name, "count": shape.count}, outcome, study.spread)
            )
    reasons = [row["reason"] for row in rows if row["reason"]]
    if len(reasons) == len(rows):
        raise InputError(f"no point can run: {reasons[0]}")
    if reasons:
        notes = [f"{len(reasons):,} of {len(rows):,} points cannot run. The first: {reasons[0]}", *notes]
    return Sweep(tuple(points[0]), tuple(rows), tuple(shape_rows), inputs, tuple(notes))


def notes_of(study: Study, shapes: ShapeList | None, axes: Mapping[str, Sequence[Any]]) -> list[str]:
    notes = [note for soc in study.socs.values() for note in (soc.caution, *notes_on(soc))]
    notes += _unmodelled(study, axes)
    if shapes:
        notes += [*shapes.notes, *map(str, shapes.skipped)]
    return list(dict.fromkeys(filter(None, notes)))


def _unmodelled(study: Study, axes: Mapping[str, Sequence[Any]]) -> list[str]:
    """Without these notes, a policy that the analytic engine ignores would seem to make no difference."""
    varied = {target_of(key).setting: values for key, values in axes.items()}
    if "analytic" not in varied.get("engine", [study.model["engine"]]):
        return []
    chips = list(study.socs.values())
    chips += [chips[0].replace(**{key: value}) for key in _POLICIES for value in varied.get(key, ())]
    return [note for chip in chips for note in analytic_limits(chip)]


def total(study: Study, outcomes: Sequence[Outcome]) -> Outcome:
    """Every launch of every shape, one after another. The bottleneck is the one that holds for longest."""
    if len(outcomes) == study.shapes[0].count == 1:
        return outcomes[0]
    counts = [shape.count for shape in study.shapes]
    limits: Counter[str] = Counter()
    for shape, outcome in zip(study.shapes, outcomes, strict=True):
        if outcome.reason:
            return Outcome({}, reason=f"{shape.name}: {outcome.reason}")
        limits[outcome.bottleneck] += shape.count * outcome.times_us[DEFAULT]  # type: ignore[assignment]

    def summed(values: Iterable[Any]) -> Any:
        return sum(count * value for count, value in zip(counts, values, strict=True))

    times_us = {name: summed(one.times_us[name] for one in outcomes) for name in outcomes[0].times_us}
    counters = ("flops", "read_hits", "read_misses", "memory_read_bytes", "memory_write_bytes")
    schedules = {one.schedule for one in outcomes}
    return Outcome(
        times_us,
        **{counter: summed(getattr(one, counter) for one in outcomes) for counter in counters},
        bottleneck=limits.most_common(1)[0][0],
        schedule=schedules.pop() if len(schedules) == 1 else "",
    )


def _row(point: Point, outcome: Outcome, spread: bool) -> Row:
    figures: Row = dict.fromkeys(_FIGURES)
    times_us = outcome.times_us
    if times_us:
        time_us, reads = times_us[DEFAULT], max(1, outcome.read_hits + outcome.read_misses)
        traffic = outcome.memory_read_bytes, outcome.memory_write_bytes
        values = (
            time_us,
            outcome.flops / time_us / 1e6,
            outcome.read_hits / reads,
            *traffic,
            outcome.bottleneck,
        )
        figures = dict(zip(_FIGURES, values, strict=True))
    if spread:
        figures["min_time_us"] = min(times_us.values(), default=None)
        figures["max_time_us"] = max(times_us.values(), default=None)
        figures |= {f"times_us.{name}": time_us for name, time_us in times_us.items()}
    schedule = point.get("schedule", outcome.schedule or None)
    return {**point, **figures, "schedule": schedule, "reason": outcome.reason or None}
