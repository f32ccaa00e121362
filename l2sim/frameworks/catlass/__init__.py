"""CATLASS, which has an example for each kind of problem and family of chips.

`catalogue.py` lists the examples, and `example.py` has the rules that they follow. `syntax.py` writes a
kernel as C++, and `header.py` writes a dispatch table's kernels. Everything here was read from hicann/catlass
at 0dfcf9df.
"""

from l2sim.frameworks.catlass.catalogue import framework_for
from l2sim.frameworks.catlass.header import header_section

__all__ = ["framework_for", "header_section"]
