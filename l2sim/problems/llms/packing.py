"""Works out the true shape and type of a quantised weight, which each tool packs in its own way.

For example, GPTQ stores a 4-bit weight with N=96 and K=64 as 32-bit words of shape [8, 96]. The header of
that one tensor does not show this, but the module's other tensors and the model's declaration do.
"""

from collections.abc import Mapping
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.problems.dtypes import MX_BLOCK
from l2sim.problems.llms.declarations import (
    BLOCK_FP8,
    DEEPSEEK_FP8,
    Declaration,
    Integers,
    ModelSlim,
    Precision,
)
from l2sim.problems.llms.quantisation import Quantisation
from l2sim.problems.llms.tensors import Weight

_FLOATS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
_SCALES = (".weight_scale", ".weight_scale_inv", ".scale", ".scales", "_scales", "_scale")
_FP4_BY_BLOCK = {MX_BLOCK: "mxfp4", 16: "nvfp4"}  # The keys are the weights that share one scale.
_WORD_BITS = 32


class Header(NamedTuple):
    """A tensor's entry in a safetensors header. `dtype` is in that format's spelling, such as "BF16"."""

    dtype: str
    shape: tuple[int, ...]


class _Unpacked(NamedTuple):
    """A weight's type, as in `Precision.weights`, and its true sides."""

    weights: str
    n: int
    k: int


def unknown_packing(name: str, header: Header) -> InputError:
    return InputError(
        f"{name} is stored as {header.dtype} {list(header.shape)}, in a way that l2sim does not know; "
        "give the config.json, and --quantisation"
    )


def unpacked(module: str, name: str, headers: Mapping[str, Header], quantisation: Quantisation) -> Weight:
    """Return the weight in the tensor `name`. The module's other tensors show how it is packed."""
    dtype, shape = headers[name]
    if name.endswith("_blocks"):  # gpt-oss has K in blocks, along two axes.
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if not 2 <= len(shape) <= 3 or not all(shape):
        raise InputError(f"{name} has the shape {list(shape)}, which is no matrix or stack of them")
    if dtype in _FLOATS:
        return Weight(module, shape, _FLOATS[dtype])
    stated = quantisation.stated_for(module)
    scale = next((headers[module + end] for end in _SCALES if module + end in headers), Header("", ()))
    if name.endswith("qweight") and dtype == "I32":
        found = _from_qweight(module, shape, scale, headers, quantisation.declared, stated)
    else:
        found = _from_rows(Header(dtype, shape), scale, quantisation.declared, stated)
    if not found:
        raise unknown_packing(name, headers[name])
    scheme = quantisation.scheme_of(module, found.weights, stated)
    return Weight(module, (*shape[:-2], found.n, found.k), scheme)


def _from_rows(
    weight: Header, scale: Header, declared: Declaration, stated: Precision | None
) -> _Unpacked | None:
    """Unpack a tensor that is stored N x K, perhaps with several weights to an element along one side.

    `stated` is the precision that is declared for the module. Return None if the packing is not known.
    """
    *stack, n, k = weight.shape
    stated_type = stated.weights if stated else ""
    # The MX formats and NVFP4 have a scale of one byte for each block along K.
    blocks = scale.shape[-1] if scale.shape and scale.dtype in ("U8", "F8_E8M0", "F8_E4M3") else 0
    if weight.dtype.startswith("F8"):
        kind = stated_type if stated_type in ("mxfp8", BLOCK_FP8, DEEPSEEK_FP8) else "fp8"
        return _Unpacked("mxfp8" if blocks * MX_BLOCK == k else kind, n, k)
    if weight.dtype in ("F4", "U8", "I8"):
        depth = k if weight.dtype == "F4" else 2 * k
        by_scales = next((kind for size, kind in _FP4_BY_BLOCK.items() if blocks * size == depth), "")
        if by_scales or stated_type.endswith("fp4") or weight.dtype == "F4":
            return _Unpacked(by_scales or (stated_type if stated_type.endswith("fp4") else "mxfp4"), n, depth)
    if weight.dtype == "I32" and (bits := _integer_bits(stated)):
        return _Unpacked(stated_type, n, k * _WORD_BITS // bits)
    if weight.dtype != "I8":
        return None
    scale_shape = scale.shape[len(stack) :]
    if scale_shape[:1] == (2 * n,):  # Two rows of 4-bit weights share each row of bytes.
        return _Unpacked("int4", 2 * n, k)
    if stated_type == "int4" and isinstance(declared, ModelSlim) and declared.packs_pairs:
        if stated == Precision("int4"):  # With one scale for each channel, W4A16 is packed along K.
            return _Unpacked(stated_type, n, 2 * k) if scale_shape in ((n,), (n, 1)) else None
        if stated == Precision("int4", "int8") and not scale_shape:
            return _Unpacked(stated_type, 2 * n, k)
    # Otherwise each weight has a byte to itself, however few bits it uses.
    return _Unpacked(stated_type if stated_type.startswith("int") else "int8", n, k)


def _from_qweight(
    module: str,
    shape: tuple[int, ...],
    scale: Header,
    headers: Mapping[str, Header],
    declared: Declaration,
    stated: Precision | None,
) -> _Unpacked | None:
    """Unpack the 32-bit words of GPTQ or AWQ. Both store K x N, but GPTQ packs along K and AWQ along N.

    The scales have one column for each of the N outputs, which tells the two apart.
    """
    rows, columns = shape[-2:]
    bits = _integer_bits(stated)
    if len(scale.shape) >= 2 and scale.shape[-1] != columns:
        if scale.shape[-2] == rows:  # AWQ's GEMV form is N x K, and packs K.
            return _Unpacked(f"int{bits}", rows, columns * _WORD_BITS // bits) if bits else None
        n = scale.shape[-1]
        return _Unpacked(f"int{_WORD_BITS * columns // n}", n, rows) if n else None
    if not scale.shape and isinstance(declared, Integers) and declared.packs_columns:
        return _Unpacked(f"int{bits}", columns * _WORD_BITS // bits, rows) if bits else None
    # g_idx has an entry for each step along K, and qzeros packs N at the weights' own width.
    order, zeros = (headers.get(module + end, Header("", ())).shape for end in (".g_idx", ".qzeros"))
    if order and order[-1]:
        bits = _WORD_BITS * rows // order[-1]
    elif zeros:
        bits = _WORD_BITS * zeros[-1] // columns
    return _Unpacked(f"int{bits}", columns, rows * _WORD_BITS // bits) if bits else None


def _integer_bits(stated: Precision | None) -> int:
    """Return the bits of each weight if the weights are declared to be integers, and otherwise 0."""
    return int(stated.weights.removeprefix("int")) if stated and stated.weights.startswith("int") else 0
