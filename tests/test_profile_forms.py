"""What real profiles, msmodeling's database and mstuner write, beyond the usual row."""

import shutil
from pathlib import Path

import pytest
from internals import read_profile
from support import SAMPLES
from test_profiles import launch, needs_samples, own_launch, summary

import l2sim
from l2sim import Gemm, InputError

CASES = Path(__file__).parent / "cases" / "profiles"
DATABASE_HEADER = (CASES / "MatMulV2.csv").read_text().splitlines()[0]


def gemm_in(tmp_path, *tensors, types="FLOAT16;FLOAT16;FLOAT16", output="FLOAT16", formats="ND"):
    row = launch(*tensors, Input__Data__Types=types, Output__Data__Types=output, Input__Formats=formats)
    (kernel,) = read_profile(summary(tmp_path, row)).launches
    assert kernel.vendor
    return kernel.gemm


# Rows that cannot have run as described


@pytest.mark.parametrize("start", [None, "warm"])
def test_idle_experts_are_estimated_but_not_scored(cli, start):
    path = CASES / "idle-experts.csv"
    (row,) = l2sim.compare_profile(path, "910B2", start=start).to_dict()["rows"]
    assert (row["impossible"], row["miss_bound"], row["error"]) == (False, True, None)
    # Memory delivers an expert's 8 MiB in 6 us, and the launch and its setting up take some of the 30 us.
    assert row["active_experts"] in (3, 4)
    assert f"used about {row['active_experts']} of its 32 experts" in cli.text("profile", path)
    total = l2sim.validate(path, start=start).total
    assert (total.rows, total.pipe_ratio_mean_error) == (0, None)
    assert "idle" in cli.error("calibrate", path)
    assert "idle" in cli.error("tune --shapes", path)


def experts_timed_as(tmp_path, buffer_rows, time_us):
    tensors = f"{buffer_rows},2048;16,2048,1024;;;;;;16", f"{buffer_rows},1024", "GroupedMatmul"
    types = "FLOAT16;FLOAT16;;;;;;INT64"
    path = summary(tmp_path, launch(*tensors, Input__Data__Types=types, **{"Task Duration(us)": time_us}))
    (row,) = l2sim.compare_profile(path).rows
    return row


@pytest.mark.parametrize(
    ("buffer_rows", "routed", "experts", "rows"),
    [
        (128, (0, 0, 2, 0, 1, *[0] * 10, 3), 3, None),
        (128, (2, 0) * 5 + (1,) * 6, 11, None),  # All 16 would be too slow, though not impossibly so.
        (128, (8,) * 16, None, None),
        (32768, (512,) * 16, 16, pytest.approx(8192, rel=0.15)),
    ],
)
def test_the_routing_behind_a_time_is_recovered(tmp_path, buffer_rows, routed, experts, rows):
    gemm = Gemm(group_rows=routed, alignment=1, n=1024, k=2048, b_layout="kn")
    time_us = l2sim.simulate(gemm, kernel="cann", start="cold-weights").time_us
    row = experts_timed_as(tmp_path, buffer_rows, time_us)
    assert (row.active_experts, row.active_rows) == (experts, rows)
    assert row.saving_us > 0


def test_a_time_too_short_for_one_expert_stays_impossible(tmp_path):
    row = launch("16,8192;4,8192,8192", "16,8192", "GroupedMatmul")  # 20 us, for 128 MiB in each expert
    (found,) = l2sim.compare_profile(summary(tmp_path, row)).rows
    assert (found.impossible, found.active_experts, found.saving_us) == (True, None, None)


@pytest.mark.parametrize(
    ("shapes", "time_us", "work"),
    [
        (("4096,8192;4096,8192", "4096,4096"), 400, "arithmetic"),  # 777 us at the cube's peak
        (("16,16384;32768,16384", "16,32768"), 300, "moving its tensors"),  # 1 GiB
        (("16,4096;8192,4096", "16,8192"), 12, None),  # too quick for memory, but L2 may have held it
    ],
)
def test_a_time_below_a_floor_is_flagged(tmp_path, shapes, time_us, work):
    path = summary(tmp_path, launch(*shapes, **{"Task Duration(us)": time_us}))
    (row,) = l2sim.compare_profile(path, engine="analytic").rows
    assert row.impossible == bool(work)
    assert not work or work in row.reason


def test_an_impossible_row_of_a_plain_file_is_shown_but_not_scored_or_fitted(tmp_path):
    (path := tmp_path / "times.csv").write_text("m,n,k,time_us\n1024,1024,1024,23\n2048,2048,2048,0.07\n")
    found = l2sim.validate(path)
    assert (found.total.rows, found.rows[1].predicted_us > 50) == (1, True)
    assert "unit of time" in found.rows[1].left_out
    assert l2sim.calibrate(path).after.total.rows == 1


@needs_samples
def test_real_idle_experts():
    rows = l2sim.compare_profile(SAMPLES / "msprof" / "10_graph_moe_a3", "910_9382").rows
    # The cube's busy times in this profile are multiples of one expert's, and their median is 5 of those.
    assert [row.active_experts for row in rows if row.gemm.group_rows] == [pytest.approx(5, abs=1)] * 2
    assert all(row.saving_us is not None for row in rows)
    shapes = l2sim.load_shapes(SAMPLES / "msprof" / "10_graph_moe_a3")
    assert (len(shapes), len(shapes.skipped)) == (7, 2)


# Names and operators


def test_a_graphs_kernels_keep_their_names(cli):
    path = CASES / "graph-names.csv"
    assert all(f" {name} " in cli.text("profile", path) for name in ("MatMul_7", "BatchMatMulV2_7"))
    assert [shape.name for shape in l2sim.load_shapes(path)] == ["MatMul_7", "BatchMatMulV2_7"]


@pytest.mark.parametrize(
    "name", ["MatMul_7", "BatchMatMulV2_7", "MatMulV2", "net/dense/MatMul-op12", "GemmV3_2", "MatMulCommon3"]
)
def test_an_operator_is_found_in_a_numbered_name(tmp_path, name):
    (kernel,) = read_profile(summary(tmp_path, {"Name": name, "Type": "N/A", "Duration(us)": 5})).launches
    assert kernel.vendor


def test_canns_other_operators(tmp_path):
    assert [kernel.vendor for kernel in read_profile(CASES / "vendor-types.csv").launches] == [True, True]
    plain = Gemm(m=64, n=48, k=32)
    assert gemm_in(tmp_path, "2,64,32;2,48,32", "2,64,48", "BatchMatMulNd") == plain.replace(batch=2)
    assert gemm_in(tmp_path, "64,32;48,32;1;1;64,48", "64,48", "GemmV2") == plain.replace(accumulate=True)
    assert gemm_in(tmp_path, "64,32;48,32;64,48", "64,48", "GemmV3") == plain.replace(accumulate=True)
    assert gemm_in(tmp_path, "1,32;48,32;1,48", "1,48", "GemmV3") == plain.replace(m=1, accumulate=True)
    gradient = Gemm(
        m=32, n=48, group_depths=(5, 5), alignment=1, a_layout="km", b_layout="kn", accumulate=True
    )
    for output in ("2,32,48", "64,48"):
        assert gemm_in(tmp_path, f"10,32;10,48;2;{output}", output, "GroupedMatmulAdd") == gradient
    for name in ("gemm", "my_matmul", "matmul_add"):
        assert not read_profile(summary(tmp_path, own_launch(name))).launches[0].vendor


@pytest.mark.parametrize(
    ("rows", "others", "types", "output", "bias"),
    [
        (64, "48;48", "FLOAT;INT32", "DT_BF16", True),
        (64, "48;;48", "FLOAT;DT_UNDEFINED;INT32", "DT_BF16", True),
        (64, "48;48;64", "DT_BF16;DT_BF16;FLOAT", "DT_BF16", True),
        (64, "1;48", "FLOAT;FLOAT", "DT_BF16", True),
        (64, "48;64", "DT_BF16;FLOAT", "DT_BF16", False),
        (48, "48;48", "DT_BF16;FLOAT", "DT_BF16", False),  # a scale for each of 48 tokens
        (64, "48;48", "UINT64;FLOAT", "INT8", False),  # an offset
    ],
)
def test_a_quantised_matmuls_bias(tmp_path, rows, others, types, output, bias):
    tensors = f"{rows},32;48,32;{others}", f"{rows},48", "QuantBatchMatmulV3"
    assert gemm_in(tmp_path, *tensors, types=f"INT8;INT8;{types}", output=output).bias == bias


def test_the_bias_when_absent_inputs_are_left_out(tmp_path):
    assert read_profile(CASES / "quant-bias.csv").launches[0].gemm.bias
    for kind, bias in (("INT32", True), ("DT_BF16", False)):
        tensors = "10,32;4,32,48;4,48;4", "10,48", "GroupedMatmul"
        assert gemm_in(tmp_path, *tensors, types=f"INT8;INT8;{kind};INT64", output="DT_BF16").bias == bias


@pytest.mark.parametrize(
    ("inputs", "scale", "dtype"),
    [
        ("FLOAT8_E4M3FN;FLOAT8_E5M2", "FLOAT8_E8M0", "mxfp8"),
        ("DT_FLOAT8_E4M3FN;DT_FLOAT8_E4M3FN", "FLOAT", "fp8"),
        ("FLOAT4_E2M1;FLOAT4_E2M1", "FLOAT8_E8M0", "mxfp4"),
    ],
)
def test_block_scaled_types(tmp_path, inputs, scale, dtype):
    tensors = "64,128;48,128;48,2,2;64,2,2", "64,48", "QuantBatchMatmulV3"
    gemm = gemm_in(tmp_path, *tensors, types=f"{inputs};{scale};{scale}", output="DT_BF16")
    assert gemm == Gemm(m=64, n=48, k=128, dtype=dtype)


@pytest.mark.parametrize("a", ["4,64,32", "64,4,32"])
def test_a_scaled_or_split_transposed_batch(tmp_path, a):
    expected, operator = Gemm(batch=4, m=64, n=48, k=32, b_layout="kn"), "TransposeBatchMatMul"
    scaled = gemm_in(
        tmp_path, f"{a};4,32,48;;192", "64,1,192", operator, types="FLOAT16;FLOAT16;;INT64", output="INT8"
    )
    assert scaled == expected.replace(out_dtype="int8")
    assert gemm_in(tmp_path, f"{a};4,32,48", "2,64,96", operator) == expected


# The clock


def test_more_blocks_than_cores_do_not_hide_the_clock():
    found = l2sim.compare_profile(CASES / "many-blocks.csv", "910B2", engine="analytic")
    assert found.rows[0].measured.clock_hz == pytest.approx(1.8e9, rel=1e-3)
    assert not any("The profile shows" in note for note in found.notes)
    other = l2sim.compare_profile(CASES / "many-blocks.csv", "910B1", engine="analytic")
    assert "512 blocks at 1800 MHz" in other.notes[0]


# msmodeling's database


def test_the_database_is_scored_as_canns_matmul(cli, tmp_path):
    expected = l2sim.simulate(
        Gemm(m=32, n=1024, k=2048, dtype="bf16"), kernel="cann", start="weights:6"
    ).time_us
    copy = shutil.copy(CASES / "MatMulV2.csv", tmp_path / "MatMulV2 (1).csv")
    for command, path in (("profile", copy), ("validate", copy), ("validate", CASES), ("calibrate", copy)):
        (row,) = cli.json(command, path)["rows"]
        assert row["measured_us"] == 9.5
        assert row["predicted_us"] == pytest.approx(expected, rel=0.01)
    assert "no ranking to judge" in cli.error("confirm --times", copy)
    assert "file's name is the operator" in cli.error("validate", shutil.copy(copy, tmp_path / "times.csv"))


def test_a_databases_stray_cell_is_named_whatever_kernel_is_wanted(tmp_path):
    header, row = (CASES / "MatMulV2.csv").read_text().splitlines()
    (path := tmp_path / "MatMulV2.csv").write_text(f"{header}\n{row},stray\n")
    for wanted in (None, "another"):
        with pytest.raises(InputError, match="is under no column"):
            read_profile(path, wanted)


def test_only_a_databases_int8_times_include_quantising(tmp_path):
    inputs = '"64,2048;1024,2048;1024;64",INT8;INT8;FLOAT;FLOAT,ND;FRACTAL_NZ;ND;ND'
    row = f'dynamic,MIX_AIC,{inputs},"64,1024",DT_BF16,ND,'
    (path := tmp_path / "QuantBatchMatmulV3.csv").write_text(f"{DATABASE_HEADER}\n{row}27\n{row}\n")
    found = l2sim.validate(path)
    without = l2sim.validate(path, kernel=l2sim.load_kernel("cann", quantises_a=False))
    assert found.rows[0].predicted_us > without.rows[0].predicted_us + 5
    assert all(any(words in note for note in found.notes) for words in ("quantises_a=false", "line 3"))
    assert not l2sim.validate(CASES / "quant-bias.csv").rows[0].kernel.quantises_a


_TENSORS = DATABASE_HEADER.removesuffix(",Average Duration(us)")
_INT8_ROW = 'static,MIX_AIC,"""64,2048;1024,2048;1024""",INT8;INT8;FLOAT,ND;ND;ND,"""64,1024""",DT_BF16,ND'
_IN_MODEL = "Profiling Average Duration(us),Profiling Average aicore_time(us),Profiling Average aic_mac_ratio"


def msmodeling_file(tmp_path, columns, *cells):
    lines = [f"{_TENSORS},{columns}", *(f"{_INT8_ROW},{row}" for row in cells)]
    (path := tmp_path / "QuantBatchMatmulV3.csv").write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        (_IN_MODEL, "12.5,10,0.25", (12.5, "cold-weights", {"cube": 0.25})),
        (_IN_MODEL, "12.5,0.000000,0.000000", (12.5, "cold-weights", {})),
        (_IN_MODEL, "12.5,7000,0.001", (12.5, "cold-weights", {})),
        (f"Average Duration(us),{_IN_MODEL}", ",12.5,10,0.25", (12.5, "cold-weights", {"cube": 0.25})),
        (f"Average Duration(us),{_IN_MODEL}", "0.000000,12.5,10,0", (12.5, "cold-weights", {})),
        (f"Average Duration(us),{_IN_MODEL}", "11,12.5,10,0.25", (11, "cold", {})),
        ("Average Duration(us),MicroBench aic_mac_ratio", "11,0.5", (11, "cold", {"cube": 0.5})),
        (f"MicroBench Duration(us),{_IN_MODEL}", "11,0,0,0", (11, "cold", {})),
    ],
)
def test_msmodelings_times_from_a_model_and_from_a_replay(tmp_path, columns, cells, expected):
    path = msmodeling_file(tmp_path, columns, cells)
    gemm = Gemm(m=64, n=1024, k=2048, dtype="int8", out_dtype="bf16")
    kernel = l2sim.load_kernel("cann", quantises_a=False)
    for given in (path, tmp_path):
        (row,) = l2sim.validate(given).rows
        assert (row.measured_us, row.start, row.pipe_ratios) == expected
        assert row.predicted_us == l2sim.simulate(gemm, kernel=kernel, start=row.start).time_us
    assert [shape.gemm for shape in l2sim.load_shapes(path)] == [gemm]


def test_msmodelings_untimed_rows_are_named_and_its_file_is_kept(cli, tmp_path):
    path = msmodeling_file(tmp_path, _IN_MODEL, "0,0,0", "12.5,10,0.25", ",,", "soon,0,0")
    profile = read_profile(path)
    untimed, bad = (skipped.reason for skipped in profile.skipped)
    assert [kernel.line for kernel in profile.launches] == [3]
    assert all(part in untimed for part in ("line 2", "not been timed", "1 more"))
    assert "line 5: the duration is 'soon'" in bad
    assert "would be lost" in cli.error("confirm -m 512 -n 512 -k 512 --write-candidates", path)


# mstuner


def test_mstuners_rows_are_catlass_kernels(cli):
    path, gemm = CASES / "mstuner.csv", Gemm(m=1024, n=1024, k=2048, b_layout="kn")
    setups = [("128x256x256", "m-group:width=3"), ("64x128x128", "n-group:width=3")]
    expected = [
        l2sim.simulate(gemm, schedule=order, kernel=l2sim.load_kernel("catlass", tile=tile)).time_us
        for tile, order in setups
    ]
    assert [(row.measured_us, row.predicted_us) for row in l2sim.validate(path).rows] == [
        (30.5, expected[0]),
        (41, expected[1]),
    ]
    assert sorted(row["predicted_us"] for row in cli.json("profile", path)["rows"]) == expected
    assert len(cli.json("calibrate", path)["rows"]) == 2
    judged = cli.json("confirm --times", path)
    assert (judged["regret"], judged["verdict"]) == (0, "too noisy to tell")
    assert (
        "mstuner clears L2 before each launch, so L2 is simulated as empty (--start cold)." in judged["notes"]
    )


def test_a_missing_column_is_named(cli, tmp_path):
    for name, title, column in (
        ("mstuner.csv", ",k,", "k"),
        ("MatMulV2.csv", ",Output Shapes,", "output_shapes"),
    ):
        (path := tmp_path / name).write_text((CASES / name).read_text().replace(title, ",other,"))
        assert f"has no column {column};" in cli.error("validate", path)


def mstuner_with(tmp_path, old, new):
    header, first, second = (CASES / "mstuner.csv").read_text().splitlines()
    (path := tmp_path / "out.csv").write_text("\n".join([header, first, second.replace(old, new)]))
    return read_profile(path)


def test_mstuners_types_and_layouts(tmp_path):
    other = mstuner_with(tmp_path, "fp16:row,fp16:row,fp16:row", "bf16:column,bf16:column,fp32:row").launches[
        1
    ]
    assert other.gemm == Gemm(m=1024, n=1024, k=2048, dtype="bf16", out_dtype="fp32", a_layout="km")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("41.0", "0", "task_duration"),
        ("00_basic_matmul", "08_grouped_matmul", "its kernel is not"),
        ("_swizzle3x1", "", "does not end with"),
        ("64x128x64_", "32x128x64_", "L0 tile"),
        ("fp16:row,fp16:row,fp16:row", "fp16:row,fp16:row,fp16:column", "only as row"),
        ("fp16:row,fp16:row,", "fp16:row,fp32:row,", "mixed input types"),
    ],
)
def test_a_row_of_mstuners_that_cannot_be_modelled_is_named(tmp_path, old, new, cause):
    profile = mstuner_with(tmp_path, old, new)
    assert len(profile.launches) == 1
    assert all(part in profile.skipped[0].reason for part in ("line 3", cause))


# Calibrating on CANN's matmuls


def database_from(board, shapes, folder):
    lines = [DATABASE_HEADER]
    for m, n, k in shapes:
        time_us = l2sim.simulate(Gemm(m=m, n=n, k=k), board, kernel="cann", start="cold-weights").time_us
        lines.append(
            f'dynamic,AI_CORE,"{m},{k};{n},{k}",FLOAT16;FLOAT16,ND;ND,"{m},{n}",FLOAT16,ND,{time_us}'
        )
    (path := folder / "MatMulV2.csv").write_text("\n".join(lines))
    return path


def test_a_fit_to_canns_matmuls_is_kept_only_on_enough_shapes(tmp_path):
    board = l2sim.load_soc("910B2", memory_bandwidth="900GB/s")
    shapes = [(m, n, k) for m in (16, 32) for n in (3072, 6144) for k in (2048, 4096, 5120)]
    found = l2sim.calibrate(database_from(board, shapes, tmp_path), "910B2", start="cold-weights")
    assert found.soc.memory_bandwidth_bytes_per_s == pytest.approx(900e9, rel=0.1)
    assert set(found.assumptions.values()) == {"undecided"}

    few = l2sim.calibrate(database_from(board, shapes[:4], tmp_path), "910B2", start="cold-weights")
    assert few.soc.to_dict() | {"name": ""} == l2sim.load_soc("910B2").to_dict() | {"name": ""}
    assert any("kept only if" in note for note in few.notes)


def test_a_start_that_no_device_can_set_up_is_refused():
    with pytest.raises(InputError, match="no device can set up"):
        l2sim.confirm(
            Gemm(m=8, n=8, k=4096, dtype="fp32"), device="cpu", start="cold-weights", schedules="row-major"
        )
