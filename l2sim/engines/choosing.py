"""Which Machine runs a chip."""

from l2sim.engines.machine import Machine
from l2sim.hardware import Soc
from l2sim.hardware.replacement import BELADY


def machine_for(soc: Soc) -> type[Machine]:
    if soc.l2_replacement != BELADY:
        return Machine
    from l2sim.engines.optimum import OptimalMachine  # it loads Numba, which SimPy does without

    return OptimalMachine
