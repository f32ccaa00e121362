"""The vector cores as a pipe: a user's own kernel, split-K's reduction and a fused epilogue."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import DEFAULT_KERNEL, GemmCase, case_for
from support import ROUND_CHIP, SCHEDULES, TASK_SCHEDULES, assert_logs_agree, small_cases

import l2sim
from l2sim import Compute, Gemm, InputError, Read, TiledKernel, Write

KIB = 1024
# Loads take 8 cycles for each KiB, stores 16, and a pass of the two vector cores 2.
CHIP = ROUND_CHIP.replace(
    memory_bandwidth="1000TB/s", vector_pass_bytes_per_cycle=256, vector_step_cycles=0, vector_launch_us=0
)


def cycles_of(item, items=1, soc=CHIP, **options):
    return l2sim.simulate(TiledKernel(1, items, item, **options), soc).cycles


def test_items_may_use_different_units():
    def either(m, n):
        return [Read(n * KIB, KIB), Compute(macs=100 * 4096) if n else Compute(vector_bytes=50 * KIB)]

    # Each unit loads for 8 cycles and works for 100, and on one core they do so side by side.
    assert cycles_of(either, 2, CHIP.replace(cores=1)) < 1.2 * cycles_of(either, 1)


def test_the_vector_cores_wait_for_the_cubes_store():
    def fused(m, n):
        yield from (Read(0, KIB), Compute(macs=100 * 4096), Write(4 * KIB, 2 * KIB))
        yield from (Read(4 * KIB, 2 * KIB), Compute(vector_bytes=10 * KIB), Write(8 * KIB, KIB))

    chain = 8 + 100 + 32 + 16 + 20 + 16
    assert cycles_of(fused) == chain
    # Further items overlap, so each adds only the time of the busiest pipe.
    assert cycles_of(fused, items=3) == chain + 2 * 100
    assert cycles_of(fused, soc=CHIP.replace(vector_step_cycles=7)) == chain + 7
    assert cycles_of(fused, soc=CHIP.replace(vectors_per_core=1)) == chain + 20


def test_loads_run_ahead_as_far_as_the_buffers_allow():
    def steps(m, n):
        for step in range(4):
            yield from (Read(step * 8 * KIB, 8 * KIB), Compute(macs=100 * 4096))

    assert cycles_of(steps, buffers=1) == 4 * (64 + 100)
    assert cycles_of(steps, buffers=2) == 64 + 4 * 100


def test_a_stream_with_compute_is_no_faster_than_the_cube():
    stream = [Read(0, KIB), Compute(macs=500 * 4096), Write(KIB, KIB)]
    result = l2sim.replay([stream, [], stream], CHIP.replace(cores=3))
    assert (result.cycles, result.flops) == (8 + 500 + 16, 2 * 2 * 500 * 4096)
    assert [core.core for core in result.cores] == [0, 2]


def test_an_epilogue_follows_the_last_tile_and_goes_through_a_workspace():
    gemm, soc = Gemm(m=128, n=256, k=256), CHIP.replace(vector_launch_us=0.5)
    plain, fused = (
        l2sim.simulate(gemm, soc, kernel=l2sim.load_kernel(epilogue_passes=count)) for count in (0, 3)
    )
    sums_kib = 128 * 256 * 4 // KIB
    assert fused.cycles - plain.cycles == sums_kib * (16 + 8 + 3 * 2)
    assert fused.time_us - fused.cycles / 1000 == pytest.approx(2 * 0.5)
    workspace = fused.operands["workspace"]
    assert (workspace.read_bytes, workspace.written_bytes) == (sums_kib * KIB, sums_kib * KIB)
    assert (workspace.memory_read_bytes, fused.operands["C"].written_bytes) == (0, 128 * 256 * 2)


def test_a_slow_epilogue_holds_up_the_cube():
    result = l2sim.simulate(Gemm(m=1280, n=256, k=256), CHIP, kernel=l2sim.load_kernel(epilogue_passes=100))
    assert result.bottleneck == "vector"
    assert result.cores[0].vector_us == pytest.approx(10 * 128 * 100 * 2 / 1000)
    assert result.cores[0].fixpipe_us == pytest.approx(10 * 128 * 16 / 1000)


def test_split_k_is_added_up_on_the_vector_cores():
    gemm, kernel = Gemm(m=128, n=256, k=1024), l2sim.load_kernel(split_k=4)
    free = l2sim.simulate(gemm, CHIP.replace(vector_pass_bytes_per_cycle=None), kernel=kernel)
    timed, estimated = (
        l2sim.simulate(gemm, CHIP, kernel=kernel, engine=name) for name in ("event", "analytic")
    )
    # Each addition but the last is hidden behind the next load.
    assert timed.cycles - free.cycles == pytest.approx(128 * 2, abs=0.1)
    assert estimated.cycles == pytest.approx(timed.cycles, rel=0.01)
    assert timed.cores[0].vector_us == pytest.approx(4 * 128 * 2 / 1000)
    assert timed.operands == free.operands
    assert "vector" not in free.pipe_ratios


@settings(max_examples=settings().max_examples // 3)
@given(small_cases(), st.integers(1, 40))
def test_the_engines_agree_on_an_epilogue(drawn, passes):
    kernel = drawn["kernel"].replace(epilogue_passes=passes)
    assert_logs_agree(
        GemmCase.of(drawn["gemm"], drawn["soc"], drawn["schedule"], kernel), drawn["start"], "line"
    )


def uneven(m, n):
    if (m + n) % 4 == 3:
        return
    for step in range(1 + (3 * m + n) % 4):
        yield Read(700 * (n + step), 300, rows=3, pitch_bytes=900, operand="x")
        yield Compute(macs=50_000 * (1 + m))
    yield Write(2**20 + 1000 * n, 1000, operand="sums")
    yield from (Read(2**20 + 1000 * n, 1000, operand="sums"), Compute(vector_bytes=9000 * (1 + n)))
    yield Write(2**21 + 512 * (8 * m + n), 512, operand="y")


@settings(max_examples=settings().max_examples // 2)
@given(
    st.integers(1, 6), st.integers(1, 7), st.integers(1, 5), st.one_of(*SCHEDULES.values(), TASK_SCHEDULES)
)
def test_every_schedule_runs_each_item_once_on_both_engines(tiles_m, tiles_n, cores, schedule):
    kernel, soc = TiledKernel(tiles_m, tiles_n, uneven), l2sim.load_soc(cores=cores, l2_sets=3, l2_ways=4)
    expected = [(m, n) for m in range(tiles_m) for n in range(tiles_n) if (m + n) % 4 != 3]
    taken = Counter((m, n) for core in l2sim.order(kernel, soc, schedule).cores for _, m, n in core)
    assert taken == Counter(expected)
    assert l2sim.simulate(kernel, soc, schedule).operands["y"].written_bytes == 512 * len(expected)
    assert_logs_agree(case_for(kernel, soc, schedule, DEFAULT_KERNEL), "warm", "line")


def test_tune_ports_the_swizzle_to_a_kernel_that_is_no_gemm(tmp_path):
    def distances(m, n):
        yield from (
            Read(m * 4 * KIB, 4 * KIB, operand="x"),
            Read(2**20 + n * 64 * KIB, 64 * KIB, operand="y"),
        )
        yield from (Compute(vector_bytes=KIB), Write(2**24 + (m * 16 + n) * 512, 512, operand="d"))

    kernel = TiledKernel(12, 16, distances)
    soc = l2sim.load_soc(cores=4, l2_size="384KiB", memory_bandwidth="50GB/s")
    ranking = l2sim.tune(kernel, soc, "n-group", schedule="row-major", workers=1)
    assert ranking.recommended.width <= 4
    assert ranking.gain > 0.5
    assert ranking.recipe.width == 4  # 0.7 x 384 KiB holds four of y's strips
    best = l2sim.simulate(kernel, soc, ranking.recommended.schedule)
    assert best.time_us == ranking.recommended.time_us
    assert best.operands["y"].memory_read_bytes < 1.2 * 16 * 64 * KIB
    assert "distances" in l2sim.plot(best, "cores").get_title("left")
    l2sim.trace(best, tmp_path / "trace.json")
    names = Counter(
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    )
    assert (names["mte_gm_ub"], names["passes"], names["mte_ub_gm"], names["mad"]) == (384, 192, 192, 0)


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (lambda m, n: [1 / n], r"item \(0, 0\) failed: ZeroDivisionError"),
        (lambda m, n: ["read"], "must give Read, Compute and Write"),
        (lambda m, n: None, "no item reads or writes"),
        (lambda m, n: [Compute(macs=1, vector_bytes=1)], "either macs or vector_bytes"),
    ],
)
def test_a_bad_item_is_named(item, words):
    with pytest.raises(InputError, match=words):
        TiledKernel(1, 2, item)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kernel": "pto"}, "is its own"),
        ({"start": "cold-weights"}, "names no weights"),
        ({"schedule": "sawtooth"}, "only attention"),
        ({"engine": "analytic"}, "only single GEMMs"),
        ({"soc": "H100"}, "needs vector cores"),
    ],
)
def test_what_an_own_kernel_cannot_have_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        l2sim.simulate(TiledKernel(2, 2, uneven), **options)
