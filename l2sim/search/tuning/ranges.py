"""The work on one weight shape of a dispatch table: cutting M into ranges, and checking what they lose.

The functions that take Options are tasks for workers, and so return plain data.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, inf
from statistics import fmean
from typing import Any, NamedTuple

from l2sim.hardware import DEFAULT, Soc
from l2sim.problems import Gemm, Kernel, align
from l2sim.problems.named_shapes import Shape
from l2sim.running import Model, Runner
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.plan import count_tiles
from l2sim.schedules.schedule import Schedule, width_of
from l2sim.search.tuning.baseline import baseline_of
from l2sim.search.tuning.goals import NOISE, ClearWin, is_never_slower, mean_us
from l2sim.search.tuning.library import torch_matmul
from l2sim.search.tuning.ranking import TIE, clearly_beats, first_of_each
from l2sim.search.tuning.search import Chips, Effort, Listed, Search, quick_model
from l2sim.search.tuning.tile_search import MAX_SETTLED_PANELS, TileSearch, space_of
from l2sim.search.tuning.tile_space import TileSpace, Vary
from l2sim.search.tuning.tiles import least_time_us, panel_count
from l2sim.search.tuning.variants import Variant
from l2sim.search.tuning.widths import analytic_instead, search_list
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.gemm import GemmCase

_EFFORT = Effort(finalists=4)  # at each step of M
_NOMINEES = 3
_LEADERS = 10
_MOST_INSIDE = 12
_WIDEST_BAND = 16
_ORDERS_MARGIN = 0.15  # a kernel further behind in its default order is seldom saved by another
_LONGEST_STEP, _SHORTEST_STEP = 1 / 8, 1 / 32  # as shares of M
_MANY_WAVES = 32  # beyond which one wave more or less hardly matters, and all steps are long
_MOST_ROW_TILES = 8  # beyond which a short tile is no rival to the tallest


class Choice(NamedTuple):
    kernel: Kernel
    schedule: Schedule

    def applied_to(self, case: GemmCase) -> GemmCase:
        return replace(case, kernel=self.kernel, schedule=self.schedule)


@dataclass(frozen=True)
class Options:
    """What the user has, and what may be searched: as for `tune`, or with `tiles` as for `tune_tiles`."""

    soc: Soc
    model: Model
    kernel: Kernel
    schedule: ScheduleLike | None
    schedules: Schedules
    tiles: bool
    vary: Vary | None
    vector: str | None

    @cached_property
    def chips(self) -> Chips:
        return Chips.plausible(self.soc)

    @property
    def guides(self) -> Chips:
        """Return a few chips that stand for all the boards, on which a table would take too many runs.

        They have the cliffs that the boards have, and each structure of waiting that some board has.
        """
        chips = self.chips
        mergings = {chips.by_name[board].l2_merging for board in chips.boards}
        return chips._replace(
            boards=[*chips.guides, *(name for name in chips.assumptions if name in mergings)]
        )

    def space(self, gemm: Gemm) -> TileSpace:
        return space_of(gemm, self.soc, self.kernel, self.schedules, self.vary, self.vector)

    def tile_search(self, span: Shape, m: int) -> TileSearch:
        """One tile serves a whole range, so it need not divide M, nor whatever the user's own does not."""
        space = self.space(span.at(m))
        space.waived |= space.faults(space.kernel) | ({"tile_m"} if span.is_range else set())
        return TileSearch(space, self.schedule, self.kernel)

    def baseline(self, span: Shape, m: int) -> GemmCase:
        if self.tiles:
            return self.tile_search(span, m).baseline
        return baseline_of(span.at(m), self.soc, self.schedule, self.kernel)

    def search_from(self, baseline: GemmCase, chips: Chips) -> Search[GemmCase]:
        """On the block cache, wherever that comes close."""
        model = self.model
        if not model.is_analytic and panel_count(baseline.gemm, baseline.kernel) > MAX_SETTLED_PANELS:
            model = analytic_instead(model, baseline)
        model = quick_model(baseline, model, exact_lines=0)
        return Search(Runner(), model, chips, ClearWin(), _EFFORT, baseline, skip_failures=True)


def nominees(options: Options, span: Shape, m: int) -> list[dict[str, Any]]:
    """The settings of the kernels that the analytic engine finds best at this M, in the user's own order."""
    tiles = replace(options, schedules=options.baseline(span, m).schedule).tile_search(span, m)
    search, _ = tiles.run(Runner(), replace(options.model, engine="analytic"), Chips.only(options.soc))
    ranked = sorted(search.scores, key=lambda case: search.scores[case].times_us[DEFAULT])
    best = first_of_each(ranked, lambda case: case.kernel.tile).values()
    return [case.kernel.to_dict() for case in best][:_NOMINEES]


def estimates(options: Options, span: Shape, m: int, kernels: Sequence[Kernel]) -> list[Any]:
    """Return the baseline's analytic time, and then each kernel's times by order, with its default one first.

    A kernel that is of no use at this M has no times, and one that is far behind has only the first.
    """
    tiles = options.tile_search(span, m)
    baseline = tiles.baseline
    search = options.search_from(baseline, Chips.only(options.soc))
    found = _contenders(search, tiles.space, _usable(kernels, tiles.space))
    found |= _estimates_us(search, [baseline])
    times_us: dict[Kernel, dict[str, float]] = {kernel: {} for kernel in kernels}
    for case, time_us in found.items():
        times_us.get(case.kernel, {})[str(case.schedule)] = time_us
    return [found[baseline], *(times_us[kernel] for kernel in kernels)]


def _usable(kernels: Iterable[Kernel], space: TileSpace) -> list[Kernel]:
    return [kernel for kernel in kernels if space.builds(kernel) and not space.walls.hit_by(kernel)]


def _estimates_us(search: Search[GemmCase], cases: Iterable[GemmCase]) -> dict[GemmCase, float]:
    return {case: own[DEFAULT] for case, own in search.times(cases, [DEFAULT], search.analytic).items()}


def _contenders(
    search: Search[GemmCase], space: TileSpace, kernels: Iterable[Kernel]
) -> dict[GemmCase, float]:
    """The kernels that might be the fastest here, in each order worth trying, with their analytic times."""
    floors_us = {kernel: least_time_us(space.gemm, kernel, space.soc) for kernel in kernels}
    found: dict[GemmCase, float] = {}
    for kernel in sorted(floors_us, key=floors_us.__getitem__):
        if floors_us[kernel] < 2 * min(found.values(), default=inf):
            found |= _estimates_us(search, [replace(space.point(kernel), kernel=kernel)])
    limit_us = min(found.values(), default=0) * (1 + _ORDERS_MARGIN)
    for case in [case for case, time_us in found.items() if time_us <= limit_us]:
        found |= _estimates_us(search, _other_orders(space, case))
    return found


def _other_orders(space: TileSpace, case: GemmCase) -> Iterator[GemmCase]:
    grid, orders = case.grid, space.orders(case.kernel).values()
    if case.gemm.is_plain and (grid.tiles <= grid.cores or grid.tiles_m == 1):
        return
    for order in orders:
        width = width_of(order) or 1
        if len(orders) <= _WIDEST_BAND or width <= _WIDEST_BAND or width == grid.tiles_n:
            yield case.with_schedule(order)


def steps(span: Shape, kernels: Sequence[Kernel], soc: Soc) -> Iterator[int]:
    """The values of M to run. Time jumps after each whole row of tiles, and changes little between."""
    (m, high), groups = span.m_range, len(span.gemm.group_rows) or 1
    tallest = max(kernels, key=lambda kernel: kernel.tile_m)
    heights = {kernel.tile_m * groups for kernel in kernels}
    while m <= high:
        longest = align(ceil(m * (1 + _LONGEST_STEP)), soc.cube_edge)
        rivals = [height for height in heights if m <= _MOST_ROW_TILES * height or height == max(heights)]
        if count_tiles(span.at(m), tallest) > _MANY_WAVES * soc.cores:
            rivals = []
        m = min(high, longest, *(align(m + int(m * _SHORTEST_STEP), height) for height in rivals))
        yield m
        m += 1


def cut(
    options: Options, span: Shape, high: int, variants: Sequence[Variant], may_lose: bool
) -> list[tuple[int, int, str]]:
    """Return each range's largest M, the place of its kernel in `variants`, and its order.

    A range grows for as long as one choice suits each of its steps. If at some step every variant is slower
    than the user's own kernel, there are no ranges, unless the table `may_lose`.
    """
    kernels = [variant.kernel for variant in variants]
    ends: list[tuple[int, Choice]] = []
    losses: dict[Choice, float] = {}  # summed over the open range, of the choices that suit all of it
    for m in steps(span, kernels, options.soc):
        low = ends[-1][0] + 1 if ends else span.m_range[0]
        if not (suited := _suited(options, span, range(low, m + 1), variants, list(losses), may_lose)):
            return []
        if kept := {choice: loss + suited[choice] for choice, loss in losses.items() if choice in suited}:
            ends.pop()
        losses = kept or suited
        ends.append((m, min(losses, key=losses.__getitem__)))
    return [(m, kernels.index(kernel), str(schedule)) for m, (kernel, schedule) in ends]


def _suited(
    options: Options,
    span: Shape,
    step: range,
    variants: Sequence[Variant],
    open_choices: Sequence[Choice],
    may_lose: bool,
) -> dict[Choice, float]:
    """The loss of each choice that ties with the answer at the step's end, and never trails the baseline."""
    space, baseline = options.tile_search(span, step[-1]).space, options.baseline(span, step[-1])
    search = options.search_from(baseline, options.guides)
    kernels = [variant.kernel for variant in variants]
    usable = _usable(kernels, space) if options.tiles else kernels
    found = _contenders(
        search, space, [each.kernel for each in variants if not each.schedule and each.kernel in usable]
    )
    fixed = (
        Choice(each.kernel, each.schedule) for each in variants if each.schedule and each.kernel in usable
    )
    found |= _estimates_us(search, (choice.applied_to(baseline) for choice in fixed))
    leaders = sorted(found, key=found.__getitem__)[:_LEADERS]
    carried = [choice.applied_to(baseline) for choice in open_choices]
    steady = _steady(options, span, step, search, [*leaders, *carried])
    space_of_step = Listed([baseline, *steady], search.analytic, [case for case in carried if case in steady])
    best = search.best(space_of_step) or baseline
    times = search.across_boards(search.finalists, search.analytic)
    suited = {
        # A tie with the baseline goes to the baseline.
        Choice(case.kernel, case.schedule): -1
        if case == baseline
        else mean_us(own) / mean_us(times[best]) - 1
        for case, own in times.items()
        if any(variant.allows(case) for variant in variants)
        and own[DEFAULT] <= times[best][DEFAULT] * (1 + TIE)
        and is_never_slower(own, times[baseline])
    }
    if suited or not may_lose:
        return suited
    losses = {case: found[case] / found[leaders[0]] - 1 for case in leaders}
    return {Choice(case.kernel, case.schedule): loss for case, loss in losses.items() if loss <= TIE}


def _steady(
    options: Options, span: Shape, step: range, search: Search[GemmCase], cases: list[GemmCase]
) -> list[GemmCase]:
    """Those that keep up with the baseline inside the step, as the best width turns on the rows of tiles."""
    assert search.baseline
    height = search.baseline.kernel.tile_m * (len(span.gemm.group_rows) or 1)
    whole_rows = range(align(step[0], height), step[-1], height)[:_MOST_INSIDE]
    for m in [step[0], *whole_rows] if len(step) > 1 else []:
        baseline = options.baseline(span, m)
        moved = {case: replace(case, gemm=baseline.gemm) for case in cases}
        times_us = _estimates_us(search, [baseline, *moved.values()])
        cases = [case for case in cases if times_us.get(moved[case], inf) <= times_us[baseline] * (1 + NOISE)]
    return cases


def figures(
    options: Options, span: Shape, m: int, choice: Choice
) -> tuple[float, float, float, float | None, bool]:
    """Return the choice's time, the baseline's, and the share of the boards on which it is no slower.

    The two figures of `against_torch` follow them.
    """
    baseline = options.baseline(span, m)
    case, search = choice.applied_to(baseline), options.search_from(baseline, options.chips)
    times = search.times([case, baseline], [DEFAULT], search.model)
    if case != baseline:
        times = search.across_boards(times, search.analytic)
    confidence = fmean(time <= times[baseline][board] for board, time in times[case].items())
    return times[case][DEFAULT], times[baseline][DEFAULT], confidence, *_torch_beside(search, case)


def against_torch(options: Options, span: Shape, m: int, choice: Choice) -> tuple[float | None, bool]:
    """Return torch.matmul's time, if CANN can run the problem, and whether that clearly beats the choice."""
    baseline = options.baseline(span, m)
    return _torch_beside(options.search_from(baseline, Chips.only(options.soc)), choice.applied_to(baseline))


def _torch_beside(search: Search[GemmCase], case: GemmCase) -> tuple[float | None, bool]:
    library = torch_matmul(case, search.model, search.runner)
    time_us = search.times([case], [DEFAULT], search.model)[case][DEFAULT]
    return library.time_us if library else None, clearly_beats(library, time_us)


def against_alone(options: Options, span: Shape, m: int, choice: Choice) -> list[float]:
    """The times of the choice, of the answer of a search for this M alone, and of the baseline."""
    runner, baseline = Runner(), options.baseline(span, m)
    model = options.search_from(baseline, options.guides).model
    if options.tiles:
        tiles = TileSearch(options.space(baseline.gemm), options.schedule, options.kernel)
        _, alone = tiles.run(runner, model, options.guides)
    else:
        _, alone, _ = search_list(runner, baseline, baseline.candidates(options.schedules), model, None)
    cases = choice.applied_to(baseline), alone, baseline
    return [result.time_us for result in runner.require((case, model) for case in cases)]
