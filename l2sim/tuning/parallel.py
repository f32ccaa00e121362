"""Independent simulations on all of the host's cores. The compiled engines release the GIL."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from l2sim.running.executors import host_cores
from l2sim.running.progress import Progress
from l2sim.running.runner import WORKERS

_T = TypeVar("_T")
_STEPS = 1000


def run_all(
    jobs: Sequence[Callable[[Progress], _T]], workers: int | None = None, progress: Progress | None = None
) -> list[_T]:
    """Each job's result, in order. An error or Ctrl-C stops the others when they next report progress."""
    workers = WORKERS.parse("workers", workers) or host_cores()
    stopped, lock = threading.Event(), threading.Lock()
    steps_of_job, steps = [0] * len(jobs), 0

    def report(index: int, done: int, total: int) -> None:
        nonlocal steps
        if stopped.is_set():
            raise CancelledError
        if progress:
            with lock:
                steps += done * _STEPS // total - steps_of_job[index]
                steps_of_job[index] = done * _STEPS // total
                progress(steps, len(jobs) * _STEPS)

    def run(index: int) -> _T:
        report(index, 0, 1)
        result = jobs[index](partial(report, index))
        report(index, 1, 1)
        return result

    if workers == 1 or len(jobs) <= 1:
        return list(map(run, range(len(jobs))))
    with ThreadPoolExecutor(workers) as pool:
        try:
            return list(pool.map(run, range(len(jobs))))
        finally:
            stopped.set()
