"""Finished runs, in a file that only grows: JSON Lines, with what they are runs of on the first line."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

from l2sim.errors import InputError
from l2sim.files.outputs import write_text, writing
from l2sim.files.text import MAX_FILE_BYTES, PathLike, as_path, check_format, located
from l2sim.version import __version__

FORMAT_VERSION = 1
_OPENING = b'{"l2sim_checkpoint":'


class Header(NamedTuple):
    """What a checkpoint must be of. `upgrade` rewrites an earlier release's header in today's form."""

    inputs: Mapping[str, Any]
    upgrade: Callable[[dict[str, Any]], dict[str, Any]] = dict


# A simulation's name is a digest of all its inputs, so any command may use any other's.
SIMULATIONS = Header({"format": FORMAT_VERSION, "l2sim": __version__, "runs": "simulations"})


def compact(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


class Checkpoint:
    """`saved` has the outcomes that the file held when it was opened, as JSON data, by their jobs' names."""

    def __init__(self, file: BinaryIO, path: PathLike) -> None:
        """Reads up to the first torn record, and cuts the file there. Any later runs are made again."""
        self.saved: dict[str, Any] = {}
        self._file, self._path, end = file, path, file.tell()
        for line in file:
            try:
                record = json.loads(line) if line.endswith(b"\n") else {}
                self.saved[compact(record["run"])] = record["outcome"]
            except (ValueError, TypeError, KeyError, RecursionError):
                break
            end += len(line)
        file.seek(end)
        file.truncate()
        self.worth_keeping = bool(self.saved)

    def add(self, finished: Iterable[tuple[str, Any]]) -> None:
        """Once this returns, these outcomes survive a kill."""
        lines = (f'{{"run":{name},"outcome":{json.dumps(outcome)}}}\n' for name, outcome in finished)
        with writing(self._path):
            self._file.write("".join(lines).encode())
            self._file.flush()


@contextmanager
def open_checkpoint(path: PathLike, header: Header) -> Iterator[Checkpoint]:
    """The checkpoint with this header, new or resumed. Any other file is left as it is."""
    target = as_path(path)
    with writing(path):
        if not os.path.exists(target) or (target.is_file() and not target.stat().st_size):
            write_text(path, f"{_OPENING.decode()}{json.dumps(header.inputs)}}}\n")
        file = target.open("r+b")
    is_needless = False
    try:
        with located(f"checkpoint {path}"):
            _lock(file)
            _check_header(read_header(file), header)
        checkpoint = Checkpoint(file, path)
        try:
            yield checkpoint
        finally:
            # A file of nothing but failures would only stand in the way of the corrected command.
            is_needless = not checkpoint.worth_keeping
    finally:
        with suppress(OSError):  # after a write has failed and been reported, closing tries it again
            file.close()
        if is_needless and target.is_file():
            target.unlink()


def read_header(file: BinaryIO) -> dict[str, Any] | None:
    """The inputs, or None if the file is no checkpoint."""
    try:
        line = file.readline(MAX_FILE_BYTES)
        return dict(json.loads(line)["l2sim_checkpoint"]) if line.startswith(_OPENING) else None
    except (ValueError, TypeError, RecursionError):
        return None


def _check_header(found: dict[str, Any] | None, header: Header) -> None:
    if found is None:
        raise InputError("this file is not a checkpoint; give another name")
    check_format(found.get("format"), FORMAT_VERSION)
    found, wanted = header.upgrade(found), header.inputs
    if found.get("runs") != wanted.get("runs"):
        raise InputError("it is of another command; remove it, or use another")
    if differing := [key for key in {**wanted, **found} if found.get(key) != wanted.get(key)]:
        raise InputError(
            f"it is of another study, which differs in {', '.join(differing)}; remove it, or use another"
        )


def _lock(file: BinaryIO) -> None:
    """The system lets go of this lock when the process ends, however it ends."""
    import portalocker

    try:
        portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
    except portalocker.AlreadyLocked:
        raise InputError("another study is writing to it; wait for that, or give another name") from None
    except portalocker.LockException:
        return  # some network file systems have no locks
