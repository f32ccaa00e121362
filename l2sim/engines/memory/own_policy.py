"""Compiles a user's replacement policy, so that the event engine can run it.

The policy is compiled separately, and the engine calls it by its address, so the engine need not be compiled
again. The policy's `__init__` runs in Python, and the attributes that it sets become the fields of a
`jitclass`.
"""

import inspect
import random
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numba.experimental import jitclass

from l2sim.base.errors import InputError
from l2sim.engines.memory.compiled_policies import FAILED, FILL, HIT, VICTIM
from l2sim.engines.memory.general_cache import GeneralCache
from l2sim.engines.memory.interface import L2Contents
from l2sim.engines.memory.policies import CheckedPolicy
from l2sim.engines.numba_internals import check_bounds_in, store_and_load_by_address
from l2sim.hardware.replacement import OwnPolicy, members_of

_TRIAL_ACCESSES, _TRIAL_SETS = 2000, 3
_WORDS_OF_AN_INSTANCE = 2  # An instance of a `jitclass` is two pointers.


class CompiledPolicy:
    """A compiled instance of a user's policy.

    `call(address, event, set_index, way, line)` passes it an event. The `address` is valid only for as long
    as this object lives.
    """

    def __init__(self, policy: OwnPolicy, sets: int, ways: int) -> None:
        members = members_of(policy.policy)
        constants = {name: member for name, member in members.items() if not callable(member)}
        state = constants | vars(policy.policy(sets, ways))
        fields = {
            name: np.array(value) if isinstance(value, list) else value for name, value in state.items()
        }
        field_types = tuple((name, numba.typeof(value)) for name, value in fields.items())
        compiled_class, store, self.call = _compile(policy.policy, str(policy), field_types)
        self._instance, self._words = compiled_class(), np.zeros(_WORDS_OF_AN_INSTANCE, np.int64)
        for name, value in fields.items():
            setattr(self._instance, name, value)
        self.address = self._words.ctypes.data
        store(self._instance, self.address)


@lru_cache(maxsize=64)
def why_not_compiled(policy: OwnPolicy, sets: int, ways: int) -> str:
    """Return why the policy must run in Python, or "" if it compiles and then passes a short trial.

    The trial compares its victims with those that it chooses in Python, because compiled code can differ
    without any error: an attribute that starts as an int stays one, and ints have only 64 bits.
    """
    plain = CheckedPolicy(policy, sets, ways)
    try:
        compiled = CompiledPolicy(policy, sets, ways)
    except Exception as error:  # Numba refuses with errors of many kinds.
        lines = (line.strip() for line in str(error).splitlines())
        cause = next((line for line in lines if line and not line.startswith("Failed in")), "")
        return (
            f"Numba cannot compile {policy}. It can compile a policy that keeps only numbers and NumPy "
            f"arrays. Its message was: {cause[:160].rstrip('.:')}"
        )
    draw, tell = random.Random(0), compiled.call.ctypes
    held: dict[int, list[int]] = {set_index: [] for set_index in range(min(sets, _TRIAL_SETS))}
    for _ in range(_TRIAL_ACCESSES + 2 * ways * len(held)):
        set_index = draw.randrange(len(held))
        lines_held, line = held[set_index], draw.randrange(2 * ways) * sets + set_index
        event, way = (HIT, lines_held.index(line)) if line in lines_held else (FILL, len(lines_held))
        if way == ways:
            way = plain.victim(set_index)
            if way != tell(compiled.address, VICTIM, set_index, 0, 0):
                return f"{policy} chooses other victims once it is compiled"
        lines_held[way : way + 1] = [line]
        (plain.hit if event == HIT else plain.fill)(set_index, way, line)
        tell(compiled.address, event, set_index, way, line)
    return ""


def plug_in(policy: OwnPolicy, cache: L2Contents) -> Callable[[], None]:
    """Make the cache use the policy, and return a check that raises InputError once the policy has failed.

    The check keeps the compiled instance alive, so the caller must keep it for as long as the cache.
    """
    assert isinstance(cache, GeneralCache)
    state = cache.replacement.state
    compiled = CompiledPolicy(policy, int(state["sets"][0]), int(state["ways"][0]))
    state["call_address"], state["instance_address"] = compiled.call.address, compiled.address

    def check(kept: CompiledPolicy = compiled) -> None:
        if state["failed"][0]:
            raise InputError(
                f"the policy {policy} failed, or named no way of the set; "
                "run it with --engine simpy to see the cause"
            )

    return check


@lru_cache(maxsize=64)
def _compile(policy: type, version: str, field_types: tuple[tuple[str, Any], ...]) -> tuple[Any, Any, Any]:
    """Return the `jitclass`, a function that stores an instance at an address, and the engine's callback.

    `version` only tells apart the cached results for a class that has been edited.
    """
    methods = {name: member for name, member in members_of(policy).items() if inspect.isfunction(member)}
    methods.pop("__init__", None)  # It has already run in Python.
    plain_class = type("Policy", (), methods | {"__init__": lambda self: None})
    compiled_class = jitclass(plain_class, list(field_types))
    # Without this, an index out of range would corrupt memory.
    check_bounds_in(compiled_class, methods)
    store_at, load_from = store_and_load_by_address(compiled_class)

    def call(address: int, event: int, set_index: int, way: int, line: int) -> Any:
        instance = load_from(address)
        try:
            if event == HIT:
                instance.hit(set_index, way, line)
            elif event == FILL:
                instance.fill(set_index, way, line)
            else:
                way = instance.victim(set_index)
        except Exception:
            way = FAILED
        return way

    store = numba.njit(lambda instance, address: store_at(instance, address))
    return compiled_class, store, numba.cfunc(numba.int64(*[numba.int64] * 5))(call)
