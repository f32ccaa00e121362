"""`Attention`, the problem O = softmax(Q K^T) V, and `AttentionKernel`, which says how it is cut up.

The scores Q K^T are called S, and their softmax is called P. docs/attention.md explains each setting.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.text import as_path, located
from l2sim.base.settings.fields import Settings, parse_assignments, setting
from l2sim.base.settings.presets import PresetReader, SourcedSettings, bundled, values_of
from l2sim.base.settings.values import SWITCH, TEXT, Kind, choice, either, integer, number, optional, several
from l2sim.problems.arithmetic import Ints
from l2sim.problems.dtypes import DTYPES, one_of
from l2sim.problems.visibility import Visibility

MAX_BATCH = 2**16
MAX_TOKENS = 2**24
# In vllm-ascend, a request has at most this many tokens in one step of speculative decoding.
MOST_DECODED_TOKENS = 16
_COUNT = integer(1, 4096)
_TOKENS = integer(1, MAX_TOKENS)
_LENGTHS = Kind(f"{_TOKENS.allowed}, or one for each sequence", either(_TOKENS, several(_TOKENS)).convert)
_DTYPE = one_of(("fp16", "bf16", "fp32", "fp8", "int8"))
_NOT_CHOSEN = {"name", "chosen_by", "stated"}
_ALIASES = {"q_heads": "heads", "s_q": "length", "s_kv": "kv_length", "sliding_window": "window"}


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(Settings):
    """How a kernel cuts attention into work for a core.

    A *task* is one tile of query rows. It walks K and V in *steps*, after each of which the output is
    updated, and it copies and multiplies each step in *blocks*. S, P and the partial O wait in *rings* of
    slots in a workspace. Each field carries its description where it is declared.
    """

    name: str = setting(TEXT, "name in reports", "custom")
    chosen_by: str | None = setting(optional(choice("cann")), "who chooses the settings for each call", None)
    stated: tuple[str, ...] = setting(several(TEXT), "the settings that `chosen_by` must leave alone", ())
    tile_m: int = setting(_COUNT, "query rows of a task")
    kv_step: int = setting(integer(16, 2**16), "tokens between two updates of the output")
    kv_block: int = setting(integer(16, 4096), "tokens of one copy and one multiply", 128)
    cube_rows: int | None = setting(optional(_COUNT), "query rows of one multiply, if not all", None)
    lead: int = setting(integer(0, 64), "bursts by which Q K^T runs ahead of P V")
    burst: int = setting(integer(1, 64), "steps of one product before the cube turns to the other", 1)
    slots: int = setting(integer(1, 256), "steps that each ring of the workspace holds")
    l1_blocks: int = setting(integer(1, 64), "blocks by which the cube's loads may run ahead", 4)
    sum_bytes: int = setting(integer(2, 4), "size of an element of S and of a partial O", 4)
    wide_output: bool = setting(SWITCH, "O is stored in 32 bits", False)
    packs_heads: bool = setting(SWITCH, "short queries of heads that share K and V make one task", False)
    merges_group: bool = setting(
        SWITCH, "a task has all the heads that share K and V, and fewer tokens", False
    )
    one_token: bool = setting(SWITCH, "a task is one token of the heads that share K and V", False)
    gathers_kv: bool = setting(SWITCH, "the vector cores copy selected tokens together for the cube", False)
    overlaps_tasks: bool = setting(SWITCH, "Q K^T runs ahead into the core's next task", False)
    whole_steps: bool = setting(SWITCH, "a causal task masks its last step, and does not shorten it", False)
    masks_all_steps: bool = setting(SWITCH, "a causal task masks even the steps that hide nothing", False)
    whole_tiles: bool = setting(SWITCH, "P V makes `tile_m` rows, however few the task has", False)
    spills_output: bool = setting(SWITCH, "the running sum of O goes through L2 between steps", False)
    bypasses_kv: bool = setting(SWITCH, "K and V are read without being cached in L2", False)
    decode_heads: int = setting(integer(1, 16), "heads in a task of decoding, if each has its own K and V", 1)
    diagonal_step: bool = setting(SWITCH, "masked blocks are a step of their own", False)
    mask_table: bool = setting(SWITCH, "the causal mask is read from memory", False)
    kv_splits: int | str = setting(
        either(integer(1, 1024), choice("auto", "balanced")), "parts into which K and V are cut", 1
    )
    layout: str = setting(choice("tnd", "bsnd", "bnsd"), "a token's heads adjoin, or in bnsd a head's tokens")
    order: str = setting(TEXT, "the schedule that runs if none is given")
    task_cycles: float = setting(number(0, 1e6), "time that the cube idles at the start of a task", 0)
    softmax_cycles: float = setting(number(0, 1e6), "the vector cores' fixed time for each step", 0)
    mask_cycles: float = setting(number(0, 1e6), "added to `softmax_cycles` if the step is masked", 0)
    setup_us: float = setting(number(0, 1e6), "time that the device takes before the first load", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_step % self.kv_block:
            raise InputError(f"kv_step is {self.kv_step}; it must be a multiple of kv_block, {self.kv_block}")
        if self.slots < (live := (self.lead + 1) * self.burst):
            raise InputError(f"slots is {self.slots}; with this lead and burst, {live} steps are under way")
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

    Each setting carries its description where it is declared below.

    Attributes:
        length: The query tokens of each sequence. A list, here or in `kv_length`, is a batch of sequences of
            unequal length.
        kernel: The kernel that runs it, given as a TOML file or as a preset such as "cann", "catlass", "pto"
            or "tilelang".

    Raises:
        InputError: A setting is missing or out of range, or settings contradict each other, as when
            `kv_heads` does not divide `heads`.
    """

    heads: int = setting(_COUNT, "heads of Q")
    kv_heads: int | None = setting(optional(_COUNT), "heads of K and V, if fewer", None)
    length: int | tuple[int, ...] = setting(_LENGTHS, "query tokens of a sequence")
    kv_length: int | tuple[int, ...] | None = setting(
        optional(_LENGTHS), "a sequence's tokens of K and V, if more", None
    )
    batch: int | None = setting(
        optional(integer(1, MAX_BATCH)), "sequences, if all have the one length", None
    )
    head_dim: int = setting(_COUNT, "elements of a head of Q and K", 128)
    value_dim: int | None = setting(
        optional(_COUNT), "elements of a head of V and O, if not `head_dim`", None
    )
    causal: bool = setting(SWITCH, "a token sees no later one", False)
    latent: bool = setting(SWITCH, "MLA: one head of K, whose first `value_dim` elements are V", False)
    page_size: int | None = setting(optional(integer(1, 2**16)), "tokens in a page of K and V", None)
    dtype: str = setting(_DTYPE, "type of Q, K, V, P and O", "fp16")
    kv_dtype: str | None = setting(optional(_DTYPE), "type of K and V in memory, if they are quantised", None)
    window: int | None = setting(optional(_TOKENS), "a token sees only this many, ending with itself", None)
    sinks: int = setting(integer(0, MAX_TOKENS), "first tokens that a token sees beside its window", 0)
    chunk: int | None = setting(optional(_TOKENS), "a token sees only its own chunk of this many", None)
    top_k: int | None = setting(optional(_TOKENS), "a token sees only this many selected ones", None)
    top_k_block: int = setting(_COUNT, "neighbouring tokens that are selected together", 1)
    compression: int | None = setting(optional(_COUNT), "tokens that one entry of K and V stands for", None)
    indexer: bool = setting(SWITCH, "only score one head of K, to select tokens; there is no V", False)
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
            raise InputError(f"page_size is {self.page_size}; it must divide {block}, or be a multiple of it")

    def _check_batch(self) -> None:
        counts = {len(listed) for listed in (self.length, self.kv_length) if isinstance(listed, tuple)}
        counts |= {self.batch} if self.batch else set()
        if len(counts) > 1 or not all(0 < count <= MAX_BATCH for count in counts):
            raise InputError(
                f"batch, length and kv_length give {' and '.join(map(str, sorted(counts)))} sequences; "
                f"they must agree, on 1 to {MAX_BATCH:,}"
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
        def span(lengths: Ints) -> str:
            return "-".join(map(str, sorted({lengths.min(), lengths.max()})))

        kind = "indexer" if self.indexer else "latent attention" if self.latent else "attention"
        shared = f" on {self.key_heads}" if self.group > 1 else ""
        batch = f"{len(self.lengths)} x " if len(self.lengths) > 1 else ""
        cached = "" if (self.lengths == self.kv_lengths).all() else f" of {span(self.kv_lengths)}"
        paged = f", pages of {self.page_size}" if self.page_size else ""
        limited = f", {self.visibility}" if self.visibility.is_limited else ""
        quantised = f" with K and V in {self.kv_dtype}" if self.kv_dtype not in (None, self.dtype) else ""
        return (
            f"{'causal ' if self.causal else ''}{kind}, {self.heads} heads{shared} x {self.head_dim}, "
            f"{batch}{span(self.lengths)} tokens{cached}{limited}{paged}, {self.dtype}{quantised}"
        )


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
