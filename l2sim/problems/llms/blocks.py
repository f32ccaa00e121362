"""A model as blocks of weight matrices, and the blocks that transformers are built from."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.settings.values import integer
from l2sim.problems.gemm import MAX_GROUPS
from l2sim.problems.llms.config import MAX_LAYERS, Config

_MLP_KINDS = {"0": "dense", "1": "sparse", "moe": "sparse", "hash_moe": "sparse"}
_PERIOD = integer(1, MAX_LAYERS)
_LAST_LAYER = integer(-1, MAX_LAYERS)  # -1 stands for the model's last
# Layers with experts may come at a period. DeepSeek counts it from layer 0; Qwen, Llama 4 and ERNIE from 1.
_PERIOD_STARTS = {
    "moe_layer_freq": 0,
    "decoder_sparse_step": 1,
    "interleave_moe_layer_step": 1,
    "moe_layer_interval": 1,
}


class Matrix(NamedTuple):
    """A weight, N x K, under its usual name in Hugging Face's models.

    `stored` is a checkpoint's type or quantisation scheme for it. `copies` counts experts in a block of
    them, and otherwise the entries of a batch. `per_token` is the number of experts that a token visits.
    """

    name: str
    n: int
    k: int
    copies: int = 1
    stored: str | None = None
    per_token: int = 0


class Block(NamedTuple):
    """The matrices of one module. `scope` begins the names of its shapes.

    `layer` is the number of its layer, from 0. It is None for the head and for others outside the layers.
    `heads` is the number of query heads of attention that has not the number in the config.
    """

    scope: str
    matrices: tuple[Matrix, ...]
    layer: int | None = None
    heads: int = 0


EXPERTS, SHARED, INDEXER = "experts.", "shared.", "indexer."
Blocks = Iterator[Block]


def block(scope: str = "", **sides: tuple[int, int]) -> Block:
    """From each matrix's N and K. One with a side of 0 is absent."""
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
    """Grouped-query attention. The arguments take the place of the config's. A gate doubles q."""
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
    """DeepSeek's MLA. Kimi-K3 adds a gate on its output."""
    config.ignore("num_key_value_heads", "head_dim", "qk_head_dim")  # these follow from the sizes below
    hidden, heads = config.hidden, config.size("num_attention_heads")
    q_rank, kv_rank = config.count("q_lora_rank"), config.size("kv_lora_rank")
    plain, rotated = config.size("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    value = config.size("v_head_dim")
    return block(
        q_a_proj=(q_rank, hidden),
        kv_a_proj=(kv_rank + rotated, hidden),
        q_b_proj=(heads * (plain + rotated), q_rank),
        q_proj=(heads * (plain + rotated), 0 if q_rank else hidden),
        kv_b_proj=(heads * (plain + value), kv_rank),
        g_proj=(heads * value if gated else 0, hidden),
        o_proj=(hidden, heads * value),
    )


def indexer(config: Config, keys: bool = True, heads: int = 0, width: int = 0) -> Block:
    """What picks the keys of DeepSeek's sparse attention. The sizes take the place of the config's."""
    heads, width = heads or config.size("index_n_heads"), width or config.size("index_head_dim")
    return block(
        INDEXER,
        q_b_proj=(heads * width, config.count("q_lora_rank") or config.hidden),
        k_proj=(width if keys else 0, config.hidden),
        weights_proj=(heads, config.hidden),
    )


def stream_mixers(config: Config, streams: int) -> list[Block]:
    """Hyper-connections mix several residual streams, once before attention and once before the MLP."""
    return [block(hc_fn=((2 + streams) * streams, streams * config.hidden))] * 2


def stream_merger(config: Config, streams: int) -> Block:
    """After the last layer, the residual streams are mixed into one for the head."""
    return block(hc_fn=(streams, streams * config.hidden))


def kimi_delta_attention(config: Config, heads: int, head_dim: int, full_rank_gate: bool) -> Block:
    """Kimi's linear attention (KDA). f is its forget gate, b each head's step, and g its output gate."""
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
    """Qwen's linear attention."""
    hidden, heads = config.hidden, config.size("linear_num_value_heads")
    keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    values = heads * config.size("linear_value_head_dim")
    return block(
        in_proj_qkvz=(2 * keys + 2 * values, hidden),
        in_proj_ba=(2 * heads, hidden),
        out_proj=(hidden, values),
    )


def mamba(config: Config) -> Block:
    """Mamba-2. One projection gives the gate, the input, B, C and each head's step."""
    heads = config.size("mamba_num_heads")
    inner, states = (
        heads * config.size("mamba_head_dim"),
        config.size("n_groups") * config.size("ssm_state_size"),
    )
    return block(in_proj=(2 * inner + 2 * states + heads, config.hidden), out_proj=(config.hidden, inner))


def mlp(config: Config, width: int, scope: str = "", gated: bool = True, hidden: int = 0) -> Block:
    """`"gated"` in the config overrides the argument."""
    hidden, gate = hidden or config.hidden, width if config.switch("gated", gated) else 0
    return block(scope, gate_proj=(gate, hidden), up_proj=(width, hidden), down_proj=(hidden, width))


def mixture(config: Config, width: int, shared_width: int = 0, gated: bool = True) -> Blocks:
    """A router, its experts, and any shared ones. Experts may work in a narrower, latent space."""
    hidden, latent = config.hidden, config.count("moe_latent_size")
    experts = config.size("num_experts", kind=integer(1, MAX_GROUPS))
    # LongCat's router may also pick an expert that does nothing.
    choices = experts + config.count("zero_expert_num")
    yield block(router=(choices, hidden), fc1_latent_proj=(latent, hidden), fc2_latent_proj=(hidden, latent))
    one = mlp(config, width, EXPERTS, gated, latent)
    yield one._replace(matrices=tuple(matrix._replace(copies=experts) for matrix in one.matrices))
    yield mlp(config, shared_width, SHARED, gated)


def head(config: Config) -> Block:
    return block(lm_head=(config.count("vocab_size"), config.hidden))


def has_experts(config: Config) -> bool:
    """Say whether this layer has experts in place of a dense MLP. Each family has its own keys for that."""
    if not config.count("num_experts"):
        return False
    config.ignore("first_k_dense_replace", "mlp_only_layers", "moe_layers", *_PERIOD_STARTS)
    for key in ("mlp_layer_types", "moe_layer_freq"):
        if isinstance(config.get(key), list) and config.get(key):
            return kind_of(key, config.item(key), _MLP_KINDS) == "sparse"
    if config.get("moe_layers") is not None:
        return config.layer in config.counts("moe_layers")
    first, last = config.count("first_k_dense_replace"), config.size("moe_layer_end_index", -1, _LAST_LAYER)
    remainders = [
        (config.layer + start) % config.size(key, 1, _PERIOD) for key, start in _PERIOD_STARTS.items()
    ]
    is_listed_as_dense = config.layer in config.counts("mlp_only_layers")
    return (
        config.layer >= first
        and not 0 <= last < config.layer
        and not is_listed_as_dense
        and not any(remainders)
    )


def feed_forward(
    config: Config, dense_key: str, expert_key: str, shared_width: int = 0, gated: bool = True
) -> Blocks:
    """Give this layer's dense MLP or mixture of experts. The keys are those of their widths."""
    config.ignore(dense_key)  # files have it even where no layer is dense
    if has_experts(config):
        yield from mixture(config, config.size(expert_key), shared_width, gated)
    else:
        yield mlp(config, config.size(dense_key), gated=gated)


def each_layer(config: Config, blocks_of_layer: Callable[[Config], Blocks], layers: int = 0) -> Blocks:
    """Give every layer's blocks, marked with its number. `layers` takes the place of the config's count."""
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
    """Return the item as one of `kinds`' values. A kind of layer that is not known is refused."""
    spellings = kinds | {kind: kind for kind in kinds.values()}
    if item not in spellings:
        raise InputError(f"{key} has {item!r}; each item must be one of {', '.join(spellings)}")
    return spellings[item]


def has_full_attention(config: Config, period: int) -> bool:
    """Say whether this layer has it: as `layer_types` says, or else once in every `period` layers."""
    kind = config.item("layer_types")
    return kind == "full_attention" if kind else (config.layer + 1) % period == 0
