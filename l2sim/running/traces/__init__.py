"""A run seen line by line: its trace, and what can be learnt from that."""
