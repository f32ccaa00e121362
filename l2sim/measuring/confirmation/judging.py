"""This module turns measured rows into a `Confirmation`, by predicting each candidate among them.

A run on a device and a file that a user filled in both arrive here as rows, so they are judged alike.
"""

from collections.abc import Sequence

from l2sim.base.settings.values import integer, number, optional
from l2sim.hardware import Soc
from l2sim.measuring.confirmation.agreement import (
    Agreement,
    Confirmation,
    TimedCandidate,
    Timing,
    timings_of_repeats,
)
from l2sim.measuring.confirmation.candidates import (
    GivenSchedules,
    RowsByCandidate,
    baseline_case,
    by_shape,
    case_of,
    is_recipe,
    one_per_candidate,
)
from l2sim.problems import Gemm, Kernel
from l2sim.readers.measurements import TIME, Measurement
from l2sim.running import Model, Runner
from l2sim.running.results import Result
from l2sim.search.tuning.notes import folded
from l2sim.search.tuning.ranking import TIE

_SHARE = optional(number(0, 1000))
_ROUNDS = optional(integer(1, 2**31))


def judge(
    rows: list[Measurement],
    soc: Soc,
    schedules: GivenSchedules,
    baseline: list[Measurement],
    notes: list[str],
    runner: Runner,
) -> Confirmation:
    """Predict each candidate among the rows, and compare the predictions with the rows' times.

    `baseline` has the rows of an earlier run, if there is one. `notes` are passed on in the result.
    """
    rows_by_shape, baseline_by_shape = by_shape(rows), by_shape(baseline)
    runs = [(case_of(row, soc, schedules), Model(start=row.start)) for row in one_per_candidate(rows)]
    results = runner.require(runs)
    remaining = iter(results)  # They come shape by shape, in the order of `rows_by_shape`.
    shapes = []
    for (gemm, start), candidates in rows_by_shape.items():
        predictions = [next(remaining) for _ in candidates]
        earlier = baseline_by_shape.get((gemm, start), {})
        shapes.append(_agreement(gemm, soc, candidates, predictions, earlier))

    labels = {key: str(value) for key, value in rows[0].labels.items()}
    device, device_name = labels.get("device"), labels.get("device_name")
    versions = {key.removesuffix("_version"): labels[key] for key in labels if key.endswith("_version")}
    # A note on what the script leaves out may already quote a result's note.
    of_results = [
        (str(case.gemm), [note for note in result.notes if not any(note in said for said in notes)])
        for (case, _), result in zip(runs, results, strict=True)
    ]
    notes = [*notes, *folded(of_results), *_notes_on_shapes(shapes)]
    if device not in (None, "npu"):
        notes.insert(
            0, "These times test l2sim's method on another device. They say nothing about an Ascend chip."
        )
    if baseline:
        if not any(row.baseline for shape in shapes for row in shape.candidates):
            notes.append("The --baseline file has a time for none of these candidates.")
        earlier_name = baseline[0].labels.get("device_name", device_name)
        if device_name and earlier_name != device_name:
            notes.append(f"The baseline was measured on another device: {earlier_name}.")
    return Confirmation(device, device_name, versions, soc, tuple(shapes), tuple(dict.fromkeys(notes)))


def rounds_of(row: Measurement) -> int | None:
    """Return how many times the row's candidate was timed, or None if its file does not say."""
    rounds: int | None = _ROUNDS.parse("rounds", row.labels.get("rounds"))
    return rounds


def timings_of(candidates: RowsByCandidate) -> dict[tuple[Kernel, str], Timing]:
    """Return a Timing for each of one shape's candidates that has a time.

    The noise of a candidate with several rows comes from their spread. A candidate with a single row has
    the noise and drift that the row states, if any.
    """
    timed = {key: [row for row in rows if row.time_us] for key, rows in candidates.items()}
    timed = {key: rows for key, rows in timed.items() if rows}
    if not timed:
        return {}
    repeats_us = [[row.time_us or 0 for row in rows] for rows in timed.values()]
    timings = dict(zip(timed, timings_of_repeats(repeats_us), strict=True))
    for key, rows in timed.items():
        if len(rows) == 1:
            noise, drift = (_SHARE.parse(name, rows[0].labels.get(name)) for name in ("noise", "drift"))
            timings[key] = timings[key]._replace(noise=noise, drift=drift or 0.0)
    return timings


def _agreement(
    gemm: Gemm, soc: Soc, candidates: RowsByCandidate, results: Sequence[Result], baseline: RowsByCandidate
) -> Agreement:
    """Return one shape's Agreement, given a result for each candidate and the shape's earlier rows."""
    timings, earlier = timings_of(candidates), timings_of(baseline)
    kernels = list(dict.fromkeys(kernel for kernel, _ in candidates))
    if len(kernels) == len({kernel for kernel, _ in baseline}) == 1:
        # The kernel may be the very thing that has changed since the baseline, so match by schedule alone.
        earlier = {(kernels[0], schedule): timing for (_, schedule), timing in earlier.items()}
    # The recipe depends on the chip, which may have been fitted since the rows were chosen. So the recipe is
    # worked out again only if no row is marked as it. A kernel that CANN chooses has no recipe.
    recipe = None
    has_marked_recipe = any(is_recipe(row) for rows in candidates.values() for row in rows)
    if not (has_marked_recipe or kernels[0].chosen_by):
        recipe = (kernels[0], str(baseline_case(gemm, soc, kernels[0]).schedule))
    compared = [
        TimedCandidate(
            **rows[0].as_arguments(time_us=timings[key].time_us if key in timings else None),
            name=_candidate_name(rows[0], kernels),
            predicted_us=result.time_us,
            predicted_l2_read_hit_rate=result.l2_read_hit_rate,
            timing=timings.get(key),
            rounds=rounds_of(rows[0]),
            is_recipe=any(map(is_recipe, rows)) or (rows[0].kernel, result.schedule) == recipe,
            baseline=earlier.get(key),
        )
        for (key, rows), result in zip(candidates.items(), results, strict=True)
    ]
    first = compared[0]
    return Agreement(
        gemm,
        first.start,
        tuple(sorted(compared, key=lambda row: row.predicted_us)),
        optional(TIME).parse("matmul_us", first.labels.get("matmul_us")),
        _SHARE.parse("core_share", first.labels.get("core_share")),
    )


def _candidate_name(row: Measurement, kernels: Sequence[Kernel]) -> str:
    """Return a name that tells the row from the other candidates of its shape, which use these kernels.

    With one kernel, the name is the schedule. With several, it also has the tile and any other setting that
    differs from the first kernel's, as in "128x128x128 split_k=2 row-major".
    """
    if row.kernel.chosen_by:
        return row.kernel.name
    if len(kernels) == 1:
        return row.schedule
    usual = kernels[0].replace(tile=row.kernel.tile).to_dict()
    differences = [
        f"{key}={Kernel.lookup(key).kind.show(value)}"
        for key, value in row.kernel.to_dict().items()
        if value != usual[key]
    ]
    return " ".join([row.kernel.tile, *differences, row.schedule])


def _notes_on_shapes(shapes: Sequence[Agreement]) -> list[str]:
    """Return notes on what weakens a verdict: a shape that no order speeds up, or a busy machine."""
    notes = []
    if alike := [
        str(shape.gemm)
        for shape in shapes
        if len(shape.candidates) > 1
        and shape.candidates[-1].predicted_us <= shape.candidates[0].predicted_us * (1 + TIE)
    ]:
        notes.append(
            f"For {'; '.join(alike)}, the candidates are predicted within {TIE:.0%} of one another, so "
            "there is no ranking to test."
        )
    if shares := [shape.core_share or 0 for shape in shapes if shape.disturbed]:
        notes.append(
            f"Other work ran on this machine: the kernel had its cores for only {min(shares):.0%} of the "
            "time. Such a run cannot refute the model. Repeat it when the machine is quiet."
        )
    return notes
