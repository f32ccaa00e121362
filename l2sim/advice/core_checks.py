"""Checks of how the work is shared among the cores, and of each core's pipeline."""

import numpy as np

from l2sim.advice.checks import Subject, Suspicion, Verdict
from l2sim.cases.gemm import GemmCase
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.schedules.plan import Plan, count_tiles
from l2sim.schedules.spmd import Spmd
from l2sim.settings.units import format_bytes
from l2sim.tuning.tiles import extents, fits, retiled, useful_splits
from l2sim.workload.arithmetic import ceil_div
from l2sim.workload.kernel import BIAS_PASS, PARTIAL_SUMS, QUANT_PASS

EVEN_SHARE = 0.95  # of the busiest core's work, which the mean core must do for the waves to count as even


def block_dim(subject: Subject) -> Verdict:
    plan, cores = subject.case.plan, subject.soc.cores
    launched = plan.block_dim
    if launched == cores:
        return f"All {cores} cores have work."
    if plan.cores < cores and len(plan) > launched:
        fault = f"blockDim is {plan.cores}, but the chip has {cores} cube cores."
        fixed = subject.case.with_kernel(block_dim=min(cores, len(plan)))
        return Suspicion(fault, "Launch more.", [fixed, fixed.with_schedule(NGroup())])
    return Suspicion(
        f"There is work for only {launched} of the {cores} cores.",
        "Cut the work finer.",
        _rebalanced(subject, subject.case.with_kernel(block_dim=None)),
    )


def last_wave(subject: Subject) -> Verdict:
    plan = subject.case.plan
    cores = plan.block_dim
    if len(plan) <= cores:
        return "There is only one wave."
    share, left = _even_share(plan), len(plan) % cores
    if share >= EVEN_SHARE:
        return f"The mean core does {share:.0%} of the busiest one's work."
    wave = f"The last of {ceil_div(len(plan), cores)} waves has work for {left} of {cores} cores"
    return Suspicion(
        f"{wave if left else 'Work is uneven'}: the mean core does {share:.0%} of the busiest one's work.",
        "Cut the work so that it comes out even.",
        _rebalanced(subject, subject.case),
    )


def _even_share(plan: Plan) -> float:
    items = plan.items
    work = 1.0 * (items.row_end - items.row_begin) * (items.col_end - items.col_begin)
    by_core = np.bincount(items.core, work * (items.k_end - items.k_begin))
    return float(by_core.mean() / by_core.max())


def _rebalanced(subject: Subject, case: GemmCase) -> list[GemmCase]:
    """Other tiles of the same depth, more slices of K, and orders that deal tiles singly or cut the last."""
    gemm, kernel = case.gemm, case.kernel
    tiles = count_tiles(gemm, kernel)
    finer = retiled(gemm, kernel, subject.soc, tile_k=kernel.tile_k)
    most_tiles = 4 * max(tiles, subject.soc.cores)
    fixes = subject.with_kernels(other for other in finer if count_tiles(gemm, other) <= most_tiles)
    fixes += [case.with_kernel(split_k=slices) for slices in useful_splits(gemm, kernel)]
    return [*fixes, case.with_schedule(Aswt()), case.with_schedule(NGroup())]


def double_buffering(subject: Subject) -> Verdict:
    kernel = subject.kernel
    if min(kernel.buffers, kernel.l0_buffers) > 1:
        return f"L1 has {kernel.buffers} buffers and L0 has {kernel.l0_buffers}, so copies overlap the cube."
    where = "L1" if kernel.buffers == 1 else "L0A and L0B"
    return Suspicion(
        f"There is one buffer in {where}, so copies and the cube take turns.",
        "Double-buffer.",
        subject.nearest_tiles(lambda _: True, buffers=max(2, kernel.buffers), l0_buffers=2),
    )


def resident_operand(subject: Subject) -> Verdict:
    gemm, kernel = subject.gemm, subject.kernel
    if kernel.resident:
        return f"{kernel.resident.upper()} already stays in L1."
    rows, depth = extents(gemm)
    sides = {"a": min(rows, kernel.tile_m), "b": min(gemm.n, kernel.tile_n) * gemm.weights}
    strips = {"a": ceil_div(rows, kernel.tile_m), "b": ceil_div(gemm.n, kernel.tile_n)}
    fixes, faults = [], []
    for name, other in ("ab", "ba"):
        # A core meets a strip again only if the strip crosses several tiles and the core has several.
        reused = strips[other] > 1 and len(subject.case.plan) > subject.case.plan.block_dim
        kernels = [
            held
            for tile_k in (kernel.tile_k, max(1, kernel.tile_k // 2))
            for tile_m in dict.fromkeys((kernel.tile_m, min(kernel.tile_m, rows)))
            if fits(gemm, held := kernel.replace(resident=name, tile_m=tile_m, tile_k=tile_k), subject.soc)
        ]
        if reused and kernels:
            strip = format_bytes(sides[name] * depth * gemm.input_bits / 8)
            faults.append(
                f"A strip of {name.upper()} ({strip}) fits L1 whole, but is loaded "
                f"{subject.times_loaded(name):.3g} times."
            )
            along = Spmd(inner="n" if name == "a" else "m"), (MGroup if name == "a" else NGroup)(1)
            orders = (subject.case.schedule, *along)
            fixes += [fix.with_schedule(order) for fix in subject.with_kernels(kernels) for order in orders]
    if not fixes:
        return "No strip of A or B both fits L1 and is needed twice by one core."
    return Suspicion(" ".join(faults), "Keep it in L1 from one tile to the next.", fixes)


def partial_sums(subject: Subject) -> Verdict:
    plan = subject.case.plan
    if PARTIAL_SUMS in subject.kernel.separate:
        fault = "Each K panel's product is added to C in memory."
        return Suspicion(fault, "Accumulate in L0C.", [_fused(subject, PARTIAL_SUMS)])
    if plan.slices == 1:
        return "Sums over K stay in L0C."
    workspace = format_bytes(subject.result.operands["workspace"].written_bytes)
    fewer = [slices for slices in useful_splits(subject.gemm, subject.kernel) if slices < plan.slices]
    return Suspicion(
        f"Split-K sends {plan.slices} partial sums of each tile ({workspace}) through memory.",
        "Keep more of K in L0C.",
        [subject.case.with_kernel(split_k=slices) for slices in fewer],
    )


def bias(subject: Subject) -> Verdict:
    if BIAS_PASS in subject.kernel.separate:
        fault = "A pass of its own reads and writes all of C to add the bias."
        return Suspicion(fault, "Add it from the bias table.", [_fused(subject, BIAS_PASS)])
    return "The bias is taken to come from the bias table." if subject.gemm.bias else "There is no bias."


def quantisation(subject: Subject) -> Verdict:
    if QUANT_PASS in subject.kernel.separate:
        fault = "C is written unrounded, and a pass of its own reads it back to quantise it."
        return Suspicion(fault, "Quantise in Fixpipe.", [_fused(subject, QUANT_PASS)])
    return "Fixpipe is taken to quantise C." if subject.gemm.is_quantised else "C is not quantised."


def _fused(subject: Subject, work: str) -> GemmCase:
    return subject.case.with_kernel(separate=[other for other in subject.kernel.separate if other != work])
