"""A step of a model as one workload: its GEMMs, its attention and any recurrent states, in order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.values import TEXT
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.problems.arithmetic import ceil_div
from l2sim.problems.attention import Attention
from l2sim.problems.gemm import Gemm
from l2sim.problems.named_shapes import COUNT
from l2sim.problems.served import ServedModel
from l2sim.problems.state import StateUpdate
from l2sim.problems.visibility import Visibility

MAX_OPERATORS = 1000
EXPANDING = "kv_b_proj"  # In a prefill of MLA, this GEMM has a row for each new or cached token.
OperatorWork = Gemm | Attention | StateUpdate
_KINDS: dict[str, type[OperatorWork]] = {"gemm": Gemm, "attention": Attention, "stateupdate": StateUpdate}


class Operator(NamedTuple):
    """`count` is how many layers have it."""

    name: str
    work: OperatorWork
    count: int = 1  # type: ignore[assignment]


@dataclass(frozen=True, init=False)
class Layers(Tabular):
    """Operators that run in order, each on what the one before has left in L2. See also `load_layers`.

    Give them by name, or as (name, work, count). They run once, and each counts `count` times in totals.
    """

    operators: tuple[Operator, ...]
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    served: ServedModel | None = field(default=None, compare=False, repr=False)

    def __init__(
        self,
        operators: Mapping[str, OperatorWork] | Iterable[tuple[Any, ...]],
        notes: Iterable[str] = (),
        served: ServedModel | None = None,
    ) -> None:
        listed = list(operators.items() if isinstance(operators, Mapping) else operators)
        if not 0 < len(listed) <= MAX_OPERATORS:
            raise InputError(f"Layers has {len(listed):,} operators; it must have 1 to {MAX_OPERATORS:,}")
        object.__setattr__(self, "operators", tuple(map(_checked, listed)))
        object.__setattr__(self, "notes", tuple(notes))
        object.__setattr__(self, "served", served)

    def changed(self, of_gemms: Mapping[str, object], of_attention: Mapping[str, object]) -> "Layers":
        """Return a copy with these settings changed.

        A new `kv_length` also changes the keys that an indexer scores, and the tokens that MLA's kv_b_proj
        expands. If only some layers have a window, a chunk or the like, a new size changes those alone.
        """
        attending = [
            work for _, work, _ in self.operators if isinstance(work, Attention) and not work.indexer
        ]
        limits = {key for key in Visibility._fields for work in attending if getattr(work, key)}

        def changed_attention(work: Attention) -> Attention:
            lacked = {key for key in limits if not getattr(work, key)}
            return work.replace(**{key: value for key, value in of_attention.items() if key not in lacked})

        # The lengths of K and V in each sequence, before the change and after it.
        before, after = np.ones((2, 1), np.int64)
        if attending:
            before, after = attending[0].kv_lengths, changed_attention(attending[0]).kv_lengths
        added_tokens = int(after.sum() - before.sum())

        def changed(name: str, work: OperatorWork) -> OperatorWork:
            if isinstance(work, Gemm):
                grown = {"m": work.m + added_tokens} if added_tokens and name.startswith(EXPANDING) else {}
                return work.replace(**grown | dict(of_gemms))
            if isinstance(work, StateUpdate):
                return work
            if not work.indexer:
                return changed_attention(work)
            keys = ceil_div(work.kv_lengths * after.max(), before.max()).tolist()
            return work.replace(kv_length=keys) if added_tokens else work

        operators = [(name, changed(name, work), count) for name, work, count in self.operators]
        return Layers(operators, self.notes, self.served)

    def to_dict(self) -> dict[str, Any]:
        operators = [
            {"name": name, "count": count, type(work).__name__.lower(): work.to_dict()}
            for name, work, count in self.operators
        ]
        return {"operators": operators}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Layers":
        def work_of(own: Mapping[str, Any]) -> OperatorWork:
            key = next((key for key in _KINDS if key in own), "gemm")
            return _KINDS[key].from_keys(own[key])

        return cls((own["name"], work_of(own), own["count"]) for own in data["operators"])

    def to_frame(self) -> Frame:
        return frame_of(
            {"name": name, "work": str(work), "count": count} for name, work, count in self.operators
        )

    def __str__(self) -> str:
        return f"{sum(own.count for own in self.operators):,} launches of {len(self.operators)} operators"


def _checked(given: object) -> Operator:
    if not (isinstance(given, tuple | list) and len(given) in (2, 3) and isinstance(given[1], OperatorWork)):
        raise InputError(
            f"an operator is {given!r}; it must be a name, then a Gemm, an Attention or a StateUpdate, "
            "and any count"
        )
    name, work, count = Operator(*given)
    return Operator(TEXT.parse("name", name), work, COUNT.parse("count", count))
