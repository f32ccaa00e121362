"""The Triton kernels whose configs the tests and the benchmark of `triton_pruner` prune."""

import triton
import triton.language as tl
from triton_kernels import attention, matmul

__all__ = ["attention", "matmul", "persistent_matmul", "scale", "tiles_of_c"]


def tiles_of_c(meta):
    """Return the grid of `matmul`."""
    return (triton.cdiv(meta["M"], meta["BLOCK_M"]) * triton.cdiv(meta["N"], meta["BLOCK_N"]),)


@triton.jit
def persistent_matmul(
    a, b, c, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):  # fmt: skip
    """Multiply as `matmul` does, but with one program for each core. The blocks must divide the sizes."""
    tiles_in_group = GROUP_M * (N // BLOCK_N)
    for tile in range(tl.program_id(0), M // BLOCK_M * (N // BLOCK_N), tl.num_programs(0)):
        top = tile // tiles_in_group * GROUP_M
        height = min(M // BLOCK_M - top, GROUP_M)
        rows = (top + tile % tiles_in_group % height) * BLOCK_M + tl.arange(0, BLOCK_M)
        columns = tile % tiles_in_group // height * BLOCK_N + tl.arange(0, BLOCK_N)
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for begin in range(0, K, BLOCK_K):
            depth = begin + tl.arange(0, BLOCK_K)
            left = tl.load(a + rows[:, None] * K + depth[None, :])
            sums = tl.dot(left, tl.load(b + depth[:, None] * N + columns[None, :]), sums)
        tl.store(c + rows[:, None] * N + columns[None, :], sums.to(c.dtype.element_ty))


@triton.jit
def scale(x, y, count, BLOCK: tl.constexpr, EVEN: tl.constexpr = False, BY_VALUE: tl.constexpr = False):
    """Scale `x` by x + 2. With BY_VALUE, an address depends on floats, which l2sim cannot follow."""
    tl.static_assert(BLOCK >= 32, "BLOCK is too small")
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places) if EVEN else tl.load(x + places, places < count)
    if BY_VALUE:
        values = tl.load(x + places + (values * 0).to(tl.int32), places < count)
    tl.store(y + places, values * values + 2 * values, places < count)
