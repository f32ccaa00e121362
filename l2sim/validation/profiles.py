"""`compare_profile`: a profiler's figures beside the simulator's, and whether misses bound each kernel."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware import DEFAULT, DEFAULT_SOC, Soc, SocLike, chip_for
from l2sim.readers.floors import IMPOSSIBLE
from l2sim.readers.measurements import Measurement
from l2sim.readers.profiler import MSTUNER, ProfiledKernel
from l2sim.results import Result
from l2sim.running import Model, Progress, open_runner
from l2sim.schedules.families import DEFAULT_SCHEDULE, ScheduleLike, as_schedule, parse_schedule
from l2sim.schedules.schedule import Schedule
from l2sim.tabular import Frame, Tabular, flattened_frame_of
from l2sim.validation.profile_rows import read_kernels
from l2sim.vendor.choices import is_choice
from l2sim.workload import DEFAULT_KERNEL, Gemm, KernelLike, load_kernel
from l2sim.workload.named_shapes import Skipped, stated

_BUSY_CUBE = 0.8
_BUSY_MEMORY = 0.5  # of the peak bandwidth, for reads alone
_COSTLY_MISSES = 0.2  # of the time
_TRUSTED_ERROR = 0.25
_IDLE_LOADS = 0.5
_RARE_MISSES = 0.9  # hit rate
_READ_ONCE = 1.25
_MEASURED_KEYS = ("time_us", "l2_read_hit_rate", "memory_read_bytes", "pipe_ratios")

Verdict = tuple[bool | None, str]  # whether misses bound a kernel, and the evidence


@dataclass(frozen=True)
class ProfileRow:
    """One kernel on one shape. Without `predicted` there is a `reason`. `miss_bound` is None if unknown."""

    name: str
    launches: int
    gemm: Gemm | None
    approximate: bool
    measured: ProfiledKernel
    predicted: Result | None = field(repr=False)
    reason: str | None
    miss_bound: bool | None
    evidence: str

    @property
    def error(self) -> float | None:
        """Predicted time over measured, less one."""
        return self.predicted.time_us / self.measured.time_us - 1 if self.predicted else None

    @property
    def impossible(self) -> bool:
        """Whether it ran faster than the chip could do the work described."""
        return self.measured.left_out == IMPOSSIBLE

    def to_dict(self) -> dict[str, Any]:
        result, keys = (
            self.predicted,
            ("error", "reason", "approximate", "impossible", "miss_bound", "evidence"),
        )
        return {
            "name": self.name,
            "launches": self.launches,
            **(stated(self.gemm) if self.gemm else dict.fromkeys("mnk")),
            "measured_us": self.measured.time_us,
            "predicted_us": result.time_us if result else None,
            **{key: getattr(self, key) for key in keys},
            "measured": {key: getattr(self.measured, key) for key in _MEASURED_KEYS},
            "predicted": result.summary() | {"pipe_ratios": dict(result.pipe_ratios)} if result else None,
        }


@dataclass(frozen=True)
class ProfileComparison(Tabular):
    """`rows` has the most total time first. `other_kernels` counts the launches that are no matmuls."""

    soc: str
    rows: tuple[ProfileRow, ...]
    skipped: tuple[Skipped, ...]
    other_kernels: int
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        parts = {"rows": [row.to_dict() for row in self.rows], "skipped": list(map(asdict, self.skipped))}
        return vars(self) | parts

    def to_frame(self) -> Frame:
        """One row for each kernel, with `measured.` and `predicted.` columns."""
        frame = flattened_frame_of(row.to_dict() for row in self.rows)
        return frame.drop(columns="predicted", errors="ignore")


def compare_profile(
    path: PathLike,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike = DEFAULT_SCHEDULE,
    *,
    gemm: Gemm | None = None,
    name: str | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    engine: str = "event",
    cache: str = "line",
    start: str | None = None,
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    workers: int | None = None,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> ProfileComparison:
    """Set each matmul in an op_summary, a kernel_details or an `msprof op` folder beside its prediction.

    `gemm` is the shape of the launches for which the profile has none. `name` picks kernels by part of their
    name. `kernel` and `schedule` describe the user's own kernels; CANN's are simulated as `cann`. Without
    `start`, the user's start cold, and CANN's as they would in a model or in a database's timing loop.
    `workers`, `checkpoint`, `cluster` and `executor` are as for `sweep`.
    """
    model, chip = Model(engine, cache), chip_for(soc, l2_capacity, assume)
    own_kernel, own_schedule = load_kernel(kernel), as_schedule(schedule)
    defaults = Measurement(gemm=gemm, kernel=own_kernel, schedule=str(own_schedule))
    profile, notes = read_kernels(path, chip, defaults, start, name)
    free_misses = chip.replace(memory_bandwidth="10000TB/s", memory_latency=0, miss_cycles=0)

    def schedule_of(row: ProfiledKernel) -> Schedule:
        return parse_schedule(row.schedule) if row.vendor or row.form == MSTUNER else own_schedule

    runs = []
    for row in profile.launches:
        if row.gemm and not row.reason:
            case = GemmCase(row.gemm, chip, schedule_of(row), row.kernel)
            runs += [(case.on(soc), replace(model, start=row.start)) for soc in (chip, free_misses)]
    with open_runner(workers, checkpoint, cluster, executor) as runner:
        results = iter(runner.results(runs, progress))
    rows = tuple(_compared(measured, chip, results) for measured in profile.launches)
    notes += (note for row in rows if row.predicted for note in row.predicted.notes if not is_choice(note))
    notes = list(dict.fromkeys(notes))
    return ProfileComparison(chip.name, rows, profile.skipped, profile.other_kernels, tuple(notes))


def _compared(row: ProfiledKernel, soc: Soc, results: Iterator[Result | InputError]) -> ProfileRow:
    """A row with a shape takes the next two results: on the chip, and on one whose misses cost nothing."""
    if row.left_out == IMPOSSIBLE:
        return ProfileRow(
            row.name, row.launches, row.gemm, row.vendor, row, None, row.reason, None, IMPOSSIBLE
        )
    outcome, without_misses = (next(results), next(results)) if row.gemm else (None, None)
    predicted = outcome if isinstance(outcome, Result) else None
    reason = str(outcome) if isinstance(outcome, InputError) else row.reason
    without_misses_us = without_misses.time_us if isinstance(without_misses, Result) else None
    verdict = miss_verdict(row, soc, predicted, without_misses_us)
    return ProfileRow(row.name, row.launches, row.gemm, row.vendor, row, predicted, reason, *verdict)


# Whether misses bound a kernel


def miss_verdict(
    measured: ProfiledKernel, soc: Soc, predicted: Result | None, time_without_misses_us: float | None
) -> Verdict:
    """Whether L2 misses bound the kernel: by its counters, or failing them by simulation."""
    ratios, hit_rate = measured.pipe_ratios, measured.l2_read_hit_rate
    if ratios.get("cube", 0) >= _BUSY_CUBE:
        return False, f"measured: the cube is busy {ratios['cube']:.0%} of the time"
    if "mte2" in ratios and (busiest := max(ratios, key=ratios.__getitem__)) in ("cube", "mte1"):
        return False, f"measured: the busiest pipe is {busiest}, not the loads"
    if ratios.get("mte2", 1) < _IDLE_LOADS:
        return False, f"measured: the loads are busy only {ratios['mte2']:.0%} of the time"

    fetched_bytes = measured.memory_read_bytes
    if fetched_bytes is None and hit_rate is not None and predicted:
        fetched_bytes = (1 - hit_rate) * sum(traffic.read_bytes for traffic in predicted.operands.values())
    if fetched_bytes is not None:
        load = fetched_bytes / (measured.time_us * 1e-6 * soc.memory_bandwidth_bytes_per_s)
        evidence = f"measured: misses take {load:.0%} of the memory's bandwidth"
        return _verdict(load >= _BUSY_MEMORY, evidence, fetched_bytes, predicted)
    if hit_rate is not None and hit_rate >= _RARE_MISSES:
        return False, f"measured: {hit_rate:.0%} of reads hit"

    if predicted and time_without_misses_us:
        # A launch that beat the prediction cannot have paid for all the misses predicted.
        cost = max(0, 1 - time_without_misses_us / min(predicted.time_us, measured.time_us))
        evidence = f"simulated: misses cost {cost:.0%} of the time"
        if abs(predicted.time_us / measured.time_us - 1) > _TRUSTED_ERROR:
            evidence += ", in a prediction that is far from the measured time"
        return _verdict(cost >= _COSTLY_MISSES, evidence, predicted.memory_read_bytes, predicted)
    return None, "it takes a shape, or the L2Cache metrics, to tell"


def _verdict(bound: bool, evidence: str, fetched_bytes: float, predicted: Result | None) -> Verdict:
    distinct_bytes = sum(predicted.operands[name].distinct_bytes or 0 for name in "AB") if predicted else 0
    if not (bound and distinct_bytes):
        return bound, evidence
    times = fetched_bytes / distinct_bytes
    if times <= _READ_ONCE:
        return True, f"{evidence}; A and B are fetched only once, so no tile order avoids them"
    return True, f"{evidence}; A and B are fetched {times:.1f} times over, so try `l2sim tune`"
