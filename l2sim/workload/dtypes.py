"""Element types."""

from typing import NamedTuple

from l2sim.settings.values import choice

ACCUMULATOR_BYTES = 4  # fp32 or int32, whatever the input
FRACTAL_ROWS = 16  # of a block of NZ data, whatever the type
MX_BLOCK = 32  # elements along K that share one scale byte
QUANT_SCALE_BYTES = 8  # Fixpipe takes one 64-bit parameter per column


class Dtype(NamedTuple):
    """`bits` are A's. A mixed type stores B in `weight_bits`, and widens it to `multiplied_as`."""

    bits: int
    usual_output: str
    has_scales: bool = False
    weight_bits: int | None = None
    multiplied_as: str | None = None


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
}
OUTPUT_BITS = {"fp32": 32, "int32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "int8": 8, "int4": 4}

_ALIASES = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
INPUT_TYPE = choice(*DTYPES, aliases=_ALIASES)
OUTPUT_TYPE = choice(*OUTPUT_BITS, aliases=_ALIASES)
