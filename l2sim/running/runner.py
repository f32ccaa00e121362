"""The one way to make many runs: never twice, side by side, within memory, and saved as they finish."""

import hashlib
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from math import inf
from typing import Any, NamedTuple, Protocol, TypeVar

from cachetools import LRUCache

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.settings.values import TEXT, integer, optional
from l2sim.base.version import __version__
from l2sim.running.checkpoints import SIMULATIONS, Checkpoint, Header, open_checkpoint
from l2sim.running.executors import available_bytes, connect, host_cores, local_processes
from l2sim.running.model import Model
from l2sim.running.progress import Progress
from l2sim.running.results import Result, result_from_dict
from l2sim.workloads.workload import Workload

T = TypeVar("T")
WORKERS = optional(integer(1, 4096))
_BATCH_SECONDS = 0.2  # long enough to hide the cost of sending a batch, and little to lose to a kill
_POLL_SECONDS = 0.1
_REMOTE_WORKERS = 128  # kept busy on an executor whose size is unknown
_REMEMBERED_ROWS = 2**18  # about 100 MB
_STEPS_PER_JOB = 1000


class Job(Hashable, Protocol[T]):
    """Equal jobs have equal outcomes. A job may be sent to another process, and its outcome pickled."""

    def run(self, allowance_bytes: float, progress: Progress | None) -> T:
        """Raises InputError if it cannot be done. It calls `check_memory` before it takes much."""

    def name(self) -> str:
        """JSON text that stands for it in a checkpoint."""

    def encode(self, outcome: T | InputError) -> Any:
        """As JSON data."""

    def decode(self, data: Any) -> T | InputError:
        """Raises ValueError, TypeError, KeyError or AttributeError if `encode` did not give these data."""


class OverAllowance(Exception):
    """A job needs more memory than its share, and has to run beside fewer others."""

    def __init__(self, needed_bytes: int) -> None:
        self.needed_bytes = needed_bytes


def check_memory(case: Workload, model: Model, allowance_bytes: float) -> None:
    if (needed_bytes := model.memory_bytes(case)) > allowance_bytes:
        raise OverAllowance(needed_bytes)


@dataclass(frozen=True)
class Simulation:
    """Its Result lacks the case, which plain pickle could not always bring back from a worker."""

    case: Workload
    model: Model

    def run(self, allowance_bytes: float, progress: Progress | None) -> Result:
        check_memory(self.case, self.model, allowance_bytes)
        # On a copy, so that the Plan is freed although the job is remembered.
        return replace(self.model.run(self.case.on(self.case.soc), progress), _case=None)

    def name(self) -> str:
        everything = json.dumps([self.case.identity(), self.case.soc.to_dict(), astuple(self.model)])
        return json.dumps(hashlib.sha256(everything.encode()).hexdigest())

    def encode(self, outcome: Result | InputError) -> Any:
        return str(outcome) if isinstance(outcome, InputError) else outcome.to_dict()

    def decode(self, data: Any) -> Result | InputError:
        return InputError(data) if isinstance(data, str) else result_from_dict(data)


_Outcomes = dict[Job[Any], Any]
_Report = Callable[[float], None]  # hears how many jobs' worth of the unfinished ones is done


class _Postponed(NamedTuple):
    """In place of the outcome of a job that has to run beside fewer others."""

    at_once: int


class _Batch(NamedTuple):
    outcomes: list[Any]  # of the first jobs: those that prove slow end a batch early
    seconds: float


def _attempt(job: Job[T], allowance_bytes: float, progress: Progress | None) -> T | InputError:
    try:
        return job.run(allowance_bytes, progress)
    except InputError as error:
        return InputError(str(error))  # without the traceback, whose frames hold the run's arrays


def _run_batch(
    jobs: Sequence[Job[Any]], at_once: int, memory_bytes: int, progress: Progress | None
) -> _Batch:
    """Each job may take an equal share of the memory. One that runs alone is always tried."""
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
    """Without `memory_bytes`, the worker is on a machine of its own, and is taken to fill its cores."""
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
    if isinstance(outcome, InputError):
        raise InputError(str(outcome))  # a new one, since the memo must not come to hold a traceback
    return outcome


def _rows_of(outcome: object) -> int:
    return 1 + len(outcome.cores) if isinstance(outcome, Result) else 1


class Runner:
    """Get one from `open_runner`. A plain `Runner()` works in the caller's thread, and saves nothing.

    `progress` is only ever called in the caller's thread. `reused` counts runs read from the checkpoint.
    """

    def __init__(
        self,
        executor: futures.Executor | None = None,
        workers: int = 1,
        place: str = "threads",
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.reused = 0
        self._executor, self._workers, self._place, self._checkpoint = executor, workers, place, checkpoint
        self._memo: LRUCache[Any, Any] = LRUCache(_REMEMBERED_ROWS, _rows_of)

    def results(
        self, runs: Iterable[tuple[Workload, Model]], progress: Progress | None = None
    ) -> list[Result | InputError]:
        """For each run, its Result or the reason why there can be none."""
        jobs = [Simulation(case.on(case.soc), model) for case, model in runs]
        # An analytic run holds the interpreter, and takes less time than sending or saving it would.
        quick = all(job.model.is_analytic for job in jobs)
        return [
            replace(found, _case=job.case, _start=job.model.start) if isinstance(found, Result) else found
            for job, found in zip(jobs, self.outcomes(jobs, progress, quick), strict=True)
        ]

    def require(
        self, runs: Iterable[tuple[Workload, Model]], progress: Progress | None = None
    ) -> list[Result]:
        """As `results`, but the first run that cannot be made raises its InputError."""
        return list(map(required, self.results(runs, progress)))

    def outcomes(
        self, jobs: Sequence[Job[T]], progress: Progress | None = None, quick: bool = False
    ) -> list[T | InputError]:
        """For each job, what it gave or the InputError that it raised. `quick` ones stay here, unsaved."""
        checkpoint = None if quick else self._checkpoint
        found = {job: self._recall(job, checkpoint) for job in jobs}
        missing = [job for job, outcome in found.items() if outcome is None]
        left = len(missing)

        def report(in_progress: float) -> None:
            if progress and jobs:
                done = len(jobs) - left + in_progress
                progress(round(done * _STEPS_PER_JOB), len(jobs) * _STEPS_PER_JOB)

        here = quick or self._executor is None
        for finished in _one_by_one(missing, report) if here else self._side_by_side(missing, report):
            found |= finished
            self._memo.update(finished)
            left -= len(finished)
            if checkpoint:
                checkpoint.add((job.name(), job.encode(outcome)) for job, outcome in finished.items())
                checkpoint.worth_keeping |= any(
                    not isinstance(made, InputError) for made in finished.values()
                )
        report(0)
        return [found[job] for job in jobs]

    def _recall(self, job: Job[Any], checkpoint: Checkpoint | None) -> Any:
        """None if it is yet to be made. A damaged record counts as none."""
        outcome = self._memo.get(job)
        if outcome is None and checkpoint and checkpoint.saved:
            with suppress(ValueError, TypeError, KeyError, AttributeError):
                outcome = self._memo[job] = job.decode(checkpoint.saved[job.name()])
                self.reused += 1
        return outcome

    def _side_by_side(self, jobs: list[Job[Any]], report: _Report) -> Iterator[_Outcomes]:
        """Jobs that are too large for their share of memory wait, and then run with fewer at once."""
        at_once = self._workers
        while jobs:
            postponed: dict[Job[Any], int] = {}
            for batch in self._batches(jobs, at_once, report):
                postponed |= {
                    job: made.at_once for job, made in batch.items() if isinstance(made, _Postponed)
                }
                yield {job: made for job, made in batch.items() if job not in postponed}
            jobs, at_once = list(postponed), min(at_once - 1, max(postponed.values(), default=0))

    def _batches(self, jobs: list[Job[Any]], at_once: int, report: _Report) -> Iterator[_Outcomes]:
        unsent, size, memory_bytes = deque(jobs), 1, available_bytes()
        pending: dict[futures.Future[_Batch], list[Job[Any]]] = {}
        shares: dict[Job[Any], float] = {}  # how far each batch's current job has come, by its first job
        stopped = threading.Event()
        # A queue keeps the workers busy, but only the size of a pool of our own limits what it starts.
        most_pending = 2 * at_once if at_once == self._workers and self._place != "elsewhere" else at_once

        def on_progress(first: Job[Any], done: int, total: int) -> None:
            if stopped.is_set():
                raise futures.CancelledError
            shares[first] = max(shares[first], done / total)

        try:
            while unsent or pending:
                while unsent and len(pending) < most_pending:
                    batch = [unsent.popleft() for _ in range(min(size, len(unsent) // (2 * at_once)) or 1)]
                    shares[batch[0]] = 0
                    pending[self._submit(batch, at_once, memory_bytes, partial(on_progress, batch[0]))] = (
                        batch
                    )
                for future in futures.wait(pending, _POLL_SECONDS, futures.FIRST_COMPLETED).done:
                    batch, (outcomes, seconds) = pending.pop(future), future.result()
                    unsent.extendleft(reversed(batch[len(outcomes) :]))
                    size = min(4 * size + 1, int(_BATCH_SECONDS * len(outcomes) / (seconds or 1)))
                    del shares[batch[0]]
                    yield dict(zip(batch, outcomes, strict=False))
                report(sum(shares.values()))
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


def _one_by_one(jobs: list[Job[Any]], report: _Report) -> Iterator[_Outcomes]:
    for job in jobs:
        report(0)
        yield {job: _attempt(job, inf, lambda done, total: report(done / total))}


@contextmanager
def open_runner(
    workers: int | None = None,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: futures.Executor | Runner | None = None,
    *,
    header: Header = SIMULATIONS,
    processes: bool = False,
) -> Iterator[Runner]:
    """A Runner on the caller's `executor`, on the Dask `cluster`, or else on this machine's cores.

    Threads serve there, since the event engine releases the interpreter. `processes` suit many short runs,
    which do not. The caller's own executor stays open afterwards, with no work left waiting on it.
    A Runner in its place is used as it is, so that the parts of one command share their runs.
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
        yield Runner(executor, workers or _REMOTE_WORKERS, place, saved)


@contextmanager
def _losses_reported(checkpoint: PathLike | None) -> Iterator[None]:
    try:
        yield
    except (futures.BrokenExecutor, futures.CancelledError) as error:
        resume = f"the same command resumes from {checkpoint}" if checkpoint else "a checkpoint would resume"
        cause = str(error) if type(error) is futures.BrokenExecutor else type(error).__name__
        raise InputError(f"the workers were lost ({cause}); {resume}") from error
