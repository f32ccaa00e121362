"""What `tune` marks as buildable obeys the frameworks' own rules, and `simulate` repeats its times.

benchmarks/answers.py has the whole corpus. These tests take a part of it, and show that its checks can fail.
"""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from upstream_rules import Problem, broken_rules, catlass_slices

corpus = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "answers.py"))

ON_950 = {"is_950": True, "cores": 28}
W8A8 = {"dtype": "int8", "out_dtype": "fp16"}
INT4 = {"dtype": "int4", "out_dtype": "bf16"}


def answer_for(kernel, more="", **fields):
    """Return the checked answer for a problem of 1024 cubed. The framework chooses the layouts not given."""
    problem = Problem(**{"m": 1024, "n": 1024, "k": 1024} | fields)
    flags = [
        f"--kernel {kernel} --soc {'950PR_9579' if problem.is_950 else '910B2'} --engine analytic {more}",
        f"--dtype {problem.dtype} --out-dtype {problem.out_dtype} -n {problem.n}",
        "--group-depths 256,768" if problem.form == "depths" else f"-k {problem.k}",
        *(f"--{key.replace('_', '-')} {fields[key]}" for key in ("a_layout", "b_layout") if key in fields),
        *["--batch 2"] * (problem.form == "batch"),
        *["--bias"] * problem.bias,
    ]
    m_flag = "--group-rows 768,256" if problem.form == "rows" else f"-m {problem.m}"
    (answer,) = corpus["answers"](corpus["Question"](kernel, problem, " ".join(flags), m_flag=m_flag))
    return answer


def rules_broken_by(answer, old="", new="", **changes):
    lines = [line.replace(old, new) for line in answer.lines]
    problem, paste = replace(answer.problem, **changes), answer.printed["paste"].replace(old, new)
    return "; ".join(broken_rules(answer.question.kernel, problem, lines, paste))


@pytest.mark.parametrize("kernel", corpus["KERNELS"])
@pytest.mark.slow
def test_a_part_of_the_corpus_has_no_wrong_answer(kernel):
    """A search of tiles can take seconds, so each framework gets only its smallest."""
    share = corpus["SHARES"].get(kernel, 1)
    questions = [question for question in corpus["questions"](kernel, 30 * share) if not question.is_table]
    searches = [question for question in questions if question.search]
    asked = [question for question in questions if not question.search and "analytic" in question.flags]
    asked = [*asked[: 2 + 2 * share], min(searches, key=lambda each: each.problem.m * each.problem.n)]
    answers = [answer for question in asked for answer in corpus["answers"](question)]
    assert {str(answer.question): answer.faults for answer in answers if answer.faults} == {}
    assert any(answer.printed["buildable"] for answer in answers)


def test_each_range_of_a_table_has_a_kernel_that_builds():
    flags = "--kernel catlass --dtype int8 --out-dtype fp16 -n 512 -k 1024 --engine analytic"
    search = "--max-kernels 2 --vary tile_k=512"
    question = corpus["Question"](
        "catlass", Problem(0, 512, 1024, **W8A8), flags, search, "-m 1:256", True, 2
    )
    answers = corpus["answers"](question)
    assert len(answers) > 1
    assert all(answer.printed["buildable"] and not answer.faults for answer in answers)


@pytest.mark.parametrize(
    ("kernel", "fields", "old", "new", "rule"),
    [
        ("catlass", {"dtype": "int8", "out_dtype": "int32"}, "<128, 256,", "<48, 48,", "32-byte aligned"),
        ("catlass", {}, "256, 256>", "256, 512>", "fit L1"),
        ("catlass", {}, "256, 64>", "256, 128>", "fit L0B"),
        ("catlass", {}, "<128, 256,", "<256, 256,", "fit L0C"),
        ("catlass", {}, "BasicMatmul<", "BatchedMatmul<", "suit the GEMM"),
        ("catlass", {}, "::GemmIdentity", "::SplitkGemmIdentity", "split-K swizzle"),
        ("catlass", {}, "using BlockMmad", "# using BlockMmad", "must be C++"),
        ("catlass", {"bias": True}, "<128, 256,", "<32, 512,", "bias table"),
        ("catlass", W8A8 | {"out_dtype": "bf16"}, "bfloat16_t", "half", "must have C's type"),
        ("catlass", {"dtype": "w8a16", "b_layout": "nk"}, "PrologueB", "Unused", "prologue must read"),
        ("catlass", W8A8 | ON_950 | {"form": "rows"}, "MmadTla =", " =", "the name that the example"),
        ("catlass", W8A8 | ON_950, "LayoutTagC = layout::RowMajor", "LayoutTagC = layout::zN", "layouts"),
        ("catlass", W8A8 | ON_950 | {"bias": True}, "ElementD = half", "ElementBias = void", "its bias"),
        ("catlass", ON_950 | {"dtype": "mxfp8", "form": "batch"}, "<256>>", "<512>>", "fit L1"),
        ("catlass-preload", {}, "A2Preload<true, true>", "A2Pingpong<true>", "suit the GEMM"),
        ("pto", {}, '"stepKb": 4', '"stepKb": 2', "both steps"),
        ("pto", {}, '"baseM": 128', '"baseM": 112', "divide M and N"),
        ("pto", {}, "swizzleCountN = ", "swizzleCountN = 9", "the width"),
        ("pto", {}, "baseM", "base_m", "keys"),
        ("huawei-csl", {}, "swizzle_count", "swizzleCountN", "arguments"),
        ("triton", {}, "BLOCK_SIZE_M", "BLOCK_M", "kernel's parameters"),
        ("triton", {"a_layout": "km"}, "A is contiguous", "", "A is contiguous"),
        ("triton-diagonal", {}, "TRESHHOLD", "THRESHOLD", "kernel's parameters"),
        ("triton-diagonal", {"out_dtype": "bf16"}, "allocate", "", "allocate C"),
        ("tilelang", {}, "block_K=64", "block_K=32", "fourth step"),
        ("tilelang", {}, "block_M=128", "block_M=80", "divide M and N"),
        ("tilelang", ON_950, "group_m=", "group_m=1", "4 or 8"),
        ("tilelang", ON_950 | {"form": "batch"}, "Batched", "", "kind of GEMM"),
    ],
)
def test_the_rules_pass_an_answer_and_fail_it_once_it_is_spoilt(kernel, fields, old, new, rule):
    answer = answer_for(kernel, **fields)
    assert answer.printed["buildable"]
    assert answer.faults == []
    assert rule in rules_broken_by(answer, old, new)


@pytest.mark.parametrize(
    ("kernel", "more", "fields", "rule", "reason"),
    [
        ("catlass", "", {"form": "rows", "a_layout": "km"}, "a group of A", "A only as mk"),
        ("catlass", "", {"form": "depths", "a_layout": "mk"}, "K outermost", "A only as km"),
        ("catlass", "", {"form": "depths", "b_layout": "nk"}, "K outermost", "B only as kn"),
        ("catlass", "", W8A8 | {"form": "rows", "b_layout": "nz", "n": 1008}, "each B", "N of 32"),
        ("catlass", "--tile 128x128x1024", INT4, "EpilogueTileShape", "EpilogueTileShape"),
        ("catlass", "", INT4 | {"n": 1056}, "CanImplement", "N of 64"),
        ("catlass", "--tile 32x64x1024", {"dtype": "w4a8", "b_layout": "nk"}, "32 rows", "tile_k to 768"),
        ("catlass", "", W8A8 | ON_950 | {"b_layout": "nk"}, "B as kn", "B only as kn"),
        ("catlass", "", W8A8 | ON_950 | {"a_layout": "km"}, "A as mk", "A only as mk"),
        ("catlass", "--tile 256x256x512", W8A8 | ON_950, "fit L1", "L1 cannot also hold"),
        ("catlass", "", W8A8 | ON_950 | {"form": "rows", "b_layout": "nk"}, "B as kn", "B only as kn"),
        ("triton", "--tile 32x256x448", {"b_layout": "nk"}, "must fit UB", "transposes B as nk in UB"),
        ("tilelang", "--tile 96x128x256", ON_950 | {"form": "rows"}, "edge of a tile", "alignment, 256"),
        ("tilelang", "--tile 16x2048x64", ON_950 | {"dtype": "fp8"}, "fit L0B", "above 1024"),
    ],
)
def test_what_the_rules_forbid_is_marked(kernel, more, fields, rule, reason):
    answer = answer_for(kernel, more, **fields)
    assert rule in rules_broken_by(answer)
    assert reason in answer.printed["why_not_buildable"]


@pytest.mark.parametrize(
    ("kernel", "fields", "line"),
    [
        ("catlass-preload", {"a_layout": "km"}, "using L1TileShape = GemmShape<256, 128, 256>;"),
        ("catlass", {"dtype": "w4a8", "a_layout": "km", "b_layout": "nk"}, "GemmShape<256, 128, 512>;"),
    ],
)
def test_an_example_turns_its_tile_when_both_inputs_are_column_major(kernel, fields, line):
    assert line in "".join(answer_for(kernel, **fields).lines)


def test_int4_needs_no_multiple_of_32_bytes_along_m():
    answer = answer_for("catlass", "--tile 48x256x1024", **INT4)
    assert answer.printed["buildable"]
    assert answer.faults == []


def test_the_slices_that_were_timed_are_those_that_the_library_computes():
    """Two tiles on 24 cores leave 12 cores for each."""
    answer = answer_for("catlass", "--split-k auto", m=256, n=256, k=16384)
    assert catlass_slices(answer.problem, answer.lines) == 12
    assert answer.printed["buildable"]
    assert answer.faults == []


def test_a_time_that_simulate_does_not_repeat_is_reported():
    answer = answer_for("catlass")
    answer.printed |= {"baseline_time_us": 1.0, "time_us": 2.0}
    corpus["checked"](answer, "-m 1024", [1024])
    assert "tune said 1.000 us" in answer.baseline_mismatches[0]
    assert "tune said 2.000 us" in answer.time_mismatches[0]
