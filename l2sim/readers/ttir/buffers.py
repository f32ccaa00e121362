"""Estimates how much of a core's buffers a kernel needs, before the compiler has planned its memory.

There are two estimates. The *least* is what one operation needs by itself, and a kernel that lacks so much
room cannot compile. The *likely* need adds up the values that are alive together. It is closer to what
BiShengIR 1.2.0 reports, but the compiler can sometimes save room by cutting a block up or by moving a load.
"""

from collections.abc import Collection
from math import prod

from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.program.capture import Buffers
from l2sim.readers.ttir.dataflow import CONTROL, VIEWS, Dataflow
from l2sim.readers.ttir.parsing import Operation, Value

_ALWAYS_HELD = ("tt.load", "arith.extf", "math.exp", "tt.dot")  # The compiler never fuses these results away.
_ALIASES = (*VIEWS, "tensor.extract_slice")


def least_buffers(uncut_dots: Collection[Operation], in_ub: Collection[Operation]) -> Buffers:
    """Return the least need, given the dots that stay whole and the operations whose results lie in UB."""
    held = (each.results[0].type.size_bytes for each in in_ub if each.name in _ALWAYS_HELD)
    l1_bytes = max(map(_panel_bytes, uncut_dots), default=0)
    return Buffers(l1_bytes, max(map(_sum_bytes, uncut_dots), default=0), max(held, default=0))


def likely_buffers(dataflow: Dataflow, dots: Collection[Operation], in_ub: Collection[Operation]) -> Buffers:
    """Return the likely need, given all the dots and the operations whose results lie in UB."""
    l1_bytes, l0c_bytes = (max(map(size_of, dots), default=0) for size_of in (_panel_bytes, _sum_bytes))
    lives, ub_bytes = _lives(dataflow, in_ub), 0
    for time in {begin for begin, _ in lives.values()}:
        alive = {value: life for value, life in lives.items() if life[0] <= time <= life[1]}
        made = [value.type.size_bytes for value, (begin, _) in alive.items() if begin == time]
        ended = [value.type.size_bytes for value, (begin, end) in alive.items() if begin < end == time]
        # A result can overwrite an operand of its own size that nothing else needs.
        overwritten = sum(size_bytes for size_bytes in made if size_bytes in ended)
        ub_bytes = max(ub_bytes, sum(value.type.size_bytes for value in alive) - overwritten)
    return Buffers(l1_bytes, l0c_bytes, ub_bytes)


def _panel_bytes(dot: Operation) -> int:
    return sum(operand.type.size_bytes for operand in dot.operands[:2])


def _sum_bytes(dot: Operation) -> int:
    return prod(dot.results[0].type.shape[-2:]) * ACCUMULATOR_BYTES


def _lives(dataflow: Dataflow, in_ub: Collection[Operation]) -> dict[Value, tuple[int, int]]:
    """Return the first and the last place in the kernel's text at which each block in UB is needed."""
    times = {operation: time for time, operation in enumerate(dataflow.operations)}
    spans = {
        each: (times[each], times[each] + len(list(each.walk()))) for each in times if each.name in CONTROL
    }

    def last_use(value: Value, begin: int) -> int:
        end = begin
        for user in dataflow.users[value]:
            end = max(end, last_use(user.results[0], begin) if user.name in _ALIASES else times[user])
            # A value that comes from outside a loop is needed until that loop ends.
            end = max([end, *(last for first, last in spans.values() if begin < first < times[user] <= last)])
        return end

    begins = {each.results[0]: times[each] for each in in_ub if each.name not in _ALIASES}
    for owner, (first, last) in spans.items():
        carried = dict.fromkeys(owner.regions[0][0].arguments if owner.regions else (), first)
        for value, begin in (carried | dict.fromkeys(owner.results, last)).items():
            if any(origin in in_ub for origin in dataflow.origins(value, _ALIASES)):
                begins[value] = begin
    # A mask takes only a bit for each element.
    return {value: (begin, last_use(value, begin)) for value, begin in begins.items() if value.type.bits > 1}
