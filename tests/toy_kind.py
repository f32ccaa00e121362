"""The smallest kind of work: a transpose, in one module with one registration. test_kinds.py uses it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from l2sim.base.settings.fields import Settings, setting
from l2sim.base.settings.values import integer
from l2sim.program.flow import ON_VECTOR, FlowBuilder, runs
from l2sim.program.program import READ, WRITE, Program
from l2sim.schedules.tasks import TaskGrid
from l2sim.workloads import register
from l2sim.workloads.placement import Launch
from l2sim.workloads.tasks import TaskCase
from l2sim.workloads.workload import Description

OPERANDS = ("source", "scales", "target")
BLOCK_BYTES = 2**15


@dataclass(frozen=True)
class Transpose(Settings):
    """Block (m, n) of the source is scaled by the block of its column, and becomes block (n, m)."""

    height: int = setting(integer(1, 256), "the source's rows of blocks")
    width: int = setting(integer(1, 256), "the source's columns of blocks")

    def __str__(self):
        return f"a transpose of {self.height} x {self.width} blocks"


@dataclass(frozen=True)
class TransposeCase(TaskCase):
    key = "transpose"
    problem_type = Transpose

    @cached_property
    def grid(self):
        costs = np.ones((self.work.height, self.work.width), np.int64)
        return TaskGrid.of(self.soc, costs, group_bytes=BLOCK_BYTES)  # A column shares its scales.

    def lower(self):
        # Every task has the same one step, which reads two blocks and writes a third.
        builder, sizes = FlowBuilder(cube_slots=1), np.array([BLOCK_BYTES])
        step = builder.steps(ON_VECTOR, np.array([0]), order=0, vector_bytes=sizes)
        for operand, direction in enumerate((READ, READ, WRITE)):
            builder.copies(step, runs(operand, direction, 0, sizes))

        # The three tensors lie end to end, and each task has its own block of each.
        plan, (rows, columns) = self.plan, self.grid.costs.shape
        m, n = plan.items.m, plan.items.n
        *starts, end = (np.cumsum([0, rows * columns, columns, rows * columns]) * BLOCK_BYTES).tolist()
        bases = np.stack([m * columns + n, n, n * rows + m], axis=1) * BLOCK_BYTES + starts
        phase = self.phase_of(builder.phase(), bases)
        program = Program(OPERANDS, (phase,), addresses=dict(enumerate(starts)), end_address=end)
        return [Launch(program, plan, inputs=("source",), weights=("scales",), output="target")]

    def describe(self):
        return Description(dict.fromkeys(OPERANDS), schedule=str(self.plan.schedule), tiles=len(self.plan))


register(TransposeCase)
