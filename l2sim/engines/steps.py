"""Small functions that only compiled code calls, at less cost in compilation than Numba's own way.

Numba optimises each such function and makes machine code of it, and then does so again within each caller.
Here that is left to the entry point, which takes in them all.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.types.misc import VarArg, unliteral
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

Kinds = tuple[Any, ...]  # Numba's types of the arguments


class _Unoptimised(JITCodeLibrary):  # type: ignore[misc]
    """It only lists the libraries that it calls, so that the entry point links each of them once."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self.callees: dict[Any, None] = {}

    def add_linking_library(self, library: Any) -> None:
        self.callees[library] = None

    def finalize(self) -> None:
        self._finalized = True

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _Step(NamedTuple):
    """The rest of what Numba returns is large, and not needed."""

    signature: Any
    descriptor: Any
    library: _Unoptimised


def register_step(name: Callable[..., Any], choose: Callable[[Kinds], Callable[..., Any]]) -> None:
    """Where compiled code calls `name`, merge in the function that `choose` gives for those arguments."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = name

        def generic(self, kinds: Kinds, keywords: Any) -> Any:
            # Otherwise each constant would get a copy of its own.
            kinds = tuple(map(unliteral, kinds))
            return _compile(choose(kinds), kinds).signature

    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        step = _compile(choose(signature.args), signature.args)
        context.add_linking_libs([step.library, *step.library.callees])
        return context.call_internal(builder, step.descriptor, step.signature, arguments)

    infer_global(name, types.Function(Template))
    lower_builtin(name, VarArg(types.Any))(call)


@cache
def _compile(function: Callable[..., Any], kinds: Kinds) -> _Step:
    flags, target = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.no_rewrites, flags.nrt, flags.error_model = True, False, "numpy"
    library = _Unoptimised(target.codegen(), function.__qualname__)
    made = compiler.compile_extra(
        cpu_target.typing_context, target, function, kinds, None, flags, {}, library
    )
    return _Step(made.signature, made.fndesc, library)
