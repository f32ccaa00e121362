"""Sets up every search. This is the only module that decides a search's engine, chips, goal and effort.

The effort depends on the size of the problem and never on a clock, so that the answers repeat.

Event runs are slow if the problem is large, or if the block cache cannot model it. A search then has few
spare runs, so its contenders and its boards stay analytic, and fewer near ties are checked. Above a limit of
cost the whole search stays analytic, and a note says so. A search of no more orders than there are finalists
is exempt from that limit. A kernel that the analytic engine cannot model is refused at that size.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from l2sim.base.errors import InputError
from l2sim.engines.machine import most_lines
from l2sim.hardware import DEFAULT, Soc
from l2sim.problems import ceil_div
from l2sim.problems.kernel import PLAIN
from l2sim.program.sharing import why_line_cache_falls_short, why_line_cache_is_needed
from l2sim.running import Model, Runner
from l2sim.search.tuning.chips import Chips
from l2sim.search.tuning.goals import C, ClearWin, Fastest, simplicity
from l2sim.search.tuning.neighbours import steadiest
from l2sim.search.tuning.search import Effort, Listed, Search, fast_model_for
from l2sim.search.tuning.tile_limits import copies_of, panel_count
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.workload import Tunable, Workload, analytic_limits

# This is for `tune` on a GEMM, and for tiles. The baseline takes one of the places in each count.
_THOROUGH = Effort(finalists=8, contenders=24, on_boards=4)
_BRIEF = Effort(finalists=3)  # This is for retuning at each point of a study, and for work that is no GEMM.
_FOR_TILINGS = Effort(finalists=4, skips_failures=True)  # This is for the tiles of work that is no GEMM.
_FOR_A_STEP_OF_M = Effort(finalists=4, skips_failures=True)  # This is for dispatch tables.
_FOR_A_FAULT = Effort(finalists=5, skips_failures=True)  # This is for `advise`.

# The cost of a run of the event engine is counted in panels. A panel is one load of A and one of B.
MAX_ORDER_COST = 2**22  # Above this cost of one launch, a search of many orders stays analytic.
_MAX_TILE_PANELS = 2**21  # Above this, a search of tiles or of a range of M does.
_SPARE_ORDER_COST, _SPARE_TILE_COST = 2**24, 2**23  # These pay for `Effort.spare_runs`.
_MAX_SPARE_RUNS = 128
_SHARED_LINES_FACTOR = 32  # A run is this much dearer if panels share lines, which rules out the block cache.
_LINES_PER_PANEL = 16  # Fetching this many lines costs as much as one panel.
_GENERAL_LINES_PER_PANEL = 2  # The general cache is dearer, and pays for hits too.


def search_orders(
    runner: Runner,
    model: Model,
    baseline: C,
    cases: Sequence[C],
    wanted: Schedules = None,
    chips: Chips | None = None,
) -> tuple[Search[C], C]:
    """Look among `cases` for a clear win over the baseline. Return the finished search and its answer.

    `wanted` is the argument from which the cases were listed. `chips` are by default the plausible boards.
    """
    model, chips = _model_for(baseline, model), chips or Chips.plausible(baseline.soc)
    goal, effort, notes = ClearWin(), _BRIEF, []
    if gemm_case := baseline.lone_gemm:
        cost, spare_runs = (0, 0) if model.is_analytic else _cost_and_spare_runs(gemm_case)
        if len(cases) > _THOROUGH.finalists and cost > MAX_ORDER_COST:
            model, spare_runs = _analytic_instead(model, gemm_case), 0
            notes.append(
                "All times are the analytic engine's estimates, because the event engine would take "
                f"minutes on this search. To simulate up to {_THOROUGH.finalists} orders in full, name each "
                "with --schedules."
            )
        effort = _THOROUGH._replace(spare_runs=spare_runs, shows_all=True)
        # The safe capacity steers a tie away from the cliff, even if no plausible board has it.
        goal = ClearWin(steadiest(gemm_case, [chips.by_name[name] for name in chips.capacity_assumptions]))
    else:
        # Other work has no analytic engine, so screening it on a second chip would double the search.
        chips = chips._replace(screening_chips=[DEFAULT])
    search = Search(runner, model, baseline, chips, goal, effort)
    search.notes += notes
    space = Listed([*cases, baseline], screening_model(baseline, model), wanted)
    return search, search.best(space) or baseline


def search_fastest(runner: Runner, model: Model, baseline: C, wanted: Schedules) -> tuple[Search[C], C]:
    """Look briefly for the fastest order on the one chip. Return the finished search and its answer."""
    model = _model_for(baseline, model)
    search = Search(runner, model, baseline, Chips.only(baseline.soc), Fastest(), _BRIEF)
    screen = screening_model(baseline, replace(model, cache="block") if baseline.lone_gemm else model)
    return search, search.best(Listed(baseline.candidates(wanted), screen, wanted)) or baseline


def set_up_for_tiles(
    runner: Runner, model: Model, baseline: GemmCase, chips: Chips | None = None
) -> Search[GemmCase]:
    """Set up the search through which a Climb goes. `chips` are by default the plausible boards."""
    affordable = _affordable_model(model, baseline)
    effort = _THOROUGH._replace(spare_runs=_SPARE_TILE_COST // tile_run_cost(baseline), skips_failures=True)
    search = Search(runner, affordable, baseline, chips or Chips.plausible(baseline.soc), ClearWin(), effort)
    if affordable != model:
        search.notes.append(
            "All times are the analytic engine's estimates, because one launch loads over "
            f"{_MAX_TILE_PANELS:,} panels, which is too many for the event engine to search."
        )
    return search


def set_up_for_tilings(runner: Runner, model: Model, baseline: Tunable) -> Search[Tunable]:
    """Set up the search of the tiles that other work lists. Of those that tie, the fewest changes win."""

    def changes(case: Tunable, _: Tunable) -> object:
        count = sum(value != baseline.tile_settings.get(key) for key, value in case.tile_settings.items())
        return count + (case.schedule != baseline.schedule), simplicity(case, baseline)

    chips = Chips.plausible(baseline.soc)._replace(screening_chips=[DEFAULT])
    return Search(runner, _model_for(baseline, model), baseline, chips, ClearWin(changes), _FOR_TILINGS)


def set_up_for_shortlist(runner: Runner, model: Model, soc: Soc, top_k: int) -> Search[Tunable]:
    """Set up the search among an autotuner's configs, which has no baseline."""
    return Search(runner, model, None, Chips.plausible(soc), Fastest(), Effort(top_k, skips_failures=True))


def set_up_for_table(model: Model, baseline: GemmCase, chips: Chips) -> Search[GemmCase]:
    """Set up the search at one M of a dispatch table. It uses the block cache wherever that comes close."""
    model = fast_model_for(baseline, _affordable_model(model, baseline), exact_lines=0)
    return Search(Runner(), model, baseline, chips, ClearWin(), _FOR_A_STEP_OF_M)


def set_up_for_fixes(
    runner: Runner, model: Model, faulty: GemmCase, length_of: Callable[[GemmCase], int]
) -> Search[GemmCase]:
    """Set up the search among the fixes of one fault. Of the fixes that tie, the shortest to type wins."""
    goal = ClearWin(lambda fix, _: length_of(fix))
    return Search(runner, model, None, Chips.only(faulty.soc), goal, _FOR_A_FAULT)


def screening_model(case: Workload, model: Model) -> Model:
    """Return the model that runs every candidate: the analytic engine, unless it lacks what matters here."""
    if not (gemm_case := case.lone_gemm):
        return model
    needs_events = not model.is_analytic and (analytic_limits(case.soc) or not gemm_case.kernel.is_plain)
    return replace(model, engine="event" if needs_events else "analytic")


def _model_for(case: Tunable, model: Model) -> Model:
    """Return the user's model for a GEMM. Other work needs an event engine, and has a cache that suits it."""
    if case.lone_gemm:
        return model
    return replace(model, engine="event" if model.is_analytic else model.engine, cache=case.search_cache)


def _affordable_model(model: Model, baseline: GemmCase) -> Model:
    """Return the model, or the analytic engine if a launch is too large for a search of many kernels."""
    if model.is_analytic or panel_count(baseline.gemm, baseline.kernel) <= _MAX_TILE_PANELS:
        return model
    return _analytic_instead(model, baseline)


def _analytic_instead(model: Model, baseline: GemmCase) -> Model:
    if not baseline.kernel.is_plain:
        raise InputError(
            "this search is too large for the event engine, and the analytic engine does not model "
            "kernel.separate, row_copies, offsets or epilogue_passes; leave them out, or name a tile and "
            f"up to {_THOROUGH.finalists} schedules"
        )
    return replace(model, engine="analytic")


def _cost_and_spare_runs(baseline: GemmCase) -> tuple[int, int]:
    """Return the cost of one event run of the baseline, and how many more a search of orders can afford."""
    case, soc = baseline.on(baseline.soc), baseline.soc
    program, items = case.launches("cold").measured[0], case.plan.items
    cost = int(ceil_div(items.k_end - items.k_begin, case.kernel.tile_k).sum())
    if why_line_cache_falls_short(soc):
        cost += int(sum(most_lines(phase, soc) for phase in program.phases)) // _GENERAL_LINES_PER_PANEL
    else:
        fetched_bytes = Model("analytic").totals(case.with_kernel(**PLAIN)).memory_read_bytes
        cost += fetched_bytes // soc.line_size_bytes // _LINES_PER_PANEL
    factor = _SHARED_LINES_FACTOR if why_line_cache_is_needed(program, soc, case.plan.whole_tiles) else 1
    return cost, max(_THOROUGH.finalists, min(_SPARE_ORDER_COST // cost // factor, _MAX_SPARE_RUNS))


def tile_run_cost(case: GemmCase) -> int:
    """Return roughly the cost of one event run in a search of tiles, without lowering the case."""
    soc, copies = case.soc, copies_of(case.gemm, case.kernel, case.soc)
    strided = [copies[name] for name in "ab" if copies[name].strided]
    shares_lines = (
        any(copy.pitch_bytes % soc.line_size_bytes for copy in strided)
        or (soc.sectors_per_line > 1 and any(copy.row_bytes % soc.line_size_bytes for copy in strided))
        or why_line_cache_falls_short(soc)
    )
    return max(1, panel_count(case.gemm, case.kernel)) * (_SHARED_LINES_FACTOR if shares_lines else 1)
