"""MatMulV3's two split-K kernels: when CANN takes them, their sizes, and each core's work.

Both hold a piece of one operand in L1, stream the other past it, and add into fp32 sums in memory. In the
in-core kernel, each core owns a block of C and goes through K in chunks. In the across-cores kernel, each
core sums one run of K into its own copy of C.

In the across-cores kernel, each core's sums cover all of C here, whereas CANN reuses the room of one panel.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from l2sim.base.settings.fields import setting
from l2sim.base.settings.values import choice
from l2sim.frameworks.cann.tiles import Problem
from l2sim.problems import EXTENT, Gemm, Ints, Kernel, align, ceil_div
from l2sim.schedules.plan import Items, Plan, cut_items
from l2sim.schedules.schedule import Grid, Order, Schedule, row_major

IN_CORE, ACROSS_CORES = "in-core", "across-cores"
_LONG_K = 27392  # From this K up, CANN splits any plain GEMM.
_HELD = 384  # L1 holds at most this many rows of A, or columns of B.
_STREAMED = 128  # The other operand passes in pieces of this many columns or rows.


class Split(NamedTuple):
    """The sizes that CANN chooses for a split-K kernel.

    Attributes:
        kind: IN_CORE or ACROSS_CORES.
        rows: The rows of a core's block of C, or of the panel of C on which all the cores work at once.
        columns: The columns of that block or panel.
        chunk: The depth of K that L1 holds at once.
        held: The operand that stays in L1, "a" or "b".
        held_side: The rows of A, or the columns of B, that L1 holds.
        cores: The number of cores that work.
    """

    kind: str
    rows: int
    columns: int
    chunk: int
    held: str
    held_side: int
    cores: int


@dataclass(frozen=True)
class SplitOrder(Schedule):
    """The name of a split-K kernel's order in a result. It orders nothing: `split_plan` makes the Plan."""

    family = "cann-split-k"
    kind: str = setting(choice(IN_CORE, ACROSS_CORES), "who shares K", "")
    block_m: int = setting(EXTENT, "rows of a block or panel of C", 1)
    block_n: int = setting(EXTENT, "its columns", 1)

    def order(self, grid: Grid) -> Order:
        raise NotImplementedError("a split of K is no order of whole tiles")


def choose_split(problem: Problem, fits_l2: bool, converts_b: bool) -> Split | None:
    """Return the split that CANN would make, or None if K stays whole.

    `fits_l2` says whether the base kernel finds a block that fits L2, and `converts_b` whether B is first
    converted to NZ.
    """
    return _in_core(problem, fits_l2, converts_b) or _across_cores(problem)


def is_tiny_fp32(problem: Problem) -> bool:
    """Return whether the inputs have 32 bits, C is at most 64 x 64 and K is deep. CANN splits such a K."""
    m, n, k = problem.sizes
    return problem.gemm.input_bits == 32 and max(m, n) <= 64 and k >= 6144


def _in_core(problem: Problem, fits_l2: bool, converts_b: bool) -> Split | None:
    """Return the in-core split, if one of CANN's four reasons applies and the cores are well enough used."""
    (m, n, k), cores = problem.sizes, problem.cores
    overflows = not fits_l2 and min(m, k) >= 384 and n >= 1024 and m * k >= 737280 and m * n >= 393216 * cores
    conflicts = cores == 24 and problem.is_16_bit and problem.gemm.b_layout == "nk" and k % 16384 == 0
    conflicts &= 1280 <= min(m, n) <= max(m, n) <= 8192 and not converts_b
    slender = k == 1536 and min(m, n) == 384 and max(m, n) >= 49152 and max(m, n) % 128 == 0
    slender &= 4 * m * n <= 0.65 * problem.soc.l2_size_bytes
    if not (k >= _LONG_K or overflows or conflicts or slender):
        return None
    across = ceil_div(n, 3072)
    height = 128 if min(m, n) < 384 else 256 if ceil_div(m, _HELD) * across < cores else _HELD
    rows, columns = _core_block(problem, height, across)
    used_share = m * n / (rows * columns * cores)
    is_poor = columns < 512 or used_share < 0.7
    if 896 <= n <= 2048 and problem.is_aligned(n):
        is_poor = columns <= 640 or used_share < 0.85
    if is_poor and not slender:
        return None
    if slender or 256 < rows <= _HELD:
        height = _HELD
    chunk = problem.elements_in(768 if height == _HELD else 1024)
    return Split(IN_CORE, rows, columns, chunk, "b" if slender and n == 384 else "a", height, cores)


def _core_block(problem: Problem, height: int, across: int) -> tuple[int, int]:
    """Return the rows and columns of C that one core owns, with `across` or more cores along N."""
    (m, n, _), cores = problem.sizes, problem.cores

    def divisors_from(least: int) -> list[int]:
        return [count for count in range(least, cores) if cores % count == 0] + [cores]

    def block(count: int) -> tuple[int, int]:
        rows = align(ceil_div(m, cores // count), problem.elements_in(32))
        return min(rows, m), min(align(ceil_div(n, count), problem.elements_in(256)), n)

    def occupied(sides: tuple[int, int]) -> int:
        return ceil_div(m, sides[0]) * ceil_div(n, sides[1])

    across = divisors_from(across)[0]
    tried = [block(across)]
    if ceil_div(m, height) * across >= cores and occupied(tried[0]) == cores:
        return tried[0]
    for count in divisors_from(max(1, cores // ceil_div(m, height))):
        tried.append(block(count))
        if occupied(tried[-1]) == cores or tried[-1][1] < 1024:
            break
    return max(tried[1:], key=occupied)


def _across_cores(problem: Problem) -> Split | None:
    """Return the split across cores, if K is very long, or if it is deep and C has few tiles."""
    (m, n, k), cores = problem.sizes, problem.cores
    few_tiles = problem.b_is_kn and k >= 384 * cores and ceil_div(m, 128) * ceil_div(n, 128) < cores / 2
    if not (k >= _LONG_K or few_tiles or is_tiny_fp32(problem)):
        return None
    holds_b = m > n and m >= 128 and problem.bytes_of(n) % 32 == 0
    if not problem.is_aligned(m) and (problem.is_aligned(n) or problem.bytes_of(n) <= 256):
        holds_b = False
    if n == 16 and m >= 2048:
        holds_b = False
    chunk = problem.elements_in(768)
    held, other = (min(_HELD, n), m) if holds_b else (min(_HELD, m), n)
    room_bytes = 0.7 * problem.soc.l2_size_bytes / cores - problem.bytes_of(chunk * held)
    longest = max(1, int(room_bytes / (problem.bytes_of(chunk) + 4 * held)))
    if other > longest:
        other = align(ceil_div(other, ceil_div(other, align(longest, _STREAMED))), _STREAMED)
    rows, columns = (other, _HELD) if holds_b else (_HELD, other)
    working = min(cores, ceil_div(k, chunk))
    return Split(ACROSS_CORES, rows, columns, chunk, "b" if holds_b else "a", _HELD, working)


def split_plan(gemm: Gemm, kernel: Kernel, split: Split, step: int) -> Plan:
    """Return each core's work under this split, with cube steps that are `step` deep.

    The Plan's Gemm has the fp32 sums as its output, and has one C for each core if the cores share K. An item
    spans the whole held side, which the real kernel takes 128 at a time through two accumulators.
    """
    sides = (split.held_side, _STREAMED) if split.held == "a" else (_STREAMED, split.held_side)
    kernel = kernel.replace(tile=(*sides, split.chunk), l0_depth=step, resident=split.held, accumulators=2)
    down, across = row_major(ceil_div(gemm.m, split.rows), ceil_div(gemm.n, split.columns))
    sums = gemm.replace(out_dtype="fp32", ldc=None, bias=False, accumulate=False)
    if split.kind == IN_CORE:
        core, group = np.arange(len(down)), np.zeros_like(down)
    else:
        chunks = np.array_split(np.arange(ceil_div(gemm.k, split.chunk)), split.cores)
        ends = [min(gemm.k, (int(run[-1]) + 1) * split.chunk) for run in chunks]
        # So many copies may leave L2 between two chunks, and an addition must then fetch them.
        sums = sums.replace(group_depths=np.diff(ends, prepend=0).tolist(), alignment=1, accumulate=True)
        core = group = np.tile(np.arange(split.cores), len(down))
        down, across = down.repeat(split.cores), across.repeat(split.cores)
    rows, columns = _spans(down, split.rows, gemm.m), _spans(across, split.columns, gemm.n)
    depths = sums.groups.depth_start[group], (sums.groups.depth_start + sums.groups.depth)[group]
    blocks = Items(core, group, down, across, *rows, *columns, 0 * core, *depths)
    plan = Plan(sums, kernel, SplitOrder(split.kind, split.rows, split.columns), split.cores, 1, blocks)
    held_axis, streamed_axis = ("row", "col") if split.held == "a" else ("col", "row")
    for axis, length in ((held_axis, split.held_side), ("k", split.chunk), (streamed_axis, _STREAMED)):
        plan = cut_items(plan, axis, length)
    tiles = {"m": plan.items.row_begin // kernel.tile_m, "n": plan.items.col_begin // kernel.tile_n}
    return replace(plan, items=plan.items._replace(**tiles))


def _spans(position: Ints, length: int, extent: int) -> tuple[Ints, Ints]:
    """Return where each of these blocks of `length` begins and ends, on an axis of `extent` elements."""
    return position * length, np.minimum((position + 1) * length, extent)
