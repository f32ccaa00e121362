"""The `l2sim` process. It imports little, so that Ctrl-C and `kill` are handled from the start."""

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

from l2sim.base.files.scratch import remove_all_scratch

_SIGNALLED = 128  # The exit status is this plus the signal's number, as in a shell.
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_OBJECTS_PER_COLLECTION = 100_000
_GRACE_SECONDS = 1  # for a command to tidy up after a signal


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
    received = _watch_for_signals()
    try:
        status = _run(sys.argv[1:])
    except BaseException:
        # Compiled libraries turn an interrupt into errors of their own.
        if not received:
            raise
    if received:
        remove_all_scratch()  # A second signal may have cut the tidying short.
        sys.exit(_SIGNALLED + received[0])
    _drop_unwritten_output()
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    from l2sim.cli.app import run

    return run(arguments)


def _watch_for_signals() -> list[int]:
    """Make Ctrl-C, SIGTERM and SIGHUP unwind the command. Return a list that collects those received.

    The compiler hears no interrupt, and may swallow one. So a thread ends the process if it lingers.
    """
    received: list[int] = []
    # A signal that is ignored stays so, as under nohup or in a background job.
    usual = (signal.SIG_DFL, signal.default_int_handler)
    watched = [number for number in _ENDING_SIGNALS if signal.getsignal(number) in usual]
    if not watched:
        return received
    listener, waker = socket.socketpair()
    waker.setblocking(False)

    def on_signal(number: int, _: Any) -> NoReturn:
        received.append(number)
        sys.unraisablehook = lambda _: None
        raise KeyboardInterrupt

    def watch() -> None:
        with listener, waker:
            while (number := listener.recv(1)[0]) not in watched:
                continue
            time.sleep(_GRACE_SECONDS)
            remove_all_scratch()
            with suppress(OSError):  # after SIGHUP the terminal is gone
                if sys.stderr and sys.stderr.isatty():
                    os.write(sys.stderr.fileno(), b"\x1b[?25h\n")  # a progress bar hides the cursor
            os._exit(_SIGNALLED + number)

    for number in watched:
        signal.signal(number, on_signal)
    signal.set_wakeup_fd(waker.fileno())
    threading.Thread(target=watch, daemon=True).start()
    return received


def _drop_unwritten_output() -> None:
    """Python would try again as it ends, and print what went wrong."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
