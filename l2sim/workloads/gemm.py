"""One GEMM on one chip, with one kernel and one schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from l2sim.base.errors import InputError
from l2sim.frameworks.cann.choices import Operator
from l2sim.frameworks.cann.operators import operator_for
from l2sim.frameworks.cann.vector import VectorWork
from l2sim.frameworks.defaults import default_order, framework_of, with_defaults
from l2sim.frameworks.framework import CHIP, Code, Faults, Framework
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, KernelLike, align, ceil_div, load_kernel
from l2sim.problems.kernel import PARTIAL_SUMS, check_fit, drains_per_tile
from l2sim.problems.layers import Layers
from l2sim.problems.named_shapes import ShapeList
from l2sim.program.lists import dirtying
from l2sim.program.lowering import check_pipeline, lower, padded_depth
from l2sim.program.passes import split_off_passes, with_passes
from l2sim.program.program import Program
from l2sim.program.tensors import OPERANDS, A, C, operands_of
from l2sim.schedules.budget import budget_of
from l2sim.schedules.cautions import cautions
from l2sim.schedules.families import Custom, ScheduleLike, as_schedule
from l2sim.schedules.plan import Plan, count_tiles, make_plan, sub_tiled
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.workloads.fused import fused_notes, fused_passes, with_implied_stores
from l2sim.workloads.starts import History, is_loop
from l2sim.workloads.workload import Description, Launches, cautions_on, notes_on, usable_ways

# A little over the peak resident memory that was measured on a million tiles, and on a million panels.
_BYTES_PER_ITEM = 500
_BYTES_PER_PANEL = 600  # for each size of tile, since tiles of one size share their steps


@dataclass(frozen=True)
class GemmCase:
    """Its Plan is made when it is first needed, and lasts as long as this object does.

    If CANN chooses the kernel, only the Plan has the kernel and the order that are run.
    """

    gemm: Gemm
    soc: Soc
    schedule: Schedule
    kernel: Kernel

    @classmethod
    def of(cls, gemm: Gemm, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike) -> "GemmCase":
        """Build the case as `completed` does, and raise InputError at once if the chip cannot run it."""
        case = cls.completed(gemm, soc, schedule, kernel)
        _ = case.plan
        return case

    @classmethod
    def completed(cls, gemm: Gemm, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike) -> "GemmCase":
        """Build a case from a caller's arguments. The framework supplies whatever they leave out."""
        if isinstance(gemm, ShapeList | Layers):
            raise InputError(
                "this call takes one GEMM, not a model's. tune_shapes, sweep and size take what load_shapes "
                "gives, and simulate, sweep and size take what load_layers gives"
            )
        if not isinstance(gemm, Gemm):
            raise InputError(f"gemm is {gemm!r}; it must be a Gemm, such as Gemm(m=4096, n=4096, k=4096)")
        given = load_kernel(kernel)
        order = default_order(gemm, given, soc) if schedule is None else as_schedule(schedule)
        gemm, filled = with_defaults(gemm, given, soc)
        return cls(gemm, soc, order, filled)

    @cached_property
    def operator(self) -> Operator | None:
        """What CANN would run, if the choice is CANN's."""
        if not self.kernel.chosen_by:
            return None
        return operator_for(self.gemm, self.soc, self.schedule, self.kernel)

    @cached_property
    def plan(self) -> Plan:
        if self.operator:
            check_pipeline(self.operator.plan)
            return self.operator.plan
        check_fit(self.gemm, self.kernel, self.soc)
        kernel = with_implied_stores(self.gemm, self.kernel, self.soc)
        plan = sub_tiled(make_plan(self.gemm, kernel, self.soc, self.schedule), self.soc)
        check_pipeline(plan)
        return plan

    @cached_property
    def ways(self) -> int:
        return usable_ways(self.soc, budget_of(self.gemm, self.kernel, self.soc).safety_ratio)

    @property
    def usable_l2_bytes(self) -> int:
        return self.ways * self.soc.l2_sets * self.soc.line_size_bytes

    @property
    def framework(self) -> Framework:
        return framework_of(self.gemm, self.kernel, self.soc)

    @property
    def grid(self) -> Grid:
        return Grid.largest(self.gemm, self.kernel, self.soc)

    @property
    def program_bytes(self) -> int:
        gemm, kernel = self.gemm, self.kernel
        panels = ceil_div(gemm.k, kernel.tile_k)
        slices = kernel.split_k if isinstance(kernel.split_k, int) else 1
        pieces = panels if PARTIAL_SUMS in kernel.separate else slices
        items = count_tiles(gemm, kernel) * pieces * drains_per_tile(gemm, kernel, self.soc)
        heights = {0, *(rows % kernel.tile_m for rows in gemm.group_rows or [gemm.m])}
        widths = {0, gemm.n % kernel.tile_n}
        return items * _BYTES_PER_ITEM + panels * len(heights) * len(widths) * _BYTES_PER_PANEL

    def on(self, soc: Soc) -> "GemmCase":
        return GemmCase(self.gemm, soc, self.schedule, self.kernel)

    def with_gemm(self, **changes: object) -> "GemmCase":
        return replace(self, gemm=self.gemm.replace(**changes))

    def with_kernel(self, **changes: object) -> "GemmCase":
        return replace(self, kernel=self.kernel.replace(**changes))

    def with_schedule(self, schedule: Schedule) -> "GemmCase":
        return GemmCase(self.gemm, self.soc, schedule, self.kernel)

    def order_key(self) -> object:
        """Equal for cases that give each core the same work in turn."""
        return self.gemm, self.kernel, self.on(self.soc).plan.digest()

    def identity(self) -> Any:
        # A user's function may be edited and keep its name.
        order = self.on(self.soc).plan.digest().hex() if isinstance(self.schedule, Custom) else None
        return [self.gemm.to_dict(), self.kernel.to_dict(), str(self.schedule), order]

    def history(self, start: str) -> History:
        """As the cube finds L2, after any work of the vector cores."""
        history = self._history(start)
        if not self.operator or start == "dirty":
            return history
        return history.after_writing(frozenset(step.source for step in self.operator.passes))

    def _history(self, start: str) -> History:
        if not is_loop(start):
            return History.of(start)
        sizes = distinct_bytes(self.gemm)
        return History.of(
            start, sizes["B"] / self.usable_l2_bytes, sum(sizes.values()) / self.usable_l2_bytes
        )

    def vector_work(self, start: str) -> VectorWork:
        if not self.operator:
            in_program = self.soc.times_vectors and (self.kernel.epilogue_passes or self.plan.slices > 1)
            cores = self.plan.block_dim * self.soc.vectors_per_core if in_program else 0
            return VectorWork(fused_passes(self.plan, self.soc), cores=cores)
        overflows = sum(distinct_bytes(self.gemm).values()) > self.usable_l2_bytes
        return VectorWork(self.operator.passes, History().fresh if overflows else self._history(start).fresh)

    def launches(self, start: str) -> Launches:
        plan, passes = split_off_passes(self.plan)
        earlier, measured = lower_in_turn([plan], self.soc, self.history(start))
        if not self.kernel.is_plain:
            *earlier, last = with_passes([*earlier, *measured], self.plan, plan.gemm, passes, self.soc)
            measured = [last]
        if start == "dirty":
            earlier = [dirtying(measured[-1], self.soc)]
        return Launches(earlier, measured, [plan])

    def notes(self) -> list[str]:
        if self.operator:
            return [*self.operator.notes(self.soc), *cautions_on(self.soc)]
        notes = (
            cautions(self.gemm, self.soc) + fused_notes(self.plan, self.kernel, self.soc) + notes_on(self.soc)
        )
        # Whoever tries another framework's order, or another chip, is not asking whether this one builds it.
        faults = {key: reason for key, reason in self.build_faults().items() if key != CHIP}
        if faults and self.framework.native(self.grid, self.schedule):
            notes.append(self.framework.why_not(faults))
        return notes

    def build_faults(self) -> Faults:
        return self.framework.faults(self.grid, self.schedule)

    def faults_beyond(self, other: "GemmCase") -> Faults:
        """Return the faults that this case has and the other has not."""
        known = other.build_faults()
        return {key: reason for key, reason in self.build_faults().items() if key not in known}

    def code(self) -> Code:
        """Write this kernel and order in the syntax of the kernel's framework."""
        return self.framework.code(self.grid, self.schedule.resolve(self.grid))

    @property
    def origin(self) -> str:
        """Name the kernel that this is, and its layouts, for a heading."""
        kernel = self.framework.title if self.kernel.framework else f"your own ({self.kernel.name})"
        return f"{kernel}, with {self.gemm.layouts}"

    def describe(self) -> Description:
        return Description(
            operands=dict.fromkeys(OPERANDS) | distinct_bytes(self.gemm),
            launches=1 + len(split_off_passes(self.plan)[1]),
            schedule=str(self.plan.schedule),
            tile=self.plan.kernel.tile,
            tiles=self.plan.tiles,
            flops=self.gemm.flops,
            padded_flops=self._padded_flops(),
            kind=self._kind,
            dtype=self.gemm.dtype,
        )

    @property
    def _kind(self) -> str:
        if not self.kernel.chosen_by:
            return "gemm"
        return "cann-plain" if self.gemm.b_bits >= 16 and not self.gemm.group_rows else "cann-other"

    def _padded_flops(self) -> int:
        """What the cube executes: each side of an edge tile is rounded up to its fractal."""
        items, gemm, edge = self.plan.items, self.gemm, self.soc.cube_edge
        panels, rest = divmod(items.k_end - items.k_begin, self.plan.kernel.tile_k)
        panel = padded_depth(self.plan.kernel.tile_k, gemm.input_bits, edge)
        depth = panels * panel + padded_depth(rest, gemm.input_bits, edge)
        area = align(items.row_end - items.row_begin, edge) * align(items.col_end - items.col_begin, edge)
        return 2 * gemm.weights * int((area.astype(float) * depth).sum())


def distinct_bytes(gemm: Gemm) -> dict[str, int]:
    live = (gemm.groups.rows > 0) & (gemm.groups.depth > 0)
    rows, depth = gemm.groups.rows[live], gemm.groups.depth[live]
    return {
        "A": ceil_div(sum((rows * depth).tolist()) * gemm.input_bits, 8),
        "B": ceil_div(int(depth.sum()) * gemm.n * gemm.weights * gemm.b_bits, 8),
        "C": ceil_div(int(rows.sum()) * gemm.n * gemm.output_bits, 8),
    }


def lower_in_turn(plans: Sequence[Plan], soc: Soc, history: History) -> tuple[list[Program], list[Program]]:
    """The Programs that ran earlier, and those to measure. In a round, each one's C is the next one's A.

    Outside a loop, one earlier round is enough: under LRU, nothing older than it can be hit, or is dirty.
    """
    rounds = [_lower_round(plans, soc, 0, None, history)]
    while len(rounds) <= history.launches:
        repeats = not history.fresh or (history.loops and len(rounds) == history.launches)
        end = rounds[-1][-1].end_address
        rounds.append(rounds[0] if repeats else _lower_round(plans, soc, end, rounds[0], history))
    return [program for programs in rounds[:-1] for program in programs], rounds[-1]


def _lower_round(
    plans: Sequence[Plan], soc: Soc, address: int, first: list[Program] | None, history: History
) -> list[Program]:
    programs: list[Program] = []
    renewed = operands_of(history.fresh)
    for position, plan in enumerate(plans):
        placed = first[position].addresses if first else {}
        shared = {operand: at for operand, at in placed.items() if operand not in renewed}
        if programs:
            shared[A] = programs[-1].addresses[C]
        programs.append(lower(plan, soc, address, shared))
        address = programs[-1].end_address
    if len(programs) > 1:
        # One GEMM's tiles of C and the next one's panels of A overlap.
        for transfers in (phase.transfers for program in programs for phase in program.phases):
            transfers["exclusive"] &= (transfers["operand"] != A) & (transfers["operand"] != C)
    return programs
