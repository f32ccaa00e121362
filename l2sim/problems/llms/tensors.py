"""Sorts a model's named tensors into blocks. They come from a checkpoint, or from transformers.

For example, "model.layers.3.attention.wq" becomes the matrix q_proj in the attention of layer 3. A tensor's
shape is taken as it is. Its name decides only how the matrix is split among devices and fused with others.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.problems.llms.blocks import EXPERTS, INDEXER, SHARED, Block, Blocks, Matrix, head
from l2sim.problems.llms.config import Config

# This matches the names of a multimodal model's other parts, or *towers*, in its tensors and in its keys.
NOT_LANGUAGE = re.compile(
    r"vision|visual|audio|image|projector"
    r"|^(model\.)?(vit|vpm|resampler|mlp1|talker|token2wav|code2wav|tts)(\b|_)"
)
EMBEDDING = re.compile(r"(^|\.)(\w*embed(?!_out|ding_proj)\w*|wte|wpe|\w+_emb|relative_attention_bias)$")
# This matches the last part of the name of a tensor that may have two axes, yet is no weight of a GEMM.
NO_WEIGHT = re.compile(
    r"(scale|bias|zero|offset|norm|absmax|_trans|tid2eid|param_sink|\bape\b|a_log|\bD\b)[^.]*$", re.IGNORECASE
)
LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d{1,9})\.")
_ONE_EXPERT = re.compile(r"(?<!shared_)experts\.(?:expert_)?\d+")
# Each usual name is listed with the names that some checkpoints use for it.
_SPELLINGS = {
    "q_proj": ("wq", "query"),
    "k_proj": ("wk", "key"),
    "v_proj": ("wv", "value"),
    "o_proj": ("wo",),
    "qkv_proj": ("query_key_value", "c_attn", "w_pack", "wqkv"),
    "q_a_proj": ("wq_a",),
    "q_b_proj": ("wq_b",),
    "kv_a_proj": ("kv_a_proj_with_mqa", "wkv_a", "wkv", "kv_proj"),
    "kv_b_proj": ("wkv_b",),
    "o_a_proj": ("wo_a",),
    "o_b_proj": ("wo_b",),
    "gate_proj": ("w1", "wgate", "c_fc_0"),
    "up_proj": ("w3", "fc1", "c_fc", "c_fc_1", "dense_h_to_4h"),
    "down_proj": ("w2", "output_linear", "fc2", "dense_4h_to_h"),
    "gate_up_proj": ("w13", "input_linear"),
    "router": ("gate",),
    "fc1_latent_proj": ("routed_expert_down_proj",),
    "fc2_latent_proj": ("routed_expert_up_proj",),
    "hc_fn": ("hc_attn_fn", "hc_ffn_fn", "hc_head_fn"),
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
# Some names, such as "dense", mean something only together with the name of the module that holds them.
_PATHS = {
    r"(^|[._])(attn|attention)\.(out_proj|c_proj|dense|output\.dense)$(?<!linear_attn\.out_proj)": "o_proj",
    r"mlp\.c_proj$|\d\.output\.dense$": "down_proj",
    r"intermediate\.dense$": "up_proj",
    r"(router|gate)\.(proj|classifier|layer|wg)$": "router",
    r"_hc\.fn$|mhc_module\.phi$": "hc_fn",
}
# Checkpoints nest some modules differently. Each pattern is rewritten to the usual path.
_NESTINGS = {r"\.forget_gate\.(?=f_[ab]_proj$)": ".", r"\.index_(?=[qk]_proj$)": ".indexer."}
# Kimi-K3 scores its residual streams with these. Each has one row, and is applied as a vector.
_VECTORS = ("self_attention_res_proj", "mlp_res_proj", "output_attn_res_proj")
_HEADS = ("lm_head", "embed_out", "head", "output", "output_layer")
_READS_HIDDEN = ("gate_proj", "up_proj", "gate_up_proj", "q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj")
_WRITES_HIDDEN = ("down_proj", "o_proj")
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration|OmniModel")


class Weight(NamedTuple):
    """A module's weight, with its path and its unpacked shape: N x K, or a stack of such matrices.

    `stored` is its type or its scheme, as in a Matrix.
    """

    module: str
    shape: tuple[int, ...]
    stored: str | None = None


def blocks_of(weights: Iterable[Weight], config: Config, notes: list[str]) -> Blocks:
    """Yield the language model's blocks, without those of multi-token prediction. Doubts go into `notes`."""
    modules: dict[tuple[str, str], list[Matrix]] = {}
    heads: list[Matrix] = []
    layers, vocabulary = config.count("num_hidden_layers"), config.count("vocab_size")
    weights = [weight for weight in weights if not weight.module.endswith(_VECTORS)]
    weights = _without_other_towers(weights, config, notes)
    for weight in sorted(weights, key=lambda weight: _natural(weight.module)):
        layer = LAYER.search(weight.module)
        parent, scope, name = _place_of(weight, config)
        if re.search(r"(^|\.)mtp", weight.module) or (layer and 0 < layers <= int(layer[1])):
            notes.append("The layers of multi-token prediction are left out.")
        elif not layer and (name in _HEADS or weight.shape == (vocabulary, config.count("hidden_size"))):
            heads.append(_matrix("lm_head", "", weight, config))
        else:
            modules.setdefault((parent, scope), []).append(_matrix(name, scope, weight, config))
    for (parent, scope), matrices in modules.items():
        layer = LAYER.search(f"{parent}.")
        number = int(layer[1]) if layer else None
        if scope == EXPERTS:
            served = _stacked(matrices)
        else:
            served = _unfused(matrices, config if number is None else config.of_layer(number))
        yield Block(scope, tuple(served), number)
    if heads:
        yield Block("", (heads[0],))  # Any other is the embedding, under an unusual name.
    elif _GENERATES.search(str(config.get("architectures", "CausalLM"))):
        yield head(config)  # The head is tied to the embedding, and only the embedding is stored.


def _without_other_towers(weights: list[Weight], config: Config, notes: list[str]) -> list[Weight]:
    """Leave out each list of layers, whatever its name, in which no side of a weight is `hidden_size`."""
    hidden, fits = config.count("hidden_size"), dict[str, bool]()
    for weight in weights:
        if stack := _stack_of(weight):
            fits[stack] = fits.get(stack, False) or hidden in weight.shape[-2:]
    others = [stack for stack, is_language in fits.items() if not is_language] if any(fits.values()) else []
    if others:
        notes.append(
            f"These layers are left out, since their width is not the language model's: {', '.join(others)}."
        )
    return [weight for weight in weights if _stack_of(weight) not in others]


def _stack_of(weight: Weight) -> str:
    """Return the path of the list of layers that holds the weight, or "" if it is in none."""
    layer = LAYER.search(weight.module)
    return weight.module[: layer.start(1) - 1] if layer else ""


def _stacked(matrices: list[Matrix]) -> Iterator[Matrix]:
    """Merge experts that are stored one by one into a single Matrix with several `copies`."""
    copies: Counter[Matrix] = Counter()
    for matrix in matrices:
        copies[matrix._replace(copies=1)] += matrix.copies
    return (matrix._replace(copies=count) for matrix, count in copies.items())


def _natural(name: str) -> list[str]:
    """Return a key that sorts paths by their numbers, so that layer 2 comes before layer 10."""
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]


def _place_of(weight: Weight, config: Config) -> tuple[str, str, str]:
    """Return the path of the module that holds the weight, its block's scope, and its usual name.

    All the experts of a layer count as one module.
    """
    module = weight.module
    for pattern, usual in _NESTINGS.items():
        module = re.sub(pattern, usual, module)
    parent, _, leaf = _ONE_EXPERT.sub("experts", module).rpartition(".")
    by_path = (name for pattern, name in _PATHS.items() if re.search(pattern, module))
    name = next(by_path, _NAMES.get(leaf.lower(), leaf))
    if leaf.isdecimal():
        name = f"{parent.rpartition('.')[2]}.{leaf}"
    if re.search("shared?_(expert|mlp)", parent):
        return parent, SHARED, name
    stack = weight.shape[:-2]
    if _ONE_EXPERT.search(module) or (
        stack and ("experts" in parent or stack[0] == config.count("num_experts"))
    ):
        return parent, EXPERTS, name
    scope = INDEXER if "indexer" in parent else ""
    is_compressor = parent.endswith("compressor") or (
        "compressor" in parent and name in ("kv_a_proj", "gate_proj")
    )
    return parent, f"{scope}compressor." if is_compressor else scope, name


def _matrix(name: str, scope: str, weight: Weight, config: Config) -> Matrix:
    """Return the weight as a Matrix, turned to N x K if it is stored the other way round."""
    *stack, n, k = weight.shape
    if name == "o_a_proj" and not stack:
        groups = config.size("o_groups")
        return Matrix(name, n // groups, k, groups, weight.stored)
    hidden = (scope == EXPERTS and config.count("moe_latent_size")) or config.count("hidden_size")
    # Some families store weights K x N. The side that meets the residual stream must be `hidden` long, which
    # shows that. For a matrix of any other name, it is not known which side that is.
    if name in _READS_HIDDEN:
        stream_side, other_side = k, n
    elif name in _WRITES_HIDDEN:
        stream_side, other_side = n, k
    else:
        stream_side, other_side = hidden, 0
    is_quantised = str(weight.stored).isupper()  # The names of schemes are in capitals, and types are not.
    if stream_side != hidden and other_side == hidden:
        n, k = k, n
    elif hidden and stream_side != hidden and is_quantised:
        raise InputError(
            f"{weight.module} unpacks to {n} x {k}, but hidden_size is {hidden}: l2sim does not know "
            "how it is packed; give the config.json, and --quantisation"
        )
    return Matrix(name, n, k, stack[0] if stack else 1, weight.stored)


def _unfused(matrices: list[Matrix], config: Config) -> Iterator[Matrix]:
    """Yield the matrices with any qkv_proj taken apart, since devices may split q, k and v differently."""
    outputs = next((matrix.k for matrix in matrices if matrix.name == "o_proj"), 0)
    for matrix in matrices:
        if matrix.name == "qkv_proj" and outputs and (widths := _qkv_widths(matrix.n, outputs, config)):
            names = ("q_proj", "k_proj", "v_proj")
            yield from (matrix._replace(name=name, n=n) for name, n in zip(names, widths, strict=True))
        else:
            yield matrix


def _qkv_widths(total: int, outputs: int, config: Config) -> tuple[int, ...]:
    """Return the widths of q, k and v, which add up to `total`, or nothing if they cannot be worked out.

    `outputs` is the K of o_proj. That is also the width of q, unless the config gives the values another head
    size than the keys.
    """
    heads, value_dim = config.count("num_attention_heads"), config.count("v_head_dim")
    if heads * value_dim == outputs:
        kv_heads = config.size("num_key_value_heads", heads)
        head_dim, rest = divmod(total - kv_heads * value_dim, heads + kv_heads)
        if head_dim > 0 and not rest:
            return heads * head_dim, kv_heads * head_dim, kv_heads * value_dim
    keys, odd = divmod(total - outputs, 2)
    return (outputs, keys, keys) if keys > 0 and not odd else ()
