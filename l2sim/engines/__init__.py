"""Replay of a Program on a Soc: the compiled event engine and its SimPy specification."""
