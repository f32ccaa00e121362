"""How far "Roughly N min to go" can be trusted: the time left that each report of progress implies."""

import time

import l2sim
from l2sim import Gemm
from l2sim.cli.output import TELLING_SHARE

LAST_SHARE = 0.6  # a forecast needs 45 s to be left, so few are made later
# A search of widths for pto-isa's kernel, with the head on every token, makes a long job of a model.
WIDTHS = {"kernel": "pto", "start": "cold", "sampled_rows": 4096}


JOBS = {
    "simulate": lambda **run: l2sim.simulate(Gemm(m=65536, n=65536, k=16384), **run),
    "tune, deep": lambda **run: l2sim.tune(Gemm(m=16384, n=32768, k=16384), **run),
    "tune, many tiles": lambda **run: l2sim.tune(Gemm(m=65536, n=65536, k=4096), **run),
    "tune, unaligned": lambda **run: l2sim.tune(Gemm(m=3000, n=30000, k=5000), **run),
    "tune --tiles": lambda **run: l2sim.tune_tiles(Gemm(m=8192, n=16384, k=16384), **run),
    "tune, a model": lambda **run: l2sim.tune_shapes(
        "llama-3-70b", tokens="1,4096", tensor_parallel=2, **WIDTHS, **run
    ),
    "tune, experts": lambda **run: l2sim.tune_shapes(
        "deepseek-v3", tokens="16,2048", tensor_parallel=8, expert_parallel=8, **WIDTHS, **run
    ),
    "a dispatch table": lambda **run: l2sim.tune_shapes(
        "qwen3-8b", tokens="1:1024", tensor_parallel=4, max_kernels=2, **WIDTHS, **run
    ),
    "sweep": lambda **run: l2sim.sweep(
        Gemm(m=256, n=8192, k=8192), {"m": "256:65536:x2", "cores": "8:24:2"}, **run
    ),
    "size": lambda **run: l2sim.size(Gemm(m=4096, n=7168, k=8192), "910B4", find="all", **run),
}


def main() -> None:
    l2sim.tune(Gemm(m=2048, n=8192, k=8192))  # compiles
    print("job, seconds, and the forecast over the time that was left: first, least, most")
    for name, job in JOBS.items():
        reports, began = [], time.monotonic()
        job(progress=lambda done, total, reports=reports: reports.append((time.monotonic(), done / total)))
        ended = time.monotonic()
        ratios = [
            (now - began) * (1 - share) / share / (ended - now)
            for now, share in reports
            if TELLING_SHARE <= share <= LAST_SHARE
        ]
        print(
            f"{name:18} {ended - began:5.0f} {ratios[0]:5.2f} {min(ratios):5.2f} {max(ratios):5.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
