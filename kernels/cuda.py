"""This module is the `cuda` device, on which a streaming multiprocessor stands in for a cube core."""

import re
from functools import cached_property
from importlib import import_module
from typing import Any

from l2sim import Gemm, InputError, Kernel, Soc, load_soc
from l2sim.devices import Origin, with_figures

from .torch_device import TorchDevice

_PRESETS = ("H100", "H200", "GB10")  # A GPU without a preset borrows the constants of the first.
_STAGES = 3
_TILES = ((128, 256, 64), (128, 128, 64), (128, 128, 32))
_ELEMENTS_PER_WARP = 4096


def kernel_within(shared_bytes: int) -> Kernel:
    """Return the kernel with the largest tile whose 16-bit panels fit in this much shared memory.

    That tile leaves no room for a second program on the same multiprocessor.
    """
    fitting = (tile for tile in _TILES if _STAGES * (tile[0] + tile[1]) * tile[2] * 2 <= shared_bytes)
    m, n, k = next(fitting, _TILES[-1])
    return Kernel(name="triton-cuda", tile_m=m, tile_n=n, tile_k=k, buffers=_STAGES)


def compiler_options(kernel: Kernel) -> dict[str, Any]:
    warps = 8 if kernel.tile_m * kernel.tile_n > 4 * _ELEMENTS_PER_WARP else 4
    return {"num_warps": warps, "num_stages": kernel.buffers}


class Cuda(TorchDevice):
    kind = "cuda"
    dtypes = ("fp16", "bf16")
    triton_backend = "nvidia"
    advice = (
        "It needs an NVIDIA GPU with its driver, a CUDA build of torch, and triton: pip install torch triton"
    )

    def _open(self) -> Any:
        return import_module("torch").cuda

    @cached_property
    def _limits(self) -> dict[str, int]:
        """Return the GPU's limits and its clocks in kHz, from Triton, since an older torch lacks them."""
        return dict(import_module("triton.runtime").driver.active.utils.get_device_properties(self.index))

    def soc(self, given: Soc | None) -> Soc:
        return self.as_reported(given or self._own_soc(), self.properties.multi_processor_count)

    def _own_soc(self) -> Soc:
        """Return this GPU's preset, or else the nearest preset changed to what the GPU reports."""
        named = [preset for preset in _PRESETS if preset in re.split(r"\W+", self.name)]
        nearest = load_soc((named or _PRESETS)[0])
        # PCIe and NVL cards share a preset's name, but have fewer multiprocessors or other memory.
        if named and nearest.cores == self.properties.multi_processor_count and "NVL" not in self.name:
            return nearest
        borrowed = Origin("assumed", f"borrowed from {nearest.name}")
        soc = Soc.from_figures(
            {key: setting._replace(origin=borrowed) for key, setting in nearest.figures().items()}
        )
        limits = self._limits
        # The clocks are in kHz and the bus width in bits. Memory makes two transfers in each cycle.
        reported = {
            "name": self.name,
            "clock": limits.get("sm_clock_rate", 0) * 1e3,
            "memory_bandwidth": 2
            * limits.get("mem_clock_rate", 0)
            * 1e3
            * limits.get("mem_bus_width", 0)
            / 8,
            "l1_size": limits["max_shared_mem"],
        }
        known = {key: value for key, value in reported.items() if value}
        return with_figures(soc, "documented", f"reported by {self.name}", **known)

    def kernel(self, dtype: str) -> Kernel:
        return kernel_within(self._limits["max_shared_mem"])

    def check(self, gemm: Gemm, kernel: Kernel) -> None:
        super().check(gemm, kernel)
        if any(side.bit_count() != 1 for side in (kernel.tile_m, kernel.tile_n, kernel.tile_k)):
            raise InputError(f"tile is {kernel.tile}; on cuda each side must be a power of two")

    def launch_options(self, kernel: Kernel) -> dict[str, Any]:
        return compiler_options(kernel)
