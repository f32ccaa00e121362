"""Running a Result's case again. A Result keeps no log, so its pictures and its traces need another run."""

from dataclasses import replace

from l2sim.base.errors import InputError
from l2sim.engines.timeline import Timeline
from l2sim.running import Model
from l2sim.running.results import Result
from l2sim.schedules.plan import Plan
from l2sim.workloads.sequence_case import LinkCase
from l2sim.workloads.workload import Workload


def case_of(result: object) -> Workload:
    """Return a copy of the case behind a Result, so that the Result does not come to hold its Plans."""
    if not isinstance(result, Result) or result._case is None:
        raise InputError("result must come from `simulate`, `simulate_chain` or `replay`, to be run again")
    return result._case.on(result._case.soc)


def whole_chain(links: list[Result]) -> Result:
    """Return one Result for the list that `simulate_chain` gave."""
    cases = [case_of(link) for link in links]
    if cases:
        chain, start = cases[0].whole, links[0]._start
        expected = [(LinkCase(chain, place), start) for place in range(len(chain.links))]
        if [(case, link._start) for case, link in zip(cases, links, strict=True)] == expected:
            # The list has each link's figures already, so its first picture is of L2 and not of their shares.
            return replace(Model(start=start).run(chain), operators=()) if links[1:] else links[0]
    raise InputError("a list of results must be all that one `simulate_chain` returned; or give one of them")


def work_of(result: Result) -> str:
    """Say what was run, for a title."""
    return str(case_of(result))


def timeline_of(result: Result, kept: int = 0) -> tuple[Timeline, list[Plan | None]]:
    """Return the event engine's log of the run, whichever engine gave the result, and each launch's Plan."""
    case = case_of(result)
    earlier, measured, plans = case.launches(result._start)
    cycles = result.cycles
    if result.operators:  # Each operator runs once here, whatever its count.
        cycles *= sum(operator.time_us for operator in result.operators) / result.time_us
    timeline = Timeline(case.soc, result.cache or "line", case.ways, earlier, measured, cycles, kept)
    return timeline, plans
