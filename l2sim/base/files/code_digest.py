"""A digest of a user's class or function, which changes when they edit it or anything that it uses.

Unchanged code has the same digest in every process, so nothing that goes into it may hold an address or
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

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_PICKLE_PROTOCOL = 4


def digest_of(value: object) -> str:
    """Return the SHA-256 of `value` and of all the functions, constants and modules that it reaches."""
    return hashlib.sha256(repr(_Describer().describe(value)).encode()).hexdigest()


class _Describer:
    """Turns objects into nested lists of plain values."""

    def __init__(self) -> None:
        # The objects are kept so that their ids are not used again.
        self._seen: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any) -> object:
        if type(value) in _PLAIN:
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
            return [value.__wrapped__]  # a static method, or a function under Numba or a cache
        with suppress(Exception):  # Some objects, such as locks, cannot be pickled and have no contents.
            reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
            return [list(part) if isinstance(part, Iterator) else part for part in reduced]
        return []


def _members(owner: type | ModuleType) -> list[Any]:
    """Return the names and values that it defines, less Python's own records, such as its docstring."""
    return [
        (name, member)
        for name, member in vars(owner).items()
        if not name.startswith("__") or isinstance(member, FunctionType)
    ]


def _function_parts(function: FunctionType) -> list[Any]:
    codes = list(_with_nested(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    used = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            used.append(("", cell.cell_contents))
    for step in (step for code in codes for step in dis.get_instructions(code)):
        if step.opname == "IMPORT_NAME":
            with suppress(Exception):  # The code itself will meet this error when it runs.
                used.append((step.argval, import_module(step.argval)))
    # A user may have installed a module of their own, so the constants that are taken from any module count.
    modules = [vars(value) for _, value in used if isinstance(value, ModuleType)]
    constants = [module[name] for module in modules for name in names if type(module.get(name, ())) in _PLAIN]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used, constants]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the comprehensions and functions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _label(module: Any) -> list[Any]:
    package = sys.modules.get(module.__name__.partition(".")[0], module)
    return [module.__name__, str(vars(package).get("__version__", ""))]


def _is_library(module: ModuleType | None) -> bool:
    """Return whether the module is Python's, l2sim's or an installed package's. Its version stands for it."""
    if module is None or module.__name__ == "__main__":
        return False
    if file := vars(module).get("__file__"):
        return not _library_folders().isdisjoint(Path(file).resolve().parents)
    return module.__name__ in sys.builtin_module_names


@cache
def _library_folders() -> frozenset[Path]:
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return frozenset(folder.resolve() for folder in [*map(Path, installed), Path(__file__).parents[2]])
