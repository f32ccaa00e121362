"""`tune`: the search over the schedules of one GEMM and kernel, and what it reports beside its answer."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, cast

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.engines.machine import most_lines
from l2sim.frameworks.cann.operators import count_launches
from l2sim.hardware import DEFAULT, DEFAULT_SOC, SocLike, chip_for
from l2sim.problems import ceil_div
from l2sim.problems.kernel import DEFAULT_KERNEL, PLAIN, Kernel, KernelLike, load_kernel
from l2sim.program.program import Phase
from l2sim.program.sharing import why_line_cache_falls_short, why_line_is_needed
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.running.results import Result
from l2sim.schedules.bands import NGroup, RowMajor, Triton
from l2sim.schedules.cautions import swizzle_warnings
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.spmd import Spmd
from l2sim.search.tuning.baseline import baseline_of, is_cann_itself, notes_on_copy, tunable
from l2sim.search.tuning.causes import cause_of
from l2sim.search.tuning.changes import other_gains
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.goals import ClearWin, Fastest, beats
from l2sim.search.tuning.headroom import order_floor_us
from l2sim.search.tuning.library import torch_matmul
from l2sim.search.tuning.neighbours import steadiest
from l2sim.search.tuning.ranking import TIE, Candidate, Ranking
from l2sim.search.tuning.search import (
    HOPELESS_LOSS,
    Chips,
    Effort,
    Listed,
    Search,
    quick_model,
    screening_model,
)
from l2sim.search.tuning.task_orders import fastest_order, rank_orders
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.kinds import case_for
from l2sim.workloads.tasks import TaskCase
from l2sim.workloads.workload import Problem, Workload

THOROUGH = Effort(finalists=8, contenders=24, on_boards=4)
BRIEF = Effort(finalists=3)
MAX_SETTLED_COST = 2**22  # in panels, of a launch whose finalists the event engine runs
MAX_SPARE_RUNS = 128
SHARED_LINES_COST = 32  # how much dearer a run counts if its panels share lines, which the block cache lacks
_LINES_PER_PANEL = 16
_GENERAL_LINES_PER_PANEL = 2  # the general cache pays for hits too
_SPARE_COST = 2**24
_MAX_EXACT_USUAL_LINES = 2**23
_ANALYTIC_MARGIN = 0.02
_CLIFF_TRAFFIC = 2
_CLIFF_REACH = 3


def tune(
    gemm: Problem,
    soc: SocLike = DEFAULT_SOC,
    schedules: Schedules = None,
    *,
    schedule: ScheduleLike | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    engine: str = "event",
    cache: str = "line",
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | Runner | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Ranking:
    """Find an order that clearly beats `schedule` over the chip's plausible boards, or say to keep that.

    `schedule` is what you have; without it, the default of the kernel's framework. The search covers the
    orders that the framework can build, unless `schedules` is "all", or lists families (each is searched
    over its parameters), whole schedules and functions.
    `engine` and `cache` give the finalists' results. With "analytic", no event engine runs.
    An Attention or a TiledKernel in place of the Gemm is always searched on an event engine.
    Finished runs go to `checkpoint`, from which the same call resumes. They are made on `workers` of the
    host's cores (all, by default), on the Dask scheduler at `cluster`, or on any `executor`.
    """
    model, chip = Model(engine, cache, start), chip_for(soc, l2_capacity, assume)
    case = case_for(gemm, chip, schedule, kernel)
    if not case.lone_gemm:
        case.candidates([])
        tasks = cast(TaskCase, case)
        with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
            return rank_orders(runner, tasks, schedules, model)
    given = load_kernel(kernel)
    problem = GemmCase.of(gemm, chip, None, given).gemm
    baseline = baseline_of(problem, chip, schedule, tunable(problem, chip, given))
    own = baseline_of(problem, chip, None, given) if is_cann_itself(given, schedule) else baseline
    cases = baseline.candidates(schedules)
    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        search, best, notes = search_list(runner, baseline, cases, model)
        return _rank(search, best, own, given, notes)


def _rank(
    search: Search[GemmCase], best: GemmCase, own: GemmCase, given: Kernel, notes: list[str]
) -> Ranking:
    _check_rivals(search, best)
    row_major, spmd = _usual_results(
        search, [best.with_schedule(schedule) for schedule in (RowMajor(), Spmd())]
    )
    # These runs are made together, so that the workers share them.
    cliffs = _Cliff.all_of(search, screening_model(best, search.model))
    nearby = [run for cliff in cliffs for run in cliff.first_runs]
    search.results(nearby, search.model)

    def candidate_of(case: GemmCase) -> Candidate:
        times_us, result = search.scores[case].times_us, search.result(case)
        return Candidate.of(case, times_us, result, case in search.finalists, flags_of(case, given))

    notes = [*swizzle_warnings(best.gemm, best.kernel, best.soc), *notes]
    recipe = baseline_of(best.gemm, best.soc, NGroup(), best.kernel)
    best, shown = settled_against(own, search, best), list(search.scores)
    return Ranking(
        **verdict(search, best, recipe, shown, candidate_of, given, notes),
        baselines={"row-major": row_major, "spmd": spmd},
        cliffs={cliff.assumption: cliff.width() for cliff in cliffs},
    )


def settled_against(own: GemmCase, search: Search[GemmCase], best: GemmCase) -> GemmCase:
    """Return the answer for a user who has `own`, which is what `simulate` runs with the same arguments.

    A search starts elsewhere if `own` is CANN's, which takes no choices, or if its tile would not build.
    """
    if own == search.baseline:
        return best
    search.measure_against(own, best)
    if not own.operator:
        return best
    # A copy of CANN's kernel would not quantise A, so it does less work and cannot be compared.
    is_comparable = count_launches(own.gemm, own.kernel) == 1
    return best if is_comparable and beats(search.on_boards[best], search.on_boards[own]) else own


def verdict(
    search: Search[GemmCase],
    best: GemmCase,
    recipe: GemmCase,
    shown: Sequence[GemmCase],
    candidate_of: Callable[[GemmCase], Candidate],
    given: Kernel,
    notes: Sequence[str],
) -> dict[str, Any]:
    """The fields that every Ranking has, from a finished search. Flags are relative to the kernel `given`."""
    baseline = search.baseline
    assert baseline
    search.report([best, baseline, recipe])
    candidates = {case: candidate_of(case) for case in dict.fromkeys([*shown, recipe])}
    answer, baseline_us = candidates[best], candidates[baseline].time_us

    # The floor is the analytic engine's, so an order that an event engine ran can come in just under it.
    orders_us = [candidates[case].time_us for case in shown if case.kernel == baseline.kernel]
    floor_us = min(order_floor_us(baseline, search.model.start), *orders_us)
    notes = [*notes, *notes_on_copy(given), best.framework.other_kernels(best.grid)]
    return {
        "recommended": answer,
        "baseline": candidates[baseline],
        "recipe": candidates[recipe],
        "candidates": tuple(sorted(map(candidates.__getitem__, shown), key=lambda own: own.time_us)),
        "board_gains": search.board_gains(best),
        "headroom": 1 - floor_us / baseline_us,
        "cause": cause_of(search, best),
        "other_gains": tuple(other_gains(search, best, given)),
        "gemm": baseline.gemm,
        "origin": baseline.origin,
        "torch_matmul": torch_matmul(baseline, search.model, search.runner),
        "notes": tuple(dict.fromkeys(filter(None, [*answer.result.notes, answer.why_not_buildable, *notes]))),
    }


def _usual_results(search: Search[GemmCase], cases: list[GemmCase]) -> list[Result]:
    """They are only for comparison, yet under the line cache row-major can take as long as the search."""
    models = {quick_model(case, search.model, _MAX_EXACT_USUAL_LINES) for case in cases}
    model = search.model if models == {search.model} else search.quick
    return search.results([(case, DEFAULT) for case in cases], model)


def search_list(
    runner: Runner, baseline: GemmCase, cases: list[GemmCase], model: Model, chips: Chips | None = None
) -> tuple[Search[GemmCase], GemmCase, list[str]]:
    """The finished search, its answer and its notes. The effort depends on no clock, so answers repeat."""
    notes, spare_runs = [], 0
    if not model.is_analytic:
        planned = baseline.on(baseline.soc)
        program = planned.launches("cold").measured[0]
        cost = _cost(planned, program.phases)
        if len(cases) > THOROUGH.finalists and cost > MAX_SETTLED_COST:
            model = analytic_instead(model, baseline)
            notes.append(
                "All times are the analytic engine's, because the event engine would take minutes over this "
                f"search. To have it settle up to {THOROUGH.finalists} schedules, name each with --schedules."
            )
        else:
            slow = why_line_is_needed(program, baseline.soc, planned.plan.whole_tiles)
            affordable = _SPARE_COST // cost // (SHARED_LINES_COST if slow else 1)
            spare_runs = max(THOROUGH.finalists, min(affordable, MAX_SPARE_RUNS))
    effort = THOROUGH._replace(spare_runs=spare_runs, reported=True)
    chips, quick = chips or Chips.plausible(baseline.soc), quick_model(baseline, model)
    # The safe capacity steers a tie away from the cliff, even if no plausible board has it.
    goal = ClearWin(steadiest(baseline, [chips.by_name[name] for name in chips.screened]))
    search = Search(runner, model, chips, goal, effort, baseline, quick=quick)
    best = search.best(Listed([*cases, baseline], screening_model(baseline, model)))
    return search, best or baseline, notes


def analytic_instead(model: Model, baseline: GemmCase) -> Model:
    if not baseline.kernel.is_plain:
        raise InputError(
            "this search is too large for the event engine, and the analytic one lacks kernel.separate, "
            "row_copies, offsets and epilogue_passes; leave them out, "
            f"or name a tile and up to {THOROUGH.finalists} schedules"
        )
    return replace(model, engine="analytic")


def retuned(
    case: Workload, families: Sequence[str] | None, model: Model, runner: Runner
) -> tuple[Workload, Result]:
    """The fastest schedule on one chip. A study asks at every point, so this does far less than `tune`."""
    if (own := case.lone_gemm) is None:
        return fastest_order(cast(TaskCase, case), families, model, runner)
    if own.kernel.chosen_by:
        return own, model.run(own)
    search = Search(runner, model, Chips.only(own.soc), Fastest(), BRIEF, own)
    space = Listed(own.candidates(families), screening_model(own, replace(model, cache="block")))
    best = search.best(space) or own
    return best, search.result(best)


def _cost(case: GemmCase, phases: Sequence[Phase]) -> int:
    """What a launch costs the event engine: its panels, and as much again for every 16 lines fetched."""
    items = case.plan.items
    panels = int(ceil_div(items.k_end - items.k_begin, case.kernel.tile_k).sum())
    if why_line_cache_falls_short(case.soc):
        return panels + int(sum(most_lines(phase, case.soc) for phase in phases)) // _GENERAL_LINES_PER_PANEL
    fetched_bytes = Model("analytic").totals(case.with_kernel(**PLAIN)).memory_read_bytes
    return panels + fetched_bytes // case.soc.line_size_bytes // _LINES_PER_PANEL


def _check_rivals(search: Search[GemmCase], best: GemmCase) -> None:
    """Simulate those that the analytic engine might wrongly show as tied with the answer, or as faster."""
    if search.model.is_analytic:
        return
    estimate_us = search.times([best], [DEFAULT], search.analytic)[best][DEFAULT]
    tied_us = max(search.finalists[best][DEFAULT], estimate_us) * (1 + TIE)
    times_us = {
        case: score.times_us[DEFAULT] for case, score in search.scores.items() if score.model.is_analytic
    }

    def might_tie(case: GemmCase) -> bool:
        behind = times_us[case] / tied_us - 1
        return behind <= _ANALYTIC_MARGIN or (
            behind <= HOPELESS_LOSS and search.model.sets_decide(case.on(case.soc))
        )

    # The furthest from a safe tie come first.
    rivals = sorted(filter(might_tie, times_us), key=lambda case: -abs(times_us[case] / estimate_us - 1))
    search.score(rivals[: search.effort.spare_runs], [DEFAULT], replace(search.quick, engine="event"))


class _Cliff:
    """The first width, past the one that fetches least of the banded operand, that fetches twice that."""

    def __init__(
        self, search: Search[GemmCase], widths: dict[int, GemmCase], assumption: str, screen: Model
    ) -> None:
        self.assumption, self._search, self._widths = assumption, search, sorted(widths)
        self._runs = [(widths[width], assumption) for width in self._widths]
        self._operand = "B" if isinstance(self._runs[0][0].schedule, NGroup) else "A"
        traffic = [result.operands[self._operand] for result in search.results(self._runs, screen)]
        read_bytes = [operand.memory_read_bytes for operand in traffic]
        self._leanest = read_bytes.index(min(read_bytes))
        self._limit_bytes = _CLIFF_TRAFFIC * max(min(read_bytes), traffic[0].distinct_bytes or 0)
        over = (
            place for place in range(self._leanest, len(widths)) if read_bytes[place] >= self._limit_bytes
        )
        self._screened = next(over, None)

    @classmethod
    def all_of(cls, search: Search[GemmCase], screen: Model) -> list["_Cliff"]:
        """One for each screened assumption, if there were several widths of n-group, or else of triton."""
        cases = [(case.schedule, case) for case in search.scores]
        widths = {
            order.width or 0: case for order, case in cases if isinstance(order, NGroup) and order.zigzag
        }
        if len(widths) < 2:
            widths = {order.width: case for order, case in cases if isinstance(order, Triton)}
        names = search.chips.screened
        return [cls(search, widths, name, screen) for name in names] if len(widths) > 1 else []

    @property
    def first_runs(self) -> list[tuple[GemmCase, str]]:
        """Those that `width` needs if the screen was right."""
        place = self._screened
        return [] if place is None else self._runs[max(place - 1, self._leanest + 1) : place + 1]

    def width(self) -> int | None:
        if (place := self._screened) is None:
            return None
        # Conflicts in the sets can move it by a width or two, which only the finalists' model sees.
        while place - 1 > self._leanest and self._overflows(place - 1):
            place -= 1
        nearby = range(place, min(place + _CLIFF_REACH, len(self._widths)))
        return self._widths[next(filter(self._overflows, nearby), place)] or None

    def _overflows(self, place: int) -> bool:
        (result,) = self._search.results([self._runs[place]], self._search.model)
        return result.operands[self._operand].memory_read_bytes >= self._limit_bytes
