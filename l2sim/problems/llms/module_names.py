"""Matches the module names in a declaration of quantisation to a model's matrices.

A declaration may exempt "model.layers.3.mlp.down_proj", or everything that matches "re:.*self_attn". Without
a checkpoint there are no stored names to compare those with, so `paths_of` lists the names that a matrix
could have. A `NameList` then finds the entry that fits one of them.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.problems.llms.blocks import EXPERTS, INDEXER, SHARED, Block, Matrix
from l2sim.problems.llms.config import Config

# One of these comes before a layer's number. The tools and vLLM each nest a multimodal model differently.
_WRAPPED = (
    "model.language_model.layers.",
    "language_model.model.layers.",
    "thinker.model.layers.",
    "model.layers.",
)
_ANY_WRAPPING = re.compile("|".join(map(re.escape, _WRAPPED)))
# An entry with one of these words seems to name a weight,
_WEIGHT_WORDS = re.compile("proj|attn|mlp|expert|mixer|feed_forward")
# unless it has one of these. They mark what is no GEMM of the language model, or is never quantised anyway.
_NO_GEMM = re.compile(
    r"norm|bias|conv|vis|audio|projector|mtp|embed|_log|scale|router|gate\W*$|indexers_proj", re.I
)
_LAYER_NUMBER = re.compile(r"layers\\?\.(\d+)")
# These are a projection's other names. One such as qkv_proj names the GEMM into which vLLM fuses it.
_SPELLINGS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
    **dict.fromkeys(("gate_proj", "up_proj"), ("gate_up_proj",)),
    "kv_a_proj": ("kv_a_proj_with_mqa",),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "router": ("gate",),
    "fc1_latent_proj": ("routed_expert_down_proj",),
    "fc2_latent_proj": ("routed_expert_up_proj",),
}
_SHARED_HOLDERS = ("shared_experts.", "shared_expert.", "shared_mlp.")
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_DEEPSEEK = {
    "q_a_proj": "wq_a",
    "q_b_proj": "wq_b",
    "kv_a_proj": "wkv",
    "k_proj": "wk",
    "gate_proj": "wgate",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
}


class Module(NamedTuple):
    """A linear layer, or one projection of all of a layer's experts. `paths` are the names it may go by.

    `is_spared` says that the serving code keeps it in 16 bits when it quantises the rest.
    """

    paths: tuple[str, ...]
    is_expert: bool
    is_spared: bool = False

    @property
    def is_head(self) -> bool:
        return self.paths[0].endswith("lm_head")


class _Parents(NamedTuple):
    """The names that a family gives its list of layers, and the modules that hold each layer's weights."""

    layers: tuple[str, ...] = ("model.layers.",)
    attention: tuple[str, ...] = ("self_attn.",)
    recurrent: tuple[str, ...] = ("linear_attn.",)
    mlp: tuple[str, ...] = ("mlp.",)
    moe: tuple[str, ...] = ("mlp.",)


_MIXER = ("mixer.",)
# A model whose `model_type` begins with one of these words has unusual names for those modules.
_FAMILIES = {
    ("mixtral", "minimax", "kimi_linear"): _Parents(moe=("block_sparse_moe.", "mlp.")),
    ("llama4",): _Parents(mlp=("feed_forward.",), moe=("feed_forward.",)),
    ("gemma4",): _Parents(moe=("", "moe.")),
    ("nemotron_h",): _Parents(("backbone.layers.", "model.layers."), _MIXER, _MIXER, _MIXER, _MIXER),
    ("deepseek_v4",): _Parents(("model.layers.", "layers."), ("self_attn.", "attn."), moe=("mlp.", "ffn.")),
}


def paths_of(matrix: Matrix, block: Block, config: Config) -> tuple[str, ...]:
    """Return the names that a checkpoint of this model may have for a matrix. The usual one is first."""
    if block.layer is None:
        wrappers = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
        return tuple(wrapper + matrix.name for wrapper in wrappers)
    kind = next(iter(config.model_types()), "").lower()
    parents = next((found for kinds, found in _FAMILIES.items() if kind.startswith(kinds)), _Parents())
    starts = dict.fromkeys(parents.layers + (_WRAPPED if config.inner else ()))
    within = list(_within_layer(matrix.name, block, parents))
    return tuple(f"{start}{block.layer}.{rest}" for start in starts for rest in within)


def _within_layer(name: str, block: Block, parents: _Parents) -> Iterator[str]:
    """Yield the paths that a matrix of this block may have within its layer, such as "mlp.up_proj"."""
    leaves = [name, *_SPELLINGS.get(name, ())]
    names = {matrix.name for matrix in block.matrices}
    if block.scope in (EXPERTS, SHARED):
        leaves += [_NUMBERED[name]] if name in _NUMBERED else []
        # Experts are stored one by one or as a stack, and vLLM has one module for all their projections.
        inner = ("experts.0.", EXPERTS) if block.scope == EXPERTS else _SHARED_HOLDERS
        holders = [moe + holder for moe in parents.moe for holder in inner]
    elif block.scope or names & {"o_proj", "o_b_proj"}:
        is_deepseeks = block.scope or "o_b_proj" in names
        leaves += [_DEEPSEEK[name]] if is_deepseeks and name in _DEEPSEEK else []
        holders = [attention + block.scope for attention in parents.attention]
    elif names & {"router", "shared_expert_gate"}:
        holders = list(parents.moe)
    elif "out_proj" in names:
        holders = list(parents.recurrent)
    else:
        holders = list(parents.mlp) if "down_proj" in names else [""]
    yield from (holder + leaf for holder in holders for leaf in leaves)
    if block.scope == EXPERTS:
        yield from (f"{moe}experts" for moe in parents.moe)
    elif block.scope == INDEXER:  # MiniMax keeps its indexer's projections beside those of attention.
        yield from (f"{attention}index_{name}" for attention in parents.attention)


def stored_module(path: str) -> Module:
    """Return the module that a checkpoint stores under this path."""
    start = _ANY_WRAPPING.match(path)
    others = (wrapping + path[start.end() :] for wrapping in _WRAPPED) if start else ()
    return Module(tuple(dict.fromkeys((path, *others))), is_expert=bool(re.search(r"\bexperts\.", path)))


def regex(pattern: str) -> re.Pattern[str]:
    """Compile a pattern from a model's files, or raise InputError."""
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{pattern!r} is not a regular expression ({error})") from None


def prefixed_regex(entry: str) -> str | None:
    """Read an entry as compressed-tensors does: only "re:" begins a pattern."""
    return entry.removeprefix("re:") if entry.startswith("re:") else None


def bare_regex(entry: str) -> str | None:
    """Read an entry as transformers does: any may be a pattern, which matches up to a dot or the end."""
    if entry.startswith(("re:", "*")):
        return prefixed_regex(entry) or wildcard(entry)
    return rf"(?:{entry})(?:(?<=\.)|(?=\.|$))" if re.search(r"[*+?\\(\[|^$]", entry) else None


def wildcard(entry: str) -> str | None:
    """Read an entry as ModelOpt does: * stands for any text."""
    return fnmatch.translate(entry) if re.search(r"[*?\[]", entry) else None


class NameList:
    """A list of names and patterns that pick modules. It remembers which entries have matched any.

    `pattern_of` gives an entry's regular expression, or None if the entry is a plain name. With `whole`, a
    plain name must be a module's whole path. Otherwise it may be any run of the path's dotted parts, so
    "mlp.gate" matches "model.layers.0.mlp.gate" but not "model.layers.0.mlp.gate_proj".
    """

    def __init__(self, entries: Iterable[str], pattern_of: Callable[[str], str | None], whole: bool = False):
        patterns = {entry: pattern_of(entry) for entry in entries}
        self._patterns = {entry: regex(text) for entry, text in sorted(patterns.items()) if text is not None}
        self._plain = {entry.strip("."): entry for entry, text in patterns.items() if text is None}
        self._whole = whole
        self._unused = dict.fromkeys(patterns)

    def find(self, module: Module) -> str | None:
        """Return the entry that names the module. A plain name comes before a pattern."""
        names = module.paths if self._whole else [run for path in module.paths for run in _runs(path)]
        found = [self._plain[name] for name in names if name in self._plain]
        found += [entry for entry, pattern in self._patterns.items() if any(map(pattern.match, module.paths))]
        for entry in found:
            self._unused.pop(entry, None)
        return next(iter(found), None)

    def unused(self, layers: int) -> Iterator[str]:
        """Yield the entries that seem to name a GEMM's weight in one of the `layers`, but matched none."""
        for entry in self._unused:
            number = _LAYER_NUMBER.search(entry)
            is_elsewhere = (number and float(number[1]) >= layers) or re.search(r"experts\.[1-9]", entry)
            if _WEIGHT_WORDS.search(entry) and not _NO_GEMM.search(entry) and not is_elsewhere:
                yield entry


def _runs(path: str) -> Iterator[str]:
    """Yield each run of a path's consecutive parts, the longest first."""
    parts = path.split(".")
    for length in range(len(parts), 0, -1):
        yield from (".".join(parts[start : start + length]) for start in range(len(parts) - length + 1))
