"""Lowers a Recording to a Program for one chip, as triton-ascend would run it.

Each program of the kernel is one item. L0C has one buffer for each dot, so a store from the cube holds up its
next step. On A2, the launcher gives every program a workspace of its own for its hand-overs, and does not
reuse the workspace of a program that has ended. A large grid therefore writes much that is never read again.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Ints, align, ceil_div
from l2sim.problems.dtypes import DTYPES
from l2sim.program.capture import CUBE, CUBE_TYPES, Recording
from l2sim.program.flow import ON_CUBE, ON_VECTOR, FlowBuilder, runs, table_of
from l2sim.program.lowering import distinct_rows, padded_depth, with_items
from l2sim.program.program import CROWDED_OPERANDS, READ, TRANSFER, WRITE, Phase, Pipeline, Program, Table
from l2sim.program.tensors import allocate_bytes
from l2sim.schedules.plan import Plan

WORKSPACE = "(workspace)"  # No parameter of a kernel can have this name.
_ALIGNMENT_BYTES = 512
# A dot is cut into slices of this many bits along K, or fewer if L0 needs it, as in the preset for Triton.
_SLICE_BITS, _THINNEST_SLICE = 64 * 16, 16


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

    @property
    def dtype(self) -> str:
        """The type in which the cube does most of its work."""
        steps = self.recording.steps
        return CUBE_TYPES[np.bincount(steps["dtype"], 1.0 * steps["m"] * steps["n"] * steps["k"]).argmax()]

    def padded_sizes(self) -> tuple[Ints, Ints, Ints, Ints]:
        """Return each step's M, N and K as the cube pads them, and the bits of its inputs."""
        steps, edge = self.recording.steps, self.soc.cube_edge
        bits = np.array([DTYPES[dtype].bits for dtype in CUBE_TYPES])[steps["dtype"]]
        depth = steps["k"].copy()
        for width in np.unique(bits).tolist():
            depth[bits == width] = padded_depth(depth[bits == width], width, edge)
        return align(steps["m"], edge), align(steps["n"], edge), depth, bits

    def program(self, plan: Plan, programs: Ints) -> Program:
        """Return the Program in which the Plan's items run these programs of the recording."""
        recording, tensors = self.recording, self._tensors
        # A load that strays outside its tensor must not find the lines of another one.
        begins, ends = recording.reach(np.ones(len(recording.copies), bool))
        margins = align(np.maximum(-begins, 0), _ALIGNMENT_BYTES)[tensors]
        sizes = [max(recording.tensors[tensor].size_bytes, int(ends[tensor])) for tensor in tensors] + margins
        sizes_bytes = [*sizes.tolist(), len(programs) * self._workspace_bytes][: len(self.operands)]
        addresses, end = allocate_bytes(dict(enumerate(sizes_bytes)), 0, self.soc.line_size_bytes)
        workspaces = np.arange(len(programs)) * self._workspace_bytes
        bases = np.column_stack([recording.bases[programs][:, tensors] + margins, workspaces])
        bases = bases[:, : len(addresses)] + list(addresses.values())

        phase = with_items(self._phase(), plan, recording.shapes[programs], bases, plan.successors())
        rate = self.soc.macs_per_cycle(self.dtype) if recording.uses(CUBE) else 0
        phase = replace(phase, pipeline=Pipeline(queued=plan.queued), macs_per_cycle=rate)
        if self.soc.memory_channels and len(self._cube_inputs) == CROWDED_OPERANDS:
            # As in a GEMM, the programs of a wave move along K together, and queue at memory's channels.
            waves = plan.waves()
            phase.items["crowd"] = np.bincount(waves)[waves]
            for operand in range(CROWDED_OPERANDS):
                _, strips = distinct_rows([waves, bases[:, operand]])
                phase.items["sharers"][:, operand] = np.bincount(strips)[strips]
        return Program(self.operands, (phase,), addresses, end)

    def _phase(self) -> Phase:
        steps, copies, hand_overs = self.recording.steps, self.recording.copies, self.recording.hand_overs
        builder, on_cube = FlowBuilder(self.buffers, cube_results=1), steps["unit"] == CUBE
        vector_bytes = steps["register_bytes" if self.soc.direct_vector_path else "vector_bytes"]
        units = np.where(on_cube, ON_CUBE, ON_VECTOR)
        builder.steps(
            units, steps["shape"], np.arange(len(steps)), vector_bytes=vector_bytes, **self._cube_work()
        )

        producers, consumers = hand_overs["producer"], hand_overs["consumer"]
        if self._workspace_bytes:
            place = hand_overs["offset"], hand_overs["size_bytes"]
            builder.copies(producers, runs(len(self._tensors), WRITE, *place))
            builder.copies(consumers, runs(len(self._tensors), READ, *place), producers, self.buffers > 1)
        else:
            by_producer = np.argsort(producers)  # A step follows only one other, so the last must be kept.
            builder.follow(consumers[by_producer], after=producers[by_producer])
        builder.copies(copies["step"], self._transfers(on_cube[copies["step"]]), runs_ahead=self.buffers > 1)
        phase = builder.phase(streams_stores=True)
        phase.computes["steps"] = (phase.computes["macs"] > 0) | (phase.computes["vector_bytes"] > 0)
        return phase

    def _transfers(self, on_cube: Table) -> Table:
        copies, tensors = self.recording.copies, self.recording.tensors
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

    def _cube_work(self) -> dict[str, Table]:
        """Return the columns of COMPUTE that make each dot take as long as in the GEMM pipeline.

        That pipeline cuts a dot into *slices* along K, but a Flow times it in one piece and at one rate. So
        the overheads of the further slices are added as the bytes and the multiply-adds that would take as
        long.
        """
        soc, steps, copies = self.soc, self.recording.steps, self.recording.copies
        rows, columns, depth, bits = self.padded_sizes()
        slice_depth = _SLICE_BITS // bits
        for side, room_bytes in (rows, soc.l0a_size_bytes), (columns, soc.l0b_size_bytes):
            fitting = (
                8 * room_bytes // np.maximum(self.buffers * side * bits, 1) if room_bytes else slice_depth
            )
            slice_depth = np.minimum(
                slice_depth, 2 ** np.log2(np.maximum(fitting, _THINNEST_SLICE)).astype(int)
            )
        macs = rows * columns * depth
        slices = np.where(macs > 0, ceil_div(depth, slice_depth), 1)
        rates = np.ones(len(CUBE_TYPES))
        for dtype in np.unique(steps["dtype"][macs > 0]).tolist():
            rates[dtype] = soc.macs_per_cycle(CUBE_TYPES[dtype])
        cube_cycles = macs / rates[steps["dtype"]] + (slices - 1) * soc.cube_overhead_cycles
        a_bytes = rows * depth * bits // 8 + (slices - 1) * soc.mte1_overhead_cycles * soc.l0a_bytes_per_cycle
        b_bytes = columns * depth * bits // 8
        mte1_cycles = (
            a_bytes / soc.l0a_bytes_per_cycle + b_bytes / soc.l0b_bytes_per_cycle + soc.mte1_overhead_cycles
        )

        # A store waits for the last slice to be multiplied, but the next load only for it to leave L1.
        is_stored = np.bincount(copies["step"], copies["kind"] != READ, len(steps)) > 0
        last_slice_cycles = cube_cycles / slices
        if self.buffers == 1:  # MTE1 and the cube then take turns.
            loaded_bytes = copies["rows"] * copies["row_bytes"] * (copies["kind"] == READ)
            load_cycles = np.bincount(copies["step"], loaded_bytes, len(steps)) / soc.load_bytes_per_cycle
            overlap_cycles = np.minimum(
                last_slice_cycles, load_cycles + soc.l2_latency_cycles * (load_cycles > 0)
            )
            idle_cycles = np.minimum(mte1_cycles, cube_cycles) - overlap_cycles * ~is_stored
        else:
            idle_cycles = last_slice_cycles * (is_stored & (mte1_cycles > cube_cycles))
        return {
            "a_bytes": a_bytes,
            "b_bytes": b_bytes,
            "macs": np.rint(cube_cycles * rates[CUBE_TYPES.index(self.dtype)]),
            "idle_cycles": idle_cycles * (macs > 0),
        }
