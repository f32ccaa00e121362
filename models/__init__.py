"""Data only: presets of chips and kernels."""
