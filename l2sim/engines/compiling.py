"""How l2sim uses Numba: decorators, the cache of compiled code, and the notice on a first run."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, event
from numba.extending import intrinsic, overload, register_jitable

Record = Any  # one row of a structured array, whose fields are attributes inside compiled code

HOST_LINE_BYTES = 64

# Casts. An unsigned index spares Numba its test for a negative one.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_LOG = logging.getLogger("l2sim")
# The compiled code allocates nothing, so it can do without reference counts, which would triple its time.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINE = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}


def inlined(function: _F) -> _F:
    """A step of compiled code, merged into its callers."""
    return cast(_F, register_jitable(**_INLINE)(function))


def inlined_by_type(choices: dict[type, Callable[..., _T]]) -> Callable[..., _T]:
    """One of several functions, by the class of the first argument. Only the chosen one is compiled."""

    def chosen(first: Any, *rest: Any) -> Any:
        return choices[type(first)](first, *rest)

    def choose(first: Any, *rest: Any) -> Any:
        function = choices[first.instance_class]
        return lambda first, *rest: function(first, *rest)

    overload(chosen, jit_options=_INLINE, strict=False)(choose)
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


def compiled(function: _F) -> _F:
    """An entry point from Python, which releases the GIL and is cached on disk.

    Where the install folder is read-only, Numba uses the user's own cache folder.
    """
    # Numba notices a change to this function's own file only, so the name carries that of the others.
    function.__qualname__ += f"_{_source_digest(Path(function.__code__.co_filename).parent)}"
    try:
        return cast(_F, numba.njit(cache=True, nogil=True, **_OPTIONS)(function))
    except RuntimeError:
        _LOG.warning("No folder for compiled code is writable. Set NUMBA_CACHE_DIR to compile only once.")
        return cast(_F, numba.njit(nogil=True, **_OPTIONS)(function))


@cache
def _source_digest(folder: Path) -> str:
    sources = [*sorted(folder.glob("*.py")), Path(__file__).parents[1] / "program" / "program.py"]
    bounds_checked = bytes([bool(numba.config.BOUNDSCHECK)])
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + bounds_checked).hexdigest()[:12]


class _FirstRunNotice(event.Listener):  # type: ignore[misc]
    given = False

    def on_start(self, started: Any) -> None:
        if not self.given and started.data["dispatcher"].py_func.__module__.startswith("l2sim"):
            self.given = True
            _LOG.warning("Compiling the simulator. This takes some seconds, and later runs skip it.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _FirstRunNotice())
