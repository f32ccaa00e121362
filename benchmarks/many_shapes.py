"""Time `tune_shapes` on fifty distinct LLM shapes: python benchmarks/many_shapes.py"""

import time

import l2sim
from l2sim.running.executors import host_cores

TENSOR_PARALLEL = {"llama-3-70b": 8, "qwen2.5-72b": 4}
TOKENS = (16, 256, 1024, 4096, 8192)
MODELS = {"none": {}, "`--engine analytic`": {"engine": "analytic"}}


def main() -> None:
    shapes = [
        shape
        for name, size in TENSOR_PARALLEL.items()
        for shape in l2sim.load_shapes(name, tokens=TOKENS, tensor_parallel=size)
    ]
    l2sim.tune(l2sim.Gemm(m=512, n=512, k=512))  # compiles the engine
    print(f"| Flags | Shapes | Seconds on {host_cores()} cores | CPU seconds | Total gain |")
    print("|---|---|---|---|---|")
    for flags, options in MODELS.items():
        wall, cpu = time.perf_counter(), time.process_time()
        tuning = l2sim.tune_shapes(shapes, "910B4", **options)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        (total,) = tuning.totals.values()
        distinct = len({row.shape.gemm for row in tuning.rows})
        print(f"| {flags} | {distinct} | {wall:.0f} | {cpu:.0f} | {total.gain:.1%} |", flush=True)


if __name__ == "__main__":
    main()
