"""Compiled code on disk, in the user's cache folder.

Numba's own cache writes into the installed package, and notices a change to one source file only. Here each
file is named by a digest of all that went into it. So it is never stale, and any number of installs,
versions and processes can share the folder.
"""

import hashlib
import logging
import pickle
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from platformdirs import user_cache_path

from l2sim.base.errors import InputError
from l2sim.base.files.outputs import write_working_file

KEPT_FILES = 100  # each is under 1 MB, and one version of l2sim needs about ten

_LOG = logging.getLogger("l2sim")
# Those of Numba's settings that change the machine code.
_NUMBA_SETTINGS = ("BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE")
_OWN_IMPORT = re.compile(
    r"^ *(?:from|import) (?P<module>(?:l2sim|\.)[\w.]*)(?: import (?P<names>\([^)]*|.*))?", re.MULTILINE
)


class CodeCache(NullCache):  # type: ignore[misc]
    """Stands in for the cache of one Numba function, with a file for each signature and processor."""

    def __init__(self, function: Any, needs_runtime: bool) -> None:
        self._needs_runtime = needs_runtime
        self._name = f"{function.__module__}.{function.__name__}"
        self._sources_digest = _digest_of_sources(Path(function.__code__.co_filename))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled function, or None if Numba must compile it."""
        if self._needs_runtime:
            context.refresh()  # this loads all that the compiler knows, and SciPy with it
        path = self._path(signature, context.codegen())
        try:
            parts = pickle.loads(path.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            _say_once("Compiling the simulator. This takes some seconds, and later runs skip it.")
            return None
        with suppress(OSError):
            path.touch()  # the files that were used last are kept
        return CompileResult._rebuild(context, *parts)

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            return  # the code holds addresses that mean nothing to another process
        path = self._path(signature, result.codegen)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_working_file(path, serialize.dumps(result._reduce()))
        except (OSError, InputError):
            _say_once(
                f"Cannot keep compiled code in {path.parent}. Set NUMBA_CACHE_DIR to compile only once."
            )
        else:
            _drop_least_used(path.parent)

    def _path(self, signature: Any, codegen: Any) -> Path:
        tools = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
        settings = [getattr(numba.config, name, None) for name in _NUMBA_SETTINGS]
        key = repr((self._sources_digest, signature, codegen.magic_tuple(), tools, settings))
        return _folder() / f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.nbc"


def _folder() -> Path:
    chosen = numba.config.CACHE_DIR
    return Path(chosen, "l2sim") if chosen else user_cache_path("l2sim", appauthor=False)


def _drop_least_used(folder: Path) -> None:
    with suppress(OSError):  # another process may be doing the same
        for path in sorted(folder.glob("*.nbc"), key=lambda path: path.stat().st_mtime)[:-KEPT_FILES]:
            path.unlink()


@cache
def _say_once(message: str) -> None:
    _LOG.warning(message)


@cache
def _digest_of_sources(module_file: Path) -> str:
    """A digest of this file and of every file of l2sim's that it imports, directly or through others.

    Compiled code takes in the constants and records of those files, as well as their functions.
    """
    texts: dict[Path, str] = {}
    unread = [module_file]
    while unread:
        if (path := unread.pop()) not in texts:
            texts[path] = path.read_text(encoding="utf-8")
            unread += _imported_files(path, texts[path])
    return hashlib.sha256("\0".join(texts.values()).encode()).hexdigest()


def _imported_files(importer: Path, text: str) -> list[Path]:
    files = []
    for module, names in _OWN_IMPORT.findall(text):
        stem = _stem_of(module, importer)
        if stem.is_dir():  # a package, and each name that is taken from it may be a module
            for name in re.findall(r"\w+", f"__init__ {names}"):
                files += [stem / f"{name}.py", stem / name / "__init__.py"]
        files.append(stem.with_suffix(".py"))
    return [path for path in files if path.is_file()]


def _stem_of(module: str, importer: Path) -> Path:
    """The path of a module, less any suffix. A relative name starts from the importing file."""
    parts = module.lstrip(".").split(".")
    if dots := len(module) - len(module.lstrip(".")):
        return importer.parents[dots - 1].joinpath(*parts)
    package: Any = find_spec(parts[0])
    return Path(package.origin).parent.joinpath(*parts[1:])
