"""`l2sim sweep`"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Any

import l2sim
from l2sim.cli.flags import Json, ModelFlags, ProblemFlags, RunFlags, ScheduleFlag, TargetFlags, Text, flag
from l2sim.cli.output import (
    RESULT_COLUMNS,
    print_json,
    print_table,
    result_cells,
    say,
    say_notes,
)
from l2sim.cli.plotting import PlotFile, check_plot_flags, picture_flag
from l2sim.cli.shapes import ShapeFlags
from l2sim.cli.studies import PANEL, Families, Spread, describe, workload_of
from l2sim.errors import InputError
from l2sim.files.text import as_path
from l2sim.plots.drawing import save_plot
from l2sim.schedules.families import DEFAULT_SCHEDULE
from l2sim.settings.fields import parse_assignments
from l2sim.studies.axes import show, target_of, values_of
from l2sim.studies.records import check_results_file
from l2sim.studies.sweeps import Row, Sweep, repeat_sweep

_PRINTED_ROWS = 60


def sweep(
    problem: ProblemFlags,
    many: ShapeFlags,
    target: TargetFlags,
    model: ModelFlags,
    run: RunFlags,
    vary: Annotated[
        list[str] | None,
        flag(PANEL, "KEY=VALUES", "A list, cores=20,24, or a range, l2_size=32MiB:192MiB:32MiB. Repeatable."),
    ] = None,
    schedule: ScheduleFlag = DEFAULT_SCHEDULE,
    retune: Annotated[
        bool, flag(PANEL, None, "Take the fastest schedule at each point.", "--retune")
    ] = False,
    schedules: Families = None,
    spread: Spread = False,
    repeat: Annotated[Text, flag(PANEL, "FILE", "Make again the sweep that wrote this file.")] = None,
    out: Annotated[
        Text, flag("Output", "FILE", "Write a .csv, .parquet or .json file. The sweep can then resume.")
    ] = None,
    by_shape: Annotated[
        bool, flag("Output", None, "A row for each shape at each point.", "--by-shape")
    ] = False,
    plot: PlotFile = None,
    picture: Annotated[Text, picture_flag("lines or heat-map")] = None,
    json: Json = False,
) -> None:
    """Vary the chip, kernel, schedule or problem, and simulate every combination.

    Example: l2sim sweep -m 4096 -n 8192 -k 8192 --vary l2_size=32MiB:192MiB:32MiB --vary cores=20,24 --retune
    """
    check_plot_flags(Sweep, plot, picture)
    if out is not None:
        check_results_file(out)
    checkpoint = run.checkpoint or (out and f"{out}.checkpoint")
    quicker = model.quicker if repeat is None else ""
    with replace(run, checkpoint=checkpoint).watched("Sweeping", quicker) as running:
        if repeat is None:
            varied = _varied(vary or [], target)
            if picture == "heat-map" and len(varied) < 2:
                raise InputError("picture is heat-map, which needs two varied keys; give --vary twice")
            workload = workload_of(_completed(problem, many, varied), many, target)
            title = f"{describe(workload)} on {'each chip' if 'soc' in varied else target.soc.name}"
            how = {
                "kernel": target.kernel,
                "retune": schedules or retune,
                "spread": spread,
                **model.arguments(),
            }
            result = l2sim.sweep(workload, varied, target.soc, schedule, **how, **running)
        else:
            groups = (problem, many, target, model)
            if any(
                [
                    vary,
                    retune,
                    schedules,
                    spread,
                    schedule != DEFAULT_SCHEDULE,
                    *(g != type(g)() for g in groups),
                ]
            ):
                raise InputError(
                    "--repeat takes the whole study from its file; leave out the flags that change it"
                )
            title, result = f"The sweep in {repeat}", repeat_sweep(repeat, **running)
    if out:
        result.save(out, by_shape)
        if checkpoint and not run.checkpoint:
            as_path(checkpoint).unlink(missing_ok=True)
    if json:
        print_json(result.to_dict())
    else:
        say(f"{title} (simulated, {len(result.rows):,} points)")
        say()
        _print_rows(result, by_shape, out)
    # Last, so that a picture with too many lines loses none of the work.
    if plot:
        save_plot(result, plot, picture)


def _varied(assignments: Sequence[str], target: TargetFlags) -> dict[str, Any]:
    """`--set` and `--tile` hold for each of the chips or kernels that `--vary` names."""
    changed: dict[str, Callable[[str], object]] = {
        "soc": lambda name: replace(target, soc_name=name).soc,
        "kernel": lambda name: replace(target, kernel_name=name).kernel,
    }
    varied: dict[str, Any] = {}
    for assignment in assignments:
        ((key, text),) = parse_assignments([assignment]).items()
        if key in varied:
            raise InputError(f"vary has {key} twice; give all its values at once")
        load = changed.get(target_of(key).setting)
        varied[key] = list(map(load, values_of(key, text))) if load else text
    return varied


def _completed(problem: ProblemFlags, many: ShapeFlags, varied: dict[str, Any]) -> ProblemFlags:
    """A size that is varied need not be given too."""
    of_gemm = {target_of(key).setting: key for key in varied if target_of(key).owner == "gemm"}
    sizes = (
        []
        if many.shapes
        else of_gemm.keys() & {"m", "n", "k", "group_rows", "group_depths"} - set(problem.given())
    )
    return replace(problem, **{size: values_of(of_gemm[size], varied[of_gemm[size]])[0] for size in sizes})


def _print_rows(result: Sweep, by_shape: bool, out: str | None) -> None:
    rows = result.shape_rows if by_shape else result.rows
    spread = result.inputs["spread"]
    words = ["shape"] * by_shape
    chosen = ["schedule"] * (
        "schedule" not in result.varied and len({row["schedule"] for row in rows} - {None}) > 1
    )
    headers = [*result.varied, *words, *RESULT_COLUMNS, *["spread us"] * spread, *chosen]

    def cells(row: Row) -> list[str]:
        point = [*(show(key, row[key]) for key in result.varied), *(row[word] for word in words)]
        if row["reason"]:
            return [*point, "cannot run"]
        span = [f"{row['min_time_us']:,.0f}-{row['max_time_us']:,.0f}"] if spread else []
        return [*point, *result_cells(SimpleNamespace(**row)), *span, *(row[key] or "" for key in chosen)]  # type: ignore[arg-type]

    left = [index for index, header in enumerate(headers) if header in ("shape", "schedule", "soc", "kernel")]
    print_table(headers, map(cells, rows[:_PRINTED_ROWS]), left)
    say()
    if out:
        say(f"Wrote {len(rows):,} rows to {out}.")
    elif len(rows) > _PRINTED_ROWS:
        say(f"{len(rows) - _PRINTED_ROWS:,} more rows are not shown; --out FILE or --json gives them all.")
    say_notes(result.notes)
