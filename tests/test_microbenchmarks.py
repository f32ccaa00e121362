"""The published sets that have columns of their own become the work that their sources describe."""

import csv
from collections import Counter
from functools import cache
from importlib.resources import files

import pytest
from internals import GemmLoads, Prediction, Scan, bundled_measurements

import l2sim
from l2sim import Read, Write

PUBLISHED = files("l2sim_validation") / "published"
every_row = cache(bundled_measurements)


def cells_of(source):
    with (PUBLISHED / f"{source}.csv").open(encoding="utf-8") as file:
        return dict(enumerate(csv.DictReader(file), 2))


def row_of(source, line):
    (row,) = (row for row in every_row() if (row.source, row.line) == (source, line))
    return row


def test_every_line_is_a_row_with_an_origin_and_either_work_or_a_reason():
    lines = {
        path.name: len(path.read_text(encoding="utf-8").splitlines()) - 1 for path in PUBLISHED.iterdir()
    }
    assert Counter(f"{row.source}.csv" for row in every_row()) == lines
    assert all(row.origin and (row.shape or row.reason) for row in every_row())


def test_the_sets_of_one_machine_share_a_board():
    boards = {row.board for row in every_row() if row.origin == "op_opt" and row.shape}
    assert boards == {"op_opt-Ascend910B3"}


def test_a_slope_has_no_launch():
    slope, whole = row_of("loads_910b3", 22), row_of("streams", 2)
    assert slope.time_us == pytest.approx(25 * 0.4237)
    assert slope.copy_test.streams.accesses() == [[Read(2048 * n, 2048, 32, 204800) for n in range(25)]]
    chip = l2sim.load_soc("910B3", launch_us=7)
    assert (slope.case_on(chip).soc.launch_us, whole.case_on(chip).soc.launch_us) == (0, 7)


def test_a_replay_is_timed_less_its_empty_launch():
    row = row_of("load_replay_910b3", 2)
    assert row.excludes_launch
    assert row.time_us == pytest.approx(627.795982 - 12.318)


def test_a_primitive_of_fixpipe_writes():
    first, second, *_ = row_of("primitives_910b3", 21).copy_test.streams.accesses()
    assert first == [Write(32768 * n, 256, 128) for n in range(8)]
    assert second[0].address == 8 * 32768


def test_the_loads_of_a_gemm():
    sizes = {"m": 4, "n": 8, "k": 4, "tile_m": 2, "tile_n": 4, "a_depth": 4, "b_depth": 2, "b_width": 4}
    test = GemmLoads(cores=3, pitch_bytes=10, element_bytes=2, operands="ab", **sizes)

    def tile(a, b):
        return [Read(a, 8, 2, 10), Read(2**21 + b, 8, 2, 16), Read(2**21 + b + 32, 8, 2, 16)]

    assert test.streams.accesses() == [tile(0, 0) + tile(20, 8), tile(0, 8), tile(20, 0)]


def test_strided_loads_move_the_bytes_that_their_source_counted():
    cells = cells_of("streams")
    rows = [row for row in every_row() if row.source == "streams" and row.shape]
    assert len(rows) == 34
    for row in rows:
        transfers = row.copy_test.streams.transfers
        assert (transfers["rows"] * transfers["row_bytes"]).sum() == int(cells[row.line]["bytes_moved"])


@pytest.mark.parametrize(
    ("pattern", "first_core"),
    [
        ({}, [0, 3, 0, 3]),
        ({"turns": True}, [0, 3, 3, 0]),
        ({"shift": 1}, [0, 3, 2, 5]),
        ({"shared": True, "turns": True}, [0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0]),
    ],
)
def test_the_chunks_of_a_scan(pattern, first_core):
    scan = Scan(cores=3, pitch_bytes=64, chunks=6, passes=2, **pattern)
    assert scan.streams.accesses()[0] == [Read(64 * chunk, 64) for chunk in first_core]


def test_a_scan_that_reads_nothing_from_memory_is_scored_against_its_footprint():
    row = row_of("nvidia_h100_scans", 39)
    assert [type(access) for access in row.copy_test.streams.accesses()[0]] == [Write] * 5 + [Read] * 25
    assert row.memory_read_bytes == 0
    assert Prediction(**row.as_arguments(), predicted_memory_read_bytes=2 * 2**20).memory_read_error == 0.1


def test_the_counted_gemms_ask_for_the_bytes_that_were_counted():
    for line, cells in cells_of("matmulv3_910b3_counters").items():
        row = row_of("matmulv3_910b3_counters", line)
        assert row.l2_read_hit_rate == pytest.approx(float(cells["derived_hit_rate"]), abs=1e-5)
        operands = l2sim.simulate(row.gemm, row.soc, row.schedule, kernel=row.kernel).operands
        assert sum(traffic.read_bytes for traffic in operands.values()) == 1024 * int(cells["gm_to_l1_kib"])


def test_the_catlass_pairs_are_predicted_with_the_kernels_of_their_examples():
    pairs = l2sim.validate(PUBLISHED / "catlass_pairs.csv").rows
    assert [row.line for row in pairs if row.predicted_us] == list(range(2, 38))
    assert [row.kernel.resident for row in pairs[:10]] == [None, "a"] * 5
    assert [row.kernel.finished_by for row in pairs[10:22]] == [None, "vector"] * 6
    assert [row.kernel.split_k for row in pairs[23::2]] == [2, 4, 8, 16, 20, 5, 2]


@pytest.mark.parametrize(
    ("source", "before", "after", "reason"),
    [
        ("loads_910b3", "4096,32,32", "4096,64,32", "at least row_bytes"),
        ("loads_910b3", "all cores same addresses", "somehow", "which cores share"),
        ("load_replay_910b3", "2560,768", "2561,768", "only whole loads"),
        ("load_replay_910b3", "627.795982", "1", "less empty_launch_us"),
        ("nvidia_h100_scans", "own,20", "own,9999999", "copies; it must make"),
        ("nvidia_h100_scans", "own,20", "spiral,20", "pattern is 'spiral'"),
    ],
)
def test_a_row_that_makes_no_sense_gets_a_reason(source, before, after, reason, tmp_path):
    header, first = (PUBLISHED / f"{source}.csv").read_text(encoding="utf-8").splitlines()[:2]
    (path := tmp_path / "rows.csv").write_text(f"{header}\n{first}\n{first.replace(before, after)}\n")
    good, bad = l2sim.validate(path).rows
    assert good.predicted_us
    assert reason in bad.reason
