"""These tests write a search space for mstuner_catlass, and run its commands against a stand-in."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from internals import read_measurements

import l2sim

HEADER = "m,n,k,dtype,out_dtype,a_layout,b_layout,kernel,tile,schedule,time_us"
ON_THE_910 = [
    "512,1024,1024,fp16,,mk,kn,catlass,128x256x256,m-group:width=3,",
    "512,1024,1024,fp16,,mk,kn,catlass-preload,256x128x256,n-group:width=2,",
    "256,1024,1024,fp16,,mk,kn,catlass,64x128x128,n-group:width=1,",
    "256,1024,1024,bf16,fp32,km,nk,catlass,64x128x128,n-group:width=1,",
    "256,1024,1024,int8,,mk,nz,catlass,128x256x512,n-group:width=4,",
]
ON_THE_950 = [f"512,1024,1024,fp32,,mk,kn,catlass,128x128x128,n-group:width={width}," for width in (1, 2)]


def follow_the_instructions(tmp_path, rows, soc):
    """Write the search space for these rows, and run the commands in its docstring as a user would.

    Return the candidates, the names of the kernels that were built, and the file of results.
    """
    cases, candidates, script = (tmp_path / name for name in ("cases.csv", "mine.csv", "space.py"))
    cases.write_text("\n".join([HEADER, *rows]))
    l2sim.confirm(cases=cases, soc=soc, write_candidates=candidates, script=script)
    checkout = shutil.copytree(Path(__file__).parent / "stand_ins/catlass", tmp_path / "catlass")
    shutil.copy(script, checkout / "tools/library/scripts/search_space_config.py")
    _, _, commands, _, judging = ast.get_docstring(ast.parse(script.read_text())).split("\n\n")
    assert judging.endswith(f"--soc {soc}")
    environment = os.environ | {"PYTHON": sys.executable}
    output = subprocess.check_output(["bash", "-ec", commands], cwd=checkout, env=environment, text=True)
    built = (checkout / "built.log").read_text().split()
    return read_measurements(candidates), built, checkout / output.split()[-1]


@pytest.mark.parametrize(("soc", "rows"), [("Ascend910B4", ON_THE_910), ("Ascend950PR_9589", ON_THE_950)])
def test_exactly_the_candidates_are_built_timed_and_read_back(tmp_path, soc, rows):
    candidates, built, results = follow_the_instructions(tmp_path, rows, soc)
    assert sorted(built) == sorted(row.labels["mstuner"] for row in candidates)
    judged = l2sim.confirm(times=results, soc=soc).candidates
    assert {(row.gemm, row.kernel, row.schedule, row.start) for row in judged} == {
        (row.gemm, row.kernel, row.schedule, "cold") for row in candidates
    }
    assert [row.rounds for row in judged] == [5] * len(rows)
    assert all(row.noise > 0 for row in judged)
    assert len(l2sim.validate(results, soc=soc).rows) == len(rows)


def test_one_run_of_mstuner_is_no_ground_for_a_verdict(tmp_path):
    *_, results = follow_the_instructions(tmp_path, ON_THE_910[:2], "Ascend910B2")
    assert l2sim.confirm(times=results).verdict != "too noisy to tell"
    once = l2sim.confirm(times=results.with_suffix("") / "1-1.csv")
    assert once.verdict == "too noisy to tell"
    assert all(any(words in note for note in once.notes) for words in ("one launch", "do not name the chip"))


def test_naming_the_kernel_again_keeps_the_tiles_of_a_file(tmp_path):
    rows = [
        f"512,1024,1024,fp16,,mk,kn,catlass,{tile},row-major,30" for tile in ("64x128x128", "128x128x128")
    ]
    (tmp_path / "times.csv").write_text("\n".join([HEADER, *rows]))
    judged = l2sim.confirm(times=tmp_path / "times.csv", kernel="catlass")
    assert {row.tile for row in judged.candidates} == {"64x128x128", "128x128x128"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--set kernel.split_k=2", "no kernel with kernel.split_k=2"),
        ("--set kernel.shuffle_k=true", "cannot have shuffle_k = true"),
        ("--bias", "with a bias"),
        ("--dtype int8 --out-dtype fp16", "no plain kernel from int8 to fp16"),
        ("--batch 2", "with batches or groups"),
        ("--b-layout nz -k 520", "does not pad B"),
        ("--soc 310P3", "is written for A2 and A3"),
        ("--soc 950PR_9589 --b-layout nk", "A as mk and B as kn"),
        ("--kernel catlass-preload --b-layout nk", "builds its preload kernel only"),
        ("--kernel catlass-preload --b-layout kn -k 640", "multiples of 256"),
    ],
)
def test_what_mstuner_cannot_build_is_named(cli, tmp_path, flags, cause):
    files = ("--write-candidates", tmp_path / "mine.csv", "--script", tmp_path / "space.py")
    command = f"confirm -m 256 -n 512 -k 512 --kernel catlass --schedule n-group:width=1 {flags}"
    assert cause in cli.error(command, *files)
    assert not list(tmp_path.iterdir())
