"""A config that declares its quantisation, with no weights beside it."""

import json

import pytest
from internals import Config, read_declaration
from support import SAMPLES

import l2sim
from l2sim import InputError, load_shapes

SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 64, "intermediate_size": 512, "vocab_size": 1024}
DENSE = SIZES | {"model_type": "qwen3"}
MOE = SIZES | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
ATTENTION, MLP = ("qkv_proj", "o_proj"), ("gate_up_proj", "down_proj")
EXPERTS = tuple(f"experts.{name}" for name in MLP)
PROJECTIONS = [f"self_attn.{name}_proj" for name in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]
INT8, FP8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}


def write(folder, config, declared=None, files=None):
    for name, content in {"config.json": config | {"quantization_config": declared}, **(files or {})}.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def quantised(source, **options):
    """Return the type of each quantised shape. If layers differ, a name ends in its count, as "o_proj x1"."""
    return {
        shape.name.partition("#")[0] + (f" x{shape.count}" if "#" in shape.name else ""): shape.gemm.dtype
        for shape in load_shapes(source, tokens=8, **options)
        if shape.gemm.dtype not in ("bf16", "fp32")
    }


def every(dtype, *names):
    return dict.fromkeys(names, dtype)


def groups(*listed, **settings):
    """Return a declaration of compressed-tensors. Each group is its targets, weights and activations."""
    keys = ("targets", "weights", "input_activations")
    by_name = {f"group_{at}": dict(zip(keys, group, strict=True)) for at, group in enumerate(listed)}
    return {"quant_method": "compressed-tensors", "config_groups": by_name} | settings


def description(scheme, **others):
    """Return a ModelSlim description that gives every projection this scheme."""
    return {f"model.layers.{at}.{name}.weight": scheme for at in range(2) for name in PROJECTIONS} | others


@pytest.mark.parametrize(
    ("config", "declared", "expected"),
    [
        (MOE, {"quant_method": "fp8"}, every("fp8", *ATTENTION, *EXPERTS)),
        (
            DENSE,
            {"quant_method": "fp8", "modules_to_not_convert": ["mlp.gate", "model.layers.1.self_attn"]},
            every("fp8", "qkv_proj x1", "o_proj x1", *MLP),
        ),
        (
            DENSE,
            {"quant_method": "fp8", "ignored_layers": ["model.layers.*.self_attn.o_proj"]},
            every("fp8", "qkv_proj", *MLP),
        ),
        (MOE, {"quant_method": "mxfp8", "ignored_layers": ["self_attn"]}, every("mxfp8", *EXPERTS)),
        (MOE, {"quant_method": "mxfp4"}, every("wfp4a16", *EXPERTS)),
        (
            MOE,
            groups((["Linear"], INT8, INT8), (["re:.*experts.*"], {"num_bits": 4}, INT8)),
            every("int8", *ATTENTION) | every("w4a8", *EXPERTS),
        ),
        (
            DENSE,
            groups((["Linear"], FP8, None), ignore=["re:.*self_attn", "model.layers.0.mlp.down_proj"]),
            every("wfp8a16", "gate_up_proj", "down_proj x1"),
        ),
        (
            DENSE,  # A module's own name comes before a pattern, and any module may be in no group.
            groups(
                (["re:.*o_proj"], INT8, None),
                ([f"model.layers.{n}.self_attn.o_proj" for n in (0, 1)], FP8, FP8),
            ),
            {"o_proj": "fp8"},
        ),
        (
            DENSE,
            {"quant_method": "gptq", "bits": 4, "lm_head": True}
            | {
                "dynamic": {
                    r"-:.*\.0\..*attn": {},
                    "+:.*down_proj": {"bits": 8},
                    ".*_proj": {"group_size": 32},
                }
            },
            every("w4a16", "qkv_proj x1", "o_proj x1", "gate_up_proj", "lm_head") | {"down_proj": "w8a16"},
        ),
        (
            DENSE,
            {"quant_method": "gptq", "bits": 8, "modules_in_block_to_quantize": [["self_attn.o_proj"]]},
            {"o_proj": "w8a16"},
        ),
        (
            MOE,
            {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["self_attn"]},
            every("w4a16", *EXPERTS),
        ),
        (
            DENSE,
            {"quant_method": "auto-round", "bits": 4, "block_name_to_quantize": "model.layers"}
            | {"extra_config": {"model.layers.0.mlp.down_proj": {"bits": 16}, r"self_attn\..*": {"bits": 8}}},
            every("w8a16", *ATTENTION) | every("w4a16", "gate_up_proj", "down_proj x1"),
        ),
        (
            DENSE,
            {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["model.layers.1.mlp*"]},
            every("fp8", *ATTENTION, "gate_up_proj x1", "down_proj x1"),
        ),
        (DENSE, description("W8A8_DYNAMIC"), every("int8", *ATTENTION, *MLP)),
        (DENSE | {"quantize": "w8a16"}, None, every("w8a16", *ATTENTION, *MLP)),
        (DENSE, {}, {}),
    ],
)
def test_each_module_has_the_type_that_is_declared_for_it(tmp_path, config, declared, expected):
    assert quantised(write(tmp_path, config, declared)) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "FP8", "exclude_modules": ["*self_attn*"]}},
            every("fp8", *MLP),
        ),
        (
            "hf_quant_config.json",
            {
                "quantization": {
                    "quant_algo": "MIXED_PRECISION",
                    "quantized_layers": {"model.layers.1.mlp.down_proj": {"quant_algo": "MXFP8"}},
                }
            },
            {"down_proj x1": "mxfp8"},
        ),
        ("quantize_config.json", {"bits": 8}, every("w8a16", *ATTENTION, *MLP)),
        ("quant_config.json", {"w_bit": 4}, every("w4a16", *ATTENTION, *MLP)),
        (
            "quantization_config.json",
            {"quant_method": "auto-round", "bits": 4},
            every("w4a16", *ATTENTION, *MLP),
        ),
        ("quant_model_description_w8a16.json", description("W8A16"), every("w8a16", *ATTENTION, *MLP)),
        (
            "quant_model_description.json",
            description("W4A8_DYNAMIC")
            | {"model.layers.0.mlp.down_proj.weight": "FLOAT", "lm_head.weight": "W8A8"},
            every("w4a8", *ATTENTION, "gate_up_proj", "down_proj x1") | {"lm_head": "int8"},
        ),
    ],
)
def test_a_side_file_counts_for_the_config_beside_it_and_for_no_other(tmp_path, name, content, expected):
    write(tmp_path, DENSE, files={name: content, "other.json": DENSE})
    assert quantised(tmp_path) == quantised(tmp_path / "config.json") == expected
    assert quantised(tmp_path / "other.json") == {}


@pytest.mark.parametrize(
    ("config", "target", "expected"),
    [
        ({"model_type": "mixtral"}, r"model.layers.\d+.block_sparse_moe.experts.\d+.w2", "experts.down_proj"),
        ({"model_type": "llama4_text"}, ".*feed_forward.shared_expert.down_proj", "shared.down_proj"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*"}, "backbone.*mixer.in_proj", "in_proj"),
        (
            {"text_config": {"model_type": "qwen3_5_text"}},
            "model.language_model.*.in_proj_[ab]$",
            "in_proj_ba",
        ),
        ({"model_type": "hy_v3"}, ".*mlp.shared_mlp.down_proj", "shared.down_proj"),
        ({"thinker_config": {"model_type": "qwen2_5_omni_text"}}, "thinker.model.*o_proj", "o_proj"),
        ({"model_type": "deepseek_v32"}, ".*self_attn.indexer.wq_b", "indexer.q_b_proj"),
        ({"model_type": "deepseek_v4"}, r"layers.\d+.attn.wo_b", "o_b_proj"),
    ],
)
def test_modules_go_by_their_family_s_names(tmp_path, config, target, expected):
    assert quantised(write(tmp_path, config, groups(([f"re:{target}"], INT8, INT8)))) == {expected: "int8"}


def test_what_serving_keeps_in_16_bits_is_the_same_for_a_declaration_and_for_the_flag(tmp_path):
    declared = quantised(write(tmp_path, {"model_type": "deepseek_v32"}, {"quant_method": "fp8"}))
    spared = {shape.name for shape in load_shapes(tmp_path, tokens=8)} - declared.keys()
    assert spared == {"k_up_proj", "v_up_proj", "router", "indexer.k_weights_proj", "lm_head"}
    assert quantised(tmp_path, quantisation="W8A8") == every("int8", *declared)


@pytest.mark.parametrize(("keys", "dtype"), [({}, "wfp4a8"), ({"expert_dtype": "fp8"}, "mxfp8")])
def test_deepseek_v4_s_experts_have_a_type_of_their_own(tmp_path, keys, dtype):
    found = quantised(write(tmp_path, {"model_type": "deepseek_v4"} | keys, {"quant_method": "fp8"}))
    assert (found["experts.down_proj"], found["shared.down_proj"]) == (dtype, "mxfp8")
    assert not [name for name in found if "compressor" in name]


def test_a_name_that_fits_no_module_is_reported(tmp_path):
    ignored = ["model.layers.0.attn.c_proj", "model.layers.0.input_layernorm", "model.layers.2.mlp.up_proj"]
    write(tmp_path, DENSE, {"quant_method": "fp8", "ignored_layers": ignored})
    (note,) = load_shapes(tmp_path, tokens=8).notes
    assert [name for name in ignored if name in note] == ignored[:1]


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        ("fp8", "must be an object"),
        ({"quant_method": "gptq", "bits": 3}, "int3 weights"),
        ({"quant_method": "gptq"}, "no value for bits"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "nv_fp"}, "data_type is nv_fp"),
        ({"quant_method": "fp8", "ignored_layers": [1]}, "list of names"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4 weights"),
        ({"quant_method": "modelopt", "quant_algo": "INT8_SQ"}, "quant_algo is INT8_SQ"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "KV cache is NVFP4"),
        (groups((["Linear"], {"num_bits": 4}, FP8)), "int4 weights and fp8 activations"),
        (groups((["re:("], INT8, INT8)), "not a regular expression"),
        (groups(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (description("W8A8SC"), "scheme W8A8SC"),
        ({"lm_head.weight": "FLOAT"}, r"no entry for model\.layers\.0\.self_attn\.q_proj"),
    ],
)
def test_what_cannot_be_followed_is_refused_unless_a_scheme_is_given(tmp_path, declared, cause):
    with pytest.raises(InputError, match=f"{cause}.*--quantisation"):
        quantised(write(tmp_path, DENSE, declared))
    assert quantised(tmp_path, quantisation="none") == {}
    assert quantised(tmp_path, quantisation="W4A8") == every("w4a8", *ATTENTION, *MLP)


def test_of_several_descriptions_the_config_must_name_one(tmp_path):
    files = {f"quant_model_description_{name.lower()}.json": description(name) for name in ("W8A8", "W8A16")}
    assert quantised(write(tmp_path, DENSE | {"quantize": "w8a8"}, files=files))["o_proj"] == "int8"
    with pytest.raises(InputError, match="several descriptions"):
        quantised(write(tmp_path, DENSE))


def second_layer(**entries):
    return {f"model.layers.1.self_attn.{key.replace('__', '.')}": value for key, value in entries.items()}


@pytest.mark.parametrize(
    ("declared", "kv", "index"),
    [
        (
            description("W8A8", kv_cache_type="C8") | second_layer(k_proj__kv_cache_scale="C8"),
            ("int8", {1}),
            None,
        ),
        (
            description("W8A8", fa_quant_type="FAKQuant") | second_layer(fa_k__scale="FAQuant"),
            ("int8", {1}),
            None,
        ),
        (
            description("W8A8", fa_quant_type="FAKQuant")
            | second_layer(fa_k__scale="FAQuant", quant_type="FP8"),
            ("fp8", {1}),
            None,
        ),
        (
            description("W8A8", indexer_quant_type="INT8_DYNAMIC")
            | second_layer(indexer__quant_type="INT8_DYNAMIC"),
            None,
            ("int8", {1}),
        ),
        (description("W8A8", kv_cache_type=None, fa_quant_type=None), None, None),
        ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, ("fp8", None), None),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": FP8}, ("fp8", None), None),
        (groups((["Linear"], FP8, FP8), kv_cache_scheme=FP8), None, None),  # vllm-ascend does not read it.
    ],
)
def test_the_caches_types(tmp_path, declared, kv, index):
    folder = write(tmp_path, DENSE, declared)
    found = read_declaration(Config(json.loads((folder / "config.json").read_text())), folder)
    assert (found.kv_cache, found.index_cache) == (kv or (None, None), index or (None, None))
    step = l2sim.load_layers(folder, tokens=1, context=64)
    types = [
        work.kv_dtype for name, work, count in step.operators if "attention" in name for _ in range(count)
    ]
    assert types == [kv[0] if kv and layer in (kv[1] or [layer]) else None for layer in range(2)]


@pytest.mark.parametrize("kernel", ["cann", "ascendc"])
@pytest.mark.parametrize(("dtype", "bits"), [("wfp8a16", 8), ("wfp4a16", 4 + 8 / 32), ("wfp4a8", 4 + 8 / 32)])
def test_float_weights_are_read_narrow_and_only_by_a_chip_that_has_their_type(dtype, bits, kernel):
    gemm = l2sim.Gemm(m=16, n=2048, k=2048, dtype=dtype, b_layout="nz")
    result = l2sim.simulate(gemm, soc="950PR_9599", kernel=kernel)
    assert result.memory_read_bytes == pytest.approx(2048 * 2048 * bits / 8, rel=0.04)
    with pytest.raises(InputError, match="910B2 lacks"):
        l2sim.simulate(gemm, soc="910B2", kernel=kernel)


@pytest.mark.skipif(not (SAMPLES.parent / "models").is_dir(), reason="no real files here")
@pytest.mark.parametrize(
    ("name", "attention", "experts"),
    [
        *((name, "fp8", "fp8") for name in ("Qwen3-235B-A22B-FP8", "DeepSeek-V3.2", "Kimi-K2-Instruct")),
        *((name, "fp8", "fp8") for name in ("MiMo-V2-Flash", "MiniMax-M2.5")),
        ("DeepSeek-V4-Flash", "mxfp8", "wfp4a8"),
        ("Kimi-K3", None, "wfp4a16"),
        ("gpt-oss-20b", None, "wfp4a16"),
    ],
)
def test_published_configs(name, attention, experts):
    found = quantised(SAMPLES.parent / "models" / f"{name}.json")
    assert {found.pop(shape) for shape in EXPERTS} == {experts}
    assert set(found.values()) == {attention} - {None}
    assert not found.keys() & {"router", "lm_head"}
