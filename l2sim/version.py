"""The version, where any layer may read it."""

__version__ = "0.2.0"
