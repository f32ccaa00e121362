"""`l2sim profile`"""

from typing import Annotated

from typer import Argument

from l2sim.cli.flags import Json, ModelFlags, ProblemFlags, RunFlags, ScheduleFlag, TargetFlags, Text, flag
from l2sim.cli.output import print_json, print_table, say, say_labelled, say_notes
from l2sim.results import PIPES
from l2sim.schedules.families import DEFAULT_SCHEDULE
from l2sim.validation.profiles import ProfileComparison, ProfileRow, compare_profile

_ANSWERS = {True: "yes", False: "no", None: "unknown"}


def profile(
    path: Annotated[str, Argument(help="An op_summary or kernel_details CSV, or a profiler's folder.")],
    problem: ProblemFlags,
    target: TargetFlags,
    model: ModelFlags,
    run: RunFlags,
    name: Annotated[Text, flag("Problem", "TEXT", "Only the kernels whose names contain this.")] = None,
    schedule: ScheduleFlag = DEFAULT_SCHEDULE,
    json: Json = False,
) -> None:
    """Set a profile beside the prediction, and say whether L2 misses bound each matmul.

    Example: l2sim profile OPPROF_20260301 -m 4096 -n 16384 -k 16384 --schedule n-group:width=5
    """
    with run.watched("Simulating", model.quicker) as running:
        comparison = compare_profile(
            path,
            target.soc,
            schedule,
            gemm=problem.gemm(target.kernel) if problem.given() else None,
            name=name,
            kernel=target.kernel,
            **model.arguments(),
            **running,
        )
    if json:
        print_json(comparison.to_dict())
    else:
        _print_comparison(comparison)


def _print_comparison(comparison: ProfileComparison) -> None:
    rows = list(enumerate(comparison.rows, 1))
    launches = sum(row.launches for row in comparison.rows)
    say(
        f"Matmul launches: {launches:,}; others: {comparison.other_kernels:,}. Simulated on {comparison.soc}."
    )
    say()
    headers = ("#", "kernel", "shape", "runs", "measured us", "predicted us", "error")
    print_table(headers, [(number, *_time_cells(row)) for number, row in rows], left=(1, 2))
    say()
    say("Measured / predicted:")
    headers = ("#", "L2 read hits", *PIPES, "miss-bound")
    print_table(headers, [(number, *_counter_cells(row)) for number, row in rows], left=())
    say()
    say("Bound by L2 misses?")
    for number, row in rows:
        reason = f". Not simulated: {row.reason}" if row.reason else ""
        say_labelled(f"{number:>2}", f"{_ANSWERS[row.miss_bound].capitalize()} ({row.evidence}){reason}.")
    say()
    say_notes(map(str, comparison.skipped), "Skipped:")
    say_notes(comparison.notes)


def _time_cells(row: ProfileRow) -> list[str]:
    name = row.name.rpartition("_")[2] if row.approximate and row.gemm else row.name
    approximate = "approx. " if row.approximate else ""
    return [
        name,
        f"{row.gemm} {row.gemm.a_layout} {row.gemm.b_layout}" if row.gemm else "not recorded",
        f"{row.launches:,}",
        f"{row.measured.time_us:,.1f}",
        f"{approximate}{row.predicted.time_us:,.1f}" if row.predicted else "-",
        "-" if row.error is None else f"{row.error:+.0%}",
    ]


def _counter_cells(row: ProfileRow) -> list[str]:
    def pair(measured: float | None, predicted: float | None, style: str) -> str:
        return " / ".join("-" if value is None else format(value, style) for value in (measured, predicted))

    measured, predicted = row.measured, row.predicted
    ratios = predicted.pipe_ratios if predicted else {}
    return [
        pair(measured.l2_read_hit_rate, predicted.l2_read_hit_rate if predicted else None, ".1%"),
        *(pair(measured.pipe_ratios.get(pipe), ratios.get(pipe), ".2f") for pipe in PIPES),
        _ANSWERS[row.miss_bound],
    ]
