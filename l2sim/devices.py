"""This module has all that the author of a device for `confirm` needs, beyond what `l2sim` itself exports.

Subclass `Device` and `Bench`, and name the Device in the entry-point group `l2sim.devices`. l2sim loads it
from there only when it is asked for, and so never imports torch itself. `l2sim_kernels.host` is a whole
example.

A `Plan` says which core computes which tile, and in what order. A `GemmCase` has a `gemm`, `soc`, `schedule`,
`kernel` and `plan`. Each setting of a chip is a `Figure`, which is a value with its `Origin`. Use
`integer(low, high).parse(name, value)` and `format_bytes` to word errors as l2sim does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from decimal import Decimal
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.tables import read_table
from l2sim.base.settings.presets import Origin
from l2sim.base.settings.presets import SourcedValue as Figure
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
    """A kernel failed on the device, or gave a wrong product. The input was not at fault.

    `confirm` raises it, and turns any unexpected error from a compiler or a driver into one. The command line
    prints the message, and exits with status 1.

    Args:
        message: What failed, and on which device. It is given by position, as for any RuntimeError.
    """


class Bench(ABC):
    """The operands of one GEMM on a device, and the means to check and time launches on them.

    `Device.load` returns one. `confirm` calls `prepare` and then `error` once for each candidate, and then
    `time_us` in every round. A launch is whatever `prepare` returns; l2sim only passes it back.

    A method may raise any exception. `confirm` reports all but an InputError as a DeviceError.

    Attributes:
        core_share: The share of the timed launches' elapsed time for which they had their cores, or None if
            that is not known. A run with less than 0.8 cannot refute the model.
    """

    core_share: float | None = None

    @abstractmethod
    def prepare(self, plan: Plan) -> Any:
        """Put on the device whatever the kernel needs in order to follow a plan.

        Args:
            plan: Which core computes which tile, and in what order.

        Returns:
            A launch, which may be any object that the other methods can run.
        """

    @abstractmethod
    def error(self, launch: Any) -> float:
        """Run a launch once, and compare its product with the true one.

        Fill C with wrong values first, so that a tile which the launch never writes is noticed.

        Args:
            launch: What `prepare` returned.

        Returns:
            The largest absolute error, as a share of the largest element of the true product.
        """

    @abstractmethod
    def time_us(self, launch: Any) -> float:
        """Bring the cache to the start that `Device.load` was given, and time one launch.

        Args:
            launch: What `prepare` or `library_launch` returned.

        Returns:
            The time of the launch alone, in microseconds.
        """

    def library_launch(self) -> Any:
        """Offer the same product by the vendor's library, to be timed beside the candidates.

        Returns:
            A launch for `time_us`, or None if no library makes a fair comparison.
        """
        return None

    def l2_read_hit_rates(self, launches: Sequence[Any]) -> list[float]:
        """Run the launches and read the hardware's counters. Only a device that `has_counters` needs this.

        Args:
            launches: What `prepare` returned for each candidate.

        Returns:
            For each launch, the share of its reads that hit L2.

        Raises:
            DeviceError: The counters cannot be read. `confirm` notes that, and keeps the times.
        """
        raise NotImplementedError


class Device(ABC):
    """A machine on which `confirm` can run and time a tiled GEMM in any order.

    A subclass sets `name` and `versions` in its constructor, and defines `soc`, `kernel`, `check` and `load`.
    The other methods have defaults. `l2sim.devices` says how to install a device.

    Args:
        threads: The `threads` that `confirm` was given. This base class accepts only None.

    Attributes:
        dtype: The type of the inputs, if the user names none.
        has_counters: Whether the device's Bench can read L2 hit rates.
        name: What the device calls itself, such as "Ascend910B4".
        versions: The version of each package that the device uses, by name. They are saved with the times.

    Raises:
        InputError: The device cannot be used, or takes no `threads`. The message should say what to install.
    """

    dtype: ClassVar[str] = "fp16"
    has_counters: ClassVar[bool] = False
    name: str
    versions: dict[str, str]

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None:
            raise InputError(
                f"threads is {threads}; only the cpu device takes it. On this device, set kernel.block_dim "
                "instead"
            )

    @abstractmethod
    def soc(self, given: Soc | None) -> Soc:
        """Describe this device to the simulator.

        Args:
            given: The chip that the user named, or None to use the device's own model.

        Returns:
            That chip, changed to agree with what the device itself reports, such as its number of cores.

        Raises:
            InputError: No chip was given, and the device has no model of its own.
        """

    @abstractmethod
    def kernel(self, dtype: str) -> Kernel:
        """Describe the kernel that this device runs if the user names none.

        Args:
            dtype: The type of the inputs, such as "fp16".

        Returns:
            The usual tile and pipeline for that type.
        """

    @abstractmethod
    def check(self, gemm: Gemm, kernel: Kernel) -> None:
        """Check that the device can run a problem, without allocating anything.

        Args:
            gemm: The problem.
            kernel: The tile and pipeline with which it would run.

        Raises:
            InputError: The device cannot run it. `confirm` leaves the candidate out, with this reason.
        """

    @abstractmethod
    def load(self, gemm: Gemm, start: str, seed: int) -> Bench:
        """Put a problem's operands on the device, and compute their true product.

        Args:
            gemm: A problem that `check` has accepted.
            start: What the cache holds at each timed launch: "cold", "warm" or "rotating".
            seed: The seed of the random operands.

        Returns:
            The Bench that holds the operands.
        """

    def check_together(self, gemms: Sequence[Gemm]) -> None:  # noqa: B027
        """Check that these problems fit on the device at the same time.

        Args:
            gemms: The problems about to be loaded. There are several only if `calibration` offers shapes.

        Raises:
            InputError: They are too large to load at once.
        """

    def shapes(self, kernel: Kernel) -> list[Gemm]:
        """Suggest the shapes to judge if the user names none.

        Args:
            kernel: The kernel that will run them.

        Returns:
            The shapes, or an empty list for those of pto-isa's runner.
        """
        return []

    def schedules(self) -> list[str]:
        """Suggest the tile orders to time if the user names none.

        Returns:
            The orders as text, such as "n-group:width=2", or an empty list to have l2sim choose widths.
        """
        return []

    def calibration(self, kernel: Kernel) -> list[tuple[Gemm, list[str]]]:
        """Offer runs to which `fitted` can fit the model, if no preset describes the device.

        They are timed in the same rounds as the candidates, unless the user names a chip.

        Args:
            kernel: The kernel that will run them.

        Returns:
            Each shape with the orders to time on it, or an empty list if the model needs no fit.
        """
        return []

    def fitted(self, soc: Soc, timed: Sequence[tuple[GemmCase, float]]) -> Soc:
        """Fit the device's model to the times of the runs that `calibration` offered.

        Args:
            soc: The chip that the method `soc` returned.
            timed: Each run, with its measured time in microseconds.

        Returns:
            The chip that best explains those times.
        """
        return soc


def device_class(name: str) -> type[Device]:
    """Return the Device that is installed under this name. Raise InputError if there is none."""
    installed = {point.name: point for point in entry_points(group=ENTRY_POINTS)}
    point = installed.get(str(name).strip().lower())
    if point is None:
        raise unknown("device", str(name), sorted(installed))
    found: type[Device] = point.load()
    return found


def with_figures(soc: Soc, status: str, source: str, **values: object) -> Soc:
    """Return the chip with these settings changed, and marked with where their values came from.

    For example, `with_figures(soc, "documented", "reported by the driver", cores=20)`.
    """
    changed = {key: Figure(value, Origin(status, source)) for key, value in values.items()}
    return Soc.from_figures(override(soc.figures(), changed))


def compiled_with(**options: Any) -> Callable[[_F], _F]:
    """Return a decorator like `numba.njit(**options)` that keeps the code in the user's cache folder."""
    from l2sim.engines import compiling

    return compiling.compiled_with(**options)


def storage_shapes(gemm: Gemm) -> list[tuple[int, int, int]]:
    """Return the shape in memory of each of A, B and C, as the simulator lays them out.

    A shape is (planes, rows, pitch in elements). For example, a plain B with the layout "nk" and no padding
    has the shape (1, N, K).
    """
    tensors = tensors_of(gemm, slices=1)
    return [
        (tensor.planes, tensor.depth if tensor.layout == "depth" else tensor.length, tensor.pitch_elements)
        for tensor in (tensors[A], tensors[B], tensors[C])
    ]


def profiled_hit_rates(path: Path, kernel_name: str) -> list[float]:
    """Return the L2 read hit rate of each launch of a kernel in a kernel_details.csv, earliest first.

    Raises DeviceError if the file has no L2 counters.
    """
    table = read_table(path, ["name", "start_time_us"])
    launches = [row for row in table if kernel_name in row["name"]]
    launches.sort(key=lambda row: Decimal(text_in(row, "start_time_us")))
    rates = [reads_in([row]).l2_read_hit_rate for row in launches]
    if None in rates:
        raise DeviceError("the profiler's kernel_details.csv has no L2 counters")
    return [rate or 0.0 for rate in rates]
