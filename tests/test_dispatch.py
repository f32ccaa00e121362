"""Dispatch tables over ranges of M, and the exports that answer for any M."""

import runpy
import shutil
import subprocess
from itertools import pairwise

import pytest
from internals import Model, Shape

import l2sim
from l2sim import Gemm, InputError, load_shapes, tune_shapes

SOC = "Ascend910B2"
SHAPES = [
    Shape("narrow", Gemm(m=700, n=1024, k=2048), m_min=1),
    Shape("wide", Gemm(m=700, n=4096, k=1024), m_min=1),
]
FEW = {"tile_m": [32, 128], "tile_n": [64, 128, 256], "tile_k": [256, 512]}
QUICK = {"workers": 1, "engine": "analytic"}
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")


@pytest.fixture(scope="module")
def tables():
    return tune_shapes(SHAPES, max_kernels=2, vary=FEW, workers=1)


def range_at(tables, name, m):
    return next(part for part in tables.ranges if part.shape.name == name and m <= part.m_max)


def run_cpp(folder, calls):
    """The name, tile N and width that each call finds in out.h."""
    body = "".join(f"  show(l2sim::{call});\n" for call in calls)
    (folder / "main.cpp").write_text(
        '#include <cstdio>\n#include "out.h"\nstatic void show(const l2sim::Choice* c) {\n'
        '  if (c) std::printf("%s %d %d\\n", c->name, int(c->tile_n), int(c->width));\n'
        '  else std::puts("none");\n'
        f"}}\nint main() {{\n{body}}}\n"
    )
    flags = ["-std=c++11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(["c++", *flags, "main.cpp", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], capture_output=True, check=True, text=True).stdout.splitlines()


def test_ranges_cover_every_m_once_with_few_kernels(tables):
    assert len({part.kernel for part in tables.ranges}) == 2
    for shape in SHAPES:
        parts = [part for part in tables.ranges if part.shape.name == shape.name]
        assert (parts[0].m_min, parts[-1].m_max) == (1, 700)
        for below, above in pairwise(parts):
            assert above.m_min == below.m_max + 1
            assert above.flags != below.flags


def test_no_range_is_slower_than_the_baseline_and_its_flags_select_it(tables, cli):
    assert max(part.gain for part in tables.ranges) > 0.1
    for part in tables.ranges:
        gemm = part.shape.gemm
        again = cli.json(f"simulate -m {part.m_max} -n {gemm.n} -k {gemm.k} --cache block {part.flags}")
        assert again["time_us"] == pytest.approx(part.time_us, rel=0.01)
        assert part.time_us <= part.baseline_time_us


def test_the_loss_is_that_of_tuning_unused_sizes_alone(tables):
    ends = {(part.shape.name, part.m_max) for part in tables.ranges}
    for check in tables.checks:
        assert check.held_out
        assert (check.name, check.m) not in ends
    check = max(tables.checks, key=lambda check: check.loss)
    part = range_at(tables, check.name, check.m)
    gemm = part.shape.gemm.replace(m=check.m)
    alone_us = l2sim.tune_tiles(gemm, vary=FEW).recommended.time_us
    table_us = l2sim.simulate(gemm, schedule=part.schedule, kernel=part.kernel).time_us
    assert tables.worst_loss == pytest.approx(max(0, table_us / alone_us - 1), abs=0.015)
    assert tables.mean_loss < tables.baseline_loss / 2


def test_the_plot_has_each_loss(tables):
    lines = {line.get_label(): line for line in l2sim.plot(tables).lines}
    losses = {check.m: 100 * check.loss for check in tables.checks if check.name == "wide"}
    assert dict(lines["wide"].get_xydata()) == losses


def test_both_exports_answer_for_any_m(tables, tmp_path):
    for name in ("out.py", "out.h", "out.csv"):
        tables.export(tmp_path / name)
    module = runpy.run_path(str(tmp_path / "out.py"))
    sizes = sorted({m + step for part in tables.ranges for m in (part.m_min, part.m_max) for step in (0, 1)})
    expected = [range_at(tables, "wide", min(m, 700)) for m in [*sizes, 10**6]]
    chosen = [module["choose"](SOC, m, 4096, 1024, "fp16") for m in [*sizes, 10**6]]
    assert [(found["tile_n"], found["schedule"]) for found in chosen] == [
        (part.kernel.tile_n, part.schedule) for part in expected
    ]
    assert module["choose"](SOC, 8, 4096, 1024, "int8") is None
    assert module["CHOICES"][SOC][700, 4096, 1024, "fp16", "mk", "nk", 1] == chosen[-1]
    assert "padded to a multiple of" in chosen[0]["why_not_buildable"]
    assert list(load_shapes(tmp_path / "out.csv")) == [part.shape for part in tables.ranges]
    if shutil.which("c++"):
        calls = [f'Choose("{SOC}", {m}, 4096, 1024, "fp16")' for m in [*sizes, 10**6]]
        lines = [f"wide {part.kernel.tile_n} {part.width}" for part in expected]
        assert run_cpp(tmp_path, [*calls, f'Choose("{SOC}", 8, 4097, 1024, "fp16")']) == [*lines, "none"]


@needs_compiler
def test_two_choices_never_share_a_key(tmp_path):
    even, skew = (Gemm(group_rows=rows, n=8192, k=8192) for rows in ([1024] * 4, [4000, 32, 32, 32]))
    tuning = tune_shapes({"skew": skew, "even": even, "nz": Gemm(m=64, n=512, k=512, b_layout="nz")}, **QUICK)
    assert tuning.rows[0].schedule != tuning.rows[1].schedule
    detail = "group_rows=4000,32,32,32"
    assert any(note.startswith("skew") and detail in note for note in tuning.notes)
    for name in ("out.py", "out.h"):
        tuning.export(tmp_path / name)
    module, key = runpy.run_path(str(tmp_path / "out.py")), (4096, 8192, 8192, "fp16", "mk", "nk", 4)
    assert [module["CHOICES"][SOC][each]["name"] for each in (key, (*key, detail))] == ["even", "skew"]
    assert module["choose"](SOC, *key, detail)["name"] == "skew"
    assert module["choose"](SOC, 9, 512, 512, "fp16")["name"] == "nz"
    assert module["choose"](SOC, 9, 512, 512, "fp16", "mk", "nk") is None
    arguments = f'"{SOC}", 4096, 8192, 8192, "fp16", "mk", "nk", 4'
    calls = [
        f"FindChoice({arguments})",
        f'Choose({arguments}, "{detail}")',
        f'Choose("{SOC}", 9, 512, 512, "fp16")',
    ]
    assert [line.split()[0] for line in run_cpp(tmp_path, calls)] == ["even", "skew", "nz"]


def test_neighbours_in_a_range_differ_only_for_a_gain():
    gemm = Gemm(m=4224, n=2048, k=2048)
    tables = tune_shapes(gemm, m="3968:4224", workers=1)
    for below, above in pairwise(tables.ranges):
        losses = [
            l2sim.simulate(gemm.replace(m=m), schedule=other.schedule).time_us
            / l2sim.simulate(gemm.replace(m=m), schedule=part.schedule).time_us
            for part, other in ((below, above), (above, below))
            for m in (part.m_min, part.m_max)
        ]
        assert max(losses) > 1.01
    assert {part.kernel.tile for part in tables.ranges} == {"128x256x256"}


def test_equal_weights_share_one_table_and_experts_go_by_their_total(tmp_path):
    (path := tmp_path / "s.csv").write_text(
        'name,m,n,k,m_min,group_rows\na,1:300,1024,512\nb,200:600,1024,512\nc,256,1024,512\ne,,512,512,2,"64,64"\n'
    )
    tables = tune_shapes(path, max_kernels=2, vary=FEW, **QUICK)
    assert len({range_at(tables, name, 256).flags for name in "abc"}) == 1
    assert {check.name for check in tables.checks} == {"a", "e"}
    experts = [part for part in tables.ranges if part.shape.name == "e"]
    assert (experts[0].m_min, experts[-1].shape.gemm.group_rows) == (2, (64, 64))


def test_a_model_takes_a_range_of_tokens():
    shapes = {shape.name: shape for shape in load_shapes("mixtral-8x7b", tokens="1:512")}
    assert shapes["qkv_proj"].m_range == (1, 512)
    assert shapes["experts.down_proj"].m_range == (2, 1024)


def test_a_checkpoint_and_other_workers_give_the_same_tables(tmp_path, monkeypatch):
    def by_columns(tiles_m, tiles_n):
        return [(m, n) for n in range(tiles_n) for m in range(tiles_m)]

    options = {"max_kernels": 2, "vary": FEW, "engine": "analytic", "checkpoint": tmp_path / "saved"}
    first = tune_shapes(SHAPES[1:], schedule=by_columns, workers=2, **options)
    monkeypatch.setattr(Model, "walk", lambda *_: pytest.fail("a run was made again"))
    assert tune_shapes(SHAPES[1:], schedule=by_columns, workers=1, **options).to_dict() == first.to_dict()


def test_each_type_needs_a_kernel_of_its_own():
    shapes = [SHAPES[0], Shape("int8", Gemm(m=64, n=512, k=512, dtype="int8"), m_min=1)]
    with pytest.raises(InputError, match="these shapes need at least 2"):
        tune_shapes(shapes, max_kernels=1, **QUICK)
    assert len(tune_shapes(shapes, max_kernels=2, vary=FEW, **QUICK).kernels[SOC]) == 2


def test_the_command(cli):
    command = "tune -m 1:300 -n 1024 -k 1024 --kernel catlass --max-kernels 2 --engine analytic --workers 1"
    command += " --vary tile_m=32,128 --vary tile_k=256 --vary split_k=1"
    found = cli.json(command)
    assert found["ranges"][0].keys() >= {"name", "n", "k", "m_min", "m_max", "tile", "schedule", "flags"}
    assert 0 <= found["mean_loss"] <= found["worst_loss"]
    text = " ".join(cli.text(command).split())
    assert all(part in text for part in ("Compile 2 kernels", "using L1TileShape", "tuned in full"))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("tune -m 8:1 -n 64 -k 64", "LOW:HIGH, rising"),
        ("tune -m 1:8:2 -n 64 -k 64", "LOW:HIGH, rising"),
        ("tune -m 0:8 -n 64 -k 64", "m is '0'"),
        ("tune -m 1: -n 64 -k 64", "m is ''"),
        ("tune -m 02:04 -n 64 -k 64", "a time of day"),
        ("tune -m 1:9999999 -n 64 -k 64", "the limit in a dispatch table"),
        ("tune -m 1:8 -n 64 -k 64 --max-kernels 0", "max_kernels is '0'"),
        ("tune -m 1:8 -n 64 -k 64 --dtype fp8", "no shape could be tuned"),
        ("tune -m 1:8 -n 64 -k 64 --shortlist a.csv", "is for one shape"),
        ("sweep --shapes llama-3-8b --tokens 1:8192 --vary cores=2", "tokens has 8,192 counts"),
    ],
)
def test_bad_input(cli, command, words):
    assert words in cli.error(command)


def test_a_table_recommends_no_order_that_loses_if_waiting_is_free():
    gemm = Gemm(m=2048, n=4096, k=4096)
    table = l2sim.tune_shapes(gemm, m="1024:2048", kernel="catlass", engine="analytic", workers=1)
    for row in table.to_frame().itertuples():
        chosen, usual = (
            l2sim.simulate(
                gemm.replace(m=row.m_max),
                schedule=order,
                kernel="catlass",
                engine="analytic",
                assume="no-wait",
            )
            for order in (row.schedule, None)
        )
        assert chosen.time_us <= usual.time_us
