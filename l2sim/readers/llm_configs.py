"""Finding a model's dimensions: by name, in a TOML file, or in Hugging Face's config.json."""

from typing import Any

from l2sim.errors import InputError, unknown
from l2sim.files.documents import read_json
from l2sim.files.text import as_path, located, refuse_misspelt
from l2sim.readers.llms import LAYERS, MAX_LAYERS, Llm
from l2sim.readers.operands import plain_dtype
from l2sim.settings.presets import Figures, PresetReader, bundled
from l2sim.settings.values import SWITCH, integer, several
from l2sim.workload.gemm import EXTENT

# Each family of models has its own word for these. The first that a file has counts.
_SYNONYMS = {
    "dtype": ("torch_dtype",),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("n_routed_experts", "num_local_experts", "num_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_topk", "moe_k"),
}
_OPTIONAL_SIZES = (
    "num_key_value_heads",
    "vocab_size",
    "moe_intermediate_size",
    "kv_lora_rank",
    "q_lora_rank",
)
_GATED_ACTIVATIONS = ("silu", "swish", "swiglu", "geglu")
_COUNT = integer(0, MAX_LAYERS)


def llm_names() -> list[str]:
    return list(bundled("llms"))


def find_llm(name: str) -> str | None:
    """The bundled model of this name, whatever its case and punctuation."""
    plain = {"".join(filter(str.isalnum, known)): known for known in llm_names()}
    return plain.get("".join(filter(str.isalnum, name.lower())))


def load_llm(source: str, notes: list[str]) -> Llm:
    """`notes` hears what the dimensions leave out."""
    if source.lower().endswith(".json"):
        config = read_json(source)
        with located(source):
            return Llm.from_keys(_from_config(config, notes) | {"name": source})
    figures = _figures(source)
    with located(source):
        return Llm.from_keys({key: figure.value for key, figure in figures.items()})


def _figures(name: str) -> Figures:
    if name.lower().endswith(".toml"):
        return _READER.read_file(as_path(name))
    if known := find_llm(name):
        return _READER.read(bundled("llms")[known], f"{known}.toml")
    raise unknown("model", name, llm_names())


_READER = PresetReader(Llm, _figures)


def _from_config(whole: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    # A multimodal model keeps its language model one level down.
    inner: dict[str, Any] = next(
        (whole[key] for key in ("text_config", "llm_config") if isinstance(whole.get(key), dict)), {}
    )
    config = {key.lower(): value for key, value in (whole | inner).items() if value is not None}
    if config.get("is_encoder_decoder"):
        raise InputError("this is an encoder-decoder model; list its shapes in a CSV")
    found: dict[str, Any] = {}
    for key in Llm.settings():
        for spelling in (key, *_SYNONYMS.get(key, ())):
            if spelling in config:
                found.setdefault(key, config[spelling])
    absent = [key for key in _OPTIONAL_SIZES if key not in found]
    for key in config.keys() - Llm.settings().keys():
        refuse_misspelt("key", key, absent, cutoff=0.9)
    if "hidden_size" not in found:
        raise InputError("there is no hidden_size, so this is not a Hugging Face config.json")

    found["gated"] = SWITCH.parse("gated", found["gated"]) if "gated" in found else _is_gated(config)
    found["dtype"] = plain_dtype(str(found.get("dtype", "bf16")))
    if not found["gated"]:
        found.setdefault("intermediate_size", 4 * EXTENT.parse("hidden_size", found["hidden_size"]))
    if config.get("multi_query") is True:
        found.setdefault("num_key_value_heads", 1)
    if found.get("num_experts"):
        found |= _experts(config, found)
    elif hints := [key for key, value in config.items() if "expert" in key and value]:
        raise InputError(f"there is {hints[0]} but no num_experts; add it")
    notes += _left_out(config)
    return found


def _is_gated(config: dict[str, Any]) -> bool:
    """No key says so. Models with these activations have a gate, and of the others only Gemma."""
    key = next((key for key in ("hidden_act", "activation_function") if key in config), "hidden_act")
    activation = str(config.get(key, "silu")).strip().lower()
    if activation in _GATED_ACTIVATIONS or "gemma" in str(config.get("model_type")):
        return True
    if "gelu" in activation or "relu" in activation:
        return False
    raise InputError(
        f'{key} is {activation!r}, which does not show if the MLP has a gate; add "gated": true or false'
    )


def _experts(config: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
    """Which layers have experts, and how wide the shared ones are."""
    width = EXTENT.parse(
        "moe_intermediate_size", found.get("moe_intermediate_size", found.get("intermediate_size"))
    )
    layers = LAYERS.parse("num_hidden_layers", found.get("num_hidden_layers"))
    first = _COUNT.parse("first_k_dense_replace", config.get("first_k_dense_replace", 0))
    dense = several(_COUNT).parse("mlp_only_layers", config.get("mlp_only_layers", ()))
    # DeepSeek counts its period from layer 0; Qwen and Llama 4 count from layer 1.
    periods = {"moe_layer_freq": 0, "decoder_sparse_step": 1, "interleave_moe_layer_step": 1}
    sparse = set(range(first, layers)) - set(dense)
    for key, start in periods.items():
        period = LAYERS.parse(key, config.get(key, 1))
        sparse = {layer for layer in sparse if (layer + start) % period == 0}
    # Llama 4 has one shared expert without saying so, and its own word for the dense width.
    shared = config.get(
        "n_shared_experts", config.get("num_shared_experts", int("intermediate_size_mlp" in config))
    )
    return {
        "moe_intermediate_size": width,
        "intermediate_size": config.get("intermediate_size_mlp", found.get("intermediate_size", width)),
        "num_dense_layers": layers - len(sparse),
        "shared_expert_intermediate_size": found.get("shared_expert_intermediate_size")
        or width * _COUNT.parse("n_shared_experts", shared),
    }


def _left_out(config: dict[str, Any]) -> list[str]:
    hybrid = any(key.startswith(("mamba", "linear_", "ssm_")) for key in config)
    notes = {
        "The model is quantised, but its shapes have its unquantised type; give --dtype.": (
            "quantization_config" in config or "quantize" in config
        ),
        "Only the language model's shapes are listed.": "vision_config" in config or "audio_config" in config,
        "Linear-attention and state-space layers are counted as ordinary attention.": hybrid,
    }
    return [note for note, applies in notes.items() if applies]
