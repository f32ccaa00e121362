"""Rounding up, for whole numbers and arrays of them."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_N = TypeVar("_N", int, Ints)


def ceil_div(amount: _N, unit: Any) -> _N:
    quotient: _N = -(-amount // unit)
    return quotient


def align(amount: _N, unit: Any) -> _N:
    aligned: _N = ceil_div(amount, unit) * unit
    return aligned
