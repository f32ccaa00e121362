"""A stand-in for pto-isa's runner. A launch takes M / 8 + baseN / 16 + 10.25 us for each unit of width.

It lists its builds and runs in builds.log and runs.log. A test steers it through the environment: it gives a
wrong product at the width BAD_WIDTH, and calls the shell command HOOK during run number HOOK_AT_RUN.
"""

import argparse
import configparser
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CARD_BYTES = 32 * 2**30
USUAL_TILE = {"baseM": 128, "baseK": 64, "baseN": 256, "stepKa": 4, "stepKb": 4}
CASE_PRESETS = {"cube": {"description": "A cube.", "build": {"m": 6144, "k": 6144, "n": 6144, **USUAL_TILE}}}


def platform_config_dir():
    folder = Path(os.getenv("ASCEND_HOME_PATH", "/absent"), "aarch64-linux/data/platform_config")
    return folder if folder.is_dir() else None


def log(name, line):
    """Add a line to a log, and return how many it then has."""
    with (HERE / name).open("a") as file:
        print(line, file=file)
    return len((HERE / name).read_text().splitlines())


def build(name, width, cores, sizes):
    assert sizes.keys() == {"m", "k", "n", *USUAL_TILE}
    assert sizes["stepKa"] == sizes["stepKb"] == 4
    assert sizes["m"] % sizes["baseM"] == sizes["n"] % sizes["baseN"] == 0
    assert sizes["k"] % (8 * sizes["baseK"]) == 0
    assert 1 <= width <= sizes["n"] // sizes["baseN"]
    built = HERE / f"{name}.built"
    signature = f"{sizes['baseM']}x{sizes['baseN']}x{sizes['baseK']} width={width} cores={cores}"
    if not built.exists() or built.read_text() != signature:
        built.write_text(signature)
        log("builds.log", signature)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--case", action="append", choices=sorted(CASE_PRESETS))
    parser.add_argument("--soc", default="Ascend910B2")
    parser.add_argument("--benchmark", action="store_true")
    parser.add_argument("--swizzle-count-n", type=int, default=5)
    parser.add_argument("--warmup", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=20)
    given = parser.parse_args()
    (name,), width = given.case, given.swizzle_count_n
    if platform_config_dir() is None:
        raise FileNotFoundError("no platform_config")
    chip = configparser.ConfigParser()
    chip.read_string((platform_config_dir() / f"{given.soc}.ini").read_text())
    sizes = CASE_PRESETS[name]["build"]
    build(name, width, chip["SoCInfo"]["cube_core_cnt"], sizes)

    if str(log("runs.log", name)) == os.getenv("HOOK_AT_RUN"):
        environment = os.environ | {"SCRIPT_PID": str(os.getppid())}
        subprocess.run(os.environ["HOOK"], shell=True, env=environment, check=False)
    m, k, n = (sizes[side] for side in "mkn")
    is_wrong = str(width) == os.getenv("BAD_WIDTH")
    print(f"[{'FAIL' if is_wrong else 'PASS'}] m={m}, k={k}, n={n}")
    if given.benchmark:
        if 2 * (m * k + n * k + m * n) * (given.warmup + given.repeats) > CARD_BYTES:
            raise MemoryError
        time_us = m / 8 + sizes["baseN"] / 16 + 10.25 * width
        tflops = 2 * m * n * k / time_us / 1e6
        print(f"  [{m}x{k}x{n}] PTO ABt avg={time_us / 1e3:.3f} ms, {tflops:.2f} TFLOPS")
    return int(is_wrong)


if __name__ == "__main__":
    sys.exit(main())
