"""Says where a GEMM's tensors lie in memory, and which rectangle of bytes holds any part of one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.settings.units import format_bytes
from l2sim.problems import Gemm, align, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES, FRACTAL_ROWS, MX_BLOCK, QUANT_SCALE_BYTES
from l2sim.program.program import MAX_LINES

# The workspace holds partial sums. A_scale and B_scale are the scales of the MX types, and quant_scale has
# the factor by which each column of a quantised C is scaled.
OPERANDS = ("A", "B", "C", "workspace", "A_scale", "B_scale", "bias", "quant_scale")
A, B, C, WORKSPACE, A_SCALE, B_SCALE, BIAS, QUANT_SCALE = range(len(OPERANDS))
SIDES = {"a": (A, A_SCALE), "b": (B, B_SCALE)}  # Each of the two L1 buffers holds these operands.
COLUMN_VECTORS = (BIAS, QUANT_SCALE)  # These have one element for each column of C.

_ALLOCATION_BYTES = 512  # A kernel's arguments start at multiples of this.
_FRACTAL_BITS = 32 * 8  # A fractal, the small block that the cube reads, is 32 B wide.


class Rectangle(NamedTuple):
    """The columns of TRANSFER that say which bytes it covers. The first three may be arrays."""

    offset: Any
    rows: Any
    row_bytes: Any
    pitch_bytes: int
    pitch_elements: int = 0


@dataclass(frozen=True)
class Tensor:
    """A stack of `planes` matrices, each of `length` by `depth` elements.

    The length runs along M for A and along N for B, and the depth of both runs along K. For C the length is M
    and the depth is N. There is a plane for each entry of a batch, each expert, or each slice of split-K.
    `layout` says what one row in memory holds:

        "length"   one position along the length, with its whole depth; as in A stored M x K
        "depth"    one position along the depth, with its whole length; as in B stored K x N
        "fractal"  32 B of the length, with its whole depth; this is Ascend's NZ format
        "packed"   there are no rows, since each panel of MX scales is one run of bytes
    """

    layout: str
    length: int
    depth: int
    bits: int
    planes: int = 1
    pitch_elements: int = 0

    @property
    def plane_bytes(self) -> int:
        whole = self.rectangle(0, self.length, 0, self.depth)
        return int(whole.rows * (whole.pitch_bytes or whole.row_bytes))

    @property
    def size_bytes(self) -> int:
        return self.planes * self.plane_bytes

    def rectangle(self, begin: Any, length: Any, depth_begin: Any, depth: Any) -> Rectangle:
        """Return the bytes that hold a range of the length and a range of the depth, within one plane.

        Offsets add up: that of a panel is the offset of its item plus its own offset within the item.
        """
        bits = self.bits
        if self.layout == "packed":
            offset = begin * ceil_div(self.depth, MX_BLOCK) + depth_begin // MX_BLOCK * length
            return Rectangle(offset, 1, ceil_div(depth, MX_BLOCK) * length, 0)
        if self.layout == "fractal":
            block, block_bytes = _FRACTAL_BITS // bits, _FRACTAL_BITS // 8
            pitch = align(self.depth, FRACTAL_ROWS) * block_bytes
            offset = begin // block * pitch + depth_begin * block_bytes
            return Rectangle(offset, ceil_div(length, block), depth * block_bytes, pitch)
        if self.layout == "depth":
            begin, length, depth_begin, depth = depth_begin, depth, begin, length
        pitch = ceil_div(self.pitch_elements * bits, 8)
        offset = begin * pitch + depth_begin * bits // 8
        return Rectangle(offset, length, ceil_div(depth * bits, 8), pitch, self.pitch_elements)


def operands_of(names: frozenset[str]) -> list[int]:
    """Return the operands that go with these of "a", "b" and "c". The bias and C's scales go with "b"."""
    by_name = {"a": SIDES["a"], "b": SIDES["b"] + COLUMN_VECTORS, "c": (C, WORKSPACE)}
    return [operand for name in names for operand in by_name[name]]


def tensors_of(gemm: Gemm, slices: int, b_slots: int = 0) -> dict[int, Tensor]:
    """Return the tensors that this GEMM has, by operand.

    `slices` is the number of split-K's slices, and `b_slots` is as in a Plan.
    """
    m, n, k = gemm.m, gemm.n, gemm.k
    groups = len(gemm.groups.rows)
    a_planes = gemm.batch
    b_planes = b_slots or (1 if gemm.group_depths else groups) * gemm.weights
    c_planes = 1 if gemm.group_rows else groups
    a_layout = {"mk": "length", "km": "depth"}[gemm.a_layout]
    b_layout = {"nk": "length", "kn": "depth", "nz": "fractal"}[gemm.b_layout]
    tensors = {
        A: Tensor(a_layout, m, k, gemm.input_bits, a_planes, gemm.pitch_elements("a")),
        B: Tensor(b_layout, n, k, gemm.b_bits, b_planes, gemm.pitch_elements("b")),
        C: Tensor("length", m, n, gemm.output_bits, c_planes, gemm.pitch_elements("c")),
    }
    if slices > 1:
        planes = c_planes * slices
        tensors[WORKSPACE] = Tensor("length", m, n, ACCUMULATOR_BYTES * 8, planes, n)
    if gemm.has_scales:
        tensors[A_SCALE] = Tensor("packed", m, k, 8, a_planes)
    if gemm.has_weight_scales:
        tensors[B_SCALE] = Tensor("packed", n, k, 8, b_planes)
    for operand, present, element_bytes in (
        (BIAS, gemm.bias, ACCUMULATOR_BYTES),
        (QUANT_SCALE, gemm.is_quantised, QUANT_SCALE_BYTES),
    ):
        if present:
            tensors[operand] = Tensor("length", 1, n, element_bytes * 8, groups, n)
    return tensors


def allocate(tensors: dict[int, Tensor], start: int, line_size_bytes: int) -> tuple[dict[int, int], int]:
    """Lay the tensors end to end, as `allocate_bytes` does."""
    sizes = {operand: tensor.size_bytes for operand, tensor in tensors.items()}
    return allocate_bytes(sizes, start, line_size_bytes)


def allocate_bytes(sizes: dict[int, int], start: int, line_size_bytes: int) -> tuple[dict[int, int], int]:
    """Lay operands of these sizes end to end, and return their addresses and the first address past them."""
    addresses = {}
    for operand, size_bytes in sizes.items():
        addresses[operand] = align(start, max(_ALLOCATION_BYTES, line_size_bytes))
        start = addresses[operand] + size_bytes
        check_address(start, line_size_bytes)
    return addresses, start


def check_address(end: int, line_size_bytes: int) -> None:
    """Raise InputError if tensors that end here would have more lines than the caches can number."""
    if end > MAX_LINES * line_size_bytes:
        raise InputError(
            f"the tensors take more than {format_bytes(MAX_LINES * line_size_bytes)}, which is the limit"
        )
