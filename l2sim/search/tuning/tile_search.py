"""`tune_tiles`: the search over a GEMM's tile, buffers, split-K, bypass and order together."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.notes import Note
from l2sim.engines.costs import us_per_tick
from l2sim.frameworks.catlass.catalogue import example_to_start_from
from l2sim.frameworks.defaults import default_order
from l2sim.frameworks.framework import CHIP
from l2sim.hardware import DEFAULT, DEFAULT_SOC, SocLike, chip_for
from l2sim.problems import DEFAULT_KERNEL, Kernel, KernelLike, ceil_div, load_kernel
from l2sim.problems.kernel import drains_per_tile, staged, sub_tile
from l2sim.program.passes import with_vector_pass
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.schedules.bands import NGroup
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.plan import cut_items
from l2sim.schedules.schedule import Grid
from l2sim.search.tuning.algorithms import algorithm_of, best_algorithm
from l2sim.search.tuning.baseline import answer_for, baseline_of, is_cann_itself
from l2sim.search.tuning.chips import Chips
from l2sim.search.tuning.climb import Climb, best_that_builds
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.ranking import Layout, Ranking, Step, TileCandidate, TileRanking
from l2sim.search.tuning.report import candidate_fields, ranking_fields
from l2sim.search.tuning.search import Search
from l2sim.search.tuning.setups import search_orders, set_up_for_tiles
from l2sim.search.tuning.tile_limits import BufferLimits, BufferUse, copies_of, retiled
from l2sim.search.tuning.tile_space import TileSpace
from l2sim.search.tuning.tilings import tune_tilings
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.kinds import case_for
from l2sim.workloads.vary import Vary
from l2sim.workloads.workload import Problem


def tune_tiles(
    gemm: Problem,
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
) -> TileRanking | Ranking:
    """Find a kernel and an order that clearly beat yours, or say to keep yours.

    Stream-K, split-K on one core, unequal stages in L1 and four stages in L0 are tried too, if your framework
    can build them or the kernel is your own. Any `schedules` leave out the first two unless they name them,
    and varying `buffers` leaves out the last two.

    Args:
        gemm: A Gemm, or an Attention.
        soc: The chip, as in `tune`.
        schedules: The orders to try with each tile, as in `tune`.
        schedule: The order that you have, as in `tune`.
        kernel: The kernel that you have. It gives the settings that are not searched, and the framework
            within which the search stays.
        vary: The only choices on any of the axes tile_m, tile_n, tile_k, buffers, split_k and bypass, such as
            `{"tile_m": [64, 128]}`. They are tried whether or not the framework has them. Attention's axes
            are tile_m, kv_step and kv_splits.
        vector: Vector code that reads C and must fit UB, such as "buffers=3,rows=tile".
        engine, cache, start, l2_capacity, assume: How the finalists are simulated, as in `tune`.
        checkpoint, cluster, executor, workers, progress: Where the runs are made, as in `tune`.

    Returns:
        A Ranking, whose `recommended` has the `kernel` and the `schedule` to use. For a GEMM, it also
            says which tiles were ruled out, and how the answer fills each buffer.

    Raises:
        InputError: An argument is invalid, or no tile fits the chip.
    """
    model, chip = Model(engine, cache, start), chip_for(soc, l2_capacity, assume)
    if not (case := case_for(gemm, chip, schedule, kernel)).lone_gemm:
        with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
            return tune_tilings(runner, model, case.tunable(), schedules, vary, vector)
    given = load_kernel(kernel)
    space = TileSpace(gemm, chip, given, schedules, vary, vector, schedule)
    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        return _rank(runner, TileSearch(space, schedule, given), given, model)


class TileSearch:
    """A space of tiles with its baseline. Flags are relative to the kernel `given`.

    Attributes:
        current: What the user has, with the nearest tile that fits if the chip cannot run the user's.
        baseline: Where the search starts. It differs from `current` if that is CANN's own matmul, or has a
            tile that would not build.
        notes: Sentences on any such change of tile.
    """

    def __init__(self, space: TileSpace, schedule: ScheduleLike | None, given: Kernel) -> None:
        self.space, self.notes, self._given = space, list[str](), given
        fitting = self._that_fits()
        kernel = self._that_builds(fitting)
        order = schedule or default_order(space.gemm, fitting if given.chosen_by else given, space.soc)
        self.baseline = baseline_of(space.gemm, space.soc, order, kernel)
        if is_cann_itself(given, schedule):
            self.current = baseline_of(space.gemm, space.soc, None, given)
        elif kernel == fitting:
            self.current = self.baseline
        else:
            self.current = baseline_of(space.gemm, space.soc, order, fitting)
        space.orders(self.baseline.kernel)  # This refuses a bad `schedules` before any search.
        # A candidate may break any constraint that the user's own kernel breaks.
        space.waived |= self.baseline.build_faults().keys()

    @cached_property
    def fitting_and_rejected(self) -> tuple[list[Kernel], list[BufferUse]]:
        """The kernels that fit, and the buffer that each of the others overflows."""
        space = self.space
        overflows = [(kernel, space.limits.exceeded_by(kernel)) for kernel in space.kernels()]
        if not (fitting := [kernel for kernel, overflow in overflows if not overflow]):
            worst_uses = (max(space.limits.budgets(kernel), key=_overshoot) for kernel, _ in overflows)
            least = min(worst_uses, key=_overshoot)
            raise InputError(f"no tile fits {space.soc.name}: the nearest, {least.tile}, {least.message}")
        return fitting, [overflow for _, overflow in overflows if overflow]

    @cached_property
    def climb(self) -> Climb:
        fitting, _ = self.fitting_and_rejected
        return Climb(
            self.space, self.baseline, list(filter(self.space.builds, fitting)) or fitting, self._given
        )

    def _that_fits(self) -> Kernel:
        """Return the user's kernel, or the nearest that fits if the user's overflows a buffer."""
        space, kernel = self.space, self.space.kernel
        if overflow := space.limits.exceeded_by(kernel):
            usual = retiled(space.gemm, kernel, space.soc)
            others = [other for other in usual if not space.limits.exceeded_by(other)]
            kernel = space.nearest(others or self.fitting_and_rejected[0])
            template = "Tile {tile} {use}, so the search starts from the nearest tile that fits, {nearest}."
            self.notes.append(
                Note("unfit", template, tile=overflow.tile, use=overflow.message, nearest=kernel.tile)
            )
            return staged(space.gemm, kernel, space.soc)
        return kernel

    def _that_builds(self, kernel: Kernel) -> Kernel:
        """Return the kernel, or the nearest that builds if its tile alone stops it from building."""
        space = self.space
        faults = space.faults(kernel) - space.waived - {CHIP}
        of_the_tile = space.framework.size_faults(Grid.largest(space.gemm, kernel, space.soc))
        if not faults or not faults <= of_the_tile.keys():
            return kernel
        space.waived |= {CHIP}
        if not (others := list(filter(space.builds, self.fitting_and_rejected[0]))):
            return kernel
        other = space.point(space.nearest(others)).kernel
        self.notes.append(
            f"Tile {kernel.tile} would not build, so only tiles that build were searched. Padding the "
            "problem to whole tiles may be faster."
        )
        return other

    def run(
        self, runner: Runner, model: Model, chips: Chips | None = None
    ) -> tuple[Search[GemmCase], GemmCase]:
        """Return the finished search and its answer. `chips` are by default the plausible boards."""
        climb = self.climb  # This comes first, because it raises InputError if no tile fits.
        if cases := self.space.listed():
            return search_orders(runner, model, self.baseline, cases, chips=chips)
        search = set_up_for_tiles(runner, model, self.baseline, chips)
        return search, search.best(climb) or self.baseline


def _rank(runner: Runner, tiles: TileSearch, given: Kernel, model: Model) -> TileRanking:
    search, best = tiles.run(runner, model)
    if not given.chosen_by:
        best = best_algorithm(tiles.space, search, best)
    # Where the answer is to keep CANN's own matmul, the layout still describes the best copy of it.
    tuned, best = best, answer_for(tiles.current, search, best)
    gemm, limits, climb = best.gemm, tiles.space.limits, tiles.climb
    _, rejected = tiles.fitting_and_rejected
    shown = [
        case
        for case, score in search.scores.items()
        if search.model.is_analytic or not score.model.is_analytic
    ]
    notes = [*tiles.notes, *search.notes, *(_cautions(limits, tuned.kernel) if best == tuned else ())]
    if best.build_faults() and (builds := best_that_builds(search, search.finalists)):
        flags = flags_of(builds, given, with_tile=True)
        notes.append(f"The best choice that {best.framework.title} can build unchanged is {flags}.")
    recipe = tiles.baseline.with_schedule(NGroup().resolve(tiles.baseline.grid))

    def candidate_of(case: GemmCase) -> TileCandidate:
        shared = candidate_fields(search, case, flags_of(case, given, with_tile=True))
        return TileCandidate(
            **shared,
            drains=drains_per_tile(case.gemm, case.kernel, case.soc),
            algorithm=algorithm_of(case),
            example=example_to_start_from(case.grid, case.schedule),
        )

    fields = ranking_fields(search, best, recipe, shown, candidate_of, given, notes)
    whole_search = Step("schedules", len(shown), fields["recommended"].time_us, fields["recommended"].flags)
    rows_at_once = sub_tile(gemm, tuned.kernel, best.soc)[0]
    return TileRanking(
        **fields,
        tiles_considered=len(climb.fitting) + len(rejected),
        rejected=(*rejected, *climb.short_rows),
        layout=_layout(limits, tuned, search.model),
        steps=tuple(climb.steps or [whole_search]),
        row_tiles=tuple(climb.row_tiles),
        restreams=tuple(ceil_div(rows, rows_at_once) for rows in gemm.group_rows),
    )


def _overshoot(use: BufferUse) -> float:
    return use.needed_bytes / max(1, use.limit_bytes)


def _layout(limits: BufferLimits, case: GemmCase, model: Model) -> Layout:
    kernel = case.kernel
    fragment = limits.vector.fragment(kernel, limits.soc) if limits.vector else None
    return Layout(
        budgets=tuple(limits.budgets(kernel)),
        staging=tuple(limits.staging(kernel)),
        step_depth=kernel.step_depth,
        sub_tile=sub_tile(limits.gemm, kernel, limits.soc),
        vector_fragment=fragment,
        vector_us=_vector_pass_us(case, fragment, model) if fragment and not model.is_analytic else None,
    )


def _vector_pass_us(case: GemmCase, fragment: tuple[int, int], model: Model) -> float | None:
    """Return the time added by reading C in fragments and writing it back, or None if they are too many."""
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


def _cautions(limits: BufferLimits, kernel: Kernel) -> list[str]:
    notes: list[str] = []
    if short_rows := limits.short_rows_of(kernel):
        notes.append(
            Note(
                "waste",
                "The recommended tile {use}. Such rows are slow, and its time allows for that.",
                use=short_rows.message,
            )
        )
    store, line = copies_of(limits.gemm, kernel, limits.soc)["c"], limits.soc.line_size_bytes
    if store.strided and store.row_bytes % line and line % store.row_bytes:
        template = (
            "The recommended tile stores rows of {row_bytes} B, which straddle lines of L2. That may cost "
            "more on a board than in the model, so time the best few tiles before you adopt one."
        )
        notes.append(Note("straddling-stores", template, row_bytes=store.row_bytes))
    return notes
