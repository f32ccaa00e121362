"""The work that a user's own GEMM kernel gives to the vector cores: widening B, and finishing each tile.

The cube multiplies only inputs of one width, and Fixpipe can only round sums and scale them by column. So
three jobs fall to the vector cores. Each is timed in closed form, and costs the same in every engine.

- Narrow weights are widened each time that a core loads a panel of B, as in CATLASS's examples 30 and 32. A
  taller tile therefore widens less.
- Integer sums are dequantised to a floating-point C, as in CATLASS's examples 12, 44 and 52. They are taken
  to have a scale for each column and one for each token.
- Two fused weights are combined by SwiGLU, as in pto-isa's dispatch_mega_combine.

A step is one panel of B or one tile of C. Its time is the sum of its load, its instructions, its store and
`vector_step_cycles`. The vector cores work beside the cube, so the launch takes as long as the slower of the
two, plus one step of the other. Under split-K, dequantising follows the reduction and overlaps nothing. An
unaligned C costs nothing extra when the vector cores store it, as in CATLASS's example 46.

On A2 and A3 the data pass through a workspace in L2, and a result counts those bytes as the operand `vector`.
The workspace takes no room in the simulated L2. B counts against L1 at its stored width, and the scales of
groups of integer weights are not loaded. No published measurement tests widening or SwiGLU in such a kernel.
"""

import numpy as np

from l2sim.base.notes import Note
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Ints, Kernel, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.problems.kernel import FIXPIPE, PARTIAL_SUMS, QUANT_PASS, VECTOR
from l2sim.problems.vector_work import VectorPass, inclusion_note
from l2sim.program.k_splits import is_streamed, panels_kept
from l2sim.program.lowering import dealt_again, holds_resident
from l2sim.program.program import B_SLOT
from l2sim.schedules.plan import Items, Plan

_STORING = "storing C"  # This names a last pass that does no arithmetic but rounding.
_HALF_BYTES = 2  # Weights of every width are widened by way of fp16.
# To fp16, weights are cast, offset and scaled. To 8 bits, they are cast to fp16 and cast again.
_WIDENING_PASSES = {"fp16": 3, "int8": 2, "mxfp8": 2}
_DEQUANTISING_PASSES = 3  # They cast to fp32, scale by column, and scale by token.
_SILU_PASSES = 4  # They negate, take the exponential, add one, and divide.


def fused_passes(plan: Plan, soc: Soc) -> tuple[VectorPass, ...]:
    """Return the vector cores' passes that the Plan needs, and that its Program does not already hold."""
    passes = []
    if soc.vectors_per_core and plan.gemm.b_bits != plan.gemm.input_bits:
        passes.append(_widening(plan, soc))
    if _finishes_on_vectors(plan.gemm, plan.kernel, soc):
        passes.append(_finishing(plan, soc))
    return tuple(passes)


def with_implied_stores(gemm: Gemm, kernel: Kernel, soc: Soc) -> Kernel:
    """Return the kernel, with the settings for its stores changed if its tiles go to the vector cores."""
    if not _finishes_on_vectors(gemm, kernel, soc):
        return kernel
    unrounded = kernel.unrounded_stores or not soc.direct_vector_path  # The sums go to a workspace in L2.
    return kernel.replace(finished_by=kernel.finished_by or VECTOR, unrounded_stores=unrounded)


def _finishes_on_vectors(gemm: Gemm, kernel: Kernel, soc: Soc) -> bool:
    """Return whether the tiles pass through the vector cores although the kernel states no epilogue."""
    if kernel.epilogue_passes or not soc.vectors_per_core:
        return False
    return kernel.finished_by == VECTOR or gemm.weights > 1 or dequantises(gemm, kernel)


def fused_notes(plan: Plan, given: Kernel, soc: Soc) -> list[str]:
    """Say what arithmetic on the vector cores the time includes. `given` is the user's kernel."""
    passes = [step for step in fused_passes(plan, soc) if step.name != _STORING]
    if not passes:
        return []
    note = inclusion_note(passes)
    if dequantises(plan.gemm, given) and not (given.finished_by or given.epilogue_passes):
        template = "{included} If your kernel has no scale for each token, set kernel.finished_by=fixpipe."
        note = Note("token-scales-assumed", template, included=note)
    return [note]


def dequantises(gemm: Gemm, kernel: Kernel) -> bool:
    """Return whether the vector cores scale integer sums, because Fixpipe has no scale for each token."""
    needs_scaling = gemm.cube_dtype.startswith("int") and "int" not in gemm.output_dtype
    has_separate_pass = QUANT_PASS in kernel.separate or PARTIAL_SUMS in kernel.separate
    return needs_scaling and kernel.finished_by != FIXPIPE and not has_separate_pass


def _widening(plan: Plan, soc: Soc) -> VectorPass:
    """Return the pass that widens each panel of B whenever a core loads it, one panel ahead of the cube."""
    gemm, items = plan.gemm, plan.items
    depth = items.k_end - items.k_begin
    if plan.kernel.resident == "b":  # An item that finds its strip of B in L1 widens nothing.
        depth = depth * (1 - holds_resident(plan, plan.successors())[0])
    elif plan.cuts_k and not is_streamed(plan):
        depth = depth * (panels_kept(plan, plan.successors())[0] & B_SLOT == 0)
    return _pass_over(
        "widening B",
        plan,
        soc,
        elements=(items.col_end - items.col_begin) * depth * gemm.weights,
        steps=ceil_div(depth, plan.kernel.tile_k),
        read_bits=gemm.b_bits,
        passed_bytes=_HALF_BYTES * _WIDENING_PASSES[gemm.cube_dtype],
        written_bits=0 if soc.direct_vector_path else gemm.input_bits,
    )


def _finishing(plan: Plan, soc: Soc) -> VectorPass:
    """Return the pass that turns each tile's 32-bit sums into C while the cube multiplies the next tile."""
    gemm, items = plan.gemm, plan.items
    passes = {
        "dequantising C": _DEQUANTISING_PASSES * gemm.weights * dequantises(gemm, plan.kernel),
        "applying SwiGLU": (_SILU_PASSES + gemm.weights - 1) * (gemm.weights > 1),
    }
    name = " and ".join(work for work, count in passes.items() if count) or _STORING
    rounding_passes = int(gemm.output_bits < 8 * ACCUMULATOR_BYTES)
    passed_bytes = ACCUMULATOR_BYTES * (sum(passes.values()) + rounding_passes)
    if plan.slices > 1 or (plan.cuts_k and not is_streamed(plan)):
        # The reduction already loads the sums and stores C. It deals the tiles out again, after a barrier.
        tiles = dealt_again(plan).items
        busiest_elements = np.bincount(tiles.core, _elements_of(tiles)).max()
        cycles = _arithmetic_cycles(float(busiest_elements * passed_bytes), soc)
        return VectorPass(name, "", 0, 0, _started_cores(plan, soc), busiest_cycles=cycles)
    read_bits, written_bits = 8 * ACCUMULATOR_BYTES * gemm.weights, gemm.output_bits
    if soc.direct_vector_path:
        # Fixpipe puts the sums in UB. The only copy that reaches L2 is the Program's own store of C.
        read_bits = written_bits = 0
    # A tile that stream-K shares is finished once, which is charged to the core that begins it.
    steps = 1 * (items.k_begin == 0) if plan.cuts_k else np.ones_like(items.core)
    return _pass_over(
        name, plan, soc, _elements_of(items) * steps, steps, read_bits, passed_bytes, written_bits
    )


def _elements_of(items: Items) -> Ints:
    return (items.row_end - items.row_begin) * (items.col_end - items.col_begin)


def _pass_over(
    name: str,
    plan: Plan,
    soc: Soc,
    elements: Ints,
    steps: Ints,
    read_bits: int,
    passed_bytes: int,
    written_bits: int,
) -> VectorPass:
    """Build a pass that runs beside the cube, in which loading, arithmetic and storing take turns.

    `elements` and `steps` are for each item of the Plan. The sizes are for one element, and `passed_bytes`
    counts the element once for each instruction that works on it.
    """
    copying_cycles = (read_bits / soc.load_bytes_per_cycle + written_bits / soc.store_bytes_per_cycle) / 8
    elements_by_core, steps_by_core = (np.bincount(plan.items.core, counts) for counts in (elements, steps))
    cycles = elements_by_core * (copying_cycles + _arithmetic_cycles(passed_bytes, soc))
    cycles += steps_by_core * soc.vector_step_cycles
    busiest, total_elements = cycles.argmax(), int(elements_by_core.sum())
    return VectorPass(
        name,
        "",
        read_bytes=total_elements * read_bits // 8,
        written_bytes=total_elements * written_bits // 8,
        cores=_started_cores(plan, soc),
        turns=int(steps_by_core[busiest]),
        busiest_cycles=float(cycles[busiest]),
    )


def _arithmetic_cycles(passed_bytes: float, soc: Soc) -> float:
    """Return the cycles that one core's vector cores together take to work on this many bytes.

    On a chip that gives no rate for vector instructions, it is 0, and only the copies count.
    """
    return passed_bytes / (soc.vector_pass_bytes_per_cycle or np.inf) / soc.vectors_per_core


def _started_cores(plan: Plan, soc: Soc) -> int:
    """Count the vector cores that start. A stated `block_dim` starts its cores even if some get no tile."""
    return (plan.kernel.block_dim or plan.block_dim) * soc.vectors_per_core
