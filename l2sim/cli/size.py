"""`l2sim size`"""

from collections.abc import Sequence
from typing import Annotated

import l2sim
from l2sim.cli.flags import Json, ModelFlags, ProblemFlags, RunFlags, ScheduleFlag, TargetFlags, Text, flag
from l2sim.cli.output import print_json, print_table, say, say_notes
from l2sim.cli.plotting import PlotFile, check_plot_flags, picture_flag
from l2sim.cli.shapes import ShapeFlags
from l2sim.cli.studies import PANEL, Families, Spread, describe, workload_of
from l2sim.errors import InputError
from l2sim.plots.drawing import save_plot
from l2sim.schedules.families import DEFAULT_SCHEDULE
from l2sim.studies.axes import show
from l2sim.studies.sizing import QUESTIONS, RAISE, Sizing, Trial
from l2sim.tuning.ranking import TIE


def size(
    problem: ProblemFlags,
    many: ShapeFlags,
    target: TargetFlags,
    model: ModelFlags,
    run: RunFlags,
    within: Annotated[str, flag(PANEL, "N%", "The time that may be lost against the reference.")] = "3%",
    find: Annotated[str, flag(PANEL, "all|NAME,...", "Some of l2, bandwidth, frontier and upgrade.")] = "l2",
    reference: Annotated[Text, flag(PANEL, "NAME|FILE", "The chip to keep up with. Default: --soc.")] = None,
    l2_sizes: Annotated[Text, flag(PANEL, "VALUES", "Sizes to try, such as 16MiB:96MiB:8MiB.")] = None,
    bandwidths: Annotated[Text, flag(PANEL, "VALUES", "Bandwidths to try, such as 0.4TB/s,0.8TB/s.")] = None,
    schedule: ScheduleFlag = DEFAULT_SCHEDULE,
    retune: Annotated[bool, flag(PANEL, None, "Take the fastest schedule on each chip.")] = True,
    schedules: Families = None,
    spread: Spread = False,
    plot: PlotFile = None,
    picture: Annotated[Text, picture_flag("l2, bandwidth, frontier or upgrade")] = None,
    json: Json = False,
) -> None:
    """Find the smallest L2, or the least bandwidth, that a workload needs.

    Example: l2sim size --shapes llama-3-70b --tokens 4096 --tensor-parallel 8 --soc 910B4 --within 3%
    """
    check_plot_flags(Sizing, plot, picture)
    if schedules and not retune:
        raise InputError("--schedules lists what to retune over, so it cannot go with --no-retune")
    if picture in QUESTIONS and not {picture, "all"} & set(find.replace(" ", "").lower().split(",")):
        raise InputError(f"picture is {picture}, so --find must have {picture} too")
    workload = workload_of(problem, many, target)
    with run.watched("Sizing", model.quicker) as running:
        sizing = l2sim.size(
            workload,
            target.soc,
            schedule,
            within=within,
            find=find,
            reference=reference,
            l2_sizes=l2_sizes,
            bandwidths=bandwidths,
            kernel=target.kernel,
            retune=schedules or retune,
            spread=spread,
            **model.arguments(),
            **running,
        )
    if plot:
        save_plot(sizing, plot, picture)
    if json:
        print_json(sizing.to_dict())
        return
    how = "the fastest schedule on each chip" if retune else f"schedule {schedule}"
    say(f"{describe(workload)} on {sizing.soc} (simulated: {model.engine} engine, {how})")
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
        rows = (
            (
                u.resource,
                *(show(u.resource, v) for v in (u.value, u.raised_value)),
                f"{u.time_us:,.1f}",
                f"{u.gain:.1%}",
            )
            for u in sizing.upgrades
        )
        print_table(("resource", "from", "to", "time us", "saved"), rows)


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
