"""Observations from whatever a user brings: a plain file, one in the published columns, or a profile."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from l2sim.errors import InputError
from l2sim.files.tables import has_header
from l2sim.files.text import PathLike
from l2sim.hardware.presets import DEFAULT_SOC, SocLike
from l2sim.readers.profiler import is_profile
from l2sim.running.model import START
from l2sim.schedules.families import parse_schedule
from l2sim.settings.values import TEXT
from l2sim.validation import published
from l2sim.validation.experiments import Launch
from l2sim.validation.measurements import Measurement, measurement_of, plain_table, rows_of
from l2sim.validation.observations import Observation
from l2sim.validation.profiles import measurements_in_profile
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel

APPROXIMATE = "a vendor kernel, whose tile and order are guessed"


class Unsaid(NamedTuple):
    """What stands in where a plain file or a profile is silent."""

    gemm: Gemm | None
    kernel: Kernel
    schedule: str
    start: str


def read_observations(
    path: PathLike, soc: SocLike | None, unsaid: Unsaid
) -> tuple[list[Observation], list[str]]:
    """The rows in the file's order, and notes on the file."""
    gemm, kernel, schedule, start = unsaid
    parse_schedule(TEXT.parse("schedule", schedule))
    start = START.parse("start", start)
    if is_profile(path):
        found = measurements_in_profile(
            path, soc or DEFAULT_SOC, gemm=gemm, kernel=kernel, schedule=schedule, start=start
        )
        rows = [_observed(one, None, Path(path).name) for one in found.measurements]
        return rows, [*found.notes, *(f"Skipped {one}" for one in found.skipped)]
    if gemm is not None:
        raise InputError(f"a shape is given, but {path} is no profile, and its rows have their own")
    if has_header(path, *published.HEADERS):
        return published.read_published(path), []
    rows = []
    for row in rows_of(plain_table(path)):
        try:
            with row.located():
                rows.append(
                    _observed(measurement_of(row, kernel, start, schedule), row.line, Path(path).name)
                )
        except InputError as error:
            rows.append(Observation(line=row.line, source=Path(path).name, reason=str(error)))
    return rows, []


def _observed(one: Measurement, line: int | None, source: str) -> Observation:
    measured = Observation(
        line=line,
        source=str(one.labels.get("source", source)),
        soc=one.soc,
        time_us=one.time_us,
        l2_read_hit_rate=one.l2_read_hit_rate,
        pipe_ratios=one.pipe_ratios,
        left_out=APPROXIMATE * (one.labels.get("approximate") is True),
    )
    try:
        return replace(
            measured, experiment=Launch(one.gemm, one.kernel, parse_schedule(one.schedule), one.start)
        )
    except InputError as error:
        return replace(measured, reason=str(error))
