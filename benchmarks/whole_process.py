"""Commands as a user meets them, compilation included: python benchmarks/whole_process.py"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

README = "-m 1024 -n 7168 -k 8192 --soc Ascend910B4"
LARGE = "-m 4096 -n 16384 -k 16384 --soc Ascend910B2"
ROUNDS = 3
SMALL = "-m 1024 -n 1024 -k 1024"
REPLAYED_WIDTHS = (8, 24, 40, 56)  # spread evenly over the 64 candidates


class Usage(NamedTuple):
    clock_s: float
    cpu_s: float
    peak_mb: float


def run(command: str, cache_folder: str) -> Usage:
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *shlex.split(command)],
        env=os.environ | {"NUMBA_CACHE_DIR": cache_folder},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Usage(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak_mb)


def replay_seconds(index: str) -> float:
    """Of two candidates, on average."""
    # Imported late, because a child's peak memory starts from its parent's.
    from baseline import LARGE_GEMM, pycachesim_seconds

    import l2sim
    from l2sim.workloads.gemm import GemmCase

    cases = (
        GemmCase.of(LARGE_GEMM, l2sim.load_soc(l2_index=index), f"n-group:width={width}", "pto")
        for width in REPLAYED_WIDTHS
    )
    return 2 * sum(map(pycachesim_seconds, cases)) / len(REPLAYED_WIDTHS)


def main() -> None:
    commands = [
        '-c "import numba"',
        f"-m l2sim simulate {SMALL} --engine analytic",
        f"-m l2sim simulate {SMALL}",
        f"-m l2sim tune {README}",
        f"-m l2sim tune {LARGE}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        # They take turns, so that a busy spell of the host slows them all. Each round compiles afresh.
        rounds = [
            [
                (run(command, own := f"{folder}/{turn}/{place}"), run(command, own))
                for place, command in enumerate(commands)
            ]
            for turn in range(ROUNDS)
        ]
    print("| `python` with | Compiling, CPU s | Later, CPU s | on the clock, s | peak MB | and compiling |")
    print("|---|---|---|---|---|---|")
    for command, pairs in zip(commands, zip(*rounds, strict=True), strict=True):
        first, later = (Usage(*map(min, *runs)) for runs in zip(*pairs, strict=True))
        times = f"{max(0, first.cpu_s - later.cpu_s):.1f} | {later.cpu_s:.2f} | {later.clock_s:.2f}"
        print(f"| `{command}` | {times} | {later.peak_mb:.0f} | {first.peak_mb:.0f} |", flush=True)
    for index in ("hashed", "modulo"):
        print(f"| pycachesim on two of its candidates, {index} | | {replay_seconds(index):.2f} | | | |")


if __name__ == "__main__":
    main()
