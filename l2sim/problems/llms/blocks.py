"""Describes a model as blocks of weight matrices, and builds the usual blocks from a config's sizes.

A block is one module of a layer, such as its attention, its MLP or its experts. `families` and `unchecked`
put layers together from the functions here. MLA is DeepSeek's multi-head latent attention, which caches one
low-rank *latent* for each token in place of K and V.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.settings.values import integer
from l2sim.problems.gemm import MAX_GROUPS
from l2sim.problems.llms.config import MAX_LAYERS, Config

_MLP_KINDS = {"0": "dense", "1": "sparse", "moe": "sparse", "hash_moe": "sparse"}
_PERIOD = integer(1, MAX_LAYERS)
_LAST_LAYER = integer(-1, MAX_LAYERS)  # -1 stands for the model's last layer.
# Each of these keys gives experts to every Nth layer. DeepSeek counts the layers from 0 for that, and Qwen,
# Llama 4 and ERNIE count from 1.
_PERIOD_STARTS = {
    "moe_layer_freq": 0,
    "decoder_sparse_step": 1,
    "interleave_moe_layer_step": 1,
    "moe_layer_interval": 1,
}


class Matrix(NamedTuple):
    """One weight matrix of the whole model, before devices split it.

    Attributes:
        name: Its usual name in Hugging Face's models, such as "q_proj".
        n: Its number of outputs.
        k: Its number of inputs.
        copies: In a block of experts, the number of experts. Elsewhere, the entries of a batched GEMM.
        stored: The type ("bf16") or quantisation scheme ("W8A8") that the model's files give it, if any.
        per_token: In a block of experts, how many of them each token visits.
    """

    name: str
    n: int
    k: int
    copies: int = 1
    stored: str | None = None
    per_token: int = 0


class Block(NamedTuple):
    """The matrices of one module.

    Attributes:
        scope: What the names of its shapes begin with, such as "experts.". Most blocks have "".
        matrices: Its weights.
        layer: The number of its layer, from 0. It is None for the head and other modules outside the layers.
        heads: For attention, its number of query heads if that differs from the config's, and otherwise 0.
    """

    scope: str
    matrices: tuple[Matrix, ...]
    layer: int | None = None
    heads: int = 0


# These are the scopes of routed experts, of shared experts, and of sparse attention's indexer.
EXPERTS, SHARED, INDEXER = "experts.", "shared.", "indexer."
Blocks = Iterator[Block]


def block(scope: str = "", **sides: tuple[int, int]) -> Block:
    """Return a block with a matrix for each keyword, given as (N, K). Any with a side of 0 is left out."""
    return Block(scope, tuple(Matrix(name, n, k) for name, (n, k) in sides.items() if n and k))


def attention(
    config: Config,
    *,
    heads: int = 0,
    kv_heads: int = 0,
    head_dim: int = 0,
    v_head_dim: int = 0,
    gated: bool = False,
) -> Block:
    """Return grouped-query attention. Any size that is given takes the place of the config's.

    If it is `gated`, q_proj also makes a gate for the output, and so is twice as wide.
    """
    hidden, heads = config.hidden, heads or config.size("num_attention_heads")
    kv_heads = kv_heads or config.size("num_key_value_heads", heads)
    head_dim = head_dim or config.size("head_dim", hidden // heads)
    v_head_dim = v_head_dim or head_dim
    return block(
        q_proj=(heads * head_dim * (2 if gated else 1), hidden),
        k_proj=(kv_heads * head_dim, hidden),
        v_proj=(kv_heads * v_head_dim, hidden),
        o_proj=(hidden, heads * v_head_dim),
    )


def latent_attention(config: Config, gated: bool = False) -> Block:
    """Return DeepSeek's MLA. If it is `gated`, as in Kimi-K3, g_proj makes a gate for its output."""
    config.ignore("num_key_value_heads", "head_dim", "qk_head_dim")  # These follow from the sizes below.
    hidden, heads = config.hidden, config.size("num_attention_heads")
    q_rank, kv_rank = config.count("q_lora_rank"), config.size("kv_lora_rank")
    plain_dim, rotated_dim = config.size("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    value_dim = config.size("v_head_dim")
    return block(
        q_a_proj=(q_rank, hidden),
        kv_a_proj=(kv_rank + rotated_dim, hidden),
        q_b_proj=(heads * (plain_dim + rotated_dim), q_rank),
        q_proj=(heads * (plain_dim + rotated_dim), 0 if q_rank else hidden),
        kv_b_proj=(heads * (plain_dim + value_dim), kv_rank),
        g_proj=(heads * value_dim if gated else 0, hidden),
        o_proj=(hidden, heads * value_dim),
    )


def indexer(config: Config, keys: bool = True, heads: int = 0, width: int = 0) -> Block:
    """Return the indexer, which selects the tokens that DeepSeek's sparse attention sees.

    Any size that is given takes the place of the config's. Without `keys`, it has no k_proj.
    """
    heads, width = heads or config.size("index_n_heads"), width or config.size("index_head_dim")
    return block(
        INDEXER,
        q_b_proj=(heads * width, config.count("q_lora_rank") or config.hidden),
        k_proj=(width if keys else 0, config.hidden),
        weights_proj=(heads, config.hidden),
    )


def stream_mixers(config: Config, streams: int) -> list[Block]:
    """Return the two blocks of hyper-connections, which mix a layer's several residual streams.

    One comes before attention and one before the MLP. Both are empty if `streams` is 0.
    """
    return [block(hc_fn=((2 + streams) * streams, streams * config.hidden))] * 2


def stream_merger(config: Config, streams: int) -> Block:
    """Return the block that mixes the residual streams into one, after the last layer."""
    return block(hc_fn=(streams, streams * config.hidden))


def kimi_delta_attention(config: Config, heads: int, head_dim: int, full_rank_gate: bool) -> Block:
    """Return Kimi's linear attention (KDA).

    In the names of its matrices, f is the forget gate, b is each head's step size, and g is the output gate.
    """
    hidden, width = config.hidden, heads * head_dim
    gate_rank = 0 if full_rank_gate else head_dim
    return block(
        q_proj=(width, hidden),
        k_proj=(width, hidden),
        v_proj=(width, hidden),
        f_a_proj=(head_dim, hidden),
        f_b_proj=(width, head_dim),
        b_proj=(heads, hidden),
        g_proj=(width if full_rank_gate else 0, hidden),
        g_a_proj=(gate_rank, hidden),
        g_b_proj=(width, gate_rank),
        o_proj=(hidden, width),
    )


def gated_delta_net(config: Config) -> Block:
    """Return Qwen's linear attention."""
    hidden, heads = config.hidden, config.size("linear_num_value_heads")
    keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    values = heads * config.size("linear_value_head_dim")
    return block(
        in_proj_qkvz=(2 * keys + 2 * values, hidden),
        in_proj_ba=(2 * heads, hidden),
        out_proj=(hidden, values),
    )


def mamba(config: Config) -> Block:
    """Return Mamba-2. Its one in_proj makes the gate, the input, B, C and each head's step size."""
    heads = config.size("mamba_num_heads")
    inner = heads * config.size("mamba_head_dim")
    states = config.size("n_groups") * config.size("ssm_state_size")
    return block(in_proj=(2 * inner + 2 * states + heads, config.hidden), out_proj=(config.hidden, inner))


def mlp(config: Config, width: int, scope: str = "", gated: bool = True, hidden: int = 0) -> Block:
    """Return an MLP. The config's key `gated` overrides that argument, and `hidden` overrides the config."""
    hidden, gate = hidden or config.hidden, width if config.switch("gated", gated) else 0
    return block(scope, gate_proj=(gate, hidden), up_proj=(width, hidden), down_proj=(hidden, width))


def mixture(config: Config, width: int, shared_width: int = 0, gated: bool = True) -> Blocks:
    """Yield a router, its experts and any shared ones. The experts may work in a narrower, latent space."""
    hidden, latent = config.hidden, config.count("moe_latent_size")
    experts = config.size("num_experts", kind=integer(1, MAX_GROUPS))
    # LongCat's router may also pick an expert that does nothing.
    choices = experts + config.count("zero_expert_num")
    yield block(router=(choices, hidden), fc1_latent_proj=(latent, hidden), fc2_latent_proj=(hidden, latent))
    expert = mlp(config, width, EXPERTS, gated, latent)
    yield expert._replace(matrices=tuple(matrix._replace(copies=experts) for matrix in expert.matrices))
    yield mlp(config, shared_width, SHARED, gated)


def head(config: Config) -> Block:
    return block(lm_head=(config.count("vocab_size"), config.hidden))


def has_experts(config: Config) -> bool:
    """Return whether this layer has experts in place of a dense MLP, by any family's keys for that."""
    if not config.count("num_experts"):
        return False
    config.ignore("first_k_dense_replace", "mlp_only_layers", "moe_layers", *_PERIOD_STARTS)
    for key in ("mlp_layer_types", "moe_layer_freq"):
        if isinstance(config.get(key), list) and config.get(key):
            return kind_of(key, config.item(key), _MLP_KINDS) == "sparse"
    if config.get("moe_layers") is not None:
        return config.layer in config.counts("moe_layers")
    first, last = config.count("first_k_dense_replace"), config.size("moe_layer_end_index", -1, _LAST_LAYER)
    is_in_range = config.layer >= first and (last < 0 or config.layer <= last)
    remainders = [
        (config.layer + start) % config.size(key, 1, _PERIOD) for key, start in _PERIOD_STARTS.items()
    ]
    is_listed_as_dense = config.layer in config.counts("mlp_only_layers")
    return is_in_range and not is_listed_as_dense and not any(remainders)


def feed_forward(
    config: Config, dense_key: str, expert_key: str, shared_width: int = 0, gated: bool = True
) -> Blocks:
    """Yield this layer's dense MLP or mixture of experts. The two keys name their widths in the config."""
    config.ignore(dense_key)  # Files have this key even if no layer is dense.
    if has_experts(config):
        yield from mixture(config, config.size(expert_key), shared_width, gated)
    else:
        yield mlp(config, config.size(dense_key), gated=gated)


def each_layer(config: Config, blocks_of_layer: Callable[[Config], Blocks], layers: int = 0) -> Blocks:
    """Yield the blocks of every layer, each marked with its layer. `layers` overrides the config's count."""
    for layer in range(layers) if layers else config.layers:
        yield from (found._replace(layer=layer) for found in blocks_of_layer(config.of_layer(layer)))


def with_indexers_joined(blocks: Iterable[Block]) -> Blocks:
    """Move each of MiniMax-M3's indexers into its layer's attention, since one GEMM serves both.

    Such an indexer has a `q_proj`, which reads the same input as attention does. Its matrices are renamed
    `index_q_proj` and `index_k_proj`.
    """
    blocks = list(blocks)
    attending = {found.layer for found in blocks if _projects_queries(found, "")}
    indexers = {
        found.layer: found
        for found in blocks
        if _projects_queries(found, INDEXER) and found.layer in attending
    }
    for found in blocks:
        joined = indexers.get(found.layer)
        if joined and _projects_queries(found, ""):
            renamed = (matrix._replace(name=f"index_{matrix.name}") for matrix in joined.matrices)
            yield found._replace(matrices=(*found.matrices, *renamed))
        elif found is not joined:
            yield found


def _projects_queries(found: Block, scope: str) -> bool:
    return found.scope == scope and any(matrix.name == "q_proj" for matrix in found.matrices)


def kind_of(key: str, item: str, kinds: dict[str, str]) -> str:
    """Return the kind of layer that an item of the config's `key` stands for, or raise InputError.

    `kinds` maps short spellings to kinds. The item may be either.
    """
    spellings = kinds | {kind: kind for kind in kinds.values()}
    if item not in spellings:
        raise InputError(f"{key} has {item!r}; each item must be one of {', '.join(spellings)}")
    return spellings[item]


def has_full_attention(config: Config, period: int) -> bool:
    """Return whether this layer has full attention: as `layer_types` says, or else every `period` layers."""
    kind = config.item("layer_types")
    return kind == "full_attention" if kind else (config.layer + 1) % period == 0
