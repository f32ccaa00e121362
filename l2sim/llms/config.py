"""The keys of a Hugging Face config.json that describe its language model."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

from l2sim.errors import InputError
from l2sim.files.text import refuse_misspelt
from l2sim.settings.values import SWITCH, Kind, integer, several
from l2sim.workload import EXTENT
from l2sim.workload.gemm import MAX_EXTENT

MAX_LAYERS = 10_000
SIZE = integer(0, MAX_EXTENT)
# A number may be written 1, 1.0 or true.
_NAMES = several(Kind("a name or a number", lambda item: item if isinstance(item, str) else f"{item:g}"))
# Models have their own words for these. The first that a file has counts.
_SYNONYMS = {
    "dtype": ("torch_dtype",),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "head_dim": ("kv_channels", "attention_head_dim"),
    "attn_output_gate": ("attention_output_gate",),
    "q_lora_rank": ("attention_q_lora_dim",),
    "kv_lora_rank": ("attention_kv_lora_dim",),
    "qk_nope_head_dim": ("attention_qk_dim",),
    "qk_rope_head_dim": ("attention_qk_rope_dim",),
    "v_head_dim": ("attention_v_dim",),
    "n_groups": ("mamba_n_groups",),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner"),
    "hidden_act": ("activation_function", "mlp_hidden_act"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("n_routed_experts", "num_local_experts", "num_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_topk",
        "moe_k",
    ),
    "moe_intermediate_size": ("expert_ffn_hidden_size",),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "n_shared_experts": ("num_shared_experts",),
    "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size", "shared_intermediate_size"),
    "first_k_dense_replace": ("num_dense_layers",),
    "layer_types": ("layers_block_type",),
}
_MISSPELT = 0.9
_OPTIONAL_SIZES = (
    "num_key_value_heads",
    "vocab_size",
    "moe_intermediate_size",
    "kv_lora_rank",
    "q_lora_rank",
)


class Config:
    """A key that is absent takes its value from `defaults`. One that is null has none."""

    def __init__(self, whole: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        # A multimodal model keeps its language model one level down.
        nested = (whole.get(key) for key in ("text_config", "llm_config", "language_config"))
        self.whole = whole
        self.inner: Mapping[str, Any] = next((part for part in nested if isinstance(part, dict)), {})
        self.keys = {key.lower(): value for key, value in {**whole, **self.inner}.items()}
        self.defaults = defaults or {}
        self.read: set[str] = set()
        self.defaulted: dict[str, Any] = {}
        self.layer = 0

    def of_layer(self, layer: int) -> "Config":
        """Return the config as this layer, counted from 0, sees it. Both record what is read in one place."""
        view = copy(self)
        view.layer = layer
        return view

    def get(self, key: str, otherwise: Any = None) -> Any:
        spellings = (key, *_SYNONYMS.get(key, ()))
        self.read.update(spellings)
        given = [self.keys[spelling] for spelling in spellings if spelling in self.keys]
        if not given and key in self.defaults:
            return self.defaulted.setdefault(key, self.defaults[key])
        return next((value for value in given if value is not None), otherwise)

    def size(self, key: str, otherwise: int | None = None) -> int:
        """A size that the model must have."""
        if (value := self.get(key, otherwise)) is None:
            raise InputError(f"no value for {key}")
        return int(EXTENT.parse(key, value))

    def count(self, key: str) -> int:
        """A size that is 0 if the model has none."""
        return int(SIZE.parse(key, self.get(key, 0)))

    def switch(self, key: str, otherwise: bool = False) -> bool:
        return bool(SWITCH.parse(key, self.get(key, otherwise)))

    def counts(self, key: str) -> tuple[int, ...]:
        return tuple(several(SIZE).parse(key, self.get(key, ())))

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(found := self.get(key, {}), dict):
            raise InputError(f"{key} must be an object, between {{ and }}")
        return found

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def layers(self) -> range:
        return range(integer(1, MAX_LAYERS).parse("num_hidden_layers", self.size("num_hidden_layers")))

    def by_layer(self, key: str) -> list[str]:
        """Return a list with an item for each layer, as text. It is empty if the key is absent."""
        return list(_NAMES.parse(key, self._one_for_each_layer(key, self.get(key, ()))))

    def item(self, key: str) -> str:
        """Return this layer's item of such a list, or "" if the key is absent."""
        listed = self._one_for_each_layer(key, self.get(key, ()))
        return str(_NAMES.parse(key, [listed[self.layer]])[0]) if listed else ""

    def _one_for_each_layer(self, key: str, listed: Any) -> list[Any]:
        """Drop the items beyond the last layer, which are those of multi-token prediction."""
        items = listed if isinstance(listed, list) else list(_NAMES.parse(key, listed))
        if items and len(items) < len(self.layers):
            raise InputError(f"{key} has {len(items)} items, but there are {len(self.layers)} layers")
        return items[: len(self.layers)]

    def model_types(self) -> list[str]:
        """The language model's own first."""
        return [str(part["model_type"]) for part in (self.inner, self.whole) if part.get("model_type")]

    def check_spelling(self, sizes: Iterable[str] = ()) -> None:
        """Refuse a key that was not read, and that looks like a size which is absent."""
        names = {key: {key, *_SYNONYMS.get(key, ())} for key in (*_OPTIONAL_SIZES, *sizes)}
        absent = [key for key, spellings in names.items() if spellings.isdisjoint(self.keys)]
        for key in self.keys.keys() - self.read:
            refuse_misspelt("key", key, absent, _MISSPELT)
