"""`Attention`, the problem O = softmax(Q K^T) V, and `AttentionKernel`, which says how it is cut up.

The scores Q K^T are called S, and their softmax is called P. There is no backward pass. visibility.py
explains windows, chunks and sparse attention, and l2sim/program/attention.py turns the problem into transfers
and steps.

A paged KV cache has whole tokens in each page, and no copy crosses a page. The pages are taken to lie in
order in memory, which matters only if L2 has a modulo index.

With `indexer=True`, the launch is the one that selects tokens for sparse attention. It multiplies each head's
query by one head of keys, and adds up the heads' scores. It has no softmax and no V. Its sorting is taken to
cost as much as the fixed part of a step of the softmax.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.text import as_path, located
from l2sim.base.settings.fields import Settings, parse_assignments, setting
from l2sim.base.settings.presets import PresetReader, SourcedSettings, bundled, values_of
from l2sim.base.settings.units import counted
from l2sim.base.settings.values import (
    SWITCH,
    TEXT,
    Kind,
    choice,
    described,
    either,
    integer,
    number,
    optional,
    several,
)
from l2sim.problems.arithmetic import Ints
from l2sim.problems.dtypes import DTYPES, one_of
from l2sim.problems.visibility import Visibility

MAX_BATCH = 2**16
MAX_TOKENS = 2**24
# In vllm-ascend, a request has at most this many tokens in one step of speculative decoding.
MOST_DECODED_TOKENS = 16
_COUNT = integer(1, 4096)
_TOKENS = integer(1, MAX_TOKENS)
_LENGTHS = Kind(f"{_TOKENS.allowed}, or one for each request", either(_TOKENS, several(_TOKENS)).convert)
_DTYPE = one_of(("fp16", "bf16", "fp32", "fp8", "int8"))
_NOT_CHOSEN = {"name", "chosen_by", "stated"}
_ALIASES = {"q_heads": "heads", "s_q": "length", "s_kv": "kv_length", "sliding_window": "window"}
_LAYOUT = described(
    {
        "tnd": "The sequences are packed end to end, and the heads of one token are next to each other.",
        "bsnd": "The sequences form a batch, and the heads of one token are next to each other.",
        "bnsd": "The sequences form a batch, and the tokens of one head are next to each other.",
    }
)
_SPLIT_RULE = described(
    {
        "auto": (
            "Each idle core gets a part. Like a number, this applies only if each sequence has one tile of "
            "queries."
        ),
        "balanced": (
            "Each core gets an equal run of steps, and only the tasks that straddle two runs are cut."
        ),
    }
)


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(Settings):
    """How a kernel cuts attention into work for a core.

    A *task* is one tile of query rows. It walks K and V in *steps*, after each of which the output is
    updated, and it copies and multiplies each step in *blocks*. S, P and the partial O wait in *rings* of
    slots in a workspace. Each field carries its description where it is declared.

    A tile is refused if the scores of `cube_rows` rows and one block do not fit L0C, or if a task's rows of Q
    and one block of K do not fit L1. A tile that passes these checks may still leave a real kernel too little
    room in UB, or for its double buffers. `tune_tiles` allows for both.
    """

    name: str = setting(TEXT, "The kernel's name in reports.", "custom")
    chosen_by: str | None = setting(
        optional(choice("cann")),
        "With `cann`, CANN's own rules choose the kernel and its tile for each call.",
        None,
    )
    stated: tuple[str, ...] = setting(
        several(TEXT),
        "The settings that CANN's rules must leave alone. Any setting that you change is added to this list.",
        (),
    )
    tile_m: int = setting(
        _COUNT,
        "The query rows in a task, which is what one core takes at a time. `--tile 128x512` sets this and "
        "`kv_step`.",
    )
    kv_step: int = setting(
        integer(16, 2**16), "The tokens of K and V in a step. The output is updated after each step."
    )
    kv_block: int = setting(
        integer(16, 4096),
        "The tokens of K or V in a block, which is copied and multiplied at once. It must divide `kv_step`.",
        128,
    )
    cube_rows: int | None = setting(
        optional(_COUNT),
        "The query rows that the cube multiplies at once. With none, it takes all the rows of a task.",
        None,
    )
    lead: int = setting(
        integer(0, 64),
        "The number of bursts by which computing the scores (Q K^T) runs ahead of computing the output (P "
        "V).",
    )
    burst: int = setting(
        integer(1, 64),
        "The number of steps of one of those two products that the cube does before it turns to the other.",
        1,
    )
    slots: int = setting(
        integer(1, 256), "The number of steps whose scores and partial outputs the workspace can hold."
    )
    l1_blocks: int = setting(
        integer(1, 64), "The number of blocks by which the cube's loads may run ahead of its multiplies.", 4
    )
    sum_bytes: int = setting(
        integer(2, 4), "The size in bytes of a score, and of an element of a partial output.", 4
    )
    wide_output: bool = setting(SWITCH, "Whether the output is stored in 32 bits.", False)
    packs_heads: bool = setting(
        SWITCH, "Whether short queries of the heads that share a KV head are packed into one task.", False
    )
    merges_group: bool = setting(
        SWITCH, "Whether every task has all the heads that share a KV head, and fewer tokens of each.", False
    )
    one_token: bool = setting(
        SWITCH, "Whether a task is a single token, for all the heads that share a KV head.", False
    )
    gathers_kv: bool = setting(
        SWITCH, "Whether the vector cores first gather the tokens that sparse attention has selected.", False
    )
    overlaps_tasks: bool = setting(
        SWITCH,
        "Whether a core starts on its next task's scores before it finishes the current task. It cannot "
        "if tasks go to the first free core.",
        False,
    )
    whole_steps: bool = setting(
        SWITCH,
        "Whether a causal task computes and masks the whole of its last step, instead of stopping at the "
        "diagonal.",
        False,
    )
    masks_all_steps: bool = setting(
        SWITCH, "Whether a causal task applies the mask even in steps where it hides nothing.", False
    )
    whole_tiles: bool = setting(
        SWITCH, "Whether the cube computes `tile_m` rows of output even if the task has fewer.", False
    )
    spills_output: bool = setting(
        SWITCH,
        "Whether the running sum of the output goes through L2 between steps, when the partial outputs do.",
        False,
    )
    bypasses_kv: bool = setting(SWITCH, "Whether K and V are read without being kept in L2.", False)
    decode_heads: int = setting(
        integer(1, 16),
        "The number of heads in one task of decoding, if each query head has its own KV head.",
        1,
    )
    diagonal_step: bool = setting(
        SWITCH, "Whether the masked blocks on the diagonal make a separate step.", False
    )
    mask_table: bool = setting(SWITCH, "Whether the causal mask is read from memory.", False)
    kv_splits: int | str = setting(
        either(integer(1, 1024), _SPLIT_RULE),
        "The number of parts into which K and V are cut for flash-decoding. A last pass merges the parts.",
        1,
    )
    layout: str = setting(_LAYOUT, "How Q, K, V and the output are stored.")
    order: str = setting(TEXT, "The order of tasks if `--schedule` gives none.")
    task_cycles: float = setting(
        number(0, 1e6), "The time for which the cube is idle at the start of each task.", 0
    )
    softmax_cycles: float = setting(
        number(0, 1e6), "The fixed time that the vector cores spend on each step, whatever its size.", 0
    )
    mask_cycles: float = setting(number(0, 1e6), "The time added to `softmax_cycles` for a masked step.", 0)
    setup_us: float = setting(
        number(0, 1e6),
        "The time that the kernel takes before its first load, on top of the chip's launch time.",
        0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_step % self.kv_block:
            raise InputError(f"kv_step is {self.kv_step}; it must be a multiple of kv_block, {self.kv_block}")
        if self.slots < (live := (self.lead + 1) * self.burst):
            raise InputError(
                f"slots is {self.slots}; it must be at least {live}, because with this lead and burst "
                f"{live} steps are under way at once"
            )
        self._derive("stated", tuple(sorted({self.lookup(key).key for key in self.stated} - _NOT_CHOSEN)))

    @property
    def by_token(self) -> bool:
        """Whether the heads of one token are next to each other in memory."""
        return self.layout != "bnsd"

    @property
    def tile(self) -> str:
        return f"{self.tile_m}x{self.kv_step}"

    def replace(self, **changes: object) -> "AttentionKernel":
        """Return a copy with these settings changed. `tile="128x512"` sets `tile_m` and `kv_step`."""
        if (tile := changes.pop("tile", None)) is not None:
            if len(sides := str(tile).lower().split("x")) != 2:
                raise InputError(f"tile is {tile!r}; for attention it must be ROWSxTOKENS, such as 128x512")
            changes = {"tile_m": sides[0], "kv_step": sides[1], **changes}
        if self.chosen_by:
            changes = {"stated": (*self.stated, *changes), **changes}
        return super().replace(**changes)


def load_attention_kernel(kernel: object) -> AttentionKernel:
    """Return the kernel for a preset's name, a TOML file's path, or a mapping of settings."""
    if isinstance(kernel, AttentionKernel):
        return kernel
    if isinstance(kernel, Mapping):
        return AttentionKernel.from_keys(kernel)
    if not isinstance(kernel, str | os.PathLike):
        raise InputError(
            f"a kernel for attention must be one of {', '.join(bundled('attention'))}, or a TOML file"
        )
    name = os.fspath(kernel)
    return _kernel_from(name) if name.lower().endswith(".toml") else _preset_kernel(name)


def _kernel_from(name: str) -> AttentionKernel:
    figures = _figures(name)
    with located(name):
        return AttentionKernel.from_keys(values_of(figures))


# Each layer of a model builds an Attention, and so loads a preset. A file is read anew, since it may change.
_preset_kernel = cache(_kernel_from)


def _figures(name: str) -> SourcedSettings:
    if name.lower().endswith(".toml"):
        return _READER.read_file(as_path(name))
    return _preset_figures(name.strip().lower().removesuffix("-isa"))


@cache
def _preset_figures(name: str) -> SourcedSettings:
    if name not in bundled("attention"):
        raise unknown("kernel for attention", name, [*bundled("attention"), "FILE.toml"])
    return _READER.read(bundled("attention")[name], name)


def _extended(inherited: SourcedSettings, of_file: SourcedSettings) -> SourcedSettings:
    """Merge a file's settings into those of the kernel that it extends, and mark them as stated."""
    if "stated" not in inherited:
        return inherited | of_file
    stated = inherited["stated"]
    return inherited | {"stated": stated._replace(value=(*stated.value, *of_file))} | of_file


_READER = PresetReader(AttentionKernel, _figures, _extended)


@dataclass(frozen=True, kw_only=True)
class Attention(Settings):
    """One launch of attention, in prefill or in decoding.

    For example, `Attention(heads=32, kv_heads=8, length=4096, causal=True)` is a prefill, and
    `Attention(heads=32, length=1, kv_length=[900, 4000])` decodes one token for each of two requests. A
    causal mask is aligned with the last token. `window`, `chunk`, `top_k` and `compression` limit what a
    token sees, and each of them makes the attention causal.

    docs/reference/settings.md describes each setting.

    Attributes:
        length: The query tokens of each sequence. A list, here or in `kv_length`, is a batch of sequences of
            unequal length.
        kernel: The kernel that runs it, given as a TOML file or as a preset such as "cann", "catlass", "pto"
            or "tilelang".

    Raises:
        InputError: A setting is missing or out of range, or settings contradict each other, as when
            `kv_heads` does not divide `heads`.
    """

    heads: int = setting(_COUNT, "The number of query heads.")
    kv_heads: int | None = setting(
        optional(_COUNT),
        "The number of KV heads, which must divide `heads`. With none, each query head has its own.",
        None,
    )
    length: int | tuple[int, ...] = setting(
        _LENGTHS,
        "The new (query) tokens of each request, which is 1 in decoding. A list such as `900+77` is a "
        "batch of unequal requests.",
    )
    kv_length: int | tuple[int, ...] | None = setting(
        optional(_LENGTHS),
        "The context of each request: its tokens of K and V, including the new ones. With none, it equals "
        "`length`.",
        None,
    )
    batch: int | None = setting(
        optional(integer(1, MAX_BATCH)), "The number of requests, if they all have the same lengths.", None
    )
    head_dim: int = setting(_COUNT, "The elements in one head of Q or K.", 128)
    value_dim: int | None = setting(
        optional(_COUNT),
        "The elements in one head of V or of the output. With none, it equals `head_dim`.",
        None,
    )
    causal: bool = setting(
        SWITCH,
        "Whether a token sees only itself and earlier tokens. The mask is aligned with the last token.",
        False,
    )
    latent: bool = setting(
        SWITCH,
        "Whether this is MLA in its latent form, with one head of K whose first `value_dim` elements also "
        "serve as V.",
        False,
    )
    page_size: int | None = setting(
        optional(integer(1, 2**16)),
        "The tokens in one page of the KV cache. With none, K and V are not paged.",
        None,
    )
    dtype: str = setting(_DTYPE, "The type of Q, K, V and the output.", "fp16")
    kv_dtype: str | None = setting(
        optional(_DTYPE),
        "The type of a quantised KV cache. The arithmetic stays in `dtype`, and converting the cache is "
        "not timed.",
        None,
    )
    window: int | None = setting(
        optional(_TOKENS),
        "Each token sees only this many of the latest tokens, including itself, as in Gemma and Mistral.",
        None,
    )
    sinks: int = setting(
        integer(0, MAX_TOKENS),
        "Each token also sees this many of the first tokens, beside its `window`, as in StreamingLLM.",
        0,
    )
    chunk: int | None = setting(
        optional(_TOKENS), "Each token sees only its own chunk of this many tokens, as in Llama 4.", None
    )
    top_k: int | None = setting(
        optional(_TOKENS),
        "Each token sees only this many tokens, which an indexer has selected, as in DeepSeek-V3.2.",
        None,
    )
    top_k_block: int = setting(_COUNT, "The number of neighbouring tokens that `top_k` selects together.", 1)
    compression: int | None = setting(
        optional(_COUNT),
        "Each token sees one compressed entry for every so many earlier tokens, beside any `window`, as "
        "in DeepSeek-V4.",
        None,
    )
    indexer: bool = setting(
        SWITCH,
        "Whether this is the launch that scores the context in order to select the `top_k` tokens. It has "
        "one head of K, and no V.",
        False,
    )
    kernel: AttentionKernel = field(default="cann", repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._derive("kernel", load_attention_kernel(self.kernel))
        self._check_batch()
        if self.heads % self.key_heads:
            raise InputError(f"kv_heads is {self.kv_heads}; it must divide heads, {self.heads}")
        self.visibility.check()
        if self.visibility.is_limited and self.lengths.max() > 1:
            self._derive("causal", True)
        if self.indexer and (self.key_heads > 1 or self.latent or self.value_dim or self.top_k):
            raise InputError("indexer is true, so leave out kv_heads, latent, value_dim and top_k")
        if self.latent and (self.key_heads > 1 or self.output_dim > self.head_dim):
            raise InputError("latent is true, so kv_heads must be 1, and value_dim at most head_dim")
        if self.causal and (self.kv_lengths < self.lengths).any():
            raise InputError("causal is true, so kv_length must be at least length")
        block = self.kernel.kv_block
        if self.page_size and block % self.page_size and self.page_size % block:
            raise InputError(
                f"page_size is {self.page_size}; it must divide {block}, which is the kernel's kv_block, "
                "or be a multiple of it"
            )

    def _check_batch(self) -> None:
        counts = {len(listed) for listed in (self.length, self.kv_length) if isinstance(listed, tuple)}
        counts |= {self.batch} if self.batch else set()
        if len(counts) > 1 or not all(0 < count <= MAX_BATCH for count in counts):
            raise InputError(
                f"batch, length and kv_length give {' and '.join(map(str, sorted(counts)))} sequences; "
                f"they must agree on one number, from 1 to {MAX_BATCH:,}"
            )

    @classmethod
    def parse(cls, text: str) -> "Attention":
        """Build an Attention from text such as "heads=32,length=4096,causal=true"."""
        return cls.from_keys(attention_settings(text))

    @classmethod
    def from_keys(cls, values: Mapping[str, object]) -> "Attention":
        of_problem = {_ALIASES.get(key, key): value for key, value in values.items() if key != "kernel"}
        return super().from_keys(of_problem).replace(kernel=values.get("kernel", "cann"))

    def replace(self, **changes: object) -> "Attention":
        """Return a copy with these settings changed. They may include the kernel's, such as `kv_step`."""
        changes = {_ALIASES.get(key, key): value for key, value in changes.items()}
        kernel = load_attention_kernel(changes.pop("kernel", self.kernel))
        of_kernel = {key: changes.pop(key) for key in list(changes) if key in (*kernel.settings(), "tile")}
        kept = {key: getattr(self, key) for key in self.settings()}
        kept |= {self.lookup(key).attribute: value for key, value in changes.items()}
        return Attention(**kept, kernel=kernel.replace(**of_kernel) if of_kernel else kernel)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"kernel": self.kernel.to_dict()}

    @property
    def key_heads(self) -> int:
        """The number of heads of K and V, whether or not `kv_heads` was given."""
        return self.kv_heads or (1 if self.latent or self.indexer else self.heads)

    @property
    def group(self) -> int:
        """The number of heads of Q that share one head of K and V."""
        return self.heads // self.key_heads

    @property
    def output_dim(self) -> int:
        """The elements of a head of O. An indexer's short list of tokens counts as one element."""
        return 1 if self.indexer else self.value_dim or self.head_dim

    @property
    def has_values(self) -> bool:
        """Whether V is a tensor apart from K."""
        return not (self.latent or self.indexer)

    @property
    def visibility(self) -> Visibility:
        return Visibility(*(getattr(self, key) or 0 for key in Visibility._fields))

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].bits // 8

    @property
    def kv_element_bytes(self) -> int:
        return DTYPES[self.kv_dtype or self.dtype].bits // 8

    @property
    def is_kv_quantised(self) -> bool:
        return self.kv_element_bytes != self.element_bytes

    @property
    def output_bytes(self) -> int:
        """The size of one element of O."""
        return 4 if self.kernel.wide_output else self.element_bytes

    @property
    def kv_by_token(self) -> bool:
        """Whether the heads of one token are next to each other in K and V.

        vllm-ascend stores a page that way unless it is quantised, when it keeps each head's tokens together.
        """
        return not self.is_kv_quantised if self.page_size else self.kernel.by_token

    @property
    def key_bytes(self) -> int:
        """The size of one head of one token in K.

        A quantised cache of MLA keeps the rotary part, which follows the latent, in `dtype`.
        """
        rotated = self.head_dim - self.output_dim if self.latent else 0
        return (self.head_dim - rotated) * self.kv_element_bytes + rotated * self.element_bytes

    @property
    def token_bytes(self) -> int:
        """The size of one head of one token in K and V together."""
        return self.key_bytes + self.output_dim * self.kv_element_bytes * self.has_values

    @cached_property
    def lengths(self) -> Ints:
        """The number of query tokens in each sequence."""
        shape = np.broadcast_shapes(self.batch or 1, np.shape(self.length), np.shape(self.kv_length or 0))
        return np.full(shape, self.length, np.int64)

    @cached_property
    def kv_lengths(self) -> Ints:
        """The number of tokens of K and V in each sequence."""
        return np.full_like(self.lengths, self.kv_length or self.length)

    @property
    def compressed_lengths(self) -> Ints:
        """The number of compressed entries in each sequence. They lie before its tokens in K and V."""
        return self.kv_lengths // self.compression if self.compression else np.zeros_like(self.lengths)

    @property
    def entries_read(self) -> Ints:
        """The fewest entries of one head of K and V that each sequence's queries can see between them."""
        return self.visibility.entries_read(self.lengths, self.kv_lengths)

    @property
    def flops(self) -> int:
        """The operations of Q K^T and P V, without those that the mask hides. An indexer has no P V."""
        if self.causal or self.visibility.is_limited:
            pairs_up_to = self.visibility.pairs
            pairs = sum(
                pairs_up_to(kv_length) - pairs_up_to(kv_length - length)
                for length, kv_length in zip(self.lengths.tolist(), self.kv_lengths.tolist(), strict=True)
            )
        else:
            pairs = sum((self.lengths * self.kv_lengths).tolist())
        return 2 * pairs * self.heads * (self.head_dim + self.output_dim * (not self.indexer))

    def distinct_bytes(self) -> dict[str, int]:
        """Return the bytes of Q, K, V and O that the launch touches, counting each byte once."""
        rows, tokens = int(self.lengths.sum()) * self.heads, int(self.entries_read.sum()) * self.key_heads
        return {
            "Q": rows * self.head_dim * self.element_bytes,
            "K": tokens * self.key_bytes,
            "V": tokens * self.output_dim * self.kv_element_bytes * self.has_values,
            "O": rows * self.output_dim * self.output_bytes,
        }

    def __str__(self) -> str:
        """Describe the work in words. Measurements count as one shape if their descriptions are equal."""
        is_cache_narrow = self.kv_dtype not in (None, self.dtype)
        clauses = [
            f"an indexer for {self._requests_in_words()}" if self.indexer else self._requests_in_words(),
            self._heads_in_words() + (" (MLA)" if self.latent else ""),
            f"each token sees {self.visibility}" if self.visibility.is_limited else "",
            f"pages of {counted(self.page_size, 'token')}" if self.page_size else "",
            f"{self.dtype} with the KV cache in {self.kv_dtype}" if is_cache_narrow else self.dtype,
        ]
        return "; ".join(filter(None, clauses))

    def _requests_in_words(self) -> str:
        requests, context = counted(len(self.lengths), "request"), tokens_in_words(self.kv_lengths.tolist())
        if self.lengths.max() == 1:
            return f"{requests} decoding with {context} of context{' (causal)' if self.causal else ''}"
        prefill = f"{requests} in a {'causal ' if self.causal else ''}prefill of "
        prefill += tokens_in_words(self.lengths.tolist())
        return prefill if (self.lengths == self.kv_lengths).all() else f"{prefill} with {context} of context"

    def _heads_in_words(self) -> str:
        if self.group == 1:
            return f"{counted(self.heads, 'head')} of {self.head_dim}"
        shared = "one KV head" if self.key_heads == 1 else f"{self.key_heads} KV heads"
        return f"{self.heads} query heads share {shared} of {self.head_dim}"


def tokens_in_words(lengths: Sequence[int]) -> str:
    """Return the range of some lengths, such as "4,096 tokens" or "77 to 900 tokens"."""
    longest = counted(max(lengths), "token")
    return longest if min(lengths) == max(lengths) else f"{min(lengths):,} to {longest}"


def attention_settings(text: str) -> dict[str, str]:
    """Return the settings in the text of `--attention`, such as "heads=8,length=900+77,causal=true".

    The items of a list may be separated by plus signs or by commas, and are returned with commas.
    """
    pieces = re.split(r",(?=[^,]*=)", text.strip().strip(",")) if text.strip() else []
    settings = {key.lower().replace("-", "_"): value for key, value in parse_assignments(pieces).items()}
    if len({_ALIASES.get(key, key) for key in settings}) < len(pieces):
        raise InputError(f"attention is {text!r}, which gives a setting twice; keep one")
    for key, value in settings.items():
        if re.fullmatch(r"\d{1,3}(,\d{3})+", value):
            one, listed = value.replace(",", ""), value.replace(",", "+")
            raise InputError(f"{key} is {value}, which may be one number or a list; write {one} or {listed}")
    return {
        key: re.sub(r"(?<=\d)\+(?=\d)", ",", value) if key != "kernel" else value
        for key, value in settings.items()
    }
