"""The records that a simulation returns. figures.py fills them in."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.hardware import DEFAULT
from l2sim.workloads.serving import ServedRun
from l2sim.workloads.workload import Workload

PIPES = ("cube", "mte1", "mte2", "fixpipe")
VECTOR = "vector"
VECTOR_PIPES = ("vector_load", VECTOR, "vector_store")
_SATURATED = 0.85  # Memory can be the bottleneck only if it is busy for at least this share of the time.


@dataclass(frozen=True)
class Traffic:
    """One operand's counters. Hits and misses are in lines, or in sectors on a chip that has them.

    A merged read is one of the hits, and so is a read that another partition of L2 serves.
    """

    read_hits: int
    read_misses: int
    merged_reads: int
    write_hits: int
    write_misses: int
    read_bytes: int
    written_bytes: int
    memory_read_bytes: int
    memory_write_bytes: int
    distinct_bytes: int | None

    @property
    def read_hit_rate(self) -> float:
        return _hit_rate(self.read_hits, self.read_misses)


@dataclass(frozen=True)
class CoreActivity:
    """One core's time from the start to its last step, how long each pipe was busy, and its accesses."""

    core: int
    time_us: float
    cube_us: float
    mte1_us: float
    mte2_us: float
    fixpipe_us: float
    read_hits: int
    read_misses: int
    write_hits: int
    write_misses: int
    vector_load_us: float = 0
    vector_us: float = 0
    vector_store_us: float = 0


@dataclass(frozen=True)
class Reuse:
    """Why one operand is read from memory.

    Compulsory traffic is each line's first fetch, and all that bypasses L2. Capacity traffic is lines
    that L2 held and lost. An L2 of `working_set_bytes` would lose none of them.
    """

    compulsory_bytes: int
    capacity_bytes: int
    working_set_bytes: int


@dataclass(frozen=True)
class Explanation:
    """The analytic engine's account of a launch.

    `bounds_us` has the time that each resource would need alone: "cube", "mte1", "mte2" and "fixpipe" as
    means over the cores, and "memory". `wave_bytes` is the most that one wave of tiles touches. `terms_us`
    has these means over the cores, which add up to the predicted time:

    - "cube" is spent multiplying.
    - "pipeline" is the time for which the cube would idle even if every load hit.
    - "misses" is spent on a core's own misses, and "waiting" on lines that another core is fetching.
    - "memory" is lost to the bandwidth of memory, of L2 or of the link between its partitions.
    - "idle" is the time for which a core has finished, or has no tile.
    - "vector" is work on the vector cores that the cube does not hide, and "launch" is the fixed cost.
    """

    waves: int
    wave_bytes: int
    usable_l2_bytes: int
    operands: Mapping[str, Reuse]
    bounds_us: Mapping[str, float]
    terms_us: Mapping[str, float]


class Totals(NamedTuple):
    """The main figures of a run, for a study that makes many. Hits and misses are counted as in Traffic.

    `times_us` has a time under each assumption about the chip. If the run cannot be made, it is empty and
    `reason` says why.
    """

    times_us: dict[str, float]
    flops: int = 0
    read_hits: int = 0
    read_misses: int = 0
    memory_read_bytes: int = 0
    memory_write_bytes: int = 0
    bottleneck: str = ""
    schedule: str = ""
    reason: str = ""

    @property
    def time_us(self) -> float:
        return self.times_us[DEFAULT]

    @property
    def l2_read_hit_rate(self) -> float:
        return _hit_rate(self.read_hits, self.read_misses)


@dataclass(frozen=True)
class OperatorResult:
    """One launch of an operator of a Sequence. All `count` of them take `share` of the whole time."""

    name: str
    count: int
    share: float
    time_us: float
    tflops: float
    l2_read_hit_rate: float
    memory_read_bytes: int
    memory_write_bytes: int
    bottleneck: str
    schedule: str


@dataclass(frozen=True)
class Result(Tabular):
    """What one simulation predicts. `simulate` returns it, and nothing in it is a measurement.

    Attributes:
        soc: The chip's name.
        engine: The engine that ran: "event", "simpy" or "analytic".
        cache: The model of L2 that an event engine used: "line" or "block".
        time_us: The device's time, with the fixed cost of each launch.
        cycles: The time of the cores' work alone, without that cost.
        pipe_ratios: Each pipe's busy time over the cores' time, as in Ascend's profiler. The vector cores'
            pipes are there if they are used.
        memory_utilisation: The share of the time for which memory is busy.
        operands: The counters of each tensor.
        cores: The times and counters of each core.
        schedule: The order of the tiles, with every parameter spelt out.
        tile: The size of a tile, such as "128x256x256".
        tiles: The number of tiles.
        flops: The useful operations.
        padded_flops: The operations that the cube executes, which include the padding of edge tiles.
        notes: What you should know before trusting the result.
        explanation: The analytic engine's account of the time. Other engines give None.
        operators: A row for each operator, if the work is a Sequence.
        traffic_bound_bytes: The least that any order of these tiles can read from memory, under any policy.
            Only a GEMM and attention have such a bound.
        low_us: The lower end of the range in which four of five unseen measurements of such work should lie.
        high_us: The upper end of that range.
        range_basis: A sentence that names the measurements behind the range, or says why there are none.
        served: Which step of which model this is, if it is one.

    `memory_write_bytes` includes the lines that a launch leaves dirty in L2, although writing them back is
    not timed.
    """

    soc: str
    engine: str
    cache: str | None
    time_us: float
    cycles: float
    pipe_ratios: Mapping[str, float]
    memory_utilisation: float
    operands: Mapping[str, Traffic] = field(repr=False)
    cores: tuple[CoreActivity, ...] = field(repr=False)
    schedule: str | None = None
    tile: str | None = None
    tiles: int = 0
    flops: int = 0
    padded_flops: int = 0
    notes: tuple[str, ...] = ()
    explanation: Explanation | None = field(default=None, repr=False)
    operators: tuple[OperatorResult, ...] = field(default=(), repr=False)
    traffic_bound_bytes: int | None = field(default=None, repr=False, compare=False)
    low_us: float | None = None
    high_us: float | None = None
    range_basis: str = field(default="", repr=False)
    served: ServedRun | None = field(default=None, repr=False, compare=False)
    # These say what was run, so that a picture can run it again.
    _case: Workload | None = field(default=None, repr=False, compare=False)
    _start: str = field(default="cold", repr=False, compare=False)

    @property
    def block_dim(self) -> int:
        return self.cores[-1].core + 1

    @property
    def tflops(self) -> float:
        return self.flops / self.time_us / 1e6

    @property
    def l2_read_hit_rate(self) -> float:
        return _hit_rate(self._total("read_hits"), self._total("read_misses"))

    @property
    def memory_read_bytes(self) -> int:
        return self._total("memory_read_bytes")

    @property
    def memory_write_bytes(self) -> int:
        return self._total("memory_write_bytes")

    @property
    def bottleneck(self) -> str:
        """The busiest pipe; or "memory", if that pipe is waiting on a memory that is nearly always busy."""
        return bottleneck_of(self.pipe_ratios, self.memory_utilisation)

    def _total(self, counter: str) -> int:
        return sum(getattr(traffic, counter) for traffic in self.operands.values())

    def summary(self) -> dict[str, Any]:
        """Return the figures that fit one row of a table."""
        keys = (
            *("soc", "schedule", "tile", "engine", "cache", "time_us", "low_us", "high_us"),
            *("tflops", "tiles", "block_dim"),
            *("l2_read_hit_rate", "memory_read_bytes", "memory_write_bytes", "bottleneck"),
        )
        return {key: getattr(self, key) for key in keys}

    def _headline(self) -> dict[str, Any]:
        return self.summary()

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        whole = asdict(replace(self, _case=None))
        return self.summary() | {key: value for key, value in whole.items() if not key.startswith("_")}

    def to_frame(self) -> Frame:
        """Return one row for each operand, or for each operator of a Sequence."""
        if self.operators:
            return frame_of(map(asdict, self.operators))
        rows = self.operands.items()
        return frame_of({"operand": name, **asdict(t), "read_hit_rate": t.read_hit_rate} for name, t in rows)


@dataclass(frozen=True)
class MissCurve(Tabular):
    """One launch's reads in an L2 of each of `sizes_bytes`, by the analytic engine.

    `miss_ratios` and `memory_read_bytes` have a value for each size: by operand, and under "all".
    `l2_size_bytes` is the chip's own size.
    """

    soc: str
    schedule: str
    l2_size_bytes: int
    sizes_bytes: tuple[int, ...] = field(repr=False)
    miss_ratios: Mapping[str, tuple[float, ...]] = field(repr=False)
    memory_read_bytes: Mapping[str, tuple[int, ...]] = field(repr=False)
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_frame(self) -> Frame:
        """Return one row for each size, with columns such as `miss_ratios.A` and `memory_read_bytes.A`."""
        columns = {
            f"{figure}.{operand}": values
            for figure in ("miss_ratios", "memory_read_bytes")
            for operand, values in getattr(self, figure).items()
        }
        return frame_of({"size_bytes": self.sizes_bytes, **columns})


def _hit_rate(hits: int, misses: int) -> float:
    return hits / (hits + misses) if hits else 0.0


def bottleneck_of(busy: Mapping[str, float], memory_utilisation: float) -> str:
    """Return the busiest pipe, or "memory" if that pipe moves data and memory is nearly always busy."""
    busiest = max(busy, key=busy.__getitem__)
    return (
        "memory" if busiest not in ("cube", "mte1", VECTOR) and memory_utilisation >= _SATURATED else busiest
    )


def totals_of(result: Result) -> Totals:
    """Return the main figures of a Result."""
    counters = map(result._total, ("read_hits", "read_misses", "memory_read_bytes", "memory_write_bytes"))
    hits, misses, read_bytes, written_bytes = counters
    figures = hits, misses, read_bytes, written_bytes, result.bottleneck, result.schedule or ""
    return Totals({DEFAULT: result.time_us}, result.flops, *figures)
