"""`tune` stays within what the kernel's framework builds, and prints its lines."""

import ast
import re

import pytest

import l2sim
from l2sim import Gemm, load_kernel
from l2sim.cases.gemm import GemmCase

GEMM = Gemm(m=2048, n=4096, k=2048)
FAST = {"engine": "analytic"}


@pytest.mark.parametrize(
    ("kernel", "baseline", "families", "line"),
    [
        ("pto", "n-group:width=5", {"n-group"}, r"swizzleCountN = \d+"),
        ("catlass", "n-group:width=3", {"n-group", "m-group"}, r"GemmIdentityBlockSwizzle<\d+, [01]>"),
        (
            "triton",
            "triton:group_m=8",
            {"triton", "diagonal"},
            r"(GROUP_SIZE_M|BLOCK_TRESHHOLD) = \d+(  #.*)?",
        ),
        ("tilelang", "tilelang:group_m=4", {"tilelang"}, r"T\.AscendTileScheduler\(block_m=128, [^.]*\)"),
    ],
)
def test_each_starts_from_its_own_order_and_tries_only_its_own(kernel, baseline, families, line):
    ranking = l2sim.tune(GEMM, kernel=kernel, **FAST)
    assert ranking.baseline.schedule == baseline
    assert {found.schedule.partition(":")[0] for found in ranking.candidates} == families
    for found in ranking.candidates:
        assert found.buildable
        assert re.fullmatch(line, found.paste)
        assert "persistent" not in found.schedule
    if kernel != "catlass":
        ast.parse(f"{ranking.recommended.paste_tile}\n{ranking.recommended.paste}")


@pytest.mark.parametrize(
    ("kernel", "schedule", "line", "builds"),
    [
        ("pto", "row-major", "swizzleCountN = 16", True),
        ("catlass", "row-major", "GemmIdentityBlockSwizzle<16, 1>", True),
        ("triton", "row-major", "GROUP_SIZE_M = 1", True),
        ("triton", "n-group:width=3", "--schedule n-group:width=3", False),
        ("triton", "triton:persistent=true", "GROUP_SIZE_M = 8  # in the persistent kernel", True),
        ("tilelang", "row-major", "--schedule row-major", False),
        ("pto", "m-group:width=2", "GemmIdentityBlockSwizzle<2, 0>", False),
    ],
)
def test_lines(kernel, schedule, line, builds):
    case = GemmCase.of(GEMM, l2sim.load_soc(), schedule, kernel)
    assert (case.paste(), not case.build_faults()) == (line, builds)


def test_catlass_bands_the_longer_side():
    assert (
        l2sim.tune(Gemm(m=4096, n=1024, k=512), kernel="catlass", **FAST).baseline.schedule
        == "m-group:width=3"
    )


@pytest.mark.parametrize(
    ("dtype", "kernel", "tile"),
    [
        ("int8", "pto", "128x256x512"),
        ("int8", load_kernel("tilelang", tile="64x256"), "64x256x512"),
        ("fp32", "triton", "128x256x128"),
        ("int8", load_kernel(tile="128x256x256"), "128x256x256"),
        ("int8", load_kernel(buffers=3), "128x256x256"),
        ("int8", "ascendc", "128x256x256"),
    ],
)
def test_the_usual_tile_follows_the_type_unless_the_user_chose_a_depth(dtype, kernel, tile):
    assert l2sim.tune(GEMM.replace(dtype=dtype), kernel=kernel, **FAST).baseline.tile == tile


def test_the_flags_carry_the_usual_tile(cli):
    problem = "-m 1024 -n 2048 -k 2048 --dtype int8"
    best = cli.json(f"tune {problem}")["recommended"]
    assert cli.json(f"simulate {problem} {best['flags']}")["time_us"] == best["time_us"]


@pytest.mark.parametrize("gemm", [Gemm(m=256, n=1024, k=7168), Gemm(m=192, n=1536, k=2048)])
def test_every_tile_tried_for_pto_isa_passes_its_own_checks(gemm):
    ranking = l2sim.tune_tiles(gemm, **FAST)
    assert len({found.tile for found in ranking.candidates}) > 3
    for found in ranking.candidates:
        assert (found.kernel.buffers, found.kernel.split_k, found.kernel.bypass) == (2, 1, ())
        assert l2sim.recipe(gemm, kernel=found.kernel, width=found.width).builds


def test_a_search_leaves_the_framework_only_when_asked():
    gemm = Gemm(m=16, n=64, k=16384)

    def best(**options):
        return l2sim.tune_tiles(gemm, **options, **FAST).recommended

    assert [best(kernel=name).kernel.split_k > 1 for name in ("triton", "tilelang", "catlass")] == [0, 0, 1]
    free, asked = best(kernel=load_kernel(framework="none")), best(vary={"split_k": [1, 8]})
    assert (free.kernel.split_k > 1, free.buildable) == (True, True)
    assert (asked.kernel.split_k, asked.why_not_buildable) == (
        8,
        "pto-isa's kernel would not build: it has no split-K.",
    )


@pytest.mark.parametrize(
    ("flags", "reason"),
    [("--dtype bf16", "only fp16"), ("--out-dtype fp32", "only fp16"), ("--b-layout kn", "B only as nk")],
)
def test_what_pto_isa_cannot_build_is_marked(cli, flags, reason):
    problem = f"-m 1024 -n 1024 -k 1024 {flags}"
    text = cli.text(f"recipe {problem}")
    assert reason in text
    assert "constraints hold" not in text
    assert not cli.json(f"tune {problem} --engine analytic")["recommended"]["buildable"]
    assert "cannot be built" in cli.text(f"tune {problem} --engine analytic")


def test_the_recipe_says_what_upstreams_two_bytes_would_give():
    found = l2sim.recipe(Gemm(m=4096, n=4096, k=32768, dtype="int8"), "910B4")
    assert found.swizzle_count_n == 5
    assert f"would give {l2sim.recipe_width(n=4096, k=32768, l2_size_bytes=96 * 2**20)}." in found.warnings[0]


def test_a_kernel_file_inherits_its_framework_and_keeps_its_depth(tmp_path):
    (path := tmp_path / "mine.toml").write_text('extends = "triton"\n')
    baseline = l2sim.tune(GEMM.replace(dtype="int8"), kernel=path, **FAST).baseline
    assert (baseline.paste, baseline.tile) == ("GROUP_SIZE_M = 8", "128x256x256")
