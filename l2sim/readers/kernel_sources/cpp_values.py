"""What a name in a C++ source can stand for, and what the standard library and CATLASS's helpers compute."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Union

from tree_sitter import Node

from l2sim.readers.kernel_sources.values import Number, Spot, Step, calculate

Value = Union[Number, "Type", "Instance", "Template", "Scope"]

_TYPE_BYTES = {
    **dict.fromkeys(("int8_t", "uint8_t", "char", "bool", "float8_e4m3_t", "float8_e5m2_t"), 1),
    **dict.fromkeys(("half", "fp16_t", "float16_t", "bfloat16_t", "int16_t", "uint16_t"), 2),
    **dict.fromkeys(("float", "int", "int32_t", "uint32_t"), 4),
    **dict.fromkeys(("double", "int64_t", "uint64_t", "size_t"), 8),
}
_ARITHMETIC = {"CeilDiv": "ceildiv", "min": "min", "Min": "min", "max": "max", "Max": "max"}
_MAX_PITCH = 65536  # IsNeedPadding, in CATLASS's examples/common/helper.hpp, pads rows that are this long.


class Binding(NamedTuple):
    """What a name stands for, and every place that uses it."""

    value: Value
    references: frozenset[Spot] = frozenset()


@dataclass(eq=False)
class Scope:
    """The names of a block, a namespace or a class. `imports` are base classes, or namespaces in use."""

    parent: "Scope | None" = None
    names: dict[str, Binding] = field(default_factory=dict)
    imports: list["Scope"] = field(default_factory=list)

    def member(self, name: str, seen: tuple["Scope", ...] = ()) -> Binding | None:
        others = (each.member(name, (*seen, self)) for each in self.imports if each not in seen)
        return self.names.get(name) or next(filter(None, others), None)

    def find(self, name: str) -> Binding | None:
        return self.member(name) or (self.parent.find(name) if self.parent else None)


@dataclass(frozen=True)
class Type:
    """A type, or any other name that the source does not define, without its namespaces.

    Attributes:
        name: Its last name, such as "GemmShape".
        arguments: Its template arguments.
        owner: The library's class or namespace of which it is a member.
        members: What it defines, if it is a class of the source's own.
        end: The place just before the `>` that closes its arguments.
    """

    name: str
    arguments: tuple[Value, ...] = ()
    owner: "Type | None" = field(default=None, compare=False)
    members: Scope | None = field(default=None, compare=False)
    end: Spot | None = field(default=None, compare=False)

    def nested(self) -> Iterator["Type"]:
        """Yield this type and all the types that it is made from."""
        yield self
        for part in (self.owner, *self.arguments):
            if isinstance(part, Type):
                yield from part.nested()

    def argument(self, index: int) -> Value:
        return self.arguments[index] if index < len(self.arguments) else Type("void")


@dataclass(frozen=True, eq=False)
class Instance:
    """A variable of a class. `count` is its length if it is an array, and `calls` enclose its declaration."""

    type: Type
    arguments: tuple[Value, ...] = ()
    count: Number | None = None
    calls: tuple["Instance", ...] = ()


@dataclass(frozen=True, eq=False)
class Template:
    """A function, or a template of an alias, a class or a constant. It is evaluated where it is used.

    `forms` has the template's parameters and its definition, for each overload or specialisation.
    """

    scope: Scope
    forms: list[tuple[Node | None, Node]]


def as_number(value: Value) -> Number:
    """Return the value as a number, which is not known unless it is one. TLA's `Int<128>` counts as one."""
    if isinstance(value, Instance) and value.type.name == "Int":
        value = value.type
    if isinstance(value, Type) and value.name in ("Int", "C", "integral_constant") and value.arguments:
        value = value.arguments[-1]
    if isinstance(value, Type) and value.end:
        return Number(trail=(Step(value.end, value.name),), names=frozenset([value.name]))
    return value if isinstance(value, Number) else Number()


def is_known(value: Value) -> bool:
    if isinstance(value, Type):
        is_member = value.name == "decltype" or (value.owner and value.owner.arguments)
        return not is_member and all(map(is_known, value.arguments))
    return isinstance(value, Number) and value.value is not None


def library_name(name: str, steps: tuple[Step, ...]) -> Value:
    """Return what a name without arguments stands for if the source does not define it."""
    if re.fullmatch(r"_\d+", name):
        return Type("Int", (Number(int(name[1:]), tuple(s._replace(form="tla::Int<{}>") for s in steps)),))
    return Type(name, end=steps[0].spot if steps else None)


def library_template(named: Type) -> Value:
    """Return what one of the standard library's templates gives, or any other template as it is."""
    name, arguments = named.name, named.arguments
    if name == "conditional_t" and len(arguments) == 3:
        holds = as_number(arguments[0])
        return holds if holds.value is None else arguments[1 if holds.value else 2]
    if name in ("is_same_v", "is_void_v"):
        pair = named.argument(0), named.argument(1)
        return Number(pair[0] == pair[1] if all(map(is_known, pair)) else None)
    return named


def library_member(owner: Type, name: str) -> Value:
    """Return a member of a library's class, such as `GemmShape<128, 256, 64>::N`."""
    if (owner.name, name) in (("conditional", "type"), ("is_same", "value"), ("is_void", "value")):
        return library_template(Type(f"{owner.name}_{name[0]}", owner.arguments))
    if owner.name == "GemmShape" and len(owner.arguments) == 3 and set(name) <= set("MNK"):
        size = Number(1)
        for axis in name:
            size = calculate("*", size, as_number(owner.arguments["MNK".index(axis)]))
        return Number(size.value, names=size.names)
    if owner.name == "GemmType" and name in ("Element", "Layout"):
        return owner.argument(int(name == "Layout"))
    if owner.name == "ElementAccumulatorSelector" and isinstance(element := owner.argument(0), Type):
        return Type("int32_t" if element.name.startswith("int") else "float")
    if owner.name.startswith("Tile") and name in ("DType", "Rows", "Cols"):  # These are pto-isa's tiles.
        return owner.argument(("DType", "Rows", "Cols").index(name) + (owner.name == "Tile"))
    if name == "value":
        return Number(as_number(owner).value)
    return Type(name, owner=owner)


def size_of(value: Value) -> Number:
    return Number(_TYPE_BYTES.get(value.name) if isinstance(value, Type) else None)


def library_call(function: Type, arguments: Sequence[Value]) -> Value:
    """Return the result of a library's function. It is an unknown number for all but a few."""
    name, numbers = function.name, [as_number(each) for each in arguments]
    first = arguments[0] if arguments else None
    if (name.endswith("_cast") or name in _TYPE_BYTES) and len(numbers) == 1:
        return (
            Number() if name in ("float", "double") or function.argument(0) == Type("float") else numbers[0]
        )
    if name in _ARITHMETIC and len(numbers) == 2:
        return calculate(_ARITHMETIC[name], *numbers)
    if name == "RoundUp" and len(numbers) == 2:
        return calculate("*", calculate("ceildiv", *numbers), numbers[1])
    if (
        name == "get"
        and isinstance(first, Instance)
        and (index := as_number(function.argument(0)).value) is not None
    ):
        return Number(as_number(first.type.argument(index)).value)
    if name == "MakeLayout" and function.owner:
        return Instance(function.owner, tuple(arguments))
    if name == "IsNeedPadding" and isinstance(first, Instance) and len(numbers) == 2:
        return _needs_padding(first, numbers[1])
    if name == "GemmCoord":
        return Instance(function, tuple(arguments))
    return Number(names=frozenset([name]).union(*(each.names for each in numbers)))


def _needs_padding(layout: Instance, multiple: Number) -> Number:
    if layout.type.name in ("zN", "nZ"):
        return Number(False)
    if layout.type.name not in ("RowMajor", "ColumnMajor") or len(layout.arguments) != 2:
        return Number()
    pitch = as_number(layout.arguments[layout.type.name == "RowMajor"])
    return calculate("|", calculate(">=", pitch, Number(_MAX_PITCH)), calculate("%", pitch, multiple))
