"""The cube's work for each dot of a Recording, which is timed as the panel of a GEMM is.

The compiler cuts a dot into *slices* along K. MTE1 copies each slice from L1 to L0, and the cube multiplies
it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Ints, align, ceil_div
from l2sim.problems.dtypes import DTYPES
from l2sim.program.capture import CUBE_TYPES, Recording
from l2sim.program.program import READ, Table
from l2sim.program.shapes import padded_depth

_SLICE_BITS = 64 * 16  # A slice is this deep unless L0 is too small. The preset for Triton assumes the same.
_THINNEST_SLICE = 16


@dataclass(frozen=True)
class Dots:
    """The dots of a recording, with an entry for each step.

    `buffers` is the number of slices that L0 holds.
    """

    recording: Recording
    soc: Soc
    buffers: int

    @cached_property
    def dtype(self) -> str:
        """The type in which the cube does most of its work."""
        steps = self.recording.steps
        return CUBE_TYPES[np.bincount(steps["dtype"], 1.0 * steps["m"] * steps["n"] * steps["k"]).argmax()]

    @cached_property
    def _bits(self) -> Ints:
        bits: Ints = np.array([DTYPES[dtype].bits for dtype in CUBE_TYPES])[self.recording.steps["dtype"]]
        return bits

    @cached_property
    def padded_sizes(self) -> tuple[Ints, Ints, Ints]:
        """M, N and K as the cube pads them."""
        steps, edge = self.recording.steps, self.soc.cube_edge
        depth = steps["k"].copy()
        for bits in np.unique(self._bits).tolist():
            depth[self._bits == bits] = padded_depth(depth[self._bits == bits], bits, edge)
        return align(steps["m"], edge), align(steps["n"], edge), depth

    def in_slices(self) -> dict[str, Table]:
        """Return the columns of COMPUTE for the GEMM pipeline.

        A rarer type is scaled to the rate of `dtype`.
        """
        soc, types, bits = self.soc, self.recording.steps["dtype"], self._bits
        rows, columns, depth = self.padded_sizes
        slice_depth, macs = _SLICE_BITS // bits, rows * columns * depth
        for side, room_bytes in (rows, soc.l0a_size_bytes), (columns, soc.l0b_size_bytes):
            if room_bytes:
                fitting = np.maximum(
                    8 * room_bytes // np.maximum(self.buffers * side * bits, 1), _THINNEST_SLICE
                )
                slice_depth = np.minimum(slice_depth, 2 ** np.log2(fitting).astype(int))
        for dtype in np.unique(types[macs > 0]).tolist():
            slowness = soc.macs_per_cycle(self.dtype) / soc.macs_per_cycle(CUBE_TYPES[dtype])
            macs[types == dtype] = macs[types == dtype] * slowness
        return {
            "steps": np.where(macs > 0, ceil_div(depth, slice_depth), 0),
            "a_bytes": rows * depth * bits // 8,
            "b_bytes": columns * depth * bits // 8,
            "macs": macs,
        }

    def in_one_piece(self) -> dict[str, Table]:
        """Return the columns of COMPUTE for a Flow, which times a dot as the slower of MTE1 and the cube.

        The overheads of the further slices become the bytes and the multiply-adds that would take as long.
        """
        soc, work, copies = self.soc, self.in_slices(), self.recording.copies
        slices, is_dot = np.maximum(work.pop("steps"), 1), work["macs"] > 0
        if not is_dot.any():
            return {}
        rate = soc.macs_per_cycle(self.dtype)
        work["macs"] += np.rint((slices - 1) * soc.cube_overhead_cycles * rate).astype(np.int64)
        work["a_bytes"] = work["a_bytes"] + (slices - 1) * soc.mte1_overhead_cycles * soc.l0a_bytes_per_cycle
        copy_cycles = work["a_bytes"] / soc.l0a_bytes_per_cycle + work["b_bytes"] / soc.l0b_bytes_per_cycle
        mte1_cycles, cube_cycles = copy_cycles + soc.mte1_overhead_cycles, work["macs"] / rate

        # A store waits for the last slice to be multiplied, but the next load only for it to leave L1.
        is_load, last_slice_cycles = copies["kind"] == READ, cube_cycles / slices
        is_stored = np.bincount(copies["step"], ~is_load, len(slices)) > 0
        if self.buffers == 1:  # MTE1 and the cube then take turns.
            loaded_bytes = np.bincount(
                copies["step"], copies["rows"] * copies["row_bytes"] * is_load, len(slices)
            )
            load_cycles = loaded_bytes / soc.load_bytes_per_cycle + soc.l2_latency_cycles * (loaded_bytes > 0)
            overlap_cycles = np.minimum(last_slice_cycles, load_cycles) * ~is_stored
            idle_cycles = np.minimum(mte1_cycles, cube_cycles) - overlap_cycles
        else:
            idle_cycles = last_slice_cycles * (is_stored & (mte1_cycles > cube_cycles))
        return work | {"idle_cycles": idle_cycles * is_dot}
