"""What an engine hands back."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from l2sim.program.program import Table
from l2sim.workload.arithmetic import Ints


class CoreTicks(NamedTuple):
    """Of one phase, by core."""

    end: Ints
    mte1: Ints
    cube: Ints


@dataclass(frozen=True, eq=False)
class Tally:
    """The raw counts of one launch."""

    ticks: int
    core_ticks: Ints  # from the start to the core's last step
    mte1_ticks: Ints
    cube_ticks: Ints
    memory_ticks: int
    counts: Table  # [core, operand]
    written_back: Ints  # lines, by operand
    newly_dirty: Ints  # how many more lines are dirty at the end than at the start, by operand
    log: Table

    def __add__(self, later: "Tally") -> "Tally":
        """The counts of two launches in a row. The log is the first one's."""
        summed = {
            own.name: getattr(self, own.name) + getattr(later, own.name)
            for own in fields(self)
            if own.name not in ("counts", "log")
        }
        counts = (self.counts.view(np.int64) + later.counts.view(np.int64)).view(self.counts.dtype)
        return Tally(**summed, counts=counts, log=self.log)
