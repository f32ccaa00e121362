"""A profile's launches, gathered into kernels, and how each is put to the simulator."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, quantiles

from l2sim.errors import InputError
from l2sim.hardware.presets import load_soc, preset_names
from l2sim.hardware.soc import Soc
from l2sim.readers.profiler import Launch
from l2sim.results import PIPES
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.schedules.schedule import Schedule
from l2sim.workload.arithmetic import align, ceil_div
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel, load_kernel

NO_SHAPE = "the profile records no shape; give it with -m, -n and -k"

_VENDOR_PIPELINE = "catlass"
_CLOCK_TOLERANCE = 0.01
_MIXED_SPREAD = 2


@dataclass(frozen=True)
class Measured:
    """The median of each figure over a kernel's launches. What the profile lacks is None."""

    time_us: float
    l2_read_hit_rate: float | None
    memory_read_bytes: float | None
    pipe_ratios: Mapping[str, float]


@dataclass(frozen=True)
class ProfiledKernel:
    """The launches of one kernel on one shape."""

    launches: Sequence[Launch]
    gemm: Gemm | None

    @property
    def first(self) -> Launch:
        return self.launches[0]

    @property
    def measured(self) -> Measured:
        ratios = {pipe: _median(one.pipe_ratios.get(pipe) for one in self.launches) for pipe in PIPES}
        return Measured(
            time_us=median(one.time_us for one in self.launches),
            l2_read_hit_rate=_median(one.reads.l2_read_hit_rate for one in self.launches),
            memory_read_bytes=_median(one.reads.memory_read_bytes for one in self.launches),
            pipe_ratios={pipe: ratio for pipe, ratio in ratios.items() if ratio is not None},
        )

    @property
    def may_mix_shapes(self) -> bool:
        """Whether launches that only a name holds together differ too much in time to be one problem."""
        if self.first.gemm or len(self.launches) < 2:
            return False
        low, *_, high = quantiles((one.time_us for one in self.launches), n=10, method="inclusive")
        return high > _MIXED_SPREAD * low

    def how(
        self, soc: Soc, kernel: Kernel, schedule: Schedule, start: str
    ) -> tuple[Gemm, Kernel, Schedule, str]:
        """The problem, kernel, schedule and start to simulate. The user's do not apply to CANN's matmuls."""
        if self.gemm is None:
            raise InputError(NO_SHAPE)
        launched = min(self.first.block_dim or soc.cores, soc.cores)
        if self.first.vendor:
            kernel, schedule = _vendor_kernel(self.gemm, soc, launched), MatMulV3()
        if kernel.block_dim is None and launched < soc.cores:
            kernel = kernel.replace(block_dim=launched)
        return self.gemm, kernel, schedule, "cold" if self.first.cold else start


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def gather(launches: Iterable[Launch], gemm: Gemm | None) -> list[ProfiledKernel]:
    """The kernels, most total time first. `gemm` serves the launches that have no shape."""
    alike = defaultdict(list)
    for one in launches:
        # In a graph, each of CANN's matmuls has a name of its own.
        name = None if one.vendor and one.gemm else one.name
        alike[name, one.gemm, one.block_dim, one.cold].append(one)
    kernels = [ProfiledKernel(same, same[0].gemm or _as_launched(gemm, same[0])) for same in alike.values()]
    return sorted(kernels, key=lambda kernel: -sum(one.time_us for one in kernel.launches))


def _as_launched(gemm: Gemm | None, launch: Launch) -> Gemm | None:
    return gemm.replace(b_layout="nz", ldb=None) if gemm and "weightnz" in launch.name.lower() else gemm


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


def notes_on_chip(launches: Sequence[Launch], soc: Soc) -> list[str]:
    """No profile names its chip, but the clock and the cores launched can show that `soc` is not it."""
    clock_hz = _median(one.clock_hz for one in launches)
    cores = max(one.block_dim or 0 for one in launches)

    def fits(chip: Soc) -> bool:
        return (
            cores <= chip.cores and abs((clock_hz or chip.clock_hz) / chip.clock_hz - 1) <= _CLOCK_TOLERANCE
        )

    if fits(soc):
        return []
    seen = [f"up to {cores} blocks"] * bool(cores) + [f"{(clock_hz or 0) / 1e6:.0f} MHz"] * bool(clock_hz)
    fitting = [chip.name for chip in map(load_soc, preset_names()) if fits(chip) and chip.cores == cores]
    advice = (
        f"These fit: {', '.join(fitting)}." if fitting else "Check --soc, or use --set cores= and clock=."
    )
    return [
        f"The profile shows {' at '.join(seen)}, but {soc.name} has {soc.cores} cores at "
        f"{soc.clock_hz / 1e6:.0f} MHz. {advice}"
    ]
