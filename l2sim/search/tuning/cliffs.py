"""Finds the cliff: the width from which a band's strips no longer stay in L2, so that the time jumps.

A band of columns keeps strips of B in L2, and a band of rows keeps strips of A. The cliff is the first width
that fetches twice as much of that operand from memory as the leanest width does, and is wider than that one.
"""

from l2sim.running import Model
from l2sim.schedules.bands import NGroup, Triton
from l2sim.search.tuning.search import Search
from l2sim.workloads.workload import Tunable

_CLIFF_TRAFFIC = 2
_CLIFF_REACH = 3  # How many widths are simulated, from the cliff that the screen found, to confirm it.


def cliff_widths(search: Search[Tunable], screening_model: Model) -> dict[str, int | None]:
    """Return the cliff under each assumption about L2's capacity, or None where no width overflows.

    The result is empty unless the search tried several widths of n-group, or else of triton.
    """
    cases = [(case.schedule, case) for case in search.scores]
    widths = {order.width or 0: case for order, case in cases if isinstance(order, NGroup) and order.zigzag}
    if len(widths) < 2:
        widths = {order.width: case for order, case in cases if isinstance(order, Triton)}
    if len(widths) < 2:
        return {}
    cliffs = {
        name: _Cliff(search, widths, name, screening_model) for name in search.chips.capacity_assumptions
    }
    # These runs are made together, so that the workers share them.
    search.results([run for cliff in cliffs.values() for run in cliff.first_runs], search.model)
    return {name: cliff.width() for name, cliff in cliffs.items()}


class _Cliff:
    """The cliff under one assumption. The screen finds it roughly, and the finalists' model confirms it."""

    def __init__(
        self, search: Search[Tunable], widths: dict[int, Tunable], assumption: str, screening_model: Model
    ) -> None:
        self._search, self._widths = search, sorted(widths)
        self._runs = [(widths[width], assumption) for width in self._widths]
        self._operand = "B" if isinstance(self._runs[0][0].schedule, NGroup) else "A"
        traffic = [result.operands[self._operand] for result in search.results(self._runs, screening_model)]
        read_bytes = [operand.memory_read_bytes for operand in traffic]
        self._leanest = read_bytes.index(min(read_bytes))
        self._limit_bytes = _CLIFF_TRAFFIC * max(min(read_bytes), traffic[0].distinct_bytes or 0)
        over = (
            place for place in range(self._leanest, len(widths)) if read_bytes[place] >= self._limit_bytes
        )
        self._screened = next(over, None)

    @property
    def first_runs(self) -> list[tuple[Tunable, str]]:
        """The runs that `width` needs if the screen was right."""
        place = self._screened
        return [] if place is None else self._runs[max(place - 1, self._leanest + 1) : place + 1]

    def width(self) -> int | None:
        if (place := self._screened) is None:
            return None
        # Conflicts in the sets can move the cliff by a width or two, which only the finalists' model sees.
        while place - 1 > self._leanest and self._overflows(place - 1):
            place -= 1
        nearby = range(place, min(place + _CLIFF_REACH, len(self._widths)))
        return self._widths[next(filter(self._overflows, nearby), place)] or None

    def _overflows(self, place: int) -> bool:
        (result,) = self._search.results([self._runs[place]], self._search.model)
        return result.operands[self._operand].memory_read_bytes >= self._limit_bytes
