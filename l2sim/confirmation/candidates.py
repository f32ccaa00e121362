"""What is worth running on a board."""

from collections.abc import Mapping
from math import log
from statistics import median

from l2sim.cases.gemm import GemmCase
from l2sim.hardware.assumptions import DEFAULT, open_assumptions
from l2sim.hardware.soc import Soc
from l2sim.running.model import Model
from l2sim.running.progress import Progress, part_of
from l2sim.running.runner import Runner
from l2sim.schedules.bands import NGroup
from l2sim.tuning.goals import Safest
from l2sim.tuning.ranking import TIE, Candidate
from l2sim.tuning.search import Search
from l2sim.tuning.widths import THOROUGH, rank_schedules
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel

WIDTHS = 10
_LEADERS = 24
# M, N and K of the presets of pto-isa's runner.
UPSTREAM_SHAPES = (
    (512, 1536, 2048),
    (2048, 1024, 2048),
    (3072, 3072, 3072),
    (4096, 4096, 4096),
    (6144, 6144, 6144),
    (5632, 1536, 6144),
    (8192, 4096, 4096),
    (16384, 4096, 4096),
    (4096, 16384, 16384),
)


def upstream_shapes() -> list[Gemm]:
    return [Gemm(m=m, n=n, k=k) for m, n, k in UPSTREAM_SHAPES]


def recipe_schedule(gemm: Gemm, soc: Soc, kernel: Kernel) -> str:
    return str(GemmCase.of(gemm, soc, NGroup(), kernel).plan.schedule)


def telling_widths(
    gemm: Gemm, soc: Soc, kernel: Kernel, start: str, progress: Progress | None, runner: Runner | None = None
) -> list[str]:
    """The recipe's, those that `tune` would try, those that part its assumptions, and a spread of others."""
    runner, model = runner or Runner(), Model(start=start)
    ranking = rank_schedules(runner, gemm, soc, NGroup.family, kernel, model, part_of(progress, 0, 0.7))
    every = list(ranking.candidates)
    # tune screens for capacity, but only its finalists show the teeth that come of waiting for a fetch.
    chips = {name: chip for name, chip in open_assumptions(soc).items() if name in (DEFAULT, "no-wait")}
    leaders = [GemmCase(gemm, soc, NGroup(candidate.width), kernel) for candidate in every[:_LEADERS]]
    block = Model(cache="block", start=start)
    search = Search(runner, block, chips, Safest(), THOROUGH, None)
    rerun = search.times(leaders, list(chips), block, part_of(progress, 0.7, 1))
    disputed = most_disputed({candidate.schedule: candidate.times_us for candidate in every})
    disputed += most_disputed({str(case.schedule): times_us for case, times_us in rerun.items()})
    wanted = [ranking.recipe, *ranking.worth_trying, every[0]]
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
