"""Row-major order, and the banded orders of pto-isa, CATLASS, huawei-csl, Triton and CUTLASS.

A band is a few neighbouring columns, or rows, of tiles. One band is finished before the next begins, so that
the strips of the input that it uses stay in L2. Zigzag bands of two columns visit a 3 x 4 grid in this order:

     0  1 10 11
     2  3  8  9
     4  5  6  7
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from l2sim.base.settings.fields import setting
from l2sim.base.settings.values import SWITCH, described, optional
from l2sim.problems import EXTENT, Ints, ceil_div
from l2sim.schedules.budget import budget_of
from l2sim.schedules.schedule import (
    CATLASS_SOURCE,
    PTO_ISA_SOURCE,
    TRITON_SOURCE,
    Grid,
    Order,
    Schedule,
    row_major,
)

_MAX_GRID_Y = 65535  # A CUDA launch has at most this many blocks along y.
_HUAWEI_CSL_SOURCES = ("huawei-csl/pto-kernels at abe6ecbd", "huawei-csl/pto-dsl at c26eab7a")
_RASTER = described(
    {
        "heuristic": "CUTLASS chooses. It takes `along_m` if the grid has more columns than rows.",
        "along_m": "Each band is a few columns of tiles, and runs down M.",
        "along_n": "Each band is a few rows of tiles, and runs across N.",
    }
)


def band_walk(
    banded: int, swept: int, width: int, serpentine: bool, widen_last: bool = False
) -> tuple[Ints, Ints]:
    """Cut one axis of a grid into bands, and sweep each band along the other axis.

    Args:
        banded: The number of cells on the axis that is cut into bands.
        swept: The number of cells on the other axis.
        width: The number of cells across a band.
        serpentine: Whether every other band is swept backwards.
        widen_last: Whether leftover cells join the last full band, rather than make a narrow one.

    Returns:
        Each cell's coordinates on the banded axis and on the swept axis, in the order of the walk.
    """
    width = min(width, banded)
    bands = banded // width if widen_last else ceil_div(banded, width)
    last_width = banded - (bands - 1) * width
    along, across = np.empty((2, banded * swept), np.int64)
    cells_before_last = (bands - 1) * width * swept
    # All bands but the last are equally wide, so they are filled together. The last is filled alone.
    for part, first_band, count, cells in (
        (slice(cells_before_last), 0, bands - 1, width),
        (slice(cells_before_last, None), bands - 1, 1, last_width),
    ):
        band = np.arange(first_band, first_band + count)[:, None, None]
        step = np.arange(swept)[:, None]
        across[part].reshape(count, swept, cells)[:] = band * width + np.arange(cells)
        backwards = serpentine & (band % 2 == 1)
        along[part].reshape(count, swept, cells)[:] = np.where(backwards, swept - 1 - step, step)
    return across, along


def _bands_in_words(width: int | None, axis: str, zigzag: bool) -> str:
    return f"{'zigzag' if zigzag else 'straight'} bands of {width} tile {axis}"


@dataclass(frozen=True)
class RowMajor(Schedule):
    """The tiles are taken one row after another, with no swizzle.

    In attention, this order changes the head fastest, so the K and V of every head are in use at once.
    """

    family = "row-major"
    sources = _HUAWEI_CSL_SOURCES

    def order(self, grid: Grid) -> Order:
        return Order(*row_major(grid.tiles_m, grid.tiles_n))

    def in_words(self) -> str:
        return "row by row"


@dataclass(frozen=True)
class NGroup(Schedule):
    """The columns of tiles are grouped into bands, and each band is finished before the next begins.

    The band's part of B then stays in L2 while the cores move down M. This is pto-isa's `swizzleCountN`, and
    CATLASS's Nz swizzle. A width of 1 walks down the columns, so it is not the same as `row-major`. In
    attention, a band is `width` heads, and leaving out the width gives the kernel's usual order.
    """

    family = "n-group"
    sources = (PTO_ISA_SOURCE, *_HUAWEI_CSL_SOURCES, CATLASS_SOURCE)
    width: int | None = setting(
        optional(EXTENT),
        "The columns of tiles in a band (`swizzleCountN`). With none, the recipe chooses.",
        None,
    )
    zigzag: bool = setting(
        SWITCH,
        "Whether every other band runs backwards, so that it starts on the rows of A that were just used.",
        True,
    )

    def resolve(self, grid: Grid) -> Schedule:
        return self if self.width else self.replace(width=budget_of(grid.gemm, grid.kernel, grid.soc).width)

    def order(self, grid: Grid) -> Order:
        assert self.width
        n, m = band_walk(grid.tiles_n, grid.tiles_m, self.width, self.zigzag)
        return Order(m, n)

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(width) for width in range(1, grid.tiles_n + 1))

    def in_words(self) -> str:
        return _bands_in_words(self.width, "columns", self.zigzag)


@dataclass(frozen=True)
class MGroup(Schedule):
    """The rows of tiles are grouped into bands, and each band is finished before the next begins.

    The band's part of A then stays in L2 while the cores move across N. This is CATLASS's Zn swizzle, which
    tilelang-ascend and pto-kernels also have.
    """

    family = "m-group"
    sources = (CATLASS_SOURCE,)
    width: int = setting(EXTENT, "The rows of tiles in a band.", 3)
    zigzag: bool = setting(
        SWITCH,
        "Whether every other band runs backwards, so that it starts on the columns of B that were just used.",
        True,
    )

    def order(self, grid: Grid) -> Order:
        return Order(*band_walk(grid.tiles_m, grid.tiles_n, self.width, self.zigzag))

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(width) for width in range(1, grid.tiles_m + 1))

    def in_words(self) -> str:
        return _bands_in_words(self.width, "rows", self.zigzag)


@dataclass(frozen=True)
class Triton(Schedule):
    """This is Triton's grouped order, in which bands of rows all run across N in the same direction.

    Unless the kernel is persistent, each tile goes to the first free core. Tiles that are cut up, by
    `acc_wall=soft` or `separate=partial-sums`, are always dealt to the cores in turn.
    """

    family = "triton"
    sources = (TRITON_SOURCE,)
    group_m: int = setting(EXTENT, "The rows of tiles in a band (`GROUP_SIZE_M`).", 8)
    persistent: bool = setting(
        SWITCH, "Whether one program is launched for each core, instead of one for each tile.", False
    )

    def order(self, grid: Grid) -> Order:
        m, n = band_walk(grid.tiles_m, grid.tiles_n, self.group_m, serpentine=False)
        if self.persistent:
            # Triton's persistent tutorial takes the row from the item's number in the whole grid, and not
            # in its band. That rotates the rows of a short last band.
            top = m // self.group_m * self.group_m
            m = top + np.arange(grid.tiles) % np.minimum(self.group_m, grid.tiles_m - top)
        return Order(m, n)

    @property
    def width(self) -> int:
        return self.group_m

    @property
    def queued(self) -> bool:
        return not self.persistent

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(group_m, persistent=True) for group_m in range(1, min(grid.tiles_m, 32) + 1))

    def in_words(self) -> str:
        programs = "core" if self.persistent else "tile"
        return f"{_bands_in_words(self.group_m, 'rows', zigzag=False)}, with one program for each {programs}"


@dataclass(frozen=True)
class Cutlass(Schedule):
    """This is the order of CUTLASS's cluster launch control on NVIDIA GPUs, whose bands all run one way.

    The swizzle rearranges squares of `max_swizzle` by `max_swizzle` tiles. Tiles that do not fill a whole
    square keep their unswizzled order. As in `triton`, each tile goes to the first free core unless it is cut
    up.
    """

    family = "cutlass"
    sources = ("NVIDIA/cutlass 4.2.0 and 4.7.0",)
    max_swizzle: int = setting(EXTENT, "The width of a band, in tiles (`max_swizzle_size`).", 1)
    raster: str = setting(_RASTER, "The direction in which a band runs (`raster_order`).", "heuristic")

    def order(self, grid: Grid) -> Order:
        tiles_m, tiles_n, width = grid.tiles_m, grid.tiles_n, self.max_swizzle
        along_m = self.raster == "along_m"
        if self.raster == "heuristic":
            along_m = tiles_n > tiles_m or tiles_m > _MAX_GRID_Y
        fast_tiles, slow_tiles = (tiles_m, tiles_n) if along_m else (tiles_n, tiles_m)
        slow, fast = row_major(slow_tiles, fast_tiles)
        squares = fast_tiles // width
        swizzled = (fast < squares * width) & (slow < slow_tiles // width * width)
        fast, slow = (
            np.where(swizzled, fast // width + squares * (slow % width), fast),
            np.where(swizzled, slow // width * width + fast % width, slow),
        )
        return Order(fast, slow) if along_m else Order(slow, fast)

    @property
    def queued(self) -> bool:
        return True

    @classmethod
    def variants(cls, grid: Grid) -> Iterator[Schedule]:
        return (cls(width, raster) for width in (1, 2, 4, 8) for raster in ("along_m", "along_n"))

    def in_words(self) -> str:
        raster = self.raster.title().replace("_", "")
        return f"max_swizzle_size = {self.max_swizzle}, raster_order = {raster}"
