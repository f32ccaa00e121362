"""`tune_tiles`: search the tile, the buffers, split-K, bypass and the schedule together."""

from collections import Counter
from collections.abc import Sequence

from l2sim.cases.chips import chip_for
from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError
from l2sim.hardware.assumptions import DEFAULT, open_assumptions
from l2sim.hardware.presets import DEFAULT_SOC, SocLike
from l2sim.results import Result
from l2sim.running.model import CACHE, ENGINE, START
from l2sim.running.progress import Progress, part_of
from l2sim.schedules.bands import NGroup
from l2sim.schedules.budget import SAFETY_RATIO
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.recipe import build_violations
from l2sim.schedules.schedule import Grid
from l2sim.tuning.funnel import Funnel
from l2sim.tuning.habits import vector_pass_us
from l2sim.tuning.ranking import best_first, shortlist
from l2sim.tuning.search import FINALISTS
from l2sim.tuning.setups import ANALYTIC, Runner, Setup
from l2sim.tuning.tile_ranking import Layout, RowTile, TileCandidate, TileRanking, simplest_of_the_best
from l2sim.tuning.tile_space import TileSpace, Vary
from l2sim.tuning.tiles import copies_of, panel_count, retiled, staged
from l2sim.tuning.walls import Use, VectorConsumer, Walls
from l2sim.workload.arithmetic import ceil_div
from l2sim.workload.fit import sub_tile
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, Kernel, KernelLike, load_kernel

_FINALISTS_OF_A_TILE = 3
MAX_SETTLED_PANELS = 2**21
_SEARCH_SHARE = 0.8  # of the progress bar


def tune_tiles(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedules: ScheduleLike | Sequence[ScheduleLike] = NGroup.family,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
    vary: Vary | None = None,
    vector: str | None = None,
    engine: str = "event",
    cache: str = "line",
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    workers: int | None = None,
    progress: Progress | None = None,
) -> TileRanking:
    """Find the kernel and schedule that are good whichever of the open assumptions about the chip is true.

    `kernel` is the baseline, and gives the settings that are not searched. `vary` replaces the choices
    on any of the axes tile_m, tile_n, tile_k, buffers, split_k and bypass: `{"tile_m": [64, 128]}`.
    `vector` names a vector consumer of C, such as "buffers=3,rows=tile". The rest are as for `tune`.
    """
    chips, kernel = open_assumptions(chip_for(soc, l2_capacity, assume)), load_kernel(kernel)
    engine, cache = ENGINE.parse("engine", engine), CACHE.parse("cache", cache)
    if not isinstance(gemm, Gemm):
        raise InputError(f"gemm is {gemm!r}; it must be a Gemm")
    walls = Walls(gemm, chips[DEFAULT], None if vector is None else VectorConsumer.parse(vector))
    space = TileSpace(kernel, walls, schedules, vary)
    fitting, rejected = space.sifted()
    if not fitting:
        worst = (max(walls.budgets(one), key=_overshoot) for one in space.kernels())
        least = min(worst, key=_overshoot)
        raise InputError(f"no tile fits {walls.soc.name}: the nearest, {least.tile}, {least.message}")
    considered = len(fitting) + len(rejected)
    base, notes = _baseline(space, fitting)
    space.orders(base.kernel)
    if engine != ANALYTIC and panel_count(gemm, base.kernel) > MAX_SETTLED_PANELS:
        engine = ANALYTIC
        notes.append(
            f"All times are the analytic engine's: one launch has over {MAX_SETTLED_PANELS:,} panels."
        )
    runner = Runner(chips, engine, cache, START.parse("start", start), workers)

    searched = _searched_assumptions(runner, runner.result(base, part_of(progress, 0, 0)))
    funnel = Funnel(space, runner, base, searched, part_of(progress, 0, _SEARCH_SHARE))
    row_tiles = _tune_row_tile(funnel, fitting) if gemm.group_rows else []
    rejected += funnel.screen(fitting)
    funnel.climb()
    finalists = funnel.settle(_finalists(funnel), part_of(progress, _SEARCH_SHARE, 1))
    best = simplest_of_the_best(finalists, funnel.judged[base])
    setup = next(setup for setup, candidate in funnel.judged.items() if candidate is best)
    rows_at_once = sub_tile(gemm, best.kernel, walls.soc)[0]
    notes += best.result.notes
    if (builds := _best_that_builds(funnel, finalists)) and builds is not best:
        notes.append(f"The best that pto-isa's kernel builds as it stands is {builds.flags}.")
    return TileRanking(
        recommended=best,
        recipe=funnel.judged[base],
        candidates=tuple(sorted(funnel.judged.values(), key=lambda one: one.time_us)),
        baselines={},
        cliffs={},
        notes=(*notes, *_cautions(walls, best.kernel)),
        tiles_considered=considered,
        rejected=tuple(rejected),
        layout=_layout(walls, setup.case(walls.soc), runner),
        steps=tuple(funnel.steps),
        row_tiles=tuple(row_tiles),
        restreams=tuple(ceil_div(rows, rows_at_once) for rows in gemm.group_rows),
    )


def _overshoot(use: Use) -> float:
    return use.needed_bytes / max(1, use.limit_bytes)


def _baseline(space: TileSpace, fitting: list[Kernel]) -> tuple[Setup, list[str]]:
    """The user's kernel at the recipe's width, or the nearest that fits."""
    gemm, soc, kernel, notes = space.gemm, space.soc, space.kernel, []
    if wall := space.walls.hit_by(kernel):
        others = [one for one in retiled(gemm, kernel, soc) if not space.walls.hit_by(one)]
        kernel = space.nearest(others or fitting)
        notes.append(
            f"Tile {wall.tile} {wall.message}, so the baseline is the nearest that fits, {kernel.tile}."
        )
    kernel = staged(gemm, kernel, soc)
    return Setup(gemm, kernel, NGroup().resolve(Grid.largest(gemm, kernel, soc))), notes


def _searched_assumptions(runner: Runner, baseline: Result) -> list[str]:
    """The safe capacity guides the search too, where it matters, lest every finalist sit beside a cliff."""
    working_set = sum(traffic.distinct_bytes or 0 for traffic in baseline.operands.values())
    overflows = working_set > SAFETY_RATIO * runner.soc.l2_size_bytes
    return [name for name in runner.chips if name == DEFAULT or (name == "safe-capacity" and overflows)]


def _tune_row_tile(funnel: Funnel, fitting: list[Kernel]) -> list[RowTile]:
    """Every height of tile against the experts' real rows, with N and K as near the user's as fit."""
    space = funnel.space
    setups = []
    for rows in sorted({kernel.tile_m for kernel in fitting}):
        kernels = [one for one in fitting if one.tile_m == rows]
        long_rows = [one for one in kernels if not space.walls.floor_missed_by(one)]
        setups.append(space.point(space.nearest(long_rows or kernels)))
    funnel.judge("row tile", setups)
    return [
        RowTile.of(
            one.gemm, funnel.judged[one], sub_tile(one.gemm, one.kernel, space.soc)[0], space.soc.cube_edge
        )
        for one in setups
        if one in funnel.judged
    ]


def _finalists(funnel: Funnel) -> list[Setup]:
    """As `tune` picks them, but with room for several tiles, and for the simplest of the best."""
    everyone = funnel.contenders()
    recipe, seen = funnel.judged[funnel.base], Counter[str]()
    varied = [recipe]
    # A setting that changes no time at all makes nothing new to try on a board.
    distinct: dict[tuple[str, float], TileCandidate] = {}
    for one in best_first(everyone, recipe):
        distinct.setdefault((one.kernel.tile, one.time_us), one)
    for one in distinct.values():
        seen[one.kernel.tile] += 1
        varied += [one] * (seen[one.kernel.tile] <= _FINALISTS_OF_A_TILE)
    chosen = [simplest_of_the_best(everyone, recipe), _best_that_builds(funnel, everyone)]
    listed = [*filter(None, chosen), *shortlist(varied, recipe, FINALISTS)]
    names = list(dict.fromkeys(one.name for one in listed))[:FINALISTS]
    return [setup for setup, candidate in funnel.judged.items() if candidate.name in names]


def _best_that_builds(funnel: Funnel, candidates: list[TileCandidate]) -> TileCandidate | None:
    """pto-isa's own kernel takes few tiles and has no split-K. None if the baseline is not that kernel."""
    space, recipe = funnel.space, funnel.judged[funnel.base]

    def builds(one: TileCandidate) -> bool:
        plain = one.kernel == load_kernel(DEFAULT_KERNEL, tile=one.kernel.tile)
        banded = one.schedule == str(NGroup(one.width))
        return plain and banded and not build_violations(space.gemm, one.kernel, space.soc, one.width or 1)

    return simplest_of_the_best(list(filter(builds, candidates)), recipe) if builds(recipe) else None


def _layout(walls: Walls, case: GemmCase, runner: Runner) -> Layout:
    kernel = case.plan.kernel
    fragment = walls.vector.fragment(kernel, walls.soc) if walls.vector else None
    return Layout(
        budgets=tuple(walls.budgets(kernel)),
        staging=tuple(walls.staging(kernel)),
        step_depth=kernel.step_depth,
        sub_tile=sub_tile(walls.gemm, kernel, walls.soc),
        vector_fragment=fragment,
        vector_us=vector_pass_us(case, fragment, runner.engine, runner.start)
        if fragment and runner.engine != ANALYTIC
        else None,
    )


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
