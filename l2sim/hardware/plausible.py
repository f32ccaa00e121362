"""Plausible boards: the variants of a chip that fit its family's published measurements about equally.

Published times do not fix every constant of a chip, nor what it costs to wait for a line that another core is
fetching. So a family has a small set of boards, which covers every assumption that those times cannot reject,
each with constants refitted to suit it. `tune` recommends a change only if it loses on none of them. `l2sim
socs NAME --plausible` shows how far each setting ranges.

The boards are the rows of models/plausible/FAMILY.csv, where FAMILY is the chip's `family` setting:

    assume,memory_bandwidth,store_bytes_per_cycle
    default,0.935,0.87
    run-ahead,1.123,

The column `assume` holds `default`, or an assumption as `--assume` names it. Every other column is named
after a numeric setting, and holds a factor on the chip's value. An empty cell means 1.

A value that the user set, or that `calibrate` determined, is never varied. If a row's assumption would change
such a value, or is not in the chip's `unsettled` setting, only the row's factors apply. Boards that come out
equal count once. `calibrate` lists the rows that the user's times reject in the chip's `ruled_out` setting.
It names each row by a digest of its cells, so a row that a later release refits is plausible again.
"""

import re
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib.resources import as_file, files
from typing import Any

from l2sim.base.files.tables import read_table
from l2sim.base.settings.presets import SourcedSettings, SourcedValue
from l2sim.base.settings.values import number
from l2sim.hardware.presets import load_soc, preset_names
from l2sim.hardware.soc import ASSUMPTION, Soc, open_assumptions, override

FOLDER = files("l2sim_models") / "plausible"
_FACTOR = number(0, 1000)
_PAGE_OF_THE_MANUAL = re.compile(r" \(docs/\S+\)")


def plausible_boards(soc: Soc) -> list[Soc]:
    """Return the chip itself, followed by each different board that its family's file makes of it.

    A value that the user set, or that a calibration determined, is the same on all the boards. If the family
    has no file, nothing is known to rule out any open assumption, so each of those makes a board.
    """
    listed = listed_boards(soc)
    if listed is None:
        return list(dict.fromkeys(open_assumptions(soc).values()))
    return list(dict.fromkeys([soc, *listed.values()]))


def listed_boards(soc: Soc) -> dict[str, Soc] | None:
    """Return a board for each row of the family's file that is not ruled out, or None if there is no file.

    Each board is named by a digest of its row, so a row that is refitted gets a new name.
    """
    # A user's file may give any text as the family, so that text is never made part of a path.
    entry = next((entry for entry in FOLDER.iterdir() if entry.name == f"{soc.family}.csv"), None)
    if entry is None:
        return None
    with as_file(entry) as path:
        table = read_table(path, ["assume"])
    figures = soc.figures()
    may_vary = {key for key, figure in figures.items() if _is_as_shipped(soc.family, key, figure)}
    # An assumption applies only if it changes no setting that is fixed.
    assumed = {
        name: chip
        for name, chip in open_assumptions(soc).items()
        if all(key in may_vary or value == figures[key].value for key, value in chip.to_dict().items())
    }
    boards = {}
    for row in table:
        with row.located():
            cells = row.filled()
            name = sha256(repr(cells).encode()).hexdigest()[:6]
            chip = assumed.get(ASSUMPTION.parse("assume", cells.pop("assume", "")), soc)
            factors = {Soc.lookup(key).key: _FACTOR.parse(key, text) for key, text in cells.items()}
            boards[name] = _varied(chip, {key: factors[key] for key in factors.keys() & may_vary})
    return {name: board for name, board in boards.items() if name not in soc.ruled_out}


def _is_as_shipped(family: str, key: str, figure: SourcedValue) -> bool:
    """Return whether a setting has the value and the origin that a preset or a CANN ini file gave it."""
    from_ini = figure.origin.status == "documented" and figure.origin.source.lower().endswith(".ini")
    shipped = (preset[key] for preset in _presets_of(family) if preset[key].value == figure.value)
    return from_ini or any(each == figure or _citation(each) == _citation(figure) for each in shipped)


def _citation(figure: SourcedValue) -> tuple[str, str]:
    """Return the status and the source, without any page of the manual that the source names.

    A saved chip keeps its sources' text, and the page may have moved since.
    """
    return figure.origin.status, _PAGE_OF_THE_MANUAL.sub("", figure.origin.source)


@cache
def _presets_of(family: str) -> list[SourcedSettings]:
    return [chip.figures() for chip in map(load_soc, preset_names()) if chip.family == family]


def _varied(soc: Soc, factors: Mapping[str, float]) -> Soc:
    """Return the chip with each of these settings multiplied by its factor."""
    figures = soc.figures()
    scaled = {
        key: figures[key]._replace(value=_scaled(figures[key].value, factor))
        for key, factor in factors.items()
        if factor != 1 and figures[key].value is not None
    }
    return Soc.from_figures(override(figures, scaled))


def _scaled(value: Any, factor: float) -> Any:
    return round(value * factor) if isinstance(value, int) else value * factor
