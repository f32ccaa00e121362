"""This module defines `confirm`, which predicts a ranking, measures it, and says whether the two agree."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from l2sim.base.errors import InputError
from l2sim.base.files.outputs import check_writable, write_text
from l2sim.base.files.text import PathLike, keeping, suffix_of
from l2sim.base.settings.fields import split_settings
from l2sim.base.settings.presets import bundled
from l2sim.base.settings.values import as_list, integer, optional
from l2sim.devices import Device
from l2sim.hardware import DEFAULT, Soc, SocLike, chip_for, load_soc
from l2sim.measuring.confirmation.agreement import MIN_ROUNDS, Confirmation
from l2sim.measuring.confirmation.candidates import (
    MAX_CANDIDATES,
    CandidatePicker,
    case_of,
    check_candidate_count,
)
from l2sim.measuring.confirmation.harness import MAX_ROUNDS, Harness
from l2sim.measuring.confirmation.judging import judge
from l2sim.measuring.confirmation.row_files import check_times, chip_named_in, read_rows
from l2sim.measuring.confirmation.scripts import (
    notes_on_program,
    script_text,
    start_of_program,
    with_program_labels,
)
from l2sim.measuring.confirmation.telling import LAYER_SHAPES
from l2sim.problems import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, load_kernel
from l2sim.problems.named_shapes import ShapeList, refuse_ranges
from l2sim.readers.measurements import Measurement, check_measurements_file, write_measurements
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.running import Model, Progress, open_runner
from l2sim.schedules.families import ScheduleLike, as_schedule, by_name
from l2sim.workloads.serving import check_types

UPSTREAM = "upstream"
# These are the presets of pto-isa's runner. `shapes="upstream"` stands for them.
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
    """Test a predicted ranking of tile orders against measured times.

    For example, `confirm(gemm, device="npu").verdict` times about ten orders, and says whether they rank as
    predicted. Give exactly one of `device`, `times` and `write_candidates`. What you do not say about the
    shapes, the candidates and the kernel comes from the `baseline` file, or else is chosen for the device.

    Args:
        shapes: "upstream" for the nine shapes of pto-isa's runner, or anything that `load_shapes` takes. The
            default is the shapes that the device suggests, or else pto-isa's.
        device: "cpu", "cuda", "npu" or another installed `Device`, on which to time l2sim's kernel.
        times: A file of times to judge: filled-in candidates, a saved run, a profile or mstuner's results.
        write_candidates: A CSV file to write, for you to fill in with the times of your own kernel.
        script: A Python file to write with `write_candidates`. For pto-isa's kernel, it times the candidates
            with pto-isa's runner. For a kernel of CATLASS, it is mstuner's search_space_config.py.
        schedules: One or more tile orders to run as they are given, beside the recipe's. If a file names a
            Python function as an order, give the function here too.
        cases: A file that lists both the shapes and the candidates, such as the shortlist from `tune`.
        runs: How many candidates to choose in all, if their times are meant for `calibrate`. They are the
            runs that best tell the chip's plausible boards apart.
        soc: The chip that predicts, as in `simulate`. The default is the device's, or the file's.
        kernel: As in `tune`. The default is the device's or the file's, or else pto-isa's.
        settings: Changes to the chip and the kernel, as `--set` makes them: {"l2_ways": 16, "kernel.tile":
            "128x128x256"}.
        start: What L2 holds at each launch. A device can set up "cold", "warm" and "rotating". The default is
            the start of the script's timing program, or the file's, or else "cold".
        l2_capacity: As in `simulate`.
        assume: As in `simulate`.
        rounds: How many times to run each candidate on the device, from 5 to 1,000. The default is from 5 to
            21, as time allows.
        threads: How many threads the "cpu" device uses. The default is 1.
        counters: Whether to read the L2 counters too, on a device that has them.
        seed: The seed of the operands, and of the order in which each round runs the candidates.
        save: A CSV file for the device's times. It is rewritten after every round.
        baseline: A file of earlier times, against which each candidate is faster, slower or the same.
        workers: As in `sweep`. This and the next three apply only to the simulations, which run before and
            after the timing.
        checkpoint: As in `sweep`. The device is always timed afresh.
        cluster: As in `sweep`.
        executor: As in `sweep`.
        progress: As in `sweep`. Each round on the device counts as one run.

    Returns:
        A Confirmation, with the `verdict`, `spearman` and `regret` of the worst shape, and every candidate's
        predicted and measured time. With `write_candidates`, its verdict is "not measured".

    Raises:
        InputError: An argument or a file is invalid, an output would overwrite an input or measured times,
            the device is not usable, or no candidate can run.
        DeviceError: A kernel failed on the device, or gave a wrong product.
    """
    stated_start = None if start is None else Model(start=start).start
    if script is not None and write_candidates is None:
        raise InputError("script applies only with write_candidates, which names the file of candidates")
    _check_combination(
        modes=_names_given(device=device, times=times, write_candidates=write_candidates),
        shape_sources=_names_given(shapes=shapes, cases=cases, times=times),
        device_options=_names_given(rounds=rounds, threads=threads, counters=counters or None, save=save),
    )
    rounds = optional(integer(MIN_ROUNDS, MAX_ROUNDS)).parse("rounds", rounds)
    seed = integer(0, 2**31).parse("seed", seed)
    runs = optional(integer(2, MAX_CANDIDATES)).parse("runs", runs)
    with keeping(shapes, cases, times, baseline, checkpoint, soc, kernel):
        _check_outputs(save, write_candidates, script)

    # Read the inputs.
    gemms, notes = _load_gemms(shapes)
    given_schedules = {}
    if schedules is not None:
        given_schedules = by_name(map(as_schedule, as_list(schedules)))
        check_candidate_count(len(given_schedules))
    given_soc = None if soc is None else load_soc(soc)
    given_kernel = None if kernel is None else load_kernel(kernel)
    chip_settings, kernel_settings = split_settings(settings or {})
    overrides = _Overrides(given_kernel, kernel_settings, stated_start, has_script=script is not None)
    baseline_rows = [] if baseline is None else read_rows(baseline, given_soc, chip_settings, start, notes)
    if (listing := times if cases is None else cases) is not None:
        listed = read_rows(listing, given_soc, chip_settings, start, notes)
    else:
        listed = [] if gemms else baseline_rows
    if runs and listed:
        raise InputError("runs is given, but a file says what to run; give shapes, or leave runs out")

    # Open the device, and decide which chip makes the predictions.
    def with_settings(chip: Soc) -> Soc:
        return chip_for(load_soc(chip, **chip_settings), l2_capacity, assume)

    harness = None
    if device is not None:
        harness = Harness(device, threads, rounds, seed, counters, save, given_schedules, notes)
    board = harness.device if harness else None
    unchanged_chip = board.soc(given_soc) if board else given_soc or chip_named_in(listed)
    chip = with_settings(unchanged_chip)
    check_types(shapes.served if isinstance(shapes, ShapeList) else None, gemms, [chip])
    rows = [overrides.applied_to(row, chip) for row in listed]

    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        if times is not None:
            notes += check_times(times, rows)
            return judge(rows, chip, given_schedules, baseline_rows, notes, runner)

        # Choose the candidates.
        uses_device_kernel = board is not None and given_kernel is None
        picker = CandidatePicker(chip, given_schedules, board, notes, uses_device_kernel)
        if rows:
            rows = picker.from_file(rows)
        else:
            gemms = gemms or _default_gemms(board, overrides, bool(given_schedules), for_calibrate=bool(runs))
            rows = [overrides.row_for(gemm, board) for gemm in gemms]
            rows = picker.for_calibrate(rows, runs, runner) if runs else picker.for_shapes(rows, runner)

        # Time them on the device, or else label them for the program that will time them.
        if harness:
            calibration = [] if given_soc else picker.for_device_fit(rows)
            rows = harness.run(rows, calibration, chip, runner)
            if calibration:
                fit_rows = rows[-len(calibration) :]
                timed = [(case_of(row, chip, given_schedules), row.time_us or 0) for row in fit_rows]
                chip = with_settings(harness.device.fitted(unchanged_chip, timed))
                harness.save(rows, chip)
        else:
            planned = [case_of(row, chip, given_schedules) for row in rows]
            rows = list(map(with_program_labels, rows, planned))
            notes += notes_on_program(rows, planned, script is not None)
        result = judge(rows, chip, given_schedules, baseline_rows, notes, runner)

    if write_candidates is not None:
        if script is not None:
            write_text(script, script_text(rows, planned, script, write_candidates))
        write_measurements(write_candidates, rows, chip)
    return result


@dataclass(frozen=True)
class _Overrides:
    """What the caller said of the kernel and the start. It takes precedence over a device or a file."""

    kernel: Kernel | None
    kernel_settings: Mapping[str, object]
    start: str | None
    has_script: bool

    def kernel_for(self, dtype: str, device: Device | None) -> Kernel:
        """Return the caller's kernel, or else the device's or the default, with the caller's settings."""
        usual = device.kernel(dtype) if device else DEFAULT_KERNEL
        return load_kernel(self.kernel or usual, **self.kernel_settings)

    def row_for(self, gemm: Gemm, device: Device | None) -> Measurement:
        """Return a row that states this shape's kernel and start."""
        return self._with_start(Measurement(work=gemm, kernel=self.kernel_for(gemm.dtype, device)))

    def applied_to(self, row: Measurement, chip: Soc) -> Measurement:
        """Return a file's row with the caller's kernel, settings and start."""
        # Naming the preset that a file's rows already have must not erase their tiles.
        kernel = row.kernel if self.kernel is None or _is_preset_of(row, self.kernel) else self.kernel
        changed = replace(row, kernel=load_kernel(kernel, **self.kernel_settings))
        return self._with_start(changed.completed(chip))

    def _with_start(self, row: Measurement) -> Measurement:
        """Return the row with the caller's start, or else with the start of the script's timing program."""
        program_start = start_of_program(row.kernel) if self.has_script else None
        return replace(row, start=self.start or program_start or row.start)


def _is_preset_of(row: Measurement, kernel: Kernel) -> bool:
    """Return whether `kernel` is the unchanged preset from which the row's kernel was made."""
    return row.kernel.name in bundled("kernels") and kernel == load_kernel(row.kernel.name)


def _names_given(**arguments: object) -> list[str]:
    return [name for name, value in arguments.items() if value is not None]


def _check_combination(modes: list[str], shape_sources: list[str], device_options: list[str]) -> None:
    """Raise InputError unless the arguments with these names can be given together."""
    if len(modes) != 1:
        raise InputError("give exactly one of device (cpu, cuda or npu), times and write_candidates")
    if len(shape_sources) > 1:
        raise InputError(f"{' and '.join(shape_sources)} each say which shapes to judge; give only one")
    if device_options and modes != ["device"]:
        raise InputError(f"{device_options[0]} applies only to a run on a device; leave it out")


def _check_outputs(save: PathLike | None, candidates: PathLike | None, script: PathLike | None) -> None:
    """Raise InputError, before any work is done, if one of these files cannot or must not be written."""
    check_measurements_file(save)
    check_measurements_file(candidates)
    if script is not None:
        suffix_of("script", script, (".py",))
        with keeping(candidates):
            check_writable(script)


def _load_gemms(shapes: ShapesLike | None) -> tuple[list[Gemm], list[str]]:
    """Return the distinct GEMMs among the shapes, and notes on any shapes that were left out."""
    if shapes is None:
        return [], []
    listed = load_shapes(UPSTREAM_SHAPES if shapes == UPSTREAM else shapes)
    refuse_ranges(listed)
    notes = [*(f"Skipped {skipped}" for skipped in listed.skipped), *listed.notes]
    return list(dict.fromkeys(shape.gemm for shape in listed)), notes


def _default_gemms(
    device: Device | None, overrides: _Overrides, has_schedules: bool, for_calibrate: bool
) -> list[Gemm]:
    """Return the shapes to judge if the caller names none: the device's, or else pto-isa's."""
    if device and (suggested := device.shapes(overrides.kernel_for(device.dtype, device))):
        # One shape is enough to try a few schedules of the caller's, and takes only seconds.
        return suggested[:1] if has_schedules else suggested
    return [*UPSTREAM_SHAPES, *(LAYER_SHAPES if for_calibrate else ())]
