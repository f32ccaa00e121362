"""l2sim: an L2 simulator for tiled GEMM on Huawei Ascend NPUs.

Only the names in `__all__` are public. The subpackages may change from one release to the next.
"""

from l2sim.advice.advice import advise
from l2sim.cases.chain import Chain
from l2sim.cases.streams import Read, Write
from l2sim.confirmation.confirmation import confirm
from l2sim.devices import Bench, Device, DeviceError
from l2sim.errors import InputError
from l2sim.hardware import Soc, load_soc
from l2sim.plots.drawing import plot
from l2sim.plots.perfetto import trace
from l2sim.program.listing import order
from l2sim.readers.shape_lists import load_shapes
from l2sim.results import Result
from l2sim.schedules.budget import recipe_width
from l2sim.schedules.recipe import recipe
from l2sim.schedules.tilelang import gemm_from_grouped_layout
from l2sim.simulation import miss_curve, replay, simulate, simulate_chain
from l2sim.studies.sizing import size
from l2sim.studies.sweeps import repeat_sweep, sweep
from l2sim.tuning.many_shapes import tune_shapes
from l2sim.tuning.ranking import Ranking
from l2sim.tuning.tile_search import tune_tiles
from l2sim.tuning.widths import tune
from l2sim.validation.calibration import calibrate
from l2sim.validation.profiles import compare_profile
from l2sim.validation.scoring import validate
from l2sim.version import __version__ as __version__
from l2sim.workload import Gemm, Kernel, load_kernel

__all__ = [
    "Bench",
    "Chain",
    "Device",
    "DeviceError",
    "Gemm",
    "InputError",
    "Kernel",
    "Ranking",
    "Read",
    "Result",
    "Soc",
    "Write",
    "advise",
    "calibrate",
    "compare_profile",
    "confirm",
    "gemm_from_grouped_layout",
    "load_kernel",
    "load_shapes",
    "load_soc",
    "miss_curve",
    "order",
    "plot",
    "recipe",
    "recipe_width",
    "repeat_sweep",
    "replay",
    "simulate",
    "simulate_chain",
    "size",
    "sweep",
    "trace",
    "tune",
    "tune_shapes",
    "tune_tiles",
    "validate",
]
