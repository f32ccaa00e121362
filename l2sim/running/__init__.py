"""Running cases: one at a time, or many together.

This is how `simulate(Gemm(m=4096, n=4096, k=4096))` becomes a time:

1. simulation.py makes a case, which is the GEMM with its chip, its order and its kernel (workloads/gemm.py).
2. The order deals the tiles out to the cores, which gives a Plan (schedules/plan.py).
3. The Plan is lowered to a Program of strided transfers and compute steps (program/lowering.py).
4. model.py hands the Program to an engine, which replays it through the cores' pipes, L2 and memory. The
   engine counts ticks, hits and misses (engines/machine.py).
5. figures.py turns the ticks into microseconds, adds the cost of the launch, and fills in a Result.

runner.py makes many such runs, on threads, processes or a cluster, and saves them (jobs.py, checkpoints.py).
traces/ runs a Result's case again, to see it line by line.
"""

from l2sim.running.model import Model
from l2sim.running.progress import Progress
from l2sim.running.runner import Runner, open_runner

__all__ = ["Model", "Progress", "Runner", "open_runner"]
