"""Does a minute on a board improve `tune`'s answers?

    python benchmarks/closing_the_loop.py [FIRST_SEED [BOARDS_OF_EACH_KIND]]

Each board is simulated and hidden. `confirm --runs` picks the runs, the board times them with noise,
`calibrate` fits them, and `tune` is judged on other shapes: before, after, and told every constant of
the board but not its mechanism. A near board is one such as the preset expects; a far one is not.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from corpus import llm_gemms

import l2sim
from l2sim.hardware import open_assumptions
from l2sim.hardware.plausible import plausible_boards
from l2sim.hardware.soc import assume
from l2sim.readers.measurements import read_measurements, write_measurements

CHIPS = ("910B2", "910B3", "910B4")
# No plausible board has one of these, and `calibrate` fits none.
MECHANISMS = {
    "pseudo-LRU": {"l2_replacement": "plru"},
    "two dies, a slow link": {"l2_partitions": 2, "partition_bandwidth": "1.5TB/s"},
    "writes fetch their line": {"l2_write_policy": "fetch"},
    "FIFO": {"l2_replacement": "fifo"},
}
ASSUMPTIONS = ("safe-capacity", "no-wait", "other-memory")
FAR_MEMORY = (0.6, 0.8)  # of the bandwidth, on a board that also has only the safe capacity of L2
RUNS, NOISE, SHAPES = 32, 0.02, 16
ROUNDS, FLUSH_BYTES = 21, 2**30  # as `confirm` has on a device
WIDTHS = (*range(1, 17), 20, 24, 32)


class Outcome(NamedTuple):
    board: str
    seconds: float
    plausible: int
    before: list[float]
    after: list[float]
    informed: list[float]


def hidden_board(seed: int, far: bool) -> tuple[l2sim.Soc, l2sim.Soc, str]:
    """The preset, the truth, and what sets it apart. Its constants scatter as the plausible boards' do."""
    draw, preset = np.random.default_rng(seed), l2sim.load_soc(CHIPS[seed % len(CHIPS)])
    held = [name for name in ASSUMPTIONS if draw.random() < 1 / 3 and name in open_assumptions(preset)]
    held = list(dict.fromkeys([*held, "safe-capacity"])) if far else held
    board = preset
    for name in held:
        board = assume(board, name)
    usual = [one.to_dict() for one in plausible_boards(preset.replace(unsettled=()))]
    changes = {"clock": preset.clock_hz * draw.normal(1, 0.03)}
    for key, value in board.to_dict().items():
        if key != "other_memory_bandwidth" and len({chip[key] for chip in usual}) > 1:
            changes[key] = value * np.exp(
                draw.normal(0, np.std([chip[key] / usual[0][key] for chip in usual]))
            )
    if far:
        changes["memory_bandwidth"] = preset.memory_bandwidth_bytes_per_s * draw.uniform(*FAR_MEMORY)
        held.append(f"memory at {changes['memory_bandwidth'] / preset.memory_bandwidth_bytes_per_s:.0%}")
    mechanism = list(MECHANISMS)[seed % len(MECHANISMS)]
    return (
        preset,
        board.replace(**changes, **MECHANISMS[mechanism]),
        ", ".join([preset.name, *held, mechanism]),
    )


def measure(preset: l2sim.Soc, board: l2sim.Soc, path: Path, seed: int) -> float:
    """Writes the times, each a single noisy reading. Returns the seconds that the board would take."""
    l2sim.confirm(soc=preset, runs=RUNS, write_candidates=path, workers=1)
    rows, draw = read_measurements(path), np.random.default_rng([seed, 1])
    times_us = [l2sim.simulate(row.gemm, board, row.schedule).time_us * draw.normal(1, NOISE) for row in rows]
    write_measurements(path, [replace(row, time_us=us) for row, us in zip(rows, times_us, strict=True)])
    return ROUNDS * sum(us / 1e6 + FLUSH_BYTES / board.memory_bandwidth_bytes_per_s for us in times_us)


def regrets(gemm: l2sim.Gemm, board: l2sim.Soc, models: list[l2sim.Soc]) -> list[float]:
    answers = [l2sim.tune(gemm, soc, workers=1).recommended for soc in models]
    kernel = answers[0].kernel
    widths = [f"n-group:width={width}" for width in WIDTHS if (width - 1) * kernel.tile_n < gemm.n]
    times_us = {
        schedule: l2sim.simulate(gemm, board, schedule, kernel=kernel).time_us
        for schedule in {*widths, *(answer.schedule for answer in answers)}
    }
    return [times_us[answer.schedule] / min(times_us.values()) - 1 for answer in answers]


def close_the_loop(seed: int, far: bool) -> Outcome:
    preset, board, name = hidden_board(seed, far)
    with TemporaryDirectory() as folder:
        seconds = measure(preset, board, path := Path(folder, "times.csv"), seed)
        timed = {row.gemm for row in read_measurements(path)}
        fitted = l2sim.calibrate(path, workers=1).soc
    # Up to 128 rows make one row of tiles, which every width walks alike.
    gemms = [gemm for gemm in llm_gemms(seed, 8 * SHAPES, 1.5e12) if gemm.is_plain and gemm.m > 128]
    others = [gemm for gemm in gemms if gemm not in timed][:SHAPES]
    usual = {key: preset.to_dict()[key] for mechanism in MECHANISMS.values() for key in mechanism}
    models = [preset, fitted, board.replace(**usual, family="", unsettled=())]
    by_model = zip(*(regrets(gemm, board, models) for gemm in others), strict=True)
    return Outcome(name, seconds, len(plausible_boards(fitted)), *map(list, by_model))


def row_of(name: str, outcomes: list[Outcome]) -> str:
    each = (
        [regret for outcome in outcomes for regret in getattr(outcome, when)] for when in Outcome._fields[-3:]
    )
    figures = " | ".join(f"{fmean(regrets):.2%}, {max(regrets):.1%}" for regrets in each)
    seconds = max(outcome.seconds for outcome in outcomes)
    kept = fmean(outcome.plausible for outcome in outcomes)
    return f"| {name} | {seconds:.0f} s | {kept:.0f} | {figures} |"


def main(first_seed: int = 100, boards: int = 12) -> None:
    print("| Hidden board | Its time | Boards left | Regret before: mean, worst | After | Informed |")
    print("|---" * 6 + "|")
    with ProcessPoolExecutor() as pool:
        for kind in ("far", "near"):
            seeds, outcomes = range(first_seed, first_seed + boards), []
            for outcome in pool.map(close_the_loop, seeds, [kind == "far"] * boards):
                outcomes.append(outcome)
                print(row_of(outcome.board, [outcome]), flush=True)
            print(row_of(f"all {kind}", outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
