"""`l2sim socs`, `recipe` and `order`: the commands that simulate nothing."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Argument

import l2sim
from l2sim.base.errors import InputError
from l2sim.base.settings.fields import parse_assignments
from l2sim.base.settings.units import counted, format_bytes
from l2sim.cli.flags import Json, OutputFlags, ProblemFlags, ScheduleFlag, TargetFlags, Verbose, flag
from l2sim.cli.next_commands import command_line
from l2sim.cli.output import WithFlags, print_json, print_table, say, say_conclusion, say_notes, say_paragraph
from l2sim.cli.wording import sentences
from l2sim.cli.work import AttentionFlags
from l2sim.frameworks.defaults import with_defaults
from l2sim.frameworks.recipe import Recipe
from l2sim.hardware import Soc, cann, load_soc
from l2sim.hardware.plausible import plausible_boards
from l2sim.hardware.presets import preset_names
from l2sim.plots.drawing import save_plot
from l2sim.problems import Gemm
from l2sim.program.listing import TaskOrder, TileOrder
from l2sim.schedules.budget import LARGE_STRIP_BYTES, MAX_WIDTH, Budget

# The list of chips has a column for each of these settings.
_LISTED = {"cores": "cube cores", "clock": "clock", "l2_size": "L2", "memory_bandwidth": "memory bandwidth"}
_LISTED_IF_VERBOSE = {"l2_ways": "L2 ways", "l1_size": "L1"}
_STATUSES = (
    "A value is documented by the chip's maker, measured by someone on a board, fitted to measured times, or "
    "only assumed."
)


def socs(
    name: Annotated[
        str | None,
        Argument(
            help="Show every setting of the chip with this name or file. By default all chips are listed."
        ),
    ] = None,
    soc: Annotated[
        str | None, flag("Chip", "NAME|FILE", "Name the chip here instead of in the argument.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        flag(
            "Chip", "KEY=VALUE", "Change a setting, as in l2_size=96MiB. You can repeat this flag.", "--set"
        ),
    ] = None,
    plausible: Annotated[
        bool,
        flag(
            "Output",
            None,
            "Show the chip's plausible boards, which are versions of it that fit the published times about "
            "equally well.",
            "--plausible",
        ),
    ] = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """List the chips that --soc accepts, or show the settings of one chip.

    With a chip's name, --verbose also gives the source of each setting.

    Example: l2sim socs

    Example: l2sim socs 910B2 --verbose
    """
    if name is not None and soc is not None:
        raise InputError(f"the chip is given twice, as {name!r} and as --soc {soc!r}; give one")
    changes = parse_assignments(settings or ())
    chosen = soc if name is None else name
    if chosen is None:
        if plausible:
            raise InputError("--plausible needs a chip, as in `l2sim socs 910B2 --plausible`")
        _print_chips(changes, json, verbose)
    elif plausible:
        _print_plausible(load_soc(chosen, **changes), json)
    elif json:
        print_json(_describe(load_soc(chosen, **changes)))
    else:
        _print_settings(load_soc(chosen, **changes), verbose)


def _print_chips(changes: dict[str, str], json: bool, verbose: bool) -> None:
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
    listed, rows = _LISTED | (_LISTED_IF_VERBOSE if verbose else {}), []
    for chip in chips:
        values = [Soc.lookup(key).kind.show(chip.to_dict()[key]) for key in listed]
        rows.append((chip.name, *values, "fitted" if chip.backed_by_measurements else "assumed"))
    print_table(("name for --soc", *listed.values(), "timing"), rows)
    say()
    how_sure = (
        "Where the timing is fitted, it was fitted to times measured on that family of chips. Where it is "
        "assumed, no measurement backs it."
    )
    next_step = WithFlags("To see every setting of one chip, give its name:", "l2sim socs 910B2")
    say_conclusion("", how_sure, next_step)
    say_notes(refused.values(), "Cannot read:")


def _describe(chip: Soc) -> dict[str, Any]:
    """Return the chip's settings with their origins, as `--json` prints them."""
    figures = {key: {"value": value, **origin._asdict()} for key, (value, origin) in chip.figures().items()}
    return {"name": chip.name, "figures": figures}


def _print_settings(chip: Soc, verbose: bool) -> None:
    """Print a table of the chip's settings. With `verbose`, their sources are numbered notes below it."""
    figures = {key: figure for key, figure in chip.figures().items() if key not in ("name", "caution")}
    sources = list(dict.fromkeys(figure.origin.source for figure in figures.values()))
    say(
        f"The settings of {chip.name}, whose L2 has {chip.l2_sets:,} sets of {chip.l2_ways} ways",
        style="bold",
    )
    say()
    rows = []
    for key, (value, origin) in figures.items():
        spec, citation = Soc.lookup(key), f" [{sources.index(origin.source) + 1}]" if verbose else ""
        rows.append((key, spec.kind.show(value), f"{origin.status}{citation}", spec.meaning))
    print_table(("key for --set", "value", "status", "meaning"), rows, left=range(4))
    say()
    if verbose:
        for number, source in enumerate(sources, 1):
            say_notes([source], f"[{number}]")
        say()
    next_step = "" if verbose else "Add --verbose to see the source of each value."
    say_conclusion("", _STATUSES, next_step, filter(None, [chip.caution]))


def _print_plausible(chip: Soc, json: bool) -> None:
    """Print the settings that differ between the chip's plausible boards."""
    boards = [board.to_dict() for board in plausible_boards(chip)]
    varied = {key: values for key in boards[0] if len(values := {board[key] for board in boards}) > 1}
    # This setting differs only because varying the bandwidth switches it off.
    varied.pop("other_memory_bandwidth", None)
    if json:
        print_json(_describe(chip) | {"plausible": [{key: board[key] for key in varied} for board in boards]})
    elif not varied:
        say(f"{chip.name} has only one plausible board, which is the chip as it is described.")
    else:
        say(f"{chip.name} has {len(boards)} plausible boards", style="bold")
        say_paragraph(
            "They are versions of the chip that fit the measured times about equally well, and they differ "
            "in these settings. Add --json to list each board."
        )
        say()
        rows = []
        for key, values in varied.items():
            show = Soc.lookup(key).kind.show
            if any(isinstance(value, str) for value in values):
                span = " or ".join(sorted(map(show, values)))
            else:
                span = f"{show(min(values))} to {show(max(values))}"
            rows.append((key, show(boards[0][key]), span))
        print_table(("setting", "on this chip", "on the plausible boards"), rows, left=(0, 1, 2))
        say()
        next_step = "To narrow them down to your board, time some runs with `l2sim confirm`, and calibrate."
        say_conclusion("", "", next_step)


def recipe(
    problem: ProblemFlags,
    target: TargetFlags,
    width: Annotated[
        int | None,
        flag(
            "Order", "N", "Check that the kernel builds with this swizzleCountN. The default is the rule's."
        ),
    ] = None,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Apply pto-isa's rule for swizzleCountN and blockDim, and check that its kernel would build.

    The rule, which l2sim calls the recipe, counts how many strips of B fit a share of L2. Nothing is
    simulated. The exit status is 2 if the sizes or the width break a constraint of pto-isa's build.

    Example: l2sim recipe -m 4096 -n 16384 -k 16384 --soc 910B4
    """
    gemm = problem.gemm(target.kernel)
    found = l2sim.recipe(gemm, target.soc, kernel=target.kernel, width=width)
    if json:
        print_json(found)
        return
    tile = with_defaults(gemm, target.kernel, target.soc)[1].tile
    say(f"{gemm} on {target.soc.name}, tile {tile} (by pto-isa's rule)")
    say()
    say(f"swizzleCountN = {found.swizzle_count_n}, blockDim = {found.block_dim}", style="bold")
    say()
    if verbose:
        _print_steps(found, gemm, target.soc.cores)
        say()
    cause = sentences(
        "" if width is None else f"You chose this width, and the rule gives {found.budget.width}.",
        _why_this_width(found.budget),
    )
    how_sure = sentences(
        "Nothing was simulated. The rule ignores M, C and the number of cores, so another width may be "
        "faster.",
        "The constraints of pto-isa's build hold." if found.builds else "",
    )
    constraints = (
        "The tile divides M, N and K, the number of K panels is even, stepKa and stepKb are 4, and every "
        "value is in its range."
    )
    tune = command_line("tune", problem, target, {"schedule": width and f"n-group:width={width}"})
    next_step = WithFlags("To simulate this width and the others, run:", tune)
    details = {"Build": constraints} if verbose and found.builds else None
    say_conclusion(cause, how_sure, next_step, found.warnings, details)


def _why_this_width(budget: Budget) -> str:
    fitting, tiles_n = budget.strips_that_fit, budget.n // budget.tile_n
    if fitting < 1:
        limit = "The width cannot be less than 1."
    elif budget.width == fitting:
        limit = ""
    elif budget.width == MAX_WIDTH:
        limit = f"The rule never gives more than {MAX_WIDTH}."
    else:
        limit = f"But N has only {counted(tiles_n, 'tile')}."
    return sentences(
        f"The rule may fill {budget.safety_ratio:.0%} of L2, which is {format_bytes(budget.usable_bytes)}. "
        f"Beside the strip of A that one tile reads ({format_bytes(budget.a_strip_bytes)}), that has room "
        f"for {counted(max(fitting, 0), 'strip')} of B ({format_bytes(budget.b_strip_bytes)} each).",
        limit,
    )


def _print_steps(found: Recipe, gemm: Gemm, cores: int) -> None:
    budget = found.budget
    a_strip, b_strip = format_bytes(budget.a_strip_bytes), format_bytes(budget.b_strip_bytes)
    usable, ratio = format_bytes(budget.usable_bytes), f"{budget.safety_ratio:.2f}"
    side = "at least" if budget.b_strip_bytes >= LARGE_STRIP_BYTES else "under"
    fitting, tiles_n = budget.strips_that_fit, budget.n // budget.tile_n
    limits = f"{fitting} strips, the cap of {MAX_WIDTH}, {tiles_n} tiles along N"
    steps = [
        ("one strip of A", f"{budget.tile_m} x {budget.k} x {gemm.input_bits / 8:g} B", a_strip),
        ("one strip of B", f"{budget.tile_n} x {budget.k} x {gemm.b_bits / 8:g} B", b_strip),
        ("share of L2 to fill", f"a strip of B is {side} {format_bytes(LARGE_STRIP_BYTES)}", ratio),
        ("room in L2", f"{ratio} x {format_bytes(budget.l2_size_bytes)}", usable),
        ("strips of B that fit", f"floor(({usable} - {a_strip}) / {b_strip})", fitting),
        ("swizzleCountN", f"max(1, min({limits}))", budget.width),
        ("blockDim", f"min({cores} cores, {found.tiles} tiles)", min(cores, found.tiles)),
    ]
    print_table(("step of the rule", "how it is worked out", "result"), steps, left=(0, 1))


def order(
    problem: ProblemFlags,
    work: AttentionFlags,
    target: TargetFlags,
    output: OutputFlags,
    schedule: ScheduleFlag = None,
    accesses: Annotated[
        bool, flag("Output", None, "List each core's loads and stores instead of its tiles.", "--accesses")
    ] = False,
) -> None:
    """List the tiles that each core computes, in order.

    Nothing is simulated, so the tile need not fit the chip's buffers. If you leave out -k, it is the depth of
    one panel.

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
        key = "Each load or store is written as tensor[rows,columns], in elements."
        cores = [["{}[{}:{},{}:{}]".format(*entry) for entry in core] for core in found.accesses()]
    else:
        skipped = 1 if not isinstance(gemm, Gemm) or (gemm.is_plain and target.kernel.split_k == 1) else 0
        key = _key_to_tiles(found, found.columns[skipped:])
        cores = [[f"({','.join(map(str, entry[skipped:]))})" for entry in core] for core in found.cores]
    say_paragraph(f"{gemm} on {target.soc.name}, in the order {found.schedule}")
    say_paragraph(key)
    say()
    for core, entries in enumerate(cores):
        print(f"core {core}: {' '.join(entries) or 'idle'}")
    counts, unit = list(map(len, found.cores)), "task" if isinstance(found, TaskOrder) else "tile"
    load = f"The busiest core has {counted(max(counts), unit)}, and the least busy has {min(counts):,}."
    if output.verbose or found.notes:
        say()
    say_conclusion("", "", "", found.notes, {"Balance": load} if output.verbose else None)


def _key_to_tiles(found: TileOrder, columns: list[str]) -> str:
    """Return the sentences that explain the numbers of each entry in the list."""
    if isinstance(found, TaskOrder):
        return "Each task is written as (m,n), where m counts the {} and n the {}.".format(*found.axes)
    return sentences(
        f"Each tile is written as ({','.join(columns)}), where m is its row and n its column among the tiles "
        "of C.",
        "The group counts the batches, experts and slices of K." if "group" in columns else "",
        "Each begin and end is in elements." if any(name.endswith("_end") for name in columns) else "",
    )


def _with_depth(problem: ProblemFlags, target: TargetFlags) -> ProblemFlags:
    """Return the flags with -k set to one panel if they give no depth, which an order does not need."""
    if problem.k is None and problem.group_depths is None and not (problem.grouped_layout and problem.m):
        return replace(problem, k=str(target.kernel.tile_k))
    return problem
