"""The fastest schedule on one chip. A study asks at every point, so this does far less than `tune`."""

from collections.abc import Sequence

from l2sim.cases import Case, analytic_limits
from l2sim.results import Result
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.simulation import Progress, estimate, run_case
from l2sim.tuning.search import list_schedules

CONTENDERS = 8
FINALISTS = 2


def fastest(
    own: Case, families: Sequence[str], engine: str, cache: str, start: str, progress: Progress | None
) -> Result:
    """Each model passes its best on to a slower one. The case's own schedule always runs, and wins ties."""
    gemm, kernel, soc = own.plan.gemm, own.plan.kernel, own.soc

    def case(schedule: Schedule) -> Case:
        if progress:
            progress(0, 1)
        return Case.of(gemm, soc, schedule, kernel)

    def best(schedules: list[Schedule], times_us: Sequence[float], count: int) -> list[Schedule]:
        # Equal times mean one order under two names.
        by_time = dict(reversed(list(zip(times_us, schedules, strict=True))))
        return [by_time[time_us] for time_us in sorted(by_time)[:count]]

    schedules = list(list_schedules(families, Grid.largest(gemm, kernel, soc)).values())
    if engine == "analytic" or not analytic_limits(soc):
        times_us = [one.time_us for one in estimate(map(case, schedules), start)]
        schedules = best(schedules, times_us, 1 if engine == "analytic" else CONTENDERS)
    if len(schedules) > FINALISTS:
        times_us = [run_case(case(one), "event", "block", start, progress).time_us for one in schedules]
        schedules = best(schedules, times_us, FINALISTS)
    finalists = [own, *(case(one) for one in schedules if one != own.plan.schedule)]
    return min(
        (run_case(one, engine, cache, start, progress) for one in finalists), key=lambda one: one.time_us
    )
