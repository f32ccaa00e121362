"""What was run to get a measurement, in a form that can be simulated on any chip."""

from dataclasses import dataclass
from functools import cached_property

from l2sim.cases.gemm import GemmCase
from l2sim.cases.streams import Read, StreamCase, Streams
from l2sim.hardware.soc import Soc
from l2sim.running.model import Model
from l2sim.schedules.schedule import Schedule
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel


@dataclass(frozen=True)
class Launch:
    gemm: Gemm
    kernel: Kernel
    schedule: Schedule
    start: str

    @property
    def shape(self) -> str:
        return str(self.gemm.replace(out_dtype=None))

    def __str__(self) -> str:
        return f"{self.kernel.name} {self.kernel.tile} {self.schedule}"

    def on(self, soc: Soc, cache: str) -> tuple[GemmCase, Model]:
        return GemmCase(self.gemm, soc, self.schedule, self.kernel), Model("event", cache, self.start)

    def roofline_us(self, soc: Soc) -> float:
        """The longer of peak arithmetic and of moving each tensor once."""
        gemm, groups = self.gemm, self.gemm.groups
        inputs = ((groups.rows + gemm.n * gemm.weights * (groups.rows > 0)) * groups.depth).sum()
        bits = int(inputs) * gemm.input_bits + int(groups.rows.sum()) * gemm.n * gemm.output_bits
        macs_per_s = soc.macs_per_cycle(gemm.dtype) * soc.cores * soc.clock_hz
        return 1e6 * max(gemm.flops / 2 / macs_per_s, bits / 8 / soc.memory_bandwidth_bytes_per_s)


@dataclass(frozen=True)
class CopyTest:
    """Each core reads its own band of a matrix into L1, tile by tile, one slice of columns at a time."""

    cores: int
    rows: int
    pitch_bytes: int
    tile_rows: int
    tile_row_bytes: int
    slices: int
    passes: int

    @property
    def shape(self) -> str:
        return f"{self.passes} x {self.rows} rows of {self.pitch_bytes} B"

    def __str__(self) -> str:
        return f"copies of {self.tile_rows} x {self.tile_row_bytes} B, in {self.slices} column slices"

    def on(self, soc: Soc, cache: str) -> tuple[StreamCase, Model]:
        return StreamCase(self._streams, soc), Model()

    def roofline_us(self, soc: Soc) -> float:
        return 1e6 * self.rows * self.pitch_bytes / soc.memory_bandwidth_bytes_per_s

    @cached_property
    def _streams(self) -> Streams:
        """A fit runs each test many times, and building it takes longer than running it."""
        return Streams.of(map(self._reads, range(self.cores)))

    def _reads(self, core: int) -> list[Read]:
        band, width = self.rows // self.cores, self.pitch_bytes // self.slices
        return [
            Read(
                row * self.pitch_bytes + left + column,
                min(self.tile_row_bytes, width - column),
                min(self.tile_rows, (core + 1) * band - row),
                self.pitch_bytes,
            )
            for left in range(0, self.slices * width, width)
            for _ in range(self.passes)
            for row in range(core * band, (core + 1) * band, self.tile_rows)
            for column in range(0, width, self.tile_row_bytes)
        ]


Experiment = Launch | CopyTest
