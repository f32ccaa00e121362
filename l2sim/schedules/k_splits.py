"""CATLASS's two schedules that cut K as well as ordering the tiles: stream-K, and split-K on one core.

Take five tiles of four panels each, on three cores. Each entry is a tile and, in brackets, its panels:

              stream-k                     single-core-split-k
    core 0    3[0:3]  0[0:4]               0[0] 1[0]  0[1] 1[1]  0[2] 1[2]  0[3] 1[3]
    core 1    3[3:4] 4[0:2]  1[0:4]        2[0] 3[0]  2[1] 3[1]  2[2] 3[2]  2[3] 3[3]
    core 2    4[2:4]  2[0:4]               4[0]  4[1]  4[2]  4[3]

l2sim/program/k_splits.py says how the partial sums are added up.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import setting
from l2sim.base.settings.values import integer, optional
from l2sim.problems import EXTENT, Ints, ceil_div
from l2sim.problems.kernel import drains_per_tile
from l2sim.schedules.bands import band_walk
from l2sim.schedules.schedule import CATLASS_SOURCE, MAX_TILES, Grid, Order, Schedule, positions_in_runs

_WIDTH = "The rows or columns of tiles in a band (`SwizzleOffset`)."
_DIRECTION = "Direction 0 makes bands of rows, and 1 makes bands of columns (`SwizzleDirection`)."
_SINGLE_CORE_WIDTH = 20


class Parts(NamedTuple):
    """The ranges of K that the cores compute, in the order in which each core takes them.

    `tile` is a place in the schedule's Order. The ranges are in elements, and exclude their ends.
    """

    tile: Ints
    core: Ints
    k_begin: Ints
    k_end: Ints


@dataclass(frozen=True)
class KSplit(Schedule):
    """A schedule that also cuts tiles along K. It needs a kernel that is written for it."""

    sources = (CATLASS_SOURCE,)
    width: int = setting(EXTENT, _WIDTH, 3)
    direction: int | None = setting(integer(0, 1), _DIRECTION, 0)

    @abstractmethod
    def parts(self, grid: Grid) -> Parts | None:
        """Return each core's work, or None if the cores simply take whole tiles in turn."""

    def resolve(self, grid: Grid) -> Schedule:
        if reason := next((reason for applies, reason in self._obstacles(grid) if applies), ""):
            raise InputError(f"schedule {self.family} {reason}")
        return self

    def _obstacles(self, grid: Grid) -> list[tuple[object, str]]:
        """List what the schedule cannot serve, each as whether it applies and the words that say so."""
        gemm, kernel = grid.gemm, grid.kernel
        return [
            (not grid.has_depth, "cuts a GEMM along K, so it cannot order attention or other tasks"),
            (not gemm.is_plain, "takes one GEMM, without batches or groups"),
            (gemm.weights > 1, "cuts K, but fused weights need their whole sums"),
            (kernel.chosen_by, "needs a kernel of your own, since CANN chooses its own order"),
            (kernel.split_k != 1, f"cuts K itself, so split_k must be 1 and not {kernel.split_k}"),
            (kernel.resident, "cuts K, so kernel.resident cannot keep all of K in L1"),
            (kernel.separate or kernel.epilogue_passes, "cannot have kernel.separate or epilogue_passes"),
        ]

    def _in_bands(self, grid: Grid, widen_last: bool = False) -> Order:
        if self.direction == 0:
            return Order(*band_walk(grid.tiles_m, grid.tiles_n, self.width, True, widen_last))
        n, m = band_walk(grid.tiles_n, grid.tiles_m, self.width, True, widen_last)
        return Order(m, n)

    @property
    def _bands(self) -> str:
        return f"zigzag bands of {self.width} tile {'columns' if self.direction else 'rows'}"


@dataclass(frozen=True)
class StreamK(KSplit):
    """This is CATLASS's stream-K, which shares the tiles of a part-filled last round among all the cores.

    The cores take whole tiles in turn, in zigzag bands. The tiles that are left over are laid end to end
    along K, and each core takes an equal run of their panels. It does so before its last whole tile, and
    stores 32-bit sums in a workspace. Once every core has done that, the vector cores add up the sums while
    the cubes multiply their last tiles.
    """

    family = "stream-k"

    def order(self, grid: Grid) -> Order:
        return self._in_bands(grid)

    def parts(self, grid: Grid) -> Parts | None:
        cores, depth, panel_depth = grid.cores, grid.gemm.k, grid.kernel.round_depth
        if not (left_over := grid.tiles % cores):
            return None
        whole, panels = grid.tiles - left_over, ceil_div(depth, panel_depth)
        # Count the panels of all the leftover tiles in one row, and cut it where a core or a tile begins.
        core_starts = _even_starts(left_over * panels, cores)
        cuts = np.union1d(core_starts, np.arange(left_over + 1) * panels)
        tile, first = np.divmod(cuts[:-1], panels)
        shared = Parts(
            whole + tile,
            np.searchsorted(core_starts, cuts[:-1], side="right") - 1,
            first * panel_depth,
            np.minimum((first + np.diff(cuts)) * panel_depth, depth),
        )
        tiles = np.arange(whole)
        unshared = Parts(tiles, tiles % cores, 0 * tiles, np.full(whole, depth))
        last_round = max(0, whole - cores)
        return Parts(
            *(np.insert(one, last_round, other) for one, other in zip(unshared, shared, strict=True))
        )

    def _obstacles(self, grid: Grid) -> list[tuple[object, str]]:
        is_cut = drains_per_tile(grid.gemm, grid.kernel, grid.soc) > 1
        return [*super()._obstacles(grid), (is_cut, "needs a tile whose sums fit L0C")]

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        for direction, side in enumerate((grid.tiles_m, grid.tiles_n)):
            yield from (cls(width, direction) for width in range(1, side + 1))

    def in_words(self) -> str:
        return f"stream-K, in {self._bands}"


@dataclass(frozen=True)
class SingleCoreSplitK(KSplit):
    """This is CATLASS's split-K on one core, which trades loads of A and B for atomic additions to C.

    Each core owns a run of neighbouring tiles. It multiplies the first panel of all of them, then the second,
    and so on, and adds each product to 32-bit sums in memory. Successive tiles share a row or a column, so
    the panel of A or of B stays in L1. If C has a narrower type, the vector cores convert the sums at the
    end. With `kernel.acc_wall=soft`, the pieces of a tile share its panels too.
    """

    family = "single-core-split-k"
    width: int = setting(EXTENT, _WIDTH, _SINGLE_CORE_WIDTH)
    direction: int | None = setting(
        optional(integer(0, 1)), f"{_DIRECTION} With none, it is 0 if M is greater than N.", None
    )

    def resolve(self, grid: Grid) -> Schedule:
        super().resolve(grid)
        return self.replace(direction=int(grid.rows <= grid.gemm.n)) if self.direction is None else self

    def order(self, grid: Grid) -> Order:
        side = grid.tiles_n if self.direction else grid.tiles_m
        last_width = (side - 1) % self.width + 1
        # A narrow last band joins the one before. Upstream's two directions differ at exactly half the width.
        joins = last_width <= self.width // 2 - (self.direction or 0)
        m, n, *_ = self._in_bands(grid, joins)
        across, along = (n, m) if self.direction else (m, n)
        # Every other step along a band crosses it backwards, so that successive tiles are neighbours.
        last_band = max(0, (side - 1) // self.width - joins)
        first = np.minimum(across // self.width, last_band) * self.width
        end = np.where(first == last_band * self.width, side, first + self.width)
        across = np.where(along % 2, first + end - 1 - across, across)
        return Order(along, across) if self.direction else Order(across, along)

    def parts(self, grid: Grid) -> Parts:
        depth, panel_depth = grid.gemm.k, grid.kernel.tile_k
        starts = _even_starts(grid.tiles, grid.cores)
        owned = np.diff(starts)
        counts = owned * ceil_div(depth, panel_depth)
        core, turn = np.arange(grid.cores).repeat(counts), positions_in_runs(counts)
        panel, place = np.divmod(turn, owned[core])
        parts = Parts(
            starts[core] + place, core, panel * panel_depth, np.minimum((panel + 1) * panel_depth, depth)
        )
        by_turn = np.argsort(turn, kind="stable")
        return Parts(*(column[by_turn] for column in parts))

    def _obstacles(self, grid: Grid) -> list[tuple[object, str]]:
        kernel = grid.kernel
        items = grid.tiles * ceil_div(grid.gemm.k, kernel.tile_k)
        return [
            *super()._obstacles(grid),
            (kernel.round_depth != kernel.tile_k, "needs a_depth_ratio and b_depth_ratio to be 1"),
            (items > MAX_TILES, f"makes {items:,} work items here; the limit is {MAX_TILES:,}"),
        ]

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        # Every panel of every tile is an item, so each order is slow to time and few are tried.
        for direction, side in enumerate((grid.tiles_m, grid.tiles_n)):
            widths = {min(width, side) for width in (2, 4, 8, _SINGLE_CORE_WIDTH, side)}
            yield from (cls(width, direction) for width in sorted(widths))

    def in_words(self) -> str:
        return f"split-K on one core, in {self._bands}"


def _even_starts(count: int, cores: int) -> Ints:
    """Share out `count` things, with any extra ones to the first cores. Return each start, and the end."""
    each, extra = divmod(count, cores)
    starts: Ints = np.arange(cores + 1) * each + np.minimum(np.arange(cores + 1), extra)
    return starts
