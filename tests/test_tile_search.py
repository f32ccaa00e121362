"""`tune_tiles`: the climb, the buffers that limit a tile, and what is reported."""

from dataclasses import replace

import pytest
from exhaustive import FREE, every_time, shortfall
from hypothesis import given, settings
from internals import ClearWin, GemmCase, least_time_us, read_measurements, write_measurements
from support import ROUND_CHIP, assert_counts_runs, small_cases

import l2sim
from l2sim import Gemm

SIZES = "-m 200 -n 1024 -k 4096"
FEW = "--vary tile_m=64,128,256 --vary tile_n=128,256 --vary tile_k=128,256,512 --vary bypass=none,b"
FEW += " --vary split_k=1,2,4 --vary buffers=2,3"
SETTLED = l2sim.load_soc(unsettled="none", l2_size="6MiB")
SMALL_SPACE = {"tile_m": [64, 128], "tile_n": [128, 256], "tile_k": [256, 512], "buffers": [2]}
SMALL_SPACE |= {"split_k": [1, 2, 4], "bypass": ["none"]}


def only(tile):
    return dict(zip(("tile_m", "tile_n", "tile_k"), tile.split("x"), strict=True))


@pytest.mark.parametrize(
    ("gemm", "soc"),
    [
        (Gemm(m=1000, n=700, k=1024), SETTLED),
        (Gemm(m=64, n=1024, k=7168), SETTLED),
        (Gemm(m=300, n=768, k=4096, b_layout="kn"), SETTLED),
        (Gemm(group_rows=[300, 0, 17, 90], n=768, k=1024), SETTLED),
        (Gemm(m=700, n=512, k=2048), l2sim.load_soc("910B4", l2_size="3MiB")),
    ],
)
def test_answer_is_within_one_percent_of_exhaustive_search(gemm, soc):
    ranking = l2sim.tune_tiles(gemm, soc, kernel=FREE, vary=SMALL_SPACE)
    everything = every_time(gemm, soc, SMALL_SPACE)
    assert len(ranking.candidates) < len(everything) / 2
    assert shortfall(ranking, everything) <= 0.01


def test_json_keeps_tunes_contract_and_its_flags_reproduce_each_time(cli):
    found = cli.json(f"tune {SIZES} --tiles {FEW}")
    assert found["recipe"]["tile"] == "128x256x256"
    assert found["recipe"]["width"] == cli.json(f"tune {SIZES}")["recipe"]["width"]
    assert found["recommended"]["time_us"] < 0.9 * found["recipe"]["time_us"]
    for candidate in found["candidates"][::5]:
        again = cli.json(f"simulate {SIZES} {candidate['flags']}")
        assert [again[key] for key in ("schedule", "tile", "time_us")] == [
            candidate[key] for key in ("schedule", "tile", "time_us")
        ]
    best = found["recommended"]
    assert len(best["times_us"]) == 5
    for name, time_us in best["times_us"].items():
        assert cli.json(f"simulate {SIZES} {best['flags']} --assume {name}")["time_us"] == time_us
        assert time_us <= 1.01 * found["recipe"]["times_us"][name]


def test_rejected_tiles_name_their_walls(cli):
    command = f"tune -m 2048 -n 2048 -k 2048 --tiles {FEW} --set unsettled=none"
    found = cli.json(command)
    walls = {use["tile"]: (use["wall"], use["needed_bytes"], use["limit_bytes"]) for use in found["rejected"]}
    assert walls["256x256x256"] == ("Acc", 256 * 256 * 4, 128 * 1024)
    assert walls["128x256x512"] == ("Mat", (128 + 256) * 512 * 2 * 2, 512 * 1024)
    assert walls["128x256x128"] == ("floor", 256, 512)
    assert not walls.keys() & {candidate["tile"] for candidate in found["candidates"]}
    assert found["tiles_considered"] == 18
    text = cli.text(f"{command} --verbose")
    for part in ("needs 256 KiB of L0C", "loads rows of 256 B", "the fastest kernels"):
        assert part in text


def test_walls_count_every_live_weight_and_accumulator():
    gemm, kernel = Gemm(m=512, n=512, k=1024, weights=2), l2sim.load_kernel(accumulators=2)
    vary = {"tile_m": [64], "tile_n": [128, 256], "tile_k": [256, 512]}
    ranking = l2sim.tune_tiles(gemm, SETTLED, kernel=kernel, vary=vary)
    needed = {use.tile: (use.wall, use.needed_bytes) for use in ranking.rejected}
    assert needed["64x256x256"] == ("Acc", 64 * 256 * 4 * 2 * 2)
    assert needed["64x128x512"] == ("Mat", (64 + 128 * 2) * 512 * 2 * 2)
    assert any("starts from the nearest tile that fits" in note for note in ranking.notes)


def test_a_soft_wall_costs_drains_and_restreamed_operands():
    gemm, soft = Gemm(m=256, n=256, k=512), l2sim.load_kernel(tile="256x256x256", acc_wall="soft")
    cut = l2sim.simulate(gemm, ROUND_CHIP, kernel=soft)
    whole = l2sim.simulate(gemm, ROUND_CHIP.replace(l0c_size="256KiB"), kernel=soft)
    assert cut.operands["B"].read_bytes == 2 * whole.operands["B"].read_bytes
    assert cut.time_us == l2sim.simulate(gemm, ROUND_CHIP, kernel=soft.replace(tile_m=128)).time_us
    # The sub-tiles stay on one core.
    assert l2sim.simulate(gemm, ROUND_CHIP.replace(cores=2), kernel=soft).block_dim == 1
    estimate = l2sim.simulate(gemm, ROUND_CHIP, kernel=soft, engine="analytic")
    assert estimate.operands["B"].read_bytes == cut.operands["B"].read_bytes


def test_a_soft_wall_rejects_no_tile(cli):
    problem = "-m 3072 -n 2048 -k 1024 --set kernel.acc_wall=soft --tile 256x256x256"
    command = f"tune {problem} --tiles --vary tile_m=256 --vary tile_n=256 --vary tile_k=256,512"
    command += " --set unsettled=none"
    found = cli.json(command)
    assert [(use["tile"], use["wall"]) for use in found["rejected"]] == [("256x256x512", "Mat")]
    assert (found["recommended"]["drains"], found["layout"]["sub_tile"]) == (2, [128, 256])
    again = cli.json(f"simulate {problem} {found['recommended']['flags']}")
    assert again["time_us"] == found["recommended"]["time_us"]
    assert "2 sub-tiles of 128x256" in cli.text(f"{command} --verbose")


def test_short_rows_stay_where_no_long_ones_fit():
    gemm = Gemm(m=1024, n=1024, k=1024, a_layout="km", b_layout="kn")
    ranking = l2sim.tune_tiles(gemm, SETTLED, vary=SMALL_SPACE)
    assert "floor" not in {use.wall for use in ranking.rejected}
    assert any("its time allows for that" in note for note in ranking.notes)


def test_staging_is_derived_and_rejects_nothing():
    ranking = l2sim.tune_tiles(Gemm(m=16, n=12288, k=1024), SETTLED, vary=only("16x512x128"))
    assert not ranking.rejected
    wide = next(candidate for candidate in ranking.candidates if candidate.tile == "16x512x128")
    assert wide.kernel.l0_depth == 32  # 512 x 32 x 2 B, twice, is all of L0B
    assert all(use.needed_bytes <= use.limit_bytes for use in ranking.layout.staging)


def test_a_vector_consumer_limits_only_a_fragment_that_is_tied_to_the_tile():
    gemm = Gemm(m=1536, n=1536, k=1024)
    free, tied = (
        l2sim.tune_tiles(gemm, SETTLED, vary=SMALL_SPACE, vector=f"buffers=3,rows={rows}")
        for rows in ("auto", "tile")
    )
    assert (free.recommended.tile, free.layout.vector_fragment) == ("128x256x256", (64, 256))
    assert "Vec" not in {use.wall for use in free.rejected}
    needed = {use.tile: use.needed_bytes for use in tied.rejected if use.wall == "Vec"}
    assert needed == {"128x256x256": 128 * 256 * 4 * 3}
    assert tied.recommended.time_us > free.recommended.time_us
    # Each core stores 3 tiles of 64 KiB once more.
    least_us = 3 * 65536 / SETTLED.store_bytes_per_cycle / SETTLED.clock_hz * 1e6
    assert least_us < free.layout.vector_us < 5 * least_us


def test_the_row_tile_is_tuned_first_against_the_experts_rows(cli):
    command = "tune --group-rows 300,0,17,64 -n 1024 -k 1024 --tiles --vary tile_m=32,128 --vary tile_k=256"
    command += " --vary tile_n=128,256 --vary split_k=1 --vary bypass=none --set unsettled=none"
    found = cli.json(command)
    assert [step["stage"] for step in found["steps"][:3]] == ["baseline", "row tile", "screen"]
    low, high = found["row_tiles"]
    assert (low["tile"], low["restreams"]) == ("32x256x256", {"1": 1, "2": 1, "10": 1})
    assert (high["restreams"], high["padded_rows"]) == ({"1": 2, "3": 1}, 4 + 15)
    again = cli.json("simulate --group-rows 300,0,17,64 -n 1024 -k 1024 " + found["recommended"]["flags"])
    assert again["operands"]["B"]["read_bytes"] == sum(found["restreams"]) * 1024 * 1024 * 2
    assert "each expert's weights" in cli.text(f"{command} --verbose")


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([("barely faster", (99.7, 99.7), {"tile_m": 64})], "recipe"),
        ([("split", (80, 80), {"split_k": 2}), ("plain", (80.3, 80.3), {"tile_m": 64})], "plain"),
        ([("split", (80, 80), {"split_k": 2}), ("plain", (81.5, 81.5), {"tile_m": 64})], "split"),
        ([("deep", (80, 80), {"buffers": 3}), ("plain", (80.3, 80.3), {"tile_m": 96})], "plain"),
        ([("beside a cliff", (70, 120), {}), ("steady", (95, 95), {"bypass": "c"})], "steady"),
    ],
)
def test_among_ties_the_simplest_is_kept(others, expected):
    recipe = GemmCase.of(Gemm(m=4096, n=4096, k=4096), l2sim.load_soc(), "n-group", "pto")
    times, names = {recipe: {"default": 100, "other": 100}}, {recipe: "recipe"}
    for name, times_us, kernel in others:
        case = recipe.with_kernel(name=name, **kernel)
        times[case], names[case] = dict(zip(("default", "other"), times_us, strict=True)), name
    assert names[ClearWin().choose(times, recipe)] == expected


def test_threads_do_not_change_the_answer_and_progress_only_rises():
    gemm, heard = Gemm(m=600, n=1024, k=2048), []
    alone = l2sim.tune_tiles(gemm, vary=SMALL_SPACE, workers=1, progress=lambda *at: heard.append(at))
    assert alone == l2sim.tune_tiles(gemm, vary=SMALL_SPACE, workers=3)
    assert_counts_runs(heard)
    assert alone.to_frame()["recommended"].sum() == 1


def test_other_families_and_the_analytic_engine():
    gemm = Gemm(m=640, n=1280, k=2048)
    ranking = l2sim.tune_tiles(gemm, SETTLED, "all", vary=only("128x256x256") | {"split_k": 1})
    assert ranking.recommended.schedule.startswith("aswt")  # only it cuts the 25th tile among the cores
    assert l2sim.tune_tiles(gemm, vary=SMALL_SPACE, engine="analytic").recommended.model == "analytic"


def test_short_list_is_a_file_of_cases_to_time(cli, tmp_path):
    path = tmp_path / "cases.csv"
    found = cli.json(f"tune {SIZES} --tiles {FEW} --set cores=20 --set unsettled=none --shortlist", path)
    cases = read_measurements(path)
    assert {"recipe", "recommended"} <= {case.labels["role"] for case in cases}
    assert {case.time_us for case in cases} == {None}
    times_us = [
        l2sim.simulate(case.gemm, case.soc, case.schedule, kernel=case.kernel).time_us for case in cases
    ]
    assert times_us == [candidate["time_us"] for candidate in found["candidates"] if candidate["finalist"]]

    write_measurements(
        path, [replace(case, time_us=1.1 * t) for case, t in zip(cases, times_us, strict=True)]
    )
    assert cli.json("confirm --times", path)["spearman"] == pytest.approx(1)


def test_many_shapes_and_a_picture(cli, tmp_path):
    vary = "--tiles --vary tile_m=64 --vary tile_n=64,128 --vary tile_k=256 --set unsettled=none"
    alone = cli.json(f"tune -m 64 -n 512 -k 1024 {vary} --plot", tmp_path / "tiles.svg")
    assert "<svg" in (tmp_path / "tiles.svg").read_text()
    (tmp_path / "shapes.csv").write_text("m,n,k\n64,512,1024\n")
    (row,) = cli.json(f"tune {vary} --shapes", tmp_path / "shapes.csv")["rows"]
    assert row["time_us"] == alone["recommended"]["time_us"]


@settings(max_examples=40)
@given(small_cases())
def test_the_floor_that_prunes_tiles_is_never_above_a_simulated_time(case):
    floor_us = least_time_us(case["gemm"], case["kernel"], case["soc"])
    assert floor_us <= l2sim.simulate(**case).time_us


@settings(max_examples=6)
@given(small_cases())
def test_any_problem_gets_an_answer_that_simulate_repeats(case):
    gemm, soc, start = case["gemm"], case["soc"].replace(unsettled="none"), case["start"]
    vary = {"tile_m": [32, 64], "tile_n": [32, 64], "buffers": [2], "bypass": ["none"]}
    best = l2sim.tune_tiles(gemm, soc, kernel=case["kernel"], vary=vary, start=start).recommended
    assert l2sim.simulate(gemm, soc, best.schedule, kernel=best.kernel, start=start).time_us == best.time_us


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--vary tile_m=64", "add --tiles"),
        ("--tiles --vary tile_x=64", "unknown axis 'tile_x'"),
        ("--tiles --vary tile_m=0", "tile_m is '0'"),
        ("--tiles --vary tile_m=", "tile_m is ''"),
        ("--tiles --vary tile_m=512 --vary tile_n=512", "no tile fits Ascend910B2"),
        ("--tiles --vary bypass=a+b --soc 310P3", "cannot bypass"),
        ("--tiles --vector rows=3", "no value for buffers"),
        ("--tiles --vector buffers=2,rows=4096", "of UB"),
        ("--tiles --schedules zigzag", "unknown schedule"),
        ("--tiles --dtype fp8", "lacks"),
        ("--tiles --shortlist no/such/folder/a.csv", "cannot write"),
        ("--export a.csv", "give --shapes"),
        ("--plot a.bmp", "must end in"),
    ],
)
def test_bad_input(cli, flags, words):
    assert words in cli.error(f"tune {SIZES} {flags}")
