"""The space that `tune_tiles` searches, and the moves from one point of it to the next."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from math import log, prod
from typing import Any

from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError, unknown
from l2sim.schedules.bands import NGroup
from l2sim.schedules.plan import count_tiles
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.settings.values import TEXT, as_list, several
from l2sim.tuning.tiles import SPLITS, Use, Walls, staged, usual_sides
from l2sim.tuning.widths import Schedules, list_schedules
from l2sim.workload.arithmetic import ceil_div
from l2sim.workload.kernel import Kernel

TILE_AXES = ("tile_m", "tile_n", "tile_k")
KERNEL_AXES = (*TILE_AXES, "buffers", "split_k", "bypass")
SCHEDULE = "schedule"
AXES = (*KERNEL_AXES, SCHEDULE)
MAX_TILE_CHOICES = 20_000
MAX_AXIS_VALUES = 256
_BUFFERS = (2, 3, 4)
_SCREENED_SPLITS = 2
_FEW_WAVES, _MANY_WAVES = 4, 32
_FEW_SLICES = 2

Vary = Mapping[str, object]


class TileSpace:
    """`values` lists the choices on each axis of the kernel. The schedules depend on the tile."""

    def __init__(
        self,
        kernel: Kernel,
        walls: Walls,
        schedules: Schedules,
        vary: Vary | None,
    ) -> None:
        self.kernel, self.walls, self._schedules = kernel, walls, schedules
        self.gemm, self.soc = walls.gemm, walls.soc
        self.values = self._usual_values() | _parse_vary(vary or {})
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
        """With its staging derived, and `schedule` if this tile has it, or else the recipe's or the first."""
        kernel = staged(self.gemm, kernel.replace(l0_depth=self.kernel.l0_depth), self.soc)
        orders = self.orders(kernel)
        recipe = NGroup().resolve(Grid.largest(self.gemm, kernel, self.soc))
        kin = (order for order in orders.values() if type(order) is type(schedule) is not NGroup)
        chosen = orders.get(str(schedule)) or next(kin, None) or orders.get(str(recipe))
        return GemmCase(self.gemm, self.soc, chosen or next(iter(orders.values()), recipe), kernel)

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
                or (width := getattr(order, "width", None) or 1) < step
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
        return [kernel, *(kernel.replace(split_k=slices) for slices in splits[:_SCREENED_SPLITS])]

    def moved(self, case: GemmCase, **changes: Any) -> GemmCase | None:
        """The point with these axes changed, unless it is outside the space or past a wall."""
        schedule = changes.pop(SCHEDULE, case.schedule)
        kernel = case.kernel.replace(**changes)
        inside = all(getattr(kernel, axis) in self.values[axis] for axis in KERNEL_AXES)
        if not inside or kernel.tile in self.excluded or self.walls.hit_by(kernel):
            return None
        return self.point(kernel, schedule)

    def along(self, case: GemmCase, axis: str) -> list[GemmCase]:
        """Every other point that differs on this one axis."""
        values = self.orders(case.kernel).values() if axis == SCHEDULE else self.values[axis]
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

    def sifted(self) -> tuple[list[Kernel], list[Use]]:
        """The kernels that fit, and the wall that each of the others hit."""
        walls = [(kernel, self.walls.hit_by(kernel)) for kernel in self.kernels()]
        return [kernel for kernel, wall in walls if not wall], [wall for _, wall in walls if wall]


def value_of(case: GemmCase, axis: str) -> Any:
    return case.schedule if axis == SCHEDULE else getattr(case.kernel, axis)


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
