"""The smallest kind of work: a transpose, in one module with one registration. test_kinds.py uses it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from l2sim.base.settings.fields import Settings, setting
from l2sim.base.settings.values import integer
from l2sim.program.flow import ON_VECTOR, FlowBuilder, runs
from l2sim.program.lowering import with_items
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

    block_rows: int = setting(integer(1, 256), "of the source")
    block_columns: int = setting(integer(1, 256), "of the source")

    def __str__(self):
        return f"a transpose of {self.block_rows} x {self.block_columns} blocks"


@dataclass(frozen=True)
class TransposeCase(TaskCase):
    key = "transpose"
    problem_type = Transpose

    @cached_property
    def grid(self):
        costs = np.ones((self.work.block_rows, self.work.block_columns), np.int64)
        return TaskGrid.of(self.soc, costs, np.zeros(len(costs), np.int64), 1, BLOCK_BYTES)

    def lower(self):
        # Every task has the same one step, which reads two blocks and writes a third.
        builder, zero = FlowBuilder(2), np.zeros(1, np.int64)
        step = builder.steps(ON_VECTOR, zero, zero, vector_bytes=BLOCK_BYTES)
        for operand, direction in enumerate((READ, READ, WRITE)):
            builder.copies(step, runs(operand, direction, 0, zero + BLOCK_BYTES))

        # The three tensors lie end to end, and each task has its own block of each.
        plan, (rows, columns) = self.plan, self.grid.costs.shape
        m, n = plan.items.m, plan.items.n
        *starts, end = (np.cumsum([0, rows * columns, columns, rows * columns]) * BLOCK_BYTES).tolist()
        bases = np.stack([m * columns + n, n, n * rows + m], axis=1) * BLOCK_BYTES + starts
        phase = with_items(builder.phase(), plan, 0 * m, bases, plan.successors())
        program = Program(OPERANDS, (phase,), dict(enumerate(starts)), end)
        return [Launch(program, plan, ("source",), ("scales",), ("source",), "target")]

    def describe(self):
        return Description(dict.fromkeys(OPERANDS), schedule=str(self.plan.schedule), tiles=len(self.plan))


register(TransposeCase)
