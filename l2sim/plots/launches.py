"""Pictures of one launch, over time and against the chip's limits."""

from typing import TYPE_CHECKING

import numpy as np

from l2sim.plots import style
from l2sim.plots.curves import draw_curve_of
from l2sim.plots.tile_grid import draw_cores, draw_waves
from l2sim.program.listing import TileOrder
from l2sim.results import Result
from l2sim.settings.units import MIB, format_bandwidth
from l2sim.studies.timeline import EARLIER, Timeline, case_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TERA = 1e12
_HATCHES = ("", "//", "..", "xx")


def draw_occupancy(result: Result, ax: "Axes") -> None:
    timeline = Timeline(result)
    times_us, held = timeline.occupancy()
    times_us, below = np.append(times_us, timeline.edges_us[-1]), np.zeros(len(times_us) + 1)
    for index, (name, size_bytes) in enumerate(held.items()):
        above = below + np.append(size_bytes, size_bytes[-1]) / MIB
        colour = "0.75" if name == EARLIER else style.series(index)["color"]
        look = {"facecolor": colour, "edgecolor": "white", "lw": 0, "hatch": _HATCHES[index % len(_HATCHES)]}
        ax.fill_between(times_us, below, above, label=name, **look)  # type: ignore[arg-type]
        below = above
    usable_mib = timeline.usable_bytes / MIB
    ax.axhline(usable_mib, color=style.BLACK, ls="--", lw=1, label=f"usable L2: {usable_mib:.4g} MiB")
    ax.set_xlim(0, times_us[-1])
    ax.set_ylim(0, usable_mib * 1.05)
    style.dress(
        ax, style.caption(timeline.plan.gemm, result.soc, result.schedule), "time (µs)", "held in L2 (MiB)"
    )
    style.legend(ax, columns=5)


def draw_roofline(result: Result, ax: "Axes") -> None:
    case = case_of(result)
    soc, gemm = case.soc, case.plan.gemm
    peak = 2 * soc.macs_per_cycle(gemm.dtype) * soc.cores * soc.clock_hz / _TERA
    loaded_bytes = sum(traffic.read_bytes for traffic in result.operands.values())
    levels = {
        "memory": (soc.memory_bandwidth_bytes_per_s, result.memory_read_bytes + result.memory_write_bytes),
        "L2 loads": (soc.load_bytes_per_cycle * soc.cores * soc.clock_hz, loaded_bytes),
    }
    ridges = {name: peak * _TERA / bytes_per_s for name, (bytes_per_s, _) in levels.items()}
    # A warm launch may never reach memory, and then has no intensity against it.
    intensities = {name: result.flops / moved for name, (_, moved) in levels.items() if moved}
    marks = [*ridges.values(), *intensities.values()]
    left, right = min(marks) / 4, max(marks) * 4
    for index, (name, (bytes_per_s, _)) in enumerate(levels.items()):
        look, ridge = style.series(index), ridges[name]
        roof = f"{name} roof: {format_bandwidth(bytes_per_s)}"
        ax.plot([left, ridge], [peak * left / ridge, peak], ("-", "--")[index], c=look["color"], label=roof)
        if name in intensities:
            label = f"this launch, per byte of {name}"
            ax.plot([intensities[name]], [result.tflops], ls="", ms=9, label=label, zorder=3, **look)  # type: ignore[arg-type]
    ax.plot([min(ridges.values()), right], [peak, peak], c=style.BLACK, label=f"cube roof: {peak:.4g} TFLOPS")
    ax.set(xscale="log", yscale="log", xlim=(left, right))
    ax.set_ylim(top=peak * 1.5)
    for axis in (ax.xaxis, ax.yaxis):
        style.plain_log_ticks(axis)
    title = style.caption(gemm, result.soc, result.schedule, f"{result.tflops:.4g} TFLOPS")
    style.dress(ax, title, "arithmetic intensity (FLOP/byte)", "throughput (TFLOPS)")
    style.legend(ax)


PICTURES = {
    Result: {
        "waves": draw_waves,
        "cores": draw_cores,
        "occupancy": draw_occupancy,
        "miss-curve": draw_curve_of,
        "roofline": draw_roofline,
    },
    TileOrder: {"waves": draw_waves, "cores": draw_cores},
}
