"""Decides which core pays for a missing span that several cores need, and how long the others wait.

The first core to reach a line pays for its miss, and the others cannot pass that core without paying too. If
a waiting core may run ahead, it reaches the next panel first, so the cores take turns to pay.

Cores wait for whole loads, so the unit is a span. Unaligned rows make spans that only overlap. Those are
fetched side by side, and each fetches its part of the lines that they share.

Under ShuffleK the cores are *staggered*: each starts at a different panel, and wraps round the end of K.
"""

from math import sqrt

import numpy as np

from l2sim.engines.analytic.paces import Misses, load_end
from l2sim.engines.analytic.records import Rules, Walk, Work
from l2sim.engines.compiling import Record, inlined, unsigned
from l2sim.engines.costs import Floats
from l2sim.program.program import Table

_TINY = 1e-9
# This is the share that the event engine gives, for cores that have not yet drifted apart.
_FIRST_WAVE_SHARE = 0.85


@inlined
def charge_misses(walk: Walk, work: Work, count: int, place: int) -> bool:
    """Charge the tile at `place` in the wave with the misses that its core is the first to meet.

    This times the tile's loads with no misses, with those misses, and with all of them. Return whether any of
    its loads miss.
    """
    index = unsigned(walk.wave[unsigned(place)])
    core, stored = walk.cores[index], work.spans.shape[1] - 1
    pace = work.paces[unsigned(core.shape)]
    state, rules, staggered = walk.state[0], work.rules, len(work.rotations) > 0
    # The ticks are what misses add: to the lead loads, to the other loads, and to other cores' loads that
    # this one awaits. The shares are of the panels with misses that this core pays for, and with any misses.
    core.store_misses = lead_ticks = paid_ticks = others_ticks = paid_share = any_share = missing_lines = 0.0
    for stream in range(stored + 1):
        traffic = work.traffic[unsigned(core.shape), unsigned(stream)]
        span = work.spans[unsigned(core.tile), unsigned(stream)]
        lines, borrowed, missing = traffic.lines, 0.0, 1.0
        users, alike, part = 1, 1, 1.0  # This core fetches `part` of the lines that miss.
        if traffic.allocates and traffic.lines:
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
        streamed, ticks = stream < stored and not traffic.lead, 0.0
        if traffic.fetches:
            awaited = 0.0
            if borrowed and streamed and rules.waits:
                share = _awaited_share(state.working / users, state.taken / len(walk.cores), staggered)
                awaited = share * borrowed
            other_panels = state.working / alike - 1 if traffic.queueing and not staggered else 0.0
            ticks = (lines + awaited) * _ticks_per_miss(rules, traffic, missing, other_panels)
        if streamed and staggered and users > 1:
            part = _staggered_part(walk, work, count, place, stream, pace.hit_time + ticks)
            work.parts[unsigned(place), unsigned(stream)] = part
        work.misses[index, unsigned(stream)] += lines * part
        work.merged[index, unsigned(stream)] += lines * (1 - part) + borrowed
        missing_lines += lines * (stream < stored)
        if streamed and rules.runs_ahead and not staggered:
            paid_ticks += ticks / min(users, pace.slots)
            paid_share = max(paid_share, missing)
        elif streamed:
            paid_ticks += ticks * part
            paid_share = max(paid_share, missing * part)
            if users > 1 and rules.waits:
                others_ticks, any_share = others_ticks + ticks * (1 - part), max(any_share, missing)
        elif traffic.lead:
            lead_ticks += ticks * part + ticks * (1 - part) * rules.waits
        else:
            core.store_misses = ticks * part

    core.lead_misses, core.misses, core.share = lead_ticks, paid_ticks, paid_share
    alone = core.hitting = load_end(core, pace, Misses(0.0, 0.0, 0.0))
    if lead_ticks or paid_share:
        alone = load_end(core, pace, Misses(lead_ticks, paid_ticks, paid_share))
    core.alone = core.loaded = alone
    core.fetching = alone
    if others_ticks or any_share > paid_share:
        core.fetching = load_end(
            core, pace, Misses(lead_ticks, paid_ticks + others_ticks, max(paid_share, any_share))
        )
    return missing_lines > 0


@inlined
def _add_up_misses(fetch: Record, span: Record, uses: Table, strips: Table) -> None:
    """Add up the lines that a span fetches. Spans that overlap split their common strips evenly."""
    lines = missing = fetched = 0.0
    for strip in range(span.first, span.end):
        use, strip_lines = uses[strip], strips[strip].lines
        lines, missing = lines + strip_lines, missing + strip_lines * use.missing
        fetched += strip_lines * use.missing / use.spans if use.spans > 1 else strip_lines * use.missing
    fetch.lines, fetch.borrowed = fetched, missing - fetched
    fetch.missing = missing / lines if missing < lines else 1.0


@inlined
def _awaited_share(spans: float, tiles_per_core: float, staggered: bool) -> float:
    """Return the share that lengthens a core's loads, among the lines that its neighbours fetch for it.

    Cores that are in step race for those lines, and a load lasts as long as the largest fetch that it
    touches. That lies between the core's even part and all of the lines, so the share is a half. Cores that
    follow one another just fetch their parts, so the share is 0. Cores start in step, or out of step under
    ShuffleK, and leave that state as a random walk does.
    """
    if tiles_per_core <= 1 and (spans <= 3 or not staggered):
        # All start together beside the first, which fetches every line that it touches.
        return 1.0 if spans <= 3 else _FIRST_WAVE_SHARE
    as_begun = min(1.0, 1 / sqrt(tiles_per_core))
    return (1 - as_begun if staggered else as_begun) / 2


@inlined
def _is_shared_miss(fetch: Record, state: Record) -> bool:
    """Return whether several cores load this span in the current wave, and some of it misses.

    A span that is loaded lies in the level below that of the stores, unless it bypasses L2.
    """
    return fetch.level == state.top - 1 and fetch.users > 1 and fetch.lines > 0  # type: ignore[no-any-return]


@inlined
def _ticks_per_miss(rules: Rules, traffic: Record, missing: float, other_panels: float) -> float:
    """Return the time that each missing line adds to a tile's loads.

    Under a hashed index every load misses the same share of its lines. Otherwise some loads miss whole.
    """
    slack = traffic.slack_per_line / missing if rules.hashed else traffic.slack_per_line
    queueing = other_panels * traffic.queueing * rules.memory_ticks_per_line
    ticks: float = max(traffic.ticks_per_miss, traffic.window_ticks_per_miss - slack) + queueing
    return ticks


@inlined
def wait_for_fetches(walk: Walk, work: Work, place: int) -> None:
    """Hold a core behind the fetches of the cores in front of it, and record when its own fetches end."""
    core, streams = walk.cores[unsigned(walk.wave[unsigned(place)])], work.spans.shape[1] - 1
    if core.fetching > core.alone:
        begun = ready = 0.0
        for stream in range(streams):
            fetch = walk.fetches[work.spans[unsigned(core.tile), unsigned(stream)].number]
            if _is_shared_miss(fetch, walk.state[0]) and ready < fetch.ready < np.inf:
                begun, ready = walk.cores[unsigned(walk.wave[unsigned(fetch.leader)])].start, fetch.ready
        if ready > core.alone:
            # The core catches up with the fetch, and from there goes at the better of the two paces.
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
    """Hold a core behind the fetches of the cores ahead of it in K. The whole wave must have been charged."""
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
    """Return the share of K by which the other core starts ahead of this one, wrapping round the end."""
    gap: float = rotations[unsigned(other.item)] - rotations[unsigned(core.item)]
    return gap + (gap < 0)
