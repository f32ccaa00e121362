"""Builds a Flow from steps on the cube and the vector cores, by working out what each operation waits for.

A *unit* is either the cube or the vector cores. It has three pipes, which load, work and store. A *step* is
some loads, one piece of work and some stores, all on one unit. For example, this gives shape 0 one step in
which the vector cores load 1 KiB, pass over it twice, and store it:

    builder, size_bytes = FlowBuilder(cube_slots=1), np.array([1024])
    step = builder.steps(ON_VECTOR, np.array([0]), order=0, vector_bytes=2 * size_bytes)
    builder.copies(step, runs(0, READ, 0, size_bytes))
    builder.copies(step, runs(1, WRITE, 0, size_bytes))
    phase = builder.phase()

Each call takes arrays, so that one call adds a step to many shapes, or many steps to one.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from l2sim.problems import Ints
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.program.program import (
    COMPUTE,
    ITEM,
    MTE2,
    NO_ROW,
    NO_WAIT,
    OPERATION,
    PIPE_COUNT,
    READ,
    SHAPE,
    TRANSFER,
    VECTOR_LOAD,
    Flow,
    Phase,
    Pipeline,
    Table,
)

ON_CUBE, ON_VECTOR = MTE2, VECTOR_LOAD  # A unit goes by the number of its first pipe, which loads.
NO_STEP = -1
_WORK, _STORE = 1, 2  # Add these to a unit's number to get its other two pipes.
_RESULT_SLOTS = 2  # A unit can work on one result while it stores the one before.
_VECTOR_SLOTS = 2  # The vector cores can load one step while they work on the one before.


def table_of(dtype: np.dtype[Any], count: int, **columns: Any) -> Table:
    """Return `count` records with these columns. The other columns are zero."""
    table = np.zeros(count, dtype)
    for name, values in columns.items():
        table[name] = values
    return table


def runs(operand: int, kind: int, offsets: Any, size_bytes: Ints) -> Table:
    """Return transfers that each cover one unbroken run of bytes."""
    return table_of(
        TRANSFER, len(size_bytes), operand=operand, kind=kind, offset=offsets, rows=1, row_bytes=size_bytes
    )


def joined(tables: list[Table], dtype: np.dtype[Any] = TRANSFER) -> Table:
    """Return the tables, which all have this type of record, end to end."""
    # Joining the raw bytes skips NumPy's field-by-field copy, which is far slower.
    return np.concatenate([np.empty(0, np.uint8), *(table.view(np.uint8) for table in tables)]).view(dtype)


class FlowBuilder:
    """Collects the steps of every shape, and makes a Phase of them.

    Each unit takes its steps in order. Its loads run ahead of its work as far as its slots allow, and its
    work runs up to one result ahead of its stores. `cube_slots` is the number of steps that L1 holds, and
    `cube_results` the number of results that L0C holds.
    """

    def __init__(self, cube_slots: int, cube_results: int = _RESULT_SLOTS) -> None:
        self._cube_results = cube_results
        self._slots = {ON_CUBE: cube_slots, ON_VECTOR: _VECTOR_SLOTS}
        # Each list gains one array for each call. These two have an entry for each step:
        self._places: list[Ints] = []  # The rows are its lane (see `_flow`) and its order in the lane.
        self._computes: list[Table] = []
        # These two have an entry for each transfer:
        self._links: list[Ints] = []  # The rows are the arguments `steps`, `after` and `runs_ahead`.
        self._transfers: list[Table] = []
        self._followers = [np.zeros((2, 0), np.int64)]  # The rows are the two arguments of `follow`.

    def steps(self, unit: Any, shapes: Ints, order: Any, **work: Any) -> Ints:
        """Add one step for each entry of `shapes`, and return the new steps' numbers.

        `unit` is ON_CUBE or ON_VECTOR. A unit runs a shape's steps by rising `order`, and ties in the order
        that they were added. `work` gives columns of COMPUTE.
        """
        first = sum(map(len, self._computes))
        self._places.append(np.stack(np.broadcast_arrays(shapes * PIPE_COUNT + unit, order)))
        self._computes.append(table_of(COMPUTE, len(shapes), steps=1, **work))
        return np.arange(first, first + len(shapes))

    def copies(self, steps: Ints, transfers: Table, after: Any = NO_STEP, runs_ahead: bool = True) -> None:
        """Add one of the transfers to each of the steps.

        A load also waits for the stores of the step `after`. If `runs_ahead` is false, a load has a single
        buffer, and so waits for all its unit's earlier work.
        """
        self._links.append(np.stack(np.broadcast_arrays(steps, after, runs_ahead)))
        self._transfers.append(transfers)

    def follow(self, steps: Ints, after: Ints) -> None:
        """Make each step's work wait for the work of the step `after`, which hands its result over directly.

        Such a step does not also wait for its own unit's earlier stores.
        """
        self._followers.append(np.stack([steps, after]))

    def phase(self, streams_stores: bool = False) -> Phase:
        """Build the Phase. The caller assigns its items, with `with_items`.

        With `streams_stores`, the stores of one step go out together, and only the last waits for its answer.
        """
        # Renumber the steps by lane, and within each lane in the order that they run.
        lanes, order = np.hstack(self._places)
        by_place = np.lexsort((order, lanes))
        lanes, new_number = lanes[by_place], np.argsort(by_place)
        computes = joined(self._computes, COMPUTE).take(by_place)
        followers = new_number[np.hstack(self._followers)]

        # Sort the transfers by their steps' new numbers.
        steps, after, runs_ahead = np.hstack(self._links)
        steps, after = new_number[steps], np.where(after == NO_STEP, NO_STEP, new_number[after])
        by_step = np.argsort(steps, kind="stable")
        transfers, steps = joined(self._transfers).take(by_step), steps[by_step]

        is_load = transfers["kind"] == READ
        flow = self._flow(lanes, steps, after[by_step], is_load, runs_ahead[by_step], followers)
        shapes = np.zeros(len(flow.counts), SHAPE)
        shapes["first_load"] = np.searchsorted(lanes[steps] // PIPE_COUNT, np.arange(len(shapes)))
        streamed = None
        if streams_stores:
            streamed, stores = np.zeros(len(steps), bool), np.flatnonzero(~is_load)
            streamed[stores[:-1]] = np.diff(steps[stores]) == 0
        return replace(phase_without_items(transfers, computes, shapes, flow), streamed=streamed)

    def _flow(
        self, lanes: Ints, steps: Ints, after: Ints, is_load: Table, runs_ahead: Ints, followers: Ints
    ) -> Flow:
        """Return the Flow, with the two waits of each operation.

        A *lane* is one unit of one shape, and is numbered shape * PIPE_COUNT + unit. `lanes` has an entry for
        each step, and the next four arguments have one for each transfer.
        """
        units, lane_starts = lanes % PIPE_COUNT, np.searchsorted(lanes, lanes)

        def running_total(counts: Ints) -> Ints:
            totals: Ints = np.cumsum(counts)
            return totals - (totals - counts)[lane_starts]

        # Count the operations that each pipe of a lane has made by the end of each step.
        stores_of_step = np.bincount(steps[~is_load], minlength=len(lanes))
        loaded = running_total(np.bincount(steps[is_load], minlength=len(lanes)))
        worked = running_total(np.ones_like(lanes))
        stored = running_total(stores_of_step)

        # A store waits for its own step's work. A load waits for the earlier work that frees its slot.
        slots = np.where(units == ON_CUBE, self._slots[ON_CUBE], self._slots[ON_VECTOR])
        steps_ahead = np.where(runs_ahead, slots[steps], 1) * is_load
        for_copies = operations_of(
            np.arange(len(steps)),
            (units[steps] + _WORK, worked[steps] - steps_ahead),
            (units[after] + _STORE, np.where(after == NO_STEP, NO_WAIT, stored[after])),
        )
        # Work waits for its own step's loads, and for the earlier store that frees a slot for its result.
        earlier_stores = stored - stores_of_step
        results = np.where(units == ON_CUBE, self._cube_results, _RESULT_SLOTS)
        for_work = operations_of(
            np.arange(len(lanes)), (units, loaded), (units + _STORE, earlier_stores - results + 1)
        )
        following, followed = followers
        for_work["pipes"][following, 1] = units[followed] + _WORK
        for_work["counts"][following, 1] = worked[followed]
        queues = np.concatenate([lanes[steps] + _STORE * ~is_load, lanes + _WORK])
        return flow_of(joined([for_copies, for_work], OPERATION), queues)


def phase_without_items(transfers: Table, computes: Table, shapes: Table, flow: Flow | None = None) -> Phase:
    nothing = np.zeros(0, np.int64)
    return Phase(Pipeline(), transfers, computes, shapes, np.zeros(0, ITEM), nothing, nothing, flow=flow)


def operations_of(rows: Ints, first: tuple[Any, Any], second: tuple[Any, Any] = (0, NO_WAIT)) -> Table:
    """Return an operation for each of these table rows. Each of its two waits is a pipe and a count."""
    operations = table_of(OPERATION, len(rows), row=rows)
    for place, (pipes, counts) in enumerate((first, second)):
        operations["pipes"][:, place], operations["counts"][:, place] = pipes, counts
    return operations


def flow_of(operations: Table, queues: Ints) -> Flow:
    """Sort operations into a Flow.

    `queues` has shape * PIPE_COUNT + pipe for each operation. Those in one queue keep their order.

    Every pipe that is in use passes through every item. So a shape that leaves one of them unused gets an
    empty operation there. That operation waits for the shape's first pipe, or else the unused pipe would race
    ahead and take all the items from a queue.
    """
    shapes = int(queues.max()) // PIPE_COUNT + 1
    counts = np.bincount(queues, minlength=shapes * PIPE_COUNT).reshape(shapes, PIPE_COUNT)
    shape, unused = np.nonzero((counts == 0) & counts.any(axis=0))
    if len(shape):
        first_pipes = (counts[shape] > 0).argmax(axis=1)
        empty = operations_of(np.full(len(shape), NO_ROW), (first_pipes, counts[shape, first_pipes]))
        operations, queues = (
            joined([operations, empty], OPERATION),
            np.append(queues, shape * PIPE_COUNT + unused),
        )
        counts[shape, unused] = 1
    firsts = (np.cumsum(counts) - counts.ravel()).reshape(counts.shape)
    return Flow(operations.take(np.argsort(queues, kind="stable")), firsts, counts)


def on_vector_cores(reduction: Phase, last_passes: int) -> Phase:
    """Return a reduction with the same transfers, made by the vector cores instead of the cube's pipes.

    The vector cores pass once over each load, and `last_passes` more times over the finished tile's sums.
    """
    builder, shapes = FlowBuilder(cube_slots=1), reduction.shapes
    shape_of_load = np.repeat(np.arange(len(shapes)), shapes["loads"])
    loads = np.delete(reduction.transfers, shapes["store"])
    last_loads = np.cumsum(shapes["loads"]) - 1
    passed_bytes = loads["rows"] * loads["row_bytes"]
    sums_bytes = ACCUMULATOR_BYTES * loads["rows"][last_loads] * loads["k_depth"][last_loads]
    passed_bytes[last_loads] += last_passes * sums_bytes
    steps = builder.steps(ON_VECTOR, shape_of_load, np.arange(len(loads)), vector_bytes=passed_bytes)
    builder.copies(steps, loads)
    builder.copies(steps[last_loads], reduction.transfers[shapes["store"]])
    return replace(
        builder.phase(), items=reduction.items, bases=reduction.bases, first_items=reduction.first_items
    )
