"""Reads a GEMM that is written in TileLang: tilelang-ascend for A2 and A3, or tilelang itself for the 950.

The reader starts from the call that multiplies, and follows `T.copy` back to the tensors and on to the
output. Read from tile-ai/tilelang-ascend at 95acbd7f, and from tilelang/ascend in release 0.1.15.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.frameworks.upstream import A2, A5
from l2sim.readers.kernel_sources.python import ELEMENTWISE, Follower, number_at, type_name
from l2sim.readers.kernel_sources.python_values import Call, Name, Region
from l2sim.readers.kernel_sources.reading import Candidate, Knob, Reading
from l2sim.readers.kernel_sources.tilelang_orders import read_order
from l2sim.readers.kernel_sources.values import Number

_MATMULS = ("gemm", "gemm_v0", "gemm_v1", "mma", "gemm_blockscaled")
_TENSORS = ("Tensor", "Buffer", "StridedTensor", "empty")
_COPIES = ("copy", "dual_copy", "atomic_add")
_GEMM_V0_STEP = 128  # tilelang-ascend's T.gemm_v0 cuts a panel into steps of this depth.
_FIRST_BYPASS = 4  # The values of l2_cache_ctrl from this one allocate no line in L2.


class _Copy(NamedTuple):
    source: Call
    target: Call
    call: Call


class _Operand(NamedTuple):
    """The way from a tensor to the cube. `step` is its buffer in L0, if the source has one."""

    load: _Copy
    step: Call | None
    is_transposed: bool

    @property
    def tensor(self) -> Call:
        return self.load.source

    @property
    def panel(self) -> Call:
        return self.load.target

    def sides(self, buffer: Call) -> tuple[Number, Number]:
        """Return the rows and columns that the tensor or the panel has in the product."""
        rows, columns = shape_of(buffer)[-2:]
        return (columns, rows) if self.is_transposed else (rows, columns)


def kernels_in(source: Follower) -> list[Candidate]:
    """Return a kernel for each `with T.Kernel(...)` that multiplies."""
    launches = [call for call in source.calls if call.name in ("Kernel", "MixedKernel")]
    bodies = [(each, [call for call in source.calls if each in call.within]) for each in launches]
    return [
        partial(_read, source, *each) for each in bodies if any(call.name in _MATMULS for call in each[1])
    ]


def shape_of(buffer: Call) -> list[Number]:
    shape = buffer.argument(0, "shape")
    if not isinstance(shape, tuple) or len(shape) < 2:
        raise InputError(f"the shape on {buffer.spot} must be a list of two or more sizes")
    return [number_at(each, buffer) for each in shape]


def _whole(value: Any) -> Any:
    return value.whole if isinstance(value, Region) else value


def _is_on(value: Any, what: str, call: Call) -> bool:
    return bool(value is not None and number_at(value, call).known(what))


def _read(source: Follower, launch: Call, calls: Sequence[Call]) -> Reading:
    matmuls = [call for call in calls if call.name in _MATMULS]
    if len({tuple(id(_whole(each)) for each in call.arguments[:3]) for call in matmuls}) > 1:
        raise InputError("the kernel has several matmuls, as attention does, and l2sim reads one")
    matmul = matmuls[0]
    reading = Reading("tilelang", "TileLang", launch.spot, _family(launch, calls), launch.guards)
    pairs = ((call, [_whole(call.argument(0, "src")), _whole(call.argument(1, "dst"))]) for call in calls)
    copies = [
        _Copy(*(pair[::-1] if call.name == "atomic_add" else pair), call)  # type: ignore[call-arg]
        for call, pair in pairs
        if call.name in _COPIES and all(isinstance(each, Call) for each in pair)
    ]
    a, b = (_operand(matmul, name, copies) for name in "AB")
    sums = _whole(matmul.argument(2, "C"))
    stores = [each for each in copies if each.target.name in _TENSORS]
    if not stores or not any(each.source is sums for each in copies):
        raise InputError(f"no T.copy takes the sums of the matmul on {matmul.spot} to a tensor")
    if {a.tensor, b.tensor} & {each.target for each in stores}:
        raise InputError("the kernel computes an input of its matmul itself, which l2sim does not read")
    store = next((each for each in stores if each.source is sums), stores[-1])
    buffers = a.panel, b.panel, stores[-1].target
    types = [type_name(each.argument(1, "dtype"), name) for name, each in zip("ABC", buffers, strict=True)]
    reading.set_types(types, has_scales=matmul.name == "gemm_blockscaled")
    reading.family = A5 if reading.problem["dtype"] == "fp8" else reading.family
    _read_problem(reading, a, b, store)
    _read_pipeline(reading, a, b, sums, matmul)
    _read_hints(reading, {"a": a.load, "b": b.load, "c": stores[-1]}, calls, matmul)
    _read_vector_work(reading, calls, [each for each in copies if each.target not in buffers], store)
    read_order(reading, source, launch, store.call, calls)
    return reading


def _family(launch: Call, calls: Sequence[Call]) -> str:
    if _is_on(launch.keywords.get("is_npu"), "is_npu", launch):
        return A2
    owner = launch.owner
    while isinstance(owner, Name):
        owner = owner.last + ".ascend" if owner.last == "ascend" else owner.owner
    if "ascend" in str(owner) or any(
        call.name.startswith(("alloc_l", "Ascend")) for call in calls if call.name != "alloc_local"
    ):
        return A5
    raise InputError(
        f"the kernel on {launch.spot} is for a GPU: it has neither is_npu=True nor the 950's T.alloc_l1"
    )


def _operand(matmul: Call, name: str, copies: Sequence[_Copy]) -> _Operand:
    index = "AB".index(name)
    buffer, step = _whole(matmul.argument(index, name)), None
    position = index + (5 if matmul.name == "gemm_blockscaled" else 3)
    flag = None if matmul.name == "mma" else matmul.argument(position, f"transpose_{name}")
    is_transposed = _is_on(flag, f"transpose_{name}", matmul)
    for _ in ("L0", "L1"):
        if not (feeding := [each for each in copies if each.target is buffer]):
            break
        if len({each.source for each in feeding}) > 1:
            raise InputError(f"{name} is copied from several places, and l2sim reads a matmul of two tensors")
        load = feeding[0]
        is_transposed ^= _is_on(load.call.keywords.get("transpose"), "transpose", load.call)
        if load.source.name in _TENSORS:
            if _is_on(load.call.keywords.get("transpose"), "transpose", load.call):
                raise InputError(f"{name} is transposed as it is loaded into L1, which l2sim does not read")
            return _Operand(load, step, is_transposed)
        buffer, step = load.source, buffer
    raise InputError(f"no T.copy brings {name} from a tensor to the matmul on {matmul.spot}")


def _read_problem(reading: Reading, a: _Operand, b: _Operand, store: _Copy) -> None:
    (m, k), (_, n) = a.sides(a.tensor), b.sides(b.tensor)
    reading.sizes = {"m": m, "n": n, "k": k}
    reading.problem |= {
        "a_layout": "km" if a.is_transposed else "mk",
        "b_layout": "nk" if b.is_transposed else "kn",
    }
    ranks = tuple(len(shape_of(each)) for each in (a.tensor, b.tensor, store.target))
    if ranks == (3, 3, 3):
        reading.sizes["batch"] = shape_of(a.tensor)[0]
    elif ranks in ((2, 3, 2), (2, 2, 3)):
        reading.groups = "group_rows" if ranks[1] == 3 else "group_depths"
    elif ranks != (2, 2, 2):
        raise InputError(
            "A, B and C have {}, {} and {} axes, which is no plain, batched or grouped GEMM".format(*ranks)
        )


def _read_pipeline(reading: Reading, a: _Operand, b: _Operand, sums: Call, matmul: Call) -> None:
    (tile_m, a_depth), (b_depth, tile_n) = a.sides(a.panel), b.sides(b.panel)
    reading.settings |= {"tile_m": reading.take("tile_m", tile_m), "tile_n": reading.take("tile_n", tile_n)}
    if (rows := shape_of(sums)[-2:]) != [tile_m, tile_n]:
        raise InputError(
            f"the sums are {rows[0].value} x {rows[1].value}, which is not the tile of the panels"
        )
    reading.knobs += [Knob("tile_m", rows[0]), Knob("tile_n", rows[1])]
    reading.set_panels(reading.take("a_depth", a_depth), reading.take("b_depth", b_depth))
    if a.step:
        sides = shape_of(a.step)[-2:]
        is_flipped = sides[0] != tile_m or (matmul.name != "mma" and a.is_transposed)
        reading.settings["l0_depth"] = reading.take("l0_depth", sides[not is_flipped])
    elif matmul.name == "gemm_v0":
        reading.settings["l0_depth"] = _GEMM_V0_STEP
    l1 = (
        _stages(reading, "a_buffers", a.panel, a.load.call),
        _stages(reading, "b_buffers", b.panel, b.load.call),
    )
    l0 = [
        _stages(reading, key, step, matmul) if step else 2
        for key, step in (("l0a_buffers", a.step), ("l0b_buffers", b.step))
    ]
    reading.set_stages(l1, (l0[0], l0[1]), _stages(reading, "accumulators", sums, None))


def _stages(reading: Reading, key: str, buffer: Call, use: Call | None) -> int:
    """Return the copies of a buffer: its first axis of three, or the stages of the loop round `use`."""
    if len(shape := shape_of(buffer)) == 3:
        return reading.take(key, shape[0])
    loop = next((each for each in reversed(use.within if use else ()) if "num_stages" in each.keywords), None)
    return (
        max(1, reading.take(key, number_at(loop.keywords["num_stages"], loop), is_local=True)) if loop else 1
    )


def _read_hints(reading: Reading, copies: dict[str, _Copy], calls: Sequence[Call], matmul: Call) -> None:
    bypass = []
    for operand, copy in copies.items():
        hint = copy.call.keywords.get("l2_cache_ctrl", Number(0))
        text = hint.upper() if isinstance(hint, str) else ""
        value = None if text or hint is None else number_at(hint, copy.call).known("l2_cache_ctrl")
        if "NOTALLOC" in text or (value or 0) >= _FIRST_BYPASS:
            bypass.append(operand)
        elif value or (text and not text.endswith("NORMAL_FV")):
            reading.ignored["L2 hint"] = (
                "Of the values of l2_cache_ctrl, only those that bypass L2 are simulated."
            )
    reading.settings["bypass"] = tuple(bypass)
    reading.settings["unit_flag"] = any(
        call.keywords.get("unit_flag_ctrl") not in (None, Number(0)) for call in calls
    )
    has_barrier = any(call.name == "barrier_all" and call.within == matmul.within for call in calls)
    if has_barrier and reading.settings.get("buffers") != 1:
        reading.ignored["barriers"] = (
            "T.barrier_all in the loop over K is not timed, and may stop loads from overlapping."
        )
    for call in calls:
        if call.name in ("annotate_buffer_versions", "annotate_manual_multi_buffer"):
            reading.ignored["buffer versions"] = (
                f"T.{call.name} is not read. To state them, set kernel.buffers."
            )
    if matmul.guards and any(isinstance(each, Call) and each.name == "Tensor" for each in _tested(matmul)):
        reading.ignored["skipped work"] = (
            f"The matmul runs only under {matmul.guards[-1]}, and all of it is simulated."
        )


def _tested(matmul: Call) -> list[Any]:
    """Return what the names in the conditions round the matmul stand for."""
    words = "".join(
        char if char.isalnum() or char == "_" else " " for char in " ".join(matmul.guards)
    ).split()
    return [_whole(matmul.scope.get(word)) for word in words]


def _read_vector_work(reading: Reading, calls: Sequence[Call], copies: Sequence[_Copy], store: _Copy) -> None:
    operations = [
        call.name if call.name != ELEMENTWISE else "arithmetic"
        for call in calls
        if call.name == ELEMENTWISE
        or (isinstance(call.owner, Name) and call.owner.last == "tile" and call is not store.call)
    ]
    if str(reading.problem["dtype"]).startswith("int") and reading.problem["out_dtype"] != "int32":
        reading.epilogue = "dequantising"
        reading.ignored["epilogue"] = "It is simulated as a scale by column and one by token."
        return
    if operations:
        reading.epilogue, reading.settings["epilogue_passes"] = (
            ", ".join(dict.fromkeys(operations)),
            len(operations),
        )
    if any(each.source.name in _TENSORS and each.source is not store.target for each in copies):
        reading.ignored["other inputs"] = "The loads of tensors other than A and B are not timed."
