"""Dispatch tables: for each weight shape, ranges of M that share a kernel and order; and what that loses."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, log2
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.notes import Note
from l2sim.problems import Kernel
from l2sim.problems.named_shapes import Shape
from l2sim.running import Progress, Runner
from l2sim.running.jobs import check_memory
from l2sim.running.runner import required
from l2sim.schedules.families import parse_schedule
from l2sim.schedules.schedule import Schedule, width_of
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.instantiations import Instantiation
from l2sim.search.tuning.ranges import (
    Choice,
    Options,
    against_alone,
    against_torch,
    cut,
    estimates,
    figures,
    nominees,
    steps,
)
from l2sim.search.tuning.variants import Probe, Variant, kind_of, pick_variants, probes_of
from l2sim.workloads.gemm import GemmCase

_PROBES_PER_OCTAVE = 1
_PROBES_PER_CLIMB = 2
_CHECKS_PER_OCTAVE = 0.5
_LEAST_CHECKS = 3
_CHECK_SEED = 10_000


@dataclass(frozen=True)
class RangeChoice:
    """The kernel and order for a weight shape, for every M from `m_min` to `m_max`.

    The times, `block_dim` and `confidence` are at `m_max`. `flags` select the choice for `simulate`.
    `torch_wins_at` lists those of the range's two ends at which torch.matmul is clearly faster.
    """

    soc: str
    shape: Shape  # of this range alone
    kernel: Kernel = field(repr=False)
    schedule: str
    width: int | None
    block_dim: int
    flags: str
    paste: str
    paste_tile: str
    why_not_buildable: str
    time_us: float
    baseline_time_us: float
    confidence: float
    label: str = field(repr=False)
    instantiation: Instantiation = field(repr=False)
    torch_matmul_us: float | None
    torch_wins_at: tuple[int, ...]

    @classmethod
    def of(
        cls,
        part: Shape,
        choice: Choice,
        options: Options,
        found: Sequence[Any],
        torch_wins_at_low: bool,
    ) -> "RangeChoice":
        """Build the range from `found`, which are its `figures` at its largest M."""
        case = GemmCase(part.gemm, options.soc, choice.schedule, choice.kernel)
        (low, high), code = part.m_range, case.code()
        faults = replace(case, gemm=part.at(low)).build_faults() | case.build_faults()
        if low < high and "tile_m" in faults | replace(case, gemm=part.at(high - 1)).build_faults():
            template = "M must first be padded to a multiple of {tile_m}"
            faults["tile_m"] = Note("pad-m", template, tile_m=case.kernel.tile_m)
        time_us, baseline_time_us, confidence, torch_us, torch_wins = found
        torch_wins_by_m = {low: torch_wins_at_low, high: torch_wins}
        return cls(
            soc=case.soc.name,
            shape=part,
            kernel=case.kernel,
            schedule=str(case.schedule),
            width=width_of(case.schedule),
            block_dim=case.plan.block_dim,
            flags=flags_of(case, options.kernel, with_tile=True),
            paste=code.order,
            paste_tile=code.tile,
            why_not_buildable=case.framework.why_not(faults),
            time_us=time_us,
            baseline_time_us=baseline_time_us,
            confidence=confidence,
            label=code.label,
            instantiation=Instantiation.of(case, code.lines),
            torch_matmul_us=torch_us,
            torch_wins_at=tuple(m for m, wins in torch_wins_by_m.items() if wins),
        )

    @property
    def m_min(self) -> int:
        return self.shape.m_range[0]

    @property
    def m_max(self) -> int:
        return self.shape.m_range[1]

    @property
    def buildable(self) -> bool:
        return not self.why_not_buildable

    @property
    def use_torch_matmul(self) -> bool:
        return self.m_max in self.torch_wins_at

    @property
    def gain(self) -> float:
        return 1 - self.time_us / self.baseline_time_us

    def to_dict(self) -> dict[str, Any]:
        keys = (
            "schedule",
            "width",
            "block_dim",
            "paste",
            "paste_tile",
            "flags",
            "buildable",
            "why_not_buildable",
        )
        times = ("time_us", "baseline_time_us", "gain", "confidence", "torch_matmul_us", "use_torch_matmul")
        sizes = {"m_min": self.m_min, "m_max": self.m_max, "tile": self.kernel.tile}
        return (
            {"soc": self.soc}
            | self.shape.to_dict()
            | sizes
            | {key: getattr(self, key) for key in keys + times}
        )


@dataclass(frozen=True)
class LossCheck:
    """The table's time at one M, against that of tuning it alone. `held_out`: the search never ran this M."""

    soc: str
    name: str
    m: int
    held_out: bool
    time_us: float
    alone_us: float
    baseline_us: float

    @property
    def loss(self) -> float:
        """Where the table is the faster, it earns no credit."""
        return max(0, self.time_us / self.alone_us - 1)

    @property
    def baseline_loss(self) -> float:
        return max(0, self.baseline_us / self.alone_us - 1)


@dataclass(frozen=True, eq=False)
class _Task:
    """One of the functions of ranges.py, on one weight shape at one M. Most of it holds the interpreter."""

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
        self._runner, self._options, self._max_kernels = runner, options, max_kernels
        self._span_of = spans_of(shapes)
        self._spans = list(dict.fromkeys(self._span_of.values()))
        self._used: set[tuple[Shape, int]] = set()
        self._kinds: dict[Shape, tuple[object, ...]] = {}
        self._named: dict[Shape, dict[str, Schedule]] = {}
        self._tables: dict[Shape, list[tuple[int, Choice]]] = {}

    def run(self) -> tuple[list[RangeChoice], list[LossCheck]]:
        ends = {span: [self._options.baseline(span, m) for m in span.m_range] for span in self._spans}
        self._kinds = {span: kind_of(cases[0]) for span, cases in ends.items()}
        own = list(dict.fromkeys(self._variant_of(case) for cases in ends.values() for case in cases))
        if not self._options.tiles:
            self._cut(own)
        elif (kinds := len(set(self._kinds.values()))) > self._max_kernels:
            raise InputError(
                f"max_kernels is {self._max_kernels}, but these shapes need at least {kinds}, "
                "because they differ in their types, their layouts or their form"
            )
        else:
            probes = self._probes(own)
            self._cut_within_limit(probes, own)
        return self._ranges(), self._checks()

    def _variant_of(self, case: GemmCase) -> Variant:
        """The order counts if the framework compiles it in, and the number of kernels is limited."""
        if not (self._options.tiles and case.framework.compiles_order):
            return Variant(kind_of(case), case.kernel)
        return Variant(
            kind_of(case), case.kernel, case.framework.native(case.grid, case.schedule) or case.schedule
        )

    def _cut_within_limit(self, probes: list[Probe], own: list[Variant]) -> None:
        """Try the best kernels, and then the best that include the user's own.

        If the user's own are more than the limit allows, the table may in the end be slower at some M.
        """
        best = pick_variants(probes, self._max_kernels)
        if self._cut(best):
            return
        if len(own) <= self._max_kernels:
            best = pick_variants(probes, self._max_kernels, kept=own)
        if not self._cut(best, may_lose=True):
            raise InputError(
                f"max_kernels is {self._max_kernels}, which is too few to serve every M; raise it"
            )

    def _each(self, work: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        tasks = [_Task(work, self._options, span, m, tuple(more)) for span, m, *more in arguments]
        return list(map(required, self._runner.outcomes(tasks)))

    def _probes(self, own: list[Variant]) -> list[Probe]:
        """The kernels that are best at some M, each timed at the others."""
        sizes = {
            span: spread(*span.m_range, _PROBES_PER_OCTAVE, seed) for seed, span in enumerate(self._spans)
        }
        points = [(span, m) for span in self._spans for m in sizes[span]]
        climbs = [(span, m) for span in self._spans for m in sizes[span][::-_PROBES_PER_CLIMB]]
        self._used.update(points)
        pool = dict.fromkeys((variant.kind, variant.kernel) for variant in own)
        for (span, _), found in zip(climbs, self._each(nominees, climbs), strict=True):
            pool |= dict.fromkeys((self._kinds[span], Kernel.from_keys(settings)) for settings in found)
        runs = [
            (span, m, [kernel for kind, kernel in pool if kind == self._kinds[span]]) for span, m in points
        ]
        estimated = []
        for (span, _, kernels), (baseline_us, *times_us) in zip(
            runs, self._each(estimates, runs), strict=True
        ):
            by_kernel = {
                Variant(self._kinds[span], kernel): {
                    self._order_named(span, text): time for text, time in each.items()
                }
                for kernel, each in zip(kernels, times_us, strict=True)
                if each
            }
            estimated.append((baseline_us, by_kernel))
        return probes_of(estimated, own)

    def _order_named(self, span: Shape, text: str) -> Schedule:
        """A user's function is known only by its name."""
        if span not in self._named:
            baseline = self._options.baseline(span, span.m_range[1])
            cases = (*baseline.candidates(self._options.schedules), baseline)
            self._named[span] = {str(case.schedule): case.schedule for case in cases}
        return self._named[span].get(text) or parse_schedule(text)

    def _cut(self, variants: list[Variant], may_lose: bool = False) -> bool:
        """Return False if these variants would somewhere be slower than what the user has, and may not be."""
        runs = [
            (span, span.m_range[1], [each for each in variants if each.kind == self._kinds[span]], may_lose)
            for span in self._spans
        ]
        if not all(usable for _, _, usable, _ in runs):
            return False
        for (span, _, usable, _), ends in zip(runs, self._each(cut, runs), strict=True):
            kernels = [variant.kernel for variant in usable]
            self._used.update((span, m) for m in steps(span, kernels, self._options.soc))
            self._tables[span] = [
                (m, Choice(kernels[place], self._order_named(span, text))) for m, place, text in ends
            ]
        return all(self._tables.values())

    def _ranges(self) -> list[RangeChoice]:
        """For each shape, the part of its span's table that covers it."""
        parts, runs = [], []
        for shape, span in self._span_of.items():
            low, high = shape.m_range
            for m_max, choice in self._tables[span]:
                if low <= (top := min(high, m_max)):
                    parts.append(shape.between(low, top))
                    runs.append((span, top, choice))
                    low = top + 1
        self._used.update((span, m) for span, m, _ in runs)
        found = self._each(figures, runs)
        lows = [(span, part.m_range[0], choice) for part, (span, _, choice) in zip(parts, runs, strict=True)]
        at_lows = self._each(against_torch, lows)
        return [
            RangeChoice.of(part, choice, self._options, own, torch_wins)
            for part, (_, _, choice), own, (_, torch_wins) in zip(parts, runs, found, at_lows, strict=True)
        ]

    def _checks(self) -> list[LossCheck]:
        runs = [
            (span, m, next(choice for m_max, choice in self._tables[span] if m <= m_max))
            for seed, span in enumerate(self._spans)
            for m in self._unused(span, seed)
        ]
        return [
            LossCheck(self._options.soc.name, span.name, m, (span, m) not in self._used, *times_us)
            for (span, m, _), times_us in zip(runs, self._each(against_alone, runs), strict=True)
        ]

    def _unused(self, span: Shape, seed: int) -> list[int]:
        """Values of M that the search did not run; or, if it ran all that were drawn, the largest."""
        low, high = span.m_range
        drawn = spread(low, high, _CHECKS_PER_OCTAVE, _CHECK_SEED + seed, _LEAST_CHECKS)
        nearby = (
            [m for m in (m, m - 1, m + 1) if low <= m <= high and (span, m) not in self._used] for m in drawn
        )
        return sorted({free[0] for free in nearby if free}) or [high]


def spread(low: int, high: int, per_octave: float, seed: int, least: int = 1) -> list[int]:
    """One M at random from each of several equal parts of the range, on a scale of logarithms."""
    draw, ratio = random.Random(seed), (high + 1) / low
    count = max(least, ceil(log2(ratio) * per_octave))
    return sorted({min(high, int(low * ratio ** ((part + draw.random()) / count))) for part in range(count)})


def spans_of(shapes: Sequence[Shape]) -> Mapping[Shape, Shape]:
    """For each shape, the widest range of its weights that overlapping shapes make, which gets one table."""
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
