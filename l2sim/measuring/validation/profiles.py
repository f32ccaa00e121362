"""Define `compare_profile`, which sets a profiler's figures beside the simulator's.

The matmuls are ranked by the time that an ideal kernel would save, and each gets a verdict on whether L2
misses bound it.

An ideal kernel takes the cost of a launch, plus the longest of three times: its arithmetic at the cube's
peak, its tensors through L2, and the traffic with memory that no order can avoid. The saving therefore rests
on the measured time and the chip's rates, and not on how well the kernel is predicted. It is for one step, or
for the whole file if the profile has no Step Id column.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field, replace
from itertools import filterfalse
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.tabular import Frame, Tabular, flattened_frame_of
from l2sim.frameworks.cann.choices import is_choice
from l2sim.hardware import DEFAULT, Soc, SocLike, chip_for
from l2sim.measuring.validation.changes import Changes
from l2sim.measuring.validation.experts import count_active, estimate_routing
from l2sim.measuring.validation.miss_verdicts import TRUSTED_ERROR, miss_verdict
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
from l2sim.search.tuning.notes import folded
from l2sim.workloads.gemm import GemmCase

_ESTIMATED_NOTE = (
    "A profile does not record how tokens were routed. Where a grouped matmul was too fast to have used "
    "its whole buffer, l2sim estimates the active experts from the measured time. Such a row says nothing "
    "about l2sim's accuracy."
)
_ROW_KEYS = (
    *("error", "reason", "approximate", "impossible", "miss_bound", "evidence"),
    *("roofline_us", "saving_us", "active_experts", "active_rows"),
)
_MEASURED_KEYS = ("time_us", "l2_read_hit_rate", "memory_read_bytes", "pipe_ratios")

_Outcome = Result | InputError | None  # None stands for a run that was not made.


@dataclass(frozen=True)
class ProfileRow:
    """One kernel on one shape, as measured and as predicted.

    Attributes:
        name: The kernel's name in the profile.
        launches: How often it ran.
        gemm: Its shape, or None if neither the profile nor the user gives one.
        approximate: Whether it is one of CANN's matmuls, whose tiling is partly inferred.
        measured: The medians of what the profiler measured.
        predicted: The simulation's Result, or None if there is a `reason`.
        reason: Why the kernel could not be simulated, or None if it could.
        miss_bound: Whether L2 misses bound the kernel, or None if that is unknown.
        evidence: The reason for the answer in `miss_bound`.
        roofline_us: The time of an ideal kernel: the cost of a launch, plus the longest of its arithmetic,
            its traffic with L2, and the traffic with memory that no order can avoid.
        saving_us: The most that an ideal kernel would save, over all the launches in one step.
        estimated: The work that was simulated in place of `gemm`, if some experts were idle.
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
        """Return the signed error of the time, or None if the work was itself estimated from that time."""
        if self.predicted is None or self.estimated:
            return None
        return self.predicted.time_us / self.measured.time_us - 1

    @property
    def impossible(self) -> bool:
        """Return whether the kernel ran faster than the chip could do the work, even with idle experts."""
        return self.measured.left_out == IMPOSSIBLE and not self.estimated

    @property
    def active_experts(self) -> int | None:
        """The estimated number of experts that had tokens, or None if the work was not estimated."""
        return count_active(self.estimated) if self.estimated else None

    @property
    def active_rows(self) -> int | None:
        """Return the estimated number of rows in use, if every expert was active.

        With idle experts, the time shows only how many experts' weights were read, and not how many rows they
        had.
        """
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
    """The result of `compare_profile`.

    Attributes:
        soc: The name of the chip that was simulated.
        rows: One row for each kernel and shape, with the largest saving first.
        skipped: The launches that could not be read, each with a reason.
        other_kernels: The number of launches that are not matmuls.
        notes: What was assumed.
        steps: The number of steps of training or inference. If the profile does not number them, it is None,
            and savings are over the whole file.
        chip_note: Why `soc` was assumed, or None if the user named the chip.
    """

    soc: str
    rows: tuple[ProfileRow, ...]
    skipped: tuple[Skipped, ...]
    other_kernels: int
    notes: tuple[str, ...]
    steps: int | None = None
    chip_note: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        parts = {"rows": [row.to_dict() for row in self.rows], "skipped": list(map(asdict, self.skipped))}
        return vars(self) | parts

    def to_frame(self) -> Frame:
        """Return a row for each kernel, with columns that begin `measured.` and `predicted.`."""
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
    """Set each matmul in a profile beside its prediction, and rank the matmuls by what they could save.

    Args:
        path: An op_summary or kernel_details CSV, a folder from `msprof op` or one that holds such files,
            msmodeling's database, or mstuner's results.
        soc: The chip. By default it is inferred from the profile's clock and blocks.
        schedule: The order of tiles in the user's kernels. CANN's matmuls keep the order that CANN chooses.
        gemm: The shape of the launches for which the profile records none.
        name: If given, only the kernels whose names contain this text are read.
        kernel: The kernel that describes the user's kernels. CANN's matmuls are simulated as "cann".
        settings: Changes to the chip and the kernels, as in `validate`.
        engine: As in `simulate`.
        cache: As in `simulate`.
        start: What L2 held at each launch. By default the user's kernels start cold, and CANN's start as they
            would in a model or in a database's timing loop.
        l2_capacity: As in `simulate`.
        assume: As in `simulate`.
        workers: As in `sweep`.
        checkpoint: As in `sweep`.
        cluster: As in `sweep`.
        executor: As in `sweep`.
        progress: As in `sweep`.

    Returns:
        A ProfileComparison, with a row for each kernel and shape. A row that cannot be simulated has a
        `reason`.

    Raises:
        InputError: If the profile cannot be read or has no usable matmul, or if an argument is invalid.
    """
    model, user_schedule = Model(engine, cache), None if schedule is None else as_schedule(schedule)
    user_kernel = load_kernel(DEFAULT_KERNEL if kernel is None else kernel)
    defaults = Measurement(
        work=gemm, kernel=user_kernel, schedule=str(user_schedule) if user_schedule else DEFAULT_SCHEDULE
    )
    profile, chip, _, chip_note, notes = read_kernels(path, soc, defaults, start, Changes.of(settings), name)
    chip = chip_for(chip, l2_capacity, assume)

    def run_of(row: ProfiledKernel, work: Gemm, soc: Soc) -> tuple[GemmCase, Model]:
        # The user's schedule may be a function, which could not be rebuilt from the text in the row.
        is_users = not row.vendor and row.form != MSTUNER
        order = user_schedule if user_schedule and is_users else parse_schedule(row.schedule)
        return GemmCase(work, soc, order, row.kernel), replace(model, start=row.start)

    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        simulator = _Simulator(runner, chip, run_of)
        rows = simulator.compare(profile.launches, profile.steps or 1)
    rows.sort(key=lambda row: (row.saving_us is None, -(row.saving_us or 0)))
    notes += folded(
        [(str(row.gemm), filterfalse(is_choice, row.predicted.notes)) for row in rows if row.predicted]
    )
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
    """The simulations behind a comparison on `soc`.

    `run_of` returns the run of one of the profile's kernels, on any GEMM and chip.
    """

    runner: Runner
    soc: Soc
    run_of: Callable[[ProfiledKernel, Gemm, Soc], tuple[GemmCase, Model]]

    def compare(self, kernels: Sequence[ProfiledKernel], steps: int) -> list[ProfileRow]:
        """Simulate each kernel as listed, then with idle experts if need be, and then with free misses."""
        works = [None if row.reason else row.gemm for row in kernels]
        as_listed = self._outcomes(kernels, works, self.soc)
        estimates = list(map(self._estimate, kernels, as_listed))
        as_estimated = self._outcomes(kernels, estimates, self.soc)
        works = [estimate or work for estimate, work in zip(estimates, works, strict=True)]
        soc_with_free_misses = self.soc.replace(memory_bandwidth="10000TB/s", memory_latency=0, miss_cycles=0)
        without_misses = self._outcomes(kernels, works, soc_with_free_misses)
        return [
            self._compared(row, estimate, estimated or listed, free, steps)
            for row, estimate, estimated, listed, free in zip(
                kernels, estimates, as_estimated, as_listed, without_misses, strict=True
            )
        ]

    def _outcomes(
        self, kernels: Sequence[ProfiledKernel], works: Sequence[Gemm | None], soc: Soc
    ) -> list[_Outcome]:
        """Simulate each kernel on its entry of `works`, except where that entry is None."""
        runs = [self.run_of(row, work, soc) for row, work in zip(kernels, works, strict=True) if work]
        outcomes = iter(self.runner.results(runs))
        return [next(outcomes) if work else None for work in works]

    def _estimate(self, row: ProfiledKernel, as_listed: _Outcome) -> Gemm | None:
        """Return the work that a grouped matmul did, if its time is too short for its whole buffer."""
        # msmodeling's replay gives every expert an equal share of the whole buffer.
        if not (row.gemm and row.gemm.group_rows and GROUPS_NOTE in row.notes) or row.form == REPLAY:
            return None
        is_too_quick = isinstance(as_listed, Result) and (
            as_listed.time_us > (1 + TRUSTED_ERROR) * row.time_us
        )
        if not (is_too_quick or row.left_out == IMPOSSIBLE):
            return None

        def time_us(work: Gemm) -> float:
            return self.runner.require([self.run_of(row, work, self.soc)])[0].time_us

        try:
            estimate = estimate_routing(row.gemm, row.time_us, time_us)
        except InputError:
            return None  # The work cannot be simulated on this chip, so the row keeps its reason.
        return None if why_impossible(replace(row, work=estimate), self.soc) else estimate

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
