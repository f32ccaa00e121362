"""Each mechanism of a copy's time, worked by hand on ROUND_CHIP, and what it means for a what-if."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from internals import TRANSFER, Model, StreamCase, Streams, requests
from support import ROUND_CHIP, logged

import l2sim
from l2sim import Gemm, InputError, Read, Write

ENGINES = pytest.mark.parametrize("engine", ["event", "simpy"])
CHIP = ROUND_CHIP.replace(memory_bandwidth="9999TB/s")
WINDOWED = CHIP.replace(l2_latency_cycles=200, requests_in_flight=50)


def hit_cycles(soc, *streams, engine="event"):
    return l2sim.replay(streams, soc, engine=engine, start="warm").cycles


def test_a_load_takes_the_latency_and_its_bytes_or_else_its_requests_in_turn():
    assert hit_cycles(WINDOWED, [Read(0, 512, 100, 1024)]) == 200 + 100 * 512 / 128
    assert hit_cycles(WINDOWED, [Read(0, 128, 100, 1024)]) == 100 / 50 * 200


@ENGINES
@pytest.mark.parametrize(
    ("lines", "held", "cycles"),
    [
        (10, 0, 200 + 300 + 10 * 4),  # all are under way at once
        (500, 0, 500 / 50 * (200 + 300)),
        (500, 250, (500 * 200 + 250 * 300) / 50),
        (500, 490, 200 + 500 * 4 + 300 * 10 / 500),  # the port hides so few
    ],
)
def test_a_miss_holds_its_place_for_longer(engine, lines, held, cycles):
    soc, before = WINDOWED.replace(memory_latency="0.3us"), [Read(0, held * 512)] if held else []
    earlier = l2sim.replay([before], soc).cycles if held else 0
    later = l2sim.replay([[*before, Read(0, lines * 512)]], soc, engine=engine).cycles
    assert later - earlier == pytest.approx(cycles, abs=0.02)


def test_a_copy_that_needs_no_conversion_has_more_misses_under_way():
    soc, gemm = (
        WINDOWED.replace(memory_latency=300, plain_copy_gain=2, loads_in_flight=1),
        Gemm(m=128, n=256, k=256),
    )
    converting, plain = (logged(gemm.replace(b_layout=layout), soc)[0][1] for layout in ("nk", "nz"))
    assert converting["end_tick"] - converting["start_tick"] == pytest.approx(64 * 256 * 500 / 50, abs=1)
    assert plain["end_tick"] - plain["start_tick"] == pytest.approx(64 * 256 * 350 / 50, abs=1)


def table_of(row_bytes, pitch_bytes, rows):
    table = np.zeros(1, TRANSFER)
    table["rows"], table["row_bytes"], table["pitch_bytes"] = rows, row_bytes, pitch_bytes
    return table


def test_an_unaligned_row_is_cut_into_aligned_requests():
    # Its four starts make 512; 128 + 256 + 128; 256 + 256; and 128 + 256 + 128.
    soc = WINDOWED.replace(smallest_request=32)
    assert hit_cycles(soc, [Read(0, 512, 100, 1152)]) == 100 * (1 + 3 + 2 + 3) / 4 / 50 * 200
    assert hit_cycles(WINDOWED, [Read(0, 512, 100, 1152)]) == 100 * (1 + 2 + 2 + 2) / 4 / 50 * 200


def test_adjacent_rows_go_one_at_a_time_unless_they_are_whole_blocks():
    soc = CHIP.replace(request_size=512, smallest_request=512)
    assert requests.count_requests(table_of(256, 256, 64), soc) == 32
    # A row of 254 bytes starts at any of 256 even offsets in a request, and crosses its end from 126 of them.
    assert requests.count_requests(table_of(254, 254, 64), soc) == pytest.approx(64 * (1 + 126 / 256))


@given(st.integers(1, 3000), st.integers(1, 600), st.sampled_from([16, 32, 128, 512]))
def test_counts_equal_those_of_cutting_each_row(row_bytes, gap, smallest):
    soc, table = CHIP.replace(smallest_request=smallest), table_of(row_bytes, row_bytes + gap, 2)
    starts, pieces, partial = range(0, 512, np.gcd.reduce([row_bytes, gap, 512])), 0, 0
    for start in starts:
        at, end = start - start % smallest, -(-(start + row_bytes) // smallest) * smallest
        while at < end:
            at += max(size for size in (16, 32, 64, 128, 256, 512) if at % size == 0 and at + size <= end)
            pieces += 1
        blocks = range(start - start % 32, start + row_bytes, 32)
        partial += sum(block < start or block + 32 > start + row_bytes for block in blocks)
    assert requests.count_requests(table, soc) == pytest.approx(2 * pieces / len(starts))
    assert requests.count_partial_blocks(table) == pytest.approx(2 * partial / len(starts))


@ENGINES
def test_cores_share_the_bandwidth_of_l2(engine):
    soc = CHIP.replace(cores=4, l2_bandwidth="256GB/s")
    assert hit_cycles(soc, *([Read(core << 20, 5120)] for core in range(4)), engine=engine) == 4 * 5120 / 256


def test_a_load_waits_for_a_share_of_the_other_cores_loads():
    soc = CHIP.replace(cores=8, l2_bandwidth="1024GB/s", l2_contention=0.5)
    assert hit_cycles(soc, [Read(0, 5120)]) == 40
    assert hit_cycles(soc, *([Read(core << 20, 5120)] for core in range(3))) == 40 + 0.5 * 2 * 5


@pytest.mark.parametrize(("pitch", "slices"), [(65536, 1), (32768, 2), (98304, 2), (16384, 4), (33280, 4)])
def test_rows_in_few_slices_come_at_those_slices_rate(pitch, slices):
    soc = CHIP.replace(conflict_pitch="32KiB", slice_bytes_per_cycle=32)
    assert hit_cycles(soc, [Read(0, 512, 256, pitch)]) == 256 * 512 / (32 * slices)


@ENGINES
def test_misses_in_few_channels_queue_behind_the_other_cores(engine):
    soc = ROUND_CHIP.replace(cores=3, conflict_pitch="32KiB", memory_channels=8)

    def cycles(cores, pitch):
        streams = [[Read(core << 24, 512, 16, pitch)] for core in range(cores)]
        return l2sim.replay(streams, soc, engine=engine).cycles

    assert cycles(1, 32768) == cycles(3, 4096) == 16 * 4
    assert cycles(3, 32768) == 16 * 4 + 2 * 16 * (1 / 2 - 1 / 8)


def test_a_store_has_a_latency_too():
    assert l2sim.replay([[Write(0, 6400)]], CHIP.replace(store_latency_cycles=300)).cycles == 400


@ENGINES
def test_a_store_pays_for_blocks_that_it_covers_in_part_and_not_for_half_lines(engine):
    soc = ROUND_CHIP.replace(partial_write_cost=3, burst_size=128)
    half_lines, ragged = (
        l2sim.replay([[Write(0, size, 10, 1024)]], soc, engine=engine) for size in (256, 16)
    )
    assert half_lines.cycles == 10 * 256 / 64
    assert ragged.cycles == 10 * (16 + 3 * 128) / 64
    assert half_lines.memory_utilisation == ragged.memory_utilisation == 0


@pytest.mark.parametrize("engine", ["event", "analytic"])
@pytest.mark.parametrize(("k", "measured_us"), [(128, 18.7), (1024, 80)])
def test_a_tile_half_a_line_wide_is_not_many_times_too_slow(engine, k, measured_us):
    """The times are from a profile of a model on a 910B4-1, where C may have been in L2."""
    result = l2sim.simulate(Gemm(m=4096, n=2048, k=k, dtype="bf16"), "910B4-1", kernel="cann", engine=engine)
    assert measured_us / 2.5 < result.time_us < 2.5 * measured_us


@ENGINES
def test_short_rows_that_bypass_l2_move_only_their_bursts(engine):
    def read_bytes(burst, bypass):
        soc = ROUND_CHIP.replace(burst_size=burst)
        return l2sim.replay([[Read(0, 100, 8, 1024, bypass=bypass)]], soc, engine=engine).memory_read_bytes

    assert read_bytes(128, bypass=True) == 8 * 128
    assert read_bytes(None, bypass=True) == read_bytes(128, bypass=False) == 8 * 512


def overlapped_cycles(soc, *streams, engine, start="warm"):
    tables = [Streams.of([stream]).transfers for stream in streams]
    result = Model(engine, start=start).run(StreamCase(Streams.of_tables(tables, overlapped=True), soc))
    assert result.pipe_ratios["mte2"] == pytest.approx(1)
    return [core.time_us * 1000 for core in result.cores]


@ENGINES
@pytest.mark.parametrize(
    ("settings", "cycles"),
    [
        ({"loads_in_flight": 1}, 6 * (200 + 40)),
        ({"loads_in_flight": 8}, 200 + 6 * 40),  # Only the first load's latency shows.
        ({"loads_in_flight": 2}, 3 * (200 + 40) + 40),  # The third load waits for the first to end.
        (
            {"requests_in_flight": 20},
            200 + 40 + 5 * 10 / 20 * 200,
        ),  # The loads share the places for requests.
    ],
)
def test_a_load_starts_while_the_one_before_is_still_under_way(engine, settings, cycles):
    soc, loads = CHIP.replace(l2_latency_cycles=200, **settings), [Read(i * 5120, 5120) for i in range(6)]
    assert overlapped_cycles(soc, loads, engine=engine) == pytest.approx([cycles])


@pytest.mark.parametrize("engine", ["event", "simpy", "analytic"])
def test_the_loads_of_one_panel_show_one_latency_between_them(engine):
    soc, gemm = CHIP.replace(l2_latency_cycles=300), Gemm(m=128, n=256, k=256)
    instant, overlapped, serial = (
        l2sim.simulate(gemm, chip, engine=engine).cycles
        for chip in (CHIP, soc, soc.replace(loads_in_flight=1))
    )
    assert (overlapped - instant, serial - instant) == pytest.approx((300, 600))


@ENGINES
@pytest.mark.parametrize(("merging", "cycles"), [("wait", 800), ("run-ahead", 480), ("no-wait", 480)])
def test_what_waiting_for_a_line_in_flight_does_to_the_next_load(engine, merging, cycles):
    # A load of 20 lines takes 80 cycles if they hit, and 400 if they miss.
    soc = CHIP.replace(cores=2, miss_cycles=16, l2_merging=merging)
    shared, private = Read(0, 20 * 512), Read(1 << 20, 20 * 512)
    found = overlapped_cycles(soc, [shared], [shared, private], engine=engine, start="cold")
    assert found == pytest.approx([400, cycles])


@ENGINES
def test_a_core_that_runs_ahead_still_cannot_use_lines_before_they_arrive(engine):
    soc = CHIP.replace(cores=2, miss_cycles=16, l2_merging="run-ahead")
    assert overlapped_cycles(soc, *[[Read(0, 20 * 512)]] * 2, engine=engine, start="cold") == pytest.approx(
        [400] * 2
    )


@pytest.mark.parametrize("engine", ["event", "simpy", "analytic"])
def test_a_launch_costs_more_for_each_core_that_it_starts(engine):
    soc = CHIP.replace(cores=8, launch_us=2, core_launch_us=0.25)
    for kernel, fixed_us in (({}, 2.75), ({"block_dim": 8}, 4), ({"setup_us": 1.5}, 4.25)):
        result = l2sim.simulate(
            Gemm(m=384, n=256, k=256), soc, kernel=l2sim.load_kernel(**kernel), engine=engine
        )
        assert result.time_us - result.cycles / 1000 == pytest.approx(fixed_us)


def test_decoding_gains_from_faster_memory_and_from_narrower_weights():
    def time_us(dtype, bandwidth):
        soc = l2sim.load_soc("950DT_9591", memory_bandwidth=bandwidth)
        return l2sim.simulate(Gemm(m=16, n=36864, k=4096, dtype=dtype), soc).time_us

    assert time_us("bf16", "10TB/s") < 0.9 * time_us("bf16", "4TB/s")
    assert time_us("mxfp8", "4TB/s") < time_us("bf16", "4TB/s")


def test_a_deeper_panel_of_b_spans_several_of_a():
    kernel = l2sim.load_kernel(tile="128x128x128", b_depth_ratio=2)
    loads = logged(Gemm(m=128, n=128, k=384), CHIP, kernel=kernel)[0][:-1]
    assert [("AB"[load["operand"]], load["k_offset"], load["k_depth"]) for load in loads] == [
        *(("A", 0, 128), ("B", 0, 256), ("A", 128, 128), ("A", 256, 128), ("B", 256, 128))
    ]
    with pytest.raises(InputError, match="L1"):
        l2sim.simulate(Gemm(m=128, n=128, k=384), CHIP, kernel=kernel.replace(b_depth_ratio=8))


def test_a_factor_takes_the_place_of_its_mechanism_unless_both_are_given(tmp_path):
    (tmp_path / "old.toml").write_text('format = 1\nextends = "910B2"\nmiss_cycles = 5.89\n')
    old = l2sim.load_soc(tmp_path / "old.toml")
    assert (old.miss_cycles, old.memory_latency_ns) == (5.89, 0)
    assert l2sim.load_soc(miss_cycles=1, memory_latency=90).memory_latency_ns == 90


@pytest.mark.parametrize("engine", ["event", "analytic"])
def test_the_size_of_a_line_hardly_changes_the_time_of_whole_lines(engine):
    gemm = Gemm(m=1024, n=2048, k=2048)
    long, short = (l2sim.simulate(gemm, l2sim.load_soc(line_size=size), engine=engine) for size in (512, 64))
    assert short.time_us == pytest.approx(long.time_us, rel=0.01)


@pytest.mark.parametrize("engine", ["event", "analytic"])
def test_many_cores_are_bound_by_l2(engine):
    soc = l2sim.load_soc("950PR_9589", cores=256)
    result = l2sim.simulate(Gemm(m=4096, n=4096, k=2048), soc, start="warm", engine=engine, cache="block")
    moved_bytes = sum(traffic.read_bytes + traffic.written_bytes for traffic in result.operands.values())
    assert 0.85 < moved_bytes / (result.cycles / soc.clock_hz) / soc.l2_bandwidth_bytes_per_s < 1.001


def test_the_analytic_engine_pays_for_another_kernels_dirty_lines():
    gemm, soc = Gemm(m=128, n=8192, k=2048), l2sim.load_soc(l2_size="48MiB")
    event, analytic = (
        l2sim.simulate(gemm, soc, start="dirty", engine=name) for name in ("event", "analytic")
    )
    assert analytic.time_us == pytest.approx(event.time_us, rel=0.1)
    assert analytic.time_us > 1.4 * l2sim.simulate(gemm, soc, engine="analytic").time_us
