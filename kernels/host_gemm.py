"""This module is the table-driven GEMM for a CPU, written so that the last-level cache decides its time.

As on a cube core, each K panel is first loaded and then multiplied. The load touches the panel's lines in a
scattered order. In address order the prefetchers would hide most of the cost of a miss.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from l2sim.devices import compiled_with

_compiled = compiled_with(nogil=True, fastmath=True, error_model="numpy")
_LINE_FLOATS = 16  # The host's cache line of 64 B holds this many.

Floats = NDArray[np.float32]
Offsets = NDArray[np.uint32]


def scattered_lines(panel_depth: int) -> Offsets:
    """Return the offset of one element in each cache line of a panel's row, in a fixed random order."""
    return np.random.default_rng(0).permutation(np.arange(0, panel_depth, _LINE_FLOATS, dtype=np.uint32))


@_compiled
def _load(matrix: Floats, begin: int, end: int, k_begin: int, k_end: int, lines: Offsets) -> int:
    """Bring one panel into the cache, by reading an element of each line in the rows `begin` to `end`.

    The result is a digest of what was read. Without it, the compiler would drop the loads.
    """
    digest = 0
    for row in range(begin, end, 2):
        first = matrix[row, k_begin:k_end].view(np.int32)
        second = matrix[min(row + 1, end - 1), k_begin:k_end].view(np.int32)
        for offset in lines:
            if offset < len(first):
                digest ^= first[offset] ^ second[offset]
    return digest


@_compiled
def _four_products(a0: Floats, a1: Floats, b0: Floats, b1: Floats) -> tuple[Any, Any, Any, Any]:
    """Return the dot product of each of two rows of A with each of two rows of B."""
    c00 = c01 = c10 = c11 = np.float32(0)
    for k in range(len(a0)):
        c00 += a0[k] * b0[k]
        c01 += a0[k] * b1[k]
        c10 += a1[k] * b0[k]
        c11 += a1[k] * b1[k]
    return c00, c01, c10, c11


@_compiled
def _multiply(a: Floats, b: Floats, item: Any, k_begin: int, k_end: int, total: Floats) -> None:
    """Add one panel's product to `total`, two rows by two columns at a time.

    If the rows or the columns are odd in number, the last is computed twice. `total` has room for the copy.
    """
    _, row_begin, row_end, col_begin, col_end, _, _, _ = item
    for row in range(row_begin, row_end, 2):
        a0, a1 = a[row, k_begin:k_end], a[min(row + 1, row_end - 1), k_begin:k_end]
        for column in range(col_begin, col_end, 2):
            b0, b1 = b[column, k_begin:k_end], b[min(column + 1, col_end - 1), k_begin:k_end]
            for corner, product in enumerate(_four_products(a0, a1, b0, b1)):
                total[row - row_begin + corner // 2, column - col_begin + corner % 2] += product


@_compiled
def run_program(
    a: Floats, b: Floats, c: Floats, items: NDArray[np.int32], panel_depth: int, lines: Offsets
) -> int:
    """Compute the items of one program, which are rows of a WorkTable, and return a digest of the loads.

    Each operand is indexed by plane, row and element. K is the contiguous dimension of both A and B.
    """
    digest = 0
    for item in items:
        group, row_begin, row_end, col_begin, col_end, k_begin, k_end, first_panel = item
        left, right, out = a[group % len(a)], b[group % len(b)], c[group % len(c)]
        total = np.zeros((row_end - row_begin + 1, col_end - col_begin + 1), np.float32)
        panels = (k_end - k_begin + panel_depth - 1) // panel_depth
        for step in range(panels):
            begin = k_begin + (first_panel + step) % panels * panel_depth
            end = min(begin + panel_depth, k_end)
            digest ^= _load(left, row_begin, row_end, begin, end, lines)
            digest ^= _load(right, col_begin, col_end, begin, end, lines)
            _multiply(left, right, item, begin, end, total)
        for row in range(row_begin, row_end):
            for column in range(col_begin, col_end):
                out[row, column] = total[row - row_begin, column - col_begin]
    return digest


@_compiled
def scan(rows: Floats, lines: Offsets) -> int:
    """Load every row as the kernel would, and multiply nothing."""
    return _load(rows, 0, len(rows), 0, rows.shape[1], lines)
