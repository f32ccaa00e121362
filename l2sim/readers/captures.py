"""Reads a saved capture, which `Capture.save` or another recorder wrote."""

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.documents import read_json
from l2sim.base.files.text import PathLike, as_path, check_format, located
from l2sim.base.migrations import FORMAT_VERSION
from l2sim.base.settings.values import TEXT
from l2sim.program.capture_files import KEYS, recording_from_data
from l2sim.workloads.captured import CONSTANT, Capture

MAX_FILE_BYTES = 2**29
_HEAD_KEYS = ("format", "name", "constants", "notes")


def load_capture(path: PathLike) -> Capture:
    """Read a capture from a JSON file. This needs no Triton, and runs no code.

    Args:
        path: A file that `Capture.save` wrote, or one in the same format. docs/reference/files.md describes
            it.

    Returns:
        The work, which `simulate`, `sweep` and `plot` take. Its constants cannot be varied.

    Raises:
        InputError: If the file cannot be read, or does not describe a launch. The message names the key.
    """
    data = read_json(path, MAX_FILE_BYTES)
    with located(str(path)):
        check_format(data.get("format", FORMAT_VERSION), FORMAT_VERSION)
        recording = recording_from_data(data)
        for key in data:
            if key not in (*_HEAD_KEYS, *KEYS):
                raise unknown("key", key, (*_HEAD_KEYS, *KEYS))
        constants, notes = data.get("constants", {}), data.get("notes", [])
        if not isinstance(constants, dict) or not isinstance(notes, list):
            raise InputError("constants must be an object, and notes must be a list")
        for name, value in constants.items():
            CONSTANT.parse(f"constants.{name}", value)
        name = TEXT.parse("name", data.get("name", as_path(path).stem))
        return Capture(name, recording, constants, [TEXT.parse("notes", note) for note in notes])
