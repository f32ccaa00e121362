"""Sharing under ShuffleK, where each core starts at its own panel and goes round K."""

import numpy as np

from l2sim.analytic.records import Walk, Work
from l2sim.engines.compiling import Record, inlined, unsigned

TINY = 1e-9


@inlined
def staggered_part(
    walk: Walk, work: Work, count: int, place: int, stream: int, strip: int
) -> tuple[float, float]:
    """The share of a strip that this core is the first to reach, and how long after it the next one comes."""
    core, part, lag = walk.cores[unsigned(walk.wave[place])], 1.0, np.inf
    ticks = work.paces[unsigned(core.shape)].hit_time
    for other_place in range(count):
        other = walk.cores[unsigned(walk.wave[other_place])]
        if other_place != place and _uses(work, other, stream, strip):
            ahead, later = _ahead(work, core, other), (other.start - core.start) / ticks
            if other_place < place and (ahead == 0 or later <= ahead - 1):
                return 0.0, 0.0
            if other_place < place or later < ahead:
                part, lag = min(part, ahead), min(lag, later + 1 - ahead)
            else:
                lag = min(lag, later - ahead)
    return part, lag * ticks


@inlined
def staggered_ready(walk: Walk, work: Work, count: int, place: int) -> float:
    """When this core's loads can end, given the fetches of those ahead of it in K."""
    core, ready = walk.cores[unsigned(walk.wave[place])], 0.0
    ticks = work.paces[unsigned(core.shape)].hit_time
    for other_place in range(count):
        other = walk.cores[unsigned(walk.wave[other_place])]
        for stream in range(work.spans.shape[1] - 1 if other.alone > other.hitting else 0):
            span = work.spans[unsigned(core.tile), unsigned(stream)]
            for strip in range(span.first, span.end):
                if other_place != place and walk.uses[strip].missing and _uses(work, other, stream, strip):
                    part, _ = staggered_part(walk, work, count, other_place, stream, strip)
                    ahead = _ahead(work, core, other)
                    ahead -= ahead + part > 1 + TINY
                    delay = (other.alone - other.hitting) * min(1.0, part / max(other.share, TINY))
                    ready = max(ready, other.hitting + delay - ahead * ticks if part else 0.0)
    return ready


@inlined
def _uses(work: Work, core: Record, stream: int, strip: int) -> bool:
    span = work.spans[unsigned(core.tile), unsigned(stream)]
    return span.first <= strip < span.end  # type: ignore[no-any-return]


@inlined
def _ahead(work: Work, core: Record, other: Record) -> float:
    """How far round K the other core starts after this one."""
    gap: float = work.rotations[unsigned(other.item)] - work.rotations[unsigned(core.item)]
    return gap + (gap < 0)
