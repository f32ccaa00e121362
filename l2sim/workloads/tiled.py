"""A user's own persistent kernel: a grid, and for each item its reads, its work and its writes."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, islice, product
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import Settings, setting
from l2sim.base.settings.units import format_bytes
from l2sim.base.settings.values import TEXT, integer, size
from l2sim.hardware import Soc
from l2sim.problems import EXTENT, Ints
from l2sim.problems.dtypes import INPUT_TYPE
from l2sim.problems.vector_work import VectorWork
from l2sim.program.flow import NO_STEP, ON_CUBE, ON_VECTOR, FlowBuilder
from l2sim.program.program import READ, Program, Table
from l2sim.schedules.bands import NGroup
from l2sim.schedules.budget import MAX_WIDTH
from l2sim.schedules.schedule import Schedule
from l2sim.schedules.spmd import Spmd
from l2sim.schedules.tasks import Sawtooth, TaskGrid, check_task_count
from l2sim.workloads.placement import Launch
from l2sim.workloads.streams import MAX_ACCESSES, Read, StreamCase, Streams, Write, end_of, listed
from l2sim.workloads.tasks import TaskCase
from l2sim.workloads.workload import Description

_BYTES_PER_ACCESS = 400
_UNMEASURED = (
    "No measurement backs this kernel's time: it rests on the chip's settings and on your description."
)


@dataclass(frozen=True, kw_only=True)
class Compute(Settings):
    """Work on what was read since the last Compute: on the cube, or on the vector cores.

    Args:
        macs: The multiply-adds that the cube makes.
        vector_bytes: The bytes that the vector cores pass over, counted once for each pass.

    Raises:
        InputError: If both are given, or neither is.
    """

    macs: int = setting(integer(0, 2**40), "multiply-adds on the cube", 0)
    vector_bytes: int = setting(size(0, 2**40), "that the vector cores pass over, once for each pass", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.macs) == bool(self.vector_bytes):
            raise InputError("a Compute must have either macs or vector_bytes")


Item = Callable[[int, int], Iterable[Read | Compute | Write] | None]


class _Step(NamedTuple):
    shape: int
    unit: int
    macs: int
    vector_bytes: int
    after: int  # the other unit's latest step that stores, which this step's reads wait for


@dataclass(frozen=True, init=False)
class TiledKernel:
    """A persistent kernel over a grid of `tiles_m` x `tiles_n` items, for `simulate`, `tune` and `order`.

    A core has two units: the cube and its vector cores. A Read goes to the unit of the next Compute, and a
    Write comes from the unit of the last Compute. A Read waits for the other unit's earlier Writes.
    The kernel is refused on a chip whose L1, L0C or UB cannot hold what one Compute reads or writes.

    Args:
        tiles_m: The rows of the grid.
        tiles_n: The columns of the grid.
        item: A function of `(m, n)` that gives that item's Reads, Computes and Writes in program order, or
            nothing if the item has no work. It is called once for each item, when the kernel is made.
        name: The kernel's name in headings. The default is the function's name.
        buffers: How many Computes ahead the cube's reads may run.
        dtype: The type of the cube's inputs, which sets its rate.

    Raises:
        InputError: If the function fails or gives anything else, or if the items pass the limit on accesses.
    """

    name: str
    tiles_m: int
    tiles_n: int
    buffers: int
    dtype: str
    digest: str = field(repr=False)

    def __init__(
        self, tiles_m: int, tiles_n: int, item: Item, *, name: str = "", buffers: int = 2, dtype: str = "fp16"
    ) -> None:
        tiles_m, tiles_n = EXTENT.parse("tiles_m", tiles_m), EXTENT.parse("tiles_n", tiles_n)
        check_task_count(tiles_m, tiles_n)
        buffers = integer(1, 64).parse("buffers", buffers)
        listing = _Listing(tiles_m, tiles_n, item, buffers)
        fields = {
            "name": TEXT.parse("name", name) or getattr(item, "__name__", "kernel"),
            "dtype": INPUT_TYPE.parse("dtype", dtype),
            "digest": listing.digest,
            "_listing": listing,
        }
        vars(self).update(fields, tiles_m=tiles_m, tiles_n=tiles_n, buffers=buffers)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __str__(self) -> str:
        return f"{self.name}, {self.tiles_m} x {self.tiles_n} items"


class _Listing:
    """The actions that a kernel's function gave, packed into tables.

    Each item that has work is a shape of its own.
    """

    def __init__(self, tiles_m: int, tiles_n: int, item: Item, buffers: int) -> None:
        self.shapes = np.full((tiles_m, tiles_n), -1)
        steps: list[_Step] = []
        copies: list[tuple[int, Read | Write]] = []
        for m, n in product(range(tiles_m), range(tiles_n)):
            if actions := _actions(item, m, n, MAX_ACCESSES - len(copies) - len(steps)):
                self.shapes[m, n] = steps[-1].shape + 1 if steps else 0
                _add_item(int(self.shapes[m, n]), actions, steps, copies)
        if not copies:
            raise InputError("no item reads or writes anything")
        streams = Streams.of([[copy for _, copy in copies]])
        table, owners = np.array(steps), np.array([step for step, _ in copies])
        shape, unit, macs, vector_bytes, after = table.T
        builder, transfers = FlowBuilder(buffers), streams.transfers
        builder.steps(unit, shape, np.arange(len(steps)), macs=macs, vector_bytes=vector_bytes)
        builder.copies(owners, transfers, np.where(transfers["kind"] == READ, after[owners], NO_STEP))
        self.operands, self.phase = streams.operands, builder.phase()
        self.macs, self.uses_vectors = sum(macs.tolist()), bool(vector_bytes.any())
        self.held_bytes = _held_bytes(table, owners, transfers, buffers)
        self.digest = hashlib.sha256(
            b"".join(map(bytes, (table, owners, self.shapes))) + streams.digest.encode()
        ).hexdigest()
        # Orders weigh an item by the bytes that it moves, and a column by those that its items share.
        moved_bytes = np.bincount(
            shape[owners], transfers["rows"] * 1.0 * transfers["row_bytes"], shape[-1] + 1
        )
        self.costs: Ints = np.where(self.shapes < 0, 0, 1 + moved_bytes[self.shapes]).astype(np.int64)
        self.column_bytes = _most_shared_bytes(np.nonzero(self.shapes >= 0)[1][shape[owners]], copies)


def _actions(item: Item, m: int, n: int, room: int) -> list[Read | Compute | Write]:
    try:
        actions = list(islice(item(m, n) or (), max(0, room) + 1))
    except Exception as error:
        raise InputError(f"item ({m}, {n}) failed: {type(error).__name__}: {error}") from error
    if len(actions) > room:
        raise InputError(f"the items have more than {MAX_ACCESSES:,} reads, computes and writes, the limit")
    for action in actions:
        if not isinstance(action, Read | Compute | Write):
            raise InputError(f"item ({m}, {n}) gave {action!r}; it must give Read, Compute and Write")
    return actions


def _add_item(
    shape: int,
    actions: list[Read | Compute | Write],
    steps: list[_Step],
    copies: list[tuple[int, Read | Write]],
) -> None:
    """Append one item's steps and copies. A copy that belongs to no Compute gets a step with no work."""
    unit, stored, needs_step = ON_CUBE, {ON_CUBE: NO_STEP, ON_VECTOR: NO_STEP}, True

    def add_step(macs: int = 0, vector_bytes: int = 0) -> None:
        steps.append(_Step(shape, unit, macs, vector_bytes, stored[ON_CUBE + ON_VECTOR - unit]))

    for action in actions:
        if isinstance(action, Compute):
            unit = ON_CUBE if action.macs else ON_VECTOR
            add_step(action.macs, action.vector_bytes)
        elif isinstance(action, Read):
            copies.append((len(steps), action))
        else:
            if needs_step:
                add_step()
            stored[unit] = len(steps) - 1
            copies.append((len(steps) - 1, action))
        needs_step = isinstance(action, Read)
    if needs_step:
        add_step()


def _held_bytes(steps: Ints, owners: Ints, transfers: Table, buffers: int) -> dict[str, int]:
    """Return the most that any item keeps in L1, in L0C, and in all of a core's UBs.

    `steps` has the columns of _Step, and `owners` the step of each transfer. A step with no work only passes
    data through, and so holds nothing.
    """
    shape, unit, macs, vector_bytes, _ = steps.T
    sizes = transfers["rows"] * 1.0 * transfers["row_bytes"] * (macs + vector_bytes > 0)[owners]
    is_read, on_cube = transfers["kind"] == READ, unit == ON_CUBE
    read, written = (np.bincount(owners, sizes * chosen, len(steps)) for chosen in (is_read, ~is_read))
    # L1 holds the reads of `buffers` steps in a row, but never those of two items.
    shape, read_before = shape[on_cube], np.concatenate([[0], np.cumsum(read[on_cube])])
    oldest = np.maximum(np.arange(len(shape)) + 1 - buffers, np.searchsorted(shape, shape))
    held = {
        "L1": read_before[1:] - read_before[oldest],
        "L0C": written[on_cube],
        "UB": np.maximum(read, written)[~on_cube],
    }
    return {buffer: int(amounts.max(initial=0)) for buffer, amounts in held.items()}


def _most_shared_bytes(columns: Ints, copies: list[tuple[int, Read | Write]]) -> int:
    """Return the most bytes that the items of any one column of the grid read more than once."""
    shared = Counter[int]()
    for (column, copy), count in Counter(
        zip(columns.tolist(), (copy for _, copy in copies), strict=True)
    ).items():
        if count > 1 and isinstance(copy, Read):
            shared[column] += copy.rows * copy.row_bytes
    return max(shared.values(), default=0)


@dataclass(frozen=True)
class TiledCase(TaskCase):
    """A TiledKernel, set up to run."""

    key = "tiledkernel"
    problem_type = TiledKernel

    work: TiledKernel

    @classmethod
    def restored(cls, record: Mapping[str, Any]) -> None:
        if cls.key in record:
            raise InputError(
                "a TiledKernel is a function, and l2sim never runs code from a saved file; call sweep again"
            )

    @property
    def _listing(self) -> _Listing:
        return vars(self.work)["_listing"]  # type: ignore[no-any-return]

    @cached_property
    def grid(self) -> TaskGrid:
        listing = self._listing
        return TaskGrid.of(self.soc, listing.costs, group_bytes=listing.column_bytes)

    @property
    def usual_order(self) -> Schedule:
        """The bands that pto-isa's rule for swizzleCountN gives."""
        return NGroup(min(MAX_WIDTH, self.grid.columns_that_fit))

    @property
    def program_bytes(self) -> int:
        return len(self._listing.phase.transfers) * _BYTES_PER_ACCESS

    def lower(self) -> list[Launch]:
        if isinstance(self.schedule, Sawtooth):
            raise InputError(f"schedule is {self.schedule}, but only attention has K and V to walk backwards")
        listing = self._listing
        if listing.uses_vectors:
            self.soc.check_vectors("a Compute with vector_bytes")
        self._check_fit()
        items = self.plan.items
        bases = np.zeros((len(self.plan), len(listing.operands)), np.int64)  # The user gave whole addresses.
        phase = self.phase_of(listing.phase, bases, listing.shapes[items.m, items.n])
        program = Program(listing.operands, (phase,), {}, end_of(listing.phase.transfers, self.soc))
        return [Launch.by_use(program, self.plan, self.soc)]

    def _check_fit(self) -> None:
        soc, buffers = self.soc, self.work.buffers
        rooms = {
            "L1": (soc.l1_size_bytes, f"the cube's reads, with buffers={buffers}"),
            "L0C": (soc.l0c_size_bytes, "the writes after one Compute on the cube"),
            "UB": (soc.ub_size_bytes * soc.vectors_per_core, "the data of one Compute on the vector cores"),
        }
        for buffer, (room_bytes, use) in rooms.items():
            if (needed_bytes := self._listing.held_bytes[buffer]) > room_bytes:
                raise InputError(
                    f"{self.work.name} needs {format_bytes(needed_bytes)} of {buffer} for {use}, but a core "
                    f"of {soc.name} has {format_bytes(room_bytes)}; cut the work into smaller steps"
                )

    def vector_work(self, start: str) -> VectorWork:
        return VectorWork(cores=self.plan.block_dim * self.soc.vectors_per_core * self._listing.uses_vectors)

    def describe(self) -> Description:
        flops = 2 * self._listing.macs
        operands = dict.fromkeys(self._listing.operands)
        return Description(
            operands, 1, str(self.plan.schedule), None, len(self.plan), flops, flops, dtype=self.work.dtype
        )

    def notes(self) -> list[str]:
        return [_UNMEASURED, *super().notes()]


def replaying(streams: Iterable[Iterable[Read | Compute | Write]], soc: Soc) -> StreamCase | TiledCase:
    """Return the case for `replay`.

    Streams that have a Compute run as a kernel with one item on each core.
    """
    actions, lengths = listed(streams, Read | Compute | Write)
    lists = [actions[end - length : end] for end, length in zip(accumulate(lengths), lengths, strict=True)]
    if not any(isinstance(action, Compute) for action in actions):
        return StreamCase(Streams.of(lists), soc)
    if len(lists) > soc.cores:
        raise InputError(f"there are {len(lists):,} streams; {soc.name} has {soc.cores} cores")
    return TiledCase(TiledKernel(1, len(lists), lambda _, core: lists[core], name="streams"), soc, Spmd(1, 1))
