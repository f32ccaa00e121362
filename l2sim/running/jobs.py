"""A job is one piece of work for the Runner. This module also has the one form in which a job is saved.

A checkpoint has a line for each finished job, such as:

    {"run": "9f2c...", "outcome": {"totals": {"times_us": {"default": 512.3}, ...}}}

`run` is a digest of the job's inputs. The one key of `outcome` says what the job gave: a "result", a study's
"totals", plain "data", or the message of an "error".
"""

import hashlib
import json
from collections.abc import Hashable, Mapping
from dataclasses import astuple, dataclass, fields, replace
from math import inf
from typing import Any, Protocol, TypeVar

from l2sim.base.errors import InputError
from l2sim.base.notes import note_as_data, note_from_data
from l2sim.running.model import Model
from l2sim.running.progress import Progress
from l2sim.running.results import CoreActivity, Explanation, OperatorResult, Result, Reuse, Totals, Traffic
from l2sim.workloads.workload import Workload

_Outcome = TypeVar("_Outcome", covariant=True)


class Job(Hashable, Protocol[_Outcome]):
    """Equal jobs have equal outcomes. An outcome is a Result, Totals, or a list of JSON data.

    A job may be sent to another process, and its outcome pickled on the way back.
    """

    def run(self, allowance_bytes: float, progress: Progress | None) -> _Outcome:
        """Do the work, or raise InputError. Call `check_memory` before taking much of the host's memory.

        A long job calls `progress` from time to time, which raises an exception once the job is to stop.
        """

    def inputs(self) -> Any:
        """Return JSON data that tell this job from every other in the same checkpoint."""


class OverAllowance(Exception):
    """A job needs more memory than its share, and has to run beside fewer others."""

    def __init__(self, needed_bytes: int) -> None:
        self.needed_bytes = needed_bytes


def check_memory(case: Workload, model: Model, allowance_bytes: float) -> None:
    """Raise OverAllowance if this run may take more of the host's memory than the allowance."""
    if (needed_bytes := model.memory_bytes(case)) > allowance_bytes:
        raise OverAllowance(needed_bytes)


@dataclass(frozen=True)
class Simulation:
    """The job of running one case. Its Result lacks the case, which pickle cannot always bring back."""

    case: Workload
    model: Model

    def run(self, allowance_bytes: float, progress: Progress | None) -> Result:
        check_memory(self.case, self.model, allowance_bytes)
        # A copy runs, so that its Plan is freed although the Runner remembers this job.
        return replace(self.model.run(self.case.on(self.case.soc), progress), _case=None)

    def inputs(self) -> Any:
        return [self.case.identity(), self.case.soc.to_dict(), astuple(self.model)]


def name_of(job: Job[Any]) -> str:
    """Return the name under which a checkpoint keeps the job's outcome."""
    return hashlib.sha256(json.dumps(job.inputs()).encode()).hexdigest()


def outcome_as_data(outcome: object) -> dict[str, Any]:
    """Return what a job gave, or the InputError that it raised, as a checkpoint holds it."""
    if isinstance(outcome, InputError):
        return {"error": str(outcome)}
    if isinstance(outcome, Result):
        return {"result": outcome.to_dict() | {"notes": note_as_data(list(outcome.notes))}}
    return {"totals": outcome._asdict()} if isinstance(outcome, Totals) else {"data": outcome}


def outcome_from_data(record: Any) -> Any:
    """Return the outcome that `outcome_as_data` was given, or None if the record has been damaged."""
    readers: dict[str, Any] = {"error": InputError, "result": _result, "totals": _totals, "data": list}
    try:
        ((kind, data),) = record.items()
        return readers[kind](data)
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


def _result(data: Mapping[str, Any]) -> Result:
    names = (field.name for field in fields(Result) if not field.name.startswith("_"))
    values = {name: data[name] for name in names}
    values["operands"] = {name: Traffic(**traffic) for name, traffic in data["operands"].items()}
    values["cores"] = tuple(CoreActivity(**core) for core in data["cores"])
    values["operators"] = tuple(OperatorResult(**operator) for operator in data["operators"])
    values["notes"] = tuple(note_from_data(data["notes"]))
    if explanation := data["explanation"]:
        reuse = {name: Reuse(**figures) for name, figures in explanation["operands"].items()}
        values["explanation"] = Explanation(**explanation | {"operands": reuse})
    return Result(**values)


def _totals(data: Mapping[str, Any]) -> Totals | None:
    totals = Totals(**data)
    is_whole = len(data) == len(totals) and list(map(type, totals)) == list(map(type, Totals({})))
    return totals if is_whole and all(0 < time_us < inf for time_us in totals.times_us.values()) else None
