"""A grid of tasks that is no GEMM's, in one order on one chip: what attention and a user's kernel share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from l2sim.base.settings.presets import Figure, Origin
from l2sim.frameworks.cann.vector import VectorWork
from l2sim.hardware import DEFAULT_SOC, Soc, load_soc
from l2sim.schedules.bands import NGroup
from l2sim.schedules.families import is_function
from l2sim.schedules.plan import Plan
from l2sim.schedules.schedule import Schedule
from l2sim.schedules.tasks import Sawtooth, TaskGrid, task_plan
from l2sim.workloads.workload import Description, Launches, cautions_on, usable_ways

_C = TypeVar("_C", bound="TaskCase")
_VECTOR_RATES = ("vector_pass_bytes_per_cycle", "vector_step_cycles")
_BORROWED = Origin("assumed", f"as on the {DEFAULT_SOC}")


def with_vector_rates(soc: Soc) -> Soc:
    """A chip may leave its vector cores' arithmetic free. That will do for a GEMM, but not for a softmax."""
    if soc.times_vectors or not soc.vectors_per_core:
        return soc
    usual = load_soc().to_dict()
    return Soc.from_figures(soc.figures() | {key: Figure(usual[key], _BORROWED) for key in _VECTOR_RATES})


@dataclass(frozen=True)
class TaskCase(ABC):
    """`n-group` with no width, which is every function's default, stands for the work's own order."""

    work: Any
    soc: Soc
    schedule: Schedule

    def __post_init__(self) -> None:
        object.__setattr__(self, "soc", with_vector_rates(self.soc))

    @property
    @abstractmethod
    def grid(self) -> TaskGrid: ...

    @property
    @abstractmethod
    def own_order(self) -> Schedule: ...

    @property
    @abstractmethod
    def axes(self) -> tuple[str, str]:
        """What the grid's M and N count."""

    @property
    @abstractmethod
    def program_bytes(self) -> int: ...

    @abstractmethod
    def launches(self, start: str) -> Launches: ...

    @abstractmethod
    def vector_work(self, start: str) -> VectorWork: ...

    @abstractmethod
    def describe(self) -> Description: ...

    def notes(self) -> list[str]:
        """On the chip."""
        notes = cautions_on(self.soc)
        if self.soc.origins.get(_VECTOR_RATES[0]) == _BORROWED:
            notes.append(f"{self.soc.name} does not give {_VECTOR_RATES[0]}, so it has the {DEFAULT_SOC}'s.")
        return notes

    @cached_property
    def plan(self) -> Plan:
        usual = {NGroup(): self.own_order, Sawtooth(NGroup()): Sawtooth(self.own_order)}
        return task_plan(self.grid, usual.get(self.schedule, self.schedule))

    @property
    def ways(self) -> int:
        return usable_ways(self.soc)

    def on(self: _C, soc: Soc) -> _C:
        return replace(self, soc=soc)

    def with_schedule(self: _C, schedule: Schedule) -> _C:
        return replace(self, schedule=schedule)

    def order_key(self) -> object:
        """Equal for cases that give each core the same work in turn."""
        plan = self.on(self.soc).plan
        return self.work, isinstance(plan.schedule, Sawtooth), plan.digest()

    def identity(self) -> Any:
        order = self.on(self.soc).plan.digest().hex() if is_function(self.schedule) else None
        return [self.work.to_dict(), str(self.schedule), order]
