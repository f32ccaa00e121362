"""Descriptions of chips: the `Soc` record, its presets, CANN's platform files and the plausible boards."""

from l2sim.hardware.presets import DEFAULT_SOC, SocLike, chip_for, load_soc
from l2sim.hardware.soc import DEFAULT, Soc, open_assumptions

__all__ = ["DEFAULT", "DEFAULT_SOC", "Soc", "SocLike", "chip_for", "load_soc", "open_assumptions"]
