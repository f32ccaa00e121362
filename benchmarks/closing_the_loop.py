"""Find how much a few timed runs on a board improve `tune`'s answers. It takes about half an hour.

Each board is simulated and hidden. `confirm --runs` picks the runs, the board times them with noise, and
`calibrate` fits them. `tune` is then scored on other shapes, by the time that it loses to the best of up to
19 widths: before calibrating, after it, and when it is told every constant of the board. Some loss remains
even then, because `tune` changes a width only for 1%, and because each board has a mechanism that no fit has.

A near board's constants scatter as the plausible boards' do, and it has each open assumption with a chance of
one in three. A far board also has only the safe capacity of L2, and 60% to 80% of the memory's bandwidth.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from corpus import llm_gemms
from harness import parser_for, pool_for, report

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
SMALL_SHAPES = [l2sim.Gemm(m=m, n=1024, k=1024) for m in (256, 512, 768, 1024)]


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


def measure(preset: l2sim.Soc, board: l2sim.Soc, path: Path, seed: int, small: bool) -> float:
    """Writes the times, each a single noisy reading. Returns the seconds that the board would take."""
    shapes, runs = (SMALL_SHAPES[1:], 6) if small else (None, RUNS)
    l2sim.confirm(shapes, soc=preset, runs=runs, write_candidates=path, workers=1)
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


def close_the_loop(seed: int, far: bool, small: bool) -> Outcome:
    preset, board, name = hidden_board(seed, far)
    with TemporaryDirectory() as folder:
        seconds = measure(preset, board, path := Path(folder, "times.csv"), seed, small)
        timed = {row.gemm for row in read_measurements(path)}
        fitted = l2sim.calibrate(path, workers=1).soc
    # Up to 128 rows make one row of tiles, which every width walks alike.
    drawn = SMALL_SHAPES[:1] if small else llm_gemms(seed, 8 * SHAPES, 1.5e12)
    gemms = [gemm for gemm in drawn if gemm.is_plain and gemm.m > 128]
    others = [gemm for gemm in gemms if gemm not in timed][:SHAPES]
    usual = {key: preset.to_dict()[key] for mechanism in MECHANISMS.values() for key in mechanism}
    models = [preset, fitted, board.replace(**usual, family="", unsettled=())]
    by_model = zip(*(regrets(gemm, board, models) for gemm in others), strict=True)
    return Outcome(name, seconds, len(plausible_boards(fitted)), *map(list, by_model))


def summary_of(outcomes: list[Outcome]) -> dict[str, object]:
    cells: dict[str, object] = {"Boards": len(outcomes)}
    stages = {
        "before": "before calibrating",
        "after": "after calibrating",
        "informed": "if told every constant",
    }
    for stage, words in stages.items():
        losses = [loss for outcome in outcomes for loss in getattr(outcome, stage)]
        cells |= {f"Mean loss {words}": f"{fmean(losses):.2%}", f"Worst loss {words}": f"{max(losses):.1%}"}
    return cells | {
        "Boards on which the mean loss halves": sum(
            2 * fmean(outcome.after) <= fmean(outcome.before) > 0 for outcome in outcomes
        ),
        "Plausible boards left, on average": f"{fmean(outcome.plausible for outcome in outcomes):.0f}",
        "Most seconds of timing on a board": f"{max(outcome.seconds for outcome in outcomes):.0f}",
    }


def main(argv=None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("first_seed", nargs="?", type=int, default=100)
    parser.add_argument("boards", nargs="?", type=int, default=12, help="how many of each kind")
    options, columns = parser.parse_args(argv), {}
    seeds = range(options.first_seed, options.first_seed + (1 if options.small else options.boards))
    with pool_for(options) as pool:
        for kind in ("near",) if options.small else ("near", "far"):
            outcomes = []
            for outcome in pool.map(partial(close_the_loop, far=kind == "far", small=options.small), seeds):
                outcomes.append(outcome)
                before, after = fmean(outcome.before), fmean(outcome.after)
                print(f"{outcome.board}: {before:.2%} before, {after:.2%} after", flush=True)
            columns[f"{kind.capitalize()} boards"] = summary_of(outcomes)
    rows = [(title, *(cells[title] for cells in columns.values())) for title in columns["Near boards"]]
    command = f"closing_the_loop.py {options.first_seed} {options.boards}"
    report(options, "closing_the_loop", command, ("Result", *columns), rows)


if __name__ == "__main__":
    main()
