"""Shape lists: CSV, profiles, operators' test cases and models."""

import json

import pytest
from support import SAMPLES
from test_profiles import launch, own_launch, summary

from l2sim import Gemm, InputError, load_shapes
from l2sim.llms.loading import llm_names
from l2sim.workload.named_shapes import MAX_SHAPES, Shape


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


def sizes(shapes):
    return {s.name: (s.gemm.group_rows or s.gemm.m, s.gemm.n, s.gemm.k, s.count) for s in shapes}


def test_llama_on_eight_devices():
    assert sizes(load_shapes("Llama_3_70B", tokens=4096, tensor_parallel=8)) == {
        "qkv_proj": (4096, (8 + 1 + 1) * 128, 8192, 80),
        "o_proj": (4096, 8192, 1024, 80),
        "gate_up_proj": (4096, 2 * 3584, 8192, 80),
        "down_proj": (4096, 8192, 3584, 80),
        "lm_head": (4096, 16032, 8192, 1),
    }
    copied_heads = load_shapes("llama-3-70b", tokens="1,16", tensor_parallel=16)
    assert sizes(copied_heads)["qkv_proj@16"] == (16, (4 + 1 + 1) * 128, 8192, 80)


_BILLIONS = {
    "deepseek-v3": 671,
    "llama-3-70b": 70.6,
    "llama-3-8b": 8.03,
    "llama-3.1-405b": 405.9,
    "mixtral-8x7b": 46.7,
    "qwen2.5-72b": 72.7,
    "qwen3-32b": 32.8,
}


@pytest.mark.parametrize("name", llm_names())
def test_the_weights_add_up_to_the_models_known_size(name):
    shapes = load_shapes(name, tokens=1)
    weights = sum(s.count * s.gemm.n * s.gemm.k * len(s.gemm.groups.rows) for s in shapes)
    embedding = shapes[-1].gemm.n * shapes[-1].gemm.k
    assert (weights + embedding) / 1e9 == pytest.approx(_BILLIONS[name], rel=0.002)


@pytest.mark.parametrize(("tensor", "expert"), [(1, 8), (8, 1), (8, 8), (8, 2), (2, 8)])
def test_parallelism_neither_loses_nor_repeats_the_experts_work(tensor, expert):
    def flops(tokens, **parallel):
        return sum(
            s.gemm.flops for s in load_shapes("mixtral-8x7b", tokens=tokens, **parallel) if s.gemm.group_rows
        )

    devices = max(tensor, expert)
    assert devices * flops(96, tensor_parallel=tensor, expert_parallel=expert) == flops(
        96 * devices // tensor
    )


_CONFIG = {"hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4, "intermediate_size": 200}


def test_a_config_with_latent_attention_and_shared_experts(tmp_path):
    latent = {
        "kv_lora_rank": 20,
        "q_lora_rank": None,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 10,
    }
    experts = {
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 30,
    }
    config = _CONFIG | latent | experts | {"first_k_dense_replace": 1, "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}))
    shapes = load_shapes(tmp_path, tokens=2, tensor_parallel=2, expert_parallel=2)
    assert {shape.gemm.dtype for shape in shapes} == {"fp16"}
    assert sizes(shapes) == {
        "kv_a_proj": (2, 24, 64, 6),
        "q_proj": (2, 24, 64, 6),
        "kv_b_proj": (2, 36, 20, 6),
        "o_proj": (2, 64, 20, 6),
        "gate_up_proj": (2, 200, 64, 1),
        "down_proj": (2, 64, 100, 1),
        "router": (2, 8, 64, 5),
        "experts.gate_up_proj": ((1, 1, 1, 0), 60, 64, 5),
        "experts.down_proj": ((1, 1, 1, 0), 64, 30, 5),
        "shared.gate_up_proj": (2, 60, 64, 5),
        "shared.down_proj": (2, 64, 30, 5),
    }


@pytest.mark.parametrize(
    ("config", "name", "expected"),
    [
        (
            {"n_embd": 64, "n_layer": 2, "n_head": 4, "activation_function": "gelu_new"},
            "up_proj",
            (8, 256, 64, 2),
        ),
        (_CONFIG | {"hidden_act": "gelu", "model_type": "gemma"}, "gate_up_proj", (8, 400, 64, 6)),
        (_CONFIG | {"head_dim": 32, "num_key_value_heads": 1}, "qkv_proj", (8, 6 * 32, 64, 6)),
        (
            _CONFIG
            | {"num_experts": 4, "num_experts_per_tok": 1, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
            "router",
            (8, 4, 64, 2),
        ),
    ],
)
def test_other_families_of_config(tmp_path, config, name, expected):
    assert sizes(loaded(tmp_path, "c.json", json.dumps(config), tokens=8))[name] == expected


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("llama-3-70b", {}, "no value for tokens"),
        ("llama-3-70b", {"tokens": 0}, "tokens is"),
        ("llama-3-70b", {"tokens": 1, "tensor_parallel": 3}, "does not divide its 64"),
        ("llama-3-70b", {"tokens": 1, "expert_parallel": 2}, "has no experts"),
        ("llama-70b", {"tokens": 1}, "did you mean llama-3-70b"),
        ("absent.csv", {}, "cannot read absent.csv"),
    ],
)
def test_refused_models(source, options, message):
    with pytest.raises(InputError, match=message):
        load_shapes(source, **options)


def test_experts_under_an_unknown_key_are_not_taken_for_a_dense_model(tmp_path):
    with pytest.raises(InputError, match="there is expert_count but no num_experts"):
        loaded(tmp_path, "c.json", json.dumps(_CONFIG | {"expert_count": 8}), tokens=1)
