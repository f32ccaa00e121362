"""`tune`: the analytic engine screens every schedule, and the event engine settles the best of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from l2sim.cases.chips import analytic_limits, chip_for
from l2sim.cases.gemm import GemmCase
from l2sim.engines.choice import why_line_is_needed
from l2sim.errors import InputError
from l2sim.hardware.assumptions import DEFAULT, open_assumptions
from l2sim.hardware.presets import DEFAULT_SOC, SocLike
from l2sim.program.lowering import lower
from l2sim.running.model import CACHE, ENGINE, START
from l2sim.running.model import Model as RunModel
from l2sim.running.progress import Progress, part_of
from l2sim.schedules.bands import NGroup, RowMajor
from l2sim.schedules.families import FAMILIES, ScheduleLike, as_schedule
from l2sim.schedules.recipe import swizzle_warnings
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.schedules.spmd import Spmd
from l2sim.settings.values import TEXT, as_list, several
from l2sim.tuning.judge import ANALYTIC, Judge, Model
from l2sim.tuning.parallel import run_all
from l2sim.tuning.ranking import TIE, Candidate, Ranking, recommend, shortlist, worst_losses
from l2sim.workload.arithmetic import ceil_div
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, KernelLike

CONTENDERS = 24
FINALISTS = 8
MAX_RIVALS = 128
MAX_SETTLED_EFFORT = 2**22
MAX_CANDIDATES = 10_000
SHARED_LINES_COST = 32  # how many times slower a run is if its panels share lines
_LINES_PER_PANEL = 16
_SPARE_EFFORT = 2**24
_SCREENED = (DEFAULT, "safe-capacity")
_ANALYTIC_MARGIN = 0.02
_HOPELESS_LOSS = 0.2
_CLIFF_TRAFFIC = 2
_CLIFF_REACH = 3


def tune(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedules: ScheduleLike | Sequence[ScheduleLike] = NGroup.family,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
    engine: str = "event",
    cache: str = "line",
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Ranking:
    """Find the schedule that is good whichever of the open assumptions about the chip is true.

    `schedules` is "all", or lists families (each is searched over its parameters), whole schedules and
    functions. `engine` and `cache` are the finalists'. With "analytic", no event engine runs at all.
    `workers` defaults to all of the host's cores.
    """
    model = Model(ENGINE.parse("engine", engine), CACHE.parse("cache", cache))
    chips = open_assumptions(chip_for(soc, l2_capacity, assume))
    recipe_plan = GemmCase.of(gemm, chips[DEFAULT], NGroup(), kernel).plan
    judge = Judge(gemm, recipe_plan.kernel, chips, START.parse("start", start), workers)
    listed = list_schedules(schedules, judge.grid)
    too_large = (
        _too_large(GemmCase.of(gemm, chips[DEFAULT], NGroup(), kernel), len(listed))
        if model.engine != "analytic"
        else ()
    )
    model = ANALYTIC if too_large or model.engine == "analytic" else model
    recipe = str(listed.setdefault(str(recipe_plan.schedule), recipe_plan.schedule))

    search = _Search(judge, listed, recipe, model, [name for name in chips if name in _SCREENED])
    search.screen(part_of(progress, 0, 0.3))
    finalists = search.settle(part_of(progress, 0.3, 0.85))
    recommended = recommend(finalists, search.judged[recipe])
    search.check_rivals(recommended, part_of(progress, 0.85, 0.95))
    cliffs = search.cliffs()
    row_major, spmd = judge.run([RowMajor(), Spmd()], [DEFAULT], model, part_of(progress, 0.95, 1))
    warnings = swizzle_warnings(gemm, recipe_plan.kernel, chips[DEFAULT])
    return Ranking(
        recommended=recommended,
        recipe=search.judged[recipe],
        candidates=tuple(sorted(search.judged.values(), key=lambda one: one.time_us)),
        baselines={"row-major": row_major.result, "spmd": spmd.result},
        cliffs=cliffs,
        notes=(*recommended.result.notes, *warnings, *too_large),
    )


def _effort(case: GemmCase) -> int:
    """What a launch costs the event engine: its panels, and as much again for every 16 lines fetched."""
    items = case.plan.items
    panels = int(ceil_div(items.k_end - items.k_begin, case.plan.kernel.tile_k).sum())
    return (
        panels
        + RunModel("analytic").totals(case).memory_read_bytes // case.soc.line_size_bytes // _LINES_PER_PANEL
    )


def _too_large(case: GemmCase, schedules: int) -> tuple[str, ...]:
    """A note, if the event engine would take many minutes over a search that the user did not narrow."""
    if schedules <= FINALISTS or _effort(case) <= MAX_SETTLED_EFFORT:
        return ()
    return (
        "All times are the analytic engine's, because the event engine would take minutes over this search. "
        f"To have it settle up to {FINALISTS} schedules, name each with --schedules.",
    )


@dataclass(frozen=True)
class _Search:
    """`judged` has each schedule as the best model to have run it saw it."""

    judge: Judge
    listed: dict[str, Schedule]
    recipe: str
    model: Model  # the finalists'
    screened: list[str]  # assumptions
    judged: dict[str, Candidate] = field(default_factory=dict)

    @property
    def _event_model(self) -> Model:
        return self.model._replace(engine="event")

    @property
    def _first_model(self) -> Model:
        unmodelled = self.model != ANALYTIC and analytic_limits(self.judge.chips[DEFAULT])
        return self._event_model if unmodelled else ANALYTIC

    @cached_property
    def _spare_runs(self) -> int:
        """How many runs of the event engine a stage before or after the finalists' may take."""
        if self.model == ANALYTIC:
            return 0
        case = self.judge.case(self.listed[self.recipe])
        # Without the shortcuts that the block cache also needs, the line cache is far slower.
        slow = why_line_is_needed(lower(case.plan, case.soc), case.soc)
        return max(
            FINALISTS,
            min(_SPARE_EFFORT // _effort(case) // (SHARED_LINES_COST if slow else 1), MAX_RIVALS),
        )

    def screen(self, progress: Progress | None) -> None:
        self._run(self.listed, self.screened, self._first_model, progress)

    def settle(self, progress: Progress | None) -> list[Candidate]:
        """The finalists, under every assumption."""
        every = list(self.judge.chips)
        contenders = self._shortlist(list(self.judged.values()), CONTENDERS)
        # Those beyond a cliff are the slowest to run, and cannot be recommended.
        losses = worst_losses(list(self.judged.values()))
        hopeful = [name for name in contenders if losses[name] <= min(losses.values()) + _HOPELESS_LOSS]
        contenders = list(dict.fromkeys(contenders[:FINALISTS] + hopeful))
        merged = self.judge.run((self.listed[name] for name in contenders), every, ANALYTIC)
        if self._first_model != ANALYTIC or self._spare_runs >= len(contenders) * len(self.screened):
            closer = self._run(contenders, self.screened, self._event_model, part_of(progress, 0, 0.3))
            both = zip(merged, closer, strict=True)
            merged = [replace(one, times_us={**guess.times_us, **one.times_us}) for guess, one in both]
        settled = self._run(self._shortlist(merged, FINALISTS), every, self.model, part_of(progress, 0.3, 1))
        self.judged.update({one.schedule: replace(one, finalist=True) for one in settled})
        return [self.judged[one.schedule] for one in settled]

    def check_rivals(self, recommended: Candidate, progress: Progress | None) -> None:
        """Run those that the analytic engine might wrongly show as tied with the answer, or as faster."""
        if self.model == ANALYTIC:
            return
        (own,) = self.judge.run([self.listed[recommended.schedule]], [DEFAULT], ANALYTIC)
        tied_us = max(recommended.time_us, own.time_us) * (1 + TIE)

        def might_tie(one: Candidate) -> bool:
            behind = one.time_us / tied_us - 1
            return behind <= _ANALYTIC_MARGIN or (
                behind <= _HOPELESS_LOSS
                and RunModel(start=self.judge.start).sets_decide(self.judge.case(self.listed[one.schedule]))
            )

        rivals = [one for one in self.judged.values() if one.model == "analytic" and might_tie(one)]
        # The furthest from a safe tie come first.
        rivals.sort(key=lambda one: -abs(one.time_us / own.time_us - 1))
        self._run(
            [one.schedule for one in rivals[: self._spare_runs]], [DEFAULT], self._event_model, progress
        )

    def cliffs(self) -> dict[str, int | None]:
        plain = (one for one in self.listed.values() if isinstance(one, NGroup) and one.zigzag)
        widths = sorted(plain, key=lambda one: one.width or 0)
        names = self.screened if len(widths) > 1 else []
        jobs = [partial(self._cliff, widths, name) for name in names]
        return dict(zip(names, run_all(jobs, self.judge.workers), strict=True))

    def _cliff(self, widths: list[NGroup], assumption: str, progress: Progress) -> int | None:
        """The first width, past the one that reads least of B from memory, that reads twice as much."""

        def b_bytes(place: int, model: Model) -> int:
            self.judge.run([widths[place]], [assumption], model, progress)
            return self.judge.result(widths[place], assumption, model).operands["B"].memory_read_bytes

        screened = [self.judge.result(one, assumption, self._first_model) for one in widths]
        traffic = [result.operands["B"].memory_read_bytes for result in screened]
        leanest = traffic.index(min(traffic))
        limit = _CLIFF_TRAFFIC * max(traffic[leanest], screened[0].operands["B"].distinct_bytes or 0)
        place = next((place for place in range(leanest, len(widths)) if traffic[place] >= limit), None)
        if place is None:
            return None
        # Conflicts in the sets can move it by a width or two, which only the finalists' model sees.
        while place - 1 > leanest and b_bytes(place - 1, self.model) >= limit:
            place -= 1
        nearby = range(place, min(place + _CLIFF_REACH, len(widths)))
        return widths[next((one for one in nearby if b_bytes(one, self.model) >= limit), place)].width

    def _shortlist(self, candidates: list[Candidate], count: int) -> list[str]:
        """Of schedules with one order, only the recipe or else the first listed takes a place."""
        recipe = next(one for one in candidates if one.schedule == self.recipe)
        distinct: dict[bytes, Candidate] = {}
        for one in (recipe, *candidates):
            distinct.setdefault(self.judge.order_of(self.listed[one.schedule]), one)
        return [one.schedule for one in shortlist(list(distinct.values()), recipe, count)]

    def _run(
        self, names: Iterable[str], assumptions: list[str], model: Model, progress: Progress | None
    ) -> list[Candidate]:
        """These candidates. Their twins in other families get the same times."""
        chosen = [self.listed[name] for name in names]
        found = self.judge.run(chosen, assumptions, model, progress)
        orders, ran = set(map(self.judge.order_of, chosen)), set(chosen)
        twins = [one for one in self.listed.values() if one not in ran and self.judge.order_of(one) in orders]
        self.judged.update({one.schedule: one for one in found + self.judge.run(twins, assumptions, model)})
        return found


def list_schedules(wanted: ScheduleLike | Sequence[ScheduleLike], grid: Grid) -> dict[str, Schedule]:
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
    resolved = (one if keep_open else one.resolve(grid) for one in found)
    return {str(one): one for one in resolved}


def _can_run(schedule: Schedule, grid: Grid) -> bool:
    try:
        schedule.resolve(grid)
    except InputError:
        return False
    return not (schedule.queued and grid.kernel.resident)
