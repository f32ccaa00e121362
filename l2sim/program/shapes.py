"""The loads, compute steps and store of one item, for each size that items come in."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from l2sim.program.program import A_SLOT, B_SLOT, BOTH_SLOTS, COMPUTE, READ, TRANSFER, UPDATE, WRITE, Table
from l2sim.program.tensors import A_SCALE, B_SCALE, BIAS, OPERANDS, QUANT_SCALE, WORKSPACE, A, B, C, Tensor
from l2sim.workload.arithmetic import Ints, align, ceil_div
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel


class Steps(NamedTuple):
    lead_loads: Table
    loads: Table
    computes: Table
    store: Table
    loads_per_round: int = 0  # a round is one panel of A, with the panels of B that go with it


def joined(tables: list[Table], dtype: np.dtype[Any] = TRANSFER) -> Table:
    # Joining the raw bytes skips NumPy's field-by-field copy, which is far slower.
    return np.concatenate([np.empty(0, np.uint8), *(table.view(np.uint8) for table in tables)]).view(dtype)


@dataclass(frozen=True)
class ShapeBuilder:
    gemm: Gemm
    kernel: Kernel
    tensors: dict[int, Tensor]
    slices: int
    cube_edge: int

    def multiply(self, rows: int, columns: int, depth: int, holds_resident: bool = False) -> Steps:
        """One tile, or one K slice of it. With `holds_resident`, the resident strip is already in L1."""
        kernel = self.kernel
        lead = self._column_vectors(columns) if self.slices == 1 else []
        body = []
        loads_per_round = 0
        for name, length, panel_depth in (("a", rows, kernel.a_depth), ("b", columns, kernel.tile_k)):
            if name != kernel.resident:
                panels = self._panels(name, length, depth, panel_depth)
                body += panels
                loads_per_round += len(panels) * kernel.a_depth // panel_depth
            elif not holds_resident:
                lead += self._panels(name, length, depth, depth)
        loads = joined(body)
        # Within a K step: A, then B, then their scales.
        loads = loads[np.lexsort((loads["operand"], loads["k_offset"]))]
        store = self._store(WORKSPACE if self.slices > 1 else C, rows, columns)
        return Steps(joined(lead), loads, self._computes(rows, columns, depth), store, loads_per_round)

    def reduce(self, rows: int, columns: int) -> Steps:
        """Add up one tile's partial results. The sum itself is taken to cost nothing beside the copies."""
        workspace = self.tensors[WORKSPACE]
        loads = self._transfers(WORKSPACE, rows, np.zeros(self.slices, np.int64), columns)
        loads["offset"] = np.arange(self.slices) * (workspace.size_bytes // self.slices)
        loads["opens"][0] = loads["closes"][-1] = BOTH_SLOTS
        compute = np.array([(0, 0, 0, 0, BOTH_SLOTS)], COMPUTE)
        return Steps(joined(self._column_vectors(columns)), loads, compute, self._store(C, rows, columns))

    def _transfers(self, operand: int, length: int, depth_begin: Ints, depth: Any) -> Table:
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
        """The loads that fill each slot of one buffer: one table per weight, and per tensor of scales."""
        operands, slot = ((A, A_SCALE), A_SLOT) if name == "a" else ((B, B_SCALE), B_SLOT)
        begin = np.arange(0, depth, panel_depth)
        tables = []
        for operand in (operand for operand in operands if operand in self.tensors):
            for weight in range(self.gemm.weights if name == "b" else 1):
                tables.append(self._transfers(operand, length, begin, np.minimum(panel_depth, depth - begin)))
                tables[-1]["offset"] += weight * self.tensors[operand].plane_bytes
        tables[0]["opens"] = tables[-1]["closes"] = slot
        return tables

    def _column_vectors(self, columns: int) -> list[Table]:
        present = (operand for operand in (BIAS, QUANT_SCALE) if operand in self.tensors)
        return [self._transfers(operand, 1, np.zeros(1, np.int64), columns) for operand in present]

    def _store(self, operand: int, rows: int, columns: int) -> Table:
        store = self._transfers(operand, rows, np.zeros(1, np.int64), columns)
        store["kind"] = UPDATE if operand == C and self.gemm.accumulate else WRITE
        return store

    def _computes(self, rows: int, columns: int, depth: int) -> Table:
        kernel, bits = self.kernel, self.gemm.input_bits
        rows, columns = align(rows, self.cube_edge), align(columns, self.cube_edge) * self.gemm.weights
        begin = np.arange(0, depth, kernel.tile_k)
        end = np.minimum(begin + kernel.tile_k, depth)
        padded = padded_depth(end - begin, bits, self.cube_edge)
        table = np.zeros(len(begin), COMPUTE)
        table["steps"] = ceil_div(end - begin, kernel.step_depth)
        table["a_bytes"], table["b_bytes"] = rows * padded * bits // 8, columns * padded * bits // 8
        table["macs"] = rows * columns * padded
        ends_a_panel = (end % kernel.a_depth == 0) | (end == depth)
        table["frees"] = (B_SLOT | ends_a_panel * A_SLOT) & ~resident_slot(kernel)
        return table


def padded_depth(depth: Any, bits: int, cube_edge: int) -> Any:
    """The cube takes as many bytes along K as `cube_edge` 16-bit elements do."""
    return align(depth, max(1, cube_edge * 16 // bits))


def resident_slot(kernel: Kernel) -> int:
    return {None: 0, "a": A_SLOT, "b": B_SLOT}[kernel.resident]
