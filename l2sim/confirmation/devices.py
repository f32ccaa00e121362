"""What `confirm` needs of a device. Devices are found by entry point, so l2sim never imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any, ClassVar

from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError, unknown
from l2sim.hardware.soc import Soc, override
from l2sim.schedules.plan import Plan
from l2sim.settings.presets import Figure, Origin
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel

ENTRY_POINTS = "l2sim.devices"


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
