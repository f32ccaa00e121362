"""pto-isa's persistent GEMM. Read from kernels/python/gemm in hw-native-sys/pto-isa at 3186c381.

Its builder and its runner both check the sizes. The runner computes swizzleCountN by the rule in
schedules/budget.py and overwrites a preset's own, so only the runner's flag sets the width.
"""

from l2sim.frameworks.framework import ORDER, Code, Faults, as_bands
from l2sim.frameworks.upstream import Upstream, ragged_edges
from l2sim.schedules.bands import NGroup
from l2sim.schedules.plan import count_tiles
from l2sim.schedules.schedule import Grid, Schedule, width_of

STEP_K = 4  # cube steps in a panel


class _PtoIsa(Upstream):
    title = "pto-isa's kernel"
    steps_in_a_panel = STEP_K
    caveat = (
        "pto-isa compiles M, N, K and the width in, so it builds a kernel again for each shape that it runs."
    )

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        bands = as_bands(grid, schedule)
        return bands if isinstance(bands, NGroup) and bands.zigzag else None

    def faults(self, grid: Grid, schedule: Schedule) -> Faults:
        width = width_of(schedule) if isinstance(schedule, NGroup) else None
        return self.width_faults(grid, width or 1) | super().faults(grid, schedule)

    def width_faults(self, grid: Grid, width: int) -> Faults:
        if 1 <= width <= grid.tiles_n:
            return {}
        return {ORDER: f"swizzleCountN = {width} must be from 1 to the number of N tiles, {grid.tiles_n}"}

    def size_faults(self, grid: Grid) -> Faults:
        gemm, kernel = grid.gemm, grid.kernel
        faults = super().size_faults(grid)
        faults |= ragged_edges(grid, m=kernel.tile_m, n=kernel.tile_n, k=kernel.tile_k)
        if "tile_k" not in faults and (panels := gemm.k // kernel.tile_k) % 2:
            faults["tile_k"] = (
                f"K = {gemm.k} must make an even number of panels of {kernel.tile_k}, not {panels}"
            )
        steps = kernel.a_depth / kernel.step_depth, kernel.b_depth / kernel.step_depth
        if steps != (STEP_K, STEP_K):
            faults["l0_depth"] = (
                f"stepKa and stepKb must both be {STEP_K}, not {steps[0]:g} and {steps[1]:g} "
                f"(the panel's depth over the cube's step, {kernel.step_depth})"
            )
        if (kernel.block_dim or 1) > (most_cores := min(grid.soc.cores, count_tiles(gemm, kernel))):
            faults["block_dim"] = f"blockDim = {kernel.block_dim} must be from 1 to {most_cores}"
        return faults

    def _code(self, grid: Grid, schedule: Schedule) -> Code:
        """The tile is given as the keys of a preset's `build`, whose others are `m`, `k` and `n`."""
        kernel, step = grid.kernel, grid.kernel.step_depth
        tile = (
            f'"baseM": {kernel.tile_m}, "baseK": {step}, "baseN": {kernel.tile_n}, '
            f'"stepKa": {kernel.a_depth // step}, "stepKb": {kernel.b_depth // step}'
        )
        return Code(f"swizzleCountN = {width_of(schedule)}", tile, (tile,))

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        launch, bands = super().launch(grid, schedule, cores), self.native(grid, schedule)
        if not bands or not (width := width_of(bands)):
            return launch
        return f"{launch} pto-isa's run.py takes the width only as --swizzle-count-n {width}."


PTO_ISA = _PtoIsa()
