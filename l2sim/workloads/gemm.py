"""One GEMM on one chip, with one kernel and one schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from l2sim.base.errors import InputError
from l2sim.frameworks.cann.choices import Operator
from l2sim.frameworks.cann.operators import operator_for
from l2sim.frameworks.defaults import default_order, framework_of, with_defaults
from l2sim.frameworks.framework import CHIP, Code, Faults, Framework
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, KernelLike, align, ceil_div, load_kernel
from l2sim.problems.kernel import OWN_STAGES, PARTIAL_SUMS, check_fit, drains_per_tile
from l2sim.problems.vector_work import VectorWork
from l2sim.program.k_splits import tensors_of_plan
from l2sim.program.listing import TileOrder
from l2sim.program.lowering import check_pipeline, lower
from l2sim.program.passes import split_off_passes, with_passes
from l2sim.program.program import Program
from l2sim.program.shapes import padded_depth
from l2sim.program.sharing import why_line_cache_is_needed
from l2sim.program.tensors import OPERANDS, WORKSPACE, A, B, C, operands_of
from l2sim.schedules.bands import NGroup
from l2sim.schedules.budget import budget_of
from l2sim.schedules.cautions import cautions
from l2sim.schedules.families import Custom, ScheduleLike, as_schedule
from l2sim.schedules.k_splits import SingleCoreSplitK
from l2sim.schedules.plan import Plan, count_tiles, make_plan, sub_tiled
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.workloads.bounds import distinct_bytes, gemm_bound_bytes
from l2sim.workloads.candidates import Schedules, list_schedules, orders_beside
from l2sim.workloads.fused import fused_notes, fused_passes, with_implied_stores
from l2sim.workloads.kinds import kind_of
from l2sim.workloads.placement import Launch
from l2sim.workloads.starts import History, ProgramsToRun, Round, is_loop
from l2sim.workloads.workload import Description, Tunable, cautions_on, notes_on, usable_ways

# A little over the peak resident memory that was measured on a million tiles, and on a million panels.
_BYTES_PER_ITEM = 500
_BYTES_PER_PANEL = 600  # for each size of tile, since tiles of one size share their steps


@dataclass(frozen=True)
class GemmCase(Tunable):
    """One GEMM, set up to run. Its Plan is made when it is first needed, and lasts as long as this object.

    If CANN chooses the kernel, only the Plan has the kernel and the order that are really run.
    """

    key = "gemm"
    problem_type = Gemm

    gemm: Gemm
    soc: Soc
    schedule: Schedule
    kernel: Kernel

    @classmethod
    def of(cls, gemm: Gemm, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike) -> "GemmCase":
        """Set the GEMM up. The kernel's framework supplies any order, layout or setting that is left out."""
        if not isinstance(gemm, Gemm):
            kind_of(gemm)  # This refuses whatever is no work at all.
            raise InputError(f"this call takes one GEMM, not {gemm}; simulate, sweep and size take any work")
        given = load_kernel(kernel)
        order = default_order(gemm, given, soc) if schedule is None else as_schedule(schedule)
        gemm, filled = with_defaults(gemm, given, soc, order)
        return cls(gemm, soc, order, filled)

    @classmethod
    def take_kernel(cls, problem: Gemm, kernel: KernelLike) -> tuple[Gemm, KernelLike]:
        return problem, kernel

    @classmethod
    def owners(cls, problem: Gemm) -> set[str]:
        return {"gemm", "kernel", "schedule"}

    @property
    def problem(self) -> Gemm:
        return self.gemm

    @property
    def lone_gemm(self) -> "GemmCase":
        return self

    @cached_property
    def operator(self) -> Operator | None:
        """The operator that CANN would run, if the kernel is CANN's to choose."""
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
    def framework(self) -> Framework:
        return framework_of(self.gemm, self.kernel, self.soc, self.schedule)

    @property
    def grid(self) -> Grid:
        return Grid.largest(self.gemm, self.kernel, self.soc)

    @property
    def program_bytes(self) -> int:
        gemm, kernel = self.gemm, self.kernel
        panels = ceil_div(gemm.k, kernel.tile_k)
        slices = kernel.split_k if isinstance(kernel.split_k, int) else 1
        by_panel = PARTIAL_SUMS in kernel.separate or isinstance(self.schedule, SingleCoreSplitK)
        pieces = panels if by_panel else slices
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

    def spelt_out(self) -> "GemmCase":
        # CANN's operator chooses its own order, which a case cannot state.
        return self if self.operator else super().spelt_out()

    def recipe(self) -> "GemmCase":
        return self.with_schedule(NGroup()).spelt_out()

    def candidates(self, wanted: Schedules) -> list["GemmCase"]:
        return list(
            map(self.with_schedule, list_schedules(orders_beside(self.schedule, wanted), self.grid).values())
        )

    def resources(self) -> list[str]:
        return [f"macs_{self.gemm.cube_dtype}"]

    def order_key(self) -> object:
        return self.gemm, self.kernel, self.on(self.soc).plan.digest()

    def identity(self) -> Any:
        # A user's function may be edited and keep its name.
        order = self.on(self.soc).plan.digest().hex() if isinstance(self.schedule, Custom) else None
        # Stages that are not set are left out, so that stored runs keep their names.
        kernel = {
            key: value for key, value in self.kernel.to_dict().items() if value or key not in OWN_STAGES
        }
        return [self.gemm.to_dict(), kernel, str(self.schedule), order]

    def history(self, start: str) -> History:
        """Return the history as the cube finds it, which is after any work of the vector cores."""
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
            adds_up = self.plan.slices > 1 or (self.plan.cuts_k and WORKSPACE in tensors_of_plan(self.plan))
            in_program = self.soc.times_vectors and (self.kernel.epilogue_passes or adds_up)
            cores = self.plan.block_dim * self.soc.vectors_per_core if in_program else 0
            return VectorWork(fused_passes(self.plan, self.soc), cores=cores)
        overflows = sum(distinct_bytes(self.gemm).values()) > self.usable_l2_bytes
        return VectorWork(self.operator.passes, History().fresh if overflows else self._history(start).fresh)

    def lower(self) -> list[Launch]:
        """Describe the GEMM as one launch of a sequence. A GEMM that runs alone needs only `launches`."""
        (program,) = self.launches("cold").measured
        inputs, weights = (
            tuple(OPERANDS[operand] for operand in operands_of(frozenset(side))) for side in "ab"
        )
        sizes = {"A": distinct_bytes(self.plan.gemm)["A"], "B": program.addresses[C] - program.addresses[B]}
        sources = [step.source.upper() for step in self.operator.passes] if self.operator else []
        converted = {
            name: size for name, size in sizes.items() if name in sources and size < self.soc.l2_size_bytes
        }
        return [
            Launch(program, self.plan, inputs=inputs, weights=weights, output="C", converted_bytes=converted)
        ]

    def launches(self, start: str) -> ProgramsToRun:
        """Return the GEMM's Programs for this start.

        Other kinds lower themselves once and are then moved. A GEMM is instead lowered straight to its
        addresses in each round, by program/lowering.py, which is quicker.
        """
        plan, passes = split_off_passes(self.plan)
        rounds = rounds_of_gemms([plan], self.soc, self.history(start))
        if not self.kernel.is_plain:
            programs = with_passes([program for (program,) in rounds], self.plan, plan.gemm, passes, self.soc)
            rounds = [[program] for program in programs]
        return ProgramsToRun.of(rounds, [plan], start, self.soc)

    def why_not_block_cache(self, program: Program) -> str:
        if not self.kernel.is_plain:
            return super().why_not_block_cache(program)
        return why_line_cache_is_needed(program, self.soc, self.plan.whole_tiles)

    def traffic_bound_bytes(self, start: str) -> int:
        return gemm_bound_bytes(self.gemm, self.plan, self.soc, self.history(start), self.usable_l2_bytes)

    def listing(self) -> TileOrder:
        """Return the order of the tiles, which need not fit the chip's buffers."""
        if self.operator:
            return TileOrder(self.operator.plan, self.soc)
        return TileOrder(make_plan(self.gemm, self.kernel, self.soc, self.schedule), self.soc)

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
        kernel = self.framework.title if self.kernel.framework else f"the kernel named {self.kernel.name}"
        return f"{self.kernel.written.file if self.kernel.written else kernel}, with {self.gemm.layouts}"

    def describe(self) -> Description:
        return Description(
            operands=dict.fromkeys(OPERANDS) | distinct_bytes(self.gemm),
            launches=1 + len(split_off_passes(self.plan)[1]),
            schedule=str(self.plan.schedule),
            tile=self.plan.kernel.tile,
            tiles=self.plan.tiles,
            flops=self.gemm.flops,
            padded_flops=self._padded_flops(),
            measured_as=self._measured_as,
            dtype=self.gemm.dtype,
        )

    @property
    def _measured_as(self) -> str:
        if not self.kernel.chosen_by:
            return "gemm"
        return "cann-plain" if self.gemm.b_bits >= 16 and not self.gemm.group_rows else "cann-other"

    def _padded_flops(self) -> int:
        """Return what the cube executes: each side of an edge tile is rounded up to its fractal."""
        items, gemm, edge = self.plan.items, self.gemm, self.soc.cube_edge
        panels, rest = divmod(items.k_end - items.k_begin, self.plan.kernel.tile_k)
        panel = padded_depth(self.plan.kernel.tile_k, gemm.input_bits, edge)
        depth = panels * panel + padded_depth(rest, gemm.input_bits, edge)
        area = align(items.row_end - items.row_begin, edge) * align(items.col_end - items.col_begin, edge)
        return 2 * gemm.weights * int((area.astype(float) * depth).sum())


def rounds_of_gemms(plans: Sequence[Plan], soc: Soc, history: History) -> list[Round]:
    """Return every round of these GEMMs, with their tensors end to end. Each one's C is the next one's A."""
    first = _lower_round(plans, soc, 0, None, history)
    return history.rounds(first, lambda address: _lower_round(plans, soc, address, first, history))


def _lower_round(
    plans: Sequence[Plan], soc: Soc, address: int, first: Round | None, history: History
) -> Round:
    """Lower one round from this address. Tensors that are not fresh stay where the `first` round had them."""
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
