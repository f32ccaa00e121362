"""The state of the compiled walk. Times are in ticks, and sizes in lines."""

from typing import Any, NamedTuple

import numpy as np

from l2sim.engines.costs import Floats
from l2sim.problems import Ints
from l2sim.program.program import Table

NEVER = 0  # the level of a strip that has not been used


def _record(**names_by_type: str) -> np.dtype[Any]:
    fields = [(name, kind) for kind, names in names_by_type.items() for name in names.split()]
    return np.dtype(fields, align=True)


# Of a strip in the current wave: the distinct spans that hold it, and the share of it that misses.
USE = _record(i4="level old_level spans", f8="missing")
# Of a span in the current wave.
FETCH = _record(
    # The cores that use it; the first one's place in the wave and `corner`; and the users with that corner.
    i4="level users leader corner alike",
    # The lines that it fetches, those that overlapping spans fetch for it, and the share of it that misses;
    # and when its fetch ends.
    f8="lines borrowed missing ready",
)
# Of a level that the current wave takes strips from: their size, their reuse distances, and what misses.
LEVEL = _record(i8="seen place", f8="taken at_start at_end missing")
OPERAND = _record(i8="period", f8="compulsory working_set")
CLOCKS = "start freed accumulator_free store_end"
DELAYS = "load_ticks store_ticks miss_delay wait_delay memory_delay"
# Of the current tile: what its own misses add, and the share of its panels that have any.
_COSTS = "lead_misses misses share store_misses"
# When its loads would end with no misses, with its own, with all, and in fact.
_LOAD_ENDS = "hitting alone fetching loaded"
CORE = _record(i8="next item tile shape", f8=f"rank {CLOCKS} {_COSTS} {_LOAD_ENDS} {DELAYS}")
TOTALS = "waves wave_lines memory_ticks"
STATE = _record(i8="top cleaned working taken", f8=f"memory_free l2_free link_free end {TOTALS}")


class Rules(NamedTuple):
    capacity: float
    ways: int
    hashed: bool
    ticks_per_line: float  # of memory
    l2_per_byte: float  # ticks
    link_per_access: float  # ticks between partitions, for each line that a core touches
    link_per_miss: float  # and for each that crosses memory
    waits: bool  # for lines that another core is fetching
    runs_ahead: bool  # a core that waits goes on with its next loads
    queued: bool
    accumulators: int
    unit_flag: bool
    overlap: float  # of a store with the next tile


class Walk(NamedTuple):
    """What lasts from one phase or launch to the next."""

    state: Table
    strips: Table
    uses: Table  # by strip
    fetches: Table  # by the number of a span
    tree: Floats
    levels: Table
    dirty: Floats  # by level: the lines that it made dirty
    operands: Table
    capacities: Floats  # of other L2s
    curve: Floats  # [capacity, operand]: capacity misses
    cores: Table
    wave: Ints  # the cores with work, in order of `rank`
    wave_strips: Ints
    wave_levels: Ints
    # Each has a column for each class of sets, and counts only the lines that crowd into some classes.
    class_tree: Floats
    class_taken: Floats  # by a level's place in the wave. Row 0 is what the new level gains.
    class_missing: Floats  # likewise; until the share that misses is known, the distance at the start


class Work(NamedTuple):
    """One phase. A stream is one operand that its tiles use; the last is the one stored."""

    rules: Rules
    core_of_item: Ints
    tile_of_item: Ints
    shape_of_item: Ints
    rotations: Floats  # by item, the share of K at which it starts; empty without ShuffleK
    successors: Ints  # by item, the next on its core; the walk fills it in
    spans: Table
    paces: Table
    flows: Table
    runs: Floats  # [core, shape]
    misses: Floats  # [core, stream]
    merged: Floats  # likewise
    parts: Floats  # [place in the wave, stream]: under ShuffleK, the share of its span that a core fetches
