"""Finds a core's next operation in a Flow, and when it can start, for the compiled engine.

A Flow gives each pipe of a core a list of operations. An operation may wait for two other pipes, as in "once
MTE2 has ended 3 operations and Fixpipe 1". A pipe's operations start in order and end in order, and at most
MAX_LOADS_IN_FLIGHT of them are under way. So only the ends of that many need be kept.
"""

from typing import NamedTuple

import numpy as np

from l2sim.engines.compiling import Record, inlined, unsigned
from l2sim.engines.costs import MAX_TICKS
from l2sim.engines.tally import integer_columns
from l2sim.hardware.soc import MAX_LOADS_IN_FLIGHT
from l2sim.problems import Ints
from l2sim.program.program import NO_ITEM, OPERATION, PIPE_COUNT, Phase, Table

NO_PIPE = -1
UNTAKEN = -2  # This stands for an item's successor until its core has been to the queue.

# A pipe's next operation is `row` of the transfers or the computes. It waits until `first_pipe` has ended
# `first_count` operations, and likewise for `second_pipe`.
_POSITION = integer_columns(
    *("item", "position", "end_position", "row"),
    *("first_pipe", "first_count", "second_pipe", "second_count"),
    *("started", "free_tick", "end_tick", "busy_ticks"),
)
# Operation number n, counted from 1, ends at the tick in entry n of the ring `end_ticks`.
_PIPE = np.dtype([*_POSITION.descr, ("end_ticks", "i8", (MAX_LOADS_IN_FLIGHT,))])
_RING_MASK = MAX_LOADS_IN_FLIGHT - 1


class FlowRun(NamedTuple):
    """The three tables of a Flow, and all that changes while it runs.

    Attributes:
        pipes: The state of each pipe, indexed by [core, pipe].
        earlier_counts: For each [item, pipe], the operations of the earlier items on the same core.
        due: For each core, the pipe whose operation is its next event, or else NO_PIPE.
    """

    operations: Table
    firsts: Ints
    counts: Ints
    pipes: Table
    earlier_counts: Ints
    due: Ints


def new_flow_run(phase: Phase, start_tick: int) -> FlowRun:
    """Return a run with each pipe at its first operation. It is empty if the phase has no Flow."""
    cores, flow = len(phase.first_items), phase.flow
    pipes, due = np.zeros((cores, PIPE_COUNT), _PIPE), np.full(cores, NO_PIPE)
    pipes["item"], pipes["free_tick"], pipes["end_tick"] = NO_ITEM, start_tick, start_tick
    if flow is None:
        nothing = np.zeros((0, PIPE_COUNT), np.int64)
        return FlowRun(np.zeros(0, OPERATION), nothing, nothing, pipes, nothing, due)
    first_items = phase.first_flow_items
    working = np.flatnonzero(first_items != NO_ITEM)
    for pipe in phase.flow_pipes:
        shapes = phase.items["shape_index"][first_items[working]]
        states, operations = pipes[:, pipe], flow.operations[flow.firsts[shapes, pipe]]
        states["item"][working], states["row"][working] = first_items[working], operations["row"]
        states["position"][working] = flow.firsts[shapes, pipe]
        states["end_position"][working] = flow.firsts[shapes, pipe] + flow.counts[shapes, pipe]
        if phase.flow_items is not None:
            states["free_tick"] = MAX_TICKS  # The last of the awaited stores sets this.
        for place, which in enumerate(("first", "second")):
            states[f"{which}_pipe"][working] = operations["pipes"][:, place]
            states[f"{which}_count"][working] = operations["counts"][:, place]
    return FlowRun(*flow, pipes, np.zeros((len(phase.items), PIPE_COUNT), np.int64), due)


@inlined
def ended_tick(flow: FlowRun, core: int, pipe: int, count: int, now: int) -> int:
    """Return the first tick from `now` on at which the pipe has ended `count` operations.

    That is MAX_TICKS if the last of them has not started, so that its end is not known yet.
    """
    other = flow.pipes[unsigned(core), unsigned(pipe)]
    if other.started - count >= MAX_LOADS_IN_FLIGHT:
        return now
    return max(other.end_ticks[unsigned(count & _RING_MASK)], now) if other.started >= count else MAX_TICKS


@inlined
def choose_operation(flow: FlowRun, core: int, now: int, rival_tick: int) -> int:
    """Mark the core's earliest operation as due if it starts before `rival_tick`. Return the earlier tick."""
    earliest, due = rival_tick, NO_PIPE
    for index in range(PIPE_COUNT):
        pipe = flow.pipes[unsigned(core), unsigned(index)]
        if pipe.item != NO_ITEM and pipe.free_tick < earliest:
            first = ended_tick(flow, core, pipe.first_pipe, pipe.first_count, now)
            second = ended_tick(flow, core, pipe.second_pipe, pipe.second_count, now)
            tick = max(pipe.free_tick, max(first, second))
            if tick < earliest:
                earliest, due = tick, index
    flow.due[unsigned(core)] = due
    return earliest


@inlined
def occupy(pipe: Record, start: int, free_tick: int, end: int) -> None:
    """Record an operation on the pipe, which may start its next one at `free_tick`."""
    pipe.started += 1
    pipe.busy_ticks += end - max(start, pipe.end_tick)
    pipe.free_tick, pipe.end_tick = free_tick, end
    pipe.end_ticks[unsigned(pipe.started & _RING_MASK)] = end


@inlined
def advance_pipe(flow: FlowRun, items: Table, next_queued: Ints, pipe: Record, index: int) -> None:
    """Move the pipe to its next operation. The first pipe to finish an item takes the next from any queue."""
    pipe.position += 1
    if pipe.position == pipe.end_position:
        done, item = pipe.item, items[unsigned(pipe.item)]
        if item.successor == UNTAKEN:
            take_from_queue(item, next_queued, len(items))
        pipe.item = item.successor
        if pipe.item == NO_ITEM:
            return
        for other in range(PIPE_COUNT):
            flow.earlier_counts[pipe.item, other] = (
                flow.earlier_counts[done, other] + flow.counts[item.shape_index, other]
            )
        shape = items[unsigned(pipe.item)].shape_index
        pipe.position = flow.firsts[shape, index]
        pipe.end_position = pipe.position + flow.counts[shape, index]
    operation = flow.operations[unsigned(pipe.position)]
    pipe.row, pipe.first_pipe, pipe.second_pipe = operation.row, operation.pipes[0], operation.pipes[1]
    pipe.first_count = (
        flow.earlier_counts[unsigned(pipe.item), unsigned(pipe.first_pipe)] + operation.counts[0]
    )
    pipe.second_count = (
        flow.earlier_counts[unsigned(pipe.item), unsigned(pipe.second_pipe)] + operation.counts[1]
    )


@inlined
def take_from_queue(item: Record, next_queued: Ints, items: int) -> None:
    """Make the head of the queue the item's successor. The phase has `items` items in all."""
    item.successor = next_queued[0] if next_queued[0] < items else NO_ITEM
    next_queued[0] += 1
