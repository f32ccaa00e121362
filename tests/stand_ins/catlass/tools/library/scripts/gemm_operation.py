from collections import namedtuple

from library import ArchTag

GemmOperation = namedtuple(
    "GemmOperation",
    "kernel_type l1_tile_shape l0_tile_shape a_type b_type c_type block_swizzle arch",
    defaults=[ArchTag.A2],
)
