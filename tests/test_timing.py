"""Each mechanism of a copy's time, worked by hand on ROUND_CHIP, and what it means for a what-if."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROUND_CHIP, logged

import l2sim
from l2sim import Gemm, InputError, Read, Write
from l2sim.cases.streams import StreamCase, Streams
from l2sim.engines import requests
from l2sim.program.program import TRANSFER
from l2sim.running import Model

ENGINES = pytest.mark.parametrize("engine", ["event", "simpy"])
CHIP = ROUND_CHIP.replace(memory_bandwidth="9999TB/s")
WINDOWED = CHIP.replace(l2_latency_cycles=200, requests_in_flight=50)


def hit_cycles(soc, *streams, engine="event"):
    return Model(engine, start="warm").run(StreamCase(Streams.of(streams), soc)).cycles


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
    soc, gemm = WINDOWED.replace(memory_latency=300, plain_copy_gain=2), Gemm(m=128, n=256, k=256)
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
    starts, pieces, touched, partial = range(0, 512, np.gcd.reduce([row_bytes, gap, 512])), 0, 0, 0
    for start in starts:
        at, end = start - start % smallest, -(-(start + row_bytes) // smallest) * smallest
        while at < end:
            at += max(size for size in (16, 32, 64, 128, 256, 512) if at % size == 0 and at + size <= end)
            pieces += 1
        lines = range(0, start + row_bytes, 512)
        touched += len(lines)
        partial += sum(line < start or line + 512 > start + row_bytes for line in lines)
    assert requests.count_requests(table, soc) == pytest.approx(2 * pieces / len(starts))
    assert requests.partial_share(table, soc) == pytest.approx(partial / touched)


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
def test_memory_rewrites_a_line_that_a_store_misses_and_covers_in_part(engine):
    soc = ROUND_CHIP.replace(partial_write_cost=30)

    whole, part = ([Write(0, row_bytes, 10, 1024)] for row_bytes in (512, 256))
    assert [l2sim.replay([stream], soc, engine=engine).cycles for stream in (whole, part)] == [80, 10 * 30]
    assert hit_cycles(soc, part, engine=engine) == 40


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
