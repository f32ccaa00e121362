"""`confirm`: predict a ranking, measure it, and say whether the two agree."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

from l2sim.cases.chips import chip_for
from l2sim.cases.gemm import GemmCase
from l2sim.confirmation.agreement import (
    CALIBRATION,
    RECIPE,
    Confirmation,
    Repeats,
    agreement_of,
    is_recipe,
    timings_of,
)
from l2sim.confirmation.candidates import telling_widths, upstream_shapes
from l2sim.confirmation.harness import MAX_ROUNDS, Candidates, Harness
from l2sim.confirmation.timings import MIN_ROUNDS
from l2sim.devices import Device
from l2sim.errors import InputError
from l2sim.files.text import PathLike, as_path, check_writable
from l2sim.hardware.assumptions import DEFAULT
from l2sim.hardware.presets import DEFAULT_SOC, SocLike, load_soc
from l2sim.hardware.soc import Soc
from l2sim.readers.measurements import Measurement, read_measurements, write_measurements
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.running.model import Model
from l2sim.running.progress import Progress, part_of
from l2sim.running.runner import Runner, open_runner
from l2sim.schedules.bands import NGroup
from l2sim.schedules.custom import Custom
from l2sim.schedules.families import ScheduleLike, as_schedule, parse_schedule
from l2sim.schedules.schedule import Schedule
from l2sim.settings.values import as_list, integer, optional
from l2sim.tuning.ranking import TIE
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, Kernel, KernelLike, load_kernel

UPSTREAM = "upstream"
MAX_SHAPES = 256
MAX_CANDIDATES = 256  # of one shape
_ROUNDS = optional(integer(MIN_ROUNDS, MAX_ROUNDS))
_SEED = integer(0, 2**31)

_Schedules = Mapping[str, Schedule]  # the caller's own, by name: text in a file never runs code


def confirm(
    shapes: ShapesLike | None = None,
    *,
    device: str | None = None,
    times: PathLike | None = None,
    write_candidates: PathLike | None = None,
    schedules: ScheduleLike | Sequence[ScheduleLike] | None = None,
    cases: PathLike | None = None,
    soc: SocLike | None = None,
    kernel: KernelLike | None = None,
    settings: Mapping[str, object] | None = None,
    start: str | None = None,
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    rounds: int | None = None,
    threads: int | None = None,
    counters: bool = False,
    seed: int = 0,
    save: PathLike | None = None,
    baseline: PathLike | None = None,
    workers: int | None = None,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Confirmation:
    """Test a predicted ranking against measured times.

    Give one of `device` ("cpu", "cuda" or "npu") to run l2sim's kernel, `write_candidates` for a CSV to
    fill in with your own kernel's times, and `times` to judge such a file or a saved run.

    `shapes` is "upstream", or whatever `load_shapes` takes. `schedules` are run as they are given, beside
    the recipe's. `cases` is a file that lists both. What is left out comes from the `baseline` file, or
    else is chosen for the device. `settings` change the chip and the kernel as `--set` does:
    {"l2_ways": 16, "kernel.tile": "128x128x256"}.

    `workers`, `checkpoint`, `cluster` and `executor` are as for `sweep`, and apply to the simulations, which
    run before and after the timing. The device is always timed afresh.
    """
    model = Model() if start is None else Model(start=start)
    _check_modes(
        {"device": device, "times": times, "write_candidates": write_candidates},
        {"shapes": shapes, "cases": cases, "times": times},
        {"rounds": rounds, "threads": threads, "counters": counters or None, "save": save},
    )
    rounds, seed = _ROUNDS.parse("rounds", rounds), _SEED.parse("seed", seed)
    _check_outputs(save, write_candidates, baseline, checkpoint)
    gemms, notes = _gemms(shapes)
    own = {} if schedules is None else _by_name(schedules)
    given_soc = None if soc is None else load_soc(soc)
    change_chip = partial(_changed_chip, settings or {}, l2_capacity, assume)
    change_kernel = partial(_changed_kernel, settings or {}, None if kernel is None else load_kernel(kernel))
    before = [] if baseline is None else read_measurements(baseline)
    listing = times if cases is None else cases
    listed = ([] if gemms else before) if listing is None else read_measurements(listing)
    rows = [
        replace(row, kernel=change_kernel(row.kernel), start=row.start if start is None else model.start)
        for row in listed
    ]
    harness = None if device is None else Harness(device, threads, rounds, seed, counters, save)
    board = harness.device if harness else None
    plain_chip = board.soc(given_soc) if board else given_soc or _chip_named_in(rows)
    chip = change_chip(plain_chip)

    with open_runner(workers, checkpoint, cluster, executor) as runner:
        if times is not None:
            notes += _notes_on_times(times, rows)
            return _judge(rows, chip, own, before, notes, runner, progress)
        if rows:
            judged = _listed_candidates(rows, chip, own, board, notes)
        else:
            problems = _runnable(_problems(gemms, board, change_kernel, model, bool(own)), board, notes)
            choosing = part_of(progress, 0, 0.1 if harness else 0.9)
            judged = _chosen_candidates(problems, chip, own, board, runner, choosing)
        if harness is None:
            rows = [_with_runner_flag(row, case) for candidates in judged for row, case in candidates]
        else:
            calibrating = [] if given_soc else _calibration_candidates(harness.device, judged, chip)
            notes += harness.run(judged, calibrating, chip, part_of(progress, 0.1, 0.9))
            rows = harness.rows
            if calibrating:
                chip = change_chip(harness.fitted(plain_chip, calibrating))
                harness.save(chip)
        result = _judge(rows, chip, own, before, notes, runner, part_of(progress, 0.9, 1))
    if write_candidates is not None:
        write_measurements(write_candidates, rows, chip)
    return result


# The caller's arguments


def _check_modes(*groups: Mapping[str, object]) -> None:
    modes, sources, on_device = ([name for name in group if group[name] is not None] for group in groups)
    if len(modes) != 1:
        raise InputError("give exactly one of device (cpu, cuda or npu), times and write_candidates")
    if len(sources) > 1:
        raise InputError(f"{' and '.join(sources)} each say which shapes to judge; give only one")
    if on_device and modes != ["device"]:
        raise InputError(f"{on_device[0]} applies only to a run on a device; leave it out")


def _check_outputs(
    save: PathLike | None, candidates: PathLike | None, baseline: PathLike | None, checkpoint: PathLike | None
) -> None:
    for path in (output for output in (save, candidates) if output is not None):
        check_writable(path)
        for name, kept in {"baseline": baseline, "checkpoint": checkpoint}.items():
            if kept is not None and as_path(path).resolve() == as_path(kept).resolve():
                raise InputError(f"{path} is the {name}, which would be lost; write to another file")
    try:
        filled = candidates is not None and any(row.time_us for row in read_measurements(candidates))
    except InputError:
        return
    if filled:
        raise InputError(f"{candidates} holds measured times, which would be lost; write to another file")


def _gemms(shapes: ShapesLike | None) -> tuple[list[Gemm], list[str]]:
    """The distinct ones, and notes on any that were left out."""
    if shapes is None:
        return [], []
    listed = load_shapes(upstream_shapes() if shapes == UPSTREAM else shapes)
    notes = [*(f"Skipped {skipped}" for skipped in listed.skipped), *listed.notes]
    return list(dict.fromkeys(shape.gemm for shape in listed)), notes


def _chip_named_in(rows: Sequence[Measurement]) -> Soc:
    first, *others = dict.fromkeys(row.soc for row in rows if row.soc) or [DEFAULT_SOC]
    if others:
        raise InputError(f"the rows come from {first} and {others[0]}; confirm judges one chip at a time")
    return load_soc(first)


def _by_name(schedules: ScheduleLike | Sequence[ScheduleLike]) -> dict[str, Schedule]:
    _check_candidates(len(as_list(schedules)))
    named: dict[str, Schedule] = {}
    for schedule in map(as_schedule, as_list(schedules)):
        # Two lambdas, or two functions from one factory, have the same name.
        if isinstance(schedule, Custom) and named.get(schedule.label, schedule) != schedule:
            schedule = Custom(schedule.function, f"{schedule.label} #{len(named) + 1}")
        named[str(schedule)] = schedule
    return named


def _changed_chip(
    settings: Mapping[str, object], l2_capacity: str | float | None, assume: str, soc: Soc
) -> Soc:
    changes = {key.removeprefix("soc."): settings[key] for key in settings if not key.startswith("kernel.")}
    return chip_for(load_soc(soc, **changes), l2_capacity, assume)


def _changed_kernel(settings: Mapping[str, object], given: Kernel | None, usual: KernelLike) -> Kernel:
    changes = {key.removeprefix("kernel."): settings[key] for key in settings if key.startswith("kernel.")}
    return load_kernel(given or usual, **changes)


def _check_candidates(count: int) -> None:
    if not 0 < count <= MAX_CANDIDATES:
        raise InputError(f"a shape has {count:,} candidates; it must have from 1 to {MAX_CANDIDATES}")


def _check_shapes(count: int) -> None:
    if not 0 < count <= MAX_SHAPES:
        raise InputError(f"there are {count:,} shapes to judge; confirm takes from 1 to {MAX_SHAPES}")


# What to time. Whatever cannot run is found here, before anything does.


def _problems(
    gemms: list[Gemm],
    device: Device | None,
    change_kernel: Callable[[KernelLike], Kernel],
    model: Model,
    has_schedules: bool,
) -> list[Measurement]:
    """A row for each shape, with its kernel and start."""

    def kernel_for(dtype: str) -> Kernel:
        return change_kernel(device.kernel(dtype) if device else DEFAULT_KERNEL)

    suggested = device.shapes(kernel_for(device.dtype)) if device and not gemms else []
    # One shape is enough to try a few schedules of one's own, and takes seconds.
    gemms = gemms or (suggested[:1] if has_schedules else suggested) or upstream_shapes()
    _check_shapes(len(gemms))
    return [Measurement(gemm=gemm, kernel=kernel_for(gemm.dtype), start=model.start) for gemm in gemms]


def _runnable(rows: list[Measurement], device: Device | None, notes: list[str]) -> list[Measurement]:
    """The rows that the device can run, if any can. Each of the others gets a note."""
    if device is None:
        return rows
    kept, reasons = [], []
    for row in rows:
        assert row.gemm
        try:
            if not row.kernel.is_plain:
                raise InputError(
                    "no device kernel has kernel.separate, kernel.row_copies or kernel.offsets; leave them "
                    "out, or time your own kernel with write_candidates"
                )
            device.check(row.gemm, row.kernel)
            kept.append(row)
        except InputError as error:
            reasons.append(str(error))
            notes.append(f"Did not run {row.gemm} with tile {row.kernel.tile}: {error}")
    if not kept:
        raise InputError(reasons[0])
    return kept


def _chosen_candidates(
    problems: list[Measurement],
    soc: Soc,
    own: _Schedules,
    device: Device | None,
    runner: Runner,
    progress: Progress | None,
) -> list[Candidates]:
    """The caller's schedules, or the device's, or telling widths; and the recipe's beside them."""
    shapes: list[Candidates] = []
    recipes = [_candidate(replace(problem, schedule=NGroup.family), soc, {}, RECIPE) for problem in problems]
    for place, (recipe, case) in enumerate(recipes):
        part = part_of(progress, place / len(problems), (place + 1) / len(problems))
        names = list(own) or (device.schedules() if device else [])
        names = names or telling_widths(case.gemm, soc, case.kernel, recipe.start, part, runner)
        candidates = [_candidate(replace(recipe, schedule=name), soc, own) for name in names]
        distinct = {row.schedule: (row, case) for row, case in [*candidates, (recipe, case)]}
        shapes.append(list(distinct.values()))
    return shapes


def _listed_candidates(
    rows: list[Measurement], soc: Soc, own: _Schedules, device: Device | None, notes: list[str]
) -> list[Candidates]:
    """Those of a file, with the caller's schedules added to each shape."""
    problems = _by_problem(rows)
    _check_shapes(len(problems))
    firsts = [next(iter(repeats.values()))[0] for repeats in problems.values()]
    added = [replace(first, schedule=name, labels={}) for first in firsts for name in own]
    judged = [row for repeats in problems.values() for same in repeats.values() for row in same]
    return [
        [_candidate(same[0], soc, own, RECIPE if is_recipe(same) else "") for same in repeats.values()]
        for repeats in _by_problem(_runnable(judged + added, device, notes)).values()
    ]


def _calibration_candidates(device: Device, judged: list[Candidates], soc: Soc) -> list[Candidates]:
    """No more shapes than are judged, and never one of those."""
    first_rows = [candidates[0][0] for candidates in judged]
    kernel, taken = first_rows[0].kernel, [row.gemm for row in first_rows]
    others = [(gemm, names) for gemm, names in device.calibration(kernel) if gemm not in taken]
    return [
        [
            _candidate(Measurement(gemm=gemm, kernel=kernel, schedule=name), soc, {}, CALIBRATION)
            for name in names
        ]
        for gemm, names in others[: len(judged)]
    ]


def _candidate(row: Measurement, soc: Soc, own: _Schedules, role: str = "") -> tuple[Measurement, GemmCase]:
    """A row without times, whose schedule states what the chip would otherwise decide; and its case."""
    case = _case_of(row, soc, own)
    schedule, labels = str(case.plan.schedule), {"role": role}
    return Measurement(
        gemm=row.gemm, kernel=row.kernel, schedule=schedule, start=row.start, labels=labels
    ), case


def _case_of(row: Measurement, soc: Soc, own: _Schedules) -> GemmCase:
    assert row.gemm
    try:
        schedule = own.get(row.schedule) or parse_schedule(row.schedule)
    except InputError as error:
        raise InputError(f"{error}. If it is a function of your own, give it as a schedule too") from None
    return GemmCase(row.gemm, soc, schedule, row.kernel)


def _with_runner_flag(row: Measurement, case: GemmCase) -> Measurement:
    """With the argument that makes pto-isa's runner use this schedule, if one does."""
    schedule = case.plan.schedule
    if not (isinstance(schedule, NGroup) and schedule.zigzag):
        return row
    # A cell that began with the dashes would be taken for a formula.
    flag = {"width": schedule.width, "pto_isa": f"run.py --swizzle-count-n {schedule.width}"}
    return replace(row, labels={**row.labels, **flag})


# Judging


def _by_problem(rows: Iterable[Measurement]) -> dict[tuple[Gemm, str], Repeats]:
    """By shape and start, and then by kernel and schedule. Calibration rows are never judged."""
    problems: dict[tuple[Gemm, str], Repeats] = {}
    for row in rows:
        if row.gemm and row.labels.get("role") != CALIBRATION:
            repeats = problems.setdefault((row.gemm, row.start), {})
            repeats.setdefault((row.kernel, row.schedule), []).append(row)
            _check_candidates(len(repeats))
    return problems


def _notes_on_times(path: PathLike, rows: Sequence[Measurement]) -> list[str]:
    timings = [timings_of(repeats) for repeats in _by_problem(rows).values()]
    if all(len(timed) < 2 for timed in timings):
        raise InputError(f"{path} has no shape with the times of two candidates; fill in its time_us column")
    notes = []
    if empty := sum(row.time_us is None for row in rows):
        notes.append(f"Rows without a time are not judged: {empty} of {len(rows)}.")
    if any(timing.noise is None for timed in timings for timing in timed.values()):
        notes.append(
            "A time that stands alone is taken as exact to 1%. Repeat its row, or add a noise column "
            "(0.03 for 3%), so that noise is not taken for disagreement."
        )
    return notes


def _judge(
    rows: list[Measurement],
    soc: Soc,
    own: _Schedules,
    baseline: list[Measurement],
    notes: list[str],
    runner: Runner,
    progress: Progress | None,
) -> Confirmation:
    problems, before = _by_problem(rows), _by_problem(baseline)
    distinct = [same[0] for repeats in problems.values() for same in repeats.values()]
    results = runner.require(
        [(_case_of(row, soc, own), Model(start=row.start)) for row in distinct], progress
    )
    in_turn = iter(results)
    shapes = [
        agreement_of(gemm, soc, repeats, [next(in_turn) for _ in repeats], before.get((gemm, start), {}))
        for (gemm, start), repeats in problems.items()
    ]
    labels = {key: str(value) for key, value in rows[0].labels.items()}
    device, name = labels.get("device"), labels.get("device_name")
    notes = [*notes, *(note for result in results for note in result.notes)]
    if device not in (None, "npu"):
        notes.insert(0, "These times test the method. They say nothing about an Ascend chip.")
    notes += [
        f"All candidates for {shape.gemm} are predicted within {TIE:.0%}, so there is no ranking to test."
        for shape in shapes
        if shape.candidates[-1].predicted_us <= shape.candidates[0].predicted_us * (1 + TIE)
    ]
    if shares := [shape.core_share or 0 for shape in shapes if shape.disturbed]:
        notes.append(
            f"Other work ran on this machine: the kernel had its cores for only {min(shares):.0%} of the "
            "time. Such a run cannot refute the model. Repeat it when the machine is quiet."
        )
    if baseline and not any(row.baseline for shape in shapes for row in shape.candidates):
        notes.append("The baseline has a time for none of these cases.")
    if baseline and name and (earlier := baseline[0].labels.get("device_name", name)) != name:
        notes.append(f"The baseline was measured on another device: {earlier}.")
    versions = {key.removesuffix("_version"): labels[key] for key in labels if key.endswith("_version")}
    return Confirmation(device, name, versions, soc, tuple(shapes), tuple(dict.fromkeys(notes)))
