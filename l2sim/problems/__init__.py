"""What is computed (Gemm) and how one core computes a tile of it (Kernel)."""

from l2sim.problems.arithmetic import Ints, align, ceil_div
from l2sim.problems.gemm import EXTENT, Gemm
from l2sim.problems.kernel import DEFAULT_KERNEL, Kernel, KernelLike, load_kernel

__all__ = [
    "DEFAULT_KERNEL",
    "EXTENT",
    "Gemm",
    "Ints",
    "Kernel",
    "KernelLike",
    "align",
    "ceil_div",
    "load_kernel",
]
