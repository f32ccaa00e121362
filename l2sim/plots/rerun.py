"""A Result keeps no log, so its pictures and its trace run its Case again."""

from dataclasses import replace

from l2sim.cases.case import Case
from l2sim.cases.chain import ChainCase
from l2sim.cases.gemm import GemmCase
from l2sim.engines.timeline import Timeline
from l2sim.errors import InputError
from l2sim.results import Result
from l2sim.running import Model
from l2sim.schedules.plan import Plan
from l2sim.workload import Gemm


def case_of(result: object) -> Case:
    """A copy, so that the Result does not come to hold the Plans that are made from it."""
    if not isinstance(result, Result) or result._case is None:
        raise InputError("result must come from `simulate`, `simulate_chain` or `replay`, to be run again")
    return result._case.on(result._case.soc)


def whole_chain(links: list[Result]) -> Result:
    """One Result for the list that `simulate_chain` returned."""
    cases = [case_of(link) for link in links]
    if cases and isinstance(chain := cases[0], ChainCase):
        expected = [(replace(chain, focus=link), links[0]._start) for link in range(len(chain.links))]
        if [(link._case, link._start) for link in links] == expected:
            return Model(start=links[0]._start).run(replace(chain, focus=None)) if links[1:] else links[0]
    raise InputError("a list of results must be all that one `simulate_chain` returned; or give one of them")


def gemms_of(case: Case) -> list[Gemm]:
    """Those that are measured. Streams have none."""
    if isinstance(case, ChainCase):
        return [link.gemm for link in (case.links if case.focus is None else [case.links[case.focus]])]
    return [case.gemm] if isinstance(case, GemmCase) else []


def work_of(result: Result) -> str:
    """What was run, for a title."""
    return " then ".join(map(str, gemms_of(case_of(result)))) or "streams"


def timeline_of(result: Result, kept: int = 0) -> tuple[Timeline, list[Plan | None]]:
    """By the event engine, whichever gave the result. With it comes the Plan of each launch."""
    case = case_of(result)
    earlier, measured, plans = case.launches(result._start)
    timeline = Timeline(case.soc, result.cache or "line", case.ways, earlier, measured, result.cycles, kept)
    return timeline, plans
