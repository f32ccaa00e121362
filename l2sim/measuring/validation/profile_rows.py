"""Turn the launches in a profile into rows that can be simulated, with notes on what that assumes.

Launches of one kernel on one shape become one row, with the median of each figure. A profile does not record
the tile, the order or the state of L2, so those come from the user or from CANN's usual choices.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.settings.values import TEXT, optional
from l2sim.hardware import Soc, SocLike, load_soc
from l2sim.measuring.validation.changes import Changes
from l2sim.measuring.validation.profile_chips import ChipEvidence
from l2sim.problems import Gemm, load_kernel
from l2sim.problems.kernel import CANN, DEFAULT_KERNEL
from l2sim.problems.named_shapes import MAX_SHAPES
from l2sim.readers.floors import IMPOSSIBLE, why_impossible
from l2sim.readers.measurements import Measurement
from l2sim.readers.msmodeling import DATABASE, IN_MODEL, REPLAY
from l2sim.readers.profiler import MSTUNER, PROFILE, Profile, ProfiledKernel, read_profile
from l2sim.running.results import PIPES
from l2sim.schedules.families import DEFAULT_SCHEDULE
from l2sim.workloads.starts import COLD_WEIGHTS, START

APPROXIMATE = "one of CANN's matmuls, whose tiling is partly inferred"

_MIXED_SPREAD = 2  # Launches whose times spread by more than this factor probably have several shapes.
_Launches = Sequence[ProfiledKernel]
_NO_SHAPE = "the profile records no shape; give it with -m, -n and -k, or profile at level 1 or above"
# Each way of timing implies a start for CANN's matmuls, for the reason that a note then gives.
_STARTS = {
    PROFILE: (COLD_WEIGHTS, "Inside a model, L2 usually holds a matmul's input but not its weights"),
    IN_MODEL: (COLD_WEIGHTS, "Profiling Average Duration(us) is the mean time inside a model"),
    REPLAY: ("cold", "Average Duration(us) is the shortest time of a replay, on tensors new to the device"),
    # The loop is taken to be like that of aiconfigurator-npu, whose database has been scored.
    DATABASE: (
        "weights:6",
        "The file does not record its timing loop, and a loop over several copies of the weights is likely",
    ),
}


class DescribedProfile(NamedTuple):
    """A profile that is ready to simulate.

    Attributes:
        profile: One entry for each kernel and shape, with the most total time first.
        soc: The chip, with the user's changes.
        preset_name: The name of the chip before those changes.
        chip_note: Which chip was assumed, and why. It is None if the user named the chip.
        notes: What else was assumed.
    """

    profile: Profile
    soc: Soc
    preset_name: str
    chip_note: str | None
    notes: list[str]


def read_kernels(
    path: PathLike,
    soc: SocLike | None,
    defaults: Measurement,
    start: str | None,
    changes: Changes,
    name: str | None = None,
) -> DescribedProfile:
    """Read a profile, and describe each kernel and shape in it well enough to be simulated.

    Without `soc`, the chip is inferred. `defaults` has the shape of launches that record none, and describes
    the user's own kernels.
    """
    start = None if start is None else START.parse("start", start)
    if not isinstance(defaults.work, Gemm | None):
        raise InputError(f"gemm is {defaults.work!r}; it must be a Gemm, or None")
    profile = read_profile(path, optional(TEXT).parse("name", name))
    alike = defaultdict(list)
    for launch in profile.launches:
        # In a graph, each of CANN's matmuls has a name of its own.
        shared_name = None if launch.vendor and launch.gemm else launch.name
        alike[shared_name, launch.gemm, launch.block_dim, launch.cold, launch.form].append(launch)
    if len(alike) > MAX_SHAPES:
        raise InputError(f"{path} has {len(alike):,} kernels and shapes; the limit is {MAX_SHAPES:,}")
    groups = sorted(alike.values(), key=lambda group: -sum(launch.time_us for launch in group))
    evidence = ChipEvidence(profile.launches)
    preset, chip_note = evidence.likely_chip() if soc is None else (load_soc(soc), None)
    chip = load_soc(preset, **changes.of_chip)
    notes = [*evidence.objections_to(chip), *_notes_on_shapes(groups, defaults.gemm)]
    described = [_described(_medians(group, Path(path).name), chip, defaults, start) for group in groups]
    kernels = tuple(_checked(row.completed(chip), chip) for row in changes.change_kernels(described, notes))
    if any(kernel.vendor and kernel.gemm for kernel in kernels):
        notes.append(_note_on_cann(defaults))
    if any(row.gemm and row.gemm.is_quantised and row.vendor and row.kernel.quantises_a for row in kernels):
        notes.append(
            "The int8 times in this file are assumed to include quantising A. If they do not, add --set "
            "kernel.quantises_a=false."
        )
    notes += (note for launch in profile.launches for note in launch.notes)
    notes += (_note_on_start(row) for row in kernels if row.gemm and not start)
    return DescribedProfile(
        replace(profile, launches=kernels), chip, preset.name, chip_note, list(dict.fromkeys(notes))
    )


def _medians(launches: _Launches, source: str) -> ProfiledKernel:
    ratios = {pipe: _median(launch.pipe_ratios.get(pipe) for launch in launches) for pipe in PIPES}
    return replace(
        launches[0],
        source=launches[0].source or source,
        launches=len(launches),
        time_us=median(launch.time_us for launch in launches),
        l2_read_hit_rate=_median(launch.l2_read_hit_rate for launch in launches),
        memory_read_bytes=_median(launch.memory_read_bytes for launch in launches),
        pipe_ratios={pipe: ratio for pipe, ratio in ratios.items() if ratio is not None},
    )


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _described(row: ProfiledKernel, soc: Soc, defaults: Measurement, start: str | None) -> ProfiledKernel:
    """Return the row with the shape, kernel, schedule and start to simulate, or with a `reason`."""
    row = replace(row, clock_hz=row.clock_on(soc.cores), clock_is_stated=True)
    gemm = row.gemm or defaults.gemm
    if gemm is None:
        return replace(row, reason=_NO_SHAPE)
    if not row.gemm and "weightnz" in row.name.lower():
        gemm = gemm.replace(b_layout="nz", ldb=None)
    is_stated = bool(start or row.cold or row.vendor or row.form == MSTUNER)
    row = replace(row, work=gemm, start=start or _usual_start(row), start_is_stated=is_stated)
    if row.vendor:
        kernel = defaults.kernel if defaults.kernel.chosen_by else load_kernel(CANN)
        # A profile and msmodeling's files list the quantising of A as a separate row.
        kernel = kernel.replace(quantises_a=kernel.quantises_a and row.form == DATABASE)
        row = replace(row, kernel=kernel, schedule=DEFAULT_SCHEDULE, left_out=APPROXIMATE)
    elif row.form != MSTUNER:
        row = replace(row, kernel=defaults.kernel, schedule=defaults.schedule)
    if row.kernel.block_dim is None and 0 < (row.block_dim or 0) < soc.cores:
        row = replace(row, kernel=row.kernel.replace(block_dim=row.block_dim))
    return row


def _checked(row: ProfiledKernel, soc: Soc) -> ProfiledKernel:
    """Return the row, marked as impossible if the chip could not have run it so quickly."""
    if reason := why_impossible(row, soc):
        return replace(row, reason=reason, left_out=IMPOSSIBLE)
    return row


def _usual_start(row: ProfiledKernel) -> str:
    return "cold" if row.cold or not row.vendor else _STARTS[row.form][0]


def _notes_on_shapes(groups: Sequence[_Launches], given: Gemm | None) -> list[str]:
    shapeless = [group for group in groups if not group[0].gemm]
    names = {group[0].name for group in shapeless}
    notes = []
    if given and not names:
        notes.append("The profile records the shape of every kernel, so the shape that you gave is not used.")
    elif given and len(names) > 1:
        notes.append(
            f"The shape that you gave is used for all {len(names)} kernels whose shape is not recorded. To "
            "pick one kernel, use --name."
        )
    return notes + [
        f"The times of {group[0].name} differ widely, so its launches may have several shapes."
        for group in shapeless
        if len(group) > 1 and _differ_widely(group)
    ]


def _differ_widely(launches: _Launches) -> bool:
    low_us, *_, high_us = quantiles((launch.time_us for launch in launches), n=10, method="inclusive")
    return high_us > _MIXED_SPREAD * low_us


def _note_on_cann(defaults: Measurement) -> str:
    note = "Predictions for CANN's own matmuls are approximate, because some of CANN's rules are not public."
    names_kernel = defaults.kernel.name not in (DEFAULT_KERNEL, CANN)
    if names_kernel or defaults.schedule != DEFAULT_SCHEDULE:
        return f"{note} The kernel and schedule that you gave do not apply to those matmuls."
    return note


def _note_on_start(row: ProfiledKernel) -> str:
    if row.cold:
        return (
            "msprof op clears L2 before the launch, so L2 is simulated as empty (--start cold). If you "
            "profiled with --replay-mode=application, which does not clear L2, give another --start."
        )
    if row.form == MSTUNER:
        return "mstuner clears L2 before each launch, so L2 is simulated as empty (--start cold)."
    if not row.vendor:
        return (
            "The profile does not show what L2 held when your kernels began, so L2 is simulated as empty. "
            "If they ran in a loop on the same tensors, give --start warm."
        )
    return f"{_STARTS[row.form][1]}, so CANN's matmuls are simulated with --start {row.start}."
