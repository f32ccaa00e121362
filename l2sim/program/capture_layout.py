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
    """The numbers of the programs that have work, the row and the column of each, and what those count."""

    programs: Ints
    rows: Ints
    columns: Ints
    axes: tuple[str, str]


def layout_of(recording: Recording, cores: int) -> Layout:
    """Place the programs by the two tensors that they read most, or else in rows of one for each core."""
    programs = np.flatnonzero(recording.shapes != NO_SHAPE)
    most_read = sorted(
        np.argsort(recording.moved_bytes(recording.copies["kind"] == READ), kind="stable")[-2:]
    )
    if len(most_read) == 2:
        rows, columns = (
            np.unique(recording.bases[programs, each], return_inverse=True)[1] for each in most_read
        )
        cells = (rows.max() + 1) * (columns.max() + 1)
        if cells <= 2 * len(programs) and len(np.unique(rows * cells + columns)) == len(programs):
            row_name, column_name = (recording.tensors[each].name for each in most_read)
            return Layout(programs, rows, columns, (f"parts of {row_name}", f"parts of {column_name}"))
    rows, columns = np.divmod(np.arange(len(programs)), cores)
    return Layout(programs, rows, columns, ("rows of programs, in the order that they start", "programs"))
