"""This module holds one problem's tensors on a CUDA or Ascend device, and times launches by its events."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from l2sim import Bench, DeviceError, Gemm
from l2sim.devices import Plan, storage_shapes

from .table import SPOILT, products, table_of
from .torch_device import TorchDevice, output_to_stderr
from .triton_gemm import constants, table_gemm

MAX_PROGRAMS = 65_535  # Ascend allows no more blocks in one launch.
# Reading this many bytes flushes L2, since it is several times the size of any. The read also keeps the
# device busy while the host queues the timed launch behind it.
FLUSH_BYTES = 2**30
_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

Launch = Callable[[Any, Any], object]  # A launch takes A and B.


class TorchBench(Bench):
    def __init__(self, device: TorchDevice, gemm: Gemm, start: str, seed: int) -> None:
        self._device, self._gemm, self._start = device, gemm, start
        # The operands are drawn on the host, so that every device gets the same numbers.
        generator, (*input_shapes, c_shape) = torch.Generator().manual_seed(seed), storage_shapes(gemm)
        self._inputs = [
            torch.rand(shape, generator=generator).sub_(0.5).to(_TYPES[gemm.dtype]).to(device.place)
            for shape in input_shapes
        ]
        # An untimed launch on these operands sets up a warm start, or on their copies a rotating one.
        self._earlier = [operand.clone() for operand in self._inputs] if start == "rotating" else self._inputs
        self._c = torch.full(c_shape, SPOILT, dtype=_TYPES[gemm.output_dtype], device=device.place)
        self._true, self._largest = self._c.clone(), 0.0
        for a, b, c in products(gemm, self._inputs, self._true):
            c.copy_(torch.matmul(a, b))
            self._largest = max(self._largest, c.abs().max().item())
        self._flush = torch.ones(FLUSH_BYTES // 4, dtype=torch.float32, device=device.place)

    def prepare(self, plan: Plan) -> Launch:
        table = table_of(plan, queues=len(plan) <= MAX_PROGRAMS)
        starts, items = (torch.from_numpy(array).to(self._device.place) for array in table)
        arguments = constants(
            self._gemm, plan.kernel, table, on_ascend=self._device.triton_backend == "ascend"
        )
        arguments |= self._device.launch_options(plan.kernel)
        return lambda a, b: table_gemm[(table.programs,)](a, b, self._c, starts, items, **arguments)

    def library_launch(self) -> Launch | None:
        """Return a launch of torch.matmul, or None for a grouped problem, which torch.matmul cannot compute.

        It reads the same storage as the candidates. For the layout "nk", it gets a transposed view of B.
        """
        gemm = self._gemm
        if gemm.group_rows or gemm.group_depths:
            return None

        def matmul(a: Any, b: Any) -> object:
            a = a.transpose(1, 2) if gemm.a_layout == "km" else a
            b = b.transpose(1, 2) if gemm.b_layout == "nk" else b
            return torch.matmul(a[:, : gemm.m, : gemm.k].squeeze(0), b[:, : gemm.k, : gemm.n].squeeze(0))

        return matmul

    def error(self, launch: Launch) -> float:
        self._c.fill_(SPOILT)
        with output_to_stderr():  # This first launch compiles the kernel.
            launch(*self._inputs)
        worst: float = (self._c.float() - self._true.float()).abs().max().item()
        return worst / self._largest

    def _set_up_cache(self, launch: Launch) -> None:
        # Reading the buffer evicts the operands. Zeroing it would too, but would leave dirty lines for the
        # timed launch to write back.
        self._flush.sum()
        if self._start != "cold":
            launch(*self._earlier)

    def time_us(self, launch: Launch) -> float:
        api = self._device.api
        began, ended = api.Event(enable_timing=True), api.Event(enable_timing=True)
        self._set_up_cache(launch)
        began.record()
        launch(*self._inputs)
        ended.record()
        api.synchronize()
        time_ms: float = began.elapsed_time(ended)
        if not time_ms > 0:
            raise DeviceError(f"the device's events gave a time of {time_ms} ms")
        return time_ms * 1e3

    def l2_read_hit_rates(self, launches: Sequence[Launch]) -> list[float]:
        # Unless the start is cold, the profiler also sees the launch that sets up the cache.
        stride = 1 if self._start == "cold" else 2
        rates = self._device.read_hit_rates(partial(self._run_each, launches))
        if len(rates) != stride * len(launches):
            raise DeviceError(f"the profiler saw {len(rates)} launches of {stride * len(launches)}")
        return rates[stride - 1 :: stride]

    def _run_each(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            self._set_up_cache(launch)
            launch(*self._inputs)
        self._device.api.synchronize()
