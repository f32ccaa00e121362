"""One set of columns and type names, in shape lists and measurements alike."""

import runpy
import tracemalloc
from pathlib import Path

import pytest
from internals import read_measurements

import l2sim
from l2sim import Gemm, InputError, load_shapes

CASES = Path(__file__).parent / "cases" / "tables"
GEMM = Gemm(m=8, n=16, k=32)


def read_both(tmp_path, columns, cells):
    """Return what each of the two readers makes of one file: a Gemm, or an error's message."""
    (path := tmp_path / "t.csv").write_text(f"m,n,k,time_us,{columns}\n8,16,32,5,{cells}\n")
    found = []
    for reader in (load_shapes, read_measurements):
        try:
            found.append(reader(path)[0].gemm)
        except InputError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize(
    ("columns", "cells", "changes"),
    [
        ("Data Type", "DT_BF16", {"dtype": "bf16"}),
        ("precision,output_dtype", "s8,torch.half", {"dtype": "int8", "out_dtype": "fp16"}),
        ("a_type,b_type,c_type,d_type", "f32_r,f32_r,f32_r,f32_r", {"dtype": "fp32"}),
        ("dtype,weight_dtype", "bf16,int4", {"dtype": "w4a16", "out_dtype": "bf16"}),
        ("dtype,data_type", "half,fp16", {}),
        ("Type", "float8_e4m3fn", {"dtype": "fp8"}),
        ("Type,D", "prefill,128", {}),
        ("batch_count", '"1,024"', {"batch": 1024}),
        ("transA,trans_b", "T,false", {"a_layout": "km", "b_layout": "kn"}),
        ("layout", "NN", {"b_layout": "kn"}),
        ("weight_format", "FRACTAL_NZ", {"b_layout": "nz"}),
        ("A,B,C,D", "f16:row,f16:column,void:row,f32:row", {"out_dtype": "fp32"}),
        ("alpha,beta,has_bias", "2,1.0,yes", {"accumulate": True, "bias": True}),
        ("beta,bias", "0,0", {}),
        ("batch_size,epilogue,my_quant,quant_run_id,bias_us", "1,none,W8A8,7,2", {}),
    ],
)
def test_a_column_that_changes_the_work_is_read(tmp_path, columns, cells, changes):
    assert read_both(tmp_path, columns, cells) == [GEMM.replace(**changes)] * 2


@pytest.mark.parametrize(
    ("columns", "cells", "words"),
    [
        ("batch_size", "4", "call it my_batch_size"),
        ("num_experts", "8", "would change the work"),
        ("G", "8", "would change the work"),
        ("stride_a", "64", "would change the work"),
        ("quant_type", "W8A8", "would change the work"),
        ("transposed", "true", "would change the work"),
        ("dtype,data_type", "fp16,int8", "dtype and data_type disagree"),
        ("dtype,a_type", "fp16,int8", "disagree"),
        ("b_layout,trans_b", "nk,N", "disagree on b_layout"),
        ("a_type,b_type", "fp32,int8", "no such mixed input types"),
        ("bias", "7", "its length, which is n"),
        ("C", "f16:column", "only as row"),
    ],
)
def test_or_it_is_refused(tmp_path, columns, cells, words):
    assert all(words in message and "line 2" in message for message in read_both(tmp_path, columns, cells))


@pytest.mark.parametrize("column", ["swizzle_direction", "BLOCK_SIZE_M", "splitk_slices"])
def test_a_column_that_changes_how_it_ran_matters_only_to_a_time(tmp_path, column):
    shape, measurement = read_both(tmp_path, column, "2")
    assert (shape, "would change the work" in measurement) == (GEMM, True)


def test_validate_names_the_columns_that_it_did_not_use(tmp_path):
    read_both(tmp_path, "owner,type,role", "me,decode,recipe")
    assert l2sim.validate(tmp_path / "t.csv").notes[0].endswith("not used: owner, type.")


@pytest.mark.parametrize(
    ("name", "gemms"),
    [
        ("batch", [Gemm(m=64, n=1024, k=2048, batch=8)]),
        ("typed-operands", [Gemm(m=1024, n=2048, k=512, dtype="fp32", a_layout="km", b_layout="kn")]),
        ("torch-types", [Gemm(m=32, n=512, k=2048, dtype="bf16", out_dtype="fp32")]),
        ("bias-length", [Gemm(m=100000, n=1024, k=256, bias=True), Gemm(m=8, n=256, k=512)]),
        ("named-total", [Gemm(m=256, n=512, k=1024), Gemm(m=256, n=1024, k=1024)]),
        ("windows-1252", [Gemm(m=1, n=2, k=3)]),
    ],
)
def test_lists_that_were_once_misread(name, gemms):
    shapes = load_shapes(CASES / f"{name}.csv")
    assert ([shape.gemm for shape in shapes], shapes.skipped) == (gemms, ())


@pytest.mark.parametrize(("last", "count"), [("Total,3,30,300", 2), ("Total,,,", 2), ("total,3,30,64", 3)])
def test_a_total_is_told_from_a_shape_of_that_name(tmp_path, last, count):
    (path := tmp_path / "t.csv").write_text(f"name,m,n,k\na,1,10,100\nb,2,20,200\n{last}\n")
    assert len(load_shapes(path)) == count


def test_a_row_that_was_cut_off_is_named(tmp_path):
    shapes = load_shapes(CASES / "cut-off.csv")
    assert [shape.name for shape in shapes] == ["a"]
    assert "line 3: the last row is short and has no line end" in shapes.skipped[0].reason
    (path := tmp_path / "t.csv").write_text("m,n,k,count\n1,2,3\n4,5,6")
    assert len(load_shapes(path)) == 2  # typed by hand, as the other short row shows


def test_a_width_under_another_name_is_kept():
    assert l2sim.validate(CASES / "times-swizzle.csv").rows[0].schedule == "n-group:width=12"


def test_int8_times_are_fitted_as_int8():
    found = l2sim.calibrate(
        CASES / "times-data-type.csv", "910B3", kernel=l2sim.load_kernel(tile_k=256, l0_depth=64)
    )
    # Taken as fp16, the same times would need twice this clock.
    assert found.soc.clock_hz == pytest.approx(1400e6, rel=0.1)


def test_a_row_whose_type_the_usual_tile_cannot_hold_is_tuned():
    tuning = l2sim.tune_shapes(CASES / "mixed-types.csv", engine="analytic")
    assert [row.shape.gemm.dtype for row in tuning.rows] == ["bf16", "fp32"]


def test_an_export_keeps_both_choices_of_one_key(tmp_path):
    l2sim.tune_shapes(CASES / "same-key.csv", engine="analytic").export(tmp_path / "out.py")
    (choices,) = runpy.run_path(str(tmp_path / "out.py"))["CHOICES"].values()
    assert {choice["name"] for choice in choices.values()} == {"even", "skew"}


def test_a_large_file_is_read_as_a_stream(tmp_path):
    blank = (" " * 2**14 + "\n") * 2**11
    (path := tmp_path / "t.csv").write_bytes(f"name,m,n,k\n{blank}昇腾,8,16,32\n".encode("gbk"))
    load_shapes(CASES / "batch.csv")  # for its imports
    tracemalloc.start()
    (shape,), (_, peak_bytes) = load_shapes(path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (shape.name, shape.gemm) == ("昇腾", GEMM)
    assert peak_bytes < len(blank) / 3
