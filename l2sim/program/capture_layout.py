"""Lays a recording's programs out in rows and columns, for pictures. The layout changes no time.

A matmul's grid is usually one long list of programs. Placing each program by the parts of A and B that it
reads brings back the grid of tiles, so that a picture shows the kernel's swizzle.
"""

from typing import NamedTuple

import numpy as np

from l2sim.problems import Ints
from l2sim.program.capture import NO_SHAPE, Recording
from l2sim.program.program import READ


class Layout(NamedTuple):
    """The items that have work, in the order that they start, with their rows and columns."""

    items: Ints
    rows: Ints
    columns: Ints
    axes: tuple[str, str]


def layout_of(recording: Recording, cores: int) -> Layout:
    """Place the items by the two tensors that they read most, or else in rows of one for each core."""
    items = np.flatnonzero(recording.shapes != NO_SHAPE)
    if recording.is_persistent:
        programs = recording.programs[items]
        turns = np.arange(len(items)) - np.searchsorted(programs, programs)
        items = items[np.lexsort((programs, turns, programs // cores))]
    read_bytes = recording.moved_bytes(recording.copies["kind"] == READ)
    if len(most_read := sorted(np.argsort(read_bytes, kind="stable")[-2:])) == 2:
        rows, columns = (
            np.unique(recording.bases[items, each], return_inverse=True)[1] for each in most_read
        )
        cells = (rows.max() + 1) * (columns.max() + 1)
        if cells <= 2 * len(items) and len(np.unique(rows * cells + columns)) == len(items):
            row_name, column_name = (recording.tensors[each].name for each in most_read)
            return Layout(items, rows, columns, (f"parts of {row_name}", f"parts of {column_name}"))
    rows, columns = np.divmod(np.arange(len(items)), cores)
    return Layout(
        items, rows, columns, ("rows of work, in the order that it starts", "programs or their tiles")
    )
