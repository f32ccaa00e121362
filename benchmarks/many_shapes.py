"""Time `tune_shapes` on the GEMMs of language models.

The two models are Llama 3 70B over 8 devices and Qwen2.5 72B over 4, at 16 to 8,192 tokens. The int8 shapes
are those of Llama 3 70B over 4 devices, at 8,192 tokens, and its output head takes over half of their time.
On the 950PR their rows of A take half a line, so the block cache cannot help.
"""

import time
from dataclasses import replace

from harness import parser_for, report

import l2sim
from l2sim.problems.named_shapes import Shape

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
        "two models on a 910B4": (fifty, "910B4", {}),
        "the same with `--engine analytic`": (fifty, "910B4", {"engine": "analytic"}),
        "int8 with NZ weights on a 910B2": (five, "910B2", {}),
        "the same on a 950PR": (five, "950PR_9599", {}),
    }


def timings(small: bool):
    for name, (shapes, chip, options) in searches().items():
        if small:
            shapes = [replace(shapes[0], gemm=shapes[0].gemm.replace(m=16))]
        for how in ({}, {"cache": "block"}, {"engine": "analytic"}):
            l2sim.simulate(shapes[0].gemm, chip, **how)  # compiles the engines
        wall, cpu = time.perf_counter(), time.process_time()
        tuning = l2sim.tune_shapes(shapes, chip, **options)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        (total,) = tuning.totals.values()
        distinct = len({row.shape.gemm for row in tuning.rows})
        yield name, distinct, f"{wall:.1f}", f"{cpu:.1f}", f"{total.gain:.1%}"


def main(argv=None) -> None:
    options = parser_for(__doc__).parse_args(argv)
    headers = ("`tune --shapes` for", "Shapes", "Seconds", "CPU seconds", "Predicted gain")
    report(options, "many_shapes", "many_shapes.py", headers, timings(options.small), timed=True)


if __name__ == "__main__":
    main()
