"""What a sweep varies and returns. test_sweep_running.py has checkpoints and executors."""

import json

import pandas as pd
import pytest
from internals import MIB, Fastest, Shape, open_assumptions, values_of
from support import ROUND_CHIP

import l2sim
from l2sim import repeat_sweep

GEMM = l2sim.Gemm(m=1024, n=2048, k=1024)
PROBLEM = "-m 1024 -n 2048 -k 1024"
CHIP = l2sim.load_soc("910B2", l2_size="3MiB", cores=4)


@pytest.mark.parametrize(
    ("key", "given", "values"),
    [
        ("cores", "20, 24,20,", [20, 24]),
        ("cores", range(2, 5), [2, 3, 4]),
        ("cores", 7, [7]),
        ("group_m", "4,3000", [4, 3000]),
        ("width", "1..3,8", [1, 2, 3, 8]),
        ("l2_size", "32MiB:100MiB:32MiB", [32 * MIB, 64 * MIB, 96 * MIB]),
        ("soc.l2_size_bytes", "16MiB:64MiB:x2", [16 * MIB, 32 * MIB, 64 * MIB]),
        ("memory-bandwidth", "0.8TB/s:1.2TB/s:200GB/s", [0.8e12, 1e12, 1.2e12]),
        ("jitter", "0.1:0.3:0.1", [0.1, 0.2, 0.3]),
        ("tile", "128x256x64,64X64", ["128x256x64", "64x64"]),
        ("kernel.bypass", "none;a;a,b", [(), ("a",), ("a", "b")]),
        ("schedule", "n-group:width=2,zigzag=false,spmd", ["n-group:width=2,zigzag=false", "spmd"]),
    ],
)
def test_lists_and_ranges(key, given, values):
    assert values_of(key, given) == values


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "at least one key"),
        ("--vary cores", "KEY=VALUE"),
        ("--vary cores=", "no values"),
        ("--vary l2_sise=1MiB", "l2_size"),
        ("--vary cores=4,0", "cores is '0'"),
        ("--vary clock=nan", "clock is 'nan'"),
        ("--vary cores=8:4", "rising"),
        ("--vary cores=4:8:0", "rising"),
        ("--vary cores=4:8:x1", "rising"),
        ("--vary jitter=0:0.5:x2", "rising"),
        ("--vary cores=4:8:0.5", "cores is 4.5"),
        ("--vary dtype=fp16:int8", "LOW:HIGH"),
        ("--vary l2_size=1MiB:1GiB", "larger step"),
        ("--vary cores=1:1000 --vary seed=0:9999", "10,000,000 runs"),
        ("--vary cores=1 --vary cores=2", "twice"),
        ("--vary cores=1 --vary soc.cores=2", "one setting"),
        ("--vary width=1,2 --retune", "retune chooses"),
        ("--vary tile=512x512x512 --out x.csv", "no point can run"),
        ("--vary cores=1 --out x.xlsx", ".parquet"),
        ("--vary cores=1 --out missing/x.csv", "cannot write"),
        ("--vary cores=1 --plot x.png --picture heat-map", "two varied keys"),
        ("--vary cores=1 --workers 0", "workers is 0"),
        ("--repeat x.json", "leave out"),
    ],
)
def test_bad_input_is_named(cli, arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in cli.error(f"sweep {PROBLEM} {arguments}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("engine", ["analytic", "event"])
def test_each_row_is_what_simulate_gives(engine):
    vary = {"cores": [2, 5], "l2_size": "1MiB,8MiB", "k": [512, 2048], "buffers": [1, 2], "width": [1, 3]}
    rows = l2sim.sweep(GEMM, vary, "910B2", engine=engine).rows
    assert len({row["time_us"] for row in rows}) > 16
    for row in rows:
        result = l2sim.simulate(
            GEMM.replace(k=row["k"]),
            l2sim.load_soc("910B2", cores=row["cores"], l2_size=row["l2_size"]),
            f"n-group:width={row['width']}",
            kernel=l2sim.load_kernel(buffers=row["buffers"]),
            engine=engine,
        )
        assert row["memory_write_bytes"] == result.memory_write_bytes
        for key in ("time_us", "tflops", "l2_read_hit_rate", "memory_read_bytes", "bottleneck", "schedule"):
            assert row[key] == getattr(result, key)


def test_an_analytic_sweep_names_the_policies_that_it_ignores():
    def notes(vary, soc=CHIP, engine="analytic"):
        return " ".join(l2sim.sweep(GEMM, vary, soc, engine=engine).notes)

    assert "l2_replacement is fifo" in notes({"l2_replacement": "lru,fifo"})
    assert "l2_merging is refetch" in notes({"cores": [2]}, CHIP.replace(l2_merging="refetch"))
    assert "analytic" not in notes({"cores": [2]}) + notes({"l2_replacement": "fifo"}, engine="event")


def test_more_cores_or_a_faster_clock_bring_no_more_memory_bandwidth():
    chip = ROUND_CHIP.replace(memory_bandwidth="1GB/s", cores=2)
    for row in l2sim.sweep(GEMM, {"cores": [2, 8], "clock": "1GHz,2GHz"}, chip).rows:
        assert row["time_us"] == pytest.approx(row["memory_read_bytes"] / 1e3, rel=0.03)


def test_sets_and_the_recipes_width_follow_the_size():
    by_size = l2sim.sweep(GEMM, {"l2_size": "1MiB,8MiB", "l2_ways": [8]}, CHIP).rows
    by_sets = l2sim.sweep(GEMM, {"l2_sets": [256, 2048], "l2_ways": [8]}, CHIP).rows
    assert [row["time_us"] for row in by_size] == [row["time_us"] for row in by_sets]
    assert [row["schedule"] for row in by_size] == ["n-group:width=1", "n-group:width=5"]


@pytest.mark.parametrize("engine", ["analytic", "event"])
def test_retuning_finds_the_width_that_trying_them_all_does(engine):
    vary = {"l2_size": "2MiB,3MiB,16MiB"}
    every = l2sim.sweep(GEMM, vary | {"width": "1:8"}, CHIP, engine=engine).to_frame()
    retuned = l2sim.sweep(GEMM, vary, CHIP, "n-group:width=1", retune=True, engine=engine).to_frame()
    assert list(retuned.time_us) == pytest.approx(list(every.groupby("l2_size").time_us.min()), rel=0.01)
    assert (retuned.time_us.to_numpy() < every[every.width == 1].time_us.to_numpy()).any()


def test_retuning_settles_the_narrowest_of_a_plateau_as_well_as_the_fastest():
    times_us = [150, 102, 102, 101, 100.2, 100, 100, 100.1, 140]
    times = {place: {"default": time_us} for place, time_us in enumerate(times_us)}
    assert Fastest().shortlist(times, None, 3) == [1, 2, 3, 4, 5, 7]


def test_the_spread_has_every_open_assumption():
    (row,) = l2sim.sweep(GEMM, {"cores": [4]}, CHIP, spread=True).rows
    times = {name: l2sim.simulate(GEMM, CHIP, assume=name).time_us for name in open_assumptions(CHIP)}
    assert {name: row[f"times_us.{name}"] for name in times} == times
    assert min(times.values()) == row["min_time_us"] < row["max_time_us"] == max(times.values())


def test_a_shape_list_is_summed_by_its_counts():
    shapes = [Shape("big", GEMM, 3), Shape("small", GEMM.replace(m=128), 10)]
    result = l2sim.sweep(shapes, {"cores": [2, 4]}, CHIP)
    each = result.to_frame(by_shape=True)
    assert list(each["shape"]) == ["big", "small"] * 2
    for key in ("time_us", "memory_read_bytes"):
        totals = (each[key] * each["count"]).groupby(each["cores"]).sum()
        assert list(result.to_frame()[key]) == pytest.approx(list(totals))


def test_a_point_that_cannot_run_does_not_stop_the_others(cli):
    command = f"sweep {PROBLEM} --vary tile=128x128x128,512x512x512 --spread"
    good, bad = cli.json(command)["rows"]
    assert good["time_us"] > 0
    assert (bad["time_us"], good["reason"]) == (None, None)
    assert "1 of 2 points cannot run" in cli.text(command)


def test_schedules_keep_the_names_that_they_were_given():
    names = ["tilelang", "triton:group_m=8", "n-group"]
    assert [row["schedule"] for row in l2sim.sweep(GEMM, {"schedule": names}).rows] == names


def test_the_command_gives_base_units_and_keeps_set_for_each_chip(cli):
    rows = cli.json("sweep -n 512 -k 512 --vary m=256 --vary soc=910B2,910B4 --vary clock=1GHz --set cores=1")
    assert [(row["soc"], row["clock"]) for row in rows["rows"]] == [
        ("Ascend910B2", 1e9),
        ("Ascend910B4", 1e9),
    ]
    alone = cli.json("simulate -m 256 -n 512 -k 512 --soc 910B4 --set cores=1 --set clock=1GHz")
    assert rows["rows"][1]["time_us"] == alone["time_us"]


@pytest.mark.parametrize("name", ["out.csv", "out.json", "out.parquet"])
def test_a_saved_result_repeats_without_the_files_that_it_came_from(cli, tmp_path, name):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
    chip, path = tmp_path / "chip.toml", tmp_path / name
    chip.write_text('extends = "910B4"\nname = "=mine"\ncores = 3\n')
    vary = "--vary split_k=1,auto --vary bypass=none;a,b --vary schedule=spmd,n-group --spread --start warm"
    first = cli.json(f"sweep {PROBLEM} {vary} --vary", f"soc={chip},910B2", "--out", path)
    chip.unlink()
    assert not list(tmp_path.glob("*.checkpoint"))
    assert cli.json("sweep --repeat", path) == first
    assert (first["format"], first["inputs"]["l2sim"]) == (2, l2sim.__version__)
    if name != "out.json":
        frame = pd.read_csv(path) if name == "out.csv" else pd.read_parquet(path)
        assert list(frame.time_us) == pytest.approx([row["time_us"] for row in first["rows"]])
        assert frame.soc[0] == ("'=mine" if name == "out.csv" else "=mine")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 3}, "format is 3"),
        ({"schedules": ["evil.py:order"]}, "unknown schedule"),
        ({"schedules": [{"function": "mine"}]}, "never runs code"),
        ({"socs": [3]}, "not the inputs"),
        ({"socs": []}, "at least one"),
        ({"vary": [["cores", [0]]]}, "cores is 0"),
    ],
)
def test_inputs_that_cannot_be_repeated_are_refused(tmp_path, change, words):
    path = tmp_path / "out.json"
    path.write_text(json.dumps({"inputs": l2sim.sweep(GEMM, {"cores": [2]}).inputs | change}))
    with pytest.raises(l2sim.InputError, match=words):
        repeat_sweep(path)


def test_results_are_tables_in_a_notebook_and_names_stay_text():
    chip = CHIP.replace(name="<b>$x$")
    html = l2sim.sweep(GEMM, {"soc": [chip, CHIP]})._repr_html_()
    assert "<table" in html
    assert "&lt;b&gt;$x$" in html
    assert "<b>" not in l2sim.sweep(GEMM, {"cores": [1]}, chip.replace(caution="<b>"))._repr_html_()
