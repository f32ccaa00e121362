"""Chips: the Soc record, its presets and CANN's platform files."""
