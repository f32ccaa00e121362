"""Whether a chip can run a kernel on a problem."""

from l2sim.errors import InputError
from l2sim.files.units import format_bytes
from l2sim.hardware.soc import Soc
from l2sim.workload.arithmetic import align, ceil_div
from l2sim.workload.dtypes import ACCUMULATOR_BYTES
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel


def l1_bytes(gemm: Gemm, kernel: Kernel, soc: Soc) -> int:
    """L1 taken by the panels of A and B. Bias and scale vectors are not counted."""
    depths = {"a": kernel.a_depth * kernel.buffers, "b": kernel.tile_k * kernel.buffers}
    if kernel.resident:
        slices = kernel.split_k if isinstance(kernel.split_k, int) else 1
        longest = int(gemm.groups.depth.max())
        depths[kernel.resident] = min(longest, align(ceil_div(longest, slices), kernel.tile_k))
    rows, columns = align(kernel.tile_m, soc.cube_edge), align(kernel.tile_n, soc.cube_edge)
    return (rows * depths["a"] + columns * gemm.weights * depths["b"]) * gemm.input_bits // 8


def l0c_bytes(gemm: Gemm, kernel: Kernel, soc: Soc) -> int:
    area = align(kernel.tile_m, soc.cube_edge) * align(kernel.tile_n, soc.cube_edge)
    return area * ACCUMULATOR_BYTES * gemm.weights * kernel.accumulators


def check_fit(gemm: Gemm, kernel: Kernel, soc: Soc) -> None:
    """Raise InputError if the chip lacks the type, the buffers or a feature that the kernel needs."""
    soc.macs_per_cycle(gemm.dtype)
    held = f"all of K for resident {kernel.resident.upper()}, " if kernel.resident else ""
    walls = (
        ("L0C", l0c_bytes(gemm, kernel, soc), soc.l0c_size_bytes, "accumulators", "M or N"),
        ("L1", l1_bytes(gemm, kernel, soc), soc.l1_size_bytes, f"{held}{kernel.buffers} buffers", "K"),
    )
    for buffer, needed, size, use, side in walls:
        if needed > size:
            weights = f", {gemm.weights} weights" if gemm.weights > 1 else ""
            raise InputError(
                f"tile {kernel.tile} needs {format_bytes(needed)} of {buffer} ({gemm.dtype}{weights}, {use}) "
                f"but {soc.name} has {format_bytes(size)}; use a tile with a smaller {side}"
            )
    if kernel.bypass and not soc.l2_bypass:
        raise InputError(f"bypass is {','.join(kernel.bypass)}, but {soc.name} cannot bypass L2")
