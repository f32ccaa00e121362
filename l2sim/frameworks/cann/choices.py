"""What CANN's rules return: a kernel with its order, and the whole operator that is built from them."""

from dataclasses import replace
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.frameworks.cann.vector import VectorPass
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import check_fit
from l2sim.schedules.plan import Plan, cut_items, make_plan
from l2sim.schedules.schedule import Schedule

_CHOICE = "CANN is taken to run"
_DOUBT = "CANN's rules are known only"
_KNOWN_FAMILIES = ("a2", "a5")


class Operator(NamedTuple):
    """The cube's work, on operands as the `passes` before it leave them. `title` names the kernel."""

    title: str
    plan: Plan
    passes: tuple[VectorPass, ...]

    def with_more_setup(self, added_us: float) -> "Operator":
        """Return this operator with a longer time before its first load."""
        kernel = self.plan.kernel.replace(setup_us=self.plan.kernel.setup_us + added_us)
        return self._replace(plan=replace(self.plan, kernel=kernel))

    def notes(self, soc: Soc) -> list[str]:
        kernel = self.plan.kernel
        choice = (
            f"{_CHOICE} {self.title}, with panels {kernel.a_depth} deep for A and {kernel.b_depth} for B."
        )
        choice += "".join(f" {name.upper()} bypasses L2." for name in kernel.bypass)
        if self.passes:
            choice += (
                f" The time includes the vector cores' work: {'; '.join(step.name for step in self.passes)}."
            )
        if soc.family in _KNOWN_FAMILIES:
            return [choice]
        return [choice, f"{_DOUBT} for A2, A3 and the 950. On {soc.name} it may tile otherwise."]


class Choice(NamedTuple):
    """A kernel and its order.

    With `task_columns`, the schedule deals out tasks of that width, and a core computes the tiles of a
    task from left to right.
    """

    title: str
    kernel: Kernel
    schedule: Schedule
    task_columns: int = 0

    def run_on(self, gemm: Gemm, soc: Soc) -> Operator:
        """Return the cube's work on this problem. Raises InputError if the chip's buffers are too small."""
        kernel = self.kernel
        try:
            check_fit(gemm, kernel, soc)
        except InputError as error:
            fault = str(error).partition(";")[0]
            raise InputError(f"CANN's rules need larger buffers: its {fault}; use kernel ascendc") from None
        if self.task_columns <= kernel.tile_n:
            return Operator(self.title, make_plan(gemm, kernel, soc, self.schedule), ())
        tasks = make_plan(gemm, kernel.replace(tile_n=self.task_columns), soc, self.schedule)
        plan = cut_items(replace(tasks, kernel=kernel), "col", kernel.tile_n)
        items = plan.items._replace(n=plan.items.col_begin // kernel.tile_n)
        return Operator(self.title, replace(plan, items=items), ())


def is_choice(note: str) -> bool:
    """Whether a note says what CANN chose, which holds for one shape only."""
    return note.startswith(_CHOICE)


def is_doubt(note: str) -> bool:
    """Whether a note says that the rules are applied where they may not hold."""
    return note.startswith(_DOUBT)
