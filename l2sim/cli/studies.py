"""The commands `l2sim sweep` and `l2sim size`, and their screens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any

import l2sim
from l2sim.base.errors import InputError
from l2sim.base.files.text import as_path
from l2sim.base.settings.fields import parse_assignments
from l2sim.cli import flags
from l2sim.cli.flags import Text, flag, picture_flag
from l2sim.cli.output import RESULT_COLUMNS, print_table, result_cells, say, say_notes, say_served
from l2sim.cli.work import WorkFlags
from l2sim.problems.named_shapes import ShapeList
from l2sim.search.studies.axes import show, target_of, values_of
from l2sim.search.studies.records import check_results_file
from l2sim.search.studies.sizing import QUESTIONS, RAISE, Sizing, Trial, Upgrade
from l2sim.search.studies.sweeps import Row, Sweep, repeat_sweep
from l2sim.search.tuning.ranking import TIE

_PANEL = "Study"
Families = Annotated[
    Text,
    flag(_PANEL, "all|NAME,...", "Retune over these families, not only that of --schedule.", "--schedules"),
]
Spread = Annotated[bool, flag(_PANEL, None, "Repeat each point under every open assumption.", "--spread")]
_PRINTED_ROWS = 60


def _workload_of(
    problem: flags.ProblemFlags,
    work: WorkFlags,
    many: flags.ShapeFlags,
    target: flags.TargetFlags,
    varied: Mapping[str, Any],
) -> object:
    """Return the workload that the flags describe."""
    sizes = {target_of(key).setting: key for key in varied if target_of(key).owner == "attention"}
    firsts = {
        size: values_of(key, varied[key])[0] for size, key in sizes.items() if size in ("heads", "length")
    }
    if whole := work.whole(problem, many, target, **firsts):
        return whole
    problem = _completed(problem, many, varied)
    shapes = many.load(problem)
    if shapes is None and not problem.given():
        raise InputError("no problem is given; give -m, -n and -k, or --shapes or --attention")
    return problem.gemm(target.kernel) if shapes is None else shapes


def _describe(workload: object) -> str:
    if not isinstance(workload, ShapeList):
        return str(workload)
    return f"{sum(shape.count for shape in workload):,} launches of {len(workload):,} shapes"


def sweep(
    problem: flags.ProblemFlags,
    work: WorkFlags,
    many: flags.ShapeFlags,
    target: flags.TargetFlags,
    model: flags.ModelFlags,
    run: flags.RunFlags,
    output: flags.OutputFlags,
    vary: Annotated[
        list[str] | None,
        flag(
            _PANEL, "KEY=VALUES", "A list, cores=20,24, or a range, l2_size=32MiB:192MiB:32MiB. Repeatable."
        ),
    ] = None,
    schedule: flags.ScheduleFlag = None,
    retune: Annotated[
        bool, flag(_PANEL, None, "Take the fastest schedule at each point.", "--retune")
    ] = False,
    schedules: Families = None,
    spread: Spread = False,
    repeat: Annotated[Text, flag(_PANEL, "FILE", "Make again the sweep that wrote this file.")] = None,
    out: Annotated[
        Text, flag("Output", "FILE", "Write a .csv, .parquet or .json file. The sweep can then resume.")
    ] = None,
    by_shape: Annotated[
        bool, flag("Output", None, "A row for each shape at each point.", "--by-shape")
    ] = False,
    picture: Annotated[Text, picture_flag("lines or heat-map")] = None,
) -> None:
    """Vary the chip, kernel, schedule or problem, and simulate every combination.

    Example: l2sim sweep -m 4096 -n 8192 -k 8192 --vary l2_size=32MiB:192MiB:32MiB --vary cores=20,24 --retune
    """
    output.check_picture(Sweep, picture)
    if out is not None:
        check_results_file(out)
    checkpoint = run.checkpoint or (out and f"{out}.checkpoint")
    quicker = model.quicker if repeat is None and work == WorkFlags() else ""
    with replace(run, checkpoint=checkpoint).watched("Sweeping", quicker) as running:
        if repeat is None:
            varied = _varied(vary or [], target, work.attention is None or work.context is not None)
            if picture == "heat-map" and len(varied) < 2:
                raise InputError("picture is heat-map, which needs two varied keys; give --vary twice")
            workload = _workload_of(problem, work, many, target, varied)
            title = f"{_describe(workload)} on {'each chip' if 'soc' in varied else target.soc.name}"
            how = model.arguments()
            how |= {"kernel": target.kernel_for(workload), "retune": schedules or retune, "spread": spread}
            result = l2sim.sweep(workload, varied, target.soc, schedule, **how, **running)
        else:
            changed = any(group != type(group)() for group in (problem, work, many, target, model))
            if changed or vary or retune or schedules or spread or schedule is not None:
                raise InputError(
                    "--repeat takes the whole study from its file; leave out the flags that change it"
                )
            title, result = f"The sweep in {repeat}", repeat_sweep(repeat, **running)
    if out:
        result.save(out, by_shape)
        if checkpoint and not run.checkpoint:
            as_path(checkpoint).unlink(missing_ok=True)
    output.report(result, partial(_print_rows, title, by_shape, out), picture)


def _varied(assignments: Sequence[str], target: flags.TargetFlags, has_gemms: bool) -> dict[str, Any]:
    """Read the `--vary` flags. `--set` and `--tile` hold for each of the chips or kernels that they name."""
    changed: dict[str, Callable[[str], object]] = {
        "soc": lambda name: replace(target, soc_name=name).soc,
        "kernel": lambda name: replace(target, kernel_name=name).kernel,
    }
    varied: dict[str, Any] = {}
    for assignment in assignments:
        ((key, text),) = parse_assignments([assignment]).items()
        if key in varied:
            raise InputError(f"vary has {key} twice; give all its values at once")
        owner, setting, _ = target_of(key)
        if setting == "kernel" and (owner == "attention" or not has_gemms):
            if not has_gemms and target.changes_kernel:
                raise InputError(
                    "vary has kernel, which replaces the whole kernel; vary its settings, or leave them out"
                )
            setting = ""
        load = changed.get(setting)
        varied[key] = list(map(load, values_of(key, text))) if load else text
    return varied


def _completed(
    problem: flags.ProblemFlags, many: flags.ShapeFlags, varied: Mapping[str, Any]
) -> flags.ProblemFlags:
    """Give the problem the first value of each size that is varied, so that it need not be given twice."""
    of_gemm = {target_of(key).setting: key for key in varied if target_of(key).owner == "gemm"}
    sizes = (
        []
        if many.shapes
        else of_gemm.keys() & {"m", "n", "k", "group_rows", "group_depths"} - set(problem.given())
    )
    return replace(problem, **{size: values_of(of_gemm[size], varied[of_gemm[size]])[0] for size in sizes})


def _print_rows(title: str, by_shape: bool, out: str | None, result: Sweep) -> None:
    say(f"{title} (simulated, {len(result.rows):,} points)")
    say_served(result.served)
    say()
    rows = result.shape_rows if by_shape else result.rows
    spread = result.inputs["spread"]
    words = ["shape"] if by_shape else []
    retuned = "schedule" not in result.varied and len({row["schedule"] for row in rows} - {None}) > 1
    chosen = ["schedule"] if retuned else []
    headers = [*result.varied, *words, *RESULT_COLUMNS, *(["spread us"] if spread else []), *chosen]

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


def size(
    problem: flags.ProblemFlags,
    work: WorkFlags,
    many: flags.ShapeFlags,
    target: flags.TargetFlags,
    model: flags.ModelFlags,
    run: flags.RunFlags,
    output: flags.OutputFlags,
    within: Annotated[str, flag(_PANEL, "N%", "The time that may be lost against the reference.")] = "3%",
    find: Annotated[str, flag(_PANEL, "all|NAME,...", "Some of l2, bandwidth, frontier and upgrade.")] = "l2",
    reference: Annotated[Text, flag(_PANEL, "NAME|FILE", "The chip to keep up with. Default: --soc.")] = None,
    l2_sizes: Annotated[Text, flag(_PANEL, "VALUES", "Sizes to try, such as 16MiB:96MiB:8MiB.")] = None,
    bandwidths: Annotated[Text, flag(_PANEL, "VALUES", "Bandwidths to try, such as 0.4TB/s,0.8TB/s.")] = None,
    schedule: flags.ScheduleFlag = None,
    retune: Annotated[
        bool | None,
        flag(_PANEL, None, "Take the fastest schedule on each chip. Default: yes, unless CANN runs a model."),
    ] = None,
    schedules: Families = None,
    spread: Spread = False,
    picture: Annotated[Text, picture_flag("l2, bandwidth, frontier or upgrade")] = None,
) -> None:
    """Find the smallest L2, or the least bandwidth, that a workload needs.

    Example: l2sim size --shapes llama-3-70b --tokens 4096 --tensor-parallel 8 --soc 910B4 --within 3%
    """
    output.check_picture(Sizing, picture)
    if schedules and retune is False:
        raise InputError("--schedules lists what to retune over, so it cannot go with --no-retune")
    if picture in QUESTIONS and not {picture, "all"} & set(find.replace(" ", "").lower().split(",")):
        raise InputError(f"picture is {picture}, so --find must have {picture} too")
    workload = _workload_of(problem, work, many, target, {})
    with run.watched("Sizing", model.quicker if work == WorkFlags() else "") as running:
        sizing = l2sim.size(
            workload,
            target.soc,
            schedule,
            within=within,
            find=find,
            reference=reference,
            l2_sizes=l2_sizes,
            bandwidths=bandwidths,
            kernel=target.kernel_for(workload),
            retune=schedules or retune,
            spread=spread,
            **model.arguments(),
            **running,
        )
    how = (
        "the fastest schedule on each chip"
        if sizing.inputs["retune"]
        else f"schedule {schedule}"
        if schedule
        else "the kernel's own order"
    )
    title = f"{_describe(workload)} on {sizing.soc} (simulated: {model.engine} engine, {how})"
    output.report(sizing, partial(_print_sizing, title, spread), picture)


def _print_sizing(title: str, spread: bool, sizing: Sizing) -> None:
    say(title)
    say_served(sizing.served)
    worst = ", under the worst assumption" if spread else ""
    baseline = f"the {sizing.reference_time_us:,.1f} us of {sizing.reference}"
    say(f"To pass: at most {sizing.within * 100:g}% over {baseline}{worst}")
    _print_answers(sizing)
    answers = filter(None, (sizing.smallest_l2, sizing.least_bandwidth))
    if not spread and any(sizing.within - (trial.loss or 0) < TIE for trial in answers):
        say_notes([f"The answer passes by under {TIE:.0%}. --spread tries it under the other assumptions."])
    say_notes(sizing.notes)


def _print_answers(sizing: Sizing) -> None:
    if sizing.l2_trials:
        _print_scan("Smallest L2", "l2_size", sizing.l2_trials, sizing.smallest_l2, sizing.steady_l2)
    if sizing.bandwidth_trials:
        answers = sizing.least_bandwidth, sizing.steady_bandwidth
        _print_scan("Least bandwidth", "memory_bandwidth", sizing.bandwidth_trials, *answers)
    if sizing.frontier:
        say()
        say("Frontier: the least bandwidth that passes with each size of L2", style="bold")
        _print_trials(["l2_size", "memory_bandwidth"], sizing.frontier)
    if sizing.upgrades:
        say()
        best = sizing.upgrades[0]
        say(f"Worth most to raise by {RAISE:.0%}: {best.resource}, which saves {best.gain:.1%}", style="bold")
        rows = map(_upgrade_cells, sizing.upgrades)
        print_table(("resource", "from", "to", "time us", "saved"), rows)


def _upgrade_cells(upgrade: Upgrade) -> list[str]:
    values = (show(upgrade.resource, value) for value in (upgrade.value, upgrade.raised_value))
    return [upgrade.resource, *values, f"{upgrade.time_us:,.1f}", f"{upgrade.gain:.1%}"]


def _print_scan(
    label: str, key: str, trials: Sequence[Trial], first: Trial | None, steady: Trial | None
) -> None:
    def value(trial: Trial) -> str:
        return show(key, getattr(trial, key))

    say()
    answer = f"{value(first)} ({first.loss:+.1%})" if first else f"none up to {value(trials[-1])} passes"
    say(f"{label}: {answer}", style="bold")
    if first is trials[0]:
        say("Nothing smaller was tried.")
    if first and first is not steady:
        onwards = f" All pass from {value(steady)}." if steady else ""
        say(f"More is not always faster: some larger values fail.{onwards}")
    _print_trials([key], trials)


def _print_trials(keys: Sequence[str], trials: Sequence[Trial]) -> None:
    def cells(trial: Trial) -> list[str]:
        chip = [show(key, getattr(trial, key)) for key in keys]
        if trial.reason:
            return [*chip, "-", "-", trial.reason]
        return [*chip, f"{trial.time_us:,.1f}", f"{trial.loss:+.1%}", "passes" if trial.passes else "fails"]

    print_table((*keys, "time us", "loss", ""), map(cells, trials), left=(len(keys) + 2,))
