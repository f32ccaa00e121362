"""The decorators and the few primitives from which l2sim's compiled code is written.

Python calls a function that is marked `@compiled`. That function calls small steps that are marked
`@inlined`, and Numba merges them all into one piece of machine code. Such code cannot allocate, so Python
makes its arrays beforehand and passes them in named tuples.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, overload, register_jitable

from l2sim.engines.code_cache import CodeCache
from l2sim.engines.numba_internals import LEAN_OPTIONS, data_pointer, keep_code_in, python_class_of

Record = Any  # This is one row of a structured array. Compiled code reads its fields as attributes.

# These are casts. Indexing with an unsigned number spares Numba its test for a negative index.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
# Under NumPy's error model, a division does not first test for zero.
_OPTIONS = {"error_model": "numpy", **LEAN_OPTIONS}
_STEP_OPTIONS = {"forceinline": True, **_OPTIONS}


def compiled_with(**options: Any) -> Callable[[_F], _F]:
    """Return a decorator like `numba.njit(**options)`, which keeps the code in l2sim's cache on disk."""

    def decorate(function: _F) -> _F:
        dispatcher = numba.njit(**options)(function)
        keep_code_in(CodeCache(function), dispatcher, options)
        return cast(_F, dispatcher)

    return decorate


def compiled(function: _F) -> _F:
    """Compile a function that Python calls. It releases the GIL while it runs."""
    return compiled_with(nogil=True, **_OPTIONS)(function)


def inlined(function: _F) -> _F:
    """Let compiled code call this function, and merge it into each caller. Python can still call it too."""
    return cast(_F, register_jitable(**_STEP_OPTIONS)(function))


def inlined_by_type(choices: dict[type, Callable[..., _T]]) -> Callable[..., _T]:
    """Return a step that calls one of `choices`, by the class of its first argument, which is a named tuple.

    This stands in for a method, which compiled code cannot call. Only the chosen function is compiled.
    """

    def dispatch(first: Any, *rest: Any) -> Any:
        return choices[type(first)](first, *rest)

    def choose(*argument_types: Any) -> Callable[..., _T]:
        return choices[python_class_of(argument_types[0])]

    overload(dispatch, jit_options=_STEP_OPTIONS, strict=False)(choose)
    return dispatch


def call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Emit a call to one of LLVM's built-in functions, inside an intrinsic."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    return builder.call(function, arguments)


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        element = builder.gep(data_pointer(context, builder, array, arguments[0]), [arguments[1]])
        address = builder.bitcast(element, ir.IntType(8).as_pointer())
        for_writing, keep_in_all_levels, is_data = map(ir.IntType(32), (1, 3, 1))
        call_llvm(
            builder, "llvm.prefetch.p0", ir.VoidType(), address, for_writing, keep_in_all_levels, is_data
        )

    return numba.void(array, numba.int64), generate


prefetch = cast(Callable[[Any, int], None], intrinsic(_prefetch))
"""`prefetch(array, index)` asks the host to bring that element into its cache. No index can make it fault."""


def _trailing_zeros(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        undefined_for_zero = ir.IntType(1)(0)
        return builder.cttz(arguments[0], undefined_for_zero)

    return numba.int64(numba.uint64), generate


trailing_zeros = cast(Callable[[int], int], intrinsic(_trailing_zeros))
"""`trailing_zeros(bits)` returns the position of the lowest bit that is set."""


def _call_at(typing_context: Any, address: Any, integers: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(integers))
        function = builder.inttoptr(arguments[0], function_type.as_pointer())
        return builder.call(function, [builder.extract_value(arguments[1], i) for i in range(len(integers))])

    return numba.int64(numba.int64, integers), generate


call_at = cast(Callable[[int, tuple[int, ...]], int], intrinsic(_call_at))
"""`call_at(address, integers)` calls the C function at an address. It takes and returns 64-bit integers."""
