"""The Plan: which core computes which part of the product, and in what order.

A schedule orders the tiles of one group. `make_plan` applies it to every group, batch entry and slice of K,
and deals the resulting work items to the cores.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Ints, Kernel, ceil_div
from l2sim.problems.kernel import sub_tile
from l2sim.schedules.k_splits import KSplit
from l2sim.schedules.schedule import MAX_TILES, Grid, Schedule, find_fault, positions_in_runs


class Items(NamedTuple):
    """Work items, as one array for each column. An item is a tile, or a piece of one, over a range of K.

    `group` is the item's group or batch entry, `m` and `n` are its tile's coordinates, and `k_slice` is its
    slice under split-K. The ranges are in elements, and exclude their ends.
    """

    core: Ints
    group: Ints
    m: Ints
    n: Ints
    row_begin: Ints
    row_end: Ints
    col_begin: Ints
    col_end: Ints
    k_slice: Ints
    k_begin: Ints
    k_end: Ints


@dataclass(frozen=True, eq=False)
class Plan:
    """The work items of one GEMM, each with its core. A core runs its items in the order listed.

    If the Plan is `queued`, `items.core` is only what would happen if all items took equally long.

    Attributes:
        cores: The number of cores that could be given work. `block_dim` counts those that must be launched.
        slices: The number of slices into which split-K cuts K.
        whole_tiles: Whether no item is a piece of a tile.
        b_slots: If B lies in a workspace, the number of matrices there, which the groups use in turn. It is
            otherwise 0.
    """

    gemm: Gemm
    kernel: Kernel
    schedule: Schedule
    cores: int
    slices: int
    items: Items
    whole_tiles: bool = True
    b_slots: int = 0

    def __len__(self) -> int:
        return len(self.items.core)

    @property
    def tiles(self) -> int:
        return count_tiles(self.gemm, self.kernel)

    @property
    def block_dim(self) -> int:
        return int(self.items.core.max()) + 1

    @property
    def cuts_k(self) -> bool:
        """Whether the schedule cuts tiles along K, as stream-K does. Split-K makes `slices` instead."""
        return isinstance(self.schedule, KSplit) and not self.whole_tiles

    @property
    def queued(self) -> bool:
        """Whether each item goes to the first free core.

        The pieces of a tile must stay on one core, so tiles that are cut up are always dealt out in turn.
        """
        return self.schedule.queued and self.whole_tiles

    def digest(self) -> bytes:
        """Return a hash that is equal for Plans of one GEMM and kernel that give each core the same items."""
        items = self.items
        columns = [self.tile_numbers()] if self.whole_tiles else items
        digest = hashlib.sha256(bytes([self.queued]) + self.schedule.family.encode() * self.cuts_k)
        for column in (items.core, *columns):
            digest.update(column.astype(np.int32).data)
        return digest.digest()

    def tile_numbers(self) -> Ints:
        """Return where each item's tile stands in row-major order, which no schedule changes."""
        items, groups, kernel = self.items, self.gemm.groups, self.kernel
        tiles_n = ceil_div(self.gemm.n, kernel.tile_n)
        numbers = items.m * tiles_n + items.n
        if len(groups.rows) > 1:
            tile_rows = ceil_div(groups.rows, kernel.tile_m) * (groups.depth > 0)
            skipped = np.cumsum(tile_rows) - tile_rows - groups.row_start // kernel.tile_m
            numbers += (skipped * tiles_n)[items.group]
        return numbers + items.k_slice * self.tiles if self.slices > 1 else numbers

    def waves(self) -> Ints:
        """Return each item's place in its core's list. All the cores' first items make wave 0."""
        waves = np.empty(len(self), np.int64)
        waves[self._by_core()] = positions_in_runs(np.bincount(self.items.core))
        return waves

    def successors(self) -> Ints:
        """Return for each item the index of the next item on its core, or -1 if it is the last."""
        by_core, following = self._by_core(), np.full(len(self), -1)
        same_core = np.diff(self.items.core[by_core]) == 0
        following[by_core[:-1][same_core]] = by_core[1:][same_core]
        return following

    def _by_core(self) -> Ints:
        # NumPy sorts 16-bit integers by radix, which is faster.
        return np.argsort(self.items.core.astype(np.int16), kind="stable")


def count_tiles(gemm: Gemm, kernel: Kernel) -> int:
    """Count the tiles of C in all groups and batch entries. A group with no depth has none."""
    tile_rows = ceil_div(gemm.groups.rows[gemm.groups.depth > 0], kernel.tile_m)
    return int(tile_rows.sum()) * ceil_div(gemm.n, kernel.tile_n)


def make_plan(gemm: Gemm, kernel: Kernel, soc: Soc, schedule: Schedule) -> Plan:
    """Order each group's tiles, check that they cover it, and deal the whole list to the cores."""
    if (kernel.block_dim or 0) > soc.cores:
        raise InputError(f"block_dim is {kernel.block_dim}; {soc.name} allows 1 to {soc.cores}")
    largest = Grid.largest(gemm, kernel, soc)
    heights, slices, parts = _groups_and_slices(gemm, kernel, largest.cores)
    if not heights:
        return Plan(gemm, kernel, schedule, largest.cores, 1, Items(*[parts[0]] * len(Items._fields)))
    ordered = {rows: _order_group(schedule, Grid(gemm, kernel, soc, rows)) for rows in set(heights)}
    if len(ordered) == 1:
        schedule = ordered[heights[0]].schedule
    # Groups of equal height share one order, and every slice of K repeats all the groups.
    columns = [ordered[rows].columns for rows in heights] * slices
    core, m, n, row_begin, row_end, col_begin, col_end = (
        columns[0] if len(columns) == 1 else map(np.concatenate, zip(*columns, strict=True))
    )
    group, k_slice, k_begin, k_end = parts.repeat([len(part[0]) for part in columns], axis=1)
    if gemm.group_rows:
        top = gemm.groups.row_start[group]
        m, row_begin, row_end = m + top // kernel.tile_m, row_begin + top, row_end + top
    waves = ceil_div(len(m), largest.cores)
    in_turn = np.arange(largest.cores)[None].repeat(waves, axis=0).ravel()[: len(m)]
    core = np.where(core < 0, in_turn, core)
    items = Items(core, group, m, n, row_begin, row_end, col_begin, col_end, k_slice, k_begin, k_end)
    whole_tiles = all(group.whole_tiles for group in ordered.values())
    if isinstance(schedule, KSplit) and (cut := schedule.parts(largest)):
        tiles = Items(*(column[cut.tile] for column in items))
        items, whole_tiles = tiles._replace(core=cut.core, k_begin=cut.k_begin, k_end=cut.k_end), False
    return Plan(gemm, kernel, schedule, largest.cores, slices, items, whole_tiles)


@lru_cache(maxsize=16)
def _groups_and_slices(gemm: Gemm, kernel: Kernel, cores: int) -> tuple[list[int], int, Ints]:
    """Return the heights of the groups that have work, the number of slices of K, and a table of parts.

    The table has a column for each such group in each slice. Its four rows are the group, the slice and the
    two ends of the range of K. No schedule changes any of this, so a search computes it once.
    """
    groups = gemm.groups
    live = np.flatnonzero((groups.rows > 0) & (groups.depth > 0))
    tiles = count_tiles(gemm, kernel)
    slices = _count_slices(kernel, tiles, cores, int(groups.depth[live].min())) if tiles else 1
    if tiles * slices > MAX_TILES:
        raise InputError(
            f"{gemm} in {kernel.tile_m}x{kernel.tile_n} tiles is {tiles * slices:,} work items; "
            f"the limit is {MAX_TILES:,}"
        )
    group = np.tile(live, slices)
    k_slice = np.repeat(np.arange(slices), len(live))
    k_begin, k_end = (
        groups.depth_start[group] + _slice_start(index, slices, groups.depth[group], kernel.round_depth)
        for index in (k_slice, k_slice + 1)
    )
    return groups.rows[live].tolist(), slices, np.array([group, k_slice, k_begin, k_end])


class _OrderedGroup(NamedTuple):
    """One group's items, and the resolved schedule that ordered them.

    The columns are the core, which is -1 if the items are dealt in turn; `m` and `n`; and the four bounds.
    """

    schedule: Schedule
    columns: tuple[Ints, ...]
    whole_tiles: bool


def _order_group(schedule: Schedule, grid: Grid) -> _OrderedGroup:
    resolved = schedule.resolve(grid)
    order = resolved.order(grid)
    if fault := find_fault(order, grid):
        raise InputError(f"schedule {resolved} does not cover the output exactly once: {fault}")
    core = np.full(len(order.m), -1) if order.core is None else order.core
    bounds = order.pieces or grid.bounds(order.m, order.n)
    return _OrderedGroup(resolved, (core, order.m, order.n, *bounds), order.pieces is None)


def _count_slices(kernel: Kernel, tiles: int, cores: int, depth: int) -> int:
    if isinstance(kernel.split_k, str):
        return automatic_slices(tiles, cores, depth, kernel.round_depth)
    panels = ceil_div(depth, kernel.round_depth)
    if kernel.split_k > panels:
        raise InputError(
            f"split_k is {kernel.split_k}; it must be at most the number of K panels, {panels} "
            f"(a depth of {depth} in panels of {kernel.round_depth})"
        )
    return kernel.split_k


def automatic_slices(tiles: int, cores: int, depth: int, panel_depth: int) -> int:
    """Return the number of slices of K that CATLASS chooses, which is what `split_k="auto"` means."""
    cap = 2 if depth <= 1024 else 4 if depth <= 2048 else 8 if depth <= 4096 else 16
    slices = max(1, min(cap, cores // tiles))
    while tiles < cores and slices < cap and tiles * slices > (slices - 1) * cores:
        slices += 1
    least = 4 if depth > 32768 else 2 if depth > 8192 else 1
    return min(max(slices, least), ceil_div(depth, panel_depth))


def _slice_start(index: Ints, slices: int, depth: Ints, panel_depth: int) -> Ints:
    """Return where in K slice `index` begins. The first slices take any panels that are left over."""
    each, extra = np.divmod(ceil_div(depth, panel_depth), slices)
    start: Ints = np.minimum(depth, panel_depth * (index * each + np.minimum(index, extra)))
    return start


def sub_tiled(plan: Plan, soc: Soc) -> Plan:
    """Cut up tiles that overflow L0C, as some compilers do. Each piece has its own loads and store.

    Under split-K on one core the pieces share their tile's loads, so they stay one item.
    """
    rows, columns = sub_tile(plan.gemm, plan.kernel, soc)
    if (rows, columns) == (plan.kernel.tile_m, plan.kernel.tile_n) or plan.cuts_k:
        return plan
    return cut_items(cut_items(plan, "row", rows), "col", columns)


def cut_items(plan: Plan, axis: str, length: int) -> Plan:
    """Cut every item along "row", "col" or "k" into pieces that follow one another on its core."""
    begin, end = f"{axis}_begin", f"{axis}_end"
    whole = plan.items._asdict()
    counts = ceil_div(whole[end] - whole[begin], length)
    if counts.sum() > MAX_TILES:
        raise InputError(
            f"M={plan.gemm.m} N={plan.gemm.n} K={plan.gemm.k} in pieces of {plan.kernel.tile} tiles "
            f"is {counts.sum():,} work items; "
            f"the limit is {MAX_TILES:,}"
        )
    pieces = {name: np.repeat(column, counts) for name, column in whole.items()}
    pieces[begin] += positions_in_runs(counts) * length
    pieces[end] = np.minimum(pieces[end], pieces[begin] + length)
    return replace(plan, items=Items(**pieces), whole_tiles=False)
