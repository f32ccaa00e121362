"""Runs a kernel's loops and branches for many programs side by side, and reports their events.

All the programs take each operation together, as the threads of a warp do. Those that are not *active*, such
as programs that have left a loop or returned, compute values that nothing uses, and report nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from math import prod
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.problems import Ints
from l2sim.program.program import READ, UPDATE
from l2sim.readers.ttir import blocks
from l2sim.readers.ttir.arguments import Descriptor, Launch, Pointer
from l2sim.readers.ttir.arithmetic import Function, as_type, function_of
from l2sim.readers.ttir.blocks import Array, Block, Datum, constant, each_term, expanded, single
from l2sim.readers.ttir.contents import Contents
from l2sim.readers.ttir.dataflow import CONTROL, FOLDS, Access, Dataflow, branches_of, passed_by
from l2sim.readers.ttir.parsing import BasicBlock, Operation, Type, Value, refusal
from l2sim.readers.ttir.recording import Recorder, address_of, locate, storage_of
from l2sim.readers.ttir.units import Actions

MAX_ITERATIONS = 2**17  # This limits the turns of all loops, where programs that run side by side count once.
MAX_TOTAL_ITERATIONS = 2**25  # This limits the turns of all loops in all programs.
_IDS = ("tt.get_program_id", "tt.get_num_programs")
_MAX_INT32 = 2**31 - 1

Passed = list[Datum | None]
"""The values that leave a region. Those that no address or branch depends on are None."""


class ProgramsWait(Exception):
    """Some programs wait for others beside them, so the kernel must be evaluated one program at a time."""


@dataclass
class Evaluation:
    """What all the programs of one launch share while they are evaluated.

    Attributes:
        arguments: The values that the kernel's function takes in TTIR.
        carried_out: The stores and atomics that change the `contents`.
        has_lock: Whether programs may wait for one another, and so must run one at a time.
    """

    launch: Launch
    arguments: list[Any]
    dataflow: Dataflow
    actions: Actions
    carried_out: Collection[Operation]
    has_lock: bool
    iterations: int = 0
    total_iterations: int = 0
    functions: dict[Operation, Function] = field(default_factory=dict)

    def __post_init__(self) -> None:
        accesses = self.dataflow.accesses
        self.needed = self.dataflow.needed(
            value for each in self.carried_out for value in accesses[each].data
        )
        atomics = [each for each in accesses if accesses[each].kind == UPDATE and self.needs(each)]
        self.carried_out = {*self.carried_out, *atomics}
        self.has_lock |= any(operation.name == "tt.atomic_cas" for operation in self.carried_out)
        self.mixed = set(filter(self.dataflow.may_mix_tensors, accesses))
        self.contents = Contents(self.launch.storages, self.carried_out)
        inner = {step for each in self.dataflow.operations if each.name in FOLDS for step in each.walk()}
        for operation in self.dataflow.operations:
            is_special = operation.name in (*CONTROL, *_IDS) or operation in accesses or operation in inner
            if self.needs(operation) and not is_special:
                self.functions[operation] = function_of(operation)

    def needs(self, operation: Operation) -> bool:
        return not self.needed.isdisjoint(operation.results)

    def count_iterations(self, loop: Operation, turns: int, total: int) -> None:
        self.iterations, self.total_iterations = self.iterations + turns, self.total_iterations + total
        if self.iterations > MAX_ITERATIONS or self.total_iterations > MAX_TOTAL_ITERATIONS:
            raise InputError(
                f"with {loop}, the kernel's loops pass the limit of {MAX_ITERATIONS:,} turns in a row or "
                f"{MAX_TOTAL_ITERATIONS:,} in all programs; capture a smaller problem, or use larger blocks"
            )


class Programs:
    """The evaluation of some programs, which are numbered in the order that they are launched."""

    def __init__(self, evaluation: Evaluation, numbers: Ints, recorder: Recorder) -> None:
        self._shared, self._numbers, self._recorder = evaluation, numbers, recorder
        self._values: dict[Value, Any] = {}
        sizes = (storage.size_bytes for storage in evaluation.launch.storages)
        self._may_overflow = max(sizes, default=0) > _MAX_INT32

    def run(self) -> None:
        shared, kernel = self._shared, self._shared.dataflow.kernel
        given = [part for argument in shared.arguments for part in _as_data(argument)]
        for place, argument in enumerate(kernel.regions[0][0].arguments):
            if not argument.is_pointer and argument in shared.needed:
                given[place] = single(as_type(expanded(given[place]), argument.type))  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            self._function(kernel, list(given), np.ones(len(self._numbers), bool))

    def _function(self, function: Operation, arguments: Passed, active: Array) -> Passed:
        """Run a function's basic blocks. Each program takes its own path, which is how it returns early."""
        (region,) = function.regions
        branches = {block: list(branches_of(block.operations[-1], region)) for block in region}
        entered: dict[BasicBlock | None, tuple[Array, Passed]] = {region[0]: (active, arguments)}

        def enter(block: BasicBlock | None, chosen: Array, passed: Passed) -> None:
            if chosen.any():
                others, earlier = entered.get(block, (chosen, passed))
                entered[block] = others | chosen, _merged(chosen, passed, earlier)

        successors = {block: [target for target, _ in branches[block]] for block in region}
        try:
            order = list(TopologicalSorter(successors).static_order())[::-1]
        except CycleError:
            raise refusal(function, "it has a loop that is made of branches") from None
        for block in filter(entered.__contains__, order):
            active, last = entered[block][0], block.operations[-1]
            returned = self._block(block, entered[block][1], active)
            if not branches[block]:
                enter(None, active, returned)
            taken = self._scalar(last.operands[0]) if last.name == "cf.cond_br" else np.ones(1, bool)
            for (target, passed), chosen in zip(branches[block], (taken, ~taken), strict=False):
                enter(target, active & chosen, self._passed(passed))
        return entered[None][1]

    def _block(self, block: BasicBlock, arguments: Passed, active: Array) -> Passed:
        shared, values, lanes = self._shared, self._values, np.flatnonzero(active)
        values.update(zip(block.arguments, arguments, strict=True))
        for operation in block.operations:
            results: Any = []
            if function := shared.functions.get(operation):
                results = function(*[values[operand] for operand in operation.operands])
                if self._may_overflow and operation.name == "tt.addptr":
                    self._check_offsets(operation, active)
            elif access := shared.dataflow.accesses.get(operation):
                results = self._access(operation, access, active, lanes)
            elif operation.name in CONTROL:
                results = self._control(operation, active)
            elif operation.name in _IDS:
                results = self._program_id(operation)
            values.update(
                zip(operation.results, results if type(results) is list else [results], strict=False)
            )
            for action in shared.actions.after.get(operation, ()):
                self._recorder.record(action, lanes)
        return self._passed(passed_by(block))

    def _passed(self, names: list[Value]) -> Passed:
        return [self._values[name] if name in self._shared.needed else None for name in names]

    def _scalar(self, name: Value) -> Array:
        return expanded(self._values[name])

    def _program_id(self, operation: Operation) -> Block:
        """Return an id or a size of the grid. On Ascend, the id of the grid's last axis changes fastest."""
        grid, axis = self._shared.launch.grid, "xyz".index(operation.text.split()[0])
        if operation.name == "tt.get_num_programs":
            return constant(grid[axis])
        return single(blocks.uniform_if_equal(self._numbers // prod(grid[axis + 1 :]) % grid[axis]))

    def _check_offsets(self, operation: Operation, active: Array) -> None:
        """Refuse 32-bit offsets that are too large, or so far below zero that a product has wrapped round."""
        offsets = operation.operands[1]
        low, high = blocks.bounds(self._values[offsets])
        overflows = (high > _MAX_INT32) | (low < -_MAX_INT32 // 2)
        if offsets.type.bits == 32 and (active & overflows.ravel()).any():
            raise refusal(operation, "its 32-bit offsets overflow, so they must be cast to tl.int64")

    # ---- Loops, branches and calls ----

    def _control(self, operation: Operation, active: Array) -> Passed:
        match operation.name:
            case "scf.for":
                return self._for(operation, active)
            case "scf.while":
                return self._while(operation, active)
            case "scf.if":
                taken = self._scalar(operation.operands[0])
                sides = zip(operation.regions, (active & taken, active & ~taken), strict=False)
                passed = [self._block(region[0], [], chosen) for region, chosen in sides if chosen.any()]
                return _merged(taken, passed[0], passed[-1]) if passed else []
        callee = self._shared.dataflow.callee_of(operation)
        return self._function(callee, self._passed(operation.operands), active)

    def _for(self, loop: Operation, active: Array) -> Passed:
        first, end, step = map(self._scalar, loop.operands[:3])
        if (active & (step <= 0)).any():
            raise refusal(loop, "its step is not positive")
        turns = np.maximum(-((first - end) // step), 0) * active
        self._shared.count_iterations(loop, int(turns.max()), int(turns.sum()))
        carried = results = self._passed(loop.operands[3:])
        marker, is_wanted = self._shared.actions.at_turn.get(loop), self._shared.needs(loop)
        for turn in range(turns.max()):
            running = turns > turn
            if marker is not None:
                self._recorder.record(marker, np.flatnonzero(running))
            carried = self._block(loop.regions[0][0], [single(first + turn * step), *carried], running)
            if is_wanted:
                results = _merged(turns == turn + 1, carried, results)
        return results

    def _while(self, loop: Operation, active: Array) -> Passed:
        (test,), (body,) = loop.regions
        carried, results = self._passed(loop.operands), None
        while True:
            self._shared.count_iterations(loop, 1, int(active.sum()))
            earlier, changes = carried, self._shared.contents.changes
            passed = self._block(test, carried, active)
            goes_on = self._scalar(test.operations[-1].operands[0])
            results = _merged(active & ~goes_on, passed, results or passed)
            if not (active := active & goes_on).any():
                return results
            carried = self._block(body, passed, active)
            if changes == self._shared.contents.changes and all(map(blocks.is_same, earlier, carried)):
                if len(active) > 1:
                    raise ProgramsWait
                raise refusal(loop, "it never ends, or it waits for something that no earlier program does")

    # ---- Memory ----

    def _access(self, operation: Operation, access: Access, active: Array, lanes: Ints) -> Passed:
        """Report a load, a store or an atomic. Carry it out too, if an address or a branch depends on it."""
        shared = self._shared
        pointers, mask, block = self._pointers(operation, access)
        action = shared.actions.accesses[operation]

        def in_full(value: Block) -> Array:
            return blocks.in_full(value, block.shape, len(active))

        def touched() -> tuple[Array, Ints]:
            kept = in_full(blocks.add(mask, single(active.reshape(-1, *[1] * len(block.shape)))))
            return kept, in_full(pointers)[kept]

        parts = [mask]
        if operation in shared.mixed and len(addresses := touched()[1]):
            numbers = np.unique(locate(addresses, shared.launch.storages, operation)[0])
            parts = [blocks.add(mask, single(storage_of(expanded(pointers)) == each)) for each in numbers]
        for part in parts:
            for storage in self._recorder.record_access(
                action, operation, access.kind, block, pointers, part, lanes
            ):
                shared.contents.writers[storage].add(operation)
        if not (shared.needs(operation) or operation in shared.carried_out):
            return []
        (kept, addresses), data = touched(), [in_full(self._values[name]) for name in access.data]
        if access.kind == READ:
            found = shared.contents.read(operation, addresses, block)
        elif operation.results:
            found = shared.contents.update(operation, addresses, block, *(each[kept] for each in data))
        elif access.kind == UPDATE:
            raise refusal(operation, "an address or a branch depends on it, and l2sim cannot carry it out")
        else:
            shared.contents.write(operation, addresses, block, data[0][kept])
            return []
        result = data[0].copy() if data else np.zeros(kept.shape, found.dtype)
        result[kept] = found
        return [single(blocks.uniform_if_equal(result.reshape(-1, *operation.results[0].type.shape)))]

    def _pointers(self, operation: Operation, access: Access) -> tuple[Block, Block, Type]:
        """Return an access's pointers, its mask and the type of its block, however it was written."""
        block, (where, *offsets) = access.where[0].type, (self._values[name] for name in access.where)
        if not isinstance(where, tuple):
            return where, self._values[access.mask[0]] if access.mask else {}, block
        rank = len(block.shape)
        # A descriptor checks every axis against the tensor's size, and a block pointer only those it names.
        checked = range(rank) if offsets else operation.integers("boundaryCheck")
        base, sizes, strides = where[0], where[1 : 1 + rank], where[1 + rank : 1 + 2 * rank]

        def spread(scalar: Block) -> Block:
            return each_term(scalar, lambda term: term.reshape(len(term), -1, *[1] * (rank - 1)))

        pointers, mask = spread(base), {}  # type: Block, Block
        for axis, offset in enumerate(offsets or where[1 + 2 * rank :]):
            steps = np.arange(block.shape[axis]).reshape(1, *[1] * axis, -1, *[1] * (rank - 1 - axis))
            index = blocks.add(spread(offset), single(steps))
            stride_bytes = each_term(spread(strides[axis]), lambda term: term * block.element_bytes)
            pointers = blocks.add(pointers, blocks.multiply(index, stride_bytes))
            if axis in checked:
                before_end = blocks.add(index, each_term(spread(sizes[axis]), np.negative))
                after_start = blocks.add(each_term(index, np.negative), constant(-1, rank))
                mask = blocks.add(mask, blocks.is_negative(before_end), blocks.is_negative(after_start))
        # A descriptor's gather or scatter has a block of one row, and a whole block of indices for that row.
        rows = access.where[1].type.shape if offsets else ()
        return pointers, mask, block._replace(shape=rows + block.shape[len(rows) :])


def _merged(chosen: Array, new: Passed, old: Passed) -> Passed:
    pairs = zip(new, old, strict=True)
    return [first and second and blocks.merged(chosen, first, second) for first, second in pairs]


def _address(pointer: Pointer) -> int:
    return address_of(pointer.storage) + pointer.offset_bytes


def _as_data(argument: Any) -> list[Datum]:
    """Return the arguments of the function in TTIR that stand for one value."""
    if isinstance(argument, Pointer):
        return [constant(_address(argument))]
    if isinstance(argument, Descriptor):
        sizes = [constant(size) for size in argument.shape + argument.strides]
        return [(constant(_address(argument.base)), *sizes), *sizes]
    return [constant(int(argument) if isinstance(argument, bool) else argument)]
