"""The one way to make many runs: never twice, side by side, within memory, and saved as they finish.

Fewer jobs run at once if they would not fit in free memory or under `ulimit -v`, or if one runs out. A
container's limit on memory is not seen, so there the user must lower `workers`.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.settings.values import TEXT, integer, optional
from l2sim.base.version import __version__
from l2sim.running.checkpoints import SIMULATIONS, Checkpoint, Header, open_checkpoint
from l2sim.running.executors import available_bytes, connect, host_cores, local_processes
from l2sim.running.jobs import Job, OverAllowance, Simulation, name_of, outcome_as_data, outcome_from_data
from l2sim.running.model import Model
from l2sim.running.progress import Progress
from l2sim.running.results import Result
from l2sim.workloads.workload import Workload

T = TypeVar("T")
WORKERS = optional(integer(1, 4096))
_BATCH_SECONDS = 0.2  # long enough to hide the cost of sending a batch, and little to lose to a kill
_POLL_SECONDS = 0.1
_REMOTE_WORKERS = 128  # kept busy on an executor whose size is unknown
_REMEMBERED_ROWS = 2**18  # about 100 MB


_Outcomes = dict[Job[Any], Any]


class _Postponed(NamedTuple):
    """Stands for the outcome of a job that is too large to run beside more than `at_once` - 1 others."""

    at_once: int


class _Batch(NamedTuple):
    """The outcomes of a batch's first jobs, and their time. Jobs that prove slow end a batch early."""

    outcomes: list[Any]
    seconds: float


def _attempt(job: Job[T], allowance_bytes: float, progress: Progress | None) -> T | InputError:
    try:
        return job.run(allowance_bytes, progress)
    except InputError as error:
        return InputError(str(error))  # This drops the traceback, whose frames hold the run's arrays.


def _run_batch(
    jobs: Sequence[Job[Any]], at_once: int, memory_bytes: int, progress: Progress | None
) -> _Batch:
    """Run jobs in turn, each within an equal share of the memory. A job that runs alone is always tried."""
    began, outcomes = time.perf_counter(), []
    for job in jobs:
        try:
            outcomes.append(_attempt(job, inf if at_once == 1 else memory_bytes / at_once, progress))
        except OverAllowance as over:
            outcomes.append(_Postponed(max(1, memory_bytes // over.needed_bytes)))
        except MemoryError:
            if at_once == 1:
                raise
            outcomes.append(_Postponed(at_once // 2))
        if time.perf_counter() - began > 2 * _BATCH_SECONDS:
            break
    return _Batch(outcomes, time.perf_counter() - began)


def _run_elsewhere(version: str, pickled_jobs: bytes, at_once: int, memory_bytes: int | None) -> _Batch:
    """Run a batch in another process.

    Without `memory_bytes`, the worker is on another machine, and is taken to share that with a job on each
    core.
    """
    import cloudpickle

    if version != __version__:
        raise InputError(f"a worker has l2sim {__version__}; it must have {version}, as this machine does")
    if memory_bytes is None:
        at_once, memory_bytes = min(at_once, host_cores()), available_bytes()
    try:
        jobs = cloudpickle.loads(pickled_jobs)
    except ImportError as error:
        raise InputError(f"a worker lacks {error.name}; install it, or give FILE.py:function") from None
    return _run_batch(jobs, at_once, memory_bytes, None)


def required(outcome: T | InputError) -> T:
    """Return the outcome, or raise it if it is an error."""
    if isinstance(outcome, InputError):
        raise InputError(str(outcome))  # It is a new error, so that the remembered one gains no traceback.
    return outcome


def _rows_of(outcome: object) -> int:
    return 1 + len(outcome.cores) if isinstance(outcome, Result) else 1


class Runner:
    """Makes runs, and counts them. Get one from `open_runner`.

    A plain `Runner()` works in the caller's thread, and saves nothing. `reused` counts the runs that were
    read from the checkpoint. `progress` hears how many runs are finished, and how many have been asked for
    so far. It is only ever called in the caller's thread.
    """

    def __init__(
        self,
        executor: futures.Executor | None = None,
        workers: int = 1,
        place: str = "threads",
        checkpoint: Checkpoint | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.reused = self._finished = self._asked = 0
        self._executor, self._workers, self._place, self._checkpoint = executor, workers, place, checkpoint
        self._progress = progress
        self._memo: LRUCache[Any, Any] = LRUCache(_REMEMBERED_ROWS, _rows_of)

    def counted(self, steps: Sequence[T]) -> Iterator[T]:
        """Yield each step of the caller's own work, such as a quick estimate, and count it as a run."""
        self._count(asked=len(steps))
        for step in steps:
            yield step
            self._count(finished=1)

    def _count(self, asked: int = 0, finished: int = 0) -> None:
        """Report the counts. This also lets `progress` stop a long run, by raising an exception."""
        self._asked += asked
        self._finished += finished
        if self._progress and self._asked:
            self._progress(self._finished, self._asked)

    def results(self, runs: Iterable[tuple[Workload, Model]]) -> list[Result | InputError]:
        """Return each run's Result, or the InputError that says why there can be none."""
        jobs = [Simulation(case.on(case.soc), model) for case, model in runs]
        # An analytic run holds the interpreter, and takes less time than sending or saving it would.
        quick = all(job.model.is_analytic for job in jobs)
        return [
            replace(found, _case=job.case, _start=job.model.start) if isinstance(found, Result) else found
            for job, found in zip(jobs, self.outcomes(jobs, quick), strict=True)
        ]

    def require(self, runs: Iterable[tuple[Workload, Model]]) -> list[Result]:
        """Return each run's Result. The first run that cannot be made raises its InputError."""
        return list(map(required, self.results(runs)))

    def outcomes(self, jobs: Sequence[Job[T]], quick: bool = False) -> list[T | InputError]:
        """Return what each job gave, or the InputError that it raised.

        Jobs that are `quick` run in the caller's thread, and are not saved.
        """
        checkpoint = None if quick else self._checkpoint
        reused_before = self.reused
        found = {job: self._recall(job, checkpoint) for job in jobs}
        missing = [job for job, outcome in found.items() if outcome is None]
        resumed = self.reused - reused_before
        self._count(asked=resumed + len(missing), finished=resumed)
        is_here = quick or self._executor is None
        for finished in self._one_by_one(missing) if is_here else self._side_by_side(missing):
            found |= finished
            self._memo.update(finished)
            if checkpoint:
                checkpoint.add((name_of(job), outcome_as_data(made)) for job, made in finished.items())
                checkpoint.worth_keeping |= not all(
                    isinstance(made, InputError) for made in finished.values()
                )
            self._count(finished=len(finished))
        return [found[job] for job in jobs]

    def _recall(self, job: Job[Any], checkpoint: Checkpoint | None) -> Any:
        """Return the job's outcome from memory or from the checkpoint, or None if it has yet to be made."""
        outcome = self._memo.get(job)
        if outcome is None and checkpoint and checkpoint.saved:
            # A job whose inputs cannot even be named will report its fault when it runs.
            with suppress(InputError):
                outcome = outcome_from_data(checkpoint.saved.get(name_of(job)))
            if outcome is not None:
                self._memo[job] = outcome
                self.reused += 1
        return outcome

    def _one_by_one(self, jobs: list[Job[Any]]) -> Iterator[_Outcomes]:
        for job in jobs:
            yield {job: _attempt(job, inf, lambda done, total: self._count())}

    def _side_by_side(self, jobs: list[Job[Any]]) -> Iterator[_Outcomes]:
        """Yield outcomes as they come. Jobs too large for their share of memory run later, fewer at once."""
        at_once = self._workers
        while jobs:
            postponed: dict[Job[Any], int] = {}
            for batch in self._batches(jobs, at_once):
                postponed |= {
                    job: made.at_once for job, made in batch.items() if isinstance(made, _Postponed)
                }
                yield {job: made for job, made in batch.items() if job not in postponed}
            jobs, at_once = list(postponed), min(at_once - 1, max(postponed.values(), default=0))

    def _batches(self, jobs: list[Job[Any]], at_once: int) -> Iterator[_Outcomes]:
        unsent, size, memory_bytes = deque(jobs), 1, available_bytes()
        pending: dict[futures.Future[_Batch], list[Job[Any]]] = {}
        stopped = threading.Event()
        # A queue keeps the workers busy, but only the size of a pool of our own limits what it starts.
        most_pending = 2 * at_once if at_once == self._workers and self._place != "elsewhere" else at_once

        def stop_if_asked(done: int, total: int) -> None:
            if stopped.is_set():
                raise futures.CancelledError

        try:
            while unsent or pending:
                while unsent and len(pending) < most_pending:
                    batch = [unsent.popleft() for _ in range(min(size, len(unsent) // (2 * at_once)) or 1)]
                    pending[self._submit(batch, at_once, memory_bytes, stop_if_asked)] = batch
                for future in futures.wait(pending, _POLL_SECONDS, futures.FIRST_COMPLETED).done:
                    batch, (outcomes, seconds) = pending.pop(future), future.result()
                    unsent.extendleft(reversed(batch[len(outcomes) :]))
                    size = min(4 * size + 1, int(_BATCH_SECONDS * len(outcomes) / (seconds or 1)))
                    yield dict(zip(batch, outcomes, strict=False))
                self._count()
        finally:
            stopped.set()
            for future in pending:
                future.cancel()

    def _submit(
        self, jobs: list[Job[Any]], at_once: int, memory_bytes: int, progress: Progress
    ) -> futures.Future[_Batch]:
        assert self._executor is not None
        if self._place == "threads":
            return self._executor.submit(_run_batch, jobs, at_once, memory_bytes, progress)
        import cloudpickle

        # Plain pickle, which most executors use, cannot carry a schedule that a notebook or a file defines.
        shared_bytes = memory_bytes if self._place == "processes" else None
        return self._executor.submit(
            _run_elsewhere, __version__, cloudpickle.dumps(jobs), at_once, shared_bytes
        )


@contextmanager
def open_runner(
    workers: int | None = None,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: futures.Executor | Runner | None = None,
    progress: Progress | None = None,
    *,
    header: Header = SIMULATIONS,
    processes: bool = False,
) -> Iterator[Runner]:
    """Open a Runner on the caller's `executor`, on the Dask `cluster`, or else on this machine's cores.

    On this machine it uses threads, since the event engine releases the interpreter. Ask for `processes` if
    there are many short runs, which hold the interpreter. The caller's executor stays open afterwards, with
    no work left waiting on it. If `executor` is itself a Runner, that is used as it is, so that the parts of
    one command share their runs and their progress.
    """
    if isinstance(executor, Runner):
        yield executor
        return
    if executor is not None and cluster is not None:
        raise InputError("cluster and executor both say where to run; give one of them")
    if executor is not None and not isinstance(executor, futures.Executor):
        raise InputError(
            f"executor is a {type(executor).__name__}; it must be a concurrent.futures.Executor, "
            "such as a Dask client's get_executor()"
        )
    workers, place = WORKERS.parse("workers", workers), "elsewhere"
    with _losses_reported(checkpoint), ExitStack() as closing:
        saved = None if checkpoint is None else closing.enter_context(open_checkpoint(checkpoint, header))
        if cluster is not None:
            executor, threads = closing.enter_context(connect(TEXT.parse("cluster", cluster)))
            workers = workers or max(2 * threads, _REMOTE_WORKERS)
        elif executor is None and (workers := workers or host_cores()) > 1:
            place = "processes" if processes else "threads"
            executor = closing.enter_context(
                (local_processes if processes else futures.ThreadPoolExecutor)(workers)
            )
        yield Runner(executor, workers or _REMOTE_WORKERS, place, saved, progress)


@contextmanager
def _losses_reported(checkpoint: PathLike | None) -> Iterator[None]:
    try:
        yield
    except (futures.BrokenExecutor, futures.CancelledError) as error:
        resume = (
            f"the same command resumes from {checkpoint}"
            if checkpoint
            else ("give a checkpoint, so that a later run can resume")
        )
        cause = str(error) if type(error) is futures.BrokenExecutor else type(error).__name__
        raise InputError(f"the workers were lost ({cause}); {resume}") from error
