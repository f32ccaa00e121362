"""The miss-ratio curve, with the recipe's two budgets."""

from typing import TYPE_CHECKING

import numpy as np

from l2sim.analytic.curve import MissCurve
from l2sim.plots import style
from l2sim.results import Result
from l2sim.schedules.budget import LARGE_STRIP_SAFETY_RATIO, SAFETY_RATIO
from l2sim.settings.units import MIB
from l2sim.simulation import miss_curve
from l2sim.studies.timeline import case_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_REACH = 16  # the view ends at this factor from the chip's L2


def draw_curve(curve: MissCurve, ax: "Axes") -> None:
    rising = np.argsort(curve.sizes_bytes)
    sizes_mib = np.array(curve.sizes_bytes)[rising] / MIB
    operands = [name for name in curve.miss_ratios if name != "all"]
    looks = {name: style.series(index) | {"markevery": 0.12, "ms": 4} for index, name in enumerate(operands)}
    for name, look in {**looks, "all": {"color": style.BLACK, "lw": 2}}.items():
        label = "all reads" if name == "all" else name
        ax.plot(sizes_mib, 100 * np.array(curve.miss_ratios[name])[rising], label=label, **look)  # type: ignore[arg-type]
    for share, dashes in ((SAFETY_RATIO, ":"), (LARGE_STRIP_SAFETY_RATIO, "--"), (1, "-")):
        size_mib = share * curve.l2_size_bytes / MIB
        name = "the chip's L2" if share == 1 else f"{share:.2f} budget"
        ax.axvline(size_mib, color=style.VERMILION, ls=dashes, lw=1.2, label=f"{name}: {size_mib:.4g} MiB")
    ax.set_xscale("log", base=2)
    own_mib = curve.l2_size_bytes / MIB
    if sizes_mib[0] < own_mib / _REACH and sizes_mib[-1] > own_mib:
        ax.set_xlim(own_mib / _REACH, min(sizes_mib[-1], own_mib * _REACH))
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.set_ylim(bottom=0)
    title = style.caption(curve.soc, curve.schedule, "analytic engine")
    style.dress(ax, title, "L2 that the kernel gets (MiB)", "reads that miss L2 (%)")
    style.legend(ax)


def draw_curve_of(result: Result, ax: "Axes") -> None:
    case, start = case_of(result), result._start
    gemm, soc, schedule, kernel = case.gemm, case.soc, case.schedule, case.kernel
    draw_curve(miss_curve(gemm, soc, schedule, kernel=kernel, start=start), ax)


PICTURES = {MissCurve: {"miss-curve": draw_curve}}
