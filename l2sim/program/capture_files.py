"""The JSON form of a Recording, which other recorders can write too. docs/reference/files.md describes it.

Each table is an object with a list for each column. A file comes from outside, so every number is checked.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from l2sim.base.errors import InputError, unknown
from l2sim.base.migrations import FORMAT_VERSION
from l2sim.base.settings.values import SWITCH, TEXT, integer, optional
from l2sim.problems import Ints
from l2sim.program.capture import (
    COPY,
    CUBE,
    CUBE_TYPES,
    HAND_OVER,
    KINDS,
    MAX_PROGRAMS,
    MAX_ROWS,
    MAX_TENSORS,
    NO_SHAPE,
    STEP,
    UNITS,
    Buffers,
    CapturedTensor,
    Recording,
)
from l2sim.program.program import READ, Table

_MAX_BYTES = 2**41
_TABLES = {"steps": STEP, "copies": COPY, "hand_overs": HAND_OVER}
_BUFFERS = ("buffers", "likely_buffers")
KEYS = ("grid", "tensors", "shapes", "bases", *_TABLES, *_BUFFERS, "multibuffer")
_NAMED = {"unit": UNITS, "kind": KINDS, "dtype": CUBE_TYPES}
_DEFAULTS = dict.fromkeys(("m", "n", "k", "dtype", "vector_bytes", "register_bytes", "pitch_bytes"), 0) | {
    "rows": 1
}
# The products of these columns must stay within 64 bits.
_RANGES = dict.fromkeys("mnk", (0, 2**16)) | {
    "rows": (1, 2**22),
    "row_bytes": (1, 2**34),
    "pitch_bytes": (0, 2**40),
}


def recording_as_data(recording: Recording, head: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recording as JSON data, after the format's number and the keys of `head`."""
    data = {
        "grid": recording.grid,
        "tensors": [tensor._asdict() for tensor in recording.tensors],
        **{key: getattr(recording, key)._asdict() for key in _BUFFERS},
        "multibuffer": recording.multibuffer,
        "shapes": recording.shapes.tolist(),
        "bases": recording.bases.tolist(),
    }
    for key, dtype in _TABLES.items():
        columns = {name: getattr(recording, key)[name] for name in dtype.names or ()}
        data[key] = {
            name: (np.take(_NAMED[name], each) if name in _NAMED else each).tolist()
            for name, each in columns.items()
        }
    return {"format": FORMAT_VERSION, **head, **data}


def recording_from_data(data: Mapping[str, Any]) -> Recording:
    """Return the recording that these data describe. Raises InputError, which names the faulty key."""
    for key in ("grid", "tensors", "shapes", "bases", "steps", "copies"):
        if key not in data:
            raise InputError(f"this is not a capture, because it has no key {key!r}")
    grid = tuple(_numbers("grid", data["grid"], 1, MAX_PROGRAMS).tolist())
    if not grid or prod(grid) > MAX_PROGRAMS:
        raise InputError(f"grid is {list(grid)}; it must have from 1 to {MAX_PROGRAMS:,} programs")
    tensors = _tensors(data["tensors"])
    steps = _table("steps", data["steps"], {})
    if not len(steps) or not np.isin(np.diff(steps["shape"], prepend=-1), (0, 1)).all():
        raise InputError("steps.shape must begin at 0, and then stay the same or rise by one")
    last_step = 0, len(steps) - 1
    ranges = {"step": last_step, "tensor": (0, len(tensors) - 1), "offset": (-_MAX_BYTES, _MAX_BYTES)}
    copies = _table("copies", data["copies"], ranges)
    ranges = {"producer": last_step, "consumer": last_step, "size_bytes": (1, 2**34)}
    hand_overs = _table("hand_overs", data.get("hand_overs", {}), ranges)
    _check_links(steps, copies, hand_overs)

    shapes = _numbers("shapes", data["shapes"], NO_SHAPE, steps["shape"][-1])
    bases = _numbers("bases", data["bases"], -_MAX_BYTES, _MAX_BYTES, dimensions=2)
    if len(shapes) != prod(grid) or bases.shape != (prod(grid), len(tensors)):
        raise InputError(
            f"shapes and bases must each have {prod(grid):,} entries, one for each program, and each entry "
            f"of bases must have {len(tensors)} numbers, one for each tensor"
        )
    least, likely = (Buffers(**_sizes(key, data.get(key, {}), Buffers._fields)) for key in _BUFFERS)
    multibuffer = optional(SWITCH).parse("multibuffer", data.get("multibuffer"))
    copies = copies[np.argsort(copies["step"], kind="stable")]
    recording = Recording(grid, tensors, shapes, bases, steps, copies, hand_overs, least, likely, multibuffer)
    if not recording.programs_of_shape.all():
        raise InputError(f"no program has shape {recording.programs_of_shape.argmin()}; leave its steps out")
    for tensor, begin, end in zip(tensors, *recording.reach(copies["kind"] != READ), strict=True):
        if begin < 0 or end > tensor.size_bytes:
            raise InputError(f"a program writes outside {tensor.name!r}; check its bases and its size_bytes")
    return recording


def _numbers(key: str, given: object, low: int, high: int, dimensions: int = 1) -> Ints:
    """Return a list of whole numbers, or a list of such lists, as an array."""
    array = np.array(given, object)
    if array.ndim != dimensions or not all(type(each) is int and low <= each <= high for each in array.flat):
        listed = "a list of " + "equally long lists of " * (dimensions - 1)
        raise InputError(f"{key} must be {listed}whole numbers from {low:,} to {high:,}")
    return array.astype(np.int64)


def _checked_object(key: str, given: object, known: tuple[str, ...]) -> Mapping[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{key} must be an object, with keys such as {known[0]!r}")
    for name in given:
        if name not in known:
            raise unknown(f"key of {key}", name, known)
    return given


def _sizes(key: str, given: object, known: tuple[str, ...]) -> dict[str, Any]:
    """Return an object's values. All but a name are sizes in bytes."""
    return {
        name: (TEXT if name == "name" else integer(name == "element_bytes", _MAX_BYTES)).parse(
            f"{key}.{name}", value
        )
        for name, value in _checked_object(key, given, known).items()
    }


def _tensors(given: object) -> tuple[CapturedTensor, ...]:
    entries = (
        [_sizes("tensors", each, CapturedTensor._fields) for each in given] if isinstance(given, list) else []
    )
    names = {entry.get("name") for entry in entries if "size_bytes" in entry} - {None, ""}
    if not 0 < len(names) == len(entries) <= MAX_TENSORS:
        raise InputError(
            f"tensors must list 1 to {MAX_TENSORS} objects, each with its own name and a size_bytes"
        )
    return tuple(CapturedTensor(**entry) for entry in entries)


def _table(key: str, given: object, ranges: Mapping[str, tuple[int, int]]) -> Table:
    names = _TABLES[key].names or ()
    columns = {}
    for name, values in _checked_object(key, given, names).items():
        if name in _NAMED:
            if not isinstance(values, list) or not all(each in _NAMED[name] for each in values):
                raise InputError(
                    f"{key}.{name} must be a list, each of whose entries is one of {', '.join(_NAMED[name])}"
                )
            values = list(map(_NAMED[name].index, values))
        columns[name] = _numbers(f"{key}.{name}", values, *{**_RANGES, **ranges}.get(name, (0, _MAX_BYTES)))
    lengths = {len(column) for column in columns.values()} or {0}
    if len(lengths) > 1 or max(lengths) > MAX_ROWS:
        raise InputError(f"the columns of {key} must be equally long, with at most {MAX_ROWS:,} entries")
    table = np.zeros(max(lengths), _TABLES[key])
    if "vector_bytes" in columns:
        columns.setdefault("register_bytes", columns["vector_bytes"])
    for name in names:
        if len(table) and name not in columns and name not in _DEFAULTS:
            raise InputError(f"{key} has no column {name!r}")
        table[name] = columns.get(name, _DEFAULTS.get(name, 0))
    return table


def _check_links(steps: Table, copies: Table, hand_overs: Table) -> None:
    """Raise InputError for tables whose numbers are in range, but which no core could run."""
    producers, consumers = steps[hand_overs["producer"]], steps[hand_overs["consumer"]]
    multiplies, is_vector_work = (
        steps["m"] + steps["n"] + steps["k"] > 0,
        steps["vector_bytes"] + steps["register_bytes"] > 0,
    )
    faults = {
        "steps: only the cube has m, n and k, and only the vector cores have bytes to pass over": np.where(
            steps["unit"] == CUBE, is_vector_work, multiplies
        ),
        "copies: with several rows, pitch_bytes must be at least row_bytes": (copies["rows"] > 1)
        & (copies["pitch_bytes"] < copies["row_bytes"]),
        "hand_overs: the producer must be an earlier step of the same shape, on the other unit": (
            (hand_overs["producer"] >= hand_overs["consumer"])
            | (producers["shape"] != consumers["shape"])
            | (producers["unit"] == consumers["unit"])
        ),
    }
    for rule, is_broken in faults.items():
        if is_broken.any():
            raise InputError(f"entry {is_broken.argmax()} of {rule}")
