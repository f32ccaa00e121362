"""Loading a function or a class from a user's Python file, as in `--schedule mine.py:column_major`.

Loading runs the file. The path must therefore come from the caller's own argument, never from another file.
"""

import os
import runpy
from typing import Any

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.text import as_path, keep

IN_A_FILE = r"(.+\.py)(?::(.*))?"  # This pattern splits FILE.py:NAME.


def defined_in(path: str, name: str, what: str) -> Any:
    """Run the file at `path`, and return the function or class that it defines as `name`.

    `what` is the word for it in error messages, such as "class".
    """
    if not os.path.isfile(file := as_path(path)):
        raise InputError(f"cannot read {path}: no such file")
    keep(file)
    try:
        defined = runpy.run_path(str(file))
    except Exception as error:
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    names = [key for key, value in defined.items() if callable(value)]
    if name not in names:
        raise InputError(f"{path}: {unknown(what, name, names)}")
    return defined[name]
