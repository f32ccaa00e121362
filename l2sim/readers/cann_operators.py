"""Recognise CANN's matmul operators in a profile, and work out what each of their tensors is.

Throughout this module, `operator` is an operator's type in lower case, such as "matmulv3".

An input after A and B is added to C if it is as large as C, and may be a bias if it is as long as N. Inputs
of fp8 with FLOAT8_E8M0 scales are read as mxfp8.
"""

import re
from functools import lru_cache
from math import prod

from l2sim.base.errors import InputError
from l2sim.base.settings.values import integer, several
from l2sim.problems import Gemm
from l2sim.problems.dtypes import plain_name
from l2sim.readers.operands import StoredTensor, infer_gemm

_VENDOR = re.compile(r"(?:(?:quant|transpose)?batch|grouped)?matmul(?:v\d+|common|nd|add)?|gemmv\d+")
_FUSED = re.compile("allreduce|reducescatter|allgather|alltoall|swiglu|routing|weightquant")
_DIMENSIONS = several(integer(0, 2**40))
_MX_SCALE = "float8_e8m0"


def is_vendor(operator: str) -> bool:
    """Return whether this is one of CANN's own matmuls, and not a user's kernel."""
    return bool(_VENDOR.fullmatch(operator)) and operator != "matmuladd"


def is_fused(operator: str) -> bool:
    """Return whether the operator fuses a matmul with other work, such as communication or an activation."""
    return bool(_FUSED.search(operator))


def short_name(name: str) -> str:
    """Strip an aclnn call's prefixes or a graph's scopes: "aclnnMm_Common_MatMulV2" gives "MatMulV2"."""
    return name.rpartition("_" if name.startswith("aclnn") else "/")[2] or name


def operator_in(name: str) -> str:
    """Return the operator that a kernel's name implies: "MatMul91" gives "matmul".

    Profiling at level 0 records the operator only in the name, and a graph adds a number to that name.
    """
    return re.sub(r"(?:[-_](?:op)?|op|(?<![v\d]))\d+$", "", short_name(name)[-200:].lower())


@lru_cache(maxsize=1024)
def gemm_of_tensors(cells: tuple[str, ...], operator: str, hf32: bool) -> tuple[Gemm, tuple[str, ...]]:
    """Return the GEMM of one launch, and notes on what had to be assumed.

    `cells` holds six cells of the profile: the shapes, types and formats of the inputs, and then those of the
    outputs.
    """
    inputs, outputs = _tensors(*cells[:3]), _tensors(*cells[3:])
    if len(inputs) < 2 or not outputs[0].shape:
        raise InputError(f"inputs {cells[0]!r} and outputs {cells[3]!r} are not those of a matmul")
    (a, b, *others), c = inputs, outputs[0]
    others = [tensor for tensor in others if tensor.shape]
    if operator.startswith("transposebatch"):
        a, c = _batch_first(a, b, c)
    if operator == "groupedmatmuladd" and others:
        c = _stacked(c, prod(others[0].shape))
    gemm, notes = infer_gemm(a, b, c, grouped="grouped" in operator)
    dtype = "hf32" if hf32 and gemm.dtype == "fp32" else gemm.dtype
    if dtype == "fp8" and any(plain_name(tensor.dtype).startswith(_MX_SCALE) for tensor in others):
        dtype = "mxfp8"
    adds = _adds_to_c(operator, gemm, others)
    bias = not adds and _has_bias(operator, gemm, others)
    return gemm.replace(dtype=dtype, bias=bias, accumulate=adds), notes


def _tensors(shapes: str, types: str, formats: str) -> list[StoredTensor]:
    dimensions = [_DIMENSIONS.parse("a shape", shape) for shape in shapes.split(";")]
    padding = [""] * len(dimensions)
    fractal = ["NZ" in layout for layout in formats.upper().split(";") + padding]
    return list(map(StoredTensor, dimensions, types.split(";") + padding, fractal))


def _batch_first(a: StoredTensor, b: StoredTensor, c: StoredTensor) -> tuple[StoredTensor, StoredTensor]:
    """Return the A and C of a TransposeBatchMatMul with the batch as their first dimension.

    The operator may keep A's batch in the middle. When it scales or splits its output, it folds C's batch
    into N.
    """
    if len(a.shape) != 3 or not b.batch or not min(a.shape):
        return a, c
    first, middle, depth = a.shape
    batch, rows = (first, middle) if first == b.batch else (middle, first)
    columns, rest = divmod(prod(c.shape), batch * rows)
    unfolded_c = c if rest else StoredTensor((batch, rows, columns), c.dtype)
    return StoredTensor((batch, rows, depth), a.dtype), unfolded_c


def _stacked(c: StoredTensor, groups: int) -> StoredTensor:
    """Return C as a stack of matrices. GroupedMatmulAdd may list the groups' outputs as one tall matrix."""
    if len(c.shape) != 2 or not groups or c.shape[0] % groups:
        return c
    return StoredTensor((groups, c.shape[0] // groups, c.shape[1]), c.dtype)


def _adds_to_c(operator: str, gemm: Gemm, others: list[StoredTensor]) -> bool:
    """Return whether the product is added to an input that is as large as C.

    If C has one row, a bias is as large as C too, and only the operator tells the two apart.
    """
    if "grouped" in operator or operator.startswith("quant"):
        return operator == "groupedmatmuladd"
    as_large = any(
        tensor.shape[-1] == gemm.n and prod(tensor.shape) == gemm.batch * gemm.m * gemm.n for tensor in others
    )
    return as_large and (gemm.m > 1 or operator.startswith("gemm"))


def _has_bias(operator: str, gemm: Gemm, others: list[StoredTensor]) -> bool:
    """Return whether one of the inputs after A and B is a bias.

    A profile may leave absent inputs out of the list, so a bias is recognised by its length and type, and not
    by its place.
    """
    types = [plain_name(tensor.dtype) for tensor in others if tensor.shape[-1] == gemm.n]
    if gemm.input_bits > 8:
        return any(not name.endswith("int64") for name in types)  # An int64 is a scale or a group list.
    if "int32" in types:
        return True
    if not operator.startswith("quant"):
        return False
    # After the scale, an fp32 vector may also be an int8 output's offset, or a scale for each token.
    after_scale = [plain_name(tensor.dtype) for tensor in others[1:] if tensor.shape[-1] == gemm.n]
    other_fp32_vectors = (gemm.output_dtype == "int8") + (gemm.m == gemm.n)
    return after_scale.count("fp32") > other_fp32_vectors or bool({"bf16", "fp16"} & set(after_scale))
