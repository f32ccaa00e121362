"""Commands as a user meets them, compilation included: python benchmarks/whole_process.py"""

import os
import subprocess
import sys
import tempfile
import time

SIZES = "-m 4096 -n 16384 -k 16384 --soc Ascend910B2"
SMALL = "-m 1024 -n 1024 -k 1024"
REPLAYED_WIDTHS = (8, 24, 40, 56)  # spread evenly over the 64 candidates


def run(command: str, cache_folder: str) -> tuple[float, float, float]:
    """Seconds on the clock, CPU seconds, and peak MB."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "l2sim", *command.split()],
        env=os.environ | {"NUMBA_CACHE_DIR": cache_folder},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak_mb


def replay_seconds() -> float:
    # Imported late, because a child's peak memory starts from its parent's.
    from baseline import README_GEMM, pycachesim_seconds

    import l2sim
    from l2sim.cases.gemm import GemmCase

    cases = (
        GemmCase.of(README_GEMM, l2sim.load_soc(l2_index="modulo"), f"n-group:width={width}", "pto")
        for width in REPLAYED_WIDTHS
    )
    return sum(map(pycachesim_seconds, cases))


def main() -> None:
    print("| Command | First run, CPU s | Later, CPU s | on the clock, s | peak MB |\n|---|---|---|---|---|")
    for command in (
        f"simulate {SMALL} --engine analytic",
        f"simulate {SMALL}",
        f"tune {SIZES}",
    ):
        with tempfile.TemporaryDirectory() as folder:
            _, first, _ = run(command, folder)
            later, cpu, peak = run(command, folder)
        print(f"| `l2sim {command}` | {first:.1f} | {cpu:.1f} | {later:.1f} | {peak:.0f} |", flush=True)
    print(f"| pycachesim, replaying 4 of that search's 64 candidates | | {replay_seconds():.1f} | | |")


if __name__ == "__main__":
    main()
