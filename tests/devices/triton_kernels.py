"""Triton kernels that the tests of `from_triton` capture. Each uses some feature that real kernels use."""

import triton
import triton.language as tl


@triton.jit
def matmul(
    a, b, c, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr = 1,
):  # fmt: skip
    """Multiply A, which is M x K, by B, which is K x N, with one program for each tile."""
    tile, rows_of_tiles = tl.program_id(0), tl.cdiv(M, BLOCK_M)
    tiles_in_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    top = tile // tiles_in_group * GROUP_M
    height = min(rows_of_tiles - top, GROUP_M)
    rows = (top + tile % tiles_in_group % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile % tiles_in_group // height * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for begin in range(0, K, BLOCK_K):
        depth = begin + tl.arange(0, BLOCK_K)
        left = tl.load(
            a + rows[:, None] * K + depth[None, :], (rows[:, None] < M) & (depth[None, :] < K), 0.0
        )
        right = tl.load(
            b + depth[:, None] * N + columns[None, :], (depth[:, None] < K) & (columns[None, :] < N), 0.0
        )
        sums = tl.dot(left, right, sums)
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c + rows[:, None] * N + columns[None, :], sums.to(c.dtype.element_ty), inside)


@triton.jit
def attention(
    q, k, v, out, LENGTH, scale,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Compute flash attention for one tile of queries of one head. The tensors are heads x LENGTH x DIM."""
    head, first = tl.program_id(0) * LENGTH * DIM, tl.program_id(1) * BLOCK_M
    queries, dims = first + tl.arange(0, BLOCK_M), tl.arange(0, DIM)
    own = head + queries[:, None] * DIM + dims[None, :]
    query = tl.load(q + own)
    largest = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    sums = tl.zeros((BLOCK_M, DIM), tl.float32)
    # Under a causal mask, the blocks before the diagonal come first, and need no mask.
    for masked in tl.static_range(1 + CAUSAL):
        end = (first + BLOCK_M if masked else first) if CAUSAL else LENGTH
        for begin in range(first if masked else 0, end, BLOCK_N):
            keys = begin + tl.arange(0, BLOCK_N)
            block = head + keys[:, None] * DIM + dims[None, :]
            scores = tl.dot(query, tl.trans(tl.load(k + block))) * scale
            if masked:
                scores = tl.where(queries[:, None] >= keys[None, :], scores, -1e30)
            higher = tl.maximum(largest, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(largest - higher)
            total = total * decay + tl.sum(weights, 1)
            sums = tl.dot(weights.to(query.dtype), tl.load(v + block), sums * decay[:, None])
            largest = higher
    tl.store(out + own, (sums / total[:, None]).to(query.dtype))
