"""Builds the shapes of a GEMM's items: the loads, computes and store that an item of one size makes."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Gemm, Ints, Kernel, align, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.program.flow import joined, phase_without_items, table_of
from l2sim.program.program import (
    A_SLOT,
    B_SLOT,
    BOTH_SLOTS,
    COMPUTE,
    READ,
    SHAPE,
    TRANSFER,
    UPDATE,
    WRITE,
    Phase,
    Table,
)
from l2sim.program.tensors import COLUMN_VECTORS, OPERANDS, SIDES, WORKSPACE, C, Tensor

SLOTS = {None: 0, "a": A_SLOT, "b": B_SLOT}
_Builder = TypeVar("_Builder", bound="ShapeBuilder")


class Steps(NamedTuple):
    """What an item of one size does, before it is joined with other sizes into a Phase's tables.

    Attributes:
        lead_loads: The loads that come first even when ShuffleK rotates the rest: the bias, C's scales and
            any resident strip.
        loads: The panels of A and B, in order along K.
        computes: One COMPUTE record for each `tile_k` of the depth.
        store: The one transfer that stores the result.
        loads_per_round: How many of `loads` make a *round*, which is the least depth that is whole panels of
            both A and B. ShuffleK rotates by whole rounds.
    """

    lead_loads: Table
    loads: Table
    computes: Table
    store: Table
    loads_per_round: int = 0


@dataclass(frozen=True)
class ShapeBuilder:
    """Builds the Steps of an item from its size, with offsets from the item's own base addresses."""

    gemm: Gemm
    kernel: Kernel
    tensors: dict[int, Tensor]
    slices: int
    cube_edge: int
    times_vectors: bool = False  # This is true if the chip says how fast its vector cores work.

    @classmethod
    def on(
        cls: type[_Builder], soc: Soc, gemm: Gemm, kernel: Kernel, tensors: dict[int, Tensor], slices: int
    ) -> _Builder:
        return cls(gemm, kernel, tensors, slices, soc.cube_edge, soc.times_vectors)

    def multiply(self, rows: int, columns: int, depth: int, holds_resident: bool = False) -> Steps:
        """Return the Steps that multiply one tile, or one K slice of it.

        With `holds_resident`, the item before has left the resident operand's strip in L1, so this one does
        not load it.
        """
        kernel = self.kernel
        lead = self._column_vectors(columns) if self.slices == 1 else []
        body = []
        loads_per_round = 0
        for name, length, panel_depth in (("a", rows, kernel.a_depth), ("b", columns, kernel.b_depth)):
            if name != kernel.resident:
                panels = self._panels(name, length, depth, panel_depth)
                body += panels
                loads_per_round += len(panels) * kernel.round_depth // panel_depth
            elif not holds_resident:
                lead += self._panels(name, length, depth, depth)
        loads = joined(body)
        # At each place along K, the kernel loads A, then B, and then their scales.
        loads = loads[np.lexsort((loads["operand"], loads["k_offset"]))]
        store = self._store(WORKSPACE if self.slices > 1 else C, rows, columns)
        return Steps(joined(lead), loads, self._computes(rows, columns, depth), store, loads_per_round)

    def reduce(self, rows: int, columns: int) -> Steps:
        """Return the Steps that add up one tile's partial results from the workspace, and store them as C.

        Every addition but the last is hidden behind the next load, so there is only one compute.
        """
        workspace = self.tensors[WORKSPACE]
        loads = self._transfers(WORKSPACE, rows, np.zeros(self.slices, np.int64), columns)
        loads["offset"] = np.arange(self.slices) * (workspace.size_bytes // self.slices)
        loads["opens"][0] = loads["closes"][-1] = BOTH_SLOTS
        compute = table_of(COMPUTE, 1, frees=BOTH_SLOTS)
        if self.times_vectors:
            compute["vector_bytes"] = rows * columns * ACCUMULATOR_BYTES
        return Steps(joined(self._column_vectors(columns)), loads, compute, self._store(C, rows, columns))

    def _transfers(self, operand: int, length: int, depth_begin: Ints, depth: Any) -> Table:
        """Return a load of `length` by `depth` elements of the operand from each place in `depth_begin`."""
        tensor = self.tensors[operand]
        table = np.zeros(len(depth_begin), TRANSFER)
        for column, value in tensor.rectangle(0, length, depth_begin, depth)._asdict().items():
            table[column] = value
        table["k_offset"], table["k_depth"] = depth_begin, depth
        table["operand"], table["kind"] = operand, READ
        table["bypass"] = OPERANDS[operand].lower() in self.kernel.bypass
        table["fractal"] = tensor.layout in ("fractal", "packed")
        return table

    def _panels(self, name: str, length: int, depth: int, panel_depth: int) -> list[Table]:
        """Return the loads that fill the L1 buffer "a" or "b", panel after panel.

        There is a table for each fused weight and for each tensor of scales, and each table has a row for
        each panel. The first table's load takes the panel's slot, and the last one's fills it.
        """
        begin = np.arange(0, depth, panel_depth)
        tables = []
        for operand in (operand for operand in SIDES[name] if operand in self.tensors):
            for weight in range(self.gemm.weights if name == "b" else 1):
                tables.append(self._transfers(operand, length, begin, np.minimum(panel_depth, depth - begin)))
                tables[-1]["offset"] += weight * self.tensors[operand].plane_bytes
        tables[0]["opens"] = tables[-1]["closes"] = SLOTS[name]
        return tables

    def _column_vectors(self, columns: int) -> list[Table]:
        present = (operand for operand in COLUMN_VECTORS if operand in self.tensors)
        return [self._transfers(operand, 1, np.zeros(1, np.int64), columns) for operand in present]

    def _store(self, operand: int, rows: int, columns: int) -> Table:
        store = self._transfers(operand, rows, np.zeros(1, np.int64), columns)
        store["kind"] = UPDATE if operand == C and self.gemm.accumulate else WRITE
        return store

    def _computes(self, rows: int, columns: int, depth: int) -> Table:
        """Return a compute for each `tile_k` of the depth. The cube pads every side to its own edge."""
        kernel, bits = self.kernel, self.gemm.input_bits
        rows, columns = align(rows, self.cube_edge), align(columns, self.cube_edge) * self.gemm.weights
        begin = np.arange(0, depth, kernel.tile_k)
        end = np.minimum(begin + kernel.tile_k, depth)
        padded = padded_depth(end - begin, bits, self.cube_edge)
        table = np.zeros(len(begin), COMPUTE)
        table["steps"] = ceil_div(end - begin, kernel.step_depth)
        table["a_bytes"], table["b_bytes"] = rows * padded * bits // 8, columns * padded * bits // 8
        table["macs"] = rows * columns * padded
        # A compute frees an L1 slot if it ends that slot's panel. A resident strip is its item's to free.
        ended = (end % kernel.a_depth == 0) * A_SLOT | (end % kernel.b_depth == 0) * B_SLOT
        table["frees"] = np.where(end == depth, BOTH_SLOTS, ended) & ~SLOTS[kernel.resident]
        return table


def padded_depth(depth: Any, bits: int, cube_edge: int) -> Any:
    """Round `depth` up to what the cube multiplies at once: as many bytes as `cube_edge` 16-bit elements."""
    return align(depth, max(1, cube_edge * 16 // bits))


def phase_of_shapes(steps: list[Steps]) -> Phase:
    """Return a Phase with a shape for each of these Steps. The caller assigns its items."""
    shapes = np.zeros(len(steps), SHAPE)
    shapes["lead_loads"] = [len(shape.lead_loads) for shape in steps]
    shapes["loads"] = [len(shape.lead_loads) + len(shape.loads) for shape in steps]
    shapes["computes"] = [len(shape.computes) for shape in steps]
    shapes["store"] = np.cumsum(shapes["loads"] + 1) - 1
    shapes["first_load"] = shapes["store"] - shapes["loads"]
    shapes["first_compute"] = np.cumsum(shapes["computes"]) - shapes["computes"]
    transfers = joined([table for shape in steps for table in (shape.lead_loads, shape.loads, shape.store)])
    computes = joined([shape.computes for shape in steps], COMPUTE)
    return phase_without_items(transfers, computes, shapes)
