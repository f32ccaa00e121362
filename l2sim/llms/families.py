"""The families that l2sim knows by `model_type`. Each gives the blocks of a model's layers.

The tests compare each with the model that transformers builds. models/llm_families.toml has their defaults.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from l2sim.errors import InputError
from l2sim.files.text import parse_toml
from l2sim.llms import blocks
from l2sim.llms.blocks import INDEXER, Block, Blocks, Matrix, attention, block, every_layer, feed_forward, mlp
from l2sim.llms.config import MAX_LAYERS, Config
from l2sim.settings.presets import FORMAT_VERSION, bundled

_HYBRID_LAYERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_HYBRID_LAYERS |= {"linear_attention": "mamba", "full_attention": "attention"}
_COMPRESSIONS = {
    "0": "sliding_attention",
    "4": "compressed_sparse_attention",
    "128": "heavily_compressed_attention",
}


def _llama(config: Config) -> Blocks:
    yield from every_layer(config, attention(config), mlp(config, config.size("intermediate_size")))


def _mixtral(config: Config) -> Blocks:
    yield from every_layer(
        config, attention(config), *blocks.mixture(config, config.size("intermediate_size"))
    )


def _qwen3_moe(config: Config) -> Blocks:
    yield from every_layer(config, attention(config))
    yield from feed_forward(config, "intermediate_size", "moe_intermediate_size")


def _pangu_pro_moe(config: Config) -> Blocks:
    yield from every_layer(config, attention(config))
    shared_width = config.count("shared_expert_intermediate_size")
    yield from feed_forward(config, "intermediate_size", "moe_intermediate_size", shared_width)


def _qwen3_5(config: Config) -> Blocks:
    full, linear = (
        attention(config, gated=config.switch("attn_output_gate", True)),
        blocks.gated_delta_net(config),
    )
    for is_full in blocks.periodic(config, config.size("full_attention_interval", 4)):
        yield full if is_full else linear
    if not config.count("num_experts"):
        yield from every_layer(config, mlp(config, config.size("intermediate_size")))
        return
    widths = config.size("moe_intermediate_size"), config.count("shared_expert_intermediate_size")
    yield from every_layer(
        config, *blocks.mixture(config, *widths), block(shared_expert_gate=(1, config.hidden))
    )


def _llama4(config: Config) -> Blocks:
    yield from every_layer(config, attention(config))
    yield from feed_forward(
        config, "intermediate_size_mlp", "intermediate_size", config.size("intermediate_size")
    )


def _deepseek_feed_forward(config: Config) -> Blocks:
    shared_width = config.count("n_shared_experts") * config.size("moe_intermediate_size")
    return feed_forward(config, "intermediate_size", "moe_intermediate_size", shared_width)


def _deepseek_v3(config: Config) -> Blocks:
    yield from every_layer(config, blocks.latent_attention(config))
    yield from _deepseek_feed_forward(config)


def _deepseek_v32(config: Config) -> Blocks:
    """With GLM-5, some of whose layers take the keys that an earlier layer's indexer picked."""
    yield from _deepseek_v3(config)
    pattern = config.get("index_topk_pattern")
    kinds = config.by_layer("indexer_types") or (
        list(pattern) if isinstance(pattern, str) else config.by_layer("index_topk_pattern")
    )
    period, first = max(1, config.count("index_topk_freq")), config.count("index_skip_topk_offset")
    kinds = kinds or ["S" if max(0, layer + 1 - first) % period else "F" for layer in config.layers]
    own = blocks.kinds_of("indexer_types", kinds, {"F": "full", "S": "shared"}).count("full")
    yield from [blocks.indexer(config)] * own


def _deepseek_v4(config: Config) -> Blocks:
    hidden, width, rank = config.hidden, config.size("head_dim"), config.size("q_lora_rank")
    queries, groups = config.size("num_attention_heads") * width, config.size("o_groups")
    out_rank, streams = config.size("o_lora_rank"), config.size("hc_mult")
    inputs = block(q_a_proj=(rank, hidden), kv_a_proj=(width, hidden), q_b_proj=(queries, rank)).matrices
    outputs = (
        Matrix("o_a_proj", out_rank, queries // groups, groups),
        Matrix("o_b_proj", hidden, groups * out_rank),
    )
    # Hyper-connections mix several residual streams, before attention and before the experts.
    mixing = block(hc_fn=((2 + streams) * streams, streams * hidden))
    expert_width = config.size("moe_intermediate_size")
    mixture = blocks.mixture(config, expert_width, config.count("n_shared_experts") * expert_width)
    yield from every_layer(config, Block("", (*inputs, *outputs)), mixing, mixing, *mixture)

    def compressor(scope: str, width: int) -> Block:
        return block(f"{scope}compressor.", kv_a_proj=(width, hidden), gate_proj=(width, hidden))

    usual = ["4" if layer > 2 and layer % 2 else "128" for layer in config.layers]
    listed = config.by_layer("layer_types") or config.by_layer("compress_ratios") or usual
    for kind in blocks.kinds_of("compress_ratios", listed, _COMPRESSIONS):
        if kind == _COMPRESSIONS["128"]:
            yield compressor("", width)
        elif kind == _COMPRESSIONS["4"]:  # its windows overlap, which doubles the projections
            yield compressor("", 2 * width)
            yield compressor(INDEXER, 2 * config.size("index_head_dim"))
            yield blocks.indexer(config, keys=False)
    yield block(hc_fn=(streams, streams * hidden))


def _mimo_v2(config: Config) -> Blocks:
    kv_heads, value = config.size("num_key_value_heads"), config.size("v_head_dim")
    full = attention(config, v_head_dim=value)
    sliding = attention(
        config,
        kv_heads=config.size("swa_num_key_value_heads", 2 * kv_heads),
        head_dim=config.count("swa_head_dim"),
        v_head_dim=config.size("swa_v_head_dim", value),
    )
    listed = config.by_layer("layer_types") or config.by_layer("hybrid_layer_pattern")
    usual = ["0" if layer == 0 or (layer + 1) % 6 == 0 else "1" for layer in config.layers]
    for kind in blocks.kinds_of(
        "layer_types", listed or usual, {"0": "full_attention", "1": "sliding_attention"}
    ):
        yield full if kind == "full_attention" else sliding
    yield from feed_forward(config, "intermediate_size", "moe_intermediate_size")


def _minimax_m3(config: Config) -> Blocks:
    yield from every_layer(config, attention(config, gated=config.switch("attn_output_gate")))
    shared_width = config.count("shared_expert_intermediate_size")
    yield from feed_forward(config, "dense_intermediate_size", "intermediate_size", shared_width)
    sparse = Config({**config.table("sparse_attention_config"), "num_hidden_layers": len(config.layers)})
    heads = sparse.count("sparse_num_index_heads") or config.size("index_n_heads")
    width = sparse.count("sparse_index_dim") or config.size("index_head_dim")
    for kind in config.by_layer("layer_types") or sparse.by_layer("sparse_attention_freq"):
        if kind not in ("full_attention", "0"):
            yield block(INDEXER, q_proj=(heads * width, config.hidden), k_proj=(width, config.hidden))


def hybrid_layers(config: Config) -> list[str]:
    """Nemotron's layers, each of which is one block: mamba, attention, mlp or moe."""
    config.read.add("num_hidden_layers")  # the list's length counts instead
    listed = config.get("layer_types") or config.get("hybrid_override_pattern")
    if not isinstance(listed, str | list) or not 0 < len(listed) <= MAX_LAYERS:
        raise InputError(f"hybrid_override_pattern must have a letter for each layer, up to {MAX_LAYERS:,}")
    return blocks.kinds_of("hybrid_override_pattern", map(str, listed), _HYBRID_LAYERS)


def hybrid_blocks(config: Config, kinds: Iterable[str], gated: bool = False) -> Blocks:
    for kind in kinds:
        if kind == "moe":
            widths = config.size("moe_intermediate_size"), config.count("shared_expert_intermediate_size")
            yield from blocks.mixture(config, *widths, gated=gated)
        elif kind == "mlp":
            yield mlp(config, config.size("intermediate_size"), gated=gated)
        else:
            yield blocks.mamba(config) if kind == "mamba" else attention(config)


def _nemotron_h(config: Config) -> Blocks:
    return hybrid_blocks(config, hybrid_layers(config))


def _gemma4(config: Config) -> Blocks:
    hidden, layers = config.hidden, len(config.layers)
    per_layer, first_to_share = (
        config.count("hidden_size_per_layer_input"),
        layers - config.count("num_kv_shared_layers"),
    )
    for layer, is_full in enumerate([*blocks.periodic(config, 6)[:-1], True]):
        shares_kv = layer >= first_to_share
        yield _gemma4_attention(config, layer, is_full, shares_kv)
        is_wide = shares_kv and config.switch("use_double_wide_mlp")
        yield mlp(config, config.size("intermediate_size") * (2 if is_wide else 1))
        if config.switch("enable_moe_block"):  # beside the dense MLP
            yield from blocks.mixture(config, config.size("moe_intermediate_size"))
        yield block(per_layer_input_gate=(per_layer, hidden), per_layer_projection=(hidden, per_layer))
    yield block(per_layer_model_projection=(layers * per_layer, hidden))


def _gemma4_attention(config: Config, layer: int, is_full: bool, shares_kv: bool) -> Block:
    keys_are_values = is_full and config.switch("attention_k_eq_v")
    if overrides := config.table("per_layer_config"):
        by_layer = Config({key.lstrip("0") or "0": value for key, value in overrides.items()})
        own = Config(by_layer.table(str(layer)))
        kv_heads, head_dim = own.count("num_key_value_heads"), own.count("head_dim")
    else:
        kv_heads = config.count("num_global_key_value_heads") if keys_are_values else 0
        head_dim = config.size("global_head_dim") if is_full else 0
    absent = ("k_proj", "v_proj") if shares_kv else ("v_proj",) if keys_are_values else ()
    whole = attention(config, kv_heads=kv_heads, head_dim=head_dim)
    return whole._replace(matrices=tuple(matrix for matrix in whole.matrices if matrix.name not in absent))


_LAYERS: dict[str, Callable[[Config], Blocks]] = {
    layers.__name__.removeprefix("_"): layers
    for layers in (
        *(_llama, _mixtral, _qwen3_moe, _pangu_pro_moe, _qwen3_5, _llama4, _deepseek_v3, _deepseek_v32),
        *(_deepseek_v4, _mimo_v2, _minimax_m3, _nemotron_h, _gemma4),
    )
}


class Family(NamedTuple):
    """`defaults` are the values that the family's own code takes for keys that a file leaves out."""

    name: str
    layers: Callable[[Config], Blocks]
    defaults: dict[str, Any]


@cache
def families() -> dict[str, Family]:
    """By each `model_type`, in lower case."""
    found: dict[str, Family] = {}
    for name, table in parse_toml(bundled(".")["llm_families"], "llm_families", FORMAT_VERSION).items():
        family = Family(name, _LAYERS[table["layers"]], table.get("defaults", {}))
        found |= {spelling.lower(): family for spelling in (name, *table.get("also", ()))}
    return found


def family_of(config: Config) -> Family | None:
    """That of the language model, if it names its own type."""
    return families().get(next(iter(config.model_types()), "").lower())
