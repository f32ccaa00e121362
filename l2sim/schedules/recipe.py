"""pto-isa's recipe as a whole: blockDim, the width, what upstream will build, and where it cannot help."""

from dataclasses import dataclass, replace
from typing import Any

from l2sim.errors import InputError
from l2sim.hardware import DEFAULT_SOC, Soc, SocLike, load_soc
from l2sim.schedules.budget import Budget, budget_of
from l2sim.schedules.plan import count_tiles
from l2sim.settings.units import format_bytes
from l2sim.tabular import Frame, Tabular, frame_of
from l2sim.workload import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, ceil_div, load_kernel
from l2sim.workload.kernel import check_fit

STEP_K = 4
_FEW_WAVES = 2
_FEW_PANELS = 4


@dataclass(frozen=True)
class Recipe(Tabular):
    """What pto-isa's runner would choose. `budget` holds the arithmetic behind the width.

    `builds` is False if the types or layouts are not upstream's. The first warning then says why.
    """

    swizzle_count_n: int
    block_dim: int
    tiles: int
    budget: Budget
    warnings: tuple[str, ...]
    builds: bool = True

    @property
    def safety_ratio(self) -> float:
        return self.budget.safety_ratio

    def to_dict(self) -> dict[str, Any]:
        own = ("swizzle_count_n", "block_dim", "safety_ratio", "tiles", "warnings", "builds")
        steps = ("a_strip_bytes", "b_strip_bytes", "l2_size_bytes", "usable_bytes", "strips_that_fit")
        return {key: getattr(self, key) for key in own} | {key: getattr(self.budget, key) for key in steps}

    def to_frame(self) -> Frame:
        return frame_of([self.to_dict()])


def recipe(
    gemm: Gemm, soc: SocLike = DEFAULT_SOC, *, kernel: KernelLike = DEFAULT_KERNEL, width: int | None = None
) -> Recipe:
    """Apply the rule, without simulating. Raises InputError if the sizes break upstream's constraints.

    `width`, and the kernel's `block_dim`, are checked and reported in place of the rule's own.
    """
    soc, kernel = load_soc(soc), load_kernel(kernel)
    check_fit(gemm, kernel, soc)
    budget = budget_of(gemm, kernel, soc)
    width = budget.width if width is None else width
    if broken := build_violations(gemm, kernel, soc, width):
        raise InputError(f"pto-isa's kernel would not build: {'; '.join(broken.values())}")
    tiles = count_tiles(gemm, kernel)
    warnings = [*cautions(gemm, soc), *swizzle_warnings(gemm, kernel, soc)]
    if foreign := type_violations(gemm):
        warning = f"pto-isa's kernel would not build: {'; '.join(foreign.values())}."
        if (upstream := replace(budget, element_bits=16, b_bits=None).width) != budget.width:
            warning += f" Its rule always counts 2 B for an element, and would give {upstream}."
        warnings.insert(0, warning)
    block_dim = kernel.block_dim or min(soc.cores, tiles)
    return Recipe(width, block_dim, tiles, budget, tuple(warnings), builds=not foreign)


def type_violations(gemm: Gemm) -> dict[str, str]:
    """Where the problem's types and layouts are not the only ones that upstream's kernel has."""
    constraints = {
        "dtype": ("it takes and gives only fp16", gemm.dtype == gemm.output_dtype == "fp16"),
        "layout": ("it takes A only as mk and B only as nk", (gemm.a_layout, gemm.b_layout) == ("mk", "nk")),
    }
    return {key: constraint for key, (constraint, holds) in constraints.items() if not holds}


def build_violations(gemm: Gemm, kernel: Kernel, soc: Soc, width: int) -> dict[str, str]:
    """Each of upstream's constraints on sizes that this case breaks, under the setting that it concerns."""
    most_cores, tiles_n = min(soc.cores, count_tiles(gemm, kernel)), ceil_div(gemm.n, kernel.tile_n)
    steps = kernel.a_depth / kernel.step_depth, kernel.b_depth / kernel.step_depth
    panels, leftover = divmod(gemm.k, kernel.tile_k)
    broken = {}
    if not gemm.is_plain:
        broken["batch"] = "it takes one plain GEMM, without batches or groups"
    if gemm.m % kernel.tile_m:
        broken["tile_m"] = f"M = {gemm.m} must be divisible by the tile's M, {kernel.tile_m}"
    if gemm.n % kernel.tile_n:
        broken["tile_n"] = f"N = {gemm.n} must be divisible by the tile's N, {kernel.tile_n}"
    if leftover:
        broken["tile_k"] = f"K = {gemm.k} must be divisible by the panel depth, {kernel.tile_k}"
    elif panels % 2:
        broken["tile_k"] = f"K = {gemm.k} must make an even number of panels of {kernel.tile_k}, not {panels}"
    if steps != (STEP_K, STEP_K):
        broken["l0_depth"] = (
            f"stepKa and stepKb must both be {STEP_K}, not {steps[0]:g} and {steps[1]:g} "
            f"(the panel depth over kernel.l0_depth, {kernel.step_depth})"
        )
    if (kernel.block_dim or 1) > most_cores:
        broken["block_dim"] = f"blockDim = {kernel.block_dim} must be from 1 to {most_cores}"
    if not 1 <= width <= tiles_n:
        broken["schedule"] = f"swizzleCountN = {width} must be from 1 to the number of N tiles, {tiles_n}"
    return broken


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
