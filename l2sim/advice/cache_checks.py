"""Checks of how the kernel uses L2."""

from itertools import combinations

import numpy as np

from l2sim.advice.checks import Subject, Suspicion, Verdict, named
from l2sim.program.sharing import count_sharers
from l2sim.schedules.bands import NGroup
from l2sim.schedules.budget import budget_of
from l2sim.settings.units import format_bytes

WASTEFUL_TRAFFIC = 1.25  # times what the recipe's order reads from memory
CORES_PER_SHARER = 4  # CANN's MatMulV3 lets 6 of 24 cores, or 5 of 20, read one strip at once
_READ_ONCE = 1.05


def _working_set_bytes(subject: Subject) -> int:
    return sum(subject.distinct_bytes(name) for name in "abc" if name not in subject.kernel.bypass)


def l2_order(subject: Subject) -> Verdict:
    case, working_set, usable = subject.case, _working_set_bytes(subject), subject.case.usable_l2_bytes
    sizes = f"The working set ({format_bytes(working_set)})"
    if working_set <= usable:
        return f"{sizes} fits L2 ({format_bytes(usable)})."
    read = subject.result.memory_read_bytes
    banded = subject.simulate(case.with_schedule(NGroup())).memory_read_bytes
    sizes += f" overflows L2 ({format_bytes(usable)})"
    if read <= WASTEFUL_TRAFFIC * banded:
        return f"{sizes}, but the order keeps its strips there. `tune` may find a better width."
    # Wider bands may be faster still, but lie near the cliff: they are for `tune` to judge.
    safe = budget_of(subject.gemm, subject.kernel, subject.soc).strips_that_fit
    widest = min(max(1, safe), case.grid.tiles_n)
    return Suspicion(
        f"{sizes}, and this order reads {format_bytes(read)} from memory where the recipe's reads "
        f"{format_bytes(banded)}.",
        "Walk the tiles in bands that stay in L2.",
        [case.with_schedule(NGroup(width)) for width in range(1, min(widest, subject.soc.cores) + 1)],
    )


def bypass(subject: Subject) -> Verdict:
    case, skipping = subject.case, set(subject.kernel.bypass)
    if not subject.soc.l2_bypass:
        return "This chip cannot bypass L2."
    once = {name for name in "ab" if subject.times_loaded(name) < _READ_ONCE}
    if wrong := sorted(skipping - once - {"c"}):
        times = max(map(subject.times_loaded, wrong))
        return Suspicion(
            f"L2 is bypassed for {named(wrong)}, which the cores load up to {times:.3g} times.",
            "Cache what is read again.",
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
        "Bypass L2 for it.",
        [case.with_kernel(bypass=sorted(skipping.union(some))) for some in subsets],
        "" if streaming == ["c"] else "The model does not count what it displaces that later launches need.",
    )


def same_address(subject: Subject) -> Verdict:
    if subject.kernel.shuffle_k:
        return "Each core starts at a different K panel."
    allowed = max(2, subject.soc.cores // CORES_PER_SHARER)
    sharers = dict(zip("ab", np.median(count_sharers(subject.case.plan, 0), axis=0), strict=True))
    count, operand = max((int(sharers[name]), name) for name in subject.major_inputs)
    if count <= allowed:
        return f"Cores that read one panel at once: typically {count}, and up to {allowed} is harmless."
    return Suspicion(
        f"{count} cores read the same panel of {operand.upper()} at once, and wait for one another.",
        "Start each core at a different K panel (ShuffleK).",
        [subject.case.with_kernel(shuffle_k=True)],
    )
