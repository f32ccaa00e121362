"""Which kernels and schedules to time on each shape. Whatever cannot run is found before anything does."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import log
from statistics import median

from l2sim.base.errors import InputError
from l2sim.devices import Device
from l2sim.hardware import DEFAULT, Soc, open_assumptions
from l2sim.measuring.confirmation import telling
from l2sim.problems import Gemm, Kernel
from l2sim.readers.measurements import Measurement
from l2sim.running import Model, Runner
from l2sim.schedules.families import parse_schedule
from l2sim.schedules.schedule import Schedule
from l2sim.search.tuning.baseline import baseline_of
from l2sim.search.tuning.goals import ClearWin
from l2sim.search.tuning.ranking import TIE, Candidate
from l2sim.search.tuning.search import Chips, Search
from l2sim.search.tuning.widths import THOROUGH, tune
from l2sim.workloads.gemm import GemmCase

RECIPE, CALIBRATION = "recipe", "calibration"  # in the `role` column
MAX_SHAPES = 256
MAX_CANDIDATES = 256  # of one shape
MAX_TIMED = 2048  # likewise, if the times are given: mstuner sweeps over a thousand
WIDTHS = 10
_LEADERS = 24

OwnSchedules = Mapping[str, Schedule]  # the caller's, by name: text in a file never runs code
Repeats = dict[tuple[Kernel, str], list[Measurement]]  # the rows of each kernel and schedule on one shape


def is_recipe(row: Measurement) -> bool:
    return row.labels.get("role") == RECIPE


def by_problem(rows: Iterable[Measurement]) -> dict[tuple[Gemm, str], Repeats]:
    """By shape and start, and then by kernel and schedule. Calibration rows are never judged."""
    problems: dict[tuple[Gemm, str], Repeats] = {}
    for row in rows:
        if row.gemm and row.labels.get("role") != CALIBRATION:
            repeats = problems.setdefault((row.gemm, row.start), {})
            repeats.setdefault((row.kernel, row.schedule), []).append(row)
            check_candidates(len(repeats), timed=True)
    return problems


def distinct(rows: Iterable[Measurement]) -> list[Measurement]:
    """One row for each candidate, shape by shape. Among repeats, one that is marked as the recipe's stays."""
    return [max(same, key=is_recipe) for repeats in by_problem(rows).values() for same in repeats.values()]


def check_candidates(count: int, timed: bool = False) -> None:
    most = MAX_TIMED if timed else MAX_CANDIDATES
    if not 0 < count <= most:
        raise InputError(f"a shape has {count:,} candidates; it must have from 1 to {most:,}")


def _within_limit(rows: list[Measurement]) -> list[Measurement]:
    check_candidates(max(map(len, by_problem(rows).values())))
    return rows


def case_of(row: Measurement, soc: Soc, own: OwnSchedules) -> GemmCase:
    assert row.gemm
    try:
        schedule = own.get(row.schedule) or parse_schedule(row.schedule)
    except InputError as error:
        raise InputError(f"{error}. If it is a function of your own, give it as a schedule too") from None
    return GemmCase(row.gemm, soc, schedule, row.kernel)


def baseline_case(gemm: Gemm, soc: Soc, kernel: Kernel) -> GemmCase:
    """Return the case that `tune` starts from: the kernel's own tile for this type, in its own order."""
    return baseline_of(gemm, soc, None, kernel)


@dataclass(frozen=True)
class CandidatePicker:
    """Makes the rows to be timed. Each row that the device cannot run is named in `notes`.

    The recipe of a shape is the default order of its kernel's framework. With `is_devices_kernel`, the kernel
    is the one that l2sim brings for the device. That takes any order, and its recipe is pto-isa's rule.
    """

    soc: Soc
    own: OwnSchedules
    device: Device | None
    notes: list[str]
    is_devices_kernel: bool

    def chosen(self, problems: list[Measurement], runner: Runner) -> list[Measurement]:
        """For each problem: the caller's schedules, the device's or telling widths; and the recipe's."""
        recipes, rows = self._recipes(problems), []
        for recipe in recipes:
            assert recipe.gemm
            names = list(self.own) or (self.device.schedules() if self.device else [])
            kernel = self._searched_kernel(recipe)
            names = names or telling_widths(recipe.gemm, self.soc, kernel, recipe.start, runner)
            rows += [self._settled(replace(recipe, schedule=name)) for name in names]
        return _within_limit(distinct(rows + recipes))

    def most_telling(self, problems: list[Measurement], count: int, runner: Runner) -> list[Measurement]:
        """So many rows in all, from any widths or the caller's schedules. Each shape's recipe is one."""
        rows: list[Measurement] = []
        recipes: list[int] = []
        for recipe in self._recipes(problems):
            searched = case_of(replace(recipe, kernel=self._searched_kernel(recipe)), self.soc, self.own)
            names = list(self.own) or telling.orders_to_choose_from(searched)
            others = [replace(recipe, schedule=name, labels={}) for name in names if name != recipe.schedule]
            recipes += [len(rows)] * (1 + len(others))
            rows += [recipe, *others]
        runs = [(case_of(row, self.soc, self.own), row.start) for row in rows]
        chosen = telling.most_telling(telling.times_on(self.soc, runs, runner), recipes, count)
        return distinct(self._settled(rows[at], RECIPE if at == recipes[at] else "") for at in chosen)

    def listed(self, rows: list[Measurement]) -> list[Measurement]:
        """Those of a file, with the caller's schedules added to each shape."""
        rows = distinct(rows)
        firsts = {(row.gemm, row.start): row for row in reversed(rows)}.values()
        rows += [replace(first, schedule=name, labels={}) for first in firsts for name in self.own]
        settled = (self._settled(row, RECIPE if is_recipe(row) else "") for row in self._runnable(rows))
        return _within_limit(distinct(settled))

    def calibration(self, judged: list[Measurement]) -> list[Measurement]:
        """The device's rows to fit its model to: no more shapes than are judged, and never one of those."""
        kernel, taken = judged[0].kernel, [gemm for gemm, _ in by_problem(judged)]
        offered = self.device.calibration(kernel) if self.device else []
        return [
            self._settled(Measurement(work=gemm, kernel=kernel, schedule=name), CALIBRATION)
            for gemm, names in [shape for shape in offered if shape[0] not in taken][: len(taken)]
            for name in names
        ]

    def _recipes(self, problems: list[Measurement]) -> list[Measurement]:
        """Return the recipe's row for each problem that can run."""
        recipes = []
        for row in self._runnable(problems):
            assert row.gemm
            case = baseline_case(row.gemm, self.soc, self._searched_kernel(row))
            kernel = row.kernel if self.is_devices_kernel else case.kernel
            recipe = replace(row, work=case.gemm, kernel=kernel, schedule=str(case.schedule))
            recipes.append(self._settled(recipe, RECIPE))
        # A framework's own tile or layouts may be beyond the device.
        return self._runnable(recipes)

    def _searched_kernel(self, row: Measurement) -> Kernel:
        """Return the row's kernel, in the framework whose orders are the candidates."""
        if not self.is_devices_kernel:
            return row.kernel
        return row.kernel.replace(framework=None).completed()

    def _settled(self, row: Measurement, role: str = "") -> Measurement:
        """Without times, and with a schedule that states what the chip would otherwise decide."""
        if self.device:  # A device's kernel stores C from the cube, whichever kernel lent it the tile.
            row = replace(row, kernel=row.kernel.replace(finished_by=None))
        schedule, labels = str(case_of(row, self.soc, self.own).plan.schedule), {"role": role}
        return Measurement(
            work=row.gemm, kernel=row.kernel, schedule=schedule, start=row.start, labels=labels
        )

    def _runnable(self, rows: list[Measurement]) -> list[Measurement]:
        """The rows that the device can run, if any can."""
        if not 0 < (count := len(by_problem(rows))) <= MAX_SHAPES:
            raise InputError(f"there are {count:,} shapes to judge; confirm takes from 1 to {MAX_SHAPES}")
        if any(row.kernel.chosen_by for row in rows):
            raise InputError(
                "kernel is cann, which has no candidates; every run on a device times torch.matmul too"
            )
        if self.device is None:
            return rows
        kept, reasons = [], []
        for row in rows:
            assert row.gemm
            try:
                if not row.kernel.is_plain:
                    raise InputError(
                        "no device kernel has kernel.separate, row_copies, offsets or epilogue_passes; "
                        "leave them out, or write the candidates to a file and time your own kernel"
                    )
                self.device.check(row.gemm, row.kernel)
                kept.append(row)
            except InputError as error:
                reasons.append(str(error))
                self.notes.append(f"Did not run {row.gemm} with tile {row.kernel.tile}: {error}")
        if not kept:
            raise InputError(reasons[0])
        return kept


def telling_widths(gemm: Gemm, soc: Soc, kernel: Kernel, start: str, runner: Runner) -> list[str]:
    """The recipe's, those that `tune` would try, those that part its assumptions, and a spread of others."""
    ranking = tune(gemm, soc, kernel=kernel, start=start, executor=runner)
    every = list(ranking.candidates)
    # tune screens for capacity, but only its finalists show the teeth that come of waiting for a fetch.
    chips = {name: chip for name, chip in open_assumptions(soc).items() if name in (DEFAULT, "no-wait")}
    baseline = baseline_case(gemm, soc, kernel)
    leaders = [baseline.with_schedule(parse_schedule(candidate.schedule)) for candidate in every[:_LEADERS]]
    block = Model(cache="block", start=start)
    search = Search[GemmCase](runner, block, Chips(chips), ClearWin(), THOROUGH, None)
    rerun = search.times(leaders, list(chips), block)
    disputed = most_disputed({candidate.schedule: candidate.times_us for candidate in every})
    disputed += most_disputed({str(case.schedule): times_us for case, times_us in rerun.items()})
    wanted = [ranking.baseline, *ranking.worth_trying, every[0]]
    wanted += [candidate for candidate in every if candidate.schedule in disputed]
    chosen = {candidate.schedule: candidate for candidate in wanted}

    def novelty(candidate: Candidate) -> tuple[int, int]:
        """How far it is from all that are chosen: first in time, then in width."""
        in_time = min(abs(log(candidate.time_us / other.time_us)) for other in chosen.values())
        in_width = min(abs((candidate.width or 0) - (other.width or 0)) for other in chosen.values())
        return int(in_time / TIE), in_width

    while len(chosen) < min(WIDTHS, len(every)):
        farthest = max((candidate for candidate in every if candidate.schedule not in chosen), key=novelty)
        chosen[farthest.schedule] = farthest
    return sorted(chosen, key=lambda schedule: chosen[schedule].width or 0)


def most_disputed(times_us: Mapping[str, Mapping[str, float]]) -> list[str]:
    """For each assumption, the schedule that it moves most against the others. Times are by both."""
    disputed = []
    for name in dict.fromkeys(name for own in times_us.values() for name in own if name != DEFAULT):
        shifts = {
            schedule: log(own[name] / own[DEFAULT]) for schedule, own in times_us.items() if name in own
        }
        # What moves every candidate alike says nothing about their order.
        usual = median(shifts.values())
        farthest = max(shifts, key=lambda schedule: abs(shifts[schedule] - usual))
        if abs(shifts[farthest] - usual) > TIE:
            disputed.append(farthest)
    return disputed
