"""Moving a Program's tensors in memory, so that launches share some and not others."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from l2sim.hardware import Soc
from l2sim.program.program import Program
from l2sim.program.tensors import check_address


def moved(program: Program, shifts: Mapping[int, int], soc: Soc) -> Program:
    """With these operands so many bytes further on. Shifts are whole lines, so what is exclusive stays so."""
    if not shifts:
        return program
    end_address = program.end_address + max(shifts.values())
    check_address(end_address, soc.line_size_bytes)
    by_operand = np.array([shifts.get(operand, 0) for operand in range(len(program.operands))])
    phases = (
        replace(phase, bases=phase.bases + by_operand[: phase.bases.shape[1]]) for phase in program.phases
    )
    addresses = {operand: address + shifts.get(operand, 0) for operand, address in program.addresses.items()}
    return Program(program.operands, tuple(phases), addresses, end_address)


def among(program: Program, operands: tuple[str, ...], overlapping: list[int]) -> Program:
    """With its operands numbered as in a longer list. Other launches touch the `overlapping` ones' lines."""
    first, phases = operands.index(program.operands[0]), []
    for phase in program.phases:
        transfers = phase.transfers.copy()
        transfers["exclusive"] &= ~np.isin(transfers["operand"], overlapping)
        transfers["operand"] += first
        phases.append(replace(phase, transfers=transfers, bases=np.pad(phase.bases, ((0, 0), (first, 0)))))
    addresses = {first + operand: address for operand, address in program.addresses.items()}
    return Program(operands, tuple(phases), addresses, program.end_address)
