"""Division and alignment that round up, for whole numbers and for arrays of them."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_N = TypeVar("_N", int, Ints)


def ceil_div(amount: _N, unit: Any) -> _N:
    quotient: _N = -(-amount // unit)
    return quotient


def align(amount: _N, unit: Any) -> _N:
    """Return the least multiple of `unit` that is at least `amount`."""
    aligned: _N = ceil_div(amount, unit) * unit
    return aligned
