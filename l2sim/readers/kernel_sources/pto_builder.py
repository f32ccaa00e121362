"""Reads a GEMM that is written in pto-isa's Python language, as the one in its kernels/python/gemm is."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from l2sim.base.errors import InputError
from l2sim.frameworks.upstream import A2
from l2sim.readers.kernel_sources.pto_isa import read_panels
from l2sim.readers.kernel_sources.python import Follower, number_at, type_name
from l2sim.readers.kernel_sources.python_values import Call
from l2sim.readers.kernel_sources.reading import Candidate, Reading
from l2sim.readers.kernel_sources.values import Number
from l2sim.schedules.bands import NGroup

_SPACES = ("MAT", "LEFT", "RIGHT", "ACC")


def kernels_in(source: Follower) -> list[Candidate]:
    """Return a kernel for each `with pto.cube_section()` that the source reaches."""
    sections = [call for call in source.calls if call.name == "cube_section"]
    return [partial(_read, each, [c for c in source.calls if each in c.within]) for each in sections]


def _pair(call: Call, keyword: str) -> tuple[Number, Number]:
    values = call.keywords.get(keyword)
    if not (isinstance(values, tuple) and len(values) == 2):
        raise InputError(f"the {keyword} on {call.spot} must be a list of two numbers")
    return number_at(values[0], call), number_at(values[1], call)


def _made_by(value: Any, name: str, what: str) -> Call:
    if not (isinstance(value, Call) and value.name == name):
        raise InputError(f"{what} does not come from pto.{name}, so the source is no plain GEMM")
    return value


def _read(section: Call, calls: Sequence[Call]) -> Reading:
    reading = Reading("pto", "pto-isa Python", section.spot, A2)
    reading.caution = "run.py passes its own values, so change those too."
    kinds = [
        _made_by(call.argument(0, ""), "TileBufType", "a tile") for call in calls if call.name == "alloc_tile"
    ]
    spaces = [list(dict.fromkeys(k for k in kinds if k.keywords.get("memory_space") == s)) for s in _SPACES]
    tensors = [call for call in calls if call.name == "as_tensor"]
    if list(map(len, spaces)) != [2, 1, 1, 1] or len(tensors) != 3:
        raise InputError("l2sim reads a kernel with three tensors, and one kind of tile for each of them")
    (a_panel, b_panel), (left,), (right,), (sums,) = spaces
    a, b, c = tensors
    (m, k), (depth, n) = _pair(a, "shape"), _pair(b, "shape")
    if (depth, _pair(c, "shape"), _pair(a_panel, "shape")[0]) != (k, (m, n), _pair(left, "shape")[0]):
        raise InputError("the tensors and tiles must be declared in the order A, B and C")
    reading.sizes = {"m": m, "n": n, "k": k}
    types = [
        _made_by(each.argument(0, ""), "TensorType", "a tensor").keywords.get("dtype") for each in tensors
    ]
    reading.set_types(map(type_name, types, "ABC"))
    reading.problem["a_layout"] = "km" if a.keywords.get("layout") == "DN" else "mk"
    reading.problem["b_layout"] = "nk" if b.keywords.get("layout") == "DN" else "kn"
    sides = (*_pair(sums, "shape"), _pair(left, "shape")[1])
    for key, side in zip(("tile_m", "tile_n", "l0_depth"), sides, strict=True):
        reading.settings[key] = reading.take(key, side)
    read_panels(reading, _pair(a_panel, "shape")[1], _pair(b_panel, "shape")[0])
    count = kinds.count
    reading.set_stages((count(a_panel), count(b_panel)), (count(left), count(right)), count(sums))
    constants = section.scope
    if (cores := constants.get("blockDim")) is not None:
        reading.settings["block_dim"] = reading.take("block_dim", number_at(cores, section))
    if (width := constants.get("swizzleCountN")) is not None:
        reading.schedule = NGroup(reading.take("width", number_at(width, section)))
    else:
        reading.ignore_order("The kernel has no swizzleCountN")
    return reading
