"""The true shape and type of a quantised weight, which each tool packs into tensors in its own way."""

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
_FP4_BY_BLOCK = {MX_BLOCK: "mxfp4", 16: "nvfp4"}
_WORD_BITS = 32


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class _Unpacked(NamedTuple):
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
    """Unpack a tensor that is N x K, but for the packing of one of those sides."""
    *stack, n, k = weight.shape
    said = stated.weights if stated else ""
    # The MX formats and NVFP4 have a scale of one byte for each block along K.
    blocks = scale.shape[-1] if scale.shape and scale.dtype in ("U8", "F8_E8M0", "F8_E4M3") else 0
    if weight.dtype.startswith("F8"):
        kind = said if said in ("mxfp8", BLOCK_FP8, DEEPSEEK_FP8) else "fp8"
        return _Unpacked("mxfp8" if blocks * MX_BLOCK == k else kind, n, k)
    if weight.dtype in ("F4", "U8", "I8"):
        depth = k if weight.dtype == "F4" else 2 * k
        by_scales = next((kind for size, kind in _FP4_BY_BLOCK.items() if blocks * size == depth), "")
        if by_scales or said.endswith("fp4") or weight.dtype == "F4":
            return _Unpacked(by_scales or (said if said.endswith("fp4") else "mxfp4"), n, depth)
    if weight.dtype == "I32" and (bits := _integer_bits(stated)):
        return _Unpacked(said, n, k * _WORD_BITS // bits)
    if weight.dtype != "I8":
        return None
    scale_shape = scale.shape[len(stack) :]
    if scale_shape[:1] == (2 * n,):  # Two rows of 4-bit weights share each row of bytes.
        return _Unpacked("int4", 2 * n, k)
    if said == "int4" and isinstance(declared, ModelSlim) and declared.packs_pairs:
        if stated == Precision("int4"):  # With one scale for each channel, W4A16 is packed along K.
            return _Unpacked(said, n, 2 * k) if scale_shape in ((n,), (n, 1)) else None
        if stated == Precision("int4", "int8") and not scale_shape:
            return _Unpacked(said, 2 * n, k)
    # Otherwise each weight has a byte to itself, however few bits it uses.
    return _Unpacked(said if said.startswith("int") else "int8", n, k)


def _from_qweight(
    module: str,
    shape: tuple[int, ...],
    scale: Header,
    headers: Mapping[str, Header],
    declared: Declaration,
    stated: Precision | None,
) -> _Unpacked | None:
    """Unpack GPTQ's and AWQ's words. Both are K x N: GPTQ packs K, and AWQ packs N."""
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
    """Return 0 unless the weights are declared to be integers."""
    return int(stated.weights.removeprefix("int")) if stated and stated.weights.startswith("int") else 0
