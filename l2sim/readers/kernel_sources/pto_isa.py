"""Reads a GEMM that is written in C++ with pto-isa's instructions, as those in its folder kernels/ are.

The tiles come from the operands of TMATMUL, and the layouts and sizes from the tensors that TLOAD reads. The
order is hand-written, so only pto-isa's own two are recognised, by their constants.
"""

from collections.abc import Sequence
from functools import partial

from l2sim.base.errors import InputError
from l2sim.frameworks.upstream import A5
from l2sim.readers.kernel_sources.cpp import CALL, CONSTANT, LAUNCH, REMAINDER, VARIABLE, Event, Follower
from l2sim.readers.kernel_sources.cpp_values import Instance, Type, Value, as_number
from l2sim.readers.kernel_sources.reading import Candidate, Knob, Reading
from l2sim.readers.kernel_sources.values import GIVEN, Number
from l2sim.schedules.bands import NGroup
from l2sim.schedules.spmd import Spmd

_LAYOUTS = {"a": {"ND": "mk", "DN": "km"}, "b": {"ND": "kn", "DN": "nk", "NZ": "nz"}}
_COMMUNICATION = ("TPUT", "TGET", "TNOTIFY", "TWAIT", "TTEST")


def kernels_in(source: Follower) -> list[Candidate]:
    """Return a kernel for each entry point that reaches TMATMUL."""
    entries = dict.fromkeys(event.entry for event in source.events if _is_matmul(event))
    return [
        partial(_read, [each for each in source.events if each.entry in (entry, "")]) for entry in entries
    ]


def _is_matmul(event: Event) -> bool:
    return event.kind == CALL and event.name.startswith("TMATMUL")


def _name(value: Value) -> str:
    return value.name if isinstance(value, Type) else ""


def _operand(matmuls: Sequence[Event], role: str) -> Instance:
    """Return the one tile that the matmuls have as "Left", "Right" or "Acc"."""
    tiles = {
        each.type: each
        for event in matmuls
        for each in event.arguments
        if isinstance(each, Instance) and each.type.name in (f"Tile{role}", f"Tile{role}Compact")
    }
    if len(tiles) != 1:
        many = f"{len(tiles)} kinds of Tile{role}, and l2sim reads a kernel that has one matmul"
        raise InputError(
            f"TMATMUL on {matmuls[0].spot} is given {many if tiles else f'no Tile{role} that is known'}"
        )
    return next(iter(tiles.values()))


def _partner(events: Sequence[Event], names: tuple[str, ...], tile: Instance, what: str) -> Instance:
    """Return the other of the first two operands, in the first of these instructions that has the tile."""
    for event in events:
        pair = [each for each in event.arguments[:2] if isinstance(each, Instance)]
        if event.kind == CALL and event.name in names and len(pair) == 2 and tile in pair:
            if names != ("TSTORE",) and pair[0] is not tile:
                continue
            return pair[pair[0] is tile]
    raise InputError(f"no {' or '.join(names)} was found for {what}, so the source is no plain GEMM")


def _read(events: Sequence[Event]) -> Reading:
    matmuls = list(filter(_is_matmul, events))
    reading = Reading("pto", "pto-isa C++", matmuls[0].spot)
    left, right, sums = (_operand(matmuls, role) for role in ("Left", "Right", "Acc"))
    a_panel, b_panel = (
        _partner(events, ("TEXTRACT", "TMOV"), tile, what) for tile, what in ((left, "A"), (right, "B"))
    )
    a, b = (_partner(events, ("TLOAD",), tile, what) for tile, what in ((a_panel, "A"), (b_panel, "B")))
    c = _partner(events, ("TSTORE",), sums, "C")
    has_scales = any(event.name.startswith("TMATMUL_MX") for event in matmuls)
    reading.family = A5 if has_scales else None
    reading.set_types((_name(each.type.argument(0)) for each in (left, right, c)), has_scales=has_scales)
    reading.problem |= {"bias": True} if any(event.name.endswith("BIAS") for event in matmuls) else {}
    _read_tensors(reading, a, b)
    for key, tile, index in (("tile_m", sums, 1), ("tile_n", sums, 2), ("l0_depth", left, 2)):
        reading.settings[key] = reading.take(key, as_number(tile.type.argument(index)))
    read_panels(reading, as_number(a_panel.type.argument(3)), as_number(b_panel.type.argument(2)))
    reading.set_stages((_copies(a_panel), _copies(b_panel)), (_copies(left), _copies(right)), _copies(sums))
    phases = (
        _name(part) for event in matmuls if isinstance(event.value, Type) for part in event.value.arguments
    )
    reading.settings["unit_flag"] = "Final" in phases
    _read_order(reading, events, matmuls[0])
    _read_other_work(reading, events)
    return reading


def read_panels(reading: Reading, a_depth: Number, b_depth: Number) -> None:
    """Read the depths of the panels, each of which is usually written as `baseK * stepKa`."""
    step = next(knob.number for knob in reading.knobs if knob.key == "l0_depth")
    for operand, depth in (("a", a_depth), ("b", b_depth)):
        steps = [each for each in depth.factors if each.trail[-1:] != step.trail[-1:]]
        knob = Knob(f"{operand}_steps", steps[0]) if len(steps) == 1 else Knob(f"{operand}_depth", depth)
        reading.knobs.append(knob)
    reading.set_panels(a_depth.known("the depth of A's panel"), b_depth.known("the depth of B's panel"))


def _copies(tile: Instance) -> int:
    """Return the buffers of a tile: the length of its array, or those of a MultiBuffered loop round it."""
    loops = [each.type.argument(0) for each in tile.calls if each.type.name == "MultiBuffered"]
    count = tile.count or as_number(loops[-1] if loops else Number(1))
    return count.known(f"the number of buffers of a {tile.type.name}")


def _read_tensors(reading: Reading, a: Instance, b: Instance) -> None:
    for operand, tensor, axes in (("a", a, "mk"), ("b", b, "kn")):
        layout = "ND" if len(tensor.type.arguments) < 4 else _name(tensor.type.argument(3))
        if tensor.type.name != "GlobalTensor" or layout not in _LAYOUTS[operand]:
            allowed = " or ".join(_LAYOUTS[operand])
            raise InputError(f"{operand.upper()} must be a GlobalTensor with the layout {allowed}")
        reading.problem[f"{operand}_layout"] = _LAYOUTS[operand][layout]
        if isinstance(whole := tensor.type.argument(2), Type) and whole.name == "BaseShape2D":
            sizes = dict(zip(axes, map(as_number, whole.arguments[1:]), strict=False))
            reading.sizes |= {axis: size for axis, size in sizes.items() if (size.value or 0) > 0}


def _read_order(reading: Reading, events: Sequence[Event], matmul: Event) -> None:
    constants = {event.name: as_number(event.value) for event in events if event.kind == CONSTANT}
    # The last place at which a name is bound is nearest to the kernel's loops.
    launches = [as_number(event.arguments[0]) for event in events if event.kind == LAUNCH and event.arguments]
    cores = next((each for each in (*launches, constants.get("blockDim")) if each and each.value), None)
    if cores:
        reading.settings["block_dim"] = reading.take("block_dim", cores)
    divisors = [
        as_number(event.arguments[1])
        for event in events
        if event.kind == REMAINDER and "get_block_idx" in as_number(event.value).names
    ]
    if "swizzleCountN" in constants:
        reading.schedule = NGroup(reading.take("width", constants["swizzleCountN"]))
        reading.ignored["loop over tiles"] = (
            "It is not checked, and is taken to be pto-isa's for swizzleCountN."
        )
    elif "singleCoreN" in constants and any("singleCoreM" in each.names for each in divisors):
        core_m, core_n = (reading.take(key, constants[key]) for key in ("singleCoreM", "singleCoreN"))
        outermost = matmul.loops[0].names if len(matmul.loops) > 1 else frozenset()
        inner = "m" if "singleCoreN" in outermost and "singleCoreM" not in outermost else "n"
        reading.schedule = Spmd(core_m=core_m, core_n=core_n, inner=inner)
        depth, k = constants.get("singleCoreK"), reading.sizes.get("k")
        if depth and k and depth != k and GIVEN not in k.names:
            reading.ignored["singleCoreK"] = f"It is {depth.value}, and each core is simulated with all of K."
    else:
        reading.ignore_order("The loop over tiles is neither of pto-isa's own")


def _read_other_work(reading: Reading, events: Sequence[Event]) -> None:
    for event in events:
        if event.kind == CALL and event.name.startswith(_COMMUNICATION):
            reading.ignored["communication"] = (
                "The kernel exchanges data with other devices, which is not timed."
            )
        elif event.kind == VARIABLE and isinstance(event.value, Instance):
            if event.value.type.name == "Tile" and _name(event.value.type.argument(0)) == "Vec":
                reading.ignored["vector work"] = "It is not read. To time it, set kernel.epilogue_passes."
        elif event.name == "TSTORE" and isinstance(event.value, Type):
            reading.problem |= {"accumulate": True} if Type("AtomicAdd") in event.value.arguments else {}
