"""A `Recording`: the reads, computes and writes of every program of a user's kernel, as tables.

It says nothing of any chip. Programs that do the same things at different addresses share a *shape*, so its
size grows with the programs plus the steps, and not with their product. For example, a kernel that copies
4 KiB of `x` to `y` in each of 1,000 programs has:

    shapes    1,000 zeros
    bases     [0, 0], [4096, 4096], [8192, 8192], and so on
    steps     one step of shape 0, on the vector cores
    copies    a read of x and a write of y in that step, each of one row of 4,096 bytes at offset 0

docs/reference/files.md describes the columns, which are also those of a saved capture.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.problems import Ints, ceil_div
from l2sim.program.lowering import distinct_rows
from l2sim.program.program import READ, Table
from l2sim.schedules.schedule import positions_in_runs

MAX_PROGRAMS = 2**20
MAX_ROWS = 2**22  # This limits each of the tables of steps, copies and hand-overs.
MAX_TENSORS = 62
UNITS = ("cube", "vector")
CUBE, VECTORS = range(len(UNITS))
KINDS = ("read", "write", "atomic")  # These stand in the order of READ, WRITE and UPDATE.
CUBE_TYPES = ("fp16", "bf16", "fp32", "hf32", "int8", "fp8")
NO_SHAPE = -1


def _integers(*names: str) -> np.dtype[Any]:
    return np.dtype([(name, "i8") for name in names])


# A step is some loads, one piece of work and some stores. The steps of a shape stand together, in the order
# that they run. The cube multiplies M x K by K x N. The vector cores pass over `vector_bytes`, or over
# `register_bytes` on a chip that works in registers, where each instruction counts once.
STEP = _integers("shape", "unit", "m", "n", "k", "dtype", "vector_bytes", "register_bytes")
# A copy is a rectangle of bytes. Its offset counts from the program's base in that tensor.
COPY = _integers("step", "tensor", "kind", "offset", "rows", "row_bytes", "pitch_bytes")
# A hand-over passes the result of one unit's step to a later step of the other. If the chip has no direct
# path between them, it goes through this place in the program's own workspace.
HAND_OVER = _integers("producer", "consumer", "offset", "size_bytes")


class CapturedTensor(NamedTuple):
    """A tensor that the kernel takes. `element_bytes` matters only for rows that are very far apart."""

    name: str
    size_bytes: int
    element_bytes: int = 1


class Buffers(NamedTuple):
    """What one program needs of L1 for the panels of a step, of L0C and of UB."""

    l1_bytes: int = 0
    l0c_bytes: int = 0
    ub_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Recording:
    """What each program of one launch does.

    Attributes:
        grid: The programs along each axis. They start in the order in which the last axis changes fastest.
        shapes: Each program's shape, or NO_SHAPE if it does nothing.
        bases: The offset in bytes from which the copies of each [program, tensor] count.
        buffers: The least that the kernel needs. A chip with less cannot run it.
        likely_buffers: What the kernel probably needs.
        multibuffer: Whether loads are double-buffered. With None, they are if that is usual on the chip.
    """

    grid: tuple[int, ...]
    tensors: tuple[CapturedTensor, ...]
    shapes: Ints
    bases: Ints
    steps: Table
    copies: Table
    hand_overs: Table
    buffers: Buffers
    likely_buffers: Buffers
    multibuffer: bool | None

    def __post_init__(self) -> None:
        if not len(self.copies):
            raise InputError("no program reads or writes anything; check the grid and the sizes")

    @cached_property
    def digest(self) -> str:
        """A hash of everything in the recording."""
        settings = self.grid, self.tensors, self.buffers, self.likely_buffers, self.multibuffer
        digest = hashlib.sha256(repr(settings).encode())
        for table in self.shapes, self.bases, self.steps, self.copies, self.hand_overs:
            digest.update(table.tobytes())
        return digest.hexdigest()

    @cached_property
    def programs_of_shape(self) -> Ints:
        """How many programs have each shape."""
        return np.bincount(self.shapes[self.shapes != NO_SHAPE], minlength=self.steps["shape"][-1] + 1)

    @property
    def shape_of_copy(self) -> Ints:
        shapes: Ints = self.steps["shape"][self.copies["step"]]
        return shapes

    def uses(self, unit: int) -> bool:
        return bool((self.steps["unit"] == unit).any())

    def total(self, per_step: Table) -> int:
        """Return the sum of a quantity over all the programs, given its value for each row of `steps`."""
        return round(float((per_step * 1.0) @ self.programs_of_shape[self.steps["shape"]]))

    def moved_bytes(self, chosen: Table) -> list[int]:
        """Return the bytes that the chosen copies move in each tensor, over all the programs."""
        copies, repeats = self.copies, self.programs_of_shape[self.shape_of_copy] * 1.0
        sizes = repeats * copies["rows"] * copies["row_bytes"] * chosen
        return list(map(round, np.bincount(copies["tensor"], sizes, len(self.tensors))))

    def reach(self, chosen: Table) -> tuple[Ints, Ints]:
        """Return the offsets between which the chosen copies lie in each tensor. Both are 0 if none do."""
        copies, shapes, most = self.copies[chosen], self.shape_of_copy[chosen], np.iinfo(np.int64).max
        spans = (copies["rows"] - 1) * copies["pitch_bytes"] + copies["row_bytes"]
        working, ends = self.shapes != NO_SHAPE, []
        for sign, offsets in (-1, copies["offset"]), (1, copies["offset"] + spans):
            furthest_bases = np.full((len(self.programs_of_shape), len(self.tensors)), -most // 2)
            np.maximum.at(furthest_bases, self.shapes[working], sign * self.bases[working])
            furthest = np.full(len(self.tensors), -most)
            np.maximum.at(
                furthest, copies["tensor"], furthest_bases[shapes, copies["tensor"]] + sign * offsets
            )
            ends.append(np.where(furthest == -most, 0, sign * furthest))
        return ends[0], ends[1]

    def copies_of(self, program: int) -> Table:
        """Return one program's copies, in order, with offsets that count from the start of each tensor."""
        copies: Table = self.copies[self.shape_of_copy == self.shapes[program]]
        copies["offset"] += self.bases[program, copies["tensor"]]
        return copies

    def writes_less_than(self, other: "Recording") -> bool:
        """Return whether some output that the other launch fills is certainly left partly unwritten here."""
        sizes = []
        for recording in self, other:
            begins, ends = recording.reach(is_write := recording.copies["kind"] != READ)
            sizes.append(np.minimum(ends - begins, recording.moved_bytes(is_write)))
        return len(self.tensors) == len(other.tensors) and bool((sizes[0] < sizes[1]).any())

    def side_by_side(self, count: int) -> "Recording":
        """Return a recording in which each program stands for `count` of these, which run in step.

        A kernel with no dot runs one program on each vector core, but the engines treat the vector cores
        beside a cube as one unit. Each step of that unit makes all their copies, and waits for the slowest of
        them.
        """
        working = np.flatnonzero(self.shapes != NO_SHAPE)
        members = np.resize(working, (ceil_div(len(working), count), count))
        shapes = np.where(
            np.arange(members.size).reshape(members.shape) < len(working), self.shapes[members], NO_SHAPE
        )
        bases = self.bases[members[:, 0]]
        shifts = (self.bases[members] - bases[:, None]) * (shapes != NO_SHAPE)[..., None]
        examples, shape_of_group = distinct_rows([*shapes.T, *shifts.reshape(len(members), -1).T])
        group, place = np.nonzero(shapes[examples] != NO_SHAPE)
        shape, shifts = shapes[examples[group], place], shifts[examples[group], place]

        first_steps = np.searchsorted(self.steps["shape"], np.arange(len(self.programs_of_shape)))
        lengths = np.zeros(len(examples), np.int64)
        np.maximum.at(lengths, group, np.diff(first_steps, append=len(self.steps))[shape])
        renumbering = (np.cumsum(lengths) - lengths)[group] - first_steps[shape]
        member, rows = _rows_of(self.steps["shape"], shape)
        steps = np.zeros(lengths.sum(), STEP)
        steps["shape"], steps["unit"] = np.arange(len(examples)).repeat(lengths), VECTORS
        for column in "vector_bytes", "register_bytes":
            np.maximum.at(steps[column], rows + renumbering[member], count * self.steps[column][rows])

        member, rows = _rows_of(self.shape_of_copy, shape)
        copies = self.copies[rows]
        copies["step"] += renumbering[member]
        copies["offset"] += shifts[member, copies["tensor"]]
        return replace(
            self, grid=(len(members),), shapes=shape_of_group, bases=bases, steps=steps, copies=copies
        )


def _rows_of(shape_of_row: Ints, wanted: Ints) -> tuple[Ints, Ints]:
    """List a table's rows for each wanted shape in turn. Return each one's place in `wanted`, and its row."""
    firsts = np.searchsorted(shape_of_row, wanted)
    counts = np.searchsorted(shape_of_row, wanted, side="right") - firsts
    if counts.sum() > 2 * MAX_ROWS:
        raise InputError(
            f"the programs have over {2 * MAX_ROWS:,} different steps or copies, which is the limit"
        )
    return np.arange(len(wanted)).repeat(counts), firsts.repeat(counts) + positions_in_runs(counts)
