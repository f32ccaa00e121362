"""This module times candidates on any `Device`.

It checks every candidate's product, warms the device up, and then times the candidates in rounds. Each round
runs every candidate once, in a new random order, so that a slow spell favours none of them.

The operands are drawn from the seed, and the true product is torch.matmul's, or NumPy's on the host. Before
each timed launch, the device's Bench reads a buffer several times the size of the cache. For a warm or a
rotating start, one untimed launch follows. A device's events time the launch, and on the host the time is the
CPU time of the slowest thread.

On a device, torch.matmul runs in the same rounds on the same storage. If the best candidate takes much longer
than that, the kernel is limited by something that the model lacks, and the run says little about L2.
"""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import median

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.version import __version__
from l2sim.devices import Device, DeviceError, device_class
from l2sim.hardware import Soc
from l2sim.measuring.confirmation.agreement import MIN_ROUNDS, timings_of_rounds
from l2sim.measuring.confirmation.candidates import GivenSchedules, case_of
from l2sim.readers.measurements import Measurement, write_measurements
from l2sim.running import Runner
from l2sim.schedules.plan import Plan

MAX_ROUNDS = 1000
_MAX_DEFAULT_ROUNDS = 21
# Unless the caller sets the number of rounds, those beyond MIN_ROUNDS must fit in this budget.
_SECONDS_PER_CANDIDATE = 0.7
_WARM_UP_SECONDS = 0.2
# A product may be off by a few roundings of the narrower of its types. These tolerances still catch a real
# fault: leaving out one K panel in 256 gives an error of about 0.06.
_TOLERANCES = {"fp32": 1e-3, "fp16": 4e-3, "bf16": 2e-2}


class _LoadedShape:
    """The candidates of one shape on the device, and their times so far.

    Building it runs each candidate once, and raises DeviceError if one gives a wrong product.
    """

    def __init__(self, device: Device, rows: list[Measurement], plans: list[Plan], seed: int) -> None:
        self._rows = rows
        self.gemm = gemm = plans[0].gemm
        self._bench = device.load(gemm, self._rows[0].start, seed)
        self._launches = [self._bench.prepare(plan) for plan in plans]
        self._rounds_us: list[list[float]] = []
        self._matmul_us: list[float] = []
        tolerance = max(_TOLERANCES[gemm.dtype], _TOLERANCES[gemm.output_dtype])
        for plan, launch in zip(plans, self._launches, strict=True):
            error = self._bench.error(launch)
            if not error <= tolerance:  # This form also refuses NaN.
                raise DeviceError(
                    f"{plan.schedule} with tile {plan.kernel.tile} gave a wrong product for {gemm} on "
                    f"{device.name}: the error is {error:.3g} of the largest element, and at most "
                    f"{tolerance:g} is allowed"
                )

    def warm_up(self) -> None:
        """Keep the device busy until its clocks have risen. The check has already compiled each candidate."""
        until = time.monotonic() + _WARM_UP_SECONDS
        self._bench.time_us(self._bench.library_launch() or self._launches[0])
        while time.monotonic() < until:
            self._bench.time_us(self._launches[0])

    def run_round(self, shuffler: random.Random) -> None:
        """Time each candidate once, and the vendor's library if the device has one, in a random order."""
        library = self._bench.library_launch()
        launches = [*self._launches, library] if library else self._launches
        times_us = [0.0] * len(launches)
        for index in shuffler.sample(range(len(launches)), len(launches)):
            times_us[index] = self._bench.time_us(launches[index])
        if library:
            self._matmul_us.append(times_us.pop())
        self._rounds_us.append(times_us)

    def read_counters(self) -> None:
        rates = zip(self._rows, self._bench.l2_read_hit_rates(self._launches), strict=True)
        self._rows = [replace(row, l2_read_hit_rate=rate) for row, rate in rates]

    def measured_rows(self, device_labels: dict[str, str]) -> list[Measurement]:
        """Return a row for each candidate, with its median so far and its time in each round."""
        of_shape = {"matmul_us": median(self._matmul_us or [0]), "core_share": self._bench.core_share}
        shape_labels = {key: round(value, 3) for key, value in of_shape.items() if value}
        timings, repeats_us = timings_of_rounds(self._rounds_us), zip(*self._rounds_us, strict=True)
        rows = []
        for row, timing, times_us in zip(self._rows, timings, repeats_us, strict=True):
            labels = {
                **row.labels,
                "noise": timing.noise and round(timing.noise, 4),
                "drift": round(timing.drift, 4),
                **shape_labels,
                **device_labels,
                "rounds": len(times_us),
                "each_round_us": " ".join(f"{time_us:.6g}" for time_us in times_us),
            }
            rows.append(replace(row, time_us=round(timing.time_us, 3), labels=labels))
        return rows


@dataclass
class Harness:
    """Opens a device, and times rows on it.

    Attributes:
        name: The name under which the device is installed, such as "npu".
        threads: How many threads the "cpu" device uses.
        rounds: How many times to run each candidate. None means from 5 to 21, as time allows.
        seed: The seed of the operands, and of the order within each round.
        counters: Whether to read the L2 counters after the timing.
        path: A measurements file to rewrite after every round, or None.
        schedules: The schedules that the caller gave, which the rows may name.
        notes: A list to which a note is added for each shape whose counters cannot be read.
    """

    name: str
    threads: int | None
    rounds: int | None
    seed: int
    counters: bool
    path: PathLike | None
    schedules: GivenSchedules
    notes: list[str]

    def __post_init__(self) -> None:
        self.device = device_class(self.name)(self.threads)
        if self.counters and not self.device.has_counters:
            raise InputError(f"counters is set, but {self.device.name} has none that l2sim can read")
        versions = {"l2sim": __version__, **self.device.versions}
        self._labels = {"device": self.name.strip().lower(), "device_name": self.device.name}
        self._labels |= {f"{package}_version": version for package, version in versions.items()}

    def run(
        self, judged: list[Measurement], calibration: list[Measurement], soc: Soc, runner: Runner
    ) -> list[Measurement]:
        """Return the `judged` rows and then the `calibration` rows, in the same order, with their times.

        The rows of one shape must be next to one another.
        """
        for row in judged:
            if row.start not in ("cold", "warm", "rotating"):
                raise InputError(
                    f"start is {row.start}, which no device can set up; give cold, warm or rotating"
                )
        shapes = [list(rows) for _, rows in groupby(judged + calibration, lambda row: (row.gemm, row.start))]
        # A fit holds only under the conditions in which its times were taken. So if there is to be a fit, all
        # the shapes share their rounds. Otherwise one shape at a time is on the device.
        batches = [shapes] if calibration else [[shape] for shape in shapes]
        finished: list[Measurement] = []
        for batch in batches:
            finished += self._run_together(batch, finished, soc, runner)
            self.save(finished, soc)
        return finished

    def save(self, rows: list[Measurement], soc: Soc) -> None:
        if self.path is not None:
            write_measurements(self.path, rows, soc)

    def _run_together(
        self, batch: list[list[Measurement]], finished: list[Measurement], soc: Soc, runner: Runner
    ) -> list[Measurement]:
        """Time these shapes in shared rounds, and return their rows.

        `finished` has the rows of earlier batches, which every save must keep.
        """
        plans = [[case_of(row, soc, self.schedules).plan for row in rows] for rows in batch]
        self.device.check_together([first.gemm for first, *_ in plans])
        with self._errors_as_device_errors():
            loaded = [
                _LoadedShape(self.device, rows, shape_plans, self.seed)
                for rows, shape_plans in zip(batch, plans, strict=True)
            ]
            loaded[0].warm_up()
        shuffler = random.Random(self.seed)
        for _ in self._counted_rounds(sum(map(len, batch)), runner):
            with self._errors_as_device_errors():
                for shape in loaded:
                    shape.run_round(shuffler)
            self.save(finished + self._rows_of(loaded), soc)
        if self.counters:
            self._read_counters(loaded)
        return self._rows_of(loaded)

    def _rows_of(self, shapes: Sequence[_LoadedShape]) -> list[Measurement]:
        return [row for shape in shapes for row in shape.measured_rows(self._labels)]

    def _counted_rounds(self, candidates: int, runner: Runner) -> Iterator[int]:
        """Yield once for each round that is to be timed, and have the runner count each round as a run.

        The runner calls `progress` only when the caller's loop asks for the next round. So `progress` never
        runs during a launch, and a round that the loop has saved stays saved if `progress` stops the work.
        """
        began = time.monotonic()
        yield from runner.counted(range(self.rounds or MIN_ROUNDS))
        if self.rounds is not None:
            return
        for done in range(MIN_ROUNDS, _MAX_DEFAULT_ROUNDS):
            seconds_per_round = (time.monotonic() - began) / done
            if (done + 1) * seconds_per_round > candidates * _SECONDS_PER_CANDIDATE:
                return
            yield from runner.counted([done])

    def _read_counters(self, shapes: Sequence[_LoadedShape]) -> None:
        """Add the L2 hit rates to the shapes' rows, or note why they cannot be read.

        The profiler slows a kernel down, so it runs after the timing. If it fails, the times still stand.
        """
        for shape in shapes:
            try:
                with self._errors_as_device_errors():
                    shape.read_counters()
            except (DeviceError, InputError) as error:
                self.notes.append(f"No L2 counters for {shape.gemm}: {error}")

    @contextmanager
    def _errors_as_device_errors(self) -> Iterator[None]:
        """Turn the many kinds of error that compilers, drivers and allocators raise into a DeviceError."""
        try:
            yield
        except (InputError, DeviceError):
            raise
        except Exception as error:
            # When Triton runs a compiler as a program, only that program's output says why it failed.
            stderr = getattr(error, "stderr", None) or ""
            stderr = stderr.decode(errors="replace") if isinstance(stderr, bytes) else stderr
            reason = f"{type(error).__name__}: {error} {stderr}".strip()
            raise DeviceError(f"the run failed on {self.device.name}: {reason}") from error
