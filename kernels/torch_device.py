"""This module has what the CUDA and Ascend devices share. Importing it imports neither torch nor Triton."""

import os
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any, ClassVar

from l2sim import Bench, Device, Gemm, InputError, Kernel, Soc
from l2sim.devices import with_figures

from .table import check_supported

_LEAST_TILE_SIDE = 16


def is_set(switch: str) -> bool:
    """Return whether the environment variable of this name is switched on."""
    return os.environ.get(switch, "").lower() not in ("", "0", "false", "off")


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Send all standard output within the block to standard error, including that of child processes.

    Compilers and the profiler print to standard output, where the result of `--json` must stand alone.
    """
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


class TorchDevice(Device):
    """A device that runs the Triton kernel on torch's tensors.

    Attributes:
        kind: The name that both torch and l2sim give the device: "cuda" or "npu".
        dtypes: The types of input that the kernel takes on this device.
        triton_backend: The back end that Triton must have.
        packages: The packages that must be importable. Their versions are recorded.
        advice: What to install, for the message when the device cannot be used.
        api: `torch.cuda` or `torch_npu.npu`, whose events and properties have the same form.
    """

    kind: ClassVar[str]
    dtypes: ClassVar[tuple[str, ...]]
    triton_backend: ClassVar[str]
    packages: ClassVar[tuple[str, ...]] = ("torch", "triton")
    advice: ClassVar[str]

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads)
        # Otherwise torch loads torch_npu by itself, and cannot be imported at all if CANN is missing.
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        self.versions = {}
        if faults := list(self._faults()):
            raise self._unusable("; ".join(faults))
        self.api = self._open()
        if not self.api.is_available():
            raise self._unusable(f"torch {self.versions['torch']} finds no such device")
        self.index = self.api.current_device()
        self.properties = self.api.get_device_properties(self.index)
        self.name = self.properties.name

    @abstractmethod
    def _open(self) -> Any:
        """Import and return the module that becomes `api`."""

    def _faults(self) -> Iterator[str]:
        """Yield every fault in the software, so that one try shows them all. Also fill in `versions`."""
        for package in self.packages:
            try:
                self.versions[package] = str(import_module(package).__version__)
            except Exception as error:  # A missing shared library does not always raise ImportError.
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                yield f"{package} cannot be imported ({reason})"
        if "triton" in self.versions:
            yield from self._triton_faults()

    def _triton_faults(self) -> Iterator[str]:
        if self.triton_backend not in import_module("triton.backends").backends:
            yield f"triton {self.versions['triton']} has no {self.triton_backend} back end"
        if is_set("TRITON_INTERPRET"):
            yield "TRITON_INTERPRET must be unset, or the kernel will not run on the device"

    def _unusable(self, reason: str) -> InputError:
        return InputError(f"device is {self.kind}, but {reason}. {self.advice}")

    def as_reported(self, soc: Soc, cores: int) -> Soc:
        """Return the chip with this many cores, and with the device's size of L2 if it reports one."""
        reported = {"cores": cores, "l2_size": getattr(self.properties, "L2_cache_size", 0)}
        usual = soc.to_dict()
        differing = {key: value for key, value in reported.items() if value and value != usual[key]}
        return with_figures(soc, "documented", f"reported by {self.name}", **differing)

    def check(self, gemm: Gemm, kernel: Kernel) -> None:
        outputs = ("fp16", "bf16", "fp32")
        layouts = ("nk", "kn")
        check_supported(gemm, kernel, self.kind, dtype=self.dtypes, output_dtype=outputs, b_layout=layouts)
        if any(side % _LEAST_TILE_SIDE for side in (kernel.tile_m, kernel.tile_n, kernel.tile_k)):
            raise InputError(f"tile is {kernel.tile}; each side must be a multiple of {_LEAST_TILE_SIDE}")

    @abstractmethod
    def launch_options(self, kernel: Kernel) -> dict[str, Any]:
        """Return the options that Triton's compiler needs for this kernel."""

    def load(self, gemm: Gemm, start: str, seed: int) -> Bench:
        from .torch_bench import TorchBench

        return TorchBench(self, gemm, start, seed)

    @property
    def place(self) -> str:
        """Return torch's name for where tensors go, such as "npu:0"."""
        return f"{self.kind}:{self.index}"

    def read_hit_rates(self, run: Callable[[], None]) -> list[float]:
        """Call `run`, and return the L2 read hit rate of each launch of the table kernel that it makes.

        Only a device that `has_counters` defines this.
        """
        raise NotImplementedError
