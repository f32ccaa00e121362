"""Gives each matrix its quantisation scheme, from what the model declares and from how it is stored.

A scheme is a name such as "W8A8". `serving.SCHEMES` says which GEMM each scheme runs as.

With a checkpoint, a module's tensors give the type of its weights, and the declaration gives the type of its
activations. Without one, the declaration is matched against the names that the family's checkpoints use.
These weights then stay unquantised:

- The router, `shared_expert_gate` and the head, because vLLM builds most models' gates unquantised. A head is
  quantised only if the declaration names it.
- `kv_b_proj`, because vllm-ascend's mla_v1.py accepts no quantised one.
- `weights_proj` and `k_proj` of DeepSeek's indexer, which vLLM's deepseek_v2.py fuses into one 16-bit GEMM.
- DeepSeek-V4's compressors and `hc_fn`, which vllm-ascend's deepseek_v4.py builds unquantised for the 950.
- Kimi-K3's projections around its latent experts, which vLLM 0.36 does not load quantised.

A scheme that the user names spares the same weights, except for Kimi-K3's. ModelSlim's description can
quantise any of them, except for the indexer's fused GEMM and those that are served in fp32.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from l2sim.base.errors import InputError
from l2sim.problems.llms.blocks import EXPERTS, Block, Matrix
from l2sim.problems.llms.config import MAX_LAYERS, Config
from l2sim.problems.llms.declarations import BLOCK_FP8, DEEPSEEK_FP8, Declaration, Precision, read_declaration
from l2sim.problems.llms.families import family_of
from l2sim.problems.llms.module_names import Module, paths_of, stored_module

_SCHEME_NAMES = {
    Precision("int8", "int8"): "W8A8",
    Precision("int8"): "W8A16",
    Precision("int4", "int8"): "W4A8",
    Precision("int4"): "W4A16",
    Precision("int4", "int4"): "W4A4",
    Precision("fp8", "fp8"): "FP8",
    Precision(BLOCK_FP8, "fp8"): "FP8_BLOCK",
    Precision(DEEPSEEK_FP8, "fp8"): "FP8_DS",
    Precision("fp8"): "W8A16_FP8",
    Precision("mxfp8"): "W8A16_FP8",
    Precision("mxfp8", "fp8"): "MXFP8",
    Precision("mxfp4", "fp4"): "MXFP4",
    Precision("mxfp4", "fp8"): "W4A8_MXFP4",
    Precision("mxfp4"): "W4A16_MXFP4",
}
# A module whose precision has no scheme is marked with this one, just to show that it is quantised. The model
# is then refused unless the user names a scheme, which replaces the mark.
_PLACEHOLDER = "W8A8"
_SPARED = ("router", "shared_expert_gate", "lm_head", "kv_b_proj", "weights_proj", "hc_fn")
_MOST_NAMED = 3  # A note gives so many examples of names that match no module.


def is_spared(matrix: Matrix, block: Block) -> bool:
    """Return whether vllm-ascend keeps this weight in 16 bits when it quantises the rest of a model."""
    return matrix.name in _SPARED or "compressor" in block.scope


class Quantisation:
    """The quantisation of one model. `folder` is where its side files are, or None if they do not count.

    A declaration that l2sim cannot follow raises no error here, because the user may override it. `refusal`
    keeps the first such cause, for `Serving` to raise. Doubts are added to `notes`.
    """

    def __init__(self, config: Config, folder: Path | None, notes: list[str]) -> None:
        self._config, self._notes = config, notes
        self.refusal: str | None = None
        self.declared = Declaration()
        with self._keeping_refusal():
            self.declared = read_declaration(config, folder)
        notes += self.declared.notes

    @property
    def _is_declared(self) -> bool:
        return type(self.declared) is not Declaration

    def _refuse(self, cause: str) -> None:
        self.refusal = self.refusal or cause

    @contextmanager
    def _keeping_refusal(self) -> Iterator[None]:
        """Keep an InputError from the block as the refusal, and go on after the block."""
        try:
            yield
        except InputError as error:
            self._refuse(str(error))

    def applied_to(self, blocks: Iterable[Block]) -> list[Block]:
        """Return a config's blocks with the declared scheme of each matrix."""
        if not self._is_declared:
            return list(blocks)
        marked = [
            block._replace(matrices=tuple(self._marked(matrix, block) for matrix in block.matrices))
            for block in blocks
        ]
        schemes = {matrix.stored for block in marked for matrix in block.matrices}
        if self.declared.usual and schemes.isdisjoint(_SCHEME_NAMES.values()):
            self._refuse("it applies to no module of the model; check the names that it lists")
        layers = self._config.count("num_hidden_layers") or MAX_LAYERS
        if unused := [entry for listed in self.declared.name_lists for entry in listed.unused(layers)]:
            self._notes.append(
                "The quantisation names modules that l2sim does not find in this model, such as "
                f"{', '.join(unused[:_MOST_NAMED])}. Give the checkpoint's folder to be sure."
            )
        elif not family_of(self._config):
            self._notes.append(
                "The quantisation is applied as if the modules had their usual names. "
                "Give the checkpoint's folder to be sure."
            )
        return marked

    def _marked(self, matrix: Matrix, block: Block) -> Matrix:
        # vLLM quantises the projections around latent experts in Nemotron, but not in Kimi.
        is_kimis = matrix.name.endswith("latent_proj") and "kimi_linear" in self._config.model_types()
        paths = paths_of(matrix, block, self._config)
        with self._keeping_refusal():
            module = Module(paths, block.scope == EXPERTS, is_spared(matrix, block) or is_kimis)
            if precision := self.declared.precision_of(module):
                return matrix._replace(stored=self._scheme(paths[0], precision))
        return matrix

    def stated_for(self, path: str) -> Precision | None:
        """Return what is declared for a module that the checkpoint stores quantised."""
        with self._keeping_refusal():
            stated = self.declared.precision_of(stored_module(path)) or self.declared.usual
            if self._is_declared and not stated:
                raise InputError(f"{path} is stored quantised, but no scheme is declared for it")
            return stated
        return None

    def scheme_of(self, path: str, weights: str, stated: Precision | None) -> str:
        """Return the scheme of a module that is stored with this type of weights.

        Only the declaration shows the type of the activations. If there is none, integers of other than 8
        bits are taken to have 16-bit activations, and other weights to have activations as narrow as they
        are.
        """
        if stated:
            return self._scheme(path, Precision(weights, stated.activations))
        if weights.startswith("int") and weights != "int8":
            return self._scheme(path, Precision(weights))
        note = "No file declares the quantisation, so activations are assumed to have the weights' type."
        if not self._is_declared and not self.refusal and note not in self._notes:
            self._notes.append(note)
        return self._scheme(path, Precision(weights, weights.removeprefix("mx").removeprefix("nv")))

    def _scheme(self, path: str, precision: Precision) -> str:
        if precision not in _SCHEME_NAMES:
            self._refuse(
                f"{path} has {precision.weights} weights and {precision.activations or '16-bit'} "
                "activations, for which vllm-ascend has no GEMM"
            )
        return _SCHEME_NAMES.get(precision, _PLACEHOLDER)
