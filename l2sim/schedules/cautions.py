"""Warnings about a problem, for troubles that no choice of tile order can mend."""

from l2sim.base.notes import Note
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, ceil_div
from l2sim.schedules.budget import budget_of
from l2sim.schedules.plan import count_tiles

_FEW_WAVES = 2
_FEW_PANELS = 4


def cautions(gemm: Gemm, soc: Soc) -> list[str]:
    """Return the warnings about the chip, the types and the row pitches, which hold under every schedule."""
    found = [soc.caution] if soc.caution else []
    if gemm.b_bits != gemm.input_bits and not soc.vectors_per_core:
        found.append(
            f"{soc.name} has no vector cores, so the time for {gemm.dtype} leaves out widening the weights."
        )
    operands = "ac" if gemm.b_layout == "nz" else "abc"
    pitches = {name.upper(): gemm.pitch_elements(name) for name in operands}
    if too_long := {name: pitch for name, pitch in pitches.items() if pitch > soc.max_pitch_elements}:
        fields = ", ".join(f"{name}: {{{name}:,}}" for name in too_long)  # such as "A: {A:,}, B: {B:,}"
        template = (
            "A row pitch ("
            + fields
            + ") is longer than the {limit:,} elements that one copy instruction can "
            "span. Such rows are copied one by one, which is far slower."
        )
        found.append(Note("long-pitch", template, limit=soc.max_pitch_elements, **too_long))
    return found


def swizzle_warnings(gemm: Gemm, kernel: Kernel, soc: Soc) -> list[str]:
    """Return a warning for each reason why no choice of width can help this problem."""
    tiles, budget = count_tiles(gemm, kernel), budget_of(gemm, kernel, soc)
    panels = ceil_div(budget.k, kernel.tile_k)
    warnings: list[str] = []
    if tiles < _FEW_WAVES * soc.cores:
        template = (
            f"With {{tiles}} {'tile' if tiles == 1 else 'tiles'} for {{cores}} cores, idle cores matter more "
            "than the order. Try a smaller tile or split-K."
        )
        warnings.append(Note("few-tiles", template, tiles=tiles, cores=soc.cores))
    if gemm.n <= kernel.tile_n:
        warnings.append("There is only one N tile, so every width gives the same order.")
    if budget.b_strip_bytes > soc.l2_size_bytes:
        template = (
            "The part of B that one tile reads ({strip:bytes}) is larger than L2 ({l2:bytes}), so no width "
            "can keep it there. Try split-K."
        )
        warnings.append(Note("large-strip", template, strip=budget.b_strip_bytes, l2=soc.l2_size_bytes))
    if panels < _FEW_PANELS:
        noun = "panels" if panels > 1 else "panel"
        template = (
            "K is too short to fill the pipeline ({panels} " + noun + " of {depth}), so "
            "starting and storing tiles costs more than L2 misses do."
        )
        warnings.append(Note("short-k", template, panels=panels, depth=kernel.tile_k))
    return warnings
