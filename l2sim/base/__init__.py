"""What every other folder builds on: errors, notes, typed settings, and reading and writing files."""
