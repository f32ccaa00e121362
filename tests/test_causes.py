"""The sentence on where a gain comes from, on chips that are built so that only one cause is possible."""

import internals
import pytest
from internals import format_bytes
from support import ROUND_CHIP

import l2sim
from l2sim import Gemm

# Four cores at 1 GHz, on which misses cost nothing. It belongs to no family, so it is the only board.
IDEAL = ROUND_CHIP.replace(
    cores=4,
    family="",
    l2_index="hashed",
    memory_bandwidth="1000TB/s",
    load_bytes_per_cycle=1024,
    unsettled=[],
)
SLOW_MISSES = IDEAL.replace(memory_latency=4000, loads_in_flight=1)
ENGINES = ["analytic", "event"]


def tiles(gemm, soc, engine, tile, **vary):
    """Search only the axes in `vary`, from a CATLASS kernel with this tile."""
    kernel = l2sim.load_kernel("catlass", tile=tile)
    pinned = {axis: [getattr(kernel, axis)] for axis in ("tile_m", "tile_n", "tile_k", "split_k")}
    options = {"schedule": "row-major", "kernel": kernel, "vary": pinned | vary, "engine": engine}
    return l2sim.tune_tiles(gemm, soc, ["row-major"], workers=1, **options)


def orders(gemm, soc, engine, baseline, other):
    return l2sim.tune(gemm, soc, [other], schedule=baseline, engine=engine, workers=1)


@pytest.mark.parametrize("engine", ENGINES)
def test_fewer_bytes_from_memory(engine):
    # B's 8 MiB do not fit L2, so row-major order reads it for each row of tiles. A band of two strips fits.
    soc = IDEAL.replace(l2_size="3MiB", memory_bandwidth="50GB/s")
    ranking = orders(Gemm(m=512, n=4096, k=1024), soc, engine, "row-major", "n-group:width=2")
    new, old = (format_bytes(run.result.memory_read_bytes) for run in (ranking.recommended, ranking.baseline))
    assert ranking.cause == f"The gain comes from reading fewer bytes from memory ({new} instead of {old})."


@pytest.mark.parametrize("engine", ENGINES)
def test_less_waiting_where_both_orders_read_the_same_bytes(engine):
    gemm = Gemm(m=512, n=1024, k=2048)
    ranking = orders(gemm, SLOW_MISSES, engine, "n-group:width=1", "n-group:width=3")
    assert ranking.recommended.result.memory_read_bytes == ranking.baseline.result.memory_read_bytes
    assert ranking.cause.startswith("The gain comes from less waiting for lines that another core")
    unwaiting = SLOW_MISSES.replace(l2_merging="no-wait")
    assert "waiting" not in orders(gemm, unwaiting, engine, "n-group:width=1", "n-group:width=3").cause


@pytest.mark.parametrize("engine", ENGINES)
def test_a_fuller_last_wave(engine):
    # Five tiles on four cores take two waves. ASWT cuts the fifth into four.
    ranking = orders(Gemm(m=640, n=256, k=4096), IDEAL, engine, "row-major", "aswt")
    assert ranking.cause.startswith(
        "The gain comes from sharing the tiles more evenly among the cores (the average core idles for 0."
    )


def test_a_winner_that_reads_more_says_why_it_still_wins():
    # L2 holds no strip, so the pieces of the fifth tile each read their own from memory.
    soc = IDEAL.replace(l2_bypass=True)
    kernel = l2sim.load_kernel(bypass="a,b")
    ranking = l2sim.tune(Gemm(m=640, n=256, k=4096), soc, ["aswt"], schedule="row-major", kernel=kernel)
    assert ranking.recommended.result.memory_read_bytes > ranking.baseline.result.memory_read_bytes
    assert "sharing the tiles more evenly" in ranking.cause
    assert "The recommended kernel reads more from memory (" in ranking.cause
    assert ranking.cause.endswith("those reads overlap other work and add almost no time.")


@pytest.mark.parametrize("soc", [IDEAL, SLOW_MISSES])
@pytest.mark.parametrize("engine", ENGINES)
def test_split_k_is_the_cause_even_though_it_also_shares_out_the_misses(engine, soc):
    ranking = tiles(Gemm(m=128, n=256, k=16384), soc, engine, "128x256x256", split_k=[1, 4])
    assert ranking.cause == "The gain comes from splitting K into 4 slices (4 cores have work instead of 1)."


@pytest.mark.parametrize("engine", ENGINES)
def test_fewer_bytes_loaded_from_l2(engine):
    # 32 tiles load 64 + 256 rows of 2 KiB each, and 16 tiles load 128 + 256.
    soc = IDEAL.replace(load_bytes_per_cycle=16)
    ranking = tiles(Gemm(m=512, n=1024, k=1024), soc, engine, "64x256x256", tile_m=[64, 128])
    assert ranking.cause == "The gain comes from loading fewer bytes from L2 (12 MiB instead of 20 MiB)."


@pytest.mark.parametrize("engine", ENGINES)
def test_less_padding(engine):
    # The cube rounds 24 rows up to 32, and takes 48 as they are.
    soc = IDEAL.replace(macs_fp16=256)
    ranking = tiles(Gemm(m=192, n=256, k=1024), soc, engine, "24x256x256", tile_m=[24, 48])
    assert ranking.cause == "The gain comes from less padding (0% of the cube's work instead of 25%)."


def test_less_widening():
    soc = IDEAL.replace(vector_pass_bytes_per_cycle=8)
    gemm = Gemm(m=1024, n=128, k=1024, dtype="w8a16")
    ranking = tiles(gemm, soc, "analytic", "128x128x256", tile_m=[128, 256])
    assert ranking.cause.startswith("The gain comes from less work on the busiest vector cores (")


@pytest.mark.parametrize(
    ("rows", "changes", "bound"),
    [
        (1024, {"macs_fp16": 16}, "The time is bound by the cube, which is 100% busy."),
        (256, {"macs_fp16": 16}, "and only 2 of the 4 cores have work."),
        (1024, {"memory_bandwidth": "1GB/s"}, "reads 2.5 MiB from memory, and no order of these tiles can"),
        (1024, {"launch_us": 1000}, "Starting and ending the launch takes 1,000.0 of the"),
    ],
)
def test_keeping_the_baseline_names_what_bounds_the_time(rows, changes, bound):
    ranking = l2sim.tune(Gemm(m=rows, n=256, k=1024), IDEAL.replace(**changes), engine="analytic")
    assert ranking.keeps_baseline
    assert ranking.cause.startswith("Nothing that was tried is clearly faster. ")
    assert bound in ranking.cause


def test_a_gain_that_other_boards_do_not_bear_out_is_owned_up_to(monkeypatch):
    boards = [SLOW_MISSES, SLOW_MISSES.replace(memory_latency=0, l2_size="1MiB", memory_bandwidth="10GB/s")]
    monkeypatch.setattr(internals.chips, "plausible_boards", lambda soc: boards)
    ranking = orders(
        Gemm(m=512, n=1024, k=2048), SLOW_MISSES, "analytic", "n-group:width=1", "n-group:width=3"
    )
    assert ranking.keeps_baseline
    assert ranking.cause.startswith("Another candidate (--schedule n-group:width=3) is predicted to save ")


def test_attention_has_a_cause():
    # Under a causal mask the later tasks are longer, so dealing them out in turn loads the cores unevenly.
    work = l2sim.Attention(heads=2, length=2048, causal=True)
    ranking = l2sim.tune(work, IDEAL, ["ranges"], schedule="spmd:core_m=512", workers=1)
    assert ranking.cause.startswith("The gain comes from sharing the tiles more evenly among the cores (")


def test_the_cause_is_on_the_screen_and_in_json(cli, tmp_path):
    command = "tune -m 128 -n 512 -k 1024 --engine analytic"
    cause = cli.json(command)["cause"]
    assert cause.endswith(".")
    assert f"Cause {cause}" in " ".join(cli.text(command).split())
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("m,n,k\n128,512,1024\n")
    assert cli.json(f"tune --shapes {shapes} --engine analytic")["rows"][0]["cause"] == cause
