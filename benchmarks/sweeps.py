"""Time `l2sim sweep`, and compare its retuning with a search of every width.

The timed sweeps vary the size of L2 and the memory's bandwidth, for 4096 cubed on a 910B2.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import parser_for, report

import l2sim

PROBLEM = "-m 4096 -n 4096 -k 4096 --soc 910B2"
SWEEPS = {
    "analytic": "--vary l2_size=2MiB:200MiB:2MiB --vary memory_bandwidth=20GB/s:2TB/s:20GB/s",
    "event": "--vary l2_size=2MiB:200MiB:2MiB --vary memory_bandwidth=200GB/s:2TB/s:200GB/s",
}
RETUNED = (l2sim.Gemm(m=4096, n=8192, k=3584), l2sim.Gemm(m=3072, n=5120, k=12288))


def _child_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def time_sweep(engine: str, vary: str) -> tuple[int, float, float]:
    """The whole command, with its start, its checkpoint and its file."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.csv")
        command = [
            sys.executable,
            "-m",
            "l2sim",
            *f"sweep {PROBLEM} {vary} --engine {engine} --out".split(),
            out,
        ]
        began, cpu_began = time.perf_counter(), _child_cpu_seconds()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return out.read_text().count("\n") - 1, time.perf_counter() - began, _child_cpu_seconds() - cpu_began


def retuning_losses(gemms) -> list[float]:
    """At each point, the time that retuning leaves against the best of every width."""
    losses, vary = [], {"l2_size": "16MiB:96MiB:16MiB"}
    for gemm in gemms:
        every = l2sim.sweep(gemm, vary | {"width": range(1, gemm.n // 256 + 1)}, "910B4").to_frame()
        retuned = l2sim.sweep(gemm, vary, "910B4", retune=True).to_frame()
        losses += list(retuned.time_us.to_numpy() / every.groupby("l2_size").time_us.min().to_numpy() - 1)
    return losses


def main(argv=None) -> None:
    options, rows = parser_for(__doc__).parse_args(argv), []
    for engine, vary in ({"analytic": "--vary l2_size=2MiB,4MiB"} if options.small else SWEEPS).items():
        l2sim.simulate(l2sim.Gemm(m=512, n=512, k=512), engine=engine)  # compiles the engine
        points, seconds, cpu_seconds = time_sweep(engine, vary)
        rows.append((engine, f"{points:,}", f"{seconds:.1f}", f"{cpu_seconds:.1f}"))
    headers = ("`sweep` with the engine", "Points", "Seconds", "CPU seconds")
    report(options, "sweeps_speed", "sweeps.py", headers, rows, timed=True)
    losses = retuning_losses([l2sim.Gemm(m=256, n=512, k=512)] if options.small else RETUNED)
    row = (len(losses), f"{sum(losses) / len(losses):.1%}", f"{max(losses):.1%}")
    headers = ("Points of a sweep with `--retune`", "Mean loss", "Worst loss")
    report(options, "sweeps_retuning", "sweeps.py", headers, [row])


if __name__ == "__main__":
    main()
