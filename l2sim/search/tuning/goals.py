"""What a search wants: the rules by which it draws up a short list, and then chooses from it.

`tune` uses ClearWin, which changes what the user has only for a clear gain:

1. One candidate *beats* another if it is faster by TIE on the best-fitting board, faster on average over the
   plausible boards, and slower on none of them.
2. If nothing beats the baseline, the baseline is kept.
3. Otherwise the candidates that beat it, and that are within TIE of the least mean time, are tied. The answer
   is the simplest of them that no other tied candidate beats.
4. Of equally simple orders, neighbours.py prefers the one that is fastest at the values of M nearby.
   Remaining ties go to the smallest width.

A study retunes with Fastest, which is the fair way to compare chips. Its answer may lie beside a cliff, or be
fastest only if waiting for a line in flight is costly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol, TypeVar

from l2sim.hardware import DEFAULT
from l2sim.problems.kernel import drains_per_tile
from l2sim.schedules.schedule import width_of
from l2sim.schedules.tasks import Sawtooth
from l2sim.search.tuning.ranking import TIE
from l2sim.workloads.workload import Tunable

NOISE = 0.005  # Another seed of the model's jitter moves a time by about this share.
_NEARLY_AS_FAST = 1.03  # Fastest also simulates the narrowest orders within this factor of the best.

C = TypeVar("C", bound=Tunable)
TimesByChip = Mapping[str, float]
Times = Mapping[C, TimesByChip]
"""Each candidate's time in microseconds, on the same chips. DEFAULT is the board that fits best."""


class Goal(Protocol):
    """The rules of a search. `baseline` is what the user has now, if that is one of the choices."""

    def shortlist(self, times: Times[C], baseline: C | None, count: int) -> list[C]:
        """Return about `count` candidates that deserve a closer look."""

    def choose(self, times: Times[C], baseline: C | None) -> C:
        """Return the answer."""


def mean_us(times_us: TimesByChip) -> float:
    return fmean(times_us.values())


def is_clearly_faster(times_us: TimesByChip, other_us: TimesByChip) -> bool:
    """Return whether the first times are more than a tie ahead, on the board that fits best."""
    return times_us[DEFAULT] <= other_us[DEFAULT] * (1 - TIE)


def is_never_slower(times_us: TimesByChip, other_us: TimesByChip, slack: float = 0) -> bool:
    """Return whether the first times are no slower on any board, give or take the share `slack`.

    The boards include every structure of the model that the data allow, so a loss on any one counts.
    """
    return all(time <= other_us[chip] * (1 + slack) for chip, time in times_us.items())


def beats(times_us: TimesByChip, other_us: TimesByChip) -> bool:
    """Return whether a candidate with the first times is worth a change from one with the other times."""
    return (
        is_clearly_faster(times_us, other_us)
        and is_never_slower(times_us, other_us)
        and mean_us(times_us) < mean_us(other_us)
    )


def best_first(times: Times[C], baseline: C | None) -> list[C]:
    """Sort the candidates by mean time, with those that clearly lose to the baseline on some board last."""

    def standing(case: C) -> tuple[bool, float]:
        loses = baseline is not None and not is_never_slower(times[case], times[baseline], TIE)
        return loses, mean_us(times[case])

    return sorted(times, key=standing)


def simplicity(case: Tunable, baseline: Tunable | None) -> tuple[int, ...]:
    """Return a key that sorts the simpler of two tied candidates first.

    For a GEMM, simpler means, in this order: no sub-tiles, no split-K, no bypass, fewer buffers, sides that
    are powers of two, and fewer things to edit. Remaining ties go to the smallest width, which is the
    farthest from overflowing L2.
    """
    baseline, schedule = baseline or case, case.schedule
    is_other_family = schedule.family != baseline.schedule.family
    if not (case.lone_gemm and baseline.lone_gemm):
        width = width_of(schedule) or getattr(schedule, "kv_heads", None) or 0
        return isinstance(schedule, Sawtooth), schedule.queued, is_other_family, width
    kernel = case.lone_gemm.kernel
    return (
        drains_per_tile(case.lone_gemm.gemm, kernel, case.soc),
        kernel.split_k != 1,
        len(kernel.bypass),
        kernel.buffers,
        sum(side.bit_count() > 1 for side in (kernel.tile_m, kernel.tile_n, kernel.tile_k)),
        kernel.tile != baseline.lone_gemm.kernel.tile,
        is_other_family,
        schedule != baseline.schedule,
        width_of(schedule) or 0,
    )


@dataclass(frozen=True)
class ClearWin:
    """Keeps the baseline unless something beats it, and then takes the simplest of those that tie for first.

    Nothing beats the answer in turn, so a search that starts from the answer keeps it. `simplest` gives the
    sort key of a candidate, from the candidate and the baseline.
    """

    simplest: Callable[[Any, Any], Any] = simplicity

    def shortlist(self, times: Times[C], baseline: C | None, count: int) -> list[C]:
        """Return the baseline, the choice so far, the fastest on the best board, and then the next best."""
        if not times:
            return []
        leaders = [baseline, self.choose(times, baseline), min(times, key=lambda case: times[case][DEFAULT])]
        return list(dict.fromkeys(filter(None, [*leaders, *best_first(times, baseline)])))[:count]

    def choose(self, times: Times[C], baseline: C | None) -> C:
        ranked = sorted(times, key=lambda case: mean_us(times[case]))
        winners = [case for case in ranked if baseline is None or beats(times[case], times[baseline])]
        if baseline and not winners:
            return baseline
        tied = [case for case in winners if mean_us(times[case]) <= mean_us(times[winners[0]]) * (1 + TIE)]
        unbeaten = [case for case in tied if not any(beats(times[other], times[case]) for other in tied)]
        return min(unbeaten, key=lambda case: self.simplest(case, baseline))


class Fastest:
    """Takes the least time on the default chip. Of equal times the first wins, which is the baseline's."""

    def shortlist(self, times: Times[C], baseline: C | None, count: int) -> list[C]:
        """Return the `count` fastest, and also the first `count` listed among those that come near.

        Where every width overflows L2, a fast model sees no difference between them. The line cache does:
        some of its sets still keep the narrowest bands, which a family lists first.
        """
        # Equal times are most often one order under several names.
        first_with = {times_us[DEFAULT]: case for case, times_us in reversed(list(times.items()))}
        fastest_us = sorted(first_with)[:count]
        near = [
            case for case, times_us in times.items() if times_us[DEFAULT] <= fastest_us[0] * _NEARLY_AS_FAST
        ]
        chosen = {*map(first_with.__getitem__, fastest_us), *near[:count]}
        return [case for case in times if case in chosen]

    def choose(self, times: Times[C], baseline: C | None) -> C:
        return min(times, key=lambda case: times[case][DEFAULT])
