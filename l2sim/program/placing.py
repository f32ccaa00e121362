"""Where a Program's tensors lie in memory, and moving them so that launches share some and not others."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.program import Phase, Program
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


def address_ranges(phase: Phase) -> tuple[Ints, Ints]:
    """For each row of the phase's transfers, the addresses between which all the items make it."""
    transfers, by_shape = phase.transfers, (len(phase.shapes), phase.bases.shape[1])
    lowest, highest = np.full(by_shape, phase.bases.max()), np.zeros(by_shape, np.int64)
    np.minimum.at(lowest, phase.items["shape_index"], phase.bases)
    np.maximum.at(highest, phase.items["shape_index"], phase.bases)
    shape = np.searchsorted(phase.shapes["first_load"], np.arange(len(transfers)), side="right") - 1
    offset, operand = transfers["offset"], transfers["operand"]
    span_bytes = (transfers["rows"] - 1) * transfers["pitch_bytes"] + transfers["row_bytes"]
    return lowest[shape, operand] + offset, highest[shape, operand] + offset + span_bytes
