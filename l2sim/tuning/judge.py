"""Runs the schedules of one GEMM and kernel, and never the same order twice."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from l2sim.cases.gemm import GemmCase
from l2sim.hardware.assumptions import DEFAULT
from l2sim.hardware.soc import Soc
from l2sim.results import Result
from l2sim.running.model import Model as RunModel
from l2sim.running.progress import Progress
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.tuning.parallel import run_all
from l2sim.tuning.ranking import Candidate
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel


class Model(NamedTuple):
    engine: str
    cache: str


ANALYTIC = Model("analytic", "line")
BLOCK = Model("event", "block")


class _Known(NamedTuple):
    """What is kept of a schedule's Plan, which is too large to keep."""

    order: bytes
    resolved: Schedule
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Judge:
    """`chips` has one chip for each assumption. They differ in nothing that changes a Plan."""

    gemm: Gemm
    kernel: Kernel
    chips: Mapping[str, Soc]
    start: str
    workers: int | None
    _known: dict[Schedule, _Known] = field(default_factory=dict)
    _results: dict[tuple[bytes, str, Model], tuple[Result, _Known]] = field(default_factory=dict)

    @property
    def grid(self) -> Grid:
        return Grid.largest(self.gemm, self.kernel, self.chips[DEFAULT])

    def order_of(self, schedule: Schedule) -> bytes:
        """Equal for schedules that give each core the same items in the same order."""
        if schedule not in self._known:
            self.case(schedule)
        return self._known[schedule].order

    def run(
        self,
        schedules: Iterable[Schedule],
        assumptions: Sequence[str],
        model: Model,
        progress: Progress | None = None,
    ) -> list[Candidate]:
        schedules = list(schedules)
        if model.engine == "analytic":
            # Making a Plan costs about as much as running it, so each job makes one and uses it throughout.
            jobs = [partial(self._job, one, assumptions, model) for one in schedules]
        else:
            distinct = {self.order_of(one): one for one in reversed(schedules)}.values()
            # The slowest runs go first, so that no thread is left alone with one at the end.
            in_turn = sorted(assumptions, key=lambda name: self.chips[name].l2_index != "hashed")
            jobs = [partial(self._job, one, [name], model) for name in in_turn for one in distinct]
        run_all(jobs, self.workers, progress)
        return [self._candidate(one, assumptions, model) for one in schedules]

    def result(self, schedule: Schedule, assumption: str, model: Model) -> Result:
        """Of a run that has been made, under this schedule's own name."""
        own = self._known[schedule]
        result, other = self._results[own.order, assumption, model]
        if other.resolved == own.resolved:
            return result
        notes = (*own.notes, *(note for note in result.notes if note not in other.notes))
        case = result._case.with_schedule(own.resolved)
        return replace(result, schedule=str(own.resolved), notes=notes, _case=case)

    def case(self, schedule: Schedule) -> GemmCase:
        case = GemmCase.of(self.gemm, self.chips[DEFAULT], schedule, self.kernel)
        if schedule not in self._known:
            self._known[schedule] = _Known(case.plan.digest(), case.plan.schedule, tuple(case.notes()))
        return case

    def _job(self, schedule: Schedule, assumptions: Sequence[str], model: Model, progress: Progress) -> None:
        case = self.case(schedule)
        known = self._known[schedule]
        for name in assumptions:
            if (known.order, name, model) not in self._results:
                result = RunModel(*model, self.start).run(case.on(self.chips[name]), progress)
                self._results[known.order, name, model] = result, known

    def _candidate(self, schedule: Schedule, assumptions: Sequence[str], model: Model) -> Candidate:
        results = {name: self.result(schedule, name, model) for name in assumptions}
        return Candidate.of(schedule, self.grid, results)
