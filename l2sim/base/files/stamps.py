"""How l2sim recognises a file that it wrote and that nobody has changed since.

Each output gets a stamp, which is a fingerprint of its contents. Formats such as CSV and libCacheSim's have
no room for one, so the stamp is an extended attribute of the file. Where there are no such attributes, it is
a hidden file beside the output: .table.csv.l2sim for table.csv.

A copy made by plain `cp` or by a git checkout has no stamp, and nor has an output of release 0.1.0. Such a
file counts as the user's own.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ATTRIBUTE = "user.l2sim.stamp"
_MEASURED = b" measured"
# A larger file, such as a line trace, is known by its size and its time of change, to save reading it.
_LARGEST_HASHED_BYTES = 64 * 2**20


class Stamp(NamedTuple):
    """What l2sim knows of an output that is unchanged.

    `measured` is true if the file has times from a device, which running l2sim again would not bring back.
    """

    measured: bool


def move_and_stamp(scratch: Path, target: Path, stamp: Stamp) -> None:
    """Rename `scratch` to `target`, and stamp it.

    If the stamp cannot be stored, the file will count as the user's own.
    """
    text = _fingerprint(scratch) + (_MEASURED if stamp.measured else b"")
    is_stamped = _set_attribute(scratch, text)
    scratch.replace(target)
    if not is_stamped:
        with suppress(OSError):
            scratch.write_bytes(text)
            scratch.replace(_file_beside(target))


def stamp_of(path: Path) -> Stamp | None:
    """Return the file's stamp, or None if l2sim did not write the file or it has changed since."""
    with suppress(OSError):
        text = _get_attribute(path) or _file_beside(path).read_bytes()
        if text.removesuffix(_MEASURED) == _fingerprint(path):
            return Stamp(measured=text.endswith(_MEASURED))
    return None


def _fingerprint(path: Path) -> bytes:
    status = path.stat()
    if status.st_size > _LARGEST_HASHED_BYTES:
        return f"{status.st_size} bytes at {status.st_mtime_ns} ns".encode()
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _file_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.l2sim")


def _set_attribute(path: Path, text: bytes) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, text)
            return True
    return False


def _get_attribute(path: Path) -> bytes:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, _ATTRIBUTE)
    return b""
