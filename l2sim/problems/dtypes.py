"""The element types of a GEMM: their widths, and the names that other libraries have for them.

The cube multiplies only inputs of one width. So in a mixed type such as w8a16, the vector cores widen B, and
the cube runs at its rate for the wider type. Activations of 16 bits cost the same whether they are fp16 or
bf16. The MX types load their scales too. Fixpipe quantises an output of 8 bits or fewer as it stores it.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.settings.values import Kind, choice

ACCUMULATOR_BYTES = 4  # The sums are fp32 or int32, whatever the inputs are.
FRACTAL_ROWS = 16  # A block of NZ data has this many rows, whatever its type.
MX_BLOCK = 32  # This many elements along K share one scale byte.
QUANT_SCALE_BYTES = 8  # Fixpipe takes one 64-bit parameter for each column.


class Dtype(NamedTuple):
    """The types of a GEMM's two inputs. In a *mixed* type such as w8a16, B is narrower than A.

    Attributes:
        bits: The width of an element of A, and of B too unless the type is mixed.
        usual_output: The type of C if the user names none.
        has_scales: Whether the inputs are in an MX format, which has a scale for each block along K.
        weight_bits: The width of a stored element of B, for a mixed type.
        multiplied_as: The type to which B is widened for the cube, for a mixed type.
        float_weights: The type of B, if it is a narrow float. Only a chip that has this type can widen it.
    """

    bits: int
    usual_output: str
    has_scales: bool = False
    weight_bits: int | None = None
    multiplied_as: str | None = None
    float_weights: str | None = None


DTYPES = {
    "fp32": Dtype(32, "fp32"),
    "hf32": Dtype(32, "fp32"),
    "fp16": Dtype(16, "fp16"),
    "bf16": Dtype(16, "bf16"),
    "fp8": Dtype(8, "bf16"),
    "int8": Dtype(8, "int32"),
    "int4": Dtype(4, "int32"),
    "mxfp8": Dtype(8, "bf16", has_scales=True),
    "mxfp4": Dtype(4, "bf16", has_scales=True),
    "w8a16": Dtype(16, "fp16", weight_bits=8, multiplied_as="fp16"),
    "w4a16": Dtype(16, "fp16", weight_bits=4, multiplied_as="fp16"),
    "w4a8": Dtype(8, "fp16", weight_bits=4, multiplied_as="int8"),
    "wfp8a16": Dtype(16, "bf16", weight_bits=8, multiplied_as="fp16", float_weights="fp8"),
    "wfp4a16": Dtype(16, "bf16", weight_bits=4, multiplied_as="fp16", float_weights="mxfp4"),
    "wfp4a8": Dtype(8, "bf16", has_scales=True, weight_bits=4, multiplied_as="mxfp8", float_weights="mxfp4"),
}
OUTPUT_BITS = {"fp32": 32, "int32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "int8": 8, "int4": 4}

# These are the names that torch, NumPy, CANN, CUTLASS and BLAS libraries use.
SPELLINGS = {
    "fp32": ("float32", "float", "f32", "single"),
    "fp16": ("float16", "half", "f16"),
    "bf16": ("bfloat16",),
    "fp8": (
        "float8",
        "f8",
        "e4m3",
        "e5m2",
        "fp8_e4m3",
        "fp8_e5m2",
        "float8_e4m3fn",
        "float8_e5m2",
        "hifloat8",
    ),
    "int32": ("i32", "s32"),
    "int8": ("i8", "s8", "w8a8"),
    "int4": ("i4", "s4"),
    "mxfp4": ("float4_e2m1", "float4_e1m2", "float4_e2m1fn_x2"),
}
_NAMES = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}
_AFFIXES = re.compile(r"^(torch\.|np\.|numpy\.|tl\.|dt_|acl_)|_[rt]$")
_MIXED = {
    **{(half, "int8"): "w8a16" for half in ("fp16", "bf16")},
    **{(half, "int4"): "w4a16" for half in ("fp16", "bf16")},
    ("int8", "int4"): "w4a8",
    **{(half, "fp8"): "wfp8a16" for half in ("fp16", "bf16")},
    **{(half, "mxfp4"): "wfp4a16" for half in ("fp16", "bf16")},
    **{(narrow, "mxfp4"): "wfp4a8" for narrow in ("fp8", "mxfp8")},
}


def plain_name(spelling: object) -> str:
    """Return l2sim's name for a type, such as bf16 for DT_BF16 or torch.bfloat16.

    An unknown name is returned in lower case, without its library's prefix.
    """
    name = _AFFIXES.sub("", str(spelling).strip().lower().replace("-", "_"))
    return _NAMES.get(name, name)


def one_of(names: Iterable[str]) -> Kind:
    """Return the kind of setting that accepts these types, under any library's name for them."""
    kind = choice(*names)
    return Kind(kind.allowed, lambda value: kind.convert(plain_name(value)))


INPUT_TYPE = one_of(DTYPES)
OUTPUT_TYPE = one_of(OUTPUT_BITS)


def of_operands(a: str, b: str) -> str:
    """Return the dtype of a GEMM whose A and B have these types, such as w8a16 for fp16 and int8."""
    if a != b and (a, b) not in _MIXED:
        raise InputError(f"A is {a} and B is {b}; l2sim has no such mixed input types")
    return _MIXED.get((a, b), a)
