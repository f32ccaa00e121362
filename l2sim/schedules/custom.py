"""A user's own order, as a plain function."""

import inspect
import os
import runpy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from l2sim.errors import InputError, unknown
from l2sim.files.text import as_path
from l2sim.schedules.schedule import MAX_TILES, Grid, Order, Schedule
from l2sim.workload import Ints

OrderFunction = Callable[..., Iterable[Any]]
_FORMS = "it must return (m, n) pairs of whole numbers, or one list of such pairs for each core"


@dataclass(frozen=True)
class Custom(Schedule):
    """`function(tiles_m, tiles_n)`, which is also passed `cores` if it has a parameter of that name."""

    family = "custom"
    function: OrderFunction = field(hash=False)
    label: str = field()

    @classmethod
    def from_file(cls, path: str, name: str) -> "Custom":
        if not os.path.isfile(file := as_path(path)):
            raise InputError(f"cannot read {path}: no such file")
        try:
            defined = runpy.run_path(str(file))
        except Exception as error:
            raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
        functions = [key for key, value in defined.items() if callable(value)]
        if name not in functions:
            raise unknown(f"function in {path}", name, functions)
        return cls(defined[name], f"{path}:{name}")

    def order(self, grid: Grid) -> Order:
        try:
            extra = {"cores": grid.cores} if "cores" in inspect.signature(self.function).parameters else {}
            entries = _listed(self.function(grid.tiles_m, grid.tiles_n, **extra))
            per_core = bool(len(entries)) and not _is_pair(entries[0])
            lists = [_listed(entry) for entry in entries] if per_core else [entries]
        except Exception as error:
            raise InputError(f"schedule {self} failed: {type(error).__name__}: {error}") from error
        if len(lists) > grid.cores:
            raise InputError(f"schedule {self} returned {len(lists)} lists for {grid.cores} cores; {_FORMS}")
        m, n = np.concatenate([self._pairs(tiles) for tiles in lists]).T
        return Order(m, n, np.repeat(np.arange(len(lists)), list(map(len, lists))) if per_core else None)

    def _pairs(self, tiles: Any) -> Ints:
        try:
            pairs = np.array(tiles) if len(tiles) else np.empty((0, 2), np.int64)
        except ValueError:
            pairs = np.empty(0)
        if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu":
            raise InputError(f"schedule {self} returned something other than tiles; {_FORMS}")
        return pairs.astype(np.int64)

    def __str__(self) -> str:
        return self.label


def _listed(entries: Iterable[Any]) -> Any:
    # An endless generator is cut off here, and then fails the check of coverage.
    return entries if isinstance(entries, np.ndarray) else list(islice(entries, MAX_TILES + 1))


def _is_pair(entry: Any) -> bool:
    return np.isscalar(entry) or (hasattr(entry, "__len__") and np.isscalar(next(iter(entry), None)))
