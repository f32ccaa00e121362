"""A profiler's figures beside the simulator's, and as measurements to validate and calibrate against."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from l2sim.cases.chips import chip_for
from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware.assumptions import DEFAULT
from l2sim.hardware.presets import DEFAULT_SOC, SocLike, load_soc
from l2sim.hardware.soc import Soc
from l2sim.readers.profiler import Profile, read_profile
from l2sim.results import Result
from l2sim.running.model import CACHE, ENGINE, START, Model
from l2sim.running.progress import Progress, part_of
from l2sim.running.runner import open_runner
from l2sim.schedules.families import DEFAULT_SCHEDULE, ScheduleLike, as_schedule
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.settings.values import TEXT, optional
from l2sim.tabular import Tabular
from l2sim.validation.measurements import Measurement
from l2sim.validation.profile_kernels import Measured, ProfiledKernel, gather, notes_on_chip
from l2sim.validation.profile_verdicts import judge, without_miss_costs
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, KernelLike, load_kernel
from l2sim.workload.named_shapes import MAX_SHAPES, Skipped, skipping, stated

if TYPE_CHECKING:
    import pandas as pd

_APPROXIMATE = (
    "CANN's own matmuls are approximate: they are simulated in the matmulv3 order with a likely tile, "
    "whatever kernel and schedule are given, since no profile records the real ones."
)


@dataclass(frozen=True)
class ProfileRow:
    """One kernel on one shape. Without `predicted` there is a `reason`. `miss_bound` is None if unknown."""

    name: str
    launches: int
    gemm: Gemm | None
    approximate: bool
    measured: Measured
    predicted: Result | None = field(repr=False)
    reason: str | None
    miss_bound: bool | None
    evidence: str

    @property
    def error(self) -> float | None:
        """Predicted time over measured, less one."""
        return self.predicted.time_us / self.measured.time_us - 1 if self.predicted else None

    def to_dict(self) -> dict[str, Any]:
        predicted = self.predicted
        return {
            "name": self.name,
            "launches": self.launches,
            **(stated(self.gemm) if self.gemm else dict.fromkeys("mnk")),
            "measured_us": self.measured.time_us,
            "predicted_us": predicted.time_us if predicted else None,
            **{
                key: getattr(self, key)
                for key in ("error", "reason", "approximate", "miss_bound", "evidence")
            },
            "measured": asdict(self.measured),
            "predicted": predicted.summary() | {"pipe_ratios": dict(predicted.pipe_ratios)}
            if predicted
            else None,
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

    def to_frame(self) -> "pd.DataFrame":
        """One row for each kernel, with `measured.` and `predicted.` columns."""
        import pandas as pd

        return pd.json_normalize([row.to_dict() for row in self.rows]).drop(
            columns="predicted", errors="ignore"
        )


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
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    workers: int | None = None,
    progress: Progress | None = None,
) -> ProfileComparison:
    """Set each matmul in an op_summary, a kernel_details or an `msprof op` folder beside its prediction.

    `gemm` is the shape of the launches for which the profile has none. `name` picks kernels by part of their
    name. `kernel` and `schedule` describe the user's own kernels; CANN's are approximated.
    """
    chip = chip_for(soc, l2_capacity, assume)
    engine, cache = ENGINE.parse("engine", engine), CACHE.parse("cache", cache)
    own = (load_kernel(kernel), as_schedule(schedule), START.parse("start", start))
    profile, kernels, notes = _read(path, chip, gemm, name)

    def compare(one: ProfiledKernel, progress: Progress | None) -> ProfileRow:
        predicted, reason, without_misses_us = None, None, None
        try:
            problem, pipeline, order, state = one.how(chip, *own)
            case = GemmCase.of(problem, chip, order, pipeline)
            model, ideal = Model(engine, cache, state), case.on(without_miss_costs(chip))
            predicted, without_misses = runner.require([(case, model), (ideal, model)], progress)
            without_misses_us = without_misses.time_us
        except InputError as error:
            reason = str(error)
        measured, first = one.measured, one.first
        verdict = judge(measured, chip, predicted, without_misses_us)
        return ProfileRow(
            first.name, len(one.launches), one.gemm, first.vendor, measured, predicted, reason, *verdict
        )

    with open_runner(workers) as runner:
        rows = [
            compare(one, part_of(progress, at / len(kernels), (at + 1) / len(kernels)))
            for at, one in enumerate(kernels)
        ]
    if any(row.predicted and not one.first.cold for row, one in zip(rows, kernels, strict=True)):
        notes.append(
            f"Each launch found whatever the one before left in L2; the start simulated is {own[2]}."
        )
    notes += (note for row in rows if row.predicted for note in row.predicted.notes)
    return ProfileComparison(
        chip.name, tuple(rows), profile.skipped, profile.other_kernels, tuple(dict.fromkeys(notes))
    )


class ProfileMeasurements(NamedTuple):
    measurements: list[Measurement]
    skipped: list[Skipped]
    notes: list[str]


def measurements_in_profile(
    path: PathLike,
    soc: SocLike = DEFAULT_SOC,
    *,
    gemm: Gemm | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    schedule: str = DEFAULT_SCHEDULE,
    start: str = "cold",
    name: str | None = None,
) -> ProfileMeasurements:
    """One measurement for each kernel and shape, labelled with `name`, `launches` and `approximate`."""
    chip, own = load_soc(soc), (load_kernel(kernel), as_schedule(schedule), START.parse("start", start))
    profile, kernels, notes = _read(path, chip, gemm, name)
    measurements, skipped = [], list(profile.skipped)
    for one in kernels:
        with skipping(one.first.name, skipped):
            problem, pipeline, _, state = one.how(chip, *own)
            measured = one.measured
            measurements.append(
                Measurement(
                    gemm=problem,
                    kernel=pipeline,
                    schedule=MatMulV3.family if one.first.vendor else schedule,
                    start=state,
                    time_us=measured.time_us,
                    l2_read_hit_rate=measured.l2_read_hit_rate,
                    pipe_ratios=measured.pipe_ratios,
                    labels={
                        "name": one.first.name,
                        "launches": len(one.launches),
                        "approximate": one.first.vendor,
                    },
                )
            )
    if not measurements:
        raise InputError(f"{path} has no usable measurement. {skipped[-1]}")
    return ProfileMeasurements(measurements, skipped, notes)


def _read(
    path: PathLike, soc: Soc, gemm: Gemm | None, name: str | None
) -> tuple[Profile, Sequence[ProfiledKernel], list[str]]:
    if not isinstance(gemm, Gemm | None):
        raise InputError(f"gemm is {gemm!r}; it must be a Gemm, or None")
    profile = read_profile(path, optional(TEXT).parse("name", name))
    kernels = gather(profile.launches, gemm)
    if len(kernels) > MAX_SHAPES:
        raise InputError(f"{path} has {len(kernels):,} kernels and shapes; the limit is {MAX_SHAPES:,}")
    shapeless = list(dict.fromkeys(one.first.name for one in kernels if not one.first.gemm))
    notes = notes_on_chip(profile.launches, soc)
    if gemm and not shapeless:
        notes.append("The profile has every shape, so the one given is not used.")
    elif gemm and len(shapeless) > 1:
        notes.append(
            f"The shape given is used for all {len(shapeless)} kernels that have none; pick one with --name."
        )
    notes += (
        f"The times of {one.first.name} differ widely, so its launches may have several shapes."
        for one in kernels
        if one.may_mix_shapes
    )
    notes += [_APPROXIMATE] * any(one.first.vendor and one.gemm for one in kernels)
    notes += dict.fromkeys(note for launch in profile.launches for note in launch.notes)
    return profile, kernels, notes
