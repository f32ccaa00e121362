"""What L2 holds when a launch begins, as the launches that ran before it."""

import re
from typing import NamedTuple

from l2sim.base.settings.values import Kind, choice

COLD_WEIGHTS = "cold-weights"
MAX_WEIGHTS = 64
_NAMED = choice("cold", "warm", "rotating", "dirty", COLD_WEIGHTS)
_INPUTS = frozenset("ab")
# Of L2's size. Under a hashed index next to nothing is lost below the first, or survives the second.
_SURELY_KEPT, _SURELY_LOST = 0.5, 2


def _read_start(value: object) -> str:
    if loop := re.fullmatch(r"weights:(\d{1,3})", str(value).strip().lower()):
        if not 1 <= int(loop[1]) <= MAX_WEIGHTS:
            raise ValueError
        return f"weights:{int(loop[1])}"
    return str(_NAMED.convert(value))


START = Kind(
    f"cold, warm, rotating, dirty, {COLD_WEIGHTS}, or weights:N with N up to {MAX_WEIGHTS}", _read_start
)


def is_loop(start: str) -> bool:
    return start.startswith("weights:")


class History(NamedTuple):
    """`launches` like the measured one ran before it. Each had its own copy of the `fresh` operands.

    If it `loops`, the measured launch has the first one's copies again.
    """

    launches: int = 0
    fresh: frozenset[str] = _INPUTS
    loops: bool = False

    @classmethod
    def of(cls, start: str, b_share: float = 0, all_share: float = 1) -> "History":
        """The shares of L2 that B and that all the tensors take save simulating a whole loop."""
        if not is_loop(start):
            named = {"warm": cls(1, frozenset()), "rotating": cls(1), COLD_WEIGHTS: cls(1, frozenset("b"))}
            return named.get(start, cls())
        copies = int(start.partition(":")[2])
        between = all_share + (copies - 1) * b_share
        if copies == 1 or between < _SURELY_KEPT:
            return cls.of("warm")
        return cls.of(COLD_WEIGHTS) if between > _SURELY_LOST else cls(copies, frozenset("b"), loops=True)

    def after_writing(self, inputs: frozenset[str]) -> "History":
        """With these inputs just written by the vector cores, and so in L2 as a launch would leave them."""
        if not inputs & self.fresh:
            return self
        if self.launches:
            return self._replace(fresh=self.fresh - inputs)
        return History(1, (self.fresh | {"c"}) - inputs)
