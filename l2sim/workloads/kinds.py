"""The register of kinds of work, which leads from a user's problem to the case that runs it."""

from collections.abc import Mapping
from typing import Any

from l2sim.base.errors import InputError
from l2sim.hardware import Soc
from l2sim.problems import DEFAULT_KERNEL, KernelLike
from l2sim.problems.named_shapes import ShapeList
from l2sim.schedules.families import ScheduleLike
from l2sim.workloads.streams import Streams, are_streams
from l2sim.workloads.workload import Problem, Workload

KINDS: dict[str, type[Workload]] = {}


def register(kind: type[Workload]) -> None:
    """Make `simulate`, `sweep` and the other Python calls accept instances of the kind's `problem_type`."""
    KINDS[kind.key] = kind


def as_problem(given: object) -> Problem:
    """Return a caller's argument as a problem, or None if it is none. Lists of accesses become Streams."""
    if any(isinstance(given, kind.problem_type) for kind in KINDS.values()):
        return given
    return Streams.of(given) if are_streams(given) else None


def kind_of(problem: Problem) -> type[Workload]:
    """Return the class of the cases that run this problem. Raises InputError if it is no problem."""
    for kind in KINDS.values():
        if isinstance(problem, kind.problem_type):
            return kind
    if isinstance(problem, ShapeList):
        raise InputError(
            "this call takes one GEMM, not a whole model; tune_shapes, sweep and size take the result of "
            "load_shapes. To simulate a model, use load_layers"
        )
    raise InputError(
        f"gemm is {problem!r}; it must be a Gemm, such as Gemm(m=4096, n=4096, k=4096), or other work, "
        "such as an Attention or a Sequence"
    )


def case_for(
    given: object, soc: Soc, schedule: ScheduleLike | None = None, kernel: KernelLike = DEFAULT_KERNEL
) -> Workload:
    """Set a caller's problem up on a chip. Raises InputError if it can take no such schedule or kernel."""
    kind = kind_of(problem := as_problem(given) or given)
    if schedule is not None and "schedule" not in kind.owners(problem):
        raise InputError(f"schedule is given, but {problem} has no order that it could set; leave it out")
    problem, kernel = kind.take_kernel(problem, kernel)
    return kind.of(problem, soc, schedule, kernel)


def members_of(problem: Problem, key: str) -> list[Problem]:
    """Return the problems of one kind, such as "gemm", that this problem is or holds."""
    return [member for member in kind_of(problem).members(problem) if kind_of(member).key == key]


def restored(record: Mapping[str, Any]) -> Problem:
    """Return the problem that its kind's `saved` recorded. No code from the record is ever run."""
    for kind in KINDS.values():
        if (problem := kind.restored(record)) is not None:
            return problem
    raise InputError(f"no known kind of work is among the keys {', '.join(record)}")
