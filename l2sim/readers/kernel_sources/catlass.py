"""Reads the kernels that a C++ source instantiates from CATLASS's templates."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from l2sim.base.errors import InputError
from l2sim.frameworks.upstream import A2, A5
from l2sim.problems import Ints
from l2sim.problems.kernel import FIXPIPE, VECTOR
from l2sim.readers.kernel_sources import catlass_library as library
from l2sim.readers.kernel_sources.cpp import ALIAS, CALL, LAUNCH, VARIABLE, Event, Follower
from l2sim.readers.kernel_sources.cpp_values import Instance, Type, Value, as_number
from l2sim.readers.kernel_sources.reading import Candidate, Knob, Reading
from l2sim.readers.kernel_sources.values import RUN_TIME, Number, Step
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import MGroup, NGroup, band_walk
from l2sim.schedules.families import Custom
from l2sim.schedules.k_splits import SingleCoreSplitK, StreamK

_FAMILIES = {"AtlasA2": A2, "Ascend950": A5}
_FRACTAL = dict.fromkeys(("zN", "nZ", "Weight4BitnZ"), "nz")
_LAYOUTS = {
    "a": {"RowMajor": "mk", "VectorLayout": "mk", "ColumnMajor": "km"},
    "b": {"RowMajor": "kn", "ColumnMajor": "nk", **_FRACTAL},
}
_SWIZZLE = "GemmIdentityBlockSwizzle"
_K_SPLITS = {f"Streamk{_SWIZZLE}": StreamK, f"SingleCoreSplitk{_SWIZZLE}": SingleCoreSplitK}
_ASWT_WINDOW = 4
_VOID = Type("void")


def kernels_in(source: Follower) -> list[Candidate]:
    """Return the kernels that the source launches. A fragment launches none, so its aliases are read."""
    launched = [
        (kernel, event)
        for event in source.events
        if event.kind == VARIABLE
        and isinstance(event.value, Instance)
        and (kernel := _kernel(event.value.type))
    ]
    aliases = [(event.value, event) for event in source.events if event.kind == ALIAS]
    types = [(value, event) for value, event in aliases if isinstance(value, Type)]
    if not launched and source.exits and _has_catlass(source):
        raise InputError(f"it launches no kernel for this problem, because of {source.exits[0]}")
    found = launched or [(kernel, event) for value, event in types if (kernel := _kernel(value))]
    blocks = {value: event for value, event in types if _is_block(value)}
    if not found and len({value.argument(0) for value in blocks}) > 1:
        raise InputError("it combines several BlockMmads, as attention does, and l2sim reads one matmul")
    if not found and (schedulers := [value for value, _ in types if _is_scheduler(value)]):
        found = [(Type("", (block, each)), event) for block, event in blocks.items() for each in schedulers]
    return [partial(_read, kernel, event, source.events) for kernel, event in found]


def _has_catlass(source: Follower) -> bool:
    return b"BlockMmad" in (source.unit.root.text or b"")


def _is_block(value: Value) -> bool:
    blocks = ("BlockMmad", "BlockGemm", "BlockGemv", "BlockConv")
    return isinstance(value, Type) and value.name.startswith(blocks) and len(value.arguments) > 2


def _is_scheduler(value: Value) -> bool:
    return isinstance(value, Type) and ("Swizzle" in value.name or value.name.startswith("BlockScheduler"))


def _kernel(value: Type) -> Type | None:
    """Return the kernel that the type is or wraps: the template that is given a BlockMmad."""
    if value.name.startswith("Device") and isinstance(inner := value.argument(0), Type):
        value = inner
    return value if any(map(_is_block, value.arguments)) else None


def _type(value: Value, what: str) -> Type:
    if not isinstance(value, Type):
        Number(None, as_number(value).trail).known(what)
    assert isinstance(value, Type)
    return value


def _part(whole: Type, *prefixes: str) -> Type | None:
    """Return the first template argument whose name begins with one of the prefixes."""
    return next(
        (each for each in whole.arguments if isinstance(each, Type) and each.name.startswith(prefixes)), None
    )


def _read(kernel: Type, event: Event, events: Sequence[Event]) -> Reading:
    blocks = [_type(each, "BlockMmad") for each in kernel.arguments if _is_block(each)]
    for word, reason in library.UNSUPPORTED.items():
        if word in kernel.name and kernel.name not in library.KERNELS:
            raise InputError(f"the kernel {kernel.name} {reason}")
    if len(blocks) > 1:
        raise InputError(f"the kernel {kernel.name} has {len(blocks)} matmuls, and l2sim reads one")
    reading = Reading("catlass", f"CATLASS {kernel.name}".strip(), event.spot, guards=event.guards)
    if kernel.name not in library.KERNELS or kernel.members:
        reading.ignored["kernel"] = (
            f"{kernel.name or 'The kernel'} is not one of CATLASS's that l2sim knows, so its BlockMmad and "
            "its swizzle are simulated inside a plain loop over tiles."
        )
    reading.groups = library.KERNELS.get(kernel.name, "")
    switches = _read_policy(reading, _type(blocks[0].argument(0), "the DispatchPolicy"))
    _read_tiles(reading, blocks[0])
    _read_operands(reading, kernel, blocks[0], switches)
    _read_scheduler(reading, kernel)
    _list_ignored(reading, kernel)
    _read_launch(reading, event, events)
    return reading


def _arguments(template: Type, parameters: str) -> dict[str, Value]:
    """Return the template's arguments by name. One that is left out has its default, and a place for it."""
    values: dict[str, Value] = {}
    omitted: list[Number] = []
    for index, parameter in enumerate(parameters.split()):
        name, _, default = parameter.partition("=")
        if index < len(template.arguments):
            values[name] = template.arguments[index]
        elif default and template.end:
            step = Step(template.end, form=", {}" if index else "{}", after=tuple(omitted))
            omitted.append(Number(int(default), (step,)))
            values[name] = omitted[-1]
        else:
            raise InputError(
                f"{template.name} has {len(template.arguments)} template arguments, which is too few"
            )
    return values


def _read_policy(reading: Reading, policy: Type) -> set[str]:
    """Read the pipeline, and return the names of the policy's switches that are on."""
    if policy.name not in library.POLICIES or policy.members:
        raise InputError(
            f"the DispatchPolicy {policy.name} is not one of the matmul policies that l2sim knows"
        )
    known = library.POLICIES[policy.name]
    arguments = _arguments(policy, known.parameters)
    architecture = _type(arguments.pop("arch", Type("AtlasA2")), "the ArchTag").name
    if architecture not in _FAMILIES:
        raise InputError(f"the ArchTag is {architecture}; it must be {' or '.join(_FAMILIES)}")
    reading.family = _FAMILIES[architecture]
    given = {key: reading.take(key, as_number(value), is_local=True) for key, value in arguments.items()}
    both = given.get("stages", 2)
    l1 = (
        given.get("a_buffers", given.get("buffers", both)),
        given.get("b_buffers", given.get("buffers", both)),
    )
    l0 = given.get("l0a_buffers", both), given.get("l0b_buffers", both)
    reading.set_stages((l1[1], l1[1]) if known.keeps_a else l1, l0, given.get("accumulators", 1))
    reading.settings |= {key: bool(given.get(key)) for key in ("unit_flag", "shuffle_k")}
    reading.settings |= {"preload": known.preloads or bool(given.get("preloads"))}
    reading.settings |= {"resident": "a"} if known.keeps_a else {}
    if given.get("preloads", 0) > 1:
        reading.ignored["preload stages"] = f"It preloads {given['preloads']} panels, and one is simulated."
    if given.get("l1_resident"):
        reading.ignored["L1 residency"] = "A panel that is still in L1 is simulated as being loaded again."
    if given.get("abba"):
        reading.ignored["ABBA"] = (
            "It swaps the order of loading A and B at each step, and l2sim loads A first."
        )
    return {key for key, value in given.items() if value}


def _read_tiles(reading: Reading, block: Type) -> None:
    sides = {}
    for index, keys in ((1, ("tile_m", "tile_n", "tile_k")), (2, ("l0_m", "l0_n", "l0_depth"))):
        shape = _type(block.argument(index), name := f"the L{2 - index}TileShape")
        if shape.name not in ("GemmShape", "Shape", "tuple") or len(shape.arguments) != len(keys):
            raise InputError(f"{name} is {shape.name}, and not a GemmShape or a Shape of M, N and K")
        for key, side in zip(keys, shape.arguments, strict=True):
            sides[key] = reading.take(key, as_number(side), is_local=True)
    l0_sides = sides.pop("l0_m"), sides.pop("l0_n")
    reading.settings |= sides
    if any(l0 > l1 for l0, l1 in zip((*l0_sides, sides["l0_depth"]), sides.values(), strict=False)):
        raise InputError("the L0TileShape is larger than the L1TileShape, which CATLASS does not allow")
    if l0_sides != (sides["tile_m"], sides["tile_n"]):
        reading.settings["acc_wall"] = "soft"
        reading.ignored["L0 tile"] = (
            "Its M and N are {} and {}, but l2sim halves the L1 tile only until it fits L0C.".format(
                *l0_sides
            )
        )


def _element(value: Value, what: str) -> str:
    """Return the name of the element in a GemmType, a TLA tensor or a plain type."""
    found = _type(value, what)
    while found.name in ("GemmType", "Tensor", "GlobalTensor"):
        found = _type(found.argument(0), what)
    return found.name


def _read_operands(reading: Reading, kernel: Type, block: Type, switches: set[str]) -> None:
    a, b, c, bias, copies = (block.argument(index) for index in range(3, 8))
    copies = _type(copies, "the TileCopy")
    if "Tla" in copies.name:
        # These templates list each operand's element or tensor, and then its layout.
        tags = [
            each
            for each in copies.arguments
            if isinstance(each, Type) and each.name in _LAYOUTS["a"] | _LAYOUTS["b"]
        ]
        layouts = [copies.argument(2), copies.argument(4), *tags[-1:]]
    else:
        layouts = [_type(each, "an operand's GemmType").argument(1) for each in (a, b, c)]
    widener = _part(copies, "TileCast") or _part(kernel, "BlockPrologue")
    if widener:
        b = _type(widener.argument(1), "the type of B before it is widened")
        layouts[1] = b.argument(1)
    elements = [_element(each, f"the type of {name}") for name, each in zip("ABC", (a, b, c), strict=True)]
    output = _read_epilogue(reading, kernel, elements[2])
    reading.set_types([*elements[:2], output], has_scales="Mx" in copies.name)
    if "hf32" in switches and reading.problem["dtype"] == "fp32":
        reading.problem["dtype"] = "hf32"
    if _type(bias, "the type of the bias") != _VOID and kernel.name != "KernelMatmulDequant":
        reading.problem["bias"] = True
    if reading.epilogue == "none" and elements[0].startswith("int") and not output.startswith("int32"):
        reading.epilogue, reading.settings["finished_by"] = "scaling in Fixpipe", FIXPIPE
    if copies.name.startswith("Relu") or (
        copies.name == "PackedTileCopyTla" and as_number(copies.argument(8)).value
    ):
        reading.epilogue = "ReLU in Fixpipe"
    if copies.members:
        reading.ignored["TileCopy"] = (
            f"{copies.name} is the source's own, and CATLASS's usual copies are simulated."
        )
    _read_layouts(reading, layouts)


def _read_layouts(reading: Reading, layouts: Sequence[Value]) -> None:
    for operand, value in zip("abc", layouts, strict=False):
        layout = _type(value, what := f"the layout of {operand.upper()}")
        if layout.name == "LayoutAfterPadding" and layout.owner:
            layout = _type(layout.owner.argument(3), what)
        if operand == "c":
            if layout.name != "RowMajor":
                reading.ignored["layout of C"] = f"It is {layout.name}, and a row-major C is simulated."
        elif layout.name in _LAYOUTS[operand]:
            reading.problem[f"{operand}_layout"] = _LAYOUTS[operand][layout.name]
        else:
            raise InputError(f"{what} is {layout.name}; l2sim has only {', '.join(_LAYOUTS[operand])}")


def _read_epilogue(reading: Reading, kernel: Type, stored: str) -> str:
    """Read what is done to the sums, which the cube stores as `stored`. Return the type of the output."""
    epilogue = _part(kernel, "BlockEpilogue")
    if epilogue is None:
        for name, index in (("SplitkReduceAdd", 2), ("StreamkReduceAdd", 3), ("RemovePaddingNDAndCast", 3)):
            if reduction := _part(kernel, name):
                return _element(reduction.argument(index), "the type of C")
        return stored
    reading.caution = "The epilogue's own sizes were left as they are. Check that they suit the new tile."
    policy = _type(epilogue.argument(0), "the epilogue's policy").name
    parts = list(epilogue.nested())
    if policy == "EpilogueVisitor":
        operations = [
            _type(each.argument(0), "an operation").name for each in parts if each.name == "VisitorCompute"
        ]
        output = next((each.argument(0) for each in parts if each.name == "VisitorAuxStore"), Type(stored))
        has_source = any(each.name == "VisitorAuxLoad" for each in parts)
    elif known := library.EPILOGUES.get(policy):
        operations = [
            each.name.removeprefix("TileElemWise") for each in parts if each.name.startswith("TileElemWise")
        ]
        output, has_source = epilogue.argument(known.output), policy.endswith(("OneSource", "Gemm"))
        operations += ["Muls"] * policy.endswith("Gemm")  # It scales by both alpha and beta.
        reading.epilogue = known.words
        reading.ignored |= {"epilogue": known.ignored} if known.ignored else {}
        reading.settings |= {"finished_by": VECTOR} if policy.endswith("Fixpipe") else {}
    else:
        raise InputError(f"the epilogue {policy} is not one that l2sim knows, so the type of C is not known")
    name = _element(output, "the type of the epilogue's output")
    if operations:
        passes = sum(library.PASSES.get(each, 1) for each in operations) + (name != stored)
        reading.epilogue, reading.settings["epilogue_passes"] = ", ".join(operations), passes
    if has_source:
        reading.problem["accumulate"] = True
    return name


def _read_scheduler(reading: Reading, kernel: Type) -> None:
    scheduler = next((each for each in kernel.arguments if _is_scheduler(each)), None)
    if scheduler is None and kernel.name in ("KernelGemm", "KernelGroupGemm"):
        return  # These have no swizzle.
    if not isinstance(scheduler, Type) or scheduler.members:
        reading.ignore_order("The BlockScheduler is not one of CATLASS's")
    elif scheduler.name == "BlockSchedulerAswt":
        reading.schedule = Aswt(_ASWT_WINDOW, tail="catlass")
    elif scheduler.name in (_SWIZZLE, f"Splitk{_SWIZZLE}", f"{_SWIZZLE}L1FullLoad", *_K_SPLITS):
        arguments = _arguments(scheduler, "width=1 direction=0")
        width, direction = (
            reading.take(key, as_number(each), is_local=True) for key, each in arguments.items()
        )
        if width < 1 or direction not in (0, 1):
            raise InputError(
                f"the swizzle is <{width}, {direction}>; give an offset from 1, and a direction of 0 or 1"
            )
        reading.schedule = (NGroup if direction else MGroup)(width)
        if scheduler.name in _K_SPLITS:
            reading.schedule = _K_SPLITS[scheduler.name](width, direction)
        elif scheduler.name.startswith("Splitk"):
            reading.settings["split_k"] = "auto"
        elif scheduler.name != _SWIZZLE:
            label = f"{scheduler.name}<{width}, {direction}>"
            reading.schedule = Custom(partial(_consecutive_runs, width, direction), label)
    else:
        reading.ignore_order(f"l2sim has no order for {scheduler.name}")


def _consecutive_runs(width: int, direction: int, tiles_m: int, tiles_n: int, cores: int) -> list[Ints]:
    """Give each core one stretch of the swizzled order, so that its tiles share their strip of A."""
    if direction:
        n, m = band_walk(tiles_n, tiles_m, width, serpentine=True)
    else:
        m, n = band_walk(tiles_m, tiles_n, width, serpentine=True)
    return np.array_split(np.stack([m, n], axis=1), min(cores, len(m)))


def _list_ignored(reading: Reading, kernel: Type) -> None:
    if _part(kernel, "Padding"):
        reading.ignored["padding"] = (
            "The vector cores first copy an input into another layout, which is not timed."
        )
    elif kernel.name in library.PADDING_KERNELS:
        reading.ignored["padding"] = (
            "If an input's rows are unaligned, it is first padded, which is not timed."
        )
    if kernel.name in ("GroupedMatmul", "KernelGroupGemm"):
        reading.ignored["group shapes"] = (
            "Each group can have its own M, N and K, and l2sim varies only M or K."
        )
    elif kernel.name == "StridedBatchedMatmulTla":
        reading.ignored["strides"] = "They are set at run time. For padded rows, give --lda, --ldb and --ldc."
    elif kernel.name == "BasicMatmulTlaUbVisitor":
        reading.ignored["path of the sums"] = (
            "They go straight to UB, and are simulated as passing through L2."
        )
    elif kernel.name == "KernelMatmulDequant":
        reading.ignored["bias"] = "It is chosen at run time. To simulate one, give --bias."


def _read_launch(reading: Reading, declared: Event, events: Sequence[Event]) -> None:
    """Read what the host says: the sizes if they are constants, and a fixed number of cores."""
    for event in events:
        cores = None
        if event.kind == CALL and event.value is declared.value and not event.name:
            cores = as_number(event.arguments[1]) if len(event.arguments) > 1 else None
        elif event.kind == LAUNCH and event.guards == declared.guards and event.arguments:
            cores = as_number(event.arguments[0])
        elif event.kind == CALL and event.name == "SetL2CacheHint":
            reading.ignored["L2 hint"] = (
                f"SetL2CacheHint on {event.spot} is not read. To bypass L2, give --bypass."
            )
        elif isinstance(made := event.value, Instance) and made.type.name in ("Arguments", "Params"):
            shapes = [
                each
                for each in made.arguments
                if isinstance(each, Instance) and each.type.name == "GemmCoord"
            ]
            sizes = [as_number(size) for shape in shapes for size in shape.arguments]
            if len(sizes) == 3 and all(each.value and RUN_TIME not in each.names for each in sizes):
                reading.sizes = dict(zip("mnk", sizes, strict=True))
        if cores and cores.value and RUN_TIME not in cores.names:
            reading.settings["block_dim"] = cores.value
            reading.knobs.append(Knob("block_dim", cores, is_local=True))
