"""`--kernel cann`: the tilings that CANN has printed, sums done by hand, and what holds for any problem."""

import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import GemmCase, SplitOrder, base_kernel, check_fit
from support import ROUND_CHIP, SAMPLES, assert_logs_agree

import l2sim
from l2sim import Gemm, InputError

HERE = Path(__file__).parent
with (HERE / "vectors" / "cann_default_tilings.csv").open() as file:
    PRINTED = list(csv.DictReader(file))
DATABASE = SAMPLES.parent / "measurements" / "vendor_gemm_910b.csv"
W8A8 = {"dtype": "int8", "out_dtype": "bf16", "b_layout": "nz"}
A5 = "950PR_9589"
MSD = ["splitting A", "combining the parts of C"]


def case_of(soc="910B2", **problem):
    return GemmCase.of(Gemm(**problem), l2sim.load_soc(soc), "n-group", "cann")


def passes_of(case):
    return [step.name.partition(",")[0] for step in case.operator.passes]


def test_every_printed_tiling_is_reproduced():
    assert len(PRINTED) == 137
    for row in PRINTED:
        plan = case_of("910B3", **{key: row[key] for key in ("m", "n", "k", "dtype", "b_layout")}).plan
        kernel, sides = plan.kernel, (int(row["tile_m"]), int(row["tile_n"]))
        if row["family"] == "base":
            assert (plan.schedule.family, kernel.tile_m, kernel.tile_n) == ("matmulv3", *sides), row
        else:
            kind = "across-cores" if row["family"] == "across_cores" else "in-core"
            assert plan.schedule == SplitOrder(kind, *sides), row
        assert row["l0_depth"] in ("", str(kernel.l0_depth)), row
        for printed, depth in ((row["k_l1_a"], kernel.a_depth), (row["k_l1_b"], kernel.b_depth)):
            assert not printed or min(int(printed), int(row["k"])) == depth, row


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        # tile, cube step, and the depths of A's and B's panels
        ({"m": 16, "n": 7168, "k": 4096}, (16, 64, 256, 4096, 1024)),
        ({"m": 4096, "n": 4096, "k": 7168}, (128, 256, 64, 256, 256)),  # shallower
        ({"m": 8192, "n": 2048, "k": 4096}, (256, 128, 64, 256, 512)),  # turned
        ({"m": 1024, "n": 1024, "k": 4096}, (96, 256, 64, 512, 256)),  # 44 tiles fill two waves
        ({"m": 32, "n": 4096, "k": 4104}, (32, 256, 64, 2048, 256)),  # spread
        ({"m": 16, "n": 7168, "k": 4096, **W8A8}, (16, 512, 64, 512, 256)),  # a large layer's own rule
        ({"m": 16, "n": 16384, "k": 4096, **W8A8}, (16, 256, 128, 256, 256)),
        ({"group_rows": [8, 24], "n": 512, "k": 4096}, (32, 256, 64, 1792, 256)),
        ({"group_rows": [300, 24], "n": 512, "k": 4096}, (128, 256, 64, 256, 256)),
        ({"batch": 12, "m": 1024, "n": 512, "k": 1024}, (256, 128, 64, 256, 512)),
    ],
)
def test_tilings_worked_by_hand(problem, expected):
    kernel = case_of(**problem).plan.kernel
    assert (kernel.tile_m, kernel.tile_n, kernel.l0_depth, kernel.a_depth, kernel.b_depth) == expected


@pytest.mark.parametrize(
    ("problem", "title", "passes"),
    [
        ({"m": 2048, "n": 1152, "k": 4352}, "base kernel", []),
        ({"m": 2048, "n": 1152, "k": 4304}, "base kernel", ["converting A to NZ", "converting B to NZ"]),
        ({"m": 2048, "n": 1152, "k": 4304, "b_layout": "nz"}, "base kernel", ["converting A to NZ"]),
        ({"m": 2048, "n": 1152, "k": 4304, "dtype": "fp32"}, "base kernel", []),
        ({"m": 4096, "n": 8192, "k": 16384}, "base kernel", ["converting B to NZ"]),
        ({"m": 2048, "n": 8192, "k": 16384}, "in-core", ["rounding the sums"]),
        ({"m": 2048, "n": 2048, "k": 32768, "dtype": "fp32"}, "in-core", []),
        ({"m": 128, "n": 128, "k": 32768}, "across-cores", ["adding the partial sums"]),
        ({"m": 16384, "n": 72, "k": 128}, "keeps B", ["unpadding C"]),
        ({"m": 16384, "n": 128, "k": 128}, "keeps B", []),
        ({"m": 4, "n": 384, "k": 4096, "dtype": "fp32"}, "keeps A", []),
        ({"m": 64, "n": 512, "k": 512, **W8A8}, "QuantBatch", ["quantising A", "dequantising C"]),
        ({"m": 64, "n": 512, "k": 512, "dtype": "int8"}, "QuantBatch", []),
        ({"m": 64, "n": 512, "k": 512, "dtype": "w8a16"}, "2 rows of int8", MSD),
        ({"m": 65, "n": 512, "k": 512, "dtype": "w8a16"}, "in a workspace", ["widening B"]),
        ({"m": 64, "n": 520, "k": 512, "dtype": "w8a16"}, "in a workspace", ["widening B"]),
        ({"m": 64, "n": 512, "k": 512, "dtype": "w4a16"}, "3 rows of int4", MSD),
        ({"m": 16, "n": 512, "k": 512, "dtype": "w4a16", "b_layout": "kn"}, "3 rows of int4", MSD),
        ({"m": 17, "n": 512, "k": 512, "dtype": "w4a16", "b_layout": "kn"}, "in a workspace", ["widening B"]),
        ({"m": 512, "n": 512, "k": 512, "dtype": "w4a8"}, "2 rows of int4", ["quantising A", *MSD]),
        ({"group_rows": [9, 0, 99], "n": 1024, "k": 512, "dtype": "w8a16"}, "2 rows of int8", MSD),
        (
            {"group_rows": [9, 0, 199], "n": 1024, "k": 512, "dtype": "w8a16"},
            "in a workspace",
            ["widening B"],
        ),
        ({"soc": A5, "m": 1, "n": 512, "k": 512, "dtype": "w8a16"}, "on its way to L1", ["widening B"]),
        ({"soc": A5, "m": 2048, "n": 1152, "k": 4304}, "sliding-window", []),
        ({"soc": A5, "m": 16, "n": 4096, "k": 4096}, "stream-K", []),
        ({"soc": A5, "m": 16, "n": 4352, "k": 4096}, "sliding-window", []),
    ],
)
def test_the_kernel_and_its_vector_work(problem, title, passes):
    case = case_of(**problem)
    assert title in case.operator.title
    assert passes_of(case) == passes


@pytest.mark.parametrize(
    ("problem", "bypass"),
    [
        ({"m": 128, "n": 8192, "k": 512, **W8A8}, ("b",)),
        ({"m": 1024, "n": 8192, "k": 512, **W8A8}, ()),
        ({"m": 128, "n": 8192, "k": 512}, ()),
        ({"group_rows": [128, 3], "n": 512, "k": 512}, ("b",)),
        ({"group_rows": [129, 3], "n": 512, "k": 512}, ()),
        ({"m": 16384, "n": 16384, "k": 256}, ("c",)),
        ({"m": 1, "n": 8192, "k": 512, "dtype": "w8a16"}, ()),
        ({"soc": A5, "m": 1, "n": 8192, "k": 512, **W8A8}, ("b",)),
        ({"soc": A5, "m": 1, "n": 8160, "k": 512, **W8A8}, ()),  # rows of B are not whole sectors
        ({"soc": A5, "m": 16, "n": 8192, "k": 4096}, ()),
        ({"soc": A5, "m": 16, "n": 16384, "k": 4096}, ("b",)),  # larger than L2
    ],
)
def test_what_bypasses_l2(problem, bypass):
    assert case_of(**problem).plan.kernel.bypass == bypass


def test_a_w8a8_layers_vector_work_by_hand():
    soc = ROUND_CHIP.replace(
        launch_us=2,
        vector_bytes_per_cycle=16,
        vector_row_cycles=100,
        vector_launch_us=0.5,
        vector_pass_bytes_per_cycle=200,
    )
    gemm = Gemm(m=16, n=64, k=1024, **W8A8)
    whole = l2sim.simulate(gemm, soc, kernel="cann")
    # Each of two vector cores has half the bytes, and half the rows.
    quantising_us = ((16 * 1024 * 3 + 16 * 4) / 16 + 16 * 100) / 2 / 1000
    # One vector core copies 4 + 2 bytes of each element at 64 a cycle, and runs five instructions on it.
    copying_us, instruction_us = 16 * 64 * (4 + 2) / 64 / 1000, 16 * 64 * 4 / 200 / 1000
    dequantising_us = copying_us + 5 * instruction_us
    launching_us = 2 * 2 + 3 * 0.5
    assert whole.time_us == pytest.approx(
        whole.cycles / 1000 + quantising_us + dequantising_us + launching_us
    )
    assert whole.operands["vector"].read_bytes == 16 * 1024 * 2 + 16 * 64 * 4
    # A comes from memory once, in 16 bits, and the cube finds the result in L2.
    assert (whole.operands["vector"].memory_read_bytes, whole.operands["A"].memory_read_bytes) == (2**15, 0)
    assert whole.operands["C"].memory_write_bytes == 16 * 64 * 2

    alone = l2sim.simulate(gemm, soc, kernel=l2sim.load_kernel("cann", quantises_a=False))
    assert alone.time_us == pytest.approx(alone.cycles / 1000 + copying_us + 3 * instruction_us + 2 + 0.5)
    assert alone.operands["A"].memory_read_bytes == 16 * 1024


def test_dequantising_hides_behind_a_deep_product_and_not_a_shallow_one():
    kernel = l2sim.load_kernel("cann", quantises_a=False)
    shallow, deep = (
        l2sim.simulate(Gemm(m=4096, n=4096, k=k, **W8A8), kernel=kernel, engine="analytic")
        for k in (128, 8192)
    )
    assert shallow.explanation.terms_us["vector"] > 0.4 * shallow.time_us
    assert deep.explanation.terms_us["vector"] < 0.05 * deep.time_us
    assert sum(deep.explanation.terms_us.values()) == pytest.approx(deep.time_us)


def test_split_k_traffic_by_hand():
    result = l2sim.simulate(Gemm(m=128, n=256, k=30720), "910B3", kernel="cann")
    chunks, size = 30720 // 384, 128 * 256
    assert (result.operands["A"].read_bytes, result.operands["B"].read_bytes) == (128 * 61440, 256 * 61440)
    assert result.operands["C"].written_bytes == 4 * size * chunks
    assert (result.operands["vector"].read_bytes, result.operands["vector"].written_bytes) == (
        80 * size,
        2 * size,
    )


SIDES = st.one_of(st.integers(1, 700), st.sampled_from([16, 64, 128, 384, 1024, 1280, 4096, 16384, 49152]))
PROBLEMS = st.fixed_dictionaries(
    {
        "m": SIDES,
        "n": SIDES,
        "k": st.one_of(SIDES, st.sampled_from([1536, 6144, 27392, 32768, 66000])),
        "dtype": st.sampled_from(["fp16", "bf16", "fp32", "hf32", "int8", "int4", "w8a16", "w4a8"]),
        "a_layout": st.sampled_from(["mk", "km"]),
        "b_layout": st.sampled_from(["nk", "kn", "nz"]),
        "batch": st.sampled_from([1, 1, 1, 3]),
        "bias": st.booleans(),
    }
).filter(lambda problem: problem["m"] * problem["n"] * problem["k"] < 2**39)


GROUPS = st.sampled_from([None, None, None, "group_rows", "group_depths"])


@settings(max_examples=300)
@given(PROBLEMS, GROUPS, st.sampled_from(["910B2", A5]), st.sampled_from([1, 7, 20, 24, 32]), st.booleans())
def test_any_problem_is_computed_once_and_no_faster_than_the_cube(problem, groups, chip, cores, quantises_a):
    soc = l2sim.load_soc(chip, cores=cores)
    if chip == A5 and problem["dtype"] == "int4":
        problem = problem | {"dtype": "mxfp4"}
    elif problem["dtype"] == "int8" and problem["bias"]:
        problem = problem | {"out_dtype": "fp16"}
    if groups:
        side = "m" if groups == "group_rows" else "k"
        problem = problem | {groups: [problem[side], 0, 5], side: None, "batch": 1}
    kernel = l2sim.load_kernel("cann", quantises_a=quantises_a)
    case = GemmCase.of(Gemm(**problem), soc, "n-group", kernel)
    items, gemm = case.plan.items, case.plan.gemm
    boxes = np.stack([items.row_begin, items.col_begin, items.k_begin, items.group * (gemm.batch > 1)])
    volumes = (
        (items.row_end - items.row_begin) * (items.col_end - items.col_begin) * (items.k_end - items.k_begin)
    )
    assert (2 * volumes.sum(), np.unique(boxes, axis=1).shape[1]) == (gemm.flops, len(case.plan))
    assert gemm.flops / case.gemm.flops in ((2, 3) if "MSD" in case.operator.title else (1,))
    assert items.core.max() < cores
    check_fit(case.gemm, base_kernel(case.gemm, soc, kernel), soc)
    time_us = l2sim.simulate(case.gemm, soc, kernel=kernel, engine="analytic").time_us
    assert time_us > gemm.flops / 2 / soc.macs_per_cycle(gemm.cube_dtype) / cores / soc.clock_hz * 1e6


@pytest.mark.parametrize(
    "problem",
    [
        {"m": 48, "n": 300, "k": 27392},
        {"m": 40, "n": 200, "k": 300, **W8A8},
        {"m": 70, "n": 90, "k": 100},
        {"m": 4, "n": 2048, "k": 256, "dtype": "w8a16", "b_layout": "kn"},
    ],
)
def test_the_event_engines_agree(problem):
    assert_logs_agree(case_of(l2sim.load_soc("910B2", cores=3), **problem), "cold", "line")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("simulate --tile 64x64", "tile_m is 64, but CANN chooses"),
        ("simulate --split-k 2", "split_k is 2, but CANN chooses"),
        ("simulate --schedule spmd", "CANN chooses its own order"),
        ("simulate --weights 2", "one B"),
        ("simulate --soc H100", "only on Ascend"),
        ("simulate --set l0c_size=16KiB", "need larger buffers"),
        ("tune --tile 64x64", "tile_m is 64, but CANN chooses"),
        ("tune --max-kernels 2", "its own tile for each M"),
        ("confirm --write-candidates c.csv", "no candidates"),
    ],
)
def test_what_cann_would_not_do_is_refused(cli, flags, cause):
    assert cause in cli.error(f"{flags} -m 512 -n 512 -k 512 --kernel cann")


def test_every_command_gets_canns_choice(cli, tmp_path):
    problem = "-m 16 -n 7168 -k 4096 --kernel cann"
    simulated = cli.json(f"simulate {problem}")
    assert simulated["tile"] == "16x64x1024"
    assert sum(map(len, cli.json(f"order {problem}")["cores"])) == simulated["tiles"] == 112
    (tmp_path / "times.csv").write_text("m,n,k,kernel,time_us\n16,7168,4096,cann,50\n")
    (row,) = cli.json("validate --schedule spmd", tmp_path / "times.csv")["rows"]
    assert row["predicted_us"] == simulated["time_us"]
    for retune in (False, True):
        swept = l2sim.sweep(Gemm(m=16, n=7168, k=4096), {"cores": [24, 28]}, kernel="cann", retune=retune)
        other = cli.json(f"simulate {problem} --set cores=28")
        assert swept.to_frame()["time_us"].tolist() == [simulated["time_us"], other["time_us"]]
        assert other["tile"] != simulated["tile"]


def test_tune_shows_torch_matmul(cli):
    problem = "-m 1024 -n 2048 -k 1024"
    expected = cli.json(f"simulate {problem} --kernel cann")["time_us"]
    for flags in ("", "--tiles --engine analytic"):
        shown = cli.json(f"tune {problem} {flags}")["torch_matmul"]
        assert shown["time_us"] == pytest.approx(expected, rel=0.1 if flags else 0)
    assert f"torch.matmul {expected:.1f}" in " ".join(cli.text(f"tune {problem}").split())
    (row,) = l2sim.tune_shapes([Gemm(m=1024, n=2048, k=1024)]).to_dict()["rows"]
    assert row["torch_matmul_us"] == expected
    assert cli.json(f"tune {problem} --weights 2 --tile 128x128x256")["torch_matmul"] is None


def test_tuning_cann_compares_it_with_copies_that_the_flags_select(cli):
    problem = "-m 1024 -n 2048 -k 1024 --kernel cann"
    found, chip = cli.json(f"tune {problem}"), l2sim.load_soc()
    assert found["baseline"]["time_us"] == cli.json(f"simulate {problem}")["time_us"]
    copies = [row for row in found["candidates"] if "chosen_by=none" in row["flags"]]
    spared_us = [found["baseline"]["time_us"] - row["time_us"] for row in copies]
    assert pytest.approx(chip.cores * chip.tiling_read_us) in spared_us
    for row in (found["recommended"], found["baseline"], copies[0]):
        assert cli.json(f"simulate {problem} {row['flags']}")["time_us"] == row["time_us"]
    # A copy would not quantise A, so it cannot win.
    assert cli.json(f"tune {problem} --dtype int8 --out-dtype fp16")["gain"] == 0
    advice = cli.json(f"advise {problem} --b-layout kn -m 1000 -n 2040")
    assert advice["applied"]
    assert (
        cli.json(f"advise {problem} --b-layout kn -m 1000 -n 2040 {advice['flags']}")["baseline"]["time_us"]
        == advice["changed"]["time_us"]
    )


# What L2 holds inside a model, and in a timing loop

SMALL_L2 = ROUND_CHIP.replace(cores=2, l2_size="3MiB", l2_ways=6144)  # one set


@pytest.mark.parametrize("engine", ["event", "analytic"])
@pytest.mark.parametrize(
    ("start", "fetched_kib"),
    [
        ("cold", (128, 512)),
        ("cold-weights", (0, 512)),
        ("weights:1", (0, 0)),
        ("weights:5", (0, 0)),
        ("weights:7", (0, 512)),
    ],
)
def test_weights_survive_a_loop_only_if_all_its_copies_fit(engine, start, fetched_kib):
    operands = l2sim.simulate(Gemm(m=128, n=512, k=512), SMALL_L2, engine=engine, start=start).operands
    assert tuple(operands[name].memory_read_bytes / 1024 for name in "AB") == fetched_kib


def test_a_loop_is_no_range_in_a_sweep():
    swept = l2sim.sweep(Gemm(m=128, n=512, k=512), {"start": "weights:5,weights:7"}, SMALL_L2).to_frame()
    assert swept["memory_read_bytes"].tolist() == [0, 2**19]


@pytest.mark.parametrize("start", ["weights", "weights:0", "weights:65", "weights:two"])
def test_a_bad_loop_is_refused(start):
    with pytest.raises(InputError, match="weights:N"):
        l2sim.simulate(Gemm(m=16, n=16, k=16), start=start)


# Measurements


def test_published_split_k_and_unaligned_times():
    folder = HERE.parent / "validation" / "cann"
    rows = l2sim.validate(folder / "alignment_910b2.csv").rows
    assert np.mean([abs(row.error) for row in rows]) < 0.12
    # Converting both inputs makes the smaller problem the slower one, as on the board.
    assert rows[0].gemm.k < rows[1].gemm.k
    assert rows[0].predicted_us > 1.1 * rows[1].predicted_us


def test_a_forced_split_k_tiling_is_not_scored_as_canns(tmp_path):
    header, *lines = (HERE.parent / "validation" / "cann" / "split_k_910b3.csv").read_text().splitlines()
    kept = [line for line in lines if ",256,512,16384," in line or "mode5_tile" in line]
    (path := tmp_path / "split.csv").write_text("\n".join([header, *kept]))
    default, chosen, forced = l2sim.validate(path).rows
    assert max(abs(default.error), abs(chosen.error)) < 0.3
    assert "forced" in forced.reason


@pytest.mark.skipif(not DATABASE.exists(), reason="the database is not ours to ship")
@pytest.mark.slow
def test_a_sample_of_the_database(tmp_path):
    header, *lines = DATABASE.read_text().splitlines()
    kept = [line for line in lines[::7] if 30 <= float(line.rpartition(",")[2]) < 500]
    (path := tmp_path / "sample.csv").write_text("\n".join([header, *kept]))
    rows = l2sim.validate(path, kernel="cann", start="weights:6").rows
    for dtype, most in (("bf16", 0.1), ("int8", 0.13)):
        assert np.mean([abs(row.error) for row in rows if row.gemm.dtype == dtype]) < most
