"""CATLASS, which has an example for each kind of problem and family of chips.

Everything here was read from hicann/catlass at 0dfcf9df.
"""

from l2sim.frameworks.catlass.catalogue import example_for
from l2sim.frameworks.catlass.header import header_section

__all__ = ["example_for", "header_section"]
