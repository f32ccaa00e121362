"""What the cores share: L2 and the memory behind it, in plain Python and compiled. The two agree exactly."""
