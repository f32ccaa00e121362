"""Where jobs can run, besides this process's threads: on local processes, or on a Dask cluster."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

from l2sim.errors import InputError

_CONNECT_SECONDS = 10
_WATCH_SECONDS = 0.5


def host_cores() -> int:
    """Those that this process may use."""
    from loky import cpu_count

    return int(cpu_count())


def available_bytes() -> int:
    """The memory that this machine can give without swapping."""
    import psutil

    return psutil.virtual_memory().available


@contextmanager
def local_processes(workers: int) -> Iterator[Executor]:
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
            time.sleep(_WATCH_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def connect(address: str) -> Iterator[tuple[Executor, int]]:
    """An executor on this Dask cluster, and the number of its threads."""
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
