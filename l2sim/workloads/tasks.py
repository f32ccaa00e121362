"""The base of every kind of work that is a grid of tasks, such as attention or a user's own kernel.

A task is what one core does at a time. Any order of a GEMM's tiles can deal the tasks out to the cores, so
such work can be listed, drawn and tuned. This folder's __init__.py lists what a subclass must write.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.presets import Origin, SourcedValue
from l2sim.frameworks.cann.choices import is_choice
from l2sim.hardware import DEFAULT_SOC, Soc, load_soc
from l2sim.problems import Ints, KernelLike
from l2sim.program.listing import TaskOrder
from l2sim.program.lowering import with_items
from l2sim.program.program import Phase, Pipeline
from l2sim.schedules.bands import MGroup, NGroup, RowMajor, Triton
from l2sim.schedules.families import (
    FAMILIES,
    TASK_FAMILIES,
    ScheduleLike,
    as_schedule,
    by_name,
    cuts_k,
    family_named,
    is_user_function,
)
from l2sim.schedules.plan import Plan
from l2sim.schedules.schedule import Schedule
from l2sim.schedules.tasks import Sawtooth, TaskGrid, doubling, task_plan
from l2sim.workloads.candidates import Schedules, can_run, entries_of
from l2sim.workloads.workload import Problem, Tunable, cube_rate

MAX_ORDERS = 1000
_USUAL_FAMILIES = ("n-group", "row-major", "ranges", "sections", "sawtooth")
_C = TypeVar("_C", bound="TaskCase")
_VECTOR_RATES = ("vector_pass_bytes_per_cycle", "vector_step_cycles")
_BORROWED = Origin("assumed", f"as on the {DEFAULT_SOC}")


def with_vector_rates(soc: Soc) -> Soc:
    """Return the chip with the default chip's rates for its vector cores, if it gives none.

    A chip may leave its vector cores' arithmetic free. That will do for a GEMM, but not for a softmax.
    """
    if soc.times_vectors or not soc.vectors_per_core:
        return soc
    usual = load_soc().to_dict()
    return Soc.from_figures(
        soc.figures() | {key: SourcedValue(usual[key], _BORROWED) for key in _VECTOR_RATES}
    )


@dataclass(frozen=True)
class TaskCase(Tunable):
    """A grid of tasks in one order on one chip. The schedule `n-group` with no width means `usual_order`."""

    work: Any
    soc: Soc
    schedule: Schedule

    def __post_init__(self) -> None:
        object.__setattr__(self, "soc", with_vector_rates(self.soc))

    @classmethod
    def of(
        cls: type[_C], problem: Problem, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike
    ) -> _C:
        return cls(problem, soc, NGroup() if schedule is None else as_schedule(schedule))

    @classmethod
    def owners(cls, problem: Problem) -> set[str]:
        return {cls.key, "schedule"}

    @property
    def problem(self) -> Problem:
        return self.work

    @property
    @abstractmethod
    def grid(self) -> TaskGrid:
        """The tasks, with the cost of each and the data that they share."""

    @property
    def usual_order(self) -> Schedule:
        """The order in which the work runs unless a schedule is given."""
        return RowMajor()

    @property
    def axes(self) -> tuple[str, str]:
        return "items", "items"

    @cached_property
    def plan(self) -> Plan:
        usual = {NGroup(): self.usual_order, Sawtooth(NGroup()): Sawtooth(self.usual_order)}
        return task_plan(self.grid, usual.get(self.schedule, self.schedule))

    def phase_of(self, steps: Phase, bases: Ints, shapes: Ints | int = 0) -> Phase:
        """Return the Phase in which every task runs its steps, on the core that the Plan gives it.

        Args:
            steps: What `FlowBuilder.phase` returned. It has a list of steps for each shape of task.
            bases: For each of `plan.items`, the address of its part of each operand.
            shapes: The shape of each of `plan.items`. By default, all have the first shape.
        """
        plan, macs_per_cycle = self.plan, 0
        if steps.computes["macs"].any():
            macs_per_cycle = cube_rate(self.soc, self.describe().dtype)
        phase = with_items(steps, plan, np.broadcast_to(shapes, len(plan)), bases, plan.successors())
        return replace(phase, pipeline=Pipeline(queued=plan.queued), macs_per_cycle=macs_per_cycle)

    def listing(self) -> TaskOrder:
        # A listing predicts no time, so the only note that applies says which kernel CANN chose.
        notes = tuple(filter(is_choice, self.notes()))
        return TaskOrder(self.plan, self.soc, str(self), self.axes, notes)

    def notes(self) -> list[str]:
        notes = super().notes()
        if self.soc.origins.get(_VECTOR_RATES[0]) == _BORROWED:
            notes.append(
                f"{self.soc.name} does not give {_VECTOR_RATES[0]}, "
                f"so its vector cores are assumed to work like those of the {DEFAULT_SOC}."
            )
        return notes

    def candidates(self: _C, wanted: Schedules) -> list[_C]:
        if self.has_fixed_order:
            if wanted is not None:
                raise InputError(f"schedules is given, but {self} decides its own order; leave it out")
            return [self]
        orders, grid = [self.schedule], self.grid
        families, whole_orders = families_and_orders(wanted)
        orders += (self.with_schedule(order).plan.schedule for order in whole_orders)
        for family in families:
            orders += (order.resolve(grid) for order in _orders_to_try(family, grid) if can_run(order, grid))
        if len(named := by_name(orders)) > MAX_ORDERS:
            raise InputError(f"there are {len(named):,} schedules to try; the limit is {MAX_ORDERS:,}")
        return list(map(self.with_schedule, named.values()))

    def recipe(self: _C) -> _C:
        return self if self.has_fixed_order else self.with_schedule(NGroup(self.grid.columns_that_fit))

    def order_key(self) -> object:
        plan = self.on(self.soc).plan
        return self.work, isinstance(plan.schedule, Sawtooth), plan.digest()

    def identity(self) -> Any:
        # A user's function may be edited and keep its name.
        order = self.on(self.soc).plan.digest().hex() if is_user_function(self.schedule) else None
        return [super().identity(), str(self.schedule), order]


def families_and_orders(wanted: Schedules) -> tuple[list[type[Schedule]], list[Schedule]]:
    """Split a caller's `schedules` into the families that are to be searched, and the orders given whole."""
    families: list[type[Schedule]] = []
    orders = []
    for entry in _USUAL_FAMILIES if wanted is None else entries_of(wanted):
        if entry == "all":
            families += (FAMILIES | TASK_FAMILIES).values()
        elif isinstance(entry, str) and ":" not in entry and not cuts_k(entry):
            families.append(family_named(entry))
        else:
            orders.append(as_schedule(entry))
    return families, orders


def _orders_to_try(family: type[Schedule], grid: TaskGrid) -> Iterator[Schedule]:
    """Yield the orders of a family that are worth trying.

    Each one needs a run of an event engine, so widths double rather than rise by one.
    """
    if family is NGroup:
        yield from map(NGroup, sorted({*doubling(grid.tiles_n), grid.columns_that_fit}))
    elif family in (MGroup, Triton):
        yield from map(MGroup if family is MGroup else Triton, doubling(grid.tiles_m))
    elif family is not Sawtooth:  # A sawtooth is tried only as a refinement of another order.
        yield from family.variants(grid)
