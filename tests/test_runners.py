"""The script for pto-isa's runner, against a stand-in with its flags; and the candidates for mstuner."""

import runpy
import subprocess
import sys
from collections import namedtuple
from dataclasses import make_dataclass

import pytest

import l2sim
from l2sim.confirmation.time_pto_isa import resized, time_in
from l2sim.readers.measurements import read_measurements

STAND_IN = """
import argparse
from helper import US_PER_WIDTH

CASE_PRESETS: dict = {"cube": dict(m=6144, n=6144, k=6144, base_m=128)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--case", default="cube", choices=CASE_PRESETS)
    parser.add_argument("--soc", default="Ascend910B2")
    parser.add_argument("--benchmark", action="store_true")
    parser.add_argument("--swizzle-count-n", type=int)
    given = parser.parse_args()
    case = CASE_PRESETS[given.case]
    assert given.soc == "Ascend910B4" and case["base_m"] == 128
    assert given.swizzle_count_n != 3, "wrong product"
    if given.benchmark:
        ours_us = case["m"] / 8 + US_PER_WIDTH * given.swizzle_count_n
        for name, us in (("pto", ours_us), ("torch.matmul", 7)):
            print(f"{name}: {us / 1e3:.3f} ms, {2 * case['m'] * case['n'] * case['k'] / us / 1e6:.2f} TFLOPS")
"""
SHAPE = "-m 640 -n 1280 -k 1024 --soc 910B4"


def test_the_script_fills_in_the_file_on_a_machine_without_l2sim(cli, tmp_path):
    (folder := tmp_path / "pto-isa/kernels/python/gemm").mkdir(parents=True)
    (folder / "run.py").write_text(STAND_IN)
    (folder / "helper.py").write_text("US_PER_WIDTH = 10.25")
    times, script = tmp_path / "Ann's times.csv", tmp_path / "time_it.py"
    widths = " ".join(f"--schedule n-group:width={width}" for width in (1, 3, 4))
    said = cli.text(f"confirm {SHAPE} {widths} --schedule spmd --script", script, "--write-candidates", times)
    assert "leaves out 1 " in said

    def run(*arguments):
        return subprocess.run([sys.executable, "-IS", script, *arguments], capture_output=True, text=True)

    assert "give pto-isa's checkout" in run(tmp_path).stderr
    first = run(tmp_path / "pto-isa", "--rounds", "2")
    assert (first.returncode, first.stderr.count("AssertionError: wrong product")) == (1, 1)
    rows = read_measurements(times)
    assert {row.start for row in rows} == {"rotating"}
    found = {row.schedule: row.time_us for row in rows if row.time_us}
    assert found == pytest.approx({f"n-group:width={w}": 80 + 10.25 * w for w in (1, 4, 5)}, rel=1e-3)
    assert l2sim.confirm(times=times).shapes[0].measured_best == ["n-group:width=1"]
    # Only the row that failed is tried again.
    assert "Round" not in run(folder / "run.py").stdout
    assert (folder / "run.py").read_text() == STAND_IN


Named, Record = namedtuple("Named", "K M N"), make_dataclass("Record", ["m", "n", "k"], frozen=True)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ({"M": 8, "N": 8, "K": 8, "tile": 8}, {"M": 1, "N": 2, "K": 3, "tile": 8}),
        ((5632, 6144, 1536, "x"), (1, 3, 2, "x")),
        (Named(8, 8, 8), Named(3, 1, 2)),
        (Record(8, 8, 8), Record(1, 2, 3)),
        ((6144, 6144, 6144), None),
    ],
)
def test_a_preset_of_any_form_is_resized(preset, expected):
    assert resized(preset, [1, 2, 3]) == expected


@pytest.mark.parametrize(
    "output",
    [
        "torch.matmul: 0.020 ms, 162.74 TFLOPS\nkernel: 0.035 ms, 91.15 TFLOPS",
        "avg_ms=0.035 tflops=91.15 torch_ms=0.020 torch_tflops=162.74",
        "verify: passed\nlatency 35.34 us",
    ],
)
def test_the_kernels_time_is_read_and_not_torchs(output):
    assert time_in(output, 2 * 512 * 1536 * 2048) == pytest.approx(35.34, abs=0.01)


@pytest.mark.parametrize("output", ["passed", "a: 0.035 ms\nb: 0.020 ms", "1.6 ms, 290 TFLOPS"])
def test_a_doubtful_time_is_refused(output):
    with pytest.raises(ValueError, match="its "):
        time_in(output, 2 * 512 * 1536 * 2048)


def test_mstuners_names_read_back_as_the_same_candidates(cli, tmp_path):
    orders = "--schedule m-group:width=3 --schedule n-group:width=2"
    files = ("--write-candidates", tmp_path / "mine.csv", "--script", tmp_path / "space.py")
    cli.text(f"confirm {SHAPE} --kernel catlass {orders}", *files)
    rows = read_measurements(tmp_path / "mine.csv")
    lines = [
        f"9,catlass_gemm_00_basic_matmul_{row.labels['mstuner']},640,1280,1024,fp16:row,fp16:column,fp16:row"
        for row in rows
    ]
    (tmp_path / "results.csv").write_text("\n".join(["task_duration(us),description,m,n,k,A,B,C", *lines]))
    judged = l2sim.confirm(times=tmp_path / "results.csv", soc="910B4")
    assert {row.schedule for row in judged.candidates} == {row.schedule for row in rows}
    space = runpy.run_path(tmp_path / "space.py")
    assert space["tile_shapes"] == [((128, 256, 256), (128, 256, 64))]
    assert [name[-6:] for name in space["block_swizzle_descriptions"]] == ["<3, 0>", "<2, 1>", "<5, 1>"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-m 100 -n 256 -k 512", "would not build"),
        ("-m 128 -n 256 -k 512 --tile 128x128x256", "no flags for the tile"),
    ],
)
def test_a_script_that_could_time_nothing_is_refused(cli, tmp_path, flags, cause):
    files = ("--write-candidates", tmp_path / "mine.csv", "--script", tmp_path / "mine.py")
    assert cause in cli.error(f"confirm {flags} --schedule n-group:width=1", *files)
    assert "write_candidates" in cli.error(f"confirm {flags} --device cpu", *files[2:])
    assert not list(tmp_path.iterdir())
