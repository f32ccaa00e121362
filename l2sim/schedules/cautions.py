"""Warnings about a problem that no choice of schedule can answer."""

from l2sim.base.settings.units import format_bytes
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, ceil_div
from l2sim.schedules.budget import budget_of
from l2sim.schedules.plan import count_tiles

_FEW_WAVES = 2
_FEW_PANELS = 4


def cautions(gemm: Gemm, soc: Soc) -> list[str]:
    """Warnings about the chip, the types and the row pitches, which hold under every schedule."""
    found = [soc.caution] if soc.caution else []
    if gemm.b_bits != gemm.input_bits and not soc.vectors_per_core:
        found.append(
            f"{soc.name} has no vector cores, so the time for {gemm.dtype} leaves out widening the weights."
        )
    operands = "ac" if gemm.b_layout == "nz" else "abc"
    if long := [name for name in operands if gemm.pitch_elements(name) > soc.max_pitch_elements]:
        pitches = ", ".join(f"{name.upper()}: {gemm.pitch_elements(name):,}" for name in long)
        found.append(
            f"A row pitch ({pitches}) passes the {soc.max_pitch_elements:,} elements that one copy "
            "instruction can span. Such rows are copied one by one, which is far slower."
        )
    return found


def swizzle_warnings(gemm: Gemm, kernel: Kernel, soc: Soc) -> list[str]:
    """A warning for each reason why no choice of width can help this problem."""
    tiles, budget = count_tiles(gemm, kernel), budget_of(gemm, kernel, soc)
    panels = ceil_div(budget.k, kernel.tile_k)
    panel_noun = "panels" if panels > 1 else "panel"
    relation = "barely exceed" if tiles > soc.cores else "do not exceed"
    conditions = {
        f"The tiles ({tiles}) {relation} the cores ({soc.cores}): idle cores matter more than order. "
        "Try a smaller tile or split-K.": tiles < _FEW_WAVES * soc.cores,
        "There is only one N tile, so every width gives the same order.": gemm.n <= kernel.tile_n,
        f"One B strip ({format_bytes(budget.b_strip_bytes)}) is larger than L2 "
        f"({format_bytes(soc.l2_size_bytes)}): no width keeps it there. Try split-K.": (
            budget.b_strip_bytes > soc.l2_size_bytes
        ),
        f"K is too short to fill the pipeline ({panels} {panel_noun} of {kernel.tile_k}): "
        "starting and storing tiles costs more than L2 misses do.": panels < _FEW_PANELS,
    }
    return [warning for warning, applies in conditions.items() if applies]
