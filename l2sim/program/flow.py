"""From steps on the cube and the vector cores to a Flow: who waits for whom, pipe by pipe."""

from dataclasses import replace
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.problems import Ints
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.program.program import (
    COMPUTE,
    ITEM,
    MTE2,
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

ON_CUBE, ON_VECTOR = MTE2, VECTOR_LOAD  # a unit is three pipes: loads, work and stores
NO_STEP = -1
_WORK, _STORE = 1, 2  # from a unit's first pipe
_RESULT_SLOTS = 2
_VECTOR_SLOTS = 2


def table_of(dtype: np.dtype[Any], count: int, **columns: Any) -> Table:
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
    # Joining the raw bytes skips NumPy's field-by-field copy, which is far slower.
    return np.concatenate([np.empty(0, np.uint8), *(table.view(np.uint8) for table in tables)]).view(dtype)


class FlowBuilder:
    """Collects the steps of every shape of item. A step is some loads, one piece of work, and some stores.

    Each unit takes its steps in order. Its loads run ahead of its work as far as its slots allow, and its
    work runs up to one result ahead of its stores. `cube_slots` are L1's, in steps.
    """

    def __init__(self, cube_slots: int) -> None:
        self._slots = {ON_CUBE: cube_slots, ON_VECTOR: _VECTOR_SLOTS}
        self._places: list[Ints] = []
        self._computes: list[Table] = []
        self._links: list[Ints] = []
        self._transfers: list[Table] = []
        self._followers = [np.zeros((2, 0), np.int64)]

    def steps(self, unit: Any, shapes: Ints, order: Any, **work: Any) -> Ints:
        """Add a step to each of these shapes, at a place in the unit's `order`. Returns their numbers.

        `work` has columns of COMPUTE.
        """
        first = sum(map(len, self._computes))
        self._places.append(np.stack(np.broadcast_arrays(shapes * PIPE_COUNT + unit, order)))
        self._computes.append(table_of(COMPUTE, len(shapes), steps=1, **work))
        return np.arange(first, first + len(shapes))

    def copies(self, steps: Ints, transfers: Table, after: Any = NO_STEP, runs_ahead: bool = True) -> None:
        """Add a load or a store to each step. A load also waits for the stores of the step `after`.

        Unless it `runs_ahead`, a load has a single buffer, and so waits for all its unit's earlier work.
        """
        self._links.append(np.stack(np.broadcast_arrays(steps, after, runs_ahead)))
        self._transfers.append(transfers)

    def follow(self, steps: Ints, after: Ints) -> None:
        """Make each step's work wait for that of the step `after`, which hands its result over directly.

        Such a step does not also wait for its own unit's earlier stores.
        """
        self._followers.append(np.stack([steps, after]))

    def phase(self) -> Phase:
        """With no items yet."""
        lanes, order = np.hstack(self._places)
        by_place = np.lexsort((order, lanes))
        lanes, ranks = lanes[by_place], np.argsort(by_place)
        transfers, (steps, after, runs_ahead) = joined(self._transfers), np.hstack(self._links)
        by_step = np.argsort(ranks[steps], kind="stable")
        transfers, steps, after = transfers.take(by_step), ranks[steps][by_step], after[by_step]
        after = np.where(after == NO_STEP, NO_STEP, ranks[after])
        loads, followers = transfers["kind"] == READ, ranks[np.hstack(self._followers)]
        flow = self._flow(lanes, steps, after, loads, runs_ahead[by_step], followers)
        shapes = np.zeros(len(flow.counts), SHAPE)
        shapes["first_load"] = np.searchsorted(lanes[steps] // PIPE_COUNT, np.arange(len(shapes)))
        computes, nothing = joined(self._computes, COMPUTE).take(by_place), np.zeros(0, np.int64)
        return Phase(Pipeline(), transfers, computes, shapes, np.zeros(0, ITEM), nothing, nothing, flow=flow)

    def _flow(
        self, lanes: Ints, steps: Ints, after: Ints, loads: Table, runs_ahead: Ints, followers: Ints
    ) -> Flow:
        """A lane is one unit of one shape. `lanes` is by step, and the next four are by transfer."""
        units, lane_starts = lanes % PIPE_COUNT, np.searchsorted(lanes, lanes)

        def so_far(counts: Ints) -> Ints:
            totals: Ints = np.cumsum(counts)
            return totals - (totals - counts)[lane_starts]

        own_stores = np.bincount(steps[~loads], minlength=len(lanes))
        worked, stored = so_far(np.ones_like(lanes)), so_far(own_stores)
        loaded = so_far(np.bincount(steps[loads], minlength=len(lanes)))
        slots = np.where(units == ON_CUBE, self._slots[ON_CUBE], self._slots[ON_VECTOR])
        ahead = np.where(runs_ahead, slots[steps], 1) * loads
        for_copies = operations_of(
            np.arange(len(steps)),
            (units[steps] + _WORK, worked[steps] - ahead),
            (units[after] + _STORE, np.where(after == NO_STEP, NO_WAIT, stored[after])),
        )
        for_work = operations_of(
            np.arange(len(lanes)), (units, loaded), (units + _STORE, stored - own_stores - _RESULT_SLOTS + 1)
        )
        following, followed = followers
        for_work["pipes"][following, 1] = units[followed] + _WORK
        for_work["counts"][following, 1] = worked[followed]
        queues = np.concatenate([lanes[steps] + _STORE * ~loads, lanes + _WORK])
        return flow_of(joined([for_copies, for_work], OPERATION), queues)


def operations_of(rows: Ints, first: tuple[Any, Any], second: tuple[Any, Any] = (0, NO_WAIT)) -> Table:
    """Each wait is a pipe and a count."""
    operations = table_of(OPERATION, len(rows), row=rows)
    for place, (pipes, counts) in enumerate((first, second)):
        operations["pipes"][:, place], operations["counts"][:, place] = pipes, counts
    return operations


def flow_of(operations: Table, queues: Ints) -> Flow:
    """Each operation's queue is its shape times PIPE_COUNT, plus its pipe. A queue keeps their order."""
    shapes = int(queues.max()) // PIPE_COUNT + 1
    counts = np.bincount(queues, minlength=shapes * PIPE_COUNT).reshape(shapes, PIPE_COUNT)
    if ((counts > 0) != (counts[0] > 0)).any():
        raise InputError(
            "items differ in which of the cube and the vector cores load, work or store; "
            "each must use the same ones"
        )
    firsts = (np.cumsum(counts) - counts.ravel()).reshape(counts.shape)
    return Flow(operations.take(np.argsort(queues, kind="stable")), firsts, counts)


def on_vector_cores(reduction: Phase, last_passes: int) -> Phase:
    """The same copies, made by the vector cores, which pass once over each load.

    They pass over the finished tile's sums `last_passes` more times.
    """
    builder, shapes = FlowBuilder(cube_slots=1), reduction.shapes
    owners = np.repeat(np.arange(len(shapes)), shapes["loads"])
    loads = np.delete(reduction.transfers, shapes["store"])
    lasts = np.cumsum(shapes["loads"]) - 1
    passed_bytes = loads["rows"] * loads["row_bytes"]
    passed_bytes[lasts] += last_passes * ACCUMULATOR_BYTES * loads["rows"][lasts] * loads["k_depth"][lasts]
    steps = builder.steps(ON_VECTOR, owners, np.arange(len(loads)), vector_bytes=passed_bytes)
    builder.copies(steps, loads)
    builder.copies(steps[lasts], reduction.transfers[shapes["store"]])
    return replace(
        builder.phase(), items=reduction.items, bases=reduction.bases, first_items=reduction.first_items
    )
