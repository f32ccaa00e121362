"""The time of one tile on one core, in closed form: a roofline of loads against multiplies."""

from typing import NamedTuple

from l2sim.analytic.records import Rules
from l2sim.engines.compiling import Record, inlined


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
def finish_tile(core: Record, pace: Record, rules: Rules) -> None:
    """Multiply and store a tile whose loads end at `core.loaded`, and set the core's clocks for the next."""
    first = cube_start(core, pace, Misses(core.lead_misses, core.misses, core.share))
    cube_end = max(first + pace.computes, core.loaded + pace.staging + pace.last_compute)
    store_start = max(cube_end - pace.last_step * rules.unit_flag, core.store_end)
    store_ticks = pace.store + core.store_misses
    hidden = store_ticks * rules.overlap
    # With two accumulators, the next tile needs only the store before this one to have ended.
    stored = store_start + store_ticks if rules.accumulators == 1 else core.store_end
    restaged = store_start + pace.staging if rules.accumulators == 1 else cube_end
    core.accumulator_free = max(stored - hidden, restaged, cube_end)
    core.store_end = store_start + store_ticks
    core.store_ticks += store_ticks
    core.start = max(core.loaded, cube_end - pace.release - (pace.slots - 1) * pace.last_compute)
