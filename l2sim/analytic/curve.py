"""Misses against the size of L2."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from l2sim.tabular import Frame, Tabular, frame_of


@dataclass(frozen=True)
class MissCurve(Tabular):
    """One launch's reads in an L2 of each of `sizes_bytes`, by the analytic engine.

    `miss_ratios` and `memory_read_bytes` have a value for each size: by operand, and under "all".
    `l2_size_bytes` is the chip's own size.
    """

    soc: str
    schedule: str
    l2_size_bytes: int
    sizes_bytes: tuple[int, ...] = field(repr=False)
    miss_ratios: Mapping[str, tuple[float, ...]] = field(repr=False)
    memory_read_bytes: Mapping[str, tuple[int, ...]] = field(repr=False)
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_frame(self) -> Frame:
        """One row for each size, with `miss_ratios.NAME` and `memory_read_bytes.NAME` for each operand."""
        columns = {
            f"{figure}.{operand}": values
            for figure in ("miss_ratios", "memory_read_bytes")
            for operand, values in getattr(self, figure).items()
        }
        return frame_of({"size_bytes": self.sizes_bytes, **columns})
