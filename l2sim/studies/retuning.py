"""The fastest schedule on one chip. A study asks at every point, so this does far less than `tune`."""

from collections.abc import Sequence

from l2sim.cases.gemm import Case, analytic_limits
from l2sim.results import Totals
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.simulation import Progress, estimate, run_for_totals
from l2sim.tuning.search import list_schedules

_FASTEST = 3
_NARROWEST = 3
_NEARLY_AS_FAST = 1.03


def fastest(
    own: Case, families: Sequence[str], engine: str, cache: str, start: str, progress: Progress | None
) -> Totals:
    """A fast model screens, and `engine` settles a few. The case's own schedule is one, and wins ties."""
    gemm, kernel, soc = own.plan.gemm, own.plan.kernel, own.soc

    def case(schedule: Schedule) -> Case:
        if progress:
            progress(0, 1)
        return Case.of(gemm, soc, schedule, kernel)

    schedules = list(list_schedules(families, Grid.largest(gemm, kernel, soc)).values())
    if engine != "analytic" and analytic_limits(soc):
        times_us = [run_for_totals(case(one), "event", "block", start, progress).time_us for one in schedules]
    else:
        times_us = [one.time_us for one in estimate(map(case, schedules), start)]
    places = [times_us.index(min(times_us))] if engine == "analytic" else _finalists(times_us)
    cases = [own, *(case(schedules[place]) for place in places if schedules[place] != own.plan.schedule)]
    settled = (run_for_totals(one, engine, cache, start, progress) for one in cases)
    return min(settled, key=lambda one: one.time_us)


def _finalists(times_us: list[float]) -> list[int]:
    """The places of the fastest, and of the first listed among those that come near.

    Where every width overflows L2, a fast model sees no difference between them. The line cache does:
    some of its sets still keep the narrowest bands, which a family lists first.
    """
    limit_us = min(times_us) * _NEARLY_AS_FAST
    near = [place for place, time_us in enumerate(times_us) if time_us <= limit_us]
    # Equal times are most often one order under several names.
    best = [times_us.index(time_us) for time_us in sorted(set(times_us))[:_FASTEST]]
    return sorted({*best, *near[:_NARROWEST]})
