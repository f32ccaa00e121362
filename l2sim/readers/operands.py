"""Infer a GEMM from the shapes of its tensors.

Profiles and test cases list tensors as they are stored, and seldom say which are transposed. For example,
inputs of [64,32] and [48,32] with an output of [64,48] fit only M=64, N=48 and K=32, with B stored N x K.

M and N come from the output, and the orientation is the one that fits. A square operand fits either way, and
is taken to be stored as in a linear layer. These are further examples, as inputs and then the output:

    [4096,1024] [1024,3072]       [4096,3072]     B is kn
    [4096,1024] [4096,3072]       [1024,3072]     A is km, and B is kn
    [2048,1152] [72,80,16,16]     [2048,1280]     a FRACTAL_NZ B is nz, and its padding is removed
    [12,1024,512] [12,512,2048]   [12,1024,2048]  a batch of 12; with one B for all, the batch would join M
    [768,2048] [16,2048,1536]     [768,1536]      16 experts, if the operator is grouped
"""

from dataclasses import dataclass
from math import prod
from typing import Any

from l2sim.base.errors import InputError
from l2sim.problems import align, dtypes
from l2sim.problems.gemm import MAX_GROUPS, Gemm
from l2sim.problems.named_shapes import even_split

_SQUARE_NOTE = "A square operand's orientation is not recorded, so A is assumed to be mk and B to be nk."
GROUPS_NOTE = (
    "Group sizes are not recorded, so the groups are assumed to be equal and to fill the whole buffer."
)
_SHARED_NOTE = (
    "Where the entries of a batch share an operand, l2sim simulates a separate copy for each entry."
)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's shape and type, as it is stored.

    A fractal (NZ) shape ends with four sizes: the blocks across, the blocks down, and a block's height (16)
    and width.
    """

    shape: tuple[int, ...]
    dtype: str
    fractal: bool = False

    def __str__(self) -> str:
        return f"[{','.join(map(str, self.shape))}]"

    @property
    def _is_blocked(self) -> bool:
        return self.fractal and len(self.shape) >= 4

    @property
    def batch(self) -> int:
        return prod(self.shape[: -4 if self._is_blocked else -2])

    @property
    def sides(self) -> tuple[int, int]:
        """Return the numbers of stored rows and columns, with any padding."""
        if self._is_blocked:
            column_blocks, row_blocks, height, width = self.shape[-4:]
            return row_blocks * height, column_blocks * width
        return self.shape[-2], self.shape[-1]

    def holds(self, axis: int, extent: int) -> bool:
        """Return whether `extent`, once padded, is the number of stored rows (axis 0) or columns (axis 1)."""
        padding = (dtypes.FRACTAL_ROWS, self.shape[-1])[axis] if self._is_blocked else 1
        return bool(self.sides[axis] == align(extent, padding))


def infer_gemm(
    a: StoredTensor,
    b: StoredTensor,
    c: StoredTensor | None = None,
    transposed: tuple[bool | None, bool | None] = (None, None),
    grouped: bool = False,
) -> tuple[Gemm, tuple[str, ...]]:
    """Return the GEMM that these tensors fit, and notes on what had to be assumed.

    `transposed` says whether A and B are transposed, and None means whichever fits. Raises InputError if no
    GEMM fits, or if GEMMs of different sizes do.
    """
    tensors = [a, b, c] if c else [a, b]
    described = f"{a} and {b}" + (f" with output {c}" if c else "")
    if any(len(tensor.shape) < 2 or min(tensor.shape) < 1 for tensor in tensors):
        raise InputError(f"{described} are not all matrices")
    fits = _orientations(a, b, c, transposed)
    if not fits:
        raise InputError(f"{described} do not agree on M, N and K")
    if len({(fit["m"], fit["n"], fit["k"]) for fit in fits}) > 1:
        raise InputError(f"{described} fit more than one product; state the transposes")
    settings = fits[0] | _types(a, b, c)
    notes = [_SQUARE_NOTE] if len({(fit["a_layout"], fit["b_layout"]) for fit in fits}) > 1 else []
    output_batch_fits = c is None or c.batch == max(a.batch, b.batch)
    if grouped:
        settings |= _groups(settings | {"m": settings["m"] * a.batch}, b, c)
        notes.append(GROUPS_NOTE)
    elif output_batch_fits and a.batch % b.batch == 0 and settings["a_layout"] == "mk":
        # Entries of a batch that share one B are simply more rows of one product.
        settings |= {"m": settings["m"] * a.batch // b.batch, "batch": b.batch}
    elif output_batch_fits and max(a.batch, b.batch) % min(a.batch, b.batch) == 0:
        settings["batch"] = max(a.batch, b.batch)
        if a.batch != b.batch:
            notes.append(_SHARED_NOTE)
    else:
        raise InputError(f"{described} do not agree on the batch")
    return Gemm(**settings), tuple(notes)


def _orientations(
    a: StoredTensor, b: StoredTensor, c: StoredTensor | None, transposed: tuple[bool | None, bool | None]
) -> list[dict[str, Any]]:
    """Return each set of sizes and layouts that fits. A linear layer's, the likeliest, comes first."""
    fits = []
    m_axes = (0, 1) if transposed[0] is None else (int(transposed[0]),)
    n_axes = (0, 1) if transposed[1] is None else (1 - transposed[1],)
    for m_axis in m_axes:
        for n_axis in n_axes:
            m, n = c.sides if c else (a.sides[m_axis], b.sides[n_axis])
            k = min(a.sides[1 - m_axis], b.sides[1 - n_axis])
            a_fits = a.holds(m_axis, m) and a.holds(1 - m_axis, k)
            if a_fits and b.holds(n_axis, n) and b.holds(1 - n_axis, k):
                b_layout = "nz" if b.fractal else ("nk", "kn")[n_axis]
                fits.append({"m": m, "n": n, "k": k, "a_layout": ("mk", "km")[m_axis], "b_layout": b_layout})
    return fits


def _types(a: StoredTensor, b: StoredTensor, c: StoredTensor | None) -> dict[str, Any]:
    dtype, other = (dtypes.INPUT_TYPE.parse("an input's type", name) for name in (a.dtype, b.dtype))
    if dtype != other:
        raise InputError(f"A is {dtype} and B is {other}; mixed input types are not read from this file")
    output = dtypes.OUTPUT_TYPE.parse("the output's type", c.dtype) if c else None
    return {"dtype": dtype, "out_dtype": None if output == dtypes.DTYPES[dtype].usual_output else output}


def _groups(settings: dict[str, Any], b: StoredTensor, c: StoredTensor | None) -> dict[str, Any]:
    """Return the settings that split the product into equal groups.

    A stack of B matrices splits the rows. A stack of C matrices, as in a weight gradient, splits K.
    """
    by_depth = c is not None and c.batch > b.batch
    count = c.batch if c and by_depth else b.batch
    if count > MAX_GROUPS:
        raise InputError(f"there are {count:,} groups; the limit is {MAX_GROUPS:,}")
    extent, grouped = ("k", "group_depths") if by_depth else ("m", "group_rows")
    return {extent: None, grouped: even_split(settings[extent], count), "alignment": 1}
