"""`l2sim socs`"""

from typing import Annotated, Any

from typer import Argument

from l2sim.cli.flags import Json, flag
from l2sim.cli.output import print_json, print_table, say, say_notes
from l2sim.errors import InputError
from l2sim.hardware import cann
from l2sim.hardware.presets import load_soc, preset_names
from l2sim.hardware.soc import Soc
from l2sim.settings.fields import parse_assignments

_LISTED = ("cores", "clock", "l2_size", "memory_bandwidth")


def socs(
    name: Annotated[str | None, Argument(help="A chip's name or file: show all its figures.")] = None,
    soc: Annotated[str | None, flag("Chip", "NAME|FILE", "The same as the argument.")] = None,
    settings: Annotated[list[str] | None, flag("Chip", "KEY=VALUE", "Change a figure.", "--set")] = None,
    json: Json = False,
) -> None:
    """List the chips, or show where each figure of one chip came from.

    Example: l2sim socs 910B2
    """
    if name is not None and soc is not None:
        raise InputError(f"the chip is given twice, as {name!r} and as --soc {soc!r}; give one")
    changes = parse_assignments(settings or ())
    if (chosen := soc if name is None else name) is not None:
        chip = load_soc(chosen, **changes)
        if json:
            print_json(_describe(chip))
        else:
            _print_figures(chip)
        return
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
    figures = {key: {"value": value, **origin._asdict()} for key, (value, origin) in chip.figures().items()}
    return {"name": chip.name, "figures": figures}


def _print_figures(chip: Soc) -> None:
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
