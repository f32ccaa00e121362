"""A profile's launches, gathered by kernel and shape, and described fully enough to be simulated."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles

from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware.presets import load_soc, preset_names
from l2sim.hardware.soc import Soc
from l2sim.readers.measurements import Measurement
from l2sim.readers.profiler import Profile, ProfiledKernel, read_profile
from l2sim.results import PIPES
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.settings.values import TEXT, optional
from l2sim.workload.arithmetic import align, ceil_div
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel, load_kernel
from l2sim.workload.named_shapes import MAX_SHAPES

APPROXIMATE = "a vendor kernel, whose tile and order are guessed"

_VENDOR_PIPELINE = "catlass"
_CLOCK_TOLERANCE = 0.01
_MIXED_SPREAD = 2

_Launches = Sequence[ProfiledKernel]


def read_kernels(
    path: PathLike, soc: Soc, defaults: Measurement, name: str | None = None
) -> tuple[Profile, list[str]]:
    """The profile with one entry for each kernel and shape, most total time first; and notes on it.

    `defaults` has the shape of launches that record none, and describes the user's own kernels.
    """
    if not isinstance(defaults.gemm, Gemm | None):
        raise InputError(f"gemm is {defaults.gemm!r}; it must be a Gemm, or None")
    profile = read_profile(path, optional(TEXT).parse("name", name))
    alike = defaultdict(list)
    for launch in profile.launches:
        # In a graph, each of CANN's matmuls has a name of its own.
        shared_name = None if launch.vendor and launch.gemm else launch.name
        alike[shared_name, launch.gemm, launch.block_dim, launch.cold].append(launch)
    if len(alike) > MAX_SHAPES:
        raise InputError(f"{path} has {len(alike):,} kernels and shapes; the limit is {MAX_SHAPES:,}")
    groups = sorted(alike.values(), key=lambda group: -sum(launch.time_us for launch in group))
    kernels = tuple(_described(_medians(group, Path(path).name), soc, defaults) for group in groups)
    notes = [*_notes_on_chip(profile.launches, soc), *_notes_on_shapes(groups, defaults.gemm)]
    if any(kernel.vendor and kernel.gemm for kernel in kernels):
        notes.append(
            "CANN's own matmuls are approximate: they are simulated in the matmulv3 order with a likely "
            "tile, whatever kernel and schedule are given, since no profile records the real ones."
        )
    notes += dict.fromkeys(note for launch in profile.launches for note in launch.notes)
    return replace(profile, launches=kernels), notes


def _medians(launches: _Launches, source: str) -> ProfiledKernel:
    ratios = {pipe: _median(launch.pipe_ratios.get(pipe) for launch in launches) for pipe in PIPES}
    return replace(
        launches[0],
        source=source,
        launches=len(launches),
        time_us=median(launch.time_us for launch in launches),
        l2_read_hit_rate=_median(launch.l2_read_hit_rate for launch in launches),
        memory_read_bytes=_median(launch.memory_read_bytes for launch in launches),
        pipe_ratios={pipe: ratio for pipe, ratio in ratios.items() if ratio is not None},
    )


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _described(row: ProfiledKernel, soc: Soc, defaults: Measurement) -> ProfiledKernel:
    """With the shape, kernel, schedule and start to simulate; or with the reason why there are none."""
    gemm = row.gemm or defaults.gemm
    if gemm is None:
        return replace(row, reason="the profile records no shape; give it with -m, -n and -k")
    if not row.gemm and "weightnz" in row.name.lower():
        gemm = gemm.replace(b_layout="nz", ldb=None)
    row = replace(row, gemm=gemm, schedule=defaults.schedule, start="cold" if row.cold else defaults.start)
    kernel, launched = defaults.kernel, min(row.block_dim or soc.cores, soc.cores)
    if row.vendor:
        kernel = _vendor_kernel(gemm, soc, launched)
        row = replace(row, schedule=str(MatMulV3()), left_out=APPROXIMATE)
    if kernel.block_dim is None and launched < soc.cores:
        kernel = kernel.replace(block_dim=launched)
    return replace(row, kernel=kernel)


def _vendor_kernel(gemm: Gemm, soc: Soc, launched: int) -> Kernel:
    """A guess at CANN's tiling: its usual tile, narrowed until every launched core has one."""
    usual = load_kernel(_VENDOR_PIPELINE)
    rows = [int(count) for count in gemm.groups.rows]
    tile_m = min(usual.tile_m, align(max(1, *rows), soc.cube_edge))
    cores_per_row = max(1, launched // max(1, sum(ceil_div(count, tile_m) for count in rows)))
    tile_n = min(usual.tile_n, align(ceil_div(gemm.n, cores_per_row), soc.cube_edge))
    # The usual depths are for 16 bits. A panel keeps its bytes, and a cube step fills the same share of L0.
    deeper = max(1, usual.tile_n // max(tile_m, tile_n))
    tile_k = usual.tile_k * 16 // gemm.input_bits
    l0_depth = usual.l0_depth * 16 // gemm.input_bits * 2 ** (deeper.bit_length() - 1)
    return usual.replace(tile=(tile_m, tile_n, tile_k), l0_depth=l0_depth)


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


def _notes_on_chip(launches: _Launches, soc: Soc) -> list[str]:
    """No profile names its chip, but the clock and the cores launched can show that `soc` is not it."""
    clock_hz = _median(launch.clock_hz for launch in launches)
    cores = max(launch.block_dim or 0 for launch in launches)

    def fits(chip: Soc) -> bool:
        return (
            cores <= chip.cores and abs((clock_hz or chip.clock_hz) / chip.clock_hz - 1) <= _CLOCK_TOLERANCE
        )

    if fits(soc):
        return []
    seen = [f"up to {cores} blocks"] if cores else []
    if clock_hz:
        seen.append(f"{clock_hz / 1e6:.0f} MHz")
    fitting = [chip.name for chip in map(load_soc, preset_names()) if fits(chip) and chip.cores == cores]
    advice = (
        f"These fit: {', '.join(fitting)}." if fitting else "Check --soc, or use --set cores= and clock=."
    )
    return [
        f"The profile shows {' at '.join(seen)}, but {soc.name} has {soc.cores} cores at "
        f"{soc.clock_hz / 1e6:.0f} MHz. {advice}"
    ]
