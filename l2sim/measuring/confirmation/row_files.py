"""This module reads the files that `confirm` takes as `times`, `cases` and `baseline`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.hardware import DEFAULT_SOC, Soc, load_soc
from l2sim.measuring.confirmation.agreement import MIN_ROUNDS
from l2sim.measuring.confirmation.candidates import by_shape
from l2sim.measuring.confirmation.judging import rounds_of, timings_of
from l2sim.measuring.validation.scoring import read_any_file
from l2sim.readers.measurements import Measurement, read_measurements
from l2sim.readers.mstuner import is_mstuner_file
from l2sim.readers.profiler import is_profile, read_profile


def read_rows(
    path: PathLike, soc: Soc | None, chip_settings: Mapping[str, object], start: str | None, notes: list[str]
) -> list[Measurement]:
    """Return the rows of a measurements file or of another program's results, and add to `notes`.

    In a measurements file, a bad row is an error. In another program's file, such as a profile, a row that
    cannot be judged is left out and named in `notes`. Only such a file needs the chip and the start.
    """
    if not is_profile(path):
        return read_measurements(path, notes)
    chip = load_soc(soc or DEFAULT_SOC, **chip_settings)
    rows, file_notes = read_any_file(path, chip, Measurement(), start)
    reasons = [f"Not judged, {row.shape}: {row.reason}." for row in rows if row.reason]
    if len(reasons) == len(rows):
        raise InputError(f"{path} has no row that can be judged. {reasons[0]}")
    notes += file_notes + reasons
    judged = [row for row in rows if not row.reason]
    if not is_mstuner_file(path):
        return judged
    if soc is None:
        notes.append(f"mstuner's results do not name the chip, so {DEFAULT_SOC} is assumed. Give --soc.")
    return _one_row_per_launch(path, judged)


def _one_row_per_launch(path: PathLike, medians: Sequence[Measurement]) -> list[Measurement]:
    """Turn the medians of mstuner's results back into single launches, each of which counts as a round."""
    times_us = defaultdict(list)
    for launch in read_profile(path).launches:
        times_us[launch.gemm, launch.kernel, launch.schedule].append(launch.time_us)
    rows = []
    for row in medians:
        repeats_us = times_us[row.gemm, row.kernel, row.schedule]
        rows += [replace(row, time_us=time_us, labels={"rounds": len(repeats_us)}) for time_us in repeats_us]
    return rows


def chip_named_in(rows: Sequence[Measurement]) -> Soc:
    """Return the chip that the rows name, or the default chip. Raise InputError if they name several."""
    first, *others = dict.fromkeys(row.soc for row in rows if row.soc) or [DEFAULT_SOC]
    if others:
        raise InputError(f"the rows come from {first} and {others[0]}; confirm judges one chip at a time")
    return load_soc(first)


def check_times(path: PathLike, rows: Sequence[Measurement]) -> list[str]:
    """Return notes on what the file's times lack. Raise InputError if they hold no ranking to judge."""
    timings = [timings_of(candidates) for candidates in by_shape(rows).values()]
    if all(len(timed) < 2 for timed in timings):
        advice = "fill in its time_us column"
        if all(row.time_us for row in rows):
            advice = "so there is no ranking to judge. `l2sim validate` scores single times"
        raise InputError(f"{path} has no shape with the times of two candidates; {advice}")
    notes = []
    if empty := sum(row.time_us is None for row in rows):
        notes.append(f"Rows without a time are not judged: {empty} of {len(rows)}.")
    counts = [count for row in rows if row.time_us and (count := rounds_of(row))]
    if min(counts, default=MIN_ROUNDS) < MIN_ROUNDS:
        remedy = (
            "mstuner reports one launch of each kernel, so run it again and join the files of results."
            if is_mstuner_file(path)
            else "Run the timing again to add rounds."
        )
        notes.append(
            f"A verdict needs {MIN_ROUNDS} times of each candidate, but some have {min(counts)}. {remedy}"
        )
    elif any(timing.noise is None for timed in timings for timing in timed.values()):
        notes.append(
            "A candidate with a single time is assumed to be exact to 1%. Repeat its row with more times, "
            "or add a noise column (0.03 for 3%), so that noise is not mistaken for a wrong prediction."
        )
    return notes
