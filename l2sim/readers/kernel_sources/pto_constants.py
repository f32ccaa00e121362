"""Reads a file that has the constants of pto-isa's GEMM, such as baseM and stepKa, but not its instructions.

Such a file is a header of settings, or a script that calls pto-isa's builder.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from l2sim.readers.kernel_sources.reading import Candidate, Reading
from l2sim.readers.kernel_sources.values import Number
from l2sim.schedules.bands import NGroup
from l2sim.schedules.spmd import Spmd

_TILE = {"tile_m": "baseM", "tile_n": "baseN", "l0_depth": "baseK", "a_steps": "stepKa", "b_steps": "stepKb"}


def kernels_in(scopes: Iterable[Mapping[str, Any]]) -> list[Candidate]:
    """Return a kernel for each set of names that has the whole tile."""
    numbers = ({key: each for key, each in names.items() if isinstance(each, Number)} for names in scopes)
    return [partial(_read, each) for each in numbers if each.keys() >= set(_TILE.values())]


def _read(constants: Mapping[str, Number]) -> Reading:
    reading = Reading("pto", "pto-isa constants", constants["baseM"].trail[0].spot)
    reading.ignored["instructions"] = (
        "They are not in this file, so pto-isa's usual kernel is simulated: fp16, with B as N x K."
    )
    reading.problem |= {"dtype": "fp16", "out_dtype": "fp16", "a_layout": "mk", "b_layout": "nk"}
    reading.sizes = {
        axis: size for axis in "mnk" if (size := constants.get(axis) or constants.get(axis.upper()))
    }
    tile = {key: reading.take(key, constants[name]) for key, name in _TILE.items()}
    reading.set_panels(tile.pop("a_steps") * tile["l0_depth"], tile.pop("b_steps") * tile["l0_depth"])
    reading.settings |= tile
    if "blockDim" in constants and constants["blockDim"].value:
        reading.settings["block_dim"] = reading.take("block_dim", constants["blockDim"])
    if "swizzleCountN" in constants:
        reading.schedule = NGroup(reading.take("width", constants["swizzleCountN"]))
    elif constants.keys() >= {"singleCoreM", "singleCoreN"}:
        core_m, core_n = (reading.take(key, constants[key]) for key in ("singleCoreM", "singleCoreN"))
        reading.schedule = Spmd(core_m=core_m, core_n=core_n)
    else:
        reading.ignore_order("The file has neither swizzleCountN nor singleCoreM and singleCoreN")
    return reading
