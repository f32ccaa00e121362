"""The versions of one chip on which a search compares its candidates.

Some of a chip's figures are not known. An *assumption* settles one of them in another way, as `--assume`
does. A *plausible board* settles them all, in a way that fits what has been measured.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from l2sim.hardware import DEFAULT, Soc, open_assumptions
from l2sim.hardware.plausible import plausible_boards

_CAPACITY_ASSUMPTIONS = (DEFAULT, "safe-capacity")


class Chips(NamedTuple):
    """The chips of a search. They all give a case the same Plan, and DEFAULT names the one that fits best.

    Attributes:
        by_name: Every chip that the other fields name.
        boards: The plausible boards, over which the goal chooses the answer.
        screening_chips: A few chips that stand in for the boards while there are still many candidates.
        assumptions: The chips on which the finalists' times are reported.
    """

    by_name: Mapping[str, Soc]
    boards: Sequence[str] = (DEFAULT,)
    screening_chips: Sequence[str] = (DEFAULT,)
    assumptions: Sequence[str] = (DEFAULT,)

    @classmethod
    def only(cls, soc: Soc) -> "Chips":
        """Return the chip just as it is given, with no other version."""
        return cls({DEFAULT: soc})

    @classmethod
    def plausible(cls, soc: Soc) -> "Chips":
        """Return the chip with all its plausible boards and open assumptions."""
        assumed = open_assumptions(soc)
        boards = {f"board {place}": board for place, board in enumerate(plausible_boards(soc)[1:], 1)}
        capacities = {board.l2_capacity for board in (soc, *boards.values())}
        screening_chips = [
            name
            for name in _CAPACITY_ASSUMPTIONS
            if name in assumed and assumed[name].l2_capacity in capacities
        ]
        return cls(assumed | boards, [DEFAULT, *boards], screening_chips, list(assumed))

    @property
    def capacity_assumptions(self) -> list[str]:
        """The assumptions about how much of L2 is usable, whether or not a plausible board has them."""
        return [name for name in self.assumptions if name in _CAPACITY_ASSUMPTIONS]

    def with_few_boards(self) -> "Chips":
        """Return these chips with a few assumptions in place of the boards, to save runs.

        The few have each capacity, and each way of waiting for a line in flight, that some board has.
        """
        mergings = {self.by_name[board].l2_merging for board in self.boards}
        waiting = [name for name in self.assumptions if name in mergings]
        return self._replace(boards=[*self.screening_chips, *waiting])
