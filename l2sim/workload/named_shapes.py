"""A workload: named GEMMs with how often each runs, and what had to be left out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, overload

from l2sim.errors import InputError
from l2sim.settings.values import integer
from l2sim.tabular import Frame, Tabular, frame_of
from l2sim.workload.gemm import Gemm

MAX_SHAPES = 10_000
COUNT = integer(1, 10**12)
_ALWAYS_STATED = ("m", "n", "k", "dtype", "a_layout", "b_layout")


@dataclass(frozen=True)
class Shape:
    """A named GEMM of a workload. `count`, how often it runs, is its weight in totals."""

    name: str
    gemm: Gemm
    count: int = 1

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **stated(self.gemm), "count": self.count}


@dataclass(frozen=True)
class Skipped:
    """A row or launch that could not be used. `reason` begins with its file and line, if it has them."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}" if self.name else self.reason


@dataclass(frozen=True)
class ShapeList(Tabular, Sequence[Shape]):
    """A sequence of shapes. `notes` says what was assumed to get them."""

    shapes: tuple[Shape, ...]
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = field(default=(), repr=False)

    def __len__(self) -> int:
        return len(self.shapes)

    @overload
    def __getitem__(self, index: int) -> Shape: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Shape]: ...
    def __getitem__(self, index: int | slice) -> Shape | Sequence[Shape]:
        return self.shapes[index]

    def to_dict(self) -> dict[str, Any]:
        skipped = list(map(asdict, self.skipped))
        return {"shapes": [shape.to_dict() for shape in self], "skipped": skipped, "notes": self.notes}

    def to_frame(self) -> Frame:
        return frame_of(shape.to_dict() for shape in self)


def stated(gemm: Gemm, always: Sequence[str] = _ALWAYS_STATED) -> dict[str, Any]:
    """The sizes, type and layouts, and any other setting that is not at its default."""
    derived = {"m": gemm.group_rows, "k": gemm.group_depths}
    values = [(key, None if derived.get(key) else value) for key, value in gemm.to_dict().items()]
    return {key: value for key, value in values if key in always or value != getattr(Gemm, key)}


def even_split(total: int, parts: int) -> tuple[int, ...]:
    each, extra = divmod(total, parts)
    return (each + 1,) * extra + (each,) * (parts - extra)


@contextmanager
def skipping(name: str, skipped: list[Skipped]) -> Iterator[None]:
    """Add an InputError from the block to `skipped`, under `name`, and go on."""
    try:
        yield
    except InputError as error:
        skipped.append(Skipped(name, str(error)))
        if len(skipped) > MAX_SHAPES:
            raise InputError(f"over {MAX_SHAPES:,} rows cannot be used; the first is {skipped[0]}") from None
