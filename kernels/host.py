"""This module is the `cpu` device, on which the host's last-level cache stands in for the NPU's L2.

Each thread stands in for a core. No preset describes a host, so a quick scan estimates the usable cache, the
shapes are sized to overflow it, and the model is then fitted to the times of other shapes.

This tests the method of `confirm`, and says nothing about Ascend. The kernel computes tiny tiles over a very
long K, so it does almost no arithmetic for each byte. benchmarks/host_confirmation.py records such runs in
validation/runs/.
"""

import platform
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import log2, prod

import numba
import numpy as np

from l2sim import Bench, Device, Gemm, InputError, Kernel, Soc
from l2sim.devices import GemmCase, Plan, count_tiles, format_bytes, integer, storage_shapes, with_figures

from .host_gemm import Floats, run_program, scan, scattered_lines
from .host_model import LINE_BYTES, MIB, MIN_CAPACITY_BYTES, fit_host, host_soc
from .host_system import Team, last_level_cache, processor_name
from .table import SPOILT, check_supported, products, table_of

MAX_OPERAND_BYTES = 2**31  # This limit is for all the shapes of a run together.
MAX_FLOPS = 2**33  # A launch of this size takes a second or two.
MAX_TILES = 2**16
MAX_TILE_SIDE = 32  # With a larger tile, the multiplication hides every miss.
# These bound the size of cache for which the default shapes are made.
_SAFE_SIZING_BYTES, _MAX_SIZING_BYTES = 16 * MIB, 64 * MIB
_MAX_FLUSH_BYTES = 512 * MIB
_PANEL_DEPTH = LINE_BYTES // 4  # One row of a panel, in fp32, is one line of the host's model.
_SWEEPS = _SCANS = 3
# Under random replacement, a repeated scan of this many times the capacity misses half its lines.
_HALF_MISSING = 1.39
_HAND_OVER_US = 500  # This allows for waking the threads, and for being woken by them.

# Each shape is given as its tiles along M, its tiles along N, and the size of one strip in 128ths of the
# usable cache. A strip is the part of A or of B that one tile reads.
_JUDGED = ((18, 28, 7), (24, 20, 9), (16, 32, 8))
_CALIBRATING = ((16, 24, 10), (28, 22, 6))
_CALIBRATING_ORDERS = (
    *(f"n-group:width={width}" for width in (1, 3, 7, 12, 18)),
    "diagonal:threshold=11",
)
_ORDERS = (
    *(f"n-group:width={width}" for width in (1, 2, 10, 16)),
    *("row-major", "m-group:width=3", "triton:group_m=12,persistent=true"),
    *(f"diagonal:threshold={side}" for side in (9, 16)),
)

Launch = Callable[[Floats, Floats], float]  # A launch takes A and B, and returns its time in microseconds.


class Host(Device):
    dtype = "fp32"

    def __init__(self, threads: int | None = None) -> None:
        self._cache = last_level_cache()
        count = integer(1, len(self._cache.cpus)).parse("threads", 1 if threads is None else threads)
        self.team = Team(self._cache.cpus[:count])
        self.name = f"{processor_name()}, {count} thread{'s' if count > 1 else ''}"
        self.versions = {"python": platform.python_version(), "numba": numba.__version__}

    @cached_property
    def _flush_rows(self) -> Floats:
        size_bytes = min(max(3 * self._cache.size_bytes, 64 * MIB), _MAX_FLUSH_BYTES)
        return np.ones((size_bytes // LINE_BYTES, _PANEL_DEPTH), np.float32)

    def flush(self) -> None:
        """Evict the operands from the cache, by having the threads read a buffer that is larger than it."""
        self.team.time_us([part.max for part in np.array_split(self._flush_rows, len(self.team))])

    @cached_property
    def _usable_bytes(self) -> int:
        """Measure how much of the last-level cache this process can use, to the nearest power of two.

        A virtual machine reports the whole of a cache that it shares with other tenants. So this scans ever
        larger buffers repeatedly, and finds the size at which the cost of a row is half way to its greatest.
        """
        lines, most_rows = scattered_lines(_PANEL_DEPTH), len(self._flush_rows)
        fewest_rows = MIN_CAPACITY_BYTES // LINE_BYTES
        row_counts = np.geomspace(fewest_rows, most_rows, int(2 * log2(most_rows / fewest_rows)) + 1).astype(
            int
        )
        us_per_row = np.full(len(row_counts), np.inf)
        for _ in range(_SWEEPS):
            for index, rows in enumerate(row_counts):
                job = partial(scan, self._flush_rows[:rows], lines)
                us_per_row[index] = min(
                    us_per_row[index], *(self.team.time_us([job]) / rows for _ in range(_SCANS))
                )
        edge_bytes = (
            row_counts[np.flatnonzero(us_per_row <= (us_per_row.min() + us_per_row[-1]) / 2)[-1]] * LINE_BYTES
        )
        # A busy moment looks like a small cache. Shapes made for that would fit the real cache in every
        # order, and leave nothing to rank.
        least_bytes = max(2 * MIN_CAPACITY_BYTES, min(self._cache.size_bytes // 2, _SAFE_SIZING_BYTES))
        return int(np.clip(2 ** round(log2(edge_bytes / _HALF_MISSING)), least_bytes, _MAX_SIZING_BYTES))

    def soc(self, given: Soc | None) -> Soc:
        if given is None:
            return host_soc(self.name, len(self.team), self._usable_bytes)
        return with_figures(given, "documented", "the threads of this run", cores=len(self.team))

    def kernel(self, dtype: str) -> Kernel:
        depth = _PANEL_DEPTH
        return Kernel(name="host", tile_m=2, tile_n=2, tile_k=depth, l0_depth=depth, buffers=1)

    def check(self, gemm: Gemm, kernel: Kernel) -> None:
        fp32 = [self.dtype]
        check_supported(gemm, kernel, "cpu", dtype=fp32, output_dtype=fp32, a_layout=["mk"], b_layout=["nk"])
        integer(1, MAX_TILE_SIDE).parse("the tile's longer side", max(kernel.tile_m, kernel.tile_n))
        if gemm.flops > MAX_FLOPS or count_tiles(gemm, kernel) > MAX_TILES:
            raise InputError(
                f"{gemm} is too large: the cpu kernel takes up to {MAX_FLOPS / 1e9:.1f} GFLOP and "
                f"{MAX_TILES:,} tiles. Give no shape, and l2sim chooses shapes that suit the host"
            )

    def check_together(self, gemms: Sequence[Gemm]) -> None:
        size_bytes = 4 * sum(prod(shape) for gemm in gemms for shape in storage_shapes(gemm))
        if size_bytes > MAX_OPERAND_BYTES:
            raise InputError(
                f"the shapes have {format_bytes(size_bytes)} of operands; "
                f"the cpu kernel takes up to {format_bytes(MAX_OPERAND_BYTES)} in one run"
            )

    def load(self, gemm: Gemm, start: str, seed: int) -> Bench:
        return HostBench(self, gemm, start, seed)

    def shapes(self, kernel: Kernel) -> list[Gemm]:
        return [self._shape(kernel, *proportions) for proportions in _JUDGED]

    def schedules(self) -> list[str]:
        return list(_ORDERS)

    def calibration(self, kernel: Kernel) -> list[tuple[Gemm, list[str]]]:
        return [(self._shape(kernel, *proportions), [*_CALIBRATING_ORDERS]) for proportions in _CALIBRATING]

    def fitted(self, soc: Soc, timed: Sequence[tuple[GemmCase, float]]) -> Soc:
        return fit_host(soc, timed, self._cache.size_bytes)

    def _shape(self, kernel: Kernel, tiles_m: int, tiles_n: int, strip_128ths: int) -> Gemm:
        """Return a GEMM of so many tiles, whose K gives each strip this share of the usable cache."""
        strip_bytes = self._usable_bytes * strip_128ths // 128
        depth = strip_bytes // (4 * max(kernel.tile_m, kernel.tile_n))
        return Gemm(m=tiles_m * kernel.tile_m, n=tiles_n * kernel.tile_n, k=depth, dtype=self.dtype)


class HostBench(Bench):
    def __init__(self, host: Host, gemm: Gemm, start: str, seed: int) -> None:
        self._host, self._gemm, self._start = host, gemm, start
        generator, (*input_shapes, c_shape) = np.random.default_rng(seed), storage_shapes(gemm)
        self._inputs = [generator.random(shape, np.float32) for shape in input_shapes]
        for operand in self._inputs:
            operand -= 0.5
        # An untimed launch on these operands sets up a warm start, or on their copies a rotating one.
        self._earlier = [operand.copy() for operand in self._inputs] if start == "rotating" else self._inputs
        self._c, self._true = np.full((2, *c_shape), SPOILT, np.float32)
        self._largest = self._running_us = self._elapsed_us = 0.0
        for a, b, c in products(gemm, self._inputs, self._true):
            c[:] = a @ b
            self._largest = max(self._largest, float(np.abs(c).max()))

    def prepare(self, plan: Plan) -> Launch:
        table, panel_depth = table_of(plan, queues=False), min(plan.kernel.tile_k, plan.gemm.k)
        programs, lines = np.split(table.items, table.starts[1:-1]), scattered_lines(panel_depth)
        return lambda a, b: self._host.team.time_us(
            [partial(run_program, a, b, self._c, items, panel_depth, lines) for items in programs]
        )

    def error(self, launch: Launch) -> float:
        self._c[:] = SPOILT
        launch(*self._inputs)
        return float(np.abs(self._c - self._true).max()) / self._largest

    def time_us(self, launch: Launch) -> float:
        self._host.flush()
        if self._start != "cold":
            launch(*self._earlier)
        began = time.perf_counter()
        time_us = launch(*self._inputs)
        self._running_us += time_us + _HAND_OVER_US
        self._elapsed_us += (time.perf_counter() - began) * 1e6
        self.core_share = min(1, self._running_us / self._elapsed_us)
        return time_us
