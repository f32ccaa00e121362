"""The fixed part of a study, and the simulation of one shape at one point of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from l2sim.cases.gemm import Case
from l2sim.errors import InputError
from l2sim.hardware.assumptions import DEFAULT, assume, open_assumptions
from l2sim.hardware.soc import Soc
from l2sim.results import Totals
from l2sim.schedules.schedule import Schedule
from l2sim.simulation import Progress, run_for_totals
from l2sim.studies.axes import target_of
from l2sim.studies.retuning import fastest
from l2sim.workload.kernel import Kernel
from l2sim.workload.named_shapes import Shape

MAX_RUNS = 1_000_000

Point = Mapping[str, Any]
"""A value for each varied key. Whole chips, kernels and schedules go by their labels in the Study."""


class Run(NamedTuple):
    point: Point
    shape: int


class Outcome(NamedTuple):
    """Of one run. `times_us` is by assumption, and is empty if the run cannot be made, for `reason`."""

    times_us: dict[str, float]
    flops: int = 0
    read_hits: int = 0
    read_misses: int = 0
    memory_read_bytes: int = 0
    memory_write_bytes: int = 0
    bottleneck: str = ""
    schedule: str = ""
    reason: str = ""


def check_runs(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(
            f"this makes {runs:,} runs, counting each shape at each point; the limit is {MAX_RUNS:,}"
        )


@dataclass(frozen=True)
class Study:
    """A point that names no chip, kernel or schedule has the first. `retune` lists the families to search."""

    shapes: tuple[Shape, ...]
    socs: Mapping[str, Soc]
    kernels: Mapping[str, Kernel]
    schedules: Mapping[str, Schedule]
    model: Mapping[str, str]
    retune: tuple[str, ...]
    spread: bool

    def evaluate(self, run: Run, progress: Progress | None = None) -> Outcome:
        try:
            return self._evaluate(run, progress)
        except InputError as error:
            return Outcome({}, reason=str(error))

    def _evaluate(self, run: Run, progress: Progress | None) -> Outcome:
        changes: dict[str, dict[str, Any]] = {owner: {} for owner in ("whole", "model", "gemm")}
        for key, value in run.point.items():
            owner, setting, _ = target_of(key)
            changes.setdefault(owner, {})[setting] = value

        # All of a record's changes are made at once, so that whatever follows from them is made anew.
        def changed(owner: str, records: Mapping[str, Any]) -> Any:
            record = records[changes["whole"].get(owner) or next(iter(records))]
            return record.replace(**changes[owner]) if changes.get(owner) else record

        gemm = changed("gemm", {"": self.shapes[run.shape].gemm})
        model = {**self.model, **changes["model"]}
        soc = assume(changed("soc", self.socs), model.pop("assume"))
        how = changed("schedule", self.schedules), changed("kernel", self.kernels)
        chips = open_assumptions(soc) if self.spread else {DEFAULT: soc}
        totals = {
            name: self._simulate(Case.of(gemm, chip, *how), model, progress) for name, chip in chips.items()
        }
        figures = totals[DEFAULT]._asdict()
        del figures["time_us"]
        return Outcome({name: one.time_us for name, one in totals.items()}, gemm.flops, **figures)

    def _simulate(self, case: Case, model: dict[str, Any], progress: Progress | None) -> Totals:
        if self.retune:
            return fastest(case, self.retune, **model, progress=progress)
        return run_for_totals(case, **model, progress=progress)
