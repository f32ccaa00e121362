"""`compare_profile`: a profiler's figures beside the simulator's, ranked by the time to be saved."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.tabular import Frame, Tabular, flattened_frame_of
from l2sim.frameworks.cann.choices import is_choice
from l2sim.hardware import DEFAULT, Soc, SocLike, chip_for
from l2sim.measuring.validation.changes import Changes
from l2sim.measuring.validation.experts import count_active, estimate_routing
from l2sim.measuring.validation.profile_rows import read_kernels
from l2sim.problems import DEFAULT_KERNEL, Gemm, KernelLike, load_kernel
from l2sim.problems.named_shapes import Skipped, stated
from l2sim.readers.floors import IMPOSSIBLE, roofline_us, why_impossible
from l2sim.readers.measurements import Measurement
from l2sim.readers.msmodeling import REPLAY
from l2sim.readers.operands import GROUPS_NOTE
from l2sim.readers.profiler import MSTUNER, ProfiledKernel
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.running.results import Result
from l2sim.schedules.families import DEFAULT_SCHEDULE, ScheduleLike, as_schedule, parse_schedule
from l2sim.workloads.gemm import GemmCase

_BUSY_CUBE = 0.8
_BUSY_MEMORY = 0.5  # of the peak bandwidth, for reads alone
_COSTLY_MISSES = 0.2  # of the time
_TRUSTED_ERROR = 0.25
_IDLE_LOADS = 0.5
_RARE_MISSES = 0.9  # hit rate
_READ_ONCE = 1.25
_ESTIMATED_NOTE = (
    "A profile does not record how tokens were routed. Where a grouped matmul was too quick to have filled "
    "its buffer, the work is estimated from its time. That row then says nothing of the model's accuracy."
)
_ROW_KEYS = (
    *("error", "reason", "approximate", "impossible", "miss_bound", "evidence"),
    *("roofline_us", "saving_us", "active_experts", "active_rows"),
)
_MEASURED_KEYS = ("time_us", "l2_read_hit_rate", "memory_read_bytes", "pipe_ratios")

Verdict = tuple[bool | None, str]  # whether misses bound a kernel, and the evidence
_Outcome = Result | InputError | None  # None stands for a run that was not made


@dataclass(frozen=True)
class ProfileRow:
    """One kernel on one shape. Without `predicted` there is a `reason`. `miss_bound` is None if unknown.

    `roofline_us` is the time of an ideal kernel, and `saving_us` is the most that such a kernel would save
    over all the launches in one step. If some experts were idle, `estimated` is the work that was simulated
    in place of `gemm`.
    """

    name: str
    launches: int
    gemm: Gemm | None
    approximate: bool
    measured: ProfiledKernel
    predicted: Result | None = field(repr=False)
    reason: str | None
    miss_bound: bool | None
    evidence: str
    roofline_us: float | None = None
    saving_us: float | None = None
    estimated: Gemm | None = field(default=None, repr=False)

    @property
    def error(self) -> float | None:
        """Predicted time over measured, less one. Work that was estimated from its time has no error."""
        if self.predicted is None or self.estimated:
            return None
        return self.predicted.time_us / self.measured.time_us - 1

    @property
    def impossible(self) -> bool:
        """Whether it ran faster than the chip could do the work, even with idle experts."""
        return self.measured.left_out == IMPOSSIBLE and not self.estimated

    @property
    def active_experts(self) -> int | None:
        return count_active(self.estimated) if self.estimated else None

    @property
    def active_rows(self) -> int | None:
        """The rows in use, if every expert was active. The time of a few rows shows only their experts."""
        rows = self.estimated.group_rows if self.estimated else None
        return sum(rows) if rows and all(rows) else None

    def to_dict(self) -> dict[str, Any]:
        result = self.predicted
        return {
            "name": self.name,
            "launches": self.launches,
            **(stated(self.gemm) if self.gemm else dict.fromkeys("mnk")),
            "measured_us": self.measured.time_us,
            "predicted_us": result.time_us if result else None,
            **{key: getattr(self, key) for key in _ROW_KEYS},
            "measured": {key: getattr(self.measured, key) for key in _MEASURED_KEYS},
            "predicted": result.summary() | {"pipe_ratios": dict(result.pipe_ratios)} if result else None,
        }


@dataclass(frozen=True)
class ProfileComparison(Tabular):
    """`rows` has the largest saving first. `other_kernels` counts the launches that are no matmuls.

    `steps` is None if the profile does not number them, and savings are then over the whole file.
    `chip_note` says why `soc` was assumed, and is None if the user named the chip.
    """

    soc: str
    rows: tuple[ProfileRow, ...]
    skipped: tuple[Skipped, ...]
    other_kernels: int
    notes: tuple[str, ...]
    steps: int | None = None
    chip_note: str | None = None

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
    soc: SocLike | None = None,
    schedule: ScheduleLike | None = None,
    *,
    gemm: Gemm | None = None,
    name: str | None = None,
    kernel: KernelLike | None = None,
    settings: Mapping[str, object] | None = None,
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

    Without `soc`, the chip is inferred from the profile's clock and cores. `settings` are as for `validate`.
    `gemm` is the shape of the launches for which the profile has none. `name` picks kernels by part of their
    name. `kernel` and `schedule` describe the user's own kernels; CANN's are simulated as `cann`. Without
    `start`, the user's start cold, and CANN's as they would in a model or in a database's timing loop.
    `workers`, `checkpoint`, `cluster` and `executor` are as for `sweep`.
    """
    model, own_schedule = Model(engine, cache), None if schedule is None else as_schedule(schedule)
    own_kernel = load_kernel(DEFAULT_KERNEL if kernel is None else kernel)
    defaults = Measurement(
        gemm=gemm, kernel=own_kernel, schedule=str(own_schedule) if own_schedule else DEFAULT_SCHEDULE
    )
    profile, chip, _, chip_note, notes = read_kernels(path, soc, defaults, start, Changes.of(settings), name)
    chip = chip_for(chip, l2_capacity, assume)

    def run_of(row: ProfiledKernel, work: Gemm, soc: Soc) -> tuple[GemmCase, Model]:
        order = (
            own_schedule
            if own_schedule and not row.vendor and row.form != MSTUNER
            else parse_schedule(row.schedule)
        )
        return GemmCase(work, soc, order, row.kernel), replace(model, start=row.start)

    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        simulator = _Simulator(runner, chip, run_of)
        rows = simulator.compare(profile.launches, profile.steps or 1)
    rows.sort(key=lambda row: (row.saving_us is None, -(row.saving_us or 0)))
    notes += (note for row in rows if row.predicted for note in row.predicted.notes if not is_choice(note))
    if any(row.estimated for row in rows):
        notes.append(_ESTIMATED_NOTE)
        if all(row.estimated for row in rows if GROUPS_NOTE in row.measured.notes):
            notes.remove(GROUPS_NOTE)
    return ProfileComparison(
        chip.name,
        tuple(rows),
        profile.skipped,
        profile.other_kernels,
        tuple(dict.fromkeys(notes)),
        profile.steps,
        chip_note,
    )


@dataclass(frozen=True)
class _Simulator:
    """Simulates a profile's kernels on `soc`. `run_of` gives the run of one kernel, on any work and chip."""

    runner: Runner
    soc: Soc
    run_of: Callable[[ProfiledKernel, Gemm, Soc], tuple[GemmCase, Model]]

    def compare(self, kernels: Sequence[ProfiledKernel], steps: int) -> list[ProfileRow]:
        works = [None if row.reason else row.gemm for row in kernels]
        as_listed = self._outcomes(kernels, works, self.soc)
        estimates = list(map(self._estimate, kernels, as_listed))
        as_estimated = self._outcomes(kernels, estimates, self.soc)
        works = [estimate or work for estimate, work in zip(estimates, works, strict=True)]
        free_misses = self.soc.replace(memory_bandwidth="10000TB/s", memory_latency=0, miss_cycles=0)
        without_misses = self._outcomes(kernels, works, free_misses)
        return [
            self._compared(row, estimate, estimated or listed, free, steps)
            for row, estimate, estimated, listed, free in zip(
                kernels, estimates, as_estimated, as_listed, without_misses, strict=True
            )
        ]

    def _outcomes(
        self, kernels: Sequence[ProfiledKernel], works: Sequence[Gemm | None], soc: Soc
    ) -> list[_Outcome]:
        runs = [self.run_of(row, work, soc) for row, work in zip(kernels, works, strict=True) if work]
        outcomes = iter(self.runner.results(runs))
        return [next(outcomes) if work else None for work in works]

    def _estimate(self, row: ProfiledKernel, as_listed: _Outcome) -> Gemm | None:
        """Return the work that a grouped matmul did, if its time is too short for its whole buffer."""
        # msmodeling's replay gives every expert an equal share of the whole buffer.
        if not (row.gemm and row.gemm.group_rows and GROUPS_NOTE in row.notes) or row.form == REPLAY:
            return None
        is_too_quick = isinstance(as_listed, Result) and (
            as_listed.time_us > (1 + _TRUSTED_ERROR) * row.time_us
        )
        if not (is_too_quick or row.left_out == IMPOSSIBLE):
            return None

        def time_us(work: Gemm) -> float:
            return self.runner.require([self.run_of(row, work, self.soc)])[0].time_us

        try:
            estimate = estimate_routing(row.gemm, row.time_us, time_us)
        except InputError:
            return None  # The work cannot be simulated on this chip, so the row keeps its reason.
        return None if why_impossible(replace(row, gemm=estimate), self.soc) else estimate

    def _compared(
        self,
        row: ProfiledKernel,
        estimate: Gemm | None,
        outcome: _Outcome,
        without_misses: _Outcome,
        steps: int,
    ) -> ProfileRow:
        described = row.name, row.launches, row.gemm, row.vendor, row
        if row.left_out == IMPOSSIBLE and not estimate:
            return ProfileRow(*described, None, row.reason, None, IMPOSSIBLE)
        work = estimate or row.gemm
        if not (work and isinstance(outcome, Result)):
            reason = row.reason or str(outcome)
            return ProfileRow(*described, None, reason, *miss_verdict(row, self.soc, None, None))
        without_misses_us = without_misses.time_us if isinstance(without_misses, Result) else None
        verdict = miss_verdict(row, self.soc, outcome, without_misses_us)
        ideal_us = roofline_us(work, self.soc, outcome.traffic_bound_bytes or 0)
        saving_us = max(row.time_us - ideal_us, 0) * row.launches / steps
        return ProfileRow(*described, outcome, None, *verdict, ideal_us, saving_us, estimate)


# Whether misses bound a kernel


def miss_verdict(
    measured: ProfiledKernel, soc: Soc, predicted: Result | None, time_without_misses_us: float | None
) -> Verdict:
    """Whether L2 misses bound the kernel: by its counters, or else by a simulation that matches its time."""
    ratios, hit_rate = measured.pipe_ratios, measured.l2_read_hit_rate
    if ratios.get("cube", 0) >= _BUSY_CUBE:
        return False, f"measured: the cube is busy {ratios['cube']:.0%} of the time"
    if "mte2" in ratios and (busiest := max(ratios, key=ratios.__getitem__)) in ("cube", "mte1"):
        return False, f"measured: the busiest pipe is {busiest}, not the loads"
    if ratios.get("mte2", 1) < _IDLE_LOADS:
        return False, f"measured: the loads are busy only {ratios['mte2']:.0%} of the time"

    fetched_bytes = measured.memory_read_bytes
    error = predicted.time_us / measured.time_us - 1 if predicted else 0
    is_trusted = abs(error) <= _TRUSTED_ERROR
    if fetched_bytes is None and hit_rate is not None and predicted and is_trusted:
        fetched_bytes = (1 - hit_rate) * sum(traffic.read_bytes for traffic in predicted.operands.values())
    if fetched_bytes is not None:
        load = fetched_bytes / (measured.time_us * 1e-6 * soc.memory_bandwidth_bytes_per_s)
        evidence = f"measured: misses take {load:.0%} of the memory's bandwidth"
        return _verdict(load >= _BUSY_MEMORY, evidence, fetched_bytes, predicted)
    if hit_rate is not None and hit_rate >= _RARE_MISSES:
        return False, f"measured: {hit_rate:.0%} of reads hit"

    if not is_trusted:
        return None, f"the prediction is off by {error:+.0%}, which is too far to judge by"
    if predicted and time_without_misses_us:
        # A launch that beat the prediction cannot have paid for all the misses predicted.
        cost = max(0, 1 - time_without_misses_us / min(predicted.time_us, measured.time_us))
        evidence = f"simulated: misses cost {cost:.0%} of the time"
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
