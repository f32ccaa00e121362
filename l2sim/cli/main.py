"""The entry point of the `l2sim` command, which handles signals and sets the exit status.

This module imports little, so that Ctrl-C and `kill` are handled from the start. `app.py` has the commands.
"""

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
_GRACE_SECONDS = 1  # A command has this long to tidy up after a signal.


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit with its status.

    Without `arguments`, this runs the process's own command line, and also takes over the process's signals
    and garbage collector. With them it touches neither, so that a test can call it.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character of a name.
    if arguments is not None:
        sys.exit(_run(arguments))
    # Imports and Numba make many objects that last, and searching them for garbage is slow.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # Freezing skips the last collection. Triton's bindings would report each frozen object as a leak.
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
    """Make Ctrl-C, SIGTERM and SIGHUP raise KeyboardInterrupt. Return a list that collects the signals.

    Python's handlers cannot run while Numba is compiling, and the compiler may swallow the exception. So a
    thread also waits for the signal, and ends the process if the command has not ended soon afterwards.
    """
    received: list[int] = []
    # A signal that is ignored stays ignored, as under nohup or in a background job.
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
            with suppress(OSError):  # After SIGHUP the terminal is gone.
                if sys.stderr and sys.stderr.isatty():
                    os.write(sys.stderr.fileno(), b"\x1b[?25h\n")  # Show the cursor, which a bar hides.
            os._exit(_SIGNALLED + number)

    for number in watched:
        signal.signal(number, on_signal)
    signal.set_wakeup_fd(waker.fileno())
    threading.Thread(target=watch, daemon=True).start()
    return received


def _drop_unwritten_output() -> None:
    """Discard output that cannot be written. Python would try again at exit, and print an error."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
