"""The table of the checks of `advise`, which is read from the checks' docstrings."""

import inspect
import re

from markdown_tables import print_table

from l2sim.devices import format_bytes
from l2sim.search.advice import checks as source


def _value_of(match):
    """Return the value of a constant that a docstring names, which is a size or else a share."""
    value = getattr(source, match[0])
    return format_bytes(value) if match[0].endswith("_BYTES") else f"{value:.0%}"


def checks():
    """Print each check's name, the fault that it looks for, and the fixes that it tries."""
    rows = []
    for name, check in source.CHECKS.items():
        text = re.sub(r"\b[A-Z]+(?:_[A-Z]+)+\b", _value_of, inspect.getdoc(check))
        fault, fixes = re.search(r"Fault:(.*)Fixes:(.*)", text, flags=re.DOTALL).groups()
        rows.append((f"`{name}`", fault, fixes))
    print_table(["Check", "The fault", "Fixes tried"], rows)
