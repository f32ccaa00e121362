"""Applies a kernel's `separate`, `row_copies`, `offsets` and `epilogue_passes` settings to its Program.

For example, a kernel with `separate="bias"` does not add the bias as it stores each tile. It makes a second
*pass* instead, which reads all of C back, adds the bias and writes C again. `split_off_passes` takes such
work out of the Plan before it is lowered, and `with_passes` adds it to the Program as further phases.
"""

from collections.abc import Sequence
from dataclasses import replace

from l2sim.base.errors import InputError
from l2sim.hardware import Soc
from l2sim.problems import Gemm
from l2sim.problems.kernel import BIAS_PASS, MAX_OFFSET_BYTES, PARTIAL_SUMS, PLAIN, QUANT_PASS, Kernel
from l2sim.program.epilogue import with_epilogue
from l2sim.program.lowering import reduction_phase
from l2sim.program.program import Phase, Program
from l2sim.program.shapes import ShapeBuilder
from l2sim.program.tensors import BIAS, QUANT_SCALE, WORKSPACE, A, B, C, allocate, tensors_of
from l2sim.schedules.plan import Plan, cut_items

OPERAND_INDEX = {"a": A, "b": B, "c": C}


def split_off_passes(plan: Plan) -> tuple[Plan, list[Gemm]]:
    """Return the Plan that is left for the cube, and for each later pass a Gemm that describes its output."""
    gemm, separate, passes = plan.gemm, plan.kernel.separate, []
    if not separate:
        return plan, []
    if QUANT_PASS in separate and not gemm.is_quantised:
        raise InputError(
            f"separate is {QUANT_PASS}, but {gemm.dtype} to {gemm.output_dtype} needs none; "
            "give the quantised type as out_dtype"
        )
    unrounded = "int32" if gemm.cube_dtype.startswith("int") else "fp32"
    # Sums that are kept in memory are kept unrounded, so a last pass has to convert them.
    if QUANT_PASS in separate or (PARTIAL_SUMS in separate and gemm.output_dtype != unrounded):
        passes.append(gemm.replace(bias=False))
        gemm = gemm.replace(out_dtype=unrounded, accumulate=False)
    if BIAS_PASS in separate:
        passes.insert(0, gemm.replace(bias=True, accumulate=False))
        gemm = gemm.replace(bias=False)
    if PARTIAL_SUMS in separate:
        gemm, plan = gemm.replace(accumulate=True), cut_items(plan, "k", plan.kernel.round_depth)
    return replace(plan, gemm=gemm), passes


def with_passes(
    programs: Sequence[Program], plan: Plan, product: Gemm, passes: list[Gemm], soc: Soc
) -> list[Program]:
    """Return each Program with the kernel's row copies, offsets and epilogue, and a phase for each pass.

    The Programs compute `product`. It and `passes` are the GEMMs that `split_off_passes` gives.
    """
    amended = []
    for program in programs:
        phases = [_with_copies(phase, plan.kernel, soc) for phase in program.phases]
        source, address = product, program.addresses[C] + plan.kernel.offset_of("c")
        free_address = programs[-1].end_address + MAX_OFFSET_BYTES
        if plan.kernel.epilogue_passes and plan.slices == 1:
            phases[0], free_address = with_epilogue(phases[0], plan, soc, free_address)
        for target in passes:
            phase, address, free_address = _elementwise_pass(plan, soc, source, target, address, free_address)
            phases.append(phase)
            source = target
        amended.append(replace(program, phases=tuple(phases), end_address=free_address))
    return amended


def with_vector_pass(programs: Sequence[Program], fragments: Plan, soc: Soc) -> list[Program]:
    """Return the Programs, with a phase added to the last one that reads C and writes it back in place.

    The items of `fragments` are the pieces in which that phase goes through C.
    """
    plain = fragments.kernel.replace(**PLAIN)
    *earlier, program = (
        replace(given, phases=tuple(_with_copies(phase, plain, soc) for phase in given.phases))
        for given in programs
    )
    gemm = fragments.gemm.replace(bias=False, accumulate=False)
    address = program.addresses[C] + fragments.kernel.offset_of("c")
    phase, _, _ = _elementwise_pass(fragments, soc, gemm, gemm, address, program.end_address)
    return [*earlier, replace(program, phases=(*program.phases, phase))]


def _with_copies(phase: Phase, kernel: Kernel, soc: Soc) -> Phase:
    """Return the phase with the kernel's `row_copies` and `offsets` applied to its transfers and bases."""
    transfers, bases = phase.transfers.copy(), phase.bases.copy()
    for name in kernel.row_copies:
        # A pitch that one instruction cannot span makes the engines copy the rows one by one.
        transfers["pitch_elements"][transfers["operand"] == OPERAND_INDEX[name]] = soc.max_pitch_elements + 1
    for name, operand in OPERAND_INDEX.items():
        bases[:, operand] += kernel.offset_of(name)
    # Later passes read C in rectangles of their own, and a shifted tensor may end in the next one's line.
    transfers["exclusive"] &= (transfers["operand"] != C) & (not any(kernel.offsets))
    return replace(phase, transfers=transfers, bases=bases)


def _elementwise_pass(
    plan: Plan, soc: Soc, source: Gemm, target: Gemm, address: int, free_address: int
) -> tuple[Phase, int, int]:
    """Build a phase that reads `source`'s C at `address` and writes `target`'s C, item by item.

    The pass is a reduction of a single slice, so it is double-buffered, and it reads its input as the
    workspace. It works in place unless the size of an element changes. Return the phase, the address of its
    output, and the next free address.
    """
    written, new_operands = tensors_of(target, 1), []
    if target.bias:
        new_operands.append(BIAS)
    if target.is_quantised and not source.is_quantised:
        new_operands.append(QUANT_SCALE)
    if source.output_bits != target.output_bits:
        new_operands.append(C)
    tensors = {operand: written[operand] for operand in new_operands}
    addresses, free_address = allocate(tensors, free_address, soc.line_size_bytes)
    addresses = {WORKSPACE: address, C: address} | addresses
    tensors |= {WORKSPACE: tensors_of(source, 1)[C], C: written[C]}
    builder = ShapeBuilder.on(soc, target, plan.kernel, tensors, 1)
    return reduction_phase(plan, builder, addresses), addresses[C], free_address
