"""Time `tune_shapes` on LLM shapes: python benchmarks/many_shapes.py"""

import time
from dataclasses import replace

import l2sim
from l2sim.problems.named_shapes import Shape
from l2sim.running.executors import host_cores

TENSOR_PARALLEL = {"llama-3-70b": 8, "qwen2.5-72b": 4}
TOKENS = (16, 256, 1024, 4096, 8192)


def searches() -> dict[str, tuple[list[Shape], str, dict[str, str]]]:
    """The shapes, the chip and the options of each. As plain lists, they run pto-isa's kernel from cold."""
    fifty = [
        shape
        for name, size in TENSOR_PARALLEL.items()
        for shape in l2sim.load_shapes(name, tokens=TOKENS, sampled_rows=max(TOKENS), tensor_parallel=size)
    ]
    five = [
        replace(shape, gemm=shape.gemm.replace(dtype="int8", b_layout="nz"))
        for shape in l2sim.load_shapes("llama-3-70b", tokens=8192, sampled_rows=8192, tensor_parallel=4)
    ]
    return {
        "two models, 910B4": (fifty, "910B4", {}),
        "the same, `--engine analytic`": (fifty, "910B4", {"engine": "analytic"}),
        "int8 with NZ weights, 910B2": (five, "910B2", {}),
        "the same, 950PR": (five, "950PR_9599", {}),
    }


def main() -> None:
    print(f"| Search | Shapes | Seconds on {host_cores()} cores | CPU seconds | Total gain |")
    print("|---|---|---|---|---|")
    for name, (shapes, chip, options) in searches().items():
        for how in ({}, {"cache": "block"}, {"engine": "analytic"}):
            l2sim.simulate(shapes[0].gemm, chip, **how)  # compiles the engines
        wall, cpu = time.perf_counter(), time.process_time()
        tuning = l2sim.tune_shapes(shapes, chip, **options)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        (total,) = tuning.totals.values()
        distinct = len({row.shape.gemm for row in tuning.rows})
        print(f"| {name} | {distinct} | {wall:.1f} | {cpu:.1f} | {total.gain:.1%} |", flush=True)


if __name__ == "__main__":
    main()
