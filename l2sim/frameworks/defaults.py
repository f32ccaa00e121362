"""What `--kernel X` means: the framework's own kernel, layouts and order fill in what the user left out.

Every command completes its problem here, so that they all mean the same kernel.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module

from l2sim.frameworks.framework import Framework
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import CANN, l0c_bytes, l1_bytes, staged
from l2sim.schedules.schedule import Grid, Schedule

_Chooser = Callable[[Gemm, Kernel, Soc], Framework]
_NO_FRAMEWORK = Framework()
_DEPTHS = ("tile_k", "l0_depth", "b_depth_ratio")


def framework_of(gemm: Gemm, kernel: Kernel, soc: Soc, schedule: Schedule | None = None) -> Framework:
    """Return the kernel of `kernel.framework` that serves this problem and schedule on this chip."""
    name = CANN if kernel.chosen_by else kernel.framework
    return _chooser_of(name)(gemm, kernel, soc).serving(schedule) if name else _NO_FRAMEWORK


@cache
def _chooser_of(name: str) -> _Chooser:
    """Return `framework_for` from the module that is named after the framework, such as pto_isa.py."""
    chooser: _Chooser = import_module(f"l2sim.frameworks.{name.replace('-', '_')}").framework_for
    return chooser


def with_defaults(
    gemm: Gemm, kernel: Kernel, soc: Soc, schedule: Schedule | None = None
) -> tuple[Gemm, Kernel]:
    """Fill in the layouts and the settings that the user left out, as the framework's kernel has them.

    A `schedule` that has a kernel of its own, as stream-K has in CATLASS, changes the settings but no layout.
    """
    framework = _starting_point(gemm, kernel, soc)
    gemm = gemm.completed(framework.a_layouts[0], framework.b_layouts[0])
    if kernel.preset is None:
        return gemm, kernel
    framework = framework.serving(schedule)
    usual = framework.usual_settings(gemm, kernel, soc)
    filled = kernel.completed(usual)
    # Each fused weight has its own accumulator and panels, so the tile gives up columns for them.
    if gemm.weights > 1 and l0c_bytes(gemm, filled, soc) > soc.l0c_size_bytes:
        halvings = (gemm.weights - 1).bit_length()
        usual["tile_n"] = max(1, filled.tile_n >> halvings)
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
    """Return the framework that supplies the defaults, which is the one that the kernel's preset names.

    Setting `framework` on a preset changes what a search may choose, and not where it starts.
    """
    if kernel.preset and kernel.preset.framework != kernel.framework:
        kernel = kernel.replace(framework=kernel.preset.framework)
    return framework_of(gemm, kernel, soc)
