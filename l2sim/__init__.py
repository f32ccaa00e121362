"""l2sim: an L2 simulator for tiled GEMM on Huawei Ascend NPUs.

Only the names in `__all__` are public. The subpackages may change from one release to the next.
"""

from l2sim.errors import InputError
from l2sim.hardware.presets import load_soc
from l2sim.hardware.soc import Soc
from l2sim.program.listing import order
from l2sim.program.streams import Read, Write
from l2sim.results import Result
from l2sim.schedules.budget import recipe_width
from l2sim.schedules.recipe import recipe
from l2sim.schedules.tilelang import gemm_from_grouped_layout
from l2sim.simulation import replay, simulate, simulate_chain
from l2sim.tuning.ranking import Ranking
from l2sim.tuning.search import tune
from l2sim.version import __version__ as __version__
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel, load_kernel

__all__ = [
    "Gemm",
    "InputError",
    "Kernel",
    "Ranking",
    "Read",
    "Result",
    "Soc",
    "Write",
    "gemm_from_grouped_layout",
    "load_kernel",
    "load_soc",
    "order",
    "recipe",
    "recipe_width",
    "replay",
    "simulate",
    "simulate_chain",
    "tune",
]

_LAZY = {
    "advise": "tuning.advice",
    "calibrate": "validation.calibration",
    "compare_profile": "validation.profiles",
    "confirm": "validation.confirmation",
    "load_shapes": "workload.shape_lists",
    "miss_curve": "simulation",
    "plot": "plots.drawing",
    "size": "studies.sizing",
    "sweep": "studies.sweeps",
    "trace": "plots.perfetto",
    "tune_shapes": "tuning.many_shapes",
    "tune_tiles": "tuning.tile_search",
    "validate": "validation.scoring",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _LAZY:
        raise AttributeError(name)
    return getattr(import_module(f"l2sim.{_LAZY[name]}"), name)
