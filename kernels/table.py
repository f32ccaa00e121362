"""This module turns a Plan into the table that drives a device kernel, and checks what a table can express.

A program is one instance of the kernel: a block on a device, or a thread on the host. An item is one tile of
C, and is one row of the table, with the `COLUMNS` below.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from l2sim import Gemm, InputError, Kernel
from l2sim.devices import Plan, storage_shapes

COLUMNS = ("group", "row_begin", "row_end", "col_begin", "col_end", "k_begin", "k_end", "first_panel")
MAX_ELEMENTS = 2**31 - 1  # This limit is for one tensor, because offsets have 32 bits.
# C is filled with this value before a check. It is far from any true element, and finite even in fp16.
SPOILT = 60_000.0

# The device kernels support only these values of these settings.
_FIXED_IN_GEMM = {"weights": 1, "bias": False, "accumulate": False}
_FIXED_IN_KERNEL = {
    "split_k": 1,
    "a_buffers": None,
    "b_buffers": None,
    "a_depth_ratio": 1,
    "b_depth_ratio": 1,
    "resident": None,
    "bypass": (),
    "preload": False,
    "acc_wall": "hard",
}


class WorkTable(NamedTuple):
    """The items of every program. Program p computes `items[starts[p]:starts[p + 1]]`, in that order."""

    starts: NDArray[np.int32]
    items: NDArray[np.int32]

    @property
    def programs(self) -> int:
        return len(self.starts) - 1

    def alignment(self, axis: str) -> int:
        """Return the largest power of two, up to 16, that divides every bound along "row", "col" or "k"."""
        begin = COLUMNS.index(f"{axis}_begin")
        return int(np.gcd.reduce(self.items[:, begin : begin + 2], axis=None, initial=16))


def table_of(plan: Plan, queues: bool = True) -> WorkTable:
    """Return the plan as a table, which usually has one program for each core.

    `queues` says that the device can hand waiting programs to its cores as they become free. A queued
    schedule then gets one program for each item.
    """
    items = plan.items
    panels = (items.k_end - items.k_begin + plan.kernel.tile_k - 1) // plan.kernel.tile_k
    columns = items._asdict() | {"first_panel": items.core % panels * plan.kernel.shuffle_k}
    program = np.arange(len(plan)) if queues and plan.schedule.queued else items.core
    rows = np.stack([columns[name] for name in COLUMNS], axis=1)[np.argsort(program, kind="stable")]
    starts = np.concatenate([[0], np.cumsum(np.bincount(program))])
    return WorkTable(starts.astype(np.int32), rows.astype(np.int32))


def products(gemm: Gemm, inputs: Sequence[Any], c: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield A as M x K, B as K x N, and their part of C, for each group that has work.

    All three are views of the given NumPy arrays or torch tensors. `inputs` holds A and B as they are stored.
    """
    for group, (first_row, rows, first_k, depth) in enumerate(np.stack(gemm.groups, axis=1).tolist()):
        if rows and depth:
            left, right, out = (operand[group % len(operand)] for operand in (*inputs, c))
            left = left.T if gemm.a_layout == "km" else left
            right = right.T if gemm.b_layout == "nk" else right
            along_m, along_k = slice(first_row, first_row + rows), slice(first_k, first_k + depth)
            yield left[along_m, along_k], right[along_k, : gemm.n], out[along_m, : gemm.n]


def check_supported(gemm: Gemm, kernel: Kernel, device: str, **allowed: Collection[str]) -> None:
    """Raise InputError if the kernel of the device with this name cannot run the problem.

    `allowed` lists the values that the device takes for attributes of the Gemm, as in `dtype=["fp32"]`.
    Settings that a table cannot express, and tensors that are too large, are refused on every device.
    """
    asked: list[tuple[str, object, Collection[object]]] = [
        (key, getattr(gemm, key), values) for key, values in allowed.items()
    ]
    asked += [(key, getattr(gemm, key), [value]) for key, value in _FIXED_IN_GEMM.items()]
    asked += [(f"kernel.{key}", getattr(kernel, key), [value]) for key, value in _FIXED_IN_KERNEL.items()]
    for key, value, values in asked:
        if value not in values:
            choices = " or ".join(map(_shown, values))
            raise InputError(
                f"{key.replace('output', 'out')} is {_shown(value)}; the {device} kernel takes {choices}"
            )
    for name, (planes, rows, pitch) in zip("ABC", storage_shapes(gemm), strict=True):
        if planes * rows * pitch > MAX_ELEMENTS:
            raise InputError(
                f"{name} has {planes * rows * pitch:,} elements; a device kernel takes up to {MAX_ELEMENTS:,}"
            )


def _shown(value: object) -> str:
    return (",".join(value) or "none") if isinstance(value, tuple) else str(value).lower()
