"""What `tune_shapes` returns: one choice for each chip and shape, and the totals."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from l2sim.files.text import PathLike
from l2sim.hardware.assumptions import DEFAULT
from l2sim.tabular import Frame, Tabular, frame_of
from l2sim.tuning import exports
from l2sim.tuning.ranking import Ranking, gains_over
from l2sim.workload.kernel import Kernel
from l2sim.workload.named_shapes import Shape, Skipped


@dataclass(frozen=True)
class Saving:
    """Times under each assumption. The baseline is the given kernel at the recipe's width."""

    times_us: Mapping[str, float]
    baseline_times_us: Mapping[str, float]

    @property
    def time_us(self) -> float:
        return self.times_us[DEFAULT]

    @property
    def baseline_time_us(self) -> float:
        return self.baseline_times_us[DEFAULT]

    @property
    def gain(self) -> float:
        """The share of the baseline's time that is saved, under the default assumption."""
        return gains_over(self.baseline_times_us, self.times_us)[DEFAULT]

    @property
    def gain_range(self) -> tuple[float, float]:
        gains = gains_over(self.baseline_times_us, self.times_us).values()
        return min(gains), max(gains)

    def to_dict(self) -> dict[str, Any]:
        low, high = self.gain_range
        figures = {key: getattr(self, key) for key in ("time_us", "baseline_time_us", "gain")}
        return figures | {"gain_low": low, "gain_high": high}


@dataclass(frozen=True)
class ShapeChoice(Saving):
    """Times are of one launch. `flags` select the choice on a command line. `ranking` is the whole search."""

    soc: str
    shape: Shape
    kernel: Kernel
    flags: str
    schedule: str
    width: int | None
    block_dim: int
    paste: str
    baseline_schedule: str
    ranking: Ranking = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        chosen = {key: getattr(self, key) for key in ("schedule", "width", "block_dim", "paste", "flags")}
        baseline = {"baseline_schedule": self.baseline_schedule}
        return (
            {"soc": self.soc}
            | self.shape.to_dict()
            | {"tile": self.kernel.tile}
            | chosen
            | baseline
            | super().to_dict()
        )

    def _entry(self) -> dict[str, Any]:
        """As a dispatcher sees it: groups go by their number and their total size."""
        gemm, kernel = self.shape.gemm, self.kernel
        sizes = {"m": sum(gemm.group_rows) or gemm.m, "k": sum(gemm.group_depths) or gemm.k}
        # "auto" leaves the number of slices to the kernel.
        split_k = kernel.split_k if isinstance(kernel.split_k, int) else 0
        spelt_out = {"groups": len(gemm.groups.rows), "split_k": split_k, "bypass": ",".join(kernel.bypass)}
        return kernel.to_dict() | self.to_dict() | sizes | spelt_out


@dataclass(frozen=True)
class ShapeTuning(Tabular):
    """`rows` are in the list's order, chip by chip. A shape that could not be tuned is in `skipped`."""

    rows: tuple[ShapeChoice, ...] = field(repr=False)
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]

    @property
    def totals(self) -> dict[str, Saving]:
        """For each chip, with every shape counted as often as it runs."""
        socs = dict.fromkeys(row.soc for row in self.rows)
        return {soc: _total([row for row in self.rows if row.soc == soc]) for soc in socs}

    def export(self, path: PathLike) -> None:
        """Write the choices for each chip: .csv, .json, .py (a dict) or .h (a C++ header)."""
        exports.export(path, [row.to_dict() for row in self.rows], [row._entry() for row in self.rows])

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "rows": [row.to_dict() for row in self.rows],
            "totals": {soc: total.to_dict() for soc, total in self.totals.items()},
            "skipped": list(map(asdict, self.skipped)),
            "notes": self.notes,
        }

    def to_frame(self) -> Frame:
        return frame_of(row.to_dict() for row in self.rows)


def _total(rows: Sequence[ShapeChoice]) -> Saving:
    names = rows[0].times_us
    return Saving(
        {name: sum(row.shape.count * row.times_us[name] for row in rows) for name in names},
        {name: sum(row.shape.count * row.baseline_times_us[name] for row in rows) for name in names},
    )
