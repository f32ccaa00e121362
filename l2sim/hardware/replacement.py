"""The values that `l2_replacement` accepts: the name of a built-in policy, or a user's own class."""

from typing import Any

from l2sim.base.files.code_digest import digest_of
from l2sim.base.settings.values import Kind, described

BELADY = "belady"
_METHODS = ("hit", "fill", "victim")
_BUILT_IN = described(
    {
        "lru": "The least recently used line is evicted.",
        "plru": "A binary tree approximates LRU. It works with any number of ways.",
        "srrip": "Static re-reference interval prediction chooses the line, with two bits for each line.",
        "fifo": "The line that has been in the set longest is evicted.",
        "random": "A line is chosen at random, from the chip's `seed`.",
        BELADY: (
            "The line that is needed again latest is evicted. This is Belady's optimum, which no chip can "
            "build."
        ),
    }
)


class OwnPolicy(str):
    """A user's replacement policy, as text such as "Mine@3fa91c" that carries the class in `policy`.

    The text is the class's name and a digest of its code, so a chip with an edited class is another chip.
    Only the text is ever stored, so no file that describes a chip can run code.
    """

    policy: type

    @classmethod
    def of(cls, policy: type) -> "OwnPolicy":
        """Return the value for this class, or raise ValueError if it lacks a method that a policy needs."""
        if not all(callable(getattr(policy, method, None)) for method in _METHODS):
            raise ValueError
        named = cls(f"{policy.__name__}@{digest_of(policy)[:6]}")
        named.policy = policy
        return named


def members_of(policy: type) -> dict[str, Any]:
    """Return the class's `__init__`, other methods and constants by name, with those that it inherits."""
    bases = reversed(policy.__mro__[:-1])  # A subclass's members must come last, and `object` is left out.
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if name == "__init__" or name[:2] != "__"}


def _convert(value: object) -> str:
    if isinstance(value, OwnPolicy):
        return value
    return OwnPolicy.of(value) if isinstance(value, type) else str(_BUILT_IN.convert(value))


REPLACEMENT = Kind(
    f"{_BUILT_IN.allowed}, or a class with hit, fill and victim methods (but not in a chip's file)",
    _convert,
    meanings=_BUILT_IN.meanings,
)
