"""Tile orders, one file per family, and the Plan that they produce."""
