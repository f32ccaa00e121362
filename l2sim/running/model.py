"""How a Workload is simulated: by which engine, with which model of L2, from which starting state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from l2sim.base.errors import InputError
from l2sim.base.settings.values import choice
from l2sim.engines.costs import Floats
from l2sim.engines.tally import Tally
from l2sim.hardware.replacement import BELADY
from l2sim.program.program import Program
from l2sim.program.sharing import why_line_is_needed
from l2sim.running.progress import Progress
from l2sim.running.results import (
    Result,
    Totals,
    result_from,
    result_of_layers,
    time_of,
    totals_from,
    totals_of,
    with_time,
)
from l2sim.workloads.attention import AttentionCase
from l2sim.workloads.chain import ChainCase
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.layers import LayersCase
from l2sim.workloads.starts import START, History
from l2sim.workloads.streams import StreamCase
from l2sim.workloads.workload import Workload, analytic_limits

if TYPE_CHECKING:
    from l2sim.engines.analytic.model import WalkResult

EVENT_ENGINE = choice("event", "simpy")
ENGINE = choice("analytic", "event", "simpy")
CACHE = choice("line", "block")
MAX_SETS_SWAY = 0.02  # of the hit rate, beyond which the block cache hands over
_BYTES_PER_L2_LINE = 400  # of host memory, at worst: when every line comes by a transfer of its own


@dataclass(frozen=True)
class Model:
    """The engines are imported where they are used, because loading Numba takes a second."""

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
        """Raises InputError if the chip cannot run the case, or this engine cannot model it."""
        if self.is_analytic:
            from l2sim.running import analytic_report as report

            tally = report.tally_of(walk := self.walk(case))
            how = {
                "engine": self.engine,
                "cache": None,
                "explanation": report.explain(walk, tally, self.start),
            }
            return result_from(tally, case, self.start, analytic_limits(case.soc), **how)
        earlier, measured, plans = case.launches(self.start)
        if self.cache == "block" and (reason := self._why_block_fails(case, measured)):
            notes = [f"The line cache was used in place of the block cache, because {reason}."]
            model = replace(self, cache="line")
        else:
            notes, model = [], self
        model = model._for_the_policy(case, notes)
        tallies = model.tallies(case, [*earlier, *measured], progress)[len(earlier) :]
        if isinstance(case, LayersCase):
            tallies = [tally for tally, plan in zip(tallies, plans, strict=True) if plan is not None]
            return result_of_layers(tallies, case, notes, engine=model.engine, cache=model.cache)
        result = model._result(sum(tallies[1:], tallies[0]), case, notes)
        if isinstance(case, ChainCase) and len(tallies) > 1:
            # Each link's vector work overlaps only that link's multiplies.
            links = zip(tallies, case.links, strict=True)
            return with_time(result, sum(time_of(tally.ticks, link, self.start) for tally, link in links))
        return result

    def run_links(self, chain: ChainCase, progress: Progress | None = None) -> list[Result]:
        """A Result for each link, from one run of the whole chain on an event engine."""
        earlier, measured, _ = chain.launches(self.start)
        model = self._for_the_policy(chain, notes := list[str]())
        tallies = model.tallies(chain, [*earlier, *measured], progress)[len(earlier) :]
        return [model._result(tally, replace(chain, focus=link), notes) for link, tally in enumerate(tallies)]

    def totals(self, case: Workload, progress: Progress | None = None) -> Totals:
        """As `run`. The whole Result would nearly double the cost of an analytic run."""
        if not self.is_analytic:
            return totals_of(self.run(case, progress))
        from l2sim.running import analytic_report as report

        if isinstance(case, GemmCase) and (case.operator or case.kernel.split_k != 1):
            return totals_of(self.run(case))
        walk = self.walk(case)
        return totals_from(
            report.tally_of(walk), case, self.start, walk.case.gemm.flops, str(walk.case.plan.schedule)
        )

    def estimate_us(self, case: Workload) -> float:
        """The analytic engine's time alone. It is quickest if cases of one GEMM and kernel adjoin."""
        return time_of(self.walk(case).ticks, case, self.start)

    def walk(self, case: Workload, capacities: Floats | None = None) -> "WalkResult":
        """The analytic engine's raw outcome. It counts the misses of L2s of `capacities` lines on the way."""
        from l2sim.engines.analytic import model

        if not isinstance(case, GemmCase):
            raise InputError("engine is analytic, which models only single GEMMs, not attention; give event")
        if not case.kernel.is_plain:
            raise InputError(
                "engine is analytic, which lacks separate, row_copies, offsets and epilogue_passes; "
                "give event"
            )
        return model.predict(case, self.start, capacities)

    def tallies(
        self, case: Workload, programs: Sequence[Program], progress: Progress | None = None
    ) -> list[Tally]:
        """The event engine's raw counts, for these Programs one after another on the case's chip."""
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
        """A generous estimate of the host memory that one run takes."""
        history = History.of(self.start)
        copies = 1 + history.launches if history.fresh else 1
        lines = 0 if self.is_analytic else case.soc.l2_size_bytes // case.soc.line_size_bytes
        return case.program_bytes * copies + lines * _BYTES_PER_L2_LINE

    def sets_decide(self, case: GemmCase) -> bool:
        """Whether the hit rate turns on which sets the lines fall in, which only the line cache follows."""
        from l2sim.running.analytic_report import sets_sway

        return case.soc.l2_index == "modulo" and sets_sway(case, self.start) > MAX_SETS_SWAY

    def _for_the_policy(self, case: Workload, notes: list[str]) -> "Model":
        """With the engine that can run the chip's replacement policy. It adds to `notes`."""
        from l2sim.engines.machine import why_simpy_is_needed

        if case.soc.l2_replacement == BELADY:
            notes.append(
                "These are the fewest misses for the order of accesses that LRU gives. No chip can do this."
            )
        if self.engine == "event" and (reason := why_simpy_is_needed(case.soc, case.ways)):
            notes.append(f"The SimPy engine was used, which is far slower, because {reason}.")
            return replace(self, engine="simpy")
        return self

    def _why_block_fails(self, case: Workload, programs: list[Program]) -> str:
        if isinstance(case, StreamCase | AttentionCase) and case.soc.l2_index == "hashed":
            return why_line_is_needed(programs[-1], case.soc, tiled=False)
        if isinstance(case, AttentionCase):
            return "conflicts in the sets may decide what hits"
        if not isinstance(case, GemmCase) or not case.kernel.is_plain:
            return "that models only attention, or a single GEMM with a plain kernel"
        if reason := why_line_is_needed(programs[-1], case.soc, case.plan.whole_tiles):
            return reason
        return "conflicts in the sets decide what hits" if self.sets_decide(case) else ""

    def _result(self, tally: Tally, case: Workload, notes: list[str]) -> Result:
        return result_from(tally, case, self.start, notes, engine=self.engine, cache=self.cache)
