"""Does the predicted ranking hold on this machine's CPU? Records the runs in validation/runs/.

    python benchmarks/host_confirmation.py [FOLDER]

Each run is `l2sim confirm --device cpu --threads N`, taken once and kept whatever it shows.
"""

import sys
from pathlib import Path
from statistics import median

from l2sim_kernels.host_system import last_level_cache

import l2sim
from l2sim.base.settings.units import format_bandwidth, format_bytes

RUNS = {1: "host-1-thread.csv", 2: "host-2-threads.csv"}
HEADERS = (
    "Threads",
    "M x N x K",
    "Slowest / fastest",
    "Noise",
    "Spearman",
    "Regret",
    "Pairs right",
)


def cells(threads, shape):
    times_us = [row.measured_us for row in shape.candidates]
    return (
        str(threads),
        f"{shape.gemm.m} x {shape.gemm.n} x {shape.gemm.k}",
        f"{max(times_us) / min(times_us):.2f}",
        f"{median(row.noise for row in shape.candidates):.1%}",
        f"{shape.spearman:.2f}",
        f"{shape.regret:.1%}",
        f"{shape.pairs['right']} of {shape.pairs['right'] + shape.pairs['wrong']}",
    )


def main():
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "validation" / "runs"
    folder.mkdir(exist_ok=True)
    cache = last_level_cache()
    results = {
        threads: l2sim.confirm(device="cpu", threads=threads, save=folder / name)
        for threads, name in RUNS.items()
        if threads <= len(cache.cpus)
    }
    rows = [cells(threads, shape) for threads, result in results.items() for shape in result.shapes]
    for row in (HEADERS, ["---"] * len(HEADERS), *rows):
        print(f"| {' | '.join(row)} |")
    print()
    for result in results.values():
        soc, share = result.soc, min(shape.core_share for shape in result.shapes)
        print(
            f"- {result.device_name}: {result.verdict}, in {result.candidates[0].rounds} rounds, with the "
            f"cores to itself {share:.0%} of the time. Fitted: {format_bytes(soc.l2_size_bytes)} usable of "
            f"{format_bytes(cache.size_bytes)} reported, and "
            f"{format_bandwidth(soc.memory_bandwidth_bytes_per_s)} from memory."
        )


if __name__ == "__main__":
    main()
