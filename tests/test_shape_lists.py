"""Shape lists: CSV, profiles, operators' test cases and models."""

import json

import pytest
from internals import MAX_SHAPES, Shape
from support import SAMPLES
from test_profiles import launch, own_launch, summary

from l2sim import Gemm, InputError, load_shapes


def loaded(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text)
    return load_shapes(tmp_path / name, **options)


@pytest.mark.parametrize("header", ["name,m,n,k", "Layer, M, N, K,"])
@pytest.mark.parametrize("row", ["g,256,256,256", "g,256,256,256,"])
def test_a_trailing_comma_is_neither_needed_nor_refused(tmp_path, header, row):
    assert list(loaded(tmp_path, "s.csv", f"{header}\n{row}")) == [Shape("g", Gemm(m=256, n=256, k=256))]


def test_a_bad_row_is_named_and_the_rest_are_kept(tmp_path):
    text = 'name,k,n,m,count,group_rows,dtype\na,3,2,1,80\nb,3,2,0\nc,3,2,1,-1\n,3,2,,,"5,0,7",int8\n'
    shapes = loaded(tmp_path, "s.csv", text)
    grouped = Gemm(group_rows=(5, 0, 7), n=2, k=3, dtype="int8")
    assert list(shapes) == [Shape("a", Gemm(m=1, n=2, k=3), 80), Shape("line 5", grouped)]
    assert [row.name for row in shapes.skipped] == ["b", "c"]
    assert "s.csv, line 3: m is '0'" in shapes.skipped[0].reason
    assert load_shapes(shapes) == shapes


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("m,n,k,dtpye\n1,1,1,int8", {}, "line 1: unknown column 'dtpye'; did you mean dtype"),
        ("m,n,k\n0,1,1", {}, "no usable shape.*line 2: m is '0'"),
        ("m,n,k\n", {}, "no usable shape"),
        ("m,n,k\n1,1,1", {"tokens": 5}, "tokens applies only to a model"),
        ("m,n,k\n1,1,1", {"m": 5}, "each shape has its own"),
        ("m,n,k\n1,1,1", {"dtype": "fp17"}, "^dtype is 'fp17'"),
    ],
)
def test_refused_lists(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, "s.csv", text, **options)


def test_lists_in_memory_and_their_limit():
    gemm = Gemm(m=1, n=2, k=3)
    assert list(load_shapes({"up": gemm}, dtype="int8")) == [Shape("up", gemm.replace(dtype="int8"))]
    assert list(load_shapes(gemm)) == list(load_shapes([gemm]))
    with pytest.raises(InputError, match="must be a Gemm"):
        load_shapes([(1, 2, 3)])
    with pytest.raises(InputError, match="limit of 10,000"):
        load_shapes([gemm] * (MAX_SHAPES + 1))


def test_a_profile_weighs_each_matmul_by_its_count(tmp_path):
    shapes = load_shapes(summary(tmp_path, launch(), launch("8,4;6,4", "8,6"), launch(), own_launch()))
    assert [(shape.gemm.m, shape.count) for shape in shapes] == [(512, 2), (8, 1)]
    assert [row.name for row in shapes.skipped] == ["my_kernel"]


def case(*tensors, **attributes):
    inputs = [{"name": name, "type": "tensor", "dtype": "float16", "shape": shape} for name, shape in tensors]
    inputs += [{"name": name, "type": "attr", "value": value} for name, value in attributes.items()]
    return json.dumps({"inputs": inputs})


_EXPERTS = (("x", [10, 4]), ("weight", [2, 4, 6]))
_GROUPED = Gemm(group_rows=(3, 7), alignment=1, n=6, k=4, b_layout="kn")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (case(("x1", [8, 4]), ("x2", [4, 6])), Gemm(m=8, n=6, k=4, b_layout="kn")),
        (case(("x", [2, 8, 4]), ("w", [6, 4]), ("bias", [6])), Gemm(m=16, n=6, k=4, bias=True)),
        (case(("a", [4, 4]), ("b", [4, 4])), Gemm(m=4, n=4, k=4, b_layout="kn")),
        (case(("a", [4, 8]), ("b", [4, 4]), transA=True, adj_x2=1), Gemm(m=8, n=4, k=4, a_layout="km")),
        (case(*_EXPERTS, group_list=[3, 10]), _GROUPED),
        (case(*_EXPERTS, group_list=[3, 7], group_list_type=1), _GROUPED),
        (case(("a", [8, 4]), ("b", [4, 6]), transpose_b=True), "do not agree"),
        (case(("a", [8, 4]), ("b", [4, 6]), transpse_b=True), "did you mean transpose_b"),
        (case(*_EXPERTS, group_rows=[3, 8]), "do not fit"),
        (case(("x", [8, 4])), "has two tensors"),
        ('{"inputs": [', "not valid JSON"),
    ],
)
def test_perf_cases(tmp_path, line, expected):
    shapes = loaded(tmp_path, "mm_perf_cases.jsonl", f"{case(('a', [1, 2]), ('b', [2, 3]))}\n\n{line}\n")
    if isinstance(expected, Gemm):
        assert shapes[1] == Shape("line 3", expected)
    else:
        assert len(shapes) == 1
        assert all(part in shapes.skipped[0].reason for part in ("jsonl, line 3", expected))


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="no real files here")
def test_another_operators_cases_are_refused():
    with pytest.raises(InputError, match="line 1: a matmul has two tensors"):
        load_shapes(SAMPLES / "other" / "layer_norm_perf_cases.jsonl")
