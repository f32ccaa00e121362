"""Turns the events of each distinct program into the steps, copies and hand-overs of a Capture.

A load waits for the next piece of work on its unit, and becomes part of that step. A store joins its unit's
latest step. Work on the vector cores joins the step before it too, unless it needs something new.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from l2sim.problems import align
from l2sim.program.capture import COPY, CUBE, CUBE_TYPES, HAND_OVER, STEP, VECTORS
from l2sim.program.flow import table_of
from l2sim.program.program import READ, Table
from l2sim.readers.ttir.parsing import Value
from l2sim.readers.ttir.recording import Events, check_rows
from l2sim.readers.ttir.rectangles import Footprint
from l2sim.readers.ttir.units import Action, Copy, Inputs, Multiply, Turn, Work
from l2sim.schedules.schedule import positions_in_runs

_SLOT_ALIGNMENT_BYTES = 512


@dataclass(eq=False, slots=True)
class _Step:
    """A step that is being built. A copy is its tensor, its kind, its footprint and its offset."""

    unit: int
    copies: list[tuple[int, int, int, int]]
    inputs: list[tuple["_Step", int, int]]  # Each has its producer, its offset in the workspace and its size.
    product: tuple[int, int, int, int] = 0, 0, 0, 0  # These are M, N, K and the type.
    vector_bytes: int = 0
    register_bytes: int = 0
    is_open: bool = False  # It is true while more work on the vector cores may join the step.


@dataclass
class _Ring:
    """The slots in the workspace through which one value is handed over."""

    offset: int
    slot_bytes: int
    slots: int


@dataclass
class Tables:
    """Collects the tables of a Capture, one distinct program at a time.

    Attributes:
        depth: For how many turns each stage of a pipelined loop runs before the next stage begins.
    """

    actions: list[Action]
    footprints: list[Footprint]
    depth: int
    rings: dict[Value, _Ring] = field(default_factory=dict)
    _shapes: int = 0
    _steps: list[tuple[int, ...]] = field(default_factory=list)
    _copies: list[tuple[int, ...]] = field(default_factory=list)
    _hand_overs: list[tuple[int, ...]] = field(default_factory=list)

    def add(self, events: Events) -> int:
        """Add a program, and return the number of its shape. That is -1 if the program does nothing."""
        steps = _Program(self).steps_of(events)
        if not steps:
            return -1
        numbers = {step: number for number, step in enumerate(steps, len(self._steps))}
        for step, number in numbers.items():
            self._steps.append(
                (self._shapes, step.unit, *step.product, step.vector_bytes, step.register_bytes)
            )
            self._copies += [(number, *copy) for copy in step.copies]
            self._hand_overs += [(numbers[producer], number, *place) for producer, *place in step.inputs]
        check_rows(max(len(self._steps), len(self._copies)))
        self._shapes += 1
        return self._shapes - 1

    def finished(self) -> tuple[Table, Table, Table]:
        """Return the steps, the copies and the hand-overs. Each rectangle of a footprint becomes one copy."""
        step, tensor, kind, footprint, offset = np.array(self._copies, np.int64).reshape(-1, 5).T
        sizes = np.array([len(each.rectangles) for each in self.footprints])
        counts = sizes[footprint]
        check_rows(int(counts.sum()))
        chosen = (np.cumsum(sizes) - sizes)[footprint].repeat(counts) + positions_in_runs(counts)
        rectangles = np.vstack([each.rectangles for each in self.footprints])[chosen].T
        columns: dict[str, Any] = dict(
            zip(("offset", "rows", "row_bytes", "pitch_bytes"), rectangles, strict=True)
        )
        columns["offset"] += offset.repeat(counts)
        columns |= {"step": step.repeat(counts), "tensor": tensor.repeat(counts), "kind": kind.repeat(counts)}
        copies = table_of(COPY, len(chosen), **columns)
        return np.array(self._steps, STEP), copies, np.array(self._hand_overs, HAND_OVER)


class _Program:
    """Builds the steps of one program."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._steps: list[_Step] = []
        self._latest: dict[int, _Step] = {}
        self._waiting: dict[int, list[tuple[int, int, int, int]]] = {CUBE: [], VECTORS: []}
        self._extents: dict[int, tuple[int, ...]] = {}  # These are from the latest run of each load.
        self._made: dict[
            int, tuple[int, _Step]
        ] = {}  # These are the time and the step of each action's latest run.
        self._handed_at: dict[Value, int] = {}
        self._hand_overs: dict[Value, int] = {}
        self._turns: list[
            int
        ] = []  # These are where the latest turns of a pipelined loop begin among the steps.

    def steps_of(self, events: Events) -> list[_Step]:
        for time, (number, tensor, footprint, offset) in enumerate(zip(*events, strict=True)):
            action = self._tables.actions[number]
            if isinstance(action, Copy):
                self._extents[number] = self._tables.footprints[footprint].extents or (0, 0)
                for unit in action.units if footprint else ():
                    self._copy(unit, action, (tensor, action.kind, footprint, offset))
            elif isinstance(action, Multiply):
                self._made[number] = time, self._multiply(action)
            elif isinstance(action, Work):
                self._made[number] = time, self._work(action)
            else:
                self._end_turn(isinstance(action, Turn))
        for unit, loads in self._waiting.items():
            if loads:
                self._begin(unit, [])
        return self._steps

    def _begin(self, unit: int, inputs: list[tuple[_Step, int, int]]) -> _Step:
        self._latest[unit] = step = _Step(unit, self._waiting[unit], inputs)
        self._waiting[unit] = []
        self._steps.append(step)
        return step

    def _copy(self, unit: int, action: Copy, copy: tuple[int, int, int, int]) -> None:
        if action.kind == READ:
            self._waiting[unit].append(copy)
            return
        inputs, step = self._taken(unit, action.inputs), self._latest.get(unit)
        if inputs or step is None or (unit == VECTORS and self._waiting[unit]):
            step = self._begin(unit, inputs)
        step.copies.append(copy)
        step.is_open = False

    def _multiply(self, action: Multiply) -> _Step:
        m, n, k = action.sizes
        (a_rows, a_depth), (b_depth, b_columns) = (
            self._extents[load.action][-2:][:: -1 if load.is_transposed else 1] if load else whole
            for load, whole in zip(action.loads, ((m, k), (k, n)), strict=True)
        )
        step = self._begin(CUBE, self._taken(CUBE, action.inputs))
        step.product = action.batch * a_rows, b_columns, min(a_depth, b_depth), CUBE_TYPES.index(action.dtype)
        return step

    def _work(self, action: Work) -> _Step:
        inputs, step = self._taken(VECTORS, action.inputs), self._latest.get(VECTORS)
        if inputs or self._waiting[VECTORS] or not (step and step.is_open):
            step = self._begin(VECTORS, inputs)
        step.vector_bytes += action.vector_bytes
        step.register_bytes += action.register_bytes
        step.is_open = True
        return step

    def _taken(self, unit: int, inputs: Inputs) -> list[tuple[_Step, int, int]]:
        """Return the hand-overs that bring an action's operands from the other unit.

        Each is made once.
        """
        taken = []
        for results in inputs:
            made = [
                (*self._made[result.action], result.value)
                for result in results
                if result.action in self._made
            ]
            if not made:
                continue
            time, producer, value = max(made, key=lambda each: each[0])
            if producer.unit != unit and self._handed_at.get(value) != time:
                self._handed_at[value], producer.is_open = time, False
                ring, count = self._ring_of(value), self._hand_overs.get(value, 0)
                self._hand_overs[value] = count + 1
                taken.append(
                    (producer, ring.offset + count % ring.slots * ring.slot_bytes, value.type.size_bytes)
                )
        return taken

    def _ring_of(self, value: Value) -> _Ring:
        rings = self._tables.rings
        if value not in rings:
            offset = sum(ring.slots * ring.slot_bytes for ring in rings.values())
            slots = self._tables.depth if self._turns else 1
            rings[value] = _Ring(offset, align(value.type.size_bytes, _SLOT_ALIGNMENT_BYTES), slots)
        return rings[value]

    def _end_turn(self, goes_on: bool) -> None:
        """Once a pipelined loop has made enough turns, or has ended, put each of its stages together."""
        if VECTORS in self._latest:
            self._latest[VECTORS].is_open = False
        if self._turns and (len(self._turns) == self._tables.depth or not goes_on):
            ends = [*self._turns[1:], len(self._steps)]
            turns = [self._steps[begin:end] for begin, end in zip(self._turns, ends, strict=True)]
            staged = [
                turn[stage] for stage in range(max(map(len, turns))) for turn in turns if stage < len(turn)
            ]
            places = {step: place for place, step in enumerate(staged)}
            # A stage that needs a later stage of the turn before, as in a recurrence, cannot run ahead.
            if all(
                places.get(producer, -1) < places[step] for step in staged for producer, *_ in step.inputs
            ):
                self._steps[self._turns[0] :] = staged
            self._turns = []
        if goes_on:
            self._turns.append(len(self._steps))
