"""Chooses the class of Machine that can run a chip's replacement policy."""

from l2sim.engines.machine import Machine
from l2sim.hardware import Soc
from l2sim.hardware.replacement import BELADY


def machine_for(soc: Soc) -> type[Machine]:
    if soc.l2_replacement != BELADY:
        return Machine
    # This import loads Numba, which the SimPy engine must be able to do without.
    from l2sim.engines.optimum import OptimalMachine

    return OptimalMachine
