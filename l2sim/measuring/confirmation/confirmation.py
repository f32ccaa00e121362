"""`confirm`: predict a ranking, measure it, and say whether the two agree."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace

from l2sim.base.errors import InputError
from l2sim.base.files.outputs import check_writable, write_text
from l2sim.base.files.text import PathLike, keeping, suffix_of
from l2sim.base.settings.fields import split_settings
from l2sim.base.settings.presets import bundled
from l2sim.base.settings.values import as_list, integer, optional
from l2sim.hardware import DEFAULT, DEFAULT_SOC, Soc, SocLike, chip_for, load_soc
from l2sim.measuring.confirmation.agreement import MIN_ROUNDS, Confirmation, judge, rounds_of, timings_of
from l2sim.measuring.confirmation.candidates import (
    MAX_CANDIDATES,
    CandidatePicker,
    by_problem,
    case_of,
    check_candidates,
)
from l2sim.measuring.confirmation.harness import MAX_ROUNDS, Harness
from l2sim.measuring.confirmation.runners import (
    runner_notes,
    script_text,
    start_of_program,
    with_runner_labels,
)
from l2sim.measuring.confirmation.telling import LAYER_SHAPES
from l2sim.measuring.validation.scoring import read_any_file
from l2sim.problems import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, load_kernel
from l2sim.problems.named_shapes import ShapeList, refuse_ranges
from l2sim.readers.measurements import (
    Measurement,
    check_measurements_file,
    read_measurements,
    write_measurements,
)
from l2sim.readers.mstuner import is_mstuner_file
from l2sim.readers.profiler import is_profile, read_profile
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.running import Model, Progress, open_runner
from l2sim.schedules.families import ScheduleLike, as_schedule, by_name
from l2sim.workloads.serving import check_types

UPSTREAM = "upstream"
# The presets of pto-isa's runner.
UPSTREAM_SHAPES = (
    Gemm(m=512, n=1536, k=2048),
    Gemm(m=2048, n=1024, k=2048),
    Gemm(m=3072, n=3072, k=3072),
    Gemm(m=4096, n=4096, k=4096),
    Gemm(m=6144, n=6144, k=6144),
    Gemm(m=5632, n=1536, k=6144),
    Gemm(m=8192, n=4096, k=4096),
    Gemm(m=16384, n=4096, k=4096),
    Gemm(m=4096, n=16384, k=16384),
)


def confirm(
    shapes: ShapesLike | None = None,
    *,
    device: str | None = None,
    times: PathLike | None = None,
    write_candidates: PathLike | None = None,
    script: PathLike | None = None,
    schedules: ScheduleLike | Sequence[ScheduleLike] | None = None,
    cases: PathLike | None = None,
    runs: int | None = None,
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
    With `write_candidates`, `script` is a Python file to write: one that times them with pto-isa's runner, or
    for a kernel of CATLASS, mstuner's search_space_config.py.

    `shapes` is "upstream", or whatever `load_shapes` takes. `schedules` are run as they are given, beside
    the recipe's. `cases` is a file that lists both. What is left out comes from the `baseline` file, or
    else is chosen for the device. `settings` change the chip and the kernel as `--set` does:
    {"l2_ways": 16, "kernel.tile": "128x128x256"}.

    With `runs`, there are so many candidates in all: those that best tell the chip's plausible boards apart,
    for `calibrate`.

    `workers`, `checkpoint`, `cluster` and `executor` are as for `sweep`, and apply to the simulations, which
    run before and after the timing. The device is always timed afresh.
    """
    model = Model() if start is None else Model(start=start)
    if script is not None and write_candidates is None:
        raise InputError("script applies only with write_candidates, which names the file of candidates")
    _check_modes(
        {"device": device, "times": times, "write_candidates": write_candidates},
        {"shapes": shapes, "cases": cases, "times": times},
        {"rounds": rounds, "threads": threads, "counters": counters or None, "save": save},
    )
    rounds = optional(integer(MIN_ROUNDS, MAX_ROUNDS)).parse("rounds", rounds)
    seed = integer(0, 2**31).parse("seed", seed)
    runs = optional(integer(2, MAX_CANDIDATES)).parse("runs", runs)
    with keeping(shapes, cases, times, baseline, checkpoint, soc, kernel):
        check_measurements_file(save)
        check_measurements_file(write_candidates)
        if script is not None:
            suffix_of("script", script, (".py",))
            with keeping(write_candidates):
                check_writable(script)
    gemms, notes = _gemms(shapes)
    own = {} if schedules is None else by_name(map(as_schedule, as_list(schedules)))
    check_candidates(1 if schedules is None else len(own))
    given_soc = None if soc is None else load_soc(soc)
    given_kernel = None if kernel is None else load_kernel(kernel)
    of_chip, of_kernel = split_settings(settings or {})
    before = [] if baseline is None else _read_rows(baseline, given_soc, of_chip, start, notes)
    listing = times if cases is None else cases
    listed = (
        ([] if gemms else before)
        if listing is None
        else _read_rows(listing, given_soc, of_chip, start, notes)
    )
    if runs and listed:
        raise InputError("runs is given, but a file says what to run; give shapes, or leave runs out")
    harness = None if device is None else Harness(device, threads, rounds, seed, counters, save, own, notes)
    board = harness.device if harness else None

    def changed_kernel(usual: KernelLike) -> Kernel:
        return load_kernel(given_kernel or usual, **of_kernel)

    def kernel_for(dtype: str) -> Kernel:
        return changed_kernel(board.kernel(dtype) if board else DEFAULT_KERNEL)

    def changed_chip(usual: Soc) -> Soc:
        return chip_for(load_soc(usual, **of_chip), l2_capacity, assume)

    def started(row: Measurement) -> Measurement:
        """A script's rows start as its timing program does, unless `start` says otherwise."""
        if start is not None:
            return replace(row, start=model.start)
        return replace(row, start=(script is not None and start_of_program(row.kernel)) or row.start)

    def changed_row(row: Measurement) -> Measurement:
        if given_kernel is None:
            return started(replace(row, kernel=changed_kernel(row.kernel)).completed(chip))
        # Naming the preset that a file's rows already have must not erase their tiles.
        named = row.kernel if _is_preset_of(row, given_kernel) else given_kernel
        return started(replace(row, kernel=load_kernel(named, **of_kernel)).completed(chip))

    plain_chip = board.soc(given_soc) if board else given_soc or _chip_named_in(listed)
    chip = changed_chip(plain_chip)
    check_types(shapes.served if isinstance(shapes, ShapeList) else None, gemms, [chip])
    rows = list(map(changed_row, listed))
    picker = CandidatePicker(chip, own, board, notes, board is not None and given_kernel is None)
    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        if times is not None:
            return judge(rows, chip, own, before, notes + _notes_on_times(times, rows), runner)
        if rows:
            rows = picker.listed(rows)
        else:
            suggested = board.shapes(kernel_for(board.dtype)) if board and not gemms else []
            # One shape is enough to try a few schedules of one's own, and takes seconds.
            gemms = (
                gemms
                or (suggested[:1] if own else suggested)
                or [*UPSTREAM_SHAPES, *(LAYER_SHAPES if runs else ())]
            )
            problems = [started(Measurement(work=gemm, kernel=kernel_for(gemm.dtype))) for gemm in gemms]
            rows = picker.most_telling(problems, runs, runner) if runs else picker.chosen(problems, runner)
        if harness is None:
            planned = [case_of(row, chip, own) for row in rows]
            rows = list(map(with_runner_labels, rows, planned))
            notes += runner_notes(rows, planned, script is not None)
        else:
            calibration = [] if given_soc else picker.calibration(rows)
            rows = harness.run(rows, calibration, chip, runner)
            if calibration:
                timed = [(case_of(row, chip, own), row.time_us or 0) for row in rows[-len(calibration) :]]
                chip = changed_chip(harness.device.fitted(plain_chip, timed))
                harness.save(rows, chip)
        result = judge(rows, chip, own, before, notes, runner)
    if write_candidates is not None:
        if script is not None:
            write_text(script, script_text(rows, planned, script, write_candidates))
        write_measurements(write_candidates, rows, chip)
    return result


def _is_preset_of(row: Measurement, kernel: Kernel) -> bool:
    return row.kernel.name in bundled("kernels") and kernel == load_kernel(row.kernel.name)


def _check_modes(*groups: Mapping[str, object]) -> None:
    modes, sources, on_device = ([name for name in group if group[name] is not None] for group in groups)
    if len(modes) != 1:
        raise InputError("give exactly one of device (cpu, cuda or npu), times and write_candidates")
    if len(sources) > 1:
        raise InputError(f"{' and '.join(sources)} each say which shapes to judge; give only one")
    if on_device and modes != ["device"]:
        raise InputError(f"{on_device[0]} applies only to a run on a device; leave it out")


def _gemms(shapes: ShapesLike | None) -> tuple[list[Gemm], list[str]]:
    """The distinct ones, and notes on any that were left out."""
    if shapes is None:
        return [], []
    listed = load_shapes(UPSTREAM_SHAPES if shapes == UPSTREAM else shapes)
    refuse_ranges(listed)
    notes = [*(f"Skipped {skipped}" for skipped in listed.skipped), *listed.notes]
    return list(dict.fromkeys(shape.gemm for shape in listed)), notes


def _read_rows(
    path: PathLike, soc: Soc | None, changes: Mapping[str, object], start: str | None, notes: list[str]
) -> list[Measurement]:
    """In a plain file, a bad row is an error. In another program's, it is named in `notes` and left out."""
    if not is_profile(path):
        return read_measurements(path, notes)
    rows, own_notes = read_any_file(path, load_soc(soc or DEFAULT_SOC, **changes), Measurement(), start)
    reasons = [f"Not judged, {row.shape}: {row.reason}." for row in rows if row.reason]
    if len(reasons) == len(rows):
        raise InputError(f"{path} has no row that can be judged. {reasons[0]}")
    notes += own_notes + reasons
    judged = [row for row in rows if not row.reason]
    if not is_mstuner_file(path):
        return judged
    if soc is None:
        notes.append(f"mstuner's results do not name the chip, so {DEFAULT_SOC} is assumed. Give --soc.")
    return _each_launch(path, judged)


def _each_launch(path: PathLike, medians: Sequence[Measurement]) -> list[Measurement]:
    """Turn the medians of mstuner's results back into single launches, each of which counts as a round."""
    times_us = defaultdict(list)
    for launch in read_profile(path).launches:
        times_us[launch.gemm, launch.kernel, launch.schedule].append(launch.time_us)
    return [
        replace(row, time_us=time_us, labels={"rounds": len(samples_us)})
        for row in medians
        for samples_us in [times_us[row.gemm, row.kernel, row.schedule]]
        for time_us in samples_us
    ]


def _chip_named_in(rows: Sequence[Measurement]) -> Soc:
    first, *others = dict.fromkeys(row.soc for row in rows if row.soc) or [DEFAULT_SOC]
    if others:
        raise InputError(f"the rows come from {first} and {others[0]}; confirm judges one chip at a time")
    return load_soc(first)


def _notes_on_times(path: PathLike, rows: Sequence[Measurement]) -> list[str]:
    timings = [timings_of(repeats) for repeats in by_problem(rows).values()]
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
            "A time that stands alone is taken as exact to 1%. Repeat its row, or add a noise column "
            "(0.03 for 3%), so that noise is not taken for disagreement."
        )
    return notes
