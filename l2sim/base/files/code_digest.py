"""A digest of a user's class or function, which changes when they edit it or anything that it uses.

A checkpoint stores the digest, so that the runs of an edited policy or schedule are made again. Unchanged
code must have the same digest in every process, so nothing that goes into it may hold a memory address or
depend on the order of a set. Data that the code reads from files as it runs are not covered.
"""

import dis
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_PICKLE_PROTOCOL = 4


def digest_of(value: object) -> str:
    """Return the SHA-256 of `value` and of all the functions, constants and modules that it reaches."""
    return hashlib.sha256(repr(_Describer().describe(value)).encode()).hexdigest()


class _Describer:
    """A walk over an object and all that it refers to, which turns them into nested lists of plain values."""

    def __init__(self) -> None:
        # This maps an object's id to its place in the walk. It also holds the object, so that Python cannot
        # give the id to another one.
        self._seen: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any) -> object:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, tuple):
            return ["tuple", *map(self.describe, value)]
        if isinstance(value, set | frozenset):
            return ["set", *map(self.describe, sorted(value, key=repr))]
        if id(value) in self._seen:
            return ["seen", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        return [type(value).__name__, *map(self.describe, self._parts(value))]

    def _parts(self, value: Any) -> list[Any]:
        """Return all that decides how the object behaves."""
        if isinstance(value, list):
            return value
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, ModuleType):
            return _label(value) if _is_library(value) else _members(value)
        if isinstance(value, type | FunctionType):
            if _is_library(module := sys.modules.get(value.__module__)):
                return [*_label(module), value.__qualname__]
            return [value.__bases__, *_members(value)] if isinstance(value, type) else _function_parts(value)
        if isinstance(value, property):
            return [value.fget, value.fset]
        if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):
            # This is a static method, or a function that Numba or a cache has wrapped.
            return [value.__wrapped__]
        with suppress(Exception):  # Some objects, such as locks, cannot be pickled and have no contents.
            reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
            return [list(part) if isinstance(part, Iterator) else part for part in reduced]
        return []


def _members(owner: type | ModuleType) -> list[Any]:
    """Return the names and values that `owner` defines, without Python's own, such as `__doc__`."""
    return [
        (name, member)
        for name, member in vars(owner).items()
        if not name.startswith("__") or isinstance(member, FunctionType)
    ]


def _function_parts(function: FunctionType) -> list[Any]:
    """Return a function's code and defaults, and the globals, closure variables and modules that it uses."""
    codes = list(_with_nested(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    used = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable may have no value yet.
            used.append(("", cell.cell_contents))
    for instruction in (instruction for code in codes for instruction in dis.get_instructions(code)):
        if instruction.opname == "IMPORT_NAME":
            with suppress(Exception):  # The code itself will meet this error when it runs.
                used.append((instruction.argval, import_module(instruction.argval)))
    # A user may have installed a module of their own, so constants count even if they come from a library.
    modules = [vars(value) for _, value in used if isinstance(value, ModuleType)]
    constants = [
        module[name] for module in modules for name in names if type(module.get(name, ())) in _SCALARS
    ]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used, constants]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the comprehensions and functions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _label(module: Any) -> list[Any]:
    """Return a library module's name and its package's version, which stand for its contents."""
    package = sys.modules.get(module.__name__.partition(".")[0], module)
    return [module.__name__, str(vars(package).get("__version__", ""))]


def _is_library(module: ModuleType | None) -> bool:
    """Return whether the module belongs to Python, to l2sim or to an installed package."""
    if module is None or module.__name__ == "__main__":
        return False
    if file := vars(module).get("__file__"):
        return not _library_folders().isdisjoint(Path(file).resolve().parents)
    return module.__name__ in sys.builtin_module_names


@cache
def _library_folders() -> frozenset[Path]:
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return frozenset(folder.resolve() for folder in [*map(Path, installed), Path(__file__).parents[2]])
