"""Whether a chip can run a kernel on a problem."""

from l2sim.errors import InputError
from l2sim.hardware import Soc
from l2sim.settings.units import format_bytes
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
    """L0C taken by the live accumulators."""
    return _accumulator_bytes(gemm, kernel, soc, *sub_tile(gemm, kernel, soc))


def sub_tile(gemm: Gemm, kernel: Kernel, soc: Soc) -> tuple[int, int]:
    """The rows and columns that the cube accumulates at once.

    They are the tile's, unless `acc_wall` is soft: then the longer side is halved until they fit L0C.
    """
    rows, columns, edge = kernel.tile_m, kernel.tile_n, soc.cube_edge
    while (
        kernel.acc_wall == "soft"
        and max(rows, columns) > edge
        and _accumulator_bytes(gemm, kernel, soc, rows, columns) > soc.l0c_size_bytes
    ):
        if rows >= columns:
            rows = align(ceil_div(rows, 2), edge)
        else:
            columns = align(ceil_div(columns, 2), edge)
    return rows, columns


def drains_per_tile(gemm: Gemm, kernel: Kernel, soc: Soc) -> int:
    """How many stores from L0C one tile takes: one for each sub-tile."""
    rows, columns = sub_tile(gemm, kernel, soc)
    return ceil_div(kernel.tile_m, rows) * ceil_div(kernel.tile_n, columns)


def _accumulator_bytes(gemm: Gemm, kernel: Kernel, soc: Soc, rows: int, columns: int) -> int:
    area = align(rows, soc.cube_edge) * align(columns, soc.cube_edge)
    return area * ACCUMULATOR_BYTES * gemm.weights * kernel.accumulators


def staging_bytes(gemm: Gemm, kernel: Kernel, soc: Soc) -> tuple[int, int]:
    """L0A and L0B taken by the staged cube steps. They limit no tile: a step can always be shallower."""
    slots = min(kernel.l0_buffers, kernel.buffers)
    rows, columns = (
        align(side, soc.cube_edge) * kernel.step_depth * slots * gemm.input_bits // 8
        for side in sub_tile(gemm, kernel, soc)
    )
    return rows, columns * gemm.weights


def check_fit(gemm: Gemm, kernel: Kernel, soc: Soc) -> None:
    """Raise InputError if the chip lacks the type, the buffers or a feature that the kernel needs."""
    soc.macs_per_cycle(gemm.dtype)
    held = f"all of K for resident {kernel.resident.upper()}, " if kernel.resident else ""
    is_hard = kernel.acc_wall == "hard"
    soft = ", or set kernel.acc_wall=soft if your compiler cuts tiles up" if is_hard else ""
    needs = (
        ("L0C", l0c_bytes(gemm, kernel, soc), soc.l0c_size_bytes, "accumulators", f"M or N{soft}"),
        ("L1", l1_bytes(gemm, kernel, soc), soc.l1_size_bytes, f"{held}{kernel.buffers} buffers", "K"),
    )
    for buffer, needed, size, use, side in needs:
        if needed > size:
            weights = f", {gemm.weights} weights" if gemm.weights > 1 else ""
            raise InputError(
                f"tile {kernel.tile} needs {format_bytes(needed)} of {buffer} ({gemm.dtype}{weights}, {use}) "
                f"but {soc.name} has {format_bytes(size)}; use a tile with a smaller {side}"
            )
    if kernel.bypass and not soc.l2_bypass:
        raise InputError(f"bypass is {','.join(kernel.bypass)}, but {soc.name} cannot bypass L2")
