"""Keeps compiled code on disk, in the user's cache folder.

Each file is named by a digest of all that could have gone into it: the sources, the versions of the tools,
the types of the arguments and the processor. So a file is never stale, and any number of installs, versions
and processes can share the folder.
"""

import hashlib
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from platformdirs import user_cache_path

from l2sim.base.errors import InputError
from l2sim.base.files.outputs import write_working_file

KEPT_FILES = 100  # Each file is under 1 MB, and one version of l2sim needs about ten.
# Compiled code takes in constants and record types as well as functions, so an edit of any folder that the
# engines may import can change it. An edit of another folder, such as cli/, compiles nothing again.
SOURCE_FOLDERS = (
    "engines",
    "workloads",
    "program",
    "frameworks",
    "schedules",
    "problems",
    "hardware",
    "base",
)

_LOG = logging.getLogger("l2sim")
# These settings of Numba change the machine code.
_NUMBA_SETTINGS = ("BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE")


class CodeCache:
    """The files of one compiled function. A key stands for the types of its arguments and the processor."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        self._sources_digest = _digest_of_sources(function.__module__, Path(function.__code__.co_filename))

    def read(self, key: object) -> bytes:
        """Return the code that was written under this key. Raises OSError if there is none."""
        path = self._path(key)
        code = path.read_bytes()
        with suppress(OSError):
            path.touch()  # The files that were used last are the ones that are kept.
        return code

    def write(self, key: object, code: bytes) -> None:
        """Keep the code under this key. If the folder cannot be written, warn the user and go on."""
        path = self._path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_working_file(path, code)
        except (OSError, InputError):
            _say_once(
                f"Cannot keep compiled code in {path.parent}. Set NUMBA_CACHE_DIR to compile only once."
            )
        else:
            _drop_least_used(path.parent)

    def announce_compiling(self) -> None:
        _say_once("Compiling the simulator. This takes some seconds, and later runs skip it.")

    def _path(self, key: object) -> Path:
        tools = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
        settings = [getattr(numba.config, name, None) for name in _NUMBA_SETTINGS]
        digest = hashlib.sha256(repr((self._sources_digest, key, tools, settings)).encode()).hexdigest()
        return _folder() / f"{self._name}-{digest[:24]}.nbc"


def _folder() -> Path:
    chosen = numba.config.CACHE_DIR
    return Path(chosen, "l2sim") if chosen else user_cache_path("l2sim", appauthor=False)


def _drop_least_used(folder: Path) -> None:
    with suppress(OSError):  # Another process may be dropping the same files.
        for path in sorted(folder.glob("*.nbc"), key=lambda path: path.stat().st_mtime)[:-KEPT_FILES]:
            path.unlink()


@cache
def _say_once(message: str) -> None:
    _LOG.warning(message)


@cache
def _digest_of_sources(module_name: str, module_file: Path) -> str:
    """Return a digest of a module's file and of the Python files in SOURCE_FOLDERS.

    If the module is part of another package, such as a device's, the digest covers that whole package too.
    """
    folders = [Path(__file__).parents[1] / name for name in SOURCE_FOLDERS]
    package_name = module_name.partition(".")[0]
    if package_name != "l2sim":
        folders += map(Path, getattr(sys.modules.get(package_name), "__path__", ()))
    files = [module_file, *(path for folder in folders for path in sorted(folder.rglob("*.py")))]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files if path.is_file())).hexdigest()
