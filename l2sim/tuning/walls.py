"""The limits that a tile meets inside one core. They bear the names that PyPTO gives the buffers."""

from dataclasses import asdict, dataclass
from typing import Any

from l2sim.errors import InputError
from l2sim.hardware.soc import Soc
from l2sim.settings.fields import Settings, parse_assignments, setting
from l2sim.settings.units import format_bytes
from l2sim.settings.values import choice, either, integer
from l2sim.tuning.tiles import short_rows
from l2sim.workload import dtypes
from l2sim.workload.fit import l0c_bytes, l1_bytes, staging_bytes
from l2sim.workload.gemm import EXTENT, Gemm
from l2sim.workload.kernel import Kernel

MAT, ACC, VEC, FLOOR = "Mat", "Acc", "Vec", "floor"
BUFFERS = {MAT: "L1", ACC: "L0C", VEC: "UB", "Left": "L0A", "Right": "L0B"}


@dataclass(frozen=True)
class VectorConsumer(Settings):
    """Vector code that reads C, a fragment at a time. "tile" ties a side of the fragment to the cube's."""

    family = "vector"
    buffers: int = setting(integer(1, 1024), "fragments that are live in UB at once")
    rows: int | str = setting(either(EXTENT, choice("tile", "auto")), "auto: as many as fit", "auto")
    columns: int | str = setting(either(EXTENT, choice("tile")), "of a fragment", "tile")
    dtype: str = setting(dtypes.OUTPUT_TYPE, "type in which it computes", "fp32")

    @classmethod
    def parse(cls, text: object) -> "VectorConsumer":
        if not isinstance(text, str):
            raise InputError(f"vector is {text!r}; it must be text such as 'buffers=3,rows=64'")
        return cls.from_keys(parse_assignments(filter(str.strip, text.split(","))))

    def fragment(self, kernel: Kernel, soc: Soc) -> tuple[int, int]:
        columns = self.columns if isinstance(self.columns, int) else kernel.tile_n
        rows = self.rows if isinstance(self.rows, int) else kernel.tile_m
        while self.rows == "auto" and rows > 1 and self.size_bytes(rows, columns) > soc.ub_size_bytes:
            rows //= 2
        return rows, columns

    def size_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.buffers * dtypes.OUTPUT_BITS[self.dtype] // 8


@dataclass(frozen=True)
class Use:
    """How much of one buffer a tile takes, against the buffer's size; or a row, against a line."""

    tile: str
    wall: str
    needed_bytes: int
    limit_bytes: int

    @property
    def message(self) -> str:
        needed, limit = format_bytes(self.needed_bytes), format_bytes(self.limit_bytes)
        if self.wall == FLOOR:
            return f"loads rows of {needed}, and a line is {limit}"
        return f"needs {needed} of {BUFFERS[self.wall]}, which has {limit}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"message": self.message}


@dataclass(frozen=True)
class Walls:
    gemm: Gemm
    soc: Soc
    vector: VectorConsumer | None

    def budgets(self, kernel: Kernel) -> list[Use]:
        gemm, soc = self.gemm, self.soc
        uses = [
            Use(kernel.tile, ACC, l0c_bytes(gemm, kernel, soc), soc.l0c_size_bytes),
            Use(kernel.tile, MAT, l1_bytes(gemm, kernel, soc), soc.l1_size_bytes),
        ]
        if self.vector:
            needed = self.vector.size_bytes(*self.vector.fragment(kernel, soc))
            uses.append(Use(kernel.tile, VEC, needed, soc.ub_size_bytes))
        return uses

    def staging(self, kernel: Kernel) -> list[Use]:
        left, right = staging_bytes(self.gemm, kernel, self.soc)
        return [
            Use(kernel.tile, "Left", left, self.soc.l0a_size_bytes),
            Use(kernel.tile, "Right", right, self.soc.l0b_size_bytes),
        ]

    def hit_by(self, kernel: Kernel) -> Use | None:
        """The first hard wall that the kernel passes."""
        return next((use for use in self.budgets(kernel) if use.needed_bytes > use.limit_bytes), None)

    def floor_missed_by(self, kernel: Kernel) -> Use | None:
        rows = short_rows(self.gemm, kernel, self.soc)
        return Use(kernel.tile, FLOOR, min(rows.values()), self.soc.line_size_bytes) if rows else None
