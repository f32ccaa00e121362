"""Tile orders, by family, and the Plan that they produce."""
