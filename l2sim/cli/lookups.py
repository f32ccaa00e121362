"""`l2sim socs`, `recipe` and `order`: the commands that simulate nothing."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Argument

import l2sim
from l2sim.base.errors import InputError
from l2sim.base.settings.fields import parse_assignments
from l2sim.base.settings.units import format_bytes
from l2sim.cli.flags import Json, OutputFlags, ProblemFlags, ScheduleFlag, TargetFlags, flag
from l2sim.cli.output import print_json, print_table, say, say_notes
from l2sim.cli.work import AttentionFlags
from l2sim.frameworks.defaults import with_defaults
from l2sim.hardware import Soc, cann, load_soc
from l2sim.hardware.plausible import plausible_boards
from l2sim.hardware.presets import preset_names
from l2sim.plots.drawing import save_plot
from l2sim.problems import Gemm
from l2sim.schedules.budget import LARGE_STRIP_BYTES, MAX_WIDTH

_LISTED = ("cores", "clock", "l2_size", "memory_bandwidth")


def socs(
    name: Annotated[str | None, Argument(help="A chip's name or file: show all its figures.")] = None,
    soc: Annotated[str | None, flag("Chip", "NAME|FILE", "The same as the argument.")] = None,
    settings: Annotated[list[str] | None, flag("Chip", "KEY=VALUE", "Change a figure.", "--set")] = None,
    plausible: Annotated[
        bool, flag("Output", None, "Show the boards that fit the measurements about equally.", "--plausible")
    ] = False,
    json: Json = False,
) -> None:
    """List the chips, or show where each figure of one chip came from.

    Example: l2sim socs 910B2
    """
    if name is not None and soc is not None:
        raise InputError(f"the chip is given twice, as {name!r} and as --soc {soc!r}; give one")
    changes = parse_assignments(settings or ())
    chosen = soc if name is None else name
    if chosen is None:
        if plausible:
            raise InputError("--plausible needs a chip, as in `l2sim socs 910B2 --plausible`")
        _print_chips(changes, json)
    elif plausible:
        _print_plausible(load_soc(chosen, **changes), json)
    elif json:
        print_json(_describe(load_soc(chosen, **changes)))
    else:
        _print_figures(load_soc(chosen, **changes))


def _print_chips(changes: dict[str, str], json: bool) -> None:
    """Print the presets, and the other chips that an installed CANN describes."""
    chips = [load_soc(preset, **changes) for preset in preset_names()]
    refused = {}
    for stem, path in cann.installed().items():
        if stem in preset_names():
            continue
        try:
            chips.append(load_soc(path, **changes))
        except InputError as error:
            refused[stem] = str(error)
    if json:
        print_json({"socs": [_describe(chip) for chip in chips], "refused": refused})
        return
    rows = []
    for chip in chips:
        figures = [Soc.lookup(key).kind.show(chip.to_dict()[key]) for key in _LISTED]
        rows.append((chip.name, *figures, "fitted" if chip.backed_by_measurements else "assumed"))
    print_table(("name", "cube cores", "clock", "L2", "memory", "timing"), rows)
    say()
    say("`l2sim socs NAME` shows every figure, with its status and source.")
    say_notes(refused.values(), "Refused:")


def _describe(chip: Soc) -> dict[str, Any]:
    """Return the chip's settings with their origins, as `--json` prints them."""
    figures = {key: {"value": value, **origin._asdict()} for key, (value, origin) in chip.figures().items()}
    return {"name": chip.name, "figures": figures}


def _print_figures(chip: Soc) -> None:
    """Print a table of the chip's settings, with their sources as numbered notes below it."""
    figures = {key: figure for key, figure in chip.figures().items() if key not in ("name", "caution")}
    sources = list(dict.fromkeys(figure.origin.source for figure in figures.values()))
    say(f"{chip.name}: {chip.l2_sets:,} sets of {chip.l2_ways} ways", style="bold")
    say_notes(filter(None, [chip.caution]))
    rows = []
    for key, (value, origin) in figures.items():
        spec, citation = Soc.lookup(key), f"[{sources.index(origin.source) + 1}]"
        rows.append((key, spec.kind.show(value), origin.status, citation, spec.meaning))
    print_table(("key for --set", "value", "status", "source", "meaning"), rows, left=(0, 1, 2, 4))
    say()
    for number, source in enumerate(sources, 1):
        say_notes([source], f"[{number}]")


def _print_plausible(chip: Soc, json: bool) -> None:
    """Print the settings that differ between the chip's plausible boards."""
    boards = [board.to_dict() for board in plausible_boards(chip)]
    varied = {key: values for key in boards[0] if len(values := {board[key] for board in boards}) > 1}
    # This setting differs only because varying the bandwidth switches it off.
    varied.pop("other_memory_bandwidth", None)
    if json:
        print_json(_describe(chip) | {"plausible": [{key: board[key] for key in varied} for board in boards]})
    elif not varied:
        say(f"{chip.name} has only one plausible board: itself.")
    else:
        say(f"{chip.name}: {len(boards)} plausible boards, which --json lists", style="bold")
        rows = []
        for key, values in varied.items():
            show = Soc.lookup(key).kind.show
            if any(isinstance(value, str) for value in values):
                span = " or ".join(sorted(map(show, values)))
            else:
                span = f"{show(min(values))} to {show(max(values))}"
            rows.append((key, show(boards[0][key]), span))
        print_table(("setting", "this chip", "the boards"), rows, left=(0, 1, 2))


def recipe(
    problem: ProblemFlags,
    target: TargetFlags,
    width: Annotated[
        int | None, flag("Order", "N", "Check this swizzleCountN in place of the rule's.")
    ] = None,
    json: Json = False,
) -> None:
    """Apply pto-isa's rule for blockDim and swizzleCountN, and check that its kernel would build.

    Example: l2sim recipe -m 4096 -n 16384 -k 16384 --soc 910B4
    """
    gemm = problem.gemm(target.kernel)
    found = l2sim.recipe(gemm, target.soc, kernel=target.kernel, width=width)
    if json:
        print_json(found)
        return
    budget = found.budget
    a_strip, b_strip = format_bytes(budget.a_strip_bytes), format_bytes(budget.b_strip_bytes)
    usable = format_bytes(budget.usable_bytes)
    side = "at least" if budget.b_strip_bytes >= LARGE_STRIP_BYTES else "under"
    tiles_n = budget.n // budget.tile_n
    say(f"{gemm} on {target.soc.name}, tile {with_defaults(gemm, target.kernel, target.soc)[1].tile}")
    say()
    say(f"swizzleCountN = {found.swizzle_count_n}, blockDim = {found.block_dim}", style="bold")
    say()
    ratio, fitting, cores = f"{budget.safety_ratio:.2f}", budget.strips_that_fit, target.soc.cores
    steps = [
        ("A strip", f"{budget.tile_m} x {budget.k} x {gemm.input_bits / 8:g} B", a_strip),
        ("B strip", f"{budget.tile_n} x {budget.k} x {gemm.b_bits / 8:g} B", b_strip),
        ("safety ratio", f"a B strip is {side} {format_bytes(LARGE_STRIP_BYTES)}", ratio),
        ("budget", f"{ratio} x {format_bytes(budget.l2_size_bytes)} of L2", usable),
        ("B strips that fit", f"floor(({usable} - {a_strip}) / {b_strip})", fitting),
        ("width", f"max(1, min({fitting} fit, cap {MAX_WIDTH}, {tiles_n} N tiles))", budget.width),
        ("blockDim", f"min({cores} cores, {found.tiles} tiles)", min(cores, found.tiles)),
    ]
    print_table(("the rule", "", ""), steps, left=(0, 1))
    say()
    if found.builds:
        say("Upstream's build constraints hold: divisibility, stepKa = stepKb = 4, even K panels, ranges.")
    say_notes(found.warnings, "Warning:")


def order(
    problem: ProblemFlags,
    work: AttentionFlags,
    target: TargetFlags,
    output: OutputFlags,
    schedule: ScheduleFlag = None,
    accesses: Annotated[
        bool, flag("Output", None, "List loads and stores, not tiles.", "--accesses")
    ] = False,
) -> None:
    """List each core's tiles in order. Any tile size is accepted, and -k defaults to one panel.

    Example: l2sim order -m 384 -n 1024 --set cores=4 --schedule n-group:width=2
    """
    gemm = work.load(problem, target) or _with_depth(problem, target).gemm(target.kernel)
    found = l2sim.order(gemm, target.soc, schedule, kernel=target.kernel_for(gemm))
    if output.plot:
        save_plot(found, output.plot)
    if output.json:
        listed = {"cores": found.accesses()} if accesses else {}
        print_json(found.to_dict() | {"notes": found.notes} | listed)
        return
    if accesses:
        legend = "tensor[rows, columns]"
        cores = [["{}[{}:{},{}:{}]".format(*entry) for entry in core] for core in found.accesses()]
    else:
        skipped = 1 if not isinstance(gemm, Gemm) or (gemm.is_plain and target.kernel.split_k == 1) else 0
        legend = f"({','.join(found.columns[skipped:])})"
        cores = [[f"({','.join(map(str, entry[skipped:]))})" for entry in core] for core in found.cores]
    say(f"{found.schedule}, as {legend}")
    for core, entries in enumerate(cores):
        print(f"core {core}: {' '.join(entries) or 'idle'}")
    say_notes(found.notes)


def _with_depth(problem: ProblemFlags, target: TargetFlags) -> ProblemFlags:
    """Return the flags with -k set to one panel if they give no depth, which an order does not need."""
    if problem.k is None and problem.group_depths is None and not (problem.grouped_layout and problem.m):
        return replace(problem, k=str(target.kernel.tile_k))
    return problem
