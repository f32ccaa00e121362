"""Numbers that remember where in a source they were written, and the files that a source consists of."""

import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.files.encoding import encoding_of
from l2sim.base.files.text import read_text, reading

MAX_SOURCE_BYTES = 2**20
MAX_STEPS = 300_000  # Following a source may visit this many statements and expressions.
_MAX_BITS = 128  # A longer number is no size, and could take without limit to compute.
# Among the names of a Number, these mark one that the user gave, and one that the host sets at run time.
GIVEN, RUN_TIME = "(given)", "(run time)"

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<<": lambda a, b: a << min(b, _MAX_BITS),
    ">>": operator.rshift,
    "**": lambda a, b: int(a ** min(b, _MAX_BITS)),
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "min": min,
    "max": max,
    "ceildiv": lambda a, b: -(-a // b),
}


class Spot(NamedTuple):
    """A stretch of a file, in bytes of its text as UTF-8. It is empty where an argument was left out."""

    file: str
    start: int
    end: int
    line: int

    def __str__(self) -> str:
        return f"line {self.line} of {os.path.basename(self.file)}"


class Step(NamedTuple):
    """One place at which a number is written, as digits, as a name or as an expression.

    Attributes:
        spot: The place.
        name: The name that is written there, if it is one.
        references: Every place that uses that name.
        is_followed: Whether the name is a constant of the kernel, so that its other uses must change with it.
        form: How a new value is written at this place.
        after: The arguments that were left out before this one, and that must be written with it.
    """

    spot: Spot
    name: str = ""
    references: frozenset[Spot] = frozenset()
    is_followed: bool = False
    form: str = "{}"
    after: tuple["Number", ...] = ()


@dataclass(frozen=True)
class Number:
    """A whole number or a truth value in a source. Two numbers are equal if their values are.

    Attributes:
        value: The value, or None if it is not known without running the source.
        trail: Where it is written. For `Shape<BM>` after `BM = 128`, that is the BM and then the 128.
        names: The names of all the constants from which it was computed.
        factors: The two factors, if it is a product.
    """

    value: int | None = None
    trail: tuple[Step, ...] = field(default=(), compare=False)
    names: frozenset[str] = field(default=frozenset(), compare=False)
    factors: tuple["Number", ...] = field(default=(), compare=False)

    def through(self, step: Step) -> "Number":
        """Return the number as it is seen from a place that names it."""
        return replace(self, trail=(step, *self.trail), names=self.names | {step.name})

    def known(self, what: str) -> int:
        """Return the value. Raises InputError, naming `what` and its place, if the value is not known."""
        if self.value is not None:
            return int(self.value)
        named = [step for step in self.trail if step.name] or self.trail
        origin = f", which is {named[-1].name or 'an expression'} on {named[-1].spot}," if named else ""
        raise InputError(f"{what}{origin} has no value that can be known without running the source")


def calculate(symbol: str, a: Number, b: Number) -> Number:
    """Apply one of `OPERATORS`. The result is not known if an operand is not, or if there is no result."""
    value = None
    if a.value is not None and b.value is not None and symbol in OPERATORS:
        try:
            value = OPERATORS[symbol](a.value, b.value)
        except (ArithmeticError, ValueError):
            value = None
    if value is not None and value.bit_length() > _MAX_BITS:
        value = None
    return Number(value, (), a.names | b.names, (a, b) if symbol == "*" else ())


class Budget:
    """A count of the steps taken in following a source, which stops one that would take too long."""

    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise InputError(f"following it takes more than the limit of {MAX_STEPS:,} steps")


class Files:
    """The files of a source, each read once. Their texts are in UTF-8, and keep their line endings."""

    def __init__(self) -> None:
        self.texts: dict[str, bytes] = {}
        self.encodings: dict[str, str] = {}

    def text_of(self, path: str) -> bytes:
        if path not in self.texts:
            read_text(path, MAX_SOURCE_BYTES)  # This refuses a file that is too large, or is no text.
            with reading(path) as file:
                self.encodings[path] = encoding_of(file) or "utf-8"
                self.texts[path] = file.read().decode(self.encodings[path]).encode()
        return self.texts[path]

    def at(self, spot: Spot) -> str:
        """Return what is written at the spot, on one line."""
        return " ".join(self.texts[spot.file][spot.start : spot.end].decode().split())

    def edited(self, edits: Mapping[Spot, str]) -> "Files":
        """Return the files with each spot replaced by its text. Nothing is written to disk."""
        other = Files()
        other.texts, other.encodings = dict(self.texts), dict(self.encodings)
        for spot in sorted(edits, reverse=True):
            text = other.texts[spot.file]
            other.texts[spot.file] = text[: spot.start] + edits[spot].encode() + text[spot.end :]
        return other
