"""The space of kernels that `tune_tiles` searches, and the moves from one point of it to another.

A point is a GemmCase. Its axes are the three sides of the tile, the buffers, split-K, bypass and the order.

Unless `vary` replaces them, an axis has the usual values of tile_limits.py and the value of the user's
kernel. Bypass has every set of A, B and C. The choices are cut down to what the framework builds, except for
constraints that the user's kernel breaks too.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product
from math import log, prod
from typing import Any

from l2sim.base.errors import InputError
from l2sim.frameworks.defaults import framework_of
from l2sim.frameworks.framework import ORDER
from l2sim.frameworks.upstream import alignment_of
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, ceil_div
from l2sim.problems.kernel import staged
from l2sim.schedules.bands import NGroup
from l2sim.schedules.families import ScheduleLike, as_schedule
from l2sim.schedules.k_splits import KSplit, SingleCoreSplitK, StreamK
from l2sim.schedules.plan import count_tiles
from l2sim.schedules.schedule import Grid, Schedule, width_of
from l2sim.search.tuning.baseline import editable_kernel
from l2sim.search.tuning.tile_limits import (
    SPLITS,
    BufferLimits,
    VectorConsumer,
    least_single_core_us,
    least_time_us,
    usual_sides,
)
from l2sim.workloads.candidates import Schedules, entries_of, list_schedules, orders_beside
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.vary import Vary, parse_vary

TILE_AXES = ("tile_m", "tile_n", "tile_k")
KERNEL_AXES = (*TILE_AXES, "buffers", "split_k", "bypass")
AXES = (*KERNEL_AXES, ORDER)
MAX_TILE_CHOICES = 20_000
_BUFFERS = (2, 3, 4)
_K_SPLITS = {family.family: family for family in (StreamK, SingleCoreSplitK)}
_SCREENED_SPLITS = 2  # Each tile is screened with this many of the splits that leave fewest cores idle.
# A split is screened up to the first number of waves, and is a move up to the second.
_FEW_WAVES, _MANY_WAVES = 4, 32
_FEW_SLICES = 2  # This many slices are a move however many waves they make.


class TileSpace:
    """The kernels and orders that may take the place of the user's. The arguments are as for `tune_tiles`.

    Attributes:
        kernel: The user's kernel, or a copy of CANN's. It supplies the settings that are not searched.
        values: The choices on each axis of the kernel. The orders are not here, since they depend on the
            tile.
        waived: The framework's constraints that a point may break. At first they are the constraints on
            whatever the user asked to vary.
        excluded: The tiles that the search has dropped.
        k_splits: The families that cut K, which algorithms.py may try once this space has been searched.
    """

    def __init__(
        self,
        gemm: Gemm,
        soc: Soc,
        given: Kernel,
        schedules: Schedules,
        vary: Vary | None,
        vector: str | None,
        schedule: ScheduleLike | None = None,
    ) -> None:
        # A schedule that cuts K is part of the kernel, so the whole space keeps to its family.
        order = None if schedule is None else as_schedule(schedule)
        self._k_split = order if isinstance(order, KSplit) else None
        start = GemmCase.of(gemm, soc, self._k_split, given)
        self.gemm, self.soc, self._schedules = start.gemm, soc, orders_beside(start.schedule, schedules)
        self.k_splits = list(_K_SPLITS.values())
        if schedules:
            # The kernel that has another family's scheduler is no point of this space.
            entries = entries_of(schedules)
            names = [
                name
                for name, family in _K_SPLITS.items()
                if name in entries and not isinstance(order, family)
            ]
            self.k_splits = [_K_SPLITS[name] for name in names]
            if names and not given.chosen_by:
                self._schedules = [entry for entry in entries if entry not in names] or [
                    order or start.schedule
                ]
        self.kernel = kernel = editable_kernel(self.gemm, soc, start.kernel)
        self.limits = BufferLimits(self.gemm, soc, None if vector is None else VectorConsumer.parse(vector))
        self.framework = framework_of(self.gemm, kernel, soc, self._k_split)
        asked = parse_vary(vary or {}, KERNEL_AXES, lambda axis: Kernel.lookup(axis).kind)
        self._given_axes = {*asked, *([ORDER] if schedules else [])}
        self.values = self._usual_values() | asked
        self.waived = {*self._given_axes, *(["l0_depth"] if "tile_k" in asked else [])}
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
            "split_k": SPLITS if self.gemm.weights == 1 and not self._k_split else (1,),
            "bypass": [some for count in range(4) for some in combinations(operands, count)],
        }
        for axis in usual.keys() & self.framework.limits.keys():
            usual[axis] = [value for value in usual[axis] if value in self.framework.limits[axis]]
        # With one buffer, L1 would have room for tiles that nobody should run.
        current = {axis: getattr(self.kernel, axis) for axis in usual} | {
            "buffers": max(2, self.kernel.buffers)
        }
        return {axis: list(dict.fromkeys([*values, current[axis]])) for axis, values in usual.items()}

    def is_free(self, axis: str) -> bool:
        """Return whether the caller has left the choices on this axis to the search."""
        return axis not in self._given_axes

    def least_time_us(self, kernel: Kernel) -> float:
        """Return a floor under the kernel's time in any of this space's orders."""
        on_one_core = isinstance(self._k_split, SingleCoreSplitK)
        return (least_single_core_us if on_one_core else least_time_us)(self.gemm, kernel, self.soc)

    def kernels(self) -> Iterator[Kernel]:
        """Return a kernel for each tile, with the fewest buffers and otherwise most like the user's."""
        rest = {axis: self._usual(axis) for axis in ("split_k", "bypass")}
        plain = self.kernel.replace(buffers=min(self.values["buffers"]), **rest)
        return (plain.replace(tile=tile) for tile in product(*(self.values[axis] for axis in TILE_AXES)))

    def listed(self) -> list[GemmCase] | None:
        """Return every point if the axes allow only one kernel, so that only its order is left to search."""
        if any(len(values) > 1 for values in self.values.values()):
            return None
        only = self.point(next(self.kernels()))
        return [only.with_schedule(order) for order in list_schedules(self._schedules, only.grid).values()]

    def _usual(self, axis: str) -> Any:
        current = getattr(self.kernel, axis)
        return current if current in self.values[axis] else self.values[axis][0]

    def point(self, kernel: Kernel, schedule: Schedule | None = None) -> GemmCase:
        """Return the case for this kernel, with a depth of step that fits L0.

        Its order is `schedule`, if this tile has that order. Otherwise it is the first of the same family
        (unless that is n-group), or the framework's default, or the first that the tile has.
        """
        kernel = self._staged(kernel)
        orders, default = self.orders(kernel), self.default_order(kernel)
        keeps_family = type(schedule) is not NGroup
        same_family = (order for order in orders.values() if keeps_family and type(order) is type(schedule))
        chosen = orders.get(str(schedule)) or next(same_family, None) or orders.get(str(default))
        return GemmCase(self.gemm, self.soc, chosen or next(iter(orders.values()), default), kernel)

    def default_order(self, kernel: Kernel) -> Schedule:
        """Return the framework's default order, as it would be for the tallest group."""
        grid = Grid.largest(self.gemm, kernel, self.soc)
        default = self._k_split or self.framework.default(grid)
        with suppress(InputError):  # Running the order will report the fault.
            return default.resolve(grid)
        return default

    def _staged(self, kernel: Kernel) -> Kernel:
        kernel = kernel.replace(l0_depth=self.kernel.l0_depth)
        return staged(self.gemm, self.framework.with_steps(kernel) if self._ties_steps else kernel, self.soc)

    def faults(self, kernel: Kernel) -> set[str]:
        """Return the constraints that this kernel breaks in the framework's default order."""
        grid = Grid.largest(self.gemm, self._staged(kernel), self.soc)
        return set(self.framework.faults(grid, self.framework.default(grid)))

    def builds(self, kernel: Kernel) -> bool:
        return self.faults(kernel) <= self.waived

    def orders(self, kernel: Kernel) -> dict[str, Schedule]:
        """Return the orders for this tile.

        Bands far wider than a wave differ little, so few of them are kept.
        """
        if (key := (kernel.tile_m, kernel.tile_n)) not in self._orders:
            grid = Grid.largest(self.gemm, kernel, self.soc)
            try:
                listed = list_schedules(self._schedules, grid)
            except InputError:
                if not self._orders:
                    raise
                listed = {}
            step, whole = 2 * grid.cores, (grid.tiles_m, grid.tiles_n)

            def is_kept(width: int) -> bool:
                return len(listed) <= step or width < step or width % step == 0 or width in whole

            self._orders[key] = {
                text: order for text, order in listed.items() if is_kept(width_of(order) or 1)
            }
        return self._orders[key]

    def splits_to_screen(self, kernel: Kernel) -> list[Kernel]:
        """Return the kernel and, if its tiles make few waves, the splits that leave fewest cores idle."""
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
        """Return the point with these axes changed, unless it leaves the space or overflows a buffer."""
        schedule = changes.pop(ORDER, case.schedule)
        kernel = case.kernel.replace(**changes)
        inside = all(getattr(kernel, axis) in self.values[axis] for axis in KERNEL_AXES)
        if not inside or kernel.tile in self.excluded or self.limits.exceeded_by(kernel):
            return None
        if not self.builds(kernel):
            return None
        return self.point(kernel, schedule)

    def along(self, case: GemmCase, axis: str) -> list[GemmCase]:
        """Return every other point that differs from the case on this one axis."""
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

    def grown(self, case: GemmCase) -> list[GemmCase]:
        """Return the case with each size in turn grown until a buffer is full.

        Each size is also grown after one of the others has shrunk by a step to make room.
        """
        sizes = (*TILE_AXES, "buffers")
        largest = []
        for growing, shrinking in product(sizes, repeat=2):
            smaller = [value for value in self.values[shrinking] if value < getattr(case.kernel, shrinking)]
            room = {shrinking: max(smaller)} if smaller and shrinking != growing else {}
            larger = sorted(value for value in self.values[growing] if value > getattr(case.kernel, growing))
            moves = (self.moved(case, **room, **{growing: value}) for value in reversed(larger))
            largest.append(next(filter(None, moves), None))
        return list(filter(None, largest))

    def nearest(self, kernels: Sequence[Kernel]) -> Kernel:
        """Return the kernel most like the user's. A change of depth counts for less than one of M or N."""

        def distance(kernel: Kernel) -> tuple[float, float]:
            m, n, k = (abs(log(getattr(kernel, axis) / getattr(self.kernel, axis))) for axis in TILE_AXES)
            return round(m + n, 9), k

        return min(kernels, key=distance)
