"""The space that `tune_tiles` searches, and the climb through it.

The analytic engine proposes moves from one point to the next, and an event engine judges them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, product
from math import log, prod
from operator import attrgetter
from typing import Any

from l2sim.base.errors import InputError, unknown
from l2sim.base.settings.values import TEXT, as_list, several
from l2sim.frameworks.defaults import framework_of
from l2sim.frameworks.framework import ORDER
from l2sim.frameworks.upstream import alignment_of
from l2sim.hardware import DEFAULT
from l2sim.problems import Kernel, ceil_div
from l2sim.problems.kernel import staged
from l2sim.program.sharing import why_line_cache_falls_short
from l2sim.schedules.bands import NGroup
from l2sim.schedules.budget import SAFETY_RATIO
from l2sim.schedules.plan import count_tiles
from l2sim.schedules.schedule import Grid, Schedule, width_of
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.goals import NOISE, Times, best_first, mean_us
from l2sim.search.tuning.ranking import RowTile, Step, first_of_each
from l2sim.search.tuning.search import Search
from l2sim.search.tuning.tiles import SPLITS, Use, Walls, copies_of, least_time_us, panel_count, usual_sides
from l2sim.search.tuning.widths import SHARED_LINES_COST
from l2sim.workloads.candidates import Schedules, list_schedules
from l2sim.workloads.gemm import GemmCase

TILE_AXES = ("tile_m", "tile_n", "tile_k")
KERNEL_AXES = (*TILE_AXES, "buffers", "split_k", "bypass")
AXES = (*KERNEL_AXES, ORDER)
MAX_TILE_CHOICES = 20_000
MAX_AXIS_VALUES = 256
_BUFFERS = (2, 3, 4)
_SCREENED_SPLITS = 2
_FEW_WAVES, _MANY_WAVES = 4, 32
_FEW_SLICES = 2
_tile_of = attrgetter("kernel.tile")

Vary = Mapping[str, object]
MAX_ROUNDS = 8
_MARGIN_PER_MOVE = 0.015  # times the breadth: a move whose estimate is further behind is not simulated
_FLOOR_MARGIN = 0.03
_PANELS_PER_MOVE = 2**18  # simulated on each axis in a round, so that larger problems try fewer moves
_BREADTH = (2, 6)
_LEADERS = 3
_FINALISTS_OF_A_TILE = 3


class TileSpace:
    """`values` lists the choices on each axis of the kernel. The schedules depend on the tile.

    A point may break only those of its framework's constraints that are `waived`: at first, those on
    whatever the user asked to vary.
    """

    def __init__(
        self,
        kernel: Kernel,
        walls: Walls,
        schedules: Schedules,
        vary: Vary | None,
    ) -> None:
        self.kernel, self.walls, self._schedules = kernel, walls, schedules
        self.gemm, self.soc = walls.gemm, walls.soc
        self.framework, asked = framework_of(self.gemm, kernel, self.soc), _parse_vary(vary or {})
        self.values = self._usual_values() | asked
        self.waived = {*asked, *(["l0_depth"] if "tile_k" in asked else []), *([ORDER] if schedules else [])}
        self.waived |= set(map(alignment_of, asked))
        self._ties_steps = self.framework.with_steps(kernel) == kernel
        if (count := prod(len(self.values[axis]) for axis in TILE_AXES)) > MAX_TILE_CHOICES:
            raise InputError(f"vary makes {count:,} tiles; the limit is {MAX_TILE_CHOICES:,}")
        if any(self.values["bypass"]) and not self.soc.l2_bypass:
            raise InputError(f"bypass is to be varied or is set, but {self.soc.name} cannot bypass L2")
        self.excluded: set[str] = set()
        self._orders: dict[tuple[int, int], dict[str, Schedule]] = {}

    def _usual_values(self) -> dict[str, list[Any]]:
        operands = "abc" if self.soc.l2_bypass else ""
        usual: dict[str, Sequence[Any]] = {
            **usual_sides(self.gemm, self.soc),
            "buffers": _BUFFERS,
            "split_k": SPLITS if self.gemm.weights == 1 else (1,),
            "bypass": [some for count in range(4) for some in combinations(operands, count)],
        }
        for axis in usual.keys() & self.framework.limits.keys():
            usual[axis] = [value for value in usual[axis] if value in self.framework.limits[axis]]
        # One buffer would let tiles pass the wall that nobody should run.
        own = {axis: getattr(self.kernel, axis) for axis in usual} | {"buffers": max(2, self.kernel.buffers)}
        return {axis: list(dict.fromkeys([*values, own[axis]])) for axis, values in usual.items()}

    def kernels(self) -> Iterator[Kernel]:
        """One for each tile, with the fewest buffers, and otherwise as like the user's as is allowed."""
        rest = {axis: self._usual(axis) for axis in ("split_k", "bypass")}
        plain = self.kernel.replace(buffers=min(self.values["buffers"]), **rest)
        return (plain.replace(tile=tile) for tile in product(*(self.values[axis] for axis in TILE_AXES)))

    def listed(self) -> list[GemmCase] | None:
        """Every point, if the axes allow only one kernel, so that only its schedule is left to search."""
        if any(len(values) > 1 for values in self.values.values()):
            return None
        only = self.point(next(self.kernels()))
        return [only.with_schedule(order) for order in list_schedules(self._schedules, only.grid).values()]

    def _usual(self, axis: str) -> Any:
        own = getattr(self.kernel, axis)
        return own if own in self.values[axis] else self.values[axis][0]

    def point(self, kernel: Kernel, schedule: Schedule | None = None) -> GemmCase:
        """With its staging derived, and `schedule` if this tile has it, or else the default or the first."""
        kernel = self._staged(kernel)
        orders, default = self.orders(kernel), self.default_order(kernel)
        kin = (order for order in orders.values() if type(order) is type(schedule) is not NGroup)
        chosen = orders.get(str(schedule)) or next(kin, None) or orders.get(str(default))
        return GemmCase(self.gemm, self.soc, chosen or next(iter(orders.values()), default), kernel)

    def default_order(self, kernel: Kernel) -> Schedule:
        """The framework's, as it would be for the tallest group."""
        grid = Grid.largest(self.gemm, kernel, self.soc)
        default = self.framework.default(grid)
        with suppress(InputError):  # running it will report the fault
            return default.resolve(grid)
        return default

    def _staged(self, kernel: Kernel) -> Kernel:
        kernel = kernel.replace(l0_depth=self.kernel.l0_depth)
        return staged(self.gemm, self.framework.with_steps(kernel) if self._ties_steps else kernel, self.soc)

    def faults(self, kernel: Kernel) -> set[str]:
        """The constraints that this kernel breaks, in the framework's default order."""
        grid = Grid.largest(self.gemm, self._staged(kernel), self.soc)
        return set(self.framework.faults(grid, self.framework.default(grid)))

    def builds(self, kernel: Kernel) -> bool:
        return self.faults(kernel) <= self.waived

    def orders(self, kernel: Kernel) -> dict[str, Schedule]:
        """The schedules for this tile. Bands far wider than a wave differ little, so few of them are kept."""
        if (key := (kernel.tile_m, kernel.tile_n)) not in self._orders:
            grid = Grid.largest(self.gemm, kernel, self.soc)
            try:
                listed = list_schedules(self._schedules, grid)
            except InputError:
                if not self._orders:
                    raise
                listed = {}
            step, whole = 2 * grid.cores, (grid.tiles_m, grid.tiles_n)
            self._orders[key] = {
                text: order
                for text, order in listed.items()
                if len(listed) <= step
                or (width := width_of(order) or 1) < step
                or width % step == 0
                or width in whole
            }
        return self._orders[key]

    def splits_to_screen(self, kernel: Kernel) -> list[Kernel]:
        """The kernel itself and, if its tiles make few waves, the splits that leave fewest cores idle."""
        tiles, cores = count_tiles(self.gemm, kernel), kernel.block_dim or self.soc.cores
        splits = [
            slices
            for slices in self.values["split_k"]
            if isinstance(slices, int) and tiles * slices <= _FEW_WAVES * cores
        ]
        splits.sort(key=lambda slices: (ceil_div(tiles * slices, cores) / slices, slices))
        screened = [*splits[:_SCREENED_SPLITS], *({"auto"} & set(self.values["split_k"]))]
        return [kernel, *filter(self.builds, (kernel.replace(split_k=slices) for slices in screened))]

    def moved(self, case: GemmCase, **changes: Any) -> GemmCase | None:
        """The point with these axes changed, unless it is outside the space or past a wall."""
        schedule = changes.pop(ORDER, case.schedule)
        kernel = case.kernel.replace(**changes)
        inside = all(getattr(kernel, axis) in self.values[axis] for axis in KERNEL_AXES)
        if not inside or kernel.tile in self.excluded or self.walls.hit_by(kernel):
            return None
        if not self.builds(kernel):
            return None
        return self.point(kernel, schedule)

    def along(self, case: GemmCase, axis: str) -> list[GemmCase]:
        """Every other point that differs on this one axis."""
        if axis == ORDER:
            orders = self.orders(case.kernel).values() if self.moved(case) else ()
            return [case.with_schedule(order) for order in orders if order != case.schedule]
        values = self.values[axis]
        if axis == "split_k":
            # With waves in plenty, a split serves only to shorten the strips, and a few slices do that.
            most = max(_FEW_SLICES, _MANY_WAVES * self.soc.cores // count_tiles(self.gemm, case.kernel))
            values = [slices for slices in values if not isinstance(slices, int) or slices <= most]
        moves = (self.moved(case, **{axis: value}) for value in values)
        return [move for move in moves if move and move != case]

    def pushed(self, case: GemmCase) -> list[GemmCase]:
        """Each size grown to its wall: from here, and after another has given up one step to make room."""
        sizes = (*TILE_AXES, "buffers")
        pushes = []
        for grown, shrunk in product(sizes, repeat=2):
            smaller = [value for value in self.values[shrunk] if value < getattr(case.kernel, shrunk)]
            room = {shrunk: max(smaller)} if smaller and shrunk != grown else {}
            larger = sorted(value for value in self.values[grown] if value > getattr(case.kernel, grown))
            moves = (self.moved(case, **room, **{grown: value}) for value in reversed(larger))
            pushes.append(next(filter(None, moves), None))
        return list(filter(None, pushes))

    def nearest(self, kernels: Sequence[Kernel]) -> Kernel:
        """The one most like the user's. A shallower panel counts as a smaller change than another tile."""

        def distance(kernel: Kernel) -> tuple[float, float]:
            m, n, k = (abs(log(getattr(kernel, axis) / getattr(self.kernel, axis))) for axis in TILE_AXES)
            return round(m + n, 9), k

        return min(kernels, key=distance)


def value_of(case: GemmCase, axis: str) -> Any:
    return case.schedule if axis == ORDER else getattr(case.kernel, axis)


def _parse_vary(vary: Vary) -> dict[str, list[Any]]:
    if not isinstance(vary, Mapping):
        raise InputError(f"vary is {vary!r}; it must be a mapping such as {{'tile_m': [64, 128]}}")
    values = {}
    for key, given in vary.items():
        axis = str(key).strip().lower().replace("-", "_").removeprefix("kernel.")
        if axis not in KERNEL_AXES:
            raise unknown("axis", str(key), KERNEL_AXES)
        if isinstance(given, str):
            listed = [part.replace("+", ",") for part in several(TEXT).parse(axis, given) or [given]]
        else:
            listed = list(given[: MAX_AXIS_VALUES + 1]) if isinstance(given, range) else as_list(given)
        if not 0 < len(listed) <= MAX_AXIS_VALUES:
            raise InputError(f"{axis} is given {len(listed):,} values; it takes 1 to {MAX_AXIS_VALUES}")
        values[axis] = list(dict.fromkeys(Kernel.lookup(axis).kind.parse(axis, value) for value in listed))
    return values


class Climb:
    """A search's space, for tiles. It starts from the `fitting` kernels, and keeps an account of its course.

    `short_rows` has the tiles that it dropped, for loading rows shorter than a line.
    """

    def __init__(
        self, space: TileSpace, baseline: GemmCase, fitting: Sequence[Kernel], given: Kernel
    ) -> None:
        self.steps: list[Step] = []
        self.row_tiles: list[RowTile] = []
        self.short_rows: list[Use] = []
        self._space, self._baseline, self.fitting, self._given = space, baseline, fitting, given
        self._judged: dict[GemmCase, Mapping[str, float]] = {}
        self.cost = _cost(baseline)
        self._breadth = max(_BREADTH[0], min(_BREADTH[1], _PANELS_PER_MOVE // self.cost))

    def finalists(self, search: Search[GemmCase]) -> list[GemmCase]:
        self._search = search
        self._assumptions = search.chips.guides if _passes_safe_capacity(self._baseline) else [DEFAULT]
        self._judge("baseline", [self._baseline])
        if self._space.gemm.group_rows:
            self._try_row_tiles()
        self._screen()
        self._climb()
        return self._varied_shortlist(self._judged)

    def _judge(self, stage: str, cases: Iterable[GemmCase]) -> None:
        new = [case for case in cases if case not in self._judged]
        times = self._search.score(new, self._assumptions, self._search.model)
        self._judged.update(times)
        flags = flags_of(self._ranked()[0], self._given, with_tile=True)
        self.steps.append(Step(stage, len(times), self._time_to_beat_us(), flags))

    def _ranked(self) -> list[GemmCase]:
        return best_first(self._judged, self._baseline)

    def _time_to_beat_us(self) -> float:
        return self._judged[self._ranked()[0]][DEFAULT]

    def _try_row_tiles(self) -> None:
        """Every height of tile against the experts' real rows, with N and K as near the user's as fit."""
        space, cases = self._space, []
        for rows in sorted({kernel.tile_m for kernel in self.fitting}):
            kernels = [kernel for kernel in self.fitting if kernel.tile_m == rows]
            long_rows = [kernel for kernel in kernels if not space.walls.floor_missed_by(kernel)]
            cases.append(space.point(space.nearest(long_rows or kernels)))
        self._judge("row tile", cases)
        self.row_tiles = [
            RowTile.of(case, self._judged[case][DEFAULT]) for case in cases if case in self._judged
        ]

    def _screen(self) -> None:
        """Rank the tiles analytically, drop those that lose with short rows, and judge the best."""
        space, to_beat_us = self._space, self._time_to_beat_us()
        hopeful = [
            kernel for kernel in self.fitting if least_time_us(space.gemm, kernel, space.soc) < to_beat_us
        ]
        points = [space.point(split) for kernel in hopeful for split in space.splits_to_screen(kernel)]
        times_us = self._estimates(points, [DEFAULT])
        fastest = first_of_each(times_us, _tile_of)

        short = {kernel.tile: use for kernel in self.fitting if (use := space.walls.floor_missed_by(kernel))}
        if full := [times_us[case] for tile, case in fastest.items() if tile not in short]:
            kept = {tile for tile, case in fastest.items() if times_us[case] <= full[0] * (1 + _FLOOR_MARGIN)}
            space.excluded = short.keys() - kept - {self._baseline.kernel.tile}
        self.short_rows = [use for tile, use in short.items() if tile in space.excluded]
        best = [case for tile, case in fastest.items() if tile not in space.excluded][: 3 * self._breadth]
        orders = (self._promising(case, space.along(case, ORDER))[:1] for case in best[: self._breadth + 1])
        self._judge("screen", [*best, *(case for cases in orders for case in cases)])

    def _climb(self) -> None:
        """Round after round, until one gains less than the noise. The first starts from the baseline too."""
        for number in range(1, MAX_ROUNDS + 1):
            before = self._ranked()[0]
            leaders = list(first_of_each(self._ranked(), _tile_of).values())[: min(_LEADERS, self._breadth)]
            if number == 1 and self._baseline not in leaders:
                leaders.append(self._baseline)
            moves = {(leader, axis): self._moves(leader, axis) for leader in leaders for axis in AXES}
            self._judge(
                f"round {number}: one axis at a time", (move for some in moves.values() for move in some)
            )
            piles = [pile for leader in leaders for pile in self._combined(leader, moves)]
            self._judge(f"round {number}: combined", piles)
            best = self._ranked()[0]
            self._judge(f"round {number}: pushed to a wall", self._promising(best, self._space.pushed(best)))
            if mean_us(self._judged[before]) < mean_us(self._judged[self._ranked()[0]]) * (1 + NOISE):
                break
        best = self._ranked()[0]
        undone = (self._space.moved(best, **{axis: value_of(self._baseline, axis)}) for axis in AXES)
        self._judge("each change undone", filter(None, undone))

    def _moves(self, case: GemmCase, axis: str) -> list[GemmCase]:
        # Time is a sawtooth in the width, which the analytic engine sees least well.
        return self._promising(case, self._space.along(case, axis), 2 if axis == ORDER else 1)

    def _promising(self, origin: GemmCase, moves: Sequence[GemmCase], effort: int = 1) -> list[GemmCase]:
        to_beat_us = self._time_to_beat_us()
        hopeful = [
            move
            for move in moves
            if move not in self._judged and least_time_us(move.gemm, move.kernel, move.soc) < to_beat_us
        ]
        times_us = self._estimates([origin, *hopeful], self._assumptions)
        limit_us = times_us.pop(origin) * (1 + _MARGIN_PER_MOVE * self._breadth)
        return [move for move, time_us in times_us.items() if time_us <= limit_us][: effort * self._breadth]

    def _estimates(self, cases: Sequence[GemmCase], assumptions: Sequence[str]) -> dict[GemmCase, float]:
        """Analytic times, each the worst over the assumptions, fastest first."""
        times = self._search.times(cases, assumptions, self._search.analytic)
        worst_us = {case: max(times_us.values()) for case, times_us in times.items()}
        return dict(sorted(worst_us.items(), key=lambda item: item[1]))

    def _combined(
        self, leader: GemmCase, moves: dict[tuple[GemmCase, str], list[GemmCase]]
    ) -> list[GemmCase]:
        """The best move of each axis that gained, piled up one by one, the largest gain first."""
        changes: dict[str, Any] = {}
        piles = []
        axis_of = {move: axis for axis in AXES for move in moves[leader, axis]}
        for case in self._ranked():
            if case == leader:
                break
            if case in axis_of and (axis := axis_of[case]) not in changes:
                change = {axis: value_of(case, axis)}
                if pile := self._space.moved(leader, **changes, **change):
                    changes |= change
                    piles.append(pile)
        return piles

    def _varied_shortlist(self, times: Times[GemmCase]) -> list[GemmCase]:
        """The goal's short list, but with room for several tiles, and for the simplest of the best."""
        search, baseline, seen = self._search, self._baseline, Counter[str]()
        # A setting that changes no time at all makes nothing new to try on a board.
        ranked = best_first(times, baseline)
        distinct = first_of_each(ranked, lambda case: (case.kernel.tile, times[case][DEFAULT]))
        varied = {baseline: times[baseline]}
        for case in distinct.values():
            seen[case.kernel.tile] += 1
            if seen[case.kernel.tile] <= _FINALISTS_OF_A_TILE:
                varied[case] = times[case]
        favourites = [search.goal.choose(times, baseline), best_that_builds(search, times)]
        listed = [*favourites, *search.goal.shortlist(varied, baseline, search.effort.finalists)]
        chosen = list(dict.fromkeys(filter(None, listed)))[: search.effort.finalists]
        return [case for case in self._judged if case in chosen]


def best_that_builds(search: Search[GemmCase], times: Times[GemmCase]) -> GemmCase | None:
    """The choice among those that the framework builds as it stands. None if the baseline is not one."""
    if not search.baseline or search.baseline.build_faults():
        return None
    return search.goal.choose(
        {case: times[case] for case in times if not case.build_faults()}, search.baseline
    )


def _passes_safe_capacity(case: GemmCase) -> bool:
    """Only then can a smaller share of L2 put a finalist beyond a cliff."""
    working_set = sum(size or 0 for size in case.describe().operands.values())
    return working_set > SAFETY_RATIO * case.soc.l2_size_bytes


def _cost(case: GemmCase) -> int:
    """Of one simulation, in panels. Effort depends on this and not on the clock, so that answers repeat."""
    soc, copies = case.soc, copies_of(case.gemm, case.kernel, case.soc)
    strided = [copies[name] for name in "ab" if copies[name].strided]
    shared = (
        any(copy.pitch_bytes % soc.line_size_bytes for copy in strided)
        or (soc.sectors_per_line > 1 and any(copy.row_bytes % soc.line_size_bytes for copy in strided))
        or why_line_cache_falls_short(soc)
    )
    return max(1, panel_count(case.gemm, case.kernel)) * (SHARED_LINES_COST if shared else 1)
