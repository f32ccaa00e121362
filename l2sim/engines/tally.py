"""What an engine hands back: the counts of a launch, and a log of its steps if one is asked for."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2sim.problems import Ints
from l2sim.program.program import Table


def integer_columns(*names: str) -> np.dtype[Any]:
    return np.dtype([(name, "i8") for name in names])


# Merged reads are hits that came while their data were still in flight.
IN_SECTORS = (
    *("read_hits", "read_misses", "merged_reads", "write_hits", "write_misses"),
    *("fetched", "written_through"),
)
COUNTS = integer_columns(*IN_SECTORS, "read_bytes", "written_bytes", "read_ticks", "write_ticks")
# `transfer` and `compute` are rows of the phase's tables. A transfer's last six columns are its Service.
_TRANSFER = integer_columns(
    "core", "item", "transfer", "start_tick", "end_tick", "hits", "misses", "fetched", "written", "free_tick"
)
_STEP = integer_columns("core", "item", "compute", "mte1_start", "mte1_end", "cube_start", "cube_end")
_LENGTHS = integer_columns("transfers", "steps")

OnSlice = Callable[[int], int]
"""An engine tells it how many transfers have just been served, and hears how many to serve next."""


class Log(NamedTuple):
    """Transfers in the order served, and K steps in each core's order. A table that is full takes no more."""

    transfers: Table
    steps: Table
    lengths: Table

    @classmethod
    def with_room(cls, transfers: int = 0, steps: int = 0) -> "Log":
        return cls(np.zeros(transfers, _TRANSFER), np.zeros(steps, _STEP), np.zeros(1, _LENGTHS))

    def add(self, table: str, *row: int) -> None:
        length = self.lengths[table]
        if length[0] < len(getattr(self, table)):
            getattr(self, table)[length[0]] = row
            length += 1

    def take(self, table: str) -> Table:
        """The rows of "transfers" or "steps" so far. That table is then empty."""
        rows: Table = getattr(self, table)[: self.lengths[table][0]].copy()
        self.lengths[table] = 0
        return rows


class CoreTicks(NamedTuple):
    """By core: when its last transfer of a phase ends, and how long its pipes are busy."""

    end: Ints
    mte1: Ints
    cube: Ints
    vector: Ints  # [loads, work or stores; core]


@dataclass(frozen=True, eq=False)
class Tally:
    """The raw counts of one launch."""

    ticks: int
    core_ticks: Ints  # from the start to the core's last step
    mte1_ticks: Ints
    cube_ticks: Ints
    memory_ticks: int
    counts: Table  # [core, operand]
    written_back: Ints  # sectors, by operand
    newly_dirty: Ints  # how many more sectors are dirty at the end than at the start, by operand
    vector_ticks: Ints | int = 0  # as in CoreTicks. `counts` include the time of these loads and stores.

    @cached_property
    def by_operand(self) -> Table:
        return _summed(self.counts, axis=0)

    @cached_property
    def by_core(self) -> Table:
        return _summed(self.counts, axis=1)

    def __mul__(self, launches: int) -> "Tally":
        own = {own.name: getattr(self, own.name) * launches for own in fields(self) if own.name != "counts"}
        return Tally(**own, counts=(self.counts.view(np.int64) * launches).view(COUNTS))

    def __add__(self, later: "Tally") -> "Tally":
        """The counts of two launches in a row."""
        names = [own.name for own in fields(self) if own.name != "counts"]
        counts = _summed(np.stack([self.counts, later.counts]), axis=0)
        return Tally(**{name: getattr(self, name) + getattr(later, name) for name in names}, counts=counts)


def _summed(counts: Table, axis: int) -> Table:
    """Every column of COUNTS in one sum, which is far quicker than a sum for each."""
    sums: Table = counts[..., None].view(np.int64).sum(axis).view(COUNTS)[..., 0]
    return sums
