"""Makes dispatch tables: for each weight shape, the ranges of M that share a kernel and an order.

If tiles are searched, a few values of M are probed first, to pick the kernels (variants.py). Each shape's
range of M is then cut into parts (ranges.py). Last, some values of M that the search did not use are tuned
alone, to show what the table loses.

A *kernel* here is one instantiation. If a framework compiles the order in, as CATLASS, Triton and TileLang
do, then one tile in two orders is two kernels. The user's own kernels stay in the table unless the others are
no slower at every step. If the user's kernels are already more than the limit, the table can be slower than
they are at some M.

Each step of M is judged under every capacity and every way of waiting that the plausible boards have, but not
on every board, which would take too long. Only a finished range is timed on all the boards, so its
`confidence` can be below 1.

Some frameworks need M to be padded to whole tiles. Their ranges are marked as not building, and the times are
those of the unpadded M.
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, log2
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.notes import Note
from l2sim.problems import Kernel
from l2sim.problems.named_shapes import Shape
from l2sim.running import Progress, Runner
from l2sim.running.jobs import check_memory
from l2sim.running.runner import required
from l2sim.schedules.families import as_schedule, parse_schedule
from l2sim.schedules.k_splits import KSplit
from l2sim.schedules.schedule import Schedule
from l2sim.search.tuning.choices import Choice
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.ranges import (
    Options,
    against_alone,
    against_torch,
    best_kernels,
    cut_into_ranges,
    kernel_estimates,
    range_figures,
    steps_of_m,
)
from l2sim.search.tuning.tunings import LossCheck, RangeChoice
from l2sim.search.tuning.variants import Probe, Variant, kind_of, pick_variants, probes_of
from l2sim.workloads.candidates import entries_of
from l2sim.workloads.gemm import GemmCase

_PROBES_PER_OCTAVE = 1  # Every candidate kernel is timed at this many values of M in each octave.
_PROBES_PER_CLIMB = 2  # Tiles are searched at one probe in this many.
_CHECKS_PER_OCTAVE = 0.5  # This many unused values of M in each octave are tuned alone, to check the table.
_LEAST_CHECKS = 3
_CHECK_SEED = 10_000


@dataclass(frozen=True, eq=False)
class _Task:
    """A Job that calls one function of ranges.py, on one weight shape at one M.

    Most of its time is spent in the interpreter, so these jobs run in processes and not in threads.
    """

    work: Callable[..., Any]
    options: Options
    span: Shape
    m: int
    more: tuple[Any, ...] = ()

    def run(self, allowance_bytes: float, progress: Progress | None) -> Any:
        check_memory(self.options.baseline(self.span, self.m), self.options.model, allowance_bytes)
        return self.work(self.options, self.span, self.m, *self.more)

    def inputs(self) -> Any:
        options, baseline = self.options, self.options.baseline(self.span, self.m)
        cases = [case.identity() for case in (baseline, *baseline.candidates(options.schedules))]
        chips = [chip.to_dict() for chip in options.chips.by_name.values()]
        search = options.model, options.schedule is None, options.tiles, options.vary, options.vector
        return repr([self.work.__name__, self.span, self.more, cases, chips, search])


class Dispatcher:
    """Makes the tables of one chip, and checks them. `max_kernels` counts only if tiles are searched."""

    def __init__(self, runner: Runner, options: Options, shapes: Sequence[Shape], max_kernels: int) -> None:
        for entry in filter(None, [options.schedule, *entries_of(options.schedules)]):
            if entry != "all" and isinstance(order := as_schedule(entry), KSplit):
                raise InputError(
                    f"a table for a range of M cannot use {order.family}, which cuts K; "
                    "list the values of M that matter, and tune each"
                )
        self._runner, self._options, self._max_kernels = runner, options, max_kernels
        self._span_of = spans_of(shapes)
        self._spans = list(dict.fromkeys(self._span_of.values()))
        self._searched_at: set[tuple[Shape, int]] = set()
        self._kinds: dict[Shape, tuple[object, ...]] = {}
        self._named: dict[Shape, dict[str, Schedule]] = {}
        self._tables: dict[Shape, list[tuple[int, Variant]]] = {}

    def run(self) -> tuple[list[RangeChoice], list[LossCheck]]:
        """Return the ranges of every shape, and the checks of what they lose."""
        ends = {span: [self._options.baseline(span, m) for m in span.m_range] for span in self._spans}
        self._kinds = {span: kind_of(cases[0]) for span, cases in ends.items()}
        current = list(dict.fromkeys(self._variant_of(case) for cases in ends.values() for case in cases))
        if not self._options.tiles:
            self._cut(current)
        elif (kinds := len(set(self._kinds.values()))) > self._max_kernels:
            raise InputError(
                f"max_kernels is {self._max_kernels}, but these shapes need at least {kinds}, "
                "because they differ in their types, their layouts or their form"
            )
        else:
            probes = self._probes(current)
            self._cut_within_limit(probes, current)
        return self._ranges(), self._checks()

    def _variant_of(self, case: GemmCase) -> Variant:
        """Return the case's kernel, with its order if that is compiled in and the kernels are limited."""
        order = None
        if self._options.tiles and case.framework.compiles_order:
            order = case.framework.native(case.grid, case.schedule) or case.schedule
        return Variant(case.kernel, order, kind_of(case))

    def _cut_within_limit(self, probes: list[Probe], current: list[Variant]) -> None:
        """Cut the tables with the best kernels, or else with the best that include the user's.

        If the user's `current` kernels are more than the limit allows, the table may in the end be slower at
        some M.
        """
        best = pick_variants(probes, self._max_kernels)
        if self._cut(best):
            return
        if len(current) <= self._max_kernels:
            best = pick_variants(probes, self._max_kernels, kept=current)
        if not self._cut(best, may_lose=True):
            raise InputError(
                f"max_kernels is {self._max_kernels}, which is too few to serve every M; raise it"
            )

    def _each(self, work: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Call `work` on the workers, once for each tuple of a span, an M and any further arguments."""
        tasks = [_Task(work, self._options, span, m, tuple(more)) for span, m, *more in arguments]
        return list(map(required, self._runner.outcomes(tasks)))

    def _probes(self, current: list[Variant]) -> list[Probe]:
        """Find the kernels that are best at some M, and time each of them at the other values of M."""
        sizes = {
            span: _spread(*span.m_range, _PROBES_PER_OCTAVE, seed) for seed, span in enumerate(self._spans)
        }
        points = [(span, m) for span in self._spans for m in sizes[span]]
        climbs = [(span, m) for span in self._spans for m in sizes[span][::-_PROBES_PER_CLIMB]]
        self._searched_at.update(points)
        pool = dict.fromkeys((variant.kind, variant.kernel) for variant in current)
        for (span, _), found in zip(climbs, self._each(best_kernels, climbs), strict=True):
            pool |= dict.fromkeys((self._kinds[span], Kernel.from_keys(settings)) for settings in found)
        runs = [
            (span, m, [kernel for kind, kernel in pool if kind == self._kinds[span]]) for span, m in points
        ]
        estimated = []
        for (span, _, kernels), (baseline_us, *times_us) in zip(
            runs, self._each(kernel_estimates, runs), strict=True
        ):
            by_kernel = {
                Variant(kernel, kind=self._kinds[span]): {
                    self._order_named(span, text): time for text, time in each.items()
                }
                for kernel, each in zip(kernels, times_us, strict=True)
                if each
            }
            estimated.append((baseline_us, by_kernel))
        return probes_of(estimated, current)

    def _order_named(self, span: Shape, text: str) -> Schedule:
        """Return the order that a worker named. A user's function cannot be parsed, so it is looked up."""
        if span not in self._named:
            baseline = self._options.baseline(span, span.m_range[1])
            cases = (*baseline.candidates(self._options.schedules), baseline)
            self._named[span] = {str(case.schedule): case.schedule for case in cases}
        return self._named[span].get(text) or parse_schedule(text)

    def _cut(self, variants: list[Variant], may_lose: bool = False) -> bool:
        """Cut every table, and return whether these variants served.

        They do not if they would somewhere be slower than what the user has, unless the table `may_lose`.
        """
        runs = [
            (span, span.m_range[1], [each for each in variants if each.kind == self._kinds[span]], may_lose)
            for span in self._spans
        ]
        if not all(usable for _, _, usable, _ in runs):
            return False
        for (span, _, usable, _), ends in zip(runs, self._each(cut_into_ranges, runs), strict=True):
            kernels = [variant.kernel for variant in usable]
            self._searched_at.update((span, m) for m in steps_of_m(span, kernels, self._options.soc))
            self._tables[span] = [
                (m, Variant(kernels[place], self._order_named(span, text))) for m, place, text in ends
            ]
        return all(self._tables.values())

    def _ranges(self) -> list[RangeChoice]:
        """Return, for each shape, the part of its span's table that covers it."""
        parts, runs = [], []
        for shape, span in self._span_of.items():
            low, high = shape.m_range
            for m_max, choice in self._tables[span]:
                if low <= (top := min(high, m_max)):
                    parts.append(shape.between(low, top))
                    runs.append((span, top, choice))
                    low = top + 1
        self._searched_at.update((span, m) for span, m, _ in runs)
        found = self._each(range_figures, runs)
        lows = [(span, part.m_range[0], choice) for part, (span, _, choice) in zip(parts, runs, strict=True)]
        at_lows = self._each(against_torch, lows)
        return [
            self._range_choice(part, choice, figures, torch_wins)
            for part, (_, _, choice), figures, (_, torch_wins) in zip(
                parts, runs, found, at_lows, strict=True
            )
        ]

    def _range_choice(
        self, part: Shape, choice: Variant, figures: Sequence[Any], torch_wins_at_low: bool
    ) -> RangeChoice:
        """Return the record of one range. `figures` are what `range_figures` gave at its largest M."""
        assert choice.schedule
        case = GemmCase(part.gemm, self._options.soc, choice.schedule, choice.kernel)
        low, high = part.m_range
        faults = replace(case, gemm=part.at(low)).build_faults() | case.build_faults()
        if low < high and "tile_m" in faults | replace(case, gemm=part.at(high - 1)).build_faults():
            template = "M must first be padded to a multiple of {tile_m}"
            faults["tile_m"] = Note("pad-m", template, tile_m=case.kernel.tile_m)
        flags = flags_of(case, self._options.kernel, with_tile=True)
        time_us, baseline_time_us, confidence, torch_us, torch_wins = figures
        torch_wins_by_m = {low: torch_wins_at_low, high: torch_wins}
        return RangeChoice(
            **Choice.of(case, flags, case.plan.block_dim, faults).fields(),
            soc=case.soc.name,
            shape=part,
            time_us=time_us,
            baseline_time_us=baseline_time_us,
            confidence=confidence,
            torch_matmul_us=torch_us,
            use_torch_matmul=torch_wins,
            torch_wins_at=tuple(m for m, wins in torch_wins_by_m.items() if wins),
        )

    def _checks(self) -> list[LossCheck]:
        runs = [
            (span, m, next(choice for m_max, choice in self._tables[span] if m <= m_max))
            for seed, span in enumerate(self._spans)
            for m in self._unused(span, seed)
        ]
        return [
            LossCheck(self._options.soc.name, span.name, m, (span, m) not in self._searched_at, *times_us)
            for (span, m, _), times_us in zip(runs, self._each(against_alone, runs), strict=True)
        ]

    def _unused(self, span: Shape, seed: int) -> list[int]:
        """Return random values of M that the search did not run, or the largest M if none is found."""
        (low, high), unused = span.m_range, set[int]()
        for drawn in _spread(low, high, _CHECKS_PER_OCTAVE, _CHECK_SEED + seed, _LEAST_CHECKS):
            for m in (drawn, drawn - 1, drawn + 1):
                if low <= m <= high and (span, m) not in self._searched_at:
                    unused.add(m)
                    break
        return sorted(unused) or [high]


def _spread(low: int, high: int, per_octave: float, seed: int, least: int = 1) -> list[int]:
    """Draw one M from each of several parts of the range, which are equal on a logarithmic scale."""
    draw, ratio = random.Random(seed), (high + 1) / low
    count = max(least, ceil(log2(ratio) * per_octave))
    return sorted({min(high, int(low * ratio ** ((part + draw.random()) / count))) for part in range(count)})


def spans_of(shapes: Sequence[Shape]) -> Mapping[Shape, Shape]:
    """Return the span of each shape. Shapes with the same weights and overlapping ranges share one span.

    For example, M from 1 to 300 and M from 200 to 600 both have the span 1 to 600, and so one table.
    """
    groups: list[list[Shape]] = []
    reach: dict[object, tuple[int, list[Shape]]] = {}
    for shape in sorted(shapes, key=lambda shape: shape.m_range):
        low, high = shape.m_range
        top, group = reach.get(shape.weights, (0, []))
        if low > top:
            groups.append(group := [])
        group.append(shape)
        reach[shape.weights] = max(top, high), group
    spans: dict[Shape, Shape] = {}
    for group in groups:
        whole = group[0].between(group[0].m_range[0], max(shape.m_range[1] for shape in group))
        spans |= dict.fromkeys(group, whole)
    return {shape: spans[shape] for shape in shapes}
