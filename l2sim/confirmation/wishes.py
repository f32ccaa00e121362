"""What the caller of `confirm` asked for, and the candidates that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from l2sim.cases.chips import chip_for
from l2sim.confirmation.candidates import recipe_schedule, telling_widths, upstream_shapes
from l2sim.confirmation.devices import Device
from l2sim.confirmation.harness import Heat
from l2sim.confirmation.records import Entrant, Referee, by_problem, check_count, is_recipe
from l2sim.errors import InputError
from l2sim.hardware.presets import load_soc
from l2sim.hardware.soc import Soc
from l2sim.running.progress import Progress, part_of
from l2sim.schedules.custom import Custom
from l2sim.schedules.families import ScheduleLike, as_schedule
from l2sim.schedules.schedule import Schedule
from l2sim.settings.values import as_list
from l2sim.validation.measurements import Measurement
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, Kernel, KernelLike, load_kernel

MAX_SHAPES = 256
_NOT_RUN = "Did not run "
_T = TypeVar("_T")


def by_name(schedules: ScheduleLike | Sequence[ScheduleLike]) -> dict[str, Schedule]:
    check_count(len(as_list(schedules)))
    named: dict[str, Schedule] = {}
    for one in map(as_schedule, as_list(schedules)):
        # Two lambdas, or two functions from one factory, have the same name.
        if isinstance(one, Custom) and named.get(one.label, one) != one:
            one = Custom(one.function, f"{one.label} #{len(named) + 1}")
        named[str(one)] = one
    return named


@dataclass(frozen=True)
class Wishes:
    """None and empty mean no wish. `notes` gathers what had to be left out."""

    gemms: list[Gemm]
    cases: list[Measurement]
    schedules: dict[str, Schedule]
    soc: Soc | None
    kernel: Kernel | None
    settings: Mapping[str, object]
    start: str | None
    l2_capacity: str | float | None
    assume: str
    notes: list[str] = field(default_factory=list)

    def chip(self, soc: Soc) -> Soc:
        own = {k.removeprefix("soc."): v for k, v in self.settings.items() if not k.startswith("kernel.")}
        return chip_for(load_soc(soc, **own), self.l2_capacity, self.assume)

    def kernel_or(self, usual: KernelLike) -> Kernel:
        own = {k.removeprefix("kernel."): v for k, v in self.settings.items() if k.startswith("kernel.")}
        return load_kernel(self.kernel or usual, **own)

    def applied_to(self, rows: Sequence[Measurement]) -> list[Measurement]:
        """A kernel or a start that the caller names takes the place of the rows' own."""
        return [
            replace(row, kernel=self.kernel_or(row.kernel), start=self.start or row.start) for row in rows
        ]

    def heats(self, soc: Soc, device: Device | None, progress: Progress | None) -> list[Heat]:
        """The candidates of each shape. Whatever cannot run is found here, before anything does."""
        referee = Referee(soc, self.schedules, [])
        if self.cases:
            return self._listed_heats(referee, device)
        problems = self._problems(device)
        recipes = [recipe_schedule(gemm, soc, kernel) for gemm, kernel in problems]
        heats, start = [], self.start or "cold"
        for place, ((gemm, kernel), recipe) in enumerate(zip(problems, recipes, strict=True)):
            part = part_of(progress, place / len(problems), (place + 1) / len(problems))
            names = list(self.schedules) or (device.schedules() if device else [])
            names = names or telling_widths(gemm, soc, kernel, start, part)
            cases = (referee.case(gemm, Entrant(kernel, name)) for name in (*names, recipe))
            distinct = {str(case.plan.schedule): case for case in cases}
            heats.append(Heat(list(distinct.values()), start, distinct[recipe]))
        return heats

    def _problems(self, device: Device | None) -> list[tuple[Gemm, Kernel]]:
        def kernel_for(dtype: str) -> Kernel:
            return self.kernel_or(device.kernel(dtype) if device else DEFAULT_KERNEL)

        suggested = device.shapes(kernel_for(device.dtype)) if device and not self.gemms else []
        # One shape is enough to try a few schedules of one's own, and takes seconds.
        gemms = self.gemms or (suggested[:1] if self.schedules else suggested) or upstream_shapes()
        _check_shapes(len(gemms))
        problems = [(gemm, kernel_for(gemm.dtype)) for gemm in gemms]
        return self._some([one for one in problems if self._runs(device, *one)])

    def _listed_heats(self, referee: Referee, device: Device | None) -> list[Heat]:
        heats, problems = [], by_problem(self.applied_to(self.cases))
        _check_shapes(len(problems))
        for (gemm, start), repeats in problems.items():
            added = [Entrant(next(iter(repeats)).kernel, name) for name in self.schedules]
            entrants = (
                one for one in dict.fromkeys([*repeats, *added]) if self._runs(device, gemm, one.kernel)
            )
            cases = {one: referee.case(gemm, one) for one in entrants}
            recipe = next((case for one, case in cases.items() if is_recipe(repeats.get(one, []))), None)
            heats += [Heat(list(cases.values()), start, recipe)] if cases else []
        return self._some(heats)

    def _runs(self, device: Device | None, gemm: Gemm, kernel: Kernel) -> bool:
        try:
            if device:
                device.check(gemm, kernel)
        except InputError as error:
            self.notes.append(f"{_NOT_RUN}{gemm} with tile {kernel.tile}: {error}")
            return False
        return True

    def _some(self, runnable: list[_T]) -> list[_T]:
        if not runnable:
            reasons = [note.partition(": ")[2] for note in self.notes if note.startswith(_NOT_RUN)]
            raise InputError(reasons[0])
        return runnable


def _check_shapes(count: int) -> None:
    if not 0 < count <= MAX_SHAPES:
        raise InputError(f"there are {count:,} shapes to judge; confirm takes from 1 to {MAX_SHAPES}")
