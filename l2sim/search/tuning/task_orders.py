"""The search over the orders of attention's tasks, or of a user's own kernel's items.

The analytic engine models neither, so the event engine screens too, with the block cache where it can.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from l2sim.hardware import DEFAULT
from l2sim.running import Model, Runner
from l2sim.running.results import Result
from l2sim.schedules.bands import NGroup, RowMajor
from l2sim.schedules.schedule import width_of
from l2sim.schedules.spmd import Spmd
from l2sim.schedules.tasks import Sawtooth
from l2sim.search.tuning.causes import cause_of
from l2sim.search.tuning.flags import schedule_flags
from l2sim.search.tuning.goals import ClearWin, Fastest, Times
from l2sim.search.tuning.headroom import FREE_MISSES
from l2sim.search.tuning.ranking import Candidate, Ranking
from l2sim.search.tuning.search import Chips, Effort, Search
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.tasks import TaskCase

_EFFORT = Effort(finalists=3)
_BY_BLOCKS = (
    "The analytic engine does not model attention, so every order ran on the event engine's block cache."
)


@dataclass(frozen=True)
class _Orders:
    """The work's candidates, and then the refinements of the best of them."""

    baseline: TaskCase
    wanted: Schedules

    def finalists(self, search: Search[TaskCase]) -> Sequence[TaskCase]:
        def leaders(times: Times[TaskCase]) -> list[TaskCase]:
            return search.goal.shortlist(times, search.baseline, search.effort.finalists)

        times = dict(search.score(self.baseline.candidates(self.wanted), [DEFAULT], search.model))
        refined = [refinement for case in leaders(times) for refinement in case.refinements(self.wanted)]
        return leaders(times | dict(search.score(refined, [DEFAULT], search.model)))


def _searching_model(case: TaskCase, model: Model) -> Model:
    return replace(model, engine="event" if model.is_analytic else model.engine, cache=case.search_cache)


def _simplicity(case: TaskCase, baseline: TaskCase | None) -> tuple[int, ...]:
    """Fewer mechanisms come first, then the baseline's family, and then the fewest columns at a time."""
    schedule = case.schedule
    is_other = baseline is not None and schedule.family != baseline.schedule.family
    width = width_of(schedule) or getattr(schedule, "kv_heads", None) or 0
    return isinstance(schedule, Sawtooth), schedule.queued, is_other, width


def _spelt_out(case: TaskCase) -> TaskCase:
    return case.with_schedule(case.on(case.soc).plan.schedule)


def fastest_order(
    own: TaskCase, families: Schedules, model: Model, runner: Runner
) -> tuple[TaskCase, Result]:
    """On one chip, for a study."""
    own, model = _spelt_out(own), _searching_model(own, model)
    search = Search(runner, model, Chips.only(own.soc), Fastest(), _EFFORT, own)
    best = search.best(_Orders(own, families)) or own
    return best, search.result(best)


def rank_orders(runner: Runner, own: TaskCase, wanted: Schedules, model: Model) -> Ranking:
    baseline, model, chips = _spelt_out(own), _searching_model(own, model), Chips.plausible(own.soc)
    search = Search(runner, model, chips, ClearWin(_simplicity), _EFFORT, baseline, rough=model)
    best = search.best(_Orders(baseline, wanted)) or baseline
    shown, recipe = list(search.scores), baseline.with_schedule(NGroup(baseline.grid.columns_that_fit))
    usual = {str(family.family): _spelt_out(baseline.with_schedule(family())) for family in (RowMajor, Spmd)}
    search.score([best, baseline], chips.assumptions, model)
    search.score([recipe, *usual.values()], [DEFAULT], model)
    candidates = {case: _candidate(search, case) for case in [*shown, recipe]}
    floor_us = min(
        _floor_us(runner, baseline, model), *(candidate.time_us for candidate in candidates.values())
    )
    answer, cause = candidates[best], cause_of(search, best)
    by_blocks = [_BY_BLOCKS] if answer.model == "block" else []
    return Ranking(
        recommended=answer,
        baseline=candidates[baseline],
        recipe=candidates[recipe],
        candidates=tuple(sorted(map(candidates.__getitem__, shown), key=lambda candidate: candidate.time_us)),
        baselines={name: search.result(case) for name, case in usual.items()},
        cliffs={},
        board_gains=search.board_gains(best),
        headroom=1 - floor_us / candidates[baseline].time_us,
        cause=cause,
        notes=(*answer.result.notes, *by_blocks),
    )


def _floor_us(runner: Runner, case: TaskCase, model: Model) -> float:
    """The cores' own work, shared out evenly, on a chip whose misses cost nothing."""
    (result,) = runner.require([(case.on(case.soc.replace(**FREE_MISSES)), model)])
    times_us = [core.time_us for core in result.cores]
    return result.time_us - max(times_us) + sum(times_us) / min(case.soc.cores, result.tiles)


def _candidate(search: Search[TaskCase], case: TaskCase) -> Candidate:
    result, flags = search.result(case), schedule_flags(case.schedule)
    kernel: Any = getattr(case.work, "kernel", case.work)
    return Candidate(
        schedule=str(case.schedule),
        width=width_of(case.schedule),
        paste=flags,
        model=str(result.cache),
        times_us=search.scores[case].times_us,
        result=result,
        finalist=case in search.finalists,
        flags=flags,
        kernel=kernel,
        paste_tile="",
        why_not_buildable="",
    )
