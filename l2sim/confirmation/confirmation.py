"""`confirm`: predict a ranking, measure it, and say whether the two agree."""

from collections.abc import Mapping, Sequence

from l2sim.cases.gemm import GemmCase
from l2sim.confirmation import records
from l2sim.confirmation.agreement import Confirmation
from l2sim.confirmation.candidates import upstream_shapes
from l2sim.confirmation.devices import device_class
from l2sim.confirmation.harness import MAX_ROUNDS, Harness, Heat
from l2sim.confirmation.timings import MIN_ROUNDS
from l2sim.confirmation.wishes import Wishes, by_name
from l2sim.errors import InputError
from l2sim.files.text import PathLike, as_path, check_writable
from l2sim.hardware.assumptions import DEFAULT
from l2sim.hardware.presets import DEFAULT_SOC, SocLike, load_soc
from l2sim.hardware.soc import Soc
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.running.model import START
from l2sim.running.progress import Progress, part_of
from l2sim.schedules.families import ScheduleLike
from l2sim.settings.values import integer, optional
from l2sim.tuning.ranking import TIE
from l2sim.validation.measurements import Measurement, read_measurements
from l2sim.version import __version__
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import KernelLike, load_kernel

UPSTREAM = "upstream"
_ROUNDS = optional(integer(MIN_ROUNDS, MAX_ROUNDS))
_SEED = integer(0, 2**31)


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
    progress: Progress | None = None,
) -> Confirmation:
    """Test a predicted ranking against measured times.

    Give one of `device` ("cpu", "cuda" or "npu") to run l2sim's kernel, `write_candidates` for a CSV to
    fill in with your own kernel's times, and `times` to judge such a file or a saved run.

    `shapes` is "upstream", or whatever `load_shapes` takes. `schedules` are run as they are given, beside
    the recipe's. `cases` is a file that lists both. What is left out comes from the `baseline` file, or
    else is chosen for the device. `settings` change the chip and the kernel as `--set` does:
    {"l2_ways": 16, "kernel.tile": "128x128x256"}.
    """
    _check_modes(
        {"device": device, "times": times, "write_candidates": write_candidates},
        {"shapes": shapes, "cases": cases, "times": times},
        {"rounds": rounds, "threads": threads, "counters": counters or None, "save": save},
    )
    rounds, seed = _ROUNDS.parse("rounds", rounds), _SEED.parse("seed", seed)
    _check_outputs(save, write_candidates, baseline)
    gemms, notes = _gemms(shapes)
    before = [] if baseline is None else read_measurements(baseline)
    listing = times if cases is None else cases
    wishes = Wishes(
        gemms=gemms,
        cases=([] if gemms else before) if listing is None else read_measurements(listing),
        schedules={} if schedules is None else by_name(schedules),
        soc=None if soc is None else load_soc(soc),
        kernel=None if kernel is None else load_kernel(kernel),
        settings=settings or {},
        start=optional(START).parse("start", start),
        l2_capacity=l2_capacity,
        assume=assume,
        notes=notes,
    )
    measuring, judging = part_of(progress, 0, 0.9), part_of(progress, 0.9, 1)
    if device is not None:
        harness = Harness(device_class(device)(threads), rounds, seed, counters)
        rows, chip = _DeviceRun(wishes, device.strip().lower(), harness, save).measure(measuring)
        return _judge(rows, chip, wishes, before, judging)
    chip = wishes.chip(wishes.soc or _chip_named_in(wishes.cases))
    if times is not None:
        rows = wishes.applied_to(wishes.cases)
        notes += _notes_on_times(times, rows)
        return _judge(rows, chip, wishes, before, progress)
    rows = [row for heat in wishes.heats(chip, None, measuring) for row in records.rows_to_fill(heat)]
    result = _judge(rows, chip, wishes, before, judging)
    records.save_rows(write_candidates or "", rows, chip)
    return result


def _check_modes(*groups: Mapping[str, object]) -> None:
    modes, sources, on_device = ([name for name in one if one[name] is not None] for one in groups)
    if len(modes) != 1:
        raise InputError("give exactly one of device (cpu, cuda or npu), times and write_candidates")
    if len(sources) > 1:
        raise InputError(f"{' and '.join(sources)} each say which shapes to judge; give only one")
    if on_device and modes != ["device"]:
        raise InputError(f"{on_device[0]} applies only to a run on a device; leave it out")


def _check_outputs(save: PathLike | None, candidates: PathLike | None, baseline: PathLike | None) -> None:
    for path in (one for one in (save, candidates) if one is not None):
        check_writable(path)
        if baseline is not None and as_path(path).resolve() == as_path(baseline).resolve():
            raise InputError(f"{path} is the baseline, which would be lost; write to another file")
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
    notes = [*(f"Skipped {one}" for one in listed.skipped), *listed.notes]
    return list(dict.fromkeys(shape.gemm for shape in listed)), notes


def _chip_named_in(rows: Sequence[Measurement]) -> Soc:
    first, *others = dict.fromkeys(row.soc for row in rows if row.soc) or [DEFAULT_SOC]
    if others:
        raise InputError(f"the rows come from {first} and {others[0]}; confirm judges one chip at a time")
    return load_soc(first)


def _notes_on_times(path: PathLike, rows: Sequence[Measurement]) -> list[str]:
    timings = [records.timings_of(repeats) for repeats in records.by_problem(rows).values()]
    if all(len(timed) < 2 for timed in timings):
        raise InputError(f"{path} has no shape with the times of two candidates; fill in its time_us column")
    notes = []
    if empty := sum(row.time_us is None for row in rows):
        notes.append(f"Rows without a time are not judged: {empty} of {len(rows)}.")
    if any(one.noise is None for timed in timings for one in timed.values()):
        notes.append(
            "A time that stands alone is taken as exact to 1%. Repeat its row, or add a noise column "
            "(0.03 for 3%), so that noise is not taken for disagreement."
        )
    return notes


def _judge(
    rows: list[Measurement], soc: Soc, wishes: Wishes, baseline: list[Measurement], progress: Progress | None
) -> Confirmation:
    shapes, model_notes = records.Referee(soc, wishes.schedules, baseline).agreements(rows, progress)
    labels = {key: str(value) for key, value in rows[0].labels.items()}
    device, name = labels.get("device"), labels.get("device_name")
    notes = [*wishes.notes, *model_notes]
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
    if baseline and not any(one.baseline for shape in shapes for one in shape.candidates):
        notes.append("The baseline has a time for none of these cases.")
    if baseline and name and (before := baseline[0].labels.get("device_name", name)) != name:
        notes.append(f"The baseline was measured on another device: {before}.")
    versions = {key.removesuffix("_version"): labels[key] for key in labels if key.endswith("_version")}
    return Confirmation(device, name, versions, soc, tuple(shapes), tuple(dict.fromkeys(notes)))


class _DeviceRun:
    def __init__(self, wishes: Wishes, kind: str, harness: Harness, path: PathLike | None) -> None:
        self._wishes, self._harness, self._device, self._path = wishes, harness, harness.device, path
        self._unchanged_soc = self._device.soc(wishes.soc)
        self._soc = wishes.chip(self._unchanged_soc)
        self._heats: list[Heat] = []
        versions = {"l2sim": __version__, **self._device.versions}
        self._labels = {"device": kind, "device_name": self._device.name}
        self._labels |= {f"{package}_version": version for package, version in versions.items()}

    def measure(self, progress: Progress | None) -> tuple[list[Measurement], Soc]:
        """The rows, and the model that is to predict them."""
        judged = self._wishes.heats(self._soc, self._device, part_of(progress, 0, 0.1))
        calibrating = [] if self._wishes.soc else self._calibration(judged)
        self._heats = judged + calibrating
        # A fit holds only under the conditions that it saw, so its shapes share the others' rounds.
        batches = [self._heats] if calibrating else [[heat] for heat in judged]
        for place, heats in enumerate(batches):
            begin, end = (0.1 + 0.9 * at / len(batches) for at in (place, place + 1))
            self._wishes.notes.extend(self._harness.run(heats, self._save, part_of(progress, begin, end)))
        if calibrating:
            timed = [
                (case, row.time_us or 0)
                for heat in calibrating
                for case, row in zip(heat.cases, records.measured_rows(heat, {}), strict=True)
            ]
            self._soc = self._wishes.chip(self._device.fitted(self._unchanged_soc, timed))
            self._save()
        return self._rows(), self._soc

    def _calibration(self, judged: list[Heat]) -> list[Heat]:
        """No more shapes than are judged, and never one of those."""
        kernel, taken = judged[0].cases[0].plan.kernel, [heat.gemm for heat in judged]
        others = [(gemm, names) for gemm, names in self._device.calibration(kernel) if gemm not in taken]
        return [
            Heat([GemmCase.of(gemm, self._soc, name, kernel) for name in names], "cold", for_calibration=True)
            for gemm, names in others[: len(judged)]
        ]

    def _rows(self) -> list[Measurement]:
        return [row for heat in self._heats for row in records.measured_rows(heat, self._labels)]

    def _save(self) -> None:
        if self._path is not None:
            records.save_rows(self._path, self._rows(), self._soc)
