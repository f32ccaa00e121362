"""Finished runs, in a file of JSON Lines that only grows.

A header line says which study the runs below it belong to, and which revision of the model made them. When
the file is resumed by another revision, or after an edit to the user's own policy or schedule function, a new
header is appended, so the earlier runs stay as they were.
"""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.files.outputs import write_working_file, writing
from l2sim.base.files.text import MAX_FILE_BYTES, PathLike, as_path, located
from l2sim.base.migrations import FORMAT_VERSION, upgrade_inputs
from l2sim.base.version import MODEL_REVISION, __version__

Header = Mapping[str, Any]

VERSIONS = {"format": FORMAT_VERSION, "l2sim": __version__, "revision": MODEL_REVISION}
# A simulation's name is a digest of all its inputs, so any command may use any other's.
SIMULATIONS: Header = VERSIONS | {"runs": "simulations"}
_KEY = "l2sim_checkpoint"
_OPENING = f'{{"{_KEY}":'
# A policy is recorded as "Name@digest", and a schedule function with a digest of the orders that it gives.
_DIGEST_OF_CODE = re.compile(r'(?:(?<=\w@)|(?<="orders_sha256": "))[0-9a-f]{6,}(?=")')
_LOG = logging.getLogger("l2sim")


def compact(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


class Contents(NamedTuple):
    """A checkpoint's last header, and the outcomes below it as JSON data, by their jobs' names."""

    header: dict[str, Any]
    outcomes: dict[str, Any]
    end: int  # the position after the last whole record


def read_checkpoint(file: BinaryIO) -> Contents | None:
    """Read up to the first torn record. Return None if the file is no checkpoint."""
    header, outcomes, end = None, dict[str, Any](), 0
    while (line := file.readline(MAX_FILE_BYTES)).endswith(b"\n"):
        try:
            if line.startswith(_OPENING.encode()):
                header, outcomes = dict(json.loads(line)[_KEY]), {}
            elif header is None:
                break
            else:
                record = json.loads(line)
                outcomes[str(record["run"])] = record["outcome"]
        except (ValueError, TypeError, KeyError, RecursionError):
            break
        end += len(line)
    return None if header is None else Contents(header, outcomes, end)


class Checkpoint:
    """An open checkpoint. `saved` has the outcomes that can be used again, by their jobs' names."""

    def __init__(self, file: BinaryIO, path: PathLike, header: Header) -> None:
        """Read the file. Raises InputError, and changes nothing, unless it is a checkpoint of this study."""
        if (contents := read_checkpoint(file)) is None:
            raise InputError("this file is not a checkpoint; give another name")
        found, wanted = _without_descriptions(upgrade_inputs(contents.header)), _without_descriptions(header)
        is_same_model = found.get("revision") == MODEL_REVISION
        compared = (each if is_same_model else _outline(each) for each in (found, wanted))
        _check_same_study(*map(_without_code, compared))
        is_current = is_same_model and not _differences(found, wanted)
        self._file, self._path = file, path
        self.saved = contents.outcomes if is_current else {}
        # Anything beyond this very header is a run, or another revision's record of its inputs.
        self.worth_keeping = not is_current or contents.end != len(_line_of(header))
        file.seek(contents.end)
        file.truncate()
        if not is_current:
            origin = (
                "an earlier version of your replacement policy or schedule function"
                if is_same_model
                else f"the timing model of l2sim {found.get('l2sim')}"
            )
            _LOG.warning(
                f"The runs in {path} come from {origin}, so they are made again. "
                "The file keeps the old runs, and the new ones are added after them."
            )
            self._append(_line_of(header))

    def add(self, finished: Iterable[tuple[str, Any]]) -> None:
        """Append outcomes, by their jobs' names. Once this returns, they survive a kill."""
        lines = (compact({"run": name, "outcome": outcome}) + "\n" for name, outcome in finished)
        self._append("".join(lines))

    def _append(self, text: str) -> None:
        with writing(self._path):
            self._file.write(text.encode())
            self._file.flush()


def _line_of(header: Header) -> str:
    return f"{_OPENING}{json.dumps(header)}}}\n"


@contextmanager
def open_checkpoint(path: PathLike, header: Header) -> Iterator[Checkpoint]:
    """Open the checkpoint with this header, new or resumed. Any other file is left as it is."""
    target = as_path(path)
    with writing(path):
        if not os.path.exists(target) or (target.is_file() and not target.stat().st_size):
            write_working_file(path, _line_of(header).encode())
        file = target.open("r+b")
    is_needless = False
    try:
        with located(f"checkpoint {path}"):
            _lock(file)
            checkpoint = Checkpoint(file, path, header)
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


def _outline(header: Header) -> Header:
    """Return the header less the values that presets supply, which change from one revision to the next."""
    outline = {key: value for key, value in header.items() if key != "defaults"}
    with suppress(KeyError, TypeError, AttributeError):  # what is absent or damaged is compared as it is
        outline["socs"] = [soc["settings"]["name"] for soc in header["socs"]]
        outline["kernels"] = [kernel["name"] for kernel in header["kernels"]]
        outline["shapes"] = [
            [shape["name"], *map(shape.get("gemm", {}).get, ("m", "n", "k", "dtype"))]
            for shape in header["shapes"]
        ]
    return outline


def _without_descriptions(header: Header) -> Header:
    """Return the header with attention and state updates named by their sizes, since wording may change."""

    def renamed(shape: Header) -> Header:
        work = shape.get("attention") or shape.get("stateupdate")
        return {**shape, "name": list(map(work.get, ("heads", "length", "kv_length")))} if work else shape

    with suppress(KeyError, TypeError, AttributeError):  # what is absent or damaged is compared as it is
        return {**header, "shapes": list(map(renamed, header["shapes"]))}
    return header


def _without_code(header: Header) -> Header:
    """Return the header with the user's own classes and functions known by their names alone."""
    return dict(json.loads(_DIGEST_OF_CODE.sub("", json.dumps(header))))


def _differences(found: Header, wanted: Header) -> list[str]:
    """Return the keys in which two headers differ. `served` is only for a heading, and changes no run."""
    keys = (key for key in {**wanted, **found} if key not in (*VERSIONS, "served"))
    return [key for key in keys if found.get(key) != wanted.get(key)]


def _check_same_study(found: Header, wanted: Header) -> None:
    if found.get("runs") != wanted.get("runs"):
        raise InputError("it holds the runs of another command; remove it, or use another file")
    if differing := _differences(found, wanted):
        raise InputError(
            f"it holds the runs of another study, which differs in {', '.join(differing)}; remove it, or "
            "use another file"
        )


def _lock(file: BinaryIO) -> None:
    """Lock the file. The system lets go of the lock when the process ends, however it ends."""
    import portalocker

    try:
        portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
    except portalocker.AlreadyLocked:
        raise InputError("another study is writing to it; wait for that, or give another name") from None
    except portalocker.LockException:
        return  # some network file systems have no locks
