"""The Triton kernel under Triton's interpreter: its product, and every line that each program touches."""

import os

os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

from collections import defaultdict

import numpy as np
import pytest
import torch
from l2sim_kernels.table import SPOILT, table_of
from l2sim_kernels.triton_gemm import constants, table_gemm
from support import ROUND_CHIP, lines_of, logged
from triton.runtime.interpreter import InterpreterBuilder

import l2sim
from l2sim.devices import GemmCase, storage_shapes
from l2sim.program.lowering import lower
from l2sim.program.program import READ
from l2sim.schedules.families import FAMILIES, cuts_k

LINE = 64
CHIP = ROUND_CHIP.replace(cores=5, line_size=LINE, l2_size="64KiB")
KERNEL = l2sim.load_kernel("triton", tile="32x32x32").completed()
RAGGED = l2sim.Gemm(m=100, n=130, k=70)


def columns_backwards(tiles_m, tiles_n):
    return [(m, n) for n in reversed(range(tiles_n)) for m in range(tiles_m)]


def idle_second_core(tiles_m, tiles_n):
    tiles = columns_backwards(tiles_m, tiles_n)
    return [tiles[:3], [], tiles[3:]]


PARAMETERS = {
    "n-group": ":width=2",
    "triton": ":group_m=3,persistent=true",
    "diagonal": ":threshold=3",
    "matmulv3": ":block_m=2,block_n=3,order=1",
    "l2-split": ":block_m=3,block_n=2",
    "cutlass": ":max_swizzle=2",
}
GROUPS = {"n": 70, "alignment": 64}
CASES = {
    # `confirm` refuses the families that cut K, because the device kernel adds up no partial sums.
    **{each: (RAGGED, each + PARAMETERS.get(each, ""), KERNEL) for each in FAMILIES if not cuts_k(each)},
    "one program for each tile": (RAGGED, "triton:group_m=3", KERNEL),
    "sub-tiles": (l2sim.Gemm(m=96, n=64, k=64), "aswt:split_m=2,split_n=2", KERNEL),
    "a function": (RAGGED, columns_backwards, KERNEL),
    "an idle core": (RAGGED, idle_second_core, KERNEL),
    "flat": (l2sim.Gemm(m=64, n=128, k=96), "n-group:width=3", KERNEL),
    "B as K x N": (RAGGED.replace(b_layout="kn"), "n-group:width=2", KERNEL),
    "padded rows": (RAGGED.replace(lda=96, ldb=75, ldc=160), "m-group", KERNEL),
    "fp32": (RAGGED.replace(dtype="fp32"), "row-major", KERNEL),
    "fp32 output": (RAGGED.replace(out_dtype="fp32"), "row-major", KERNEL),
    "rotated K": (RAGGED.replace(k=100), "n-group:width=2", KERNEL.replace(shuffle_k=True)),
    "batched": (l2sim.Gemm(m=40, n=70, k=40, batch=3), "tilelang", KERNEL),
    "M-grouped": (l2sim.Gemm(group_rows=(40, 0, 70), k=50, **GROUPS), "tilelang", KERNEL),
    "K-grouped": (
        l2sim.Gemm(m=50, group_depths=(70, 0, 20), a_layout="km", b_layout="kn", **GROUPS),
        "tilelang",
        KERNEL.replace(shuffle_k=True),
    ),
}


@pytest.fixture
def accesses(monkeypatch):
    """For each program, (whether it reads, the byte addresses) of each load and store."""
    seen = defaultdict(list)

    def watch(name, reads, mask_at):
        original = getattr(InterpreterBuilder, name)

        def watched(builder, pointers, *rest):
            seen[builder.grid_idx[0]].append((reads, pointers.data[rest[mask_at].data].astype(np.int64)))
            return original(builder, pointers, *rest)

        monkeypatch.setattr(InterpreterBuilder, name, watched)

    watch("create_masked_load", True, 0)
    watch("create_masked_store", False, 1)
    return seen


def launch(plan):
    torch.manual_seed(0)
    gemm, table = plan.gemm, table_of(plan)
    types = {"fp16": torch.float16, "fp32": torch.float32}
    a_shape, b_shape, c_shape = storage_shapes(gemm)
    a, b = (torch.randn(shape).to(types[gemm.dtype]) for shape in (a_shape, b_shape))
    c = torch.full(c_shape, SPOILT, dtype=types[gemm.output_dtype])
    arguments = constants(gemm, plan.kernel, table, on_ascend=False)
    table_gemm[(table.programs,)](a, b, c, *map(torch.from_numpy, table), **arguments)
    return a, b, c


def true_product(gemm, a, b, c):
    """Written without the kernels' own helpers. Whatever belongs to no group stays as it was."""
    a = a.double() if gemm.a_layout == "mk" else a.double().mT
    b = b.double() if gemm.b_layout == "kn" else b.double().mT
    a, b = a[:, : gemm.m, : gemm.k], b[:, : gemm.k, : gemm.n]
    true, first = torch.full(c.shape, SPOILT, dtype=torch.float64), 0
    if not (gemm.group_rows or gemm.group_depths):
        true[:, :, : gemm.n] = a @ b
    for group, size in enumerate(gemm.group_rows or gemm.group_depths):
        span = slice(first, first + size)
        if gemm.group_rows:
            true[0, span] = a[0, span] @ b[group]
        elif size:
            true[group] = a[0, :, span] @ b[0, span]
        first += -(-size // gemm.alignment) * gemm.alignment
    return true


def touched_lines(accesses, tensors, addresses):
    """The kernel's accesses, moved to where the simulator keeps each tensor. The table's are left out."""
    streams = defaultdict(list)
    for program, listed in accesses.items():
        for reads, pointers in listed:
            for operand, tensor in enumerate(tensors):
                offsets = pointers - tensor.data_ptr()
                if 0 <= offsets[0] < tensor.nbytes:
                    lines = np.unique((offsets + addresses[operand]) // LINE).tolist()
                    streams[program, reads].append(lines)
    return dict(streams)


def simulated_lines(plan, schedule):
    """From the event engine's log. Loads and stores are on separate pipes, so each has its own order."""
    # A queue's items go to whichever core is free. With a core for each, they match the programs.
    chip = CHIP.replace(cores=len(plan)) if plan.schedule.queued else CHIP
    streams = defaultdict(list)
    for entry in logged(plan.gemm, chip, schedule, plan.kernel)[0]:
        rectangle = (int(entry[name]) for name in ("address", "rows", "row_bytes", "pitch_bytes"))
        streams[entry["core"], entry["kind"] == READ].append(lines_of(*rectangle, LINE))
    return dict(streams)


@pytest.mark.parametrize(("gemm", "schedule", "kernel"), CASES.values(), ids=CASES)
def test_the_product_is_right_and_the_stream_is_the_simulators(gemm, schedule, kernel, accesses):
    gemm = gemm.completed()  # The cases have B as nk, unless they say otherwise.
    plan = GemmCase.of(gemm, CHIP, schedule, kernel).plan
    a, b, c = launch(plan)
    tolerance = 2e-3 if gemm.output_dtype == "fp16" else 1e-4
    torch.testing.assert_close(c.double(), true_product(gemm, a, b, c), rtol=tolerance, atol=tolerance)
    touched = touched_lines(accesses, (a, b, c), lower(plan, CHIP).addresses)
    assert sum(len(stream) for (_, reads), stream in touched.items() if not reads) == len(plan)
    assert touched == simulated_lines(plan, schedule)


def test_the_sub_tile_case_does_cut_tiles():
    gemm, schedule, kernel = CASES["sub-tiles"]
    plan = GemmCase.of(gemm, CHIP, schedule, kernel).plan
    assert len(plan) > plan.tiles
