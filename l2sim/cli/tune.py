"""`l2sim tune`"""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated

import l2sim
from l2sim.cli.flags import Json, ModelFlags, ProblemFlags, RunFlags, TargetFlags, Text, flag
from l2sim.cli.output import (
    RESULT_COLUMNS,
    print_json,
    print_table,
    result_cells,
    say,
    say_labelled,
    say_notes,
)
from l2sim.cli.plotting import PlotFile
from l2sim.cli.shapes import ExportFiles, ShapeFlags, tune_many
from l2sim.cli.tiles import LABEL_WIDTH, TileFlags, print_tile_ranking, write_short_list
from l2sim.errors import InputError
from l2sim.files.text import check_writable
from l2sim.hardware.assumptions import DEFAULT
from l2sim.plots.drawing import check_plot_file, save_plot
from l2sim.schedules.bands import NGroup
from l2sim.tuning.ranking import TIE, Candidate, Ranking
from l2sim.tuning.tile_ranking import TileRanking
from l2sim.tuning.tile_search import tune_tiles

_NAMED_SCHEDULES = 4


def tune(
    problem: ProblemFlags,
    target: TargetFlags,
    model: ModelFlags,
    run: RunFlags,
    search: TileFlags,
    many: ShapeFlags,
    schedules: Annotated[
        list[str] | None,
        flag(
            "Order",
            "all|NAME,...",
            "Families to search, or one whole schedule. Repeatable. Default: n-group.",
        ),
    ] = None,
    shortlist: Annotated[
        Text, flag("Output", "FILE.csv", "Write the finalists as cases for `l2sim confirm` to time.")
    ] = None,
    export: ExportFiles = None,
    plot: PlotFile = None,
    json: Json = False,
) -> None:
    """Choose swizzleCountN, or the best of all tile orders; with --tiles, the tile too.

    Example: l2sim tune -m 4096 -n 16384 -k 16384 --soc Ascend910B2
    """
    options = search.arguments()
    if many.given:
        _refuse({"--plot": plot, "--shortlist": shortlist}, "is for one shape; leave out --shapes")
        options |= {"schedules": schedules or NGroup.family, "tiles": search.tiles}
        tune_many(many, problem, target, model, run, export=export, json=json, **options)
        return
    _refuse({"--export": export or None}, "writes the choices for many shapes; give --shapes")
    gemm = problem.gemm(target.kernel)
    check_plot_file(plot)
    if shortlist is not None:
        check_writable(shortlist)
    with run.watched("Tuning", model.quicker) as running:
        ranking = (tune_tiles if search.tiles else l2sim.tune)(
            gemm,
            target.soc,
            schedules or NGroup.family,
            kernel=target.kernel,
            **running,
            **model.arguments(),
            **options,
        )
    if plot is not None:
        save_plot(ranking, plot)
    if shortlist is not None:
        write_short_list(shortlist, ranking, gemm, target, model.start)
    if json:
        print_json(ranking.to_dict())
    elif isinstance(ranking, TileRanking):
        say(f"{gemm} on {target.soc.name} (simulated)")
        print_tile_ranking(ranking)
    else:
        say(f"{gemm} on {target.soc.name}, tile {ranking.recommended.tile} (simulated)")
        print_ranking(ranking)


def _refuse(flags: dict[str, object], reason: str) -> None:
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"{name} {reason}")


def print_ranking(ranking: Ranking) -> None:
    best, recipe = ranking.recommended, ranking.recipe
    widths_only = all(candidate.schedule == str(NGroup(candidate.width)) for candidate in ranking.candidates)
    say()
    verdict = "Keep the recipe's" if best is recipe else "Use"
    say(f"{verdict} {best.paste}, with blockDim = {best.result.block_dim}", style="bold")
    if not widths_only:
        say(f"In l2sim: --schedule {best.schedule}")
    say()
    rows = {
        f"{label} ({_name([candidate], widths_only)})": candidate.result
        for label, candidate in (("use", best), ("recipe", recipe))
    }
    rows |= {"row-major": ranking.baselines["row-major"], "SPMD static": ranking.baselines["spmd"]}
    print_table(("", *RESULT_COLUMNS), [(label, *result_cells(result)) for label, result in rows.items()])
    say()
    if not widths_only:
        _print_best_of_each_family(ranking)
    ties = _name(ranking.ties, widths_only) if ranking.ties else "none"
    trying = "; ".join(candidate.schedule for candidate in ranking.worth_trying)
    if widths_only:
        trying = "width " + ", ".join(str(candidate.width) for candidate in ranking.worth_trying)
    lines = {
        "Gain": _describe_gain(ranking),
        "Ties": f"{ties} (within {TIE:.0%} under the default assumption)",
        "Cliff": _describe_cliff(ranking),
        "Try": f"on a board: {trying}",
        "Basis": f"{len(ranking.candidates)} judged; {len(ranking.finalists)} of them under each of: "
        + ", ".join(ranking.gains),
    }
    for label, text in lines.items():
        if text:
            say_labelled(label, text, LABEL_WIDTH)
    say_notes(ranking.notes, f"{'Note':<{LABEL_WIDTH}}")


def _print_best_of_each_family(ranking: Ranking) -> None:
    fastest: dict[str, Candidate] = {}
    for candidate in ranking.candidates:
        fastest.setdefault(candidate.schedule.partition(":")[0], candidate)
    rows = [
        (candidate.schedule, f"{candidate.time_us:,.1f}", candidate.model, candidate.paste)
        for candidate in fastest.values()
    ]
    print_table(("fastest of each family", "time us", "model", "to paste"), rows, left=(0, 2, 3))
    say()


def _name(candidates: Sequence[Candidate], widths_only: bool) -> str:
    if not widths_only:
        more = f" and {len(candidates) - _NAMED_SCHEDULES} more" if len(candidates) > _NAMED_SCHEDULES else ""
        return "; ".join(candidate.schedule for candidate in candidates[:_NAMED_SCHEDULES]) + more
    widths = sorted(candidate.width or 0 for candidate in candidates)
    runs = [[width for _, width in run] for _, run in groupby(enumerate(widths), lambda at: at[1] - at[0])]
    return "width " + ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _describe_gain(ranking: Ranking) -> str:
    if ranking.recommended is ranking.recipe:
        return "none: nothing else is both clearly faster than the recipe and as safe under every assumption"
    low, high = ranking.gain_range
    gain = f"{low:.1%} to {high:.1%} less time than the recipe, depending on the assumption"
    if ranking.recommended.time_us <= ranking.recipe.time_us:
        return gain
    best_case = max(ranking.gains, key=ranking.gains.__getitem__)
    return (
        f"{gain}. It is slower under the default one, which the table shows, and gains most under {best_case}"
    )


def _describe_cliff(ranking: Ranking) -> str:
    if not any(ranking.cliffs.values()):
        return "none: no width overflows L2" if ranking.cliffs else ""
    capacities = {DEFAULT: "", "safe-capacity": " at the recipe's safe capacity"}
    where = [f"from width {width}{capacities[name]}" for name, width in ranking.cliffs.items() if width]
    return f"B's strips overflow L2 {', or '.join(where)}"
