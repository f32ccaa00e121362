"""Time whole commands as a user meets them, compilation included. Each figure is the least of three runs.

A --small run uses the engines that are already compiled.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from harness import parser_for, report

README = "-m 1024 -n 7168 -k 8192 --soc Ascend910B4"
LARGE = "-m 4096 -n 16384 -k 16384 --soc Ascend910B2"
ROUNDS = 3
SMALL = "-m 1024 -n 1024 -k 1024"
REPLAYED_WIDTHS = (8, 24, 40, 56)  # spread evenly over the 64 candidates


class Usage(NamedTuple):
    clock_s: float
    cpu_s: float
    peak_mb: float


def run(command: str, cache_folder: str | None) -> Usage:
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *shlex.split(command)],
        env=os.environ | ({"NUMBA_CACHE_DIR": cache_folder} if cache_folder else {}),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0, command
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Usage(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak_mb)


def replay_seconds(index: str, small: bool) -> float:
    """Of two candidates, on average."""
    # Imported late, because a child's peak memory starts from its parent's.
    from baseline import LARGE_GEMM, pycachesim_seconds

    import l2sim
    from l2sim.workloads.gemm import GemmCase

    gemm = LARGE_GEMM.replace(m=128, k=256) if small else LARGE_GEMM
    cases = (
        GemmCase.of(gemm, l2sim.load_soc(l2_index=index), f"n-group:width={width}", "pto")
        for width in REPLAYED_WIDTHS
    )
    return 2 * sum(map(pycachesim_seconds, cases)) / len(REPLAYED_WIDTHS)


def main(argv=None) -> None:
    options = parser_for(__doc__).parse_args(argv)
    commands = [
        '-c "import numba"',
        f"-m l2sim simulate {SMALL} --engine analytic",
        f"-m l2sim simulate {SMALL}",
        f"-m l2sim tune {README}",
        f"-m l2sim tune {LARGE}",
    ][: 2 if options.small else None]
    with tempfile.TemporaryDirectory() as folder:
        # They take turns, so that a busy spell of the host slows them all. Each round compiles afresh.
        rounds = [
            [
                [run(command, None if options.small else f"{folder}/{turn}/{place}") for _ in range(2)]
                for place, command in enumerate(commands)
            ]
            for turn in range(1 if options.small else ROUNDS)
        ]
    rows = []
    for command, pairs in zip(commands, zip(*rounds, strict=True), strict=True):
        first, later = (Usage(*map(min, zip(*runs, strict=True))) for runs in zip(*pairs, strict=True))
        name = command.removeprefix("-m ") if command.startswith("-m ") else f"python {command}"
        compiling = (f"{max(0, first.cpu_s - later.cpu_s):.1f}", f"{first.peak_mb:.0f}")
        rows.append(
            (f"`{name}`", f"{later.clock_s:.2f}", f"{later.cpu_s:.2f}", f"{later.peak_mb:.0f}", *compiling)
        )
    headers = (
        "Command",
        "Seconds",
        "CPU seconds",
        "Peak MB",
        "CPU seconds added by compiling",
        "Peak MB when compiling",
    )
    report(options, "whole_process", "whole_process.py", headers, rows, timed=True)
    rows = [(index, f"{replay_seconds(index, options.small):.2f}") for index in ("hashed", "modulo")]
    headers = ("Index of L2", "CPU seconds that pycachesim takes for two widths of the largest GEMM")
    report(options, "whole_process_pycachesim", "whole_process.py", headers, rows, timed=True)


if __name__ == "__main__":
    main()
