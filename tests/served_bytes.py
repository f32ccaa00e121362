"""Count the bytes that one device reads in one decoding step, as the serving code lays a model out.

This is an oracle for l2sim's own counts. It was written from the serving code alone and must import nothing
from l2sim. Paths that start with `vllm_ascend/` are in vllm-ascend 0.23, and other paths are in vLLM 0.23
under `vllm/model_executor/`, unless a comment names another version. Only the options that the 19 published
configs of the tests use are covered.

Each family has a function that adds its layers to the totals. In all of them, `c` is the config of the
language model and `d` is the Device.

Caches have their default types on Atlas A2 and A3. Where vllm-ascend cannot load a checkpoint's quantisation,
the weights have the types in which vLLM keeps them. Padding that a kernel adds for alignment is left out.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

Config = dict[str, Any]
Width = int | Fraction

# These are bytes for each element. An MX format adds one byte of scale for every 32 weights.
FP32, BF16, FP8, INT8 = 4, 2, 1, 1
MXFP8, MXFP4 = Fraction(33, 32), Fraction(17, 32)
STATE_WIDTHS = {"float32": FP32, "bfloat16": BF16, "float16": BF16}


class ServedBytes(NamedTuple):
    """The bytes read in one step. `weight_bytes` includes `expert_bytes`, the routed experts' part."""

    weight_bytes: int
    expert_bytes: int
    kv_bytes: int
    index_bytes: int
    state_bytes: int


@dataclass
class Device:
    """Running totals for one device. The totals of caches and states are for one request."""

    hidden: int
    context: int
    ranks: int
    width: Width  # This is the width of a linear layer that the config's quantisation applies to.
    weights: Width = 0
    experts: Width = 0
    kv: int = 0
    index: int = 0
    state: int = 0

    def split(self, count: int) -> int:
        """Return this device's share, or raise ValueError if the devices cannot have equal shares."""
        if count % self.ranks:
            raise ValueError(f"tensor_parallel={self.ranks} does not divide {count}.")
        return count // self.ranks

    def split_or_copy(self, heads: int) -> int:
        """Return this device's KV heads. With fewer heads than devices, each device has a copy of one."""
        return 1 if self.ranks % heads == 0 else self.split(heads)

    def linear(self, inputs: int, outputs: int, width: Width | None = None) -> None:
        self.weights += inputs * outputs * (width or self.width)

    def mlp(self, inner: int, matrices: int = 3) -> None:
        self.linear(self.hidden, matrices * self.split(inner))

    def moe(
        self,
        count: int,
        inner: int,
        router: int,
        width: Width | None = None,
        matrices: int = 3,
        outer: int = 0,
    ) -> None:
        """Add a router of width `router`, which every device holds whole, and a slice of every expert."""
        self.linear(self.hidden, count, router)
        self.experts += count * matrices * (outer or self.hidden) * self.split(inner) * (width or self.width)

    def attention(self, heads: int, kv_heads: int, k_dim: int, v_dim: int, tokens: int | None = None) -> None:
        """Add Q, K, V and output projections, and the K and V of at most `tokens` tokens."""
        cached = self.split_or_copy(kv_heads) * (k_dim + v_dim)
        self.linear(self.hidden, self.split(heads) * (k_dim + v_dim) + cached)
        self.kv += min(tokens or self.context, self.context) * cached * BF16

    def recurrence(self, elements: int, width: int, channels: int, kernel: int) -> None:
        """Add a recurrent state and a convolution's past inputs, as in layers/mamba/mamba_utils.py."""
        self.state += elements * width + channels * (kernel - 1) * BF16


def grouped_attention(c: Config, d: Device, tokens: int | None = None) -> None:
    head_dim = c.get("head_dim") or c["attention_head_dim"]
    d.attention(c["num_attention_heads"], c["num_key_value_heads"], head_dim, head_dim, tokens)


def latent_attention(c: Config, d: Device) -> None:
    # In vllm_ascend/patch/worker/patch_deepseek_v2.py, each device has the down projections and latents.
    heads, latent = d.split(c["num_attention_heads"]), c["kv_lora_rank"] + c["qk_rope_head_dim"]
    d.linear(d.hidden, c["q_lora_rank"] + latent)
    d.linear(c["q_lora_rank"], heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"]))
    # vllm_ascend/attention/mla_v1.py absorbs kv_b_proj into two unquantised batched products.
    d.linear(c["kv_lora_rank"], heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), BF16)
    d.linear(heads * c["v_head_dim"], d.hidden)
    d.kv += min(c.get("index_topk", d.context), d.context) * latent * BF16


def deepseek_v3(c: Config, d: Device) -> None:
    # This follows models/deepseek_v2.py. The router is FP32 by vllm_ascend/ops/fused_moe/gate_linear.py.
    for layer in range(c["num_hidden_layers"]):
        latent_attention(c, d)
        if "index_topk" in c:
            # Every device runs the whole indexer, whose key projection is unpacked on loading.
            d.linear(c["q_lora_rank"], c["index_n_heads"] * c["index_head_dim"])
            d.linear(d.hidden, c["index_head_dim"] + c["index_n_heads"], BF16)
            d.index += d.context * c["index_head_dim"] * BF16
        if layer >= c["first_k_dense_replace"] and layer % c["moe_layer_freq"] == 0:
            d.moe(c["n_routed_experts"], c["moe_intermediate_size"], router=FP32)
            d.mlp(c["n_shared_experts"] * c["moe_intermediate_size"])
        else:
            d.mlp(c["intermediate_size"])


def deepseek_v4(c: Config, d: Device) -> None:
    # This follows vllm_ascend/models/deepseek_v4.py. On loading, vllm_ascend/quantization/methods/fp8.py
    # repeats each block's scale until the weights are MXFP8.
    if d.width == FP8:
        d.width = MXFP8
    heads, head_dim, streams = d.split(c["num_attention_heads"]), c["head_dim"], c["hc_mult"]
    for ratio in c["compress_ratios"][: c["num_hidden_layers"]]:
        d.linear(d.hidden, c["q_lora_rank"] + head_dim)
        d.linear(c["q_lora_rank"], heads * head_dim)
        d.linear(heads * head_dim, c["o_lora_rank"])
        d.linear(d.split(c["o_groups"]) * c["o_lora_rank"], d.hidden)
        compressed = d.context // ratio if ratio > 1 else 0
        # A compressor has a value and a gate projection. The source gives a ratio of 4, and no other, an
        # indexer and overlapping windows, which make both projections twice as wide.
        if ratio == 4:
            d.linear(d.hidden, 2 * 2 * (head_dim + c["index_head_dim"]) + c["index_n_heads"], BF16)
            d.linear(c["q_lora_rank"], c["index_n_heads"] * c["index_head_dim"])
            d.index += compressed * c["index_head_dim"] * INT8
            compressed = min(compressed, c["index_topk"])
        elif ratio > 1:
            d.linear(d.hidden, 2 * head_dim, BF16)
        # One cached vector serves as both K and V.
        d.kv += (min(c["sliding_window"], d.context) + compressed) * head_dim * BF16
        experts = MXFP4 if c.get("expert_dtype") == "fp4" else None
        d.moe(c["n_routed_experts"], c["moe_intermediate_size"], router=FP32, width=experts)
        d.mlp(c["n_shared_experts"] * c["moe_intermediate_size"])
        d.linear(streams * d.hidden, 2 * (2 + streams) * streams, FP32)
    d.linear(streams * d.hidden, streams, FP32)


def kimi_k3(c: Config, d: Device) -> None:
    # This follows vllm/models/kimi_k3/ in vLLM 0.36. Only the routed experts are quantised.
    kda, latent, inner = c["linear_attn_config"], c["routed_expert_hidden_size"], c["moe_intermediate_size"]
    heads, head_dim = d.split(kda["num_heads"]), kda["head_dim"]
    padded = max(inner, c.get("min_moe_intermediate_per_partition", 256) * d.ranks)
    for layer in range(c["num_hidden_layers"]):
        if layer + 1 in kda["kda_layers"]:
            # Q, K, V, the output gate, the output and beta are split. The decay's first factor is not.
            d.linear(d.hidden, 5 * heads * head_dim + heads + head_dim)
            d.linear(head_dim, heads * head_dim)
            d.recurrence(heads * head_dim**2, FP32, 3 * heads * head_dim, kda["short_conv_kernel_size"])
        else:
            latent_attention(c, d)
            d.linear(d.hidden, c["mla_use_output_gate"] * d.split(c["num_attention_heads"]) * c["v_head_dim"])
        if layer >= c["first_k_dense_replace"] and layer % c["moe_layer_freq"] == 0:
            d.moe(c["num_experts"], padded, router=BF16, width=MXFP4, outer=latent)
            d.linear(d.hidden, 2 * latent)
            d.mlp(c["num_shared_experts"] * inner)
        else:
            d.mlp(c["intermediate_size"])
    # One row scores the residual blocks before each attention, each MLP and the head.
    d.linear(d.hidden, 2 * c["num_hidden_layers"] + 1)


def llama4(c: Config, d: Device) -> None:
    # This follows models/llama4.py. The interval's default comes from transformers' Llama4TextConfig.
    in_last_chunk = (d.context - 1) % c["attention_chunk_size"] + 1
    for number in range(1, c["num_hidden_layers"] + 1):
        grouped_attention(c, d, in_last_chunk if number % c.get("no_rope_layer_interval", 4) else None)
        if number % c["interleave_moe_layer_step"] == 0:
            d.moe(c["num_local_experts"], c["intermediate_size"], router=BF16)
            d.mlp(c["intermediate_size"])
        else:
            d.mlp(c["intermediate_size_mlp"])


def mimo_v2(c: Config, d: Device) -> None:
    # This follows models/mimo_v2.py, which never reads attention_chunk_size.
    sizes = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    for layer in range(c["num_hidden_layers"]):
        prefix, window = (
            ("swa_", c["sliding_window_size"]) if c["hybrid_layer_pattern"][layer] else ("", None)
        )
        heads, kv_heads, k_dim, v_dim = (c[prefix + size] for size in sizes)
        d.attention(heads, kv_heads, k_dim, v_dim, window)
        if c["moe_layer_freq"][layer]:
            d.moe(c["n_routed_experts"], c["moe_intermediate_size"], router=FP32)
        else:
            d.mlp(c["intermediate_size"])


def minimax_m2(c: Config, d: Device) -> None:
    # This follows models/minimax_m2.py. vllm_ascend/patch/worker/patch_minimax_m2.py unpacks all FP8 weights.
    d.width = BF16
    for _ in range(c["num_hidden_layers"]):
        grouped_attention(c, d)
        d.moe(c["num_local_experts"], c["intermediate_size"], router=FP32)


def minimax_m3(c: Config, d: Device) -> None:
    # This follows vllm_ascend/models/minimax_m3/ on vllm-ascend's main branch.
    sparse = c["sparse_attention_config"]
    block, index_dim = sparse["sparse_block_size"], sparse["sparse_index_dim"]
    # The newest block, which may be partly filled, is always one of the selected blocks.
    selected = (sparse["sparse_topk_blocks"] - 1) * block + (d.context - 1) % block + 1
    # The devices divide the blocks of index keys between them. The first device has the longest run.
    scored = min(d.context, -(-d.context // (block * d.ranks)) * block)
    for layer in range(c["num_hidden_layers"]):
        if sparse["sparse_attention_freq"][layer]:
            grouped_attention(c, d, selected)
            d.linear(d.hidden, (d.split_or_copy(sparse["sparse_num_index_heads"]) + 1) * index_dim)
            d.index += scored * index_dim * BF16
        else:
            grouped_attention(c, d)
        if c["moe_layer_freq"][layer]:
            d.moe(c["num_local_experts"], c["intermediate_size"], router=FP32)
            d.mlp(c["n_shared_experts"] * c["intermediate_size"])
        else:
            d.mlp(c["dense_intermediate_size"])


def nemotron_h(c: Config, d: Device) -> None:
    # This follows models/nemotron_h.py and layers/mamba/mamba_mixer2.py. The state's default type is in
    # models/config.py. No MLP has a gate.
    heads = d.split(c["mamba_num_heads"])
    inner = heads * c["mamba_head_dim"]
    channels = inner + 2 * (1 if c["n_groups"] == 1 else d.split(c["n_groups"])) * c["ssm_state_size"]
    state_width = STATE_WIDTHS[c.get("mamba_ssm_cache_dtype", "float32")]
    for kind in c["hybrid_override_pattern"]:
        if kind == "M":
            d.linear(d.hidden, inner + channels + heads)
            d.linear(inner, d.hidden)
            d.recurrence(inner * c["ssm_state_size"], state_width, channels, c["conv_kernel"])
        elif kind == "*":
            grouped_attention(c, d, c["sliding_window"])
        elif kind == "E":
            d.moe(c["n_routed_experts"], c["moe_intermediate_size"], router=FP32, matrices=2)
            d.mlp(c["n_shared_experts"] * c["moe_shared_expert_intermediate_size"], matrices=2)
        else:
            d.mlp(c["intermediate_size"], matrices=2)


def qwen3(c: Config, d: Device) -> None:
    # This follows models/qwen3.py and models/qwen3_moe.py, whose router is quantised unless it is exempted.
    exempt = c.get("quantization_config", {}).get("modules_to_not_convert", [])
    for layer in range(c["num_hidden_layers"]):
        grouped_attention(c, d)
        if (
            "num_experts" in c
            and layer not in c["mlp_only_layers"]
            and (layer + 1) % c["decoder_sparse_step"] == 0
        ):
            router = FP8 if d.width == FP8 and f"model.layers.{layer}.mlp.gate" not in exempt else BF16
            d.moe(c["num_experts"], c["moe_intermediate_size"], router)
        else:
            d.mlp(c["intermediate_size"])


def qwen3_5(c: Config, d: Device) -> None:
    # This follows models/qwen3_5.py, models/qwen3_next.py and layers/mamba/gdn/qwen_gdn_linear_attn.py.
    value_heads = d.split(c["linear_num_value_heads"])
    values = value_heads * c["linear_value_head_dim"]
    channels = 2 * d.split(c["linear_num_key_heads"]) * c["linear_key_head_dim"] + values
    state_width = STATE_WIDTHS[c.get("mamba_ssm_dtype", "bfloat16")]
    for kind in c["layer_types"]:
        if kind == "linear_attention":
            d.linear(d.hidden, channels + values + 2 * value_heads)
            d.linear(values, d.hidden)
            d.recurrence(
                values * c["linear_key_head_dim"], state_width, channels, c["linear_conv_kernel_dim"]
            )
        else:
            grouped_attention(c, d)
            d.linear(d.hidden, c["attn_output_gate"] * d.split(c["num_attention_heads"]) * c["head_dim"])
        if "num_experts" in c:
            d.moe(c["num_experts"], c["moe_intermediate_size"], router=BF16)
            d.mlp(c["shared_expert_intermediate_size"])
            d.linear(d.hidden, 1, BF16)  # This row gates the shared expert.
        else:
            d.mlp(c["intermediate_size"])


def gemma4(c: Config, d: Device) -> None:
    # This follows models/gemma4.py. With attention_k_eq_v, it loads K's weights a second time as V's, and
    # caches both results because they are normalised and rotated differently.
    kv_heads = c["num_global_key_value_heads" if c["attention_k_eq_v"] else "num_key_value_heads"]
    for kind in c["layer_types"]:
        if kind == "sliding_attention":
            grouped_attention(c, d, c["sliding_window"])
        else:
            d.attention(c["num_attention_heads"], kv_heads, c["global_head_dim"], c["global_head_dim"])
        d.mlp(c["intermediate_size"])
        if c["enable_moe_block"]:
            d.moe(c["num_experts"], c["moe_intermediate_size"], router=BF16)


def gpt_oss(c: Config, d: Device) -> None:
    # This follows models/gpt_oss.py, which gives even layers the window and never reads layer_types.
    for layer in range(c["num_hidden_layers"]):
        grouped_attention(c, d, None if layer % 2 else c["sliding_window"])
        d.moe(c["num_local_experts"], c["intermediate_size"], router=BF16, width=MXFP4)


FAMILIES = {
    "deepseek_v32": deepseek_v3,
    "deepseek_v4": deepseek_v4,
    "gemma4": gemma4,
    "glm_moe_dsa": deepseek_v3,
    "gpt_oss": gpt_oss,
    "kimi_k2": deepseek_v3,
    "kimi_k3": kimi_k3,
    "llama4": llama4,
    "mimo_v2_flash": mimo_v2,
    "minimax_m2": minimax_m2,
    "minimax_m3": minimax_m3,
    "nemotron_h": nemotron_h,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "qwen3_moe": qwen3,
    "qwen3_vl_moe": qwen3,
}


def served_bytes(config: Config, *, requests: int, context: int, tensor_parallel: int = 1) -> ServedBytes:
    """Count one device's reads when each request has `context` tokens, of which one is new.

    Experts are split between the devices like any other MLP. A model type that is not in FAMILIES raises
    KeyError, and a `tensor_parallel` that does not divide a split dimension raises ValueError.
    """
    c = config.get("text_config", config)
    is_fp8 = c.get("quantization_config", {}).get("quant_method") == "fp8"
    d = Device(c["hidden_size"], context, tensor_parallel, FP8 if is_fp8 else BF16)
    FAMILIES[config["model_type"]](c, d)
    d.linear(d.hidden, d.split(c["vocab_size"]), BF16)
    caches = (requests * total for total in (d.kv, d.index, d.state))
    return ServedBytes(int(d.weights + d.experts), int(d.experts), *caches)
