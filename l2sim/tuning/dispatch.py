"""Dispatch tables: for each weight shape, ranges of M that share a kernel and order; and what that loses."""

import hashlib
import json
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, log2
from typing import Any

from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError
from l2sim.running import Progress, Runner, part_of
from l2sim.running.runner import check_memory, required
from l2sim.schedules.families import parse_schedule
from l2sim.tuning.flags import flags_of
from l2sim.tuning.ranges import Choice, Options, against_alone, cut, estimates, figures, nominees, steps
from l2sim.tuning.variants import Probe, Variant, kernels_for, pick_variants
from l2sim.tuning.widths import orders_of
from l2sim.workload import Kernel
from l2sim.workload.named_shapes import Shape

_PROBES_PER_OCTAVE = 1
_PROBES_PER_CLIMB = 2
_CHECKS_PER_OCTAVE = 0.5
_LEAST_CHECKS = 3
_CHECK_SEED = 10_000


@dataclass(frozen=True)
class RangeChoice:
    """The kernel and order for a weight shape, for every M from `m_min` to `m_max`.

    The times, `block_dim` and `confidence` are at `m_max`. `flags` select the choice for `simulate`.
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

    @classmethod
    def of(cls, part: Shape, choice: Choice, options: Options, *found: float) -> "RangeChoice":
        case = GemmCase(part.gemm, options.soc, choice.schedule, choice.kernel)
        faults, (low, high) = case.build_faults(), part.m_range
        if low < high and "tile_m" in faults | replace(case, gemm=part.at(high - 1)).build_faults():
            faults["tile_m"] = f"M must first be padded to a multiple of {case.kernel.tile_m}"
        time_us, baseline_time_us, confidence = found
        return cls(
            soc=case.soc.name,
            shape=part,
            kernel=case.kernel,
            schedule=str(case.schedule),
            width=getattr(case.schedule, "width", None),
            block_dim=case.plan.block_dim,
            flags=flags_of(case, options.kernel, with_tile=True),
            paste=case.paste(),
            paste_tile=case.framework.paste_tile(case.kernel),
            why_not_buildable=case.framework.why_not(faults),
            time_us=time_us,
            baseline_time_us=baseline_time_us,
            confidence=confidence,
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
        times = ("time_us", "baseline_time_us", "gain", "confidence")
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

    def name(self) -> str:
        options, baseline = self.options, self.options.baseline(self.span, self.m)
        cases = [case.identity() for case in (baseline, *orders_of(baseline, options.schedules))]
        chips = [chip.to_dict() for chip in options.chips.by_name.values()]
        search = options.model, options.schedule is None, options.tiles, options.vary, options.vector
        everything = repr([self.work.__name__, self.span, self.more, cases, chips, search])
        return json.dumps(hashlib.sha256(everything.encode()).hexdigest())

    def encode(self, outcome: Any) -> Any:
        return str(outcome) if isinstance(outcome, InputError) else outcome

    def decode(self, data: Any) -> Any:
        return InputError(data) if isinstance(data, str) else list(data)


class Dispatcher:
    """Makes the tables of one chip, and checks them. `max_kernels` counts only if tiles are searched."""

    def __init__(self, runner: Runner, options: Options, shapes: Sequence[Shape], max_kernels: int) -> None:
        self._runner, self._options, self._max_kernels = runner, options, max_kernels
        self._span_of = spans_of(shapes)
        self._spans = list(dict.fromkeys(self._span_of.values()))
        self._used: set[tuple[Shape, int]] = set()
        self._tables: dict[Shape, list[tuple[int, Choice]]] = {}

    def run(self, progress: Progress | None) -> tuple[list[RangeChoice], list[LossCheck]]:
        tops = (self._options.baseline(span, span.m_range[1]) for span in self._spans)
        own = list(dict.fromkeys(Variant.of(case.gemm, case.kernel) for case in tops))
        if not self._options.tiles:
            self._cut(own, part_of(progress, 0, 0.5))
        elif len(own) > self._max_kernels:
            raise InputError(
                f"max_kernels is {self._max_kernels}, but these types and layouts need {len(own)}"
            )
        else:
            probes = self._probes(own, part_of(progress, 0, 0.3))
            if not self._cut(pick_variants(probes, self._max_kernels), part_of(progress, 0.3, 0.5)):
                self._cut(pick_variants(probes, self._max_kernels, kept=own), None)
        return self._ranges(part_of(progress, 0.5, 0.55)), self._checks(part_of(progress, 0.55, 1))

    def _each(
        self, work: Callable[..., Any], arguments: Iterable[tuple[Any, ...]], progress: Progress | None
    ) -> list[Any]:
        tasks = [_Task(work, self._options, span, m, tuple(more)) for span, m, *more in arguments]
        return list(map(required, self._runner.outcomes(tasks, progress)))

    def _probes(self, own: list[Variant], progress: Progress | None) -> list[Probe]:
        """The kernels that are best at some M, each timed at the others."""
        sizes = {
            span: spread(*span.m_range, _PROBES_PER_OCTAVE, seed) for seed, span in enumerate(self._spans)
        }
        points = [(span, m) for span in self._spans for m in sizes[span]]
        climbs = [(span, m) for span in self._spans for m in sizes[span][::-_PROBES_PER_CLIMB]]
        self._used.update(points)
        pool = dict.fromkeys(own)
        for (span, _), found in zip(
            climbs, self._each(nominees, climbs, part_of(progress, 0, 0.6)), strict=True
        ):
            pool |= dict.fromkeys(Variant.of(span.gemm, Kernel.from_keys(settings)) for settings in found)
        runs = [(span, m, kernels_for(span.gemm, list(pool))) for span, m in points]
        probes = []
        for (span, _, kernels), found in zip(
            runs, self._each(estimates, runs, part_of(progress, 0.6, 1)), strict=True
        ):
            baseline_us, *times_us = found
            useful = {
                Variant.of(span.gemm, kernel): time
                for kernel, time in zip(kernels, times_us, strict=True)
                if time
            }
            probes.append(Probe(baseline_us, useful))
        return probes

    def _cut(self, variants: list[Variant], progress: Progress | None) -> bool:
        """False if these variants would somewhere be slower than what the user has."""
        runs = [(span, span.m_range[1], kernels_for(span.gemm, variants)) for span in self._spans]
        if not all(kernels for _, _, kernels in runs):
            return False
        for (span, top, kernels), ends in zip(runs, self._each(cut, runs, progress), strict=True):
            self._used.update((span, m) for m in steps(span, kernels, self._options.soc))
            baseline = self._options.baseline(span, top)
            # A user's function is known only by its name.
            named = {
                str(case.schedule): case.schedule
                for case in (*orders_of(baseline, self._options.schedules), baseline)
            }
            self._tables[span] = [
                (m, Choice(kernels[place], named.get(text) or parse_schedule(text)))
                for m, place, text in ends
            ]
        return all(self._tables.values())

    def _ranges(self, progress: Progress | None) -> list[RangeChoice]:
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
        return [
            RangeChoice.of(part, choice, self._options, *found)
            for part, (_, _, choice), found in zip(
                parts, runs, self._each(figures, runs, progress), strict=True
            )
        ]

    def _checks(self, progress: Progress | None) -> list[LossCheck]:
        runs = [
            (span, m, next(choice for m_max, choice in self._tables[span] if m <= m_max))
            for seed, span in enumerate(self._spans)
            for m in self._unused(span, seed)
        ]
        return [
            LossCheck(self._options.soc.name, span.name, m, (span, m) not in self._used, *times_us)
            for (span, m, _), times_us in zip(runs, self._each(against_alone, runs, progress), strict=True)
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
