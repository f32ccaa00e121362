"""A measured row from any kind of file, ready to be predicted or fitted."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from l2sim.validation.experiments import Experiment


@dataclass(frozen=True, kw_only=True)
class Observation:
    """Without an `experiment`, `reason` says why the row cannot be modelled.

    `soc` is the chip as it comes, and `board` names the calibration of it for this source. `left_out`
    says why a row that can be predicted does not count towards the headline figures.
    """

    line: int | None
    source: str
    run: str = ""  # times of different runs are not compared with one another
    experiment: Experiment | None = None
    reason: str = ""
    soc: str = ""
    board: str = ""
    time_us: float | None = None
    l2_read_hit_rate: float | None = None
    pipe_ratios: Mapping[str, float] = field(default_factory=dict)
    left_out: str = ""
