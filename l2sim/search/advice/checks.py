"""The checks of `advise`, which look at the cores' work and pipelines, at the copies, and at the use of L2.

Each check takes a Subject. It returns a Suspicion with fixes to try, or a sentence on why the kernel is
sound. A check need not know whether a fix helps, because advice.py simulates them.

The model cannot price every fault. These are findings without a gain, unless the part that it does see saves
enough:

- A blockDim above the number of cores. The model launches at most one block on a core.
- An unaligned address, which costs only the extra lines touched. Huawei's guide gives up to 30% of the
  bandwidth.
- Unaligned stores of C on a chip whose `partial_write_cost` is 0.
- An input that is read once but kept in L2. What it displaces matters to later launches, which are not timed.
- Row-by-row copies of C, or any on a chip whose `row_copy_cycles` is 0. No cost is known for them.

A fix such as a row pitch or a layout changes how a tensor is stored, and the cost of converting it is not
counted. The sizes of copies and their alignment follow Huawei's Ascend C best-practice guide (asc-devkit).

The manual's table of checks is made from the "Fault" and "Fixes" in the checks' docstrings, with the value of
any constant that they name.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.units import KIB, format_bytes
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, ceil_div
from l2sim.problems.kernel import BIAS_PASS, OWN_STAGES, PARTIAL_SUMS, QUANT_PASS
from l2sim.program.passes import OPERAND_INDEX
from l2sim.program.sharing import count_sharers
from l2sim.program.tensors import tensors_of
from l2sim.running.results import Result
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.schedules.k_splits import KSplit, SingleCoreSplitK
from l2sim.schedules.plan import Plan, count_tiles
from l2sim.schedules.spmd import Spmd
from l2sim.search.tuning.other_gains import other_storage, padded
from l2sim.search.tuning.tile_limits import (
    Copy,
    copies_of,
    extents,
    fits,
    retiled,
    short_inputs,
    useful_splits,
)
from l2sim.workloads.fused import dequantises
from l2sim.workloads.gemm import GemmCase

_MINOR_SHARE = 0.1  # An input with less of the loaded bytes is not held to small-copies or same-address.
EVEN_SHARE = 0.95  # The waves count as even if the mean core does this share of the busiest core's work.
FULL_SPEED_COPY_BYTES = 16 * KIB  # This is Huawei's guideline for one transfer.
CORES_PER_SHARER = 4  # CANN's MatMulV3 lets 6 of 24 cores, or 5 of 20, read one strip at once.
_READ_ONCE = 1.05  # An input that is loaded fewer times than this counts as read once.
_WASTEFUL_TRAFFIC = 1.25  # A finding quotes the reads from memory if the fix cuts them by this factor.


@dataclass(frozen=True)
class Subject:
    """The kernel under examination, with its simulated result. `tuned` gives the answer of `tune`."""

    case: GemmCase
    result: Result
    simulate: Callable[[GemmCase], Result]
    tuned: Callable[[GemmCase], GemmCase]

    @property
    def gemm(self) -> Gemm:
        return self.case.gemm

    @property
    def kernel(self) -> Kernel:
        return self.case.kernel

    @property
    def soc(self) -> Soc:
        return self.case.soc

    @cached_property
    def copies(self) -> dict[str, Copy]:
        return copies_of(self.gemm, self.kernel, self.soc)

    def distinct_bytes(self, operand: str) -> int:
        return self.result.operands[operand.upper()].distinct_bytes or 0

    def times_loaded(self, operand: str) -> float:
        """Return how often, on average, the cores load each byte of "a" or "b"."""
        return self.result.operands[operand.upper()].read_bytes / self.distinct_bytes(operand)

    @cached_property
    def major_inputs(self) -> list[str]:
        """The inputs that have a real share of the loads. The few rows of A in a decoding step have none."""
        loaded = {name: self.result.operands[name.upper()].read_bytes for name in "ab"}
        return [name for name, size in loaded.items() if size >= _MINOR_SHARE * sum(loaded.values())]

    def with_kernels(self, kernels: Iterable[Kernel]) -> list[GemmCase]:
        return [replace(self.case, kernel=kernel) for kernel in kernels]

    def nearest_tiles(self, cured: Callable[[Kernel], bool], **changes: object) -> list[GemmCase]:
        """Return the tiles that cure a fault and fit once `changes` are made, with the fewest sides changed.

        A fix that moved further would be credited with gains that have nothing to do with the fault.
        """
        kernel = self.kernel.replace(**changes)

        def sides_changed(other: Kernel) -> tuple[int, bool]:
            output = (other.tile_m != kernel.tile_m) + (other.tile_n != kernel.tile_n)
            return output, other.tile_k != kernel.tile_k

        cures = list(filter(cured, retiled(self.gemm, kernel, self.soc)))
        fewest = min(map(sides_changed, cures), default=None)
        return self.with_kernels(cure for cure in cures if sides_changed(cure) == fewest)


class Suspicion(NamedTuple):
    """A fault, and ways to mend it. `blind_spot` names any cost of the fault that the model lacks."""

    fault: str
    remedy: str
    fixes: Sequence[GemmCase]
    blind_spot: str = ""


Verdict = Suspicion | str
"""A suspected fault, or a sentence on why the kernel is sound."""
Check = Callable[[Subject], Verdict]


def named(operands: Iterable[str]) -> str:
    return " and ".join(operand.upper() for operand in operands)


# Each core's share of the work, and its pipeline


def block_dim(subject: Subject) -> Verdict:
    """Check that every core has work.

    Fault: blockDim is not the number of cores, or there are too few tiles for the cores.
    Fixes: Launch every core, use smaller tiles, or split K.
    """
    plan, cores = subject.case.plan, subject.soc.cores
    launched = plan.block_dim
    if launched == cores:
        return f"All {cores} cores have work."
    if plan.cores < cores and len(plan) > launched:
        fault = f"blockDim is {plan.cores}, but the chip has {cores} cube cores."
        fixed = subject.case.with_kernel(block_dim=min(cores, len(plan)))
        return Suspicion(fault, "Launch more blocks.", [fixed, fixed.with_schedule(NGroup())])
    return Suspicion(
        f"There is work for only {launched} of the {cores} cores.",
        "Use smaller tiles or split-K, so that more cores have work.",
        _rebalanced(subject, subject.case.with_kernel(block_dim=None)),
    )


def last_wave(subject: Subject) -> Verdict:
    """Check that the cores have equal work.

    Fault: The average core does under EVEN_SHARE of the busiest core's work.
    Fixes: Use another tile, split K, or cut up the last wave's tiles if the kernel can.
    """
    plan = subject.case.plan
    cores = plan.block_dim
    if len(plan) <= cores:
        return "There is only one wave."
    share, left = _even_share(plan), len(plan) % cores
    if share >= EVEN_SHARE:
        return f"The average core does {share:.0%} as much work as the busiest."
    wave = f"The last of {ceil_div(len(plan), cores)} waves has work for {left} of {cores} cores"
    left *= not plan.cuts_k  # Parts of tiles make no waves.
    return Suspicion(
        f"{wave if left else 'The work is uneven'}, so the average core does only {share:.0%} as much work "
        "as the busiest.",
        "Divide the work more evenly among the cores.",
        _rebalanced(subject, subject.case),
    )


def _even_share(plan: Plan) -> float:
    """Return the mean core's work as a share of the busiest core's."""
    items = plan.items
    work = 1.0 * (items.row_end - items.row_begin) * (items.col_end - items.col_begin)
    by_core = np.bincount(items.core, work * (items.k_end - items.k_begin))
    return float(by_core.mean() / by_core.max())


def _rebalanced(subject: Subject, case: GemmCase) -> list[GemmCase]:
    """Return ways to even the work: other tiles, more slices of K, or cutting up the last tiles."""
    gemm, kernel = case.gemm, case.kernel
    tiles = count_tiles(gemm, kernel)
    finer = retiled(gemm, kernel, subject.soc, tile_k=kernel.tile_k)
    most_tiles = 4 * max(tiles, subject.soc.cores)
    fixes = subject.with_kernels(other for other in finer if count_tiles(gemm, other) <= most_tiles)
    fixes += [case.with_kernel(split_k=slices) for slices in useful_splits(gemm, kernel)]
    return [*fixes, case.with_schedule(Aswt())] if case.framework.native(case.grid, Aswt()) else fixes


def double_buffering(subject: Subject) -> Verdict:
    """Check that copies can overlap the cube.

    Fault: L1 or L0 has only one buffer.
    Fixes: Use two buffers, with a smaller tile if need be.
    """
    kernel = subject.kernel
    # Split-K on one core keeps one input in L1 from tile to tile, so only the other needs two buffers.
    l1_stages = (max if isinstance(subject.case.schedule, SingleCoreSplitK) else min)(kernel.l1_stages)
    if min(l1_stages, *kernel.l0_stages) > 1:
        return f"L1 has {kernel.l1_buffering} and L0 has {min(kernel.l0_stages)}, so copies overlap the cube."
    where = "L1" if l1_stages == 1 else "L0A and L0B"
    mended = {key: None for key in OWN_STAGES if getattr(kernel, key) == 1}
    return Suspicion(
        f"There is one buffer in {where}, so copies and the cube take turns.",
        "Use two buffers.",
        subject.nearest_tiles(lambda _: True, buffers=max(2, kernel.buffers), l0_buffers=2, **mended),
    )


def resident_operand(subject: Subject) -> Verdict:
    """Check for an operand that could stay in L1.

    Fault: A whole strip of A or B fits in L1, but is loaded again for every tile.
    Fixes: Keep the strip in L1, with an order that stays on that strip.
    """
    gemm, kernel = subject.gemm, subject.kernel
    if kernel.resident:
        return f"{kernel.resident.upper()} already stays in L1."
    if isinstance(subject.case.schedule, KSplit):
        return "The schedule cuts tiles along K, so no input can stay in L1 for all of K."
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
            strip = format_bytes(sides[name] * depth * gemm.bits_of(name) / 8)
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
    """Check where the sums over K are kept.

    Fault: Sums over K go through memory instead of staying in L0C.
    Fixes: Accumulate in L0C, or use fewer slices of K.
    """
    plan = subject.case.plan
    if PARTIAL_SUMS in subject.kernel.separate:
        fault = "Each K panel's product is added to C in memory."
        return Suspicion(fault, "Accumulate in L0C.", [_fused(subject, PARTIAL_SUMS)])
    if plan.cuts_k:
        return f"Partial sums go through memory only as far as {plan.schedule.family} needs them to."
    if plan.slices == 1:
        return "Sums over K stay in L0C."
    workspace = format_bytes(subject.result.operands["workspace"].written_bytes)
    fewer = [slices for slices in useful_splits(subject.gemm, subject.kernel) if slices < plan.slices]
    return Suspicion(
        f"Split-K sends {plan.slices} partial sums of each tile ({workspace}) through memory.",
        "Use fewer slices of K.",
        [subject.case.with_kernel(split_k=slices) for slices in fewer],
    )


def bias(subject: Subject) -> Verdict:
    """Check how the bias is added.

    Fault: A separate pass adds the bias.
    Fixes: Add the bias from the cube's bias table.
    """
    if BIAS_PASS in subject.kernel.separate:
        fault = "A separate pass reads and writes all of C to add the bias."
        return Suspicion(
            fault, "Add the bias in the cube, from the bias table.", [_fused(subject, BIAS_PASS)]
        )
    return ("The bias is assumed to come from the bias table.") if subject.gemm.bias else "There is no bias."


def quantisation(subject: Subject) -> Verdict:
    """Check how C is quantised.

    Fault: A separate pass quantises C.
    Fixes: Quantise in Fixpipe, or on the vector cores tile by tile.
    """
    if QUANT_PASS in subject.kernel.separate:
        fault = "C is written unrounded, and a separate pass reads it back to quantise it."
        fused = _fused(subject, QUANT_PASS)
        place = "on the vector cores, tile by tile" if _scales_on_vectors(fused) else "in Fixpipe"
        return Suspicion(fault, f"Quantise {place}.", [fused])
    if _scales_on_vectors(subject.case):
        return "The vector cores are assumed to dequantise each tile of C."
    return ("Fixpipe is assumed to quantise C.") if subject.gemm.is_quantised else "C is not quantised."


def _scales_on_vectors(case: GemmCase) -> bool:
    return bool(case.soc.vectors_per_core) and dequantises(case.gemm, case.kernel)


def _fused(subject: Subject, work: str) -> GemmCase:
    return subject.case.with_kernel(separate=[other for other in subject.kernel.separate if other != work])


# The size, shape and alignment of copies


def small_copies(subject: Subject) -> Verdict:
    """Check the size of each load.

    Fault: A load moves under FULL_SPEED_COPY_BYTES.
    Fixes: Use a deeper tile, or else a larger one.
    """
    gemm, soc, major = subject.gemm, subject.soc, subject.major_inputs

    def small(kernel: Kernel) -> dict[str, int]:
        copies = copies_of(gemm, kernel, soc)
        return {name: size for name in major if (size := copies[name].size_bytes) < FULL_SPEED_COPY_BYTES}

    if not (found := small(subject.kernel)):
        return f"Loads move {_listed({name: subject.copies[name].size_bytes for name in major})} at a time."
    return Suspicion(
        f"Loads move only {_listed(found)} at a time, but a load needs at least "
        f"{format_bytes(FULL_SPEED_COPY_BYTES)} to reach full bandwidth.",
        "Load larger panels.",
        subject.nearest_tiles(lambda kernel: not small(kernel)),
    )


def _listed(sizes_bytes: dict[str, int]) -> str:
    return " and ".join(f"{format_bytes(size)} of {name.upper()}" for name, size in sizes_bytes.items())


def row_copies(subject: Subject) -> Verdict:
    """Check that one instruction copies each panel.

    Fault: A panel is copied row by row, either in a loop or because its row pitch is too long for one
        instruction.
    Fixes: Use one strided copy, remove the padding, or change the layout.
    """
    case, soc = subject.case, subject.soc

    def too_long(fix: GemmCase) -> list[str]:
        copies = copies_of(fix.gemm, fix.kernel, soc).items()
        return [
            name for name, copy in copies if copy.strided and copy.pitch_elements > soc.max_pitch_elements
        ]

    looped = [name for name in "ab" if name in case.kernel.row_copies and subject.copies[name].strided]
    long = too_long(case)
    if not looped and not long:
        return "One instruction copies each panel."
    faults, remedies = [], []
    if looped:
        faults.append(f"The kernel copies {named(looped)} one row at a time.")
        remedies.append("Copy each panel with one strided instruction.")
        case = case.with_kernel(row_copies=())
    fixes = [case]
    if long:
        faults.append(
            f"The row pitch of {named(long)} exceeds the {soc.max_pitch_elements:,} elements that one copy "
            "instruction can span, so rows are copied one by one."
        )
        remedies.append("Remove any padding or change the layout, so that the pitch is shorter.")
        for name in long:
            fixes += [fix.with_gemm(**way) for fix in fixes for way in other_storage(name)]
        fewest = min(len(too_long(fix)) for fix in fixes)
        fixes = [fix for fix in fixes if len(too_long(fix)) == fewest]
    priced = soc.row_copy_cycles > 0 and long != ["c"]
    blind_spot = "" if priced else ("l2sim does not know what the extra instructions cost.")
    return Suspicion(" ".join(faults), " ".join(remedies), fixes, blind_spot)


def short_rows(subject: Subject) -> Verdict:
    """Check the length of the rows that are loaded.

    Fault: A load's rows are shorter than a line of L2.
    Fixes: Lengthen the tile's contiguous side, or change the layout.
    """
    gemm, soc = subject.gemm, subject.soc
    line = format_bytes(soc.line_size_bytes)
    if not (short := short_inputs(gemm, subject.kernel, soc)):
        return f"Every load reads rows of at least one line of L2 ({line}), or one contiguous block."
    fixes = subject.nearest_tiles(lambda kernel: not short_inputs(gemm, kernel, soc))
    # No tile that fits L0C has long rows both ways when A and B both lie across K.
    for name in short:
        if getattr(gemm, f"{name}_layout")[0] == "k":
            fixes += [subject.case.with_gemm(**way) for way in other_storage(name)]
    return Suspicion(
        f"Loads read rows of only {_listed(short)}, but a short row costs as much as a whole line of L2 "
        f"({line}).",
        "Make the tile longer in the dimension that is contiguous in memory, or change the layout.",
        fixes,
    )


def alignment(subject: Subject) -> Verdict:
    """Check that rows start on lines of L2.

    Fault: A row pitch, a tensor's address or a tile's edge is not aligned to a line of L2.
    Fixes: Pad the rows, align the address, or use a tile of whole lines.
    """
    line = subject.soc.line_size_bytes
    copies = {name: copy for name, copy in subject.copies.items() if copy.strided}
    pitches = [name for name, copy in copies.items() if copy.pitch_bytes % line]
    offsets = [name for name in OPERAND_INDEX if subject.kernel.offset_of(name) % line]
    starts = _misaligned_starts(subject, subject.kernel, set(copies) - set(pitches))
    if not (pitches or offsets or starts):
        return f"Row pitches, addresses and tile edges are aligned to {line} B."
    faults = [f"The row pitch of {name.upper()} is {copies[name].pitch_bytes:,} B." for name in pitches]
    fixes, unseen = [subject.case], []
    if offsets:
        faults.append(f"The address of {named(offsets)} is not aligned.")
        unseen.append("an unaligned address costs only the extra lines that it touches")
    if starts:
        faults.append(f"The tile's edges cut {named(starts)} in the middle of lines of L2.")
        fixes = subject.nearest_tiles(lambda kernel: not _misaligned_starts(subject, kernel, starts)) or fixes
    if "c" in pitches + starts and not subject.soc.partial_write_cost:
        unseen.append("a store costs the same at any alignment")
    return Suspicion(
        " ".join(faults),
        f"Align to {line} B.",
        [padded(fix.with_kernel(offsets=(0, 0, 0)), pitches) for fix in fixes],
        f"A board may gain more, because in l2sim {', and '.join(unseen)}." if unseen else "",
    )


def _misaligned_starts(subject: Subject, kernel: Kernel, operands: Iterable[str]) -> list[str]:
    """Return the operands whose rows neither divide a line nor are whole lines, and so straddle lines."""
    line, tensors = subject.soc.line_size_bytes, tensors_of(subject.gemm, 1)
    copies = copies_of(subject.gemm, kernel, subject.soc)

    def is_cut(name: str) -> bool:
        tensor = tensors[OPERAND_INDEX[name]]
        return bool(copies[name].row_bytes < tensor.rectangle(0, tensor.length, 0, tensor.depth).row_bytes)

    return [
        name
        for name in sorted(operands)
        if is_cut(name) and copies[name].row_bytes % line and line % copies[name].row_bytes
    ]


def pitch_conflict(subject: Subject) -> Verdict:
    """Check for a row pitch that the chip loads slowly.

    Fault: A row pitch is a multiple of the chip's `conflict_pitch`, which slows loads.
    Fixes: Pad each row by one line.
    """
    period = subject.soc.conflict_pitch_bytes
    if not period:
        return "No row pitch is known to slow loads on this chip."
    found = [
        name for name in "ab" if (copy := subject.copies[name]).strided and copy.pitch_bytes % period == 0
    ]
    if not found:
        return f"No load's pitch is a multiple of {format_bytes(period)}."
    return Suspicion(
        f"The row pitch of {named(found)} is a multiple of {format_bytes(period)}, which slows loads.",
        f"Pad each row by {subject.soc.line_size_bytes} B.",
        [padded(subject.case, found)],
    )


# The use of L2


def _working_set_bytes(subject: Subject) -> int:
    return sum(subject.distinct_bytes(name) for name in "abc" if name not in subject.kernel.bypass)


def l2_order(subject: Subject) -> Verdict:
    """Check the order by running `tune`, so that the two commands cannot disagree.

    Fault: Another tile order is clearly faster.
    Fixes: Use the order that `tune` recommends.
    """
    case, working_set, usable = subject.case, _working_set_bytes(subject), subject.case.usable_l2_bytes
    relation = "fits" if working_set <= usable else "overflows"
    sizes = f"The working set ({format_bytes(working_set)}) {relation} L2 ({format_bytes(usable)})"
    try:
        best = subject.tuned(case)
    except InputError as error:
        return Suspicion(f"{sizes}.", "", [], f"No other order was tried, because {error}.")
    if best == case:
        return f"{sizes}, and `tune` finds no order that is clearly faster."
    read, less = (run.memory_read_bytes for run in (subject.result, subject.simulate(best)))
    fault = f"{sizes}, and `tune` finds a faster order."
    if read > _WASTEFUL_TRAFFIC * less:
        fault += f" The faster order reads {format_bytes(less)} from memory instead of {format_bytes(read)}."
    return Suspicion(fault, f"Write {best.code().order}.", [best])


def bypass(subject: Subject) -> Verdict:
    """Check that L2 holds only what is used again.

    Fault: Data that are used once push other data out of L2, or an input that is read again bypasses L2.
    Fixes: Bypass L2 for the data that are used once, and only for those.
    """
    case, skipping = subject.case, set(subject.kernel.bypass)
    if not subject.soc.l2_bypass:
        return "This chip cannot bypass L2."
    once = {name for name in "ab" if subject.times_loaded(name) < _READ_ONCE}
    if wrong := sorted(skipping - once - {"c"}):
        times = max(map(subject.times_loaded, wrong))
        return Suspicion(
            f"L2 is bypassed for {named(wrong)}, which the cores load up to {times:.3g} times.",
            "Let data that are read again go through L2.",
            [case.with_kernel(bypass=sorted(skipping - set(wrong)))],
        )
    if _working_set_bytes(subject) <= subject.case.usable_l2_bytes:
        return "Nothing is pushed out of L2."
    # As in MatMulV3, C is worth keeping out only if it would flush the whole of L2.
    streaming = sorted(
        (once | {"c"} if subject.distinct_bytes("c") > subject.case.usable_l2_bytes else once) - skipping
    )
    if not streaming:
        return "No operand that is used only once passes through L2."
    subsets = (some for count in range(len(streaming)) for some in combinations(streaming, count + 1))
    size = format_bytes(sum(map(subject.distinct_bytes, streaming)))
    return Suspicion(
        f"Each byte of {named(streaming)} ({size}) is used once, yet takes room in L2.",
        "Bypass L2 for data that are used once.",
        [case.with_kernel(bypass=sorted(skipping.union(some))) for some in subsets],
        ""
        if streaming == ["c"]
        else "l2sim times only this launch, so it misses any gain for later launches whose data stay in L2.",
    )


def same_address(subject: Subject) -> Verdict:
    """Check how many cores read the same addresses together.

    Fault: Many cores read the same panel at once, and wait for one another.
    Fixes: Start each core at a different K panel (ShuffleK).
    """
    if subject.kernel.shuffle_k:
        return "Each core starts at a different K panel."
    allowed = max(2, subject.soc.cores // CORES_PER_SHARER)
    sharers = dict(zip("ab", np.median(count_sharers(subject.case.plan, 0), axis=0), strict=True))
    count, operand = max((int(sharers[name]), name) for name in subject.major_inputs)
    if count <= allowed:
        return f"A panel is typically read by {count} of the cores at once, and up to {allowed} is harmless."
    return Suspicion(
        f"{count} cores read the same panel of {operand.upper()} at once, and wait for one another.",
        "Start each core at a different K panel (ShuffleK).",
        [subject.case.with_kernel(shuffle_k=True)],
    )


CHECKS: dict[str, Check] = {
    "block-dim": block_dim,
    "l2-order": l2_order,
    "last-wave": last_wave,
    "small-copies": small_copies,
    "row-copies": row_copies,
    "alignment": alignment,
    "pitch-conflict": pitch_conflict,
    "short-rows": short_rows,
    "double-buffering": double_buffering,
    "resident-operand": resident_operand,
    "partial-sums": partial_sums,
    "bias": bias,
    "quantisation": quantisation,
    "bypass": bypass,
    "same-address": same_address,
}
