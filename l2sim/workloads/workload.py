"""What the engines, the runner and the pictures need of anything that they run, and of its chip."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from l2sim.frameworks.cann.vector import VectorWork
from l2sim.hardware import Soc
from l2sim.program.program import Program
from l2sim.schedules.budget import SAFETY_RATIO
from l2sim.schedules.plan import Plan


class Launches(NamedTuple):
    """Programs in the order in which they run. The earlier ones only bring L2 to its starting state."""

    earlier: list[Program]
    measured: list[Program]
    plans: list[Plan | None]  # of each measured Program, with the items of its first phase


class Description(NamedTuple):
    """What a Result says of the work itself, whichever engine ran it."""

    operands: Mapping[str, int | None]  # the distinct bytes of each, if known, in the Programs' order
    launches: int = 1
    schedule: str | None = None
    tile: str | None = None
    tiles: int = 0
    flops: int = 0
    padded_flops: int = 0
    kind: str = ""  # of work, as models/ranges.toml names the kinds that have been measured
    dtype: str = ""  # of the inputs


class Workload(Protocol):
    """Some work on one chip. It is hashable, and equal cases give equal results.

    Making one is cheap. Its members raise InputError if the chip cannot run the work.
    """

    @property
    def soc(self) -> Soc: ...

    @property
    def plan(self) -> Plan | None:
        """Which core computes which tile, if the work is a single tiled launch."""

    @property
    def ways(self) -> int:
        """How many ways of each L2 set the work may use."""

    @property
    def program_bytes(self) -> int:
        """Roughly the host memory that its Plans and Programs take, known without making them."""

    def launches(self, start: str) -> Launches:
        """`start` is one of those in starts.py."""

    def vector_work(self, start: str) -> VectorWork:
        """What the vector cores add to the time of the Programs."""

    def describe(self) -> Description: ...

    def notes(self) -> list[str]:
        """What a user should know before trusting the result."""

    def on(self, soc: Soc) -> "Workload":
        """The same work on this chip. The copy holds no Plan, so it is cheap to keep and to send."""

    def identity(self) -> Any:
        """JSON data that differ whenever the work differs. The chip is not part of them."""


def usable_ways(soc: Soc, safe_ratio: float = SAFETY_RATIO) -> int:
    share = {"full": 1.0, "safe": safe_ratio}.get(str(soc.l2_capacity)) or float(soc.l2_capacity)
    return max(1, int(share * soc.l2_ways + 0.5))


def launch_cost_us(case: Workload) -> float:
    """Return the fixed cost of launching the case. Work that has no Plan starts every core."""
    plan, soc = case.plan, case.soc
    if plan is None:
        return soc.launch_cost_us(soc.cores)
    return soc.launch_cost_us(plan.kernel.block_dim or plan.block_dim) + plan.kernel.setup_us


def notes_on(soc: Soc) -> list[str]:
    if soc.backed_by_measurements:
        return []
    return [f"No measurement backs the timing constants of {soc.name}: they are assumed."]


def cautions_on(soc: Soc) -> list[str]:
    """The chip's own warning, and then `notes_on`."""
    return [*filter(None, [soc.caution]), *notes_on(soc)]


def analytic_limits(soc: Soc) -> tuple[str, ...]:
    """Notes on settings of the chip that the analytic engine does not model."""
    notes = []
    if soc.l2_replacement != "lru":
        notes.append(f"The analytic engine assumes LRU, although l2_replacement is {soc.l2_replacement}.")
    if soc.l2_merging == "refetch":
        notes.append(
            "The analytic engine lets cores wait for lines in flight, although l2_merging is refetch."
        )
    return tuple(notes)
