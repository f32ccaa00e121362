"""pto-isa's persistent GEMM. Read from kernels/python/gemm in hw-native-sys/pto-isa at 3186c381.

Its builder and its runner both check the sizes. The runner computes swizzleCountN by the rule in
schedules/budget.py and overwrites a preset's own, so only the runner's flag sets the width.
"""

from l2sim.base.notes import Note
from l2sim.frameworks.framework import ORDER, Code, Faults, Framework, as_bands
from l2sim.frameworks.upstream import Upstream, ragged_edges
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.schedules.bands import NGroup
from l2sim.schedules.plan import count_tiles
from l2sim.schedules.schedule import Grid, Schedule, width_of

_STEPS_IN_A_PANEL = 4  # Upstream calls this stepKa for A, and stepKb for B.


def framework_for(gemm: Gemm, kernel: Kernel, soc: Soc) -> Framework:
    return PTO_ISA


class _PtoIsa(Upstream):
    title = "pto-isa's kernel"
    steps_in_a_panel = _STEPS_IN_A_PANEL
    caveat = (
        "pto-isa fixes M, N, K and the width at compile time, so it compiles a kernel again for each shape."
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
        template = "swizzleCountN = {width} must be from 1 to the number of N tiles, {tiles_n}"
        return {ORDER: Note("width-out-of-range", template, width=width, tiles_n=grid.tiles_n)}

    def size_faults(self, grid: Grid) -> Faults:
        gemm, kernel = grid.gemm, grid.kernel
        faults = super().size_faults(grid)
        faults |= ragged_edges(grid, m=kernel.tile_m, n=kernel.tile_n, k=kernel.tile_k)
        if "tile_k" not in faults and (panels := gemm.k // kernel.tile_k) % 2:
            template = "K = {k} must be an even number of panels of {depth}, but it is {panels} panels"
            faults["tile_k"] = Note("odd-panels", template, k=gemm.k, depth=kernel.tile_k, panels=panels)
        step = kernel.step_depth
        a_steps, b_steps = kernel.a_depth / step, kernel.b_depth / step
        if not a_steps == b_steps == _STEPS_IN_A_PANEL:
            template = (
                "stepKa and stepKb must both be {steps}, not {a:g} and {b:g} "
                "(the panel's depth over the cube's step, {step})"
            )
            faults["l0_depth"] = Note(
                "step-k", template, steps=_STEPS_IN_A_PANEL, a=a_steps, b=b_steps, step=step
            )
        if (kernel.block_dim or 1) > (most_cores := min(grid.soc.cores, count_tiles(gemm, kernel))):
            template = "blockDim = {cores} must be from 1 to {most}"
            faults["block_dim"] = Note("block-dim", template, cores=kernel.block_dim, most=most_cores)
        return faults

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        """Write the tile as keys of the `build` in one of pto-isa's presets. Its other keys are the sizes."""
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
        return f"{launch} If you use pto-isa's run.py, pass it --swizzle-count-n {width}."


PTO_ISA = _PtoIsa()
