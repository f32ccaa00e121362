# mypy: disable-error-code="no-untyped-def,untyped-decorator"
"""This module is the persistent GEMM for Ascend and CUDA. A table says which tiles each program computes.

The usual GPU idioms overflow Ascend's vector buffer, so the kernel keeps three rules for Ascend's compiler:

- Edges are masked, never wrapped with `%`.
- A transposed operand is loaded as it is stored, and then transposed.
- Nothing but the table's scalars is computed outside the cube.
"""

import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any

import triton
import triton.language as tl

from l2sim import Gemm, Kernel
from l2sim.devices import storage_shapes

from .table import WorkTable


@triton.jit
def _no_hint(block, name: tl.constexpr):
    pass


def find_hint() -> Any:
    """Return triton-ascend's `compile_hint`, or a function that does nothing if this Triton has none.

    triton-ascend has it in `tl` up to 3.2.0, and in an extension from 3.2.1.
    """
    for home in ("triton.language.extra.cann.extension", "triton.language"):
        with suppress(ImportError, AttributeError):
            return import_module(home).compile_hint
    return _no_hint


# Stock Triton refuses the name `tl.compile_hint`, even in a branch that is never taken.
_hint = find_hint()


# Load a block of a matrix as it is stored. Elements beyond `row_end` or `column_end` are zero.
@triton.jit
def _load(matrix, rows, row_end, columns, column_end, PITCH: tl.constexpr, PAD_ONLY_K: tl.constexpr):
    inside = (rows[:, None] < row_end) & (columns[None, :] < column_end)
    block = tl.load(matrix + rows[:, None] * PITCH + columns[None, :], inside, 0.0)
    if PAD_ONLY_K:
        _hint(block, "dot_pad_only_k")
    return block


# Load a block as rows x columns, even from a matrix that is stored transposed.
@triton.jit
def _panel(
    matrix,
    rows,
    row_end,
    columns,
    column_end,
    PITCH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PAD_ONLY_K: tl.constexpr,
):
    if TRANSPOSED:
        block = tl.trans(_load(matrix, columns, column_end, rows, row_end, PITCH, PAD_ONLY_K))
    else:
        block = _load(matrix, rows, row_end, columns, column_end, PITCH, PAD_ONLY_K)
    return block


# Compute this program's tiles of C. `starts` and `items` are those of a WorkTable, so an item is eight
# integers in the order of `table.COLUMNS`. The function `constants` gives the arguments in capitals.
@triton.jit
def table_gemm(
    a,
    b,
    c,
    starts,
    items,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    A_PLANE: tl.constexpr,
    B_PLANE: tl.constexpr,
    C_PLANE: tl.constexpr,
    LDA: tl.constexpr,
    LDB: tl.constexpr,
    LDC: tl.constexpr,
    A_IS_KM: tl.constexpr,
    B_IS_NK: tl.constexpr,
    ROW_UNIT: tl.constexpr,
    COL_UNIT: tl.constexpr,
    K_UNIT: tl.constexpr,
    PAD_ONLY_K: tl.constexpr,
):
    program = tl.program_id(0)
    for index in range(tl.load(starts + program), tl.load(starts + program + 1)):
        item = items + 8 * index
        group = tl.load(item)
        # A GPU's loads are wide and asynchronous only if the compiler knows that these are aligned.
        rows = tl.multiple_of(tl.load(item + 1), ROW_UNIT) + tl.arange(0, TILE_M)
        row_end = tl.multiple_of(tl.load(item + 2), ROW_UNIT)
        columns = tl.multiple_of(tl.load(item + 3), COL_UNIT) + tl.arange(0, TILE_N)
        column_end = tl.multiple_of(tl.load(item + 4), COL_UNIT)
        k_begin = tl.multiple_of(tl.load(item + 5), K_UNIT)
        k_end = tl.multiple_of(tl.load(item + 6), K_UNIT)
        first_panel = tl.load(item + 7)

        panels = (k_end - k_begin + TILE_K - 1) // TILE_K
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in range(panels):
            depths = k_begin + (first_panel + step) % panels * TILE_K + tl.arange(0, TILE_K)
            left = _panel(a + group * A_PLANE, rows, row_end, depths, k_end, LDA, A_IS_KM, PAD_ONLY_K)
            right = _panel(b + group * B_PLANE, depths, k_end, columns, column_end, LDB, B_IS_NK, PAD_ONLY_K)
            total = tl.dot(left, right, total, input_precision="ieee")

        inside = (rows[:, None] < row_end) & (columns[None, :] < column_end)
        out = c + group * C_PLANE + rows[:, None] * LDC + columns[None, :]
        tl.store(out, total.to(c.dtype.element_ty), inside)


def constants(gemm: Gemm, kernel: Kernel, table: WorkTable, on_ascend: bool) -> dict[str, Any]:
    """Return the kernel's compile-time arguments.

    Only the table's alignments are among them, and not its items, so schedules share one binary.
    """
    values: dict[str, Any] = {"TILE_M": kernel.tile_m, "TILE_N": kernel.tile_n, "TILE_K": kernel.tile_k}
    for name, (planes, rows, pitch) in zip("ABC", storage_shapes(gemm), strict=True):
        values |= {f"{name}_PLANE": rows * pitch * (planes > 1), f"LD{name}": pitch}
    values |= {f"{axis.upper()}_UNIT": table.alignment(axis) for axis in ("row", "col", "k")}
    if on_ascend and _hint is _no_hint:
        warnings.warn("this triton has no compile_hint, so each K step also fills L1 twice", stacklevel=1)
    layouts = {"A_IS_KM": gemm.a_layout == "km", "B_IS_NK": gemm.b_layout == "nk"}
    return values | layouts | {"PAD_ONLY_K": on_ascend}
