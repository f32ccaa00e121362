"""What-if sweeps, and sizing."""
