"""The time of one tile on one core, in closed form: a roofline of loads against multiplies.

The event engines take every K step in turn, and avoiding that is this engine's purpose, so their timing
cannot be reused here. tests/test_analytic.py holds the two together.
"""

from typing import NamedTuple

from l2sim.analytic.records import Rules
from l2sim.engines.compiling import Record, inlined


class Misses(NamedTuple):
    """What misses add to a tile's lead loads and to its others, and the share of its panels that miss."""

    lead_ticks: float
    ticks: float
    share: float


@inlined
def load_end(core: Record, pace: Record, misses: Misses) -> float:
    """When the tile's last panel is in L1, if no other core holds it up."""
    began: float = core.start + pace.lead + misses.lead_ticks
    if pace.panels <= pace.slots:
        return began + core.hit_ticks + misses.ticks  # type: ignore[no-any-return]
    hit, compute = core.hit_ticks * pace.per_panel, pace.computes * pace.per_panel
    missing = misses.ticks * pace.per_panel
    period = _period(pace, hit, compute, 0.0, 1 - misses.share) + _period(
        pace, hit, compute, missing, misses.share
    )
    # The first load that needs a slot to be freed waits for the first multiply.
    freed = _cube_start(core, pace, misses) + compute - pace.release
    last_load = (core.hit_ticks + misses.ticks) * pace.last_panel
    paced: float = freed + (pace.panels - pace.slots - 1) * period + last_load
    return max(paced, began + core.hit_ticks + misses.ticks)


@inlined
def _period(pace: Record, hit: float, compute: float, missing: float, share: float) -> float:
    """The time from one panel to the next, times the share of the panels that go at this pace.

    A slot is held from the start of its load until MTE1 has emptied it.
    """
    load = hit * share + missing
    held: float = load + (compute - pace.release + pace.staging * (pace.slots > 1)) * share
    return max(load, compute * share, held * pace.per_slot)


@inlined
def _cube_start(core: Record, pace: Record, misses: Misses) -> float:
    first_load = (core.hit_ticks + misses.ticks) * pace.per_panel
    ready: float = core.start + pace.lead + misses.lead_ticks + first_load + pace.staging
    return max(ready, core.accumulator_free)


@inlined
def finish_tile(core: Record, pace: Record, rules: Rules) -> None:
    """Multiply and store a tile whose loads end at `core.loaded`, and set the core's clocks for the next."""
    first = _cube_start(core, pace, Misses(core.lead_misses, core.misses, core.share))
    # A short last panel can arrive while the one before it is still being multiplied.
    backlog = pace.computes * pace.per_panel - (core.hit_ticks + core.misses) * pace.last_panel
    backlog = max(0.0, backlog) * (min(pace.panels, pace.slots) > 1)
    cube_end = max(first + pace.computes, core.loaded + backlog + pace.staging + pace.last_compute)
    store_start = max(cube_end - pace.last_step * rules.unit_flag, core.store_end)
    store_ticks = pace.store + core.store_misses
    # With two accumulators, the next tile needs only the store before this one to have ended.
    stored = store_start + store_ticks if rules.accumulators == 1 else core.store_end
    restaged = store_start + pace.staging if rules.accumulators == 1 else cube_end
    core.accumulator_free = max(stored - store_ticks * rules.overlap, restaged, cube_end)
    core.store_end = store_start + store_ticks
    core.store_ticks += store_ticks
    core.start = max(core.loaded, cube_end - pace.release - (pace.slots - 1) * pace.last_compute)
