"""The line cache's pass over one set, eight ways at a time. Numba's own loop takes half as long again.

LLVM maps the vectors onto whatever the host has.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from l2sim.engines.compiling import HOST_LINE_BYTES
from l2sim.hardware.soc import MAX_WAYS
from l2sim.problems import Ints
from l2sim.program.program import Table

WAY = np.dtype([("line", "u4"), ("group", "u4")])
LANES = HOST_LINE_BYTES // WAY.itemsize

_INT = ir.IntType(64)
_INTS = ir.VectorType(_INT, LANES)


def new_ways(count: int) -> Table:
    """They start on a line of the host's cache, and `scan` may read past the last."""
    ways = np.zeros(count + 2 * LANES, WAY)
    return ways[-ways.ctypes.data % HOST_LINE_BYTES // WAY.itemsize :]


def _scan(typing_context: Any, ways: Any, first: Any, count: Any, stamps: Any, line: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.gep(context.make_array(ways)(context, builder, arguments[0]).data, [arguments[1]])
        table = context.make_array(stamps)(context, builder, arguments[3]).data
        end, wanted = _each(builder, arguments[2]), _each(builder, arguments[4])
        least = cgutils.alloca_once_value(builder, _INTS([2**63 - 1] * LANES))
        lanes = cgutils.alloca_once_value(builder, _INTS(list(range(LANES))))
        with cgutils.for_range_slice(builder, _INT(0), arguments[2], _INT(LANES)) as (way, _):
            held = builder.load(builder.bitcast(builder.gep(start, [way]), _INTS.as_pointer()), align=1)
            numbers, before = builder.load(lanes), builder.load(least)
            keys = builder.or_(_scaled_uses(builder, held, table, wanted), numbers)
            lower = builder.select(builder.icmp_signed("<", keys, before), keys, before)
            builder.store(builder.select(builder.icmp_signed("<", numbers, end), lower, before), least)
            builder.store(builder.add(numbers, _INTS([LANES] * LANES)), lanes)
        return _call(builder, f"llvm.vector.reduce.smin.v{LANES}i64", _INT, builder.load(least))

    return numba.int64(ways, numba.int64, numba.int64, stamps, numba.int64), generate


scan = cast(Callable[[Table, int, int, Ints, int], int], intrinsic(_scan))
"""`scan(ways, first, count, stamps, line)` is the least key of `ways[first : first + count]`.

A way's key is its number plus MAX_WAYS times its last use, `stamps[way.group] + way.line`.
A way that has `line` counts as last used at 0, as an empty one does. Those come after the full ones.
"""


def _scaled_uses(builder: Any, held: Any, stamps: Any, wanted: Any) -> Any:
    lines, groups = builder.and_(held, _INTS([2**32 - 1] * LANES)), builder.lshr(held, _INTS([32] * LANES))
    uses = builder.mul(builder.add(_gather(builder, stamps, groups), lines), _INTS([MAX_WAYS] * LANES))
    return builder.select(builder.icmp_signed("==", lines, wanted), _INTS(None), uses)


def _gather(builder: Any, table: Any, indices: Any) -> Any:
    pointers = builder.gep(table, [_INT(0)])
    # llvmlite checks for a single index, although LLVM takes a vector of them.
    pointers.indices, pointers.type = [indices], ir.VectorType(table.type, LANES)
    every, alignment = ir.VectorType(cgutils.bool_t, LANES)([1] * LANES), cgutils.int32_t(8)
    name = f"llvm.masked.gather.v{LANES}i64.v{LANES}p0"
    return _call(builder, name, _INTS, pointers, alignment, every, _INTS(None))


def _each(builder: Any, value: Any) -> Any:
    """The value in every lane."""
    first = builder.insert_element(_INTS(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
