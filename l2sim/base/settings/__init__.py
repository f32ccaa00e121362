"""Typed, validated fields with units, and the preset files that fill them."""
