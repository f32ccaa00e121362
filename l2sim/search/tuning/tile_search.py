"""`tune_tiles`: search the tile, the buffers, split-K, bypass and the schedule together."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.notes import Note
from l2sim.engines.costs import us_per_tick
from l2sim.frameworks.defaults import default_order
from l2sim.frameworks.framework import CHIP
from l2sim.hardware import DEFAULT, DEFAULT_SOC, Soc, SocLike, chip_for
from l2sim.problems import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, ceil_div, load_kernel
from l2sim.problems.kernel import drains_per_tile, staged, sub_tile
from l2sim.program.passes import with_vector_pass
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.schedules.bands import NGroup
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.plan import cut_items
from l2sim.schedules.schedule import Grid
from l2sim.search.tuning.baseline import baseline_of, is_cann_itself, tunable
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.goals import ClearWin
from l2sim.search.tuning.ranking import Layout, Step, TileCandidate, TileRanking
from l2sim.search.tuning.search import Chips, Search, quick_model
from l2sim.search.tuning.tile_space import Climb, TileSpace, Vary, best_that_builds
from l2sim.search.tuning.tiles import Use, VectorConsumer, Walls, copies_of, panel_count, retiled
from l2sim.search.tuning.widths import THOROUGH, analytic_instead, search_list, settled_against, verdict
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.gemm import GemmCase

MAX_SETTLED_PANELS = 2**21
_SPARE_PANELS = 2**23


def tune_tiles(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedules: Schedules = None,
    *,
    schedule: ScheduleLike | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    vary: Vary | None = None,
    vector: str | None = None,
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
) -> TileRanking:
    """Find a kernel and order that clearly beat `kernel` and `schedule`, or say to keep those.

    `kernel` gives the settings that are not searched, and the framework within which the search stays.
    `vary` replaces the choices on any of the axes tile_m, tile_n, tile_k, buffers, split_k and bypass,
    whether the framework has them or not: `{"tile_m": [64, 128]}`.
    `vector` names a vector consumer of C, such as "buffers=3,rows=tile". The rest are as for `tune`.
    """
    model, chip, given = Model(engine, cache, start), chip_for(soc, l2_capacity, assume), load_kernel(kernel)
    space = space_of(gemm, chip, given, schedules, vary, vector)
    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        return _rank(runner, TileSearch(space, schedule, given), given, model)


def space_of(
    gemm: Gemm, soc: Soc, kernel: Kernel, schedules: Schedules, vary: Vary | None, vector: str | None
) -> TileSpace:
    start = GemmCase.of(gemm, soc, None, kernel)
    gemm, own = start.gemm, tunable(start.gemm, soc, start.kernel)
    return TileSpace(
        own, Walls(gemm, soc, None if vector is None else VectorConsumer.parse(vector)), schedules, vary
    )


class TileSearch:
    """The baseline of a space, and the kernels that may replace it. Flags are relative to `given`.

    `own` is what the user has, if the chip can run it. The search starts from `baseline`, which differs from
    `own` if that is CANN's, or if its tile would not build.
    """

    def __init__(self, space: TileSpace, schedule: ScheduleLike | None, given: Kernel) -> None:
        self.space, self.notes, self._given = space, list[str](), given
        fitting = self._that_fits()
        kernel = self._that_builds(fitting)
        order = schedule or default_order(space.gemm, fitting if given.chosen_by else given, space.soc)
        self.baseline = baseline_of(space.gemm, space.soc, order, kernel)
        if is_cann_itself(given, schedule):
            self.own = baseline_of(space.gemm, space.soc, None, given)
        else:
            self.own = (
                self.baseline if kernel == fitting else baseline_of(space.gemm, space.soc, order, fitting)
            )
        space.orders(self.baseline.kernel)
        # What the user's own kernel cannot help, the search need not mend.
        space.waived |= self.baseline.build_faults().keys()

    @cached_property
    def sifted(self) -> tuple[list[Kernel], list[Use]]:
        """The kernels that fit, and the wall that each of the others hit."""
        space = self.space
        walls = [(kernel, space.walls.hit_by(kernel)) for kernel in space.kernels()]
        if not (fitting := [kernel for kernel, wall in walls if not wall]):
            least = min(
                (max(space.walls.budgets(kernel), key=_overshoot) for kernel, _ in walls), key=_overshoot
            )
            raise InputError(f"no tile fits {space.soc.name}: the nearest, {least.tile}, {least.message}")
        return fitting, [wall for _, wall in walls if wall]

    @cached_property
    def climb(self) -> Climb:
        fitting, _ = self.sifted
        return Climb(
            self.space, self.baseline, list(filter(self.space.builds, fitting)) or fitting, self._given
        )

    def _that_fits(self) -> Kernel:
        space, kernel = self.space, self.space.kernel
        if wall := space.walls.hit_by(kernel):
            others = [
                other for other in retiled(space.gemm, kernel, space.soc) if not space.walls.hit_by(other)
            ]
            kernel = space.nearest(others or self.sifted[0])
            template = "Tile {tile} {use}, so the baseline is the nearest that fits, {nearest}."
            self.notes.append(Note("unfit", template, tile=wall.tile, use=wall.message, nearest=kernel.tile))
            return staged(space.gemm, kernel, space.soc)
        return kernel

    def _that_builds(self, kernel: Kernel) -> Kernel:
        """A tile that would not build gives way to the nearest that would, if nothing else is amiss."""
        space = self.space
        faults = space.faults(kernel) - space.waived - {CHIP}
        of_the_tile = space.framework.size_faults(Grid.largest(space.gemm, kernel, space.soc))
        if not faults or not faults <= of_the_tile.keys():
            return kernel
        space.waived |= {CHIP}
        if not (others := list(filter(space.builds, self.sifted[0]))):
            return kernel
        other = space.point(space.nearest(others)).kernel
        self.notes.append(
            f"Tile {kernel.tile} would not build, so the answer is the best of those that do. "
            "Padding the problem to whole tiles may be faster."
        )
        return other

    def run(
        self, runner: Runner, model: Model, chips: Chips | None = None
    ) -> tuple[Search[GemmCase], GemmCase]:
        """The finished search, and its answer. `chips` are by default the plausible boards."""
        baseline, climb = self.baseline, self.climb
        if cases := self.space.listed():
            search, best, notes = search_list(runner, baseline, cases, model, chips)
            self.notes += notes
            return search, best
        panels = panel_count(baseline.gemm, baseline.kernel)
        if not model.is_analytic and panels > MAX_SETTLED_PANELS:
            model = analytic_instead(model, baseline)
            self.notes.append(
                f"All times are the analytic engine's: one launch has over {MAX_SETTLED_PANELS:,} panels."
            )
        chips, quick = chips or Chips.plausible(baseline.soc), quick_model(baseline, model)
        effort = THOROUGH._replace(spare_runs=_SPARE_PANELS // climb.cost)
        search = Search(runner, model, chips, ClearWin(), effort, baseline, skip_failures=True, quick=quick)
        return search, search.best(climb) or baseline


def _rank(runner: Runner, tiles: TileSearch, given: Kernel, model: Model) -> TileRanking:
    search, best = tiles.run(runner, model)
    tuned, best = best, settled_against(tiles.own, search, best)
    gemm, walls, climb = best.gemm, tiles.space.walls, tiles.climb
    _, rejected = tiles.sifted
    shown = [
        case
        for case, score in search.scores.items()
        if search.model.is_analytic or not score.model.is_analytic
    ]
    notes = [*tiles.notes, *_cautions(walls, tuned.kernel)]
    if best.build_faults() and (builds := best_that_builds(search, search.finalists)):
        flags = flags_of(builds, given, with_tile=True)
        notes.append(f"The best that {best.framework.title} builds as it stands is {flags}.")
    recipe = tiles.baseline.with_schedule(NGroup().resolve(tiles.baseline.grid))
    fields = verdict(search, best, recipe, shown, lambda case: _candidate(search, case, given), given, notes)
    whole_search = Step("schedules", len(shown), fields["recommended"].time_us, fields["recommended"].flags)
    rows_at_once = sub_tile(gemm, tuned.kernel, best.soc)[0]
    return TileRanking(
        **fields,
        baselines={},
        cliffs={},
        tiles_considered=len(climb.fitting) + len(rejected),
        rejected=(*rejected, *climb.short_rows),
        layout=_layout(walls, tuned, search.model),
        steps=tuple(climb.steps or [whole_search]),
        row_tiles=tuple(climb.row_tiles),
        restreams=tuple(ceil_div(rows, rows_at_once) for rows in gemm.group_rows),
    )


def _overshoot(use: Use) -> float:
    return use.needed_bytes / max(1, use.limit_bytes)


def _candidate(search: Search[GemmCase], case: GemmCase, given: Kernel) -> TileCandidate:
    return TileCandidate.of(
        case,
        search.scores[case].times_us,
        search.result(case),
        case in search.finalists,
        flags_of(case, given, with_tile=True),
        drains=drains_per_tile(case.gemm, case.kernel, case.soc),
    )


def _layout(walls: Walls, case: GemmCase, model: Model) -> Layout:
    kernel = case.kernel
    fragment = walls.vector.fragment(kernel, walls.soc) if walls.vector else None
    return Layout(
        budgets=tuple(walls.budgets(kernel)),
        staging=tuple(walls.staging(kernel)),
        step_depth=kernel.step_depth,
        sub_tile=sub_tile(walls.gemm, kernel, walls.soc),
        vector_fragment=fragment,
        vector_us=_vector_pass_us(case, fragment, model) if fragment and not model.is_analytic else None,
    )


def _vector_pass_us(case: GemmCase, fragment: tuple[int, int], model: Model) -> float | None:
    """What it adds to a launch to read C in fragments and write it back. None if they are too many."""
    try:
        fragments = cut_items(cut_items(case.plan, "row", fragment[0]), "col", fragment[1])
    except InputError:
        return None
    earlier, measured, _ = case.launches(model.start)
    with_pass_us, alone_us = (
        replace(model, cache="line").tallies(case, programs)[-1].ticks * us_per_tick(case.soc)
        for programs in (with_vector_pass([*earlier, *measured], fragments, case.soc), [*earlier, *measured])
    )
    return with_pass_us - alone_us


def _cautions(walls: Walls, kernel: Kernel) -> list[str]:
    notes: list[str] = []
    if floor := walls.floor_missed_by(kernel):
        notes.append(Note("waste", "This tile {use}. Its time includes the waste.", use=floor.message))
    store, line = copies_of(walls.gemm, kernel, walls.soc)["c"], walls.soc.line_size_bytes
    if store.strided and store.row_bytes % line and line % store.row_bytes:
        template = (
            "This tile stores rows of {row_bytes} B, which straddle lines. The model charges nothing "
            "for that and a board may, so time the short list before adopting it."
        )
        notes.append(Note("straddling-stores", template, row_bytes=store.row_bytes))
    return notes
