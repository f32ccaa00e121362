"""What may differ from one board of a chip to the next, and the result of measuring that."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from l2sim.files.text import PathLike
from l2sim.hardware.presets import write_soc
from l2sim.hardware.soc import Soc, override
from l2sim.settings.presets import Figure, Origin
from l2sim.tabular import Tabular
from l2sim.validation.fitting import Quantity
from l2sim.validation.scores import Validation

if TYPE_CHECKING:
    import pandas as pd

_DETERMINED = 0.5  # the data must at least halve the doubt
_UNMOVED = 0.05
_DIGITS = 4


def board_quantities(soc: Soc, rows: Collection[int], clock_spread: float, owner: str = "") -> list[Quantity]:
    """Sustained clock, memory bandwidth and launch cost, each believed to be near the preset's."""
    clock, bandwidth, launch = soc.clock_hz, soc.memory_bandwidth_bytes_per_s, soc.launch_us
    beliefs = {
        "clock": (clock, clock * clock_spread, clock * 0.02, clock / 4, clock * 2),
        "memory_bandwidth": (bandwidth, bandwidth * 0.25, bandwidth * 0.04, bandwidth / 10, bandwidth * 4),
        "launch_us": (launch, 10, 1, 0, max(1000, 2 * launch)),
    }
    return [Quantity(key, frozenset(rows), *belief, owner) for key, belief in beliefs.items()]


@dataclass(frozen=True)
class Fitted:
    """`uncertainty` is one standard deviation. A value that is not `determined` rests mostly on `preset`."""

    value: float
    uncertainty: float
    preset: float
    determined: bool

    @classmethod
    def of(cls, quantity: Quantity, value: float, deviation: float) -> "Fitted":
        determined = bool(deviation < _DETERMINED * quantity.spread)
        stays = not determined and abs(value - quantity.prior) < _UNMOVED * quantity.spread
        kept = quantity.prior if stays else float(f"{value:.{_DIGITS}g}")
        return cls(kept, float(deviation), quantity.prior, determined)


def calibrated(soc: Soc, values: Mapping[str, Fitted], source: str) -> Soc:
    """The chip with the values that the data moved, each marked as fitted."""
    own = {}
    for key, one in values.items():
        if key in Soc.settings() and (one.determined or one.value != one.preset):
            doubt = f"give or take {Soc.lookup(key).kind.show(float(f'{one.uncertainty:.2g}'))}"
            own[key] = Figure(
                one.value, Origin("fitted", f"{source}: {doubt if one.determined else 'not determined'}")
            )
    if "memory_bandwidth" in own and not values["memory_bandwidth"].determined:
        own["other_memory_bandwidth"] = soc.figures()["other_memory_bandwidth"]
    return Soc.from_figures(override(soc.figures(), own))


@dataclass(frozen=True)
class Calibration(Tabular):
    """`soc` is the board. `assumptions` says of each of tune's: "supported", "refuted" or "undecided".

    `before` is the preset on the same rows, and `after` the board. In `cross_validated` each row is predicted
    by a fit that saw nothing of its shape; it is None if there is only one shape.
    """

    soc: Soc = field(repr=False)
    values: Mapping[str, Fitted]
    assumptions: Mapping[str, str]
    before: Validation = field(repr=False)
    after: Validation = field(repr=False)
    cross_validated: Validation | None = field(repr=False)
    notes: tuple[str, ...]
    _extends: str = field(default="", repr=False)

    def save(self, path: PathLike) -> None:
        """Write the board file, which `--soc` and `load_soc` take."""
        write_soc(path, self.soc, self._extends)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        scored = {"before": self.before, "after": self.after, "cross_validated": self.cross_validated}
        return {
            "soc": self.soc.name,
            "values": {key: asdict(one) for key, one in self.values.items()},
            "assumptions": dict(self.assumptions),
            **{name: asdict(one.total) if one else None for name, one in scored.items()},
            "notes": self.notes,
            "rows": self.after.to_dict()["rows"],
        }

    def to_frame(self) -> "pd.DataFrame":
        """One row for each fitted value."""
        import pandas as pd

        return pd.DataFrame({"key": key, **asdict(one)} for key, one in self.values.items())
