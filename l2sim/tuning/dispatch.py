"""Dispatch tables: for each weight shape, ranges of M that share a kernel and order; and what that loses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from statistics import fmean
from typing import Any, NamedTuple

from l2sim.cases.case import notes_on
from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError
from l2sim.hardware import DEFAULT
from l2sim.running import Model, Progress, Runner, part_of
from l2sim.schedules.plan import count_tiles
from l2sim.schedules.recipe import cautions
from l2sim.schedules.schedule import Schedule
from l2sim.tuning.baseline import baseline_of, usual_kernel
from l2sim.tuning.flags import flags_of
from l2sim.tuning.goals import ClearWin, is_seldom_slower, mean_us
from l2sim.tuning.ranking import TIE
from l2sim.tuning.search import Chips, Effort, Listed, Search, quick_model
from l2sim.tuning.tile_search import MAX_SETTLED_PANELS, TileSearch
from l2sim.tuning.tiles import panel_count
from l2sim.tuning.variants import Options, Variant, contenders, pick_variants, probe, spread, usable
from l2sim.tuning.widths import analytic_instead, orders_of, search_list
from l2sim.workload import Kernel, align
from l2sim.workload.named_shapes import Shape

_EFFORT = Effort(finalists=4)  # at each step of M
_CHECKS_PER_OCTAVE = 0.5
_LEAST_CHECKS = 3
_CHECK_SEED = 10_000
_LONGEST_STEP, _SHORTEST_STEP, _STEP_OF_MANY_WAVES = 1 / 8, 1 / 32, 1 / 8  # as shares of M
_MANY_WAVES = 32  # beyond which one wave more or less hardly matters
_MOST_ROW_TILES = 8  # beyond which a short tile is no rival to the tallest


class Choice(NamedTuple):
    kernel: Kernel
    schedule: Schedule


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
        figures = ("time_us", "baseline_time_us", "gain", "confidence")
        sizes = {"m_min": self.m_min, "m_max": self.m_max, "tile": self.kernel.tile}
        return (
            {"soc": self.soc}
            | self.shape.to_dict()
            | sizes
            | {key: getattr(self, key) for key in keys + figures}
        )


@dataclass(frozen=True)
class LossCheck:
    """The table's time at one M, against that of tuning it alone. `held_out`: the search never ran this M."""

    soc: str
    name: str
    m: int
    time_us: float
    alone_us: float
    baseline_us: float
    held_out: bool

    @property
    def loss(self) -> float:
        """Where the table is the faster, it earns no credit."""
        return max(0, self.time_us / self.alone_us - 1)

    @property
    def baseline_loss(self) -> float:
        return max(0, self.baseline_us / self.alone_us - 1)


class _Piece(NamedTuple):
    """The values of M above those of the piece before, up to `m_max`."""

    m_max: int
    choice: Choice


class _OwnKernelNeeded(Exception):
    """At some M, none of the variants beats the user's own kernel, which is not among them."""


class Dispatcher:
    """Makes the tables of one chip. With `max_kernels`, tiles are searched; without, only orders."""

    def __init__(self, runner: Runner, model: Model, options: Options, max_kernels: int | None) -> None:
        self._runner, self._model, self._options, self._max_kernels = runner, model, options, max_kernels
        self._chips = Chips.plausible(options.soc)
        self._guides = self._chips._replace(boards=self._chips.guides)
        self._used: set[tuple[Shape, int]] = set()
        self._tables: dict[Shape, list[_Piece]] = {}

    def cautions(self, span: Shape) -> list[str]:
        """What holds for this shape at any M. Raises InputError if the chip cannot run it."""
        *_, baseline = (self.baseline(span, m) for m in span.m_range)
        return cautions(baseline.gemm, baseline.soc) + notes_on(baseline.soc)

    def search(self, spans: Sequence[Shape], progress: Progress | None) -> list[LossCheck]:
        """Make a table for each span, and check it. No two spans have an M of one weight shape in common."""
        self._make_tables(spans, part_of(progress, 0, 0.6))
        points = [(span, m) for seed, span in enumerate(spans) for m in self._unused(span, seed)]
        checking = part_of(progress, 0.6, 1)
        return [
            self._check(span, m, part_of(checking, place / len(points), (place + 1) / len(points)))
            for place, (span, m) in enumerate(points)
        ]

    def _make_tables(self, spans: Sequence[Shape], progress: Progress | None) -> None:
        own = list(
            dict.fromkeys(
                Variant.of(span.gemm, self.baseline(span, span.m_range[1]).kernel) for span in spans
            )
        )
        if self._max_kernels is None:
            self._tables = self._all_tables(spans, own, progress)
            return
        if len(own) > self._max_kernels:
            raise InputError(
                f"max_kernels is {self._max_kernels}, but these types and layouts need {len(own)} kernels"
            )
        probes, self._used = probe(self._runner, self._options, self._model, spans, part_of(progress, 0, 0.4))
        try:
            variants = pick_variants(probes, self._max_kernels, keep_own=False)
            self._tables = self._all_tables(spans, variants, part_of(progress, 0.4, 1))
        except _OwnKernelNeeded:
            variants = pick_variants(probes, self._max_kernels, keep_own=True)
            self._tables = self._all_tables(spans, variants, None)

    def baseline(self, span: Shape, m: int) -> GemmCase:
        options, gemm = self._options, span.at(m)
        if self._max_kernels is not None:
            return options.tile_search(span, m).baseline
        return baseline_of(
            gemm, options.soc, options.schedule, usual_kernel(gemm, options.soc, options.kernel)
        )

    def _all_tables(
        self, spans: Sequence[Shape], variants: Sequence[Variant], progress: Progress | None
    ) -> dict[Shape, list[_Piece]]:
        return {
            span: self._table(span, variants, part_of(progress, place / len(spans), (place + 1) / len(spans)))
            for place, span in enumerate(spans)
        }

    def _table(self, span: Shape, variants: Sequence[Variant], progress: Progress | None) -> list[_Piece]:
        """A range grows for as long as one choice stays within a tie of the best at each of its steps."""
        pieces: list[_Piece] = []
        losses: dict[Choice, float] = {}  # summed over the open range, of the choices that suit all of it
        steps, last = list(self._steps(span, variants)), 0
        for done, m in enumerate(steps):
            suited = self._suited(span, m, variants, list(losses))
            kept = {choice: loss + suited[choice] for choice, loss in losses.items() if choice in suited}
            if losses and not kept:
                pieces.append(_Piece(last, min(losses, key=losses.__getitem__)))
            losses, last = kept or suited, m
            self._used.add((span, m))
            if progress:
                progress(done + 1, len(steps))
        return [*pieces, _Piece(last, min(losses, key=losses.__getitem__))]

    def _steps(self, span: Shape, variants: Sequence[Variant]) -> Iterator[int]:
        """The values of M to run. Time jumps after each whole row of tiles, and changes little between."""
        (m, high), soc, groups = span.m_range, self._options.soc, len(span.gemm.group_rows) or 1
        tallest = max((variant.kernel for variant in variants), key=lambda kernel: kernel.tile_m)
        heights = {variant.kernel.tile_m * groups for variant in variants}
        while True:
            many_waves = count_tiles(span.at(m), tallest) > _MANY_WAVES * soc.cores
            least = m + int(m * (_STEP_OF_MANY_WAVES if many_waves else _SHORTEST_STEP))
            rivals = (height for height in heights if m <= _MOST_ROW_TILES * height or height == max(heights))
            longest = align(ceil(m * (1 + _LONGEST_STEP)), soc.cube_edge)
            m = min(high, longest, *(align(least, height) for height in rivals))
            yield m
            if m == high:
                return
            m += 1

    def _suited(
        self, span: Shape, m: int, variants: Sequence[Variant], open_choices: Sequence[Choice]
    ) -> dict[Choice, float]:
        """The loss of each choice that ties with the answer at this M, and is no slower than the baseline."""
        tiles = self._options.tile_search(span, m)
        baseline = self.baseline(span, m)
        search = self._search_from(baseline, self._guides)
        kernels = usable(variants, tiles) if self._max_kernels else [baseline.kernel]
        cases = list(contenders(search, tiles.space, kernels))
        carried = [replace(baseline, kernel=kernel, schedule=order) for kernel, order in open_choices]
        best = search.best(Listed([baseline, *cases], search.analytic, carried)) or baseline
        if best.kernel not in kernels:
            raise _OwnKernelNeeded
        times = search.across_boards(search.finalists, search.analytic)
        return {
            # A tie with the baseline goes to the baseline.
            Choice(case.kernel, case.schedule): -1
            if case == baseline
            else mean_us(own) / mean_us(times[best]) - 1
            for case, own in times.items()
            if case.kernel in kernels
            and own[DEFAULT] <= times[best][DEFAULT] * (1 + TIE)
            and is_seldom_slower(own, times[baseline])
        }

    def _search_from(self, baseline: GemmCase, chips: Chips) -> Search:
        return Search(self._runner, self._model_for(baseline), chips, ClearWin(), _EFFORT, baseline, True)

    def _model_for(self, case: GemmCase) -> Model:
        """A table takes thousands of runs, so the block cache makes all that it can."""
        if not self._model.is_analytic and panel_count(case.gemm, case.kernel) > MAX_SETTLED_PANELS:
            return analytic_instead(self._model, case)
        return quick_model(case, self._model, exact_lines=0)

    def ranges(self, shape: Shape, span: Shape) -> list[RangeChoice]:
        """The part of the span's table that covers this shape."""
        (low, high), found = shape.m_range, []
        for m_max, choice in self._tables[span]:
            if low <= (top := min(high, m_max)):
                found.append(self._range(shape.between(low, top), span, choice))
                low = top + 1
        return found

    def _range(self, part: Shape, span: Shape, choice: Choice) -> RangeChoice:
        baseline = self.baseline(span, part.m_range[1])
        case = replace(baseline, kernel=choice.kernel, schedule=choice.schedule)
        search = self._search_from(baseline, self._chips)
        settled = search.times([case, baseline], [DEFAULT], search.model)
        times = search.across_boards(settled, search.analytic) if case != baseline else settled
        faults = case.build_faults()
        if (
            part.is_range
            and "tile_m" in replace(case, gemm=part.at(part.m_range[1] - 1)).build_faults() | faults
        ):
            faults["tile_m"] = f"M must first be padded to a multiple of {case.kernel.tile_m}"
        return RangeChoice(
            soc=case.soc.name,
            shape=part,
            kernel=case.kernel,
            schedule=str(case.schedule),
            width=getattr(case.schedule, "width", None),
            block_dim=case.plan.block_dim,
            flags=flags_of(case, self._options.kernel, with_tile=True),
            paste=case.paste(),
            paste_tile=case.framework.paste_tile(case.kernel),
            why_not_buildable=case.framework.why_not(faults),
            time_us=settled[case][DEFAULT],
            baseline_time_us=settled[baseline][DEFAULT],
            confidence=fmean(time <= times[baseline][board] for board, time in times[case].items()),
        )

    def _unused(self, span: Shape, seed: int) -> list[int]:
        """Values of M that the search did not run; or, if it ran all that were drawn, the largest."""
        low, high = span.m_range
        drawn = spread(low, high, _CHECKS_PER_OCTAVE, _CHECK_SEED + seed, _LEAST_CHECKS)
        nearby = (
            [m for m in (m, m - 1, m + 1) if low <= m <= high and (span, m) not in self._used] for m in drawn
        )
        return sorted({free[0] for free in nearby if free}) or [high]

    def _check(self, span: Shape, m: int, progress: Progress | None) -> LossCheck:
        options, baseline = self._options, self.baseline(span, m)
        model = self._model_for(baseline)
        if self._max_kernels is None:
            cases = orders_of(baseline, options.schedules)
            _, alone, _ = search_list(self._runner, baseline, cases, model, progress)
        else:
            tiles = TileSearch(options.space(baseline.gemm), options.schedule, options.kernel)
            _, alone = tiles.run(self._runner, model, progress, self._guides)
        choice = next(piece.choice for piece in self._tables[span] if m <= piece.m_max)
        cases = [replace(baseline, kernel=choice.kernel, schedule=choice.schedule), alone, baseline]
        table_us, alone_us, baseline_us = (
            run.time_us for run in self._runner.require((case, model) for case in cases)
        )
        return LossCheck(
            options.soc.name, span.name, m, table_us, alone_us, baseline_us, (span, m) not in self._used
        )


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
