"""Chips: the Soc record, its presets and CANN's platform files."""

from l2sim.hardware.assumptions import DEFAULT, open_assumptions
from l2sim.hardware.presets import DEFAULT_SOC, SocLike, load_soc, preset_names
from l2sim.hardware.soc import Soc

__all__ = ["DEFAULT", "DEFAULT_SOC", "Soc", "SocLike", "load_soc", "open_assumptions", "preset_names"]
