"""A user's replacement policy, compiled by Numba on its own, which the event engine calls by its address.

So the engine is not compiled again. `__init__` runs in Python, and the attributes that it sets become fields.
"""

import inspect
import random
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.experimental import jitclass
from numba.extending import intrinsic

from l2sim.base.errors import InputError
from l2sim.engines.memory.compiled_policies import FAILED, FILL, HIT, VICTIM
from l2sim.engines.memory.general_cache import GeneralCache
from l2sim.engines.memory.interface import L2Contents
from l2sim.engines.memory.policies import CheckedPolicy
from l2sim.hardware.replacement import OwnPolicy, members_of

_TRIAL_ACCESSES, _TRIAL_SETS = 2000, 3
_WORDS_OF_AN_INSTANCE = 2  # two pointers


class CompiledPolicy:
    """One instance. `call(place, event, set_index, way, line)` tells it of an event, while this lasts."""

    def __init__(self, policy: OwnPolicy, sets: int, ways: int) -> None:
        members = members_of(policy.policy)
        constants = {name: member for name, member in members.items() if not callable(member)}
        state = constants | vars(policy.policy(sets, ways))
        fields = {name: np.array(own) if isinstance(own, list) else own for name, own in state.items()}
        kinds = tuple((name, numba.typeof(value)) for name, value in fields.items())
        compiled_class, store, self.call = _compile(policy.policy, str(policy), kinds)
        self._instance, self._words = compiled_class(), np.zeros(_WORDS_OF_AN_INSTANCE, np.int64)
        for name, value in fields.items():
            setattr(self._instance, name, value)
        self.place = self._words.ctypes.data
        store(self._instance, self.place)


@lru_cache(maxsize=64)
def why_not_compiled(policy: OwnPolicy, sets: int, ways: int) -> str:
    """Empty if it compiles, and then behaves in a short trial as it does in Python.

    Compiled code can differ in silence: an attribute that starts as an int stays one, and ints have 64 bits.
    """
    plain = CheckedPolicy(policy, sets, ways)
    try:
        compiled = CompiledPolicy(policy, sets, ways)
    except Exception as error:  # Numba refuses with errors of many kinds
        lines = (line.strip() for line in str(error).splitlines())
        cause = next((line for line in lines if line and not line.startswith("Failed in")), "")
        return f"Numba cannot compile {policy} ({cause[:160].rstrip('.:')})"
    differs = f"{policy} chooses other victims once it is compiled"
    draw, tell = random.Random(0), compiled.call.ctypes
    held: dict[int, list[int]] = {set_index: [] for set_index in range(min(sets, _TRIAL_SETS))}
    for _ in range(_TRIAL_ACCESSES + 2 * ways * len(held)):
        set_index = draw.randrange(len(held))
        lines_held, line = held[set_index], draw.randrange(2 * ways) * sets + set_index
        event, way = (HIT, lines_held.index(line)) if line in lines_held else (FILL, len(lines_held))
        if way == ways and (way := plain.victim(set_index)) != tell(compiled.place, VICTIM, set_index, 0, 0):
            return differs
        lines_held[way : way + 1] = [line]
        (plain.hit if event == HIT else plain.fill)(set_index, way, line)
        tell(compiled.place, event, set_index, way, line)
    return ""


def plug_in(policy: OwnPolicy, cache: L2Contents) -> Callable[[], None]:
    """Returns a check that raises InputError once the policy has failed. Keep it as long as the cache."""
    assert isinstance(cache, GeneralCache)
    state = cache.replacement.state
    compiled = CompiledPolicy(policy, int(state["sets"][0]), int(state["ways"][0]))
    state["call"], state["place"] = compiled.call.address, compiled.place

    def check(kept: CompiledPolicy = compiled) -> None:
        if state["failed"][0]:
            raise InputError(f"the policy {policy} failed, or named no way of the set; engine simpy says why")

    return check


@lru_cache(maxsize=64)
def _compile(policy: type, version: str, kinds: tuple[tuple[str, Any], ...]) -> tuple[Any, Any, Any]:
    """The class; a function that stores an instance at an address; and the one that the engine calls."""
    methods = {name: member for name, member in members_of(policy).items() if inspect.isfunction(member)}
    compiled_class = jitclass(type("Policy", (), methods | {"__init__": lambda self: None}), list(kinds))
    # Without this, an index out of range would corrupt memory.
    checked = {name: numba.njit(boundscheck=True)(methods[name]) for name in methods.keys() - {"__init__"}}
    compiled_class.class_type.jit_methods.update(checked)
    store_at, load_from = _by_address(compiled_class.class_type.instance_type)

    def call(place: int, event: int, set_index: int, way: int, line: int) -> Any:
        instance = load_from(place)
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

    store = numba.njit(lambda instance, place: store_at(instance, place))
    return compiled_class, store, numba.cfunc(numba.int64(*[numba.int64] * 5))(call)


def _by_address(kind: Any) -> tuple[Any, Any]:
    """Compiled code's way to store a value of this type at an address, and to load it again."""

    def pointer(context: Any, builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, context.get_value_type(kind).as_pointer())

    def store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[0], pointer(context, builder, arguments[1]))
        return cgutils.true_bit

    def load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(pointer(context, builder, arguments[0]))
        context.nrt.incref(builder, kind, value)
        return value

    return (
        intrinsic(lambda typing, value, address: (numba.boolean(kind, numba.int64), store)),
        intrinsic(lambda typing, address: (kind(numba.int64), load)),
    )
