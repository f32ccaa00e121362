"""`l2sim order`"""

from dataclasses import replace
from typing import Annotated

import l2sim
from l2sim.cli.flags import Json, PlotFile, ProblemFlags, ScheduleFlag, TargetFlags, flag
from l2sim.cli.output import print_json, say, say_notes
from l2sim.plots.drawing import check_plot_file, save_plot
from l2sim.schedules.families import DEFAULT_SCHEDULE


def order(
    problem: ProblemFlags,
    target: TargetFlags,
    schedule: ScheduleFlag = DEFAULT_SCHEDULE,
    accesses: Annotated[
        bool, flag("Output", None, "List loads and stores, not tiles.", "--accesses")
    ] = False,
    plot: PlotFile = None,
    json: Json = False,
) -> None:
    """List each core's tiles in order. Any tile size is accepted, and -k defaults to one panel.

    Example: l2sim order -m 384 -n 1024 --set cores=4 --schedule n-group:width=2
    """
    if problem.k is None and problem.group_depths is None and not (problem.grouped_layout and problem.m):
        problem = replace(problem, k=str(target.kernel.tile_k))
    gemm = problem.gemm(target.kernel)
    check_plot_file(plot)
    found = l2sim.order(gemm, target.soc, schedule, kernel=target.kernel)
    if plot:
        save_plot(found, plot)
    if json:
        print_json(
            found.to_dict() | {"notes": found.notes} | ({"cores": found.accesses()} if accesses else {})
        )
        return
    if accesses:
        legend = "tensor[rows, columns]"
        cores = [["{}[{}:{},{}:{}]".format(*entry) for entry in core] for core in found.accesses()]
    else:
        skipped = 1 if gemm.is_plain and target.kernel.split_k == 1 else 0
        legend = f"({','.join(found.columns[skipped:])})"
        cores = [[f"({','.join(map(str, entry[skipped:]))})" for entry in core] for core in found.cores]
    say(f"{found.schedule}, as {legend}")
    for core, entries in enumerate(cores):
        print(f"core {core}: {' '.join(entries) or 'idle'}")
    say_notes(found.notes)
