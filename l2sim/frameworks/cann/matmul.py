"""Which of MatMulV3's kernels multiplies floating-point inputs on A2 and A3, and which inputs it converts.

The first of these that applies is run:

- Many rows by a small B keep B in L1. A few rows of fp32 by a narrow, deep B keep A in L1.
- A very long K, or a deep K with few tiles, is split (split_k.py).
- Anything else takes the base kernel, whose tile is usually 128 x 256 (matmul_tiles.py).

Before that, the vector cores convert an input to NZ if its rows are unaligned, are too long for one
instruction, or have a pitch that conflicts. A converted A is simulated as padded rows.

Three parts of CANN are closed: MatMulV2's tiler, the choice between V2 and V3, and V3's tiler for decoding.
They decide most problems of up to 512 rows. MatMulV3's open rules stand in for them, and also serve for
batches. With under 16 rows, CANN seems at times to use a few wide tiles instead, and is then much slower than
predicted. MatMulV3 itself starts every core, but small problems mostly go to V2, which does not.
"""

from l2sim.frameworks.cann.choices import Choice, Operator
from l2sim.frameworks.cann.matmul_tiles import float_tiling
from l2sim.frameworks.cann.passes import to_output
from l2sim.frameworks.cann.split_k import ACROSS_CORES, Split, choose_split, is_tiny_fp32, split_plan
from l2sim.frameworks.cann.tiles import ALIGNED_BYTES, EDGE, Problem, Tile, Tiling, floor_to, with_panels
from l2sim.problems import Gemm, Kernel, align, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.problems.gemm import MAX_EXTENT
from l2sim.problems.vector_work import VectorPass
from l2sim.schedules.bands import RowMajor
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.schedules.schedule import Grid

# A load can convert rows of these lengths in bytes to NZ as it goes, although they are not aligned.
_SHORT_ROWS = (32, 64, 96, 128, 160, 192, 224, 256, 384)
_LINE_BYTES = 512


def plain_choice(problem: Problem) -> Choice:
    """Return the base kernel. It writes a C that is larger than L2 straight to memory."""
    gemm = problem.gemm
    kernel = problem.kernel_for(float_tiling(problem, bool(_operands_to_convert(problem))))
    is_large = gemm.is_plain and gemm.m * gemm.n * gemm.output_bits // 8 > problem.soc.l2_size_bytes
    title = "BatchMatMul" if gemm.batch > 1 else "MatMulV3's base kernel"
    return Choice(title, problem.bypassing(kernel, c=is_large), MatMulV3())


def choose_operator(problem: Problem) -> Operator:
    """Return the first of MatMulV3's kernels that applies, with the vector cores' work around it."""
    gemm, converted, plain = problem.gemm, _operands_to_convert(problem), plain_choice(problem)
    base = plain.kernel
    loaded, later_passes = _as_loaded(problem, converted), []
    if gemm.batch > 1:
        operator = plain.run_on(loaded, problem.soc)
    elif tiling := _padded_store_tiling(problem):
        padded = loaded.replace(ldc=align(gemm.n, ALIGNED_BYTES * 8 // gemm.output_bits))
        operator = _resident(problem, padded, "b", tiling)
        later_passes.append(to_output("unpadding C", problem, gemm.output_bits // 8))
    elif tiling := _resident_a_tiling(problem):
        operator = _resident(problem, loaded, "a", tiling)
    elif tiling := _resident_b_tiling(problem, converted, base):
        operator = _resident(problem, loaded, "b", tiling)
    elif split := choose_split(problem, _fits_l2(problem, base), "b" in converted):
        converted = _operands_to_convert(problem, split)
        plan = split_plan(_as_loaded(problem, converted), problem.kernel, split, problem.elements_in(256))
        operator = Operator(f"MatMulV3's {split.kind} split-K kernel", plan, ())
        if split.kind == ACROSS_CORES:
            later_passes.append(
                to_output("adding the partial sums", problem, ACCUMULATOR_BYTES * split.cores)
            )
        elif gemm.output_dtype != "fp32":
            later_passes.append(to_output("rounding the sums", problem, ACCUMULATOR_BYTES))
    else:
        operator = plain.run_on(loaded, problem.soc)
    return operator._replace(passes=(*(_converting(problem, name) for name in converted), *later_passes))


def _fits_l2(problem: Problem, base: Kernel) -> bool:
    """Return whether the base kernel finds a block of tiles that fits L2."""
    return MatMulV3.choose_block(Grid.largest(problem.gemm, base, problem.soc)).fits


def _resident(problem: Problem, gemm: Gemm, held: str, tiling: Tiling) -> Operator:
    """Return the work of the kernel that keeps the operand `held`, "a" or "b", in L1."""
    kernel = problem.kernel_for(tiling._replace(resident=held))
    choice = Choice(f"MatMulV3's kernel that keeps {held.upper()} in L1", kernel, RowMajor())
    return choice.run_on(gemm, problem.soc)


def _padded_store_tiling(problem: Problem) -> Tiling | None:
    """Return the tiling for a tall C whose short rows are awkward to store, or None if C is not such.

    That kernel keeps B in L1 and stores padded rows, from which the vector cores then remove the padding.
    """
    (m, n, k), row_bytes = problem.sizes, ceil_div(problem.gemm.n * problem.gemm.output_bits, 8)
    awkward = ALIGNED_BYTES % row_bytes != 0 and row_bytes % ALIGNED_BYTES != 0
    loadable = not problem.is_16_bit or problem.is_aligned(k) or problem.bytes_of(k) < ALIGNED_BYTES
    if not (n < 256 and k <= 256 and m >= 512 * problem.cores and awkward and loadable):
        return None
    if problem.bytes_of(max(n, k)) < 32:
        return None
    rows = 256 if problem.is_16_bit and n <= 128 else 128
    return with_panels(problem, Tile(rows, align(n, EDGE), problem.elements_in(128)))


def _resident_a_tiling(problem: Problem) -> Tiling | None:
    """Return the tiling for a few rows of fp32 by a narrow, deep B, or None for any other problem."""
    gemm, (m, n, k) = problem.gemm, problem.sizes
    slender = m <= 16 < n <= 16 * problem.cores and k >= 4096 and k % 128 == 0
    fits = problem.bytes_of(16 * k) <= problem.soc.l1_size_bytes - 2**15
    if gemm.input_bits == 32 and gemm.b_layout == "nk" and slender and fits:
        return None if m >= 8 and is_tiny_fp32(problem) else Tiling(Tile(16, 16, 256), 256, 256)
    return None


def _resident_b_tiling(problem: Problem, converted: str, base: Kernel) -> Tiling | None:
    """Return the tiling for many rows by a small B, or None for any other problem.

    A tile spans all of N, so it is no higher than L0C then allows.
    """
    m, n, k = problem.sizes
    loadable = "b" not in converted and (problem.b_is_kn or problem.bytes_of(k) in _SHORT_ROWS)
    if not (k <= 256 and m > 16 * max(k, n) and n in _SHORT_ROWS and loadable):
        return None
    rows = min(base.tile_m, floor_to(problem.soc.l0c_size_bytes // ACCUMULATOR_BYTES // n, EDGE))
    if problem.bytes_of(n * k) > problem.soc.l1_size_bytes // 2 or not rows:
        return None
    return with_panels(problem, Tile(rows, n, problem.elements_in(128)))


# Conversion to NZ


def _stored_sides(gemm: Gemm, name: str) -> tuple[int, int]:
    """Return how many rows the input "a" or "b" has in memory, and their length in elements."""
    other, layout = (gemm.m, gemm.a_layout) if name == "a" else (gemm.n, gemm.b_layout)
    return (other, gemm.k) if layout.endswith("k") else (gemm.k, other)


def _operands_to_convert(problem: Problem, split: Split | None = None) -> str:
    """Return the inputs that the vector cores first rewrite in the NZ layout: "", "a", "b" or "ab"."""
    gemm, (m, n, k) = problem.gemm, problem.sizes

    def is_awkward(name: str) -> bool:
        rows, length = _stored_sides(gemm, name)
        row_bytes = problem.bytes_of(length)
        if length > problem.soc.max_pitch_elements:
            return True
        if problem.is_aligned(length) or row_bytes in _SHORT_ROWS:
            return False
        if gemm.dtype == "fp32" and not (rows > 8192 and row_bytes <= 512):
            return False
        return not (split and split.kind == ACROSS_CORES and row_bytes >= 384)

    # At these sizes, CANN also converts a B whose rows are aligned, because their pitch makes them conflict.
    if problem.b_is_kn:
        conflicts = n % 16384 == 0 and k >= 6656 and (m > 4096 or (m == 4096 and problem.cores == 24))
    else:
        conflicts = problem.cores >= 24 and k == 16384 and 4096 <= m <= 4480 and n >= 7168
    converts_b = gemm.b_layout != "nz" and (is_awkward("b") or (problem.is_16_bit and conflicts))
    return "".join(name for name, converts in (("a", is_awkward("a")), ("b", converts_b)) if converts)


def _as_loaded(problem: Problem, converted: str) -> Gemm:
    """Return the problem as the cube loads it, once the inputs in `converted` are in the NZ layout.

    l2sim has no NZ layout for A. Its rows are padded to an odd number of lines instead, which load as freely.
    """
    gemm = problem.gemm
    if "a" in converted:
        line = problem.elements_in(_LINE_BYTES)
        pitch = (ceil_div(_stored_sides(gemm, "a")[1], line) | 1) * line
        gemm = gemm.replace(lda=min(pitch, MAX_EXTENT))  # The longest rows go without the padding.
    return gemm.replace(b_layout="nz", ldb=None) if "b" in converted else gemm


def _converting(problem: Problem, name: str) -> VectorPass:
    """Return the pass that rewrites the input "a" or "b" in the NZ layout."""
    gemm = problem.gemm
    rows, length = _stored_sides(gemm, name)
    read_bytes, written_bytes = (
        gemm.batch * elements * gemm.bits_of(name) // 8
        for elements in (rows * length, align(rows, EDGE) * align(length, problem.elements_in(32)))
    )
    title = f"converting {name.upper()} to NZ"
    return VectorPass(title, name, read_bytes, written_bytes, problem.vector_cores)
