"""Pictures of what `size` found."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from l2sim.errors import InputError
from l2sim.plots import style
from l2sim.plots.scales import scaled
from l2sim.studies.axes import show
from l2sim.studies.sizing import RAISE, Sizing, Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_sizing(sizing: Sizing, ax: "Axes") -> None:
    """The frontier if it was found; otherwise the first of the other answers."""
    answers = (sizing.frontier, sizing.l2_trials, sizing.bandwidth_trials, sizing.upgrades)
    pictures = (draw_frontier, draw_l2, draw_bandwidth, draw_upgrades)
    next((draw for draw, found in zip(pictures, answers, strict=True) if found), draw_l2)(sizing, ax)


def _check_found(answers: Sequence[object], question: str) -> None:
    if not answers:
        raise InputError(f"the {question} picture needs find={question}")


def draw_l2(sizing: Sizing, ax: "Axes") -> None:
    _check_found(sizing.l2_trials, "l2")
    _draw_scan(sizing, ax, "l2_size", sizing.l2_trials, sizing.smallest_l2)


def draw_bandwidth(sizing: Sizing, ax: "Axes") -> None:
    _check_found(sizing.bandwidth_trials, "bandwidth")
    _draw_scan(sizing, ax, "memory_bandwidth", sizing.bandwidth_trials, sizing.least_bandwidth)


def _draw_scan(sizing: Sizing, ax: "Axes", key: str, trials: Sequence[Trial], answer: Trial | None) -> None:
    x_label, places = scaled(key, [getattr(trial, key) for trial in trials])
    losses, allowed = 100 * np.array([trial.loss for trial in trials], float), 100 * sizing.within
    ax.plot(places, losses, ".-", color=style.BLUE, label="loss")
    ax.axhline(allowed, color=style.VERMILION, ls="--", label=f"allowed: {allowed:g}%")
    if answer:
        at, label = trials.index(answer), f"least that passes: {show(key, getattr(answer, key))}"
        ax.plot(places[at], losses[at], "o", ms=11, mew=2, mfc="none", mec=style.GREEN, label=label)
    # Starved chips lose hundreds of per cent, which would flatten the few that decide the answer.
    ax.set_yscale("symlog", linthresh=10, linscale=1.5)
    ax.set_yticks(
        [
            tick
            for tick in (-50, -20, -10, -5, 0, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
            if _shows(ax, tick)
        ]
    )
    ax.yaxis.set_major_formatter("{x:,g}")
    y_label = f"time lost against {sizing.reference} (%)"
    style.dress(ax, style.caption(sizing.soc, "logarithmic above 10%"), x_label, y_label)
    style.legend(ax)


def _shows(ax: "Axes", y: float) -> bool:
    low, high = ax.get_ylim()
    return low <= y <= high


def draw_frontier(sizing: Sizing, ax: "Axes") -> None:
    _check_found(sizing.frontier, "frontier")
    x_label, sizes = scaled("l2_size", [trial.l2_size for trial in sizing.frontier])
    y_label, rates = scaled("memory_bandwidth", [trial.memory_bandwidth for trial in sizing.frontier])
    passes = np.array([trial.passes for trial in sizing.frontier])
    ax.plot(
        sizes, np.where(passes, rates, np.nan), "o-", color=style.BLUE, label="least bandwidth that passes"
    )
    if not passes.all():
        ax.plot(
            sizes, np.where(passes, np.nan, rates), "X", color=style.VERMILION, label="fails even with this"
        )
    ax.set(xlim=(0, max(sizes) * 1.05), ylim=(0, max(rates) * 1.1))
    title = style.caption(f"{sizing.soc} within {sizing.within * 100:g}% of the time of {sizing.reference}")
    style.dress(ax, title, x_label, y_label)
    style.legend(ax)


def draw_upgrades(sizing: Sizing, ax: "Axes") -> None:
    _check_found(sizing.upgrades, "upgrade")
    upgrades = sizing.upgrades[::-1]
    bars = ax.barh([one.resource for one in upgrades], [100 * one.gain for one in upgrades], color=style.BLUE)
    ax.bar_label(bars, fmt="%.1f", padding=3, fontsize="small")
    ax.margins(x=0.1)
    style.dress(ax, style.caption(sizing.soc), "time saved (%)", f"setting raised by {RAISE:.0%}")


PICTURES = {
    Sizing: {
        "auto": draw_sizing,
        "l2": draw_l2,
        "bandwidth": draw_bandwidth,
        "frontier": draw_frontier,
        "upgrade": draw_upgrades,
    },
}
