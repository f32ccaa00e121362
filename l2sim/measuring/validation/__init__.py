"""Predictions against measurements: scoring, calibration and profiles."""
