"""The boards that fit a family's published measurements about equally. docs/inputs.md has the format."""

from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib.resources import as_file, files
from typing import Any

from l2sim.base.files.tables import read_table
from l2sim.base.settings.presets import Figure, Figures
from l2sim.base.settings.values import choice, number
from l2sim.hardware.presets import load_soc, preset_names
from l2sim.hardware.soc import DEFAULT, UNSETTLED, Soc, open_assumptions, override

_FOLDER = files("l2sim_models") / "plausible"
_ASSUMPTION = choice(DEFAULT, *UNSETTLED)
_FACTOR = number(0, 1000)


def plausible_boards(soc: Soc) -> list[Soc]:
    """The chip itself, and then each different board that its family's file makes of it.

    A value that the user set, or that a calibration determined, is the same on all of them. Where the
    family has no file, nothing is known to rule out any open assumption, so each of those is a board.
    """
    listed = listed_boards(soc)
    if listed is None:
        return list(dict.fromkeys(open_assumptions(soc).values()))
    return list(dict.fromkeys([soc, *listed.values()]))


def listed_boards(soc: Soc) -> dict[str, Soc] | None:
    """The file's rows that are not ruled out. Each is named by a digest, which a refit of the row changes."""
    # The name is sought and never joined to the folder, because a user's file may give any text.
    entry = next((entry for entry in _FOLDER.iterdir() if entry.name == f"{soc.family}.csv"), None)
    if entry is None:
        return None
    with as_file(entry) as path:
        table = read_table(path, ["assume"])
    figures = soc.figures()
    free = {key for key, figure in figures.items() if _is_stock(soc.family, key, figure)}
    assumed = {
        name: chip
        for name, chip in open_assumptions(soc).items()
        if all(key in free or value == figures[key].value for key, value in chip.to_dict().items())
    }
    boards = {}
    for row in table:
        with row.located():
            cells = row.filled()
            name = sha256(repr(cells).encode()).hexdigest()[:6]
            chip = assumed.get(_ASSUMPTION.parse("assume", cells.pop("assume", "")), soc)
            factors = {Soc.lookup(key).key: _FACTOR.parse(key, text) for key, text in cells.items()}
            boards[name] = _varied(chip, {key: factors[key] for key in factors.keys() & free})
    return {name: board for name, board in boards.items() if name not in soc.ruled_out}


def _is_stock(family: str, key: str, figure: Figure) -> bool:
    """Whether the figure is as a preset or one of CANN's ini files gave it, source and all."""
    from_ini = figure.origin.status == "documented" and figure.origin.source.lower().endswith(".ini")
    return from_ini or any(figure == preset[key] for preset in _presets_of(family))


@cache
def _presets_of(family: str) -> list[Figures]:
    return [chip.figures() for chip in map(load_soc, preset_names()) if chip.family == family]


def _varied(soc: Soc, factors: Mapping[str, float]) -> Soc:
    figures = soc.figures()
    own = {
        key: figures[key]._replace(value=_scaled(figures[key].value, factor))
        for key, factor in factors.items()
        if factor != 1 and figures[key].value is not None
    }
    return Soc.from_figures(override(figures, own))


def _scaled(value: Any, factor: float) -> Any:
    return round(value * factor) if isinstance(value, int) else value * factor
