"""What a simulation returns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.engines.costs import TICKS_PER_CYCLE, us_per_tick
from l2sim.engines.tally import Tally
from l2sim.frameworks.cann.vector import VectorWork
from l2sim.hardware import DEFAULT, Soc
from l2sim.problems import Ints
from l2sim.running.uncertainty import range_of
from l2sim.workloads.bounds import traffic_bound_bytes
from l2sim.workloads.layers import LayersCase
from l2sim.workloads.serving import ServedRun
from l2sim.workloads.starts import COLD_WEIGHTS
from l2sim.workloads.workload import Workload, launch_cost_us

PIPES = ("cube", "mte1", "mte2", "fixpipe")
VECTOR = "vector"
VECTOR_PIPES = ("vector_load", VECTOR, "vector_store")
_SATURATED = 0.85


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

    `bounds_us` has the time that each resource would need alone: "cube", "mte1", "mte2" and "fixpipe"
    as means over the cores, and "memory". `terms_us` adds up to the predicted time: docs/model.md
    defines each term. `wave_bytes` is the most that one wave of tiles touches.
    """

    waves: int
    wave_bytes: int
    usable_l2_bytes: int
    operands: Mapping[str, Reuse]
    bounds_us: Mapping[str, float]
    terms_us: Mapping[str, float]


class Totals(NamedTuple):
    """The main figures of a run, for those who make many. Hits and misses are as in Traffic.

    `times_us` is by assumption about the chip. It is empty if the run cannot be made, for `reason`.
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
    """One launch of an operator of Layers. All `count` of them take `share` of the whole time."""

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
    """One simulated launch. `time_us` includes the launch cost, and `cycles` does not.

    `memory_write_bytes` includes lines that the launch leaves dirty in L2, although their write-back
    is not timed. `pipe_ratios` are busy time over core time, each summed over the cores, as in Ascend's
    profiler; the vector cores' are there if they are used. Only the analytic engine gives an
    `explanation`, and only Layers have `operators`. No order of these tiles, under any policy, reads less
    from memory than `traffic_bound_bytes`, which a GEMM and attention have.

    Four of five unseen measurements of such work should lie from `low_us` to `high_us`. `range_basis` is a
    sentence that names the measurements behind that range, or says why there are none.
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
    served: ServedRun | None = field(default=None, repr=False, compare=False)  # for a step of a model
    # What was run, so that a picture can run it again.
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
        return _bottleneck(self.pipe_ratios, self.memory_utilisation)

    def _total(self, counter: str) -> int:
        return sum(getattr(traffic, counter) for traffic in self.operands.values())

    def summary(self) -> dict[str, Any]:
        """The figures that fit one row of a table."""
        keys = (
            *("soc", "schedule", "tile", "engine", "cache", "time_us", "low_us", "high_us"),
            *("tflops", "tiles", "block_dim"),
            *("l2_read_hit_rate", "memory_read_bytes", "memory_write_bytes", "bottleneck"),
        )
        return {key: getattr(self, key) for key in keys}

    def _headline(self) -> dict[str, Any]:
        return self.summary()

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        whole = asdict(replace(self, _case=None))
        return self.summary() | {key: value for key, value in whole.items() if not key.startswith("_")}

    def to_frame(self) -> Frame:
        """One row for each operand; or for each operator of Layers."""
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
        """One row for each size, with `miss_ratios.NAME` and `memory_read_bytes.NAME` for each operand."""
        columns = {
            f"{figure}.{operand}": values
            for figure in ("miss_ratios", "memory_read_bytes")
            for operand, values in getattr(self, figure).items()
        }
        return frame_of({"size_bytes": self.sizes_bytes, **columns})


def _hit_rate(hits: int, misses: int) -> float:
    return hits / (hits + misses) if hits else 0.0


def _bottleneck(busy: Mapping[str, float], memory_utilisation: float) -> str:
    busiest = max(busy, key=busy.__getitem__)
    return (
        "memory" if busiest not in ("cube", "mte1", VECTOR) and memory_utilisation >= _SATURATED else busiest
    )


def time_of(ticks: int, case: Workload, start: str) -> float:
    """In microseconds, of a launch whose cube cores take `ticks`, with any work of the vector cores."""
    cube_us = ticks * us_per_tick(case.soc)
    return launch_cost_us(case) + cube_us + case.vector_work(start).added_us(cube_us, case.soc)


def _with_vector_bound(ratios: dict[str, float], work: VectorWork, ticks: int, soc: Soc) -> dict[str, float]:
    """Where vector work in closed form outlasts the cube's `ticks`, make the ratios shares of that work."""
    stretch = work.beside_cube_us(soc) / (ticks * us_per_tick(soc))
    if stretch <= 1:
        return ratios
    return {pipe: ratio / stretch for pipe, ratio in ratios.items()} | {VECTOR: 1.0}


def _vector_traffic(work: VectorWork, soc: Soc) -> dict[str, Traffic]:
    """As one more operand. It has no hits or misses, since a profiler's hit rate is the cube cores' alone."""
    if not work.passes:
        return {}
    read_bytes = sum(step.read_bytes for step in work.passes)
    written_bytes = sum(step.written_bytes for step in work.passes)
    fetched_bytes = sum(step.fetched_bytes(soc, work.missing) for step in work.passes)
    # A pass that works in turns with the cube writes the C that the cube's counts already have.
    stored_bytes = sum(step.written_bytes for step in work.passes if not step.turns)
    return {VECTOR: Traffic(0, 0, 0, 0, 0, read_bytes, written_bytes, fetched_bytes, stored_bytes, None)}


def _written_sectors(tally: Tally) -> list[int]:
    """To memory, by operand."""
    return list((tally.by_operand["written_through"] + tally.written_back + tally.newly_dirty).tolist())


def _busy_ticks(tally: Tally) -> list[Ints]:
    """For each of PIPES and VECTOR_PIPES, by core."""
    loads, work, stores = tally.vector_ticks + np.zeros((3, len(tally.cube_ticks)), np.int64)
    mte2, fixpipe = tally.by_core["read_ticks"] - loads, tally.by_core["write_ticks"] - stores
    return [tally.cube_ticks, tally.mte1_ticks, mte2, fixpipe, loads, work, stores]


def totals_of(result: Result) -> Totals:
    counters = map(result._total, ("read_hits", "read_misses", "memory_read_bytes", "memory_write_bytes"))
    hits, misses, read_bytes, written_bytes = counters
    figures = hits, misses, read_bytes, written_bytes, result.bottleneck, result.schedule or ""
    return Totals({DEFAULT: result.time_us}, result.flops, *figures)


def totals_from(tally: Tally, case: Workload, start: str, flops: int, schedule: str) -> Totals:
    """Those of the Result that one launch's tally would give, without the cost of making it."""
    soc = case.soc
    busy = {pipe: ticks.sum() for pipe, ticks in zip(PIPES + VECTOR_PIPES, _busy_ticks(tally), strict=True)}
    is_vector_bound = case.vector_work(start).beside_cube_us(soc) > tally.ticks * us_per_tick(soc)
    return Totals(
        times_us={DEFAULT: time_of(tally.ticks, case, start)},
        flops=flops,
        read_hits=int(tally.counts["read_hits"].sum()),
        read_misses=int(tally.counts["read_misses"].sum()),
        memory_read_bytes=int(tally.counts["fetched"].sum()) * soc.sector_bytes,
        memory_write_bytes=sum(_written_sectors(tally)) * soc.sector_bytes,
        bottleneck=VECTOR if is_vector_bound else _bottleneck(busy, tally.memory_ticks / tally.ticks),
        schedule=schedule,
    )


def with_time(result: Result, time_us: float) -> Result:
    """Return a newly simulated Result with another time, and with the range that goes with that time."""
    assert result._case
    work = result._case.describe()
    return replace(
        result, time_us=time_us, **range_of(time_us, result._case.soc, work.kind, work.dtype)._asdict()
    )


def result_of_layers(tallies: Sequence[Tally], case: LayersCase, notes: Sequence[str], **how: Any) -> Result:
    """Layer follows layer, so a line counts as written when it is evicted, and not when it is left dirty."""
    tallies = [replace(tally, newly_dirty=0 * tally.newly_dirty) for tally in tallies]
    pairs = list(zip(case.links, tallies, strict=True))
    times_us = [time_of(tally.ticks, link.case, COLD_WEIGHTS) for link, tally in pairs]
    total_us = sum(link.times * time_us for link, time_us in zip(case.links, times_us, strict=True))
    operators, of_vectors = [], np.zeros(4, np.int64)
    for ((name, own, count), tally), time_us in zip(pairs, times_us, strict=True):
        totals = totals_from(tally, own, COLD_WEIGHTS, own.describe().flops, str(own.plan.schedule))
        read_bytes, written_bytes = totals.memory_read_bytes, totals.memory_write_bytes
        for vector in _vector_traffic(own.vector_work(COLD_WEIGHTS), own.soc).values():
            evicted_bytes = vector.memory_write_bytes * (vector.memory_write_bytes > own.soc.l2_size_bytes)
            moved = vector.read_bytes, vector.written_bytes, vector.memory_read_bytes, evicted_bytes
            of_vectors += count * np.array(moved)
            read_bytes, written_bytes = read_bytes + vector.memory_read_bytes, written_bytes + evicted_bytes
        traffic = totals.l2_read_hit_rate, read_bytes, written_bytes
        speed = count * time_us / total_us, time_us, totals.flops / time_us / 1e6
        operators.append(OperatorResult(name, count, *speed, *traffic, totals.bottleneck, totals.schedule))
    first, *later = (tally * link.times for link, tally in pairs)
    whole = result_from(sum(later, first), case, "cold", notes, **how)
    loaded, stored, fetched, evicted = of_vectors.tolist()
    vectors = {VECTOR: Traffic(0, 0, 0, 0, 0, loaded, stored, fetched, evicted, None)} if loaded else {}
    return replace(
        with_time(whole, total_us), operators=tuple(operators), operands={**whole.operands, **vectors}
    )


def result_from(tally: Tally, case: Workload, start: str, notes: Sequence[str], **how: Any) -> Result:
    """`notes` are the engine's, and `how` has the Result's fields that say how the case was run."""
    soc, work = case.soc, case.describe()
    counts, sector_bytes = tally.by_operand, soc.sector_bytes
    totals = {name: counts[name].tolist() for name in counts.dtype.names or ()}
    written = _written_sectors(tally)
    copied = [own.name for own in fields(Traffic) if own.name in totals]
    traffic = {
        name: Traffic(
            **{counter: totals[counter][index] for counter in copied},
            memory_read_bytes=totals["fetched"][index] * sector_bytes,
            memory_write_bytes=written[index] * sector_bytes,
            distinct_bytes=distinct_bytes,
        )
        for index, (name, distinct_bytes) in enumerate(work.operands.items())
        if totals["read_bytes"][index] or totals["written_bytes"][index]
    }
    times_us = np.array([tally.core_ticks, *_busy_ticks(tally)]) * us_per_tick(soc)
    lines = tally.by_core[["read_hits", "read_misses", "write_hits", "write_misses"]]
    per_core = zip(times_us.T.tolist(), lines.tolist(), strict=True)
    split = 1 + len(PIPES)
    cores = tuple(
        CoreActivity(core, *times[:split], *met, *times[split:])
        for core, (times, met) in enumerate(per_core)
        if times[0]
    )
    core_us, *busy_us = times_us.sum(axis=1).tolist()
    pipes = PIPES + VECTOR_PIPES if any(busy_us[len(PIPES) :]) else PIPES
    ratios = {pipe: busy / core_us for pipe, busy in zip(pipes, busy_us, strict=False)}
    vector_work = case.vector_work(start)
    time_us = time_of(tally.ticks, case, start) + (work.launches - 1) * launch_cost_us(case)
    return Result(
        soc=soc.name,
        time_us=time_us,
        **range_of(time_us, soc, work.kind, work.dtype)._asdict(),
        cycles=tally.ticks / TICKS_PER_CYCLE,
        pipe_ratios=_with_vector_bound(ratios, vector_work, tally.ticks, soc),
        memory_utilisation=tally.memory_ticks / tally.ticks,
        operands=traffic | _vector_traffic(vector_work, soc),
        cores=cores,
        schedule=work.schedule,
        tile=work.tile,
        tiles=work.tiles,
        flops=work.flops,
        padded_flops=work.padded_flops,
        notes=(*case.notes(), *notes),
        traffic_bound_bytes=traffic_bound_bytes(case, start),
        _case=case.on(soc),
        _start=start,
        **how,
    )
