"""What a search wants: the rules by which it draws up a short list, and then chooses from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol, TypeVar

from l2sim.hardware import DEFAULT
from l2sim.problems.kernel import drains_per_tile
from l2sim.schedules.schedule import width_of
from l2sim.search.tuning.ranking import TIE
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.tasks import TaskCase

NOISE = 0.005  # about what another seed of the model's jitter does to a time
_NEARLY_AS_FAST = 1.03

C = TypeVar("C", bound=GemmCase | TaskCase)
TimesByChip = Mapping[str, float]
Times = Mapping[C, TimesByChip]
"""Each candidate's time in microseconds, on the same chips. DEFAULT is the board that fits best."""


class Goal(Protocol):
    """The baseline is what the user has now, if that is one of the choices."""

    def shortlist(self, times: Times[C], baseline: C | None, count: int) -> list[C]: ...

    def choose(self, times: Times[C], baseline: C | None) -> C: ...


def mean_us(times_us: TimesByChip) -> float:
    return fmean(times_us.values())


def is_clearly_faster(times_us: TimesByChip, other_us: TimesByChip) -> bool:
    """On the board that fits best."""
    return times_us[DEFAULT] <= other_us[DEFAULT] * (1 - TIE)


def is_never_slower(times_us: TimesByChip, other_us: TimesByChip, slack: float = 0) -> bool:
    """The boards include every structure of the model that the data allow, so a loss on any one counts."""
    return all(time <= other_us[chip] * (1 + slack) for chip, time in times_us.items())


def beats(times_us: TimesByChip, other_us: TimesByChip) -> bool:
    """Whether it is worth a change from the other."""
    return (
        is_clearly_faster(times_us, other_us)
        and is_never_slower(times_us, other_us)
        and mean_us(times_us) < mean_us(other_us)
    )


def best_first(times: Times[C], baseline: C | None) -> list[C]:
    """By mean time, with those that clearly lose to the baseline on some board last."""

    def standing(case: C) -> tuple[bool, float]:
        loses = baseline is not None and not is_never_slower(times[case], times[baseline], TIE)
        return loses, mean_us(times[case])

    return sorted(times, key=standing)


def simplicity(case: GemmCase, baseline: GemmCase | None) -> tuple[int, ...]:
    """Fewer mechanisms come first; then rounder sides, fewer things to edit, and the narrowest band.

    That band is the farthest from overflowing L2.
    """
    kernel, own = case.kernel, baseline or case
    return (
        drains_per_tile(case.gemm, kernel, case.soc),
        kernel.split_k != 1,
        len(kernel.bypass),
        kernel.buffers,
        sum(side.bit_count() > 1 for side in (kernel.tile_m, kernel.tile_n, kernel.tile_k)),
        kernel.tile != own.kernel.tile,
        case.schedule.family != own.schedule.family,
        case.schedule != own.schedule,
        width_of(case.schedule) or 0,
    )


@dataclass(frozen=True)
class ClearWin:
    """The baseline, unless something beats it. Then the simplest of those that tie for the least mean time.

    Nothing beats the answer in turn, so a search that starts from it keeps it.
    """

    simplest: Callable[[Any, Any], Any] = simplicity

    def shortlist(self, times: Times[C], baseline: C | None, count: int) -> list[C]:
        """The baseline, the choice as things stand, the fastest on the best board, and then the best."""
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
    """The least time under the default assumption. Of equal times the first wins, which is the baseline's."""

    def shortlist(self, times: Times[C], baseline: C | None, count: int) -> list[C]:
        """`count` of the fastest, and as many of the first listed among those that come near.

        Where every width overflows L2, a fast model sees no difference between them. The line cache does:
        some of its sets still keep the narrowest bands, which a family lists first.
        """
        # Equal times are most often one order under several names.
        first_with = {own[DEFAULT]: case for case, own in reversed(list(times.items()))}
        fastest_us = sorted(first_with)[:count]
        near = [case for case, own in times.items() if own[DEFAULT] <= fastest_us[0] * _NEARLY_AS_FAST]
        chosen = {*map(first_with.__getitem__, fastest_us), *near[:count]}
        return [case for case in times if case in chosen]

    def choose(self, times: Times[C], baseline: C | None) -> C:
        return min(times, key=lambda case: times[case][DEFAULT])
