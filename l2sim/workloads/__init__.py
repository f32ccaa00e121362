"""The kinds of work that l2sim can run, each behind the one `Workload` protocol.

A *problem* is what a user describes, such as `Gemm(m=4096, n=4096, k=4096)`. A *case* is a problem that is
set up to run: on one chip, in one order, with one kernel. `case_for` makes the case for any problem, and
every case is a `Workload`. The folders after this one use only that protocol.

    workload.py     the protocol
    kinds.py        which class of case goes with which class of problem
    gemm.py, attention.py, state.py, tiled.py, streams.py     one kind of work each
    tasks.py        the base of every kind that is a grid of tasks
    sequence.py     any of them, one after another; sequence_case.py runs it
    starts.py       what L2 holds at the start; placement.py lays the launches' tensors out in memory

To add a kind of work:

1. Describe the problem in a frozen dataclass. If that is a `Settings` record, `sweep` can vary its fields
   and save them.
2. Subclass `TaskCase` if the work is a grid of tasks, which can then take any order and be tuned. Otherwise
   subclass `Workload`. Write `lower`, which gives the transfers and compute steps, and `describe`.
3. Register the class below.

state.py is a short example, and tests/toy_kind.py is the smallest one.
"""

from l2sim.workloads.attention import AttentionCase
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.kinds import case_for, kind_of, register
from l2sim.workloads.sequence_case import SequenceCase
from l2sim.workloads.state import StateCase
from l2sim.workloads.streams import StreamCase
from l2sim.workloads.tiled import TiledCase
from l2sim.workloads.workload import Workload

__all__ = ["Workload", "case_for", "kind_of", "register"]

register(GemmCase)
register(AttentionCase)
register(StateCase)
register(TiledCase)
register(StreamCase)
register(SequenceCase)
