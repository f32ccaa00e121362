"""The analytic engine by hand, against the event engine, and its miss curve against separate runs."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from internals import NOT_IN_PACES, GemmCase, Model, costs_of, lower, totals_of
from support import ROUND_CHIP, small_cases

import l2sim
from l2sim import Gemm, InputError

MIB = 2**20
GEMM = Gemm(m=4096, n=8192, k=4096)  # strips of A are 1 MiB, and of B 2 MiB
# Misses cost time, and nothing else is in the way. A prime number of sets has no conflicts.
CHIP = ROUND_CHIP.replace(cores=8, miss_cycles=8, memory_bandwidth="8TB/s", l2_sets=8191, l2_ways=16)
corpus = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "corpus.py"))


def analytic(gemm=GEMM, soc=CHIP, schedule="n-group", **options):
    return l2sim.simulate(gemm, soc, schedule, engine="analytic", **options)


def test_one_tile_by_hand():
    # The first panel loads in 1536 cycles and its first step stages in 320; then 16 steps and a store.
    result = analytic(Gemm(m=128, n=256, k=1024), ROUND_CHIP)
    assert result.cycles == 1536 + 320 + 16 * 512 + 1024
    assert result.explanation.bounds_us == pytest.approx(
        {"cube": 8.192, "mte1": 5.12, "mte2": 6.144, "fixpipe": 1.024, "memory": 1.536}
    )


@pytest.mark.parametrize("load_bytes_per_cycle", [32, 256], ids=["load-bound", "cube-bound"])
@pytest.mark.parametrize("buffers", [1, 2, 3])
@pytest.mark.parametrize(
    "change", [{}, {"l0_buffers": 1}, {"accumulators": 2}, {"unit_flag": True}, {"sync_cycles": 40}], ids=str
)
def test_the_closed_form_of_a_core_follows_the_event_engine(load_bytes_per_cycle, buffers, change):
    """One core whose misses cost nothing, so that only its pipeline counts."""
    soc = ROUND_CHIP.replace(load_bytes_per_cycle=load_bytes_per_cycle, l1_size="4MiB", l0c_size="256KiB")
    gemm, kernel = Gemm(m=512, n=256, k=2048), l2sim.load_kernel(buffers=buffers, **change)
    # It is exact unless L0 has a single slot, when it overlaps a little too few steps.
    tolerance = 0 if min(buffers, kernel.l0_buffers) == 2 else 0.025
    exact = l2sim.simulate(gemm, soc, kernel=kernel)
    assert analytic(gemm, soc, kernel=kernel).cycles == pytest.approx(exact.cycles, rel=tolerance)


def test_a_ninth_tile_takes_a_whole_wave():
    eight, nine = (
        analytic(Gemm(m=128 * tiles, n=256, k=4096), ROUND_CHIP.replace(cores=8)) for tiles in (8, 9)
    )
    assert (eight.explanation.waves, nine.explanation.waves) == (1, 2)
    assert nine.time_us / eight.time_us == pytest.approx(2, rel=0.05)
    assert nine.explanation.terms_us["idle"] == pytest.approx(7 / 16 * nine.time_us, rel=0.05)


def test_traffic_is_compulsory_or_capacity():
    # Each of four bands reads all of A again, after 16 MiB of B, 32 of A and 16 of C have passed.
    result = analytic(soc=CHIP.replace(l2_ways=8, l2_sets=8191), schedule="n-group:width=8,zigzag=false")
    a, b = (result.explanation.operands[name] for name in "AB")
    assert (a.compulsory_bytes, a.capacity_bytes) == (32 * MIB, 96 * MIB)
    assert (b.compulsory_bytes, b.capacity_bytes) == (64 * MIB, 0)
    assert b.working_set_bytes == (16 + 1 + 0.5) * MIB
    assert result.explanation.wave_bytes == b.working_set_bytes
    assert result.memory_read_bytes == 192 * MIB


def test_it_sees_the_sawtooth_and_blames_waiting():
    def times(soc, engine):
        widths = (f"n-group:width={width}" for width in range(3, 13))
        return np.array([l2sim.simulate(gemm, soc, width, engine=engine).time_us for width in widths])

    gemm, soc = Gemm(m=4096, n=6144, k=4096), CHIP.replace(load_bytes_per_cycle=96, l2_ways=8, l2_sets=8191)
    exact = times(soc, "event")
    assert exact.max() / exact.min() > 1.1
    assert times(soc, "analytic") == pytest.approx(exact, rel=0.04)
    waits = [
        analytic(gemm, soc, "n-group:width=8", assume=name).explanation.terms_us["waiting"]
        for name in ("default", "no-wait")
    ]
    assert waits[0] > 0.1 * exact.min()
    assert waits[1] == 0


def assert_close(gemm, soc, schedule="n-group", **options):
    fast, exact = analytic(gemm, soc, schedule, **options), l2sim.simulate(gemm, soc, schedule, **options)
    assert fast.time_us == pytest.approx(exact.time_us, rel=0.05)
    assert fast.l2_read_hit_rate == pytest.approx(exact.l2_read_hit_rate, abs=0.015)
    assert fast.memory_write_bytes == pytest.approx(exact.memory_write_bytes, rel=0.05, abs=MIB)
    return fast


SMALL = Gemm(m=2048, n=2048, k=2048)
FEATURES = {
    "ragged": {"gemm": Gemm(m=1999, n=2111, k=1777)},
    "batch": {"gemm": SMALL.replace(batch=2)},
    "experts": {"gemm": Gemm(group_rows=[700, 0, 33, 1500], n=2048, k=2048)},
    "k-groups": {"gemm": Gemm(group_depths=[2700, 0, 1500], m=2048, n=2048)},
    "short rows": {"gemm": SMALL.replace(a_layout="km", b_layout="kn", dtype="int8")},
    "fractal": {
        "gemm": SMALL.replace(b_layout="nz"),
        "both": {"requests_in_flight": 20, "memory_latency": 300, "plain_copy_gain": 2},
    },
    "epilogue": {"gemm": SMALL.replace(bias=True, accumulate=True, out_dtype="fp32")},
    "fused weights": {"gemm": SMALL.replace(weights=2), "kernel": {"tile": "128x128x256"}},
    "split-K": {"kernel": {"split_k": 4}},
    "resident": {"kernel": {"resident": "a", "tile": "64x256x128"}, "schedule": "row-major"},
    "bypass": {"kernel": {"bypass": "b,c"}},
    "ShuffleK": {"kernel": {"shuffle_k": True}},
    "one buffer": {"kernel": {"buffers": 1}},
    "two accumulators": {"kernel": {"accumulators": 2, "tile": "128x128x256"}},
    "warm": {"start": "warm"},
    "rotating": {"start": "rotating"},
    "queued": {"schedule": "cutlass"},
    "pieces": {"schedule": "aswt", "gemm": Gemm(m=384, n=768, k=2048)},
    "capacity": {"l2_capacity": 0.0625, "schedule": "row-major"},
    "hashed": {"l2_capacity": 0.125, "assume": "hashed-index"},
    "no-wait": {"assume": "no-wait"},
    "slow memory": {"soc": {"memory_bandwidth": "50GB/s"}},
    "write around": {"soc": {"l2_write_policy": "around"}, "start": "warm"},
    "one load at a time": {"soc": {"loads_in_flight": 1}, "both": {"l2_latency_cycles": 200}},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_matters_as_it_does_to_the_event_engine(feature):
    options = dict(FEATURES[feature])
    soc = CHIP.replace(load_bytes_per_cycle=96, l2_bypass=True, **options.pop("both", {}))
    plain = analytic(SMALL, soc)
    options["kernel"] = l2sim.load_kernel(**options.get("kernel", {}))
    result = assert_close(options.pop("gemm", SMALL), soc.replace(**options.pop("soc", {})), **options)
    assert (result.time_us, result.operands) != (plain.time_us, plain.operands)


def test_running_ahead_costs_less_than_waiting_in_both_engines():
    gemm, soc = Gemm(m=2048, n=4096, k=4096), CHIP.replace(cores=16, miss_cycles=6)
    waiting, ahead = (
        [l2sim.simulate(gemm, soc, assume=name, engine=engine).time_us for engine in ("event", "analytic")]
        for name in ("default", "run-ahead")
    )
    assert max(ahead) < min(waiting)
    assert ahead[1] == pytest.approx(ahead[0], rel=0.1)


def test_a_miss_that_adds_only_latency_is_not_free():
    soc = ROUND_CHIP.replace(
        cores=4, memory_latency=4000, load_bytes_per_cycle=1024, memory_bandwidth="99TB/s"
    )
    gemm = Gemm(m=512, n=1024, k=2048)
    assert analytic(gemm, soc).time_us == pytest.approx(l2sim.simulate(gemm, soc).time_us, rel=0.15)
    assert analytic(gemm, soc).time_us > 1.2 * analytic(gemm, soc, start="warm").time_us


NARROW = {"tile": "256x128x256"}
# On unmodified chips: a problem, a chip and the kernel's settings.
MECHANISMS = {
    "tiles of C are half a line wide": (Gemm(m=2560, n=768, k=4096), "910B4", NARROW),
    "a quick tile fetches for slow ones": (
        Gemm(m=775, n=8, k=4096, b_layout="kn"),
        "910B1",
        {"tile": "128x256x128"},
    ),
    "unaligned neighbours fetch side by side": (
        Gemm(m=6, n=2112, k=4096, b_layout="kn", dtype="int8"),
        "910B4",
        {},
    ),
    "tiles within one line queue as separate panels": (
        Gemm(m=8, n=16384, k=1024, b_layout="kn"),
        "910B1",
        NARROW,
    ),
    "a tile of one panel takes an earlier tile's slot": (
        Gemm(m=2, n=65536, k=256, dtype="int8"),
        "910B2",
        NARROW,
    ),
    "ShuffleK's cores go round K at the pace of their misses": (
        Gemm(m=2048, n=3072, k=8192, b_layout="nz"),
        "910B1",
        NARROW | {"shuffle_k": True},
    ),
}


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_each_mechanism_of_a_real_chip_follows_the_event_engine(mechanism):
    gemm, soc, kernel_settings = MECHANISMS[mechanism]
    assert_close(gemm, soc, "row-major", kernel=l2sim.load_kernel("catlass", **kernel_settings))


def test_three_unaligned_neighbours_all_wait_for_the_first():
    gemm, kernel = Gemm(m=128, n=768, k=4096, b_layout="kn", dtype="int8"), "catlass-preload"
    exact = l2sim.simulate(gemm, "910B3", kernel=kernel)
    assert analytic(gemm, "910B3", kernel=kernel).time_us == pytest.approx(exact.time_us, rel=0.1)


def test_a_slow_mte1_stages_the_next_tile_during_a_store():
    gemm, kernel = Gemm(m=1, n=65536, k=256, b_layout="nz"), l2sim.load_kernel("triton", tile="128x128x256")
    options = {"kernel": kernel, "start": "warm"}
    exact = l2sim.simulate(gemm, "910B3", **options)
    assert analytic(gemm, "910B3", **options).time_us == pytest.approx(exact.time_us, rel=0.1)


def test_cores_that_are_level_under_shuffle_k_do_not_leave_a_fetch_to_one_another():
    # Two waves read each strip of A, and L2 holds less than one wave.
    kernel = l2sim.load_kernel("catlass-preload", **NARROW)
    result = analytic(Gemm(m=4096, n=6144, k=53248, b_layout="nz"), "910_9392", "row-major", kernel=kernel)
    assert result.operands["A"].memory_read_bytes == pytest.approx(2 * 4096 * 53248 * 2, rel=0.01)


def test_conflicts_in_the_sets_are_seen_and_the_block_cache_hands_over():
    # With 2,048 sets and a pitch of 32 lines, a strip of B puts 64 lines in each of 64 sets.
    gemm, schedule = Gemm(m=2048, n=8192, k=4096, b_layout="kn"), "n-group:width=4"
    crowded, even = (CHIP.replace(l2_sets=sets, l2_ways=16) for sets in (2048, 2039))
    fast = [assert_close(gemm, soc, schedule) for soc in (crowded, even)]
    assert fast[0].memory_read_bytes > 1.5 * fast[1].memory_read_bytes
    handed, kept = (l2sim.simulate(gemm, soc, schedule, cache="block") for soc in (crowded, even))
    assert (handed.cache, kept.cache) == ("line", "block")
    assert "which sets of L2" in handed.notes[-1]


@given(small_cases())
def test_any_case_is_explained_and_moves_the_same_bytes(case):
    fast, exact = l2sim.simulate(**case, engine="analytic"), l2sim.simulate(**case)
    assert fast.operands.keys() == exact.operands.keys()
    for ours, theirs in zip(fast.operands.values(), exact.operands.values(), strict=True):
        assert (ours.read_bytes, ours.written_bytes) == (theirs.read_bytes, theirs.written_bytes)
    explanation = json.loads(json.dumps(fast.to_dict(), allow_nan=False))["explanation"]
    assert sum(explanation["terms_us"].values()) == pytest.approx(fast.time_us)
    assert min(explanation["terms_us"].values()) > -1e-3
    assert max(fast.pipe_ratios.values()) <= 1 + 1e-9
    assert max(explanation["bounds_us"].values()) <= fast.time_us * 1.01
    model = Model("analytic", start=case["start"])
    same = GemmCase.of(case["gemm"], case["soc"], case["schedule"], case["kernel"])
    assert model.estimate_us(same) == fast.time_us
    assert model.totals(same) == totals_of(fast)


def test_a_slice_of_the_corpus():
    errors = []
    for _, case in corpus["cases"](seed=11, count=33, max_flops=1.5e11):
        line = l2sim.simulate(**case)
        fast = (l2sim.simulate(**case, engine="analytic"), l2sim.simulate(**case, cache="block"))
        errors.append(
            [(run.time_us / line.time_us - 1, run.l2_read_hit_rate - line.l2_read_hit_rate) for run in fast]
        )
    assert (np.abs(errors).mean(axis=0) < [(0.05, 0.015), (0.02, 0.01)]).all()


def test_one_core_with_all_the_work_outgrows_the_first_levels():
    def lopsided(tiles_m, tiles_n):
        return [[(m, n) for m in range(tiles_m) for n in range(tiles_n)], []]

    assert assert_close(SMALL, CHIP, lopsided).explanation.waves == 128


def test_paces_are_shared_only_between_chips_with_the_same_costs():
    changes = {
        "name": "x",
        "launch_us": 1,
        "core_launch_us": 1,
        "l2_size_bytes": 8 * MIB,
        "l2_ways": 2,
        "l2_index": "hashed",
    }
    changes |= {"l2_capacity": 0.5, "l2_merging": "no-wait", "cores": 3}
    changes |= {"memory_bandwidth_bytes_per_s": 1e11, "other_memory_bandwidth_bytes_per_s": 2e11}
    changes |= {"l2_partitions": 2, "l2_placement": "copy", "partition_bandwidth_bytes_per_s": 1e11}
    assert {*changes, "origins"} == set(NOT_IN_PACES)
    soc = l2sim.load_soc()
    phase = lower(GemmCase.of(SMALL, soc, "n-group", "pto").plan, soc).phases[0]
    for ours, theirs in zip(costs_of(phase, soc, 8), costs_of(phase, soc.replace(**changes), 8), strict=True):
        assert np.all(ours == theirs)
    assert analytic(soc=CHIP.replace(miss_cycles=40)).time_us > analytic().time_us


def test_what_is_not_modelled_is_said():
    assert "assumes LRU" in analytic(SMALL, CHIP.replace(l2_replacement="random")).notes[-1]
    with pytest.raises(InputError, match="limit of"):
        analytic(Gemm(m=2**16, n=2**15, k=2**16), ROUND_CHIP.replace(cube_overhead_cycles=1e6, macs_fp16=1))


@pytest.mark.parametrize("schedule", ["n-group:width=6", "row-major", "diagonal"])
@pytest.mark.parametrize("start", ["cold", "warm"])
def test_miss_curve_equals_separate_runs(schedule, start):
    chips = [CHIP.replace(l2_sets=sets, l2_ways=16) for sets in (1021, 3571, 6143, 12289, 24571)]
    curve = l2sim.miss_curve(GEMM, CHIP, schedule, sizes=[soc.l2_size_bytes for soc in chips], start=start)
    for place, soc in enumerate(chips):
        for engine, tolerance in (("analytic", 0.002), ("event", 0.03)):
            result = l2sim.simulate(GEMM, soc, schedule, engine=engine, start=start)
            missed = {name: 1 - result.operands[name].read_hit_rate for name in "AB"}
            assert {name: curve.miss_ratios[name][place] for name in "AB"} == pytest.approx(
                missed, abs=tolerance
            )
            assert curve.miss_ratios["all"][place] == pytest.approx(
                1 - result.l2_read_hit_rate, abs=tolerance
            )


def test_miss_curve_falls_to_the_compulsory_traffic():
    curve = l2sim.miss_curve(GEMM, CHIP, "row-major")
    assert CHIP.l2_size_bytes in curve.sizes_bytes
    traffic = curve.to_frame()["memory_read_bytes.all"]
    assert traffic.is_monotonic_decreasing
    assert traffic.iloc[-1] == 96 * MIB < traffic.iloc[0] / 10
    assert json.loads(json.dumps(curve.to_dict()))["miss_ratios"].keys() == {"A", "B", "all"}


@pytest.mark.parametrize("sizes", [[], [0], ["many"], [float("nan")], [MIB] * 5000])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(InputError, match="sizes"):
        l2sim.miss_curve(GEMM, sizes=sizes)


def test_the_command_explains(cli):
    text = cli.text("simulate -m 2048 -n 2048 -k 2048 --engine analytic --verbose")
    assert all(words in text for words in ("compulsory reads", "working set", "waiting", "if it ran alone"))


def test_a_preloading_pipe_is_never_more_than_busy():
    gemm = Gemm(m=512, n=4096, k=14336, dtype="bf16")
    result = l2sim.simulate(gemm, schedule="triton", kernel="catlass-preload", engine="analytic")
    assert 0.9 < result.pipe_ratios["mte2"] <= 1


def test_the_engines_agree_on_a_warm_weight_that_just_overflows_l2():
    gemm, how = (
        Gemm(m=1, n=16032, k=8192, dtype="bf16"),
        {"schedule": "matmulv3", "kernel": "ascendc", "start": "warm"},
    )
    line_us = l2sim.simulate(gemm, **how).time_us
    for quicker in ({"cache": "block"}, {"engine": "analytic"}):
        assert l2sim.simulate(gemm, **how, **quicker).time_us == pytest.approx(line_us, rel=0.02)


def test_the_miss_curve_agrees_with_the_engine_in_an_l2_that_is_smaller_than_a_wave():
    gemm, soc = Gemm(m=4096, n=8192, k=8192), l2sim.load_soc("910B4", l2_size="8MiB")
    (read_bytes,) = l2sim.miss_curve(gemm, "910B4", "row-major", sizes=["8MiB"]).memory_read_bytes["all"]
    assert read_bytes == pytest.approx(
        l2sim.simulate(gemm, soc, "row-major", cache="block").memory_read_bytes, rel=0.01
    )
