"""What is worth running on a board."""

from math import log
from statistics import median

from l2sim.cases.gemm import GemmCase
from l2sim.hardware.assumptions import DEFAULT, open_assumptions
from l2sim.hardware.soc import Soc
from l2sim.running.progress import Progress, part_of
from l2sim.running.runner import Runner
from l2sim.schedules.bands import NGroup
from l2sim.tuning.judge import BLOCK, Judge
from l2sim.tuning.ranking import TIE, Candidate
from l2sim.tuning.search import tune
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
    ranking = tune(gemm, soc, kernel=kernel, start=start, progress=part_of(progress, 0, 0.7))
    every = list(ranking.candidates)
    # tune screens for capacity, but only its finalists show the teeth that come of waiting for a fetch.
    chips = {name: chip for name, chip in open_assumptions(soc).items() if name in (DEFAULT, "no-wait")}
    leaders = [NGroup(one.width) for one in every[:_LEADERS]]
    rerun = Judge(gemm, kernel, chips, start, None).run(
        leaders, list(chips), BLOCK, part_of(progress, 0.7, 1)
    )
    disputed = {one.schedule for one in (*most_disputed(every), *most_disputed(rerun))}
    wanted = [ranking.recipe, *ranking.worth_trying, every[0], *(o for o in every if o.schedule in disputed)]
    chosen = {one.schedule: one for one in wanted}

    def novelty(one: Candidate) -> tuple[int, int]:
        """How far it is from all that are chosen: first in time, then in width."""
        in_time = min(abs(log(one.time_us / other.time_us)) for other in chosen.values())
        return int(in_time / TIE), min(
            abs((one.width or 0) - (other.width or 0)) for other in chosen.values()
        )

    while len(chosen) < min(WIDTHS, len(every)):
        farthest = max((one for one in every if one.schedule not in chosen), key=novelty)
        chosen[farthest.schedule] = farthest
    return [one.schedule for one in sorted(chosen.values(), key=lambda one: one.width or 0)]


def most_disputed(candidates: list[Candidate]) -> list[Candidate]:
    """For each assumption, the candidate that it moves most against the others."""
    disputed = []
    for name in dict.fromkeys(name for one in candidates for name in one.times_us if name != DEFAULT):
        shifts = [(log(one.times_us[name] / one.time_us), one) for one in candidates if name in one.times_us]
        # What moves every candidate alike says nothing about their order.
        usual = median(shift for shift, _ in shifts)
        shift, one = max(((abs(shift - usual), one) for shift, one in shifts), key=lambda pair: pair[0])
        disputed += [one] * (shift > TIE)
    return disputed
