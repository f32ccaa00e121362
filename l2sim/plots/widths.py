"""Time and memory traffic against the width of a band."""

import re
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING

from l2sim.errors import InputError
from l2sim.hardware.assumptions import DEFAULT
from l2sim.plots import style
from l2sim.schedules.bands import NGroup
from l2sim.settings.units import BYTES
from l2sim.studies.timeline import case_of
from l2sim.tuning.ranking import Candidate, Ranking

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BARS = 14
_NAME_COLUMNS = 56


def draw_ranking(ranking: Ranking, ax: "Axes") -> None:
    """The widths, if only they were searched; otherwise the fastest of each tile or family."""
    if any(one.name != one.schedule for one in ranking.candidates):
        return draw_tiles(ranking, ax)
    widths_only = len(_plain_widths(ranking)) == len(ranking.candidates)
    return (draw_widths if widths_only else draw_schedules)(ranking, ax)


def draw_widths(ranking: Ranking, ax: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator

    by_width = _plain_widths(ranking)
    if not by_width:
        raise InputError("the widths picture needs a search that includes n-group")
    widths, candidates = list(by_width), list(by_width.values())
    low, high = zip(*map(_time_range, candidates), strict=True)
    ax.plot(widths, [one.time_us for one in candidates], ".-", color=style.BLUE, label="time")
    ax.fill_between(widths, low, high, color=style.BLUE, alpha=0.2, lw=0, label="time, other assumptions")
    for one, label, marker, colour in (
        (ranking.recipe, "recipe", "s", style.BLACK),
        (ranking.recommended, "recommended", "o", style.GREEN),
    ):
        if one in candidates:
            look = {"ms": 11, "mew": 2, "mfc": "none", "mec": colour, "zorder": 4}
            ax.plot([one.width], [one.time_us], marker, label=f"{label}: {one.width}", **look)  # type: ignore[arg-type]
    for name, width in ranking.cliffs.items():
        if width:
            which, dashes = ("", "--") if name == DEFAULT else (" at safe capacity", ":")
            ax.axvline(width, color=style.VERMILION, ls=dashes, label=f"cliff{which}: {width}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set_ylim(0, max(high) * 1.05)
    style.dress(ax, _title(ranking), "width, swizzleCountN (tile columns)", "time (µs)")

    traffic = ax.twinx()
    read_gib = [one.result.memory_read_bytes / BYTES["GiB"] for one in candidates]
    traffic.plot(widths, read_gib, "-.", color=style.ORANGE, label="read from memory")
    traffic.set_ylim(0, max(read_gib) * 2.2 or 1)
    traffic.set_ylabel("read from memory (GiB)")
    style.legend(ax, traffic, columns=4)


def draw_schedules(ranking: Ranking, ax: "Axes") -> None:
    _draw_fastest(ranking, ax, lambda one: one.schedule.partition(":")[0], "fastest of each family")


def draw_tiles(ranking: Ranking, ax: "Axes") -> None:
    _draw_fastest(ranking, ax, lambda one: one.tile, "fastest with each tile")


def _draw_fastest(ranking: Ranking, ax: "Axes", kind_of: Callable[[Candidate], object], meaning: str) -> None:
    """The best of each kind, with the recipe and the recommendation."""
    fastest: dict[object, Candidate] = {}
    for one in ranking.candidates:
        fastest.setdefault(kind_of(one), one)
    chosen = [*list(fastest.values())[:_MAX_BARS], ranking.recipe, ranking.recommended]
    shown = sorted({one.name: one for one in chosen}.values(), key=lambda one: -one.time_us)
    roles = {ranking.recipe.name: " (recipe)", ranking.recommended.name: " (recommended)"}
    names = [
        re.sub("--(tile|schedule|set) |kernel[.]", "", one.name) + roles.get(one.name, "") for one in shown
    ]
    places, (low, high) = range(len(shown)), zip(*map(_time_range, shown), strict=True)
    ax.plot([one.time_us for one in shown], places, "o", color=style.BLUE, label="time")
    ax.hlines(places, low, high, lw=7, alpha=0.3, color=style.BLUE, label="time, other assumptions")
    ax.set_yticks(places, [textwrap.fill(style.literal(name), _NAME_COLUMNS) for name in names])
    ax.tick_params(axis="y", labelsize="x-small")
    style.dress(ax, _title(ranking), "time (µs)", meaning)
    style.legend(ax)


def _plain_widths(ranking: Ranking) -> dict[int, Candidate]:
    plain = {one.width: one for one in ranking.candidates if one.width and one.name == str(NGroup(one.width))}
    return dict(sorted(plain.items()))


def _time_range(candidate: Candidate) -> tuple[float, float]:
    return min(candidate.times_us.values()), max(candidate.times_us.values())


def _title(ranking: Ranking) -> str:
    result = ranking.recipe.result
    return style.caption(case_of(result).gemm, result.soc)


PICTURES = {
    Ranking: {"auto": draw_ranking, "widths": draw_widths, "schedules": draw_schedules, "tiles": draw_tiles}
}
