"""Compare captured Triton kernels with l2sim's built-in models of the same work. All the times are simulated.

The targets are 3% in time and 1% in traffic for a matmul, and 15% in time for flash attention. This needs
Triton, but no device.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from statistics import mean

from harness import ROOT, parser_for, report

import l2sim
from l2sim import Tensor

CHIPS = ("Ascend910B2", "Ascend910B4", "Ascend950PR_9589")
SIZES = (
    *((4096, 4096, 4096), (1024, 7168, 8192), (2048, 16384, 4096), (16, 4096, 7168)),
    *((1000, 3000, 1100), (2048, 2048, 256), (256, 256, 256)),
)
TILES = ((128, 256, 256), (128, 256, 64), (128, 128, 128), (64, 64, 64))
# Each has the heads, their length and their width, and the rows and the keys of a block.
ATTENTIONS = (
    *((16, 4096, 128, 128, 128), (32, 2048, 128, 128, 128), (8, 1024, 128, 128, 128)),
    *((16, 2048, 64, 128, 128), (16, 2048, 128, 128, 64), (16, 2048, 128, 64, 64)),
)


def matmul_errors(kernel, chip, sizes, tile, group):
    """Return how far the capture's time and its traffic are from those of `--kernel triton`."""
    m, n, k = sizes
    grid, tensors = (-(m // -tile[0]) * -(n // -tile[1]),), (Tensor((m, k)), Tensor((k, n)), Tensor((m, n)))
    captured = l2sim.simulate(l2sim.from_triton(kernel, grid, *tensors, *sizes, *tile, group), chip)
    plain = l2sim.load_kernel("triton", tile=tile, finished_by=None)
    built_in = l2sim.simulate(l2sim.Gemm(m=m, n=n, k=k), chip, f"triton:group_m={group}", kernel=plain)
    traffic = [result.memory_read_bytes + result.memory_write_bytes for result in (captured, built_in)]
    return captured.time_us / built_in.time_us - 1, traffic[0] / traffic[1] - 1


def attention_errors(kernel, causal, heads, length, width, rows, keys):
    """Return how far the capture's time is from a built-in kernel with its pipeline, and from CANN's."""
    tensors, grid = [Tensor((heads, length, width))] * 4, (heads, length // rows)
    captured = l2sim.from_triton(kernel, grid, *tensors, length, 0.1, width, rows, keys, causal)
    usual = l2sim.Attention(heads=heads, length=length, head_dim=width, causal=causal)
    pipeline = {"tile_m": rows, "kv_step": keys, "kv_block": keys, "burst": 4, "slots": 4, "sum_bytes": 4}
    alike = usual.replace(kernel="tilelang").replace(**pipeline, order="row-major")
    captured_us, *built_in_us = (l2sim.simulate(work, CHIPS[0]).time_us for work in (captured, alike, usual))
    return [captured_us / time_us - 1 for time_us in built_in_us]


def summaries(labels, errors):
    for label, column in zip(labels, zip(*errors, strict=True), strict=True):
        yield (
            *label,
            len(column),
            f"{mean(map(abs, column)):.1%}",
            f"{min(column):+.1%} to {max(column):+.1%}",
        )


def comparisons(kernels, step):
    cases = list(product(CHIPS, SIZES, TILES, (1, 8)))[::-step]
    labels = [("Matmul", f"`--kernel triton`, in {figure}") for figure in ("time", "memory traffic")]
    yield from summaries(labels, [matmul_errors(kernels.matmul, *case) for case in cases])
    for causal, work in (False, "Attention"), (True, "Causal attention"):
        labels = [
            (work, "a kernel with the same blocks and stages, in time"),
            (work, "CANN's kernel, in time"),
        ]
        errors = [attention_errors(kernels.attention, causal, *case) for case in ATTENTIONS[::-step]]
        yield from summaries(labels, errors)


def main(argv=None):
    options = parser_for(__doc__).parse_args(argv)
    if find_spec("triton") is None:
        print("Triton is not installed, so there is nothing to compare. Install l2sim with its extra triton.")
        return
    sys.path.append(str(ROOT / "tests" / "devices"))
    rows = comparisons(import_module("triton_kernels"), 1000 if options.small else 1)
    report(
        options, "captures", "captures.py", ("Capture", "Against", "Cases", "Mean difference", "Range"), rows
    )


if __name__ == "__main__":
    main()
