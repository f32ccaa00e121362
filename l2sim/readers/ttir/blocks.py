"""The value of one block in many programs at once, kept small by leaving sums unexpanded.

Take the offsets of a tile, `(pid * 128 + arange(128))[:, None] * K + arange(64)[None, :]`, in 1,000 programs.
In full, they are 1,000 x 128 x 64 numbers. Here they are three *terms*, whose sum is never formed:

    shape (1000, 1, 1)    where each program's tile begins
    shape (1, 128, 1)     the offset of each row
    shape (1, 1, 64)      the offset of each column

The first axis of a term counts the programs, and a term has size 1 on any axis along which it is constant.
Likewise, a mask is a set of terms that must all be true. A pointer is an address in bytes.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Block = dict[tuple[int, ...], Array]
"""The terms of a value, by their shapes. No function changes a Block or a term once it is made."""
Datum = Block | tuple[Block, ...]
"""Any value. A block pointer or a descriptor is a tuple of scalars: its base, sizes, strides and offsets."""

_MAX_ELEMENTS = 2**22


class TooManyPrograms(Exception):
    """A value must be expanded in full, which would take too much memory for this many programs at once."""


def single(term: Array) -> Block:
    return {term.shape: term}


def constant(number: object, rank: int = 0) -> Block:
    """Return a value that is the same in every program and at every index."""
    return single(np.array(number).reshape((1,) * (rank + 1)))


def combined(terms: Iterable[Array]) -> Block:
    """Return the sum of these terms, or for a mask their conjunction."""
    block: Block = {}
    for term in terms:
        known = block.get(term.shape)
        block[term.shape] = term if known is None else _join(known, term)
    return block


def _join(first: Array, second: Array) -> Array:
    joined: Array = first & second if first.dtype == bool else first + second
    return joined


def add(*blocks: Block) -> Block:
    return combined(term for block in blocks for term in block.values())


def each_term(block: Block, change: Callable[[Array], Array]) -> Block:
    """Apply a change that distributes over the terms, such as negating or transposing."""
    return combined(map(change, block.values()))


def check_size(*shapes: tuple[int, ...]) -> None:
    """Raise TooManyPrograms if an array that covers all these shapes would be too large."""
    shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    if shape[0] > 1 and prod(shape) > _MAX_ELEMENTS:
        raise TooManyPrograms


def expanded(block: Block) -> Array:
    """Return the value as one array, which still has size 1 on any axis along which it is constant."""
    if len(block) > 1:
        check_size(*block)
    return reduce(_join, block.values())


def in_full(block: Block, shape: tuple[int, ...], programs: int = 1) -> Array:
    """Return the value as one array with this shape after its first axis, for at least so many programs."""
    check_size(*block, (programs, *shape))
    array = expanded(block)
    return np.broadcast_to(array, (max(programs, len(array)), *shape))


def elementwise(function: Callable[..., Array], *blocks: Block) -> Block:
    """Apply any NumPy function to the expanded values."""
    check_size(*(shape for block in blocks for shape in block))
    return single(function(*map(expanded, blocks)))


def is_splat(block: Block) -> bool:
    """Return whether the value is one number in each program."""
    return all(shape[0] == prod(shape) for shape in block)


def is_same(first: Datum | None, second: Datum | None) -> bool:
    """Return whether two values of one type have the same terms."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)
    return first is second or all(map(is_same, first, second))  # type: ignore[arg-type]


def multiply(first: Block, second: Block) -> Block:
    for block, factor in (first, second), (second, first):
        if is_splat(factor):
            number = expanded(factor)
            for shape in block:
                check_size(shape, number.shape)
            return combined(term * number for term in block.values())
    return elementwise(np.multiply, first, second)


def bounds(block: Block) -> tuple[Array, Array]:
    """Return two numbers for each program, between which all the elements of an integer value lie."""
    low = high = np.zeros((1,) * len(next(iter(block))), np.int64)
    for term in block.values():
        if term.size == len(term):
            low, high = low + term, high + term
        else:
            axes = tuple(range(1, term.ndim))
            low, high = low + term.min(axes, keepdims=True), high + term.max(axes, keepdims=True)
    return low, high


def is_negative(block: Block) -> Block:
    """Return the mask of an integer value's negative elements. Most masks are all true, and stay small."""
    if len(block) > 1:
        low, high = bounds(block)
        if ((low < 0) == (high < 0)).all():
            return single(uniform_if_equal(low < 0))
    return single(expanded(block) < 0)


def uniform_if_equal(term: Array) -> Array:
    """Return only the first program's part of a term, if all the programs have the same."""
    return term[:1] if (term == term[:1]).all() else term


def merged(chosen: Array, new: Datum, old: Datum) -> Datum:
    """Return `new` in the programs that are `chosen`, and `old` in the others. Shared terms stay shared."""
    if chosen.all() or not chosen.any():
        return new if chosen.all() else old
    if isinstance(new, tuple) or isinstance(old, tuple):
        return tuple(merged(chosen, *parts) for parts in zip(new, old, strict=True))  # type: ignore[arg-type, misc]
    terms = []
    for axes in dict.fromkeys(shape[1:] for shape in (*new, *old)):
        example = next(iter(new.values()))
        nothing = np.full((1,) * example.ndim, example.dtype == bool, example.dtype)
        first, second = (
            reduce(_join, (term for shape, term in block.items() if shape[1:] == axes), nothing)
            for block in (new, old)
        )
        if not np.array_equal(first, second):
            check_size((len(chosen), *axes))
            first = np.where(chosen.reshape(-1, *[1] * len(axes)), first, second)
        terms.append(first)
    return combined(terms)
