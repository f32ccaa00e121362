"""Every family covers C once; small cases that schedulers get wrong; and orders that users write."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from internals import FAMILIES, Bounds, Grid, Order, as_schedule, find_fault, make_plan
from support import SCHEDULES

import l2sim
from l2sim import Gemm, InputError

UNIT = l2sim.load_kernel(tile="1x1x1")
ONE_CORE = l2sim.load_soc(cores=1)


def walk(tiles_m, tiles_n, schedule):
    """Return the order in which one core visits a grid of this size."""
    (core,) = l2sim.order(Gemm(m=tiles_m, n=tiles_n, k=1), ONE_CORE, schedule, kernel=UNIT).cores
    return [(m, n) for _, m, n in core]


def test_every_family_has_a_strategy():
    assert {*SCHEDULES, "stream-k", "single-core-split-k"} == set(FAMILIES)  # See test_k_splits.py.


@pytest.mark.parametrize("family", SCHEDULES)
@given(data=st.data())
def test_every_product_is_computed_once(family, data):
    size = st.integers(1, 40)
    groups = st.lists(st.integers(0, 20), min_size=1, max_size=3).filter(any)
    forms = (
        {"m": size, "k": st.integers(1, 9), "batch": st.sampled_from([1, 1, 2])},
        {"group_rows": groups, "k": st.integers(1, 9), "alignment": st.just(12)},
        {"group_depths": groups, "m": size, "alignment": st.just(64)},
    )
    gemm = Gemm(n=data.draw(size), **data.draw(st.one_of(*map(st.fixed_dictionaries, forms))))
    tile = data.draw(st.tuples(*[st.integers(1, 4)] * 3))
    kernel = l2sim.load_kernel(tile=tile, split_k=data.draw(st.sampled_from([1, "auto"])))
    soc = l2sim.load_soc(
        cores=data.draw(st.integers(1, 30)), l2_ways=1, l2_size=data.draw(st.integers(512, 9000))
    )
    plan = make_plan(gemm, kernel, soc, as_schedule(data.draw(SCHEDULES[family])))

    computed = np.zeros((len(gemm.groups.rows), gemm.m + 4, gemm.n + 4, gemm.k + 4), np.int8)
    for item in map(type(plan.items)._make, zip(*plan.items, strict=True)):
        assert 0 <= item.core < soc.cores
        rows, columns = slice(item.row_begin, item.row_end), slice(item.col_begin, item.col_end)
        computed[item.group, rows, columns, item.k_begin : item.k_end] += 1
    for group, (top, rows, front, depth) in enumerate(zip(*gemm.groups, strict=True)):
        computed[group, top : top + rows, : gemm.n, front : front + depth] -= 1
    assert not computed.any()
    again = make_plan(gemm, kernel, soc, as_schedule(str(plan.schedule)))
    assert np.array_equal(again.items, plan.items)


def test_short_last_group_stays_on_the_grid():
    assert sorted(walk(9, 9, "triton:group_m=8")) == list(itertools.product(range(9), repeat=2))


def test_width_that_does_not_divide_the_grid():
    expected = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (1, 3), (0, 2), (0, 3), (0, 4), (1, 4)]
    assert walk(2, 5, "n-group:width=2") == expected


def test_width_one_is_not_row_major():
    assert walk(3, 2, "n-group:width=1") == [(0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (0, 1)]
    assert walk(3, 2, "n-group:width=2") == walk(3, 2, "row-major")
    assert walk(3, 2, "n-group:width=1,zigzag=false")[3:] == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize("schedule", ["n-group:width=4", "m-group:width=4", "triton:group_m=4", "tilelang"])
def test_grouped_swizzle_keeps_all_tiles(schedule):
    (core,) = l2sim.order(Gemm(group_rows=[2, 3], n=3, k=1), ONE_CORE, schedule, kernel=UNIT).cores
    assert len(core) == len(set(map(tuple, core))) == 15


def test_spmd_chooses_upstreams_split():
    assert "core_m=1536,core_n=1024" in l2sim.order(Gemm(m=6144, n=6144, k=6144), schedule="spmd").schedule


def test_spmd_rounds_and_inner_axis():
    schedule = "spmd:core_m=2,core_n=2,inner=m,rounds=2"
    first, second = l2sim.order(Gemm(m=8, n=2, k=1), l2sim.load_soc(cores=2), schedule, kernel=UNIT).cores
    assert [(m, n) for _, m, n in first] == [(0, 0), (1, 0), (0, 1), (1, 1), (4, 0), (5, 0), (4, 1), (5, 1)]
    assert second[0] == [0, 2, 0]


def test_spmd_rectangles_need_not_be_whole_tiles():
    found = l2sim.order(Gemm(m=128, n=700, k=256), schedule="spmd:core_m=128,core_n=350").accesses()
    assert [entry[3:] for core in found for entry in core if entry[0] == "C"] == [
        [0, 256], [256, 350], [350, 606], [606, 700]
    ]  # fmt: skip


def test_pieces_that_overlap_or_leave_a_gap_are_found():
    grid = Grid.largest(Gemm(m=128, n=512, k=1), l2sim.load_kernel(), ONE_CORE)
    pieces = Bounds(*np.array([[0, 0], [128, 128], [0, 200], [256, 511]]))
    fault = find_fault(Order(np.zeros(2, int), np.arange(2), None, pieces), grid)
    assert fault == "it misses 1 tile (m,n): (0,1); it repeats 1 tile (m,n): (0,0)"


def test_tilelang_refuses_a_tile_that_does_not_divide_the_alignment():
    gemm = l2sim.gemm_from_grouped_layout([100, 384], n=256, k=64, alignment=128)
    with pytest.raises(InputError, match=r"rows 256 to 383 of group 1, in 1 tile \(m,n\): \(1,0\)"):
        l2sim.order(gemm, schedule="tilelang", kernel=l2sim.load_kernel(tile="256x256"))


def test_tilelang_refuses_an_empty_group_marked_by_a_repeated_end():
    with pytest.raises(
        InputError, match=r"group 1 at 10, before its start at 256.*2 tiles \(m,n\): \(2,0\) \(2,1\)$"
    ):
        l2sim.gemm_from_grouped_layout([10, 10, 600], n=512, k=64)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("ngroup", "did you mean n-group"),
        ("n-group:wdth=3", "did you mean width"),
        ("n-group:width=0", "width is '0'; it must be a whole number from 1"),
        ("n-group:3", "KEY=VALUE"),
        ("n-group:zigzag=maybe", "true or false"),
        ("tilelang:group_m=5", "4 or 8"),
        ("spmd:core_m=128,core_n=256", "needs 32 cores"),
        ("aswt:split_m=4", "32 pieces"),
        ("missing.py:order", "no such file"),
    ],
)
def test_bad_schedules(schedule, message):
    with pytest.raises(InputError, match=message):
        l2sim.order(Gemm(m=1024, n=1024, k=256), schedule=schedule)


def columns(tiles_m, tiles_n):
    return [(m, n) for n in range(tiles_n) for m in range(tiles_m)]


def test_own_function_simulates_like_the_same_built_in_order():
    gemm = Gemm(m=2000, n=2000, k=512, batch=2)
    assert (
        l2sim.simulate(gemm, schedule=columns).cores
        == l2sim.simulate(gemm, schedule="n-group:width=1,zigzag=false").cores
    )


def test_own_function_may_place_tiles_on_cores():
    def last_core_only(tiles_m, tiles_n, cores):
        return [[]] * (cores - 1) + [columns(tiles_m, tiles_n)]

    gemm, soc = Gemm(m=256, n=256, k=256), l2sim.load_soc(cores=3)
    assert l2sim.order(gemm, soc, last_core_only).cores == [[], [], [[0, 0, 0], [0, 1, 0]]]
    assert [core.core for core in l2sim.simulate(gemm, soc, last_core_only).cores] == [2]


def test_own_function_may_be_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.py").write_text("def order(tiles_m, tiles_n):\n    return [(0, 0)]\n")
    assert l2sim.simulate(l2sim.Gemm(m=128, n=256, k=256), schedule="~/mine.py:order").tiles == 1


def test_own_function_from_a_file(cli, tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("def up(tiles_m, tiles_n):\n    return ((m, 0) for m in reversed(range(tiles_m)))\n")
    command = "order -m 256 -n 256 --set cores=1 --schedule"
    assert cli.json(command, f"{path}:up")["cores"] == [[[0, 1, 0], [0, 0, 0]]]
    assert "did you mean up" in cli.error(command, f"{path}:upp")


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (
            [(0, 0), (0, 0), (1, 1), (1, 0)],
            r"misses 1 tile \(m,n\): \(0,1\); it repeats 1 tile \(m,n\): \(0,0\)",
        ),
        ([(0, 0), (0, 1), (1, 1), (1, -1)], r"outside the 2 x 2 grid at 1 tile \(m,n\): \(1,-1\)"),
        ([], "misses 4 tiles"),
        ([(0.5, 1)], "pairs of whole numbers"),
        ([1, 2, 3], "pairs of whole numbers"),
        ([(0, 0), (1,)], "pairs of whole numbers"),
        (None, "failed: TypeError"),
    ],
)
def test_faulty_own_function(returned, message):
    with pytest.raises(InputError, match=message):
        walk(2, 2, lambda tiles_m, tiles_n: returned)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"separate": "partial-sums"},
        {"separate": "bias"},
        {"offsets": (32, 0, 64), "row_copies": "a"},
        {"tile": "256x256x128", "acc_wall": "soft"},
    ],
    ids=str,
)
def test_listed_accesses_are_those_that_the_cubes_kernel_makes(settings, tmp_path):
    gemm, kernel = Gemm(m=512, n=512, k=512, bias=True), l2sim.load_kernel(**settings)
    l2sim.trace(l2sim.simulate(gemm, ONE_CORE, kernel=kernel), tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    barrier = min((event["ts"] for event in events if event["ph"] == "i"), default=np.inf)
    made = [e["args"]["operand"] for e in events if "operand" in e.get("args", ()) and e["ts"] < barrier]
    (listed,) = l2sim.order(gemm, ONE_CORE, kernel=kernel).accesses()
    assert sorted(tensor for tensor, *_ in listed) == sorted(made)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("split_k=2", "reduction"),
        ("separate=partial-sums", "kernel.separate"),
        ("offsets=32,0,0", "kernel.offsets"),
        ("row_copies=a", "kernel.row_copies"),
    ],
)
def test_order_says_what_it_does_not_list(cli, setting, words):
    command = "order -m 128 -n 256 -k 512"
    assert cli.json(command)["notes"] == []
    (note,) = cli.json(f"{command} --set kernel.{setting}")["notes"]
    assert words in note
    assert words in cli.text(f"{command} --accesses --set kernel.{setting}")
