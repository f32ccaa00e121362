"""Hidden folders for files that are still being written.

`tempfile.TemporaryDirectory` would not do: after a signal, another thread may have to find and remove them.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_IN_USE: set[Path] = set()


@contextmanager
def scratch_for(target: Path) -> Iterator[Path]:
    """Yield an unused path from which a file can be renamed to `target`, and tidy up afterwards."""
    folder = target.parent / f".l2sim-{os.urandom(8).hex()}"
    # The folder is listed before it exists, so that a signal can never find it unlisted.
    _IN_USE.add(folder)
    try:
        folder.mkdir(mode=0o700)
        yield folder / f"partial{target.suffix}"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _IN_USE.discard(folder)


def remove_all_scratch() -> None:
    """Remove every unfinished file. Call this before ending the process without unwinding its threads."""
    for folder in list(_IN_USE):
        shutil.rmtree(folder, ignore_errors=True)
