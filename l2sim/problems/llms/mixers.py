"""Finds each layer's *mixers*, the operators between its projections: attention, an indexer or a state.

The sizes of attention come from the layer's matrices, and which tokens it sees comes from the config.
Everything here is for the whole model and for one token. `steps` turns that into one device's work in a step.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.problems.attention import Attention
from l2sim.problems.llms.blocks import INDEXER, Block, Matrix
from l2sim.problems.llms.config import Config
from l2sim.problems.llms.declarations import Declaration
from l2sim.problems.llms.layer_kinds import UnknownPattern, local_span, state_of
from l2sim.problems.state import StateUpdate

_COMPRESSOR = "compressor."
# DeepSeek-V4 compresses so many tokens into one entry, in layers with an indexer and in those without.
_SELECTED_COMPRESSION, _HEAVY_COMPRESSION = 4, 128


class Expansion(NamedTuple):
    """The sizes of what MLA's kv_b_proj makes for each head: the key's unrotated part, and the value."""

    plain_dim: int
    value_dim: int


class Mixer(NamedTuple):
    """One operator of a layer that mixes tokens.

    Attributes:
        work: The operator, for one token and all the heads. For MLA it is attention over the latents.
        expansion: For MLA, the sizes that it has in a prefill, which expands the latents to K and V.
        shares_kv: Whether it reads an earlier layer's KV cache, and has no projections for K and V.
        learned_tokens: How many entries of K and V are weights, which stand before every request's tokens.
        is_replicated: Whether every device has all its heads.
    """

    work: Attention | StateUpdate
    expansion: Expansion | None = None
    shares_kv: bool = False
    learned_tokens: int = 0
    is_replicated: bool = False


class Mixers(NamedTuple):
    """The mixers of a whole model.

    Attributes:
        counts: The number of layers that have each mixer.
        missing: Each thing that l2sim could not work out, with the longest context at which it does not
            matter. A step with a longer context is refused, but the model's GEMMs can still be listed.
    """

    counts: Counter[Mixer]
    missing: dict[str, int]


def mixers_of(config: Config, blocks: Iterable[Block], dtype: str, declared: Declaration) -> Mixers:
    """Return the mixers of a model whose activations have this type, from blocks that have their `layer`."""
    by_layer = defaultdict[int, list[Block]](list)
    for block in blocks:
        by_layer[block.layer or 0].append(block)
    # A layer of MLA without an indexer takes the tokens that an earlier one selected, unless the file lists
    # the sparse layers.
    has_indexers = any(block.scope == INDEXER for listed in by_layer.values() for block in listed)
    shares_selections = has_indexers and not (config.has("dsa_layers") or config.has("dsa_config"))
    found = Mixers(Counter(), {})
    for layer, listed in sorted(by_layer.items()):
        try:
            reader = _LayerReader(config.of_layer(layer), listed, dtype, declared, shares_selections, found)
            found.counts.update(list(reader.mixers()))
        except InputError as error:
            # One error is enough to refuse every step, so only the first is kept.
            if 0 not in found.missing.values():
                found.missing[f"in layer {layer}, {error}"] = 0
    return found


class _LayerReader(NamedTuple):
    """Finds the mixers among one layer's blocks. `found` has those of the layers before it."""

    config: Config
    blocks: list[Block]
    dtype: str
    declared: Declaration
    shares_selections: bool
    found: Mixers

    def mixers(self) -> Iterator[Mixer]:
        """Yield the mixers of each block that ends in an output projection."""
        for block in self.blocks:
            by_name = {matrix.name: matrix for matrix in block.matrices}
            if block.scope or not by_name.keys() & {"o_proj", "o_b_proj", "out_proj"}:
                continue
            if state := state_of(self.config, by_name.keys(), self.dtype):
                yield Mixer(state)
            elif "out_proj" not in by_name:
                yield from self._attention(by_name, block.heads or self.config.size("num_attention_heads"))

    def _has(self, scope: str) -> bool:
        return any(block.scope == scope for block in self.blocks)

    def _attention(self, by_name: Mapping[str, Matrix], heads: int) -> Iterator[Mixer]:
        """Yield the attention that has these matrices, after its indexer if it has one."""
        is_latent = "kv_a_proj" in by_name
        if "o_b_proj" in by_name:  # DeepSeek-V4 has one head of K, all of which serves as V too.
            mixer = Mixer(Attention(heads=heads, length=1, head_dim=by_name["kv_a_proj"].n, latent=True))
            visibility = {"window": self.config.size("sliding_window"), **self._compression()}
        else:
            mixer = _latent(by_name, heads) if is_latent else self._grouped(by_name, heads)
            visibility = self._span()
        if self._has(INDEXER):
            yield self._indexer(visibility.get("compression"), is_latent)
        if self._has(INDEXER) or (self.shares_selections and mixer.expansion and not visibility):
            visibility |= self._selection()
        learned_tokens = self.config.count("param_sink_number")
        sinks = learned_tokens if "window" in visibility else 0
        kv_dtype = self.declared.kv_cache.dtype_in(self.config.layer)
        work = mixer.work.replace(**visibility, sinks=sinks, dtype=self.dtype, kv_dtype=kv_dtype)
        yield mixer._replace(work=work, learned_tokens=learned_tokens)

    def _span(self) -> dict[str, int]:
        """Return the layer's window or chunk. If the config leaves it open, record that and assume none."""
        try:
            return local_span(self.config)
        except UnknownPattern as doubt:
            self.found.missing[str(doubt)] = doubt.tokens
            return {}

    def _grouped(self, by_name: Mapping[str, Matrix], heads: int) -> Mixer:
        """Return grouped-query attention, with the sizes that its matrices imply."""
        value_dim, odd = divmod(by_name["o_proj"].k, heads)
        shares_kv = False
        if "k_proj" in by_name:
            keys, values = by_name["k_proj"].n, by_name.get("v_proj", by_name["k_proj"]).n
        elif "qkv_proj" in by_name:
            keys = values = (by_name["qkv_proj"].n - by_name["o_proj"].k) // 2
        else:
            keys, values = self._shared_widths(value_dim)
            shares_kv = True
        kv_heads, rest = divmod(values, max(1, value_dim))
        if odd or rest or kv_heads < 1 or heads % kv_heads or keys % kv_heads:
            raise InputError(f"the sizes of {', '.join(by_name)} do not fit attention with {heads} heads")
        sizes = {"kv_heads": kv_heads, "head_dim": keys // kv_heads, "value_dim": value_dim}
        return Mixer(Attention.from_keys({"heads": heads, "length": 1, **sizes}), shares_kv=shares_kv)

    def _shared_widths(self, value_dim: int) -> tuple[int, int]:
        """Return the widths of K and V in the earlier layer of the same kind, whose cache this one reads."""
        kind = value_dim, self._span().get("window")
        for work, *_ in reversed(self.found.counts):
            if isinstance(work, Attention) and (work.output_dim, work.window) == kind:
                return work.key_heads * work.head_dim, work.key_heads * value_dim
        raise InputError("attention has no k_proj, and no earlier layer of its kind has K and V to share")

    def _compression(self) -> dict[str, int]:
        """Return DeepSeek-V4's `compression` as a setting of Attention, or nothing if the layer has none."""
        if not self._has(_COMPRESSOR):
            return {}
        rates, kind = self.config.section("compress_rates"), self.config.item("layer_types")
        usual = rates.size(kind, _SELECTED_COMPRESSION if self._has(INDEXER) else _HEAVY_COMPRESSION)
        return {"compression": self.config.count("compress_ratios") or usual}

    def _indexer(self, compression: int | None, is_latent: bool) -> Mixer:
        """Return the layer's indexer.

        DeepSeek's indexers, which go with MLA, are whole on every device. MiniMax-M3's has a head for each
        head of K and V, and is split with them.
        """
        indexers = (block for block in self.blocks if block.scope == INDEXER)
        widths = {matrix.name: matrix.n for block in indexers for matrix in block.matrices}
        queries = widths.get("q_b_proj") or widths.get("q_proj", 0)
        heads = widths.get("weights_proj") or queries // widths.get("k_proj", queries + 1)
        if not 0 < heads <= queries or queries % heads:
            raise InputError(f"the sizes of {', '.join(widths)} do not fit an indexer that l2sim knows")
        # vllm-ascend keeps the compressed keys of DeepSeek-V4's indexer in 8 bits.
        dtype = "int8" if compression else self.declared.index_cache.dtype_in(self.config.layer) or self.dtype
        sizes: dict[str, Any] = {"heads": heads, "head_dim": queries // heads, "dtype": dtype}
        work = Attention(**sizes, length=1, indexer=True, compression=compression)
        return Mixer(work, is_replicated=is_latent)

    def _selection(self) -> dict[str, int]:
        """Return how many tokens sparse attention selects, and in what blocks, as settings of Attention."""
        minimax, kimi = map(self.config.section, ("sparse_attention_config", "dsa_config"))
        blocks = minimax.count("sparse_topk_blocks") or self.config.count("index_topk_blocks")
        if not blocks:
            return {"top_k": kimi.size("index_topk", 2048) if kimi.keys else self.config.size("index_topk")}
        block = minimax.count("sparse_block_size") or self.config.size("index_block_size")
        return {"top_k": blocks * block, "top_k_block": block}


def _latent(by_name: Mapping[str, Matrix], heads: int) -> Mixer:
    """Return MLA as attention over its latents, with the sizes that its matrices imply."""
    if "kv_b_proj" not in by_name or by_name["o_proj"].k % heads or by_name["kv_b_proj"].n % heads:
        raise InputError(f"the sizes of {', '.join(by_name)} do not fit latent attention with {heads} heads")
    expanding, value_dim = by_name["kv_b_proj"], by_name["o_proj"].k // heads
    cached = by_name["kv_a_proj"].n
    work = Attention(heads=heads, length=1, head_dim=cached, value_dim=expanding.k, latent=True)
    return Mixer(work, Expansion(expanding.n // heads - value_dim, value_dim))
