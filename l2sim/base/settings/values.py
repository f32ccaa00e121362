"""The kinds of value that a setting can have: whole numbers, sizes, choices, lists and so on.

For example, `size(1, 2**34).parse("l2_size", "96MiB")` returns 100663296. A kind accepts either a Python
object or the text that a user typed, and a value out of range raises an InputError that names the field.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.settings import units


class Default(str):
    """A default argument that can be told from the same text given by the caller.

    `Default("pto") == "pto"`, so only code that tests `isinstance(value, Default)` sees a difference.
    """


@dataclass(frozen=True)
class Kind:
    """A type of value.

    Attributes:
        allowed: The words that complete "it must be ..." in an error message.
        convert: A function that returns the checked value, or raises ValueError or TypeError.
        show: A function that writes a value for people to read.
        meanings: Each word that the kind accepts, paired with a sentence that says what the word does.
    """

    allowed: str
    convert: Callable[[Any], Any]
    show: Callable[[Any], str] = str
    meanings: tuple[tuple[str, str], ...] = ()

    def parse(self, field: str, value: object) -> Any:
        """Return the value converted and checked, or raise an InputError that names `field`."""
        try:
            return self.convert(value)
        except (ValueError, TypeError, ArithmeticError):
            raise InputError(f"{field} is {_shown(value)}; it must be {self.allowed}") from None


def _shown(value: object) -> str:
    """Return the value as an error message quotes it, cut short if it is long."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # Python refuses to print an integer of thousands of digits.
        return "too large to show"
    return text if len(text) <= 60 else text[:57] + "..."


def _in_range(value: object, low: float, high: float, scales: Mapping[str, int]) -> Any:
    """Return a number, or the number in text with one of the units in `scales`, if it is in range."""
    amount = units.parse_quantity(value, scales) if isinstance(value, str) else value
    if isinstance(amount, bool) or not isinstance(amount, Real | Decimal):
        raise TypeError
    if not low <= float(amount) <= high:
        raise ValueError
    return amount


def integer(low: int, high: int) -> Kind:
    def convert(value: object) -> int:
        amount = _in_range(value, low, high, {})
        if not isinstance(amount, Integral) and amount != int(amount):
            raise ValueError
        return int(amount)

    return Kind(f"a whole number from {low:,} to {high:,}", convert)


def number(low: float, high: float) -> Kind:
    allowed = f"a number from {low:,.10g} to {high:,.10g}"
    return Kind(allowed, lambda value: float(_in_range(value, low, high, {})), "{:.4g}".format)


def size(low: int, high: int) -> Kind:
    show = units.format_bytes
    allowed = f"a size from {show(low)} to {show(high)}, in bytes or with a unit such as MiB"
    return Kind(allowed, lambda value: int(_in_range(value, low, high, units.BYTES)), show)


BANDWIDTH = Kind(
    "a bandwidth from 1 MB/s to 10,000 TB/s, in bytes/s or with a unit such as TB/s",
    lambda value: float(_in_range(value, 1e6, 1e16, units.BYTES_PER_S)),
    units.format_bandwidth,
)
CLOCK = Kind(
    "a frequency from 1 MHz to 100 GHz, in Hz or with a unit such as MHz",
    lambda value: float(_in_range(value, 1e6, 1e11, units.HERTZ)),
    units.format_clock,
)
LATENCY = Kind(
    "a time from 0 to 1,000 us, in ns or with the unit ns or us",
    lambda value: float(_in_range(value, 0, 1e6, units.NANOSECONDS)),
    "{:.4g} ns".format,
)


def choice(*names: str, aliases: Mapping[str, str] | None = None) -> Kind:
    """Return the kind whose values are `names`, in any letter case and with `_` or `-` between words."""
    spellings = {name.lower().replace("_", "-"): name for name in names} | dict(aliases or {})

    def convert(value: object) -> str:
        spelling = str(value).strip().lower().replace("_", "-")
        if spelling not in spellings:
            raise ValueError
        return spellings[spelling]

    return Kind(f"one of {', '.join(names)}" if len(names) > 1 else names[0], convert)


def described(meanings: Mapping[str, str], aliases: Mapping[str, str] | None = None) -> Kind:
    """Return a `choice` among the keys of `meanings`, whose values the manual prints to explain each one."""
    return replace(choice(*meanings, aliases=aliases), meanings=tuple(meanings.items()))


_TRUTH = choice("true", "false", aliases={"1": "true", "0": "false", "yes": "true", "no": "false"})
SWITCH = Kind("true or false", lambda value: _TRUTH.convert(value) == "true", lambda on: str(on).lower())


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


TEXT = Kind("text", _text)


def either(first: Kind, second: Kind) -> Kind:
    """Return the kind that tries `first`, and then `second`."""

    def convert(value: object) -> Any:
        try:
            return first.convert(value)
        except (ValueError, TypeError):
            return second.convert(value)

    return Kind(f"{first.allowed}, or {second.allowed}", convert, meanings=first.meanings + second.meanings)


def optional(kind: Kind) -> Kind:
    """Return the kind that also accepts None, which a user types as "none"."""

    def convert(value: object) -> Any:
        absent = value is None or (isinstance(value, str) and value.strip().lower() == "none")
        return None if absent else kind.convert(value)

    return replace(kind, convert=convert, show=lambda value: "none" if value is None else kind.show(value))


def several(kind: Kind) -> Kind:
    """Return the kind whose values are tuples of `kind`, given as a list or as text with commas."""

    def convert(value: str | Iterable[object]) -> tuple[Any, ...]:
        if isinstance(value, str):
            listed = value.strip().removesuffix(",")
            value = [] if listed.lower() in ("", "none") else listed.split(",")
        return tuple(kind.convert(part) for part in value)

    allowed = f"a list in which each item is {kind.allowed}"
    return Kind(allowed, convert, lambda parts: ",".join(map(kind.show, parts)) or "none", kind.meanings)


def as_list(one_or_many: object, count: int = 1) -> list[Any]:
    """Return the items of a list or a tuple, or else a list that holds the one value `count` times."""
    return list(one_or_many) if isinstance(one_or_many, list | tuple) else [one_or_many] * count
