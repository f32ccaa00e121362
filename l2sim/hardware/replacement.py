"""The values of `l2_replacement`: a built-in policy's name, or a user's own class."""

from typing import Any

from l2sim.base.files.code_digest import digest_of
from l2sim.base.settings.values import Kind, choice

BELADY = "belady"
_METHODS = ("hit", "fill", "victim")
_BUILT_IN = choice("lru", "plru", "srrip", "fifo", "random", BELADY)


class OwnPolicy(str):
    """As text it is the class's name and a digest of its code, so an edited class makes another chip.

    Only the text is ever stored. No file that describes a chip can run code.
    """

    policy: type

    @classmethod
    def of(cls, policy: type) -> "OwnPolicy":
        if not all(callable(getattr(policy, method, None)) for method in _METHODS):
            raise ValueError
        named = cls(f"{policy.__name__}@{digest_of(policy)[:6]}")
        named.policy = policy
        return named


def members_of(policy: type) -> dict[str, Any]:
    """Its methods and constants, with those that it inherits."""
    members = {name: member for base in policy.__mro__[-2::-1] for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if name == "__init__" or name[:2] != "__"}


def _read(value: object) -> str:
    if isinstance(value, OwnPolicy):
        return value
    return OwnPolicy.of(value) if isinstance(value, type) else str(_BUILT_IN.convert(value))


REPLACEMENT = Kind(f"{_BUILT_IN.allowed}; or, but not in a file, a class with hit, fill and victim", _read)
