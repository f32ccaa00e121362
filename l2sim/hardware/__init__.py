"""Chips: the Soc record, its presets and CANN's platform files."""

from l2sim.hardware.presets import DEFAULT_SOC, SocLike, chip_for, load_soc
from l2sim.hardware.soc import DEFAULT, Soc, open_assumptions

__all__ = ["DEFAULT", "DEFAULT_SOC", "Soc", "SocLike", "chip_for", "load_soc", "open_assumptions"]
