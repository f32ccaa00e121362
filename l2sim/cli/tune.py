"""The command `l2sim tune`, which searches orders, tiles, lists of shapes or ranges of M."""

from functools import partial
from typing import Annotated

import l2sim
from l2sim.base.errors import InputError
from l2sim.base.files.outputs import check_writable
from l2sim.cli import flags
from l2sim.cli.flags import MANY_SHAPES, Text, flag
from l2sim.cli.next_commands import Typed
from l2sim.cli.sources import PatchFlag, SourceFlags
from l2sim.cli.tables import LONE_SHAPE, print_tuning
from l2sim.cli.tiles import TileFlags, print_tile_ranking, write_short_list
from l2sim.cli.verdict import Asked, print_orders, print_ranking, print_tilings
from l2sim.cli.work import AttentionFlags
from l2sim.readers.measurements import check_measurements_file
from l2sim.readers.shape_lists import shape_from
from l2sim.search.tuning.shapes import KERNEL_COUNT, tune_shapes
from l2sim.search.tuning.tile_search import tune_tiles


def tune(
    problem: flags.ProblemFlags,
    work: AttentionFlags,
    given: SourceFlags,
    model: flags.ModelFlags,
    run: flags.RunFlags,
    search: TileFlags,
    many: flags.ShapeFlags,
    output: flags.OutputFlags,
    order: flags.ScheduleFlag = None,
    schedules: Annotated[
        list[str] | None,
        flag(
            "Order",
            "all|NAME,...",
            "The families of orders to search, such as n-group,tilelang, or all. To add just one order, give "
            "its width too, as in n-group:width=4. You can repeat this option. The default is every "
            "order that the kernel's framework can build.",
        ),
    ] = None,
    patch: PatchFlag = None,
    shortlist: Annotated[
        Text,
        flag("Output", "FILE.csv", "Write the fastest few candidates in a file that `l2sim confirm` reads."),
    ] = None,
    max_kernels: Annotated[
        Text,
        flag(
            MANY_SHAPES,
            "N",
            "For a dispatch table, search the tiles too, and use at most this many compiled kernels. Four "
            "is a good start, and is the limit if you give only --tiles.",
        ),
    ] = None,
    export: Annotated[
        list[str] | None,
        flag(
            MANY_SHAPES,
            "FILE",
            "Write the choices for many shapes, or a dispatch table, as a C++ header (.h), a Python module "
            "(.py), .json or .csv. You can repeat this option.",
        ),
    ] = None,
) -> None:
    """Choose the best swizzleCountN, or another tile order or tile, for your kernel.

    The search starts from the kernel that you have, and advises a change only if that is clearly faster. It
    can tune one GEMM, attention, a list of shapes or a language model. If you give a range for -m or
    --tokens, such as 1:8192, it makes a dispatch table.

    Example: l2sim tune -m 1024 -n 7168 -k 8192 --soc Ascend910B4

    Example: l2sim tune -m 1:128 -n 1024 -k 1024 --kernel catlass --export table.h
    """
    typed = Typed.of(problem, work, many, given.as_typed, model, schedule=order)
    if given.source is None:
        _refuse({"--patch": patch}, "edits your kernel's source; name that file with --from")
    inputs = given.load(problem, order, many.given, work.attention)
    problem, target, schedule = inputs.problem, inputs.target, inputs.schedule
    asked = Asked(typed, output.verbose, bool(schedules), export or ([shortlist] if shortlist else []))
    options = search.arguments(implied=max_kernels is not None) | model.arguments()
    options |= {"schedule": schedule, "schedules": schedules or None}
    if attention := work.load(problem, target):
        for_gemms = {"--vector": search.vector, "--shapes": many.given or None, "--export": export or None}
        _refuse(
            for_gemms | {"--shortlist": shortlist, "--max-kernels": max_kernels},
            "is for GEMMs, not attention",
        )
        with run.watched("Tuning", "") as running:
            orders = (tune_tiles if search.tiles else l2sim.tune)(attention, target.soc, **running, **options)
        printer = print_tilings if search.tiles else print_orders
        output.report(orders, partial(printer, f"{attention} on {target.soc.name}", asked))
        return
    options["kernel"] = target.kernel
    watched = run.watched("Tuning", model.quicker)
    if many.given or ":" in (problem.m or "") or max_kernels is not None:
        _refuse({"--shortlist": shortlist, "--patch": patch}, "is for one shape at one M")
        shapes = many.load(problem, spans=True) or [shape_from(LONE_SHAPE, problem.given())]
        if max_kernels is None and not any(shape.is_range for shape in shapes):
            _refuse({"--plot": output.plot}, "is for one shape, or for a range of M")
        options |= {"tiles": search.tiles, "max_kernels": max_kernels, "export": export or ()}
        with watched as running:
            tuning = tune_shapes(shapes, target.socs, **running, **options)
        if max_kernels is not None:
            asked = asked._replace(max_kernels=KERNEL_COUNT.parse("max_kernels", max_kernels))
        inputs.report(output, tuning, partial(print_tuning, asked, search.tiles or max_kernels is not None))
        return
    _refuse(
        {"--export": export or None}, "writes the choices for many shapes; give --shapes, or a range of M"
    )
    gemm = problem.gemm(target.kernel)
    check_measurements_file(shortlist)
    check_writable(patch)
    with watched as running:
        ranking = (tune_tiles if search.tiles else l2sim.tune)(gemm, target.soc, **running, **options)
    searched = Typed((*typed.options, *Typed.of(search, schedules=schedules).options))
    ranking, next_step = inputs.patched(ranking, patch, searched, output.json)
    if shortlist is not None:
        write_short_list(shortlist, ranking, target.soc, model.start_or_default)
    if patch is not None or shortlist is None:
        asked = asked._replace(next_step=next_step)
    screen = print_tile_ranking if search.tiles else print_ranking
    inputs.report(output, ranking, partial(screen, f"{gemm} on {target.soc.name}", asked))


def _refuse(given: dict[str, object], reason: str) -> None:
    """Raise InputError for the first of these flags that was given."""
    for name, value in given.items():
        if value is not None:
            raise InputError(f"{name} {reason}")
