"""Climbs through a space of tiles that is too large to screen whole.

The analytic engine proposes moves from one point to the next, and an event engine judges them. The stages
are: the baseline; each height of tile, for experts; a screen of all the tiles; then rounds of moves along one
axis, of those moves combined, and of sizes grown to fill the buffers; and last, each change undone.

A tile is skipped if its loads or its multiplies alone would outlast the best time so far. If the tensors
overflow the safe share of L2, and a plausible board has only that share, every step is judged at both
capacities. Experts get a stage of their own because an expert's weights are loaded again for each of its row
tiles.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from l2sim.frameworks.framework import ORDER
from l2sim.hardware import DEFAULT
from l2sim.problems import Kernel
from l2sim.schedules.budget import SAFETY_RATIO
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.goals import NOISE, Times, best_first, mean_us
from l2sim.search.tuning.ranking import RowTile, Step, first_of_each
from l2sim.search.tuning.search import Search
from l2sim.search.tuning.setups import tile_run_cost
from l2sim.search.tuning.tile_limits import BufferUse
from l2sim.search.tuning.tile_space import AXES, TileSpace
from l2sim.workloads.gemm import GemmCase

_MAX_ROUNDS = 8
# The breadth is how many moves are simulated on each axis in a round. It is smaller for a larger problem.
_LEAST_BREADTH, _MOST_BREADTH = 2, 6
_PANELS_PER_AXIS = 2**18
_MARGIN_PER_MOVE = 0.015  # A move is simulated if its estimate trails by at most this times the breadth.
_SHORT_ROWS_MARGIN = 0.03  # A tile with short rows stays if it screens this close to the best with long rows.
_LEADERS = 3  # A round starts from at most this many of the best tiles.
_FINALISTS_OF_A_TILE = 3  # At most this many finalists share a tile.
_tile_of = attrgetter("kernel.tile")


class Climb:
    """The Space of a search of tiles. It starts from the `fitting` kernels, and records its course.

    Attributes:
        steps: The best kernel after each stage. Its flags are relative to the kernel `given`.
        row_tiles: For experts, what each height of tile does.
        short_rows: The tiles that were dropped for loading rows shorter than a line.
    """

    def __init__(
        self, space: TileSpace, baseline: GemmCase, fitting: Sequence[Kernel], given: Kernel
    ) -> None:
        self.steps: list[Step] = []
        self.row_tiles: list[RowTile] = []
        self.short_rows: list[BufferUse] = []
        self._space, self._baseline, self.fitting, self._given = space, baseline, fitting, given
        self._judged: dict[GemmCase, Mapping[str, float]] = {}
        self._breadth = max(_LEAST_BREADTH, min(_MOST_BREADTH, _PANELS_PER_AXIS // tile_run_cost(baseline)))

    def finalists(self, search: Search[GemmCase]) -> list[GemmCase]:
        self._search = search
        self._assumptions = (
            search.chips.screening_chips if _passes_safe_capacity(self._baseline) else [DEFAULT]
        )
        self._judge("baseline", [self._baseline])
        if self._space.gemm.group_rows:
            self._try_row_tiles()
        self._screen()
        self._climb()
        return self._varied_shortlist(self._judged)

    def _judge(self, stage: str, cases: Iterable[GemmCase]) -> None:
        """Simulate those of the cases that are new, and record the stage."""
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
        """Judge every height of tile on the experts' real rows. N and K stay as near the user's as fits."""
        space, cases = self._space, []
        for rows in sorted({kernel.tile_m for kernel in self.fitting}):
            kernels = [kernel for kernel in self.fitting if kernel.tile_m == rows]
            long_rows = [kernel for kernel in kernels if not space.limits.short_rows_of(kernel)]
            cases.append(space.point(space.nearest(long_rows or kernels)))
        self._judge("row tile", cases)
        self.row_tiles = [
            RowTile.of(case, self._judged[case][DEFAULT]) for case in cases if case in self._judged
        ]

    def _screen(self) -> None:
        """Rank the tiles analytically, drop those that lose with short rows, and judge the best."""
        space, to_beat_us = self._space, self._time_to_beat_us()
        hopeful = [kernel for kernel in self.fitting if space.least_time_us(kernel) < to_beat_us]
        points = [space.point(split) for kernel in hopeful for split in space.splits_to_screen(kernel)]
        times_us = self._estimates(points, [DEFAULT])
        fastest = first_of_each(times_us, _tile_of)

        short = {kernel.tile: use for kernel in self.fitting if (use := space.limits.short_rows_of(kernel))}
        if long_rows_us := [times_us[case] for tile, case in fastest.items() if tile not in short]:
            limit_us = long_rows_us[0] * (1 + _SHORT_ROWS_MARGIN)
            kept = {tile for tile, case in fastest.items() if times_us[case] <= limit_us}
            space.excluded = short.keys() - kept - {self._baseline.kernel.tile}
        self.short_rows = [use for tile, use in short.items() if tile in space.excluded]
        best = [case for tile, case in fastest.items() if tile not in space.excluded][: 3 * self._breadth]
        orders = (self._promising(case, space.along(case, ORDER))[:1] for case in best[: self._breadth + 1])
        self._judge("screen", [*best, *(case for cases in orders for case in cases)])

    def _climb(self) -> None:
        """Make rounds of moves until one gains less than the noise.

        Each round starts from the best few tiles. The first round also starts from the baseline.
        """
        for number in range(1, _MAX_ROUNDS + 1):
            before = self._ranked()[0]
            leaders = list(first_of_each(self._ranked(), _tile_of).values())[: min(_LEADERS, self._breadth)]
            if number == 1 and self._baseline not in leaders:
                leaders.append(self._baseline)
            moves = {(leader, axis): self._moves(leader, axis) for leader in leaders for axis in AXES}
            self._judge(
                f"round {number}: one axis at a time", (move for some in moves.values() for move in some)
            )
            combinations = [
                combination for leader in leaders for combination in self._combined(leader, moves)
            ]
            self._judge(f"round {number}: combined", combinations)
            best = self._ranked()[0]
            self._judge(f"round {number}: pushed to a wall", self._promising(best, self._space.grown(best)))
            if mean_us(self._judged[before]) < mean_us(self._judged[self._ranked()[0]]) * (1 + NOISE):
                break
        best = self._ranked()[0]
        undone = (self._space.moved(best, **{axis: _value_of(self._baseline, axis)}) for axis in AXES)
        self._judge("each change undone", filter(None, undone))

    def _moves(self, case: GemmCase, axis: str) -> list[GemmCase]:
        # Time is a sawtooth in the width, which the analytic engine sees least well.
        return self._promising(case, self._space.along(case, axis), 2 if axis == ORDER else 1)

    def _promising(self, origin: GemmCase, moves: Sequence[GemmCase], effort: int = 1) -> list[GemmCase]:
        """Return the few moves from `origin` that the analytic engine finds worth simulating."""
        to_beat_us = self._time_to_beat_us()
        hopeful = [
            move
            for move in moves
            if move not in self._judged and self._space.least_time_us(move.kernel) < to_beat_us
        ]
        times_us = self._estimates([origin, *hopeful], self._assumptions)
        limit_us = times_us.pop(origin) * (1 + _MARGIN_PER_MOVE * self._breadth)
        return [move for move, time_us in times_us.items() if time_us <= limit_us][: effort * self._breadth]

    def _estimates(self, cases: Sequence[GemmCase], assumptions: Sequence[str]) -> dict[GemmCase, float]:
        """Return each case's worst analytic time over the assumptions, with the fastest case first."""
        times = self._search.times(cases, assumptions, self._search.analytic_model)
        worst_us = {case: max(times_us.values()) for case, times_us in times.items()}
        return dict(sorted(worst_us.items(), key=lambda item: item[1]))

    def _combined(
        self, leader: GemmCase, moves: dict[tuple[GemmCase, str], list[GemmCase]]
    ) -> list[GemmCase]:
        """Return the leader with the best move of each axis added one by one, the largest gain first."""
        changes: dict[str, Any] = {}
        combinations = []
        axis_of = {move: axis for axis in AXES for move in moves[leader, axis]}
        for case in self._ranked():
            if case == leader:
                break
            if case in axis_of and (axis := axis_of[case]) not in changes:
                change = {axis: _value_of(case, axis)}
                if combination := self._space.moved(leader, **changes, **change):
                    changes |= change
                    combinations.append(combination)
        return combinations

    def _varied_shortlist(self, times: Times[GemmCase]) -> list[GemmCase]:
        """Return the goal's short list, but with room for several tiles and for the simplest of the best."""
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
    """Return the choice among the cases that the framework builds, or None if the baseline does not build."""
    if not search.baseline or search.baseline.build_faults():
        return None
    return search.goal.choose(
        {case: times[case] for case in times if not case.build_faults()}, search.baseline
    )


def _passes_safe_capacity(case: GemmCase) -> bool:
    """Return whether the tensors overflow the safe share of L2, so that the share can matter."""
    working_set = sum(size or 0 for size in case.describe().operands.values())
    return working_set > SAFETY_RATIO * case.soc.l2_size_bytes


def _value_of(case: GemmCase, axis: str) -> Any:
    return case.schedule if axis == ORDER else getattr(case.kernel, axis)
