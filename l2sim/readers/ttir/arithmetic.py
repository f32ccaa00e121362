"""What each operation that neither branches nor touches memory does to the values in blocks.py.

Every integer is held in 64 bits with its sign, whatever its type. A sum of terms may pass the limits of its
type, as in a hash. It is wrapped round only when an operation needs its sign, such as a division.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from l2sim.readers.ttir import blocks
from l2sim.readers.ttir.blocks import Array, Block, Datum, constant, each_term, elementwise, expanded, single
from l2sim.readers.ttir.dataflow import passed_by
from l2sim.readers.ttir.parsing import Operation, Type, refusal

Function = Callable[..., Any]
"""Takes an operation's operands, and returns its result. If it has several, it returns a list of them."""

_FLOATS = {"f16": np.float16, "f32": np.float32, "f64": np.float64}
_ORDERS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_ORDERS |= {"gt": np.greater, "ge": np.greater_equal}
_UNCHANGED = ("tt.broadcast", "tt.int_to_ptr", "tt.ptr_to_int", "arith.index_cast", "arith.extf")
_NEED_SIGNS = ("extsi", "sitofp", "cmpi", "divsi", "remsi", "minsi", "maxsi", "absi", "shrsi")
_LARGEST_SAFE_TERM = 2**56  # Adding or subtracting a few such terms stays within 64 bits.


def _quotient(dividend: Array, divisor: Array) -> Array:
    """Divide and round towards zero, as C does."""
    quotient: Array = (dividend - np.fmod(dividend, divisor)) // divisor
    return quotient


def _high_half(bits: int, first: Array, second: Array) -> Array:
    """Return the upper half of an unsigned product, from which `tl.rand` makes its numbers."""
    exact = np.uint64 if bits < 64 else object
    return np.asarray(first.astype(exact) * second.astype(exact) >> bits, np.uint64)


_SIGNED: dict[str, Function] = {
    "divsi": _quotient,
    "remsi": np.fmod,
    "floordivsi": np.floor_divide,
    "ceildivsi": lambda dividend, divisor: -(-dividend // divisor),
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "absi": np.abs,
    "shrsi": np.right_shift,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "trunci": lambda value: value,
    "fptosi": lambda value: value.astype(np.int64),
    "fptoui": lambda value: value.astype(np.uint64),
}
_UNSIGNED: dict[str, Function] = {
    "divui": np.floor_divide,
    "remui": np.remainder,
    "minui": np.minimum,
    "maxui": np.maximum,
    "shrui": np.right_shift,
    **dict.fromkeys(("extui", "index_castui", "uitofp"), np.asarray),
}
_ON_FLOATS: dict[str, Function] = {
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "remf": np.fmod,
    "fma": lambda first, second, added: first.astype(np.float64) * second + added,
    "clampf": np.clip,
    "negf": np.negative,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "floor": np.floor,
    "ceil": np.ceil,
    "absf": np.abs,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "log2": np.log2,
    "log": np.log,
    "exp": np.exp,
    "exp2": np.exp2,
    "precise_divf": np.divide,
    "precise_sqrt": np.sqrt,
    **dict.fromkeys(("sitofp", "truncf"), lambda value: value),
}


def as_type(array: Array, wanted: Type) -> Array:
    """Round or wrap numbers as a value of this type would hold them."""
    if wanted.is_float:
        return array.astype(_FLOATS[wanted.element])
    if wanted.bits == 1:
        return array if array.dtype == bool else (array & 1).astype(bool)
    return array.astype(f"i{wanted.bits // 8}").astype(np.int64)


def _unsigned(array: Array, of: Type) -> Array:
    return array.astype(f"u{of.element_bytes}").astype(np.uint64)


def function_of(operation: Operation) -> Function:
    """Return what computes the operation. Raises InputError if l2sim cannot evaluate it."""
    function = _plain_function_of(operation)
    if operation.name.partition(".")[2] not in _NEED_SIGNS:
        return function
    return lambda *operands: function(*(_within(operation.operands[0].type, each) for each in operands))


def _within(limits: Type, value: Block) -> Block:
    """Wrap an integer value round as its type would. One that is within the limits stays unexpanded."""
    if limits.bits in (1, 64):
        return value
    (low, high), limit = blocks.bounds(value), 2 ** (limits.bits - 1)
    return value if -limit <= low.min() and high.max() < limit else single(as_type(expanded(value), limits))


def _plain_function_of(operation: Operation) -> Function:
    name, result = operation.name.partition(".")[2], operation.results[0].type
    given = operation.operands[0].type if operation.operands else result
    if operation.results[0].is_pointer or (stored_as(result) and stored_as(given)):
        if function := _on_terms(operation, result, given) or _rearranging(operation, result, given):
            return function
        if plain := partial(_high_half, given.bits) if name == "mulhiui" else _UNSIGNED.get(name):
            return _wrapped(lambda *arrays: plain(*(_unsigned(array, given) for array in arrays)), result)
        if name in _SIGNED or name in _ON_FLOATS:
            return _wrapped(_SIGNED.get(name) or _ON_FLOATS[name], result)
    raise refusal(operation, "an address or a branch depends on its result, which l2sim cannot compute")


def _wrapped(function: Function, result: Type) -> Function:
    return partial(elementwise, lambda *arrays: as_type(function(*arrays), result))


def _on_terms(operation: Operation, result: Type, given: Type) -> Function | None:
    """Return the function of an operation that can often leave its operands unexpanded, or else None."""
    if operation.name in _UNCHANGED:
        return lambda value: value
    is_mask = result.bits == 1
    match operation.name:
        case "arith.constant" | "ub.poison":
            value = constant(_literal(operation, result), len(result.shape))
            return lambda: value
        case "tt.make_range":
            indices = single(np.arange(*operation.integers("start"), *operation.integers("end"))[None])
            return lambda: indices
        case "arith.addi":
            return _wrapped(np.bitwise_xor, result) if is_mask else blocks.add
        case "arith.andi" if is_mask:
            return blocks.add
        case "arith.subi":
            return _wrapped(np.bitwise_xor, result) if is_mask else _difference
        case "arith.muli":
            return blocks.add if is_mask else partial(_product, result)
        case "arith.divsi" | "arith.remsi":
            return partial(_divided, operation.name == "arith.remsi")
        case "arith.extsi":
            return lambda value: single(-expanded(value).astype(np.int64)) if given.bits == 1 else value
        case "arith.cmpi" | "arith.cmpf":
            return _comparison(operation, given)
        case "arith.select":
            return _selected
        case "tt.addptr":
            return partial(_advanced, result.element_bytes, operation.operands[1].type)
        case "tt.bitcast" | "arith.bitcast":
            if operation.results[0].is_pointer or not (result.is_float or given.is_float):
                return lambda value: value
            return _wrapped(lambda array: array.astype(stored_as(given)).view(stored_as(result)), result)
        case "tt.make_tensor_ptr" | "tt.make_tensor_descriptor":
            return lambda *parts: parts
        case "tt.advance":
            return lambda parts, *steps: (
                *parts[: -len(steps)],
                *map(blocks.add, parts[-len(steps) :], steps),
            )
    return None


def stored_as(element: Type) -> Any:
    """Return NumPy's type for such an element in memory, or None if it has none."""
    return _FLOATS.get(element.element) if element.is_float else f"i{element.element_bytes}"


def _literal(operation: Operation, result: Type) -> Array:
    """Return a constant's number. A float that is infinite is written as its bits, in hexadecimal."""
    text = re.sub(r"^dense<(.*)>$", r"\1", operation.text.split()[0])
    if operation.name == "ub.poison" or text in ("true", "false"):
        return as_type(np.array(int(text == "true")), result)
    if result.is_float and text.startswith("0x"):
        number: Array = np.array(int(text, 16), f"u{result.element_bytes}").view(stored_as(result))
        return number
    return as_type(np.array(float(text) if result.is_float else int(text)), result)


def _advanced(element_bytes: int, offset_type: Type, pointer: Block, offset: Block) -> Block:
    """Add an offset to a pointer. One of 32 bits is not wrapped round, because its overflow is refused."""
    offset = _within(offset_type, offset) if offset_type.bits < 32 else offset
    return blocks.add(pointer, each_term(offset, lambda term: term * element_bytes))


def _difference(first: Block, second: Block) -> Block:
    return blocks.add(first, each_term(second, np.negative))


def _product(result: Type, first: Block, second: Block) -> Block:
    product = blocks.multiply(first, second)
    return single(as_type(expanded(product), result)) if len(product) == 1 else product


def _divided(wants_remainder: bool, dividend: Block, divisor: Block) -> Block:
    """Divide integers. A block that lies within one multiple of the divisor, as in one page, stays small."""
    if not blocks.is_splat(dividend) and blocks.is_splat(divisor):
        (low, high), number = blocks.bounds(dividend), expanded(divisor)
        quotient = blocks.uniform_if_equal(low // number)
        if ((low >= 0) & (number > 0) & (high // number == quotient)).all():
            return blocks.add(dividend, single(-quotient * number)) if wants_remainder else single(quotient)
    return elementwise(np.fmod if wants_remainder else _quotient, dividend, divisor)


def _comparison(operation: Operation, given: Type) -> Function | None:
    predicate = operation.text.split(",")[0].strip()
    if (order := _ORDERS.get(predicate[-2:])) is None:
        return None
    if given.is_float:
        # An unordered comparison is true if either side is NaN, and an ordered one is false.
        if_nan = predicate[0] == "u"
        return partial(elementwise, lambda a, b: np.where(np.isnan(a) | np.isnan(b), if_nan, order(a, b)))
    if predicate[0] == "u" or given.bits == 1 or predicate in ("eq", "ne"):
        return partial(elementwise, lambda a, b: order(_unsigned(a, given), _unsigned(b, given)))
    margin = constant(-predicate.endswith("e"), len(given.shape))

    def compare(first: Block, second: Block) -> Block:
        if given.bits == 64 and any(map(_is_huge, (*first.values(), *second.values()))):
            return elementwise(order, first, second)
        lesser, greater = (first, second) if predicate[1] == "l" else (second, first)
        return blocks.is_negative(blocks.add(_difference(lesser, greater), margin))

    return compare


def _is_huge(term: Array) -> bool:
    return bool(term.min() < -_LARGEST_SAFE_TERM or term.max() > _LARGEST_SAFE_TERM)


def _selected(condition: Block, first: Any, second: Any) -> Datum:
    if blocks.is_splat(condition):
        return blocks.merged(expanded(condition).ravel(), first, second)
    return elementwise(np.where, condition, first, second)


def _rearranging(operation: Operation, result: Type, given: Type) -> Function | None:
    """Return the function of an operation that moves or gathers a block's elements, or else None."""
    axis = 1 + sum(operation.integers("axis"))

    def full(block: Block, operand: int = 0) -> Array:
        return blocks.in_full(block, operation.operands[operand].type.shape)

    def reshaped(term: Array) -> Array:
        if term.size == len(term):
            return term.reshape(-1, *[1] * len(result.shape))
        return full(single(term)).reshape(-1, *result.shape)

    match operation.name:
        case "tt.splat" | "tt.unsplat" | "tt.reshape":
            return partial(each_term, change=reshaped)
        case "tt.expand_dims":
            return partial(each_term, change=lambda term: term[(slice(None),) * axis + (None,)])
        case "tt.trans":
            order = [0, *(1 + index for index in operation.integers("order"))]
            return partial(each_term, change=lambda term: term.transpose(order))
        case "tt.join":
            return lambda first, second: single(np.stack(np.broadcast_arrays(full(first), full(second)), -1))
        case "tt.cat":
            return lambda first, second: single(np.hstack(np.broadcast_arrays(full(first), full(second))))
        case "tt.histogram":
            return partial(_histogram, given.shape[0], result.shape[0])
        case "tt.flip" | "tt.sort":
            return lambda value: single(_reordered(operation, as_type(full(value), given)))
        case "tt.split":
            return lambda value: [single(full(value)[..., index]) for index in (0, 1)]
        case "tt.gather":
            return lambda value, indices: single(_taken(full(value), full(indices, 1), axis))
        case "tensor.extract" | "tensor.extract_slice":
            return partial(_sliced, operation)
        case "tt.reduce" | "tt.scan":
            return partial(_folded, operation, [function_of(step) for step in list(operation.walk())[:-1]])
    return None


def _histogram(count: int, bins: int, values: Block, *mask: Block) -> Block:
    in_bin = elementwise(np.equal, _as_column(values), single(np.arange(bins)[None, None]))
    return single(blocks.in_full(blocks.add(in_bin, *map(_as_column, mask)), (count, bins)).sum(1))


def _as_column(value: Block) -> Block:
    return each_term(value, lambda term: term[..., None])


def _reordered(operation: Operation, array: Array) -> Array:
    """Flip or sort along an axis, which are single operations only in triton-ascend."""
    axis = 1 + int(operation.text.split(",")[1].split()[0]) % (array.ndim - 1)
    if operation.name == "tt.flip":
        return np.flip(array, axis)
    return np.flip(np.sort(array, axis), axis) if ", true" in operation.text else np.sort(array, axis)


def _taken(array: Array, indices: Array, axis: int) -> Array:
    """Gather along an axis. A program that does not run this operation may have any indices."""
    return np.take_along_axis(array, indices.clip(0, array.shape[axis] - 1), axis)


def _sliced(operation: Operation, value: Block, *computed: Block) -> Block:
    """Take a slice, written as `[offsets] [sizes] [strides]`, or one element, written as `[indices]`."""
    shape, operands = operation.operands[0].type.shape, iter(computed)
    array, ones = blocks.in_full(value, shape), [np.ones(1, np.int64)] * len(shape)
    lists = [
        [expanded(next(operands)) if "%" in entry else np.array([int(entry)]) for entry in listed.split(",")]
        for listed in re.findall(r"\[(.*?)\]", operation.text)
    ]
    for axis, (offset, size, stride) in enumerate(zip(*[*lists, ones, ones][:3], strict=True), 1):
        indices = offset[:, None] + stride[:, None] * np.arange(size[0])
        array = _taken(
            array, np.expand_dims(indices, [at for at in range(1, array.ndim) if at != axis]), axis
        )
    return single(array.reshape(-1, *operation.results[0].type.shape))


def _folded(operation: Operation, functions: list[Function], *operands: Block) -> Block | list[Block]:
    """Scan along an axis by doubling the distance. A reduction is the last element of that scan."""
    axis, (body,) = 1 + operation.integers("axis")[0], operation.regions[0]
    direction = -1 if "reverse = true" in operation.text else 1
    whole = np.broadcast_arrays(
        *(blocks.in_full(each, operation.operands[0].type.shape) for each in operands)
    )
    arrays = [np.moveaxis(array, axis, -1)[..., ::direction].copy() for array in whole]
    distance = 1
    while distance < arrays[0].shape[-1]:
        # The body works on scalars, so each pair of elements stands where a program would.
        pairs = [array[..., :-distance] for array in arrays] + [array[..., distance:] for array in arrays]
        values = {name: single(side.ravel()) for name, side in zip(body.arguments, pairs, strict=True)}
        for step, function in zip(body.operations, functions, strict=False):
            if any(operand not in values for operand in step.operands):
                raise refusal(step, "an address or a branch depends on a reduction that uses an outer value")
            values[step.results[0]] = function(*(values[operand] for operand in step.operands))
        for array, name in zip(arrays, passed_by(body), strict=True):
            array[..., distance:] = expanded(values[name]).reshape(pairs[0].shape)
        distance *= 2
    is_scan = operation.name == "tt.scan"
    results = [np.moveaxis(each[..., ::direction], -1, axis) if is_scan else each[..., -1] for each in arrays]
    return single(results[0]) if len(results) == 1 else list(map(single, results))
