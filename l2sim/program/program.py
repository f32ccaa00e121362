"""The Program: strided transfers and compute steps, with no notion of tiles or schedules.

An item runs one shape at its own base addresses, so a Program's size grows with the number of
items plus the number of K steps, and not with their product.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from l2sim.problems import Ints

Table = NDArray[Any]

READ, WRITE, UPDATE = range(3)  # an update adds to what is there, so its misses fetch
A_SLOT, B_SLOT = 1, 2  # bits of the two L1 buffers
BOTH_SLOTS = A_SLOT | B_SLOT
NO_ITEM = -1
CROWDED_OPERANDS = 2  # an item counts the sharers of the first two only
PIPE_COUNT = 6  # of a Flow. A core's vector cores work as one, on equal shares of each step.
MTE2, CUBE, FIXPIPE, VECTOR_LOAD, VECTOR, VECTOR_STORE = range(PIPE_COUNT)
NO_WAIT = -(2**31)
MAX_LINES = 2**32  # of address space: the caches keep line numbers in 32 bits

TRANSFER = np.dtype(
    [
        ("offset", "i8"),  # bytes from the item's base for this operand
        ("rows", "i8"),
        ("row_bytes", "i8"),
        ("pitch_bytes", "i8"),
        ("pitch_elements", "i8"),
        ("k_offset", "i8"),  # which part of the item's K range this is; for listings only
        ("k_depth", "i8"),
        ("operand", "u1"),
        ("kind", "u1"),
        ("opens", "u1"),  # buffers in which it needs a free slot
        ("closes", "u1"),  # buffers whose slot is full once it ends
        ("bypass", "?"),
        ("fractal", "?"),
        ("exclusive", "?"),  # any transfer that touches one of its lines touches exactly the same ones
        ("task", "u1"),  # which of its item's `Phase.tasks` it serves; for pictures and traces only
    ],
    align=True,
)
# One panel's worth of cube steps. It needs a full slot in both buffers.
COMPUTE = np.dtype(
    [
        *((name, "i8") for name in ("steps", "a_bytes", "b_bytes", "macs")),
        ("vector_bytes", "i8"),  # in place of those: what the vector cores pass over, once for each pass
        ("idle_cycles", "f4"),  # for which it holds its pipe beside the work
        ("frees", "u1"),
    ],
    align=True,
)
# A row of the transfers or the computes. It waits until each of two pipes has ended so many operations,
# counted from the start of the item. A count below 1 reaches back into the core's earlier items.
OPERATION = np.dtype([("row", "i4"), ("counts", "i4", (2,)), ("pipes", "u1", (2,))], align=True)
SHAPE = np.dtype(
    [
        ("first_load", "i8"),
        ("loads", "i8"),
        ("lead_loads", "i8"),  # these stay first when the others rotate
        ("first_compute", "i8"),
        ("computes", "i8"),
        ("store", "i8"),  # index of its transfer; unused if there are no computes
    ]
)
ITEM = np.dtype(
    [
        ("shape_index", "i4"),
        ("successor", "i4"),  # the next item on the same core
        ("load_rotation", "i4"),
        ("compute_rotation", "i4"),
        ("frees", "u1"),  # buffers that it holds until its end
        ("sharers", "u2", (CROWDED_OPERANDS,)),  # cores that make the same loads at the same time
        ("crowd", "u2"),  # cores that move through K together, this one included
    ],
    align=True,
)


class Pipeline(NamedTuple):
    """How far one pipe of a core may run ahead of the next."""

    a_slots: int = 1
    b_slots: int = 1
    l0_slots: int = 1
    accumulators: int = 1
    unit_flag: bool = False
    preload: bool = False  # a store waits for the first load of the core's next item
    queued: bool = False  # items go to the first free core, and `successor` is not used
    awaits_loads: bool = False  # the kernel waits for each load to end before it starts the next
    staging_slots: int = 0  # tiles that may be stored for a Flow on the vector cores before it has used them


class Flow(NamedTuple):
    """What each pipe of a core does for each shape of item, one operation at a time."""

    operations: Table
    firsts: Ints  # [shape, pipe]
    counts: Ints


@dataclass(frozen=True, eq=False)
class Phase:
    """Work that ends in a barrier across all cores.

    A shape's loads, computes and store go through the GEMM `pipeline`. A `flow` has any other work. If there
    are both, the flow is the vector cores' alone, and its count for Fixpipe is of the pipeline's stores.
    """

    pipeline: Pipeline
    transfers: Table
    computes: Table
    shapes: Table
    items: Table
    bases: Ints  # [item, operand]
    first_items: Ints  # [core]
    macs_per_cycle: int = 1
    sync_cycles: float = 0
    store_widening: float = 1  # what a store moves, over what reaches C
    stores_to_vectors: bool = False  # Fixpipe then writes whole bursts, however C is aligned
    flow: Flow | None = None
    tasks: Ints | None = None  # [item, place], if an item may run several of the Plan's items; padded with -1

    @property
    def is_pipelined(self) -> bool:
        return bool(self.shapes["loads"].any())

    @property
    def flow_pipes(self) -> list[int]:
        """Those that take their operations from the flow."""
        first = VECTOR_LOAD if self.is_pipelined else MTE2
        return [pipe for pipe in range(first, PIPE_COUNT) if self.flow and self.flow.counts[0, pipe]]

    def operations_of(self, item: int, pipe: int) -> Table:
        assert self.flow
        place = self.items[item]["shape_index"], pipe
        return self.flow.operations[self.flow.firsts[place] :][: self.flow.counts[place]]

    def on_vector_cores(self) -> Table:
        """For each row of the transfers, whether they make it."""
        made = np.zeros(len(self.transfers), bool)
        if self.flow:
            pipes = np.tile(np.arange(PIPE_COUNT), len(self.shapes)).repeat(self.flow.counts.ravel())
            made[self.flow.operations["row"][np.isin(pipes, (VECTOR_LOAD, VECTOR_STORE))]] = True
        return made

    def transfers_of(self, shape: int) -> Table:
        """All of a shape's, which stand together."""
        firsts = self.shapes["first_load"]
        return self.transfers[firsts[shape] : firsts[shape + 1] if shape + 1 < len(firsts) else None]

    def loads_of(self, item: int) -> Ints:
        """The item's loads in program order, as indices into `transfers`."""
        shape = self.shapes[self.items[item]["shape_index"]]
        order: Ints = shape["first_load"] + np.arange(shape["loads"])
        lead = shape["lead_loads"]
        order[lead:] = np.roll(order[lead:], -self.items[item]["load_rotation"])
        return order

    def computes_of(self, item: int) -> Ints:
        shape = self.shapes[self.items[item]["shape_index"]]
        order: Ints = shape["first_compute"] + np.arange(shape["computes"])
        return np.roll(order, -self.items[item]["compute_rotation"])

    def items_of(self, core: int) -> Iterator[int]:
        item = int(self.first_items[core])
        while item != NO_ITEM:
            yield item
            item = int(self.items[item]["successor"])

    def total(self, per_transfer: Table) -> float:
        """The sum of a quantity over every transfer that the phase makes."""
        return float((per_transfer * self._repeats).sum())

    @property
    def transfer_count(self) -> int:
        return int(self._repeats.sum())

    @cached_property
    def _repeats(self) -> Table:
        """How often each row of `transfers` is made, in floats so that totals cannot overflow."""
        items_per_shape = np.bincount(self.items["shape_index"], minlength=len(self.shapes)).astype(float)
        return items_per_shape.repeat(np.diff(self.shapes["first_load"], append=len(self.transfers)))


@dataclass(frozen=True, eq=False)
class Program:
    """One launch. `end_address` is past every byte that it touches."""

    operands: tuple[str, ...]
    phases: tuple[Phase, ...]
    addresses: dict[int, int]  # by operand
    end_address: int

    @property
    def transfer_count(self) -> int:
        return sum(phase.transfer_count for phase in self.phases)
