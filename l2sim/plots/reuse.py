"""Draws what a line trace shows: its reuse distances, and how far its traffic is from the least possible."""

import numpy as np
from matplotlib.axes import Axes

from l2sim.base.settings.units import MIB
from l2sim.hardware.replacement import BELADY
from l2sim.plots import style
from l2sim.running import Model
from l2sim.running.results import Result
from l2sim.running.traces.line_trace import LineTrace, line_trace
from l2sim.running.traces.rerun import case_of, work_of
from l2sim.running.traces.reuse import ReuseDistances


def draw_reuse(result: Result | LineTrace | ReuseDistances, ax: Axes) -> None:
    """Draw a histogram of each operand's reuse distances, with a line at the size of the chip's L2."""
    result = line_trace(result) if isinstance(result, Result) else result
    found = result.reuse_distances() if isinstance(result, LineTrace) else result
    edges_mib = np.array([found.sizes_bytes[0] / 2, *found.sizes_bytes]) / MIB
    for index, (name, counts) in enumerate(found.counts.items()):
        total = sum(counts) + found.first_touches[name]
        label = style.literal(f"{name} ({found.first_touches[name] / total:.1%} are first touches)")
        colour, dashes = style.COLOURS[index % len(style.COLOURS)], ("-", "--", ":")[index % 3]
        ax.stairs(100 * np.array(counts) / total, edges_mib, label=label, color=colour, ls=dashes, lw=1.6)
    l2_mib = found.l2_size_bytes / MIB
    ax.axvline(l2_mib, color=style.VERMILION, lw=1.2, label=f"the chip's L2: {l2_mib:.4g} MiB")
    ax.set_xscale("log", base=2)
    used = np.flatnonzero(np.sum(list(found.counts.values()), axis=0))
    ax.set_xlim(min([l2_mib, *edges_mib[used]]) / 2, max([l2_mib, *edges_mib[used + 1]]) * 2)
    ax.xaxis.set_major_formatter("{x:,g}")
    title = style.caption(found.work, found.soc, found.schedule)
    style.dress(
        ax,
        title,
        "reuse distance: the smallest LRU cache in which the access hits (MiB)",
        "the operand's accesses (%)",
    )


def draw_optimum(result: Result, ax: Axes) -> None:
    """Draw the bytes read from memory under the chip's replacement policy, LRU and Belady's optimum."""
    case, model = case_of(result), Model(start=result._start)
    policies = dict.fromkeys([case.soc.l2_replacement, "lru", BELADY])
    runs = [model.run(case.on(case.soc.replace(l2_replacement=policy))) for policy in policies]
    labels = [
        style.literal(f"{policy}: {run.time_us:,.1f} us") for policy, run in zip(policies, runs, strict=True)
    ]
    left = np.zeros(len(runs))
    read = [name for name in runs[0].operands if any(run.operands[name].memory_read_bytes for run in runs)]
    for index, name in enumerate(read):
        sizes_mib = np.array([run.operands[name].memory_read_bytes for run in runs]) / MIB
        colour = style.COLOURS[index % len(style.COLOURS)]
        ax.barh(labels, sizes_mib, 0.6, left, color=colour, edgecolor="white", label=style.literal(name))
        left += sizes_mib
    if result.traffic_bound_bytes is not None:
        bound_mib = result.traffic_bound_bytes / MIB
        ax.axvline(bound_mib, color=style.BLACK, ls="--", label=f"no order reads less: {bound_mib:,.1f} MiB")
    ax.invert_yaxis()
    title = style.caption(work_of(result), result.soc, result.schedule)
    style.dress(ax, title, "read from memory (MiB)", "replacement policy (and time)")


PICTURES: style.Pictures = {LineTrace: {"reuse": draw_reuse}, ReuseDistances: {"reuse": draw_reuse}}
