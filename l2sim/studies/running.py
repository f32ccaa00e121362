"""Making a study's runs: on threads, on local processes, or on any executor, with the same outcomes."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.settings.values import TEXT
from l2sim.simulation import Progress
from l2sim.studies.checkpoints import Checkpoint, key_of, open_checkpoint
from l2sim.studies.study import Outcome, Point, Run, Study
from l2sim.tuning.parallel import WORKERS, host_cores
from l2sim.version import __version__

_BATCH_SECONDS = 0.2  # long enough to hide the cost of sending a batch, and little to lose to a kill
_PROCESS_START_SECONDS = 3  # work shorter than this is done before processes would pay
_REMOTE_WORKERS = 128  # kept busy on an executor whose size is unknown
_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.5

Batch = tuple[list[Outcome], float]


def _run_batch(study: Study, runs: Sequence[Run], progress: Progress | None = None) -> Batch:
    """The outcomes of the first runs, and the seconds that they took. Runs that prove slow end it early."""
    began, outcomes = time.perf_counter(), []
    for run in runs:
        outcomes.append(study.evaluate(run, progress))
        if time.perf_counter() - began > 2 * _BATCH_SECONDS:
            break
    return outcomes, time.perf_counter() - began


def _run_elsewhere(version: str, pickled_study: bytes, runs: Sequence[Run]) -> Batch:
    import cloudpickle

    if version != __version__:
        raise InputError(f"a worker has l2sim {__version__}; it must have {version}, as this machine does")
    return _run_batch(cloudpickle.loads(pickled_study), runs)


class Runner:
    """Gives the outcomes at any points, and makes no run twice."""

    def __init__(
        self,
        study: Study,
        checkpoint: Checkpoint,
        executor: Executor | None,
        workers: int,
        closing: ExitStack,
    ) -> None:
        self.study, self.reused = study, len(checkpoint.outcomes)
        self._checkpoint, self._executor, self._workers, self._closing = (
            checkpoint,
            executor,
            workers,
            closing,
        )
        self._threads = closing.enter_context(ThreadPoolExecutor(workers))
        self._stopped = threading.Event()
        closing.callback(self._stopped.set)
        self._pickled_study = b""
        self._run_seconds = 0.0

    def outcomes(self, points: Sequence[Point], progress: Progress | None = None) -> list[list[Outcome]]:
        """For each point, those of its shapes."""
        shapes, known = len(self.study.shapes), self._checkpoint.outcomes
        runs = [Run(point, shape) for point in points for shape in range(shapes)]
        keys = list(map(key_of, runs))
        missing = {key: run for key, run in zip(keys, runs, strict=True) if key not in known}
        for left in self._make(missing):
            if progress:
                progress(len(runs) - left, len(runs))
        return [[known[key] for key in keys[first : first + shapes]] for first in range(0, len(keys), shapes)]

    def _make(self, runs: Mapping[str, Run]) -> Iterator[int]:
        """Yields how many are left, whenever that falls."""
        unsent, left = deque(runs), len(runs)
        pending: dict[Future[Batch], list[str]] = {}
        self._closing.callback(lambda: [future.cancel() for future in pending])
        while left:
            size = max(1, min(int(_BATCH_SECONDS / (self._run_seconds or 1)), left // self._workers))
            while unsent and len(pending) < 2 * self._workers:
                keys = [unsent.popleft() for _ in range(min(size, len(unsent)))]
                pending[self._submit([runs[key] for key in keys])] = keys
            for future in wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done:
                keys, (outcomes, seconds) = pending.pop(future), future.result()
                self._checkpoint.add(zip(keys, outcomes, strict=False))
                unsent.extendleft(reversed(keys[len(outcomes) :]))
                left -= len(outcomes)
                self._learn_pace(seconds / len(outcomes), left)
            yield left
        yield 0

    def _learn_pace(self, run_seconds: float, left: int) -> None:
        """Threads share one interpreter, so long work moves to processes. The first runs load the engine."""
        self._run_seconds = (self._run_seconds + run_seconds) / 2 if self._run_seconds else run_seconds
        warm = len(self._checkpoint.outcomes) - self.reused > 2 * self._workers
        long = run_seconds * left / self._workers > _PROCESS_START_SECONDS
        if self._executor is None and self._workers > 1 and warm and long:
            self._executor = self._closing.enter_context(_local_processes(self._workers))

    def _submit(self, runs: list[Run]) -> Future[Batch]:
        if self._executor is None:
            return self._threads.submit(_run_batch, self.study, runs, self._stop_if_asked)
        import cloudpickle

        # Plain pickle, which most executors use, cannot carry a schedule that a notebook or a file defines.
        self._pickled_study = self._pickled_study or cloudpickle.dumps(self.study)
        return self._executor.submit(_run_elsewhere, __version__, self._pickled_study, runs)

    def _stop_if_asked(self, done: int, total: int) -> None:
        if self._stopped.is_set():
            raise CancelledError


@contextmanager
def _local_processes(workers: int) -> Iterator[Executor]:
    """Unlike the standard library's, loky's processes do not run the caller's script again."""
    from multiprocessing import resource_tracker

    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=_follow, initargs=(os.getpid(),))

    def start() -> None:
        # They inherit this thread's mask, so Ctrl-C makes no noise while they import.
        if hasattr(signal, "pthread_sigmask"):
            resource_tracker.ensure_running()  # its own start would clear the mask
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        pool.submit(int)

    try:
        with ThreadPoolExecutor(1) as starter:
            starter.submit(start).result()
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def open_runner(
    study: Study,
    inputs: Mapping[str, Any],
    checkpoint: PathLike | None,
    cluster: str | None,
    executor: Executor | None,
    workers: int | None,
) -> Iterator[Runner]:
    """The caller's own executor stays open afterwards, with none of this study's work waiting on it."""
    if executor is not None and cluster is not None:
        raise InputError("cluster and executor both say where to run; give one of them")
    if executor is not None and not isinstance(executor, Executor):
        raise InputError(
            f"executor is a {type(executor).__name__}; it must be a concurrent.futures.Executor, "
            "such as a Dask client's get_executor()"
        )
    workers = WORKERS.parse("workers", workers)
    with ExitStack() as closing:
        saved = closing.enter_context(open_checkpoint(checkpoint, inputs))
        if cluster is not None:
            executor, threads = closing.enter_context(_connect(TEXT.parse("cluster", cluster)))
            workers = workers or max(threads, _REMOTE_WORKERS)
        usual = host_cores() if executor is None else _REMOTE_WORKERS
        try:
            yield Runner(study, saved, executor, workers or usual, closing)
        except (BrokenExecutor, CancelledError) as error:
            resume = (
                f"the same command resumes from {checkpoint}" if checkpoint else "a checkpoint would resume"
            )
            raise InputError(f"the workers were lost ({type(error).__name__}); {resume}") from error


@contextmanager
def _connect(address: str) -> Iterator[tuple[Executor, int]]:
    wanted = "it must be the address of a running Dask scheduler, such as tcp://HOST:8786"
    if not address.strip():
        raise InputError(f"cluster is empty; {wanted}")
    try:
        dask = import_module("distributed")
    except ImportError:
        raise InputError("cluster needs Dask; install it with: pip install 'l2sim[dask]'") from None
    try:
        client = dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cluster is {address!r}; {wanted} ({error})") from None
    with client:
        yield client.get_executor(pure=False), sum(client.nthreads().values())
