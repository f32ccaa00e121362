"""Decides which operations run on the cube and which on the vector cores, as Ascend's compiler does.

The rules were read from what BiShengIR 1.2.0 makes of matmuls and flash attention for A2:

- A load that feeds a dot unchanged goes to L1. The cube multiplies only the rows and columns that it kept.
- A dot accumulates in L0C if it adds to another dot's result, or to a constant. Otherwise the vector cores do
  the addition, as for the rescaled output of flash attention.
- Fixpipe can round a dot's result and store it. Any other use of that result is work for the vector cores.
- A value that one unit makes and the other uses is *handed over*, through a workspace in L2.
- A loop that hands values over and has no inner loop or branch is *pipelined*. Each of its stages then runs
  for several turns before the next stage begins. The compiler also cuts up such a loop's dots to fit L0C.

Arithmetic on addresses and masks is free, since the compiler turns it into the strides of a copy.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from l2sim.program.capture import CUBE, VECTORS
from l2sim.program.program import READ
from l2sim.readers.ttir.buffers import least_buffers, likely_buffers
from l2sim.readers.ttir.dataflow import CONTROL, FOLDS, VIEWS, Dataflow
from l2sim.readers.ttir.parsing import BasicBlock, Operation, Value, refusal

_CONSTANTS = ("arith.constant", "ub.poison", "tt.make_range")
_ROUNDINGS = ("arith.truncf", "tt.fp_to_fp")
_CUBE_TYPES = {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "i8": "int8"}
# These are the passes over its data that an operation takes, from TileSim's table for the 910B1, as for
# attention. Other arithmetic takes two if it has two blocks as operands, and otherwise one.
_PASSES = {"divf": 4, "precise_divf": 4, "exp": 2, "exp2": 2, "extract_slice": 0, "extract": 0}
# The table lacks these, so their passes are assumed. Functions such as tanh are several instructions.
_PASSES |= dict.fromkeys(("log", "log2", "sqrt", "rsqrt", "precise_sqrt"), 2)
_PASSES |= dict.fromkeys(("divsi", "divui", "remsi", "remui", "remf", "scan", "gather"), 4)
_COMPOSITES = ("erf", "sin", "cos", "tanh", "extern_elementwise", "histogram", "sort")
_PASSES |= dict.fromkeys(_COMPOSITES, 8)


class Result(NamedTuple):
    """A value that one unit may have to hand over to the other, and the action that makes it."""

    action: int
    value: Value


Inputs = tuple[tuple[Result, ...], ...]
"""For each operand of an action, the results that it may be. It is whichever of them was made last."""


@dataclass
class Copy:
    """A load, a store or an atomic. A load that both units use is made by each."""

    kind: int
    units: tuple[int, ...]
    inputs: Inputs = ()


class Loaded(NamedTuple):
    """The action that loads an operand of a dot, and whether the dot takes that block transposed."""

    action: int
    is_transposed: bool


@dataclass
class Multiply:
    """A dot of these sizes, or a batch of them. `loads` has an entry for each of A and B."""

    batch: int
    sizes: tuple[int, int, int]
    dtype: str
    loads: list[Loaded | None] = field(default_factory=list)
    inputs: Inputs = ()


@dataclass
class Work:
    """One or more operations in a row on the vector cores. The fields are those of a Capture's steps."""

    vector_bytes: int
    register_bytes: int
    inputs: Inputs = ()


class Turn:
    """The start of one turn of a pipelined loop."""


class LoopEnd:
    """The end of a pipelined loop."""


Action = Copy | Multiply | Work | Turn | LoopEnd


class Actions:
    """What each operation of a kernel does on a core. An action goes by its place in `listed`.

    Attributes:
        accesses: The action of each load, store and atomic.
        after: The actions of any other operation.
        at_turn: The action that begins each turn of a pipelined loop.
        buffers: The least that the kernel needs of a core's buffers.
        likely_buffers: What it probably needs.
    """

    def __init__(self, dataflow: Dataflow) -> None:
        self.listed: list[Action] = []
        self.accesses: dict[Operation, int] = {}
        self.after: dict[Operation, list[int]] = {}
        self.at_turn: dict[Operation, int] = {}
        self._flow = dataflow
        self._dots = [operation for operation in dataflow.operations if operation.name == "tt.dot"]
        self._on_vectors: set[Operation] = set()
        self._makers: dict[Operation, int] = {}
        self._operands: list[tuple[Copy | Multiply | Work, list[Value]]] = []
        self._place_arithmetic()
        for owner in dataflow.functions + dataflow.operations:
            for region in owner.regions if owner.name not in FOLDS else ():
                for block in region:
                    self._add_block(block)
        for action, operands in self._operands:
            action.inputs += tuple(filter(None, map(self._results_in, operands)))
        for dot in self._dots:
            multiply = self.listed[self.after[dot][0]]
            assert isinstance(multiply, Multiply)
            multiply.loads = [self._load_of(operand) for operand in dot.operands[:2]]
        pipelined = self._pipeline_loops()
        in_ub = self._on_vectors.union(load for load in self._loads[VECTORS] if load in self.accesses)
        self.buffers = least_buffers([dot for dot in self._dots if dot not in pipelined], in_ub)
        handed_over = (dot for dot in self._dots if dot in self._loads[VECTORS] and dot in pipelined)
        self.likely_buffers = likely_buffers(dataflow, self._dots, in_ub.union(handed_over))

    def _origins(self, values: Iterable[Value]) -> list[Operation]:
        return [origin for value in values for origin in self._flow.origins(value, VIEWS)]

    def _is_in_l0c(self, value: Value) -> bool:
        """Return whether the value is the result of a dot, which only Fixpipe has rounded."""
        made = [origin for origin in self._origins([value]) if origin.name not in _CONSTANTS]
        return bool(made) and all(
            origin.name in ("tt.dot", *_ROUNDINGS) and origin not in self._on_vectors for origin in made
        )

    def _place_arithmetic(self) -> None:
        """Find the operations that the vector cores run, and the loads that each unit needs."""
        accesses = self._flow.accesses
        stored = [value for access in accesses.values() if access.kind != READ for value in access.data]
        multiplied = [value for dot in self._dots for value in dot.operands[:2]]
        data = self._flow.reached(
            stored + multiplied, lambda maker: () if maker in accesses else maker.operands
        )
        for operation in self._flow.operations:
            name, values = operation.name, operation.operands + operation.results
            if "dot" in name and name != "tt.dot":
                raise refusal(operation, "l2sim does not know how the cube would run it")
            if name == "tt.dot":
                added = [
                    each for each in self._origins(operation.operands[2:]) if each.name not in _CONSTANTS
                ]
                is_vector = bool(added) and all(
                    each.name != name or each in self._on_vectors for each in added
                )
            elif name in _ROUNDINGS and self._is_in_l0c(operation.operands[0]):
                is_vector = not all(user in accesses for user in self._flow.users[operation.results[0]])
            else:
                is_work = name not in (*VIEWS, *_CONSTANTS, *CONTROL) and operation not in accesses
                is_vector = is_work and any(value.type.shape for value in values)
            if is_vector and not data.isdisjoint(operation.results):
                self._on_vectors.add(operation)
        worked = [
            value for each in self._on_vectors for value in each.operands[2 * (each.name == "tt.dot") :]
        ]
        self._loads = {CUBE: self._origins(multiplied), VECTORS: self._origins(worked + stored)}

    def _add(self, action: Action) -> int:
        self.listed.append(action)
        return len(self.listed) - 1

    def _add_block(self, block: BasicBlock) -> None:
        usual_unit = (
            CUBE if self._dots else VECTORS
        )  # This unit's scalar pipe loads and stores single numbers.
        open_work: int | None = None
        for operation in block.operations:
            operands = operation.operands
            if access := self._flow.accesses.get(operation):
                if access.kind == READ:
                    units = tuple(unit for unit, loads in self._loads.items() if operation in loads)
                else:
                    is_block = bool(access.data[0].type.shape)
                    units = (CUBE if self._is_in_l0c(access.data[0]) else VECTORS,) * is_block
                self.accesses[operation] = self._add(copy := Copy(access.kind, units or (usual_unit,)))
                self._operands.append((copy, access.data if access.kind != READ else []))
            elif operation.name == "tt.dot":
                self._makers[operation] = number = self._add(multiply := _multiply_of(operation))
                self.after[operation] = [number]
                self._operands.append((multiply, operands[: 2 if operation in self._on_vectors else 3]))
                if operation in self._on_vectors:
                    size_bytes = operation.results[0].type.size_bytes
                    adding = Work(2 * size_bytes, size_bytes, ((Result(number, operation.results[0]),),))
                    if (rescaling := operands[2].maker) and self._only_rescales(rescaling):
                        self._add_to(adding, rescaling)
                    open_work = self._makers[operation] = self._add(adding)
                    self.after[operation].append(open_work)
                    continue
            elif operation in self._on_vectors and not self._only_rescales(operation):
                # Operations in a row are one action, unless a later one waits for the cube.
                if open_work is None or any(map(self._may_be_in_l0c, operands)):
                    open_work = self._add(Work(0, 0))
                    self.after[operation] = [open_work]
                work = self.listed[open_work]
                assert isinstance(work, Work)
                self._add_to(work, operation)
                self._makers[operation] = open_work
                continue
            if operation in self.accesses or operation.name in ("tt.dot", *CONTROL):
                open_work = None

    def _may_be_in_l0c(self, value: Value) -> bool:
        return any(each.name == "tt.dot" and each not in self._on_vectors for each in self._origins([value]))

    def _only_rescales(self, operation: Operation) -> bool:
        """Return whether this is vector work that only a dot adds to.

        The compiler moves it after that dot.
        """
        if operation not in self._on_vectors or operation.name == "tt.dot":
            return False
        user, *others = self._flow.users[operation.results[0]] or [operation]
        is_added_to = user.name == "tt.dot" and user.operands[2] in operation.results
        return is_added_to and user in self._on_vectors and not others

    def _add_to(self, work: Work, operation: Operation) -> None:
        """Add an operation's passes over its data to an action of the vector cores."""
        name, operands = operation.name.partition(".")[2], operation.operands
        values = operands[:1] if name == "insert_slice" else operands + operation.results
        size_bytes = max(value.type.size_bytes for value in values)
        passes = _PASSES.get(name, 1 + (sum(not _is_one_number(operand) for operand in operands) > 1))
        work.vector_bytes += passes * size_bytes
        work.register_bytes += (passes if name in _COMPOSITES else min(passes, 1)) * size_bytes
        self._operands.append((work, list(filter(self._may_be_in_l0c, operands))))

    def _results_in(self, value: Value) -> tuple[Result, ...]:
        origins = (each for each in self._origins([value]) if each in self._makers)
        return tuple(Result(self._makers[origin], origin.results[0]) for origin in origins)

    def _load_of(self, operand: Value) -> Loaded | None:
        maker, is_transposed = operand.maker, False
        while maker and maker.name == "tt.trans":
            maker, is_transposed = maker.operands[0].maker, not is_transposed
        if maker in self.accesses and len(operand.type.shape) == 2 and not self._flow.may_mix_tensors(maker):
            return Loaded(self.accesses[maker], is_transposed)
        return None

    def _pipeline_loops(self) -> set[Operation]:
        """Give the pipelined loops their actions, and return all the operations in them."""
        pipelined = set()
        for loop in self._flow.operations:
            body = list(loop.walk()) if loop.name == "scf.for" else []
            if any(operation.name in CONTROL for operation in body):
                continue
            own = {number: self.listed[number] for each in body for number in self.after.get(each, ())}
            if any(
                type(own.get(result.action, action)) is not type(action)
                for action in own.values()
                for results in getattr(action, "inputs", ())
                for result in results
            ):
                self.at_turn[loop], self.after[loop] = self._add(Turn()), [self._add(LoopEnd())]
                pipelined.update(body)
        return pipelined


def _is_one_number(value: Value) -> bool:
    return not value.type.shape or (
        value.maker is not None and value.maker.name in ("tt.splat", "arith.constant")
    )


def _multiply_of(dot: Operation) -> Multiply:
    left, right = (operand.type for operand in dot.operands[:2])
    dtype = "hf32" if "hf32" in dot.text else "fp8" if left.element.startswith("f8") else None
    if not (dtype := dtype or _CUBE_TYPES.get(left.element)):
        raise refusal(dot, f"the cube cannot multiply {left.element}")
    return Multiply(prod(left.shape[:-2]), (left.shape[-2], right.shape[-1], left.shape[-1]), dtype)
