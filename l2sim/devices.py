"""All that the author of a device for `confirm` needs, beyond what `l2sim` itself exports.

Subclass `Device` and `Bench`, and name the Device in the entry-point group `l2sim.devices`. l2sim finds it
there, and so never imports torch. `l2sim_kernels.host` is a whole example.

A `Plan` says which core computes which tile, and in what order. A `GemmCase` has a `gemm`, `soc`,
`schedule`, `kernel` and `plan`. A chip's settings are `Figure`s, each with its `Origin`.
`integer(low, high).parse(name, value)` and `format_bytes` word errors as l2sim does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from decimal import Decimal
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.tables import read_table
from l2sim.base.settings.presets import Figure, Origin
from l2sim.base.settings.units import format_bytes
from l2sim.base.settings.values import integer
from l2sim.hardware.soc import Soc, override
from l2sim.problems import Gemm, Kernel
from l2sim.program.tensors import A, B, C, tensors_of
from l2sim.readers.profiler import reads_in, text_in
from l2sim.schedules.plan import Plan, count_tiles
from l2sim.workloads.gemm import GemmCase

__all__ = [
    "Bench", "Device", "DeviceError", "Figure", "GemmCase", "Origin", "Plan", "compiled_with", "count_tiles",
    "device_class", "format_bytes", "integer", "profiled_hit_rates", "storage_shapes", "with_figures",
]  # fmt: skip

ENTRY_POINTS = "l2sim.devices"
_F = TypeVar("_F", bound=Callable[..., Any])


class DeviceError(RuntimeError):
    """The kernel failed on the device, or gave a wrong product. The input was not at fault."""


class Bench(ABC):
    """One problem's operands on a device. A `launch` is whatever `prepare` returned."""

    core_share: float | None = None  # of the timed launches' span, for which they had their cores, if known

    @abstractmethod
    def prepare(self, plan: Plan) -> Any:
        """Put the plan's table on the device."""

    @abstractmethod
    def error(self, launch: Any) -> float:
        """Run into a spoilt C. The largest error, as a share of the largest element of the true product."""

    @abstractmethod
    def time_us(self, launch: Any) -> float:
        """Bring the cache to the problem's starting state, and time one launch."""

    def library_launch(self) -> Any:
        """The same product by the vendor's library, if that is a fair comparison."""
        return None

    def l2_read_hit_rates(self, launches: Sequence[Any]) -> list[float]:
        """From the hardware's counters. Only called if the device `has_counters`."""
        raise NotImplementedError


class Device(ABC):
    """The constructor raises InputError, with what to install, if the device cannot be used."""

    dtype: ClassVar[str] = "fp16"
    has_counters: ClassVar[bool] = False
    name: str
    versions: dict[str, str]

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None:
            raise InputError(f"threads is {threads}; only the cpu device takes it. Set kernel.block_dim here")

    @abstractmethod
    def soc(self, given: Soc | None) -> Soc:
        """The model of this device: the given one or its own, with what the device itself reports."""

    @abstractmethod
    def kernel(self, dtype: str) -> Kernel:
        """The usual tile and pipeline."""

    @abstractmethod
    def check(self, gemm: Gemm, kernel: Kernel) -> None:
        """Raise InputError if the device's kernel cannot run this. Allocates nothing."""

    @abstractmethod
    def load(self, gemm: Gemm, start: str, seed: int) -> Bench:
        """Seeded operands, and their true product."""

    def check_together(self, gemms: Sequence[Gemm]) -> None:  # noqa: B027
        """Raise InputError if these are too many to load at once. Only a calibrated run loads several."""

    def shapes(self, kernel: Kernel) -> list[Gemm]:
        """What to judge if the user names no shape. Empty: upstream's."""
        return []

    def schedules(self) -> list[str]:
        """What to run if the user names no schedule. Empty: the widths that `tune` is least sure of."""
        return []

    def calibration(self, kernel: Kernel) -> list[tuple[Gemm, list[str]]]:
        """Shapes and schedules to time for `fitted`, if the device has no preset."""
        return []

    def fitted(self, soc: Soc, timed: Sequence[tuple[GemmCase, float]]) -> Soc:
        """The model that best explains the calibration cases' times, which are in microseconds."""
        return soc


def device_class(name: str) -> type[Device]:
    installed = {point.name: point for point in entry_points(group=ENTRY_POINTS)}
    point = installed.get(str(name).strip().lower())
    if point is None:
        raise unknown("device", str(name), sorted(installed))
    found: type[Device] = point.load()
    return found


def with_figures(soc: Soc, status: str, source: str, **values: object) -> Soc:
    """The chip with these settings changed, and marked with where they came from."""
    own = {key: Figure(value, Origin(status, source)) for key, value in values.items()}
    return Soc.from_figures(override(soc.figures(), own))


def compiled_with(**options: Any) -> Callable[[_F], _F]:
    """As `numba.njit(**options)`, with the code kept in the user's cache folder."""
    from l2sim.engines import compiling

    return compiling.compiled_with(**options)


def storage_shapes(gemm: Gemm) -> list[tuple[int, int, int]]:
    """For A, B and C, as the simulator lays them out: planes, stored rows and the pitch in elements."""
    tensors = tensors_of(gemm, slices=1)
    return [
        (tensor.planes, tensor.depth if tensor.layout == "depth" else tensor.length, tensor.pitch_elements)
        for tensor in (tensors[A], tensors[B], tensors[C])
    ]


def profiled_hit_rates(path: Path, kernel_name: str) -> list[float]:
    """The L2 read hit rate of each launch of this kernel in a kernel_details.csv, in the order of time."""
    table = read_table(path, ["name", "start_time_us"])
    launches = [row for row in table if kernel_name in row["name"]]
    launches.sort(key=lambda row: Decimal(text_in(row, "start_time_us")))
    rates = [reads_in([row]).l2_read_hit_rate for row in launches]
    if None in rates:
        raise DeviceError("the profiler's kernel_details.csv has no L2 counters")
    return [rate or 0.0 for rate in rates]
