"""The line cache's pass over the ways of one set, which looks for a line and for a victim at once.

It is written in LLVM's vector instructions and takes eight ways at a time, because a plain loop in Numba
takes half as long again. LLVM maps the vectors onto whatever instructions the host has.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from l2sim.engines.compiling import call_llvm
from l2sim.engines.numba_internals import data_pointer, element_pointers
from l2sim.hardware.soc import MAX_WAYS
from l2sim.problems import Ints
from l2sim.program.program import Table

_HOST_LINE_BYTES = 64
WAY = np.dtype([("line", "u4"), ("group", "u4")])
LANES = _HOST_LINE_BYTES // WAY.itemsize

_INT, _INT32 = ir.IntType(64), ir.IntType(32)
_VECTOR = ir.VectorType(_INT, LANES)


def new_ways(count: int) -> Table:
    """Return empty ways that start on a line of the host's cache, with spare ones for `scan` to read past."""
    ways = np.zeros(count + 2 * LANES, WAY)
    return ways[-ways.ctypes.data % _HOST_LINE_BYTES // WAY.itemsize :]


def _scan(typing_context: Any, ways: Any, first: Any, count: Any, stamps: Any, line: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first_way = builder.gep(data_pointer(context, builder, ways, arguments[0]), [arguments[1]])
        first_stamp = data_pointer(context, builder, stamps, arguments[3])
        end, wanted = _broadcast(builder, arguments[2]), _broadcast(builder, arguments[4])
        before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)

        # Each turn of the loop takes the LANES ways from `way` on, whose numbers are `numbers`.
        builder.position_at_end(loop)
        way, numbers, least = builder.phi(_INT), builder.phi(_VECTOR), builder.phi(_VECTOR)
        contents = builder.load(builder.bitcast(builder.gep(first_way, [way]), _VECTOR.as_pointer()), align=1)
        keys = builder.or_(_scaled_last_uses(builder, contents, first_stamp, wanted), numbers)
        lower = builder.select(builder.icmp_signed("<", keys, least), keys, least)
        next_least = builder.select(builder.icmp_signed("<", numbers, end), lower, least)
        next_way = builder.add(way, _INT(LANES))
        for variable, initial, following in (
            (way, _INT(0), next_way),
            (numbers, _VECTOR(list(range(LANES))), builder.add(numbers, _constant(LANES))),
            (least, _constant(2**63 - 1), next_least),
        ):
            variable.add_incoming(initial, before)
            variable.add_incoming(following, loop)
        builder.cbranch(builder.icmp_signed("<", next_way, arguments[2]), loop, after)

        builder.position_at_end(after)
        return call_llvm(builder, f"llvm.vector.reduce.smin.v{LANES}i64", _INT, next_least)

    return numba.int64(ways, numba.int64, numba.int64, stamps, numba.int64), generate


scan = cast(Callable[[Table, int, int, Ints, int], int], intrinsic(_scan))
"""`scan(ways, first, count, stamps, line)` returns the least key of `ways[first : first + count]`.

A way's key is its number plus MAX_WAYS times its last use, which is `stamps[way.group] + way.line`. A way
that has `line` counts as last used at 0, and so does an empty way. Empty ways come after the full ones. So
the least key names the way that has the line, or else an empty way, or else the way with the oldest stamp.
"""


def _scaled_last_uses(builder: Any, contents: Any, first_stamp: Any, wanted: Any) -> Any:
    """Return MAX_WAYS times the last use of each way, or 0 for a way that has the wanted line."""
    lines, groups = builder.and_(contents, _constant(2**32 - 1)), builder.lshr(contents, _constant(32))
    last_uses = builder.add(_gather(builder, first_stamp, groups), lines)
    scaled = builder.mul(last_uses, _constant(MAX_WAYS))
    return builder.select(builder.icmp_signed("==", lines, wanted), _constant(0), scaled)


def _gather(builder: Any, first_element: Any, indices: Any) -> Any:
    """Return a vector of the elements at these indices."""
    pointers, alignment = element_pointers(builder, first_element, indices), _INT32(8)
    all_lanes = ir.VectorType(ir.IntType(1), LANES)([1] * LANES)
    name = f"llvm.masked.gather.v{LANES}i64.v{LANES}p0"
    return call_llvm(builder, name, _VECTOR, pointers, alignment, all_lanes, _constant(0))


def _constant(number: int) -> Any:
    return _VECTOR([number] * LANES)


def _broadcast(builder: Any, value: Any) -> Any:
    """Return a vector with the value in every lane."""
    in_first_lane = builder.insert_element(_constant(0), value, _INT32(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, ir.VectorType(_INT32, LANES)(None))
