"""Finds the keys of a config.json that may change a model's work, but that played no part in reading it.

Such a key suggests that the file describes a variant that l2sim does not know, so a note names it.
"""

import re
from collections.abc import Iterable
from typing import Any

from l2sim.problems.llms.config import Config
from l2sim.problems.llms.tensors import NOT_LANGUAGE

# These keys change neither a weight's shape nor the work of attention.
_HARMLESS = re.compile(
    # Tokens and positions
    r"token_i|_ids?$|tokenizer|placeholder|^rope_|rope_theta|rotary|position|^n_ctx|seq_len|context_length"
    # Norms, scales and biases
    r"|_eps|epsilon|norm|scaling|softcap|^swiglu_|_bias$"
    # The router's choice among its scores
    r"|^topk_|^n_group$|^num_expert_group$|scoring"
    # Multi-token prediction, which is left out
    r"|mtp|nextn"
    # Training
    r"|dropout|pdrop|initializer|_coef|^(pretraining_tp|ep_size|ignore_index|seq_aux|aux_loss_alpha)$"
    # Generation
    r"|^use_cache|^output_|^return_|(max|min)_length|^top_[kp]$|^num_(beam|return|logits)|_penalty$"
    r"|^(temperature|typical_p)$"
    # The file itself
    r"|^tie_|_version$|^_|^(architectures|auto_map|model_type|id2label|label2id|quantization_config)$"
    r"|^(text|llm|language|thinker)_config$"
)
# These keys say which tokens a layer sees or what it keeps of them, and no weight of a GEMM shows that.
_OF_ATTENTION = re.compile(
    r"window|^swa_layers$|attention_chunk|^no_rope_layer|sink_num|conv_kernel"
    r"|(index|sparse)_topk$|^index_\w*block|^compress_rates$"
)


def account_for_weights(config: Config, keys: Iterable[str]) -> None:
    """Count these keys as read, because the weights came from a source that knows them.

    The keys that describe attention are excepted, since l2sim itself must read those.
    """
    config.ignore(*(key for key in keys if not _OF_ATTENTION.search(key)))


def keys_not_understood(config: Config) -> list[str]:
    """Return the keys, of any type, that a guess at the weights did not use. They then count as read."""
    config.ignore("dtype", "num_experts_per_tok")  # these are read later
    keys = [key for key in _unread(config) if not _OF_ATTENTION.search(key)]
    config.ignore(*keys)
    return [config.spelling(key) for key in keys]


def unread_sizes(config: Config) -> list[str]:
    """Return the sizes and the switches of gates that nothing has read. Call this after all reading."""
    return [
        config.spelling(key)
        for key in _unread(config)
        if _holds_size(config.keys[key]) or (config.keys[key] is True and "gat" in key)
    ]


def _unread(config: Config) -> list[str]:
    """Return the language model's keys that have a value, are not harmless, and have not been read."""
    # The outer keys of a multimodal model describe how its towers are joined.
    keys = [key.lower() for key in config.inner or config.whole]
    has_no_window = config.keys.get("use_sliding_window") is False
    return [
        key
        for key in keys
        if config.keys[key]
        and key not in config.read
        and not (_HARMLESS.search(key) or NOT_LANGUAGE.search(key) or (has_no_window and "window" in key))
    ]


def _holds_size(value: Any) -> bool:
    """Return whether the value is a positive whole number, or is a list or an object with one in it."""
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, list) else [value]
    return any(type(item) is int and item > 0 for item in items)
