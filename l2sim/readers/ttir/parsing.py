"""Reads the text of TTIR into operations, each with its operands, its types and its line of source.

Triton's bindings do not show an operation's attributes, so its printed form is the only whole view of it.
MLIR prints one operation on each line, and ends a line with `{` to open a region.
"""

import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import NamedTuple
from urllib.parse import unquote

from l2sim.base.errors import InputError

_NAME = r"%[\w.$-]+(?:#\d+)?"
_STRING = r'"(?:[^"\\]|\\.)*"'
_HEAD = re.compile(r'(?:(%.*?) = )??"?([a-z_]+(?:\.\w+)+)"?(.*)')
_TYPE = re.compile(r"[\w!.]*<[^\s()]*>|\b(?:[su]?i\d+|b?f\d\w*|index)\b")
_ARGUMENT = re.compile(rf"({_NAME}): ({_TYPE.pattern})")
_PLACE = re.compile(r'(#loc\d*)|"((?:[^"\\]|\\.)*)":(\d+)')
_TRITON_LIBRARY = re.compile(r"[/\\]triton[/\\](language|triton_patch)[/\\]")


@cache
def _bits_of(element: str) -> int:
    width = re.search(r"\d+", element)
    return int(width[0]) if width else 64  # The type `index` states no width.


class Type(NamedTuple):
    """The shape and the elements of a value. A scalar has an empty shape.

    For a pointer, a block pointer or a descriptor, they are those of what a load through it would give.
    """

    shape: tuple[int, ...]
    element: str

    @property
    def bits(self) -> int:
        return _bits_of(self.element)

    @property
    def element_bytes(self) -> int:
        return max(1, self.bits // 8)

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.element_bytes

    @property
    def is_float(self) -> bool:
        return "f" in self.element


@dataclass(eq=False)
class Value:
    """A result of the `maker`, or else an argument of a function, a loop or a basic block."""

    type: Type
    is_pointer: bool = False
    maker: "Operation | None" = None


@dataclass(eq=False)
class BasicBlock:
    """Operations that run one after another. The last may pass values on, or branch to another block."""

    label: str = ""
    arguments: list[Value] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    """One operation, such as `tt.load`.

    Attributes:
        text: All that follows its name, apart from strings and its location. Its attributes are found there.
        regions: Its bodies, such as the two branches of an `scf.if`. Each is a list of basic blocks.
        place: The file and the line that it came from, if they are known.
    """

    name: str
    text: str
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    regions: list[list[BasicBlock]] = field(default_factory=list)
    place: tuple[str, int] | None = None

    def integers(self, attribute: str) -> list[int]:
        """Return the numbers of an attribute, such as [1, 0] for `order = array<i32: 1, 0>`, or else none."""
        found = re.search(rf"\b{attribute} = (?:array<i\d+:?([^>]*)>|(-?\d+))", self.text)
        return [int(number) for number in re.findall(r"-?\d+", found[1] or found[2] or "")] if found else []

    def walk(self) -> Iterator["Operation"]:
        """Yield every operation in its regions, at any depth, in the order of the text."""
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield operation
                    yield from operation.walk()

    def __str__(self) -> str:
        """Name the operation for a user, as in "tt.load at kernel.py, line 12 (x = tl.load(p))"."""
        if self.place is None:
            return self.name
        source = linecache.getline(*self.place).strip()
        return f"{self.name} at {self.place[0]}, line {self.place[1]}" + f" ({source})" * bool(source)


def refusal(operation: Operation, reason: str) -> InputError:
    """Return the error for an operation that l2sim cannot follow."""
    return InputError(f"cannot follow {operation}: {reason}")


def parse(text: str) -> list[Operation]:
    """Return the functions of a module. The kernel is the first."""
    lines = [line.strip() for line in text.splitlines()]
    locations = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
    module = Operation("module", "", [], regions=[[BasicBlock()]])
    unfinished = [(module, "")]  # These are the operations whose regions are open, with their results' names.
    values: dict[str, Value] = {}

    def define(name: str, written_type: str, maker: Operation | None = None) -> Value:
        values[name] = _value_of(written_type, maker)
        return values[name]

    def finish(operation: Operation, names: str, last_line: str) -> None:
        listed = list(_result_names(names))
        types = _result_types(operation, last_line, len(listed))
        operation.results = [define(*each, operation) for each in zip(listed, types, strict=True)]
        operation.place = _place_of(last_line.rpartition(" loc(")[2], locations)

    for line in lines:
        if not line or line.startswith(("#", "module")):
            continue
        owner, names = unfinished[-1]
        if line.startswith("^"):
            region, label = owner.regions[-1], re.split("[(:]", line)[0]
            if region[-1].operations:
                region.append(BasicBlock())
            region[-1].label = label
            region[-1].arguments = [define(*argument) for argument in _ARGUMENT.findall(line)]
        elif line.startswith("}") and line.endswith("{"):
            owner.regions.append([BasicBlock()])
        elif line.startswith("}"):
            if owner is not module:
                finish(unfinished.pop()[0], names, line)
        elif head := _HEAD.fullmatch(line):
            operation, arguments = _operation(head[2], head[3], values)
            owner.regions[-1][-1].operations.append(operation)
            if line.endswith("{"):
                operation.regions.append([BasicBlock("", [define(*argument) for argument in arguments])])
                unfinished.append((operation, head[1] or ""))
            else:
                finish(operation, head[1] or "", line)
        else:
            raise InputError(f"cannot read this line of the kernel's TTIR: {line[:200]}")
    return module.regions[0][0].operations


def _plain(text: str) -> str:
    """Return the text of a line without its strings and its final location.

    A function's name is a string too if it has odd characters. It is kept, in hexadecimal.
    """
    text = re.sub(rf"(@?){_STRING}", lambda found: f"@{found[0].encode().hex()}" if found[1] else '""', text)
    return re.sub(r" loc\(\S*\)$", "", text)


def _operation(name: str, rest: str, values: dict[str, Value]) -> tuple[Operation, list[tuple[str, str]]]:
    """Return the operation that a line begins, and the names and types of its first region's arguments."""
    text = _plain(rest)
    if name == "tt.func":
        return Operation(name, text, []), _ARGUMENT.findall(text)
    # A loop binds its arguments in its first line, as in `scf.for %i = %0 to %9 ... iter_args(%sum = %zero)`.
    bound = re.findall(rf"({_NAME}) = ", text)
    used = re.findall(_NAME, re.sub(rf"{_NAME} = ", "", text))
    operation = Operation(name, text, [values[each] for each in used])
    if name == "scf.for":
        types = [text.split()[-2] if " : " in text else "index", *_TYPE.findall(text.partition("->")[2])]
    else:
        types = _TYPE.findall(text.rpartition(" : ")[2])
    return operation, list(zip(bound, types, strict=False))


def _result_names(names: str) -> Iterator[str]:
    """Yield the names by which results are used. For `%5:2`, those are `%5#0` and `%5#1`."""
    for name, count in re.findall(rf"({_NAME})(?::(\d+))?", names):
        yield from (f"{name}#{index}" for index in range(int(count))) if count else [name]


def _result_types(operation: Operation, last_line: str, count: int) -> list[str]:
    """Return the written types of an operation's results. Most operations end with them."""
    if not count:
        return []
    if operation.name.startswith("scf."):
        return _TYPE.findall(operation.text.partition("->")[2])[:count]
    ending = re.sub(r"\{[^{}]*\}", "", _plain(last_line)).rpartition(" : ")[2]
    types = _TYPE.findall(re.split(" -> | to | into ", ending)[-1]) or ["i1"]  # `true` has no written type.
    last = _value_of(types[-1], None).type
    sides = "".join(f"{side}x" for side in last.shape)
    implied = {
        "tt.addptr": types[0],
        "tt.load": f"tensor<{sides}{last.element}>",
        "tensor.extract": last.element,
        **dict.fromkeys(("arith.cmpi", "arith.cmpf"), f"tensor<{sides}i1>"),
    }
    return types if len(types) == count > 1 else [implied.get(operation.name, types[-1])] * count


def _value_of(written_type: str, maker: Operation | None) -> Value:
    shape = tuple(map(int, re.findall(r"(?<=[<x])(\d+)(?=x)", written_type)))
    element = re.findall(r"(?:[su]?i\d+|b?f\d\w*|index)", written_type)[-1]
    is_pointer = "!tt." in written_type or written_type.startswith("<")
    return Value(Type(shape, element), is_pointer, maker)


def _place_of(location: str, locations: dict[str, str]) -> tuple[str, int] | None:
    """Return the innermost line of a location that is the user's, and not one of Triton's own library."""
    for alias, path, line in _PLACE.findall(location):
        if alias and (place := _place_of(locations.get(alias, ""), locations)):
            return place
        # MLIR writes a byte that is not plain ASCII as a backslash and two hexadecimal digits.
        path = unquote(re.sub(r"\\([0-9A-F]{2})", r"%\1", path.replace("%", "%25")))
        if path and not _TRITON_LIBRARY.search(path):
            return path, int(line)
    return None
