"""How to run a Workload (Model), and how to run many (Runner)."""

from l2sim.running.model import Model
from l2sim.running.progress import Progress
from l2sim.running.runner import Runner, open_runner

__all__ = ["Model", "Progress", "Runner", "open_runner"]
