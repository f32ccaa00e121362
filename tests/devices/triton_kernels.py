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


@triton.jit
def gathered_matmul(x, w, out, tokens, experts, count, K, BLOCK: tl.constexpr):
    """Multiply gathered rows by their expert's weights.

    Padding has a token of -1, and spare programs return.
    """
    first = tl.program_id(0) * BLOCK
    if first >= tl.load(count):
        return
    rows, steps = tl.load(tokens + first + tl.arange(0, BLOCK)), tl.arange(0, BLOCK)
    weights = w + tl.load(experts + tl.program_id(0)).to(tl.int64) * K * BLOCK
    weights += steps[:, None] * BLOCK + steps[None, :]
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for begin in range(0, K, BLOCK):
        left = tl.load(x + rows[:, None] * K + begin + steps[None, :], rows[:, None] >= 0, 0.0)
        sums += tl.dot(left, tl.load(weights))
        weights += BLOCK * BLOCK
    tl.store(out + rows[:, None] * BLOCK + steps[None, :], sums, rows[:, None] >= 0)


@triton.jit
def paged_sum(cache, pages, lengths, out, MOST_PAGES, PAGE: tl.constexpr, BLOCK: tl.constexpr):
    """Add up the rows of each request, which lie in pages.

    Requests have different lengths, and may be empty.
    """
    request, dims = tl.program_id(0), tl.arange(0, 8)
    length, begin, sums = tl.load(lengths + request), 0, tl.zeros((8,), tl.float32)
    while begin < length:
        token = begin + tl.arange(0, BLOCK)
        page = tl.load(pages + request * MOST_PAGES + token // PAGE, token < length, 0)
        rows = cache + (page * PAGE + token % PAGE)[:, None] * 8 + dims[None, :]
        sums += tl.sum(tl.load(rows, token[:, None] < length, 0.0), 0)
        begin += BLOCK
    tl.store(out + (begin // BLOCK + request) % tl.num_programs(0) * 8 + dims, sums)


@triton.jit
def split_k(a, b, c, N, K, BLOCK: tl.constexpr, SPLIT: tl.constexpr):
    """Add each slice of K to C with an atomic. The columns wrap round, as in many kernels for GPUs."""
    rows, steps = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + steps
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for begin in range(tl.program_id(2) * BLOCK, K, SPLIT * BLOCK):
        left = tl.load(a + rows[:, None] * K + begin + steps[None, :])
        sums += tl.dot(left, tl.load(b + (columns % N)[None, :] * K + begin + steps[:, None]))
    tl.atomic_add(c + rows[:, None] * N + columns[None, :], sums, columns[None, :] < N)


@triton.jit
def odd_shapes(x, y, out, sizes, N: tl.constexpr):
    """Use triangles, strides, a reversal, scans, three dimensions and a choice between tensors."""
    pid, index = tl.program_id(0), tl.arange(0, N)
    source = x if pid % 3 == 0 else y
    total = tl.sum(
        tl.load(source + index[:, None] * 40 + index[None, :], index[:, None] >= index[None, :] + pid, 0.0), 0
    )
    total += tl.load(x + (N - 1 - index) * 3 + pid) + tl.load(y + (index ^ pid) + ((pid - 3) // 2 + 2 << 2))
    counts = tl.load(sizes + pid + index)
    total += tl.load(y + tl.cumsum(counts, 0) + tl.argmax(counts, 0))
    total += tl.sum(tl.load(x + index[:, None] + index[None, :] + tl.max(counts, 0)), 1)
    cube = index[:, None, None] * 100 + tl.arange(0, 2)[None, :, None] * 30 + tl.arange(0, 4)[None, None, :]
    total += tl.sum(tl.sum(tl.load(y + cube, (cube < 90 * pid) | (cube > 600), 0.0), 2), 1)
    for turn in range(pid, -1, -2):
        if turn > 2:
            total += tl.load(x + tl.reshape(index[:, None] * 2 + turn, (N,)))
        else:
            total += tl.load(y + tl.sqrt(turn * 9.0).to(tl.int32))
    tl.store(out + pid * N + index, total)


@triton.jit
def with_lock(partial, lock, x):
    """The first program to hold a lock stores its row, and the later ones add to that row."""
    group, index = tl.program_id(0) % 2, tl.arange(0, 8)
    row = tl.load(x + tl.program_id(0) * 8 + index)
    while tl.atomic_cas(lock + group, 0, 1) == 1:
        pass
    if tl.load(lock + 2 + group) == 0:
        tl.store(lock + 2 + group, 1)
    else:
        row += tl.load(partial + group * 8 + index)
    tl.store(partial + group * 8 + index, row)
    tl.atomic_xchg(lock + group, 0)


@triton.jit
def appended(x, out, counter, wanted):
    """Append some rows to `out`, at places that an atomic hands out."""
    if tl.load(wanted + tl.program_id(0)):
        place = tl.atomic_add(counter, 1)
        tl.store(out + place * 8 + tl.arange(0, 8), tl.load(x + tl.program_id(0) * 8 + tl.arange(0, 8)))


@triton.jit
def described(x, out, M, N, BLOCK: tl.constexpr):
    """Copy a matrix through one descriptor that the kernel makes and one that the host made."""
    source = tl.make_tensor_descriptor(x, [M, N], [N, 1], [BLOCK, BLOCK])
    corner = [tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK]
    out.store(corner, source.load(corner))


@triton.jit
def scaled(x, out, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, 2 * tl.load(x + index, index < count), index < count)


@triton.jit
def routed_by_scores(x, out):
    """Choose an address by the result of a dot, which no capture can know."""
    index = tl.arange(0, 16)
    block = tl.load(x + index[:, None] * 16 + index[None, :])
    best = tl.argmax(tl.dot(block, block), 1)
    tl.store(out + best, index)


@triton.jit
def overflowing(x, out, small, keys):
    """Use sums that wrap round in 8 and 32 bits, and compare numbers that are near the limits of 64."""
    index = tl.program_id(0) * 16 + tl.arange(0, 16)
    byte = tl.load(small + index)
    total = tl.load(x + 128 + (byte + byte)) + tl.load(x + 128 + (byte + byte).to(tl.int32))
    total += tl.load(x + 128 + index * 1103515245 % 97) + tl.load(
        x + 128 + ((index * 99991 + (2**31 - 9)) >> 26)
    )
    tl.store(out + index, total, tl.load(keys + index) < 2**63 - 1)


@triton.jit(noinline=True)
def mark(out, HALF: tl.constexpr):
    tl.store(out + (0 if HALF == "first half" else 8), 1.0)


@triton.jit
def calling(out):
    """Call two forms of one helper, whose names the IR must put in quotes."""
    mark(out + tl.program_id(0), "first half")
    mark(out + tl.program_id(0), "second half")


@triton.jit
def through_a_table(pointers, out):
    """Follow a pointer that is in memory, as a grouped GEMM does."""
    tl.store(out, tl.load(tl.load(pointers).to(tl.pointer_type(tl.float16))))


@triton.jit
def joined(top, bottom, out, TOP_ROWS):
    """Multiply a matrix whose rows lie in two tensors, and clear parts of it. One block may have both."""
    rows, columns = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    pointers = tl.where(rows < TOP_ROWS, top + rows * 16, bottom + (rows - TOP_ROWS) * 16) + columns
    block = tl.load(pointers)
    tl.store(out + rows * 16 + columns, tl.dot(block, block))
    tl.store(pointers, 0.0, columns < 3)


@triton.jit
def shuffled(x, out, sizes, seed):
    """Choose addresses and masks by random numbers, by a histogram, by sorting and by rounding."""
    index = tl.program_id(0) * 8 + tl.arange(0, 8)
    counts = tl.load(sizes + index)
    total = tl.load(x + index, tl.rand(seed, index) > 0.5, 0.0)
    total += tl.load(x + tl.histogram(counts, 8) + index * 8)
    total += tl.load(x + tl.sort(counts, descending=True) + tl.flip(counts, 0) + index * 16)
    total += tl.load(x + tl.clamp(tl.fma(counts * 1.5, 2.0, 1.0) % 7.0, 1.0, 5.0).to(tl.uint32))
    tl.store(out + index, total)


@triton.jit
def chained(out, totals, ready, STEP: tl.constexpr):
    """Wait for a neighbour's running total, as a scan in one pass does."""
    pid, total = tl.program_id(0), 0
    if pid + STEP >= 0:
        while tl.atomic_add(ready + pid + STEP, 0) == 0:
            pass
        total = tl.load(totals + pid + STEP)
    tl.store(totals + pid, total + pid + 1)
    tl.atomic_xchg(ready + pid, 1)
    tl.store(out + total, 1.0)


@triton.jit
def in_tuples(inputs, out, strides, rows, SHAPE: tl.constexpr):
    """Take tensors and strides in tuples, and a constant whose parameter is not marked as one."""
    offsets = tl.arange(0, rows)[:, None] * strides.row + tl.arange(0, SHAPE[1])[None, :] * strides.column
    tl.store(out + offsets, tl.load(inputs[0] + offsets) + tl.load(inputs[1][0] + inputs[1][1] + offsets))
