"""What `--kernel X` means. Every command completes its problem, kernel and order here, so all agree."""

from l2sim.frameworks import catlass, tilelang, triton
from l2sim.frameworks.cann import framework as cann
from l2sim.frameworks.framework import Framework
from l2sim.frameworks.pto_isa import PTO_ISA
from l2sim.frameworks.pto_kernels import PTO_KERNELS
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import l0c_bytes, l1_bytes, staged
from l2sim.schedules.schedule import Grid, Schedule

_WITH_ONE_KERNEL = {
    None: Framework(),
    "pto-isa": PTO_ISA,
    "pto-kernels": PTO_KERNELS,
    "triton": triton.TUTORIAL_05,
    "triton-diagonal": triton.TUTORIAL_13,
    "cann": cann.COPY,
}
_DEPTHS = ("tile_k", "l0_depth", "b_depth_ratio")


def framework_of(gemm: Gemm, kernel: Kernel, soc: Soc) -> Framework:
    """Return the kernel of `kernel.framework` that serves this problem on this chip."""
    if kernel.chosen_by:
        return cann.LIBRARY
    if kernel.framework == "catlass":
        return catlass.example_for(gemm, kernel, soc)
    if kernel.framework == "tilelang":
        return tilelang.framework_for(soc)
    return _WITH_ONE_KERNEL[kernel.framework]


def with_defaults(gemm: Gemm, kernel: Kernel, soc: Soc) -> tuple[Gemm, Kernel]:
    """Fill in the layouts and the settings that the user left out, as the framework's kernel has them."""
    framework = _starting_point(gemm, kernel, soc)
    gemm = gemm.completed(framework.a_layouts[0], framework.b_layouts[0])
    if kernel.preset is None:
        return gemm, kernel
    usual = framework.usual_settings(gemm, kernel, soc)
    filled = kernel.completed(usual)
    # Each fused weight has its own accumulator and panels, so the tile gives up columns for them.
    if gemm.weights > 1 and l0c_bytes(gemm, filled, soc) > soc.l0c_size_bytes:
        usual["tile_n"] = max(1, filled.tile_n >> (gemm.weights - 1).bit_length())
        filled = kernel.completed(usual)
    # More buffers or a larger tile may leave no room for the deeper panels of a narrow type.
    if l1_bytes(gemm, filled, soc) > soc.l1_size_bytes and filled.b_depth > kernel.b_depth:
        filled = kernel.completed({key: value for key, value in usual.items() if key not in _DEPTHS})
    if not kernel.is_stated("l0_depth"):
        filled = staged(gemm, framework.with_steps(filled), soc)
    return gemm, filled


def default_order(gemm: Gemm, kernel: Kernel, soc: Soc) -> Schedule:
    """Return the order that the kernel has if the user names none."""
    framework = _starting_point(gemm, kernel, soc)
    return framework.default(Grid.largest(*with_defaults(gemm, kernel, soc), soc))


def _starting_point(gemm: Gemm, kernel: Kernel, soc: Soc) -> Framework:
    """Setting `framework` on a preset changes what a search may choose, and not where it starts."""
    if kernel.preset and kernel.preset.framework != kernel.framework:
        kernel = kernel.replace(framework=kernel.preset.framework)
    return framework_of(gemm, kernel, soc)
