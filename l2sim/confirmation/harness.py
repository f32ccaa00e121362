"""Timing candidates on any device: checked first, warmed up, then interleaved in shuffled rounds."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from l2sim.cases.gemm import GemmCase
from l2sim.confirmation.devices import Bench, Device, DeviceError
from l2sim.confirmation.timings import MIN_ROUNDS
from l2sim.errors import InputError
from l2sim.running.progress import Progress
from l2sim.workload.gemm import Gemm

MAX_ROUNDS = 1000
_USUAL_ROUNDS = 21
_SECONDS_PER_CANDIDATE = 0.7  # once this is spent, no round is begun beyond the fewest allowed
_WARM_UP_SECONDS = 0.2
# A few roundings of the narrower type. One missing K panel in 256 is an error of about 0.06.
_TOLERANCES = {"fp32": 1e-3, "fp16": 4e-3, "bf16": 2e-2}


@dataclass
class Heat:
    """The candidates of one shape, and what has been measured of them so far."""

    cases: list[GemmCase]
    start: str
    recipe: GemmCase | None = None
    for_calibration: bool = False
    rounds_us: list[list[float]] = field(default_factory=list)
    matmul_us: list[float] = field(default_factory=list)
    l2_read_hit_rates: list[float] = field(default_factory=list)
    core_share: float | None = None

    @property
    def gemm(self) -> Gemm:
        return self.cases[0].plan.gemm


@dataclass(frozen=True)
class Harness:
    """`rounds` None: from 5 to 21, as time allows."""

    device: Device
    rounds: int | None
    seed: int
    counters: bool

    def __post_init__(self) -> None:
        if self.counters and not self.device.has_counters:
            raise InputError(f"counters is set, but {self.device.name} has none that l2sim can read")

    def run(
        self, heats: Sequence[Heat], on_measured: Callable[[], None], progress: Progress | None
    ) -> list[str]:
        """Time these shapes in the same rounds, so that they meet the same conditions. Returns notes."""
        self.device.check_together([heat.gemm for heat in heats])
        with self._failing_plainly():
            loaded = [(heat, *self._load(heat)) for heat in heats]
            self._warm_up(*loaded[0][1:])
        shuffler = random.Random(self.seed)
        for _ in self._each_round(sum(len(heat.cases) for heat in heats), progress):
            with self._failing_plainly():
                for one in loaded:
                    _run_round(*one, shuffler)
            on_measured()
        notes = [note for one in loaded if self.counters for note in self._count(*one)]
        on_measured()
        return notes

    def _load(self, heat: Heat) -> tuple[Bench, list[Any]]:
        gemm, plans = heat.gemm, [case.plan for case in heat.cases]
        bench = self.device.load(gemm, heat.start, self.seed)
        launches = [bench.prepare(plan) for plan in plans]
        tolerance = max(_TOLERANCES[gemm.dtype], _TOLERANCES[gemm.output_dtype])
        for plan, launch in zip(plans, launches, strict=True):
            error = bench.error(launch)
            if not error <= tolerance:
                raise DeviceError(
                    f"{plan.schedule} with tile {plan.kernel.tile} gave a wrong product for {gemm} on "
                    f"{self.device.name}: the error is {error:.3g} of the largest element, and at most "
                    f"{tolerance:g} is allowed"
                )
        return bench, launches

    def _warm_up(self, bench: Bench, launches: list[Any]) -> None:
        """The check has compiled and run every candidate. This raises the clocks."""
        until = time.monotonic() + _WARM_UP_SECONDS
        bench.time_us(bench.library_launch() or launches[0])
        while time.monotonic() < until:
            bench.time_us(launches[0])

    def _each_round(self, candidates: int, progress: Progress | None) -> Iterator[None]:
        most, began = self.rounds or _USUAL_ROUNDS, time.monotonic()
        for done in range(1, most + 1):
            yield
            affordable = done * candidates * _SECONDS_PER_CANDIDATE / (time.monotonic() - began)
            total = self.rounds or max(done, min(most, max(MIN_ROUNDS, int(affordable))))
            if progress:
                progress(done, total)
            if done == total:
                return

    def _count(self, heat: Heat, bench: Bench, launches: list[Any]) -> list[str]:
        """The profiler slows a kernel, so it runs after the timing, and its failure spoils nothing."""
        try:
            with self._failing_plainly():
                heat.l2_read_hit_rates = bench.l2_read_hit_rates(launches)
        except (DeviceError, InputError) as error:
            return [f"No L2 counters for {heat.gemm}: {error}"]
        return []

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


def _run_round(heat: Heat, bench: Bench, candidates: list[Any], shuffler: random.Random) -> None:
    launches = [*candidates, *filter(None, [bench.library_launch()])]
    places = shuffler.sample(range(len(launches)), len(launches))
    by_place = {place: bench.time_us(launches[place]) for place in places}
    times_us = [by_place[place] for place in sorted(places)]
    heat.rounds_us.append(times_us[: len(candidates)])
    heat.matmul_us += times_us[len(candidates) :]
    heat.core_share = bench.core_share
