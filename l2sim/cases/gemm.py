"""One GEMM on one chip with one kernel and schedule: checked, planned and ready for any engine."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from l2sim.engines.tally import Tally
from l2sim.errors import InputError
from l2sim.hardware import assumptions
from l2sim.hardware.presets import SocLike, load_soc
from l2sim.hardware.soc import Soc
from l2sim.program.lowering import check_pipeline, padded_depth
from l2sim.program.tensors import OPERANDS
from l2sim.results import Result, result_from
from l2sim.schedules.bands import NGroup
from l2sim.schedules.budget import SAFETY_RATIO, budget_of
from l2sim.schedules.families import ScheduleLike, as_schedule
from l2sim.schedules.plan import Plan, make_plan
from l2sim.schedules.recipe import build_violations, cautions
from l2sim.schedules.sub_tiles import sub_tiled
from l2sim.workload.arithmetic import align, ceil_div
from l2sim.workload.fit import check_fit
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, KernelLike, load_kernel


def chip_for(soc: SocLike, l2_capacity: str | float | None = None, assume: str = assumptions.DEFAULT) -> Soc:
    chip = load_soc(soc) if l2_capacity is None else load_soc(soc, l2_capacity=l2_capacity)
    return assumptions.assume(chip, assume)


def usable_ways(soc: Soc, safe_ratio: float = SAFETY_RATIO) -> int:
    share = {"full": 1.0, "safe": safe_ratio}.get(str(soc.l2_capacity)) or float(soc.l2_capacity)
    return max(1, int(share * soc.l2_ways + 0.5))


def notes_on(soc: Soc) -> list[str]:
    if soc.backed_by_measurements:
        return []
    return [f"No measurement backs the timing constants of {soc.name}: they are assumed."]


def analytic_limits(soc: Soc) -> tuple[str, ...]:
    """Notes on settings of the chip that the analytic engine does not model."""
    notes = []
    if soc.l2_replacement != "lru":
        notes.append(f"The analytic engine assumes LRU, although l2_replacement is {soc.l2_replacement}.")
    if soc.l2_merging == "refetch":
        notes.append(
            "The analytic engine lets cores wait for lines in flight, although l2_merging is refetch."
        )
    return tuple(notes)


@dataclass(frozen=True, eq=False)
class Case:
    plan: Plan
    soc: Soc

    @classmethod
    def of(cls, gemm: Gemm, soc: Soc, schedule: ScheduleLike, kernel: KernelLike) -> "Case":
        if not isinstance(gemm, Gemm):
            raise InputError(f"gemm is {gemm!r}; it must be a Gemm, such as Gemm(m=4096, n=4096, k=4096)")
        kernel = load_kernel(kernel)
        check_fit(gemm, kernel, soc)
        plan = sub_tiled(make_plan(gemm, kernel, soc, as_schedule(schedule)), soc)
        check_pipeline(plan)
        return cls(plan, soc)

    @cached_property
    def ways(self) -> int:
        return usable_ways(self.soc, budget_of(self.plan.gemm, self.plan.kernel, self.soc).safety_ratio)

    @property
    def usable_l2_bytes(self) -> int:
        return self.ways * self.soc.l2_sets * self.soc.line_size_bytes

    def notes(self) -> list[str]:
        gemm, kernel, schedule = self.plan.gemm, self.plan.kernel, self.plan.schedule
        notes = cautions(gemm, self.soc) + notes_on(self.soc)
        if kernel.name == DEFAULT_KERNEL and isinstance(schedule, NGroup):
            broken = build_violations(gemm, kernel, self.soc, schedule.width or 1)
            notes += [f"pto-isa's kernel would not build: {'; '.join(broken)}."] * bool(broken)
        return notes

    def result(self, tally: Tally, notes: tuple[str, ...] = (), **description: Any) -> Result:
        plan = self.plan
        return result_from(
            tally,
            self.soc,
            dict.fromkeys(OPERANDS) | self._distinct_bytes(),
            schedule=str(plan.schedule),
            tile=plan.kernel.tile,
            tiles=plan.tiles,
            flops=plan.gemm.flops,
            padded_flops=self._padded_flops(),
            notes=(*self.notes(), *notes),
            **description,
        )

    def _distinct_bytes(self) -> dict[str, int]:
        gemm = self.plan.gemm
        live = (gemm.groups.rows > 0) & (gemm.groups.depth > 0)
        rows, depth = gemm.groups.rows[live], gemm.groups.depth[live]
        return {
            "A": ceil_div(sum((rows * depth).tolist()) * gemm.input_bits, 8),
            "B": ceil_div(int(depth.sum()) * gemm.n * gemm.weights * gemm.input_bits, 8),
            "C": ceil_div(int(rows.sum()) * gemm.n * gemm.output_bits, 8),
        }

    def _padded_flops(self) -> int:
        """What the cube executes: each side of an edge tile is rounded up to its fractal."""
        items, gemm, edge = self.plan.items, self.plan.gemm, self.soc.cube_edge
        panels, rest = divmod(items.k_end - items.k_begin, self.plan.kernel.tile_k)
        panel = padded_depth(self.plan.kernel.tile_k, gemm.input_bits, edge)
        depth = panels * panel + padded_depth(rest, gemm.input_bits, edge)
        area = align(items.row_end - items.row_begin, edge) * align(items.col_end - items.col_begin, edge)
        return 2 * gemm.weights * int((area.astype(float) * depth).sum())
