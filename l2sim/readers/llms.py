"""A transformer's dimensions, by name or from a file, and the weight GEMMs of its forward pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from l2sim.errors import InputError, unknown
from l2sim.files.documents import read_json
from l2sim.files.text import as_path, located, refuse_misspelt
from l2sim.settings.fields import Settings, setting
from l2sim.settings.presets import Figures, PresetReader, bundled
from l2sim.settings.values import SWITCH, TEXT, integer, optional, several
from l2sim.workload import ceil_div, dtypes
from l2sim.workload.gemm import EXTENT, MAX_EXTENT, MAX_GROUPS, Gemm
from l2sim.workload.named_shapes import Shape, even_split

MAX_LAYERS = 10_000
_LAYERS = integer(1, MAX_LAYERS)
_SIZE = integer(0, MAX_EXTENT)
_EXPERTS = integer(0, MAX_GROUPS)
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


class Parallel(NamedTuple):
    """`tensor` devices share each step's tokens. The experts are spread over `expert` devices."""

    tensor: int
    expert: int


class _Layer(NamedTuple):
    name: str
    n: int
    k: int
    repeats: int
    group_rows: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Llm(Settings):
    """A model's dimensions, by their names in Hugging Face's config.json where those agree."""

    name: str = setting(TEXT, "name in reports", "model")
    dtype: str = setting(dtypes.INPUT_TYPE, "type of the weights and activations", "bf16")
    hidden_size: int = setting(EXTENT, "width of the residual stream")
    num_hidden_layers: int = setting(_LAYERS, "layers")
    vocab_size: int = setting(_SIZE, "columns of the output head; 0 for none", 0)
    num_attention_heads: int = setting(EXTENT, "query heads")
    num_key_value_heads: int | None = setting(optional(EXTENT), "if fewer than the query heads", None)
    head_dim: int | None = setting(optional(EXTENT), "if not hidden_size over the heads", None)
    intermediate_size: int = setting(EXTENT, "width of a dense MLP")
    gated: bool = setting(SWITCH, "whether an MLP has a gate beside its up projection", True)

    kv_lora_rank: int = setting(_SIZE, "latent attention (MLA): rank of keys and values; 0 without", 0)
    q_lora_rank: int = setting(_SIZE, "MLA: rank of queries; 0 if they are not compressed", 0)
    qk_nope_head_dim: int = setting(_SIZE, "MLA: a head's width without rotation", 0)
    qk_rope_head_dim: int = setting(_SIZE, "MLA: a head's rotated width", 0)
    v_head_dim: int = setting(_SIZE, "MLA: width of a head's value", 0)

    num_experts: int = setting(_EXPERTS, "routed experts; 0 in a dense model", 0)
    num_experts_per_tok: int = setting(_EXPERTS, "experts that each token visits", 0)
    moe_intermediate_size: int | None = setting(optional(EXTENT), "an expert's width, if it differs", None)
    shared_expert_intermediate_size: int = setting(_SIZE, "width of all shared experts together", 0)
    num_dense_layers: int = setting(_COUNT, "layers of a MoE model with a dense MLP", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts:
            integer(1, self.num_experts).parse("num_experts_per_tok", self.num_experts_per_tok)
        integer(0, self.num_hidden_layers).parse("num_dense_layers", self.num_dense_layers)
        if self.kv_lora_rank:
            for key in ("qk_nope_head_dim", "v_head_dim"):
                EXTENT.parse(key, getattr(self, key))

    def shapes(self, tokens: int, parallel: Parallel) -> Iterator[Shape]:
        """One device's GEMMs in a step. Weights are stored N x K, and projections of one input are fused."""
        if parallel.expert > 1 and not self.num_experts:
            raise InputError(f"expert_parallel is {parallel.expert}, but {self.name} has no experts")
        attention = self._latent_attention if self.kv_lora_rank else self._attention
        layers = [*attention(parallel.tensor), *self._feed_forward(tokens, parallel)]
        layers.append(_Layer("lm_head", ceil_div(self.vocab_size, parallel.tensor), self.hidden_size, 1))
        for name, n, k, count, group_rows in layers:
            if n:
                rows: dict[str, Any] = (
                    {"group_rows": group_rows, "alignment": 1} if group_rows else {"m": tokens}
                )
                yield Shape(name, Gemm(n=n, k=k, dtype=self.dtype, **rows), count)

    def _attention(self, devices: int) -> Iterator[_Layer]:
        heads = _share("num_attention_heads", self.num_attention_heads, "tensor_parallel", devices)
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        # With more devices than key-value heads, each device keeps a copy of one.
        kv_heads = _share("num_key_value_heads", max(kv_heads, devices), "tensor_parallel", devices)
        width = self.head_dim or EXTENT.parse("head_dim", self.hidden_size // self.num_attention_heads)
        yield _Layer("qkv_proj", (heads + 2 * kv_heads) * width, self.hidden_size, self.num_hidden_layers)
        yield _Layer("o_proj", self.hidden_size, heads * width, self.num_hidden_layers)

    def _latent_attention(self, devices: int) -> Iterator[_Layer]:
        heads = _share("num_attention_heads", self.num_attention_heads, "tensor_parallel", devices)
        hidden, layers = self.hidden_size, self.num_hidden_layers
        queries = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        keys_and_values = heads * (self.qk_nope_head_dim + self.v_head_dim)
        latent = self.q_lora_rank + self.kv_lora_rank + self.qk_rope_head_dim
        latent_name, q_name = ("qkv_a_proj", "q_b_proj") if self.q_lora_rank else ("kv_a_proj", "q_proj")
        yield _Layer(latent_name, latent, hidden, layers)
        yield _Layer(q_name, queries, self.q_lora_rank or hidden, layers)
        yield _Layer("kv_b_proj", keys_and_values, self.kv_lora_rank, layers)
        yield _Layer("o_proj", hidden, heads * self.v_head_dim, layers)

    def _feed_forward(self, tokens: int, parallel: Parallel) -> Iterator[_Layer]:
        dense = self.num_dense_layers if self.num_experts else self.num_hidden_layers
        sparse = self.num_hidden_layers - dense
        if dense:
            yield from self._mlp("", self.intermediate_size, parallel.tensor, dense)
        if not sparse:
            return
        devices = max(parallel)
        if devices % min(parallel):
            raise InputError(
                f"tensor_parallel is {parallel.tensor} and expert_parallel is {parallel.expert}; "
                "one must divide the other"
            )
        experts = _share("num_experts", self.num_experts, "expert_parallel", parallel.expert)
        # Devices beyond one tensor-parallel group bring tokens of their own.
        visits = tokens * (devices // parallel.tensor) * self.num_experts_per_tok
        rows = even_split(ceil_div(visits, parallel.expert), experts)
        width = self.moe_intermediate_size or self.intermediate_size
        yield _Layer("router", self.num_experts, self.hidden_size, sparse)
        yield from self._mlp("experts.", width, devices // parallel.expert, sparse, rows)
        if self.shared_expert_intermediate_size:
            yield from self._mlp("shared.", self.shared_expert_intermediate_size, parallel.tensor, sparse)

    def _mlp(
        self, prefix: str, width: int, devices: int, count: int, rows: tuple[int, ...] = ()
    ) -> Iterator[_Layer]:
        own = _share("the MLP's width", width, "tensor_parallel", devices)
        name, matrices = ("gate_up_proj", 2) if self.gated else ("up_proj", 1)
        yield _Layer(prefix + name, matrices * own, self.hidden_size, count, rows)
        yield _Layer(f"{prefix}down_proj", self.hidden_size, own, count, rows)


def _share(what: str, amount: int, split: str, devices: int) -> int:
    if amount % devices:
        raise InputError(f"{split} splits {what} {devices} ways, which does not divide its {amount:,}")
    return amount // devices


def llm_names() -> list[str]:
    return list(bundled("llms"))


def find_llm(name: str) -> str | None:
    """The bundled model of this name, whatever its case and punctuation."""
    plain = {"".join(filter(str.isalnum, known)): known for known in llm_names()}
    return plain.get("".join(filter(str.isalnum, name.lower())))


def load_llm(source: str, notes: list[str]) -> Llm:
    """The model with this name, or in this TOML or config.json. What it leaves out is added to `notes`."""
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
    found["dtype"] = dtypes.plain_name(str(found.get("dtype", "bf16")))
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
    """Whether the MLP has a gate. No key says so, but the activation shows it, except in Gemma."""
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
    layers = _LAYERS.parse("num_hidden_layers", found.get("num_hidden_layers"))
    first = _COUNT.parse("first_k_dense_replace", config.get("first_k_dense_replace", 0))
    dense = several(_COUNT).parse("mlp_only_layers", config.get("mlp_only_layers", ()))
    # DeepSeek counts its period from layer 0; Qwen and Llama 4 count from layer 1.
    periods = {"moe_layer_freq": 0, "decoder_sparse_step": 1, "interleave_moe_layer_step": 1}
    sparse = set(range(first, layers)) - set(dense)
    for key, start in periods.items():
        period = _LAYERS.parse(key, config.get(key, 1))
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


def _left_out(config: dict[str, Any]) -> Iterator[str]:
    if "quantization_config" in config or "quantize" in config:
        yield "The model is quantised, but its shapes have its unquantised type; give --dtype."
    if "vision_config" in config or "audio_config" in config:
        yield "Only the language model's shapes are listed."
    if any(key.startswith(("mamba", "linear_", "ssm_")) for key in config):
        yield "Linear-attention and state-space layers are counted as ordinary attention."
