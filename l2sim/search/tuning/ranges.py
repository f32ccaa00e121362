"""The work on one weight shape of a dispatch table: cutting M into ranges, and checking what they lose.

A `span` is a weight shape with the whole range of M that its table covers. The functions that take Options, a
span and a value of M run on workers, and so return plain data.

M rises in steps that end at whole rows of tiles. The end of each step gets a search on the block cache, and a
range grows while one choice ties with every step's answer and is no slower than the baseline. Inside a step
only the analytic engine makes that check, so a choice can be a little slower there, and a gain that it misses
is not taken. The M of experts is the sum of their rows, which are shared evenly.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, inf
from statistics import fmean
from typing import Any

from l2sim.hardware import DEFAULT, Soc
from l2sim.problems import Gemm, Kernel, align
from l2sim.problems.named_shapes import Shape
from l2sim.running import Model, Runner
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.plan import count_tiles
from l2sim.schedules.schedule import width_of
from l2sim.search.tuning.baseline import baseline_of
from l2sim.search.tuning.chips import Chips
from l2sim.search.tuning.goals import NOISE, is_never_slower, mean_us
from l2sim.search.tuning.ranking import TIE, clearly_beats, first_of_each
from l2sim.search.tuning.search import Listed, Search
from l2sim.search.tuning.setups import search_orders, set_up_for_table
from l2sim.search.tuning.tile_limits import least_time_us
from l2sim.search.tuning.tile_search import TileSearch
from l2sim.search.tuning.tile_space import TileSpace
from l2sim.search.tuning.torch_matmul import torch_matmul
from l2sim.search.tuning.variants import Variant
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.vary import Vary

_KERNELS_PER_PROBE = 3
_LEADERS = 10
_MOST_CHECKS_IN_A_STEP = 12
_WIDEST_BAND = 16  # Of wider bands, only the whole row is tried.
_ORDERS_MARGIN = 0.15  # A kernel further behind in its default order is seldom saved by another order.
_LONGEST_STEP, _SHORTEST_STEP = 1 / 8, 1 / 32  # These are shares of M.
_MANY_WAVES = 32  # Beyond this, one wave more or less hardly matters, and all steps are long.
_MOST_ROW_TILES = 8  # Beyond this, a short tile is no rival to the tallest.


@dataclass(frozen=True)
class Options:
    """What the user has and what may be searched, as for `tune` or, with `tiles`, for `tune_tiles`."""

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

    def space(self, gemm: Gemm) -> TileSpace:
        return TileSpace(gemm, self.soc, self.kernel, self.schedules, self.vary, self.vector)

    def tile_search(self, span: Shape, m: int) -> TileSearch:
        """Return the search of tiles at this M, with the constraints that a table need not meet waived.

        One tile serves a whole range, so it need not divide M, nor any size that the user's tile does not
        divide.
        """
        space = self.space(span.at(m))
        space.waived |= space.faults(space.kernel) | ({"tile_m"} if span.is_range else set())
        return TileSearch(space, self.schedule, self.kernel)

    def baseline(self, span: Shape, m: int) -> GemmCase:
        if self.tiles:
            return self.tile_search(span, m).baseline
        return baseline_of(span.at(m), self.soc, self.schedule, self.kernel)


def best_kernels(options: Options, span: Shape, m: int) -> list[dict[str, Any]]:
    """Return the settings of the best kernels at this M, by the analytic engine and in the user's order."""
    tiles = replace(options, schedules=options.baseline(span, m).schedule).tile_search(span, m)
    search, _ = tiles.run(Runner(), replace(options.model, engine="analytic"), Chips.only(options.soc))
    ranked = sorted(search.scores, key=lambda case: search.scores[case].times_us[DEFAULT])
    best = first_of_each(ranked, lambda case: case.kernel.tile).values()
    return [case.kernel.to_dict() for case in best][:_KERNELS_PER_PROBE]


def kernel_estimates(options: Options, span: Shape, m: int, kernels: Sequence[Kernel]) -> list[Any]:
    """Return the baseline's analytic time, and then each kernel's time in each order.

    A kernel's default order comes first. A kernel that is of no use at this M has no times, and one that is
    far behind has only that first time.
    """
    tiles = options.tile_search(span, m)
    baseline = tiles.baseline
    search = set_up_for_table(options.model, baseline, Chips.only(options.soc))
    usable = [kernel for kernel in kernels if _is_usable(kernel, tiles.space)]
    found = _contenders(search, tiles.space, usable) | search.estimates_us([baseline])
    times_us: dict[Kernel, dict[str, float]] = {kernel: {} for kernel in kernels}
    for case, time_us in found.items():
        times_us.get(case.kernel, {})[str(case.schedule)] = time_us
    return [found[baseline], *(times_us[kernel] for kernel in kernels)]


def _is_usable(kernel: Kernel, space: TileSpace) -> bool:
    return space.builds(kernel) and not space.limits.exceeded_by(kernel)


def _contenders(
    search: Search[GemmCase], space: TileSpace, kernels: Iterable[Kernel]
) -> dict[GemmCase, float]:
    """Return the analytic times of the kernels that might be fastest here, in each order worth trying."""
    floors_us = {kernel: least_time_us(space.gemm, kernel, space.soc) for kernel in kernels}
    found: dict[GemmCase, float] = {}
    for kernel in sorted(floors_us, key=floors_us.__getitem__):
        if floors_us[kernel] < 2 * min(found.values(), default=inf):
            found |= search.estimates_us([replace(space.point(kernel), kernel=kernel)])
    limit_us = min(found.values(), default=0) * (1 + _ORDERS_MARGIN)
    for case in [case for case, time_us in found.items() if time_us <= limit_us]:
        found |= search.estimates_us(_other_orders(space, case))
    return found


def _other_orders(space: TileSpace, case: GemmCase) -> Iterator[GemmCase]:
    """Yield the case in each order worth trying. With one wave, or one row of tiles, there is none."""
    grid, orders = case.grid, space.orders(case.kernel).values()
    if case.gemm.is_plain and (grid.tiles <= grid.cores or grid.tiles_m == 1):
        return
    for order in orders:
        width = width_of(order) or 1
        if len(orders) <= _WIDEST_BAND or width <= _WIDEST_BAND or width == grid.tiles_n:
            yield case.with_schedule(order)


def steps_of_m(span: Shape, kernels: Sequence[Kernel], soc: Soc) -> Iterator[int]:
    """Yield the values of M to run. Time jumps after each whole row of tiles, and changes little between."""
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


def cut_into_ranges(
    options: Options, span: Shape, high: int, variants: Sequence[Variant], may_lose: bool
) -> list[tuple[int, int, str]]:
    """Return each range's largest M, the place of its kernel in `variants`, and its order.

    A range grows for as long as one choice suits each of its steps. If at some step every variant is slower
    than the user's own kernel, there are no ranges, unless the table `may_lose`.
    """
    kernels = [variant.kernel for variant in variants]
    ends: list[tuple[int, Variant]] = []
    # These choices suit all of the open range. Each has its losses summed over the steps of that range.
    losses: dict[Variant, float] = {}
    for m in steps_of_m(span, kernels, options.soc):
        low = ends[-1][0] + 1 if ends else span.m_range[0]
        suitable = _suitable_choices(options, span, range(low, m + 1), variants, list(losses), may_lose)
        if not suitable:
            return []
        if kept := {choice: loss + suitable[choice] for choice, loss in losses.items() if choice in suitable}:
            ends.pop()
        losses = kept or suitable
        ends.append((m, min(losses, key=losses.__getitem__)))
    return [(m, kernels.index(choice.kernel), str(choice.schedule)) for m, choice in ends]


def _suitable_choices(
    options: Options,
    span: Shape,
    step: range,
    variants: Sequence[Variant],
    open_choices: Sequence[Variant],
    may_lose: bool,
) -> dict[Variant, float]:
    """Return each choice that suits this step of M, with the share of time that it loses against the best.

    A choice suits if it ties with the best at the step's end, and never trails the baseline within the step.
    `open_choices` have suited the range so far, and so are always simulated.
    """
    tiles = options.tile_search(span, step[-1])
    baseline = tiles.baseline if options.tiles else options.baseline(span, step[-1])
    search = set_up_for_table(options.model, baseline, options.chips.with_few_boards())
    usable = [each for each in variants if not options.tiles or _is_usable(each.kernel, tiles.space)]
    estimates_us = _contenders(search, tiles.space, [each.kernel for each in usable if not each.schedule])
    estimates_us |= search.estimates_us(each.applied_to(baseline) for each in usable if each.schedule)
    leaders = sorted(estimates_us, key=estimates_us.__getitem__)[:_LEADERS]
    carried = [choice.applied_to(baseline) for choice in open_choices]
    steady = _steady(options, span, step, search, [*leaders, *carried])
    also = [case for case in carried if case in steady]
    best = search.best(Listed([baseline, *steady], search.analytic_model, also=also)) or baseline

    times, losses = search.across_boards(search.finalists), {}
    for case, times_us in times.items():
        ties = times_us[DEFAULT] <= times[best][DEFAULT] * (1 + TIE)
        is_allowed = any(variant.allows(case) for variant in variants)
        if ties and is_allowed and is_never_slower(times_us, times[baseline]):
            # The baseline's loss is the least of all, so that a tie with the baseline goes to the baseline.
            losses[case] = -1 if case == baseline else mean_us(times_us) / mean_us(times[best]) - 1
    if may_lose and not losses:
        behind = {case: estimates_us[case] / estimates_us[leaders[0]] - 1 for case in leaders}
        losses = {case: loss for case, loss in behind.items() if loss <= TIE}
    return {Variant(case.kernel, case.schedule): loss for case, loss in losses.items()}


def _steady(
    options: Options, span: Shape, step: range, search: Search[GemmCase], cases: list[GemmCase]
) -> list[GemmCase]:
    """Return the cases that keep up with the baseline inside the step, and not only at its end.

    The best width depends on the number of rows of tiles, so it can change within a step.
    """
    assert search.baseline
    height = search.baseline.kernel.tile_m * (len(span.gemm.group_rows) or 1)
    whole_rows = range(align(step[0], height), step[-1], height)[:_MOST_CHECKS_IN_A_STEP]
    for m in [step[0], *whole_rows] if len(step) > 1 else []:
        baseline = options.baseline(span, m)
        moved = {case: replace(case, gemm=baseline.gemm) for case in cases}
        times_us = search.estimates_us([baseline, *moved.values()])
        cases = [case for case in cases if times_us.get(moved[case], inf) <= times_us[baseline] * (1 + NOISE)]
    return cases


def range_figures(
    options: Options, span: Shape, m: int, choice: Variant
) -> tuple[float, float, float, float | None, bool]:
    """Return the choice's time, the baseline's, and the share of the boards on which it is no slower.

    The two figures of `against_torch` follow them.
    """
    baseline = options.baseline(span, m)
    case, search = choice.applied_to(baseline), set_up_for_table(options.model, baseline, options.chips)
    times = search.times([case, baseline], [DEFAULT], search.model)
    if case != baseline:
        times = search.across_boards(times)
    confidence = fmean(time <= times[baseline][board] for board, time in times[case].items())
    return times[case][DEFAULT], times[baseline][DEFAULT], confidence, *_torch_beside(search, case)


def against_torch(options: Options, span: Shape, m: int, choice: Variant) -> tuple[float | None, bool]:
    """Return torch.matmul's time, if CANN can run the problem, and whether that clearly beats the choice."""
    baseline = options.baseline(span, m)
    search = set_up_for_table(options.model, baseline, Chips.only(options.soc))
    return _torch_beside(search, choice.applied_to(baseline))


def _torch_beside(search: Search[GemmCase], case: GemmCase) -> tuple[float | None, bool]:
    library = torch_matmul(case, search.model, search.runner)
    time_us = search.times([case], [DEFAULT], search.model)[case][DEFAULT]
    return library.time_us if library else None, clearly_beats(library, time_us)


def against_alone(options: Options, span: Shape, m: int, choice: Variant) -> list[float]:
    """Return the times of the choice, of the answer of a search for this M alone, and of the baseline."""
    runner, baseline = Runner(), options.baseline(span, m)
    model = set_up_for_table(options.model, baseline, options.chips.with_few_boards()).model
    if options.tiles:
        tiles = TileSearch(options.space(baseline.gemm), options.schedule, options.kernel)
        _, alone = tiles.run(runner, model, options.chips.with_few_boards())
    else:
        _, alone = search_orders(runner, model, baseline, baseline.candidates(options.schedules))
    cases = choice.applied_to(baseline), alone, baseline
    return [result.time_us for result in runner.require((case, model) for case in cases)]
