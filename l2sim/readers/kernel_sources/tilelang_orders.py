"""Finds the order of a TileLang kernel's tiles, from the index at which the kernel stores each tile.

That index is a formula in the number of a core or a loop. It is worked out for every tile, and the sequence
is compared with the orders that l2sim has. So an order that is written by hand is recognised too.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.problems import Ints, ceil_div
from l2sim.readers.kernel_sources.python import Follower, number_at
from l2sim.readers.kernel_sources.python_values import Call, Formula, Region
from l2sim.readers.kernel_sources.reading import Knob, Reading
from l2sim.readers.kernel_sources.values import Number, Step
from l2sim.schedules.bands import MGroup, NGroup, RowMajor, band_walk
from l2sim.schedules.schedule import MAX_TILES, Schedule
from l2sim.schedules.tilelang import TileLang

_PERSISTENT_WIDTH = 8  # This is the default group_size of T.Persistent.
_SWIZZLE = "{T}.use_swizzle({cid}, {m}, {n}, {k}, {tile_m}, {tile_n}, off={{width}}, dir={{direction}})"


def read_order(reading: Reading, source: Follower, launch: Call, store: Call, calls: Sequence[Call]) -> None:
    """Read the order, and the number of cores if the kernel fixes it. `store` writes a tile of the output."""
    region = store.argument(0 if store.name == "atomic_add" else 1, "dst")
    corner = region.starts[-2:] if isinstance(region, Region) else ()
    if scheduler := next(
        (call for call in calls if re.fullmatch(r"Ascend\w*TileScheduler", call.name)), None
    ):
        _read_scheduler(reading, source, scheduler)
    elif not (reading.sizes["m"].value and reading.sizes["n"].value):
        reading.ignore_order("The order depends on sizes that the source does not fix")
    elif len(corner) == 2 and all(isinstance(each, Formula) for each in corner):
        tiles = [ceil_div(reading.sizes[each].known(each), reading.settings[f"tile_{each}"]) for each in "mn"]
        if tiles[0] * tiles[1] > MAX_TILES:
            raise InputError(f"the problem has more than the limit of {MAX_TILES:,} tiles")
        _Walk(reading, source, launch, store, corner, *tiles).read()
    else:
        reading.ignore_order("The place of a tile is not computed from the core's number alone")


def _argument(source: Follower, call: Call, index: int, keyword: str, default: int) -> Number:
    """Return an argument, or its default with the place at which a patch would add it."""
    if (given := call.argument(index, keyword)) is not None:
        return number_at(given, call)
    assert isinstance(call.node, ast.Call)
    last = max(map(source.spot, (*call.node.args, *call.node.keywords)), default=call.spot)
    return Number(default, (Step(last._replace(start=last.end), form=f", {keyword}={{}}"),))


def _read_scheduler(reading: Reading, source: Follower, call: Call) -> None:
    values = {
        key: reading.take(key, _argument(source, call, len(call.arguments), key, default), is_local=True)
        for key, default in (("group_m", 4), ("xor_n", True), ("snake", True))
    }
    reading.schedule = TileLang(values["group_m"], bool(values["xor_n"]), bool(values["snake"]))
    for key, keyword in (("tile_m", "block_m"), ("tile_n", "block_n")):
        if reading.take(key, number_at(call.keywords.get(keyword), call)) != reading.settings[key]:
            raise InputError(f"{keyword} of the scheduler on {call.spot} is not that of the buffers")
    if (cores := number_at(call.keywords.get("num_cores"), call)).value:
        reading.settings["block_dim"] = reading.take("block_dim", cores)
    if "Grouped" in call.name:
        reading.problem["alignment"] = number_at(call.keywords.get("alignment", Number(256)), call).known(
            "alignment"
        )


class _Walk:
    """The tiles that a kernel stores, in the order in which its cores take them."""

    def __init__(
        self,
        reading: Reading,
        source: Follower,
        launch: Call,
        store: Call,
        corner: Sequence[Formula],
        tiles_m: int,
        tiles_n: int,
    ) -> None:
        self.reading, self.source, self.launch, self.store = reading, source, launch, store
        self.corner, self.tiles_m, self.tiles_n = corner, tiles_m, tiles_n
        # The second index of a launch is the vector core, which only splits a tile.
        self.indices = (corner[0].indices | corner[1].indices) - {(launch, 1)}
        self.makers = {maker for maker, _ in self.indices}

    def read(self) -> None:
        maker = next(iter(self.makers)) if len(self.makers) == 1 else None
        if maker and maker.name.endswith("use_swizzle"):
            schedule = self._swizzled(maker)
        elif maker and maker.name == "Persistent":
            schedule = self._persistent(maker)
        else:
            schedule = self._by_hand()
        if schedule is None:
            self.reading.ignore_order("The order of its tiles is none that l2sim has")
        else:
            self.reading.schedule = schedule
        if self.store.name == "atomic_add" and self.reading.settings.get("split_k", 1) == 1:
            self.reading.problem["accumulate"] = True

    def _tiles(self, values: dict[tuple[Call, int], Any]) -> Ints:
        """Return the row and the column of the tile for these values of the indices."""
        values = dict.fromkeys(self.indices, 0) | {(self.launch, 1): 0} | values
        sides = self.reading.settings["tile_m"], self.reading.settings["tile_n"]
        with np.errstate(all="ignore"):
            places = [each.compute(values) // side for each, side in zip(self.corner, sides, strict=True)]
        return np.array(np.broadcast_arrays(*places, *values.values())[:2])

    def _has_whole_tiles(self) -> bool:
        sizes, settings = self.reading.sizes, self.reading.settings
        return not any(sizes[axis].known(axis) % settings[f"tile_{axis}"] for axis in "mn")

    def _fix_cores(self, cores: Number) -> None:
        if cores.value:
            self.reading.settings["block_dim"] = self.reading.take("block_dim", cores)

    def _swizzled(self, call: Call) -> Schedule | None:
        reading, numbers = self.reading, np.arange(self.tiles_m * self.tiles_n)
        if not self._has_whole_tiles():
            reading.size_fault = f"T.use_swizzle on {call.spot} needs M and N to be multiples of the tile"
            return None
        if not np.array_equal(self._tiles({(call, 0): numbers}), np.divmod(numbers, self.tiles_n)):
            return None
        for index, key in ((4, "tile_m"), (5, "tile_n")):
            if (
                reading.take(key, number_at(call.argument(index, f"block_{key[-1]}"), call))
                != reading.settings[key]
            ):
                return None
        given = call.argument(0, "cid")
        if isinstance(given, Formula) and len(given.indices) > 1:
            self._fix_cores(number_at(self.launch.argument(0, ""), self.launch))
        width = reading.take("width", _argument(self.source, call, 6, "off", 1), is_local=True)
        direction = reading.take("direction", _argument(self.source, call, 7, "dir", 0), is_local=True)
        return (NGroup if direction else MGroup)(width)

    def _persistent(self, call: Call) -> Schedule | None:
        """T.Persistent cuts its last axis into straight bands."""
        self._fix_cores(number_at(call.argument(1, "wave_size"), call))
        width = number_at(call.argument(3, "group_size", Number(_PERSISTENT_WIDTH)), call).known("group_size")
        if len(places := sorted(place for _, place in self.indices)) != 2:
            # Over a single axis, it counts the tiles in turn.
            numbers = np.arange(self.tiles_m * self.tiles_n)
            is_by_rows = np.array_equal(self._tiles({(call, 0): numbers}), np.divmod(numbers, self.tiles_n))
            return RowMajor() if places == [0] and is_by_rows else None
        probe = tuple(self._tiles({(call, places[0]): 1, (call, places[1]): 2}).tolist())
        return {(1, 2): NGroup(width, zigzag=False), (2, 1): MGroup(width, zigzag=False)}.get(probe)

    def _by_hand(self) -> Schedule | None:
        programs = number_at(self.launch.argument(0, ""), self.launch)
        loops = list(self.makers - {self.launch})
        if (
            not programs.value
            or programs.value > MAX_TILES
            or len(loops) > 1
            or any(len(each.arguments) != 1 for each in loops)
        ):
            return None
        count = self.tiles_m * self.tiles_n
        if loops:
            self._fix_cores(programs)
        slices = max(1, programs.value // (count * (self.reading.sizes.get("batch", Number(1)).value or 1)))
        if self.store.name == "atomic_add" and slices > 1:
            self.reading.settings["split_k"] = slices
            self.reading.ignored["atomic adds"] = (
                "The slices of K are simulated with a workspace and a later reduction."
            )
        else:
            slices = 1
        rounds, cores = np.divmod(np.arange(count) * slices, programs.value)
        if not loops and programs.value < count:
            self.reading.size_fault = (
                f"the kernel on {self.launch.spot} launches fewer programs than the problem has tiles; "
                "M and N must be multiples of its tile"
            )
            return None
        tiles = self._tiles({(self.launch, 0): cores} | {(loop, 0): rounds for loop in loops})
        schedule = next((order for order, walk in self._orders(tiles) if np.array_equal(walk, tiles)), None)
        if isinstance(schedule, RowMajor) and not loops and slices == 1 and "batch" not in self.reading.sizes:
            self._offer_swizzle()
        return schedule

    def _orders(self, tiles: Ints) -> Iterator[tuple[Schedule, Any]]:
        """Yield the orders that begin as these tiles do, each with its own tiles."""
        yield RowMajor(), np.divmod(np.arange(tiles.shape[1]), self.tiles_n)
        rows, columns = (max(1, int(np.argmax(np.append(axis, 1) != 0))) for axis in tiles[::-1])
        for zigzag in (True, False):
            yield MGroup(rows, zigzag), band_walk(self.tiles_m, self.tiles_n, rows, zigzag)
            yield NGroup(columns, zigzag), band_walk(self.tiles_n, self.tiles_m, columns, zigzag)[::-1]

    def _offer_swizzle(self) -> None:
        """Tell a patch how to add T.use_swizzle, as the first statement of a kernel that goes row by row."""
        reading, source = self.reading, self.source
        statement = next(
            each
            for each in ast.walk(source.module)
            if isinstance(each, ast.With)
            and any(item.context_expr is self.launch.node for item in each.items)
        )
        target = statement.items[0].optional_vars
        sides = {knob.key: knob.number for knob in reading.knobs if knob.key in ("tile_m", "tile_n")}
        numbers = {**reading.sizes, **sides}
        first = source.spot(statement.body[0])
        text = source.files.text_of(first.file)
        lead = re.search(rb"(\r\n?|\n)[ \t]+\Z", text[: first.start])
        if not (
            lead
            and target
            and self._has_whole_tiles()
            and "is_npu" in self.launch.keywords
            and all(each.trail for each in numbers.values())
        ):
            return
        words = {key: source.files.at(each.trail[0].spot) for key, each in numbers.items()}
        cid, module = (
            ast.unparse(getattr(target, "elts", [target])[0]),
            source.files.at(self.launch.spot).partition(".Kernel")[0],
        )
        if not re.search("[{}]", "".join(words.values())):
            form = f"{cid} = {_SWIZZLE.format(T=module, cid=cid, **words)}{lead[0].decode()}"
            reading.knobs.append(
                Knob("swizzle", Number(0, (Step(first._replace(end=first.start), form=form),)), True)
            )
