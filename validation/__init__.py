"""Measurements with their sources, installed as l2sim_validation."""
