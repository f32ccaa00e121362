"""The tables that hold the state of the analytic engine's walk. Times are in ticks, and sizes in lines.

A *stream* is one operand that a phase's tiles use, and the last stream is the one that they store. A *span*
is the run of strips that one tile uses of one stream. reuse.py explains *levels*, and sharing.py who pays for
a miss.
"""

from typing import Any, NamedTuple

import numpy as np

from l2sim.engines.costs import Floats
from l2sim.problems import Ints
from l2sim.program.program import Table

NEVER = 0  # This is the level of a strip that has not been used.


def _record(**names_by_type: str) -> np.dtype[Any]:
    """Return the type of a record. For example, `i4="a b"` gives it two 32-bit integers, `a` and `b`."""
    fields = [(name, kind) for kind, names in names_by_type.items() for name in names.split()]
    return np.dtype(fields, align=True)


# USE describes a strip in the current wave: its level now and before, how many distinct spans hold it, and
# the share of it that misses.
USE = _record(i4="level old_level spans", f8="missing")
# FETCH describes a span in the current wave.
FETCH = _record(
    # `users` cores use it. The first of them has the place `leader` in the wave, and `alike` of them have
    # that core's `corner`.
    i4="level users leader corner alike",
    # It fetches `lines`, and overlapping spans fetch `borrowed` more for it. `missing` is the share of it
    # that misses, and its fetch ends at `ready`.
    f8="lines borrowed missing ready",
)
# LEVEL describes a level from which the current wave takes strips: how many lines it takes, their reuse
# distances at the start and the end of a tile, and the share that misses. `seen` is the latest level that
# took from it, and `place` its position among those taken from.
LEVEL = _record(i8="seen place", f8="taken at_start at_end missing")
OPERAND = _record(i8="period", f8="compulsory working_set")
# These say when a core may start its next tile's loads, when its last L1 slot was freed, when its accumulator
# is free, and when its last store ends.
_CLOCKS = "start freed accumulator_free store_end"
DELAYS = "load_ticks store_ticks miss_delay wait_delay memory_delay"
# These are the ticks that the core's own misses add to the current tile's lead loads, other loads and store,
# and the share of its panels that have any.
_COSTS = "lead_misses misses share store_misses"
# These say when the tile's loads would end if all hit, if the core paid only for its own misses, and if it
# paid for all of them; and when the loads do end.
_LOAD_ENDS = "hitting alone fetching loaded"
CORE = _record(i8="next item tile shape", f8=f"rank {_CLOCKS} {_COSTS} {_LOAD_ENDS} {DELAYS}")
TOTALS = "waves wave_lines memory_ticks"
# `top` is the newest level, and no level up to `cleaned` has dirty lines left. `working` cores still have
# work, and `taken` items have been started.
STATE = _record(i8="top cleaned working taken", f8=f"memory_free l2_free link_free end {TOTALS}")


class Rules(NamedTuple):
    """The settings of the chip and the kernel that the walk needs.

    Attributes:
        capacity: How many distinct lines L2 can hold.
        link_ticks_per_access: The time on the link between partitions, for each line that a core touches.
        link_ticks_per_miss: The time on that link for each line that moves to or from memory.
        waits: Whether a core waits for lines that another core is fetching.
        runs_ahead: Whether a core that waits goes on with its next loads.
        queued: Whether each item goes to the first core that is free.
        has_barrier: Whether the cores start together, once all earlier work has ended.
        store_overlap: The share of a store during which the next tile may already multiply.
    """

    capacity: float
    ways: int
    hashed: bool
    memory_ticks_per_line: float
    l2_ticks_per_byte: float
    link_ticks_per_access: float
    link_ticks_per_miss: float
    waits: bool
    runs_ahead: bool
    queued: bool
    has_barrier: bool
    accumulators: int
    unit_flag: bool
    store_overlap: float


class Walk(NamedTuple):
    """What lasts from one phase or launch to the next.

    Attributes:
        uses: A USE for each strip.
        fetches: A FETCH for each distinct span.
        tree: A Fenwick tree of the lines in each level.
        dirty: For each level, how many of the lines that it stored are still dirty.
        capacities: The sizes of other L2s whose misses are counted too.
        curve: The capacity misses of those L2s, indexed by [capacity, operand].
        wave: The cores that have work, in order of their `rank`.
        wave_strips: The strips that the current wave uses.
        wave_levels: The levels from which it takes them.
        class_tree: The same as `tree`, with a column for each class of sets. It and the next two tables count
            only the lines that crowd into some of the classes.
        class_taken: The lines taken from each level, by the level's `place`. Row 0 is what the new level
            gains.
        class_missing: The share of them that misses. Until that is known, it holds their distance at the
            start.
    """

    state: Table
    strips: Table
    uses: Table
    fetches: Table
    tree: Floats
    levels: Table
    dirty: Floats
    operands: Table
    capacities: Floats
    curve: Floats
    cores: Table
    wave: Ints
    wave_strips: Ints
    wave_levels: Ints
    class_tree: Floats
    class_taken: Floats
    class_missing: Floats


class Work(NamedTuple):
    """One phase: its items, their costs, and the counters that the walk fills in.

    Attributes:
        rotations: For each item, the share of K at which it starts. It is empty without ShuffleK.
        successors: For each item, the next on its core. The walk fills this in.
        spans: The strips that are used, indexed by [tile, stream].
        paces: A PACE for each shape of tile.
        traffic: A TRAFFIC for each [shape, stream].
        runs: How many tiles were run, indexed by [core, shape].
        misses: The lines that missed, indexed by [core, stream].
        merged: The lines that another core was fetching, likewise.
        parts: Under ShuffleK, the share of its span that a core fetches, indexed by [place in the wave,
            stream].
    """

    rules: Rules
    core_of_item: Ints
    tile_of_item: Ints
    shape_of_item: Ints
    rotations: Floats
    successors: Ints
    spans: Table
    paces: Table
    traffic: Table
    runs: Floats
    misses: Floats
    merged: Floats
    parts: Floats
