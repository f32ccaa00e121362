"""`Model`: how one case is simulated, and the path from a case to its Result.

    case.launches(start)    gives Programs, which are lists of transfers and compute steps
    Model.tallies           runs them on an event engine, and gives the raw counts of each launch
    result_of_launches               turns those counts into a time and the other figures of a Result

The analytic engine takes the place of the first two steps: it walks over a GEMM's Plan in closed form.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from l2sim.base.errors import InputError
from l2sim.base.settings.values import choice
from l2sim.engines.costs import Floats
from l2sim.engines.tally import Tally
from l2sim.hardware.replacement import BELADY
from l2sim.program.program import Program
from l2sim.running.figures import result_of_launches, result_of_tally, time_of, totals_from
from l2sim.running.progress import Progress
from l2sim.running.results import Result, Totals, totals_of
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.placement import Untimed
from l2sim.workloads.starts import START, History
from l2sim.workloads.workload import Workload, analytic_limits

if TYPE_CHECKING:
    from l2sim.engines.analytic.model import WalkResult

EVENT_ENGINE = choice("event", "simpy")
ENGINE = choice("analytic", "event", "simpy")
CACHE = choice("line", "block")
MAX_HIT_RATE_SPREAD = 0.02  # of the hit rate, beyond which the block cache hands over
_BYTES_PER_L2_LINE = 400  # of host memory, at worst: when every line comes by a transfer of its own


@dataclass(frozen=True)
class Model:
    """The engine, the model of L2, and what L2 holds at the start.

    The engines are imported where they are used, because loading Numba takes a second.
    """

    engine: str = "event"
    cache: str = "line"
    start: str = "cold"

    def __post_init__(self) -> None:
        for name, kind in (("engine", ENGINE), ("cache", CACHE), ("start", START)):
            object.__setattr__(self, name, kind.parse(name, getattr(self, name)))

    @property
    def is_analytic(self) -> bool:
        return self.engine == "analytic"

    def run(self, case: Workload, progress: Progress | None = None) -> Result:
        """Simulate the case. Raises InputError if the chip cannot run it, or this engine cannot model it."""
        if self.is_analytic:
            from l2sim.running import analytic_report as report

            tally = report.tally_of(walk := self.walk(case))
            how = {
                "engine": self.engine,
                "cache": None,
                "explanation": report.explain(walk, tally, self.start),
            }
            return result_of_tally(tally, case, self.start, analytic_limits(case.soc), **how)
        tallies, model, notes = self._replay(case, progress)
        return result_of_launches(tallies, case, self.start, notes, engine=model.engine, cache=model.cache)

    def run_links(self, links: Sequence[Workload], progress: Progress | None = None) -> list[Result]:
        """Return a Result for each link of a chain, from one run of the whole chain on an event engine."""
        tallies, model, notes = self._replay(links[0].whole, progress)
        return [
            result_of_tally(tally, link, self.start, notes, engine=model.engine, cache=model.cache)
            for link, tally in zip(links, tallies, strict=True)
        ]

    def totals(self, case: Workload, progress: Progress | None = None) -> Totals:
        """Return only the main figures of `run`.

        A whole Result would nearly double an analytic run's cost.
        """
        if not self.is_analytic:
            return totals_of(self.run(case, progress))
        from l2sim.running import analytic_report as report

        gemm = _for_analytic_engine(case)
        if gemm.operator or gemm.kernel.split_k != 1:
            return totals_of(self.run(case))
        tally = report.tally_of(self.walk(case))
        return totals_from(tally, case, self.start, gemm.gemm.flops, str(gemm.plan.schedule))

    def estimate_us(self, case: Workload) -> float:
        """Return the analytic engine's time alone. It is quickest if cases of one GEMM and kernel adjoin."""
        return time_of(self.walk(case).ticks, case, self.start)

    def walk(self, case: Workload, capacities: Floats | None = None) -> "WalkResult":
        """Return the analytic engine's raw outcome.

        It also counts the misses in L2s of `capacities` lines.
        """
        from l2sim.engines.analytic import model

        return model.predict(_for_analytic_engine(case), self.start, capacities)

    def tallies(
        self, case: Workload, programs: Sequence[Program], progress: Progress | None = None
    ) -> list[Tally]:
        """Return the event engine's raw counts, for these Programs one after another on the case's chip."""
        from l2sim.engines.choosing import machine_for

        total, done = sum(program.transfer_count for program in programs), 0

        def on_progress(served: int) -> None:
            nonlocal done
            done += served
            if progress:
                progress(done, total)

        machine = machine_for(case.soc)(case.soc, programs, self.engine, self.cache, case.ways, on_progress)
        return [machine.launch(program) for program in programs]

    def memory_bytes(self, case: Workload) -> int:
        """Return a generous estimate of the host memory that one run takes."""
        history = History.of(self.start)
        copies = 1 + history.launches if history.fresh else 1
        lines = 0 if self.is_analytic else case.soc.l2_size_bytes // case.soc.line_size_bytes
        return case.program_bytes * copies + lines * _BYTES_PER_L2_LINE

    def sets_decide(self, case: GemmCase) -> bool:
        """Return whether the hit rate turns on the sets in which lines fall.

        Only the line cache follows those.
        """
        from l2sim.running.analytic_report import hit_rate_spread

        return case.soc.l2_index == "modulo" and hit_rate_spread(case, self.start) > MAX_HIT_RATE_SPREAD

    def _replay(self, case: Workload, progress: Progress | None) -> tuple[list[Tally], "Model", list[str]]:
        """Run the case on an event engine.

        Return the counts of each timed launch, the Model that really ran, and notes on why that is another.
        """
        earlier, measured, _ = case.launches(self.start)
        model, notes = self._able_to_run(case, measured[-1])
        tallies = zip(
            model.tallies(case, [*earlier, *measured], progress)[len(earlier) :], measured, strict=True
        )
        return [tally for tally, program in tallies if not isinstance(program, Untimed)], model, notes

    def _able_to_run(self, case: Workload, program: Program) -> tuple["Model", list[str]]:
        """Return this Model, with a slower cache or engine if the case needs one, and notes that say so."""
        from l2sim.engines.machine import why_simpy_is_needed

        model, notes = self, []
        if self.cache == "block":
            reason = case.why_not_block_cache(program)
            if not reason and case.lone_gemm and self.sets_decide(case.lone_gemm):
                reason = "the hit rate depends on which sets of L2 the lines fall in"
            if reason:
                notes.append(f"The line cache was used in place of the block cache, because {reason}.")
                model = replace(model, cache="line")
        if case.soc.l2_replacement == BELADY:
            notes.append(
                "Belady's policy needs to know future accesses, so no chip can use it. These are the "
                "fewest misses possible if the cores make their accesses in the same order as under LRU."
            )
        if self.engine == "event" and (reason := why_simpy_is_needed(case.soc, case.ways)):
            notes.append(f"The SimPy engine was used, which is far slower, because {reason}.")
            model = replace(model, engine="simpy")
        return model, notes


def _for_analytic_engine(case: Workload) -> GemmCase:
    """Return the case as a GEMM, or raise InputError if the analytic engine cannot model it."""
    if case.lone_gemm is None:
        raise InputError(
            "engine is analytic, which models only single GEMMs, not attention or other work; use the "
            "event engine"
        )
    if not case.lone_gemm.kernel.is_plain:
        raise InputError(
            "engine is analytic, which does not model kernel.separate, row_copies, offsets or "
            "epilogue_passes; use the event engine"
        )
    return case.lone_gemm
