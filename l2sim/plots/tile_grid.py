"""The tile order, drawn on the grid of C."""

from typing import TYPE_CHECKING, Any

import numpy as np

from l2sim.errors import InputError
from l2sim.plots import style
from l2sim.program.listing import TileOrder
from l2sim.results import Result
from l2sim.schedules.plan import Plan
from l2sim.studies.timeline import Timeline, case_of
from l2sim.workload.arithmetic import Ints, ceil_div

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_DRAWN_TILES = 2**17
_MAX_NUMBERED_SIDE = 20
_MAX_OUTLINED_TILES = 2**13
_DISC = 0.4  # radius in tiles of a tile whose every read misses


def draw_waves(result: Result | TileOrder, ax: "Axes") -> None:
    _draw(result, ax, by_wave=True)


def draw_cores(result: Result | TileOrder, ax: "Axes") -> None:
    _draw(result, ax, by_wave=False)


def _draw(result: Result | TileOrder, ax: "Axes", by_wave: bool) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.ticker import MaxNLocator

    plan = result._plan if isinstance(result, TileOrder) else case_of(result).plan
    if len(plan) > MAX_DRAWN_TILES:
        raise InputError(f"there are {len(plan):,} tiles; at most {MAX_DRAWN_TILES:,} are drawn")
    runs = None if isinstance(result, TileOrder) else Timeline(result).phases[0].items
    cores = plan.items.core if runs is None else runs["core"]
    values = _waves(cores) if by_wave else cores
    left, right, top, bottom, planes = _bounds(plan)
    corners = np.stack([left, top, right, top, right, bottom, left, bottom], axis=1).reshape(-1, 4, 2)
    tiles = PolyCollection(list(corners), array=values, cmap=style.COLOUR_MAP, lw=0, antialiased=False)
    tiles.set_rasterized(len(plan) > _MAX_OUTLINED_TILES)
    tiles.set_clim(-0.5, values.max() + 0.5)
    ax.add_collection(tiles)
    ax.set(xlim=(0, right.max()), ylim=(bottom.max(), 0))
    if len(plan) <= _MAX_OUTLINED_TILES:
        _outline(ax, corners, values)
    if max(right.max(), bottom.max()) <= _MAX_NUMBERED_SIDE:
        for x, y, value in zip(left, top, values, strict=True):
            colour = "white" if value < values.max() / 2 else "black"
            ax.text(x + 0.06, y + 0.08, str(value), color=colour, va="top", fontsize="x-small")
    if runs is not None:
        _mark_misses(ax, corners, runs["misses"] / np.maximum(1, runs["hits"] + runs["misses"]))

    whole = {"integer": True, "min_n_ticks": 1}
    meaning = "wave (tiles that its core has done before)" if by_wave else "core (index)"
    ax.figure.colorbar(tiles, ax=ax, label=meaning, ticks=MaxNLocator(**whole))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(**whole))
    where = result._soc.name if isinstance(result, TileOrder) else result.soc
    stacked = f", {planes} matrices or K slices stacked" * (planes > 1)
    labels = f"N (tiles of {plan.kernel.tile_n} columns)", f"M (tiles of {plan.kernel.tile_m} rows{stacked})"
    style.dress(ax, style.caption(plan.gemm, where, plan.schedule), *labels, grid=False)


def _waves(cores: Ints) -> Ints:
    """Each item's place in its own core's list."""
    by_core = np.argsort(cores, kind="stable")
    waves = np.empty_like(cores)
    waves[by_core] = np.arange(len(cores)) - np.searchsorted(cores[by_core], cores[by_core])
    return waves


def _bounds(plan: Plan) -> tuple[Any, Any, Any, Any, int]:
    """Each item's sides, in tiles. Outputs that would cover each other go one below the other."""
    items, gemm, kernel = plan.items, plan.gemm, plan.kernel
    outputs = 1 if gemm.group_rows else len(gemm.groups.rows)
    drop = (items.k_slice * outputs + items.group % outputs) * ceil_div(gemm.m, kernel.tile_m)
    top, bottom = (drop + rows / kernel.tile_m for rows in (items.row_begin, items.row_end))
    return items.col_begin / kernel.tile_n, items.col_end / kernel.tile_n, top, bottom, outputs * plan.slices


def _outline(ax: "Axes", corners: Any, values: Ints) -> None:
    """Draw every side but those between two tiles of one value."""
    from matplotlib.collections import LineCollection

    sides = np.sort(np.stack([corners, np.roll(corners, 1, axis=1)], axis=2), axis=2).reshape(-1, 4)
    distinct, counts = np.unique(np.column_stack([sides, values.repeat(4)]), axis=0, return_counts=True)
    ax.add_collection(
        LineCollection(list(distinct[counts == 1, :4].reshape(-1, 2, 2)), colors="white", lw=0.6)
    )


def _mark_misses(ax: "Axes", corners: Any, miss_rates: Any) -> None:
    from matplotlib.collections import EllipseCollection

    corners, miss_rates = corners[miss_rates > 0], miss_rates[miss_rates > 0]
    widths, heights = ((corners[:, 2] - corners[:, 0]) * 2 * _DISC * np.sqrt(miss_rates)[:, None]).T
    place = {"units": "xy", "offsets": corners.mean(axis=1), "offset_transform": ax.transData}
    look = {"facecolors": style.VERMILION, "edgecolors": "white", "linewidths": 0.3, "zorder": 2}
    if len(corners):
        discs = EllipseCollection(widths, heights, 0, **place, **look)  # type: ignore[arg-type]
        discs.set_rasterized(len(corners) > _MAX_OUTLINED_TILES)
        ax.add_collection(discs, autolim=False)
    label = f"area: share of the tile's reads that miss L2 (largest {miss_rates.max(initial=0):.0%})"
    ax.plot([], [], "o", color=style.VERMILION, label=label)
    style.legend(ax)
