"""Who pays for a missing span that several cores need, and how long the others wait for it.

The first core to reach a line pays for its miss, and the others cannot pass that core without paying too.
If a waiting core may run ahead, it reaches the next panel first, so the cores take turns to pay.
Cores wait for whole loads, so the unit is a span. Spans that only overlap, as unaligned rows make them,
fetch side by side, each its part of the lines that they share.
Under ShuffleK the cores are staggered: each starts at its own panel and goes round K.
"""

from math import sqrt

import numpy as np

from l2sim.engines.analytic.paces import Misses, load_end
from l2sim.engines.analytic.records import Rules, Walk, Work
from l2sim.engines.compiling import Record, inlined, unsigned
from l2sim.engines.costs import Floats
from l2sim.program.program import Table

_TINY = 1e-9
_FIRST_WAVE_SHARE = 0.85  # as the event engine gives it, for cores that have not yet drifted apart


@inlined
def pay(walk: Walk, work: Work, count: int, place: int) -> bool:
    """Charge a tile with the misses that it meets first, and time its loads with those, and with all.

    Returns whether any of its loads miss.
    """
    index = unsigned(walk.wave[unsigned(place)])
    core, stored = walk.cores[index], work.spans.shape[1] - 1
    pace = work.paces[unsigned(core.shape)]
    state, rules, staggered = walk.state[0], work.rules, len(work.rotations) > 0
    core.store_misses = lead = own = others = own_share = any_share = missing_lines = 0.0
    for stream in range(stored + 1):
        flow = work.flows[unsigned(core.shape), unsigned(stream)]
        span = work.spans[unsigned(core.tile), unsigned(stream)]
        lines, borrowed, missing, users, alike, part = flow.lines, 0.0, 1.0, 1, 1, 1.0
        if flow.allocates and flow.lines:
            fetch = walk.fetches[span.number]
            if fetch.leader == place:
                _add_up_misses(fetch, span, walk.uses, walk.strips)
            if not fetch.lines:
                continue
            lines, borrowed, missing = fetch.lines, fetch.borrowed, fetch.missing
            users, alike = fetch.users, fetch.alike
            part = 1.0 * (fetch.leader == place)
        elif not lines:
            continue
        streamed, ticks = stream < stored and not flow.lead, 0.0
        if flow.fetches:
            awaited = 0.0
            if borrowed and streamed and rules.waits:
                share = _awaited_share(state.working / users, state.taken / len(walk.cores), staggered)
                awaited = share * borrowed
            other_panels = state.working / alike - 1 if flow.queueing and not staggered else 0.0
            ticks = (lines + awaited) * _ticks_per_miss(rules, flow, missing, other_panels)
        if streamed and staggered and users > 1:
            part = _staggered_part(walk, work, count, place, stream, pace.hit_time + ticks)
            work.parts[unsigned(place), unsigned(stream)] = part
        work.misses[index, unsigned(stream)] += lines * part
        work.merged[index, unsigned(stream)] += lines * (1 - part) + borrowed
        missing_lines += lines * (stream < stored)
        if streamed and rules.runs_ahead and not staggered:
            own += ticks / min(users, pace.slots)
            own_share = max(own_share, missing)
        elif streamed:
            own += ticks * part
            own_share = max(own_share, missing * part)
            if users > 1 and rules.waits:
                others, any_share = others + ticks * (1 - part), max(any_share, missing)
        elif flow.lead:
            lead += ticks * part + ticks * (1 - part) * rules.waits
        else:
            core.store_misses = ticks * part

    core.lead_misses, core.misses, core.share = lead, own, own_share
    alone = core.hitting = load_end(core, pace, Misses(0.0, 0.0, 0.0))
    if lead or own_share:
        alone = load_end(core, pace, Misses(lead, own, own_share))
    core.alone = core.loaded = alone
    core.fetching = alone
    if others or any_share > own_share:
        core.fetching = load_end(core, pace, Misses(lead, own + others, max(own_share, any_share)))
    return missing_lines > 0


@inlined
def _add_up_misses(fetch: Record, span: Record, uses: Table, strips: Table) -> None:
    """Spans that overlap split the strips that they have in common evenly."""
    lines = missing = fetched = 0.0
    for strip in range(span.first, span.end):
        use, strip_lines = uses[strip], strips[strip].lines
        lines, missing = lines + strip_lines, missing + strip_lines * use.missing
        fetched += strip_lines * use.missing / use.spans if use.spans > 1 else strip_lines * use.missing
    fetch.lines, fetch.borrowed = fetched, missing - fetched
    fetch.missing = missing / lines if missing < lines else 1.0


@inlined
def _awaited_share(spans: float, tiles_per_core: float, staggered: bool) -> float:
    """Of the lines that its neighbours fetch for a core, the share that lengthens its loads.

    Cores in step race for those lines, and a load lasts as long as the largest fetch that it touches: between
    the even part and all of them, so half. Cores that follow one another just fetch their parts. They start
    in step, or out of it under ShuffleK, and leave that state as a random walk does.
    """
    if tiles_per_core <= 1 and (spans <= 3 or not staggered):
        # All start together beside the first, which fetches every line that it touches.
        return 1.0 if spans <= 3 else _FIRST_WAVE_SHARE
    as_begun = min(1.0, 1 / sqrt(tiles_per_core))
    return (1 - as_begun if staggered else as_begun) / 2


@inlined
def _is_shared_miss(fetch: Record, state: Record) -> bool:
    """Of a span that is loaded, and so in the level below the stores' unless it bypasses L2."""
    return fetch.level == state.top - 1 and fetch.users > 1 and fetch.lines > 0  # type: ignore[no-any-return]


@inlined
def _ticks_per_miss(rules: Rules, flow: Record, missing: float, other_panels: float) -> float:
    """For each line. Under a hash every load misses the same share; otherwise some loads miss whole."""
    slack = flow.slack_per_line / missing if rules.hashed else flow.slack_per_line
    queueing = other_panels * flow.queueing * rules.ticks_per_line
    ticks: float = max(flow.ticks_per_miss, flow.window_ticks_per_miss - slack) + queueing
    return ticks


@inlined
def wait(walk: Walk, work: Work, place: int) -> None:
    """Hold a core behind the fetches of those in front of it, and note when its own end."""
    core, streams = walk.cores[unsigned(walk.wave[unsigned(place)])], work.spans.shape[1] - 1
    if core.fetching > core.alone:
        begun = ready = 0.0
        for stream in range(streams):
            fetch = walk.fetches[work.spans[unsigned(core.tile), unsigned(stream)].number]
            if _is_shared_miss(fetch, walk.state[0]) and ready < fetch.ready < np.inf:
                begun, ready = walk.cores[unsigned(walk.wave[unsigned(fetch.leader)])].start, fetch.ready
        if ready > core.alone:
            # It catches up with the fetch, and from there goes at the better of the two paces.
            closing = max(ready - begun - (core.alone - core.start), ready - core.alone)
            core.loaded = min(
                ready, core.alone + (ready - core.alone) / closing * (core.fetching - core.alone)
            )
    for stream in range(streams):
        fetch = walk.fetches[work.spans[unsigned(core.tile), unsigned(stream)].number]
        fetch.ready = min(fetch.ready, core.loaded)


@inlined
def _staggered_part(walk: Walk, work: Work, count: int, place: int, stream: int, ticks: float) -> float:
    """Return the share of a span that this core is the first to reach.

    A core that fetches the span takes `ticks` to go round K.
    """
    core, part = walk.cores[unsigned(walk.wave[unsigned(place)])], 1.0
    number = work.spans[unsigned(core.tile), unsigned(stream)].number
    for other_place in range(count):
        other = walk.cores[unsigned(walk.wave[unsigned(other_place)])]
        if other_place != place and work.spans[unsigned(other.tile), unsigned(stream)].number == number:
            ahead, later = _ahead(work.rotations, core, other), (other.start - core.start) / ticks
            # Waiting leaves cores exactly level, and rounding must not let each think the other first.
            if other_place < place and (ahead == 0 or later <= ahead - 1 + _TINY):
                return 0.0
            if other_place < place or later < ahead - _TINY:
                part = min(part, ahead)
    return part


@inlined
def wait_staggered(walk: Walk, work: Work, count: int, place: int) -> None:
    """Hold a core behind the fetches of those ahead of it in K. The whole wave must have paid."""
    core, ready = walk.cores[unsigned(walk.wave[unsigned(place)])], 0.0
    ticks = work.paces[unsigned(core.shape)].hit_time
    for stream in range(work.spans.shape[1] - 1 if core.fetching > core.alone else 0):
        number = work.spans[unsigned(core.tile), unsigned(stream)].number
        for other_place in range(count if _is_shared_miss(walk.fetches[number], walk.state[0]) else 0):
            other = walk.cores[unsigned(walk.wave[unsigned(other_place)])]
            part = work.parts[unsigned(other_place), unsigned(stream)]
            shares = (
                other_place != place and work.spans[unsigned(other.tile), unsigned(stream)].number == number
            )
            if shares and part and other.alone > other.hitting:
                ahead = _ahead(work.rotations, core, other)
                ahead -= ahead + part > 1 + _TINY
                delay = (other.alone - other.hitting) * min(1.0, part / max(other.share, _TINY))
                ready = max(ready, other.hitting + delay - ahead * ticks)
    core.loaded = max(core.alone, min(ready, core.fetching))


@inlined
def _ahead(rotations: Floats, core: Record, other: Record) -> float:
    """How far round K the other core starts after this one."""
    gap: float = rotations[unsigned(other.item)] - rotations[unsigned(core.item)]
    return gap + (gap < 0)
