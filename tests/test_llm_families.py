"""What l2sim reads from a model's keys and tensors, and what it says of the keys that it did not read."""

import json
import sys
from pathlib import Path

import pytest
from internals import Config, Weight, blocks_of, family_of, layers_by_keys
from support import SAMPLES, write_checkpoint

from l2sim import InputError, load_shapes

CASES = Path(__file__).parent / "cases" / "served_models"
REAL = sorted(SAMPLES.parent.glob("models/*.json"))
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
SMALL |= {"vocab_size": 128}
UNREAD = "These keys of the file were not used"


@pytest.fixture(autouse=True)
def _without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)  # Python then treats it as not installed.


@pytest.fixture
def read(tmp_path):
    """Load a config, with a checkpoint beside it if `weights` has each module's shape."""

    def load(config, weights=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if weights:
            tensors = {f"{module}.weight": ("BF16", shape) for module, shape in weights.items()}
            write_checkpoint(tmp_path / "model.safetensors", tensors)
        return load_shapes(tmp_path if weights else tmp_path / "config.json", tokens=16, **options)

    return load


def sides(shapes):
    return {shape.name: (shape.gemm.n, shape.gemm.k, shape.count) for shape in shapes}


def unread_keys(shapes):
    listed = (note.rpartition(": ")[2].removesuffix(".") for note in shapes.notes if note.startswith(UNREAD))
    return {key for keys in listed for key in keys.split(", ")}


def in_layer(layer, **modules):
    """Return these modules' shapes under their paths in a layer. Two underscores stand for a dot."""
    return {f"model.layers.{layer}.{name.replace('__', '.')}": shape for name, shape in modules.items()}


def test_each_source_marks_a_block_with_its_layer():
    config = Config(SMALL | {"model_type": "gemma4", "hidden_size_per_layer_input": 8, "global_head_dim": 16})
    assert [block.layer for block in family_of(config).layers(config)] == [0, 0, 0, 1, 1, 1, None]
    assert [block.layer for block in layers_by_keys(Config(SMALL))] == [0, 0, 1, 1]
    weights = [Weight("model.layers.1.mlp.up_proj", (96, 64)), Weight("transformer.h.0.odd", (8, 64))]
    assert [block.layer for block in blocks_of(weights[:1], config, [])] == [1, None]
    assert [block.layer for block in blocks_of(weights[1:], config, [])] == [0, None]


@pytest.mark.parametrize(("devices", "heads"), [(4, 12 + 2 * 2), (8, 6 + 2), (24, 2 + 2)])
def test_devices_share_out_the_key_value_heads_or_copy_one(devices, heads):
    shapes = load_shapes(CASES / "kv-heads.json", tokens=1, tensor_parallel=devices)
    assert sides(shapes)["qkv_proj"][0] == heads * 128


@pytest.mark.parametrize(("devices", "message"), [(12, "there are 8 key-value heads"), (6, "divide its 8")])
def test_devices_that_do_not_fit_the_key_value_heads_are_refused(devices, message):
    with pytest.raises(InputError, match=message):
        load_shapes(CASES / "kv-heads.json", tokens=1, tensor_parallel=devices)


@pytest.mark.parametrize("source", ["lists", "lists/config.json"])
def test_sizes_that_are_listed_for_each_layer(source):
    shapes = load_shapes(CASES / source, tokens=16)
    experts = {s.name: (sum(s.gemm.group_rows), s.gemm.n, s.gemm.k) for s in shapes if s.gemm.group_rows}
    assert experts == {"experts.gate_up_proj": (32, 1536, 1024), "experts.down_proj": (32, 1024, 768)}
    assert sides(shapes)["shared.gate_up_proj"] == (1536, 1024, 2)
    assert not unread_keys(shapes)


@pytest.mark.parametrize("model_type", ["hunyuan_v1_moe", "novel"])
def test_each_layer_takes_its_own_item_of_a_list(read, model_type):
    lists = {"num_experts": [4, 4], "moe_topk": [1, 3], "moe_intermediate_size": [32, 48]}
    shapes = read(SMALL | lists | {"model_type": model_type, "num_key_value_heads": [4, 1, 2]})
    downs = [(s.gemm.k, sum(s.gemm.group_rows)) for s in shapes if s.name.startswith("experts.down_proj")]
    assert downs == [(32, 16), (48, 48)]
    assert [s.gemm.n for s in shapes if s.name.startswith("qkv_proj")] == [6 * 16, 12 * 16]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"moe_topk": [2, 9]}, r"moe_topk\[1\] is 9; it must be a whole number from 1 to 4"),
        ({"moe_topk": [2]}, "moe_topk has 1 items, but there are 2 layers"),
        ({"n_routed_experts": "many", "num_experts": None}, "n_routed_experts is 'many'"),
        ({"num_attention_heads": None, "N_HEAD": [4, 2]}, "N_HEAD differs between layers"),
        ({"num_experts": [4, 8]}, "one layer has 4 experts and another has 8"),
        ({"num_hidden_layers": [2, 2]}, r"num_hidden_layers is \[2, 2\]"),
        ({"model_type": "qwen3_moe"}, "the default of num_experts_per_tok is 8"),
    ],
)
def test_a_refusal_names_the_key_as_the_file_spells_it(read, changes, message):
    with pytest.raises(InputError, match=message):
        read(SMALL | {"model_type": "hunyuan_v1_moe", "num_experts": 4} | changes)


@pytest.mark.parametrize("source", ["thinker", "thinker/config.json"])
def test_an_omni_model_is_its_thinker(source):
    shapes = load_shapes(CASES / source, tokens=16)
    expected = [(1536, 1024), (1024, 1024), (6144, 1024), (1024, 3072), (32000, 1024)]
    assert list(sides(shapes).values()) == [(n, k, 1) for n, k in expected]
    assert list(shapes.notes) == ["Only the language model's shapes are listed. Left out: talker_config."]


def test_a_tower_of_an_unknown_name_is_left_out_and_named(read):
    language = in_layer(0, mlp__up_proj=(96, 64)) | in_layer(1, mlp__up_proj=(96, 64))
    shapes = read(SMALL, language | {"singer.blocks.0.mlp.up_proj": (80, 40)})
    assert sides(shapes) == sides(read(SMALL, language))
    assert "model's: singer.blocks." in " ".join(shapes.notes)


def test_a_default_is_never_reported_as_the_files_own(read):
    assert "experts" not in str(load_shapes(CASES / "no-experts.json", tokens=1).notes)
    (note,) = read(SMALL | {"model_type": "llama", "n_routed_experts": 8}).notes
    assert note == "The file has n_routed_experts, but no layer of this llama has any experts."


def test_a_default_that_shapes_the_result_is_named_even_beside_a_checkpoint(read):
    config = SMALL | {"model_type": "mixtral", "num_key_value_heads": 4, "num_local_experts": 4}
    for weights in (None, in_layer(0, mlp__experts__up_proj=(4, 96, 64))):
        assert "the defaults of mixtral: num_experts_per_tok = 2." in str(read(config, weights).notes)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"V_Head_Dim": 8, "widths": [1, 2], "tower": {"rank": 4}}, {"V_Head_Dim", "widths", "tower"}),
        ({"attn_output_gate": True, "novel_window": 9}, {"attn_output_gate", "novel_window"}),
        ({"max_position_embeddings": 9, "rope_scaling": {"factor": 4}, "novel_rank": 0, "gain": 0.5}, set()),
        ({"model_type": "mimo_v2_flash", "swa_num_attention_heads": 4}, set()),
        ({"model_type": "mimo_v2_flash", "swa_num_attention_heads": 8}, {"swa_num_attention_heads"}),
    ],
)
def test_a_known_family_reports_the_sizes_that_it_did_not_read(read, changes, expected):
    assert unread_keys(read(SMALL | {"model_type": "llama"} | changes)) == expected


def test_beside_a_checkpoint_only_the_unread_keys_of_attention_matter(read):
    shapes = read(SMALL | {"novel_rank": 8, "novel_window": 9}, in_layer(0, mlp__up_proj=(96, 64)))
    assert unread_keys(shapes) == {"novel_window"}


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_a_published_config_is_of_a_known_family_and_raises_no_false_alarm(path):
    shapes = load_shapes(path, tokens=8, tensor_parallel=8)
    assert not shapes.skipped
    assert [word for word in ("unchecked", "no layer of", "does not know") if word in str(shapes.notes)] == []
    assert not unread_keys(shapes)


_PANGU_PRO = {"model_type": "PanguProMoE", "hidden_size": 4608, "num_hidden_layers": 3, "vocab_size": 128}
_PANGU_PRO |= {"num_attention_heads": 64, "num_key_value_heads": 4}
_PANGU_PRO |= {"qk_nope_dim": 128, "qk_rope_dim": 64, "v_channels": 128}
_PANGU_PRO |= {"intermediate_size": 10240, "moe_intermediate_size": 1280, "first_k_dense_replace": 1}
_PANGU_PRO |= {"n_routed_experts": 80, "num_experts_per_tok": 8, "n_shared_experts": 2}


def test_the_second_generation_of_pangu_pro_moe(read):
    shapes = read(_PANGU_PRO)
    expected = {"qkv_proj": (13568, 4608, 3), "o_proj": (4608, 8192, 3), "gate_up_proj": (20480, 4608, 1)}
    assert sides(shapes).items() >= (expected | {"shared.down_proj": (4608, 2 * 1280, 2)}).items()
    assert not unread_keys(shapes)


def test_a_stored_qkv_whose_values_are_narrower_than_its_keys(read):
    weights = in_layer(0, self_attn__qkv_proj=(13568, 4608), self_attn__o_proj=(4608, 8192))
    config = _PANGU_PRO | {"num_hidden_layers": 1}
    assert sides(read(config, weights, tensor_parallel=8))["qkv_proj"] == (8 * 192 + 192 + 128, 4608, 1)


_LATENT = {
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
_LATENT_WEIGHTS = {
    "self_attn__q_a_proj": (24, 64),
    "self_attn__q_b_proj": (48, 24),
    "self_attn__kv_a_proj_with_mqa": (20, 64),
    "self_attn__kv_b_proj": (64, 16),
    "self_attn__o_proj": (64, 32),
}
_MLP_WEIGHTS = {"mlp__gate_proj": (96, 64), "mlp__up_proj": (96, 64), "mlp__down_proj": (64, 96)}


@pytest.mark.parametrize("layers", [{"dsa_layers": [1, 2]}, {"swa_layers": [0]}])
def test_open_pangu_2_from_its_config_and_from_its_tensors(read, layers):
    config = SMALL | _LATENT | layers | {"model_type": "openpangu_v2", "use_mhc": True, "mhc_num_stream": 4}
    config |= {"index_topk": 32, "index_n_heads": 2, "index_head_dim": 8}
    mixers = {"attn_mhc_module__phi": (24, 256), "mlp_mhc_module__phi": (24, 256)}
    every = _LATENT_WEIGHTS | _MLP_WEIGHTS | mixers
    indexer = {"self_attn__indexer__wq_b": (16, 24), "self_attn__indexer__wk": (8, 64)}
    indexer |= {"self_attn__indexer__weights_proj": (2, 64)}
    weights = (
        in_layer(0, **every) | in_layer(1, **every, **indexer) | {"model.merge_mhc_module.phi": (4, 256)}
    )
    found = sides(read(config, tensor_parallel=2))
    assert found.items() >= {"hc_fn#2": (24, 256, 4), "indexer.k_weights_proj": (10, 64, 1)}.items()
    assert sides(read(config, weights, tensor_parallel=2)) == found


def test_kimi_linear_from_a_checkpoint_and_from_its_config(read):
    shapes = load_shapes(CASES / "linear-attention", tokens=16, tensor_parallel=4)
    # A device has two heads of q, k and v, all of f_a_proj, and two rows of b_proj.
    expected = {"in_proj_qkvgfab": (3 * 256 + 128 + 2, 1024, 1), "f_b_proj": (256, 128, 1)}
    expected |= {"g_a_proj": (128, 1024, 1), "g_b_proj": (256, 128, 1), "o_proj": (1024, 256, 2)}
    assert sides(shapes).items() >= expected.items()
    assert "does not know" not in str(shapes.notes)
    config = json.loads((CASES / "linear-attention/config.json").read_text()) | {"num_experts": None}
    assert sides(read(config, tensor_parallel=4)) == sides(shapes)


_KDA = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 6, "head_dim": 8, "use_full_rank_gate": True}
_K3 = SMALL | _LATENT | {"model_type": "kimi_linear", "linear_attn_config": _KDA, "mla_use_output_gate": True}
_K3 |= {"num_experts": 4, "num_experts_per_token": 2, "moe_intermediate_size": 48, "num_shared_experts": 0}
_K3 |= {"routed_expert_hidden_size": 32}


def test_kimi_k3_from_its_config_and_from_its_tensors(read):
    shapes = read(_K3, tensor_parallel=2)
    # 4 x 24 + 8 + 3 = 107 columns are padded to 112. Half of the gate joins all of q_a_proj and kv_a_proj.
    expected = {"in_proj_qkvgfab": (112, 64, 1), "qkv_a_g_proj": (24 + 20 + 16, 64, 1)}
    expected |= {"fc1_latent_proj": (32, 64, 1), "experts.down_proj": (32, 24, 1)}
    assert sides(shapes).items() >= expected.items()
    linear = {f"self_attn__{name}_proj": (48, 64) for name in "qkvg"} | {"self_attn__o_proj": (64, 48)}
    linear |= {"self_attn__f_a_proj": (8, 64), "self_attn__f_b_proj": (48, 8), "self_attn__b_proj": (6, 64)}
    parts = {"gate": (4, 64), "routed_expert_down_proj": (32, 64), "routed_expert_up_proj": (64, 32)}
    for name, shape in {"w1": (48, 32), "w2": (32, 48), "w3": (48, 32)}.items():
        parts |= {f"experts__{expert}__{name}": shape for expert in range(4)}
    mixture = {f"block_sparse_moe__{name}": shape for name, shape in parts.items()}
    weights = in_layer(0, **linear, **_MLP_WEIGHTS, mlp_res_proj=(1, 64))
    weights |= in_layer(1, **_LATENT_WEIGHTS, **mixture, self_attn__g_proj=(32, 64))
    assert sides(read(_K3, weights, tensor_parallel=2)) == sides(shapes)


def test_the_heads_of_kimis_linear_attention_are_not_taken_for_key_value_heads(read):
    # There are more devices than heads, and linear attention cannot copy a head as GQA does.
    linear = _KDA | {"num_heads": 2}
    with pytest.raises(InputError, match="b_proj 4 ways, which does not divide its 2"):
        read(_K3 | {"linear_attn_config": linear}, tensor_parallel=4)


def test_kimis_sparse_attention_has_an_indexer_and_keeps_its_gate_apart(read):
    found = sides(read(_K3 | {"dsa_config": {"dsa_layers": [2], "index_num_heads": 2, "index_head_dim": 8}}))
    expected = {"qkv_a_proj": (44, 64, 1), "g_proj": (32, 64, 1), "indexer.q_b_proj": (16, 24, 1)}
    assert found.items() >= expected.items()


@pytest.mark.parametrize(("devices", "kv_heads"), [(1, 4), (2, 2), (8, 1)])
def test_minimax_m3s_indexer_joins_qkv_and_is_split_like_the_keys(read, devices, kv_heads):
    config = {"model_type": "minimax_m3", "num_hidden_layers": 2}
    config |= {"sparse_attention_config": {"sparse_attention_freq": [0, 1]}}
    plain = (64 // devices + 2 * kv_heads) * 128
    expected = {"qkv_proj#1": (plain, 6144, 1), "qkv_proj#2": (plain + (kv_heads + 1) * 128, 6144, 1)}
    assert sides(read(config, tensor_parallel=devices)).items() >= expected.items()
    widths = {"q": 8192, "k": 512, "v": 512}
    every = {f"self_attn__{name}_proj": (n, 6144) for name, n in widths.items()} | {
        "self_attn__o_proj": (6144, 8192)
    }
    indexer = {"self_attn__index_q_proj": (512, 6144), "self_attn__index_k_proj": (128, 6144)}
    weights = in_layer(0, **every) | in_layer(1, **every, **indexer)
    assert sides(read(config, weights, tensor_parallel=devices)).items() >= expected.items()


def test_deepseek_v4_on_eight_devices(read):
    shapes = read(
        {"model_type": "deepseek_v4", "num_hidden_layers": 1, "compress_ratios": [4]}, tensor_parallel=8
    )
    whole = {"q_a_proj": 1024, "kv_a_proj": 512, "indexer.q_b_proj": 8192, "indexer.weights_proj": 64}
    whole |= {"compressor.kv_a_proj": 1024, "compressor.gate_proj": 1024, "indexer.compressor.gate_proj": 256}
    assert {shape.name: shape.gemm.n for shape in shapes}.items() >= whole.items()
    split = {"q_b_proj": (4096, 1024, 1), "o_a_proj": (1024, 4096, 1), "o_b_proj": (4096, 1024, 1)}
    assert sides(shapes).items() >= split.items()


def test_deepseeks_indexer_projects_its_keys_and_weights_at_once_and_unquantised(read):
    gemms = {shape.name: shape.gemm for shape in read({"model_type": "deepseek_v32"}, quantisation="W8A8")}
    fused = gemms["indexer.k_weights_proj"]
    assert (fused.n, fused.dtype, gemms["indexer.q_b_proj"].dtype) == (128 + 64, "bf16", "int8")
