"""`tune`: screen every schedule with a fast model, then settle a few under every assumption."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from l2sim.cases import Case, chip_for
from l2sim.errors import InputError
from l2sim.files.values import TEXT, as_list, several
from l2sim.hardware.assumptions import DEFAULT, open_assumptions
from l2sim.hardware.presets import DEFAULT_SOC, SocLike
from l2sim.hardware.soc import Soc
from l2sim.results import Result
from l2sim.schedules.bands import NGroup, RowMajor
from l2sim.schedules.families import FAMILIES, ScheduleLike, as_schedule
from l2sim.schedules.recipe import swizzle_warnings
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.schedules.spmd import Spmd
from l2sim.simulation import CACHE, ENGINE, START, Progress, run_case
from l2sim.tuning.parallel import part_of, run_all
from l2sim.tuning.ranking import Candidate, Ranking, recommend, shortlist
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, Kernel, KernelLike

FINALISTS = 8
MAX_CANDIDATES = 10_000
_SCREENED = (DEFAULT, "safe-capacity")
_CLIFF_TRAFFIC = 2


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
    functions. `engine` and `cache` are the finalists'. `workers` defaults to all of the host's cores.
    """
    engine, cache = ENGINE.parse("engine", engine), CACHE.parse("cache", cache)
    chips = open_assumptions(chip_for(soc, l2_capacity, assume))
    recipe_plan = Case.of(gemm, chips[DEFAULT], NGroup(), kernel).plan
    judge = Judge(gemm, recipe_plan.kernel, chips, START.parse("start", start), workers)
    listed = _list_schedules(schedules, judge.grid)
    recipe = str(listed.setdefault(str(recipe_plan.schedule), recipe_plan.schedule))

    screened_chips = [name for name in chips if name in _SCREENED]
    screened = judge.run(list(listed.values()), screened_chips, "event", "block", part_of(progress, 0, 0.5))
    judged = {one.schedule: one for one, _ in screened}
    chosen = [listed[one.schedule] for one in shortlist(list(judged.values()), judged[recipe], FINALISTS)]
    settled = judge.run(chosen, list(chips), engine, cache, part_of(progress, 0.5, 0.95))
    finalists = [replace(one, finalist=True) for one, _ in settled]
    judged |= {one.schedule: one for one in finalists}
    baselines = judge.run([RowMajor(), Spmd()], [DEFAULT], engine, cache, part_of(progress, 0.95, 1))

    recommended = recommend(finalists, judged[recipe])
    widths = [(one.width, results) for one, results in screened if _is_plain_n_group(listed[one.schedule])]
    return Ranking(
        recommended=recommended,
        recipe=judged[recipe],
        candidates=tuple(sorted(judged.values(), key=lambda one: one.time_us)),
        baselines={"row-major": baselines[0][0].result, "spmd": baselines[1][0].result},
        cliffs={
            name: _cliff({w: r[name] for w, r in widths if w}) for name in screened_chips if len(widths) > 1
        },
        notes=(*recommended.result.notes, *swizzle_warnings(gemm, recipe_plan.kernel, chips[DEFAULT])),
    )


@dataclass(frozen=True)
class Judge:
    """Runs schedules of one GEMM and kernel on the chips of several assumptions."""

    gemm: Gemm
    kernel: Kernel
    chips: Mapping[str, Soc]
    start: str
    workers: int | None

    @property
    def grid(self) -> Grid:
        return Grid.largest(self.gemm, self.kernel, self.chips[DEFAULT])

    def run(
        self,
        schedules: list[Schedule],
        assumptions: list[str],
        engine: str,
        cache: str,
        progress: Progress | None,
    ) -> list[tuple[Candidate, dict[str, Result]]]:
        def job(schedule: Schedule, name: str, progress: Progress) -> Result:
            case = Case.of(self.gemm, self.chips[name], schedule, self.kernel)
            return run_case(case, engine, cache, self.start, progress)

        jobs = [partial(job, schedule, name) for schedule in schedules for name in assumptions]
        results = iter(run_all(jobs, self.workers, progress))
        by_schedule = [{name: next(results) for name in assumptions} for _ in schedules]
        return [(self._candidate(*pair), pair[1]) for pair in zip(schedules, by_schedule, strict=True)]

    def _candidate(self, schedule: Schedule, results: dict[str, Result]) -> Candidate:
        result = results[DEFAULT]
        return Candidate(
            schedule=str(schedule),
            width=getattr(schedule, "width", None),
            paste=schedule.resolve(self.grid).paste(self.grid),
            model=result.cache or result.engine,
            times_us={name: one.time_us for name, one in results.items()},
            result=result,
        )


def _list_schedules(wanted: ScheduleLike | Sequence[ScheduleLike], grid: Grid) -> dict[str, Schedule]:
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


def _is_plain_n_group(schedule: Schedule) -> bool:
    return isinstance(schedule, NGroup) and schedule.zigzag


def _cliff(by_width: dict[int, Result]) -> int | None:
    """The first width, past the one that reads least from memory, that reads twice as much."""
    traffic = {width: result.memory_read_bytes for width, result in sorted(by_width.items())}
    leanest = min(traffic, key=traffic.__getitem__)
    over = (w for w, size in traffic.items() if w > leanest and size > _CLIFF_TRAFFIC * traffic[leanest])
    return next(over, None)
