"""Time the capture of a Triton matmul and the pruning of its configs, and check the pruner's shortlists.

The targets, on two cores, are 2 s to capture and simulate 4096 cubed, and 10 s to prune 50 configs. Each
shortlist is checked by simulating every config on every plausible board. This needs Triton, but no device.
"""

import resource
import subprocess
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from itertools import product

from harness import ROOT, parser_for, report

import l2sim
from l2sim.hardware.plausible import plausible_boards

CHIP = "Ascend910B4"
TILES = (
    *((32, 32, 32), (64, 64, 64), (64, 128, 128), (128, 128, 64), (128, 128, 128), (128, 128, 256)),
    *((128, 256, 64), (128, 256, 128), (128, 256, 256), (256, 128, 256)),
)
GROUPS = (1, 2, 4, 8, 16)


def kernels():
    sys.path.append(str(ROOT / "tests" / "devices"))
    return import_module("autotuned_kernels")


def matmul(m, n, k, tiles=TILES, groups=GROUPS, persistent=False):
    """Return a launch: its kernel, its grid, its arguments, and the constants of each config."""
    tensors = {"a": l2sim.Tensor((m, k)), "b": l2sim.Tensor((k, n)), "c": l2sim.Tensor((m, n))}
    names = "BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M"
    configs = [dict(zip(names, (*tile, group), strict=True)) for tile, group in product(tiles, groups)]
    kernel = kernels().persistent_matmul if persistent else kernels().matmul
    grid = (l2sim.load_soc(CHIP).cores,) if persistent else kernels().tiles_of_c
    return kernel, grid, tensors | {"M": m, "N": n, "K": k}, configs


def attention(heads, length, causal):
    tensors = dict.fromkeys(("q", "k", "v", "out"), l2sim.Tensor((heads, length, 128)))
    arguments = tensors | {"LENGTH": length, "scale": 0.1, "DIM": 128, "CAUSAL": causal}
    sides = product((32, 64, 128, 256), (32, 64, 128, 256))
    configs = [{"BLOCK_M": rows, "BLOCK_N": keys} for rows, keys in sides if keys <= rows or not causal]
    return kernels().attention, lambda meta: (heads, length // meta["BLOCK_M"]), arguments, configs


def pruned(kernel, grid, arguments, configs, chip=CHIP):
    pruner, config_of = l2sim.triton_pruner(kernel, chip), import_module("triton").Config
    pruner["early_config_prune"](list(map(config_of, configs)), arguments, grid=grid)
    return pruner.shortlists[0]


def simulated(kernel, grid, arguments, configs):
    return l2sim.simulate(l2sim.from_triton(kernel, grid, **arguments, **configs[0]), CHIP)


def in_a_new_process(size):
    code = f"import autotuning as a; a.simulated(*a.matmul({size}, {size}, {size}, a.TILES[-2:], (4,)))"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "benchmarks", check=True)


def timed(work, *arguments):
    """Return the seconds that the work takes, by the clock and on the CPU."""

    def now():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime

    began = now()
    work(*arguments)
    return [f"{end - begin:.2f}" for begin, end in zip(began, now(), strict=True)]


def speeds(size, tiles, groups):
    simulated(*matmul(128, 128, 128))  # This loads Triton and the engine.
    plain, count = "One program for each tile", len(tiles) * len(groups)
    yield plain, "Start Python, capture and simulate", *timed(in_a_new_process, size)
    for persistent, kernel in enumerate((plain, "Persistent")):
        one = matmul(size, size, size, TILES[-2:], (4,), persistent)
        yield kernel, "Capture and simulate", *timed(simulated, *one)
        many = matmul(size, size, size, tiles, groups, persistent)
        yield kernel, f"Prune {count} configs", *timed(pruned, *many)


def checked(name, chip, launch):
    """Return a row that compares the launch's shortlist with the winner on each board."""
    kernel, grid, arguments, _ = launch
    verdicts = pruned(*launch, chip).verdicts
    judged = [each for each in verdicts if each.time_us]
    captures = [l2sim.from_triton(kernel, grid, **arguments, **each.config.kwargs) for each in judged]
    boards, missed = plausible_boards(l2sim.load_soc(chip)), 0
    for board in boards:
        times_us = [l2sim.simulate(capture, board, start="cold").time_us for capture in captures]
        missed += any(
            us == min(times_us) and not each.kept for each, us in zip(judged, times_us, strict=True)
        )
    return name, chip, len(verdicts), sum(each.kept for each in verdicts), len(boards), missed


def checks(small):
    if small:
        yield checked("256 x 512 x 256", CHIP, matmul(256, 512, 256, TILES[3:6], (1,)))
        return
    for chip, (m, n, k) in (
        (CHIP, (4096, 4096, 4096)),
        (CHIP, (1024, 7168, 8192)),
        (CHIP, (64, 7168, 2048)),
        ("Ascend910B2", (1000, 1000, 1000)),
        ("Ascend950PR_9599", (2048, 16384, 4096)),
    ):
        yield checked(f"{m} x {n} x {k}", chip, matmul(m, n, k, TILES[2:], (1, 4, 16)))
    yield checked("Causal attention, 16 heads of 2,048", CHIP, attention(16, 2048, True))
    yield checked("Attention, 8 heads of 1,024", "Ascend910B2", attention(8, 1024, False))


def main(argv=None):
    options, command = parser_for(__doc__).parse_args(argv), "autotuning.py"
    if find_spec("triton") is None:
        print("Triton is not installed, so there is nothing to time. Install l2sim with its extra triton.")
        return
    rows = speeds(256, TILES[3:5], (1, 4)) if options.small else speeds(4096, TILES, GROUPS)
    headers = ("Matmul of 4096 cubed", "Task", "Seconds", "CPU seconds")
    report(options, "autotuning_speed", command, headers, rows, timed=True)
    headers = ("Work", "Chip", "Configs", "Kept", "Boards", "Boards whose winner was dropped")
    report(options, "autotuning_shortlists", command, headers, checks(options.small))


if __name__ == "__main__":
    main()
