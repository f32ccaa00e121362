"""`tune --shapes` and its exports."""

import json
import runpy
import shutil
import subprocess

import pytest
from internals import Runner, Shape
from support import ROUND_CHIP

import l2sim
from l2sim import Gemm, InputError, load_shapes, tune_shapes

SOC = ROUND_CHIP.replace(name="small", l2_size="16MiB", cores=4, memory_bandwidth="20GB/s")
LARGE, SMALL = Gemm(m=8192, n=4096, k=1024), Gemm(m=128, n=256, k=256, b_layout="kn")
EXPERTS = Gemm(group_rows=(100, 0, 300), n=512, k=256)
HOSTILE = "=cmd|\"*/ ??/ \\\n#include <x> ${a} ''' 层1"
SHAPES = [Shape("large", LARGE, 3), Shape(HOSTILE, SMALL, 50), Shape("experts", EXPERTS)]


@pytest.fixture(scope="module")
def tuning():
    return tune_shapes(SHAPES, [SOC, "910B4"])


def test_each_row_is_what_tune_gives_and_totals_weigh_by_count(tuning):
    rankings = [l2sim.tune(shape.gemm, SOC) for shape in SHAPES]
    chosen = [(row.shape, row.schedule, row.time_us) for row in tuning.rows[:3]]
    assert chosen == [
        (s, r.recommended.schedule, r.recommended.time_us) for s, r in zip(SHAPES, rankings, strict=True)
    ]
    after = sum(s.count * r.recommended.time_us for s, r in zip(SHAPES, rankings, strict=True))
    before = sum(s.count * r.recipe.time_us for s, r in zip(SHAPES, rankings, strict=True))
    assert after < before
    assert tuning.totals["small"].gain == pytest.approx(1 - after / before)
    assert list(tuning.totals) == ["small", "Ascend910B4"]
    assert len(tuning.to_frame()) == 6


def test_shapes_side_by_side_give_the_same_answer():
    gemms = [Gemm(m=256, n=256 * n, k=256) for n in range(1, 9)]
    assert tune_shapes(gemms, SOC, workers=1).to_dict() == tune_shapes(gemms, SOC, workers=2).to_dict()


@pytest.mark.slow
def test_alone_in_a_long_list_and_with_the_tile_pinned_a_shape_gets_one_answer():
    gemm, kernel = Gemm(m=4096, n=7168, k=8192), l2sim.load_kernel()
    others = [Gemm(m=128, n=256, k=256 * panels) for panels in range(1, 17)]
    axes = ("tile_m", "tile_n", "tile_k", "buffers", "split_k", "bypass")
    alone = l2sim.tune(gemm, "910B2")
    listed = tune_shapes([gemm, *others], "910B2").rows[0].ranking
    pinned = l2sim.tune_tiles(gemm, "910B2", vary={axis: [getattr(kernel, axis)] for axis in axes})
    assert listed == alone
    assert (pinned.recommended.width, pinned.gains) == (alone.recommended.width, alone.gains)


def test_a_shape_that_the_chip_cannot_run_is_named():
    tuning = tune_shapes({"fp8": SMALL.replace(dtype="fp8"), "fine": SMALL, "again": SMALL})
    assert [row.shape.name for row in tuning.rows] == ["fine", "again"]
    assert str(tuning.skipped[0]).startswith("fp8: dtype is fp8, which Ascend910B2 lacks")
    with pytest.raises(InputError, match="no shape could be tuned"):
        tune_shapes([SMALL.replace(dtype="fp8")])
    with pytest.raises(InputError, match="2 of the chips are named small"):
        tune_shapes([SMALL], [SOC, SOC])


def test_the_csv_export_is_a_shape_list(tuning, tmp_path):
    tuning.export(tmp_path / "out.csv")
    assert list(load_shapes(tmp_path / "out.csv")) == SHAPES * 2


def test_the_json_and_python_exports_go_by_chip(tuning, tmp_path):
    for name in ("out.json", "out.py"):
        tuning.export(tmp_path / name)
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["format"], saved["socs"]["Ascend910B4"][0]["width"]) == (1, tuning.rows[3].width)
    choices = runpy.run_path(str(tmp_path / "out.py"))["CHOICES"]["small"]
    assert choices[8192, 4096, 1024, "fp16", "mk", "nk", 1]["width"] == tuning.rows[0].width
    assert choices[128, 256, 256, "fp16", "mk", "kn", 1]["name"] == HOSTILE
    assert choices[400, 512, 256, "fp16", "mk", "nk", 3]["name"] == "experts"


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_the_header_compiles_and_finds_each_choice(tuning, tmp_path):
    tuning.export(tmp_path / "out.h")
    (tmp_path / "main.cpp").write_text(
        '#include <cstdio>\n#include "out.h"\nint main() {\n'
        '  std::printf("%d %d %s", int(l2sim::FindChoice("small", 8192, 4096, 1024, "fp16")->width),\n'
        '              l2sim::FindChoice("other", 8192, 4096, 1024, "fp16") == nullptr,\n'
        '              l2sim::FindChoice("small", 128, 256, 256, "fp16", "mk", "kn")->name);\n}\n'
    )
    subprocess.run(
        ["c++", "-std=c++11", "-Wall", "-Werror", "main.cpp", "-o", "main"], cwd=tmp_path, check=True
    )
    printed = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout.decode()
    assert printed == f"{tuning.rows[0].width} 1 {HOSTILE}"


def test_the_command(cli, tmp_path):
    (path := tmp_path / "s.csv").write_text("name,m,n,k\n[red]up\x1b,256,512,256\nbad,0,1,1\n")
    found = cli.json("tune --soc 910B2,910B4 --dtype bf16 --export", tmp_path / "out.h", "--shapes", path)
    assert [(row["soc"], row["dtype"]) for row in found["rows"]] == [
        ("Ascend910B2", "bf16"),
        ("Ascend910B4", "bf16"),
    ]
    assert (found["skipped"][0]["name"], (tmp_path / "out.h").exists()) == ("bad", True)
    text = cli.text("tune --shapes", path)
    assert all(part in text for part in ("[red]up\\x1b", "Total:", "Skipped: bad"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shapes llama-3-8b --tokens 8 --plot a.png", "is for one shape"),
        ("--tokens 8", "--tokens needs a model"),
        ("--shapes llama-3-8b --tokens 8 -m 8", "each shape has its own"),
        ("--shapes llama-3-8b --tokens 8 --export out.txt", "it must end in .csv"),
        ("--shapes llama-3-8b --tokens 8 --export absent/out.csv", "cannot write"),
    ],
)
def test_bad_flags_are_refused_before_any_search(cli, monkeypatch, flags, message):
    monkeypatch.setattr(Runner, "outcomes", lambda *_: pytest.fail("the search began"))
    assert message in cli.error(f"tune {flags}")


def test_tiles_for_every_shape(cli, tmp_path):
    (path := tmp_path / "s.csv").write_text("m,n,k\n64,1024,2048\n")
    (row,) = cli.json("tune --tiles --engine analytic --shapes", path)["rows"]
    assert row["tile"] != "128x256x256"
    assert row["gain"] > 0
    again = cli.json(f"simulate -m 64 -n 1024 -k 2048 --engine analytic {row['flags']}")
    assert again["time_us"] == pytest.approx(row["time_us"])


def test_a_long_line_of_flags_stays_out_of_the_table(cli, tmp_path):
    (path := tmp_path / "s.csv").write_text("m,n,k\n16,512,2048\n16,4096,2048\n")
    kernels, _, table = cli.text("tune -v --kernel cann --engine analytic --shapes", path).partition("(us)")
    assert ("--set" in kernels, "--set" in table.partition("Total:")[0]) == (True, False)
