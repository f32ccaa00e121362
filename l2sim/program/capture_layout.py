"""Puts a recording's items in the order that they start, and lays them out in rows and columns for pictures.

A matmul's grid is usually one long list of programs. Placing each program by the parts of A and B that it
reads brings back the grid of tiles, so that a picture shows the kernel's swizzle.
"""

import heapq
from typing import NamedTuple

import numpy as np

from l2sim.problems import Ints
from l2sim.program.capture import NO_SHAPE, Recording
from l2sim.program.program import READ
from l2sim.schedules.schedule import positions_in_runs


class Layout(NamedTuple):
    """The items that have work, in the order that they start.

    Attributes:
        cores: Each item's core, if the kernel is persistent. Otherwise each item takes the first free core.
        rows: Each item's row in a picture.
        columns: Each item's column in a picture.
        axes: What the rows and the columns count.
    """

    items: Ints
    cores: Ints | None
    rows: Ints
    columns: Ints
    axes: tuple[str, str]


def layout_of(recording: Recording, cores: int) -> Layout:
    """Place the items by the two tensors that they read most, or else in rows of one for each core."""
    items, item_cores = np.flatnonzero(recording.shapes != NO_SHAPE), None
    if recording.is_persistent:
        items, item_cores = _dealt(recording, items, cores)
    read_bytes = recording.moved_bytes(recording.copies["kind"] == READ)
    if len(most_read := sorted(np.argsort(read_bytes, kind="stable")[-2:])) == 2:
        rows, columns = (
            np.unique(recording.bases[items, each], return_inverse=True)[1] for each in most_read
        )
        cells = (rows.max() + 1) * (columns.max() + 1)
        if cells <= 2 * len(items) and len(np.unique(rows * cells + columns)) == len(items):
            row_name, column_name = (recording.tensors[each].name for each in most_read)
            return Layout(
                items, item_cores, rows, columns, (f"parts of {row_name}", f"parts of {column_name}")
            )
    rows, columns = np.divmod(np.arange(len(items)), cores)
    axes = "rows of work, in the order that it starts", "programs or their tiles"
    return Layout(items, item_cores, rows, columns, axes)


def _dealt(recording: Recording, items: Ints, cores: int) -> tuple[Ints, Ints]:
    """Deal persistent programs to the cores, and return their items wave by wave, with each one's core.

    A program's tiles must stay on one core, so no queue can deal them out while they run. Each program goes
    instead to the core that has the fewest steps so far, which is likely to be free first.
    """
    programs = recording.programs[items]
    steps = np.bincount(programs, np.bincount(recording.steps["shape"])[recording.shapes[items]])
    core_of_program, loads = np.zeros(len(steps), np.int64), [(0.0, core) for core in range(cores)]
    for program in np.flatnonzero(steps):
        load, core = loads[0]
        core_of_program[program] = core
        heapq.heapreplace(loads, (load + steps[program], core))
    by_core = np.argsort(core_of_program[programs], kind="stable")
    item_cores = core_of_program[programs[by_core]]
    by_wave = np.argsort(positions_in_runs(np.bincount(item_cores)), kind="stable")
    return items[by_core][by_wave], item_cores[by_wave]
