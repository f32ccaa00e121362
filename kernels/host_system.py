"""This module asks the operating system about the host's processor, and runs threads pinned to its CPUs."""

import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CPUS = Path("/sys/devices/system/cpu")
_USUAL_CACHE_BYTES = 32 * 2**20
# CPU time leaves out the time for which other processes had the core. Windows counts CPU time in steps of
# 16 ms, which is too coarse, so elapsed time is used there.
_clock = time.perf_counter if sys.platform == "win32" else time.thread_time


class SharedCache(NamedTuple):
    """The size of the last-level cache, and the CPUs that share it and that this process may use.

    `cpus` lists one CPU of each physical core before it lists any core's second hardware thread.
    """

    size_bytes: int
    cpus: list[int]


def last_level_cache(root: Path = _CPUS) -> SharedCache:
    """Read the last-level cache from Linux's sysfs. Return a guess if the system does not describe it."""
    allowed = (
        sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    try:
        caches = (root / f"cpu{allowed[0]}" / "cache").glob("index*")
        last = max(caches, key=lambda cache: int((cache / "level").read_text()))
        size_bytes = int((last / "size").read_text().strip().removesuffix("K")) * 1024
        cpus = [cpu for cpu in _cpu_list(last / "shared_cpu_list") if cpu in allowed]
        cpus.sort(key=lambda cpu: _cpu_list(root / f"cpu{cpu}/topology/thread_siblings_list").index(cpu))
    except (OSError, ValueError):
        return SharedCache(_USUAL_CACHE_BYTES, list(allowed))
    return SharedCache(size_bytes or _USUAL_CACHE_BYTES, cpus or list(allowed))


def _cpu_list(path: Path) -> list[int]:
    """Return the CPUs in a file that lists them as Linux does, such as "0-3,8"."""
    spans = (span.split("-") for span in path.read_text().split(","))
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


class Team:
    """A group of threads, each pinned to one CPU. The caller's own thread is never pinned."""

    def __init__(self, cpus: Sequence[int]) -> None:
        self._threads = [ThreadPoolExecutor(1, initializer=_pin, initargs=(cpu,)) for cpu in cpus]

    def __len__(self) -> int:
        return len(self._threads)

    def time_us(self, jobs: Sequence[Callable[[], object]]) -> float:
        """Start the jobs together, one on each thread, and return the time of the slowest."""
        ready = threading.Barrier(len(jobs))

        def timed(job: Callable[[], object]) -> float:
            ready.wait()
            began = _clock()
            job()
            return max(_clock() - began, 1e-9) * 1e6

        try:
            running = [thread.submit(timed, job) for thread, job in zip(self._threads, jobs, strict=False)]
            return max(future.result() for future in running)
        finally:
            ready.abort()  # After Ctrl-C, no thread may be left waiting at the barrier.


def _pin(cpu: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            os.sched_setaffinity(0, {cpu})
