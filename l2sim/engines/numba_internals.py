"""Every use that l2sim makes of the private parts of Numba and llvmlite.

A new release of either may change these parts without notice, so look here first if an upgrade breaks
compilation. Each definition says why no public interface serves. tests/test_code_cache.py checks that no
other module of l2sim reaches a private part.
"""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numba
from llvmlite import ir
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.extending import intrinsic

# These options of `numba.njit` are undocumented, and no documented option does the same.
LEAN_OPTIONS = {
    # The engines allocate nothing, so they can do without reference counts, which would triple their time.
    "_nrt": False,
    # The last two skip parts of the compiler that the engines do not need.
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
}


class CodeStore(Protocol):
    """A place that keeps the compiled versions of one function, each under a key."""

    def read(self, key: object) -> bytes: ...

    def write(self, key: object, code: bytes) -> None: ...

    def announce_compiling(self) -> None: ...


def keep_code_in(store: CodeStore, dispatcher: Any, options: dict[str, Any]) -> None:
    """Make a function from `numba.njit(**options)` load and save its machine code in `store`.

    Numba's public cache, `cache=True`, watches only the file that defines the function. It would go on using
    old code after an edit of a step or a constant in another file. Its folder can be chosen only for the
    whole process, which would also move the caches of the user's functions.
    """
    dispatcher._cache = _StoreAdapter(store, needs_runtime=options.get("_nrt", True))


class _StoreAdapter(NullCache):  # type: ignore[misc]
    """Gives a CodeStore the methods that Numba calls on a function's cache."""

    def __init__(self, store: CodeStore, needs_runtime: bool) -> None:
        self.store, self._needs_runtime = store, needs_runtime

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the compiled function, or None if Numba must compile it."""
        if self._needs_runtime:
            context.refresh()  # This is slow: it loads all that the compiler knows, and SciPy with it.
        try:
            # The "magic tuple" names the processor and its features.
            parts = pickle.loads(self.store.read((signature, context.codegen().magic_tuple())))
        except (OSError, EOFError, pickle.UnpicklingError):
            self.store.announce_compiling()
            return None
        return CompileResult._rebuild(context, *parts)

    def save_overload(self, signature: Any, result: Any) -> None:
        # Dynamic globals are addresses in this process, which would mean nothing to another.
        if not result.library.has_dynamic_globals:
            self.store.write((signature, result.codegen.magic_tuple()), serialize.dumps(result._reduce()))


def python_class_of(tuple_type: Any) -> Any:
    """Return the class behind Numba's type for a named tuple. No documented attribute gives it."""
    return tuple_type.instance_class


def data_pointer(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Return the LLVM pointer to an array's first element, inside an intrinsic.

    The public `array.ctypes.data` is an integer, and so hides from LLVM which array is meant.
    """
    return context.make_array(array_type)(context, builder, array).data


def element_pointers(builder: Any, first_element: Any, indices: Any) -> Any:
    """Return a vector of LLVM pointers, one to the element at each of a vector of indices.

    LLVM has an instruction for this, but llvmlite refuses to build it with more than a single index.
    """
    pointers = builder.gep(first_element, [ir.IntType(64)(0)])
    pointers.indices, pointers.type = [indices], ir.VectorType(first_element.type, indices.type.count)
    return pointers


def check_bounds_in(compiled_class: Any, methods: Mapping[str, Callable[..., Any]]) -> None:
    """Compile these named methods of a `jitclass` so that an index out of range raises an error.

    `jitclass` takes no compiler options, and Numba's public switch for these checks covers the whole process.
    """
    for name, method in methods.items():
        compiled_class.class_type.jit_methods[name] = numba.njit(boundscheck=True)(method)


def store_and_load_by_address(compiled_class: Any) -> tuple[Any, Any]:
    """Return the intrinsics `store(instance, address)` and `load(address)`, for instances of a `jitclass`.

    They let a C callback, which takes only numbers, find its instance. Numba has no public way to do that.
    """
    instance_type = compiled_class.class_type.instance_type

    def pointer(context: Any, builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, context.get_value_type(instance_type).as_pointer())

    def store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[0], pointer(context, builder, arguments[1]))
        return ir.IntType(1)(1)

    def load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        instance = builder.load(pointer(context, builder, arguments[0]))
        context.nrt.incref(builder, instance_type, instance)
        return instance

    return (
        intrinsic(lambda typing, instance, address: (numba.boolean(instance_type, numba.int64), store)),
        intrinsic(lambda typing, address: (instance_type(numba.int64), load)),
    )
