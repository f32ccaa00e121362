"""A study's finished runs, in a file that only grows: JSON Lines, with the inputs on the first line."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

from l2sim.errors import InputError
from l2sim.files.text import MAX_FILE_BYTES, PathLike, as_path, check_format, located, write_text, writing
from l2sim.studies.inputs import FORMAT_VERSION
from l2sim.studies.study import Outcome, Run

_OPENING = b'{"l2sim_checkpoint":'


def key_of(run: Run) -> str:
    return json.dumps(run, separators=(",", ":"))


class Checkpoint:
    """`outcomes` are by `key_of` their runs. Without a file, it only remembers."""

    def __init__(self, file: BinaryIO | None = None, path: PathLike = "") -> None:
        self.outcomes: dict[str, Outcome] = {}
        self._file, self._path = file, path

    def add(self, finished: Iterable[tuple[str, Outcome]]) -> None:
        """Once this returns, the outcomes survive a kill."""
        new = dict(finished)
        self.outcomes |= new
        if self._file:
            lines = (f'{{"run":{key},"outcome":{json.dumps(one)}}}\n' for key, one in new.items())
            with writing(self._path):
                self._file.write("".join(lines).encode())
                self._file.flush()

    def load(self, file: BinaryIO) -> None:
        """Read up to the first torn record, and cut the file there. Any later runs are made again."""
        end = file.tell()
        for line in file:
            try:
                record = json.loads(line) if line.endswith(b"\n") else {}
                self.outcomes[key_of(Run(*record["run"]))] = _outcome_from(record["outcome"])
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                break
            end += len(line)
        file.seek(end)
        file.truncate()


def _outcome_from(values: list[Any]) -> Outcome:
    outcome = Outcome(*values)
    whole = list(map(type, values)) == list(map(type, Outcome({})))
    if not whole or not all(0 < time < float("inf") for time in outcome.times_us.values()):
        raise ValueError
    return outcome


@contextmanager
def open_checkpoint(path: PathLike | None, inputs: Mapping[str, Any]) -> Iterator[Checkpoint]:
    """The checkpoint of the study with these inputs, new or resumed. Any other file is left as it is."""
    if path is None:
        yield Checkpoint()
        return
    target = as_path(path)
    with writing(path):
        if not os.path.exists(target) or (target.is_file() and not target.stat().st_size):
            write_text(path, f"{_OPENING.decode()}{json.dumps(inputs)}}}\n")
        file = target.open("r+b")
    with file:
        with located(f"checkpoint {path}"):
            _lock(file)
            _check_inputs(read_header(file), inputs)
        checkpoint = Checkpoint(file, path)
        checkpoint.load(file)
        try:
            yield checkpoint
        finally:
            worthless = not any(outcome.times_us for outcome in checkpoint.outcomes.values())
            # Such a file would only stand in the way of the corrected command.
            if worthless and target.is_file():
                file.close()
                target.unlink()


def read_header(file: BinaryIO) -> dict[str, Any] | None:
    """The inputs, or None if the file is no checkpoint."""
    try:
        line = file.readline(MAX_FILE_BYTES)
        return dict(json.loads(line)["l2sim_checkpoint"]) if line.startswith(_OPENING) else None
    except (ValueError, TypeError, RecursionError):
        return None


def _check_inputs(found: Mapping[str, Any] | None, wanted: Mapping[str, Any]) -> None:
    if found is None:
        raise InputError("this file is not a checkpoint; give another name")
    check_format(found.get("format"), FORMAT_VERSION)
    differing = [key for key in {**wanted, **found} if found.get(key) != wanted.get(key)]
    if differing:
        raise InputError(
            f"it is of another study, which differs in {', '.join(differing)}; remove it, or use another"
        )


def _lock(file: BinaryIO) -> None:
    """The system lets go of this lock when the process ends, however it ends."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError("another study is writing to it; wait for that, or give another name") from None
        except OSError:
            return  # some network file systems have no locks
