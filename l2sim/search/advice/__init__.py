"""Checks of a kernel for common faults, each with its simulated cost."""
