"""The time of one tile on one core, in closed form: a roofline of loads against multiplies."""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, inlined

CORE = np.dtype(
    [
        *((name, "i8") for name in ("next", "end", "item", "shape")),
        # The next tile's loads may start, and its multiplies; the last tile's multiplies and store end.
        *((name, "f8") for name in ("start", "accumulator_free", "cube_end", "store_end")),
        *((name, "f8") for name in ("load_ticks", "store_ticks", "miss_delay", "wait_delay", "memory_delay")),
    ]
)


class Misses(NamedTuple):
    """What a tile's misses add to its loads, and the share of its panels over which they fall."""

    lead_ticks: float
    ticks: float
    share: float


@inlined
def cube_start(core: Record, pace: Record, misses: Misses) -> float:
    first_load = (pace.loads + misses.ticks) / pace.panels
    ready: float = core.start + pace.lead + misses.lead_ticks + first_load + pace.staging
    return max(ready, core.accumulator_free)


@inlined
def load_end(core: Record, pace: Record, misses: Misses) -> float:
    """When the tile's last panel is in L1, if no other core holds it up."""
    each = 1 / pace.panels
    hit, compute = pace.loads * each, pace.computes * each
    missing = hit + misses.ticks * each / misses.share
    period = misses.share * _period(pace, missing, compute) + (1 - misses.share) * _period(pace, hit, compute)
    load = hit + misses.ticks * each
    end: float = core.start + pace.lead + misses.lead_ticks + pace.loads + misses.ticks
    if pace.panels > pace.slots:
        # The first load that needs a slot to be freed waits for the first multiply.
        freed = cube_start(core, pace, misses) + compute - pace.release
        end = max(end, freed + (pace.panels - pace.slots - 1) * period + load)
        end = max(end, core.start + pace.lead + misses.lead_ticks + (pace.panels - pace.slots) * period)
    return end


@inlined
def _period(pace: Record, load: float, compute: float) -> float:
    """From one panel to the next. A slot is held from the start of its load until MTE1 has emptied it."""
    held: float = load + compute - pace.release + pace.staging * (pace.slots > 1)
    return max(load, compute, held / pace.slots)


@inlined
def finish_tile(
    core: Record, pace: Record, rules: Record, misses: Misses, loaded: float, store_ticks: float
) -> None:
    """Multiply and store a tile whose loads end at `loaded`."""
    cube_end = max(cube_start(core, pace, misses) + pace.computes, loaded + pace.staging + pace.last_compute)
    store_start = max(cube_end - pace.release * rules.unit_flag / 2, core.store_end)
    blocked = store_ticks * (1 - rules.overlap)
    if rules.accumulators == 1:
        core.accumulator_free = max(store_start + blocked, cube_end + pace.staging * (1 - rules.unit_flag))
    else:
        core.accumulator_free = max(core.store_end - store_ticks + blocked, cube_end)
    core.cube_end, core.store_end = cube_end, store_start + store_ticks
    core.store_ticks += store_ticks
    ahead = (pace.slots - 1) * pace.computes / pace.panels
    core.start = max(loaded, cube_end - pace.release - ahead)
