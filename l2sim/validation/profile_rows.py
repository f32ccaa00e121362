"""From the launches in a profile to rows that can be simulated, with notes on what that assumes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles

from l2sim.cases.starts import COLD_WEIGHTS, START
from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware import Soc
from l2sim.hardware.presets import ascend_presets
from l2sim.readers.floors import IMPOSSIBLE, why_impossible
from l2sim.readers.measurements import Measurement
from l2sim.readers.profiler import DATABASE, MSTUNER, PROFILE, Profile, ProfiledKernel, read_profile
from l2sim.results import PIPES
from l2sim.schedules.families import DEFAULT_SCHEDULE
from l2sim.settings.values import TEXT, optional
from l2sim.workload import Gemm, load_kernel
from l2sim.workload.kernel import CANN
from l2sim.workload.named_shapes import MAX_SHAPES

APPROXIMATE = "one of CANN's matmuls, whose tiling is partly inferred"

_CLOCK_TOLERANCE = 0.01
_MIXED_SPREAD = 2
_Launches = Sequence[ProfiledKernel]


def read_kernels(
    path: PathLike, soc: Soc, defaults: Measurement, start: str | None, name: str | None = None
) -> tuple[Profile, list[str]]:
    """The profile with one entry for each kernel and shape, most total time first; and notes on it.

    `defaults` has the shape of launches that record none, and describes the user's own kernels.
    """
    start = None if start is None else START.parse("start", start)
    if not isinstance(defaults.gemm, Gemm | None):
        raise InputError(f"gemm is {defaults.gemm!r}; it must be a Gemm, or None")
    profile = read_profile(path, optional(TEXT).parse("name", name))
    alike = defaultdict(list)
    for launch in profile.launches:
        # In a graph, each of CANN's matmuls has a name of its own.
        shared_name = None if launch.vendor and launch.gemm else launch.name
        alike[shared_name, launch.gemm, launch.block_dim, launch.cold, launch.form].append(launch)
    if len(alike) > MAX_SHAPES:
        raise InputError(f"{path} has {len(alike):,} kernels and shapes; the limit is {MAX_SHAPES:,}")
    groups = sorted(alike.values(), key=lambda group: -sum(launch.time_us for launch in group))
    kernels = tuple(_described(_medians(group, Path(path).name), soc, defaults, start) for group in groups)
    notes = [*_notes_on_chip(profile.launches, soc), *_notes_on_shapes(groups, defaults.gemm)]
    if any(kernel.vendor and kernel.gemm for kernel in kernels):
        notes.append(
            "CANN's own matmuls are simulated as --kernel cann, whatever kernel and schedule are given. "
            "They are approximate, since some of CANN's rules are closed."
        )
    if any(row.gemm and row.gemm.is_quantised and row.vendor and row.kernel.quantises_a for row in kernels):
        notes.append(
            "A database's int8 times are taken to include quantising A. If yours do not, add "
            "--kernel cann --set kernel.quantises_a=false."
        )
    notes += (note for launch in profile.launches for note in launch.notes)
    return replace(profile, launches=kernels), list(dict.fromkeys(notes + _notes_on_starts(kernels, start)))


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
    """With the shape, kernel, schedule and start to simulate; or with the reason why there are none."""
    row = replace(row, clock_hz=row.clock_on(soc.cores), clock_is_stated=True)
    gemm = row.gemm or defaults.gemm
    if gemm is None:
        return replace(row, reason="the profile records no shape; give it with -m, -n and -k")
    if not row.gemm and "weightnz" in row.name.lower():
        gemm = gemm.replace(b_layout="nz", ldb=None)
    row = replace(row, gemm=gemm, start=start or _usual_start(row))
    if row.vendor:
        kernel = defaults.kernel if defaults.kernel.chosen_by else load_kernel(CANN)
        # In a profile, the quantising of A is a row of its own.
        kernel = kernel.replace(quantises_a=kernel.quantises_a and row.form == DATABASE)
        row = replace(row, kernel=kernel, schedule=DEFAULT_SCHEDULE, left_out=APPROXIMATE)
    elif row.form != MSTUNER:
        row = replace(row, kernel=defaults.kernel, schedule=defaults.schedule)
    if row.kernel.block_dim is None and 0 < (row.block_dim or 0) < soc.cores:
        row = replace(row, kernel=row.kernel.replace(block_dim=row.block_dim))
    if reason := why_impossible(row, soc):
        return replace(row, reason=reason, left_out=IMPOSSIBLE)
    return row


def _usual_start(row: ProfiledKernel) -> str:
    """In a model, A has just been written. The database in docs/cann.md rotates six weights."""
    if row.cold or not row.vendor:
        return "cold"
    return "weights:6" if row.form == DATABASE else COLD_WEIGHTS


def _notes_on_shapes(groups: Sequence[_Launches], given: Gemm | None) -> list[str]:
    shapeless = [group for group in groups if not group[0].gemm]
    names = {group[0].name for group in shapeless}
    notes = []
    if given and not names:
        notes.append("The profile has every shape, so the one given is not used.")
    elif given and len(names) > 1:
        notes.append(
            f"The shape given is used for all {len(names)} kernels that have none; pick one with --name."
        )
    return notes + [
        f"The times of {group[0].name} differ widely, so its launches may have several shapes."
        for group in shapeless
        if len(group) > 1 and _differ_widely(group)
    ]


def _differ_widely(launches: _Launches) -> bool:
    low_us, *_, high_us = quantiles((launch.time_us for launch in launches), n=10, method="inclusive")
    return high_us > _MIXED_SPREAD * low_us


def _notes_on_starts(rows: _Launches, given: str | None) -> list[str]:
    notes = []
    for row in (row for row in rows if row.gemm):
        if row.cold:
            unless = "except under --replay-mode=application"
            notes.append(f"msprof op clears L2 first, {unless}; the start simulated is {row.start}.")
        elif row.form == MSTUNER:
            notes.append(f"mstuner clears L2 and times a single launch; the start simulated is {row.start}.")
        elif row.form != PROFILE:
            notes.append(f"The file does not record its timing loop; the start simulated is {row.start}.")
        else:
            whose = "" if given else " for CANN's matmuls" if row.vendor else " for your kernels"
            found = "Each launch found whatever the one before left in L2"
            notes.append(f"{found}; the start simulated{whose} is {row.start}.")
    return notes


def _notes_on_chip(launches: _Launches, soc: Soc) -> list[str]:
    """No profile names its chip, but the clock and the cores launched can show that `soc` is not it."""

    def clock_on(cores: int) -> float | None:
        return _median(launch.clock_on(cores) for launch in launches)

    def has_its_clock(chip: Soc) -> bool:
        return abs((clock_on(chip.cores) or chip.clock_hz) / chip.clock_hz - 1) <= _CLOCK_TOLERANCE

    # CANN never launches more blocks than there are cores. The user's own kernels may.
    least_cores = max((launch.block_dim or 0 for launch in launches if launch.vendor), default=0)
    blocks = max(launch.block_dim or 0 for launch in launches)
    if has_its_clock(soc) and least_cores <= soc.cores and (blocks <= soc.cores or clock_on(soc.cores)):
        return []
    presets = ascend_presets()
    cores = least_cores or blocks
    if cores not in {chip.cores for chip in presets} and has_its_clock(soc) and least_cores <= soc.cores:
        return []
    fitting = [chip for chip in presets if has_its_clock(chip) and chip.cores == cores]
    seen = [f"up to {blocks} blocks"] if blocks else []
    if clock_hz := clock_on(cores if fitting else max(least_cores, soc.cores)):
        seen.append(f"{clock_hz / 1e6:.0f} MHz")
    advice = "Check --soc, or use --set cores= and clock=."
    if fitting:
        advice = f"These fit: {', '.join(chip.name for chip in fitting)}."
    return [
        f"The profile shows {' at '.join(seen)}, but {soc.name} has {soc.cores} cores at "
        f"{soc.clock_hz / 1e6:.0f} MHz. {advice}"
    ]
