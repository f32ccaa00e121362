"""Describes the families of model that l2sim knows by their `model_type`.

Each function that is named after a family takes the config as one layer sees it, and yields that layer's
blocks. models/llm_families.toml says which function each `model_type` uses, and has its defaults. The tests
compare each family with the model that transformers builds.

openPangu and Kimi-K3 are not in transformers. The older openPangu models are compared with other families
that have the same layers. The newer ones, Kimi-K3, Step-3.5 and Ling-2.5 are tested against sizes that were
worked out from the source of vLLM and of Huawei's model code.
"""

from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.files.text import parse_toml
from l2sim.base.settings.presets import FORMAT_VERSION, bundled
from l2sim.problems.llms import blocks
from l2sim.problems.llms.blocks import INDEXER, Block, Blocks, Matrix, attention, block, feed_forward, mlp
from l2sim.problems.llms.config import MAX_LAYERS, Config

_HYBRID_LAYERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_HYBRID_LAYERS |= {"linear_attention": "mamba", "full_attention": "attention"}
_COMPRESSIONS = {
    "0": "sliding_attention",
    "4": "compressed_sparse_attention",
    "128": "heavily_compressed_attention",
}


def _llama(config: Config) -> Blocks:
    yield attention(config)
    yield mlp(config, config.size("intermediate_size"))


def _mixtral(config: Config) -> Blocks:
    yield attention(config)
    yield from blocks.mixture(config, config.size("intermediate_size"))


def _qwen3_moe(config: Config) -> Blocks:
    yield attention(config)
    yield from feed_forward(config, "intermediate_size", "moe_intermediate_size")


def _qwen_feed_forward(config: Config) -> Blocks:
    """Yield Qwen's MLP or experts. Its shared expert is weighted by a gate that has one output."""
    shared_width = config.count("shared_expert_intermediate_size")
    yield from feed_forward(config, "intermediate_size", "moe_intermediate_size", shared_width)
    if blocks.has_experts(config):
        yield block(shared_expert_gate=(1, config.hidden))


def _qwen2_moe(config: Config) -> Blocks:
    yield attention(config)
    yield from _qwen_feed_forward(config)


def _qwen3_5(config: Config) -> Blocks:
    if blocks.has_full_attention(config, config.size("full_attention_interval", 4)):
        yield attention(config, gated=config.switch("attn_output_gate", True))
    else:
        yield blocks.gated_delta_net(config)
    yield from _qwen_feed_forward(config)


def _llama4(config: Config) -> Blocks:
    yield attention(config)
    yield from feed_forward(
        config, "intermediate_size_mlp", "intermediate_size", config.size("intermediate_size")
    )


def _deepseek_feed_forward(config: Config) -> Blocks:
    shared_width = config.count("n_shared_experts") * config.count("moe_intermediate_size")
    return feed_forward(config, "intermediate_size", "moe_intermediate_size", shared_width)


def _glm4_moe(config: Config) -> Blocks:
    yield attention(config)
    yield from _deepseek_feed_forward(config)


def _hunyuan_moe(config: Config) -> Blocks:
    """Yield a layer of Hunyuan. An expert is as wide as the shared MLP, unless the file gives its width."""
    # Hunyuan's sharing of K and V between layers is not modelled. If it is on, its key stays unread, so that
    # a note reports it.
    if not config.switch("use_cla"):
        config.ignore("cla_share_factor")
    yield attention(config)
    width, shared = config.size("intermediate_size"), config.count("n_shared_experts")
    shared_width = shared * width if config.switch("use_mixed_mlp_moe", True) else 0
    yield from blocks.mixture(config, config.size("moe_intermediate_size", width), shared_width)


def _open_pangu(config: Config) -> Blocks:
    """Yield a layer of openPangu. As in vLLM's openpangu.py, the file's keys decide its kind of attention.

    The indexers and hyper-connections of openPangu 2.0 follow Huawei's model code and its omni-npu plugin.
    """
    if config.count("kv_lora_rank"):
        yield blocks.latent_attention(config)
    else:
        head_dim = (
            config.count("qk_nope_dim") + config.count("qk_rope_dim") if config.has("qk_nope_dim") else 0
        )
        yield attention(config, head_dim=head_dim, v_head_dim=config.count("v_head_dim"))
    if _open_pangu_has_indexer(config):
        yield blocks.indexer(config)
    yield from blocks.stream_mixers(config, _open_pangu_streams(config))
    if shared_width := config.count("shared_expert_intermediate_size"):
        yield from feed_forward(config, "intermediate_size", "moe_intermediate_size", shared_width)
    else:
        yield from _deepseek_feed_forward(config)


def _open_pangu_has_indexer(config: Config) -> bool:
    if not config.has("index_topk"):
        return False
    if config.has("dsa_layers"):
        return config.layer in config.counts("dsa_layers")
    return config.layer not in config.counts("swa_layers")


def _open_pangu_streams(config: Config) -> int:
    return config.size("mhc_num_stream") if config.switch("use_mhc") else 0


def _kimi_linear(config: Config) -> Blocks:
    """Yield a layer of Kimi-Linear or Kimi-K3. Their configs number the layers from 1."""
    linear, sparse = config.section("linear_attn_config"), config.section("dsa_config")
    if config.has("layer_types"):
        is_linear = config.item("layer_types") == "linear_attention"
    elif linear.has("kda_layers"):
        is_linear = config.layer + 1 in linear.counts("kda_layers")
    else:
        is_linear = config.layer == 0 or config.layer % 4 > 0
    if is_linear:
        heads = linear.count("num_heads") or config.size("linear_num_heads")
        head_dim = linear.count("head_dim") or config.size("linear_head_dim")
        yield blocks.kimi_delta_attention(config, heads, head_dim, linear.switch("use_full_rank_gate"))
    else:
        yield blocks.latent_attention(config, gated=config.switch("mla_use_output_gate"))
        if config.layer + 1 in (sparse.counts("dsa_layers") or sparse.counts("layers")):
            # The defaults are those of vLLM's KimiLinearDSAConfig.
            yield blocks.indexer(
                config, heads=sparse.size("index_num_heads", 16), width=sparse.size("index_head_dim", 64)
            )
    yield from _deepseek_feed_forward(config)


def _deepseek_v3(config: Config) -> Blocks:
    yield blocks.latent_attention(config)
    yield from _deepseek_feed_forward(config)


def _deepseek_v32(config: Config) -> Blocks:
    """Yield a layer of DeepSeek-V3.2 or GLM-5.

    A "full" layer has an indexer. In GLM-5, a "shared" layer reuses the selection of an earlier one.
    """
    yield from _deepseek_v3(config)
    pattern, kind = config.get("index_topk_pattern"), config.item("indexer_types")
    if not kind and isinstance(pattern, str):
        kind = pattern[config.layer : config.layer + 1]
    elif not kind:
        kind = config.item("index_topk_pattern")
    period, first = max(1, config.count("index_topk_freq")), config.count("index_skip_topk_offset")
    kind = kind or ("S" if max(0, config.layer + 1 - first) % period else "F")
    if blocks.kind_of("indexer_types", kind, {"F": "full", "S": "shared"}) == "full":
        yield blocks.indexer(config)


def _deepseek_v4(config: Config) -> Blocks:
    """Yield a layer of DeepSeek-V4, whose compressors merge every 4 or 128 tokens into one cached entry."""
    hidden, width, rank = config.hidden, config.size("head_dim"), config.size("q_lora_rank")
    queries, groups = config.size("num_attention_heads") * width, config.size("o_groups")
    out_rank = config.size("o_lora_rank")
    inputs = block(q_a_proj=(rank, hidden), kv_a_proj=(width, hidden), q_b_proj=(queries, rank)).matrices
    outputs = (
        Matrix("o_a_proj", out_rank, queries // groups, groups),
        Matrix("o_b_proj", hidden, groups * out_rank),
    )
    yield Block("", (*inputs, *outputs))
    yield from blocks.stream_mixers(config, config.size("hc_mult"))
    expert_width = config.size("moe_intermediate_size")
    yield from blocks.mixture(config, expert_width, config.count("n_shared_experts") * expert_width)

    def compressor(scope: str, width: int) -> Block:
        return block(f"{scope}compressor.", kv_a_proj=(width, hidden), gate_proj=(width, hidden))

    if not (config.has("layer_types") or config.has("compress_ratios")):
        config.defaulted["compress_ratios"] = "128, or 4 in the odd layers from 3"
    usual = "4" if config.layer > 2 and config.layer % 2 else "128"
    listed = config.item("layer_types") or config.item("compress_ratios") or usual
    kind = blocks.kind_of("compress_ratios", listed, _COMPRESSIONS)
    if kind == _COMPRESSIONS["128"]:
        yield compressor("", width)
    elif kind == _COMPRESSIONS["4"]:  # These compressors' windows overlap, which doubles their projections.
        yield compressor("", 2 * width)
        yield compressor(INDEXER, 2 * config.size("index_head_dim"))
        yield blocks.indexer(config, keys=False)


def _mimo_v2(config: Config) -> Blocks:
    kv_heads, value = config.size("num_key_value_heads"), config.size("v_head_dim")
    # Sliding layers with another number of heads are not modelled. That key then stays unread, and is noted.
    if config.keys.get("swa_num_attention_heads") == config.size("num_attention_heads"):
        config.ignore("swa_num_attention_heads")
    if not _mimo_v2_slides(config):
        yield attention(config, v_head_dim=value)
    else:
        yield attention(
            config,
            kv_heads=config.size("swa_num_key_value_heads", 2 * kv_heads),
            head_dim=config.count("swa_head_dim"),
            v_head_dim=config.size("swa_v_head_dim", value),
        )
    yield from feed_forward(config, "intermediate_size", "moe_intermediate_size")


def _mimo_v2_slides(config: Config) -> bool:
    usual = "0" if config.layer == 0 or (config.layer + 1) % 6 == 0 else "1"
    listed = config.item("layer_types") or config.item("hybrid_layer_pattern") or usual
    kind = blocks.kind_of("layer_types", listed, {"0": "full_attention", "1": "sliding_attention"})
    return kind == "sliding_attention"


def _minimax_m3(config: Config) -> Blocks:
    yield attention(config, gated=config.switch("attn_output_gate"))
    shared_width = config.count("shared_expert_intermediate_size")
    yield from feed_forward(config, "dense_intermediate_size", "intermediate_size", shared_width)
    sparse = Config({**config.table("sparse_attention_config"), "num_hidden_layers": len(config.layers)})
    heads = sparse.count("sparse_num_index_heads") or config.size("index_n_heads")
    width = sparse.count("sparse_index_dim") or config.size("index_head_dim")
    kind = config.item("layer_types") or sparse.of_layer(config.layer).item("sparse_attention_freq")
    if kind not in ("full_attention", "0", ""):
        yield block(INDEXER, q_proj=(heads * width, config.hidden), k_proj=(width, config.hidden))


def _step3p5(config: Config) -> Blocks:
    """Yield a layer of Step-3.5. Its layers with a sliding window have more query heads than the rest."""
    other = config.section("attention_other_setting")
    sizes = other if config.item("layer_types") == other.get("attention_type") else config
    heads = sizes.size("num_attention_heads")
    plain = attention(
        config, heads=heads, kv_heads=sizes.size("num_key_value_heads"), head_dim=sizes.count("head_dim")
    )
    gate = block(g_proj=(heads * config.switch("use_head_wise_attn_gate"), config.hidden))
    yield Block("", plain.matrices + gate.matrices, heads=heads)
    if config.layer in (config.counts("moe_layers_enum") or config.layers[1:]):
        yield from blocks.mixture(
            config, config.size("moe_intermediate_size"), config.count("share_expert_dim")
        )
    else:
        yield mlp(config, config.size("intermediate_size"))


def _ling(config: Config) -> Blocks:
    """Yield a layer of Ling. The last of each group has MLA, and the rest have gated lightning attention."""
    if (config.layer + 1) % config.size("layer_group_size"):
        heads = config.size("num_attention_heads")
        plain = attention(config, kv_heads=config.size("num_kv_heads_for_linear_attn", heads))
        yield Block("", (*plain.matrices, plain.matrices[0]._replace(name="g_proj")))
    else:
        yield blocks.latent_attention(config)
    width = config.size("shared_expert_intermediate_size", config.size("moe_intermediate_size"))
    shared_width = config.count("n_shared_experts") * width
    yield from feed_forward(config, "intermediate_size", "moe_intermediate_size", shared_width)


def _longcat(config: Config) -> Blocks:
    """Yield a layer of LongCat, which has MLA and a dense MLP twice, with its experts running beside them."""
    yield from [blocks.latent_attention(config), mlp(config, config.size("intermediate_size"))] * 2
    yield from blocks.mixture(config, config.size("moe_intermediate_size"))


def _hybrid_layers(config: Config) -> list[str]:
    """Return the kind of each of Nemotron's layers: "mamba", "attention", "mlp" or "moe"."""
    config.ignore("num_hidden_layers", "hybrid_override_pattern")  # The list's length counts the layers.
    listed = config.get("layer_types") or config.get("hybrid_override_pattern")
    if not isinstance(listed, str | list) or not 0 < len(listed) <= MAX_LAYERS:
        raise InputError(f"hybrid_override_pattern must have a letter for each layer, up to {MAX_LAYERS:,}")
    return [blocks.kind_of("hybrid_override_pattern", str(item), _HYBRID_LAYERS) for item in listed]


def hybrid_blocks(config: Config, gated: bool = False, with_mamba: bool = True) -> Blocks:
    """Yield the blocks of all of Nemotron's layers. Without `with_mamba`, Mamba's layers yield nothing."""
    kinds = _hybrid_layers(config)

    def blocks_of_layer(config: Config) -> Blocks:
        kind = kinds[config.layer]
        if kind == "moe":
            widths = config.size("moe_intermediate_size"), config.count("shared_expert_intermediate_size")
            yield from blocks.mixture(config, *widths, gated=gated)
        elif kind == "mlp":
            yield mlp(config, config.size("intermediate_size"), gated=gated)
        elif kind == "attention":
            yield attention(config)
        elif with_mamba:
            yield blocks.mamba(config)

    return blocks.each_layer(config, blocks_of_layer, len(kinds))


def _gemma4(config: Config) -> Blocks:
    hidden, layers = config.hidden, len(config.layers)
    shares_kv = config.layer >= layers - config.count("num_kv_shared_layers")
    yield _gemma4_attention(config, not _gemma4_slides(config), shares_kv)
    is_wide = shares_kv and config.switch("use_double_wide_mlp")
    yield mlp(config, config.size("intermediate_size") * (2 if is_wide else 1))
    if config.switch("enable_moe_block"):  # The experts run beside the dense MLP.
        yield from blocks.mixture(config, config.size("moe_intermediate_size"))
    per_layer = config.count("hidden_size_per_layer_input")
    yield block(per_layer_input_gate=(per_layer, hidden), per_layer_projection=(hidden, per_layer))


def _gemma4_slides(config: Config) -> bool:
    return not blocks.has_full_attention(config, 6) and config.layer < len(config.layers) - 1


def _gemma4_outside(config: Config) -> Block:
    """Return the projection, outside the layers, that gives each of Gemma 4's layers an extra input."""
    inputs = len(config.layers) * config.count("hidden_size_per_layer_input")
    return block(per_layer_model_projection=(inputs, config.hidden))


def _gemma4_attention(config: Config, is_full: bool, shares_kv: bool) -> Block:
    """Return Gemma 4's attention. It lacks v_proj if K serves as V, and k_proj too if it `shares_kv`."""
    keys_are_values = is_full and config.switch("attention_k_eq_v")
    if overrides := config.table("per_layer_config"):
        by_layer = Config({key.lstrip("0") or "0": value for key, value in overrides.items()})
        of_layer = Config(by_layer.table(str(config.layer)))
        kv_heads, head_dim = of_layer.count("num_key_value_heads"), of_layer.count("head_dim")
    else:
        kv_heads = config.count("num_global_key_value_heads") if keys_are_values else 0
        head_dim = config.size("global_head_dim") if is_full else 0
    absent = ("k_proj", "v_proj") if shares_kv else ("v_proj",) if keys_are_values else ()
    whole = attention(config, kv_heads=kv_heads, head_dim=head_dim)
    return whole._replace(matrices=tuple(matrix for matrix in whole.matrices if matrix.name not in absent))


def _model(
    layer: Callable[[Config], Blocks], *outside: Callable[[Config], Block]
) -> Callable[[Config], Blocks]:
    """Turn a function for one layer's blocks into one for the whole model's, except for the head.

    Each function in `outside` gives a block that belongs to no layer.
    """
    return lambda config: chain(blocks.each_layer(config, layer), (part(config) for part in outside))


# These are the values that `layers` may have in models/llm_families.toml.
_LAYERS: dict[str, Callable[[Config], Blocks]] = {
    "llama": _model(_llama),
    "mixtral": _model(_mixtral),
    "qwen3_moe": _model(_qwen3_moe),
    "qwen2_moe": _model(_qwen2_moe),
    "glm4_moe": _model(_glm4_moe),
    "hunyuan_moe": _model(_hunyuan_moe),
    "open_pangu": _model(
        _open_pangu, lambda config: blocks.stream_merger(config, _open_pangu_streams(config))
    ),
    "kimi_linear": _model(_kimi_linear),
    "qwen3_5": _model(_qwen3_5),
    "llama4": _model(_llama4),
    "deepseek_v3": _model(_deepseek_v3),
    "deepseek_v32": _model(_deepseek_v32),
    "deepseek_v4": _model(_deepseek_v4, lambda config: blocks.stream_merger(config, config.size("hc_mult"))),
    "mimo_v2": _model(_mimo_v2),
    "minimax_m3": _model(_minimax_m3),
    "step3p5": _model(_step3p5),
    "ling": _model(_ling),
    "longcat": _model(_longcat),
    "nemotron_h": hybrid_blocks,
    "gemma4": _model(_gemma4, _gemma4_outside),
}
_SLIDES = {"mimo_v2": _mimo_v2_slides, "gemma4": _gemma4_slides}


class Family(NamedTuple):
    """One table of models/llm_families.toml.

    Attributes:
        name: The family's main `model_type`.
        layers: The function that yields the blocks of the whole model, except for its head.
        defaults: The values that the family's own code takes for keys that a file leaves out.
        unused: The sizes in its files that shape no GEMM.
        slides: The family's rule for whether a layer has a sliding window, if it has a special one.
    """

    name: str
    layers: Callable[[Config], Blocks]
    defaults: dict[str, Any]
    unused: list[str]
    slides: Callable[[Config], bool] | None


@cache
def families() -> dict[str, Family]:
    """Return the family of each known `model_type`, which is in lower case."""
    found: dict[str, Family] = {}
    for name, table in parse_toml(bundled(".")["llm_families"], "llm_families", FORMAT_VERSION).items():
        layers, defaults = table["layers"], table.get("defaults", {}) | table.get("served", {})
        family = Family(name, _LAYERS[layers], defaults, table.get("unused", []), _SLIDES.get(layers))
        found |= {spelling.lower(): family for spelling in (name, *table.get("also", ()))}
    return found


def family_of(config: Config) -> Family | None:
    """Return the language model's family, if its `model_type` or its architecture's name is known."""
    listed = config.get("architectures")
    names = [*map(str, listed if isinstance(listed, list) else ()), *config.model_types()[:1]]
    return next((families()[name.lower()] for name in names if name.lower() in families()), None)
