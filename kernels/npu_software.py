"""This module checks the software that triton-ascend needs.

Each check yields a phrase for every fault that it finds, so that one message can name them all. Otherwise the
faults would show one at a time, and only at the first launch.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from shutil import which

from .torch_device import is_set

TOO_NEW_TORCH = (2, 14)  # The npu extra in pyproject.toml has the same limit.
NEWEST_PYTHON = (3, 11)  # triton-ascend 3.2.0 has no wheel for a later Python.


def tool_faults() -> Iterator[str]:
    """Yield the faults in CANN, the compilers and the environment, looking where triton-ascend 3.2 looks."""
    home, npuc_path = os.environ.get("ASCEND_HOME_PATH"), os.environ.get("TRITON_NPU_COMPILER_PATH")
    if not home:
        yield "CANN is not set up (ASCEND_HOME_PATH is not set)"
    elif not os.path.isdir(home):
        yield f"CANN is not at ASCEND_HOME_PATH, {home}"
    if not (which("bishengir-compile") or (npuc_path and which("npuc", path=npuc_path))):
        yield "CANN's compiler, bishengir-compile, is not on PATH"
    if "CC" in os.environ and not which(os.environ["CC"]):
        yield f"CC names no C++ compiler: {os.environ['CC']}"
    elif "CC" not in os.environ and not (which("clang++") or which("g++")):
        yield "no C++ compiler, clang++ or g++, is on PATH"
    if is_set("TRITON_ALL_BLOCKS_PARALLEL"):
        yield ("TRITON_ALL_BLOCKS_PARALLEL must be unset, because it changes which core runs each program")


def version_faults(versions: Mapping[str, str]) -> Iterator[str]:
    """Yield the faults in the versions of torch and torch_npu, which are given by package name."""
    torch, torch_npu = versions.get("torch", ""), versions.get("torch_npu", "")
    if _series(torch) >= TOO_NEW_TORCH:
        yield f"torch {torch} needs C++20, with which triton-ascend does not build; install torch<2.14"
    if torch and torch_npu and _series(torch) != _series(torch_npu):
        yield f"torch_npu {torch_npu} does not match torch {torch}"


def python_faults(has_triton_ascend: bool) -> Iterator[str]:
    """Yield a fault if this Python is too new for triton-ascend.

    A triton-ascend that is already installed was built for this Python, whatever its version.
    """
    if not has_triton_ascend and sys.version_info[:2] > NEWEST_PYTHON:
        yield "triton-ascend 3.2.0 has no wheel for Python {}.{}; use 3.10 or 3.11".format(*sys.version_info)


def stock_triton_faults(packages: Iterable[str], triton_ascend_requires: Iterable[str]) -> Iterator[str]:
    """Check a plan to install these packages, given the requirements in triton-ascend's metadata.

    Both distributions write to the package `triton`. Release 3.2.0 requires nothing, so stock triton may be
    installed after it and overwrite it. Later ones require stock triton, and are installed on top of it.
    """
    required = {re.split(r"[^\w.-]", requirement)[0].lower() for requirement in triton_ascend_requires}
    if "triton" in packages and "triton" not in required:
        yield "stock triton would overwrite this triton-ascend; offer pip a CPU build of torch"


def _series(version: str) -> tuple[int, ...]:
    """Return the major and minor version: (2, 7) for "2.7.1+cpu"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
