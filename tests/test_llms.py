"""Models by name and by config.json, and how they are served.

devices/test_transformers.py compares the families with the models that transformers builds.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from internals import Routing, families, llm_names
from test_shape_lists import loaded

from l2sim import InputError, load_shapes

CASES = Path(__file__).parent / "cases" / "models"


@pytest.fixture(autouse=True)
def _without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)  # Python then treats it as not installed.


def sizes(shapes):
    """Return each shape's rows (or its experts' rows), N, K and count, by name."""
    return {s.name: (s.gemm.group_rows or s.gemm.m, s.gemm.n, s.gemm.k, s.count) for s in shapes}


def test_llama_on_eight_devices():
    assert sizes(load_shapes("Llama_3_70B", tokens=4096, tensor_parallel=8)) == {
        "qkv_proj": (4096, (8 + 1 + 1) * 128, 8192, 80),
        "o_proj": (4096, 8192, 1024, 80),
        "gate_up_proj": (4096, 2 * 3584, 8192, 80),
        "down_proj": (4096, 8192, 3584, 80),
        "lm_head": (1, 16032, 8192, 1),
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
    "qwen3-8b": 8.19,
    "qwen3-14b": 14.77,
    "qwen3-32b": 32.8,
    "qwen3-30b-a3b": 30.5,
    "qwen3-235b-a22b": 235,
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
    shapes = load_shapes(tmp_path, tokens=2, tensor_parallel=2, expert_parallel=2, routing="even")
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
        ("llama-3-70b", {"tokens": 1, "routing": "even"}, "has no experts"),
        ("llama-3-70b", {"tokens": "1:999:1"}, "tokens has 999 counts"),
        ("llama-3-70b", {"tokens": 1, "quantisation": "W3"}, "one of W8A8"),
        ("llama-3-70b", {"tokens": 1, "quantisation": "W8A8", "dtype": "fp16"}, "give one of them"),
        ("mixtral-8x7b", {"tokens": 1, "routing": "zipf"}, "it must be random"),
        ("mixtral-8x7b", {"tokens": "1:8", "routing": "random"}, "leave routing out"),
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


_LATENT = {"qkv_a_proj": (672, 1024, 4), "q_b_proj": (768, 384, 4), "kv_b_proj": (1024, 256, 4)}
_ONE_DENSE = {"gate_up_proj": (8192, 1024, 1), "experts.gate_up_proj": (1024, 1024, 3)}
# For each config in CASES, these shapes have this N, K and count. None means that the shape must be absent.
_EXPECTED_SHAPES = {
    "expert-width": {
        "experts.gate_up_proj": (1024, 1024, 4),
        "experts.down_proj": (1024, 512, 4),
        "router": (24, 1024, 4),
    },
    "low-rank": _LATENT | {"o_proj": (1024, 512, 4), "qkv_proj": None},
    "pangu": {
        "qkv_a_proj": (2112, 7680, 61),
        "o_proj": (7680, 16384, 61),
        "gate_up_proj": (36864, 7680, 3),
        "experts.down_proj": (7680, 2048, 58),
    },
    "dense-layers": _ONE_DENSE,
    "hybrid": {"up_proj": (4096, 1024, 2), "qkv_proj": (3072, 1024, 1), "gate_up_proj": None},
    "gated-attention": {"qkv_proj": (2560, 1024, 4), "o_proj": (1024, 1024, 4)},
    "layer-list": _ONE_DENSE,
    "short-text-config": {
        "qkv_proj": (8192, 3840, 48),
        "o_proj": (3840, 4096, 48),
        "lm_head": (262208, 3840, 1),
    },
}


@pytest.mark.parametrize("path", sorted(CASES.glob("*.json")), ids=lambda path: path.stem)
def test_configs_that_were_once_misread(path):
    shapes = load_shapes(path, tokens=64)
    found = {name: figures[1:] for name, figures in sizes(shapes).items()}
    assert {name: found.get(name) for name in _EXPECTED_SHAPES[path.stem]} == _EXPECTED_SHAPES[path.stem]
    assert any("unchecked" in note for note in shapes.notes) == ("model_type" not in path.read_text())


def test_an_unknown_type_is_called_unchecked_with_the_keys_that_played_no_part(tmp_path):
    config = _CONFIG | {"model_type": "novel", "kv_sharing": 2, "off": False, "rms_norm_eps": 1e-6}
    (note,) = loaded(tmp_path, "c.json", json.dumps(config), tokens=1).notes
    assert all(part in note for part in ("unchecked", "novel", "understood: kv_sharing.", "l2sim[models]"))


def test_a_familys_defaults_are_named_and_a_misspelt_key_does_not_get_one(tmp_path):
    assert "head_dim = 256" in load_shapes(CASES / "short-text-config.json", tokens=1).notes[1]
    with pytest.raises(InputError, match="did you mean head_dim"):
        loaded(tmp_path, "c.json", '{"model_type": "qwen3", "head_dimm": 64}', tokens=1)


_ODD = st.sampled_from([None, 0, -1, 3, 2.5, 10**9, "x", "", True, [], [0], ["x"] * 99, [[]], {}, {"1": 2}])
_KEYS = {"layer_types", "mlp_layer_types", "moe_layer_freq", "per_layer_config", "sparse_attention_config"}
_KEYS |= {"index_topk_pattern", "compress_ratios", "moe_layers", "text_config", "dtype", "gated"}
_KEYS |= {"thinker_config", "linear_attn_config", "dsa_config", "moe_layer_end_index", "moe_topk"}


@given(st.sampled_from(sorted(families())), st.data())
def test_a_family_reads_or_refuses_any_values(tmp_path_factory, model_type, data):
    keys = st.sampled_from(sorted({*_KEYS, *families()[model_type].defaults}))
    config = {"model_type": model_type} | data.draw(st.dictionaries(keys, _ODD, max_size=3))
    try:
        outcome = len(loaded(tmp_path_factory.getbasetemp(), "odd.json", json.dumps(config), tokens=2))
    except InputError as error:
        outcome = "\n" not in str(error)
    assert outcome


def test_devices_split_heads_but_each_has_all_of_an_indexer(tmp_path):
    def on_eight(model_type):
        config = json.dumps({"model_type": model_type})
        found = sizes(loaded(tmp_path, "c.json", config, tokens=1, tensor_parallel=8))
        return {name: figures[1:3] for name, figures in found.items()}

    assert (
        on_eight("deepseek_v32").items()
        >= {"q_b_proj": (3072, 1536), "indexer.q_b_proj": (8192, 1536)}.items()
    )
    # Full layers have 4 key-value heads, and sliding ones 8: one each, of 192 and 128.
    assert on_eight("mimo_v2_flash")["qkv_proj"] == (8 * 192 + 192 + 128, 4096)
    # Two query heads with their gates, and one of the 4 key-value heads.
    assert on_eight("qwen3_5").items() >= {"qkv_proj": (6 * 256, 4096), "in_proj_qkvz": (1536, 4096)}.items()


def test_w8a8_is_int8_from_nz_to_the_models_type_except_in_the_router_and_the_head():
    def kinds(**options):
        shapes = load_shapes("qwen3-30b-a3b", tokens=4, **options)
        return {s.name: (s.gemm.dtype, s.gemm.output_dtype, s.gemm.b_layout) for s in shapes}

    plain, quantised = kinds(), kinds(quantisation="w8a8")
    assert (plain["o_proj"], plain["experts.down_proj"]) == (("bf16", "bf16", "nk"), ("bf16", "bf16", "kn"))
    kept = {name: plain[name] for name in ("router", "lm_head")}
    assert quantised == dict.fromkeys(plain, ("int8", "bf16", "nz")) | kept


def test_the_head_has_the_sampled_rows_and_a_padded_vocabulary(tmp_path):
    config = json.dumps(_CONFIG | {"vocab_size": 1000})
    shapes = loaded(tmp_path, "c.json", config, tokens="2,4096,1:64", sampled_rows=4, tensor_parallel=2)
    heads = [(shape.m_range, shape.gemm.n) for shape in shapes if shape.name.startswith("lm_head")]
    assert heads == [((2, 2), 512), ((4, 4), 512), ((1, 4), 512)]


@pytest.mark.parametrize(
    ("tokens", "ranges"),
    [
        ("1:16:x4", [(1, 1), (4, 4), (16, 16)]),
        ("8:24:8,100", [(8, 8), (16, 16), (24, 24), (100, 100)]),
        ("1..8;9", [(1, 8), (9, 9)]),
        (range(2, 4), [(2, 2), (3, 3)]),
    ],
)
def test_tokens_take_the_ranges_of_a_sweep(tokens, ranges):
    assert [s.m_range for s in load_shapes("qwen3-8b", tokens=tokens) if "o_proj" in s.name] == ranges


def test_in_a_sweep_a_range_of_tokens_is_each_count(cli):
    flags = "--shapes qwen3-8b --tokens 1:2 --tensor-parallel 8 --quantization W8A8 --sampled-rows 1"
    rows = cli.json(f"sweep {flags} --vary cores=2 --engine analytic")["shape_rows"]
    assert {"o_proj@1", "o_proj@2"} <= {row["shape"] for row in rows}


def expert_rows(routing=None, tokens=16):
    shapes = load_shapes(
        "qwen3-235b-a22b", tokens=tokens, tensor_parallel=8, expert_parallel=8, routing=routing
    )
    (rows,) = {shape.gemm.group_rows for shape in shapes if shape.gemm.group_rows}
    return rows


def test_random_routing_leaves_as_many_experts_idle_as_top_k_does():
    # Each of 16 tokens misses a given expert with a chance of 1 - 8/128.
    expected = 16 * (1 - (1 - 8 / 128) ** 16)
    assert all(abs(np.count_nonzero(expert_rows(f"random:seed={seed}")) - expected) < 2 for seed in range(8))
    assert expert_rows() == expert_rows("random:seed=0") != expert_rows("random:seed=1")
    assert expert_rows("even") == (1,) * 16


@given(st.integers(1, 5000), st.integers(1, 8), st.sampled_from([1, 2, 8]), st.integers(0, 99))
def test_random_routing_keeps_every_row_and_no_token_visits_an_expert_twice(tokens, per_token, devices, seed):
    rows = Routing(seed).rows(tokens, per_token, 8, devices)
    assert (len(rows), sum(rows)) == (8 // devices, -(-tokens * per_token // devices))
    assert max(rows) <= tokens


def test_real_counts_are_used_as_they_are_or_as_shares(tmp_path):
    path = tmp_path / "counts.csv"
    path.write_text("Expert ID;Tokens\n" + "".join(f"{expert};16\n" for expert in (0, *range(16, 23))))
    assert expert_rows(path) == (16,) * 7 + (0,) * 9
    assert expert_rows(path, tokens=1600) == pytest.approx((1600,) * 7 + (0,) * 9, rel=0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer,expert,count\n0,0,5\n1,0,5\n", "line 3: expert 0 is listed twice"),
        ("expert,count\n128,5\n", "line 2: expert is '128'"),
        ("expert,count\n1,0\n", "no count above 0"),
    ],
)
def test_refused_counts(tmp_path, text, message):
    (tmp_path / "counts.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        expert_rows(tmp_path / "counts.csv")


@pytest.mark.parametrize(
    "kinds", [[0, 1, 1], [0.0, 1.0, 1.0], [False, True, True], ["dense", "moe", "sparse"]]
)
def test_a_list_of_layers_however_it_is_written(tmp_path, kinds):
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 3, "moe_layer_freq": kinds}
    assert sizes(loaded(tmp_path, "c.json", json.dumps(config), tokens=1))["router"][-1] == 2


def test_an_expert_that_is_drawn_more_often_than_there_are_tokens_loses_no_rows():
    shapes = load_shapes("mixtral-8x7b", tokens=8, routing=CASES.parent / "served_models/hot-experts.csv")
    (rows,) = {shape.gemm.group_rows for shape in shapes if shape.gemm.group_rows}
    assert (sum(rows), max(rows)) == (16, 8)


@given(
    st.integers(1, 300), st.integers(1, 8), st.lists(st.integers(0, 50), min_size=8, max_size=8).filter(any)
)
def test_any_counts_keep_every_row_and_no_token_visits_an_expert_twice(tokens, per_token, counts):
    rows = Routing(0, tuple(counts)).rows(tokens, per_token, 8, 1)
    assert sum(rows) == tokens * per_token
    assert max(rows) <= tokens


def test_what_a_full_expert_cannot_take_goes_to_the_other_devices_too():
    # The first expert takes 12 of the 24 visits, and each of the other three takes 4.
    assert sum(Routing(0, (97, 1, 1, 1)).rows(12, 2, 4, 2)) == 12 + 4
    # These add up to the step's 8 visits, but 4 tokens cannot visit one expert 6 times.
    assert sum(Routing(0, (6, 0, 1, 1)).rows(4, 2, 4, 2)) == 4
