"""What a search wants: the rules by which it draws up a short list, and then chooses from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from l2sim.cases.gemm import GemmCase
from l2sim.hardware import DEFAULT
from l2sim.tuning.ranking import TIE
from l2sim.workload.kernel import drains_per_tile

NOISE = 0.005  # about what another seed of the model's jitter does to a time
_NEARLY_AS_FAST = 1.03

Times = Mapping[GemmCase, Mapping[str, float]]
"""Each candidate's time in microseconds, under the same assumptions about the chip."""


class Goal(Protocol):
    """The baseline is what the user has now, if that is one of the choices."""

    def shortlist(self, times: Times, baseline: GemmCase | None, count: int) -> list[GemmCase]: ...

    def choose(self, times: Times, baseline: GemmCase | None) -> GemmCase: ...


def worst_losses(times: Times) -> dict[GemmCase, float]:
    """For each candidate, the most that it loses to the best of them under any one assumption."""
    best_us = {name: min(own[name] for own in times.values()) for name in next(iter(times.values()), ())}
    return {case: max(own[name] / best_us[name] for name in best_us) - 1 for case, own in times.items()}


def _is_safe(case: GemmCase, times: Times, baseline: GemmCase | None) -> bool:
    """Whether it at least ties with the baseline under every assumption."""
    return baseline is None or all(
        times[case][name] <= time_us * (1 + TIE) for name, time_us in times[baseline].items()
    )


def safest_first(times: Times, baseline: GemmCase | None) -> list[GemmCase]:
    """By worst loss, with those that anywhere lose to the baseline last."""
    losses = worst_losses(times)
    return sorted(
        times, key=lambda case: (not _is_safe(case, times, baseline), losses[case], times[case][DEFAULT])
    )


def _kernel_complexity(case: GemmCase, baseline: GemmCase | None) -> tuple[int, ...]:
    """Fewer mechanisms are simpler; then rounder sides, and fewer things to edit."""
    kernel, own = case.kernel, baseline or case
    return (
        drains_per_tile(case.gemm, kernel, case.soc),
        kernel.split_k != 1,
        len(kernel.bypass),
        kernel.buffers,
        sum(side.bit_count() > 1 for side in (kernel.tile_m, kernel.tile_n, kernel.tile_k)),
        (kernel.tile != own.kernel.tile) + (case.schedule != own.schedule),
    )


@dataclass(frozen=True)
class Safest:
    """The least worst loss over the assumptions; of those within `tie` of it, the least complex.

    The baseline stays unless that is clearly better, and nowhere clearly worse.
    """

    tie: float = NOISE
    complexity: Callable[[GemmCase, GemmCase | None], Any] = _kernel_complexity

    def shortlist(self, times: Times, baseline: GemmCase | None, count: int) -> list[GemmCase]:
        """The baseline, the fastest under each assumption, and then the safest of the rest."""
        assumptions = next(iter(times.values()), ())
        winners = [min(times, key=lambda case: times[case][name]) for name in assumptions]
        return list(dict.fromkeys(filter(None, [baseline, *winners, *safest_first(times, baseline)])))[:count]

    def choose(self, times: Times, baseline: GemmCase | None) -> GemmCase:
        losses = worst_losses(times)
        safe = [case for case in safest_first(times, baseline) if _is_safe(case, times, baseline)]
        if baseline and losses[baseline] <= losses[safe[0]] + TIE:
            return baseline
        tied = [case for case in safe if losses[case] <= losses[safe[0]] + self.tie]
        return min(tied, key=lambda case: self.complexity(case, baseline))


class Fastest:
    """The least time under the default assumption. Of equal times the first wins, which is the baseline's."""

    def shortlist(self, times: Times, baseline: GemmCase | None, count: int) -> list[GemmCase]:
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

    def choose(self, times: Times, baseline: GemmCase | None) -> GemmCase:
        return min(times, key=lambda case: times[case][DEFAULT])
