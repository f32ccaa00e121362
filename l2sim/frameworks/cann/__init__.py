"""What CANN's own operators would do with a problem. This is how l2sim predicts `torch.matmul`.

CANN calls the host code that chooses a kernel and its tile a tiler. The modules here restate its tilers, so
their thresholds are CANN's own, except in the stand-ins for closed tilers. `operators.py` picks the operator:

- `matmul.py`, `matmul_tiles.py` and `split_k.py` are MatMulV3 on A2 and A3, and `matmul_950.py` on the 950.
- The `quantised` modules are QuantBatchMatmulV3.
- `grouped.py` is GroupedMatmul.
- `widened.py` has the operators whose weights are narrower than A.

Each of them takes a `Problem` (tiles.py), and gives a `Choice` or an `Operator` (choices.py). `attention.py`
is apart from these, and chooses the kernel of FusedInferAttentionScore.

The rules were read from hicann/ops-nn at e5c3fa93. Those of GroupedMatmul were read from
hicann/ops-transformer, at c29bc106 for A2 and at 7e2a71dd for the 950. A chip of any other family gets A2's
rules, with a note. Each module says what it leaves out. All of them leave out CANN's tables of tuned shapes,
its long-chunk kernel of July 2026, and a few rare exceptions.

A launch starts only the cores that have work, except in GroupedMatmul. Work on the vector cores is timed in
closed form (problems/vector_work.py), and a result counts its bytes as the operand `vector`. Cycles, hit
rates, pipe ratios, pictures and traces describe the cube alone.

The tests compare the rules with tilings that CANN itself gives, which are in tests/vectors/. They cover
MatMulV3 on a 910B3 with B stored as kn, and QuantBatchMatmulV3 on a 910B2 and on a 950. No such reference
checks MatMulV3 with nk, on 24 cores or on the 950. None checks an operand that stays in L1, conversion to NZ,
groups or narrow weights.
"""

from l2sim.frameworks.cann.framework import framework_for

__all__ = ["framework_for"]
