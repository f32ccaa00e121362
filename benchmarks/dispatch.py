"""Time a model's dispatch tables, and check their own figure for the loss: python benchmarks/dispatch.py

The check is apart from the tables' own: other values of M, the whole of `tune_tiles`, and the line cache.
"""

import random
import sys
import time
from statistics import fmean

import l2sim

# Every shape, the head included, has the whole range of M.
MODEL = {"tokens": "1:16384", "sampled_rows": 16384, "tensor_parallel": 4}
SIZES_OF_A_SHAPE = 8


def main(kernel: str = "pto") -> None:
    l2sim.tune(l2sim.Gemm(m=4096, n=8192, k=8192))  # compiles the engines
    began = time.perf_counter()
    tables = l2sim.tune_shapes("qwen3-32b", max_kernels=4, kernel=kernel, start="cold", **MODEL)
    print(f"{time.perf_counter() - began:.0f} s for {len(tables.ranges)} ranges")
    print(f"Its own figures: {tables.mean_loss:.1%} mean, {tables.worst_loss:.1%} worst")
    print(f"The baseline's: {tables.baseline_loss:.1%} mean, on {len(tables.checks)} values of M")

    draw, losses, over_baseline = random.Random(1), [], []
    for shape in l2sim.load_shapes("qwen3-32b", **MODEL):
        for part in range(SIZES_OF_A_SHAPE):
            m = int(16384 ** ((part + draw.random()) / SIZES_OF_A_SHAPE))
            chosen = next(
                found for found in tables.ranges if found.shape.name == shape.name and m <= found.m_max
            )
            time_us = l2sim.simulate(shape.at(m), schedule=chosen.schedule, kernel=chosen.kernel).time_us
            alone = l2sim.tune_tiles(shape.at(m), kernel=kernel)
            losses.append(max(0, time_us / alone.recommended.time_us - 1))
            over_baseline.append(time_us / alone.baseline.time_us - 1)
    print(f"Checked apart: {fmean(losses):.1%} mean, {max(losses):.1%} worst, on {len(losses)} values of M")
    print(f"At worst {max(over_baseline):.1%} slower than the baseline")


if __name__ == "__main__":
    main(*sys.argv[1:])
