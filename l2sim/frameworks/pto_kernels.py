"""The matmul of huawei-csl/pto-kernels. Read from examples/jit_cpp/matmul_swizzle at abe6ecbd.

The tile is fixed in the source, and the sizes and the swizzle are arguments at run time. The Python wrapper
copies inputs of other sizes into padded tensors. l2sim does not time those copies, so it marks such sizes.
"""

from collections.abc import Mapping

from l2sim.base.notes import Note
from l2sim.frameworks.framework import Code, Faults, Framework
from l2sim.frameworks.upstream import Swizzled, direction_of, ragged_edges
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.schedules.bands import NGroup
from l2sim.schedules.schedule import Grid, Schedule, width_of

_TILE = {"tile_m": 128, "tile_n": 256, "tile_k": 256, "l0_depth": 64}
_SIZE_MULTIPLES = {"m": 128, "n": 256, "k": 512}
_SWIZZLE_COUNT = 3


def framework_for(gemm: Gemm, kernel: Kernel, soc: Soc) -> Framework:
    return _PTO_KERNELS


class _PtoKernels(Swizzled):
    title = "pto-kernels' matmul"
    pipeline: Mapping[str, tuple[object, ...]] = {"a_depth_ratio": (2,)} | {
        key: (side,) for key, side in _TILE.items()
    }

    def default(self, grid: Grid) -> Schedule:
        return NGroup(_SWIZZLE_COUNT)

    def size_faults(self, grid: Grid) -> Faults:
        faults = ragged_edges(grid, **_SIZE_MULTIPLES)
        if any(getattr(grid.kernel, key) != side for key, side in _TILE.items()):
            template = "its tile is fixed at {tile_m}x{tile_n}x{tile_k}, in steps of {l0_depth}"
            faults["tile"] = Note("fixed-tile", template, **_TILE)
        return faults

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        return Code(f"swizzle_direction={direction_of(schedule)}, swizzle_count={width_of(schedule)}")

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        return f"Pass those arguments to matmul_abt, which launches {cores} cores."


_PTO_KERNELS = _PtoKernels()
