"""Where jobs can run, besides this process's threads: on local processes, or on a Dask cluster."""

import logging
import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from typing import Any, TypeVar

from l2sim.base.errors import InputError
from l2sim.base.version import __version__

_T = TypeVar("_T")
_LOG = logging.getLogger("l2sim")
_CONNECT_SECONDS = 10
_WATCH_SECONDS = 0.5


def host_cores() -> int:
    """Return how many of the host's cores this process may use."""
    from loky import cpu_count

    return int(cpu_count())


def available_bytes() -> int:
    """Return the memory that this machine can give without swapping, within any limit on the process."""
    import psutil

    free_bytes, process = psutil.virtual_memory().available, psutil.Process()
    limit_bytes = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(process, "rlimit") else -1
    return free_bytes if limit_bytes < 0 else min(free_bytes, max(1, limit_bytes - process.memory_info().vms))


@contextmanager
def local_processes(workers: int) -> Iterator[Executor]:
    """Open a pool of loky's processes, which do not run the caller's script again as others would."""
    from multiprocessing import resource_tracker

    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=_follow, initargs=(os.getpid(),))

    def start() -> None:
        # The workers inherit this thread's mask, so Ctrl-C makes no noise while they import.
        if hasattr(signal, "pthread_sigmask"):
            resource_tracker.ensure_running()  # Starting the tracker later would clear the mask.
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
            time.sleep(_WATCH_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def connect(address: str) -> Iterator[tuple[Executor, int]]:
    """Open an executor on this Dask cluster, and yield it with the number of its threads."""
    wanted = "it must be the address of a running Dask scheduler, such as tcp://HOST:8786"
    if not address.strip():
        raise InputError(f"cluster is empty; {wanted}")
    try:
        dask = import_module("distributed")
    except ImportError:
        raise InputError("cluster needs Dask; install it with: pip install 'l2sim[dask]'") from None
    try:
        with warnings.catch_warnings():
            # Dask warns of other packages' versions. The version of l2sim is checked below.
            warnings.simplefilter("ignore")
            client = dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cluster is {address!r}; {wanted} ({error})") from None
    # The client logs a traceback for a fault that ends here in one line.
    client_log = logging.getLogger("distributed.client")
    was_disabled, client_log.disabled = client_log.disabled, True
    try:
        _check_workers(client, address)
        yield _Cluster(client.get_executor(pure=False)), sum(client.nthreads().values())
    except Exception as error:
        if isinstance(error, InputError | BrokenExecutor | CancelledError) or not _is_of_dask(error):
            raise
        raise BrokenExecutor(f"{type(error).__name__} from {address}") from error
    finally:
        with suppress(OSError):
            client.close(timeout=_CONNECT_SECONDS)
        client_log.disabled = was_disabled


def _is_of_dask(error: Exception) -> bool:
    """Return whether Dask raised the error.

    It reports a lost worker with many classes, some of them built in.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    origins = (type(error).__module__, frame.f_globals.get("__name__", ""))
    return any(origin.startswith(("distributed", "tornado")) for origin in origins)


def _check_workers(client: Any, address: str) -> None:
    """Refuse workers that lack this version of l2sim. The check uses only what any Python has."""
    versions = client.run(metadata.version, "l2sim", on_error="return")
    for worker, version in versions.items():
        if version != __version__:
            has = f"has l2sim {version}" if isinstance(version, str) else "lacks l2sim"
            raise InputError(f"the worker at {worker} {has}; install {__version__} there, as on this machine")
    if not versions:
        _LOG.warning("The cluster at %s has no workers yet. Waiting for one.", address)


class _Cluster(Executor):
    """An executor that pickles each call itself, so that the scheduler needs no l2sim to pass it on."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, function: Callable[..., _T], /, *arguments: Any) -> Future[_T]:  # type: ignore[override]
        # Being local, this is pickled by value.
        def call(sealed: bytes) -> Any:
            try:
                loaded_function, loaded_arguments = pickle.loads(sealed)
            except (ImportError, AttributeError):
                raise BrokenExecutor("a worker that joined later lacks this version of l2sim") from None
            return loaded_function(*loaded_arguments)

        return self._executor.submit(call, pickle.dumps((function, arguments)))
