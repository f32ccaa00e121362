"""A run as rows of the measurements file, and such rows as a verdict.

A run on a device and a file that a user filled in are judged by the same code, from the same rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from l2sim.cases.gemm import GemmCase
from l2sim.confirmation.agreement import Agreement, Trial
from l2sim.confirmation.candidates import recipe_schedule
from l2sim.confirmation.harness import Heat
from l2sim.confirmation.timings import Timing, timings_of_repeats, timings_of_rounds
from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware.presets import load_soc, preset_names, write_soc
from l2sim.hardware.soc import Soc
from l2sim.results import Result
from l2sim.running.model import Model
from l2sim.running.progress import Progress
from l2sim.running.runner import open_runner
from l2sim.schedules.bands import NGroup
from l2sim.schedules.families import parse_schedule
from l2sim.schedules.schedule import Schedule
from l2sim.settings.values import integer, number, optional
from l2sim.validation.measurements import TIME, Measurement, write_measurements
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel

MAX_CANDIDATES = 256  # of one shape
RECIPE, CALIBRATION = "recipe", "calibration"  # in the `role` column
_SHARE = optional(number(0, 1000))
_ROUNDS = optional(integer(1, 2**31))


class Problem(NamedTuple):
    """What the candidates of one ranking have in common."""

    gemm: Gemm
    start: str


class Entrant(NamedTuple):
    """What tells them apart."""

    kernel: Kernel
    schedule: str


Repeats = dict[Entrant, list[Measurement]]


def measured_rows(heat: Heat, labels: Mapping[str, object]) -> list[Measurement]:
    """One row for each candidate, with its median so far and the time of each round."""
    if not heat.rounds_us:
        return []
    rates: Sequence[float | None] = heat.l2_read_hit_rates or [None for _ in heat.cases]
    figures = {"matmul_us": median(heat.matmul_us or [0]), "core_share": heat.core_share}
    shared = {key: round(value, 3) for key, value in figures.items() if value}
    timings, repeats = timings_of_rounds(heat.rounds_us), zip(*heat.rounds_us, strict=True)
    rows = []
    for row, timing, times, rate in zip(_rows(heat), timings, repeats, rates, strict=True):
        own = {"noise": timing.noise and round(timing.noise, 4), "drift": round(timing.drift, 4)}
        each = {"rounds": len(times), "each_round_us": " ".join(f"{time:.6g}" for time in times)}
        more = {**row.labels, **own, **shared, **labels, **each}
        rows.append(replace(row, time_us=round(timing.time_us, 3), l2_read_hit_rate=rate, labels=more))
    return rows


def rows_to_fill(heat: Heat) -> list[Measurement]:
    rows = []
    for row, case in zip(_rows(heat), heat.cases, strict=True):
        schedule = case.plan.schedule
        if isinstance(schedule, NGroup) and schedule.zigzag:
            # A cell that began with the dashes would be taken for a formula.
            runner = {"width": schedule.width, "pto_isa": f"run.py --swizzle-count-n {schedule.width}"}
            row = replace(row, labels={**row.labels, **runner})
        rows.append(row)
    return rows


def _rows(heat: Heat) -> list[Measurement]:
    return [
        Measurement(
            gemm=heat.gemm,
            kernel=case.plan.kernel,
            schedule=str(case.plan.schedule),
            start=heat.start,
            labels={"role": CALIBRATION if heat.for_calibration else RECIPE * (case is heat.recipe)},
        )
        for case in heat.cases
    ]


def save_rows(path: PathLike, rows: Sequence[Measurement], soc: Soc) -> None:
    """A chip that is not just a preset is written beside the rows, so that they can be predicted again."""
    name = soc.name
    if name not in preset_names() or load_soc(name) != soc:
        beside = Path(path).with_suffix(".soc.toml")
        write_soc(beside, soc)
        name = beside.name
    write_measurements(path, [replace(row, soc=name) for row in rows])


def by_problem(rows: Sequence[Measurement]) -> dict[Problem, Repeats]:
    """The repeats of each candidate of each problem. Calibration rows are never judged."""
    found: dict[Problem, Repeats] = {}
    for row in rows:
        if row.labels.get("role") != CALIBRATION:
            repeats = found.setdefault(Problem(row.gemm, row.start), {})
            repeats.setdefault(Entrant(row.kernel, row.schedule), []).append(row)
            check_count(len(repeats))
    return found


def check_count(candidates: int) -> None:
    if not 0 < candidates <= MAX_CANDIDATES:
        raise InputError(f"a shape has {candidates:,} candidates; it must have from 1 to {MAX_CANDIDATES}")


def is_recipe(rows: Sequence[Measurement]) -> bool:
    return any(row.labels.get("role") == RECIPE for row in rows)


def timings_of(repeats: Repeats) -> dict[Entrant, Timing]:
    """For the candidates that have a time. A row's own `noise` stands if it is not repeated."""
    timed = {entrant: [row for row in rows if row.time_us] for entrant, rows in repeats.items()}
    timed = {entrant: rows for entrant, rows in timed.items() if rows}
    times_us = [[row.time_us or 0 for row in rows] for rows in timed.values()]
    timings = dict(zip(timed, timings_of_repeats(times_us) if timed else [], strict=True))
    for entrant, (row, *others) in timed.items():
        if not others:
            noise, drift = (_SHARE.parse(key, row.labels.get(key)) for key in ("noise", "drift"))
            timings[entrant] = timings[entrant]._replace(noise=noise, drift=drift or 0.0)
    return timings


@dataclass(frozen=True)
class Referee:
    """`own` has the caller's schedules by name: text in a file never runs code."""

    soc: Soc
    own: Mapping[str, Schedule]
    baseline: Sequence[Measurement]

    def case(self, gemm: Gemm, entrant: Entrant) -> GemmCase:
        try:
            schedule = self.own.get(entrant.schedule) or parse_schedule(entrant.schedule)
        except InputError as error:
            raise InputError(f"{error}. If it is a function of your own, give it as a schedule too") from None
        return GemmCase.of(gemm, self.soc, schedule, entrant.kernel)

    def agreements(
        self, rows: Sequence[Measurement], progress: Progress | None
    ) -> tuple[list[Agreement], list[str]]:
        """Those of each problem, and the model's notes."""
        problems, before = by_problem(rows), by_problem(self.baseline)
        runs = [
            (self.case(problem.gemm, entrant), Model(start=problem.start))
            for problem, repeats in problems.items()
            for entrant in repeats
        ]
        with open_runner() as runner:
            predicted = runner.require(runs, progress)
        results = iter(predicted)
        agreements = [
            self._agreement(problem, repeats, [next(results) for _ in repeats], before.get(problem, {}))
            for problem, repeats in problems.items()
        ]
        return agreements, list(dict.fromkeys(note for result in predicted for note in result.notes))

    def _agreement(
        self, problem: Problem, repeats: Repeats, results: list[Result], old: Repeats
    ) -> Agreement:
        timings, kernels = timings_of(repeats), list(dict.fromkeys(one.kernel for one in repeats))
        before = timings_of(old)
        if len(kernels) == len({one.kernel for one in old}) == 1:
            # The kernel may be the very thing that has changed since.
            before = {one._replace(kernel=kernels[0]): timing for one, timing in before.items()}
        # A fit may since have moved the recipe, so a mark in the rows comes first.
        marked = any(map(is_recipe, repeats.values()))
        recipe = None if marked else (kernels[0], recipe_schedule(problem.gemm, self.soc, kernels[0]))
        trials = [
            Trial(
                name=_name(entrant, kernels),
                schedule=entrant.schedule,
                tile=entrant.kernel.tile,
                predicted_us=result.time_us,
                predicted_l2_read_hit_rate=result.l2_read_hit_rate,
                timing=timings.get(entrant),
                rounds=_ROUNDS.parse("rounds", rows[0].labels.get("rounds")),
                measured_l2_read_hit_rate=rows[0].l2_read_hit_rate,
                is_recipe=is_recipe(rows) or (entrant.kernel, result.schedule) == recipe,
                baseline=before.get(entrant),
            )
            for (entrant, rows), result in zip(repeats.items(), results, strict=True)
        ]
        ranked = tuple(sorted(trials, key=lambda one: one.predicted_us))
        labels = next(iter(repeats.values()))[0].labels
        matmul_us = optional(TIME).parse("matmul_us", labels.get("matmul_us"))
        return Agreement(*problem, ranked, matmul_us, _SHARE.parse("core_share", labels.get("core_share")))


def _name(entrant: Entrant, kernels: Sequence[Kernel]) -> str:
    """The schedule; and if kernels compete, the tile and how else this one differs from the first."""
    if len(kernels) == 1:
        return entrant.schedule
    usual = kernels[0].replace(tile=entrant.kernel.tile).to_dict()
    differences = [
        f"{key}={Kernel.lookup(key).kind.show(value)}"
        for key, value in entrant.kernel.to_dict().items()
        if value != usual[key]
    ]
    return " ".join([entrant.kernel.tile, *differences, entrant.schedule])
