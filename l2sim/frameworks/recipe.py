"""pto-isa's recipe: the blockDim and swizzleCountN that its runner chooses, and warnings about them."""

from dataclasses import dataclass, replace
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.frameworks.defaults import with_defaults
from l2sim.frameworks.pto_isa import PTO_ISA
from l2sim.hardware import DEFAULT_SOC, SocLike, load_soc
from l2sim.problems import DEFAULT_KERNEL, Gemm, KernelLike, load_kernel
from l2sim.problems.kernel import check_fit
from l2sim.schedules.bands import NGroup
from l2sim.schedules.budget import Budget, budget_of
from l2sim.schedules.cautions import cautions, swizzle_warnings
from l2sim.schedules.plan import count_tiles
from l2sim.schedules.schedule import Grid


@dataclass(frozen=True)
class Recipe(Tabular):
    """What pto-isa's runner would choose for a problem.

    Attributes:
        swizzle_count_n: The width of a band, in tiles.
        block_dim: The number of cores to launch.
        tiles: The number of tiles in C.
        budget: The arithmetic behind the width.
        warnings: Sentences on what would not build, and on why no width may help.
        builds: Whether pto-isa's kernel supports the chip, the types and the layouts. If it does not, the
            first warning says why.
    """

    swizzle_count_n: int
    block_dim: int
    tiles: int
    budget: Budget
    warnings: tuple[str, ...]
    builds: bool = True

    @property
    def safety_ratio(self) -> float:
        """The share of L2 that the rule lets the strips fill."""
        return self.budget.safety_ratio

    def to_dict(self) -> dict[str, Any]:
        names = ("swizzle_count_n", "block_dim", "safety_ratio", "tiles", "warnings", "builds")
        steps = ("a_strip_bytes", "b_strip_bytes", "l2_size_bytes", "usable_bytes", "strips_that_fit")
        return {key: getattr(self, key) for key in names} | {key: getattr(self.budget, key) for key in steps}

    def to_frame(self) -> Frame:
        """Return the choice and the rule's arithmetic as one row."""
        return frame_of([self.to_dict()])


def recipe(
    gemm: Gemm, soc: SocLike = DEFAULT_SOC, *, kernel: KernelLike = DEFAULT_KERNEL, width: int | None = None
) -> Recipe:
    """Apply pto-isa's rule for swizzleCountN to a problem, without simulating it.

    Args:
        gemm: The problem. It must have no batches or groups.
        soc: The chip, as in `simulate`.
        kernel: The kernel, as in `simulate`. If it states a `block_dim`, that is checked and reported in
            place of the rule's.
        width: A swizzleCountN to check and report in place of the rule's.

    Returns:
        A Recipe, with the width, the number of cores, the rule's arithmetic and any warnings.

    Raises:
        InputError: If the tile does not fit the chip, if the problem has batches or groups, or if the sizes,
            the width or `block_dim` break pto-isa's constraints.
    """
    soc = load_soc(soc)
    gemm, kernel = with_defaults(gemm, load_kernel(kernel), soc)
    check_fit(gemm, kernel, soc)
    budget, grid = budget_of(gemm, kernel, soc), Grid.largest(gemm, kernel, soc)
    width = budget.width if width is None else width
    broken = PTO_ISA.size_faults(grid) | PTO_ISA.width_faults(grid, width)
    if not gemm.is_plain:
        broken["batch"] = "it takes one plain GEMM, without batches or groups"
    if broken:
        raise InputError(PTO_ISA.why_not(broken))
    tiles = count_tiles(gemm, kernel)
    warnings = [*cautions(gemm, soc), *swizzle_warnings(gemm, kernel, soc)]
    if warning := PTO_ISA.why_not(PTO_ISA.faults(grid, NGroup(width))):
        upstream_width = replace(budget, element_bits=16, b_bits=None).width
        if upstream_width != budget.width:
            warning += (
                f" pto-isa's rule always counts 2 bytes for an element, so it would give {upstream_width}."
            )
        warnings.insert(0, warning)
    block_dim = kernel.block_dim or min(soc.cores, tiles)
    return Recipe(width, block_dim, tiles, budget, tuple(warnings), builds=not warning)
