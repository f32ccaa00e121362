"""What an expression in a Python source can stand for, apart from a number, a text, a list or a mapping."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from l2sim.readers.kernel_sources.values import OPERATORS, Number, Spot

_ARRAY_OPERATORS: dict[str, Callable[[Any, Any], Any]] = OPERATORS | {
    "min": np.minimum,
    "max": np.maximum,
    "<<": np.left_shift,
    "**": np.power,
}


@dataclass(eq=False)
class Scope:
    """The names of a module or of one call of a function."""

    node: ast.AST
    parent: "Scope | None" = None
    names: dict[str, Any] = field(default_factory=dict)

    def owner_of(self, name: str) -> "Scope | None":
        return self if name in self.names else self.parent and self.parent.owner_of(name)

    def get(self, name: str) -> Any:
        return owner.names[name] if (owner := self.owner_of(name)) else None


@dataclass(frozen=True, eq=False)
class Function:
    """A function of the source. `configs` are the arguments that an autotuner would try."""

    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    configs: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Name:
    """A name that comes from a library, such as `T.float16`. `owner` is what it is an attribute of."""

    last: str
    owner: Any = None


@dataclass(frozen=True, eq=False)
class Call:
    """A call to a library. It is also the value of that call, such as the buffer that `T.alloc_L1` gives.

    Attributes:
        name: The last name of the function.
        owner: What the function is an attribute of.
        arguments: The arguments that have no keyword.
        keywords: The others.
        node: Its syntax.
        spot: Its place.
        within: The calls in the `with` and `for` statements round it, from the outermost.
        guards: The conditions that lead to it and that are not known.
        scope: The names that are visible there.
    """

    name: str
    owner: Any
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    node: ast.AST
    spot: Spot
    within: tuple["Call", ...]
    guards: tuple[str, ...]
    scope: Scope

    def argument(self, index: int, keyword: str, default: Any = None) -> Any:
        return self.arguments[index] if index < len(self.arguments) else self.keywords.get(keyword, default)


@dataclass(frozen=True, eq=False)
class Region:
    """A part of a buffer or a tensor, such as `A[row, 0:64]`. `starts` has its first index on each axis."""

    whole: Any
    starts: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Formula:
    """A number that a kernel computes from the indices of its cores and loops, such as `cid // n_num`.

    Attributes:
        compute: A function from an array for each index to the formula's values.
        indices: The indices that it depends on. Each is the call that makes it, with its place among that
            call's results.
    """

    compute: Callable[[Mapping[tuple[Call, int], Any]], Any]
    indices: frozenset[tuple[Call, int]]

    @classmethod
    def of(cls, maker: Call, place: int = 0) -> "Formula":
        return cls(lambda values: values[maker, place], frozenset([(maker, place)]))


def combined(symbol: str, operands: list[Any]) -> Formula | Number:
    """Return the Formula for an operator, or for "select". It is an unknown number if an operand is."""
    formulas = [
        Formula(lambda _, value=int(each.value): value, frozenset())  # type: ignore[misc]
        if isinstance(each, Number) and each.value is not None
        else each
        for each in operands
    ]
    function = np.where if symbol == "select" else _ARRAY_OPERATORS.get(symbol)
    if not function or not all(isinstance(each, Formula) for each in formulas):
        return Number()
    indices = frozenset().union(*(each.indices for each in formulas))
    return Formula(lambda values: function(*(each.compute(values) for each in formulas)), indices)
