"""What a Runner runs, and the usual kind of it: one Case under one Model."""

import hashlib
import json
from collections.abc import Hashable
from dataclasses import astuple, dataclass, replace
from typing import Any, Protocol, TypeVar

from l2sim.cases.case import Case
from l2sim.errors import InputError
from l2sim.results import Result, result_from_dict
from l2sim.running.model import Model
from l2sim.running.progress import Progress

T = TypeVar("T")


class Job(Hashable, Protocol[T]):
    """Equal jobs have equal outcomes. A job may be sent to another process, and its outcome pickled."""

    def run(self, allowance_bytes: float, progress: Progress | None) -> T:
        """Raises InputError if it cannot be done. It calls `check_memory` before it takes much."""

    def name(self) -> str:
        """JSON text that stands for it in a checkpoint."""

    def encode(self, outcome: T | InputError) -> Any:
        """As JSON data."""

    def decode(self, data: Any) -> T | InputError:
        """Raises ValueError, TypeError, KeyError or AttributeError if `encode` did not give these data."""


class OverAllowance(Exception):
    """A job needs more memory than its share, and has to run beside fewer others."""

    def __init__(self, needed_bytes: int) -> None:
        self.needed_bytes = needed_bytes


def check_memory(case: Case, model: Model, allowance_bytes: float) -> None:
    if (needed_bytes := model.memory_bytes(case)) > allowance_bytes:
        raise OverAllowance(needed_bytes)


@dataclass(frozen=True)
class Simulation:
    """Its Result lacks the case, which plain pickle could not always bring back from a worker."""

    case: Case
    model: Model

    def run(self, allowance_bytes: float, progress: Progress | None) -> Result:
        check_memory(self.case, self.model, allowance_bytes)
        # On a copy, so that the Plan is freed although the job is remembered.
        return replace(self.model.run(self.case.on(self.case.soc), progress), _case=None)

    def name(self) -> str:
        everything = json.dumps([self.case.identity(), self.case.soc.to_dict(), astuple(self.model)])
        return json.dumps(hashlib.sha256(everything.encode()).hexdigest())

    def encode(self, outcome: Result | InputError) -> Any:
        return str(outcome) if isinstance(outcome, InputError) else outcome.to_dict()

    def decode(self, data: Any) -> Result | InputError:
        return InputError(data) if isinstance(data, str) else result_from_dict(data)
