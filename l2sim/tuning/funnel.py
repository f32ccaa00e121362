"""The stages of the tile search. The analytic engine proposes, and an event engine judges."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from l2sim.hardware.assumptions import DEFAULT
from l2sim.results import Result
from l2sim.running.progress import Progress, part_of
from l2sim.schedules.schedule import Grid
from l2sim.tuning.ranking import best_first, worst_losses
from l2sim.tuning.search import CONTENDERS, SHARED_LINES_COST
from l2sim.tuning.setups import ANALYTIC, Runner, Setup, kernel_flags
from l2sim.tuning.tile_ranking import NOISE, Step, TileCandidate
from l2sim.tuning.tile_space import AXES, SCHEDULE, TileSpace, value_of
from l2sim.tuning.tiles import copies_of, least_time_us, panel_count
from l2sim.tuning.walls import Use
from l2sim.workload.fit import drains_per_tile
from l2sim.workload.kernel import Kernel

MAX_ROUNDS = 8
_MARGIN_PER_MOVE = 0.015  # times the breadth: a move whose estimate is further behind is not simulated
_FLOOR_MARGIN = 0.03
_PANELS_PER_MOVE = 2**18  # simulated on each axis in a round, so that larger problems try fewer moves
_BREADTH = (2, 6)
_LEADERS = 3
_STAGE_SHARE = 0.15  # of what is left of the progress bar, since the number of stages is not known


class Funnel:
    """`judged` has every setup that has run on the event engine, under each of `assumptions`."""

    def __init__(
        self, space: TileSpace, runner: Runner, base: Setup, assumptions: list[str], progress: Progress | None
    ) -> None:
        self.space, self.runner, self.base, self.assumptions = space, runner, base, assumptions
        self.judged: dict[Setup, TileCandidate] = {}
        self.steps: list[Step] = []
        self._progress, self._done = progress, 0.0
        self._cost = _cost(base, space)
        self._breadth = max(_BREADTH[0], min(_BREADTH[1], _PANELS_PER_MOVE // self._cost))
        self.judge("baseline", [base])

    def candidate(self, setup: Setup, results: dict[str, Result]) -> TileCandidate:
        kernel = setup.kernel
        grid = Grid.largest(setup.gemm, kernel, self.runner.soc)
        others = kernel_flags(self.space.kernel.replace(tile=kernel.tile), kernel)
        return TileCandidate.of(
            setup.schedule,
            grid,
            results,
            kernel=kernel,
            drains=drains_per_tile(setup.gemm, kernel, self.runner.soc),
            flags=shlex.join(["--tile", kernel.tile, *others, "--schedule", str(setup.schedule)]),
        )

    def judge(self, stage: str, setups: Iterable[Setup]) -> None:
        new = [one for one in dict.fromkeys(setups) if one not in self.judged]
        results = self.runner.run(new, self.assumptions, progress=self._next_stage())
        self.judged |= {setup: self.candidate(setup, one) for setup, one in results.items()}
        best = self.judged[self.ranked()[0]]
        self.steps.append(Step(stage, len(results), best.time_us, best.flags))

    def ranked(self) -> list[Setup]:
        setups = {candidate.name: setup for setup, candidate in self.judged.items()}
        return [setups[one.name] for one in best_first(list(self.judged.values()), self.judged[self.base])]

    def screen(self, kernels: Sequence[Kernel]) -> list[Use]:
        """Rank the tiles analytically, and judge the best. Returns those that lose with short rows."""
        space, to_beat = self.space, self.judged[self.ranked()[0]].time_us
        hopeful = [one for one in kernels if least_time_us(space.gemm, one, space.soc) < to_beat]
        points = [space.point(split) for kernel in hopeful for split in space.splits_to_screen(kernel)]
        times_us = self._estimates(points, [DEFAULT], self._next_stage())
        fastest: dict[str, Setup] = {}
        for setup in times_us:
            fastest.setdefault(setup.kernel.tile, setup)

        short = {one.tile: use for one in kernels if (use := space.walls.floor_missed_by(one))}
        if full := [times_us[setup] for tile, setup in fastest.items() if tile not in short]:
            kept = {
                tile for tile, setup in fastest.items() if times_us[setup] <= full[0] * (1 + _FLOOR_MARGIN)
            }
            space.excluded = short.keys() - kept - {self.base.kernel.tile}
        best = [setup for tile, setup in fastest.items() if tile not in space.excluded][: 3 * self._breadth]
        orders = (self._promising(one, space.along(one, SCHEDULE))[:1] for one in best[: self._breadth + 1])
        self.judge("screen", [*best, *(one for some in orders for one in some)])
        return [use for tile, use in short.items() if tile in space.excluded]

    def climb(self) -> None:
        """Round after round, until one gains less than the noise. The first starts from the baseline too."""
        for number in range(1, MAX_ROUNDS + 1):
            before = self.ranked()[0]
            leaders = list(dict.fromkeys([*self._leaders(), *[self.base] * (number == 1)]))
            moves = {(one, axis): self._moves(one, axis) for one in leaders for axis in AXES}
            self.judge(
                f"round {number}: one axis at a time", (move for some in moves.values() for move in some)
            )
            self.judge(
                f"round {number}: combined",
                (one for leader in leaders for one in self._combined(leader, moves)),
            )
            best = self.ranked()[0]
            self.judge(f"round {number}: pushed to a wall", self._promising(best, self.space.pushed(best)))
            losses = worst_losses(list(self.judged.values()))
            if losses[self.judged[before].name] - losses[self.judged[self.ranked()[0]].name] < NOISE:
                break
        best = self.ranked()[0]
        undone = (self.space.moved(best, **{axis: value_of(self.base, axis)}) for axis in AXES)
        self.judge("each change undone", filter(None, undone))

    def _leaders(self) -> list[Setup]:
        """The best setup of each of the best few tiles."""
        best: dict[str, Setup] = {}
        for setup in self.ranked():
            best.setdefault(setup.kernel.tile, setup)
        return list(best.values())[: min(_LEADERS, self._breadth)]

    def _moves(self, setup: Setup, axis: str) -> list[Setup]:
        # Time is a sawtooth in the width, which the analytic engine sees least well.
        return self._promising(setup, self.space.along(setup, axis), 2 if axis == SCHEDULE else 1)

    def _promising(self, origin: Setup, moves: Sequence[Setup], effort: int = 1) -> list[Setup]:
        gemm, soc, to_beat = self.space.gemm, self.space.soc, self.judged[self.ranked()[0]].time_us
        hopeful = [
            one for one in moves if one not in self.judged and least_time_us(gemm, one.kernel, soc) < to_beat
        ]
        times_us = self._estimates(
            [origin, *hopeful], self.assumptions, part_of(self._progress, self._done, self._done)
        )
        limit = times_us.pop(origin) * (1 + _MARGIN_PER_MOVE * self._breadth)
        return [one for one, time_us in times_us.items() if time_us <= limit][: effort * self._breadth]

    def _estimates(
        self, setups: Sequence[Setup], assumptions: list[str], progress: Progress | None
    ) -> dict[Setup, float]:
        """Analytic times, each the worst over the assumptions, fastest first."""
        results = self.runner.run(setups, assumptions, ANALYTIC, progress)
        times_us = {setup: max(one.time_us for one in each.values()) for setup, each in results.items()}
        return dict(sorted(times_us.items(), key=lambda item: item[1]))

    def _combined(self, leader: Setup, moves: dict[tuple[Setup, str], list[Setup]]) -> list[Setup]:
        """The best move of each axis that gained, piled up one by one, the largest gain first."""
        changes: dict[str, Any] = {}
        piles = []
        axis_of = {move: axis for axis in AXES for move in moves[leader, axis]}
        for setup in self.ranked():
            if setup == leader:
                break
            if setup in axis_of and (axis := axis_of[setup]) not in changes:
                change = {axis: value_of(setup, axis)}
                if pile := self.space.moved(leader, **changes, **change):
                    changes |= change
                    piles.append(pile)
        return piles

    def _next_stage(self) -> Progress | None:
        begin, self._done = self._done, self._done + (1 - self._done) * _STAGE_SHARE
        return part_of(self._progress, begin, self._done)

    def contenders(self) -> list[TileCandidate]:
        """Those from which to pick finalists: under every assumption, where that is cheap."""
        if self._cost * CONTENDERS > _PANELS_PER_MOVE:
            return list(self.judged.values())
        setups = [self.base, *self.ranked()[:CONTENDERS]]
        results = self.runner.run(setups, list(self.runner.chips), progress=self._next_stage())
        self.judged |= {setup: self.candidate(setup, one) for setup, one in results.items()}
        return [self.judged[setup] for setup in results]

    def settle(self, setups: Sequence[Setup], progress: Progress | None) -> list[TileCandidate]:
        """Under every open assumption."""
        results = self.runner.run(setups, list(self.runner.chips), progress=progress)
        finalists = {
            setup: replace(self.candidate(setup, one), finalist=True) for setup, one in results.items()
        }
        self.judged |= finalists
        return list(finalists.values())


def _cost(base: Setup, space: TileSpace) -> int:
    """Of one simulation, in panels. Effort depends on this and not on the clock, so that answers repeat."""
    copies = copies_of(base.gemm, base.kernel, space.soc)
    # Panels that share lines are simulated line by line.
    shared = any(
        copies[name].strided and copies[name].pitch_bytes % space.soc.line_size_bytes for name in "ab"
    )
    return max(1, panel_count(base.gemm, base.kernel)) * (SHARED_LINES_COST if shared else 1)
