"""`tune_tiles`: search the tile, the buffers, split-K, bypass and the schedule together."""

from concurrent.futures import Executor
from dataclasses import replace

from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware import DEFAULT, DEFAULT_SOC, SocLike, chip_for, open_assumptions
from l2sim.program.passes import with_vector_pass
from l2sim.results import launch_time_us
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.schedules.bands import NGroup
from l2sim.schedules.plan import cut_items
from l2sim.schedules.schedule import Grid
from l2sim.tuning.flags import flags_of
from l2sim.tuning.goals import Safest
from l2sim.tuning.ranking import Layout, Step, TileCandidate, TileRanking
from l2sim.tuning.search import Search, quick_model
from l2sim.tuning.tile_space import Climb, TileSpace, Vary, best_that_builds
from l2sim.tuning.tiles import Use, VectorConsumer, Walls, copies_of, panel_count, retiled, staged
from l2sim.tuning.widths import THOROUGH, Schedules, analytic_instead, search_list
from l2sim.workload import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, ceil_div, load_kernel
from l2sim.workload.kernel import drains_per_tile, sub_tile

MAX_SETTLED_PANELS = 2**21


def tune_tiles(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedules: Schedules = NGroup.family,
    *,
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
    """Find the kernel and schedule that are good whichever of the open assumptions about the chip is true.

    `kernel` is the baseline, and gives the settings that are not searched. `vary` replaces the choices
    on any of the axes tile_m, tile_n, tile_k, buffers, split_k and bypass: `{"tile_m": [64, 128]}`.
    `vector` names a vector consumer of C, such as "buffers=3,rows=tile". The rest are as for `tune`.
    """
    model, chip = Model(engine, cache, start), chip_for(soc, l2_capacity, assume)
    if not isinstance(gemm, Gemm):
        raise InputError(f"gemm is {gemm!r}; it must be a Gemm")
    walls = Walls(gemm, chip, None if vector is None else VectorConsumer.parse(vector))
    space = TileSpace(load_kernel(kernel), walls, schedules, vary)
    with open_runner(workers, checkpoint, cluster, executor) as runner:
        return _rank(runner, space, model, progress)


def _rank(runner: Runner, space: TileSpace, model: Model, progress: Progress | None) -> TileRanking:
    gemm, soc, walls = space.gemm, space.soc, space.walls
    fitting, rejected = space.sifted()
    if not fitting:
        least = min((max(walls.budgets(other), key=_overshoot) for other in space.kernels()), key=_overshoot)
        raise InputError(f"no tile fits {soc.name}: the nearest, {least.tile}, {least.message}")
    baseline, notes = _baseline(space, fitting)
    space.orders(baseline.kernel)
    climb = Climb(space, baseline, fitting)
    if cases := space.listed():
        search, best, more_notes = search_list(runner, baseline, cases, model, progress)
    else:
        search, best, more_notes = _search_by_climbing(runner, baseline, climb, model, progress)

    candidates = {
        case: _candidate(search, case, space.kernel)
        for case, score in search.scores.items()
        if search.model.is_analytic or not score.model.is_analytic
    }
    notes += [*more_notes, *candidates[best].result.notes]
    if (builds := best_that_builds(search, search.finalists)) and builds != best:
        notes.append(f"The best that pto-isa's kernel builds as it stands is {candidates[builds].flags}.")
    whole_search = Step("schedules", len(candidates), candidates[best].time_us, candidates[best].flags)
    rows_at_once = sub_tile(gemm, best.kernel, soc)[0]
    return TileRanking(
        recommended=candidates[best],
        recipe=candidates[baseline],
        candidates=tuple(sorted(candidates.values(), key=lambda candidate: candidate.time_us)),
        baselines={},
        cliffs={},
        notes=(*notes, *_cautions(walls, best.kernel)),
        tiles_considered=len(fitting) + len(rejected),
        rejected=(*rejected, *climb.short_rows),
        layout=_layout(walls, best, search.model),
        steps=tuple(climb.steps or [whole_search]),
        row_tiles=tuple(climb.row_tiles),
        restreams=tuple(ceil_div(rows, rows_at_once) for rows in gemm.group_rows),
    )


def _search_by_climbing(
    runner: Runner, baseline: GemmCase, climb: Climb, model: Model, progress: Progress | None
) -> tuple[Search, GemmCase, list[str]]:
    notes = []
    if not model.is_analytic and panel_count(baseline.gemm, baseline.kernel) > MAX_SETTLED_PANELS:
        model = analytic_instead(model, baseline)
        notes.append(
            f"All times are the analytic engine's: one launch has over {MAX_SETTLED_PANELS:,} panels."
        )
    chips, quick = open_assumptions(baseline.soc), quick_model(baseline, model)
    search = Search(runner, model, chips, Safest(), THOROUGH, baseline, skip_failures=True, quick=quick)
    return search, search.best(climb, progress) or baseline, notes


def _overshoot(use: Use) -> float:
    return use.needed_bytes / max(1, use.limit_bytes)


def _baseline(space: TileSpace, fitting: list[Kernel]) -> tuple[GemmCase, list[str]]:
    """The user's kernel at the recipe's width, or the nearest that fits."""
    gemm, soc, kernel, notes = space.gemm, space.soc, space.kernel, []
    if wall := space.walls.hit_by(kernel):
        others = [other for other in retiled(gemm, kernel, soc) if not space.walls.hit_by(other)]
        kernel = space.nearest(others or fitting)
        notes.append(
            f"Tile {wall.tile} {wall.message}, so the baseline is the nearest that fits, {kernel.tile}."
        )
    kernel = staged(gemm, kernel, soc)
    return GemmCase(gemm, soc, NGroup().resolve(Grid.largest(gemm, kernel, soc)), kernel), notes


def _candidate(search: Search, case: GemmCase, given: Kernel) -> TileCandidate:
    return TileCandidate.of(
        case,
        search.scores[case].times_us,
        search.result(case),
        case in search.finalists,
        kernel=case.kernel,
        drains=drains_per_tile(case.gemm, case.kernel, case.soc),
        flags=flags_of(case, given),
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
        launch_time_us(replace(model, cache="line").tallies(case, programs)[-1].ticks, case.soc)
        for programs in (with_vector_pass([*earlier, *measured], fragments, case.soc), [*earlier, *measured])
    )
    return with_pass_us - alone_us


def _cautions(walls: Walls, kernel: Kernel) -> list[str]:
    notes = []
    if floor := walls.floor_missed_by(kernel):
        notes.append(f"This tile {floor.message}. Its time includes the waste.")
    store, line = copies_of(walls.gemm, kernel, walls.soc)["c"], walls.soc.line_size_bytes
    if store.strided and store.row_bytes % line and line % store.row_bytes:
        notes.append(
            f"This tile stores rows of {store.row_bytes} B, which straddle lines. The model charges nothing "
            "for that and a board may, so time the short list before adopting it."
        )
    return notes
