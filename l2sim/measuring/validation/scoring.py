"""`validate`: predict each measured row from its own description, and sum up the errors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from itertools import combinations
from math import log
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.files.tables import has_header
from l2sim.base.files.text import PathLike
from l2sim.base.settings.presets import bundled
from l2sim.base.settings.values import TEXT
from l2sim.base.tabular import Frame, Tabular, flattened_frame_of
from l2sim.hardware import DEFAULT_SOC, Soc, SocLike, load_soc
from l2sim.measuring.validation.changes import Changes
from l2sim.measuring.validation.profile_rows import APPROXIMATE, read_kernels
from l2sim.measuring.validation.starts import with_likely_start
from l2sim.problems import Gemm, Kernel, KernelLike, load_kernel
from l2sim.readers import published
from l2sim.readers.attention_times import is_attention_file, read_attention_times
from l2sim.readers.floors import why_impossible
from l2sim.readers.measurements import Measurement, read_with_reasons
from l2sim.readers.profiler import is_profile
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.running.results import Result
from l2sim.schedules.families import spelt_out
from l2sim.workloads.starts import START
from l2sim.workloads.workload import Workload

APART = 0.05  # a smaller gap between two times is not held against the model
SPEED_UP = 0.10
RIGHT, WRONG, TIED = "right", "wrong", "tied"
_NO_CHANGES = Changes()
_IN_SAMPLE = (
    "The stored constants were fitted to these same rows, so these errors flatter the model. "
    "docs/accuracy.md has the cross-validated ones."
)
_SLOW = "it takes minutes to simulate; give its file in validation/published"
_ROW_KEYS = (
    *("source", "line", "run", "soc", "shape", "setup", "measured_us", "predicted_us", "roofline_us"),
    *("reason", "left_out", "measured_hit_rate", "predicted_hit_rate", "measured_ratios", "predicted_ratios"),
    *("error", "origin", "memory_read_bytes", "predicted_memory_read_bytes", "low_us", "high_us"),
)


def judge_pair(predicted_gap: float, measured_gap: float, noise: float = 0, tie: float = 0) -> str:
    """Whether the model has two runs in the right order. Each gap is the logarithm of a ratio of times.

    A gap within `tie`, or a measured one within `noise`, gives no order. The pair is then tied, unless
    the other gap is clearly different.
    """
    if abs(predicted_gap) > tie and abs(measured_gap) > max(tie, noise):
        return RIGHT if predicted_gap * measured_gap > 0 else WRONG
    return WRONG if abs(predicted_gap - measured_gap) > APART + noise else TIED


@dataclass(frozen=True, kw_only=True)
class Prediction(Measurement):
    """A measurement, and what the model says of it on `soc`. Without `predicted_us` there is a `reason`."""

    predicted_us: float | None = None
    low_us: float | None = None  # the range about that time, as in a Result
    high_us: float | None = None
    roofline_us: float | None = None
    predicted_hit_rate: float | None = None
    predicted_memory_read_bytes: float | None = None
    predicted_ratios: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, measurement: Measurement, soc: Soc, result: Result) -> "Prediction":
        # A row with a shape and a reason has a guessed size, which is good enough only for the ratios.
        times_us = {"predicted_us": result.time_us, "low_us": result.low_us, "high_us": result.high_us}
        with_host = {key: time_us + measurement.host_us for key, time_us in times_us.items() if time_us}
        return cls(
            **measurement.as_arguments(soc=soc.name, **({} if measurement.reason else with_host)),
            roofline_us=None if measurement.reason else _roofline_us(measurement, soc, result),
            predicted_hit_rate=result.l2_read_hit_rate,
            predicted_memory_read_bytes=result.memory_read_bytes,
            predicted_ratios=result.pipe_ratios,
        )

    @property
    def measured_hit_rate(self) -> float | None:
        return self.l2_read_hit_rate

    @property
    def measured_ratios(self) -> Mapping[str, float]:
        return self.pipe_ratios

    @property
    def error(self) -> float | None:
        """Predicted time over measured, less one."""
        return self.predicted_us / self.time_us - 1 if self.predicted_us and self.time_us else None

    @property
    def is_in_range(self) -> bool | None:
        """Return whether the measured time lies in the prediction's range, or None if either is missing."""
        if not (self.time_us and self.low_us and self.high_us):
            return None
        return self.low_us <= self.time_us <= self.high_us

    @property
    def memory_read_error(self) -> float | None:
        """Predicted bytes from memory less measured, over measured.

        A copy test may read next to nothing from memory, so its footprint is the least divisor.
        """
        if self.predicted_memory_read_bytes is None or self.memory_read_bytes is None:
            return None
        scale = max(self.memory_read_bytes, self.copy_test.distinct_bytes if self.copy_test else 0)
        return (self.predicted_memory_read_bytes - self.memory_read_bytes) / scale if scale else None


def _roofline_us(row: Measurement, soc: Soc, result: Result) -> float:
    """The longer of peak arithmetic and of moving each tensor once."""
    if row.copy_test:
        return 1e6 * row.copy_test.distinct_bytes / soc.memory_bandwidth_bytes_per_s
    work = row.attention or row.gemm
    assert work
    moved_bytes = sum(traffic.distinct_bytes or 0 for traffic in result.operands.values())
    macs_per_s = (
        soc.macs_per_cycle(row.gemm.cube_dtype if row.gemm else work.dtype) * soc.cores * soc.clock_hz
    )
    return 1e6 * max(work.flops / 2 / macs_per_s, moved_bytes / soc.memory_bandwidth_bytes_per_s)


@dataclass(frozen=True)
class Score:
    """Errors are absolute, and those of times are fractions of the measured time. None means no data.

    A pair is two setups on one shape, in one run. `pairs` were measured over 5% apart, `speed_ups` over 10%.
    Of the `pairs`, `order_pairs` differ in their schedule alone, and `other_pairs` are the rest. The error of
    a pair is that of the ratio of its times.
    """

    rows: int
    mean_error: float | None
    worst_error: float | None
    roofline_mean_error: float | None
    pairs: int
    pairs_right: int
    speed_ups: int
    speed_up_mean_error: float | None
    hit_rate_worst_error: float | None
    pipe_ratio_mean_error: float | None
    memory_read_mean_error: float | None = None
    pair_mean_error: float | None = None
    order_pairs: int = 0
    order_pairs_right: int = 0
    order_pair_mean_error: float | None = None
    other_pairs: int = 0
    other_pairs_right: int = 0
    other_pair_mean_error: float | None = None
    share_in_range: float | None = None


class Pair(NamedTuple):
    """Two setups on one shape, in one run, of which `slow` was measured to take longer."""

    slow: Prediction
    fast: Prediction
    measured_ratio: float
    predicted_ratio: float

    @property
    def error(self) -> float:
        return abs(self.predicted_ratio / self.measured_ratio - 1)

    @property
    def is_right(self) -> bool:
        return judge_pair(log(self.predicted_ratio), log(self.measured_ratio)) == RIGHT

    @property
    def changes_only_order(self) -> bool:
        slow, fast = ((row.gemm, row.attention, row.kernel, row.start) for row in (self.slow, self.fast))
        return slow == fast and self.slow.schedule != self.fast.schedule


def score(rows: Sequence[Prediction]) -> Score:
    rows = [row for row in rows if not row.left_out]
    errors = [abs(row.error) for row in rows if row.error is not None]
    rooflines = [abs(row.roofline_us / row.time_us - 1) for row in rows if row.roofline_us and row.time_us]
    pairs = [pair for pair in pairs_of(rows) if pair.measured_ratio > 1 + APART]
    orders = [pair for pair in pairs if pair.changes_only_order]
    others = [pair for pair in pairs if not pair.changes_only_order]
    sizes = [pair.error for pair in pairs if pair.measured_ratio > 1 + SPEED_UP]
    hit_rates = [
        abs(row.predicted_hit_rate - row.measured_hit_rate)
        for row in rows
        if row.predicted_hit_rate is not None and row.measured_hit_rate is not None
    ]
    pipes = [
        abs(row.predicted_ratios[pipe] - ratio)
        for row in rows
        for pipe, ratio in row.measured_ratios.items()
        if row.predicted_ratios
    ]
    reads = [abs(row.memory_read_error) for row in rows if row.memory_read_error is not None]
    return Score(
        rows=len(errors),
        mean_error=_mean(errors),
        worst_error=max(errors, default=None),
        roofline_mean_error=_mean(rooflines),
        pairs=len(pairs),
        pairs_right=sum(pair.is_right for pair in pairs),
        speed_ups=len(sizes),
        speed_up_mean_error=_mean(sizes),
        hit_rate_worst_error=max(hit_rates, default=None),
        pipe_ratio_mean_error=_mean(pipes),
        memory_read_mean_error=_mean(reads),
        pair_mean_error=_mean([pair.error for pair in pairs]),
        order_pairs=len(orders),
        order_pairs_right=sum(pair.is_right for pair in orders),
        order_pair_mean_error=_mean([pair.error for pair in orders]),
        other_pairs=len(others),
        other_pairs_right=sum(pair.is_right for pair in others),
        other_pair_mean_error=_mean([pair.error for pair in others]),
        share_in_range=_mean([row.is_in_range for row in rows if row.is_in_range is not None]),
    )


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def pairs_of(rows: Sequence[Prediction]) -> Iterator[Pair]:
    """However near their times are. Rows that repeat a setup count as one, with their mean time."""
    problems = defaultdict(lambda: defaultdict(list))  # type: ignore[var-annotated]
    for row in rows:
        if row.time_us and row.predicted_us:
            problems[row.source, row.run, row.soc, row.shape][row.setup, row.predicted_us].append(row)
    for setups in problems.values():
        timed = [(fmean(row.time_us for row in repeats), repeats[0]) for repeats in setups.values()]
        for (fast_us, fast), (slow_us, slow) in combinations(sorted(timed, key=itemgetter(0)), 2):
            yield Pair(slow, fast, slow_us / fast_us, slow.predicted_us / fast.predicted_us)


@dataclass(frozen=True)
class Validation(Tabular):
    """`rows` are in the file's order."""

    rows: tuple[Prediction, ...] = field(repr=False)
    notes: tuple[str, ...] = ()

    @property
    def scores(self) -> dict[str, Score]:
        """By source."""
        by_source = defaultdict(list)
        for row in self.rows:
            by_source[row.source].append(row)
        return {source: score(rows) for source, rows in by_source.items()}

    @property
    def total(self) -> Score:
        return score(self.rows)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "total": asdict(self.total),
            "scores": {source: asdict(figures) for source, figures in self.scores.items()},
            "notes": self.notes,
            "rows": self._row_dicts(),
        }

    def to_frame(self) -> Frame:
        return flattened_frame_of(self._row_dicts())

    def _row_dicts(self) -> list[dict[str, Any]]:
        return [{key: getattr(row, key) for key in _ROW_KEYS} for row in self.rows]


def validate(
    path: PathLike | None = None,
    soc: SocLike | None = None,
    schedule: str | None = None,
    *,
    gemm: Gemm | None = None,
    kernel: KernelLike | None = None,
    start: str | None = None,
    settings: Mapping[str, object] | None = None,
    calibrated: bool = True,
    workers: int | None = None,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Validation:
    """Score the model on a file of measurements or a profile; without one, on all the published ones.

    `soc` takes the place of every row's chip. `schedule`, `gemm`, `kernel` and `start` serve where the file
    is silent. Without `start`, such rows are cold unless their times clearly fit another start better.
    `settings` change each row's own chip and kernel, as in `{"launch_us": 5, "kernel.setup_us": 0}`.
    Without `calibrated`, published sources get the chip's preset, not their own board's calibration.
    `workers`, `checkpoint`, `cluster` and `executor` are as for `sweep`.
    """
    start = None if start is None else START.parse("start", start)
    changes = Changes.of(settings)
    if path is not None:
        defaults = Measurement(gemm=gemm, schedule=schedule_given(schedule))
        rows, notes = read_any_file(path, soc, defaults, start, kernel, changes)
    elif soc is None:
        rows, notes = published.bundled_measurements(), [_IN_SAMPLE]
        rows = [
            replace(row, gemm=None, copy_test=None, reason=_SLOW) if published.is_slow(row) else row
            for row in changes.change_kernels(rows, notes)
        ]
    else:
        raise InputError("soc is given, but the published measurements name their own chips; give a file")
    if not any(row.shape or row.time_us for row in rows):
        raise InputError(rows[0].reason)
    if soc is None and any(row.shape and not row.soc for row in rows):
        notes.append(f"No chip is named, so {DEFAULT_SOC} is assumed.")
    rows = scoring_canns(rows)
    if not calibrated:
        rows = [replace(row, board=None) for row in rows]
    chip = None if soc is None else load_soc(soc)
    named = sorted({row.soc for row in rows if row.shape and row.soc})
    notes += dict.fromkeys(
        each.caution for each in ([chip] if chip else map(load_soc, named)) if each.caution
    )
    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:

        def predicted(some: Sequence[Measurement]) -> list[Prediction]:
            cache = "line" if path else "block"
            return predict(some, runner, chip, cache, changes)

        rows = with_likely_start(rows, lambda sample: [row.predicted_us for row in predicted(sample)], notes)
        return Validation(tuple(predicted(rows)), tuple(notes))


def scoring_canns(rows: Sequence[Measurement]) -> list[Measurement]:
    """With CANN's matmuls among the rows that count. They are all that most profiles have."""
    return [replace(row, left_out=None) if row.left_out == APPROXIMATE else row for row in rows]


def read_any_file(
    path: PathLike,
    soc: SocLike | None,
    defaults: Measurement,
    start: str | None,
    kernel: KernelLike | None = None,
    changes: Changes = _NO_CHANGES,
) -> tuple[list[Measurement], list[str]]:
    """Return the rows of a plain file, of one in the published columns, or of a profile; and notes on them.

    `defaults`, `start` and `kernel` serve where the file is silent. The kernel is loaded here, because only
    the file shows whether its name is that of a GEMM's or of attention's. The rows have the `changes` to
    their kernels, but not yet those to their chips.
    """
    start = None if start is None else START.parse("start", start)
    if is_profile(path):
        defaults = replace(defaults, kernel=_given_or(kernel, defaults.kernel))
        return _rows_of_profile(path, soc, defaults, start, changes)
    if defaults.gemm is not None:
        raise InputError(f"a shape is given, but {path} is no profile, and its rows have their own")
    notes: list[str] = []
    if is_attention_file(path):
        rows, notes = read_attention_times(path, start, kernel, defaults.schedule)
    elif has_header(path, *published.HEADERS):
        rows = published.read_published(path)
    else:
        defaults = replace(defaults, kernel=_given_or(kernel, defaults.kernel))
        defaults = replace(defaults, start=start or defaults.start, start_is_stated=start is not None)
        rows = read_with_reasons(path, defaults, notes)
    chip = None if soc is None else load_soc(soc)
    return [_completed(row, chip) for row in changes.change_kernels(rows, notes)], notes


def schedule_given(schedule: str | None) -> str:
    """Return the order for the rows that name none, from a caller's argument."""
    return spelt_out(None if schedule is None else TEXT.parse("schedule", schedule))


def _completed(row: Measurement, soc: Soc | None) -> Measurement:
    """Predicting the row reports any fault in its chip or its pitches."""
    with suppress(InputError):
        return row.completed(soc or load_soc(row.soc or DEFAULT_SOC))
    return row


def _given_or(kernel: KernelLike | None, default: Kernel) -> Kernel:
    return default if kernel is None else load_kernel(kernel)


def _rows_of_profile(
    path: PathLike, soc: SocLike | None, defaults: Measurement, start: str | None, changes: Changes
) -> tuple[list[Measurement], list[str]]:
    profile, _, preset_name, chip_note, notes = read_kernels(path, soc, defaults, start, changes)
    shapeless = [f"{row.name}: {row.reason}" for row in profile.launches if not row.gemm]
    if len(shapeless) == len(profile.launches):
        raise InputError(f"{path} has no usable measurement. {shapeless[-1]}")
    notes += (f"Skipped {skipped}" for skipped in (*profile.skipped, *shapeless))
    rows: list[Measurement] = [row for row in profile.launches if row.gemm]
    if chip_note:
        rows, notes = [replace(row, soc=preset_name) for row in rows], [chip_note, *notes]
    return sorted(rows, key=lambda row: (row.source, row.line or 0)), notes


def predict(
    rows: Sequence[Measurement],
    runner: Runner,
    soc: Soc | None = None,
    cache: str = "line",
    changes: Changes = _NO_CHANGES,
) -> list[Prediction]:
    """Predict each row on `soc`, or else on its own stored board or chip, with the chip's `changes` made."""
    chip_named = lru_cache(partial(load_soc, **changes.of_chip))
    given = soc and load_soc(soc, **changes.of_chip)

    def chip_of(row: Measurement) -> Soc:
        has_board = row.board in bundled("boards")
        return given or chip_named(f"boards/{row.board}" if has_board else row.soc or DEFAULT_SOC)

    def run_of(row: Measurement) -> tuple[Workload, Model]:
        # For attention the block cache comes close, and is up to ten times as quick.
        return row.case_on(chip_of(row)), Model(cache="block" if row.attention else cache, start=row.start)

    runs = [run_of(row) for row in rows if row.shape]
    results = iter(runner.results(runs))

    def prediction(row: Measurement) -> Prediction:
        if not row.shape:
            return Prediction(**row.as_arguments(soc=None))
        if isinstance(result := next(results), Result):
            left_out = row.left_out or why_impossible(row, chip_of(row))
            return Prediction.of(replace(row, left_out=left_out), chip_of(row), result)
        return Prediction(**row.as_arguments(soc=chip_of(row).name, reason=str(result), left_out=None))

    return list(map(prediction, rows))
