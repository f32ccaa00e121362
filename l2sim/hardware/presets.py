"""Loading a chip from a bundled preset, a user's TOML file or a CANN ini file, and saving one.

The `soc` argument, and `--soc`, take any of these:

- A preset's name, in any letter case and with or without "Ascend", such as `910b2`.
- The path of a TOML file, such as one that `calibrate` wrote. l2sim/base/settings/presets.py has the format.
- A CANN ini file, by its path or by its chip's name. A preset of the same name comes first, so write
  `NAME.ini` to get the installed ini. cann.py says where such files are looked for.
- A board that was fitted to one published source, such as `boards/ptoisa_presets-Ascend910B2`.

To add a preset, put a TOML file in models/socs/. Most presets extend a family in models/socs/families/, which
holds the buffers and the timing constants.
"""

import os
from functools import cache
from pathlib import Path

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.outputs import write_text
from l2sim.base.files.text import PathLike, as_path, located, parse_toml
from l2sim.base.migrations import REMOVED_SETTINGS, convert_factors, upgrade_chip
from l2sim.base.settings.presets import (
    FORMAT_VERSION,
    Origin,
    PresetReader,
    SourcedSettings,
    SourcedValue,
    bundled,
)
from l2sim.hardware import cann
from l2sim.hardware.soc import DEFAULT, Soc, assume, override

DEFAULT_SOC = "Ascend910B2"
SocLike = Soc | PathLike


def load_soc(soc: SocLike = DEFAULT_SOC, /, **changes: object) -> Soc:
    """Return a chip, with any settings changed, as in `load_soc("910B4", l2_size="48MiB")`.

    Args:
        soc: A name that `l2sim socs` lists, in any letter case and with or without "Ascend"; the path of a
            TOML file or of a CANN ini file; or a Soc.
        **changes: Settings to change, which `l2sim socs NAME` lists. A value may be text with a unit.

    Returns:
        The Soc. A file of an earlier format is converted, and the chip's `caution` then names any setting
            that was replaced.

    Raises:
        InputError: The name or a setting is unknown, the file cannot be used, or a value is out of range.
    """
    if not isinstance(soc, Soc):
        if not isinstance(soc, str | os.PathLike):
            raise InputError(f"soc is {soc!r}; it must be a name, a path or a Soc")
        figures = _figures(os.fspath(soc))
        with located(str(soc)):
            soc = Soc.from_figures(convert_factors(figures))
    return soc.replace(**changes) if changes else soc


def chip_for(soc: SocLike, l2_capacity: str | float | None = None, assumption: str = DEFAULT) -> Soc:
    """Return the chip that the `soc`, `l2_capacity` and `assume` arguments of a public call describe."""
    chip = load_soc(soc) if l2_capacity is None else load_soc(soc, l2_capacity=l2_capacity)
    return assume(chip, assumption)


def write_soc(path: PathLike, soc: Soc, extends: str = "") -> None:
    """Write a TOML file that `load_soc` reads back.

    If `extends` names a chip, the file extends that chip and holds only the settings that differ from it.
    """
    import tomli_w

    inherited = load_soc(extends).figures() if extends else {}
    differing = {key: figure for key, figure in soc.figures().items() if figure != inherited.get(key)}
    head = {"format": FORMAT_VERSION, **({"extends": extends} if extends else {}), "name": soc.name}
    tables = {
        key: {"value": "none" if figure.value is None else figure.value, **figure.origin._asdict()}
        for key, figure in differing.items()
        if key != "name"
    }
    write_text(path, tomli_w.dumps(head | tables))


def preset_names() -> list[str]:
    return list(bundled("socs"))


def ascend_presets() -> list[Soc]:
    """Return the presets of the chips that a CANN profile can have come from."""
    return [chip for chip in map(load_soc, preset_names()) if chip.vectors_per_core]


def _loose_name(name: str) -> str:
    """Return a chip's name without its maker, letter case or punctuation: "Ascend-910B2" is "910b2"."""
    return "".join(filter(str.isalnum, name.lower())).removeprefix("ascend").removeprefix("nvidia")


def _figures(name: str) -> SourcedSettings:
    """Return the settings of the file, the published board, the family or the preset with this name."""
    path = as_path(name)
    suffix = path.suffix.lower()
    if suffix == ".toml":
        return _READER.read_file(path)
    if suffix == ".ini":
        by_name = path.name == name and not os.path.exists(path)
        return _from_ini(cann.installed().get(path.stem, path) if by_name else path)
    if name.startswith("boards/"):
        if name.removeprefix("boards/") not in bundled("boards"):
            raise unknown("soc", name, [f"boards/{board}" for board in bundled("boards")])
        return _bundled_figures("boards", name.removeprefix("boards/"))
    if name.removeprefix("families/") in bundled("socs/families"):
        return _bundled_figures("socs/families", name.removeprefix("families/"))
    presets = {_loose_name(preset): preset for preset in preset_names()}
    if _loose_name(name) in presets:
        return _bundled_figures("socs", presets[_loose_name(name)])
    inis = cann.installed()
    for stem, ini in inis.items():
        if _loose_name(stem) == _loose_name(name):
            return _from_ini(ini)
    spelt_out = f"Ascend{name}" if name[:1].isdigit() else name
    choices = "Give a name from `l2sim socs`, a .toml file or a CANN .ini file"
    # A chip with a caution is easily mistaken for another, so it is never offered as a guess.
    offered = [preset for preset in presets.values() if "caution" not in _bundled_figures("socs", preset)]
    raise unknown("soc", spelt_out, [*offered, *inis], choices)


@cache
def _bundled_figures(folder: str, name: str) -> SourcedSettings:
    return _READER.read(bundled(folder)[name], name)


def _from_ini(path: Path) -> SourcedSettings:
    figures = cann.read_ini(path, _family_figures)
    if figures["name"].value in bundled("socs"):
        # An ini does not say whose memory a board has, so the preset's second bandwidth still applies.
        preset = _bundled_figures("socs", figures["name"].value)
        if preset["memory_bandwidth"].value == figures["memory_bandwidth"].value:
            figures |= {key: preset[key] for key in ("other_memory_bandwidth", "caution") if key in preset}
    return figures


def _family_figures(short_name: str, architecture: str) -> SourcedSettings:
    """Return the settings of the family that an ini names, or borrowed ones if the family is unknown."""
    families = parse_toml(bundled(".")["cann_families"], "cann_families", FORMAT_VERSION)
    family = families["short_names"].get(short_name) or families["architectures"].get(architecture)
    if family:
        return _bundled_figures("socs/families", family)
    borrowed = Origin("assumed", f"borrowed from the {families['otherwise']} family")
    figures = _bundled_figures("socs/families", families["otherwise"])
    return {key: SourcedValue(figure.value, borrowed) for key, figure in figures.items()}


_READER = PresetReader(Soc, _figures, override, REMOVED_SETTINGS, upgrade_chip)
