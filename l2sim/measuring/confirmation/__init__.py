"""Timing schedules on a device, and comparing the times with the prediction."""
