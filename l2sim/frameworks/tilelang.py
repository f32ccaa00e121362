"""TileLang, which is a different package on each family of chips.

A2 and A3 use tile-ai/tilelang-ascend, read from examples/gemm/example_gemm_intrinsic.py at 95acbd7f. Its
`T.use_swizzle` is CATLASS's order. The 950 uses tilelang itself, read from tilelang/ascend in release 0.1.15.
That package has schedulers and `T.gemm`, but no example of a whole kernel, so the pipeline is assumed.
"""

from collections.abc import Iterator, Mapping

from l2sim.base.notes import Note
from l2sim.frameworks.framework import Code, Faults, Framework
from l2sim.frameworks.upstream import A5, FLOATS, Swizzled, Upstream, direction_of, ragged_edges
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.schedules.bands import MGroup
from l2sim.schedules.schedule import Grid, Schedule, width_of
from l2sim.schedules.tilelang import TileLang

_SWIZZLE_OFFSET = 3
_STEPS_IN_A_PANEL = 4  # The example frees a slot of L1 after its fourth step.
_TYPE_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float"}
_BLOCK_BITS = 256  # T.gemm steps along K in blocks of 32 B.
_L0_STAGES = 2
_MX_DEPTH = 64  # A panel of an MX type is a multiple of this depth.


def framework_for(gemm: Gemm, kernel: Kernel, soc: Soc) -> Framework:
    return _SCHEDULERS if soc.family == A5 else _INTRINSIC


class _Intrinsic(Swizzled):
    """The example of tilelang-ascend, for A2 and A3."""

    title = "tilelang-ascend's example_gemm_intrinsic.py"
    types: Mapping[str, tuple[str, ...]] = {name: (name,) for name in FLOATS}
    b_layouts = ("kn",)
    compiles_order = True
    steps_in_a_panel = _STEPS_IN_A_PANEL
    caveat = "tilelang-ascend fixes M, N and K at compile time, so it compiles a kernel again for each shape."

    def default(self, grid: Grid) -> Schedule:
        return MGroup(_SWIZZLE_OFFSET)

    def _order_fault(self, schedule: Schedule) -> str:
        if isinstance(schedule, TileLang):
            return "T.AscendTileScheduler exists only for the 950"
        return super()._order_fault(schedule)

    def size_faults(self, grid: Grid) -> Faults:
        kernel = grid.kernel
        faults = super().size_faults(grid)
        faults |= ragged_edges(grid, m=kernel.tile_m, n=kernel.tile_n, k=kernel.tile_k)
        if kernel.tile_k != _STEPS_IN_A_PANEL * kernel.step_depth:
            template = "K_L1 must be {steps} times block_K, which is {step}"
            faults["l0_depth"] = Note("k-l1", template, steps=_STEPS_IN_A_PANEL, step=kernel.step_depth)
        return faults

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        kernel, dtype = grid.kernel, grid.gemm.dtype
        label = f"off={width_of(schedule)}, dir={direction_of(schedule)}"
        order = f"cid = T.use_swizzle(i * core_num + cid, M, N, K, block_M, block_N, {label})"
        tile = (
            f"func = matmul(M, N, K, block_M={kernel.tile_m}, block_N={kernel.tile_n}, "
            f"block_K={kernel.step_depth}, K_L1={kernel.tile_k}, "
            f'S1={kernel.buffers}, S2={kernel.l0_buffers}, dtype="{_TYPE_NAMES.get(dtype, dtype)}")'
        )
        return Code(order, tile, (tile, order), label)

    def launch(self, grid: Grid, schedule: Schedule, cores: int) -> str:
        return f"Launch it on {cores} cores, by setting core_num = {cores} in the example."


class _Schedulers(Upstream):
    """An assumed kernel for the 950, built on TileLang's own tile schedulers and `T.gemm`."""

    title = "TileLang's kernel for the 950"
    chips = (A5,)
    types: Mapping[str, tuple[str, ...]] = dict.fromkeys((*FLOATS, "fp8", "mxfp8", "mxfp4"), FLOATS) | {
        "int8": ("int32",)
    }
    features = ("batch", "group_rows", "group_depths")
    pipeline: Mapping[str, tuple[object, ...]] = {"buffers": (1, 2, 3, 4)}
    compiles_order = True

    def default(self, grid: Grid) -> Schedule:
        return TileLang()

    def orders(self, grid: Grid) -> Iterator[Schedule]:
        return TileLang.variants(grid)

    def native(self, grid: Grid, schedule: Schedule) -> Schedule | None:
        return schedule if isinstance(schedule, TileLang) else None

    def size_faults(self, grid: Grid) -> Faults:
        gemm, faults = grid.gemm, super().size_faults(grid)
        multiple = _MX_DEPTH if gemm.has_scales else _BLOCK_BITS // gemm.input_bits
        if grid.kernel.tile_k % multiple:
            template = "T.gemm needs the depth of a {dtype} panel to be a multiple of {multiple}"
            faults["depth"] = Note("misaligned-panel", template, dtype=gemm.dtype, multiple=multiple)
        longest = grid.soc.l0a_size_bytes * 8 // (_L0_STAGES * _BLOCK_BITS)
        if max(grid.kernel.tile_m, grid.kernel.tile_n) > longest:
            template = "T.gemm cannot fit one step in L0 if a side of the tile is above {longest}"
            faults["step"] = Note("long-side", template, longest=longest)
        # The groups' sizes are data, so any multiple of the alignment may be a group's first row.
        if gemm.group_rows and gemm.alignment % grid.kernel.tile_m:
            template = "tile_m must divide the groups' alignment, {alignment}"
            faults["alignment"] = Note("misaligned-groups", template, alignment=gemm.alignment)
        return faults

    def write_code(self, grid: Grid, schedule: Schedule) -> Code:
        """Write the scheduler's call. M, N, K and `grouped_layout` stand for the kernel's own variables."""
        gemm, kernel = grid.gemm, grid.kernel
        forms = {"Batched": gemm.batch > 1, "MGrouped": gemm.group_rows, "KGrouped": gemm.group_depths}
        form = "".join(name for name, applies in forms.items() if applies)
        sides = f"block_m={kernel.tile_m}, block_n={kernel.tile_n}"
        arguments = [f"{sides}, num_cores={grid.cores}, shape_m=M, shape_n=N"]
        if gemm.group_depths:
            arguments.append("shape_k=K")
        if gemm.group_rows or gemm.group_depths:
            arguments.append(f"grouped_layout=grouped_layout, alignment={gemm.alignment}")
        if not gemm.is_plain:
            arguments.append(f"num_groups={len(gemm.groups.rows)}")
        order = f"T.Ascend{form}TileScheduler({', '.join(arguments)}, {schedule.in_words()})"
        tile = f"block_m = {kernel.tile_m}; block_n = {kernel.tile_n}; block_k = {kernel.tile_k}"
        tile += f"; num_stages = {kernel.buffers}"
        return Code(order, tile, (tile, order), schedule.in_words())


_INTRINSIC, _SCHEDULERS = _Intrinsic(), _Schedulers()
