"""Describes a launch's tensors, and binds its arguments to the kernel's parameters as Triton does."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from l2sim.base.errors import InputError, unknown
from l2sim.base.settings.values import integer
from l2sim.problems.dtypes import plain_name

# Each type has Triton's name for it in a signature, and its size in bytes.
_TYPES = {
    "fp64": ("fp64", 8),
    "fp32": ("fp32", 4),
    "fp16": ("fp16", 2),
    "bf16": ("bf16", 2),
    "fp8": ("fp8e4nv", 1),
    "bool": ("i1", 1),
    **{f"int{bits}": (f"i{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"u{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
_SPELLINGS = {"float64": "fp64", "int1": "bool", "i64": "int64", "fp8e4nv": "fp8", "fp8e5": "fp8"}
_COUNT = integer(0, 2**40)


def _type_name(dtype: Any) -> str:
    """Return the key in _TYPES for a type of torch, NumPy or Triton, or for its name."""
    name = plain_name(dtype.__name__ if isinstance(dtype, type) else dtype)
    if (name := _SPELLINGS.get(name, name)) not in _TYPES:
        raise unknown("dtype", str(dtype), _TYPES)
    return name


def _counts(name: str, given: object) -> tuple[int, ...]:
    return tuple(_COUNT.parse(name, each) for each in np.array(given, object, ndmin=1).tolist())


@dataclass(frozen=True, init=False)
class Tensor:
    """Stands for a tensor among the arguments of `from_triton`. It has no data, and so takes no memory.

    Each such argument is a tensor of its own, even if you pass the same object twice.

    Args:
        shape: The size of each dimension.
        dtype: The type of the elements, such as "fp16", "int32" or `torch.bfloat16`.
        strides: The elements from one index to the next, in each dimension. By default it is contiguous.

    Raises:
        InputError: If the shape, the type or the strides are not valid.
    """

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]

    def __init__(
        self, shape: int | Sequence[int], dtype: object = "fp16", strides: Sequence[int] | None = None
    ) -> None:
        sizes = _counts("shape", shape)
        contiguous = list(accumulate(sizes[::-1], mul, initial=1))[-2::-1]
        strides = _counts("strides", contiguous if strides is None else strides)
        if len(strides) != len(sizes):
            raise InputError(f"strides has {len(strides)} items, but shape has {len(sizes)}")
        vars(self).update(shape=sizes, dtype=_type_name(dtype), strides=strides)

    def stride(self, dim: int | None = None) -> Any:
        """Return the stride of one dimension, or all the strides, as torch does."""
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> int:
        """Return the number of elements, as torch does."""
        return prod(self.shape)


@dataclass(eq=False)
class Storage:
    """The memory behind one or more tensor arguments. `fetch` gives its bytes, if it has any."""

    name: str
    size_bytes: int
    element_bytes: int
    fetch: Callable[[], NDArray[np.uint8]] | None = field(default=None, repr=False)

    @cached_property
    def data(self) -> NDArray[np.uint8] | None:
        """The bytes, which are copied from a device only if the kernel's addresses depend on them."""
        return self.fetch() if self.fetch else None


class Pointer(NamedTuple):
    """A tensor argument: the number of its storage, where it begins there, and Triton's name for its type."""

    storage: int
    offset_bytes: int
    element: str


class Descriptor(NamedTuple):
    """A `TensorDescriptor` that was made on the host."""

    base: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block_shape: tuple[int, ...]


class Launch(NamedTuple):
    """One launch of a kernel, with every parameter bound.

    Attributes:
        function: The kernel, without the decorators around `triton.jit`.
        grid: The programs along each of the three axes.
        arguments: Each parameter's value. A tensor has become a Pointer or a Descriptor.
        storages: The memory that those point into.
        options: The keywords that are no parameters, such as `num_warps`. They are for the compiler.
    """

    function: Any
    grid: tuple[int, int, int]
    arguments: dict[str, Any]
    storages: list[Storage]
    options: dict[str, Any]

    @property
    def constants(self) -> dict[str, Any]:
        """The parameters marked `tl.constexpr`, and the options, whose values are numbers or text."""
        parameters = inspect.signature(self.function.fn).parameters.values()
        marked = {
            each.name: self.arguments[each.name] for each in parameters if "constexpr" in str(each.annotation)
        }
        return {
            name: value
            for name, value in (marked | self.options).items()
            if isinstance(value, int | float | str)
        }


def is_tuple(value: object) -> bool:
    """Return whether an argument is a tuple of other arguments."""
    return isinstance(value, tuple) and not isinstance(value, Pointer | Descriptor)


def tuple_like(original: Any, items: Iterable[Any]) -> tuple[Any, ...]:
    """Return a tuple of these items. If the original is a named tuple, so is the result."""
    return tuple.__new__(type(original) if hasattr(original, "_fields") else tuple, items)


def layers_of(kernel: Any) -> Iterator[Any]:
    """Yield the decorators around a kernel, such as `triton.autotune`, and last that of `triton.jit`."""
    if not hasattr(kernel, "arg_names") or not hasattr(kernel, "fn"):
        raise InputError(f"kernel is {kernel!r}; it must be a function with @triton.jit above it")
    while not inspect.isfunction(kernel):
        yield kernel
        kernel = kernel.fn


def configs_of(kernel: Any) -> list[dict[str, Any]]:
    """Return the constants of each config of the kernel's autotuner, if it has one."""
    return [dict(config.kwargs) for config in _configs(kernel)]


def _configs(kernel: Any) -> list[Any]:
    return [config for layer in layers_of(kernel) for config in getattr(layer, "configs", ())]


def _is_descriptor(value: object) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def _configured(kernel: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments as the autotuner passes them on, for the config that is nearest to them.

    They gain that config's options, and its `pre_hook` may give the descriptors other block shapes.
    """
    if not (configs := _configs(kernel)):
        return arguments
    config = max(configs, key=lambda each: sum(pair in arguments.items() for pair in each.kwargs.items()))
    arguments = {**config.all_kwargs(), **arguments}
    descriptors = [name for name, value in arguments.items() if _is_descriptor(value)]
    if config.pre_hook and descriptors:
        hooked = {name: _stand_in(value) for name, value in arguments.items()}
        _called("the config's pre_hook", config.pre_hook, hooked)
        for name in descriptors:
            hooked[name].base, arguments[name] = arguments[name].base, hooked[name]
    return arguments


def _stand_in(value: Any) -> Any:
    """Return something that a hook can change in the place of the user's own argument."""
    if _is_descriptor(value):
        value = copy(value)
        value.base = _stand_in(value.base)
    return value.to("meta") if hasattr(value, "untyped_storage") else value


def bind(
    kernel: Any, grid: Any, args: Sequence[Any], keywords: Mapping[str, Any], changes: Mapping[str, Any]
) -> Launch:
    """Return the launch `kernel[grid](*args, **keywords)` after these changes and any heuristics."""
    *decorators, function = layers_of(kernel)
    signature, keywords = inspect.signature(function.fn), dict(keywords)
    positional = dict(zip(signature.parameters, args, strict=False))
    args = [changes.get(name, value) for name, value in positional.items()] + list(args[len(positional) :])
    positional = dict(zip(positional, args, strict=False))
    keywords |= {name: value for name, value in changes.items() if name not in positional}
    configured = _configured(kernel, positional | keywords)
    args[: len(positional)] = [configured[name] for name in positional]
    keywords = {name: configured[name] for name in keywords}
    for decorator in decorators:
        for name, heuristic in getattr(decorator, "values", {}).items():
            if name in changes:
                raise InputError(f"{name} cannot be varied, because a heuristic of the kernel sets it")
            keywords[name] = _called(f"the heuristic for {name}", heuristic, configured | keywords)
    options = {name: keywords.pop(name) for name in list(keywords) if name not in signature.parameters}
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as error:
        others = f" It has no parameter named {', '.join(options)}." * bool(options)
        raise InputError(f"the arguments do not fit {function.fn.__name__}: {error}.{others}") from None
    bound.apply_defaults()
    sizes = _called("grid", grid, configured | bound.arguments | options) if callable(grid) else grid
    memory = _Memory()
    arguments = {name: memory.plain(name, value) for name, value in bound.arguments.items()}
    return Launch(function, _grid_of(sizes), arguments, memory.storages, options)


def _called(role: str, function: Callable[[Any], Any], arguments: Mapping[str, Any]) -> Any:
    try:
        return function(arguments)
    except Exception as error:
        raise InputError(f"{role} failed: {type(error).__name__}: {error}") from error


def _grid_of(sizes: Any) -> tuple[int, int, int]:
    if not isinstance(sizes, tuple | list) or not 1 <= len(sizes) <= 3:
        raise InputError(f"grid is {sizes!r}; it must be a tuple of one to three sizes, such as (1024,)")
    x, y, z = (integer(1, 2**63).parse("grid", size) for size in (*sizes, 1, 1)[:3])
    return x, y, z


class _Memory:
    """Collects the storages of a launch's tensors. Views of one torch tensor share a storage."""

    def __init__(self) -> None:
        self.storages: list[Storage] = []
        self._numbers: dict[object, int] = {}

    def plain(self, name: str, value: Any) -> Any:
        """Return an argument as a Pointer, a Descriptor, or a value that Triton takes as it is."""
        if isinstance(value, np.generic):
            return value.item()
        if is_tuple(value):
            return tuple_like(value, (self.plain(f"{name}[{at}]", item) for at, item in enumerate(value)))
        if _is_descriptor(value):
            sizes = (tuple(map(int, sizes)) for sizes in (value.shape, value.strides, value.block_shape))
            return Descriptor(self.plain(name, value.base), *sizes)
        if isinstance(value, Tensor):
            size = _TYPES[value.dtype][1]
            storage = Storage(name, _span(value.shape, value.strides) * size, size)
            return self._pointer(name, storage, 0, value.dtype)
        if isinstance(value, np.ndarray):
            return self._pointer(name, _storage_of_array(name, value), 0, value.dtype.name)
        if hasattr(value, "untyped_storage"):
            if "sparse" in str(value.layout):
                raise InputError(f"{name} is a sparse tensor, which a kernel cannot read")
            memory, size = value.untyped_storage(), value.element_size()
            storage = Storage(
                name, memory.nbytes(), size, None if value.is_meta else lambda: _bytes_of(value)
            )
            return self._pointer(memory._cdata, storage, value.storage_offset() * size, value.dtype)
        return value

    def _pointer(self, key: object, storage: Storage, offset_bytes: int, dtype: object) -> Pointer:
        if key not in self._numbers:
            self._numbers[key] = len(self.storages)
            self.storages.append(storage)
        element = "fp8e5" if "e5" in str(dtype) else _TYPES[_type_name(dtype)][0]
        return Pointer(self._numbers[key], offset_bytes, element)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the elements from a tensor's first to its last."""
    return all(shape) and 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _storage_of_array(name: str, array: NDArray[Any]) -> Storage:
    """Return a storage in which the array's elements lie as far apart as its strides say."""
    if min(array.strides, default=0) < 0 or not array.dtype.isnative:
        raise InputError(f"{name} has a negative stride or swapped bytes, which a kernel cannot read")
    size_bytes = _span(array.shape, [stride // array.itemsize for stride in array.strides]) * array.itemsize

    def fetch() -> NDArray[np.uint8]:
        data = np.zeros(size_bytes, np.uint8)
        np.ndarray(array.shape, array.dtype, data, strides=array.strides)[...] = array
        return data

    return Storage(name, size_bytes, array.itemsize, fetch)


def _bytes_of(tensor: Any) -> NDArray[np.uint8]:
    import torch

    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return np.array(whole.cpu().numpy())
