"""The tiles worth considering, what is known of a tile without simulating it, and the buffers that limit it.

The buffers are those inside one core. Results give them the names that PyPTO does, such as "Mat" for L1.

- Mat (L1) holds the panels of A and B in every buffer. A tile that overflows it is rejected.
- Acc (L0C) holds the tile's sums. A tile that overflows it is rejected, unless `kernel.acc_wall` is "soft".
- Vec (UB) holds the live fragments of a VectorConsumer, and limits the tile only if the user describes one.
- Left and Right (L0A and L0B) reject nothing, because the depth of a step is halved until it fits.
- "floor" is no buffer. It marks a tile that loads rows shorter than a line, which cost as much as whole
  lines. climb.py drops such a tile unless it is nearly as fast as the best tile with long rows.

Sides are rounded up to the cube's edge, and a tile is tried with the fewest buffers allowed.
"""

from dataclasses import asdict, dataclass
from itertools import product
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.notes import Note
from l2sim.base.settings.fields import Settings, parse_assignments, setting
from l2sim.base.settings.values import choice, either, integer
from l2sim.hardware import Soc
from l2sim.problems import EXTENT, Gemm, Kernel, align, ceil_div, dtypes
from l2sim.problems.kernel import l0c_bytes, l1_bytes, staged, staging_bytes, sub_tile
from l2sim.program.tensors import A, B, C, tensors_of
from l2sim.schedules.plan import count_tiles

# These are the choices of tile_m and tile_n.
SIDES = (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 512)
PANEL_ROW_BYTES = (128, 256, 512, 1024, 2048)  # These are the choices of tile_k, as the bytes in a row.
SPLITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24)  # These are the choices of split_k.
MAT, ACC, VEC, SHORT_ROWS = "Mat", "Acc", "Vec", "floor"
BUFFERS = {MAT: "L1", ACC: "L0C", VEC: "UB", "Left": "L0A", "Right": "L0B"}


class Copy(NamedTuple):
    """One operand's full-sized transfer: a panel of A or B, or a tile of C."""

    rows: int
    row_bytes: int
    pitch_bytes: int
    pitch_elements: int
    fractal: bool

    @property
    def size_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def strided(self) -> bool:
        return self.rows > 1 and self.pitch_bytes != self.row_bytes and not self.fractal


def copies_of(gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, Copy]:
    """Return the full-sized transfer of each operand, under the keys "a", "b" and "c"."""
    tensors, (rows, columns) = tensors_of(gemm, 1), sub_tile(gemm, kernel, soc)
    most_rows, depth = extents(gemm)
    rows, columns = min(rows, most_rows), min(columns, gemm.n)
    depths = {"a": kernel.a_depth, "b": kernel.b_depth} | {kernel.resident or "": depth}
    sizes = {
        "a": (tensors[A], rows, min(depths["a"], depth)),
        "b": (tensors[B], columns, min(depths["b"], depth)),
        "c": (tensors[C], rows, columns),
    }
    return {
        name: Copy(*tensor.rectangle(0, length, 0, deep)[1:], tensor.layout == "fractal")
        for name, (tensor, length, deep) in sizes.items()
    }


def short_inputs(gemm: Gemm, kernel: Kernel, soc: Soc) -> dict[str, int]:
    """Return the inputs that are loaded in rows shorter than a line, each with the bytes of such a row."""
    copies = copies_of(gemm, kernel, soc)
    return {
        name: copy.row_bytes
        for name in "ab"
        if (copy := copies[name]).strided and copy.row_bytes < soc.line_size_bytes
    }


def extents(gemm: Gemm) -> tuple[int, int]:
    """Return the most rows, and the greatest depth, of any group."""
    return max(gemm.group_rows or (gemm.m,)), max(gemm.group_depths or (gemm.k,))


def usual_sides(gemm: Gemm, soc: Soc) -> dict[str, list[int]]:
    """Return the values of tile_m, tile_n and tile_k to try, up to the first that covers the whole problem.

    A side that lies along memory is a power of two, so that loads do not straddle lines.
    """
    rows, depth = extents(gemm)
    sides = sorted({align(side, soc.cube_edge) for side in SIDES})
    powers = [side for side in sides if side.bit_count() == 1]
    return {
        "tile_m": _up_to(powers if gemm.a_layout == "km" else sides, rows),
        "tile_n": _up_to(powers if gemm.b_layout == "kn" else sides, gemm.n),
        "tile_k": _up_to([size * 8 // gemm.input_bits for size in PANEL_ROW_BYTES], depth),
    }


def _up_to(values: list[int], extent: int) -> list[int]:
    return values[: sum(value < extent for value in values) + 1]


def fits(gemm: Gemm, kernel: Kernel, soc: Soc) -> bool:
    return (
        l0c_bytes(gemm, kernel, soc) <= soc.l0c_size_bytes
        and l1_bytes(gemm, kernel, soc) <= soc.l1_size_bytes
    )


def retiled(gemm: Gemm, kernel: Kernel, soc: Soc, **fixed: int) -> list[Kernel]:
    """Return the kernel with each usual tile that fits.

    The sides that the kernel has count as usual too. `fixed` pins any side to one value.
    """
    sides = {
        key: [fixed[key]] if key in fixed else sorted({*values, getattr(kernel, key)})
        for key, values in usual_sides(gemm, soc).items()
    }
    kernels = (kernel.replace(tile=tile) for tile in product(*sides.values()))
    return [staged(gemm, other, soc) for other in kernels if fits(gemm, other, soc)]


def useful_splits(gemm: Gemm, kernel: Kernel) -> list[int]:
    """Return the usual numbers of K slices that this problem allows."""
    shallowest = min(depth for depth in gemm.group_depths or (gemm.k,) if depth)
    most = 1 if gemm.weights > 1 else ceil_div(shallowest, kernel.round_depth)
    return [slices for slices in SPLITS if slices <= most]


def least_time_us(gemm: Gemm, kernel: Kernel, soc: Soc) -> float:
    """Return a floor under any order and split: every load hits, and the cores share the work evenly."""
    rows, columns = sub_tile(gemm, kernel, soc)
    groups = gemm.groups
    loaded = {
        "a": float((groups.rows * groups.depth).sum()) * ceil_div(gemm.n, columns),
        "b": float((ceil_div(groups.rows, rows) * groups.depth).sum()) * gemm.n * gemm.weights,
    }
    bits = sum(count * gemm.bits_of(name) for name, count in loaded.items() if name != kernel.resident)
    return _shared_evenly_us(gemm, soc, bits / 8)


def least_single_core_us(gemm: Gemm, kernel: Kernel, soc: Soc) -> float:
    """Return a floor for split-K on one core, which loads only one input anew but stores after each panel."""
    loaded_bits = min(
        gemm.m * gemm.input_bits * ceil_div(gemm.n, kernel.tile_n),
        gemm.n * gemm.b_bits * ceil_div(gemm.m, kernel.tile_m),
    )
    stored_bytes = gemm.m * gemm.n * dtypes.ACCUMULATOR_BYTES * ceil_div(gemm.k, kernel.tile_k)
    return _shared_evenly_us(gemm, soc, loaded_bits * gemm.k / 8, stored_bytes)


def _shared_evenly_us(gemm: Gemm, soc: Soc, loaded_bytes: float, stored_bytes: float = 0) -> float:
    """Return the time of a launch in which only the slowest of loading, multiplying and storing counts."""
    multiplying = gemm.flops / 2 / soc.macs_per_cycle(gemm.cube_dtype)
    cycles = max(
        loaded_bytes / soc.load_bytes_per_cycle, multiplying, stored_bytes / soc.store_bytes_per_cycle
    )
    return soc.launch_us + cycles / soc.cores / soc.clock_hz * 1e6


def panel_count(gemm: Gemm, kernel: Kernel) -> int:
    """Return about how many pairs of loads a launch makes, which is what a simulation of it costs."""
    return count_tiles(gemm, kernel) * ceil_div(extents(gemm)[1], kernel.tile_k)


@dataclass(frozen=True)
class VectorConsumer(Settings):
    """Vector code that reads C, a fragment at a time. Each field has a description.

    A side of the fragment that is given as "tile" is the same as that side of the cube's tile.
    """

    family = "vector"
    buffers: int = setting(integer(1, 1024), "The number of fragments that are in UB at once.")
    rows: int | str = setting(
        either(EXTENT, choice("tile", "auto")),
        "The rows of a fragment. `tile` means the tile's rows, and `auto` halves those until they fit.",
        "auto",
    )
    columns: int | str = setting(
        either(EXTENT, choice("tile")), "The columns of a fragment. `tile` means the tile's columns.", "tile"
    )
    dtype: str = setting(dtypes.OUTPUT_TYPE, "The type in which the vector code computes.", "fp32")

    @classmethod
    def parse(cls, text: object) -> "VectorConsumer":
        if not isinstance(text, str):
            raise InputError(f"vector is {text!r}; it must be text such as 'buffers=3,rows=64'")
        return cls.from_keys(parse_assignments(filter(str.strip, text.split(","))))

    def fragment(self, kernel: Kernel, soc: Soc) -> tuple[int, int]:
        """Return the rows and columns of a fragment."""
        columns = self.columns if isinstance(self.columns, int) else kernel.tile_n
        rows = self.rows if isinstance(self.rows, int) else kernel.tile_m
        while self.rows == "auto" and rows > 1 and self.size_bytes(rows, columns) > soc.ub_size_bytes:
            rows //= 2
        return rows, columns

    def size_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.buffers * dtypes.OUTPUT_BITS[self.dtype] // 8


@dataclass(frozen=True)
class BufferUse:
    """How much of one buffer a tile needs, beside the buffer's size.

    Attributes:
        tile: The tile, as M x N x K.
        wall: The buffer, as PyPTO names it: "Mat" (L1), "Acc" (L0C), "Vec" (UB), "Left" (L0A) or "Right"
            (L0B). "floor" means instead that the tile loads rows shorter than a line.
        needed_bytes: What the tile needs. For "floor", it is the length of a loaded row.
        limit_bytes: The size of the buffer. For "floor", it is the size of a line.
    """

    tile: str
    wall: str
    needed_bytes: int
    limit_bytes: int

    @property
    def message(self) -> str:
        """The same facts in words."""
        sizes = {"needed": self.needed_bytes, "limit": self.limit_bytes}
        if self.wall == SHORT_ROWS:
            return Note(
                "short-rows",
                "loads rows of {needed:bytes}, which are shorter than a line of L2 ({limit:bytes})",
                **sizes,
            )
        template = "needs {needed:bytes} of {buffer}, which has {limit:bytes}"
        return Note("buffer-use", template, buffer=BUFFERS[self.wall], **sizes)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"message": self.message}


@dataclass(frozen=True)
class BufferLimits:
    """Checks kernels for one problem against the buffers of one core."""

    gemm: Gemm
    soc: Soc
    vector: VectorConsumer | None

    def budgets(self, kernel: Kernel) -> list[BufferUse]:
        """Return the kernel's use of each buffer that can rule a tile out."""
        gemm, soc = self.gemm, self.soc
        uses = [
            BufferUse(kernel.tile, ACC, l0c_bytes(gemm, kernel, soc), soc.l0c_size_bytes),
            BufferUse(kernel.tile, MAT, l1_bytes(gemm, kernel, soc), soc.l1_size_bytes),
        ]
        if self.vector:
            needed = self.vector.size_bytes(*self.vector.fragment(kernel, soc))
            uses.append(BufferUse(kernel.tile, VEC, needed, soc.ub_size_bytes))
        return uses

    def staging(self, kernel: Kernel) -> list[BufferUse]:
        """Return the kernel's use of L0A and L0B."""
        left, right = staging_bytes(self.gemm, kernel, self.soc)
        return [
            BufferUse(kernel.tile, "Left", left, self.soc.l0a_size_bytes),
            BufferUse(kernel.tile, "Right", right, self.soc.l0b_size_bytes),
        ]

    def exceeded_by(self, kernel: Kernel) -> BufferUse | None:
        """Return the first buffer that the kernel overflows, if there is one."""
        return next((use for use in self.budgets(kernel) if use.needed_bytes > use.limit_bytes), None)

    def short_rows_of(self, kernel: Kernel) -> BufferUse | None:
        """Return the kernel's shortest loaded row, if that is shorter than a line."""
        rows = short_inputs(self.gemm, kernel, self.soc)
        return (
            BufferUse(kernel.tile, SHORT_ROWS, min(rows.values()), self.soc.line_size_bytes) if rows else None
        )
