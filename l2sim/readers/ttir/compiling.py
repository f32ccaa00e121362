"""Turns a launch into the text of its TTIR, with the front end of whichever Triton is installed.

No device is needed, and no binary is made. The entry point, `ASTSource.make_ir`, is private. It was read in
triton-ascend 3.2.0 and in stock Triton 3.7 to 3.9, and takes other arguments in each.

With TRITON_INTERPRET=1, Triton's own library is interpreted and cannot be compiled. The front end then runs
in another process, which has that variable turned off.
"""

import atexit
import inspect
import io
import linecache
import pickle
from functools import cache
from typing import Any, NamedTuple

from l2sim.base.errors import InputError, unknown
from l2sim.frameworks.triton import MODELLED_OPTIONS
from l2sim.readers.ttir.arguments import Descriptor, Launch, Pointer, is_tuple, tuple_like

_STOCK_TARGET = "cuda", 90, 32  # The front end hardly depends on the GPU, but this one has every type.
_ASCEND_TARGET = "npu", "Ascend910B2", 0


class CompileError(InputError):
    """Triton itself refuses the kernel, so it would not run on a device either."""


class Compiled(NamedTuple):
    """A kernel's TTIR, and the values that became arguments of its function, in order."""

    text: str
    arguments: list[Any]


def compile_launch(launch: Launch) -> Compiled:
    """Return the launch's TTIR. Raises InputError if Triton refuses the kernel or its arguments."""
    request = launch.function, launch.arguments, list(launch.options)
    if not _is_interpreted(launch.function):
        return _compile(*request)
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if not _is_interpreted(value):
                return super().reducer_override(value)
            # A notebook's source is in no file, and only this process has it.
            path = value.fn.__code__.co_filename
            return _jit, (value.fn, path, linecache.getlines(path), value.rewriter.kwargs)

    Pickler(stream := io.BytesIO()).dump(request)
    compiled: Compiled = _compiling_process().submit(_compile_pickled, stream.getvalue()).result()
    return compiled


def _is_interpreted(value: object) -> bool:
    return type(value).__name__ == "InterpretedFunction"


@cache
def _compiling_process() -> Any:
    from loky import ProcessPoolExecutor

    executor = ProcessPoolExecutor(1, env={"TRITON_INTERPRET": "0"})
    atexit.register(executor.shutdown)
    return executor


def _compile_pickled(request: bytes) -> Compiled:
    return _compile(*pickle.loads(request))


def _jit(function: Any, path: str, lines: list[str], settings: dict[str, Any]) -> Any:
    import triton

    linecache.cache[path] = len(lines), None, lines, path
    function.__code__ = function.__code__.replace(co_filename=path)  # cloudpickle drops the file's name.
    return triton.jit(function, **settings)


def _compile(function: Any, arguments: dict[str, Any], options: list[str]) -> Compiled:
    from triton._C.libtriton import ir, passes
    from triton.backends import backends
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend

    is_recent = "target" in inspect.signature(ASTSource.make_ir).parameters
    if not is_recent and "ascend" not in backends:
        raise InputError("this Triton is too old; from_triton needs Triton 3.7 or later, or triton-ascend")
    target = GPUTarget(*(_ASCEND_TARGET if "ascend" in backends else _STOCK_TARGET))
    backend, context = make_backend(target), ir.context()
    # Checks for overflow would only add operations that nothing uses. Triton warns unless fusion is stated.
    settings = backend.parse_options({"sanitize_overflow": False, "enable_fp_fusion": True})
    for option in options:
        if option not in vars(settings) and option not in MODELLED_OPTIONS:
            raise unknown("parameter or compiler option", option, [*arguments, *MODELLED_OPTIONS])
    ir.load_dialects(context)
    backend.load_dialects(context)

    constants: dict[tuple[int, ...], Any] = {}  # Each key is a parameter's number, and then places in tuples.
    passed = []

    def typed(parameter: Any, path: tuple[int, ...], value: Any) -> Any:
        if is_tuple(value) and not parameter.is_constexpr:
            return tuple_like(value, (typed(parameter, (*path, at), item) for at, item in enumerate(value)))
        if (written := _type_of(parameter, value)) == "constexpr":
            constants[path] = value
        else:
            passed.append(value)
        return written

    types = {each.name: typed(each, (each.num,), arguments[each.name]) for each in function.params}
    try:
        if is_recent:
            source = ASTSource(function, types, constants)
            leading = target, settings, backend.get_codegen_implementation(settings)
        else:
            named = {function.arg_names[path[0]]: value for path, value in constants.items()}
            source = ASTSource(function, {name: types[name] for name in types if name not in named}, named)
            leading = settings, backend.get_codegen_implementation()  # type: ignore[assignment]
        module = source.make_ir(*leading, backend.get_module_map(), context)
        # Every backend begins with these passes. They inline calls, and fold `sums += tl.dot(a, b)` into one.
        manager = ir.pass_manager(context)
        passes.common.add_inliner(manager)
        passes.ttir.add_combine(manager)
        passes.common.add_canonicalizer(manager)
        passes.ttir.add_reorder_broadcast(manager)
        passes.common.add_cse(manager)
        passes.common.add_licm(manager)
        passes.common.add_symbol_dce(manager)
        manager.run(module, *["l2sim"][: len(leading) - 2])
    except Exception as error:
        raise CompileError(f"Triton cannot compile {function.__name__}: {_explained(error)}") from error
    return Compiled(module.str(), passed)


def _explained(error: BaseException) -> str:
    """Return the message of an error and of its causes, since Triton's own names only the outermost call."""
    cause = error.__cause__
    return str(error).strip() + (f"\n{_explained(cause)}" if cause and str(cause) not in str(error) else "")


def _type_of(parameter: Any, value: Any) -> str:
    """Return the parameter's type in Triton's signature. As in a real launch, None and 1 become constants."""
    if parameter.is_constexpr or value is None or type(value).__name__ in ("constexpr", "JITFunction"):
        if isinstance(value, Pointer):
            raise InputError(f"{parameter.name} is a tl.constexpr, but its argument is a tensor")
        return "constexpr"
    if isinstance(value, Pointer):
        return f"*{value.element}"
    if isinstance(value, Descriptor):
        return f"tensordesc<{value.base.element}[{', '.join(map(str, value.block_shape))}]>"
    if not isinstance(value, bool | int | float):
        raise InputError(
            f"{parameter.name} is {value!r}; it must be a number, an l2sim.Tensor, a torch tensor or a NumPy "
            "array"
        )
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise InputError(f"{parameter.name} is {value}, which does not fit in 64 bits")
    if parameter.annotation_type:
        return str(parameter.annotation_type)
    if isinstance(value, bool | float):
        return "i1" if isinstance(value, bool) else "fp32"
    if value == 1 and not parameter.do_not_specialize:
        return "constexpr"
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
