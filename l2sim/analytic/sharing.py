"""Who pays for a missing strip that several cores need, and how long the others wait for it."""

import numpy as np

from l2sim.analytic.pipeline import Misses, load_end
from l2sim.analytic.records import Walk, Work
from l2sim.analytic.reuse import UNCLAIMED
from l2sim.engines.compiling import Record, inlined, unsigned

_TINY = 1e-9


@inlined
def load_in_step(walk: Walk, work: Work, count: int) -> None:
    """All tiles start at the same K, so the first core to start fetches the whole strip."""
    for place in range(count):
        index = walk.wave[place]
        core = walk.cores[unsigned(index)]
        pace = work.paces[unsigned(core.shape)]
        others = _pay(walk, work, count, place)
        if work.rules.waits and others.ticks:
            begun, ready = _slowest_fetch(walk, work, core)
            if ready > core.alone:
                # It catches up with the fetch, and from there goes at the better of the two paces.
                behind = min(1.0, (ready - core.alone) / max(ready - begun - core.alone + core.start, _TINY))
                fetching = load_end(
                    core, pace, Misses(core.lead_misses, core.misses + others.ticks, others.share)
                )
                core.loaded = min(ready, core.alone + behind * (fetching - core.alone))
        for stream in range(work.spans.shape[1] - 1):
            span = work.spans[unsigned(core.tile), unsigned(stream)]
            for strip in range(span.first, span.end):
                use = walk.uses[strip]
                use.ready = min(use.ready, core.loaded)


@inlined
def _slowest_fetch(walk: Walk, work: Work, core: Record) -> tuple[float, float]:
    begun = ready = 0.0
    for stream in range(work.spans.shape[1] - 1):
        span = work.spans[unsigned(core.tile), unsigned(stream)]
        for strip in range(span.first, span.end):
            use = walk.uses[strip]
            if use.missing and ready < use.ready < np.inf:
                begun, ready = use.begun, use.ready
    return begun, ready


@inlined
def _pay(walk: Walk, work: Work, count: int, place: int) -> Misses:
    """Charge a tile with its misses, and time its loads alone. Returns those that others pay for it."""
    index = unsigned(walk.wave[unsigned(place)])
    core, stored = walk.cores[index], work.spans.shape[1] - 1
    lead = own = others = 0.0
    own_share = any_share = _TINY
    for stream in range(stored + 1):
        flow = work.flows[unsigned(core.shape), unsigned(stream)]
        span = work.spans[unsigned(core.tile), unsigned(stream)]
        paid = shared = paid_share = share = 0.0
        if not flow.allocates:
            paid, paid_share, share = flow.lines, 1.0, 1.0
        elif flow.lines:
            for strip in range(span.first, span.end):
                use = walk.uses[strip]
                if use.missing:
                    part = 1.0 * (use.ready == UNCLAIMED)
                    if part:
                        use.begun, use.ready = core.start, np.inf
                    if len(work.rotations) and stream < stored and not flow.lead:
                        part = _staggered_part(walk, work, count, place, stream, strip)
                    missing = walk.strips[strip].lines * use.missing
                    paid, shared = paid + missing * part, shared + missing * (1 - part)
                    paid_share, share = max(paid_share, use.missing * part), max(share, use.missing)
        work.misses[index, unsigned(stream)] += paid
        work.merged[index, unsigned(stream)] += shared
        if stream == stored:
            core.store_misses = paid * flow.ticks_per_miss * flow.fetches
        elif flow.lead:
            lead += (paid + shared * work.rules.waits) * flow.ticks_per_miss
        else:
            own, others = own + paid * flow.ticks_per_miss, others + shared * flow.ticks_per_miss
            own_share, any_share = max(own_share, paid_share), max(any_share, share)
    pace = work.paces[unsigned(core.shape)]
    core.lead_misses, core.misses, core.share = lead, own, own_share
    core.hitting = load_end(core, pace, Misses(0.0, 0.0, 1.0))
    core.alone = load_end(core, pace, Misses(lead, own, own_share)) if lead + own else core.hitting
    core.loaded = core.alone
    return Misses(0.0, others, any_share)


@inlined
def load_staggered(walk: Walk, work: Work, count: int) -> None:
    """Under ShuffleK each core fetches from its own first panel up to where another has been."""
    for place in range(count):
        core = walk.cores[unsigned(walk.wave[place])]
        others = _pay(walk, work, count, place)
        misses = Misses(core.lead_misses, core.misses + others.ticks, others.share)
        core.fetching = load_end(core, work.paces[unsigned(core.shape)], misses)
    for _ in range(work.rules.waits):
        for place in range(count):
            core = walk.cores[unsigned(walk.wave[place])]
            for stream in range(work.spans.shape[1] - 1):
                span = work.spans[unsigned(core.tile), unsigned(stream)]
                for strip in range(span.first, span.end):
                    if walk.uses[strip].missing and core.fetching > core.loaded:
                        ready = _staggered_ready(walk, work, count, place, stream, strip)
                        core.loaded = max(core.loaded, min(ready, core.fetching))


@inlined
def _staggered_part(walk: Walk, work: Work, count: int, place: int, stream: int, strip: int) -> float:
    """The share of a strip that this core is the first to reach, if all move at one pace."""
    core, part = walk.cores[unsigned(walk.wave[place])], 1.0
    ticks = work.paces[unsigned(core.shape)].hit_time
    for other_place in range(count):
        other = walk.cores[unsigned(walk.wave[other_place])]
        if other_place != place and _uses(work, other, stream, strip):
            ahead, later = _ahead(work, core, other), (other.start - core.start) / ticks
            if other_place < place and (ahead == 0 or later <= ahead - 1):
                return 0.0
            if other_place < place or later < ahead:
                part = min(part, ahead)
    return part


@inlined
def _staggered_ready(walk: Walk, work: Work, count: int, place: int, stream: int, strip: int) -> float:
    """When this core's loads can end, given the fetches of those ahead of it in K."""
    core, ready = walk.cores[unsigned(walk.wave[place])], 0.0
    ticks = work.paces[unsigned(core.shape)].hit_time
    for other_place in range(count):
        other = walk.cores[unsigned(walk.wave[other_place])]
        if other_place != place and _uses(work, other, stream, strip):
            part = _staggered_part(walk, work, count, other_place, stream, strip)
            if part:
                ahead = _ahead(work, core, other)
                ahead -= ahead + part > 1 + _TINY
                delay = (other.alone - other.hitting) * min(1.0, part / other.share)
                ready = max(ready, other.hitting + delay - ahead * ticks)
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
