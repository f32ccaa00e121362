"""`l2sim tune`: for widths, for tiles, and for lists of shapes."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Annotated

import l2sim
from l2sim.cli import flags
from l2sim.cli.flags import MANY_SHAPES, Text, flag
from l2sim.cli.output import print_results, print_table, say, say_findings, say_notes
from l2sim.cli.tiles import TileFlags, print_tile_ranking, write_short_list
from l2sim.errors import InputError
from l2sim.files.text import check_writable
from l2sim.hardware import DEFAULT
from l2sim.schedules.bands import NGroup
from l2sim.tuning.exports import check_export
from l2sim.tuning.many_shapes import ShapeChoice, ShapeTuning, tune_shapes
from l2sim.tuning.ranking import TIE, Candidate, Ranking, first_of_each
from l2sim.tuning.tile_search import tune_tiles

_NAMED_SCHEDULES = 4


def tune(
    problem: flags.ProblemFlags,
    target: flags.TargetFlags,
    model: flags.ModelFlags,
    run: flags.RunFlags,
    search: TileFlags,
    many: flags.ShapeFlags,
    output: flags.OutputFlags,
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
    export: Annotated[
        list[str] | None,
        flag(MANY_SHAPES, "FILE", "Write the choices as .csv, .json, .py or a C++ .h. Repeatable."),
    ] = None,
) -> None:
    """Choose swizzleCountN, or the best of all tile orders; with --tiles, the tile too.

    Example: l2sim tune -m 4096 -n 16384 -k 16384 --soc Ascend910B2
    """
    options = search.arguments() | model.arguments()
    options |= {"schedules": schedules or NGroup.family, "kernel": target.kernel}
    watched = run.watched("Tuning", model.quicker)
    if many.given:
        _refuse({"--plot": output.plot, "--shortlist": shortlist}, "is for one shape; leave out --shapes")
        shapes = many.load(problem) or ()
        for path in export or ():
            check_export(path)
        with watched as running:
            tuning = tune_shapes(shapes, target.socs, tiles=search.tiles, **running, **options)
        for path in export or ():
            tuning.export(path)
        output.report(tuning, partial(_print_tuning, export or ()))
        return
    _refuse({"--export": export or None}, "writes the choices for many shapes; give --shapes")
    gemm = problem.gemm(target.kernel)
    check_writable(shortlist)
    with watched as running:
        ranking = (tune_tiles if search.tiles else l2sim.tune)(gemm, target.soc, **running, **options)
    if shortlist is not None:
        write_short_list(shortlist, ranking, gemm, target, model.start)
    printer = print_tile_ranking if search.tiles else print_ranking
    output.report(ranking, partial(printer, f"{gemm} on {target.soc.name}"))


def _refuse(given: dict[str, object], reason: str) -> None:
    for name, value in given.items():
        if value is not None:
            raise InputError(f"{name} {reason}")


def print_ranking(problem: str, ranking: Ranking) -> None:
    say(f"{problem}, tile {ranking.recommended.tile} (simulated)")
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
    print_results(rows)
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
    say_findings(lines, ranking.notes)


def _print_best_of_each_family(ranking: Ranking) -> None:
    fastest = first_of_each(ranking.candidates, lambda candidate: candidate.schedule.partition(":")[0])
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


def _print_tuning(export: Sequence[str], tuning: ShapeTuning) -> None:
    for soc in tuning.totals:
        _print_choices(tuning, soc)
    say_notes(map(str, tuning.skipped), "Skipped:")
    say_notes(tuning.notes)
    for path in export:
        say(f"Wrote {path}")


def _print_choices(tuning: ShapeTuning, soc: str) -> None:
    rows, total = [row for row in tuning.rows if row.soc == soc], tuning.totals[soc]
    widths_only = all(row.flags == f"--schedule {NGroup(row.width)}" for row in rows)
    say(f"{soc}, tile {rows[0].kernel.tile} (simulated)" if widths_only else f"{soc} (simulated)")
    say()

    def cells(row: ShapeChoice) -> list[object]:
        widths = [width or "by group" for width in (row.ranking.recipe.width, row.width)]
        choice = widths if widths_only else [row.flags]
        times = [f"{row.time_us:,.1f}", f"{row.gain:.1%}"]
        return [row.shape.name, row.shape.gemm, f"{row.shape.count:,}", *choice, row.block_dim, *times]

    choice = ("recipe", "use") if widths_only else ("use",)
    headers = ("name", "shape", "count", *choice, "blockDim", "time us", "gain")
    print_table(headers, map(cells, rows), left=(0, 1) if widths_only else (0, 1, 3))
    say()
    if widths_only:
        say("The recipe and use columns are values of swizzleCountN.")
    low, high = total.gain_range
    say(
        f"Total: {total.time_us:,.1f} us, against the recipe's {total.baseline_time_us:,.1f} us", style="bold"
    )
    say(f"Gain: {total.gain:.1%}; from {low:.1%} to {high:.1%}, depending on the assumption")
    say()
