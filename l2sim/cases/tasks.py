"""A grid of tasks that is no GEMM's, in one order on one chip: what attention and a user's kernel share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from l2sim.cases.case import Description, Launches, usable_ways
from l2sim.hardware import Soc
from l2sim.schedules.bands import NGroup
from l2sim.schedules.families import is_function
from l2sim.schedules.plan import Plan
from l2sim.schedules.schedule import Schedule
from l2sim.schedules.tasks import Sawtooth, TaskGrid, task_plan
from l2sim.vendor.vector import VectorWork

_C = TypeVar("_C", bound="TaskCase")


@dataclass(frozen=True)
class TaskCase(ABC):
    """`n-group` with no width, which is every function's default, stands for the work's own order."""

    work: Any
    soc: Soc
    schedule: Schedule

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

    @abstractmethod
    def notes(self) -> list[str]: ...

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
        return self.work, isinstance(self.schedule, Sawtooth), self.on(self.soc).plan.digest()

    def identity(self) -> Any:
        order = self.on(self.soc).plan.digest().hex() if is_function(self.schedule) else None
        return [self.work.to_dict(), str(self.schedule), order]
