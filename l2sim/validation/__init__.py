"""Predictions against measurements: scoring, calibration, profiles and device runs."""
