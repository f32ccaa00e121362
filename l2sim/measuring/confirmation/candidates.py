"""This module chooses which kernels and schedules to time on each shape.

A candidate that cannot run is found here, before anything is timed. One candidate of each shape is the
recipe: the order that the kernel's framework uses by default, against which the others are compared.
"""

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
from l2sim.schedules.families import cuts_k, parse_schedule
from l2sim.schedules.schedule import Schedule
from l2sim.search.tuning.baseline import baseline_of
from l2sim.search.tuning.ranking import TIE, Candidate
from l2sim.search.tuning.tune import tune
from l2sim.workloads.gemm import GemmCase

RECIPE, CALIBRATION = "recipe", "calibration"  # These are the values of a file's `role` column.
MAX_SHAPES = 256
MAX_CANDIDATES = 256  # This limit is for each shape.
# A shape whose times are given may have more candidates, because mstuner sweeps over a thousand tilings.
MAX_CANDIDATES_WITH_TIMES = 2048
_USUAL_CANDIDATES = 10  # A shape gets about this many if the caller names none.
_LEADERS = 24  # This many of tune's best orders are simulated again, with and without waiting for a fetch.

# These are the schedules that the caller gave, by name. A row that names a Python function finds it only
# here, so that the text of a file never runs code.
GivenSchedules = Mapping[str, Schedule]
# These are the rows of one shape, by kernel and schedule. A candidate has several if its time was repeated.
RowsByCandidate = dict[tuple[Kernel, str], list[Measurement]]


def is_recipe(row: Measurement) -> bool:
    return row.labels.get("role") == RECIPE


def by_shape(rows: Iterable[Measurement]) -> dict[tuple[Gemm, str], RowsByCandidate]:
    """Group the rows by GEMM and start, and then by kernel and schedule.

    Rows that only served to fit a device's model are left out, because they are never judged.
    """
    shapes: dict[tuple[Gemm, str], RowsByCandidate] = {}
    for row in rows:
        if row.gemm and row.labels.get("role") != CALIBRATION:
            candidates = shapes.setdefault((row.gemm, row.start), {})
            candidates.setdefault((row.kernel, row.schedule), []).append(row)
            check_candidate_count(len(candidates), MAX_CANDIDATES_WITH_TIMES)
    return shapes


def one_per_candidate(rows: Iterable[Measurement]) -> list[Measurement]:
    """Return one row for each candidate, shape by shape. Among repeats, one marked as the recipe is kept."""
    return [max(repeats, key=is_recipe) for shape in by_shape(rows).values() for repeats in shape.values()]


def check_candidate_count(count: int, most: int = MAX_CANDIDATES) -> None:
    if not 0 < count <= most:
        raise InputError(f"a shape has {count:,} candidates; it must have from 1 to {most:,}")


def _distinct_and_checked(rows: Iterable[Measurement]) -> list[Measurement]:
    """Return one row for each candidate. Raise InputError if a shape has too many candidates to time."""
    distinct = one_per_candidate(rows)
    check_candidate_count(max(map(len, by_shape(distinct).values())))
    return distinct


def case_of(row: Measurement, soc: Soc, schedules: GivenSchedules) -> GemmCase:
    """Return the case that simulates this row on the chip."""
    assert row.gemm
    try:
        schedule = schedules.get(row.schedule) or parse_schedule(row.schedule)
    except InputError as error:
        raise InputError(f"{error}. If it is a function of your own, give it as a schedule too") from None
    return GemmCase(row.gemm, soc, schedule, row.kernel)


def baseline_case(gemm: Gemm, soc: Soc, kernel: Kernel) -> GemmCase:
    """Return the case that `tune` starts from: the kernel's own tile for this type, in its own order."""
    return baseline_of(gemm, soc, None, kernel)


@dataclass(frozen=True)
class CandidatePicker:
    """Makes the rows to be timed.

    Its methods take `shapes` as rows that state a GEMM, a kernel and a start. Their schedules are ignored.

    Attributes:
        soc: The chip that makes the predictions.
        schedules: The schedules that the caller gave, if any.
        device: The device that will time the rows, or None if they will be written to a file.
        notes: A list to which a note is added for each row that the device cannot run.
        uses_device_kernel: Whether the kernel is the one that l2sim brings for the device. That kernel takes
            any order, and its recipe is pto-isa's rule.
    """

    soc: Soc
    schedules: GivenSchedules
    device: Device | None
    notes: list[str]
    uses_device_kernel: bool

    def for_shapes(self, shapes: list[Measurement], runner: Runner) -> list[Measurement]:
        """Return the candidates of each shape, among which is its recipe.

        The others are the caller's schedules, or else the device's, or else those from `telling_widths`.
        """
        recipes, rows = self._recipes(shapes), []
        for place, recipe in enumerate(recipes):
            assert recipe.gemm
            names = list(self.schedules) or (self.device.schedules() if self.device else [])
            if not names:
                kernel = self._searched_kernel(recipe)
                names = telling_widths(recipe.gemm, self.soc, kernel, recipe.start, runner)
            for name in names:
                row = replace(recipe, schedule=name)
                if cuts_k(name) and not self.device:  # The framework has another kernel for such a schedule.
                    row = replace(row, kernel=shapes[place].kernel).completed(self.soc)
                rows.append(self._row_to_time(row))
        return _distinct_and_checked(rows + recipes)

    def for_calibrate(self, shapes: list[Measurement], count: int, runner: Runner) -> list[Measurement]:
        """Return up to `count` candidates in all: those whose times would tell `calibrate` most.

        They are chosen from the caller's schedules, or else from the framework's orders. Each shape that is
        used has its recipe among them.
        """
        rows: list[Measurement] = []
        recipe_indices: list[int] = []  # For each row, this is the index of its shape's recipe in `rows`.
        for recipe in self._recipes(shapes):
            searched = replace(recipe, kernel=self._searched_kernel(recipe))
            names = list(self.schedules) or telling.orders_to_choose_from(self._case_of(searched))
            others = [replace(recipe, schedule=name, labels={}) for name in names if name != recipe.schedule]
            recipe_indices += [len(rows)] * (1 + len(others))
            rows += [recipe, *others]
        runs = [(self._case_of(row), row.start) for row in rows]
        times_us = telling.times_on_rival_boards(self.soc, runs, runner)
        return one_per_candidate(
            self._row_to_time(rows[index], RECIPE if index == recipe_indices[index] else "")
            for index in telling.most_telling(times_us, recipe_indices, count)
        )

    def from_file(self, listed: list[Measurement]) -> list[Measurement]:
        """Return the candidates that a file lists, with the caller's schedules added to each shape."""
        rows = one_per_candidate(listed)
        first_of_each_shape = {(row.gemm, row.start): row for row in reversed(rows)}.values()
        for first in first_of_each_shape:
            rows += [replace(first, schedule=name, labels={}) for name in self.schedules]
        return _distinct_and_checked(
            self._row_to_time(row, RECIPE if is_recipe(row) else "") for row in self._runnable(rows)
        )

    def for_device_fit(self, judged: list[Measurement]) -> list[Measurement]:
        """Return the rows to which the device's model will be fitted, if the device asks for any.

        No shape is both fitted to and judged, and no more shapes are fitted to than are judged.
        """
        kernel, judged_gemms = judged[0].kernel, [gemm for gemm, _ in by_shape(judged)]
        offered = self.device.calibration(kernel) if self.device else []
        unjudged = [(gemm, names) for gemm, names in offered if gemm not in judged_gemms]
        return [
            self._row_to_time(Measurement(work=gemm, kernel=kernel, schedule=name), CALIBRATION)
            for gemm, names in unjudged[: len(judged_gemms)]
            for name in names
        ]

    def _case_of(self, row: Measurement) -> GemmCase:
        return case_of(row, self.soc, self.schedules)

    def _recipes(self, shapes: list[Measurement]) -> list[Measurement]:
        """Return the recipe's row for each shape that can run."""
        recipes = []
        for row in self._runnable(shapes):
            assert row.gemm
            case = baseline_case(row.gemm, self.soc, self._searched_kernel(row))
            kernel = row.kernel if self.uses_device_kernel else case.kernel
            recipe = replace(row, work=case.gemm, kernel=kernel, schedule=str(case.schedule))
            recipes.append(self._row_to_time(recipe, RECIPE))
        # The framework may have chosen a tile or layouts that the device cannot run, so check again.
        return self._runnable(recipes)

    def _searched_kernel(self, row: Measurement) -> Kernel:
        """Return the row's kernel, in the framework whose orders are the candidates."""
        if not self.uses_device_kernel:
            return row.kernel
        return row.kernel.replace(framework=None).completed()

    def _row_to_time(self, row: Measurement, role: str = "") -> Measurement:
        """Return the row without its times, and with its schedule spelled out.

        For example, "n-group" leaves the width to the chip, and may become "n-group:width=5". The row then
        names the same order even if the chip's model is fitted afterwards.
        """
        if self.device:
            # A device's kernel stores C straight from the cube, even if it borrows another kernel's tile.
            row = replace(row, kernel=row.kernel.replace(finished_by=None))
        schedule, labels = str(self._case_of(row).plan.schedule), {"role": role}
        if self.device:
            _check_whole_depth(schedule)
        return Measurement(
            work=row.gemm, kernel=row.kernel, schedule=schedule, start=row.start, labels=labels
        )

    def _runnable(self, rows: list[Measurement]) -> list[Measurement]:
        """Return the rows that the device can run, and note the others. Raise InputError if none can run."""
        if not 0 < (count := len(by_shape(rows))) <= MAX_SHAPES:
            raise InputError(f"there are {count:,} shapes to judge; confirm takes from 1 to {MAX_SHAPES}")
        if any(row.kernel.chosen_by for row in rows):
            raise InputError(
                "kernel is cann, which chooses its own order and so has no candidates to rank; leave it "
                "out, since every run on a device times torch.matmul too"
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
                _check_whole_depth(row.schedule)
                self.device.check(row.gemm, row.kernel)
                kept.append(row)
            except InputError as error:
                reasons.append(str(error))
                self.notes.append(f"Did not run {row.gemm} with tile {row.kernel.tile}: {error}")
        if not kept:
            raise InputError(reasons[0])
        return kept


def _check_whole_depth(schedule: str) -> None:
    """Raise InputError for a schedule that cuts K, since no device kernel adds up partial sums."""
    if cuts_k(schedule):
        raise InputError(
            f"no device kernel has {schedule}; write the candidates to a file and time your own kernel"
        )


def telling_widths(gemm: Gemm, soc: Soc, kernel: Kernel, start: str, runner: Runner) -> list[str]:
    """Return about ten orders whose times would best test the model on this shape, narrowest first.

    They are the recipe's order, the predicted best, those that `tune` finds worth trying, and the order that
    each open assumption about the chip moves most. The rest are spread over the times and the widths.
    """
    ranking = tune(gemm, soc, kernel=kernel, start=start, executor=runner)
    every = list(ranking.candidates)
    # tune simulates only its finalists without the wait for another core's fetch, so rerun the leaders.
    chips = {name: chip for name, chip in open_assumptions(soc).items() if name in (DEFAULT, "no-wait")}
    baseline = baseline_case(gemm, soc, kernel)
    leaders = [baseline.with_schedule(parse_schedule(candidate.schedule)) for candidate in every[:_LEADERS]]
    block = Model(cache="block", start=start)
    results = iter(runner.require((case.on(chip), block) for case in leaders for chip in chips.values()))
    rerun = {case: {name: next(results).time_us for name in chips} for case in leaders}
    disputed = most_disputed({candidate.schedule: candidate.times_us for candidate in every})
    disputed += most_disputed({str(case.schedule): times_us for case, times_us in rerun.items()})
    wanted = [ranking.baseline, *ranking.worth_trying, every[0]]
    wanted += [candidate for candidate in every if candidate.schedule in disputed]
    chosen = {candidate.schedule: candidate for candidate in wanted}

    def novelty(candidate: Candidate) -> tuple[int, int]:
        """Return how far the candidate is from the nearest chosen one: first in time, then in width."""
        in_time = min(abs(log(candidate.time_us / other.time_us)) for other in chosen.values())
        in_width = min(abs((candidate.width or 0) - (other.width or 0)) for other in chosen.values())
        return int(in_time / TIE), in_width

    while len(chosen) < min(_USUAL_CANDIDATES, len(every)):
        farthest = max((candidate for candidate in every if candidate.schedule not in chosen), key=novelty)
        chosen[farthest.schedule] = farthest
    return sorted(chosen, key=lambda schedule: chosen[schedule].width or 0)


def most_disputed(times_us: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Return, for each assumption, the schedule whose time it moves most against the other schedules.

    The times are given as `times_us[schedule][assumption]`. An assumption that moves all the schedules alike,
    to within a tie, adds nothing to the list.
    """
    assumptions = dict.fromkeys(name for times in times_us.values() for name in times if name != DEFAULT)
    disputed = []
    for assumption in assumptions:
        shifts = {
            schedule: log(times[assumption] / times[DEFAULT])
            for schedule, times in times_us.items()
            if assumption in times
        }
        # A shift that all the candidates share says nothing about their order.
        usual = median(shifts.values())
        farthest = max(shifts, key=lambda schedule: abs(shifts[schedule] - usual))
        if abs(shifts[farthest] - usual) > TIE:
            disputed.append(farthest)
    return disputed
