"""Lists of named GEMMs, as `load_shapes` returns them, with the rows that had to be left out."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, overload

from l2sim.base.errors import InputError
from l2sim.base.settings.values import integer
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.problems.gemm import EXTENT, Gemm
from l2sim.problems.served import ServedModel

MAX_SHAPES = 10_000
COUNT = integer(1, 10**12)
_ALWAYS_STATED = ("m", "n", "k", "dtype", "a_layout", "b_layout")


@dataclass(frozen=True)
class Shape:
    """A named GEMM in a list of shapes.

    Attributes:
        name: A label for reports, such as "qkv_proj".
        gemm: The problem.
        count: How often it runs, which is its weight in totals.
        m_min: If this is given, the shape stands for every M from here up to that of `gemm`. For experts, M
            is the sum of their rows, and each M of a range is shared evenly among them.
    """

    name: str
    gemm: Gemm
    count: int = 1
    m_min: int | None = None

    @property
    def m_range(self) -> tuple[int, int]:
        """The least and the greatest M that the shape stands for."""
        high = sum(self.gemm.group_rows) if self.gemm.group_rows else self.gemm.m
        return self.m_min or high, high

    @property
    def is_range(self) -> bool:
        """Whether the shape stands for more than one M."""
        return self.m_range[0] < self.m_range[1]

    @property
    def is_even(self) -> bool:
        """Whether the rows are shared evenly among the experts, as they are for each M of a range."""
        return self.gemm == self._with_rows(self.m_range[1])

    @property
    def weights(self) -> Gemm:
        """A Gemm that is the same for all shapes that differ only in M, by which to group them."""
        return self._with_rows(1) if self.is_even else self.gemm

    def at(self, m: int) -> Gemm:
        """Return the problem with `m` rows in all."""
        return self.gemm if m == self.m_range[1] else self._with_rows(m)

    def between(self, low: int, high: int) -> "Shape":
        """Return the shape for each M from `low` to `high`."""
        return replace(self, gemm=self.at(high), m_min=low if low < high else None)

    def _with_rows(self, m: int) -> Gemm:
        groups = len(self.gemm.group_rows)
        return self.gemm.replace(group_rows=even_split(m, groups)) if groups else self.gemm.replace(m=m)

    def to_dict(self) -> dict[str, Any]:
        lowest = {"m_min": self.m_min} if self.is_range else {}
        return {"name": self.name, **lowest, **stated(self.gemm), "count": self.count}


def parse_range(field: str, value: object) -> tuple[int, int]:
    """Return the two ends of "LOW:HIGH", which are both included. A single number is both ends."""
    ends = value.split(":") if isinstance(value, str) else [value]
    if len(ends) > 1 and any(re.fullmatch(r"0\d", end.strip()) for end in map(str, ends)):
        raise InputError(
            f"{field} is {value!r}, which a spreadsheet may have made a time of day; write LOW:HIGH without "
            "leading zeros, or put the low end in a column m_min"
        )
    sizes = [EXTENT.parse(field, end) for end in ends[:2]]
    if len(ends) > 2 or sizes[0] > sizes[-1]:
        raise InputError(
            f"{field} is {value!r}; a range must be LOW:HIGH, rising from LOW to HIGH, such as 1:8192"
        )
    return sizes[0], sizes[-1]


def refuse_ranges(shapes: Iterable[Shape]) -> None:
    """Raise InputError if any shape stands for a range of M."""
    for shape in shapes:
        if shape.is_range:
            raise InputError(f"{shape.name} has a range of M, which only tune takes; list each M instead")


@dataclass(frozen=True)
class Skipped:
    """A row or a launch that could not be used.

    Attributes:
        name: Its name, if it has one.
        reason: Why it was skipped. The reason begins with the file and the line, if there are any.
    """

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}" if self.name else self.reason


@dataclass(frozen=True)
class ShapeList(Tabular, Sequence[Shape]):
    """A sequence of Shapes.

    Attributes:
        shapes: The shapes that could be read.
        skipped: The rows that could not, each with its reason.
        notes: What was assumed in reading them.
        served: The model and the step that they belong to, if they are a language model's.
    """

    shapes: tuple[Shape, ...]
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = field(default=(), repr=False)
    served: ServedModel | None = field(default=None, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.shapes)

    @overload
    def __getitem__(self, index: int) -> Shape: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Shape]: ...
    def __getitem__(self, index: int | slice) -> Shape | Sequence[Shape]:
        return self.shapes[index]

    def to_dict(self) -> dict[str, Any]:
        return {
            "shapes": [shape.to_dict() for shape in self],
            "skipped": list(map(asdict, self.skipped)),
            "notes": self.notes,
            "served": self.served and asdict(self.served),
        }

    def to_frame(self) -> Frame:
        """Return one row for each shape."""
        return frame_of(shape.to_dict() for shape in self)


def stated(gemm: Gemm, always: Sequence[str] = _ALWAYS_STATED) -> dict[str, Any]:
    """Return the Gemm's settings that are named in `always` or are not at their defaults, by key.

    If groups decide `m` or `k`, its value is None.
    """
    derived = {"m": gemm.group_rows, "k": gemm.group_depths}
    values = [(key, None if derived.get(key) else value) for key, value in gemm.to_dict().items()]
    return {key: value for key, value in values if key in always or value != getattr(Gemm, key)}


def even_split(total: int, parts: int) -> tuple[int, ...]:
    """Return `parts` whole numbers that add up to `total` and differ by at most one, the larger first."""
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
