"""Finds where each value of a kernel comes from, across its loops, branches and calls."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from l2sim.program.program import READ, UPDATE, WRITE
from l2sim.readers.ttir.parsing import BasicBlock, Operation, Value, refusal

CONTROL = ("scf.for", "scf.if", "scf.while", "tt.call")
# These only arrange or repeat the elements of their operand.
VIEWS = ("tt.trans", "tt.reshape", "tt.expand_dims", "tt.broadcast", "tt.splat", "tt.bitcast", "tt.unsplat")
FOLDS = ("tt.reduce", "tt.scan")  # Their regions only say how two elements combine.
# Each of these passes values to a region, to a basic block or back to the operation that owns its region.
PASSING = ("scf.yield", "scf.condition", "tt.return", "cf.br", "cf.cond_br")
# Any other operation that takes a pointer might touch memory in a way that l2sim does not know.
_ON_POINTERS = (
    *("tt.addptr", "tt.advance", "tt.make_tensor_ptr", "tt.make_tensor_descriptor", "tt.ptr_to_int"),
    *("arith.select", "tt.annotation", "tt.print", *VIEWS, *CONTROL, *PASSING),
)


class Access(NamedTuple):
    """The parts that the operands of a load, a store or an atomic play.

    Attributes:
        kind: READ, WRITE or UPDATE.
        where: The pointer. For a descriptor, the offsets of the block follow it.
        data: What is stored. For a load, this is what stands in for the elements that are masked out.
    """

    kind: int
    where: list[Value]
    mask: list[Value]
    data: list[Value]


def access_of(operation: Operation) -> Access | None:
    """Return how the operation touches memory, or None if it does not."""
    operands = operation.operands
    match operation.name.replace("experimental_", ""):
        case "tt.load":
            return Access(READ, operands[:1], operands[1:2], operands[2:])
        case "tt.store":
            return Access(WRITE, operands[:1], operands[2:], operands[1:2])
        case "tt.atomic_rmw":
            return Access(UPDATE, operands[:1], operands[2:], operands[1:2])
        case "tt.atomic_cas":
            return Access(UPDATE, operands[:1], [], operands[1:])
        case "tt.descriptor_load" | "tt.descriptor_gather":
            return Access(READ, operands, [], [])
        case "tt.descriptor_store" | "tt.descriptor_scatter":
            return Access(WRITE, operands[:-1], [], operands[-1:])
        case "tt.descriptor_reduce":
            return Access(UPDATE, operands[:-1], [], operands[-1:])
    return None


def branches_of(operation: Operation, region: list[BasicBlock]) -> Iterator[tuple[BasicBlock, list[Value]]]:
    """Yield each block to which a `cf.br` or a `cf.cond_br` may go, with the values that it passes there."""
    passed = iter(operation.operands[operation.name == "cf.cond_br" :])
    for label in re.findall(r"\^\w+", operation.text):
        (block,) = (block for block in region if block.label == label)
        yield block, [next(passed) for _ in block.arguments]


def passed_by(block: BasicBlock) -> list[Value]:
    """Return the values that a block hands back to its owner. MLIR does not print an empty `scf.yield`."""
    last = block.operations[-1] if block.operations else None
    if last is None or not last.name.endswith((".yield", ".return", ".condition")):
        return []
    return last.operands[last.name == "scf.condition" :]


class Dataflow:
    """A kernel's operations, and the values that may reach each argument and each result of a region.

    Raises InputError if the kernel has an operation whose effect on memory or on control is unknown.
    """

    def __init__(self, functions: list[Operation]) -> None:
        self.functions, self.kernel = functions, functions[0]
        self._by_symbol = {_symbol_of(function): function for function in functions}
        self.operations = [operation for function in functions for operation in function.walk()]
        self.accesses = {each: access for each in self.operations if (access := access_of(each))}
        self.users = defaultdict[Value, list[Operation]](list)
        self._passed = defaultdict[Value, list[Value]](list)
        for operation in [*functions, *self.operations]:
            self._check(operation)
            self._link(operation)
            for operand in operation.operands:
                self.users[operand].append(operation)

    def callee_of(self, call: Operation) -> Operation:
        return self._by_symbol[_symbol_of(call)]

    def needed(self, roots: Iterable[Value]) -> set[Value]:
        """Return the values that must be evaluated for the addresses, the masks, the branches and `roots`."""
        wanted = [*roots, *(value for each in self.accesses.values() for value in each.where + each.mask)]
        for operation in self.operations:
            if operation.name in ("scf.if", "scf.condition", "cf.cond_br", "scf.for"):
                wanted += operation.operands[: 3 if operation.name == "scf.for" else 1]

        def inputs(operation: Operation) -> list[Value]:
            if operation.name == "tt.dot":
                raise refusal(operation, "an address or a branch depends on its result, which is not known")
            return operation.operands + [value for inner in operation.walk() for value in inner.operands]

        return self.reached(wanted, inputs)

    def reached(self, values: Iterable[Value], inputs: Callable[[Operation], Iterable[Value]]) -> set[Value]:
        """Return these values and all that they come from. `inputs` says where to go on from an operation."""
        found, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                is_passed = value.maker is None or value.maker.name in CONTROL
                pending += self._passed[value] if is_passed or not value.maker else inputs(value.maker)
        return found

    def origins(self, value: Value, views: Collection[str]) -> list[Operation]:
        """Return the operations that may have made this value, looking through those named in `views`."""
        reached = self.reached([value], lambda maker: maker.operands[: maker.name in views])
        makers = {each.maker for each in reached if each.maker and each.maker.name not in (*views, *CONTROL)}
        return [operation for operation in self.operations if operation in makers]

    def may_mix_tensors(self, access: Operation) -> bool:
        """Return whether one block's pointers may lead to several tensors, as after a `tl.where`."""
        origins = self.origins(access.operands[0], (*VIEWS, "tt.addptr"))
        return any(
            each.name in ("arith.select", "tt.int_to_ptr") and each.operands[0].type.shape for each in origins
        )

    def _check(self, operation: Operation) -> None:
        name = operation.name
        if operation.regions and name not in (*CONTROL, *FOLDS, "tt.func"):
            raise refusal(operation, "l2sim does not know when its body runs")
        takes_pointer = any(operand.is_pointer for operand in operation.operands)
        if takes_pointer and name not in _ON_POINTERS and operation not in self.accesses:
            raise refusal(operation, "l2sim does not know which memory it touches")

    def _link(self, operation: Operation) -> None:
        def link(receivers: list[Value], given: list[Value]) -> None:
            for receiver, value in zip(receivers, given, strict=False):
                self._passed[receiver].append(value)

        blocks = [region[0] for region in operation.regions]
        match operation.name:
            case "scf.for":
                for given in operation.operands[3:], passed_by(blocks[0]):
                    link(blocks[0].arguments[1:], given)
                    link(operation.results, given)
            case "scf.if":
                for block in blocks:
                    link(operation.results, passed_by(block))
            case "scf.while":
                test, body = blocks
                link(test.arguments, operation.operands)
                link(test.arguments, passed_by(body))
                link(body.arguments, passed_by(test))
                link(operation.results, passed_by(test))
            case "tt.call":
                (region,) = self.callee_of(operation).regions
                link(region[0].arguments, operation.operands)
                for block in region:
                    link(operation.results, passed_by(block))
            case "tt.func":
                for region in operation.regions:
                    for block in region:
                        for target, given in branches_of(block.operations[-1], region):
                            link(target.arguments, given)


def _symbol_of(operation: Operation) -> str:
    return str(re.findall(r"@[^\s(]+", operation.text)[0])
