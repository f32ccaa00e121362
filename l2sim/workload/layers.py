"""A step of a model as one workload: its GEMMs and its attention, in order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from l2sim.errors import InputError
from l2sim.settings.values import TEXT
from l2sim.tabular import Frame, Tabular, frame_of
from l2sim.workload.attention import Attention
from l2sim.workload.gemm import Gemm
from l2sim.workload.named_shapes import COUNT

MAX_OPERATORS = 1000


class Operator(NamedTuple):
    """`count` is how many layers have it."""

    name: str
    work: Gemm | Attention
    count: int = 1  # type: ignore[assignment]


@dataclass(frozen=True, init=False)
class Layers(Tabular):
    """Operators that run in order, each on what the one before has left in L2. See also `load_layers`.

    Give them by name, or as (name, work, count). They run once, and each counts `count` times in totals.
    """

    operators: tuple[Operator, ...]
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __init__(
        self, operators: Mapping[str, Gemm | Attention] | Iterable[tuple[Any, ...]], notes: Iterable[str] = ()
    ) -> None:
        listed = list(operators.items() if isinstance(operators, Mapping) else operators)
        if not 0 < len(listed) <= MAX_OPERATORS:
            raise InputError(f"Layers has {len(listed):,} operators; it must have 1 to {MAX_OPERATORS:,}")
        object.__setattr__(self, "operators", tuple(map(_checked, listed)))
        object.__setattr__(self, "notes", tuple(notes))

    def changed(self, of_gemms: Mapping[str, object], of_attention: Mapping[str, object]) -> "Layers":
        return Layers(
            [
                (name, work.replace(**(of_gemms if isinstance(work, Gemm) else of_attention)), count)
                for name, work, count in self.operators
            ],
            self.notes,
        )

    def to_dict(self) -> dict[str, Any]:
        operators = [
            {"name": name, "count": count, type(work).__name__.lower(): work.to_dict()}
            for name, work, count in self.operators
        ]
        return {"operators": operators}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Layers":
        def work_of(own: Mapping[str, Any]) -> Gemm | Attention:
            return Gemm.from_keys(own["gemm"]) if "gemm" in own else Attention.from_keys(own["attention"])

        return cls((own["name"], work_of(own), own["count"]) for own in data["operators"])

    def to_frame(self) -> Frame:
        return frame_of(
            {"name": name, "work": str(work), "count": count} for name, work, count in self.operators
        )

    def __str__(self) -> str:
        return f"{sum(own.count for own in self.operators):,} launches of {len(self.operators)} operators"


def _checked(given: object) -> Operator:
    if not (
        isinstance(given, tuple | list) and len(given) in (2, 3) and isinstance(given[1], Gemm | Attention)
    ):
        raise InputError(
            f"an operator is {given!r}; it must be a name, a Gemm or an Attention, and any count"
        )
    name, work, count = Operator(*given)
    return Operator(TEXT.parse("name", name), work, COUNT.parse("count", count))
