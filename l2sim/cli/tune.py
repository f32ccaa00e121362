"""The command `l2sim tune`, which searches orders, tiles, lists of shapes or ranges of M."""

from functools import partial
from typing import Annotated

import l2sim
from l2sim.base.errors import InputError
from l2sim.cli import flags
from l2sim.cli.flags import MANY_SHAPES, Text, flag
from l2sim.cli.tables import print_tuning
from l2sim.cli.tiles import TileFlags, print_tile_ranking, write_short_list
from l2sim.cli.verdict import print_orders, print_ranking
from l2sim.cli.work import AttentionFlags
from l2sim.readers.measurements import check_measurements_file
from l2sim.readers.shape_lists import shape_from
from l2sim.search.tuning.shapes import tune_shapes
from l2sim.search.tuning.tile_search import tune_tiles


def tune(
    problem: flags.ProblemFlags,
    work: AttentionFlags,
    target: flags.TargetFlags,
    model: flags.ModelFlags,
    run: flags.RunFlags,
    search: TileFlags,
    many: flags.ShapeFlags,
    output: flags.OutputFlags,
    schedule: flags.ScheduleFlag = None,
    schedules: Annotated[
        list[str] | None,
        flag(
            "Order",
            "all|NAME,...",
            "Families to search, or one whole schedule. Repeatable. Default: all that the kernel can build.",
        ),
    ] = None,
    shortlist: Annotated[
        Text, flag("Output", "FILE.csv", "Write the finalists as cases for `l2sim confirm` to time.")
    ] = None,
    max_kernels: Annotated[
        Text, flag(MANY_SHAPES, "N", "Search tiles for a range of M, such as 1:8192, and compile at most N.")
    ] = None,
    export: Annotated[
        list[str] | None,
        flag(MANY_SHAPES, "FILE", "Write the choices as .csv, .json, .py or a C++ .h. Repeatable."),
    ] = None,
) -> None:
    """Find a faster tile order than yours, such as another swizzleCountN; with --tiles, a tile too.

    With a range for -m or --tokens, such as 1:8192, it makes a dispatch table.

    Example: l2sim tune -m 1024 -n 7168 -k 8192 --soc Ascend910B4
    """
    options = search.arguments(implied=max_kernels is not None) | model.arguments()
    options |= {"schedule": schedule, "schedules": schedules or None}
    if attention := work.load(problem, target):
        for_gemms = {
            "--tiles": search.tiles or None,
            "--shapes": many.given or None,
            "--export": export or None,
        }
        _refuse(
            for_gemms | {"--shortlist": shortlist, "--max-kernels": max_kernels},
            "is for GEMMs, not attention",
        )
        with run.watched("Tuning", "") as running:
            orders = l2sim.tune(attention, target.soc, **running, **options)
        output.report(orders, partial(print_orders, f"{attention} on {target.soc.name}"))
        return
    options["kernel"] = target.kernel
    watched = run.watched("Tuning", model.quicker)
    if many.given or ":" in (problem.m or "") or max_kernels is not None:
        _refuse({"--shortlist": shortlist}, "is for one shape at one M")
        shapes = many.load(problem, spans=True) or [shape_from("gemm", problem.given())]
        if max_kernels is None and not any(shape.is_range for shape in shapes):
            _refuse({"--plot": output.plot}, "is for one shape, or for a range of M")
        options |= {"tiles": search.tiles, "max_kernels": max_kernels, "export": export or ()}
        with watched as running:
            tuning = tune_shapes(shapes, target.socs, **running, **options)
        output.report(tuning, partial(print_tuning, export or ()))
        return
    _refuse(
        {"--export": export or None}, "writes the choices for many shapes; give --shapes, or a range of M"
    )
    gemm = problem.gemm(target.kernel)
    check_measurements_file(shortlist)
    with watched as running:
        ranking = (tune_tiles if search.tiles else l2sim.tune)(gemm, target.soc, **running, **options)
    if shortlist is not None:
        write_short_list(shortlist, ranking, target.soc, model.start_or_default)
    title = f"{gemm} on {target.soc.name}"
    if search.tiles:
        output.report(ranking, partial(print_tile_ranking, title))
    else:
        families = {candidate.family for candidate in ranking.candidates}
        output.report(ranking, partial(print_ranking, title, bool(schedules) and len(families) > 1))


def _refuse(given: dict[str, object], reason: str) -> None:
    """Raise InputError for the first of these flags that was given."""
    for name, value in given.items():
        if value is not None:
            raise InputError(f"{name} {reason}")
