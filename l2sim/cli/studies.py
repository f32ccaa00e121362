"""The flags that `sweep` and `size` share."""

from typing import Annotated

from l2sim.cli.flags import ProblemFlags, TargetFlags, Text, flag
from l2sim.cli.shapes import ShapeFlags
from l2sim.errors import InputError
from l2sim.workload.gemm import Gemm
from l2sim.workload.named_shapes import ShapeList

PANEL = "Study"
Families = Annotated[
    Text,
    flag(PANEL, "all|NAME,...", "Retune over these families, not only that of --schedule.", "--schedules"),
]
Spread = Annotated[bool, flag(PANEL, None, "Repeat each point under every open assumption.", "--spread")]


def workload_of(problem: ProblemFlags, many: ShapeFlags, target: TargetFlags) -> Gemm | ShapeList:
    shapes = many.load(problem)
    if shapes is None and not problem.given():
        raise InputError("no problem is given; give -m, -n and -k, or --shapes")
    return problem.gemm(target.kernel) if shapes is None else shapes


def describe(workload: Gemm | ShapeList) -> str:
    if isinstance(workload, Gemm):
        return str(workload)
    return f"{sum(shape.count for shape in workload):,} launches of {len(workload):,} shapes"
