"""Tries other algorithms against the answer of a search of tiles, and ranks them.

They are stream-K, split-K on one core, unequal stages in L1 for A and B, and four stages in L0. Each is tried
only if the kernel's framework can build it, and gets a handful of tiles and orders, not a climb of its own.

The climb's answer is the baseline of this second search. So another algorithm is recommended only if it
clearly beats the best kernel without it, on every plausible board.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product

from l2sim.base.errors import InputError
from l2sim.frameworks.catlass.catalogue import SINGLE_CORE
from l2sim.frameworks.defaults import framework_of
from l2sim.frameworks.framework import ORDER
from l2sim.hardware import DEFAULT
from l2sim.problems import Kernel, ceil_div
from l2sim.problems.kernel import MAX_L0_BUFFERS, staged
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.schedules.k_splits import KSplit, SingleCoreSplitK, StreamK
from l2sim.schedules.schedule import Schedule
from l2sim.search.tuning.goals import is_clearly_faster
from l2sim.search.tuning.ranking import first_of_each
from l2sim.search.tuning.search import Search
from l2sim.search.tuning.setups import set_up_for_tiles
from l2sim.search.tuning.tile_space import KERNEL_AXES, TILE_AXES, TileSpace
from l2sim.workloads.gemm import GemmCase

_LARGE_TILES = 3  # So many of the tiles that load least are tried, beside those that the search has found.
_WIDTHS = (3, 1, 2, 4, 6, 8, 12)
_SINGLE_CORE_WIDTHS = (20, 8, 4)
_SIMULATED = 2  # An event engine runs so many kernels of each algorithm.
_ON_BOARDS = 2  # So many of the algorithms that are ahead are compared on the plausible boards.
_MORE_STAGES = ((2, 4), (4, 2), (2, 3), (3, 2))
_FEWER_STAGES = ((1, 2), (2, 1))  # These make room for panels that are twice as deep.
_DOUBLE_BUFFERED = {"buffers": 2, "a_buffers": None, "b_buffers": None}


def algorithm_of(case: GemmCase) -> str:
    """Name the case's algorithm. How it divides K counts before its stages."""
    a_stages, b_stages = case.kernel.l1_stages
    names = {
        "torch.matmul": case.kernel.chosen_by,
        "stream-K": isinstance(case.schedule, StreamK),
        "split-K on one core": isinstance(case.schedule, SingleCoreSplitK),
        "split-K": case.kernel.split_k != 1,
        "unequal L1 stages": a_stages != b_stages,
        "four L0 stages": min(case.kernel.l0_stages) == MAX_L0_BUFFERS,
    }
    return next((name for name, applies in names.items() if applies), "whole tiles")


def best_algorithm(space: TileSpace, search: Search[GemmCase], best: GemmCase) -> GemmCase:
    """Return the answer once other algorithms have been tried, and add their times to the finished search."""
    second = set_up_for_tiles(search.runner, search.model, best, search.chips)
    answer = second.best(_Rivals(space, best)) or best
    search.score(second.scores, [DEFAULT], search.model)
    search.finalists = {**search.finalists, **second.finalists}
    if answer != best and best == search.baseline:
        search.on_boards = second.on_boards
    elif answer != best:
        # The two searches may have timed the boards by different models, so only the ratio is carried over.
        new_us, old_us = second.on_boards[answer], second.on_boards[best]
        times_us = {
            board: time * (new_us[board] / old_us[board]) for board, time in search.on_boards[best].items()
        }
        search.on_boards = {**search.on_boards, answer: times_us}
    return answer


class _Rivals:
    """The Space of kernels that differ from `best` in their algorithm."""

    def __init__(self, space: TileSpace, best: GemmCase) -> None:
        self._space, self._best = space, best

    def finalists(self, search: Search[GemmCase]) -> list[GemmCase]:
        cases = [*self._with_unequal_stages(search), *self._with_four_l0_stages()]
        if self._best.gemm.is_plain:
            cases += self._with_other_schedules(search)
        times = search.score([self._best, *cases], [DEFAULT], search.model)
        ranked = sorted(times, key=lambda case: times[case][DEFAULT])
        leaders = first_of_each(ranked, algorithm_of).values()
        return [case for case in leaders if is_clearly_faster(times[case], times[self._best])][:_ON_BOARDS]

    def _with_unequal_stages(self, search: Search[GemmCase]) -> list[GemmCase]:
        """Return the most promising kernel with more stages for A, and the one with more for B."""
        kernel = self._best.kernel
        if not self._space.is_free("buffers") or kernel.resident or self._is_single_core:
            return []
        depths = (
            (kernel.tile_k, _MORE_STAGES),
            (2 * kernel.tile_k, _FEWER_STAGES),
            (kernel.tile_k // 2, _MORE_STAGES),
        )
        kernels = (
            kernel.replace(tile_k=tile_k, buffers=2, a_buffers=a_stages, b_buffers=b_stages)
            for tile_k, pairs in depths
            if tile_k in self._space.values["tile_k"]
            for a_stages, b_stages in pairs
        )
        # The analytic engine sees only the lesser number of stages, so of equal times the first listed wins.
        times_us = search.estimates_us(self._usable(kernels, [self._best.schedule]))
        ranked = sorted(times_us, key=times_us.__getitem__)
        return list(
            first_of_each(ranked, lambda case: min(case.kernel.l1_stages) == case.kernel.a_buffers).values()
        )

    def _with_four_l0_stages(self) -> list[GemmCase]:
        kernel = self._best.kernel.replace(l0_buffers=MAX_L0_BUFFERS, l0a_buffers=None, l0b_buffers=None)
        return list(self._usable([kernel], [self._best.schedule])) if self._space.is_free("buffers") else []

    @property
    def _is_single_core(self) -> bool:
        return isinstance(self._best.schedule, SingleCoreSplitK)

    def _with_other_schedules(self, search: Search[GemmCase]) -> Iterator[GemmCase]:
        """Yield the few kernels of each other way to divide K that the analytic engine finds fastest."""
        current = self._best.schedule
        if StreamK in self._space.k_splits and not isinstance(current, StreamK):
            orders = [StreamK(width, direction) for width in _WIDTHS for direction in (0, 1)]
            yield from self._fastest(search, self._large_tiles(self._adapted(orders[0])), orders)
        if SingleCoreSplitK in self._space.k_splits and not self._is_single_core:
            start = self._adapted(SingleCoreSplitK())
            start = start.replace(**_DOUBLE_BUFFERED).replace(
                **SINGLE_CORE.usual_settings(self._best.gemm, start, self._best.soc)
            )
            turned = start.replace(
                tile=(start.tile_n, start.tile_m), a_buffers=start.b_buffers, b_buffers=start.a_buffers
            )
            for kernel in (start, turned):
                # The bands must run so that successive tiles share the input that has one buffer.
                direction = int(kernel.a_buffers == 1)
                yield from self._fastest(
                    search, [kernel], [SingleCoreSplitK(width, direction) for width in _SINGLE_CORE_WIDTHS]
                )[:1]
        if isinstance(current, KSplit) and self._space.is_free(ORDER):
            bands = [family(width) for width in _WIDTHS for family in (MGroup, NGroup)]
            yield from self._fastest(search, self._large_tiles(self._adapted(bands[0])), bands)

    def _adapted(self, schedule: Schedule) -> Kernel:
        """Return the best kernel so far, changed as far as the framework's kernel for this schedule needs."""
        gemm, soc = self._best.gemm, self._best.soc
        kernel = self._best.kernel.replace(split_k=1, resident=None)
        if self._is_single_core:
            kernel = kernel.replace(**_DOUBLE_BUFFERED, accumulators=1, acc_wall="hard", unit_flag=True)
        framework = framework_of(gemm, kernel, soc, schedule)
        if framework != framework_of(gemm, kernel, soc):
            kernel = kernel.replace(**framework.usual_settings(gemm, kernel, soc))
        limits = framework.limits.items()
        return kernel.replace(
            **{key: values[0] for key, values in limits if getattr(kernel, key) not in values}
        )

    def _large_tiles(self, kernel: Kernel) -> list[Kernel]:
        """Return the kernel with the tiles that load least, and with those that the search has found."""
        space, gemm = self._space, self._best.gemm

        def loads(tile: tuple[int, ...]) -> tuple[int, int]:
            rows, columns, depth = tile
            return gemm.m * ceil_div(gemm.n, columns) + gemm.n * ceil_div(gemm.m, rows), -depth

        tiles = sorted(product(*(space.values[axis] for axis in TILE_AXES)), key=loads)
        fitting = (
            other for tile in tiles if not space.limits.exceeded_by(other := kernel.replace(tile=tile))
        )
        large = islice((other for other in fitting if not space.limits.short_rows_of(other)), _LARGE_TILES)
        known = (kernel.replace(tile=other.tile) for other in (self._best.kernel, space.kernel))
        return [kernel, *known, *large]

    def _fastest(
        self, search: Search[GemmCase], kernels: Sequence[Kernel], orders: Sequence[Schedule]
    ) -> list[GemmCase]:
        """Find the best kernel in the first two orders, and return it in its best few orders of all."""
        times_us = search.estimates_us(self._usable(kernels, orders[:2]))
        if not times_us:
            return []
        leader = min(times_us, key=times_us.__getitem__)
        times_us |= search.estimates_us(self._usable([leader.kernel], orders))
        return sorted(times_us, key=times_us.__getitem__)[:_SIMULATED]

    def _usable(
        self, kernels: Iterator[Kernel] | Sequence[Kernel], orders: Sequence[Schedule]
    ) -> Iterator[GemmCase]:
        """Yield each kernel in each order, if it keeps to `vary`, fits, and has no new fault."""
        space, best = self._space, self._best
        for kernel, order in product(kernels, orders):
            is_allowed = all(
                space.is_free(axis) or getattr(kernel, axis) in space.values[axis] for axis in KERNEL_AXES
            )
            if not is_allowed or space.limits.exceeded_by(kernel):
                continue
            case = replace(best, kernel=staged(best.gemm, kernel, best.soc), schedule=order)
            # An order that the framework lacks is tried only if the user has it or has asked for it.
            may_lack_order = order == best.schedule or not space.is_free(ORDER)
            lacks_order = ORDER in case.build_faults() and not may_lack_order
            if lacks_order or case.faults_beyond(best).keys() - {ORDER}:
                continue
            with suppress(InputError):
                order.resolve(case.grid)
                # With no tiles left over, stream-K is the plain kernel under another name.
                if not isinstance(order, StreamK) or case.grid.tiles % case.grid.cores:
                    yield case
