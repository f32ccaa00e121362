"""Draws what tuning found, for one problem or for a list of shapes."""

import re
import textwrap
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from l2sim.base.errors import InputError
from l2sim.base.settings.units import BYTES
from l2sim.hardware import DEFAULT
from l2sim.plots import style
from l2sim.running.traces.rerun import work_of
from l2sim.search.tuning.ranking import Candidate, OrderRanking, Ranking, first_of_each
from l2sim.search.tuning.tunings import Dispatch, ShapeTuning

_MAX_BARS = 14
_NAME_COLUMNS = 56
_MAX_SHAPES = 24
_MAX_NAMED_LINES = 8
# For each family of orders with a width, this says what its bands hold, and has the colours of its two lines.
_BANDS = {
    "n-group": ("columns", style.BLUE, style.ORANGE),
    "m-group": ("rows", style.PURPLE, style.BLACK),
    "triton": ("rows (Triton)", style.GREEN, style.ORANGE),
}


def draw_ranking(ranking: Ranking, ax: Axes) -> None:
    """Draw the widths if only they were searched, and otherwise the fastest of each tile or family."""
    if any(candidate.name != candidate.schedule for candidate in ranking.candidates):
        return draw_tiles(ranking, ax)
    plain = {found.name for line in _plain_widths(ranking).values() for found in line}
    others = {found.name for found in ranking.candidates} - plain
    # A baseline such as row-major takes part in every search, so it does not count as another family.
    widths_only = not others or (others == {ranking.baseline.name} and len(plain) > 1)
    return (draw_widths if widths_only else draw_schedules)(ranking, ax)


def draw_widths(ranking: Ranking, ax: Axes) -> None:
    """Draw the time and the reads from memory at each width, with a line for each direction of the bands.

    The shading covers only the assumptions under which a width was run. Widths far from the best have the
    analytic engine's times.
    """
    lines = _plain_widths(ranking)
    if not (lines and isinstance(ranking, OrderRanking)):
        raise InputError(f"the widths picture needs a search that includes one of {', '.join(_BANDS)}")
    traffic = ax.twinx()
    for family, candidates in lines.items():
        bands, time_colour, traffic_colour = _BANDS[family]
        which = f", bands of {bands}" if len(lines) > 1 else ""
        widths = [candidate.width or 0 for candidate in candidates]
        times_us = [candidate.time_us for candidate in candidates]
        ax.plot(widths, times_us, ".-", color=time_colour, label=f"time{which}")
        low, high = zip(*map(_time_range, candidates), strict=True)
        label = None if ax.collections else "time under other assumptions"
        ax.fill_between(widths, low, high, color=time_colour, alpha=0.2, lw=0, label=label)
        read_gib = [candidate.result.memory_read_bytes / BYTES["GiB"] for candidate in candidates]
        traffic.plot(widths, read_gib, "-.", color=traffic_colour, label=f"read from memory{which}")
    drawn = [candidate for candidates in lines.values() for candidate in candidates]
    for candidate, label, marker, colour in (
        (ranking.baseline, "baseline", "s", style.BLACK),
        (ranking.recommended, "recommended", "o", style.GREEN),
    ):
        if candidate.width and (candidate in drawn or candidate.schedule == "row-major"):
            look: dict[str, Any] = {"ms": 11, "mew": 2, "mfc": "none", "mec": colour, "zorder": 4}
            direction = f" {_BANDS[candidate.family][0]}" if len(lines) > 1 and candidate in drawn else ""
            label = f"{label}: {candidate.width}{direction}"
            ax.plot([candidate.width], [candidate.time_us], marker, label=label, **look)
    for name, cliff in ranking.cliffs.items():
        if cliff:
            which, dashes = ("L2", "--") if name == DEFAULT else ("pto-isa's share of L2", ":")
            whose = "columns overflow" if len(lines) > 1 else "overflows"
            ax.axvline(cliff, color=style.VERMILION, ls=dashes, label=f"{whose} {which} from width {cliff}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set_ylim(0, 1.05 * max(_time_range(candidate)[1] for candidate in drawn))
    most_gib = max(candidate.result.memory_read_bytes for candidate in drawn) / BYTES["GiB"]
    traffic.set(ylim=(0, most_gib * 2.2 or 1), ylabel="read from memory (GiB)")
    meaning = "width, swizzleCountN (tile columns)" if list(lines) == ["n-group"] else "width (tiles)"
    style.dress(ax, _title(ranking), meaning, "time (µs)", traffic)


def draw_schedules(ranking: Ranking, ax: Axes) -> None:
    _draw_fastest(ranking, ax, lambda run: run.family, "fastest order of each family")


def draw_tiles(ranking: Ranking, ax: Axes) -> None:
    _draw_fastest(ranking, ax, lambda run: run.tiling, "fastest kernel with each tile")


def _draw_fastest(ranking: Ranking, ax: Axes, kind_of: Callable[[Candidate], object], meaning: str) -> None:
    """Draw the fastest candidate of each kind, with the baseline and the recommendation."""
    fastest = first_of_each(ranking.candidates, kind_of)
    chosen = [*list(fastest.values())[:_MAX_BARS], ranking.baseline, ranking.recommended]
    by_name = {candidate.name: candidate for candidate in chosen}
    shown = sorted(by_name.values(), key=lambda candidate: -candidate.time_us)
    roles = {ranking.baseline.name: " (baseline)", ranking.recommended.name: " (recommended)"}
    names = [
        re.sub("--(tile|schedule|set) |kernel[.]", "", candidate.name) + roles.get(candidate.name, "")
        for candidate in shown
    ]
    places, (low, high) = range(len(shown)), zip(*map(_time_range, shown), strict=True)
    ax.plot([candidate.time_us for candidate in shown], places, "o", color=style.BLUE, label="time")
    ax.hlines(places, low, high, lw=7, alpha=0.3, color=style.BLUE, label="time under other assumptions")
    ax.set_yticks(
        places, [textwrap.fill(style.literal(name), _NAME_COLUMNS) for name in names], size="x-small"
    )
    style.dress(ax, _title(ranking), "time (µs)", meaning)


def _plain_widths(ranking: Ranking) -> dict[str, list[Candidate]]:
    """Return, for each family of bands, the candidates that set nothing but their width, narrowest first."""
    plain = [found for found in ranking.candidates if found.name == found.schedule and "," not in found.name]
    plain = sorted((found for found in plain if found.width), key=lambda found: found.width or 0)
    lines = {family: [found for found in plain if found.family == family] for family in _BANDS}
    return {family: candidates for family, candidates in lines.items() if candidates}


def _time_range(candidate: Candidate) -> tuple[float, float]:
    return min(candidate.times_us.values()), max(candidate.times_us.values())


def _title(ranking: Ranking) -> str:
    return style.caption(work_of(ranking.baseline.result), ranking.baseline.result.soc)


def draw_gains(tuning: ShapeTuning, ax: Axes) -> None:
    """Draw the gain of the shapes that take the most time in all, with the longest on top."""
    rows = sorted(tuning.rows, key=lambda row: row.shape.count * row.baseline_time_us)[-_MAX_SHAPES:]
    socs, places = list(tuning.totals), range(len(rows))
    low, high = zip(*((100 * gain for gain in row.gain_range) for row in rows), strict=True)
    ax.plot([100 * row.gain for row in rows], places, "o", color=style.BLUE, label="main prediction")
    ax.hlines(places, low, high, lw=7, alpha=0.3, color=style.BLUE, label="under other assumptions")
    ax.axvline(0, color=style.BLACK, lw=0.8)
    names = (f"{row.shape.name} on {row.soc}" if len(socs) > 1 else row.shape.name for row in rows)
    ax.set_yticks(places, [style.literal(name[:60]) for name in names], fontsize="small")
    count = len(tuning.rows)
    which = f"the {_MAX_SHAPES} longest of {count:,} shapes" if count > _MAX_SHAPES else "shape"
    style.dress(ax, style.caption(*socs), "time saved against the baseline (%)", which)


def draw_losses(dispatch: Dispatch, ax: Axes) -> None:
    """Draw each shape's losses as a line, and the baseline's at the same values of M as crosses."""
    checks, socs = dispatch.checks, list(dispatch.kernels)
    tables = list(dict.fromkeys((check.soc, check.name) for check in checks))
    for place, (soc, name) in enumerate(tables):
        points = sorted(
            (check.m, 100 * check.loss) for check in checks if (check.soc, check.name) == (soc, name)
        )
        label = style.literal((f"{name} on {soc}" if len(socs) > 1 else name)[:40])
        ax.plot(*zip(*points, strict=True), "o-", label=label if place < _MAX_NAMED_LINES else None)
    sizes, losses = [check.m for check in checks], [100 * check.baseline_loss for check in checks]
    ax.plot(sizes, losses, "x", color=style.BLACK, alpha=0.5, label="baseline")
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    style.dress(ax, style.caption(*socs), "M (rows)", "time lost against tuning each M alone (%)")


PICTURES: style.Pictures = {
    Ranking: {"auto": draw_ranking, "widths": draw_widths, "schedules": draw_schedules, "tiles": draw_tiles},
    Dispatch: {"losses": draw_losses},
    ShapeTuning: {"gains": draw_gains},
}
