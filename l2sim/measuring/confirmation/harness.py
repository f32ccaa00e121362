"""Timing candidates on any device: checked first, warmed up, then interleaved in shuffled rounds."""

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
from l2sim.measuring.confirmation.candidates import OwnSchedules, case_of
from l2sim.readers.measurements import Measurement, write_measurements
from l2sim.running import Runner
from l2sim.schedules.plan import Plan

MAX_ROUNDS = 1000
_USUAL_ROUNDS = 21
_SECONDS_PER_CANDIDATE = 0.7  # once this is spent, no round is begun beyond the fewest allowed
_WARM_UP_SECONDS = 0.2
# A few roundings of the narrower type. One missing K panel in 256 is an error of about 0.06.
_TOLERANCES = {"fp32": 1e-3, "fp16": 4e-3, "bf16": 2e-2}


class _LoadedShape:
    """One shape's candidates on the device, with their products checked, and their times so far."""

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
            if not error <= tolerance:
                raise DeviceError(
                    f"{plan.schedule} with tile {plan.kernel.tile} gave a wrong product for {gemm} on "
                    f"{device.name}: the error is {error:.3g} of the largest element, and at most "
                    f"{tolerance:g} is allowed"
                )

    def warm_up(self) -> None:
        """The check has compiled and run every candidate. This raises the clocks."""
        until = time.monotonic() + _WARM_UP_SECONDS
        self._bench.time_us(self._bench.library_launch() or self._launches[0])
        while time.monotonic() < until:
            self._bench.time_us(self._launches[0])

    def run_round(self, shuffler: random.Random) -> None:
        launches = [*self._launches, *filter(None, [self._bench.library_launch()])]
        places = shuffler.sample(range(len(launches)), len(launches))
        by_place = {place: self._bench.time_us(launches[place]) for place in places}
        times_us = [by_place[place] for place in sorted(places)]
        self._rounds_us.append(times_us[: len(self._launches)])
        self._matmul_us += times_us[len(self._launches) :]

    def read_counters(self) -> None:
        rates = zip(self._rows, self._bench.l2_read_hit_rates(self._launches), strict=True)
        self._rows = [replace(row, l2_read_hit_rate=rate) for row, rate in rates]

    def measured_rows(self, device_labels: dict[str, str]) -> list[Measurement]:
        """One row for each candidate, with its median so far and the time of each round."""
        figures = {"matmul_us": median(self._matmul_us or [0]), "core_share": self._bench.core_share}
        shared = {key: round(value, 3) for key, value in figures.items() if value}
        timings, repeats = timings_of_rounds(self._rounds_us), zip(*self._rounds_us, strict=True)
        rows = []
        for row, timing, times in zip(self._rows, timings, repeats, strict=True):
            own = {"noise": timing.noise and round(timing.noise, 4), "drift": round(timing.drift, 4)}
            each = {"rounds": len(times), "each_round_us": " ".join(f"{time_us:.6g}" for time_us in times)}
            labels = {**row.labels, **own, **shared, **device_labels, **each}
            rows.append(replace(row, time_us=round(timing.time_us, 3), labels=labels))
        return rows


@dataclass
class Harness:
    """Times rows on the device of this name. `rounds` None means from 5 to 21, as time allows.

    The file at `path` is rewritten after every round. Counters that cannot be read are named in `notes`.
    """

    name: str
    threads: int | None
    rounds: int | None
    seed: int
    counters: bool
    path: PathLike | None
    own: OwnSchedules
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
        """The rows with their times, in the same order. The rows of one shape must adjoin."""
        for start in {row.start for row in judged} - {"cold", "warm", "rotating"}:
            raise InputError(f"start is {start}, which no device can set up; give cold, warm or rotating")
        shapes = [list(rows) for _, rows in groupby(judged + calibration, lambda row: (row.gemm, row.start))]
        # A fit holds only under the conditions that it saw, so its shapes share the others' rounds.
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
        plans = [[case_of(row, soc, self.own).plan for row in rows] for rows in batch]
        self.device.check_together([first.gemm for first, *_ in plans])
        with self._failing_plainly():
            loaded = [_LoadedShape(self.device, *both, self.seed) for both in zip(batch, plans, strict=True)]
            loaded[0].warm_up()
        shuffler = random.Random(self.seed)
        for _ in self._each_round(sum(map(len, batch))):
            for shape in runner.counted(loaded):
                with self._failing_plainly():
                    shape.run_round(shuffler)
                if shape is loaded[-1]:
                    self.save(finished + self._rows_of(loaded), soc)
        if self.counters:
            self._read_counters(loaded)
        return self._rows_of(loaded)

    def _rows_of(self, shapes: Sequence[_LoadedShape]) -> list[Measurement]:
        return [row for shape in shapes for row in shape.measured_rows(self._labels)]

    def _each_round(self, candidates: int) -> Iterator[None]:
        most, began = self.rounds or _USUAL_ROUNDS, time.monotonic()
        for done in range(1, most + 1):
            yield
            affordable = done * candidates * _SECONDS_PER_CANDIDATE / (time.monotonic() - began)
            total = self.rounds or max(done, min(most, max(MIN_ROUNDS, int(affordable))))
            if done == total:
                return

    def _read_counters(self, shapes: Sequence[_LoadedShape]) -> None:
        """The profiler slows a kernel, so it runs after the timing, and its failure spoils nothing."""
        for shape in shapes:
            try:
                with self._failing_plainly():
                    shape.read_counters()
            except (DeviceError, InputError) as error:
                self.notes.append(f"No L2 counters for {shape.gemm}: {error}")

    @contextmanager
    def _failing_plainly(self) -> Iterator[None]:
        """Compilers, drivers and allocators each raise errors of their own kinds."""
        try:
            yield
        except (InputError, DeviceError):
            raise
        except Exception as error:
            # A compiler that Triton ran as a program says why only in its own output.
            said = getattr(error, "stderr", None) or ""
            said = said.decode(errors="replace") if isinstance(said, bytes) else said
            reason = f"{type(error).__name__}: {error} {said}".strip()
            raise DeviceError(f"the run failed on {self.device.name}: {reason}") from error
