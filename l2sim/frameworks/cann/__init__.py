"""What CANN's own operators would do with a problem. docs/cann.md gives the rules and their sources.

CANN calls the host code that chooses a kernel and its tile a tiler. The modules here restate its tilers, so
their thresholds are CANN's own, except in the stand-ins for closed tilers. `operators.py` picks the operator:

- `matmul.py`, `matmul_tiles.py` and `split_k.py` are MatMulV3 on A2 and A3, and `matmul_950.py` on the 950.
- The `quantised` modules are QuantBatchMatmulV3.
- `grouped.py` is GroupedMatmul.
- `widened.py` has the operators whose weights are narrower than A.

Each of them takes a `Problem` (tiles.py), and gives a `Choice` or an `Operator` (choices.py). `attention.py`
is apart from these, and chooses the kernel of FusedInferAttentionScore.
"""

from l2sim.frameworks.cann.framework import framework_for

__all__ = ["framework_for"]
