"""`tune`: the search over the schedules of one GEMM and kernel, and what it reports beside its answer."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace

from l2sim.cases.gemm import GemmCase
from l2sim.engines.machine import most_lines
from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware import DEFAULT, DEFAULT_SOC, SocLike, chip_for, open_assumptions
from l2sim.program.program import Phase
from l2sim.program.sharing import why_line_cache_falls_short, why_line_is_needed
from l2sim.results import Result
from l2sim.running import Model, Progress, Runner, open_runner, part_of
from l2sim.schedules.bands import NGroup, RowMajor
from l2sim.schedules.families import FAMILIES, ScheduleLike, as_schedule, by_name
from l2sim.schedules.recipe import swizzle_warnings
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.schedules.spmd import Spmd
from l2sim.settings.values import TEXT, as_list, several
from l2sim.tuning.goals import Fastest, Safest
from l2sim.tuning.ranking import TIE, Candidate, Ranking
from l2sim.tuning.search import HOPELESS_LOSS, SCREENED, Effort, Listed, Search, quick_model, screening_model
from l2sim.workload import Gemm, ceil_div
from l2sim.workload.kernel import DEFAULT_KERNEL, PLAIN, KernelLike

THOROUGH = Effort(finalists=8, contenders=24)
BRIEF = Effort(finalists=3)
MAX_SPARE_RUNS = 128
MAX_SETTLED_COST = 2**22
MAX_CANDIDATES = 10_000
SHARED_LINES_COST = 32  # how much dearer a run counts if its panels share lines, which the block cache lacks
_LINES_PER_PANEL = 16
_GENERAL_LINES_PER_PANEL = 2  # the general cache pays for hits too
_SPARE_COST = 2**24
_MAX_EXACT_USUAL_LINES = 2**23
_ANALYTIC_MARGIN = 0.02
_CLIFF_TRAFFIC = 2
_CLIFF_REACH = 3

Schedules = ScheduleLike | Sequence[ScheduleLike]


def tune(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedules: Schedules = NGroup.family,
    *,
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
    """Find the schedule that is good whichever of the open assumptions about the chip is true.

    `schedules` is "all", or lists families (each is searched over its parameters), whole schedules and
    functions. `engine` and `cache` give the finalists' results. With "analytic", no event engine runs.
    Finished runs go to `checkpoint`, from which the same call resumes. They are made on `workers` of the
    host's cores (all, by default), on the Dask scheduler at `cluster`, or on any `executor`.
    """
    model, chip = Model(engine, cache, start), chip_for(soc, l2_capacity, assume)
    own = GemmCase.of(gemm, chip, NGroup(), kernel)
    recipe = own.with_schedule(own.plan.schedule)
    cases = [recipe.with_schedule(schedule) for schedule in list_schedules(schedules, own.grid).values()]
    with open_runner(workers, checkpoint, cluster, executor) as runner:
        return _rank(runner, recipe, cases, model, progress)


def _rank(
    runner: Runner, recipe: GemmCase, cases: list[GemmCase], model: Model, progress: Progress | None
) -> Ranking:
    search, best, notes = search_list(runner, recipe, cases, model, part_of(progress, 0, 0.85))
    _check_rivals(search, best, part_of(progress, 0.85, 0.95))

    usual = [recipe.with_schedule(schedule) for schedule in (RowMajor(), Spmd())]
    row_major, spmd = _usual_results(search, usual, part_of(progress, 0.95, 0.97))
    # These runs are made together, so that the workers share them.
    cliffs = _Cliff.all_of(search, screening_model(recipe, search.model))
    nearby = [run for cliff in cliffs for run in cliff.first_runs]
    search.results(nearby, search.model, part_of(progress, 0.97, 1))
    candidates = {
        case: Candidate.of(case, score.times_us, search.result(case), case in search.finalists)
        for case, score in search.scores.items()
    }
    return Ranking(
        recommended=candidates[best],
        recipe=candidates[recipe],
        candidates=tuple(sorted(candidates.values(), key=lambda candidate: candidate.time_us)),
        baselines={"row-major": row_major, "spmd": spmd},
        cliffs={cliff.assumption: cliff.width() for cliff in cliffs},
        notes=(
            *candidates[best].result.notes,
            *swizzle_warnings(recipe.gemm, recipe.kernel, recipe.soc),
            *notes,
        ),
    )


def _usual_results(search: Search, cases: list[GemmCase], progress: Progress | None) -> list[Result]:
    """They are only for comparison, yet under the line cache row-major can take as long as the search."""
    models = {quick_model(case, search.model, _MAX_EXACT_USUAL_LINES) for case in cases}
    model = search.model if models == {search.model} else search.quick
    return search.results([(case, DEFAULT) for case in cases], model, progress)


def search_list(
    runner: Runner, baseline: GemmCase, cases: list[GemmCase], model: Model, progress: Progress | None
) -> tuple[Search, GemmCase, list[str]]:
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
    chips, quick = open_assumptions(baseline.soc), quick_model(baseline, model)
    search = Search(runner, model, chips, Safest(), effort, baseline, quick=quick)
    best = search.best(Listed([*cases, baseline], screening_model(baseline, model)), progress)
    return search, best or baseline, notes


def analytic_instead(model: Model, baseline: GemmCase) -> Model:
    if not baseline.kernel.is_plain:
        raise InputError(
            "this search is too large for the event engine, and the analytic one lacks kernel.separate, "
            f"row_copies and offsets; leave them out, or name a tile and up to {THOROUGH.finalists} schedules"
        )
    return replace(model, engine="analytic")


def retuned(
    own: GemmCase, families: Sequence[str], model: Model, progress: Progress | None
) -> tuple[GemmCase, Result]:
    """The fastest schedule on one chip. A study asks at every point, so this does far less than `tune`."""
    search = Search(Runner(), model, {DEFAULT: own.soc}, Fastest(), BRIEF, own)
    cases = [own.with_schedule(schedule) for schedule in list_schedules(families, own.grid).values()]
    best = search.best(Listed(cases, screening_model(own, replace(model, cache="block"))), progress) or own
    return best, search.result(best)


def _cost(case: GemmCase, phases: Sequence[Phase]) -> int:
    """What a launch costs the event engine: its panels, and as much again for every 16 lines fetched."""
    items = case.plan.items
    panels = int(ceil_div(items.k_end - items.k_begin, case.kernel.tile_k).sum())
    if why_line_cache_falls_short(case.soc):
        return panels + int(sum(most_lines(phase, case.soc) for phase in phases)) // _GENERAL_LINES_PER_PANEL
    fetched_bytes = Model("analytic").totals(case.with_kernel(**PLAIN)).memory_read_bytes
    return panels + fetched_bytes // case.soc.line_size_bytes // _LINES_PER_PANEL


def _check_rivals(search: Search, best: GemmCase, progress: Progress | None) -> None:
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
    search.score(
        rivals[: search.effort.spare_runs], [DEFAULT], replace(search.quick, engine="event"), progress
    )


class _Cliff:
    """The first width, past the one that reads least of B from memory, that reads twice as much."""

    def __init__(self, search: Search, widths: dict[int, GemmCase], assumption: str, screen: Model) -> None:
        self.assumption, self._search, self._widths = assumption, search, sorted(widths)
        self._runs = [(widths[width], assumption) for width in self._widths]
        traffic = [result.operands["B"] for result in search.results(self._runs, screen)]
        read_bytes = [b.memory_read_bytes for b in traffic]
        self._leanest = read_bytes.index(min(read_bytes))
        self._limit_bytes = _CLIFF_TRAFFIC * max(min(read_bytes), traffic[0].distinct_bytes or 0)
        over = (
            place for place in range(self._leanest, len(widths)) if read_bytes[place] >= self._limit_bytes
        )
        self._screened = next(over, None)

    @classmethod
    def all_of(cls, search: Search, screen: Model) -> list["_Cliff"]:
        """One for each screened assumption, if the search had several widths."""
        widths = {
            case.schedule.width or 0: case
            for case in search.scores
            if isinstance(case.schedule, NGroup) and case.schedule.zigzag
        }
        names = [name for name in search.chips if name in SCREENED]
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
        return result.operands["B"].memory_read_bytes >= self._limit_bytes


def list_schedules(wanted: Schedules, grid: Grid) -> dict[str, Schedule]:
    """By their text, with upstream's own choices spelt out."""
    entries: list[ScheduleLike] = []
    for entry in as_list(wanted):
        entries += (
            several(TEXT).parse("schedules", entry)
            if isinstance(entry, str) and ":" not in entry
            else [entry]
        )
    found: list[Schedule] = []
    for entry in entries:
        if entry == "all":
            every = (variant for family in FAMILIES.values() for variant in family.variants(grid))
            found += (variant for variant in every if _can_run(variant, grid))
        elif isinstance(entry, str) and ":" not in entry:
            found += type(as_schedule(entry)).variants(grid)
        else:
            found.append(as_schedule(entry))
        if len(found) > MAX_CANDIDATES:
            raise InputError(f"there are {len(found):,} schedules to try; the limit is {MAX_CANDIDATES:,}")
    if not found:
        raise InputError(f"schedules is empty; it must be all, or some of {', '.join(FAMILIES)}")
    # Groups of different heights each get their own choice, so theirs must stay open.
    keep_open = len(set(grid.gemm.group_rows) - {0}) > 1
    return by_name(schedule if keep_open else schedule.resolve(grid) for schedule in found)


def _can_run(schedule: Schedule, grid: Grid) -> bool:
    try:
        schedule.resolve(grid)
    except InputError:
        return False
    return not (schedule.queued and grid.kernel.resident)
