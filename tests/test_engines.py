"""The timing model: sums done by hand, and the two event engines against each other."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import TICKS_PER_CYCLE, GemmCase, StreamCase, Streams, policies
from support import ROUND_CHIP, assert_logs_agree, logged, logs_of, small_cases

import l2sim
from l2sim import Gemm, Read, Write

ENGINES = pytest.mark.parametrize("engine", ["event", "simpy"])
# These are the cycles of each step on ROUND_CHIP, with pto's tile.
LOAD_A, LOAD_B, STAGE, MULTIPLY, STORE = 512, 1024, 64 + 256, 512, 1024


@st.composite
def engine_cases(draw):
    """Draw a small case, with the timing settings and passes that only the event engines follow exactly."""
    case = draw(small_cases(general=draw(st.booleans())))
    case["soc"] = case["soc"].replace(
        jitter=draw(st.sampled_from([0, 0.05, 0.9])),
        seed=draw(st.sampled_from([0, 1, 2**31])),
        l2_latency_cycles=draw(st.sampled_from([0, 160, 5000])),
        miss_cycles=draw(st.sampled_from([0, 0, 7.3, 200])),
        memory_latency=draw(st.sampled_from([0, 171])),
        l2_bandwidth=draw(st.sampled_from([None, "90GB/s", "5TB/s"])),
        conflict_pitch=draw(st.sampled_from([0, 64, 256])),
        unit_flag_overlap=draw(st.sampled_from([0, 0.4, 1])),
    )
    changes = [{}, {}, {}, {"separate": "partial-sums"}, {"separate": "bias"}, {"offsets": (32, 64, 96)}]
    case["kernel"] = case["kernel"].replace(**draw(st.sampled_from(changes)))
    return case


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples)
@given(engine_cases(), st.sampled_from(["line", "block"]))
def test_engines_agree_exactly(case, cache):
    compiled, reference = (
        l2sim.simulate(**case, cache=cache, engine=engine) for engine in ("event", "simpy")
    )
    assert compiled == replace(reference, engine="event")


@pytest.mark.slow
@given(engine_cases(), st.sampled_from(["line", "block"]))
def test_engines_log_the_same_transfers_and_steps(case, cache):
    """The block cache is run even where `simulate` would hand over to the line cache."""
    start = case.pop("start")
    assert_logs_agree(GemmCase.of(**case), start, cache)


@pytest.mark.parametrize("schedule", ["triton", "cutlass"])
@pytest.mark.parametrize(
    ("changes", "engine"),
    [
        *(({"tile": "256x256x64", "acc_wall": "soft"}, engine) for engine in ("analytic", "event", "simpy")),
        *(({"separate": "partial-sums"}, engine) for engine in ("event", "simpy")),
    ],
)
def test_a_queue_runs_each_piece_of_a_cut_tile_once(schedule, changes, engine):
    gemm, soc = l2sim.Gemm(m=600, n=700, k=600), l2sim.load_soc("910B2", cores=4)
    queued, dealt = (
        l2sim.simulate(gemm, soc, order, kernel=l2sim.load_kernel(**changes), engine=engine).operands
        for order in (schedule, "row-major")
    )
    assert [(traffic.read_bytes, traffic.written_bytes) for traffic in queued.values()] == [
        (traffic.read_bytes, traffic.written_bytes) for traffic in dealt.values()
    ]


ACCESSES = st.builds(
    lambda kind, at, size, rows, gap, operand, bypass: kind(
        at * 300, size, rows, size + gap, operand, bypass
    ),
    st.sampled_from([Read, Read, Write]),
    st.integers(0, 9),
    st.integers(1, 2000),
    st.integers(1, 3),
    st.sampled_from([0, 100, 512]),
    st.sampled_from(["x", "y"]),
    st.sampled_from([False, False, False, True]),
)


@given(st.lists(st.lists(ACCESSES, max_size=9), max_size=4).filter(any), engine_cases())
def test_engines_agree_on_streams(streams, case):
    soc = case["soc"].replace(cores=4)
    assert l2sim.replay(streams, soc) == replace(l2sim.replay(streams, soc, engine="simpy"), engine="event")
    assert_logs_agree(StreamCase(Streams.of(streams), soc), "warm", "line")


@pytest.mark.parametrize("start", ["cold", "warm", "rotating", "dirty"])
def test_engines_agree_on_chains(start):
    gemms, soc = [Gemm(m=256, n=512, k=256), Gemm(m=256, n=256, k=512)], l2sim.load_soc(l2_sets=96, l2_ways=8)
    compiled, reference = (
        l2sim.simulate_chain(gemms, soc, start=start, engine=name) for name in ("event", "simpy")
    )
    assert compiled == [replace(link, engine="event") for link in reference]


def test_the_simpy_engine_uses_no_compiled_code():
    code = (
        "import l2sim, sys; l2sim.simulate(l2sim.Gemm(m=64, n=64, k=64), engine='simpy'); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "simpy" in modules
    assert "numba" not in modules


def test_a_new_policy_can_be_tried_in_python(monkeypatch):
    class MostRecent(policies.Lru):
        def victim(self, set_index):
            return self._queues[set_index][-1]

    scan, soc = [[Read(0, 3 * 512)] * 2], l2sim.load_soc(l2_sets=1, l2_ways=2)
    assert l2sim.replay(scan, soc, engine="simpy").operands["data"].read_hits == 0
    monkeypatch.setitem(policies.POLICIES, "lru", MostRecent)
    assert l2sim.replay(scan, soc, engine="simpy").operands["data"].read_hits == 2


@given(small_cases(general=True))
def test_memory_is_busy_for_as_long_as_the_bytes_that_it_moves_take(case):
    soc = case["soc"].replace(partial_write_cost=30)
    machine, logs = logs_of(GemmCase.of(case["gemm"], soc, case["schedule"], case["kernel"]), case["start"])
    served = np.concatenate([transfers for _, transfers, _ in logs])
    moved_bytes = (served["fetched"] + served["written"]).sum() * soc.sector_bytes
    explained_ticks = moved_bytes / soc.memory_bytes_per_cycle * TICKS_PER_CYCLE
    # Each transfer's share is rounded to a whole tick.
    assert machine.memory.busy_ticks == pytest.approx(explained_ticks, abs=len(served) / 2)


@given(small_cases(), st.sampled_from(["event", "analytic"]))
def test_memory_is_never_busier_than_its_reported_traffic_explains(case, engine):
    soc = case["soc"].replace(partial_write_cost=30)
    result = l2sim.simulate(**case | {"soc": soc, "start": "cold"}, engine=engine)
    moved_bytes = result.memory_read_bytes + result.memory_write_bytes
    assert result.memory_utilisation * result.cycles <= 1.02 * moved_bytes / soc.memory_bytes_per_cycle + 1


@given(small_cases())
def test_no_run_beats_its_physical_limits(case):
    result, soc = l2sim.simulate(**case), case["soc"]
    assert result.padded_flops >= result.flops
    assert result.cycles >= result.padded_flops / 2 / soc.macs_per_cycle(case["gemm"].dtype) / soc.cores
    assert result.cycles >= 0.99 * result.memory_read_bytes / soc.memory_bytes_per_cycle
    assert all(0 < ratio <= 1 + 1e-9 for ratio in result.pipe_ratios.values())
    if case["start"] == "cold":
        for name in "AB":
            assert result.operands[name].memory_read_bytes >= result.operands[name].distinct_bytes
        assert result.operands["C"].memory_write_bytes >= result.operands["C"].distinct_bytes


def cycles(engine, tiles=1, panels=1, soc=ROUND_CHIP, **kernel):
    gemm = Gemm(m=128 * tiles, n=256, k=256 * panels)
    return l2sim.simulate(gemm, soc, kernel=l2sim.load_kernel(**kernel), engine=engine).cycles


@ENGINES
def test_one_panel(engine):
    assert cycles(engine) == LOAD_A + LOAD_B + STAGE + 4 * MULTIPLY + STORE


@ENGINES
def test_double_buffering_hides_later_loads(engine):
    assert cycles(engine, panels=5) == cycles(engine) + 4 * 4 * MULTIPLY


@ENGINES
def test_a_single_buffer_hides_only_the_last_multiply_of_a_panel(engine):
    panel = LOAD_A + LOAD_B + 4 * (STAGE + MULTIPLY)
    assert cycles(engine, panels=3, buffers=1) == 3 * panel - 2 * MULTIPLY + STORE


@ENGINES
def test_a_store_blocks_the_next_multiply_unless_there_is_a_second_accumulator(engine):
    assert cycles(engine, tiles=2) == cycles(engine) + 4 * MULTIPLY + STORE
    roomy = ROUND_CHIP.replace(l0c_size="256KiB")
    assert cycles(engine, tiles=2, soc=roomy, accumulators=2) == cycles(engine) + 4 * MULTIPLY


@ENGINES
def test_unit_flag_starts_the_store_with_the_last_multiply(engine):
    assert cycles(engine, unit_flag=True) == cycles(engine) - MULTIPLY


@ENGINES
def test_sync_bubble_follows_every_step(engine):
    assert cycles(engine, sync_cycles=10) == cycles(engine) + 40


@ENGINES
@pytest.mark.parametrize(
    ("merging", "second_core_cycles", "fetched_lines"),
    [("wait", 400, 20), ("no-wait", 80, 20), ("refetch", 400, 40)],
)
def test_a_read_of_lines_in_flight(engine, merging, second_core_cycles, fetched_lines):
    soc = ROUND_CHIP.replace(cores=2, miss_cycles=16, l2_merging=merging)
    result = l2sim.replay([[Read(0, 20 * 512)]] * 2, soc, engine=engine)
    assert [core.time_us * 1000 for core in result.cores] == pytest.approx(
        [20 * (4 + 16), second_core_cycles]
    )
    assert result.memory_read_bytes == fetched_lines * 512
    assert result.operands["data"].merged_reads == 40 - fetched_lines


def test_an_overlong_pitch_takes_an_instruction_for_each_row():
    soc = ROUND_CHIP.replace(row_copy_cycles=50)
    for pitch, load_a in ((65_280, LOAD_A), (65_536, 128 * 50)):
        result = l2sim.simulate(Gemm(m=128, n=256, k=256, lda=pitch), soc)
        assert result.cycles == cycles("event") - LOAD_A + load_a


def test_a_read_waits_only_for_the_lines_that_it_wants():
    soc = ROUND_CHIP.replace(cores=3, miss_cycles=100)
    result = l2sim.replay([[Read(0, 512)], [Read(0, 10 * 512)], [Read(0, 512)]], soc)
    assert [core.time_us * 1000 for core in result.cores] == pytest.approx([104, 940, 104])


@ENGINES
def test_cores_queue_for_memory_in_core_order(engine):
    soc = ROUND_CHIP.replace(cores=3, memory_bandwidth="51.2GB/s")
    result = l2sim.replay([[Read(core << 20, 5120)] for core in range(3)], soc, engine=engine)
    assert [core.time_us * 1000 for core in result.cores] == pytest.approx([100, 200, 300])
    assert (result.bottleneck, result.memory_utilisation) == ("memory", 1)


def test_a_write_back_takes_memory_time():
    soc = ROUND_CHIP.replace(memory_bandwidth="5.12GB/s", l2_sets=1, l2_ways=1)
    assert l2sim.replay([[Write(0, 512), Read(512, 512)]], soc).cycles == 8 + 2 * 100


def test_a_queue_gives_the_next_tile_to_the_first_free_core():
    gemm, soc = Gemm(group_depths=[8192, 256, 256, 256], m=128, n=256), ROUND_CHIP.replace(cores=2)

    def cores_of_stores(persistent):
        log, _ = logged(gemm, soc, f"triton:persistent={persistent}")
        return sorted(entry["core"] for entry in log if entry["kind"])

    assert (cores_of_stores(True), cores_of_stores(False)) == ([0, 0, 1, 1], [0, 1, 1, 1])


def test_split_k_reduces_only_after_every_core_has_finished():
    log, _ = logged(
        Gemm(m=256, n=256, k=1280), ROUND_CHIP.replace(cores=4), kernel=l2sim.load_kernel(split_k=2)
    )
    partial = [entry for entry in log if entry["operand"] == 3]
    last_write = max(entry["end_tick"] for entry in partial if entry["kind"])
    assert min(entry["start_tick"] for entry in partial if not entry["kind"]) == last_write


def test_jitter_stays_within_its_bounds():
    log, _ = logged(Gemm(m=128, n=256, k=65536 - 256), ROUND_CHIP.replace(jitter=0.05))
    shares = [(e["end_tick"] - e["start_tick"]) / TICKS_PER_CYCLE / LOAD_A for e in log if e["operand"] == 0]
    assert 0.9499 < min(shares) < 0.96 < 1.04 < max(shares) <= 1.05


def test_progress_is_reported_in_slices_and_can_stop_a_run():
    heard = []
    gemm = Gemm(m=4096, n=8192, k=16384)
    l2sim.simulate(gemm, progress=lambda done, total: heard.append(done / total))
    assert heard == sorted(heard)
    assert heard[0] == 0 < heard[1] < heard[-1] == 1

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        l2sim.simulate(gemm, progress=interrupt)
