"""This module is the `npu` device: an Ascend chip, driven through torch_npu and triton-ascend.

Install torch and torch-npu first, in the versions that CANN asks for, and triton-ascend last. triton-ascend
3.2.0 is documented for CANN 8.5.0 with torch-npu 2.7.1. It writes to the same package as stock triton, which
the usual x86-64 build of torch brings, so torch must come from PyTorch's index of CPU builds.
`npu_software.py` checks the installation before anything is timed, but not CANN's version.
"""

import tempfile
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from l2sim import DeviceError, Gemm, InputError, Kernel, Soc, load_kernel, load_soc
from l2sim.devices import profiled_hit_rates

from .npu_software import python_faults, tool_faults, version_faults
from .torch_device import TorchDevice, output_to_stderr

KERNEL_NAME = "table_gemm"


def kernel_for(dtype: str) -> Kernel:
    """Return the default kernel for this type of input.

    Its panels have the same size in bytes for every type: the largest of which L1 holds two sets.
    """
    usual = load_kernel("triton").completed()
    return usual.replace(tile_k=usual.tile_k * 16 // Gemm(m=1, n=1, k=1, dtype=dtype).input_bits)


def compiler_options(kernel: Kernel) -> dict[str, Any]:
    return {"multibuffer": kernel.buffers > 1, **({"unit_flag": True} if kernel.unit_flag else {})}


class Npu(TorchDevice):
    kind = "npu"
    dtypes = ("fp16", "bf16", "fp32")
    triton_backend = "ascend"
    has_counters = True
    packages = ("torch", "torch_npu", "triton")
    advice = (
        "It needs an Ascend driver, CANN with its set_env.sh sourced, a CPU build of torch, the torch-npu "
        "that matches both, and then: pip install triton-ascend pybind11. If stock triton was installed "
        "after triton-ascend, uninstall both first"
    )

    def _faults(self) -> Iterator[str]:
        yield from tool_faults()
        yield from super()._faults()
        yield from python_faults(any(distributions(name="triton_ascend")))
        # A torch_npu that does not match torch can seldom be imported, so read its version from its metadata.
        installed = next((found.version for found in distributions(name="torch_npu")), "")
        yield from version_faults({"torch_npu": installed} | self.versions)

    def _open(self) -> Any:
        self._torch_npu = import_module("torch_npu")
        return self._torch_npu.npu

    def soc(self, given: Soc | None) -> Soc:
        try:
            soc = given or load_soc(self.name)
        except InputError as error:
            raise InputError(
                f"no preset describes this device, so give the nearest as soc: {error}"
            ) from None
        return self.as_reported(soc, getattr(self.properties, "cube_core_num", 0) or self._triton_cores())

    def _triton_cores(self) -> int:
        """Ask Triton for the number of cube cores, which an older torch_npu does not report."""
        driver = import_module("triton.runtime").driver.active
        return int(driver.utils.get_device_properties(self.index)["num_aicore"])

    def kernel(self, dtype: str) -> Kernel:
        return kernel_for(dtype)

    def check(self, gemm: Gemm, kernel: Kernel) -> None:
        super().check(gemm, kernel)
        if kernel.buffers > 2:
            raise InputError(f"kernel.buffers is {kernel.buffers}; the npu kernel takes 1 or 2")

    def launch_options(self, kernel: Kernel) -> dict[str, Any]:
        return compiler_options(kernel)

    def read_hit_rates(self, run: Callable[[], None]) -> list[float]:
        profiler = self._torch_npu.profiler
        with tempfile.TemporaryDirectory() as folder, output_to_stderr():
            # At its default level, the profiler drops the metrics with only a warning.
            config = profiler._ExperimentalConfig(
                profiler_level=profiler.ProfilerLevel.Level1, aic_metrics=profiler.AiCMetrics.L2Cache
            )
            with profiler.profile(
                activities=[profiler.ProfilerActivity.NPU],
                on_trace_ready=profiler.tensorboard_trace_handler(folder),
                experimental_config=config,
            ):
                run()
            found = sorted(Path(folder).rglob("kernel_details.csv"))
            if not found:
                raise DeviceError("the profiler wrote no kernel_details.csv; is CANN's msprof on PATH?")
            return profiled_hit_rates(found[0], KERNEL_NAME)
