"""Reads a matmul kernel from its source without running it, and writes a choice back as a patch.

A source passes through three stages:

1. `cpp.py`, after `preprocessor.py`, or `python.py` follows the source's constants, aliases and calls. They
   know the language and no framework. Each number remembers where it was written (`values.py`).
2. `catlass.py`, `pto_isa.py` or `tilelang.py` turns what was found into a `Reading` for each kernel.
3. `choosing.py` picks the reading for the problem, and `source.py` makes a Gemm, a Kernel and an order of it.

`patches.py` edits the numbers of a reading, and reads the result again to check it.
"""
