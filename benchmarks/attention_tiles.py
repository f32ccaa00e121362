"""Time the search of attention's tiles, and measure what it loses to an exhaustive search.

The exhaustive search simulates every distinct tile that fits in every usual order, with and without a
sawtooth. It names each value in `vary`, so no tile is skipped as pointless.
"""

import time

from harness import parser_for, report

import l2sim
from l2sim import Attention
from l2sim.running import Model
from l2sim.workloads import case_for

EVERY_VALUE = {
    "tile_m": [16, 32, 64, 128, 256, 512],
    "kv_step": [128, 256, 512, 1024],
    "kv_splits": [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24],
}
LATENT = "latent=true,head_dim=576,value_dim=512"
# Each case has a name, the attention, the chip and the size of L2. A small L2 makes the order matter.
CASES = (
    ("causal prefill", "heads=8,length=1024,causal=true,kernel=catlass", "910B2", "12MiB"),
    ("GQA prefill", "heads=8,kv_heads=2,length=1536,causal=true", "910B2", "48MiB"),
    ("one long head", "heads=1,length=3072,kernel=pto", "910B4", "96MiB"),
    ("window", "heads=6,length=2048,window=256,kernel=tilelang", "910B4", "12MiB"),
    ("prefill on the 950", "heads=6,length=1280,causal=true", "950PR_9589", "12MiB"),
    ("paged decode", "heads=16,kv_heads=4,batch=3,length=1,kv_length=4096,page_size=128", "910B2", "192MiB"),
    ("unequal decode", "heads=8,kv_heads=2,length=1,kv_length=9000+300+2000,kv_dtype=int8", "910B4", "96MiB"),
    ("MLA decode", f"heads=64,batch=2,length=1,kv_length=4096,{LATENT},kernel=catlass", "910B2", "192MiB"),
)
TIMED = (
    "heads=32,kv_heads=8,length=4096,causal=true",
    "heads=32,kv_heads=8,batch=16,length=1,kv_length=4096,page_size=128",
)
SMALL = "heads=1,length=32,kernel=pto"


def every_time_us(work, soc):
    start, model = case_for(work, soc).spelt_out(), Model(cache="block")
    vary = {axis: [start.tile_settings[axis], *values] for axis, values in EVERY_VALUE.items()}
    ordered = [case for tiled in start.tilings(vary).cases for case in tiled.candidates(None)]
    cases = [*ordered, *(refined for case in ordered for refined in case.refinements(None))]
    return [model.run(case.on(soc)).time_us for case in cases]


def quality(options) -> None:
    rows, losses = [], []
    for name, text, chip, l2_size in [("small", SMALL, "910B2", "12MiB")] if options.small else CASES:
        work, soc = Attention.parse(text), l2sim.load_soc(chip, l2_size=l2_size)
        ranking, times_us = l2sim.tune_tiles(work, soc), every_time_us(work, soc)
        losses.append(
            [run.time_us / min(times_us) - 1 for run in (ranking.candidates[0], ranking.recommended)]
        )
        counts = f"{len(times_us):,}", len(ranking.candidates)
        rows.append((name, chip, *counts, *(f"{loss:.2%}" for loss in losses[-1])))
    means = (f"{sum(column) / len(column):.2%}" for column in zip(*losses, strict=True))
    headers = (
        "Attention",
        "Chip",
        "Combinations",
        "Simulated",
        "Loss of the fastest found",
        "Loss of the answer",
    )
    rows.append(("mean", "", "", "", *means))
    report(options, "attention_tiles_quality", "attention_tiles.py", headers, rows)


def speed(options) -> None:
    l2sim.simulate(Attention.parse(SMALL), cache="block")  # compiles the engine
    rows = []
    for text in [SMALL] if options.small else TIMED:
        wall, cpu = time.perf_counter(), time.process_time()
        ranking = l2sim.tune_tiles(Attention.parse(text))
        seconds = f"{time.perf_counter() - wall:.1f}", f"{time.process_time() - cpu:.1f}"
        rows.append((f"`{text}`", *seconds, len(ranking.candidates)))
    headers = "`tune --tiles --attention`", "Seconds", "CPU seconds", "Candidates"
    report(options, "attention_tiles_speed", "attention_tiles.py", headers, rows, timed=True)


def main(argv=None) -> None:
    options = parser_for(__doc__).parse_args(argv)
    speed(options)
    quality(options)


if __name__ == "__main__":
    main()
