"""Lowers a Recording to a Program for one chip, as triton-ascend would run it.

A plain matmul goes through the GEMM pipeline, and any other kernel becomes a Flow. L0C has one buffer for
each dot, so a store from the cube holds up its next step. On A2, the launcher gives every program a workspace
of its own for its hand-overs, and does not reuse the workspace of a program that has ended. A large grid
therefore writes much that is never read again.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Ints, align
from l2sim.program.capture import CUBE, Recording
from l2sim.program.capture_dots import Dots
from l2sim.program.flow import ON_CUBE, ON_VECTOR, FlowBuilder, phase_without_items, runs, table_of
from l2sim.program.lowering import distinct_rows, with_items
from l2sim.program.program import (
    BOTH_SLOTS,
    COMPUTE,
    CROWDED_OPERANDS,
    READ,
    SHAPE,
    TRANSFER,
    WRITE,
    Phase,
    Pipeline,
    Program,
    Table,
)
from l2sim.program.tensors import allocate_bytes
from l2sim.schedules.plan import Plan

WORKSPACE = "(workspace)"  # No parameter of a kernel can have this name.
_ALIGNMENT_BYTES = 512


@dataclass(frozen=True)
class CaptureLowering:
    """Makes the Program of a recording. `buffers` is the number of steps whose loads L1 and UB hold."""

    recording: Recording
    soc: Soc
    buffers: int

    @cached_property
    def _cube_inputs(self) -> list[int]:
        """The tensors from which the cube loads whole rectangles, such as the A and B of a matmul."""
        copies = self.recording.copies
        on_cube = self.recording.steps["unit"][copies["step"]] == CUBE
        is_panel = on_cube & (copies["kind"] == READ) & (copies["rows"] > 1)
        return np.flatnonzero(np.bincount(copies["tensor"][is_panel])).tolist()

    @cached_property
    def _tensors(self) -> list[int]:
        """The tensors that the kernel touches, in the order of the Program's operands."""
        touched = np.flatnonzero(np.bincount(self.recording.copies["tensor"])).tolist()
        return list(dict.fromkeys(self._cube_inputs + touched))

    @property
    def _workspace_bytes(self) -> int:
        """The size of each program's workspace."""
        hand_overs = self.recording.hand_overs
        end = (hand_overs["offset"] + hand_overs["size_bytes"]).max(initial=0)
        return 0 if self.soc.direct_vector_path else align(int(end), _ALIGNMENT_BYTES)

    @property
    def operands(self) -> tuple[str, ...]:
        names = [self.recording.tensors[tensor].name for tensor in self._tensors]
        return (*names, WORKSPACE) if self._workspace_bytes else tuple(names)

    @cached_property
    def dots(self) -> Dots:
        return Dots(self.recording, self.soc, self.buffers)

    def program(self, plan: Plan, items: Ints) -> Program:
        """Return the Program in which the Plan's items run these items of the recording."""
        recording, tensors = self.recording, self._tensors
        # A load that strays outside its tensor must not find the lines of another one.
        begins, ends = recording.reach(np.ones(len(recording.copies), bool))
        margins = align(np.maximum(-begins, 0), _ALIGNMENT_BYTES)[tensors]
        sizes = [max(recording.tensors[tensor].size_bytes, int(ends[tensor])) for tensor in tensors] + margins
        sizes_bytes = [*sizes.tolist(), prod(recording.grid) * self._workspace_bytes][: len(self.operands)]
        addresses, end = allocate_bytes(dict(enumerate(sizes_bytes)), 0, self.soc.line_size_bytes)
        workspaces = recording.programs[items] * self._workspace_bytes
        bases = np.column_stack([recording.bases[items][:, tensors] + margins, workspaces])
        bases = bases[:, : len(addresses)] + list(addresses.values())

        phase = self._gemm_phase() or self._flow_phase()
        phase = with_items(phase, plan, recording.shapes[items], bases, plan.successors())
        rate = self.soc.macs_per_cycle(self.dots.dtype) if recording.uses(CUBE) else 0
        phase = replace(phase, pipeline=phase.pipeline._replace(queued=plan.queued), macs_per_cycle=rate)
        if self.soc.memory_channels and len(self._cube_inputs) == CROWDED_OPERANDS:
            # As in a GEMM, the programs of a wave move along K together, and queue at memory's channels.
            waves = plan.waves()
            phase.items["crowd"] = np.bincount(waves)[waves]
            for operand in range(CROWDED_OPERANDS):
                _, strips = distinct_rows([waves, bases[:, operand]])
                phase.items["sharers"][:, operand] = np.bincount(strips)[strips]
        return Program(self.operands, (phase,), addresses, end)

    def _gemm_phase(self) -> Phase | None:
        """Return a Phase for the GEMM pipeline, if each program loads and multiplies, and stores once."""
        steps, copies = self.recording.steps, self.recording.copies
        copies = copies[np.lexsort((copies["kind"] != READ, copies["step"]))]
        is_load, last_steps = copies["kind"] == READ, np.cumsum(np.bincount(steps["shape"])) - 1
        loads = np.bincount(copies["step"][is_load], minlength=len(steps))
        multiplies = (loads * steps["m"] * steps["n"] * steps["k"]).all()
        if not (multiplies and np.array_equal(copies["step"][~is_load], last_steps)):
            return None
        transfers, load_rows = self._transfers(copies), np.flatnonzero(is_load)
        transfers["opens"][load_rows[np.cumsum(loads) - loads]] = BOTH_SLOTS
        transfers["closes"][load_rows[np.cumsum(loads) - 1]] = BOTH_SLOTS
        shapes = table_of(SHAPE, len(last_steps), store=np.flatnonzero(~is_load))
        shapes["loads"], shapes["computes"] = np.bincount(steps["shape"], loads), np.bincount(steps["shape"])
        shapes["first_load"] = shapes["store"] - shapes["loads"]
        shapes["first_compute"] = last_steps + 1 - shapes["computes"]
        computes = table_of(COMPUTE, len(steps), frees=BOTH_SLOTS, **self.dots.in_slices())
        pipeline = Pipeline(a_slots=self.buffers, b_slots=self.buffers, l0_slots=self.buffers)
        return replace(phase_without_items(transfers, computes, shapes), pipeline=pipeline)

    def _flow_phase(self) -> Phase:
        steps, copies, hand_overs = self.recording.steps, self.recording.copies, self.recording.hand_overs
        builder, on_cube = FlowBuilder(self.buffers, cube_results=1), steps["unit"] == CUBE
        vector_bytes = steps["register_bytes" if self.soc.direct_vector_path else "vector_bytes"]
        units = np.where(on_cube, ON_CUBE, ON_VECTOR)
        builder.steps(
            units,
            steps["shape"],
            np.arange(len(steps)),
            vector_bytes=vector_bytes,
            **self.dots.in_one_piece(),
        )

        producers, consumers = hand_overs["producer"], hand_overs["consumer"]
        if self._workspace_bytes:
            place = hand_overs["offset"], hand_overs["size_bytes"]
            builder.copies(producers, runs(len(self._tensors), WRITE, *place))
            builder.copies(consumers, runs(len(self._tensors), READ, *place), producers, self.buffers > 1)
        else:
            by_producer = np.argsort(producers)  # A step follows only one other, so the last must be kept.
            builder.follow(consumers[by_producer], after=producers[by_producer])
        builder.copies(copies["step"], self._transfers(copies), runs_ahead=self.buffers > 1)
        phase = builder.phase(streams_stores=True)
        phase.computes["steps"] = (phase.computes["macs"] > 0) | (phase.computes["vector_bytes"] > 0)
        return phase

    def _transfers(self, copies: Table) -> Table:
        tensors, on_cube = self.recording.tensors, self.recording.steps["unit"][copies["step"]] == CUBE
        operands = np.zeros(len(tensors), np.int64)
        operands[self._tensors] = np.arange(len(self._tensors))
        element_bytes = np.array([tensor.element_bytes for tensor in tensors])[copies["tensor"]]
        columns = {name: copies[name] for name in ("offset", "rows", "row_bytes", "pitch_bytes", "kind")}
        # Only the cube's loads have a limit on their pitch.
        pitch_elements = copies["pitch_bytes"] // element_bytes * on_cube
        return table_of(
            TRANSFER,
            len(copies),
            operand=operands[copies["tensor"]],
            pitch_elements=pitch_elements,
            **columns,
        )
