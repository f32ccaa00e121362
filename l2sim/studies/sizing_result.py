"""What `size` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from l2sim.settings.units import format_bandwidth, format_bytes
from l2sim.studies.inputs import FORMAT_VERSION
from l2sim.tabular import Tabular

if TYPE_CHECKING:
    import pandas as pd

RAISE = 0.25  # each resource is raised by this share, to compare them


@dataclass(frozen=True)
class Trial:
    """One chip, in bytes and bytes/s. `loss` is the share of time that it adds to the reference's."""

    l2_size: int
    memory_bandwidth: float
    time_us: float | None
    loss: float | None
    passes: bool
    reason: str | None


@dataclass(frozen=True)
class Upgrade:
    """`gain` is the share of the chip's time that raising this one setting saves."""

    resource: str
    value: float
    raised_value: float
    time_us: float
    gain: float


@dataclass(frozen=True)
class Sizing(Tabular):
    """Trials rise in size or bandwidth, and upgrades fall in gain. What was not asked for is empty."""

    soc: str
    reference: str
    reference_time_us: float
    within: float
    inputs: Mapping[str, Any] = field(repr=False)
    notes: tuple[str, ...]
    l2_trials: tuple[Trial, ...] = field(default=(), repr=False)
    bandwidth_trials: tuple[Trial, ...] = field(default=(), repr=False)
    frontier: tuple[Trial, ...] = field(default=(), repr=False)
    upgrades: tuple[Upgrade, ...] = field(default=(), repr=False)

    @property
    def smallest_l2(self) -> Trial | None:
        return _first_to_pass(self.l2_trials)

    @property
    def steady_l2(self) -> Trial | None:
        """The smallest from which every larger size that was tried passes too."""
        return _first_to_keep_passing(self.l2_trials)

    @property
    def least_bandwidth(self) -> Trial | None:
        return _first_to_pass(self.bandwidth_trials)

    @property
    def steady_bandwidth(self) -> Trial | None:
        return _first_to_keep_passing(self.bandwidth_trials)

    def _headline(self) -> dict[str, Any]:
        answers = {
            "smallest_l2": self.smallest_l2 and format_bytes(self.smallest_l2.l2_size),
            "least_bandwidth": self.least_bandwidth
            and format_bandwidth(self.least_bandwidth.memory_bandwidth),
            "best_upgrade": self.upgrades and self.upgrades[0].resource,
        }
        asked = {key: getattr(self, key) for key in ("soc", "reference", "reference_time_us", "within")}
        return asked | {key: answer for key, answer in answers.items() if answer}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        names = ("smallest_l2", "steady_l2", "least_bandwidth", "steady_bandwidth")
        answers = {name: (trial := getattr(self, name)) and asdict(trial) for name in names}
        return {"format": FORMAT_VERSION} | answers | asdict(self)

    def to_frame(self) -> "pd.DataFrame":
        """One row for each trial and upgrade. `find` names the question that it belongs to."""
        import pandas as pd

        parts: dict[str, Sequence[Trial | Upgrade]] = {
            "l2": self.l2_trials,
            "bandwidth": self.bandwidth_trials,
            "frontier": self.frontier,
            "upgrade": self.upgrades,
        }
        return pd.DataFrame({"find": name, **asdict(one)} for name, part in parts.items() for one in part)


def _first_to_pass(trials: Sequence[Trial]) -> Trial | None:
    return next((trial for trial in trials if trial.passes), None)


def _first_to_keep_passing(trials: Sequence[Trial]) -> Trial | None:
    passing = list(takewhile(lambda trial: trial.passes, reversed(trials)))
    return passing[-1] if passing else None
