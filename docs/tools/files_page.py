"""The generated tables of docs/reference/files.md, which are read from l2sim's readers."""

import inspect
import re
from collections import defaultdict

from markdown_tables import print_table

from l2sim import Attention, Gemm
from l2sim.base import migrations
from l2sim.base.settings import presets
from l2sim.problems import attention
from l2sim.readers import address_traces, attention_times, columns, measurements, shape_lists

# A name that matches only respells another name, so a table counts it and does not show it.
_RESPELLING = re.compile(r"^d?type_|[^_]type$|dtype$|^trans(pose)?[^_]{1,6}$|^(trans\w*|adj)_(x\d?|weight)$")


def _listed(names):
    names = list(names)
    shown = [f"`{name}`" for name in names if not _RESPELLING.search(name)] or [f"`{names[0]}`"]
    hidden = len(names) - len(shown)
    return ", ".join(shown) + (f" and {hidden} similar spellings" if hidden else "")


def _names_by_target(targets):
    """Turn {name: target} into {target: [name, ...]}, leaving out a name that is its own target."""
    names = defaultdict(list)
    for name, target in targets.items():
        if name != target:
            names[target].append(name)
    return names


def gemm_columns():
    """Print each column of a GEMM, with its meaning and its other names."""
    meanings = {key: spec.meaning for key, spec in Gemm.settings().items()}
    meanings |= {f"{operand}_dtype": f"type of {operand.upper()} alone" for operand in "ab"}
    others = _names_by_target(columns._SETTINGS)
    rows = [(f"`{key}`", text, _listed(others[key]) if others[key] else "") for key, text in meanings.items()]
    print_table(["Column", "Meaning", "Other names"], rows)


def translated_columns():
    """Print the columns that describe a GEMM in another tool's terms, from their readers' docstrings."""
    readers = {name: getattr(read, "func", read) for name, read in columns._READERS.items()}
    rows = [
        (_listed(names), inspect.getdoc(read).splitlines()[0].removeprefix("Read "))
        for read, names in _names_by_target(readers).items()
    ]
    print_table(["Column", "What it holds"], rows)


def other_names():
    """Print the other names of the columns that only one kind of file has."""
    of_measurements = {name: key for name, key in measurements._ALIASES.items() if key != f"kernel_{name}"}
    files = {
        "Shape list": shape_lists._ALIASES,
        "Measurements": of_measurements,
        "Address trace": address_traces._ALIASES,
    }
    rows = [
        (file, f"`{key}`", ", ".join(f"`{name}`" for name in names))
        for file, aliases in files.items()
        for key, names in _names_by_target(aliases).items()
    ]
    print_table(["File", "Column", "Other names"], rows)


def attention_columns():
    """Print the columns that describe attention, and then the words that `params` may hold."""
    keys = {column: attention._ALIASES.get(column, column) for column in attention_times._ATTENTION_COLUMNS}
    columns_by_key = {f"`{key}`": f"`{column}`" for column, key in keys.items()}

    def meaning(key):
        """Return a setting's meaning, in which other settings have the names of their columns."""
        text = Attention.lookup(key).meaning
        return re.sub(r"`\w+`", lambda name: columns_by_key.get(name[0], name[0]), text)

    rows = [(f"`{column}`", meaning(key)) for column, key in keys.items()]
    words = ", ".join(["`paged`", *(f"`{word}=`" for word in attention_times._PARAMETERS)])
    print_table(["Column", "Meaning"], [*rows, ("`params`", f"any of {words}, separated by semicolons")])


def format_versions():
    """Print the current format of each kind of file."""
    current = {
        "Chips, boards, kernels and captures": presets.FORMAT_VERSION,
        "Checkpoints, and the results of `sweep` and `size`": migrations.FORMAT_VERSION,
        "Measurements": measurements.FORMAT_VERSION,
        "Shape lists and exports": shape_lists.FORMAT_VERSION,
    }
    print_table(["File", "Current format"], current.items())
