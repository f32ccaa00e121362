"""Who pays for a missing strip that several cores need, and how long the others wait for it.

The first core to reach a line pays for its miss, which slows that core until the next one catches
up. From then on they take turns, because a line is in L2 a little before its fetcher's load ends.
Under ShuffleK the cores are staggered: each starts at its own panel and goes round K.
"""

import numpy as np

from l2sim.analytic.paces import Misses, load_end
from l2sim.analytic.records import Walk, Work
from l2sim.engines.compiling import Record, inlined, unsigned

_TINY = 1e-9


@inlined
def time_loads(walk: Walk, work: Work, count: int) -> None:
    """Set when the loads of each tile of the wave end, if memory keeps up."""
    staggered = len(work.rotations) > 0
    for place in range(count):
        _pay(walk, work, count, place)
        if work.rules.waits and not staggered:
            _wait(walk, work, walk.cores[unsigned(walk.wave[unsigned(place)])])
    if not (work.rules.waits and staggered):
        return
    for place in range(count):
        core = walk.cores[unsigned(walk.wave[unsigned(place)])]
        if core.fetching > core.alone:
            core.loaded = max(core.alone, min(_staggered_ready(walk, work, count, place), core.fetching))


@inlined
def _pay(walk: Walk, work: Work, count: int, place: int) -> None:
    """Charge a tile with the misses that it meets first, and time its loads with those, and with all."""
    index = unsigned(walk.wave[unsigned(place)])
    core, stored = walk.cores[index], work.spans.shape[1] - 1
    pace = work.paces[unsigned(core.shape)]
    core.hit_ticks = pace.loads + _crowding(work, core)
    lead = own = others = saving = lagging = own_share = any_share = 0.0
    for stream in range(stored + 1):
        flow = work.flows[unsigned(core.shape), unsigned(stream)]
        span = work.spans[unsigned(core.tile), unsigned(stream)]
        streamed = stream < stored and not flow.lead
        paid, shared = flow.lines * (not flow.allocates), 0.0
        paid_ticks, shared_ticks = paid * _ticks_per_miss(work, flow, 1.0, count - 1), 0.0
        if paid and streamed:
            own_share = any_share = 1.0
        for strip in range(span.first, span.end if flow.allocates and flow.lines else span.first):
            use = walk.uses[strip]
            if not use.missing:
                continue
            part, lag = 1.0 * (use.leader == place), use.joined - use.begun
            if streamed and len(work.rotations):
                part, lag = _staggered_part(walk, work, count, place, stream, strip)
            missing = walk.strips[strip].lines * use.missing
            paid, shared = paid + missing * part, shared + missing * (1 - part)
            ticks = missing * _ticks_per_miss(work, flow, use.missing, count / use.users - 1)
            paid_ticks, shared_ticks = paid_ticks + ticks * part, shared_ticks + ticks * (1 - part)
            if streamed:
                own_share, any_share = max(own_share, use.missing * part), max(any_share, use.missing)
                if use.users > 1 and work.rules.waits:
                    in_turns = max(flow.exposed, 1 / use.users)
                    others += ticks * (1 - part) * in_turns
                    saving += ticks * part * (1 - in_turns)
                    lagging += ticks * part * (1 - in_turns) * lag
        work.misses[index, unsigned(stream)] += paid
        work.merged[index, unsigned(stream)] += shared
        if streamed:
            own += paid_ticks
        elif flow.lead:
            lead += paid_ticks + shared_ticks * flow.exposed * work.rules.waits
        else:
            core.store_misses = paid_ticks * flow.fetches

    core.lead_misses, core.misses, core.share = lead, own, own_share
    alone = core.hitting = load_end(core, pace, Misses(0.0, 0.0, 0.0))
    if lead + own:
        alone = load_end(core, pace, Misses(lead, own, own_share))
        if saving:
            joined = 1 - min(1.0, lagging / saving / max(alone - core.hitting, _TINY))
            alone -= joined * (alone - load_end(core, pace, Misses(lead, own - saving, own_share)))
    core.alone = core.loaded = alone
    core.fetching = load_end(core, pace, Misses(lead, own - saving + others, any_share)) if others else alone


@inlined
def _ticks_per_miss(work: Work, flow: Record, missing: float, other_panels: float) -> float:
    """For each line. Under a hash every load misses the same share; otherwise some loads miss whole."""
    slack = flow.slack_per_line / (missing if work.rules.hashed else 1.0)
    queueing = 0.0 if len(work.rotations) else other_panels * flow.queueing * work.rules.ticks_per_line
    ticks: float = max(flow.ticks_per_miss, flow.window_ticks_per_miss - slack) + queueing
    return ticks


@inlined
def _crowding(work: Work, core: Record) -> float:
    """What the tile's loads lose because L2 serves the cores that share them one after another."""
    ticks = 0.0
    for stream in range(work.sharers.shape[1] if len(work.sharers) else 0):
        flow = work.flows[unsigned(core.shape), stream]
        ticks += max(0.0, work.sharers[unsigned(core.item), stream] * flow.ticks_per_sharer - flow.hit_ticks)
    return ticks


@inlined
def _wait(walk: Walk, work: Work, core: Record) -> None:
    """Hold a core behind the fetches of those that started before it, and note when its own end."""
    streams = work.spans.shape[1] - 1
    if core.fetching > core.alone:
        begun = ready = 0.0
        for stream in range(streams):
            span = work.spans[unsigned(core.tile), unsigned(stream)]
            for strip in range(span.first, span.end):
                use = walk.uses[strip]
                if use.missing and ready < use.ready < np.inf:
                    begun, ready = use.begun, use.ready
        if ready > core.alone:
            # It catches up with the fetch, and from there goes at the better of the two paces.
            closing = max(ready - begun - (core.alone - core.start), ready - core.alone)
            core.loaded = min(
                ready, core.alone + (ready - core.alone) / closing * (core.fetching - core.alone)
            )
    for stream in range(streams):
        span = work.spans[unsigned(core.tile), unsigned(stream)]
        for strip in range(span.first, span.end):
            walk.uses[strip].ready = min(walk.uses[strip].ready, core.loaded)


@inlined
def _staggered_part(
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
def _staggered_ready(walk: Walk, work: Work, count: int, place: int) -> float:
    """When this core's loads can end, given the fetches of those ahead of it in K."""
    core, ready = walk.cores[unsigned(walk.wave[place])], 0.0
    ticks = work.paces[unsigned(core.shape)].hit_time
    for other_place in range(count):
        other = walk.cores[unsigned(walk.wave[other_place])]
        for stream in range(work.spans.shape[1] - 1 if other.alone > other.hitting else 0):
            span = work.spans[unsigned(core.tile), unsigned(stream)]
            for strip in range(span.first, span.end):
                if other_place != place and walk.uses[strip].missing and _uses(work, other, stream, strip):
                    part, _ = _staggered_part(walk, work, count, other_place, stream, strip)
                    ahead = _ahead(work, core, other)
                    ahead -= ahead + part > 1 + _TINY
                    delay = (other.alone - other.hitting) * min(1.0, part / max(other.share, _TINY))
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
