"""The replacement policies of the compiled caches. policies.py states each of them plainly."""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, call_at, inlined, prefetch, signed, unsigned
from l2sim.engines.memory.directory import hash_below
from l2sim.engines.memory.policies import DISTANT
from l2sim.engines.tally import integer_columns
from l2sim.hardware.soc import MAX_WAYS, Soc
from l2sim.problems import Ints
from l2sim.program.program import Table

POLICY_NAMES = ("lru", "fifo", "random", "plru", "srrip")
LRU, _FIFO, _RANDOM, _PLRU, _SRRIP, _USER = range(len(POLICY_NAMES) + 1)
HIT, FILL, VICTIM = range(3)  # These are what a user's policy can be told or asked.
FAILED = -1
# `call_address` and `instance_address` locate a user's policy; see own_policy.py.
_STATE = integer_columns(
    "policy", "sets", "ways", "seed", "clock", "call_address", "instance_address", "failed"
)


class Replacement(NamedTuple):
    """The state of a replacement policy.

    Attributes:
        state: Which policy it is, and its settings, in one row.
        fills: How often each set has been filled.
        ranks: A number for each slot, of which the least is evicted first. Under LRU it is the time of the
            last use, and under SRRIP it is the prediction, negated.
        pointers: The trees of pseudo-LRU. The node that splits the ways just below a slot is stored at that
            slot, and is True if it points to the upper half.
    """

    state: Table
    fills: Ints
    ranks: Ints
    pointers: Table


def new_replacement(soc: Soc, ways: int) -> Replacement:
    policy = POLICY_NAMES.index(soc.l2_replacement) if soc.l2_replacement in POLICY_NAMES else _USER
    state = np.array([(policy, soc.l2_sets, ways, soc.seed, 0, 0, 0, False)], _STATE)
    fills, slots = np.zeros(soc.l2_sets, np.int64), soc.l2_sets * ways
    return Replacement(state, fills, np.zeros(slots, np.int64), np.zeros(slots, bool))


@inlined
def prefetch_slot(replacement: Replacement, slot: int) -> None:
    if replacement.state[0].policy == _PLRU:
        prefetch(replacement.pointers, slot)
    else:
        prefetch(replacement.ranks, slot)


@inlined
def on_hit(replacement: Replacement, set_index: int, way: int, line: int) -> None:
    state = replacement.state[0]
    first = set_index * state.ways
    if state.policy == LRU:
        state.clock += 1
        replacement.ranks[unsigned(first + way)] = state.clock
    elif state.policy == _SRRIP:
        replacement.ranks[unsigned(first + way)] = 0
    elif state.policy == _PLRU:
        _point_away(replacement.pointers, first, first + state.ways, first + way)
    elif state.policy == _USER:
        _call_user_policy(state, HIT, set_index, way, line)


@inlined
def way_to_fill(replacement: Replacement, set_index: int, line: int) -> int:
    """Return an empty way of the set, or else the victim's, and tell the policy that the line fills it."""
    state, fills = replacement.state[0], replacement.fills[unsigned(set_index)]
    way = fills if fills < state.ways else _victim(replacement, set_index, fills)
    replacement.fills[unsigned(set_index)] += 1
    if state.policy == _SRRIP:
        replacement.ranks[unsigned(set_index * state.ways + way)] = 1 - DISTANT
    elif state.policy == _USER:
        _call_user_policy(state, FILL, set_index, way, line)
    else:
        on_hit(replacement, set_index, way, line)
    return signed(way)


@inlined
def _call_user_policy(state: Record, event: int, set_index: int, way: int, line: int) -> int:
    """Pass an event to a user's policy, and return a way that is safe to use even if the policy fails."""
    arguments = state.instance_address, signed(event), signed(set_index), signed(way), signed(line)
    way = call_at(state.call_address, arguments)
    if 0 <= way < state.ways:
        return way
    state.failed = True
    return 0


@inlined
def way_in_turn(state: Record, set_index: int, fills: int) -> int:
    """Return the way for a set's next fill under FIFO or random replacement, which need only count fills."""
    if state.policy == _FIFO or fills < state.ways:
        return signed(fills % state.ways)
    return hash_below((fills * state.sets + set_index) ^ (state.seed << 32), state.ways)


@inlined
def _victim(replacement: Replacement, set_index: int, fills: int) -> int:
    state, ranks = replacement.state[0], replacement.ranks
    first = set_index * state.ways
    if state.policy in (_FIFO, _RANDOM):
        return way_in_turn(state, set_index, fills)
    if state.policy == _USER:
        return _call_user_policy(state, VICTIM, set_index, 0, 0)
    if state.policy == _PLRU:
        return signed(_pointed_at(replacement.pointers, first, first + state.ways) - first)
    least = 2**63 - 1
    for way in range(state.ways):
        # With the way in the low bits this needs no branch.
        least = min(least, ranks[unsigned(first + way)] * MAX_WAYS + way)
    if state.policy == _SRRIP:
        for way in range(state.ways):
            ranks[unsigned(first + way)] -= DISTANT + least // MAX_WAYS
    return least & (MAX_WAYS - 1)


@inlined
def _point_away(pointers: Table, low: int, high: int, slot: int) -> None:
    """Turn each node of the tree over the slots from `low` up to `high` away from this slot."""
    while high - low > 1:
        middle = (low + high) >> 1
        pointers[unsigned(middle)] = slot < middle
        low, high = (low, middle) if slot < middle else (middle, high)


@inlined
def _pointed_at(pointers: Table, low: int, high: int) -> int:
    """Return the slot to which the tree over the slots from `low` up to `high` leads."""
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if pointers[unsigned(middle)] else (low, middle)
    return low
