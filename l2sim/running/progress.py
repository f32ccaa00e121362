"""How long work reports on itself."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

Progress = Callable[[int, int], None]
"""Hears how much work is done, and how much there is. An exception from it stops the work."""

_STEPS = 100_000


def part_of(progress: Progress | None, begin: float, end: float) -> Progress | None:
    """Report one stage's progress as that part of the whole."""
    if progress is None:
        return None
    return lambda done, total: progress(round((begin + (end - begin) * done / total) * _STEPS), _STEPS)


def parts_of(progress: Progress | None, costs: Sequence[float]) -> list[Progress | None]:
    """For stages that run in turn, and take about these times."""
    ends = [0, *accumulate(costs)]
    return [part_of(progress, begin / ends[-1], end / ends[-1]) for begin, end in pairwise(ends)]
