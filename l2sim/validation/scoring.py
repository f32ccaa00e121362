"""`validate`: predict each measured row from its own description. Nothing is fitted here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware.presets import DEFAULT_SOC, SocLike, load_soc
from l2sim.hardware.soc import Soc
from l2sim.results import Result
from l2sim.running.progress import Progress
from l2sim.running.runner import open_runner
from l2sim.schedules.families import DEFAULT_SCHEDULE
from l2sim.settings.presets import bundled
from l2sim.validation.observations import Observation
from l2sim.validation.published import bundled_observations
from l2sim.validation.reading import APPROXIMATE, Unsaid, read_observations
from l2sim.validation.scores import Row, Validation
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, KernelLike, load_kernel

_IN_SAMPLE = (
    "The stored constants were fitted to these same rows, so these errors flatter the model. "
    "docs/accuracy.md has the cross-validated ones."
)


def validate(
    path: PathLike | None = None,
    soc: SocLike | None = None,
    schedule: str = DEFAULT_SCHEDULE,
    *,
    gemm: Gemm | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    start: str = "cold",
    calibrated: bool = True,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Validation:
    """Score the model on a file of measurements or a profile; without one, on all the published ones.

    `soc` takes the place of every row's chip. `schedule`, `gemm`, `kernel` and `start` serve where a plain
    file or a profile is silent. Without `calibrated`, published sources get the chip's preset, not their
    own board's calibration.
    """
    if path is None:
        if soc is not None:
            raise InputError("soc is given, but the published measurements name their own chips; give a file")
        observations, notes = bundled_observations(), [_IN_SAMPLE]
    else:
        unsaid = Unsaid(gemm, load_kernel(kernel), schedule, start)
        observations, notes = read_observations(path, soc, unsaid)
    if not any(one.experiment or one.time_us for one in observations):
        raise InputError(observations[0].reason)
    if soc is None and any(one.experiment and not one.soc for one in observations):
        notes.append(f"No chip is named, so {DEFAULT_SOC} is assumed.")
    if any(one.left_out == APPROXIMATE for one in observations):
        # They are all that most profiles have, so they are scored, with a warning.
        notes.append("CANN's own matmuls are approximate: their tile and order are guessed.")
        observations = [replace(one, left_out="") for one in observations]
    rows = predict(observations, None if soc is None else load_soc(soc), calibrated, workers, progress)
    return Validation(tuple(rows), tuple(notes))


def predict(
    observations: Sequence[Observation],
    soc: Soc | None = None,
    calibrated: bool = True,
    workers: int | None = None,
    progress: Progress | None = None,
) -> list[Row]:
    chip_named = cache(load_soc)

    def chip_of(one: Observation) -> Soc:
        has_board = calibrated and one.board in bundled("boards")
        return soc or chip_named(f"boards/{one.board}" if has_board else one.soc or DEFAULT_SOC)

    setups = [(one.experiment, chip_of(one)) if one.experiment else None for one in observations]
    distinct = list(dict.fromkeys(filter(None, setups)))
    with open_runner(workers) as runner:
        results = runner.results((experiment.on(chip, "line") for experiment, chip in distinct), progress)
    outcomes = [str(result) if isinstance(result, InputError) else result for result in results]
    outcome_of = dict(zip(distinct, outcomes, strict=True))
    return [
        row_of(one, setup[1], outcome_of[setup]) if setup else row_of(one, None, one.reason)
        for one, setup in zip(observations, setups, strict=True)
    ]


def row_of(one: Observation, soc: Soc | None, outcome: Result | str) -> Row:
    """`outcome` is the prediction, or the reason for having none."""
    row = Row(
        source=one.source,
        line=one.line,
        run=one.run,
        soc=soc.name if soc else None,
        shape=one.experiment.shape if one.experiment else None,
        setup=str(one.experiment) if one.experiment else None,
        measured_us=one.time_us,
        measured_hit_rate=one.l2_read_hit_rate,
        measured_ratios=one.pipe_ratios,
    )
    if isinstance(outcome, str):
        return replace(row, reason=outcome)
    assert one.experiment
    assert soc
    return replace(
        row,
        predicted_us=None if one.reason else outcome.time_us,
        roofline_us=None if one.reason else one.experiment.roofline_us(soc),
        reason=one.reason or None,
        left_out=one.left_out or None,
        predicted_hit_rate=outcome.l2_read_hit_rate,
        predicted_ratios=outcome.pipe_ratios,
    )
