"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Hears how much work is done, and how much there is. An exception from it stops the work."""

_STEPS = 1000


def part_of(progress: Progress | None, begin: float, end: float) -> Progress | None:
    """Report one stage's progress as that part of the whole."""
    if progress is None:
        return None
    return lambda done, total: progress(round((begin + (end - begin) * done / total) * _STEPS), _STEPS)
