"""The recipe, which is pto-isa's rule for swizzleCountN.

A strip is all of K for one row of tiles in A, or for one column of tiles in B. The width is the number of
strips of B that fit a share of L2 beside one strip of A. That share is 70%, or 90% once a strip of B reaches
32 MiB. The width is at least 1, and at most 5 or the number of whole tiles along N.

For example, take fp16 with K = 16,384, a tile of 128 x 256 and an L2 of 48 MiB. A strip of A is 4 MiB and a
strip of B is 8 MiB. The share is 33.6 MiB, so (33.6 - 4) / 8 rounds down to a width of 3.

The rule takes no account of M, of C or of the number of cores, which is why `tune` can beat it. pto-isa
always counts 2 bytes for an element, whereas l2sim counts the real size of the type.
"""

from dataclasses import dataclass

from l2sim.base.settings.units import MIB
from l2sim.base.settings.values import integer
from l2sim.hardware import Soc
from l2sim.problems import EXTENT, Gemm, Kernel

SAFETY_RATIO = 0.70
LARGE_STRIP_SAFETY_RATIO = 0.90
LARGE_STRIP_BYTES = 32 * MIB
MAX_WIDTH = 5


@dataclass(frozen=True)
class Budget:
    """The arithmetic of pto-isa's rule, step by step. M, C and the number of cores play no part in it.

    Attributes:
        tile_m: The rows of a tile.
        tile_n: The columns of a tile.
        n: The columns of C.
        k: The depth of the product.
        l2_size_bytes: The size of L2.
        element_bits: The width of an element of A.
        b_bits: The width of an element of B, or None if it is the same as A's.
    """

    tile_m: int
    tile_n: int
    n: int
    k: int
    l2_size_bytes: int
    element_bits: int = 16
    b_bits: int | None = None  # None means that B's elements are as wide as A's.

    @property
    def a_strip_bytes(self) -> int:
        """The size of a strip of A, which is the rows of one tile over the whole of K."""
        return max(1, self.tile_m * self.k * self.element_bits // 8)

    @property
    def b_strip_bytes(self) -> int:
        """The size of a strip of B, which is the columns of one tile over the whole of K."""
        return max(1, self.tile_n * self.k * (self.b_bits or self.element_bits) // 8)

    @property
    def safety_ratio(self) -> float:
        """The share of L2 that the rule lets the strips fill."""
        return LARGE_STRIP_SAFETY_RATIO if self.b_strip_bytes >= LARGE_STRIP_BYTES else SAFETY_RATIO

    @property
    def usable_bytes(self) -> int:
        """The size of L2 times the safety ratio."""
        # Upstream truncates a floating-point product; exact arithmetic would move some steps by a byte.
        return int(self.l2_size_bytes * self.safety_ratio)

    @property
    def strips_that_fit(self) -> int:
        """How many strips of B fit in `usable_bytes` beside one strip of A."""
        return (self.usable_bytes - self.a_strip_bytes) // self.b_strip_bytes

    @property
    def width(self) -> int:
        """The rule's width: the strips that fit, but at least 1, and at most 5 and the tiles along N."""
        return max(1, min(self.n // self.tile_n, MAX_WIDTH, self.strips_that_fit))


def recipe_width(*, n: int, k: int, l2_size_bytes: int | None, tile_m: int = 128, tile_n: int = 256) -> int:
    """Return the swizzleCountN that pto-isa's rule gives for 16-bit inputs.

    Args:
        n: The columns of C.
        k: The depth of the product.
        l2_size_bytes: The size of L2, or None if it is unknown.
        tile_m: The rows of a tile.
        tile_n: The columns of a tile.

    Returns:
        The width of a band in tiles, from 1 to 5. It is 1 if the size of L2 is unknown.

    Raises:
        InputError: If a size is not a whole number in its allowed range.
    """
    for name, value in (("n", n), ("k", k), ("tile_m", tile_m), ("tile_n", tile_n)):
        EXTENT.parse(name, value)
    size_bytes = integer(0, 2**62).parse("l2_size_bytes", l2_size_bytes or 0)
    return Budget(tile_m, tile_n, n, k, size_bytes).width


def budget_of(gemm: Gemm, kernel: Kernel, soc: Soc) -> Budget:
    """Return the rule's arithmetic for this problem. With groups along K, the deepest group counts."""
    depth = max(gemm.group_depths or (gemm.k,))
    return Budget(
        kernel.tile_m, kernel.tile_n, gemm.n, depth, soc.l2_size_bytes, gemm.input_bits, gemm.b_bits
    )
