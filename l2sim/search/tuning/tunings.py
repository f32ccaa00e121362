"""The records that `tune_shapes` returns: a choice for each shape, or dispatch tables over ranges of M."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from statistics import fmean
from typing import Any, Generic, TypeVar

from l2sim.base.files.text import PathLike
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.hardware import DEFAULT
from l2sim.problems.named_shapes import Shape, Skipped
from l2sim.search.tuning import exports
from l2sim.search.tuning.choices import Instantiation, TunedShape, kernel_rows, numbered, rows_of
from l2sim.search.tuning.ranking import Ranking, gains_over
from l2sim.workloads.serving import ServedRun

_C = TypeVar("_C", bound=TunedShape)
_T = TypeVar("_T", bound="Tuning[Any]")


@dataclass(frozen=True)
class Saving:
    """The total time of a list of shapes, beside the total for the kernel and the orders that you have.

    Attributes:
        times_us: The time with the choices, under each assumption.
        baseline_times_us: The baseline's time under each assumption.
    """

    times_us: Mapping[str, float]
    baseline_times_us: Mapping[str, float]

    @property
    def time_us(self) -> float:
        """The total time with the choices."""
        return self.times_us[DEFAULT]

    @property
    def baseline_time_us(self) -> float:
        """The total time with the kernel and the orders that you have."""
        return self.baseline_times_us[DEFAULT]

    @property
    def gain(self) -> float:
        """The share of the baseline's time that is saved, under the default assumption."""
        return gains_over(self.baseline_times_us, self.times_us)[DEFAULT]

    @property
    def gain_range(self) -> tuple[float, float]:
        """The least and the greatest gain under any assumption."""
        gains = gains_over(self.baseline_times_us, self.times_us).values()
        return min(gains), max(gains)

    def to_dict(self) -> dict[str, Any]:
        low, high = self.gain_range
        figures = {key: getattr(self, key) for key in ("time_us", "baseline_time_us", "gain")}
        return figures | {"gain_low": low, "gain_high": high}


@dataclass(frozen=True, kw_only=True)
class ShapeChoice(TunedShape):
    """The choice for one shape at one M.

    Attributes:
        ranking: The whole search behind the choice.
    """

    ranking: Ranking = field(repr=False)

    @classmethod
    def from_ranking(cls, ranking: Ranking, shape: Shape, soc: str) -> "ShapeChoice":
        return cls(
            **ranking.recommended.fields(),
            soc=soc,
            shape=shape,
            time_us=ranking.recommended.time_us,
            baseline_time_us=ranking.baseline.time_us,
            confidence=ranking.confidence,
            torch_matmul_us=ranking.torch_matmul.time_us if ranking.torch_matmul else None,
            use_torch_matmul=ranking.use_torch_matmul,
            ranking=ranking,
        )

    @property
    def times_us(self) -> Mapping[str, float]:
        """The choice's time under each assumption."""
        return self.ranking.recommended.times_us

    @property
    def baseline_times_us(self) -> Mapping[str, float]:
        """The baseline's time under each assumption."""
        return self.ranking.baseline.times_us

    @property
    def baseline_schedule(self) -> str:
        """The order that you have."""
        return self.ranking.baseline.schedule

    @property
    def gain_range(self) -> tuple[float, float]:
        """The least and the greatest gain under any assumption."""
        return self.ranking.gain_range

    @property
    def cause(self) -> str:
        """A sentence on where the gain comes from, or on what bounds the time if the baseline is kept."""
        return self.ranking.cause

    def to_dict(self) -> dict[str, Any]:
        return {
            **super().to_dict(),
            **self._values("tile", "schedule", "width", "block_dim", "paste", "flags"),
            **self._values("baseline_schedule", "torch_matmul_us"),
            **Saving(self.times_us, self.baseline_times_us).to_dict(),
            "confidence": self.confidence,
            "headroom": self.ranking.headroom,
            **self._values("paste_tile", "buildable", "why_not_buildable", "cause", "use_torch_matmul"),
        }


@dataclass(frozen=True, kw_only=True)
class RangeChoice(TunedShape):
    """The choice for one weight shape at every M from `m_min` to `m_max`.

    The times, `block_dim`, `confidence` and `use_torch_matmul` are those at `m_max`.

    Attributes:
        torch_wins_at: Those of the range's two ends at which torch.matmul is clearly faster.
    """

    torch_wins_at: tuple[int, ...]

    @property
    def m_min(self) -> int:
        """The least M of the range. For experts, M is the sum of their rows."""
        return self.shape.m_range[0]

    @property
    def m_max(self) -> int:
        """The greatest M of the range."""
        return self.shape.m_range[1]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | self._values(
            *("m_min", "m_max", "tile", "schedule", "width", "block_dim", "paste", "paste_tile", "flags"),
            *("buildable", "why_not_buildable", "time_us", "baseline_time_us", "gain", "confidence"),
            *("torch_matmul_us", "use_torch_matmul"),
        )


@dataclass(frozen=True)
class LossCheck:
    """A dispatch table's time at one M, beside the time that tuning that M alone gives.

    Attributes:
        soc: The chip's name.
        name: The shape's name.
        m: The M that was checked.
        held_out: Whether this M was new to the search that made the table.
        time_us: The time with the table's choice.
        alone_us: The time if this M is tuned alone.
        baseline_us: The time with the kernel and the order that you have.
    """

    soc: str
    name: str
    m: int
    held_out: bool
    time_us: float
    alone_us: float
    baseline_us: float

    @property
    def loss(self) -> float:
        """The share by which the table is slower than tuning this M alone. It is 0 if the table is faster."""
        return max(0, self.time_us / self.alone_us - 1)

    @property
    def baseline_loss(self) -> float:
        """The share by which the baseline is slower than tuning this M alone."""
        return max(0, self.baseline_us / self.alone_us - 1)


@dataclass(frozen=True)
class Tuning(Tabular, Generic[_C]):
    """What both results of `tune_shapes` have.

    Attributes:
        choices: The choices in the order of the list, chip by chip.
        skipped: The shapes that could not be tuned, each with the reason.
        notes: What you should know before trusting the choices.
        served: How the language model was run. It is None for any other list.
    """

    choices: tuple[_C, ...] = field(repr=False)
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]
    served: ServedRun | None = field(default=None, repr=False)

    @property
    def instantiations(self) -> dict[Instantiation, int]:
        """The kernels to compile, each with its `kernel_index`."""
        return numbered(choice.instantiation for choice in self.choices)

    @property
    def kernels(self) -> dict[str, list[Instantiation]]:
        """The kernels to compile for each chip."""
        return {soc: list(kernels) for soc, kernels in groupby(self.instantiations, lambda each: each.soc)}

    def for_model(self: _T, served: ServedRun, flags: str) -> _T:
        """Return this result as that of a served model.

        A choice's flags are for one GEMM, which lacks a model's defaults, so `flags` go before them.
        """
        choices = tuple(replace(choice, flags=flags + choice.flags) for choice in self.choices)
        return replace(self, choices=choices, served=served)

    def export(self, path: PathLike) -> None:
        """Write the choices for each chip as .csv, .json, .py (a module) or .h (a C++ header)."""
        exports.export(path, self.choices)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints. Dispatch tables leave `rows` and `totals` empty."""
        return {
            "rows": [],
            "kernels": kernel_rows(self.choices),
            "totals": {},
            "skipped": list(map(asdict, self.skipped)),
            "notes": self.notes,
            "served": self.served and asdict(self.served),
        }

    def to_frame(self) -> Frame:
        """Return one row for each choice."""
        return frame_of(rows_of(self.choices))


@dataclass(frozen=True)
class ShapeTuning(Tuning[ShapeChoice]):
    """A choice for each shape on each chip, and the totals."""

    @property
    def rows(self) -> tuple[ShapeChoice, ...]:
        """The choice for each shape on each chip."""
        return self.choices

    @property
    def totals(self) -> dict[str, Saving]:
        """The total for each chip, with every shape counted as often as it runs."""
        socs = dict.fromkeys(row.soc for row in self.rows)
        return {soc: _total([row for row in self.rows if row.soc == soc]) for soc in socs}

    def to_dict(self) -> dict[str, Any]:
        totals = {soc: total.to_dict() for soc, total in self.totals.items()}
        return super().to_dict() | {"rows": rows_of(self.rows), "totals": totals}


def _total(rows: Sequence[ShapeChoice]) -> Saving:
    names = rows[0].times_us
    return Saving(
        {name: sum(row.shape.count * row.times_us[name] for row in rows) for name in names},
        {name: sum(row.shape.count * row.baseline_times_us[name] for row in rows) for name in names},
    )


@dataclass(frozen=True, kw_only=True)
class Dispatch(Tuning[RangeChoice]):
    """Dispatch tables, which have a choice for each range of M.

    Attributes:
        checks: Comparisons of the tables with tuning one M alone, at about one M in every two octaves.
    """

    checks: tuple[LossCheck, ...] = field(repr=False)

    @property
    def ranges(self) -> tuple[RangeChoice, ...]:
        """The choice for each range of M, for each shape on each chip."""
        return self.choices

    @property
    def mean_loss(self) -> float:
        """The mean `loss` of the `checks`."""
        return fmean(check.loss for check in self.checks)

    @property
    def worst_loss(self) -> float:
        """The largest `loss` of the `checks`."""
        return max(check.loss for check in self.checks)

    @property
    def baseline_loss(self) -> float:
        """The mean loss of the kernel and the order that you have, at the same values of M."""
        return fmean(check.baseline_loss for check in self.checks)

    def _headline(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("mean_loss", "worst_loss", "baseline_loss")}

    def to_dict(self) -> dict[str, Any]:
        checks = [asdict(check) | {"loss": check.loss} for check in self.checks]
        return super().to_dict() | {"ranges": rows_of(self.ranges)} | self._headline() | {"checks": checks}
