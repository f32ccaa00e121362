"""One device's attention in a step of a model, read off the shapes of the projections around it."""

from collections import Counter
from collections.abc import Iterator, Mapping

from l2sim.errors import InputError
from l2sim.llms.blocks import INDEXER, Matrix
from l2sim.llms.serving import Serving
from l2sim.workload.attention import Attention

PAGE_SIZE = 128  # vllm-ascend's


def attention_of(serving: Serving, lengths: tuple[int, ...], context: int) -> Counter[Attention]:
    """Each kind, with the number of layers that have it. A request has `context` tokens with its new ones."""
    model, found = serving.model, Counter[Attention]()
    heads = model.heads.get("num_attention_heads", 0)
    for block, layers in model.blocks.items():
        by_name = {matrix.name: matrix for matrix in block.matrices}
        if block.scope == "" and by_name.keys() & {"o_proj", "o_b_proj"}:
            if not (sizes := _sizes(by_name, heads, is_prefill=min(lengths) == context)):
                raise InputError(
                    f"l2sim cannot tell the attention of {model.name} from its weights; "
                    "build Layers from its GEMMs and an Attention of your own"
                )
            own = {"heads": heads // serving.tensor, "kv_heads": max(1, sizes["kv_heads"] // serving.tensor)}
            work = Attention.from_keys(
                {
                    **sizes | own,
                    "length": lengths if len(set(lengths)) > 1 else lengths[0],
                    "batch": len(lengths),
                    "kv_length": context,
                    "causal": max(lengths) > 1,
                    "page_size": None if min(lengths) == context else PAGE_SIZE,
                    "dtype": "fp16" if model.dtype == "fp16" else "bf16",
                }
            )
            found[work.replace(layout="tnd")] += layers  # as vllm-ascend calls it
    return found


def _sizes(by_name: Mapping[str, Matrix], heads: int, is_prefill: bool) -> dict[str, int]:
    """For the whole model; empty if the matrices do not show them."""
    if not heads or "o_proj" not in by_name or by_name["o_proj"].k % heads:
        return {}
    value_dim = by_name["o_proj"].k // heads
    if "kv_b_proj" in by_name and "kv_a_proj" in by_name:
        # MLA is expanded to a head each for a prefill, and otherwise works on the cached latent.
        expansion, cached = by_name["kv_b_proj"], by_name["kv_a_proj"].n
        if is_prefill:
            head_dim = expansion.n // heads - value_dim + cached - expansion.k
            return {"kv_heads": heads, "head_dim": head_dim, "value_dim": value_dim}
        return {"kv_heads": 1, "head_dim": cached, "value_dim": expansion.k, "latent": True}
    if "k_proj" in by_name:
        keys, values = by_name["k_proj"].n, by_name.get("v_proj", by_name["k_proj"]).n
    elif "qkv_proj" in by_name:
        keys = values = (by_name["qkv_proj"].n - by_name["o_proj"].k) // 2
    else:
        return {}
    kv_heads, rest = divmod(values, value_dim)
    if rest or kv_heads < 1 or heads % kv_heads or keys % kv_heads:
        return {}
    return {"kv_heads": kv_heads, "head_dim": keys // kv_heads, "value_dim": value_dim}


def notes_on_attention(serving: Serving, context: int) -> Iterator[str]:
    model = serving.model
    if 0 < model.window < context:
        yield f"Some layers may see only the last {model.window:,} tokens. Here all see the whole context."
    if any(block.scope == INDEXER for block in model.blocks):
        yield "The model's attention is sparse. Here it sees the whole context, and the indexer is not run."
    if any(matrix.name == "out_proj" for block in model.blocks for matrix in block.matrices):
        yield "Of the layers with linear attention or a state space, only the projections are timed."
