"""Reads from a config whether a layer sees only a window or a chunk, or keeps a state in place of K and V.

Families have different keys for that. The rules are those of vLLM 0.23 and of transformers' config classes.
"""

from collections.abc import Collection

from l2sim.base.errors import InputError
from l2sim.problems.llms.config import SIZE, Config
from l2sim.problems.llms.families import family_of
from l2sim.problems.state import StateUpdate

_SLIDING = ("sliding_attention", "hybrid_sliding")
_WHOLE_CONTEXT = ("full_attention", "attention", "hybrid", "indexed_attention", "deepseek_sparse_attention")
_RECURRENT = ("linear_attention", "mamba")
_PATTERNS = ("sliding_window_pattern", "max_window_layers", "no_rope_layers", "no_rope_layer_interval")
# A module with any of these matrices is recurrent, since softmax attention has none of them.
_OF_LINEAR_ATTENTION = {"out_proj", "f_proj", "b_proj"}


class UnknownPattern(Exception):
    """Some layers see only `tokens` tokens, and the config does not say which layers."""

    def __init__(self, key: str, tokens: int) -> None:
        super().__init__(
            f"{key} is {tokens:,}, but the file does not say which layers have it; "
            "add layer_types, with full_attention, sliding_attention or chunked_attention for each layer"
        )
        self.tokens = tokens


def local_span(config: Config) -> dict[str, int]:
    """Return this layer's `window` or `chunk` as a setting of Attention, or nothing if it sees everything."""
    window, chunk = _window(config), config.count("attention_chunk_size")
    if config.has("layer_types"):  # The list takes the place of any pattern.
        config.ignore(*_PATTERNS)
    kind = config.item("layer_types") or _usual_kind(config, window, chunk)
    if kind in _SLIDING and config.has("use_sliding_window") and not config.switch("use_sliding_window"):
        return {}
    if kind in _SLIDING:
        return {"window": window or config.size("sliding_window")}
    if kind == "chunked_attention":
        return {"chunk": config.size("attention_chunk_size")}
    if kind in _WHOLE_CONTEXT or "sparse" in kind:
        return {}
    raise InputError(f"layer_types has {kind!r}, a kind of attention that l2sim does not know")


def _window(config: Config) -> int:
    """Return the window that this layer would have. A list of windows repeats over the layers."""
    if config.layer in (sliding := config.counts("swa_layers")) and config.has("sliding_window_list"):
        windows = dict(zip(sliding, config.counts("sliding_window_list"), strict=False))
        return windows.get(config.layer) or config.size("sliding_window")
    given = config.get("interleaved_sliding_window") or config.get("sliding_window")
    given = config.get("sliding_window_size", given)
    if isinstance(given, list) and given:
        given = given[config.layer % len(given)]
    return int(SIZE.parse("sliding_window", given or 0)) * config.switch("use_sliding_window", True)


def _usual_kind(config: Config, window: int, chunk: int) -> str:
    """Return the layer's kind for a file that has no `layer_types`."""
    family = family_of(config)
    if window:
        return _SLIDING[0] if _slides(config, window) else _WHOLE_CONTEXT[0]
    if not chunk:
        return _WHOLE_CONTEXT[0]
    if family is None:
        raise UnknownPattern("attention_chunk_size", chunk)
    # In Llama 4, the layers that rotate their keys are the chunked ones.
    if rotates := config.item("no_rope_layers"):
        is_chunked = rotates != "0"
    else:
        is_chunked = (config.layer + 1) % config.size("no_rope_layer_interval", 4) > 0
    return "chunked_attention" if is_chunked else _WHOLE_CONTEXT[0]


def _slides(config: Config, window: int) -> bool:
    """Return whether this layer has the window. Raises UnknownPattern if the file does not show that."""
    family, pattern = family_of(config), config.get("sliding_window_pattern")
    if family and family.slides:
        return family.slides(config)
    if config.has("swa_layers"):
        return config.layer in config.counts("swa_layers")
    if isinstance(pattern, str) and pattern.isalpha():  # EXAONE's letters, for local and global
        return pattern[config.layer % len(pattern)] == "L"
    if pattern:
        return (config.layer + 1) % config.size("sliding_window_pattern") > 0
    if config.get("use_sliding_window") and config.get("max_window_layers") is not None:
        return config.layer >= config.count("max_window_layers")
    # With no pattern in the file, every layer slides. But the code of an unknown `model_type` may have a
    # pattern built in, so that case is not guessed.
    is_listed = config.has("interleaved_sliding_window") or isinstance(config.get("sliding_window"), list)
    if family or is_listed or not config.model_types():
        return True
    raise UnknownPattern("sliding_window", window)


def state_of(config: Config, matrices: Collection[str], dtype: str) -> StateUpdate | None:
    """Return the state that the module with these matrices keeps, or None if it keeps none.

    Raises InputError if the module is recurrent in a way that l2sim does not know.
    """
    kind, kimi = config.item("layer_types"), config.section("linear_attn_config")
    if "f_a_proj" in matrices or config.layer + 1 in kimi.counts("kda_layers"):
        heads = kimi.count("num_heads") or config.size("linear_num_heads")
        width = kimi.count("head_dim") or config.size("linear_head_dim")
        conv_kernel = kimi.count("short_conv_kernel_size") or config.size("linear_conv_kernel_dim", 4)
        return _state(heads, heads, width, width, conv_kernel, dtype, "fp32")
    if kind == "conv":  # A short convolution keeps only its last few inputs.
        return None
    period = config.count("layer_group_size")
    is_lightning = config.item("attn_type_list") == "0" or (period and (config.layer + 1) % period)
    if not (is_lightning or kind in _RECURRENT or _OF_LINEAR_ATTENTION.intersection(matrices)):
        return None
    # vLLM keeps the state in the model's type, unless the config names another.
    state_dtype = config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype") or dtype
    if heads := config.count("linear_num_value_heads"):
        keys = ("linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim")
        key_heads, key_dim, value_dim = map(config.size, keys)
        conv_kernel = config.size("linear_conv_kernel_dim", 4)
        return _state(heads, key_heads, key_dim, value_dim, conv_kernel, dtype, state_dtype)
    if heads := config.count("mamba_num_heads") or config.count("mamba_n_heads"):
        inner = config.count("mamba_d_ssm") or config.size("mamba_expand", 2) * config.hidden
        value_dim = config.size("mamba_head_dim", inner // heads)
        key_dim = config.count("mamba_d_state") or config.size("ssm_state_size")
        conv_kernel = config.count("mamba_d_conv") or config.size("conv_kernel", 4)
        return _state(heads, config.size("n_groups", 1), key_dim, value_dim, conv_kernel, dtype, state_dtype)
    if is_lightning and "b_proj" not in matrices:  # With b_proj, it would be an unknown delta rule.
        heads = config.size("num_attention_heads")
        width = config.size("head_dim", config.hidden // heads)
        return _state(heads, heads, width, width, 1, dtype, state_dtype)
    raise InputError(
        f"the module with {', '.join(matrices)} is linear attention or a state space, "
        "and l2sim does not know which keys give the size of its state"
    )


def _state(
    heads: int, key_heads: int, key_dim: int, value_dim: int, conv_kernel: int, dtype: str, state_dtype: str
) -> StateUpdate:
    return StateUpdate(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_kernel=conv_kernel,
        dtype=dtype,
        state_dtype=state_dtype,
    )
