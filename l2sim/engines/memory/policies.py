"""The replacement policies in plain Python. compiled_policies.py has the same five."""

from collections import Counter, defaultdict
from collections.abc import Callable
from numbers import Integral
from typing import Any, Protocol

from l2sim.base.errors import InputError
from l2sim.engines.memory.interface import HASH_FACTORS
from l2sim.hardware import Soc
from l2sim.hardware.replacement import OwnPolicy

_WORD = 2**64 - 1
DISTANT = 3  # This is the largest of SRRIP's two-bit predictions.


class Policy(Protocol):
    """A policy hears of every hit and fill, and owns its state. L2 asks for a victim only in a full set."""

    def hit(self, set_index: int, way: int, line: int) -> None: ...

    def fill(self, set_index: int, way: int, line: int) -> None: ...

    def victim(self, set_index: int) -> int: ...


class Fifo:
    """Evict the line that was filled first."""

    def __init__(self, soc: Soc, ways: int) -> None:
        # Each set has a queue of its ways, with the next victim first.
        self._queues: dict[int, list[int]] = defaultdict(list)

    def hit(self, set_index: int, way: int, line: int) -> None:
        pass

    def fill(self, set_index: int, way: int, line: int) -> None:
        queue = self._queues[set_index]
        if way in queue:
            queue.remove(way)
        queue.append(way)

    def victim(self, set_index: int) -> int:
        return self._queues[set_index][0]


class Lru(Fifo):
    """Evict the line that has been unused for longest: a hit renews a line as a fill does."""

    def hit(self, set_index: int, way: int, line: int) -> None:
        self.fill(set_index, way, line)


class Random:
    """Evict any line. The choice depends only on the seed, the set and the number of its fills."""

    def __init__(self, soc: Soc, ways: int) -> None:
        self._sets, self._seed, self._ways = soc.l2_sets, soc.seed, ways
        self._fills: Counter[int] = Counter()

    def hit(self, set_index: int, way: int, line: int) -> None:
        pass

    def fill(self, set_index: int, way: int, line: int) -> None:
        self._fills[set_index] += 1

    def victim(self, set_index: int) -> int:
        return hash_below((self._fills[set_index] * self._sets + set_index) ^ (self._seed << 32), self._ways)


class TreePlru:
    """Evict the line to which a binary tree over the ways leads.

    Each node points to the half of its ways that was not used last. If it has an odd number of ways, the
    upper half gets one more.
    """

    def __init__(self, soc: Soc, ways: int) -> None:
        self._ways = range(ways)
        self._pointers: dict[tuple[int, range], range] = {}

    def hit(self, set_index: int, way: int, line: int) -> None:
        node = self._ways
        while len(node) > 1:
            lower, upper = node[: len(node) // 2], node[len(node) // 2 :]
            self._pointers[set_index, node], node = (upper, lower) if way in lower else (lower, upper)

    def fill(self, set_index: int, way: int, line: int) -> None:
        self.hit(set_index, way, line)

    def victim(self, set_index: int) -> int:
        node = self._ways
        while len(node) > 1:
            node = self._pointers[set_index, node]
        return node[0]


class Srrip:
    """Evict the first line whose next use is predicted to be distant. Lines that hit outlast a scan.

    This is static re-reference interval prediction with hit priority (Jaleel et al., ISCA 2010).
    """

    def __init__(self, soc: Soc, ways: int) -> None:
        self._predictions: dict[int, list[int]] = defaultdict(lambda: [DISTANT] * ways)

    def hit(self, set_index: int, way: int, line: int) -> None:
        self._predictions[set_index][way] = 0

    def fill(self, set_index: int, way: int, line: int) -> None:
        self._predictions[set_index][way] = DISTANT - 1

    def victim(self, set_index: int) -> int:
        predictions = self._predictions[set_index]
        while DISTANT not in predictions:
            predictions[:] = [prediction + 1 for prediction in predictions]
        return predictions.index(DISTANT)


POLICIES: dict[str, Callable[[Soc, int], Policy]] = {
    "lru": Lru,
    "fifo": Fifo,
    "random": Random,
    "plru": TreePlru,
    "srrip": Srrip,
}


class CheckedPolicy:
    """Wraps a user's policy, and turns its faults into InputErrors."""

    def __init__(self, policy: OwnPolicy, sets: int, ways: int) -> None:
        self._name, self._ways = policy, ways
        self._instance = self._called(policy.policy, sets, ways)

    def hit(self, set_index: int, way: int, line: int) -> None:
        self._called(self._instance.hit, set_index, way, line)

    def fill(self, set_index: int, way: int, line: int) -> None:
        self._called(self._instance.fill, set_index, way, line)

    def victim(self, set_index: int) -> int:
        way = self._called(self._instance.victim, set_index)
        if not (isinstance(way, Integral) and 0 <= int(way) < self._ways):
            raise InputError(
                f"the policy {self._name} named the victim {way!r}; it must be 0 to {self._ways - 1}"
            )
        return int(way)

    def _called(self, function: Callable[..., Any], *arguments: int) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise InputError(f"the policy {self._name} failed: {type(error).__name__}: {error}") from error


def new_policy(soc: Soc, ways: int) -> Policy:
    name = soc.l2_replacement
    return (
        CheckedPolicy(name, soc.l2_sets, ways) if isinstance(name, OwnPolicy) else POLICIES[name](soc, ways)
    )


def hash_below(key: int, bound: int) -> int:
    """Return a well-mixed number from 0 up to `bound`, which is the same on every machine."""
    mixed = key * HASH_FACTORS[0] & _WORD
    mixed = (mixed ^ (mixed >> 32)) * HASH_FACTORS[1] & _WORD
    return (mixed >> 32) * bound >> 32
