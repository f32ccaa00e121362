"""A Result keeps no log, so its pictures and its trace run its Workload again."""

from dataclasses import replace

from l2sim.base.errors import InputError
from l2sim.engines.timeline import Timeline
from l2sim.problems import Gemm
from l2sim.running import Model
from l2sim.running.results import Result
from l2sim.schedules.plan import Plan
from l2sim.workloads.chain import ChainCase
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.layers import LayersCase
from l2sim.workloads.tasks import TaskCase
from l2sim.workloads.workload import Workload


def case_of(result: object) -> Workload:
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


def gemms_of(case: Workload) -> list[Gemm]:
    """Those that are measured. Only a GEMM and a chain have any."""
    if isinstance(case, ChainCase):
        return [link.gemm for link in case.measured]
    return [case.gemm] if isinstance(case, GemmCase) else []


def work_of(result: Result) -> str:
    """What was run, for a title."""
    case = case_of(result)
    if isinstance(case, LayersCase):
        return f"{len(case.links)} operators of a model"
    return (
        str(case.work) if isinstance(case, TaskCase) else " then ".join(map(str, gemms_of(case))) or "streams"
    )


def cube_cycles_of(case: Workload) -> float:
    """That one core would need for all the useful arithmetic."""
    if isinstance(case, LayersCase):
        return sum(link.times * cube_cycles_of(link.case) for link in case.links)
    if isinstance(case, TaskCase):
        flops = case.describe().flops
        return flops and flops / 2 / case.soc.macs_per_cycle(case.work.dtype)
    return sum(gemm.flops / 2 / case.soc.macs_per_cycle(gemm.cube_dtype) for gemm in gemms_of(case))


def timeline_of(result: Result, kept: int = 0) -> tuple[Timeline, list[Plan | None]]:
    """By the event engine, whichever gave the result. With it comes the Plan of each launch."""
    case = case_of(result)
    earlier, measured, plans = case.launches(result._start)
    cycles = result.cycles
    if result.operators:  # each runs once here
        cycles *= sum(own.time_us for own in result.operators) / result.time_us
    timeline = Timeline(case.soc, result.cache or "line", case.ways, earlier, measured, cycles, kept)
    return timeline, plans
