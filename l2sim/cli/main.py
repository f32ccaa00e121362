"""The `l2sim` process. It imports little, so that Ctrl-C is handled from the start."""

import atexit
import gc
import io
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

INTERRUPTED = 130
_OBJECTS_PER_COLLECTION = 100_000
_GRACE_SECONDS = 1  # for a command to tidy up after Ctrl-C


def main(arguments: list[str] | None = None) -> None:
    """Without `arguments`, it takes the process's own, and takes the process over."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names may not fit the locale
    if arguments is not None:
        sys.exit(_run(arguments))
    # Imports and Numba make many objects that last, and searching them for garbage is slow.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # Triton's bindings would report each frozen object as a leak.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    interrupted = _watch_for_ctrl_c()
    try:
        status = _run(sys.argv[1:])
    except BaseException:
        # Compiled libraries turn an interrupt into errors of their own.
        if not interrupted.is_set():
            raise
    if interrupted.is_set():
        sys.exit(INTERRUPTED)
    _drop_unwritten_output()
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    from l2sim.cli.app import run

    return run(arguments)


def _watch_for_ctrl_c() -> threading.Event:
    """The compiler hears no interrupt, and may swallow one. So a thread ends the process if it lingers."""
    interrupted = threading.Event()
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return interrupted  # it is ignored, as in a background job
    listener, waker = socket.socketpair()
    waker.setblocking(False)

    def on_signal(*_: Any) -> NoReturn:
        interrupted.set()
        sys.unraisablehook = lambda _: None
        raise KeyboardInterrupt

    def watch() -> None:
        with listener, waker:
            while listener.recv(1)[0] != signal.SIGINT:
                continue
            time.sleep(_GRACE_SECONDS)
            if sys.stderr and sys.stderr.isatty():
                os.write(sys.stderr.fileno(), b"\x1b[?25h\n")  # a progress bar hides the cursor
            os._exit(INTERRUPTED)

    signal.signal(signal.SIGINT, on_signal)
    signal.set_wakeup_fd(waker.fileno())
    threading.Thread(target=watch, daemon=True).start()
    return interrupted


def _drop_unwritten_output() -> None:
    """Python would try again as it ends, and print what went wrong."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
