"""Reading a checkpoint's folder. These files end after their headers, so no weight can have been read."""

import json

import pytest
from support import write_checkpoint

from l2sim import InputError, load_shapes

CONFIG = {"model_type": "novel", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIG |= {"vocab_size": 128, "torch_dtype": "bfloat16", "architectures": ["NovelForCausalLM"]}
LAYER = {
    "self_attn.q_proj": (128, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 128),
    "mlp.gate": (4, 64),
    **{f"mlp.experts.{expert}.{name}": (96, 64) for expert in range(4) for name in ("w1", "w3")},
    **{f"mlp.experts.{expert}.w2": (64, 96) for expert in range(4)},
}
TENSORS = {
    f"model.layers.{at}.{name}.weight": ("BF16", shape) for at in range(2) for name, shape in LAYER.items()
}
TENSORS |= {"model.embed_tokens.weight": ("BF16", (128, 64)), "model.norm.weight": ("BF16", (64,))}
UP = "model.layers.0.mlp.up_proj"


def read(folder, tensors, config=None, described=None, **options):
    """Write a checkpoint of these tensors, its config and any ModelSlim description, and load its shapes."""
    layers = 2 if not tensors or any(".1." in name for name in tensors) else 1
    config = CONFIG | {"num_experts_per_tok": 2, "num_hidden_layers": layers} | (config or {})
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        write_checkpoint(folder / "model.safetensors", tensors)
    if described:
        (folder / "quant_model_description.json").write_text(json.dumps(described))
    return load_shapes(folder, tokens=8, **options)


def sides(shapes):
    """Return each shape's number of groups, N, K and count, by name."""
    return {s.name: (len(s.gemm.groups.rows), s.gemm.n, s.gemm.k, s.count) for s in shapes}


def test_the_headers_give_the_shapes_whatever_the_config_says(tmp_path):
    shapes = read(tmp_path, TENSORS, {"intermediate_size": 5, "head_dim": 7}, tensor_parallel=2)
    assert sides(shapes) == {
        "qkv_proj": (1, 64 + 32 + 32, 64, 2),  # each device has the one key-value head
        "o_proj": (1, 64, 64, 2),
        "router": (1, 4, 64, 2),
        "experts.gate_up_proj": (4, 96, 64, 2),
        "experts.down_proj": (4, 64, 48, 2),
        "lm_head": (1, 64, 64, 1),  # tied to the embedding
    }
    assert "unchecked" not in str(shapes.notes)
    assert load_shapes(tmp_path / "model.safetensors", tokens=8, tensor_parallel=2) == shapes


@pytest.mark.parametrize(
    "experts",
    [
        {"gate_up_proj": ("BF16", (4, 192, 64)), "down_proj": ("BF16", (4, 64, 96))},
        {"gate_up_proj": ("BF16", (4, 64, 192)), "down_proj": ("BF16", (4, 96, 64))},
        {
            "gate_up_proj_blocks": ("U8", (4, 192, 2, 16)),
            "gate_up_proj_scales": ("U8", (4, 192, 2)),
            "gate_up_proj_bias": ("BF16", (4, 192)),
            "down_proj_blocks": ("U8", (4, 64, 3, 16)),
            "down_proj_scales": ("U8", (4, 64, 3)),
        },
    ],
)
def test_stacked_experts_either_way_round(tmp_path, experts):
    found = sides(
        read(tmp_path, {f"model.layers.0.mlp.experts.{name}": header for name, header in experts.items()})
    )
    assert (found["experts.gate_up_proj"], found["experts.down_proj"]) == ((4, 192, 64, 1), (4, 64, 96, 1))


def compressed(bits, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits} | weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


GPTQ, AWQ = ({"quant_method": method, "bits": 4} for method in ("gptq", "awq"))
FP8_INPUTS = {"num_bits": 8, "type": "float"}
FP4 = {"weight_packed": ("U8", (96, 32)), "weight_scale": ("U8", (96, 2))}


@pytest.mark.parametrize(
    ("tensors", "quantisation", "scheme", "dtype"),
    [
        ({"weight": ("F32", (96, 64))}, None, None, "fp32"),
        ({"weight": ("I8", (96, 64)), "weight_scale": ("F32", (96, 1))}, None, "W8A8_DYNAMIC", "int8"),
        ({"weight": ("I8", (96, 64))}, None, "W8A16", "w8a16"),
        ({"weight": ("I8", (48, 64))}, None, "W4A8_DYNAMIC", "w4a8"),
        ({"weight": ("I8", (96, 64))}, compressed(8, {"num_bits": 8}), None, "int8"),
        ({"weight_packed": ("I32", (96, 8)), "weight_shape": ("I64", (2,))}, compressed(4), None, "w4a16"),
        ({"weight_packed": ("I32", (96, 16))}, compressed(8), None, "w8a16"),
        (
            {"qweight": ("I32", (8, 96)), "qzeros": ("I32", (1, 12))},
            {"quant_method": "gptq", "bits": 4},
            None,
            "w4a16",
        ),
        (
            {"qweight": ("I32", (64, 12)), "scales": ("F16", (1, 96))},
            {"quant_method": "awq", "bits": 4},
            None,
            "w4a16",
        ),
        ({"weight": ("F8_E4M3", (96, 64)), "weight_scale_inv": ("F32", (1, 2))}, None, None, "fp8"),
        ({"weight": ("F8_E4M3", (96, 64)), "weight_scale": ("U8", (96, 2))}, None, None, "mxfp8"),
        ({"weight": ("I8", (96, 32)), "scale": ("F8_E8M0", (96, 2))}, None, None, "mxfp4"),
        # ModelSlim packs W4A16 along N if it has a scale for each group, and otherwise along K.
        ({"weight": ("I8", (48, 64)), "weight_scale": ("F32", (96, 2))}, None, "W4A16", "w4a16"),
        ({"weight": ("I8", (96, 32)), "weight_scale": ("F32", (96, 1))}, None, "W4A16", "w4a16"),
        ({"weight": ("I8", (96, 64)), "weight_scale": ("F32", (96, 1))}, None, "W4A4_DYNAMIC", "int4"),
        ({"weight": ("F8_E4M3", (96, 64))}, None, "WFP8AFP8_DYNAMIC", "fp8"),
        ({"weight": ("U8", (96, 32))}, None, "W4A4_MXFP4", "mxfp4"),
        ({"weight": ("U8", (96, 32))}, None, "W4A8_MXFP", "wfp4a8"),
        ({"weight": ("U8", (96, 32))}, None, "W4A16_MXFP4", "wfp4a16"),
        ({"weight": ("I8", (96, 64))}, compressed(4, {"num_bits": 8}), None, "w4a8"),
        ({"weight_packed": ("I32", (96, 8))}, compressed(4, {"num_bits": 8}), None, "w4a8"),
        ({"weight": ("F8_E4M3", (96, 64))}, compressed(8, type="float"), None, "wfp8a16"),
        ({"weight": ("F8_E4M3", (96, 64))}, compressed(8, FP8_INPUTS, type="float"), None, "fp8"),
        (FP4, compressed(4, type="float", group_size=32), None, "wfp4a16"),
        (FP4, compressed(4, FP8_INPUTS, type="float", group_size=32), None, "wfp4a8"),
        (
            {"weight": ("I8", (96, 32)), "scale": ("F8_E8M0", (96, 2))},
            {"quant_method": "fp8"},
            None,
            "wfp4a8",
        ),
        # The tensors of GPTQ and AWQ show their width and their packing, whatever the config says.
        ({"qweight": ("I32", (16, 96)), "g_idx": ("I32", (64,))}, GPTQ, None, "w8a16"),
        ({"qweight": ("I32", (16, 96)), "qzeros": ("I32", (1, 24))}, GPTQ, None, "w8a16"),
        ({"qweight": ("I32", (64, 24)), "scales": ("F16", (1, 96))}, GPTQ, None, "w8a16"),
        ({"qweight": ("I32", (8, 96)), "scales": ("F16", (1, 96))}, AWQ, None, "w4a16"),
        ({"qweight": ("I32", (96, 8)), "scales": ("F16", (96, 16))}, AWQ, None, "w4a16"),
        ({"qweight": ("I32", (64, 12))}, AWQ, None, "w4a16"),
    ],
)
def test_each_way_of_packing_gives_the_same_sides_and_its_own_type(
    tmp_path, tensors, quantisation, scheme, dtype
):
    stored = {f"{UP}.{name}": header for name, header in tensors.items()}
    described = scheme and {"version": "1.0.0", f"{UP}.weight": scheme}
    up, head = (
        shape.gemm for shape in read(tmp_path, stored, {"quantization_config": quantisation}, described)
    )
    assert (up.n, up.k, up.dtype, head.dtype) == (96, 64, dtype, "bf16")
    assert up.output_dtype == ("fp32" if dtype == "fp32" else "bf16")


def test_layers_of_different_types_are_different_shapes_until_a_flag_says_otherwise(tmp_path):
    tensors = {f"{UP}.weight": ("I8", (96, 64)), "model.layers.1.mlp.up_proj.weight": ("BF16", (96, 64))}
    assert [(s.name, s.gemm.dtype) for s in read(tmp_path, tensors)[:2]] == [
        ("up_proj#1", "int8"),
        ("up_proj#2", "bf16"),
    ]
    for flag in ({"quantisation": "none"}, {"dtype": "bf16"}):
        up = read(tmp_path, tensors, **flag)[0]
        assert (up.gemm.dtype, up.gemm.b_layout, up.count) == ("bf16", "nk", 2)


@pytest.mark.parametrize(
    "weight", [("U8", (3072, 1)), ("I8", (96, 32)), ("I8", (3000,)), ("BF16", (2, 2, 96, 64))]
)
def test_a_packing_that_is_not_known_is_refused(tmp_path, weight):
    with pytest.raises(InputError, match=UP):
        read(tmp_path, {f"{UP}.weight": weight})


def test_a_packed_weight_under_a_strange_name_is_not_left_out(tmp_path):
    with pytest.raises(InputError, match=rf"{UP}\.B is stored as I32"):
        read(
            tmp_path,
            {f"{UP}.B": ("I32", (4, 192)), f"{UP}.s": ("F16", (1, 96))},
            {"quantization_config": GPTQ},
        )


@pytest.mark.parametrize(
    ("tensors", "quantisation", "cause"),
    [
        ({"qweight": ("I32", (6, 96)), "g_idx": ("I32", (64,))}, GPTQ, "int3 weights and 16-bit activations"),
        (FP4 | {"weight_scale": ("F8_E4M3", (96, 4))}, compressed(4, type="float", group_size=16), "nvfp4"),
        ({"weight": ("I8", (96, 64))}, {"quant_method": "bitsandbytes"}, "quant_method bitsandbytes"),
        ({"weight": ("I8", (96, 64))}, compressed(8) | {"config_groups": {}}, "no scheme is declared"),
    ],
)
def test_a_type_with_no_gemm_is_refused_but_its_shapes_are_known(tmp_path, tensors, quantisation, cause):
    stored = {f"{UP}.{name}": header for name, header in tensors.items()}
    with pytest.raises(InputError, match=cause):
        read(tmp_path, stored, {"quantization_config": quantisation})
    up = load_shapes(tmp_path, tokens=8, quantisation="W8A8")[0].gemm
    assert (up.n, up.k, up.dtype) == (96, 64, "int8")


def test_each_group_decides_the_type_and_the_packing_of_its_own_modules(tmp_path):
    widths = {"re:.*up_proj": compressed(8, {"num_bits": 8}), "re:.*down_proj": compressed(4)}
    groups = {name: one["config_groups"]["group_0"] | {"targets": [name]} for name, one in widths.items()}
    tensors = {
        f"{UP}.weight": ("I8", (96, 64)),
        "model.layers.0.mlp.down_proj.weight_packed": ("I32", (64, 12)),
    }
    shapes = read(tmp_path, tensors, {"quantization_config": compressed(8) | {"config_groups": groups}})
    assert [(s.gemm.n, s.gemm.k, s.gemm.dtype) for s in shapes[:2]] == [(96, 64, "int8"), (64, 96, "w4a16")]


def test_activations_that_no_file_declares_are_said_to_be_a_guess(tmp_path):
    assert "No file declares" in str(read(tmp_path, {f"{UP}.weight": ("I8", (96, 64))}).notes)


def test_a_checkpoint_that_lacks_layers_is_not_taken_for_the_model(tmp_path):
    shapes = read(
        tmp_path, TENSORS, {"model_type": "llama", "intermediate_size": 40, "num_hidden_layers": 32}
    )
    assert sides(shapes)["down_proj"] == (1, 64, 40, 32)
    assert "it holds 2 of the model's 32 layers" in shapes.notes[0]


@pytest.mark.parametrize(
    ("held", "words"), [((0, 2), "no tensors for 1 of the model's 3"), (range(8), "holds 8 layers, but only")]
)
def test_other_differences_in_the_layers_are_named(tmp_path, held, words):
    tensors = {f"model.layers.{layer}.mlp.up_proj.weight": ("BF16", (96, 64)) for layer in held}
    assert words in str(read(tmp_path, tensors, {"num_hidden_layers": 3}).notes)


def test_what_is_left_out_or_not_known_is_named(tmp_path):
    others = {"visual.blocks.0.qkv.weight": (9, 9), "model.layers.2.eh_proj.weight": (64, 128)}
    others |= {"model.layers.0.odd.weight": (10, 64), "model.layers.0.table": (10, 64)}
    tensors = TENSORS | {name: ("BF16", shape) for name, shape in others.items()}
    shapes = read(tmp_path, tensors, {"vision_config": {}}, tensor_parallel=2)
    assert sides(shapes) == sides(read(tmp_path, TENSORS, tensor_parallel=2)) | {"odd": (1, 10, 64, 1)}
    words = ("Only the language", "multi-token", "model.layers.*.table", "all of them: odd")
    assert [word for word in words if word not in str(shapes.notes)] == []


def test_shards_are_those_of_the_index(tmp_path):
    whole, names = sides(read(tmp_path, TENSORS)), list(TENSORS)
    files = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(names)}
    for file in set(files.values()):
        write_checkpoint(tmp_path / file, {name: TENSORS[name] for name in names if files[name] == file})
    write_checkpoint(tmp_path / "model.safetensors", {"layers.0.wq.weight": ("BF16", (128, 64))})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert sides(read(tmp_path, None)) == whole


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model-00002-of-00003.safetensors", "lacks 2 of its 3 files"),
        ("adapter_model.safetensors", "no weights of the model itself"),
        ("model.safetensors", "Git LFS pointer"),
    ],
)
def test_part_of_a_checkpoint_is_never_taken_for_the_model(tmp_path, name, cause):
    write_checkpoint(tmp_path / name, TENSORS)
    if "LFS" in cause:
        (tmp_path / name).write_text("version 1\noid sha256:0\nsize 9\n")
    shapes = read(tmp_path, None, {"model_type": "llama", "intermediate_size": 40})
    assert sides(shapes)["down_proj"] == (1, 64, 40, 2)
    assert cause in shapes.notes[0]
