"""One device's operators in a step of a model, in the form that vllm-ascend 0.23 gives them in each phase."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from l2sim.errors import InputError
from l2sim.llms.mixers import Mixer
from l2sim.llms.routing import Routing
from l2sim.llms.serving import Serving
from l2sim.workload import Gemm, ceil_div
from l2sim.workload.attention import MOST_DECODED_TOKENS, Attention
from l2sim.workload.dtypes import DTYPES
from l2sim.workload.layers import Operator, OperatorWork
from l2sim.workload.state import StateUpdate

PAGE_SIZE = 128  # vllm-ascend's
_EXPANDING = "kv_b_proj"
_BEFORE_ATTENTION = ("indexer", "k_up_proj", _EXPANDING, "attention", "v_up_proj")


@dataclass(frozen=True)
class Step:
    """Each request has one of `lengths` new tokens, and `context` tokens in all.

    Without a `context`, a request has only its new tokens. `kv_dtype` replaces the model's type of KV cache.
    """

    serving: Serving
    lengths: tuple[int, ...]
    context: int | None
    kv_dtype: str | None

    def __post_init__(self) -> None:
        for cause, harmless_tokens in self.serving.model.mixers.missing.items():
            if max(self._contexts) > harmless_tokens:
                raise InputError(f"{self.serving.model.name} cannot run as a step: {cause}")

    @property
    def _contexts(self) -> tuple[int, ...]:
        return (self.context,) * len(self.lengths) if self.context else self.lengths

    @property
    def _has_cached_tokens(self) -> bool:
        return self._contexts != self.lengths

    @property
    def _is_decoding(self) -> bool:
        """A few tokens after cached ones are taken for those of speculative decoding."""
        return max(self.lengths) <= (MOST_DECODED_TOKENS if self._has_cached_tokens else 1)

    @property
    def quantised_cache(self) -> str | None:
        """The type of the KV cache, if any layer's is quantised."""
        works = (mixer.work for mixer in self.serving.model.mixers.counts)
        types = (self.kv_dtype or work.kv_dtype for work in works if isinstance(work, Attention))
        return next((dtype for dtype in types if dtype and DTYPES[dtype].bits == 8), None)

    def operators(self, routing: Routing) -> list[Operator]:
        """Return the GEMMs, with each mixer just before the projection that takes its output."""
        counts = Counter[tuple[str, OperatorWork]]()
        for mixer, layers in self.serving.model.mixers.counts.items():
            for name, work in self._launches(mixer):
                counts[name, work] += layers
        shapes = self.serving.shapes(sum(self.lengths), routing)
        # MLA's launches have kv_b_proj in the form that this phase uses.
        gemms = [Operator(shape.name, shape.gemm, shape.count) for shape in shapes]
        listed = [gemm for gemm in gemms if gemm.name.partition("#")[0] != _EXPANDING]
        for names, followers in ((_BEFORE_ATTENTION, ("o_",)), (("state",), ("out_proj", "o_"))):
            place = _first_place(listed, followers)
            listed[place:place] = [operator for name in names for operator in _numbered(name, counts)]
        return listed

    def notes(self) -> Iterator[str]:
        has_mla = any(mixer.expansion for mixer in self.serving.model.mixers.counts)
        if has_mla and self._is_decoding and max(self.lengths) > 1:
            yield (
                f"With up to {MOST_DECODED_TOKENS} new tokens for each request, "
                "the step is taken for speculative decoding."
            )

    def _launches(self, mixer: Mixer) -> Iterator[tuple[str, OperatorWork]]:
        work, devices = mixer.work, 1 if mixer.is_replicated else self.serving.tensor
        heads, key_heads = max(1, work.heads // devices), max(1, work.key_heads // devices)
        if isinstance(work, StateUpdate):
            yield "state", work.replace(heads=heads, key_heads=key_heads, length=self.lengths)
            return
        contexts = tuple(context + mixer.learned_tokens for context in self._contexts)
        if work.indexer and devices > 1 and self._is_decoding:
            # Each device then scores its share of the pages, for all the heads.
            pages = (ceil_div(context, PAGE_SIZE * devices) for context in contexts)
            heads, contexts = work.heads, tuple(min(max(contexts), count * PAGE_SIZE) for count in pages)
        if work.top_k and self._is_decoding:  # The newest block is always selected, and may not be full.
            work = work.replace(top_k=work.top_k - -max(contexts) % work.top_k_block)
        work = work.replace(
            heads=heads,
            kv_heads=key_heads,
            length=_one_or_each(self.lengths),
            kv_length=_one_or_each(contexts),
            batch=len(self.lengths),
            causal=max(self.lengths) > 1,
            layout="tnd",
            kv_dtype=work.kv_dtype if work.indexer else self.kv_dtype or work.kv_dtype,
        )
        if work.indexer:
            yield "indexer", work.replace(page_size=PAGE_SIZE)
        elif mixer.expansion:
            yield from self._latent_launches(work, *mixer.expansion)
        else:
            yield "attention", work.replace(**self._cache(work, mixer.shares_kv))

    def _cache(self, work: Attention, shares_kv: bool = False) -> dict[str, Any]:
        """Return the settings that say where attention finds K and V.

        A whole prefill takes them from the projection. A later chunk of a prefill reads the cache's pages,
        unless they are quantised: it then reads a copy that has been widened to 16 bits.
        """
        if self._is_decoding or work.latent or work.top_k:
            return {"page_size": PAGE_SIZE}
        reads_pages = (self._has_cached_tokens or shares_kv) and work.kv_element_bytes == work.element_bytes
        return {"page_size": PAGE_SIZE if reads_pages else None, "kv_dtype": None}

    def _latent_launches(
        self, work: Attention, plain_dim: int, value_dim: int
    ) -> Iterator[tuple[str, OperatorWork]]:
        """A prefill expands every token's latent to a key and a value for each head.

        Decoding, and attention over selected tokens, work on the latents instead. They multiply the queries
        by the keys' half of kv_b_proj, and the output by the values' half.
        """
        rank, tokens = work.output_dim, sum(self.lengths)
        if self._is_decoding or work.top_k:
            for_each_head: dict[str, Any] = {"m": tokens, "batch": work.heads, "dtype": work.dtype}
            yield "k_up_proj", Gemm(**for_each_head, n=rank, k=plain_dim, b_layout="kn")
            yield "attention", work.replace(**self._cache(work))
            yield "v_up_proj", Gemm(**for_each_head, n=value_dim, k=rank, b_layout="kn")
            return
        width = work.heads * (plain_dim + value_dim)
        yield _EXPANDING, Gemm(m=sum(self._contexts), n=width, k=rank, dtype=work.dtype, b_layout="nk")
        sizes = {"kv_heads": work.heads, "head_dim": plain_dim + work.head_dim - rank, "value_dim": value_dim}
        yield "attention", work.replace(**sizes, latent=False, kv_dtype=None)


def _one_or_each(counts: tuple[int, ...]) -> int | tuple[int, ...]:
    return counts if len(set(counts)) > 1 else counts[0]


def _first_place(operators: list[Operator], prefixes: tuple[str, ...]) -> int:
    """Return the place of the first operator whose name has the first of these prefixes that any has."""
    places = (at for prefix in prefixes for at, own in enumerate(operators) if own.name.startswith(prefix))
    return next(places, 0)


def _numbered(name: str, counts: Counter[tuple[str, OperatorWork]]) -> list[Operator]:
    """Return the operators of this name. If there are several, their names end in #1, #2 and so on."""
    found = [(work, count) for (own, work), count in counts.items() if own == name]
    return [
        Operator(f"{name}#{number}" if len(found) > 1 else name, work, count)
        for number, (work, count) in enumerate(found, 1)
    ]
