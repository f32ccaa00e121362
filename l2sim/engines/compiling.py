"""How l2sim uses Numba: decorators, casts, a prefetch and a call by address."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros as trailing_zeros
from numba.extending import intrinsic

from l2sim.engines.code_cache import CodeCache
from l2sim.engines.steps import register_step

Record = Any  # one row of a structured array, whose fields are attributes inside compiled code

HOST_LINE_BYTES = 64

# Casts. An unsigned index spares Numba its test for a negative one.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
# The compiled code allocates nothing, so it can do without reference counts, which would triple its time.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def inlined(function: _F) -> _F:
    """A step of compiled code, merged into its callers."""
    register_step(function, lambda kinds: function)
    return function


def inlined_by_type(choices: dict[type, Callable[..., _T]]) -> Callable[..., _T]:
    """One of several functions, by the class of the first argument. Only the chosen one is compiled."""

    def chosen(first: Any, *rest: Any) -> Any:
        return choices[type(first)](first, *rest)

    register_step(chosen, lambda kinds: choices[kinds[0].instance_class])
    return chosen


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(start, [arguments[1]]), cgutils.voidptr_t)
        for_writing, keep_in_all_levels, is_data = map(cgutils.int32_t, (1, 3, 1))
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, for_writing, keep_in_all_levels, is_data])

    return numba.void(array, numba.int64), generate


prefetch = cast(Callable[[Any, int], None], intrinsic(_prefetch))
"""Ask the host to bring `array[index]` into its cache. This cannot fault, whatever the index."""


def _call_at(typing_context: Any, address: Any, integers: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(integers))
        function = builder.inttoptr(arguments[0], kind.as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, arguments[1]))

    return numba.int64(numba.int64, integers), generate


call_at = cast(Callable[[int, tuple[int, ...]], int], intrinsic(_call_at))
"""Call the C function at an address. It takes and returns integers of 64 bits."""


def compiled_with(**options: Any) -> Callable[[_F], _F]:
    """As `numba.njit(**options)`, with the code kept in l2sim's own cache on disk."""

    def decorate(function: _F) -> _F:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = CodeCache(function, needs_runtime=options.get("_nrt", True))
        return cast(_F, dispatcher)

    return decorate


def compiled(function: _F) -> _F:
    """An entry point from Python, which releases the GIL."""
    return compiled_with(nogil=True, **_OPTIONS)(function)
